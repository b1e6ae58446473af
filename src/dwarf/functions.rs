//! Describes the copy of each moved function by a copy of its entries, at the end of its unit.
//!
//! One tree for both copies would be smaller. But gdb sets one breakpoint per line and block, and a call site, a
//! label and the entry of an inlined call each have one address, so either copy would lose them.
//!
//! A callee that we have inlined is copied once more, as an inlined subroutine in the innermost scope of the call.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::constants::{self as dw, DwAt, DwTag};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::copies::{Copies, CopyTable, InlinedCopy};
use super::entries::{Attribute, Die, DieReader, takes_locations};
use super::sections::Sect;
use super::survey::MovedSubprogram;
use super::unit::{CodeRanges, everywhere};
use super::writer::{DieWriter, Refer};
use crate::address::{New, NewAddr, Old, OldAddr};

/// Far more than any compiler nests scopes, and few enough for the stack.
const MAX_DEPTH: usize = 1000;

/// The code that one copy of an entry stands for.
enum Coverage {
    None,
    Ranges {
        old: CodeRanges<Old>,
        new: CodeRanges<New>,
        entry: Option<NewAddr>,
    },
    /// A label or call site: one of its addresses, by attribute.
    Point(DwAt, NewAddr),
}

/// Whose entries are being copied, and for which new code.
#[derive(Clone, Copy)]
struct CopyScope<'d> {
    /// The old entry address of the function.
    function: OldAddr,
    table: &'d CopyTable,
    /// Whether the function is a callee that we have inlined.
    is_inlined: bool,
    depth: usize,
}

struct DieCopier<'d, 'u> {
    writer: &'d mut DieWriter<'u>,
    copies: &'d Copies<'d>,
    /// How many more entries may be written. Damaged input could otherwise multiply them without end.
    budget: usize,
    /// The functions that were described inside another.
    nested: FxHashSet<usize>,
    /// The namespaces that have been opened again.
    open: Vec<usize>,
    /// For each inlined callee: its entry, and the unit's offset of a new one that only names it.
    callees: FxHashMap<OldAddr, (usize, Option<u32>)>,
    /// The inlined calls of the function that no scope has taken yet.
    waiting: Vec<&'d InlinedCopy>,
}

pub fn describe<'d>(writer: &'d mut DieWriter, copies: &'d Copies, moved: &'d [MovedSubprogram]) -> Result<()> {
    let (unit, (nested, open, callees, waiting)) = (writer.unit, Default::default());
    let mut copier = DieCopier { writer, copies, budget: unit.extent.size() * 16, nested, open, callees, waiting };
    let calls = |function: &'d MovedSubprogram| function.ranges.iter().flat_map(|range| copies.inlined.within(range));
    let callees: FxHashSet<_> = moved.iter().flat_map(calls).map(|inlined| inlined.callee).collect();
    for function in moved {
        if let Some(range) = function.ranges.iter().find(|range| callees.contains(&range.start)) {
            let origin = copier.write_origin(function)?;
            copier.callees.insert(range.start, (function.entry, origin));
        }
    }
    for function in moved {
        if !copier.nested.contains(&function.entry) {
            copier.enter_namespaces(function)?;
            copier.waiting = calls(function).filter(|inlined| copier.callees.contains_key(&inlined.callee)).collect();
            let scope =
                CopyScope { function: function.ranges[0].start, table: &copies.table, is_inlined: false, depth: 0 };
            copier.copy_next(&mut unit.entries_from(function.entry), scope)?;
        }
    }
    copier.open.iter().for_each(|_| copier.writer.end_children());
    Ok(())
}

/// Whether an attribute ties its entry to particular code, or to its old neighbours.
fn is_placing(name: DwAt) -> bool {
    let is_range = matches!(name, dw::DW_AT_low_pc | dw::DW_AT_high_pc | dw::DW_AT_ranges | dw::DW_AT_start_scope);
    let is_point = matches!(name, dw::DW_AT_entry_pc | dw::DW_AT_call_pc | dw::DW_AT_call_return_pc);
    let is_view = matches!(name, dw::DW_AT_GNU_locviews | dw::DW_AT_GNU_entry_view);
    is_range || is_point || is_view || name == dw::DW_AT_sibling
}

