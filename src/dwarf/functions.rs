//! Describes the copy of each moved function by a copy of its entries, at the end of its unit.
//!
//! One tree for both copies would be smaller. But gdb sets one breakpoint per line and block, and a call site, a
//! label and the entry of an inlined call each have one address, so either copy would lose them.
//!
//! A callee that we have inlined is copied once more, as an inlined subroutine in the innermost scope of the call.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::constants::{self as dw, DwTag};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::copies::{Copies, Inlined, Ranges};
use super::lists::{EVERYWHERE, Location};
use super::survey::{Moved, names_callee};
use super::unit::{Abbreviation, Attribute, Attributes, Cursor, Id, is_address, takes_locations};
use super::writer::Writer;

/// Far more than any compiler nests scopes, and few enough for the stack.
const MAX_DEPTH: usize = 1000;

/// The code that one copy of an entry stands for.
enum Code {
    None,
    Ranges {
        old: Ranges,
        ranges: Ranges,
        entry: Option<u64>,
    },
    /// A label or call site: one of its addresses, by attribute.
    Point(dw::DwAt, u64),
}

struct Describer<'d, 'u> {
    writer: &'d mut Writer<'u>,
    copies: &'d Copies<'d>,
    attributes: Attributes,
    locations: Vec<Location<'u>>,
    /// The old entry address of the function.
    function: u64,
    /// The functions that were described inside another.
    nested: Vec<usize>,
    /// How many more entries may be written. Damaged input could otherwise multiply them without end.
    budget: usize,
    /// The namespaces that have been opened again.
    open: Vec<usize>,
    /// By old address, for each inlined callee: its entry, and the unit's offset of a new one that only names it.
    callees: FxHashMap<u64, (usize, Option<u32>)>,
    /// The inlined calls of the function that no scope has taken yet.
    waiting: Vec<&'d Inlined>,
    /// The inlined call whose callee is being copied.
    guest: Option<&'d Inlined>,
}

pub fn describe<'d>(writer: &'d mut Writer, copies: &'d Copies, moved: &'d [Moved]) -> Result<()> {
    let budget = (writer.unit.header.extent.end - writer.unit.header.extent.start) * 16;
    let (attributes, locations, nested, open, callees, waiting) = Default::default();
    let mut describer = Describer {
        writer,
        copies,
        attributes,
        locations,
        function: 0,
        nested,
        budget,
        open,
        callees,
        waiting,
        guest: None,
    };
    let calls = |function: &'d Moved| function.ranges.iter().flat_map(|range| copies.inlined_in(range));
    let callees: FxHashSet<_> = moved.iter().flat_map(calls).map(|inlined| inlined.callee).collect();
    for function in moved {
        if let Some(range) = function.ranges.iter().find(|range| callees.contains(&range.start)) {
            let origin = describer.write_origin(function)?;
            describer.callees.insert(range.start, (function.entry, origin));
        }
    }
    for function in moved {
        if describer.nested.binary_search(&function.entry).is_err() {
            describer.enter_namespaces(function)?;
            describer.waiting =
                calls(function).filter(|inlined| describer.callees.contains_key(&inlined.callee)).collect();
            describer.copy_next(&mut describer.writer.unit.cursor(function.entry), 0)?;
        }
    }
    describer.open.iter().for_each(|_| describer.writer.end_children());
    Ok(())
}

/// Whether an attribute ties its entry to particular code, or to its old neighbours.
fn is_placing(name: dw::DwAt) -> bool {
    matches!(
        name,
        dw::DW_AT_sibling
            | dw::DW_AT_low_pc
            | dw::DW_AT_high_pc
            | dw::DW_AT_ranges
            | dw::DW_AT_entry_pc
            | dw::DW_AT_call_pc
            | dw::DW_AT_call_return_pc
            | dw::DW_AT_start_scope
            | dw::DW_AT_GNU_locviews
            | dw::DW_AT_GNU_entry_view
    )
}

fn is_aggregate(tag: DwTag) -> bool {
    matches!(tag, dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type)
}

