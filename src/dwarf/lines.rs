//! Line tables. The copies get sequences of their own at the end of the old program, and the old rows are adjusted
//! around each jump to new code.
//!
//! Debuggers take their breakpoints from here. A row in a hole is therefore no statement, and the row after a
//! function's entry jump is marked as the end of the prologue: `break f` then puts the old copy's breakpoint where
//! no call arrives, and the copy's own breakpoint stops each call once.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{Reader, constants as dw};

use rustc_hash::FxHashMap;

use super::copies::{Copies, Hole, Stretch};
use super::unit::{Contribution, is_discarded};
use crate::unwind::encoding::{Bytes, push_sleb, push_uleb};

const STATEMENT: u8 = 1;
const BASIC_BLOCK: u8 = 2;
const PROLOGUE_END: u8 = 4;
const EPILOGUE_BEGIN: u8 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub file: u32,
    pub line: u32,
    pub column: u32,
    discriminator: u32,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    address: u64,
    place: Place,
    flags: u8,
}

impl Row {
    /// The row for more code of the same statement.
    fn continued_at(&self, address: u64) -> Self {
        Self { address, place: self.place, flags: 0 }
    }
}

#[derive(Clone, Copy)]
struct Header<'a> {
    instruction_size: u64,
    starts_as_statement: bool,
    line_base: i8,
    line_range: u8,
    /// The number of operands of each standard opcode.
    operand_counts: &'a [u8],
}

pub struct Rewritten {
    pub table: Contribution,
    /// Stretches of the section in order, each with its new bytes.
    pub replacements: Vec<(Range<usize>, Vec<u8>)>,
    /// The place in the source of each inlined call, by its address.
    pub calls: FxHashMap<u64, Place>,
}

/// With `hides_entries`, an entry jump gets no row at all. In code from GCC that has location lists, and in
/// assembly, gdb ignores the end of the prologue if the entry has a line.
pub fn rewrite(section: &[u8], offset: usize, hides_entries: bool, copies: &Copies) -> Result<Rewritten> {
    let (table, mut program) = Contribution::read(section, offset)?;
    let header = Header::read(&mut program, table.offset_size)?;
    let (mut replacements, mut rows, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
    while !program.is_empty() {
        let (start, first) = (table.end - program.len(), rows.len());
        let end = header.read_sequence(&mut program, &mut rows)?;
        let sequence = &rows[first..];
        let code = sequence.first().map_or(0, |row| row.address)..end;
        let is_sound = !is_discarded(code.start) && !code.is_empty() && sequence.is_sorted_by_key(|row| row.address);
        if is_sound && let holes @ [_, ..] = copies.holes(&code) {
            let new = around_holes(header, sequence, end, holes, hides_entries);
            replacements.push((start..table.end - program.len(), new));
        }
        if is_sound && copies.table.has_any(std::slice::from_ref(&code)) {
            sequences.push((code, first..rows.len()));
        } else {
            rows.truncate(first);
        }
    }
    sequences.sort_by_key(|sequence| sequence.0.start);

    let (mut stretches, mut calls) = (Vec::new(), FxHashMap::default());
    for (code, own) in &sequences {
        let own = &rows[own.clone()];
        stretches.extend(copies.table.code(code.clone()).map(|stretch| Copied {
            stretch,
            rows: own,
            is_inlined: false,
        }));
        for inlined in copies.inlined_in(code) {
            calls.insert(inlined.call, own[own.partition_point(|row| row.address <= inlined.call) - 1].place);
            for stretch in inlined.table.code(0..u64::MAX) {
                let earlier = &sequences[..sequences.partition_point(|other| other.0.start <= stretch.old.start)];
                if let Some((_, callee)) = earlier.last().filter(|other| other.0.contains(&stretch.old.start)) {
                    stretches.push(Copied { stretch, rows: &rows[callee.clone()], is_inlined: true });
                }
            }
        }
    }
    replacements.push((table.end..table.end, new_sequences(header, stretches)));
    Ok(Rewritten { table, replacements, calls })
}

/// A stretch of new code, with the sequence that holds its original.
struct Copied<'a> {
    stretch: Stretch,
    rows: &'a [Row],
    is_inlined: bool,
}