fn is_aggregate(tag: DwTag) -> bool {
    matches!(tag, dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type)
}

/// The copy's variables go on using the old types. Only those that add plain names to a scope are repeated.
fn is_shared_type(tag: DwTag) -> bool {
    let is_plain = matches!(tag, dw::DW_TAG_base_type | dw::DW_TAG_subroutine_type);
    let is_array = matches!(tag, dw::DW_TAG_array_type | dw::DW_TAG_subrange_type);
    let is_qualified = matches!(tag, dw::DW_TAG_const_type | dw::DW_TAG_restrict_type | dw::DW_TAG_volatile_type);
    let is_pointer = matches!(tag, dw::DW_TAG_pointer_type | dw::DW_TAG_ptr_to_member_type);
    let is_reference = matches!(tag, dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type);
    is_aggregate(tag) || is_plain || is_array || is_qualified || is_pointer || is_reference
}

impl<'d, 'u> DieCopier<'d, 'u> {
    /// Opens the entries around a function that qualify its name, and closes the others. Returns its own.
    fn enter_namespaces(&mut self, function: &MovedSubprogram) -> Result<Die> {
        let (own, mut wanted) = (self.writer.unit.entry_at(function.entry)?, Vec::new());
        let is_declared_elsewhere = own.any_of(&[dw::DW_AT_specification, dw::DW_AT_abstract_origin]).is_some();
        for &parent in function.parents.iter().filter(|_| !is_declared_elsewhere) {
            let parent = self.writer.unit.entry_at(parent)?;
            let is_type = is_aggregate(parent.tag) || parent.tag == dw::DW_TAG_enumeration_type;
            if matches!(parent.tag, dw::DW_TAG_namespace | dw::DW_TAG_module)
                || is_type && parent.get(dw::DW_AT_name).is_some()
            {
                wanted.push(parent);
            }
        }
        let shared = self.open.iter().zip(&wanted).take_while(|(open, wanted)| **open == wanted.extent.start).count();
        self.open.drain(shared..).for_each(|_| self.writer.end_children());
        for parent in &wanted[shared..] {
            // A type cannot be opened again, but a namespace of its name qualifies a function in the same way.
            self.writer.begin(if parent.tag == dw::DW_TAG_module { parent.tag } else { dw::DW_TAG_namespace }, true);
            for attribute in [dw::DW_AT_name, dw::DW_AT_export_symbols].into_iter().filter_map(|name| parent.get(name))
            {
                self.writer.keep(attribute, Refer::ToOriginal);
            }
            self.writer.append();
            self.open.push(parent.extent.start);
        }
        Ok(own)
    }

    /// An inlined subroutine takes its name from an entry without code. Makes one, unless the compiler has.
    fn write_origin(&mut self, function: &MovedSubprogram) -> Result<Option<u32>> {
        let own = self.enter_namespaces(function)?;
        if own.get(dw::DW_AT_abstract_origin).is_some() {
            return Ok(None);
        }
        self.writer.begin(dw::DW_TAG_subprogram, false);
        self.writer.keep_all(&own, |name| !is_placing(name) && !takes_locations(name) && name != dw::DW_AT_inline);
        self.writer.put(dw::DW_AT_inline, dw::DW_FORM_data1, &[dw::DW_INL_inlined.0]);
        let offset = self.writer.append();
        Ok(Some((self.writer.changes.insertion - self.writer.unit.extent.start + offset).try_into()?))
    }

