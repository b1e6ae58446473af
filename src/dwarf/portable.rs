//! A function's entries in a form that means the same in any unit, for a callee that is inlined into another.
//!
//! Names are held by value, since gdb finds a breakpoint's units by the names in them, and nothing can refer into a
//! split unit. Types are too large for that. They stay where they are, and a variable that cannot refer to its type
//! shows as optimized out.
//!
//! A debugger looks for a file-scope name in the unit of the code, which is now the caller's. So a variable of the
//! callee's file that shares its name with another is repeated inside the callee.

use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::constants::{self as dw, DwAt, DwForm, DwTag};
use rustc_hash::{FxHashMap, FxHashSet};

use super::entries::{Attribute, Die, DieReader, MAX_DEPTH, is_aggregate};
use super::unit::{CodeRanges, DebugUnit, everywhere};
use crate::address::{Old, OldAddr, RangeMap, push_sleb};
use crate::arch::Abi;
use crate::names;

/// For each callee by its entry, the stretches of it that were inlined anywhere.
pub type InlinedCode = RangeMap<(OldAddr, RangeMap<Range<OldAddr>>)>;

/// A definition names its abstract instance, and that its declaration.
const MAX_LINKS: usize = 4;

/// Each is repeated in every copy of a callee.
const MAX_NAMESAKES: usize = 32;

const CARRIED: [DwAt; 7] = [
    dw::DW_AT_name,
    dw::DW_AT_linkage_name,
    dw::DW_AT_MIPS_linkage_name,
    dw::DW_AT_type,
    dw::DW_AT_artificial,
    dw::DW_AT_const_value,
    dw::DW_AT_export_symbols,
];

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PortableValue {
    /// A number, flag or block, as it is stored.
    Plain(DwForm, Vec<u8>),
    /// With its offset in the binary's `.debug_str`, if it is there.
    Text(Vec<u8>, Option<usize>),
    /// The old offset of an entry in `.debug_info`.
    Entry(usize),
    /// An offset into a file that dwz shares, or the signature of a type, with its width.
    Elsewhere(DwForm, u64, usize),
}

pub type PortableAttributes = Vec<(DwAt, PortableValue)>;

/// What a function or variable is, apart from its code.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Declaration {
    pub attributes: PortableAttributes,
    /// What qualifies a function's name, outermost first.
    pub qualifiers: Vec<(DwTag, PortableAttributes)>,
}

#[derive(Clone)]
pub enum PortableLocation {
    Unknown,
    Fixed(Vec<u8>),
    List(Vec<(Range<OldAddr>, Vec<u8>)>),
}

#[derive(Clone)]
pub enum PortableEntry {
    Variable(DwTag, PortableAttributes, PortableLocation),
    Block(CodeRanges<Old>, Vec<PortableEntry>),
    /// One that the compiler has inlined, with its file, line and column.
    Call {
        callee: PortableFunction,
        code: CodeRanges<Old>,
        place: Option<[u32; 3]>,
    },
}

#[derive(Clone, Default)]
pub struct PortableFunction {
    pub declaration: Declaration,
    pub children: Vec<PortableEntry>,
}

impl Declaration {
    /// Clang's line-tables-only units have no entry for a function into which nothing was inlined.
    pub fn of_symbol(symbol: &str) -> Option<Self> {
        let name = names::base_name(symbol).or((!symbol.is_empty()).then(|| symbol.into()))?;
        let attributes = vec![(dw::DW_AT_name, PortableValue::Text(name.into(), None))];
        let mut declaration = Self { attributes, qualifiers: Vec::new() };
        declaration.complete(symbol);
        Some(declaration)
    }

    /// Adds a mangled name to a bare one. Tools take that of a function from its symbol, which an inlined call lacks.
    pub fn complete(&mut self, symbol: &str) {
        if matches!(self.attributes[..], [(dw::DW_AT_name, _)]) && names::base_name(symbol).is_some() {
            self.attributes.push((dw::DW_AT_linkage_name, PortableValue::Text(symbol.into(), None)));
        }
    }
}

