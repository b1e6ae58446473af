//! The source position of each address, with the calls that were inlined to get there, from DWARF.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gimli::constants::*;
use gimli::{AttributeValue, DwarfSections, Unit};
use oxc_index::IndexVec;
use rayon::prelude::*;

use super::split::SplitSources;
use crate::address::{Bytes, OldAddr, RangeMap, bytes, located};
use crate::elf::{Elf, FoundFile};
use crate::profile::SourceBody;

type Die<'a> = gimli::DebuggingInformationEntry<Bytes<'a>>;

/// A linker moves discarded code to an address no higher than this.
const DISCARDED: OldAddr = OldAddr::new(1);

oxc_index::define_nonmax_u32_index_type! {
    pub struct ScopeId;
}

/// A function's own body, or one that was inlined into another scope.
pub struct InlineScope {
    pub parent: Option<ScopeId>,
    /// The linkage name if there is one.
    pub name: String,
    pub declared_at: u32,
    /// Of the inlined call.
    pub call_line: u32,
    pub call_discriminator: u32,
}

/// Holds from its address to the next row's.
#[derive(Clone, Copy)]
pub struct SourceRow {
    pub address: OldAddr,
    pub scope: Option<ScopeId>,
    pub line: u32,
    pub discriminator: u32,
}
located!(SourceRow, OldAddr, |row| at row.address);

pub struct SourceMap {
    /// Parents come before their children.
    pub scopes: IndexVec<ScopeId, InlineScope>,
    rows: RangeMap<SourceRow>,
    /// Why a split unit could not be read, if any could not.
    pub failure: Option<String>,
}

impl SourceMap {
    /// Reads the compile units that hold any of the `addresses`.
    pub fn read(elf: &Elf, path: Option<&Path>, addresses: &RangeMap<OldAddr>) -> Result<SourceMap> {
        let (sections, package) = (load(elf)?, path.and_then(FoundFile::package_of));
        let debug = DebugUnits::new(sections.borrow(|section| bytes(section)))?;
        let split = SplitSources::new(path, package.as_ref().map(|file| &*file.data))?;
        let is_wanted = |unit: &&_| debug.unit_code(unit).iter().any(|code| !addresses.within(code).is_empty());
        let wanted = debug.units.par_iter().map(|(_, unit)| unit).filter(is_wanted);
        let (mut scopes, mut rows, mut failure) = (IndexVec::new(), Vec::new(), None);
        for unit in wanted.map(|unit| debug.lines(unit, &split)).collect::<Result<Vec<_>>>()? {
            failure = failure.or(unit.failure);
            let first = scopes.len();
            let shift = |scope: Option<ScopeId>| scope.map(|scope| scope + first);
            rows.extend(unit.rows.iter().map(|&row| SourceRow { scope: shift(row.scope), ..row }));
            scopes.extend(unit.scopes.into_iter().map(|scope| InlineScope { parent: shift(scope.parent), ..scope }));
        }
        // The end of one sequence may be the start of another.
        rows.par_sort_by_key(|row| (row.address, row.scope.is_some()));
        Ok(SourceMap { scopes, rows: RangeMap::new(rows), failure })
    }

    /// The rows that hold for some of `code`.
    pub fn within(&self, code: Range<OldAddr>) -> impl Iterator<Item = &SourceRow> {
        self.rows.floor(code.start).into_iter().chain(self.rows.within(&(code.start + 1..code.end)))
    }
}

pub fn has_lines(elf: &Elf) -> bool {
    [".debug_line", ".debug_info"].iter().all(|name| elf.sections.iter().any(|section| section.is_called(name)))
}

/// The code and name of each compile unit; nothing if they cannot be read.
pub fn unit_names(elf: &Elf) -> RangeMap<(Range<OldAddr>, String)> {
    let Ok(sections) = load(elf) else { return RangeMap::default() };
    let Ok(debug) = DebugUnits::new(sections.borrow(|section| bytes(section))) else { return RangeMap::default() };
    let named = debug.units.iter().filter_map(|(_, unit)| Some((debug.unit_code(unit), unit.name?.to_string_lossy())));
    named.flat_map(|(code, name)| code.into_iter().map(move |code| (code, name.to_string()))).collect()
}

fn load<'a>(elf: &Elf<'a>) -> Result<DwarfSections<Cow<'a, [u8]>>> {
    use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
    DwarfSections::load(|id| match id {
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes => Ok(Cow::default()),
        _ => elf.debug_section(id.name()),
    })
}

struct DebugUnits<'a> {
    dwarf: gimli::Dwarf<Bytes<'a>>,
    /// With their offsets in the section.
    units: RangeMap<(Range<usize>, Unit<Bytes<'a>>)>,
}

fn collect_ranges(ranges: gimli::Result<gimli::RangeIter<Bytes>>) -> Vec<Range<OldAddr>> {
    let Ok(mut ranges) = ranges else { return Vec::new() };
    let all =
        std::iter::from_fn(|| ranges.next().ok()?).map(|range| OldAddr::new(range.begin)..OldAddr::new(range.end));
    all.filter(|code| code.start > DISCARDED).collect()
}

fn number(entry: &Die, name: DwAt) -> Option<u32> {
    entry.attr(name)?.udata_value().map(|value| value as u32)
}

impl<'a> DebugUnits<'a> {
    fn new(dwarf: gimli::Dwarf<Bytes<'a>>) -> Result<Self> {
        let mut headers = dwarf.units();
        let headers: Vec<_> = std::iter::from_fn(|| headers.next().transpose()).collect::<Result<_, _>>()?;
        let units: Vec<_> = headers.into_par_iter().map(|header| dwarf.unit(header)).collect::<Result<_, _>>()?;
        let extent =
            |unit: &Unit<_>| unit.header.offset().0..unit.header.offset().0 + unit.header.length_including_self();
        Ok(DebugUnits { dwarf, units: units.into_iter().map(|unit| (extent(&unit), unit)).collect() })
    }

