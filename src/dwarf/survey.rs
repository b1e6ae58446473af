//! The one pass over a unit's old entries. It notes the offsets that have to follow when sections grow, keeps
//! breakpoints out of the jumps to new code, and finds the functions that have copies.

use std::ops::Range;

use anyhow::Result;
use gimli::constants as dw;
use smallvec::SmallVec;

use super::copies::Copies;
use super::entries::Die;
use super::unit::CodeRanges;
use super::writer::{DieWriter, Refer};
use crate::address::{New, NewAddr, Old, OldAddr};

/// A function with copied code.
pub struct MovedSubprogram {
    pub entry: usize,
    pub ranges: CodeRanges<Old>,
    /// The entries around it, outermost first and without the root.
    pub parents: SmallVec<[usize; 4]>,
}

pub struct Survey<'s, 'u> {
    writer: &'s mut DieWriter<'u>,
    copies: &'s Copies<'s>,
    /// The new code of the unit, which its root is to cover.
    new_code: &'s [Range<NewAddr>],
    pub moved: Vec<MovedSubprogram>,
    pub has_location_lists: bool,
    /// The first thing that went wrong without ending the pass.
    pub error: Option<anyhow::Error>,
}

/// What became of an old entry.
#[derive(PartialEq)]
enum Adjusted {
    Kept,
    Overwritten,
}

impl<'s, 'u> Survey<'s, 'u> {
    pub fn new(writer: &'s mut DieWriter<'u>, copies: &'s Copies, new_code: &'s [Range<NewAddr>]) -> Self {
        Self { writer, copies, new_code, moved: Vec::new(), has_location_lists: false, error: None }
    }

    pub fn run(&mut self) -> Result<()> {
        let root = &self.writer.unit.root;
        self.visit(root, |survey| survey.extend_root(root));
        let mut reader = self.writer.unit.entries_from(root.extent.end);
        reader.walk_children(root, |entry, parents| self.visit(entry, |survey| survey.adjust(entry, parents)))?;
        self.writer.changes.insertion = reader.position() - usize::from(root.has_children);
        Ok(())
    }

    fn visit(&mut self, entry: &Die, adjust: impl FnOnce(&mut Self) -> Result<Adjusted>) {
        let has_new_code = !self.new_code.is_empty();
        let adjusted = if has_new_code { adjust(self) } else { Ok(Adjusted::Kept) };
        let is_kept = adjusted.map_err(|error| self.error.get_or_insert(error)).ok() != Some(Adjusted::Overwritten);
        for attribute in &entry.attributes {
            if self.writer.unit.is_location_list(attribute) {
                self.has_location_lists = true;
                if let Err(error) = self.writer.follow_list(attribute) {
                    self.error.get_or_insert(error);
                }
            } else if is_kept {
                let may_have_copy = has_new_code || attribute.form == dw::DW_FORM_ref_addr;
                let wants_copy = may_have_copy && entry.names_callee(attribute);
                self.writer.follow(attribute, if wants_copy { Refer::ToCopy } else { Refer::ToOriginal });
            }
        }
    }

    /// Gives the root more ranges. Its low address stays, as the base of the old lists.
    fn extend_root(&mut self, root: &Die) -> Result<Adjusted> {
        let Some(old) = self.writer.unit.ranges(root)? else { return Ok(Adjusted::Kept) };
        let old = old.iter().map(|range| range.start.in_output()..range.end.in_output());
        let ranges: Vec<_> = old.chain(self.new_code.iter().cloned()).collect();
        if let Some(old) = root.get(dw::DW_AT_ranges) {
            let list = self.writer.add_ranges(&ranges);
            self.writer.repoint(old, list);
            return Ok(Adjusted::Kept);
        }
        // An assembler stores the size in too few bytes to make room, but has no lists.
        let keeps_base = !root.is_assembly();
        if !keeps_base {
            self.writer.base = NewAddr::ZERO;
        }
        self.writer.begin(root.tag, root.has_children);
        self.writer.keep_all(root, |name| name != dw::DW_AT_high_pc && (keeps_base || name != dw::DW_AT_low_pc));
        self.writer.put_ranges(&ranges);
        self.writer.overwrite(root).map(|()| Adjusted::Overwritten)
    }

    /// Moves the start of an entry's code out of any detour, and notes a function that has a copy.
    fn adjust(&mut self, entry: &Die, parents: &[usize]) -> Result<Adjusted> {
        let (unit, copies) = (self.writer.unit, self.copies);
        let is_in_detour = |name| match entry.get(name).filter(|attribute| attribute.is_address()) {
            Some(attribute) => unit.address(attribute).map(|address| copies.detours.at(address).is_some()),
            None => Ok(false),
        };
        if entry.tag == dw::DW_TAG_label && is_in_detour(dw::DW_AT_low_pc)? {
            return self.set_ranges(entry, None);
        }
        let Some(ranges) = unit.ranges(entry)? else { return Ok(Adjusted::Kept) };
        let is_function = entry.tag == dw::DW_TAG_subprogram;
        if is_function && ranges.iter().any(|range| copies.table.has_any(range)) {
            self.moved.push(MovedSubprogram {
                entry: entry.extent.start,
                ranges: ranges.clone(),
                parents: parents.into(),
            });
        }
        // A function keeps its entry, so that a debugger can call it. The line table moves its breakpoint on.
        let later_start = |range: &Range<OldAddr>| {
            let detour = copies.detours.at(range.start)?;
            let is_kept =
                is_function && detour.is_entry && detour.code.start == range.start && detour.code.end < range.end;
            (!is_kept).then_some(detour.code.end)
        };
        if ranges.iter().find_map(later_start).is_none() && (is_function || !is_in_detour(dw::DW_AT_entry_pc)?) {
            return Ok(Adjusted::Kept);
        }
        let trimmed = ranges.iter().map(|old| later_start(old).unwrap_or(old.start).in_output()..old.end.in_output());
        self.set_ranges(entry, Some(trimmed.filter(|range| !range.is_empty()).collect()))
    }

    /// Gives an entry other ranges, or no address at all.
    fn set_ranges(&mut self, entry: &Die, ranges: Option<CodeRanges<New>>) -> Result<Adjusted> {
        // An offset moves within the entry if another attribute goes; an index stays valid anywhere.
        let has_entry = entry.get(dw::DW_AT_entry_pc).is_some();
        let kept = entry.get(dw::DW_AT_ranges).filter(|list| !has_entry || list.form == dw::DW_FORM_rnglistx);
        self.writer.begin(entry.tag, entry.has_children);
        self.writer.keep_all(entry, |name| match name {
            dw::DW_AT_ranges => kept.is_some(),
            _ => !matches!(name, dw::DW_AT_low_pc | dw::DW_AT_high_pc | dw::DW_AT_entry_pc | dw::DW_AT_GNU_entry_view),
        });
        match (ranges, kept) {
            (Some(ranges), Some(old)) => {
                let list = self.writer.add_ranges(&ranges);
                self.writer.repoint(old, list);
                if !has_entry {
                    return Ok(Adjusted::Kept);
                }
            }
            (Some(ranges), None) => self.writer.put_ranges(&ranges),
            (None, _) => {}
        }
        self.writer.overwrite(entry).map(|()| Adjusted::Overwritten)
    }
}
