//! The one pass over a unit's old entries. It notes the offsets that have to follow when sections grow, keeps
//! breakpoints out of the jumps to new code, and finds the functions that have copies.

use std::ops::Range;

use anyhow::Result;
use gimli::constants as dw;
use smallvec::SmallVec;

use super::copies::{Copies, Ranges};
use super::unit::{Abbreviation, Attribute, Attributes, is_address};
use super::writer::Writer;

/// A function with copied code.
pub struct Moved {
    pub entry: usize,
    pub ranges: Ranges,
    /// The entries around it, outermost first and without the root.
    pub parents: SmallVec<[usize; 4]>,
}

pub struct Survey<'s, 'u> {
    writer: &'s mut Writer<'u>,
    copies: &'s Copies<'s>,
    /// The new code of the unit, which its root is to cover.
    new_code: &'s [Range<u64>],
    has_moved_code: bool,
    pub moved: Vec<Moved>,
    pub has_location_lists: bool,
    /// The first thing that went wrong without ending the pass.
    pub trouble: Option<anyhow::Error>,
}

impl<'s, 'u> Survey<'s, 'u> {
    pub fn new(writer: &'s mut Writer<'u>, copies: &'s Copies, new_code: &'s [Range<u64>]) -> Self {
        let has_moved_code = !new_code.is_empty();
        Self { writer, copies, new_code, has_moved_code, moved: Vec::new(), has_location_lists: false, trouble: None }
    }

    pub fn run(&mut self) -> Result<()> {
        let unit = self.writer.unit;
        let (mut cursor, mut attributes) = (unit.cursor(unit.header.root_at), Attributes::default());
        let mut parents: Vec<usize> = Vec::new();
        loop {
            let start = cursor.position();
            if let Some(abbreviation) = cursor.next()? {
                match abbreviation.plain_size.filter(|_| !parents.is_empty()) {
                    Some(size) => cursor.skip(size)?,
                    None => {
                        cursor.read(abbreviation, &mut attributes)?;
                        self.visit(start..cursor.position(), abbreviation, &attributes, &parents);
                    }
                }
                if abbreviation.has_children {
                    parents.push(start);
                }
            } else {
                parents.pop();
            }
            if parents.is_empty() {
                self.writer.changes.insertion = start;
                return Ok(());
            }
        }
    }

    fn visit(&mut self, place: Range<usize>, abbreviation: &Abbreviation, attributes: &Attributes, parents: &[usize]) {
        let is_rewritten = self.has_moved_code
            && self.adjust(place, abbreviation, attributes, parents).unwrap_or_else(|error| {
                self.trouble.get_or_insert(error);
                false
            });
        for attribute in &attributes.0 {
            if attribute.is_location_list(self.writer.unit.version()) {
                self.has_location_lists = true;
                if let Err(error) = self.writer.follow_list(attribute) {
                    self.trouble.get_or_insert(error);
                }
            } else if !is_rewritten {
                let may_have_copy = self.has_moved_code || attribute.spec.form == dw::DW_FORM_ref_addr;
                self.writer.follow(attribute, may_have_copy && names_callee(abbreviation, attribute));
            }
        }
    }

    /// Returns whether the entry was written anew.
    fn adjust(
        &mut self,
        place: Range<usize>,
        abbreviation: &Abbreviation,
        attributes: &Attributes,
        parents: &[usize],
    ) -> Result<bool> {
        let (unit, copies) = (&self.writer.unit, self.copies);
        let is_in_hole = |name| match attributes.get(name).filter(|attribute| is_address(attribute.spec.form)) {
            Some(attribute) => unit.address(attribute).map(|address| copies.hole_at(address).is_some()),
            None => Ok(false),
        };
        if abbreviation.tag == dw::DW_TAG_label && is_in_hole(dw::DW_AT_low_pc)? {
            return self.rewrite(place, abbreviation, attributes, None);
        }
        let Some(mut ranges) = unit.ranges(attributes)? else { return Ok(false) };
        if parents.is_empty() {
            ranges.extend(self.new_code.iter().cloned());
            return self.cover(place, abbreviation, attributes, &ranges);
        }
        let is_function = abbreviation.tag == dw::DW_TAG_subprogram;
        if is_function && copies.table.has_any(&ranges) {
            self.moved.push(Moved { entry: place.start, ranges: ranges.clone(), parents: parents[1..].into() });
        }
        // A function keeps its entry, so that a debugger can call it. The line table moves its breakpoint on.
        let hole = |range: &Range<u64>| {
            let hole = copies.hole_at(range.start)?;
            let is_kept = is_function && hole.is_entry && hole.code.start == range.start && hole.code.end < range.end;
            (!is_kept).then_some(hole)
        };
        if !ranges.iter().any(|range| hole(range).is_some()) && (is_function || !is_in_hole(dw::DW_AT_entry_pc)?) {
            return Ok(false);
        }
        let trimmed = ranges.iter().map(|range| hole(range).map_or(range.start, |hole| hole.code.end)..range.end);
        let trimmed: Ranges = trimmed.filter(|range| !range.is_empty()).collect();
        self.rewrite(place, abbreviation, attributes, Some(&trimmed))
    }

