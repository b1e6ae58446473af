//! Rewrites all units side by side, and puts the sections together from what each of them changes.

use std::borrow::Cow;

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use super::changes::NewOffsets;
use super::copies::Copies;
use super::entries::Abbreviations;
use super::files::{Companion, Paths};
use super::foreign::{self, AllImports};
use super::lines::LineChanges;
use super::sections::{Contribution, DebugSections, PerSection, Sect, SectionEdit, new_section};
use super::source_files::LineStrings;
use super::splice::Splicer;
use super::split::{SplitFiles, find_package};
use super::unit::DebugUnit;
use super::units::RewrittenUnit;
use super::{indexes, lines};
use crate::elf::Section;

/// More units than this with faults are only counted.
const MAX_WARNINGS: usize = 3;

#[derive(Default)]
pub struct RewrittenDwarf<'a> {
    pub edits: Vec<SectionEdit<'a>>,
    pub companions: Vec<Companion>,
    pub warnings: Vec<String>,
}

/// `headers` are those of the file that holds the debug information.
pub fn rewrite<'a>(headers: &[Section<'a>], copies: &Copies, paths: Paths) -> Result<RewrittenDwarf<'a>> {
    let found = Sect::all().map(|id| id.find(headers));
    let decompress = |index: &Option<usize>| index.map_or(Ok(Cow::default()), |index| headers[index].content());
    let contents: Vec<_> = found.par_iter().with_max_len(1).map(decompress).collect();
    let contents = contents.into_iter().collect::<Result<Box<[_]>>>()?;
    let sections = Sect::all().map(|id| &*contents[id]);

    let package = find_package(paths);
    let split = SplitFiles::new(package.as_ref(), paths)?;
    let (imports, mut warnings) = (foreign::find(headers, &sections, copies, &split), Vec::new());
    if let count @ 1.. = imports.lost_calls {
        warnings.push(format!("damaged debug information hides {count} calls that were inlined from other units"));
    }
    let units = find_units(&sections, &mut warnings).into_par_iter();
    let units = units.map_init(Abbreviations::default, |abbreviations, (id, start)| {
        RewrittenUnit::new(start, DebugUnit::read(&sections, id, start, abbreviations), copies, &split, &imports)
    });
    let mut units: Vec<_> = units.collect();
    let mut splices = sections.map(Splicer::new);
    rewrite_lines(&mut units, copies, &imports, &mut splices)?;
    report(&units, &mut warnings);
    let starts = join(&mut units, &mut splices)?;
    let halves = units.iter_mut().zip(starts).filter_map(|(unit, starts)| Some((unit.split.take()?, starts)));
    let companions = split.finish(halves.collect())?;
    let new_code = units.iter().flat_map(|unit| unit.new_code.iter().map(|code| (unit.start, code.clone())));
    let importers = units.iter().filter_map(|unit| Some((unit.start, imports.by_line_table.get(&unit.lines?)?)));
    let new_names: Vec<_> = importers.flat_map(|(unit, own)| own.names().map(move |name| (name, unit))).collect();
    let mut edits = indexes::update(headers, &new_code.collect(), &new_names, &mut splices);

    let store = |(id, splice): (Sect, Splicer)| match (found[id], &contents[id]) {
        (None, _) => Ok(SectionEdit::Add(new_section(id.name()), splice.over(&[]).finish())),
        (Some(index), Cow::Borrowed(old)) => Ok(SectionEdit::Replace(index, splice.over(old).finish())),
        (Some(index), Cow::Owned(_)) => {
            let packed = headers[index].in_kind(splice.finish())?;
            Ok(SectionEdit::Replace(index, packed.into_iter().map(|piece| piece.into_owned().into()).collect()))
        }
    };
    let changed = Sect::all().into_par_iter().zip(splices).with_max_len(1).filter(|(_, splice)| splice.is_changed());
    edits.extend(changed.map(store).collect::<Result<Vec<_>>>()?);
    Ok(RewrittenDwarf { edits, companions, warnings })
}

