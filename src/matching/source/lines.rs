//! The source position of each address, with the calls that were inlined to get there, from DWARF.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::{AttributeValue, DebuggingInformationEntry, DwarfSections, EndianSlice, LittleEndian};
use rayon::prelude::*;

use crate::elf::Elf;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a> = gimli::Unit<Slice<'a>>;
type Die<'a> = DebuggingInformationEntry<Slice<'a>>;

/// A function's own body, or one that was inlined into another scope.
pub struct Scope {
    pub parent: Option<u32>,
    /// The linkage name if there is one.
    pub name: String,
    pub declared_at: u32,
    /// The line and discriminator of the inlined call.
    pub call: (u32, u32),
}

/// Holds from its address to the next row's.
#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    pub scope: Option<u32>,
    pub line: u32,
    pub discriminator: u32,
}

#[derive(Default)]
pub struct Lines {
    /// Parents come before their children.
    pub scopes: Vec<Scope>,
    rows: Vec<Row>,
}

impl Lines {
    /// Reads the compile units that hold any of the sorted `addresses`.
    pub fn read(elf: &Elf, addresses: &[u64]) -> Result<Lines> {
        let sections = load(elf)?;
        let debug = Debug::new(&sections)?;
        let is_wanted = |code: &Range<u64>| {
            addresses
                .get(addresses.partition_point(|&address| address < code.start))
                .is_some_and(|address| code.contains(address))
        };
        let wanted = debug.units.par_iter().filter(|unit| debug.unit_code(unit).iter().any(is_wanted));
        let mut all = Lines::default();
        for unit in wanted.map(|unit| debug.lines(unit)).collect::<Result<Vec<_>>>()? {
            let shift = |scope: Option<u32>| scope.map(|scope| scope + all.scopes.len() as u32);
            all.rows.extend(unit.rows.into_iter().map(|row| Row { scope: shift(row.scope), ..row }));
            let scopes: Vec<Scope> =
                unit.scopes.into_iter().map(|scope| Scope { parent: shift(scope.parent), ..scope }).collect();
            all.scopes.extend(scopes);
        }
        // The end of one sequence may be the start of another.
        all.rows.par_sort_by_key(|row| (row.address, row.scope.is_some()));
        Ok(all)
    }

    /// The rows that hold for some of `code`.
    pub fn within(&self, code: Range<u64>) -> impl Iterator<Item = &Row> {
        let first = self.rows.partition_point(|row| row.address <= code.start).saturating_sub(1);
        self.rows[first..].iter().take_while(move |row| row.address < code.end)
    }
}

pub fn has_lines(elf: &Elf) -> bool {
    [".debug_line", ".debug_info"].iter().all(|name| elf.sections.iter().any(|section| section.is_called(name)))
}

/// The code and name of each compile unit, by address; nothing if they cannot be read.
pub fn unit_names(elf: &Elf) -> Vec<(Range<u64>, String)> {
    let Ok(sections) = load(elf) else { return Vec::new() };
    let Ok(debug) = Debug::new(&sections) else { return Vec::new() };
    let named = debug.units.iter().filter_map(|unit| Some((unit, unit.name?.to_string_lossy())));
    let mut names: Vec<_> = named
        .flat_map(|(unit, name)| debug.unit_code(unit).into_iter().map(move |code| (code, name.to_string())))
        .collect();
    names.sort_by_key(|(code, _)| code.start);
    names
}

fn load<'a>(elf: &Elf<'a>) -> Result<DwarfSections<Cow<'a, [u8]>>> {
    use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
    DwarfSections::load(|id| match id {
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes => Ok(Cow::default()),
        _ => elf.debug_section(id.name()),
    })
}

struct Debug<'a> {
    dwarf: gimli::Dwarf<Slice<'a>>,
    /// By offset.
    units: Vec<Unit<'a>>,
}

fn collect_ranges(ranges: gimli::Result<gimli::RangeIter<Slice>>) -> Vec<Range<u64>> {
    let Ok(mut ranges) = ranges else { return Vec::new() };
    // A linker moves the ranges of discarded code to address 0.
    std::iter::from_fn(|| ranges.next().ok()?)
        .filter(|range| range.begin > 1)
        .map(|range| range.begin..range.end)
        .collect()
}

fn number(entry: &Die, name: gimli::DwAt) -> Option<u32> {
    entry.attr(name)?.udata_value().map(|value| value as u32)
}

impl<'a> Debug<'a> {
    fn new(sections: &'a DwarfSections<Cow<[u8]>>) -> Result<Self> {
        let dwarf = sections.borrow(|section| EndianSlice::new(section, LittleEndian));
        let mut headers = dwarf.units();
        let headers: Vec<_> = std::iter::from_fn(|| headers.next().transpose()).collect::<Result<_, _>>()?;
        let units = headers.into_par_iter().map(|header| dwarf.unit(header)).collect::<Result<_, _>>()?;
        Ok(Debug { dwarf, units })
    }

