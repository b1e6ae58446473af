//! Decodes and encodes the sequences of a line table. gimli's reader does not say where a sequence is stored, and
//! its writer chooses its own header.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::leb128::write::Leb128;
use gimli::{Reader, constants as dw};

use super::unit::is_tombstone;
use crate::address::{Addr, Bytes, New, NewAddr, Old, OldAddr, RangeMap, Space, located, push_sleb, push_uleb};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct LineFlags: u8 {
        const STATEMENT = 1;
        const BASIC_BLOCK = 2;
        const PROLOGUE_END = 4;
        const EPILOGUE_BEGIN = 8;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourcePlace {
    pub file: u32,
    pub line: u32,
    pub column: u32,
    discriminator: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LineRow<S: Space> {
    pub address: Addr<S>,
    pub place: SourcePlace,
    pub flags: LineFlags,
}

located!(LineRow<Old>, OldAddr, |row| at row.address);

pub type LineRows = RangeMap<LineRow<Old>>;

/// A stretch of old code, with the rows that hold in it.
pub type Sequence = (Range<OldAddr>, LineRows);

/// What the header of a table says about its opcodes.
#[derive(Clone, Copy)]
pub struct LineHeader<'a> {
    pub version: u16,
    instruction_size: u64,
    first_flags: LineFlags,
    line_base: i8,
    line_range: u8,
    /// The number of operands of each standard opcode.
    operand_counts: &'a [u8],
    /// The lists of folders and files, unread.
    pub names: &'a [u8],
}

impl<'a> LineHeader<'a> {
    /// Leaves `table` at the first opcode. The names of files are passed over, so no fault in them matters.
    pub fn read(table: &mut Bytes<'a>, offset_size: usize) -> Result<Self> {
        let version = table.read_u16()?;
        ensure!((2..=5).contains(&version), "its line table has the unknown version {version}");
        table.skip(if version == 5 { 2 } else { 0 })?;
        let len = table.read_uint(offset_size)?;
        let mut fields = table.split(len as usize)?;
        let instruction_size = fields.read_u8()?.into();
        fields.skip(usize::from(version >= 4))?;
        let [is_statement, line_base, line_range, first_special] = fields.read_u8_array()?;
        ensure!(instruction_size > 0 && line_range > 0 && first_special > 9, "its line table has a bad header");
        let first_flags = if is_statement == 0 { LineFlags::empty() } else { LineFlags::STATEMENT };
        let operand_counts = fields.split(usize::from(first_special) - 1)?.slice();
        let (line_base, names) = (line_base as i8, fields.slice());
        Ok(Self { version, instruction_size, first_flags, line_base, line_range, operand_counts, names })
    }

    fn first_special(&self) -> u8 {
        self.operand_counts.len() as u8 + 1
    }

    fn initial_row<S: Space>(&self, address: Addr<S>) -> LineRow<S> {
        LineRow { address, place: SourcePlace { file: 1, line: 1, ..SourcePlace::default() }, flags: self.first_flags }
    }

    /// Reads the next sequence into `rows`, and returns its code, unless it is of no code or out of order.
    pub fn read_sound(&self, program: &mut Bytes, rows: &mut Vec<LineRow<Old>>) -> Result<Option<Range<OldAddr>>> {
        rows.clear();
        let end = self.read_sequence(program, rows)?;
        let code = rows.first().map_or(OldAddr::ZERO, |row| row.address)..end;
        Ok((!is_tombstone(code.start) && !code.is_empty() && rows.is_sorted_by_key(|row| row.address)).then_some(code))
    }

    /// Returns the address at which the sequence ends.
    fn read_sequence(&self, program: &mut Bytes, rows: &mut Vec<LineRow<Old>>) -> Result<OldAddr> {
        let Self { instruction_size, line_base, line_range, .. } = *self;
        let mut row = self.initial_row(OldAddr::ZERO);
        let advance = |from: OldAddr, steps: u64| from.offset(steps.wrapping_mul(instruction_size) as i64);
        let mut emit = |row: &mut LineRow<Old>| {
            rows.push(*row);
            row.flags &= LineFlags::STATEMENT;
            row.place.discriminator = 0;
        };
        loop {
            match dw::DwLns(program.read_u8()?) {
                dw::DwLns(opcode) if let Some(special) = opcode.checked_sub(self.first_special()) => {
                    row.address = advance(row.address, (special / line_range).into());
                    let lines = i32::from(line_base) + i32::from(special % line_range);
                    row.place.line = row.place.line.wrapping_add_signed(lines);
                    emit(&mut row);
                }
                dw::DwLns(0) => {
                    let len = program.read_uleb128()?;
                    let mut operands = program.split(len as usize)?;
                    match dw::DwLne(operands.read_u8()?) {
                        dw::DW_LNE_end_sequence => return Ok(row.address),
                        dw::DW_LNE_set_address => row.address = OldAddr::new(operands.read_u64()?),
                        dw::DW_LNE_set_discriminator => row.place.discriminator = operands.read_uleb128()? as u32,
                        dw::DW_LNE_define_file => bail!("its line table defines files as it goes"),
                        _ => {}
                    }
                }
                dw::DW_LNS_copy => emit(&mut row),
                dw::DW_LNS_advance_pc => row.address = advance(row.address, program.read_uleb128()?),
                dw::DW_LNS_advance_line => row.place.line = row.place.line.wrapping_add(program.read_sleb128()? as u32),
                dw::DW_LNS_set_file => row.place.file = program.read_uleb128()? as u32,
                dw::DW_LNS_set_column => row.place.column = program.read_uleb128()? as u32,
                dw::DW_LNS_negate_stmt => row.flags ^= LineFlags::STATEMENT,
                dw::DW_LNS_set_basic_block => row.flags |= LineFlags::BASIC_BLOCK,
                dw::DW_LNS_const_add_pc => {
                    row.address = advance(row.address, ((255 - self.first_special()) / line_range).into())
                }
                dw::DW_LNS_fixed_advance_pc => row.address = row.address.offset(program.read_u16()?),
                dw::DW_LNS_set_prologue_end => row.flags |= LineFlags::PROLOGUE_END,
                dw::DW_LNS_set_epilogue_begin => row.flags |= LineFlags::EPILOGUE_BEGIN,
                dw::DwLns(other) => {
                    let count = *self.operand_counts.get(usize::from(other) - 1).context("unknown line opcode")?;
                    (0..count).try_for_each(|_| program.skip_leb128())?;
                }
            }
        }
    }
}

pub struct SequenceWriter<'a> {
    header: LineHeader<'a>,
    /// The last row of the open sequence.
    pub last: Option<LineRow<New>>,
    pub out: Vec<u8>,
}