/// Inlined code comes twice: as part of the call, and then as the callee's, whose rows are the last to hold.
fn new_sequences(header: Header, mut all: Vec<Copied>) -> Vec<u8> {
    all.sort_by_key(|copied| (copied.stretch.new.start, copied.is_inlined));
    let (mut writer, mut end) = (Writer::new(header), 0);
    for (index, Copied { stretch: Stretch { old, new, is_continued }, rows, is_inlined }) in all.iter().enumerate() {
        if new.start > end || writer.last.is_some_and(|last| last.address > new.start) {
            writer.end_sequence(std::mem::take(&mut end));
        }
        end = end.max(new.end);
        let is_covered = all.get(index + 1).is_some_and(|next| next.is_inlined && next.stretch.new.start == new.start);
        let from = if *is_continued { old.end } else { old.start };
        let (before, rest) = rows.split_at(rows.partition_point(|row| row.address < from));
        if let Some(row) = before.last().filter(|_| *is_continued || rest.first().is_none_or(|row| row.address > from))
            && !is_covered
            && writer.last.is_none_or(|last| last.place != row.place)
        {
            writer.push(row.continued_at(new.start));
        }
        for row in rest.iter().take_while(|row| row.address < old.end) {
            let flags = if *is_inlined { row.flags & STATEMENT } else { row.flags };
            writer.push(Row { address: new.start + (row.address - old.start), flags, ..*row });
        }
    }
    writer.end_sequence(end);
    writer.out
}

fn around_holes(header: Header, rows: &[Row], end: u64, holes: &[Hole], hides_entries: bool) -> Vec<u8> {
    let (mut writer, mut next) = (Writer::new(header), 0);
    let from = |address: u64| rows.partition_point(|row| row.address < address);
    for hole in holes {
        let start = hole.code.start.max(rows[0].address);
        rows[next..from(start).max(next)].iter().for_each(|&row| writer.push(row));
        let jump = rows[from(start + 1) - 1].continued_at(start);
        match (hole.is_entry, hides_entries) {
            (true, true) => writer.end_sequence(start),
            // Two rows tell gdb's `step` that there is no prologue to run through.
            (true, false) => [jump; 2].into_iter().for_each(|row| writer.push(row)),
            (false, _) => writer.push(jump),
        }
        next = from(hole.code.end);
        if hole.resumes && hole.code.end < end {
            let own = rows.get(next).filter(|row| row.address == hole.code.end);
            let row = own.copied().unwrap_or_else(|| rows[next - 1].continued_at(hole.code.end));
            next += usize::from(own.is_some());
            writer.push(Row { flags: row.flags | if hole.is_entry { PROLOGUE_END } else { 0 }, ..row });
        }
    }
    rows[next..].iter().for_each(|&row| writer.push(row));
    writer.end_sequence(end);
    writer.out
}

impl<'a> Header<'a> {
    /// Leaves `table` at the first opcode.
    fn read(table: &mut Bytes<'a>, offset_size: u8) -> Result<Self> {
        let version = table.read_u16()?;
        ensure!((2..=5).contains(&version), "its line table has the unknown version {version}");
        table.skip(if version == 5 { 2 } else { 0 })?;
        let len = table.read_uint(offset_size.into())?;
        let mut fields = table.split(len as usize)?;
        let instruction_size = fields.read_u8()?.into();
        fields.skip(usize::from(version >= 4))?;
        let (starts_as_statement, line_base, line_range) =
            (fields.read_u8()? != 0, fields.read_i8()?, fields.read_u8()?);
        let standard_opcodes = fields.read_u8()?.saturating_sub(1);
        ensure!(instruction_size > 0 && line_range > 0 && standard_opcodes >= 9, "its line table has a bad header");
        let operand_counts = fields.split(standard_opcodes.into())?.slice();
        Ok(Self { instruction_size, starts_as_statement, line_base, line_range, operand_counts })
    }