    fn unit_code(&self, unit: &Unit<Bytes<'a>>) -> Vec<Range<OldAddr>> {
        collect_ranges(self.dwarf.unit_ranges(unit))
    }

    fn lines(&self, unit: &Unit<Bytes<'a>>, split: &SplitSources) -> Result<SourceMap> {
        let Some(id) = unit.dwo_id else { return self.with_scopes(unit, rows(unit)?) };
        let whole = split.with_half((&self.dwarf, unit), id, |dwarf| {
            let mut half = DebugUnits::new(dwarf)?;
            half.units.iter_mut().for_each(|(_, own)| own.copy_relocated_attributes(unit));
            let own = half.units.iter().find(|(_, own)| own.dwo_id == Some(id));
            half.with_scopes(&own.context("it is of another build")?.1, rows(unit)?)
        });
        // A skeleton may have the functions that others were inlined into.
        whole.or_else(|error| {
            Ok(SourceMap { failure: Some(format!("{error:#}")), ..self.with_scopes(unit, rows(unit)?)? })
        })
    }

    fn with_scopes(&self, unit: &Unit<Bytes<'a>>, mut rows: RangeMap<SourceRow>) -> Result<SourceMap> {
        let mut scopes = IndexVec::new();
        let mut open: Vec<(isize, ScopeId)> = Vec::new();
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            while open.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            let is_inlined = entry.tag() == DW_TAG_inlined_subroutine;
            let has_code = is_inlined || entry.tag() == DW_TAG_subprogram;
            let code = if has_code { collect_ranges(self.dwarf.die_ranges(unit, entry)) } else { Vec::new() };
            if code.is_empty() {
                continue;
            }
            ensure!(open.len() < SourceBody::MAX_DEPTH, "calls are inlined too deeply");
            let call_line = number(entry, DW_AT_call_line).unwrap_or(0);
            let call_discriminator = number(entry, DW_AT_GNU_discriminator).unwrap_or(0);
            let (name, declared_at) = self.declaration(unit, entry);
            let parent = open.last().map(|&(_, id)| id).filter(|_| is_inlined);
            let id = scopes.push(InlineScope { parent, name, declared_at, call_line, call_discriminator });
            open.push((entry.depth(), id));
            // Children come later, and so paint over their parents.
            for code in code {
                let first = rows.split(code.start).0.len();
                rows[first..].iter_mut().take_while(|row| row.address < code.end).for_each(|row| row.scope = Some(id));
            }
        }
        Ok(SourceMap { scopes, rows, failure: None })
    }

    /// A function's name and first line, which an instance leaves to the entries that it refers to.
    fn declaration<'u>(&'u self, mut unit: &'u Unit<Bytes<'a>>, entry: &Die<'a>) -> (String, u32) {
        const MAX_LINKS: usize = 8;
        let (mut linkage_name, mut name, mut line) = (None, None, None);
        let mut entry = entry.clone();
        for _ in 0..MAX_LINKS {
            let text = |attribute| self.dwarf.attr_string(unit, entry.attr_value(attribute)?).ok();
            linkage_name = linkage_name.or_else(|| text(DW_AT_linkage_name)).or_else(|| text(DW_AT_MIPS_linkage_name));
            name = name.or_else(|| text(DW_AT_name));
            line = line.or(number(&entry, DW_AT_decl_line));
            let link = entry.attr_value(DW_AT_abstract_origin).or_else(|| entry.attr_value(DW_AT_specification));
            let Some(linked) = link.and_then(|link| self.follow(unit, link)) else { break };
            (unit, entry) = linked;
        }
        (linkage_name.or(name).map_or_else(String::new, |name| name.to_string_lossy().into_owned()), line.unwrap_or(0))
    }

    fn follow<'u>(
        &'u self,
        unit: &'u Unit<Bytes<'a>>,
        link: AttributeValue<Bytes<'a>>,
    ) -> Option<(&'u Unit<Bytes<'a>>, Die<'a>)> {
        let (unit, offset) = match link {
            AttributeValue::UnitRef(offset) => (unit, offset),
            AttributeValue::DebugInfoRef(offset) => {
                let (_, unit) = self.units.at(offset.0)?;
                (unit, offset.to_unit_offset(&unit.header)?)
            }
            _ => return None,
        };
        Some((unit, unit.entry(offset).ok()?))
    }
}

/// Of several rows at one address the last is the one that has code.
fn rows(unit: &Unit<Bytes>) -> Result<RangeMap<SourceRow>> {
    let Some(program) = unit.line_program.clone() else { return Ok(RangeMap::default()) };
    let (mut program, mut rows) = (program.rows(), Vec::<SourceRow>::new());
    let (mut sequence, mut ends) = (0, Vec::new());
    while let Some((_, row)) = program.next_row()? {
        let address = OldAddr::new(row.address());
        if rows.len() > sequence {
            rows.pop_if(|last| last.address == address);
        }
        let line = row.line().map_or(0, |line| line.get() as u32);
        let new = SourceRow { address, scope: None, line, discriminator: row.discriminator() as u32 };
        if !row.end_sequence() {
            rows.push(new);
        } else if rows.get(sequence).is_none_or(|first| first.address <= DISCARDED) {
            rows.truncate(sequence);
        } else {
            ends.push(SourceRow { line: 0, ..new });
            sequence = rows.len();
        }
    }
    rows.append(&mut ends);
    rows.sort_by_key(|row| row.address);
    rows.dedup_by_key(|row| row.address);
    Ok(RangeMap::new(rows))
}