impl<'a> SequenceWriter<'a> {
    pub fn new(header: LineHeader<'a>) -> Self {
        Self { header, last: None, out: Vec::new() }
    }

    fn standard(&mut self, opcode: dw::DwLns, operand: u64) {
        self.out.push(opcode.0);
        if operand < 0x80 { self.out.push(operand as u8) } else { push_uleb(&mut self.out, operand) }
    }

    fn extended(&mut self, opcode: dw::DwLne, operands: &[u8]) {
        self.out.extend([0, operands.len() as u8 + 1, opcode.0]);
        self.out.extend(operands);
    }

    fn steps(&self, from: NewAddr, to: NewAddr) -> u64 {
        (to.max(from) - from) / self.header.instruction_size
    }

    pub fn push(&mut self, address: NewAddr, place: SourcePlace, flags: LineFlags) {
        let last = self.last.replace(LineRow { address, place, flags }).unwrap_or_else(|| {
            self.extended(dw::DW_LNE_set_address, &address.to_le_bytes());
            self.header.initial_row(address)
        });
        if place.file != last.place.file {
            self.standard(dw::DW_LNS_set_file, place.file.into());
        }
        if place.column != last.place.column {
            self.standard(dw::DW_LNS_set_column, place.column.into());
        }
        if place.discriminator != 0 {
            self.extended(dw::DW_LNE_set_discriminator, Leb128::unsigned(place.discriminator.into()).bytes());
        }
        let changed = flags ^ (last.flags & LineFlags::STATEMENT);
        for (flag, opcode) in [
            (LineFlags::STATEMENT, dw::DW_LNS_negate_stmt),
            (LineFlags::BASIC_BLOCK, dw::DW_LNS_set_basic_block),
            (LineFlags::PROLOGUE_END, dw::DW_LNS_set_prologue_end),
            (LineFlags::EPILOGUE_BEGIN, dw::DW_LNS_set_epilogue_begin),
        ] {
            if changed.contains(flag) && opcode.0 < self.header.first_special() {
                self.out.push(opcode.0);
            }
        }
        self.advance(self.steps(last.address, address), i64::from(place.line) - i64::from(last.place.line));
    }

    /// Moves on and makes a row, with one special opcode where that reaches.
    fn advance(&mut self, mut steps: u64, mut lines: i64) {
        let LineHeader { line_base, line_range, .. } = self.header;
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

    pub fn end_sequence(&mut self, address: NewAddr) {
        if let Some(last) = self.last.take() {
            self.standard(dw::DW_LNS_advance_pc, self.steps(last.address, address));
            self.extended(dw::DW_LNE_end_sequence, &[]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::bytes;

    #[test]
    fn rows_read_back_as_written_under_any_header() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let header = LineHeader {
                version: 5,
                names: &[],
                instruction_size: [1, 4][random.usize(..2)],
                first_flags: [LineFlags::empty(), LineFlags::STATEMENT][random.usize(..2)],
                line_base: random.i8(-10..3),
                line_range: random.u8(1..),
                operand_counts: &[0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1],
            };
            let (mut writer, mut address, mut written) =
                (SequenceWriter::new(header), OldAddr::new(0x1000), Vec::new());
            for _ in 0..20 {
                address += header.instruction_size * random.u64(..30);
                let [file, line, column, discriminator] = [12, 144, 12, 12].map(|limit| random.u32(..limit));
                let (place, flags) =
                    (SourcePlace { file, line, column, discriminator }, LineFlags::from_bits_retain(random.u8(..16)));
                written.push(LineRow { address, place, flags });
                writer.push(address.in_output(), place, flags);
            }
            writer.end_sequence(address.in_output() + 8);
            let mut rows = Vec::new();
            assert_eq!(header.read_sequence(&mut bytes(&writer.out), &mut rows).unwrap(), address + 8);
            assert_eq!(rows, written);
        }
    }
}