    fn first_special(&self) -> u8 {
        self.operand_counts.len() as u8 + 1
    }

    fn initial_row(&self) -> Row {
        let place = Place { file: 1, line: 1, ..Place::default() };
        Row { address: 0, place, flags: if self.starts_as_statement { STATEMENT } else { 0 } }
    }

    /// Returns the address at which the sequence ends.
    fn read_sequence(&self, program: &mut Bytes, rows: &mut Vec<Row>) -> Result<u64> {
        let mut row = self.initial_row();
        let advance =
            |row: &mut Row, by: u64| row.address = row.address.wrapping_add(by.wrapping_mul(self.instruction_size));
        let mut emit = |row: &mut Row| {
            rows.push(*row);
            row.flags &= STATEMENT;
            row.place.discriminator = 0;
        };
        loop {
            let opcode = program.read_u8()?;
            if let Some(special) = opcode.checked_sub(self.first_special()) {
                advance(&mut row, (special / self.line_range).into());
                let lines = i32::from(self.line_base) + i32::from(special % self.line_range);
                row.place.line = row.place.line.wrapping_add_signed(lines);
                emit(&mut row);
                continue;
            }
            match dw::DwLns(opcode) {
                dw::DwLns(0) => {
                    let len = program.read_uleb128()?;
                    let mut operands = program.split(len as usize)?;
                    match dw::DwLne(operands.read_u8()?) {
                        dw::DW_LNE_end_sequence => return Ok(row.address),
                        dw::DW_LNE_set_address => row.address = operands.read_u64()?,
                        dw::DW_LNE_set_discriminator => row.place.discriminator = operands.read_uleb128()? as u32,
                        dw::DW_LNE_define_file => bail!("its line table defines files as it goes"),
                        _ => {}
                    }
                }
                dw::DW_LNS_copy => emit(&mut row),
                dw::DW_LNS_advance_pc => advance(&mut row, program.read_uleb128()?),
                dw::DW_LNS_advance_line => row.place.line = row.place.line.wrapping_add(program.read_sleb128()? as u32),
                dw::DW_LNS_set_file => row.place.file = program.read_uleb128()? as u32,
                dw::DW_LNS_set_column => row.place.column = program.read_uleb128()? as u32,
                dw::DW_LNS_negate_stmt => row.flags ^= STATEMENT,
                dw::DW_LNS_set_basic_block => row.flags |= BASIC_BLOCK,
                dw::DW_LNS_const_add_pc => advance(&mut row, ((255 - self.first_special()) / self.line_range).into()),
                dw::DW_LNS_fixed_advance_pc => row.address = row.address.wrapping_add(program.read_u16()?.into()),
                dw::DW_LNS_set_prologue_end => row.flags |= PROLOGUE_END,
                dw::DW_LNS_set_epilogue_begin => row.flags |= EPILOGUE_BEGIN,
                _ => {
                    for _ in 0..*self.operand_counts.get(usize::from(opcode) - 1).context("unknown line opcode")? {
                        program.skip_leb128()?;
                    }
                }
            }
        }
    }
}

struct Writer<'a> {
    header: Header<'a>,
    /// The last row of the open sequence.
    last: Option<Row>,
    out: Vec<u8>,
}

impl<'a> Writer<'a> {
    fn new(header: Header<'a>) -> Self {
        Self { header, last: None, out: Vec::new() }
    }

    fn standard(&mut self, opcode: dw::DwLns, operand: u64) {
        self.out.push(opcode.0);
        push_uleb(&mut self.out, operand);
    }

