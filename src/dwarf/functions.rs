//! Describes the copy of each moved function by a copy of its entries, at the end of its unit.
//!
//! One tree for both copies would be smaller. But gdb sets one breakpoint per line and block, and a call site, a
//! label and the entry of an inlined call each have one address, so either copy would lose them.
//!
//! A callee that we have inlined is copied once more, as an inlined subroutine in the innermost scope of the call.
//! One of another unit comes in portable form.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::constants::{self as dw, DwAt, DwTag};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::copies::{Copies, CopyTable, InlinedCopy, NewLocations, join_locations, put_first};
use super::entries::{Attribute, Die, DieReader, MAX_DEPTH, is_aggregate, takes_locations};
use super::foreign::TableImports;
use super::imported::Origins;
use super::portable::{Declaration, PortableFunction};
use super::sections::Sect;
use super::survey::MovedSubprogram;
use super::unit::{CodeRanges, everywhere};
use super::writer::{DieWriter, Refer};
use crate::address::{New, NewAddr, Old, OldAddr, RangeMap};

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

/// Where the entries of an inlined callee come from.
#[derive(Clone, Copy)]
enum CalleeSource<'d> {
    /// Its entry in this unit, and the unit's offset of a new one that only names it, unless the compiler has made one.
    Own(usize, Option<u32>),
    /// With that offset too.
    Portable(&'d PortableFunction, u32),
}

/// What is known of a unit's code besides its entries.
#[derive(Clone, Copy)]
pub struct UnitCode<'d> {
    /// Empty for a skeleton, which leaves its entries to the other half.
    pub ranges: &'d RangeMap<Range<OldAddr>>,
    pub imports: Option<&'d TableImports>,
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
    callees: FxHashMap<OldAddr, CalleeSource<'d>>,
    origins: Origins<'d>,
    /// The inlined calls of the function that no scope has taken yet.
    waiting: Vec<&'d InlinedCopy>,
}

pub fn describe(writer: &mut DieWriter, copies: &Copies, moved: &[MovedSubprogram], code: UnitCode) -> Result<()> {
    let described: RangeMap<_> = moved.iter().flat_map(|function| function.ranges.iter().cloned()).collect();
    let calls = |range: &Range<OldAddr>| copies.inlined.within(range);
    let loose: Vec<_> = code.ranges.iter().flat_map(calls).filter(|loose| described.at(loose.call).is_none()).collect();
    let all = described.iter().flat_map(calls).chain(loose.iter().copied());
    let callees: FxHashSet<_> = all.map(|inlined| inlined.callee).collect();
    let others = callees.iter().filter(|&&callee| !described.has_start(callee));
    let portable: BTreeMap<_, _> =
        others.filter_map(|&callee| Some((callee, code.portable(callee, copies)?))).collect();

    let (unit, budget) = (writer.unit, writer.unit.extent.size() * 16);
    let (nested, open, sources, origins, waiting) = Default::default();
    let mut copier = DieCopier { writer, copies, budget, nested, open, callees: sources, origins, waiting };
    for (&callee, function) in &portable {
        let declare = |declaration| copier.origins.declare(copier.writer, declaration);
        let origins: Vec<_> = function.declarations().into_iter().map(declare).collect::<Result<_>>()?;
        copier.callees.insert(callee, CalleeSource::Portable(function, origins[0]));
    }
    for function in moved {
        if let Some(range) = function.ranges.iter().find(|range| callees.contains(&range.start)) {
            let origin = copier.write_origin(function)?;
            copier.callees.insert(range.start, CalleeSource::Own(function.entry, origin));
        }
    }
    for function in moved {
        if !copier.nested.contains(&function.entry) {
            copier.enter_namespaces(function)?;
            let own = function.ranges.iter().flat_map(calls);
            copier.waiting = own.filter(|inlined| copier.callees.contains_key(&inlined.callee)).collect();
            let scope =
                CopyScope { function: function.ranges[0].start, table: &copies.table, is_inlined: false, depth: 0 };
            copier.copy_next(&mut unit.entries_from(function.entry), scope)?;
        }
    }
    copier.open.drain(..).for_each(|_| copier.writer.end_children());
    copier.write_callers(loose)
}

impl<'d> UnitCode<'d> {
    /// A callee that this unit has no entry for. One that has no lines either stays a part of its call.
    fn portable(self, callee: OldAddr, copies: &Copies) -> Option<Cow<'d, PortableFunction>> {
        match self.imports.and_then(|imports| imports.callees.get(&callee)) {
            Some(imported) if let Some(function) = &imported.function => return Some(Cow::Borrowed(function)),
            None if self.ranges.at(callee).is_none() => return None,
            _ => {}
        }
        let declaration = Declaration::of_symbol(copies.function_around(callee)?.1)?;
        Some(Cow::Owned(PortableFunction { declaration, children: Vec::new() }))
    }
}