    fn unit_code(&self, unit: &Unit<'a>) -> Vec<Range<u64>> {
        collect_ranges(self.dwarf.unit_ranges(unit))
    }

    fn lines(&self, unit: &Unit<'a>) -> Result<Lines> {
        let mut lines = Lines { scopes: Vec::new(), rows: rows(unit)? };
        let mut open: Vec<(isize, u32)> = Vec::new();
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            while open.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            let is_inlined = entry.tag() == gimli::DW_TAG_inlined_subroutine;
            let code = if is_inlined || entry.tag() == gimli::DW_TAG_subprogram {
                collect_ranges(self.dwarf.die_ranges(unit, entry))
            } else {
                Vec::new()
            };
            if code.is_empty() {
                continue;
            }
            ensure!(open.len() < crate::profile::SourceBody::MAX_DEPTH, "calls are inlined too deeply");
            let id = lines.scopes.len() as u32;
            // Children come later, and so paint over their parents.
            for code in code {
                let first = lines.rows.partition_point(|row| row.address < code.start);
                lines.rows[first..]
                    .iter_mut()
                    .take_while(|row| row.address < code.end)
                    .for_each(|row| row.scope = Some(id));
            }
            let call =
                [gimli::DW_AT_call_line, gimli::DW_AT_GNU_discriminator].map(|name| number(entry, name).unwrap_or(0));
            let (name, declared_at) = self.declaration(unit, entry);
            lines.scopes.push(Scope {
                parent: open.last().map(|&(_, id)| id).filter(|_| is_inlined),
                name,
                declared_at,
                call: call.into(),
            });
            open.push((entry.depth(), id));
        }
        Ok(lines)
    }

    /// A function's name and first line, which an instance leaves to the entries that it refers to.
    fn declaration<'u>(&'u self, mut unit: &'u Unit<'a>, entry: &Die<'a>) -> (String, u32) {
        const MAX_LINKS: usize = 8;
        let (mut linkage_name, mut name, mut line) = (None, None, None);
        let mut entry = entry.clone();
        for _ in 0..MAX_LINKS {
            let text = |attribute| self.dwarf.attr_string(unit, entry.attr_value(attribute)?).ok();
            linkage_name = linkage_name
                .or_else(|| text(gimli::DW_AT_linkage_name))
                .or_else(|| text(gimli::DW_AT_MIPS_linkage_name));
            name = name.or_else(|| text(gimli::DW_AT_name));
            line = line.or(number(&entry, gimli::DW_AT_decl_line));
            let link =
                entry.attr_value(gimli::DW_AT_abstract_origin).or_else(|| entry.attr_value(gimli::DW_AT_specification));
            let Some(linked) = link.and_then(|link| self.follow(unit, link)) else { break };
            (unit, entry) = linked;
        }
        (linkage_name.or(name).map_or_else(String::new, |name| name.to_string_lossy().into_owned()), line.unwrap_or(0))
    }

    fn follow<'u>(&'u self, unit: &'u Unit<'a>, link: AttributeValue<Slice<'a>>) -> Option<(&'u Unit<'a>, Die<'a>)> {
        let (unit, offset) = match link {
            AttributeValue::UnitRef(offset) => (unit, offset),
            AttributeValue::DebugInfoRef(offset) => {
                let unit =
                    self.units[..self.units.partition_point(|unit| unit.header.offset().0 <= offset.0)].last()?;
                (unit, offset.to_unit_offset(&unit.header)?)
            }
            _ => return None,
        };
        Some((unit, unit.entry(offset).ok()?))
    }
}

/// By address. Of several rows at one address the last is the one that has code.
fn rows(unit: &Unit) -> Result<Vec<Row>> {
    let Some(program) = unit.line_program.clone() else { return Ok(Vec::new()) };
    let (mut program, mut rows) = (program.rows(), Vec::<Row>::new());
    let (mut sequence, mut ends) = (0, Vec::new());
    while let Some((_, row)) = program.next_row()? {
        if rows.len() > sequence {
            rows.pop_if(|last| last.address == row.address());
        }
        let line = row.line().map_or(0, |line| line.get() as u32);
        let new = Row { address: row.address(), scope: None, line, discriminator: row.discriminator() as u32 };
        if !row.end_sequence() {
            rows.push(new);
        } else if rows.get(sequence).is_none_or(|first| first.address <= 1) {
            rows.truncate(sequence);
        } else {
            ends.push(Row { line: 0, ..new });
            sequence = rows.len();
        }
    }
    rows.append(&mut ends);
    rows.sort_by_key(|row| row.address);
    rows.dedup_by_key(|row| row.address);
    Ok(rows)
}