/// The copy's variables go on using the old types. Only those that add plain names to a scope are repeated.
fn is_shared_type(tag: DwTag) -> bool {
    is_aggregate(tag)
        || matches!(
            tag,
            dw::DW_TAG_array_type
                | dw::DW_TAG_base_type
                | dw::DW_TAG_const_type
                | dw::DW_TAG_pointer_type
                | dw::DW_TAG_ptr_to_member_type
                | dw::DW_TAG_reference_type
                | dw::DW_TAG_restrict_type
                | dw::DW_TAG_rvalue_reference_type
                | dw::DW_TAG_subrange_type
                | dw::DW_TAG_subroutine_type
                | dw::DW_TAG_volatile_type
        )
}

impl<'d, 'u> Describer<'d, 'u> {
    fn read(&mut self, entry: usize) -> Result<DwTag> {
        let mut cursor = self.writer.unit.cursor(entry);
        let abbreviation = cursor.next()?.context("an entry is missing")?;
        cursor.read(abbreviation, &mut self.attributes)?;
        Ok(abbreviation.tag)
    }

    /// The entries around a function that qualify its name.
    fn namespaces(&mut self, function: &Moved) -> Result<SmallVec<[usize; 4]>> {
        self.read(function.entry)?;
        let mut namespaces = SmallVec::new();
        if [dw::DW_AT_specification, dw::DW_AT_abstract_origin].iter().any(|&name| self.attributes.get(name).is_some())
        {
            return Ok(namespaces);
        }
        for &parent in &function.parents {
            let tag = self.read(parent)?;
            let is_type = is_aggregate(tag) || tag == dw::DW_TAG_enumeration_type;
            if matches!(tag, dw::DW_TAG_namespace | dw::DW_TAG_module)
                || is_type && self.attributes.get(dw::DW_AT_name).is_some()
            {
                namespaces.push(parent);
            }
        }
        Ok(namespaces)
    }

    fn enter_namespaces(&mut self, function: &Moved) -> Result<()> {
        let wanted = self.namespaces(function)?;
        let shared = self.open.iter().zip(&wanted).take_while(|(open, wanted)| open == wanted).count();
        self.open.drain(shared..).for_each(|_| self.writer.end_children());
        self.open.extend(&wanted[shared..]);
        wanted[shared..].iter().try_for_each(|&namespace| self.reopen(namespace))
    }

    /// An inlined subroutine takes its name from an entry without code. Makes one, unless the compiler has.
    fn write_origin(&mut self, function: &Moved) -> Result<Option<u32>> {
        self.enter_namespaces(function)?;
        self.read(function.entry)?;
        if self.attributes.get(dw::DW_AT_abstract_origin).is_some() {
            return Ok(None);
        }
        self.writer.begin(dw::DW_TAG_subprogram, false);
        for attribute in &self.attributes.0 {
            let name = attribute.spec.name;
            if !is_placing(name) && !takes_locations(name) && name != dw::DW_AT_inline {
                self.writer.keep(attribute, false);
            }
        }
        self.writer.put(dw::DW_AT_inline, dw::DW_FORM_data1, &[dw::DW_INL_inlined.0]);
        let offset = self.writer.append();
        Ok(Some((self.writer.changes.insertion - self.writer.unit.header.extent.start + offset).try_into()?))
    }

    fn write_inlined(&mut self, inlined: &'d Inlined, depth: usize) -> Result<()> {
        let (entry, origin) = self.callees[&inlined.callee];
        let mut cursor = self.writer.unit.cursor(entry);
        let abbreviation = cursor.next()?.context("an entry is missing")?;
        cursor.read(abbreviation, &mut self.attributes)?;
        let mut ranges = inlined.table.scope(&self.writer.unit.ranges(&self.attributes)?.unwrap_or_default());
        put_first(&mut ranges, inlined.entry);
        self.writer.begin(dw::DW_TAG_inlined_subroutine, abbreviation.has_children);
        match (origin, self.attributes.get(dw::DW_AT_abstract_origin)) {
            (None, Some(own)) => self.writer.keep(own, false),
            _ => self.writer.put(dw::DW_AT_abstract_origin, dw::DW_FORM_ref4, &origin.unwrap_or(0).to_le_bytes()),
        }
        self.put_code(&ranges, Some(inlined.entry));
        for name in [dw::DW_AT_call_file, dw::DW_AT_call_line, dw::DW_AT_call_column] {
            self.writer.put(name, dw::DW_FORM_data4, &[0; 4]);
        }
        self.writer.append();
        self.writer.changes.calls.push((inlined.call, self.writer.changes.added[Id::Info].len() - 12));
        if abbreviation.has_children {
            self.guest = Some(inlined);
            while self.copy_next(&mut cursor, depth + 1)? {}
            self.guest = None;
            self.writer.end_children();
        }
        Ok(())
    }

