//! Line tables. The copies get sequences of their own at the end of the old program, and the old rows are adjusted
//! around each jump to new code.
//!
//! Debuggers take their breakpoints from here. A row in a detour is therefore no statement, and the row after a
//! function's entry jump is marked as the end of the prologue: `break f` then puts the old copy's breakpoint where
//! no call arrives, and the copy's own breakpoint stops each call once.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::copies::{CopiedCode, Copies, Detour};
use super::foreign::TableImports;
use super::line_program::{LineFlags, LineHeader, LineRow, LineRows, SequenceWriter, SourcePlace};
use super::sections::Contribution;
use super::unit::everywhere;
use crate::address::{NewAddr, Old, OldAddr, RangeMap};

pub struct LineChanges {
    pub table: Contribution,
    /// Stretches of the section in order, each with its new bytes.
    pub replacements: Vec<(Range<usize>, Vec<u8>)>,
    /// The place in the source of each inlined call.
    pub calls: FxHashMap<OldAddr, SourcePlace>,
}

/// With `hides_entries`, an entry jump gets no row at all. In code from GCC that has location lists, and in
/// assembly, gdb ignores the end of the prologue if the entry has a line.
pub fn rewrite(
    section: &[u8],
    offset: usize,
    hides_entries: bool,
    copies: &Copies,
    imports: Option<&TableImports>,
) -> Result<LineChanges> {
    let (table, mut program) = Contribution::read(section, offset)?;
    let header = LineHeader::read(&mut program, table.offset_size)?;
    let (mut replacements, mut sequences, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    while !program.is_empty() {
        let start = table.end - program.len();
        let Some(code) = header.read_sound(&mut program, &mut rows)? else { continue };
        let detours = copies.detours.touching(&code);
        if !detours.is_empty() || copies.table.has_any(&code) {
            let rows = RangeMap::new(std::mem::take(&mut rows));
            if !detours.is_empty() {
                let new = around_detours(header, &rows, code.end, detours, hides_entries);
                replacements.push((start..table.end - program.len(), new));
            }
            sequences.extend(copies.table.has_any(&code).then_some((code, rows)));
        }
    }
    let (sequences, mut all, mut calls) = (RangeMap::new(sequences), Vec::new(), FxHashMap::default());
    for (code, rows) in sequences.iter() {
        all.extend(copies.table.code(code.clone()).map(|code| CopiedLines { code, rows, is_inlined: false }));
        for inlined in copies.inlined.within(code) {
            calls.extend(rows.floor(inlined.call).map(|row| (inlined.call, row.place)));
            let imported = imports.and_then(|imports| imports.callees.get(&inlined.callee));
            let lines = imported.map_or(&sequences, |callee| &callee.lines);
            let of_callee =
                |code: CopiedCode| Some(CopiedLines { rows: &lines.at(code.old.start)?.1, code, is_inlined: true });
            all.extend(inlined.table.code(everywhere()).filter_map(of_callee));
        }
    }
    replacements.push((table.end..table.end, new_sequences(header, all)));
    Ok(LineChanges { table, replacements, calls })
}

/// A stretch of new code, with the sequence that holds its original.
struct CopiedLines<'a> {
    code: CopiedCode,
    rows: &'a LineRows,
    is_inlined: bool,
}

/// Inlined code comes twice: as part of the call, and then as the callee's, whose rows are the last to hold.
fn new_sequences(header: LineHeader, mut all: Vec<CopiedLines>) -> Vec<u8> {
    all.sort_by_key(|copied| (copied.code.new.start, copied.is_inlined));
    let (mut writer, mut end) = (SequenceWriter::new(header), NewAddr::ZERO);
    for (index, CopiedLines { code: CopiedCode { old, new, is_continued }, rows, is_inlined }) in all.iter().enumerate()
    {
        if new.start > end || writer.last.is_some_and(|last| last.address > new.start) {
            writer.end_sequence(std::mem::take(&mut end));
        }
        end = end.max(new.end);
        let is_covered = all.get(index + 1).is_some_and(|next| next.is_inlined && next.code.new.start == new.start);
        let from = if *is_continued { old.end } else { old.start };
        let (before, rest) = rows.split(from);
        if let Some(row) = before.last().filter(|_| *is_continued || rest.first().is_none_or(|row| row.address > from))
            && !is_covered
            && writer.last.is_none_or(|last| last.place != row.place)
        {
            writer.push(new.start, row.place, LineFlags::empty());
        }
        let kept_flags = if *is_inlined { LineFlags::STATEMENT } else { LineFlags::all() };
        for row in rest.iter().take_while(|row| row.address < old.end) {
            writer.push(new.start + (row.address - old.start), row.place, row.flags & kept_flags);
        }
    }
    writer.end_sequence(end);
    writer.out
}

fn around_detours(
    header: LineHeader,
    rows: &LineRows,
    end: OldAddr,
    detours: &[Detour],
    hides_entries: bool,
) -> Vec<u8> {
    let (mut writer, mut next) = (SequenceWriter::new(header), 0);
    let keep = |writer: &mut SequenceWriter, rows: &[LineRow<Old>]| {
        rows.iter().for_each(|row| writer.push(row.address.in_output(), row.place, row.flags));
    };
    for Detour { code, is_entry, resumes } in detours {
        let start = code.start.max(rows[0].address);
        keep(&mut writer, rows.split(start).0.get(next..).unwrap_or_default());
        let jump = LineRow { address: start, flags: LineFlags::empty(), ..rows[rows.up_to(start).len() - 1] };
        match (is_entry, hides_entries) {
            (true, true) => writer.end_sequence(start.in_output()),
            // Two rows tell gdb's `step` that there is no prologue to run through.
            (true, false) => keep(&mut writer, &[jump; 2]),
            (false, _) => keep(&mut writer, &[jump]),
        }
        next = rows.split(code.end).0.len();
        if *resumes && code.end < end {
            let own = rows.get(next).filter(|row| row.address == code.end);
            let (place, flags) =
                own.map_or_else(|| (rows[next - 1].place, LineFlags::empty()), |own| (own.place, own.flags));
            next += usize::from(own.is_some());
            writer.push(code.end.in_output(), place, if *is_entry { flags | LineFlags::PROLOGUE_END } else { flags });
        }
    }
    keep(&mut writer, &rows[next..]);
    writer.end_sequence(end.in_output());
    writer.out
}