/// The section and offset of each unit. Linkers may pad between them with zeros.
fn find_units(sections: &DebugSections, warnings: &mut Vec<String>) -> Vec<(Sect, usize)> {
    let mut units = Vec::new();
    for id in [Sect::Info, Sect::Types] {
        let mut end = 0;
        for (extent, body) in Contribution::all(sections[id]) {
            units.extend((!body.is_empty()).then_some((id, extent.start)));
            end = extent.end;
        }
        if sections[id][end..].iter().any(|&byte| byte != 0) {
            warnings.push(format!("{} is damaged from offset {end:#x} on", id.name()));
        }
    }
    units
}

fn rewrite_lines(
    units: &mut [RewrittenUnit],
    copies: &Copies,
    imports: &AllImports,
    splices: &mut PerSection<Splicer>,
) -> Result<()> {
    let end_of_strings = splices[Sect::LineStr].old.len();
    let (mut strings, splice) = (LineStrings::new(end_of_strings), &mut splices[Sect::Line]);
    let (section, imports) = (splice.old, |table| imports.by_line_table.get(&table));
    let mut tables: Vec<_> = units.iter_mut().filter_map(|unit| Some((unit.lines?, unit))).collect();
    tables.sort_by_key(|table| table.0);
    tables.dedup_by_key(|table| table.0);
    let rewritten = tables
        .into_par_iter()
        .map(|(at, unit)| (lines::rewrite(section, at, unit.breaks_on_entries, copies, imports(at)), unit));
    let mut free_from = 0;
    for (result, unit) in rewritten.collect::<Vec<_>>() {
        match result {
            Ok(LineChanges { table, replacements, calls }) if table.start >= free_from => {
                unit.changes.place_calls(&calls);
                unit.split.iter_mut().for_each(|split| split.changes.place_calls(&calls));
                imports(table.start).map_or(Ok(()), |imports| imports.files.write(splice, &mut strings))?;
                replacements.into_iter().for_each(|(old, new)| _ = splice.replace(old, new));
                let size = splice.shifts.apply(table.end) - splice.shifts.apply(table.start);
                splice.patch(table.start, &table.length_field(size));
                free_from = table.end;
            }
            Ok(_) => unit.error = Some(anyhow!("its line table overlaps another")),
            Err(error) => unit.error = Some(error.context("bad line table")),
        }
    }
    splices[Sect::LineStr].replace(end_of_strings..end_of_strings, strings.added);
    Ok(())
}

fn report(units: &[RewrittenUnit], warnings: &mut Vec<String>) {
    let mut faulty = units.iter().filter_map(|unit| Some((unit, unit.error.as_ref()?)));
    for (unit, error) in faulty.by_ref().take(MAX_WARNINGS) {
        let name = if unit.name.is_empty() { format!("the unit at {:#x}", unit.start) } else { unit.name.clone() };
        warnings.push(format!("the debug information of {name} is not fully updated: {error:#}"));
    }
    if let more @ 1.. = faulty.count() {
        warnings.push(format!("the debug information of {more} more units is not fully updated"));
    }
}

/// Places what each unit adds and fills in all deferred fields. Returns where each unit's additions start.
fn join(units: &mut [RewrittenUnit], splices: &mut PerSection<Splicer>) -> Result<Vec<PerSection<usize>>> {
    let sizes = splices.each_ref().map(|splice| splice.old.len());
    let (mut new, mut ends, mut starts) = (NewOffsets::default(), sizes, Vec::new());
    for RewrittenUnit { changes, .. } in &*units {
        let mut own = ends;
        ends = Sect::all().map(|id| own[id] + changes.added[id].len());
        if let len @ 1.. = changes.added[Sect::Info].len() {
            own[Sect::Info] = new.entries.replace(changes.insertion..changes.insertion, len);
            changes.copied.iter().for_each(|&(entry, copy)| new.copies.push((entry, own[Sect::Info] + copy)));
        }
        starts.push(own);
    }
    for (RewrittenUnit { changes, .. }, starts) in units.iter_mut().zip(&starts) {
        changes.apply(splices, starts, &new)?;
        for (id, added) in Sect::all().into_iter().zip(std::mem::take(&mut changes.added)) {
            let at = if id == Sect::Info { changes.insertion } else { sizes[id] };
            splices[id].replace(at..at, added);
        }
    }
    Ok(starts)
}