    fn write_inlined(&mut self, inlined: &'d InlinedCopy, depth: usize) -> Result<()> {
        let (unit, (callee, origin)) = (self.writer.unit, self.callees[&inlined.callee]);
        let callee = unit.entry_at(callee)?;
        let mut ranges = inlined.table.scope(&unit.ranges(&callee)?.unwrap_or_default());
        put_first(&mut ranges, inlined.entry);
        self.writer.begin(dw::DW_TAG_inlined_subroutine, callee.has_children);
        match origin {
            Some(origin) => self.writer.put(dw::DW_AT_abstract_origin, dw::DW_FORM_ref4, &origin.to_le_bytes()),
            None => self.writer.keep_all(&callee, |name| name == dw::DW_AT_abstract_origin),
        }
        self.writer.put_code(&ranges, Some(inlined.entry));
        for name in [dw::DW_AT_call_file, dw::DW_AT_call_line, dw::DW_AT_call_column] {
            self.writer.put(name, dw::DW_FORM_data4, &[0; 4]);
        }
        self.writer.append();
        self.writer.changes.calls.push((inlined.call, self.writer.changes.added[Sect::Info].len() - 12));
        if callee.has_children {
            let scope = CopyScope { function: inlined.callee, table: &inlined.table, is_inlined: true, depth };
            let mut children = unit.entries_from(callee.extent.end);
            while self.copy_next(&mut children, scope)? {}
            self.writer.end_children();
        }
        Ok(())
    }

    /// Copies the next entry and its children, once for each copy of its code. Returns false at the end of a list.
    fn copy_next(&mut self, reader: &mut DieReader<'u>, mut scope: CopyScope<'d>) -> Result<bool> {
        ensure!(scope.depth < MAX_DEPTH, "its entries are nested too deeply");
        let Some(entry) = reader.read()? else { return Ok(false) };
        let (children, copies) = (*reader, self.coverage(&entry, scope)?);
        if copies.is_empty() {
            reader.walk_children(&entry, |_, _| {})?;
        } else if scope.depth > 0 && entry.tag == dw::DW_TAG_subprogram {
            self.nested.insert(entry.extent.start);
        }
        scope.depth += 1;
        for coverage in &copies {
            self.budget = self.budget.checked_sub(1).context("its entries have too many copies")?;
            let old = if let Coverage::Ranges { old, .. } = coverage { &old[..] } else { &[] };
            if let (dw::DW_TAG_subprogram, [first, ..]) = (entry.tag, old) {
                scope.function = first.start;
            }
            let may_hold_calls = !scope.is_inlined && !old.is_empty();
            let is_inside = |inlined: &InlinedCopy| old.iter().any(|range| range.contains(&inlined.call));
            let has_children = entry.has_children || may_hold_calls && self.waiting.iter().copied().any(is_inside);
            self.writer.begin(entry.tag, has_children);
            self.write(&entry, coverage, scope)?;
            *reader = children;
            while entry.has_children && self.copy_next(reader, scope)? {}
            if may_hold_calls {
                // These are the calls that no inner scope has taken.
                let calls: Vec<_> = self.waiting.extract_if(.., |inlined| is_inside(inlined)).collect();
                calls.into_iter().try_for_each(|inlined| self.write_inlined(inlined, scope.depth))?;
            }
            if has_children {
                self.writer.end_children();
            }
        }
        Ok(true)
    }

    /// What each copy of an entry stands for.
    fn coverage(&self, entry: &Die, CopyScope { table, is_inlined, .. }: CopyScope) -> Result<SmallVec<[Coverage; 1]>> {
        let (unit, tag) = (self.writer.unit, entry.tag);
        if is_inlined && matches!(tag, dw::DW_TAG_subprogram | dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site) {
            return Ok(smallvec![]);
        }
        if let Some(old) = unit.ranges(entry)? {
            let Some(first) = old.first() else { return Ok(smallvec![]) };
            let (mut new, stated) = (table.scope(&old), entry.get(dw::DW_AT_entry_pc).filter(|pc| pc.is_address()));
            let entry = stated.map(|pc| unit.address(pc)).transpose()?.and_then(|old| table.starts(old).next());
            if tag == dw::DW_TAG_inlined_subroutine
                && let Some(start) = table.starts(first.start).next()
            {
                put_first(&mut new, start);
            }
            return Ok(if new.is_empty() { smallvec![] } else { smallvec![Coverage::Ranges { old, new, entry }] });
        }
        let Some(point) = entry.any_of(&[dw::DW_AT_call_return_pc, dw::DW_AT_call_pc, dw::DW_AT_low_pc]) else {
            let is_copied = tag != dw::DW_TAG_subprogram && !is_shared_type(tag);
            return Ok(is_copied.then_some(Coverage::None).into_iter().collect());
        };
        let (old, at) = (unit.address(point)?, |new| Coverage::Point(point.name, new));
        let is_return = point.name == dw::DW_AT_call_return_pc || tag == dw::DW_TAG_GNU_call_site;
        Ok(if is_return { self.copies.ends(old).map(at).collect() } else { table.starts(old).map(at).collect() })
    }