    /// The next inlined call that lies in a scope and in none of those before.
    fn next_waiting(&self, code: &Code) -> Option<usize> {
        let Code::Ranges { old, .. } = code else { return None };
        let is_inside = |inlined: &&Inlined| old.iter().any(|range| range.contains(&inlined.call));
        self.guest.is_none().then(|| self.waiting.iter().position(is_inside))?
    }

    fn put_code(&mut self, ranges: &[Range<u64>], entry: Option<u64>) {
        match ranges {
            [only] => self.writer.put_bounds(only),
            _ => self.writer.put_ranges(ranges),
        }
        if let Some(entry) = entry.filter(|&entry| !matches!(ranges, [only] if only.start == entry)) {
            self.writer.put_address(dw::DW_AT_entry_pc, entry);
        }
    }

    /// A type cannot be opened again, but a namespace of its name qualifies a function in the same way.
    fn reopen(&mut self, entry: usize) -> Result<()> {
        let tag = self.read(entry)?;
        self.writer.begin(if tag == dw::DW_TAG_module { tag } else { dw::DW_TAG_namespace }, true);
        for name in [dw::DW_AT_name, dw::DW_AT_export_symbols] {
            self.attributes.get(name).into_iter().for_each(|attribute| self.writer.keep(attribute, false));
        }
        self.writer.append();
        Ok(())
    }

    /// Copies the next entry and its children, once for each copy of its code. Returns false at the end of a list.
    fn copy_next(&mut self, cursor: &mut Cursor<'u>, depth: usize) -> Result<bool> {
        ensure!(depth < MAX_DEPTH, "its entries are nested too deeply");
        let entry = cursor.position();
        let Some(abbreviation) = cursor.next()? else { return Ok(false) };
        let values = *cursor;
        cursor.read(abbreviation, &mut self.attributes)?;
        let outer_function = self.function;
        let copies = self.find_code(abbreviation.tag)?;
        if copies.is_empty() && abbreviation.has_children {
            cursor.skip_children()?;
        }
        if !copies.is_empty() && depth > 0 && abbreviation.tag == dw::DW_TAG_subprogram {
            self.nested.push(entry);
        }
        for (index, code) in copies.iter().enumerate() {
            self.budget = self.budget.checked_sub(1).context("its entries have too many copies")?;
            if index > 0 {
                *cursor = values;
                cursor.read(abbreviation, &mut self.attributes)?;
            }
            let has_children = abbreviation.has_children || self.next_waiting(code).is_some();
            let copy = self.write(abbreviation, has_children, code)?;
            let is_referred_to =
                matches!(abbreviation.tag, dw::DW_TAG_subprogram | dw::DW_TAG_variable | dw::DW_TAG_formal_parameter);
            if is_referred_to && self.guest.is_none() {
                self.writer.changes.copied.push((entry, copy));
            }
            while abbreviation.has_children && self.copy_next(cursor, depth + 1)? {}
            while let Some(index) = self.next_waiting(code) {
                let inlined = self.waiting.remove(index);
                self.write_inlined(inlined, depth)?;
            }
            if has_children {
                self.writer.end_children();
            }
        }
        self.function = outer_function;
        Ok(true)
    }

    /// What each copy of the current entry stands for.
    fn find_code(&mut self, tag: DwTag) -> Result<SmallVec<[Code; 1]>> {
        let (unit, attributes) = (&self.writer.unit, &self.attributes);
        let copies = self.guest.map_or(&self.copies.table, |guest| &guest.table);
        let mut found = SmallVec::new();
        if self.guest.is_some()
            && matches!(tag, dw::DW_TAG_subprogram | dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site)
        {
            return Ok(found);
        }
        if let Some(old) = unit.ranges(attributes)? {
            let Some(first) = old.first().map(|range| range.start) else { return Ok(found) };
            if tag == dw::DW_TAG_subprogram {
                self.function = first;
            }
            let mut ranges = copies.scope(&old);
            let stated = attributes.get(dw::DW_AT_entry_pc).filter(|entry| is_address(entry.spec.form));
            let entry = stated.map(|entry| unit.address(entry)).transpose()?.and_then(|old| copies.starts(old).next());
            if let Some(start) = copies.starts(first).next().filter(|_| tag == dw::DW_TAG_inlined_subroutine) {
                put_first(&mut ranges, start);
            }
            found.extend((!ranges.is_empty()).then_some(Code::Ranges { old, ranges, entry }));
            return Ok(found);
        }
        let names = [dw::DW_AT_call_return_pc, dw::DW_AT_call_pc, dw::DW_AT_low_pc];
        match names.iter().find_map(|&name| attributes.get(name)) {
            Some(point) => {
                let (name, old) = (point.spec.name, unit.address(point)?);
                if name == dw::DW_AT_call_return_pc || tag == dw::DW_TAG_GNU_call_site {
                    found.extend(self.copies.ends(old).map(|new| Code::Point(name, new)));
                } else {
                    found.extend(copies.starts(old).map(|new| Code::Point(name, new)));
                }
            }
            None if tag == dw::DW_TAG_subprogram || is_shared_type(tag) => {}
            None => found.push(Code::None),
        }
        Ok(found)
    }

