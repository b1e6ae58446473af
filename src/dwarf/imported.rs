//! Writes the entries of a callee that comes in [portable](super::portable) form.

use anyhow::Result;
use gimli::constants::{self as dw, DwAt};
use gimli::leb128::write::Leb128;
use rustc_hash::FxHashMap;

use super::changes::Referent;
use super::copies::{InlinedCopy, NewLocations, join_locations, put_first};
use super::portable::{Declaration, PortableAttributes, PortableEntry, PortableLocation, PortableValue};
use super::sections::Sect;
use super::writer::DieWriter;

/// The entries without code that inlined calls take their names from, each by its offset in the unit.
#[derive(Default)]
pub struct Origins<'d>(FxHashMap<&'d Declaration, u32>);

impl<'d> Origins<'d> {
    /// Writes one among the root's children, unless it is there.
    pub fn declare(&mut self, writer: &mut DieWriter, declaration: &'d Declaration) -> Result<u32> {
        if let Some(&offset) = self.0.get(declaration) {
            return Ok(offset);
        }
        for (tag, attributes) in &declaration.qualifiers {
            writer.begin(*tag, true);
            writer.put_portable(attributes);
            writer.append();
        }
        writer.begin(dw::DW_TAG_subprogram, false);
        writer.put_portable(&declaration.attributes);
        let offset = writer.append_origin()?;
        declaration.qualifiers.iter().for_each(|_| writer.end_children());
        self.0.insert(declaration, offset);
        Ok(offset)
    }

    /// Writes the entries for one copy of their code. All calls among them have been declared.
    pub fn write(&self, writer: &mut DieWriter, entries: &[PortableEntry], inlined: &InlinedCopy) {
        for entry in entries {
            let (old, children) = match entry {
                PortableEntry::Variable(tag, attributes, location) => {
                    let gives_type = |name| matches!(name, dw::DW_AT_type | dw::DW_AT_abstract_origin);
                    writer.begin(*tag, false);
                    if attributes.iter().any(|(name, value)| gives_type(*name) && writer.can_hold(value)) {
                        writer.put_portable(attributes);
                        writer.put_location(location, inlined);
                    } else {
                        // The name alone still hides any other variable that has it.
                        let name = attributes.iter().filter(|attribute| attribute.0 == dw::DW_AT_name);
                        writer.put_portable(&name.cloned().collect());
                    }
                    writer.append();
                    continue;
                }
                PortableEntry::Block(code, children) => (code, children),
                PortableEntry::Call { callee, code, .. } => (code, &callee.children),
            };
            let mut new = inlined.table.scope(old);
            if new.is_empty() {
                continue;
            }
            if let PortableEntry::Call { callee, place, .. } = entry {
                writer.begin(dw::DW_TAG_inlined_subroutine, !children.is_empty());
                writer.put(dw::DW_AT_abstract_origin, dw::DW_FORM_ref4, &self.0[&callee.declaration].to_le_bytes());
                inlined.table.starts(old[0].start).take(1).for_each(|start| put_first(&mut new, start));
                let names = [dw::DW_AT_call_file, dw::DW_AT_call_line, dw::DW_AT_call_column];
                for (name, &number) in names.into_iter().zip(place.iter().flatten()) {
                    writer.put(name, dw::DW_FORM_udata, Leb128::unsigned(number.into()).bytes());
                }
            } else {
                writer.begin(dw::DW_TAG_lexical_block, !children.is_empty());
            }
            writer.put_code(&new, None);
            writer.append();
            if !children.is_empty() {
                self.write(writer, children, inlined);
                writer.end_children();
            }
        }
    }
}

impl DieWriter<'_> {
    /// A split unit cannot refer to anything outside its file.
    fn can_hold(&self, value: &PortableValue) -> bool {
        match *value {
            PortableValue::Plain(..) | PortableValue::Text(..) => true,
            _ if self.unit.is_split => false,
            PortableValue::Elsewhere(dw::DW_FORM_ref_sig8 | dw::DW_FORM_ref_sup4 | dw::DW_FORM_ref_sup8, ..) => true,
            PortableValue::Elsewhere(_, _, width) => width == self.unit.extent.offset_size,
            // Beside `.debug_types`, gdb 13 gives up on a unit that refers to another.
            PortableValue::Entry(_) => self.unit.sections[Sect::Types].is_empty(),
        }
    }

    pub fn put_portable(&mut self, attributes: &PortableAttributes) {
        for (name, value) in attributes {
            if self.can_hold(value) {
                self.put_value(*name, value);
            }
        }
    }

    fn put_value(&mut self, name: DwAt, value: &PortableValue) {
        let (unit, width) = (self.unit, self.unit.extent.offset_size);
        match value {
            PortableValue::Plain(form, bytes) => self.put(name, *form, bytes),
            PortableValue::Text(_, Some(offset)) if !unit.is_split && u32::try_from(*offset).is_ok() => {
                self.put(name, dw::DW_FORM_strp, &offset.to_le_bytes()[..width]);
            }
            PortableValue::Text(text, _) => self.put(name, dw::DW_FORM_string, &[text, &[0][..]].concat()),
            PortableValue::Entry(offset) => {
                let field = &[0; 8][..if unit.version() == 2 { 8 } else { width }];
                self.put_deferred(name, dw::DW_FORM_ref_addr, field, Referent::Entry(*offset));
            }
            PortableValue::Elsewhere(form, number, width) => self.put(name, *form, &number.to_le_bytes()[..*width]),
        }
    }

    fn put_location(&mut self, location: &PortableLocation, inlined: &InlinedCopy) {
        match location {
            PortableLocation::Unknown => {}
            PortableLocation::Fixed(expression) => {
                let form = if self.unit.version() < 4 { dw::DW_FORM_block } else { dw::DW_FORM_exprloc };
                let len = Leb128::unsigned(expression.len() as u64);
                self.put(dw::DW_AT_location, form, &[len.bytes(), expression].concat());
            }
            PortableLocation::List(old) => {
                let mut new = NewLocations::new();
                for (code, expression) in old {
                    inlined.table.add_location(inlined.callee, code.clone(), expression, &mut new);
                }
                join_locations(&mut new);
                if !new.is_empty() {
                    let list = self.add_locations(&new);
                    self.put_list(dw::DW_AT_location, list);
                }
            }
        }
    }
}
