//! Writes lists of address ranges and of variable locations, and the attributes that name them.

use std::ops::Range;

use anyhow::Result;
use gimli::leb128::write::Leb128;
use gimli::{Reader, constants as dw};

use super::changes::{FieldSite, Referent};
use super::entries::Attribute;
use super::sections::{Sect, bytes_at};
use super::unit::everywhere;
use super::writer::DieWriter;
use crate::address::{AddrRange, NewAddr, push_uleb};

/// In DWARF 5, a range further than this from the base gets a new base.
const NEAR: u64 = 1 << 21;

/// A list, by its section and its offset among the bytes added to that.
#[derive(Clone, Copy)]
pub struct AddedList(Sect, usize);

/// How a list states a range.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ListEncoding {
    /// Before DWARF 5: two offsets of 8 bytes from a base.
    Pairs,
    /// For the locations of split DWARF 4: an index into `.debug_addr`, and a length.
    Indexed,
    /// An address and a length.
    Absolute,
    /// Two short offsets from a base.
    Relative,
}

impl DieWriter<'_> {
    pub fn add_ranges(&mut self, ranges: &[Range<NewAddr>]) -> AddedList {
        let id = self.unit.range_section();
        if let Some((_, offset)) = self.last_ranges.as_ref().filter(|last| *last.0 == *ranges) {
            return AddedList(id, *offset);
        }
        let list = self.add_list(id, ranges.iter().map(|code| (code, None)));
        self.last_ranges = Some((ranges.into(), list.1));
        list
    }

    /// Each location is a range of code and an expression.
    pub fn add_locations(&mut self, locations: &[(Range<NewAddr>, &[u8])]) -> AddedList {
        self.add_list(self.unit.location_section(), locations.iter().map(|(code, value)| (code, Some(*value))))
    }

    fn add_list<'l>(
        &mut self,
        id: Sect,
        entries: impl ExactSizeIterator<Item = (&'l Range<NewAddr>, Option<&'l [u8]>)> + Clone,
    ) -> AddedList {
        let (unit, changes) = (self.unit, &mut self.changes);
        let encoding = match id {
            Sect::Loc if unit.is_split => ListEncoding::Indexed,
            Sect::Loc | Sect::Ranges => ListEncoding::Pairs,
            // gdb 13 ignores the base address in a split unit's locations.
            _ if unit.is_split || entries.len() == 1 => ListEncoding::Absolute,
            _ => ListEncoding::Relative,
        };
        let (set_base, start_length) = match id {
            Sect::Rnglists => (dw::DW_RLE_base_address.0, dw::DW_RLE_start_length.0),
            _ => (dw::DW_LLE_base_address.0, dw::DW_LLE_start_length.0),
        };
        let mut out = std::mem::take(&mut changes.added[id]);
        // The lists form a contribution of their own, but those of a split unit extend its only one.
        if out.is_empty() && unit.version() == 5 && !unit.is_split {
            out = unit.extent.list_header(0);
        }
        let (list, mut base) = (AddedList(id, out.len()), (encoding == ListEncoding::Pairs).then_some(self.base));
        if base.is_some_and(|base| entries.clone().any(|(code, _)| code.start < base)) {
            out.extend([u64::MAX, 0].map(u64::to_le_bytes).as_flattened());
            base = Some(NewAddr::ZERO);
        }
        for (code, expression) in entries {
            let (start, size) = (code.start.to_le_bytes(), code.end.distance_from(code.start) as u64);
            let offsets = |base: Option<NewAddr>| {
                [code.start, code.end].map(|at| at.distance_from(base.unwrap_or_default()) as u64)
            };
            match encoding {
                ListEncoding::Pairs => out.extend(offsets(base).map(u64::to_le_bytes).as_flattened()),
                ListEncoding::Indexed => {
                    let slot = changes.added[Sect::Addr].len().wrapping_sub(unit.tables[Sect::Addr]);
                    changes.added[Sect::Addr].extend(start);
                    changes.defer(FieldSite::Added(id, out.len() + 1), 4, Referent::AddressIndex(slot));
                    out.extend([dw::DW_LLE_startx_length.0, 0, 0, 0, 0].into_iter().chain((size as u32).to_le_bytes()));
                }
                _ if expression.is_some() && *code == everywhere() => out.push(dw::DW_LLE_default_location.0),
                ListEncoding::Absolute => {
                    out.extend([start_length].into_iter().chain(start));
                    push_uleb(&mut out, size);
                }
                ListEncoding::Relative => {
                    if base.is_none() || offsets(base)[0] >= NEAR {
                        out.extend([set_base].into_iter().chain(start));
                        base = Some(code.start);
                    }
                    out.push(dw::DW_RLE_offset_pair.0);
                    offsets(base).into_iter().for_each(|offset| push_uleb(&mut out, offset));
                }
            }
            let Some(expression) = expression else { continue };
            match id {
                Sect::Loc => out.extend((expression.len() as u16).to_le_bytes()),
                _ => push_uleb(&mut out, expression.len() as u64),
            }
            unit.for_each_reference(expression, |at, width, entry| {
                changes.defer(FieldSite::Added(id, out.len() + at), width, Referent::Copy(entry));
            });
            out.extend(expression);
        }
        out.resize(out.len() + if encoding == ListEncoding::Pairs { 16 } else { 1 }, 0);
        changes.added[id] = out;
        list
    }

    /// Keeps the expressions of an old location list pointing at the right entries.
    pub fn follow_list(&mut self, list: &Attribute) -> Result<()> {
        let (unit, id) = (self.unit, self.unit.location_section());
        unit.for_each_location(list, |_, expression| {
            let start = expression.as_ptr().addr() - unit.sections[id].as_ptr().addr();
            unit.for_each_reference(expression, |at, width, entry| {
                self.changes.defer(FieldSite::Old(id, start + at), width, Referent::Entry(entry));
            });
        })
    }

    /// Makes an old attribute name a new list.
    pub fn repoint(&mut self, old: &Attribute, list @ AddedList(id, offset): AddedList) {
        let unit = self.unit;
        if matches!(old.form, dw::DW_FORM_rnglistx | dw::DW_FORM_loclistx) {
            let (slot, offset) = (unit.table_slot(id, old.offset()), offset.wrapping_sub(unit.tables[id]));
            self.changes.defer(FieldSite::Old(id, slot), unit.extent.offset_size, Referent::Added(id, offset));
        } else {
            self.changes.defer(FieldSite::Old(unit.section, old.field.start), old.field.len(), self.offset_of(list));
        }
    }

    fn offset_of(&self, AddedList(id, offset): AddedList) -> Referent {
        Referent::Added(id, offset.wrapping_sub(if id == Sect::Ranges { self.unit.tables[id] } else { 0 }))
    }

    pub fn put_list(&mut self, name: dw::DwAt, list: AddedList) {
        let width = self.unit.extent.offset_size;
        let form = match (self.unit.version(), width) {
            (4.., _) => dw::DW_FORM_sec_offset,
            (_, 4) => dw::DW_FORM_data4,
            _ => dw::DW_FORM_data8,
        };
        self.put_deferred(name, form, &[0; 8][..width], self.offset_of(list));
    }

    pub fn put_ranges(&mut self, ranges: &[Range<NewAddr>]) {
        let (unit, list @ AddedList(id, offset)) = (self.unit, self.add_ranges(ranges));
        if id != Sect::Rnglists || !unit.is_split {
            return self.put_list(dw::DW_AT_ranges, list);
        }
        // Readers disagree about what an offset means in a package, but not about an index. The count of the old
        // indices is the last field before their table.
        let field = bytes_at(unit.sections[id], unit.tables[id].wrapping_sub(4));
        let count = field.ok().and_then(|mut field| field.read_u32().ok()).unwrap_or(0);
        let index = u64::from(count) + self.changes.indexed_ranges.len() as u64;
        self.changes.indexed_ranges.push(offset);
        self.put(dw::DW_AT_ranges, dw::DW_FORM_rnglistx, Leb128::unsigned(index).bytes());
    }

    /// States the code of a new entry, without a list if one range will do.
    pub fn put_code(&mut self, ranges: &[Range<NewAddr>], entry: Option<NewAddr>) {
        if let [only] = ranges {
            self.put_address(dw::DW_AT_low_pc, only.start);
            match u32::try_from(only.size()) {
                Ok(len) if self.unit.version() >= 4 => {
                    // Most entries are of inlined calls, and most of those a few bytes long.
                    let (form, width) = if len < 256 { (dw::DW_FORM_data1, 1) } else { (dw::DW_FORM_data4, 4) };
                    self.put(dw::DW_AT_high_pc, form, &len.to_le_bytes()[..width]);
                }
                _ => self.put_address(dw::DW_AT_high_pc, only.end),
            }
        } else {
            self.put_ranges(ranges);
        }
        if let Some(entry) = entry.filter(|&entry| !matches!(ranges, [only] if only.start == entry)) {
            self.put_address(dw::DW_AT_entry_pc, entry);
        }
    }
}