    fn write(&mut self, abbreviation: &Abbreviation, has_children: bool, code: &Code) -> Result<usize> {
        self.writer.begin(abbreviation.tag, has_children);
        let (unit, version) = (self.writer.unit, self.writer.unit.version());
        let attributes = std::mem::take(&mut self.attributes);
        // The bound of a variable-length array is such a variable, and both copies share the array's type.
        let is_bound = abbreviation.tag == dw::DW_TAG_variable && attributes.get(dw::DW_AT_artificial).is_some();
        for attribute in &attributes.0 {
            let needs_frame = || attribute.expression(version).is_some_and(|at| unit.needs_frame(unit.bytes(at)));
            match attribute.spec.name {
                name if is_placing(name) || self.guest.is_some() && needs_frame() => {}
                _ if attribute.is_location_list(version) => {
                    self.write_locations(attribute, is_bound && self.guest.is_none())?
                }
                dw::DW_AT_object_pointer => self.writer.keep_for_copy(attribute),
                _ if names_callee(abbreviation, attribute) => self.writer.keep_for_copy(attribute),
                _ => self.writer.keep(attribute, attribute.expression(version).is_some()),
            }
        }
        self.attributes = attributes;
        match code {
            Code::None => {}
            Code::Point(name, address) => self.writer.put_address(*name, *address),
            Code::Ranges { ranges, entry, .. } => self.put_code(ranges, *entry),
        }
        Ok(self.writer.append())
    }

    /// With `is_shared`, one list serves the old entry and its copy.
    fn write_locations(&mut self, list: &Attribute, is_shared: bool) -> Result<()> {
        let (unit, locations) = (&self.writer.unit, &mut self.locations);
        let (copies, function) =
            self.guest.map_or((&self.copies.table, self.function), |guest| (&guest.table, guest.callee));
        locations.clear();
        unit.for_each_location(list, |Location { code, expression }| {
            if self.guest.is_some() && unit.needs_frame(expression) {
                return;
            }
            if code == EVERYWHERE || is_shared && !code.is_empty() {
                locations.push(Location { code: code.clone(), expression });
            }
            if code == (function..function) {
                // GCC says where an argument is on entry by an empty range.
                locations.extend(copies.starts(function).map(|new| Location { code: new..new, expression }));
            } else if code != EVERYWHERE {
                locations.extend(copies.states(code).map(|code| Location { code, expression }));
            }
        })?;
        locations.sort_by_key(|location| (location.code == EVERYWHERE, location.code.start));
        locations.dedup_by(|later, earlier| {
            let continues = later.code.start == earlier.code.end && later.expression == earlier.expression;
            if continues {
                earlier.code.end = later.code.end;
            }
            continues
        });
        if !locations.is_empty() {
            let (id, offset) = (unit.location_section(), unit.add_locations(locations, &mut self.writer.changes));
            self.writer.put_list(list.spec.name, id, offset);
            if is_shared {
                self.writer.repoint(list, id, offset);
            }
        }
        Ok(())
    }
}

/// Makes `start` the start of the first range, where gdb breaks on an inlined call.
fn put_first(ranges: &mut Ranges, start: u64) {
    let Some(index) = ranges.iter().position(|range| range.contains(&start)) else { return };
    let first: Range<u64> = start..ranges[index].end;
    ranges[index].end = start;
    ranges.retain(|range| !Range::is_empty(range));
    ranges.insert(0, first);
}
