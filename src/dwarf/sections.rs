//! Rewrites all units side by side, and puts the sections together from what each of them changes.

use std::borrow::Cow;

use anyhow::{Result, anyhow};
use object::elf as abi;
use rayon::prelude::*;

use super::copies::Copies;
use super::rules::InlineRules;
use super::splice::{Pieces, Shifts, Splice};
use super::split::Split;
use super::unit::{Contribution, Id, PerSection, Sections};
use super::units::{Rewriter, Rewritten};
use super::{Paths, Written, indexes, lines};
use crate::elf::Section;

/// More units than this with faults are only counted.
const MAX_WARNINGS: usize = 3;

pub enum Edit<'a> {
    Replace(usize, Pieces<'a>),
    Remove(usize),
    Add(Section<'static>, Pieces<'a>),
}

/// The debug sections of a file, decompressed.
pub struct Source<'a> {
    headers: &'a [Section<'a>],
    contents: Vec<Result<Cow<'a, [u8]>>>,
}

fn position(headers: &[Section], name: &str) -> Option<usize> {
    headers.iter().position(|header| header.is_called(name) && !header.is_loaded())
}

pub fn new_section(name: &'static str) -> Section<'static> {
    Section { name, kind: abi::SHT_PROGBITS, align: 1, ..Section::default() }
}

impl<'a> Source<'a> {
    pub fn is_in(headers: &[Section]) -> bool {
        position(headers, Id::Info.name()).is_some_and(|index| !headers[index].data.is_empty())
    }

    pub fn new(headers: &'a [Section<'a>]) -> Self {
        let content =
            |&(_, name): &(Id, &str)| position(headers, name).map_or(Ok(Cow::default()), |at| headers[at].content());
        Self { headers, contents: Id::ALL.par_iter().with_max_len(1).map(content).collect() }
    }

    pub fn update(&self, copies: &Copies, paths: Paths, written: &mut Written) -> Vec<Edit<'_>> {
        let mut attempt = Written::default();
        match self.try_update(copies, paths, &mut attempt) {
            Ok(edits) => {
                written.warnings.extend(attempt.warnings);
                written.companions.extend(attempt.companions);
                edits
            }
            Err(error) => {
                written.warnings.push(format!("the debug information describes only the old code: {error:#}"));
                Vec::new()
            }
        }
    }

    fn try_update(&self, copies: &Copies, paths: Paths, written: &mut Written) -> Result<Vec<Edit<'_>>> {
        let mut sections = Sections::default();
        for (section, content) in sections.0.iter_mut().zip(&self.contents) {
            *section = content.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        }
        let rules = if copies.inlined.is_empty() { InlineRules::default() } else { InlineRules::of(&sections) };
        if let count @ 1.. = copies.inlined.iter().filter(|inlined| !rules.allows(inlined.callee, inlined.call)).count()
        {
            written
                .warnings
                .push(format!("a debugger cannot stop inside {count} calls that were inlined from other units"));
        }
        let package = Split::find_package(paths.input).filter(|_| !paths.is_just_linked);
        let split = Split::new(package.as_ref(), paths)?;
        let [mut units, types] = [Id::Info, Id::Types].map(|id| rewrite_units(id, &sections, copies, &split, written));
        let compile_units = units.len();
        units.extend(types);

        let mut splices = PerSection::from_fn(|id| Splice::new(sections[id]));
        let line_shifts = rewrite_lines(sections[Id::Line], &mut units, copies, &mut splices[Id::Line]);
        report(&units, written);
        let (info_shifts, starts) = join(&mut units, &sections, &line_shifts, &mut splices)?;
        written.companions.extend(split.finish(&mut units, &starts)?);

        let units = &units[..compile_units];
        let mut edits = Vec::new();
        if units.iter().any(|unit| !unit.new_code.is_empty()) {
            indexes::update_address_ranges(sections[Id::Aranges], units, &info_shifts, &mut splices[Id::Aranges]);
            edits = indexes::update_others(self.headers, units, &info_shifts, sections[Id::Types].is_empty());
        }
        let changed = splices.0.into_par_iter().zip(Id::ALL).with_max_len(1).filter(|(splice, _)| splice.is_changed());
        let stored = changed.map(|(splice, (_, name))| match position(self.headers, name) {
            Some(index) => Ok(Edit::Replace(index, self.headers[index].in_kind(splice.finish())?)),
            None => Ok(Edit::Add(new_section(name), splice.finish())),
        });
        edits.extend(stored.collect::<Result<Vec<_>>>()?);
        Ok(edits)
    }
}

