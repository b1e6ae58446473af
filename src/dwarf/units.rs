//! Rewrites one unit.

use anyhow::Result;
use gimli::{Reader, constants as dw};

use super::changes::{FieldSite, Referent, UnitChanges};
use super::copies::Copies;
use super::foreign::AllImports;
use super::functions::{self, UnitCode};
use super::sections::{Sect, bytes_at};
use super::split::{SplitFiles, SplitUnit};
use super::survey::Survey;
use super::unit::{CodeRanges, DebugUnit};
use super::writer::DieWriter;
use crate::address::{New, RangeMap};

#[derive(Default)]
pub struct RewrittenUnit {
    pub start: usize,
    pub name: String,
    pub changes: UnitChanges,
    pub new_code: CodeRanges<New>,
    /// The offset of the line table, if the unit has new code.
    pub lines: Option<usize>,
    /// Whether gdb puts a function's breakpoint on its very entry if that has a line.
    pub breaks_on_entries: bool,
    pub split: Option<SplitUnit>,
    /// The first thing that went wrong.
    pub error: Option<anyhow::Error>,
}

impl RewrittenUnit {
    /// Rewrites the unit at `start` of its section, if that could be read.
    pub fn new(
        start: usize,
        unit: Result<DebugUnit>,
        copies: &Copies,
        split: &SplitFiles,
        imports: &AllImports,
    ) -> Self {
        let mut this = Self { start, ..Self::default() };
        match unit {
            Ok(unit) => this.rewrite(&unit, copies, split, imports),
            Err(error) => this.error = Some(error),
        }
        this
    }

    fn rewrite(&mut self, unit: &DebugUnit, copies: &Copies, split: &SplitFiles, imports: &AllImports) {
        let name = unit.root_string(&[dw::DW_AT_name, dw::DW_AT_dwo_name, dw::DW_AT_GNU_dwo_name]);
        self.name = String::from_utf8_lossy(name.unwrap_or_default()).into_owned();
        let (mut ranges, none) = (RangeMap::default(), RangeMap::default());
        match unit.ranges(&unit.root) {
            Ok(Some(old)) if unit.section == Sect::Info => {
                (self.new_code, ranges) = (copies.table.scope(&old), old.into_iter().collect());
            }
            other => self.error = other.err(),
        }
        let mut writer = DieWriter::new(unit);
        // Macros that cannot be read have nothing that could follow.
        _ = follow_macros(&mut writer);
        let has_new_code = !self.new_code.is_empty();
        self.lines = unit.root.get(dw::DW_AT_stmt_list).filter(|_| has_new_code).map(|lines| lines.offset());
        let mut code = UnitCode { ranges: &ranges, imports: self.lines.and_then(|at| imports.by_line_table.get(&at)) };
        if let Some((id, _)) = unit.dwo_id.filter(|_| has_new_code) {
            let half = split.rewrite(id, &mut writer, |half| self.rewrite_entries(half, copies, code));
            self.split = half.map_err(|error| self.error = Some(error)).ok();
            code.ranges = &none;
        }
        self.changes = self.rewrite_entries(writer, copies, code);
    }

    /// Adjusts the old entries of the unit or of its split half, and adds those of the copies.
    fn rewrite_entries(&mut self, mut writer: DieWriter, copies: &Copies, code: UnitCode) -> UnitChanges {
        let mut survey = Survey::new(&mut writer, copies, &self.new_code);
        let surveyed = survey.run();
        let Survey { moved, has_location_lists, error, .. } = survey;
        let producer = writer.unit.root_string(&[dw::DW_AT_producer]).unwrap_or_default();
        let is_from_clang = memchr::memmem::find(producer, b"clang").is_some();
        self.breaks_on_entries |= writer.unit.root.is_assembly() || has_location_lists && !is_from_clang;
        let described = surveyed.and_then(|()| functions::describe(&mut writer, copies, &moved, code));
        if described.is_err() {
            writer.discard_new_entries();
        }
        self.error = self.error.take().or(described.err()).or(error);
        writer.finish()
    }
}

/// A unit's macros name its line table too, after a version and flags.
fn follow_macros(writer: &mut DieWriter) -> Result<()> {
    const HAS_LONG_OFFSETS: u8 = 1;
    const HAS_LINE_OFFSET: u8 = 2;
    let Some(macros) = writer.unit.root.any_of(&[dw::DW_AT_macros, dw::DW_AT_GNU_macros]) else { return Ok(()) };
    let mut header = bytes_at(writer.unit.sections[Sect::Macro], macros.offset())?;
    let [_, _, flags] = header.read_u8_array()?;
    if flags & HAS_LINE_OFFSET != 0 {
        let width = if flags & HAS_LONG_OFFSETS == 0 { 4 } else { 8 };
        let lines = Referent::Lines(header.read_uint(width)? as usize);
        writer.changes.defer(FieldSite::Old(Sect::Macro, macros.offset() + 3), width, lines);
    }
    Ok(())
}