/// Whether an attribute ties its entry to particular code, or to its old neighbours.
fn is_placing(name: DwAt) -> bool {
    let is_range = matches!(name, dw::DW_AT_low_pc | dw::DW_AT_high_pc | dw::DW_AT_ranges | dw::DW_AT_start_scope);
    let is_point = matches!(name, dw::DW_AT_entry_pc | dw::DW_AT_call_pc | dw::DW_AT_call_return_pc);
    let is_view = matches!(name, dw::DW_AT_GNU_locviews | dw::DW_AT_GNU_entry_view);
    is_range || is_point || is_view || name == dw::DW_AT_sibling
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
            wanted.extend(parent.as_qualifier().map(|tag| (tag, parent)));
        }
        let shared = self.open.iter().zip(&wanted).take_while(|(open, wanted)| **open == wanted.1.extent.start).count();
        self.open.drain(shared..).for_each(|_| self.writer.end_children());
        for (tag, parent) in &wanted[shared..] {
            self.writer.begin(*tag, true);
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
        self.writer.append_origin().map(Some)
    }

    /// Makes entries for the functions around calls that were inlined where the unit has only lines.
    fn write_callers(&mut self, mut calls: Vec<&'d InlinedCopy>) -> Result<()> {
        let copies = self.copies;
        let caller = |inlined: &InlinedCopy| copies.function_around(inlined.call).map(|function| function.0);
        calls.retain(|inlined| self.callees.contains_key(&inlined.callee));
        calls.sort_by_cached_key(|inlined| caller(inlined));
        for calls in calls.chunk_by(|one, other| caller(one) == caller(other)) {
            let Some((entry, symbol, code)) = copies.function_around(calls[0].call) else { continue };
            let Some(declaration) = Declaration::of_symbol(symbol) else { continue };
            self.writer.begin(dw::DW_TAG_subprogram, true);
            self.writer.put_portable(&declaration.attributes);
            self.writer.put_code(&copies.table.scope(&code), copies.table.starts(entry).next());
            self.writer.append();
            calls.iter().try_for_each(|&inlined| self.write_inlined(inlined, 1))?;
            self.writer.end_children();
        }
        Ok(())
    }

    fn write_inlined(&mut self, inlined: &'d InlinedCopy, depth: usize) -> Result<()> {
        let unit = self.writer.unit;
        let (callee, origin) = match self.callees[&inlined.callee] {
            CalleeSource::Own(entry, origin) => (unit.entry_at(entry)?, origin),
            CalleeSource::Portable(PortableFunction { children, .. }, origin) => {
                self.writer.begin(dw::DW_TAG_inlined_subroutine, !children.is_empty());
                self.append_call(inlined, Some(origin), &[everywhere()]);
                self.origins.write(self.writer, children, inlined);
                if !children.is_empty() {
                    self.writer.end_children();
                }
                return Ok(());
            }
        };
        self.writer.begin(dw::DW_TAG_inlined_subroutine, callee.has_children);
        self.writer.keep_all(&callee, |name| name == dw::DW_AT_abstract_origin);
        self.append_call(inlined, origin, &unit.ranges(&callee)?.unwrap_or_default());
        if callee.has_children {
            let scope = CopyScope { function: inlined.callee, table: &inlined.table, is_inlined: true, depth };
            let mut children = unit.entries_from(callee.extent.end);
            while self.copy_next(&mut children, scope)? {}
            self.writer.end_children();
        }
        Ok(())
    }

    /// Completes the entry of an inlined call. Its place in the source is filled in once the lines have been read.
    fn append_call(&mut self, inlined: &InlinedCopy, origin: Option<u32>, callee: &[Range<OldAddr>]) {
        if let Some(origin) = origin {
            self.writer.put(dw::DW_AT_abstract_origin, dw::DW_FORM_ref4, &origin.to_le_bytes());
        }
        let mut ranges = inlined.table.scope(callee);
        put_first(&mut ranges, inlined.entry);
        self.writer.put_code(&ranges, Some(inlined.entry));
        for name in [dw::DW_AT_call_file, dw::DW_AT_call_line, dw::DW_AT_call_column] {
            self.writer.put(name, dw::DW_FORM_data4, &[0; 4]);
        }
        self.writer.append();
        self.writer.changes.calls.push((inlined.call, self.writer.changes.added[Sect::Info].len() - 12));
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
                Some(expression) if scope.is_inlined && unit.needs_frame(expression, self.copies.abi()) => {}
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
        let mut locations = NewLocations::new();
        unit.for_each_location(old, |code, expression| {
            if is_inlined && unit.needs_frame(expression, self.copies.abi()) {
                return;
            }
            if code == everywhere() || is_shared && !code.is_empty() {
                locations.push((code.start.in_output()..code.end.in_output(), expression));
            }
            if code != everywhere() {
                table.add_location(function, code, expression, &mut locations);
            }
        })?;
        join_locations(&mut locations);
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