fn rewrite_units(id: Id, sections: &Sections, copies: &Copies, split: &Split, written: &mut Written) -> Vec<Rewritten> {
    // Linkers may pad between units with zeros.
    let extents: Vec<_> = Contribution::all(sections[id]).map(|(extent, body)| (extent, body.is_empty())).collect();
    let end = extents.last().map_or(0, |last| last.0.end);
    if sections[id][end..].iter().any(|&byte| byte != 0) {
        written.warnings.push(format!("{} is damaged from offset {end:#x} on", id.name()));
    }
    let units = extents.par_iter().filter(|unit| !unit.1);
    units
        .map_init(|| Rewriter::new(sections, copies, split), |rewriter, unit| rewriter.rewrite(id, unit.0.start))
        .collect()
}

fn rewrite_lines(section: &[u8], units: &mut [Rewritten], copies: &Copies, splice: &mut Splice) -> Shifts {
    let mut tables: Vec<_> = units.iter().enumerate().filter_map(|(index, unit)| Some((unit.lines?, index))).collect();
    tables.sort_unstable();
    tables.dedup_by_key(|table| table.0);
    let rewrite =
        |&(offset, index): &(usize, usize)| lines::rewrite(section, offset, units[index].breaks_on_entries, copies);
    let results: Vec<_> = tables.par_iter().map(rewrite).collect();
    let (mut shifts, mut free_from) = (Shifts::default(), 0);
    for (result, (_, index)) in results.into_iter().zip(tables) {
        match result {
            Ok(lines::Rewritten { table, replacements, calls }) if table.start >= free_from => {
                units[index].changes.place_calls(&calls);
                units[index].split.iter_mut().for_each(|split| split.changes.place_calls(&calls));
                for (old, new) in replacements {
                    shifts.replace(old.clone(), new.len());
                    splice.replace(old, new);
                }
                let size = shifts.apply(table.end as u64) - shifts.apply(table.start as u64);
                splice.patch(table.start, &table.length_field(size as usize));
                free_from = table.end;
            }
            Ok(_) => units[index].trouble = Some(anyhow!("its line table overlaps another")),
            Err(error) => units[index].trouble = Some(error.context("bad line table")),
        }
    }
    shifts
}

fn report(units: &[Rewritten], written: &mut Written) {
    let mut troubled = units.iter().filter_map(|unit| Some((unit, unit.trouble.as_ref()?)));
    for (unit, error) in troubled.by_ref().take(MAX_WARNINGS) {
        let name = if unit.name.is_empty() { format!("the unit at {:#x}", unit.start) } else { unit.name.clone() };
        written.warnings.push(format!("the debug information of {name} is not fully updated: {error:#}"));
    }
    if let more @ 1.. = troubled.count() {
        written.warnings.push(format!("the debug information of {more} more units is not fully updated"));
    }
}

/// Places what each unit adds and fills in all links. Returns the shifts of `.debug_info`, and where each unit's
/// additions start.
fn join(
    units: &mut [Rewritten],
    sections: &Sections,
    line_shifts: &Shifts,
    splices: &mut PerSection<Splice>,
) -> Result<(Shifts, Vec<PerSection<u64>>)> {
    let (mut info_shifts, mut ends) = (Shifts::default(), PerSection::from_fn(|id| sections[id].len() as u64));
    let (mut starts, mut copied) = (Vec::with_capacity(units.len()), Vec::new());
    for Rewritten { changes, .. } in &*units {
        let mut own = ends;
        ends = PerSection::from_fn(|id| own[id] + changes.added[id].len() as u64);
        if let len @ 1.. = changes.added[Id::Info].len() {
            own[Id::Info] = info_shifts.replace(changes.insertion..changes.insertion, len);
            copied.extend(changes.copied.iter().map(|&(entry, copy)| (entry as u64, own[Id::Info] + copy as u64)));
        }
        starts.push(own);
    }
    let copy_of = |entry| copied.binary_search_by_key(&entry, |pair| pair.0).ok().map(|index| copied[index].1);
    let locate = |id, offset, wants_copy: bool| match id {
        Id::Line => line_shifts.apply(offset),
        _ => wants_copy.then(|| copy_of(offset)).flatten().unwrap_or_else(|| info_shifts.apply(offset)),
    };
    for (Rewritten { changes, .. }, starts) in units.iter_mut().zip(&starts) {
        changes.apply(splices, starts, locate)?;
        for (added, (id, _)) in std::mem::take(&mut changes.added).0.into_iter().zip(Id::ALL) {
            match id {
                Id::Info => splices[id].replace(changes.insertion..changes.insertion, added),
                _ => splices[id].append(added),
            }
        }
    }
    Ok((info_shifts, starts))
}