    /// Completes the copy of an entry that has been begun.
    fn write(&mut self, entry: &Die, coverage: &Coverage, scope: CopyScope) -> Result<()> {
        let unit = self.writer.unit;
        for attribute in entry.attributes.iter().filter(|attribute| !is_placing(attribute.name)) {
            match unit.expression(attribute) {
                Some(expression) if scope.is_inlined && unit.needs_frame(expression) => {}
                Some(_) => self.writer.keep(attribute, Refer::ToCopy),
                None if unit.is_location_list(attribute) => self.write_locations(entry, attribute, scope)?,
                None if attribute.name == dw::DW_AT_object_pointer || entry.names_callee(attribute) => {
                    self.writer.keep(attribute, Refer::ToCopy);
                }
                None => self.writer.keep(attribute, Refer::ToOriginal),
            }
        }
        match coverage {
            Coverage::None => {}
            Coverage::Point(name, address) => self.writer.put_address(*name, *address),
            Coverage::Ranges { new, entry, .. } => self.writer.put_code(new, *entry),
        }
        let copy = self.writer.append();
        let is_referred_to =
            matches!(entry.tag, dw::DW_TAG_subprogram | dw::DW_TAG_variable | dw::DW_TAG_formal_parameter);
        if is_referred_to && !scope.is_inlined {
            self.writer.changes.copied.push((entry.extent.start, copy));
        }
        Ok(())
    }

    fn write_locations(&mut self, entry: &Die, old: &Attribute, scope: CopyScope) -> Result<()> {
        let (unit, CopyScope { function, table, is_inlined, .. }) = (self.writer.unit, scope);
        // The bound of a variable-length array is such a variable. Both copies share the array's type, so one list
        // serves the old entry and its copy.
        let is_shared = entry.tag == dw::DW_TAG_variable && entry.get(dw::DW_AT_artificial).is_some() && !is_inlined;
        let mut locations = SmallVec::<[_; 16]>::new();
        unit.for_each_location(old, |code, expression| {
            if is_inlined && unit.needs_frame(expression) {
                return;
            }
            let mut add = |code| locations.push((code, expression));
            if code == everywhere() || is_shared && !code.is_empty() {
                add(code.start.in_output()..code.end.in_output());
            }
            if code == (function..function) {
                // GCC says where an argument is on entry by an empty range.
                table.starts(function).for_each(|new| add(new..new));
            } else if code != everywhere() {
                table.states(code).for_each(add);
            }
        })?;
        locations.sort_by_key(|(code, _)| (*code == everywhere(), code.start));
        locations.dedup_by(|(later, value), (earlier, earlier_value)| {
            let continues = later.start == earlier.end && value == earlier_value;
            if continues {
                earlier.end = later.end;
            }
            continues
        });
        if !locations.is_empty() {
            let list = self.writer.add_locations(&locations);
            self.writer.put_list(old.name, list);
            if is_shared {
                self.writer.repoint(old, list);
            }
        }
        Ok(())
    }
}

/// Makes `start` the start of the first range, where gdb breaks on an inlined call.
fn put_first(ranges: &mut CodeRanges<New>, start: NewAddr) {
    let Some(index) = ranges.iter().position(|range| range.contains(&start)) else { return };
    let first = start..std::mem::replace(&mut ranges[index].end, start);
    ranges.retain(|range| !Range::is_empty(range));
    ranges.insert(0, first);
}