pub fn name_among(attributes: &PortableAttributes) -> Option<&[u8]> {
    attributes.iter().find_map(|attribute| match attribute {
        (dw::DW_AT_name, PortableValue::Text(name, _)) => Some(&name[..]),
        _ => None,
    })
}

impl PortableEntry {
    /// Adds the name of a variable to a set, and returns whether it is new there.
    fn add_name(&self, names: &mut FxHashSet<Vec<u8>>) -> bool {
        let Self::Variable(_, attributes, _) = self else { return false };
        name_among(attributes).is_some_and(|name| names.insert(name.into()))
    }
}

impl PortableFunction {
    /// Its own declaration, and those of all calls in it.
    pub fn declarations(&self) -> Vec<&Declaration> {
        let (mut found, mut pending) = (vec![&self.declaration], Vec::from_iter(&self.children));
        while let Some(entry) = pending.pop() {
            match entry {
                PortableEntry::Variable(..) => {}
                PortableEntry::Block(_, children) => pending.extend(children),
                PortableEntry::Call { callee, .. } => {
                    found.push(&callee.declaration);
                    pending.extend(&callee.children);
                }
            }
        }
        found
    }

    /// The number of the file of each call in it.
    pub fn files(&mut self) -> Vec<&mut u32> {
        let (mut found, mut pending) = (Vec::new(), Vec::from_iter(&mut self.children));
        while let Some(entry) = pending.pop() {
            match entry {
                PortableEntry::Variable(..) => {}
                PortableEntry::Block(_, children) => pending.extend(children),
                PortableEntry::Call { callee, place, .. } => {
                    found.extend(place.as_mut().map(|[file, ..]| file));
                    pending.extend(&mut callee.children);
                }
            }
        }
        found
    }
}

/// Those of the `callees` that the unit has an entry for, less all that concerns only code which was not inlined.
/// `ambiguous` has the addresses of the variables that share their name with another.
pub fn export(
    unit: &DebugUnit,
    abi: &Abi,
    callees: &InlinedCode,
    ambiguous: &FxHashSet<OldAddr>,
) -> Result<FxHashMap<OldAddr, PortableFunction>> {
    let (mut parents, mut found, mut namesakes) = (RangeMap::default(), Vec::new(), Vec::new());
    let note_parent = |entry, tag, around: &[usize]| {
        let is_scope = matches!(tag, dw::DW_TAG_namespace | dw::DW_TAG_module | dw::DW_TAG_enumeration_type);
        if let Some(&parent) = around.last().filter(|_| is_scope || is_aggregate(tag) || tag == dw::DW_TAG_subprogram) {
            parents.push((entry, parent));
        }
    };
    unit.entries_from(unit.root.extent.end).walk(&unit.root, note_parent, |entry, around| {
        if entry.tag == dw::DW_TAG_variable && around.is_empty() && namesakes.len() < MAX_NAMESAKES {
            let is_ambiguous = unit.variable_address(entry).is_some_and(|address| ambiguous.contains(&address));
            namesakes.extend(is_ambiguous.then_some(entry.extent.start));
        }
        if entry.tag == dw::DW_TAG_subprogram
            && let Ok(Some(code)) = unit.ranges(entry)
        {
            let own = code.iter().flat_map(|range| callees.starting_at(range.start));
            found.extend(own.map(|callee| (entry.extent.start, callee)));
        }
    })?;
    let read = |(entry, (function, inlined)): (usize, &(OldAddr, _))| {
        let (exporter, mut reader) = (
            Exporter { unit, abi, parents: &parents, namesakes: &namesakes, function: *function, inlined },
            unit.entries_from(entry),
        );
        let own = reader.read()?.map(|own| exporter.function(&own, &mut reader, 0)).transpose()?;
        Ok((*function, own.unwrap_or_default()))
    };
    found.into_iter().map(read).collect()
}

fn defines_variable(entry: &Die) -> bool {
    matches!(entry.tag, dw::DW_TAG_variable | dw::DW_TAG_formal_parameter) && entry.get(dw::DW_AT_declaration).is_none()
}

struct Exporter<'e> {
    unit: &'e DebugUnit<'e>,
    abi: &'e Abi,
    /// The offsets of functions and of what qualifies them, each with that of its parent unless that is the root.
    parents: &'e RangeMap<(usize, usize)>,
    /// The offsets of the file-scope variables to repeat.
    namesakes: &'e [usize],
    function: OldAddr,
    inlined: &'e RangeMap<Range<OldAddr>>,
}

