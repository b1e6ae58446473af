//! Callees that were inlined into the code of another unit.
//!
//! A debugger goes from an address to one unit, so the caller's unit has to describe such a copy: with entries, with
//! rows in its line table, and with the callee's files in that table's header. All of it is taken out of the callees'
//! units here, before any unit is rewritten.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use gimli::{Reader, constants as dw};
use object::elf as abi;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::copies::{Copies, InlinedCopy, joined};
use super::entries::Abbreviations;
use super::line_program::{LineHeader, Sequence};
use super::portable::{self, InlinedCode, PortableFunction, name_among};
use super::sections::{Contribution, DebugSections, Sect};
use super::source_files::FileTable;
use super::split::SplitFiles;
use super::unit::{DebugUnit, everywhere};
use crate::address::{OldAddr, RangeMap};
use crate::elf::{Section, SymbolTable};

#[derive(Clone, Default)]
pub struct ForeignCallee {
    /// `None` if its unit has only lines for it.
    pub function: Option<PortableFunction>,
    pub lines: RangeMap<Sequence>,
}

/// What the units of one line table take from others. The callees have that table's numbers for their files.
pub struct TableImports {
    pub files: FileTable,
    pub callees: BTreeMap<OldAddr, ForeignCallee>,
}

#[derive(Default)]
pub struct AllImports {
    pub by_line_table: FxHashMap<usize, TableImports>,
    /// How many inlined calls have a callee whose lines, or a caller whose files, cannot be read.
    pub lost_calls: usize,
}

/// A unit with code and lines.
struct CodeUnit {
    start: usize,
    code: RangeMap<Range<OldAddr>>,
    line_table: usize,
    folder: Box<Path>,
}

/// The callees that one unit gives to others.
struct Exports {
    files: FileTable,
    callees: FxHashMap<OldAddr, ForeignCallee>,
}

pub fn find(headers: &[Section], sections: &DebugSections, copies: &Copies, split: &SplitFiles) -> AllImports {
    if copies.inlined.is_empty() {
        return AllImports::default();
    }
    let mut units = code_units(sections);
    units.sort_by_key(|unit| unit.line_table);
    let mut unclaimed = inlined_code(units.iter().flat_map(|unit| unit.foreign_calls(copies)));
    let callees: RangeMap<OldAddr> = unclaimed.keys().copied().collect();
    // Where a linker has folded functions, several units describe one. Any of them will do.
    let mut claim = |unit: &CodeUnit| -> InlinedCode {
        let own = unit.code.iter().flat_map(|range| callees.within(range));
        own.filter_map(|callee| unclaimed.remove_entry(callee)).collect()
    };
    let owners: Vec<_> = units.iter().map(|unit| (unit, claim(unit))).filter(|owner| !owner.1.is_empty()).collect();
    let ambiguous = if owners.is_empty() { FxHashSet::default() } else { ambiguous_variables(headers) };
    let exports: Vec<_> =
        owners.par_iter().map(|(unit, own)| unit.export(copies, sections, own, &ambiguous, split).ok()).collect();
    let mut sources = FxHashMap::default();
    for ((_, own), exports) in owners.iter().zip(&exports) {
        sources.extend(own.iter().map(|(callee, _)| (*callee, exports.as_ref())));
    }

    let import = |sharing: &[CodeUnit]| {
        let calls = sharing.iter().flat_map(|unit| unit.foreign_calls(copies));
        let calls: Vec<_> = calls.filter_map(|call| Some((call.callee, *sources.get(&call.callee)?))).collect();
        let CodeUnit { line_table, ref folder, .. } = sharing[0];
        let files = (!calls.is_empty()).then(|| FileTable::read(sections, line_table, folder).ok()).flatten();
        let mut imports = files.map(|files| TableImports { files, callees: BTreeMap::new() });
        let mut add = |callee, source: Option<&Exports>| imports.as_mut()?.add(callee, source?).ok();
        let lost = calls.into_iter().filter(|&(callee, source)| add(callee, source).is_none()).count();
        (imports.map(|imports| (line_table, imports)), lost)
    };
    let (imports, lost): (Vec<_>, Vec<_>) = units.par_chunk_by(|a, b| a.line_table == b.line_table).map(import).unzip();
    AllImports { by_line_table: imports.into_iter().flatten().collect(), lost_calls: lost.into_iter().sum() }
}

fn code_units<'a>(sections: &DebugSections<'a>) -> Vec<CodeUnit> {
    let read = |abbreviations: &mut Abbreviations<'a>, start| {
        let unit = DebugUnit::read(sections, Sect::Info, start, abbreviations).ok()?;
        let (code, line_table) = (unit.ranges(&unit.root).ok()??, unit.root.get(dw::DW_AT_stmt_list)?.offset());
        let folder = Path::new(OsStr::from_bytes(unit.root_string(&[dw::DW_AT_comp_dir]).unwrap_or_default()));
        Some(CodeUnit { start, code: code.into_iter().collect(), line_table, folder: folder.into() })
    };
    let starts: Vec<_> = Contribution::all(sections[Sect::Info]).map(|(unit, _)| unit.start).collect();
    starts.into_par_iter().map_init(Abbreviations::default, read).flatten().collect()
}