    fn extended(&mut self, opcode: dw::DwLne, operands: &[u8]) {
        self.out.extend([0, operands.len() as u8 + 1, opcode.0]);
        self.out.extend(operands);
    }

    fn push(&mut self, row: Row) {
        let last = self.last.replace(row).unwrap_or_else(|| {
            self.extended(dw::DW_LNE_set_address, &row.address.to_le_bytes());
            Row { address: row.address, ..self.header.initial_row() }
        });
        if row.place.file != last.place.file {
            self.standard(dw::DW_LNS_set_file, row.place.file.into());
        }
        if row.place.column != last.place.column {
            self.standard(dw::DW_LNS_set_column, row.place.column.into());
        }
        if row.place.discriminator != 0 {
            let number = gimli::leb128::write::Leb128::unsigned(row.place.discriminator.into());
            self.extended(dw::DW_LNE_set_discriminator, number.bytes());
        }
        let changed = row.flags ^ (last.flags & STATEMENT);
        for (flag, opcode) in [
            (STATEMENT, dw::DW_LNS_negate_stmt),
            (BASIC_BLOCK, dw::DW_LNS_set_basic_block),
            (PROLOGUE_END, dw::DW_LNS_set_prologue_end),
            (EPILOGUE_BEGIN, dw::DW_LNS_set_epilogue_begin),
        ] {
            if changed & flag != 0 && opcode.0 < self.header.first_special() {
                self.out.push(opcode.0);
            }
        }
        let steps = row.address.saturating_sub(last.address) / self.header.instruction_size;
        self.advance(steps, i64::from(row.place.line) - i64::from(last.place.line));
    }

    /// Moves on and makes a row, with one special opcode where that reaches.
    fn advance(&mut self, mut steps: u64, mut lines: i64) {
        let Header { line_base, line_range, .. } = self.header;
        let first = u64::from(self.header.first_special());
        let special = |steps: u64, lines: i64| {
            let column = u64::try_from(lines - i64::from(line_base)).ok().filter(|&at| at < line_range.into())?;
            u8::try_from(steps.checked_mul(line_range.into())?.checked_add(first + column)?).ok()
        };
        if lines != 0 && special(0, lines).is_none() {
            self.out.push(dw::DW_LNS_advance_line.0);
            push_sleb(&mut self.out, std::mem::take(&mut lines));
        }
        if special(steps, lines).is_none() {
            self.standard(dw::DW_LNS_advance_pc, std::mem::take(&mut steps));
        }
        self.out.push(special(steps, lines).unwrap_or(dw::DW_LNS_copy.0));
    }

    fn end_sequence(&mut self, address: u64) {
        if let Some(last) = self.last.take() {
            self.standard(dw::DW_LNS_advance_pc, address.saturating_sub(last.address) / self.header.instruction_size);
            self.extended(dw::DW_LNE_end_sequence, &[]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::encoding::bytes;

    #[test]
    fn rows_read_back_as_written_under_any_header() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let header = Header {
                instruction_size: [1, 4][random.usize(..2)],
                starts_as_statement: random.bool(),
                line_base: random.i8(-10..3),
                line_range: random.u8(1..),
                operand_counts: &[0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1],
            };
            let (mut writer, mut address, mut written) = (Writer::new(header), 0x1000, Vec::new());
            for _ in 0..20 {
                address += header.instruction_size * random.u64(..30);
                let mut small = || random.u32(..12);
                let place = Place { file: small(), line: small() * small(), column: small(), discriminator: small() };
                written.push((address, place, random.u8(..16)));
                writer.push(Row { address, place, flags: written[written.len() - 1].2 });
            }
            writer.end_sequence(address + 8);
            let mut rows = Vec::new();
            assert_eq!(header.read_sequence(&mut bytes(&writer.out), &mut rows).unwrap(), address + 8);
            assert_eq!(rows.iter().map(|row| (row.address, row.place, row.flags)).collect::<Vec<_>>(), written);
        }
    }
}