impl Exporter<'_> {
    fn function(&self, entry: &Die, children: &mut DieReader, depth: usize) -> Result<PortableFunction> {
        let (attributes, mut inner) = self.declared(entry, dw::DW_AT_specification)?;
        let mut qualifiers = Vec::new();
        while let [(_, parent)] = *self.parents.starting_at(inner) {
            ensure!(qualifiers.len() < MAX_DEPTH, "its entries are nested too deeply");
            let outer = self.unit.entry_at(parent)?;
            qualifiers.extend(outer.as_qualifier().map(|tag| (tag, self.carried(&outer).collect())));
            inner = parent;
        }
        qualifiers.reverse();
        let mut children = self.children(entry, children, depth)?;
        // What is missing here, a debugger would look for in the abstract instance, and then in the file.
        let others = [&self.abstract_variables(entry)?[..], self.namesakes].concat();
        let mut taken = FxHashSet::default();
        children.iter().for_each(|child| _ = child.add_name(&mut taken));
        for other in others {
            let other = self.variable(&self.unit.entry_at(other)?)?;
            if other.add_name(&mut taken) {
                children.push(other);
            }
        }
        Ok(PortableFunction { declaration: Declaration { attributes, qualifiers }, children })
    }

    fn children(&self, parent: &Die, reader: &mut DieReader, depth: usize) -> Result<Vec<PortableEntry>> {
        ensure!(depth < MAX_DEPTH, "its entries are nested too deeply");
        let mut children = Vec::new();
        while parent.has_children
            && let Some(entry) = reader.read()?
        {
            let is_inlined = |code: &CodeRanges<Old>| code.iter().any(|range| !self.inlined.touching(range).is_empty());
            match (entry.tag, self.unit.ranges(&entry)?) {
                (dw::DW_TAG_lexical_block, None) => children.extend(self.children(&entry, reader, depth + 1)?),
                (dw::DW_TAG_lexical_block, Some(code)) if is_inlined(&code) => {
                    children.push(PortableEntry::Block(code, self.children(&entry, reader, depth + 1)?));
                }
                (dw::DW_TAG_inlined_subroutine, Some(code)) if is_inlined(&code) => {
                    let number = |name| entry.get(name).map(|found| found.value as u32);
                    let [line, column] = [dw::DW_AT_call_line, dw::DW_AT_call_column].map(|at| number(at).unwrap_or(0));
                    let place = number(dw::DW_AT_call_file).map(|file| [file, line, column]);
                    children.push(PortableEntry::Call {
                        callee: self.function(&entry, reader, depth + 1)?,
                        code,
                        place,
                    });
                }
                _ => {
                    if defines_variable(&entry) {
                        children.push(self.variable(&entry)?);
                    }
                    reader.walk_children(&entry, |_, _| {})?;
                }
            }
        }
        Ok(children)
    }

    /// The offset of what an attribute refers to, if that is in this unit.
    fn within_unit(&self, reference: &Attribute) -> Option<usize> {
        self.unit
            .referent(reference)
            .filter(|offset| (self.unit.root.extent.end..self.unit.extent.end).contains(offset))
    }

    /// The offsets of the parameters and outermost variables in a function's abstract instance.
    fn abstract_variables(&self, function: &Die) -> Result<Vec<usize>> {
        let origin = function.get(dw::DW_AT_abstract_origin).and_then(|origin| self.within_unit(origin));
        let (Some(mut reader), mut found) = (origin.map(|origin| self.unit.entries_from(origin)), Vec::new()) else {
            return Ok(Vec::new());
        };
        let has_children = reader.read()?.is_some_and(|origin| origin.has_children);
        while has_children && let Some(child) = reader.read()? {
            found.extend(defines_variable(&child).then_some(child.extent.start));
            reader.walk_children(&child, |_, _| {})?;
        }
        Ok(found)
    }

    fn variable(&self, entry: &Die) -> Result<PortableEntry> {
        let attributes = self.declared(entry, dw::DW_AT_abstract_origin)?.0;
        Ok(PortableEntry::Variable(entry.tag, attributes, self.location(entry)?))
    }

    /// Gathers attributes from an entry and those that it completes, and returns also the offset of the last of them.
    /// Where the way leaves the unit, as after link-time optimization, a reference called `link` goes on.
    fn declared(&self, entry: &Die, link: DwAt) -> Result<(PortableAttributes, usize)> {
        let (mut attributes, mut last) = (PortableAttributes::new(), None::<Die>);
        for _ in 0..MAX_LINKS {
            let current = last.as_ref().unwrap_or(entry);
            let new: Vec<_> = self.carried(current).filter(|new| attributes.iter().all(|old| old.0 != new.0)).collect();
            attributes.extend(new);
            let Some(next) = current.any_of(&[dw::DW_AT_abstract_origin, dw::DW_AT_specification]) else { break };
            let Some(offset) = self.within_unit(next) else {
                attributes.extend(self.value(next).map(|value| (link, value)));
                break;
            };
            last = Some(self.unit.entry_at(offset)?);
        }
        Ok((attributes, last.as_ref().unwrap_or(entry).extent.start))
    }

    fn carried(&self, entry: &Die) -> impl Iterator<Item = (DwAt, PortableValue)> {
        let carried = entry.attributes.iter().filter(|attribute| CARRIED.contains(&attribute.name));
        carried.filter_map(|attribute| Some((attribute.name, self.value(attribute)?)))
    }

    fn value(&self, attribute: &Attribute) -> Option<PortableValue> {
        let (unit, form) = (self.unit, attribute.form);
        if let Some((text, offset)) = unit.string(attribute) {
            return Some(PortableValue::Text(text.into(), offset.filter(|_| !unit.is_split)));
        }
        let reference = match form {
            dw::DW_FORM_implicit_const => {
                let mut number = Vec::new();
                push_sleb(&mut number, attribute.value as i64);
                return Some(PortableValue::Plain(dw::DW_FORM_sdata, number));
            }
            dw::DW_FORM_data1
            | dw::DW_FORM_data2
            | dw::DW_FORM_data4
            | dw::DW_FORM_data8
            | dw::DW_FORM_data16
            | dw::DW_FORM_sdata
            | dw::DW_FORM_udata
            | dw::DW_FORM_flag
            | dw::DW_FORM_flag_present
            | dw::DW_FORM_block
            | dw::DW_FORM_block1 => {
                return Some(PortableValue::Plain(form, unit.bytes(&attribute.field).into()));
            }
            dw::DW_FORM_GNU_ref_alt
            | dw::DW_FORM_GNU_strp_alt
            | dw::DW_FORM_strp_sup
            | dw::DW_FORM_ref_sup4
            | dw::DW_FORM_ref_sup8
            | dw::DW_FORM_ref_sig8 => PortableValue::Elsewhere(form, attribute.value, attribute.field.len()),
            _ => PortableValue::Entry(unit.referent(attribute)?),
        };
        (!unit.is_split).then_some(reference)
    }

    fn location(&self, variable: &Die) -> Result<PortableLocation> {
        let unit = self.unit;
        let is_portable = |expression: &[u8]| !unit.needs_frame(expression, self.abi) && !unit.needs_unit(expression);
        let Some(location) = variable.get(dw::DW_AT_location) else { return Ok(PortableLocation::Unknown) };
        if let Some(address) = unit.variable_address(variable) {
            return Ok(PortableLocation::Fixed([&[dw::DW_OP_addr.0][..], &address.to_le_bytes()].concat()));
        }
        if !unit.is_location_list(location) {
            let expression = unit.expression(location).filter(|expression| is_portable(expression));
            return Ok(expression.map_or(PortableLocation::Unknown, |fixed| PortableLocation::Fixed(fixed.into())));
        }
        let mut list = Vec::new();
        unit.for_each_location(location, |code, expression| {
            let is_inlined = code == (self.function..self.function) || !self.inlined.touching(&code).is_empty();
            if is_inlined && code != everywhere() && is_portable(expression) {
                list.push((code, expression.into()));
            }
        })?;
        Ok(PortableLocation::List(list))
    }
}