    /// Gives an entry other ranges, or no address at all.
    fn rewrite(
        &mut self,
        place: Range<usize>,
        abbreviation: &Abbreviation,
        attributes: &Attributes,
        ranges: Option<&[Range<u64>]>,
    ) -> Result<bool> {
        // An offset moves within the entry if another attribute goes; an index stays valid anywhere.
        let has_entry = attributes.get(dw::DW_AT_entry_pc).is_some();
        let kept = attributes.get(dw::DW_AT_ranges).filter(|list| !has_entry || list.spec.form == dw::DW_FORM_rnglistx);
        self.begin_without(abbreviation, attributes, |name| match name {
            dw::DW_AT_ranges => kept.is_none(),
            dw::DW_AT_low_pc | dw::DW_AT_high_pc | dw::DW_AT_entry_pc | dw::DW_AT_GNU_entry_view => true,
            _ => false,
        });
        match ranges.zip(kept) {
            Some((ranges, list)) => {
                self.repoint(list, ranges);
                if !has_entry {
                    return Ok(false);
                }
            }
            None => ranges.into_iter().for_each(|ranges| self.writer.put_ranges(ranges)),
        }
        self.writer.overwrite(place, abbreviation).map(|()| true)
    }

    /// Gives the root more ranges. Its low address stays, as the base of the old lists.
    fn cover(
        &mut self,
        place: Range<usize>,
        abbreviation: &Abbreviation,
        attributes: &Attributes,
        ranges: &[Range<u64>],
    ) -> Result<bool> {
        if let Some(list) = attributes.get(dw::DW_AT_ranges) {
            self.repoint(list, ranges);
            return Ok(false);
        }
        // An assembler stores the size in too few bytes to make room, but has no lists.
        let is_assembly = attributes.is_assembly();
        if is_assembly {
            self.writer.unit.bases.address = 0;
        }
        self.begin_without(abbreviation, attributes, |name| {
            name == dw::DW_AT_high_pc || is_assembly && name == dw::DW_AT_low_pc
        });
        self.writer.put_ranges(ranges);
        self.writer.overwrite(place, abbreviation).map(|()| true)
    }

    fn repoint(&mut self, list: &Attribute, ranges: &[Range<u64>]) {
        let offset = self.writer.unit.add_ranges(ranges, &mut self.writer.changes);
        self.writer.repoint(list, self.writer.unit.range_section(), offset);
    }

    fn begin_without(
        &mut self,
        abbreviation: &Abbreviation,
        attributes: &Attributes,
        is_left_out: impl Fn(dw::DwAt) -> bool,
    ) {
        self.writer.begin(abbreviation.tag, abbreviation.has_children);
        for attribute in attributes.0.iter().filter(|attribute| !is_left_out(attribute.spec.name)) {
            self.writer.keep(attribute, false);
        }
    }
}

/// A debugger trusts a call site's account of the arguments only if the site names the function that is running.
pub fn names_callee(abbreviation: &Abbreviation, attribute: &Attribute) -> bool {
    attribute.spec.name == dw::DW_AT_call_origin
        || attribute.spec.name == dw::DW_AT_abstract_origin && abbreviation.tag == dw::DW_TAG_GNU_call_site
}