/// The addresses of the variables that share their name with another. The symbols tell that far sooner than all units.
fn ambiguous_variables(headers: &[Section]) -> FxHashSet<OldAddr> {
    let table = headers.iter().find(|header| header.kind == abi::SHT_SYMTAB);
    let symbols = table.map(|table| SymbolTable::new(headers, table)).unwrap_or_default();
    let (mut first, mut found) = (FxHashMap::default(), FxHashSet::default());
    for symbol in symbols.iter().filter(|symbol| symbol.kind() == abi::STT_OBJECT) {
        if let Some(other) = first.insert(symbols.name(&symbol), symbol.address) {
            found.extend([other, symbol.address]);
        }
    }
    found
}

/// For each callee, the old code of which these calls have copies.
fn inlined_code<'c>(calls: impl Iterator<Item = &'c InlinedCopy>) -> FxHashMap<OldAddr, RangeMap<Range<OldAddr>>> {
    let mut stretches = FxHashMap::<_, FxHashSet<_>>::default();
    for call in calls {
        stretches.entry(call.callee).or_default().extend(call.table.code(everywhere()).map(|copy| copy.old));
    }
    stretches.into_iter().map(|(callee, code)| (callee, RangeMap::new(joined(code).into_vec()))).collect()
}

impl CodeUnit {
    fn foreign_calls<'c>(&self, copies: &'c Copies) -> impl Iterator<Item = &'c InlinedCopy> {
        let calls = self.code.iter().flat_map(|range| copies.inlined.within(range));
        calls.filter(|call| self.code.at(call.callee).is_none())
    }

    fn export(
        &self,
        copies: &Copies,
        sections: &DebugSections,
        callees: &InlinedCode,
        ambiguous: &FxHashSet<OldAddr>,
        split: &SplitFiles,
    ) -> Result<Exports> {
        let mut abbreviations = Abbreviations::default();
        let unit = DebugUnit::read(sections, Sect::Info, self.start, &mut abbreviations)?;
        let functions = match unit.dwo_id {
            Some((id, _)) => split.visit(id, &unit, |half| portable::export(half, copies.abi(), callees, ambiguous)),
            None => portable::export(&unit, copies.abi(), callees, ambiguous),
        };
        // Rewriting the unit reports what is wrong with its entries. Its lines serve without them.
        let mut functions = functions.unwrap_or_default();
        let mut lines = self.lines(sections[Sect::Line], callees)?;
        let callees = callees.iter().map(|(callee, _)| {
            let lines = RangeMap::new(lines.remove(callee).unwrap_or_default());
            let mut function = functions.remove(callee);
            if let Some((function, (_, symbol, _))) = function.as_mut().zip(copies.function_around(*callee)) {
                function.declaration.complete(symbol);
            }
            (*callee, ForeignCallee { function, lines })
        });
        Ok(Exports { callees: callees.collect(), files: FileTable::read(sections, self.line_table, &self.folder)? })
    }

    /// The rows for what was inlined of each callee.
    fn lines(&self, section: &[u8], callees: &InlinedCode) -> Result<FxHashMap<OldAddr, Vec<Sequence>>> {
        let stretches = callees.iter().flat_map(|(callee, code)| code.iter().map(|range| (range.clone(), *callee)));
        let (stretches, mut found): (RangeMap<_>, FxHashMap<_, Vec<_>>) = (stretches.collect(), FxHashMap::default());
        let (table, mut program) = Contribution::read(section, self.line_table)?;
        let (header, mut rows) = (LineHeader::read(&mut program, table.offset_size)?, Vec::new());
        while !program.is_empty() {
            let Some(code) = header.read_sound(&mut program, &mut rows)? else { continue };
            for (wanted, callee) in stretches.touching(&code) {
                let shared = wanted.start.max(code.start)..wanted.end.min(code.end);
                let [first, end] = [shared.start, shared.end].map(|at| rows.partition_point(|row| row.address < at));
                let own = RangeMap::new(rows[first.saturating_sub(1)..end.max(first)].into());
                found.entry(*callee).or_default().push((shared, own));
            }
        }
        Ok(found)
    }
}

impl TableImports {
    fn add(&mut self, address: OldAddr, source: &Exports) -> Result<()> {
        if self.callees.contains_key(&address) {
            return Ok(());
        }
        let mut callee = source.callees[&address].clone();
        let of_rows = callee.lines.iter_mut().flat_map(|(_, rows)| rows.iter_mut()).map(|row| &mut row.place.file);
        for file in of_rows.chain(callee.function.iter_mut().flat_map(PortableFunction::files)) {
            *file = self.files.adopt(&source.files, *file)?;
        }
        self.callees.insert(address, callee);
        Ok(())
    }

    /// Of the functions that the units now hold copies of. `None` for one that only a third unit names.
    pub fn names(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let functions = self.callees.values().flat_map(|callee| &callee.function);
        functions.flat_map(PortableFunction::declarations).map(|own| name_among(&own.attributes))
    }
}
