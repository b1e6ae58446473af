//! SFrame, versions 1 and 2: a loaded table with only what a backtrace needs, for readers that cannot run DWARF.
//!
//! A header is followed by a sorted list of functions, and by their rows. A row is a start, a byte of flags, and
//! up to three offsets, the first of which leads from a register to the frame address.

use std::ops::Range;

use gimli::Reader;
use smallvec::SmallVec;

use super::rows::Stretch;
use crate::address::{AddrRange, Bytes, NewAddr, OldAddr, RangeMap, bytes, located};
use crate::elf::Section;

pub const SECTION: &str = ".sframe";

const MAGIC: u16 = 0xdee2;
const IS_SORTED: u8 = 1;
/// The start of a function counts from its own field, not from the section.
const COUNTS_FROM_FIELD: u8 = 4;
/// The bits of a function's flags that give the size of a row's start, and the one for rows that repeat.
const START_SIZE: u8 = 0x0f;
const REPEATS: u8 = 0x10;
/// The bits of a row's flags that say that it counts from the stack pointer, and that give the size of an offset.
const FROM_STACK_POINTER: u8 = 1;
const OFFSET_SIZE: u8 = 0x60;

#[derive(Clone, PartialEq, Eq)]
struct SFrameRow {
    /// Without the size of the offsets.
    flags: u8,
    offsets: SmallVec<[i32; 3]>,
}

#[derive(Clone)]
struct SFrameFunction {
    /// Old code keeps its addresses.
    code: Range<NewAddr>,
    flags: u8,
    /// What version 2 adds.
    extra: SmallVec<[u8; 3]>,
    rows: RangeMap<(u32, SFrameRow)>,
}
located!(SFrameFunction, NewAddr, |function| function.code.clone());

pub struct SFrame<'a> {
    /// Up to the counts, and what follows them.
    header: [&'a [u8]; 2],
    old: RangeMap<SFrameFunction>,
    added: Vec<SFrameFunction>,
}

impl<'a> SFrame<'a> {
    /// None for another version, or a damaged section.
    pub fn parse(section: &Section<'a>) -> Option<Self> {
        let (start, rest) = section.data.split_first_chunk::<8>()?;
        let (version, flags, mut rest) = (start[2], start[3], bytes(rest));
        let [count, _, _, functions_at, rows_at] = [(); 5].map(|()| rest.read_u32().ok().map(|word| word as usize));
        let more = rest.split(start[7].into()).ok().filter(|_| start[..2] == MAGIC.to_le_bytes())?.slice();
        let extra = [0, 3].get(usize::from(version).checked_sub(1)?)?;
        let (mut list, rows) = (bytes(rest.slice().get(functions_at?..)?), rest.slice().get(rows_at?..)?);
        let mut rows_left = rows.len();
        let read_function = |_| {
            let field = section.address + list.offset_from(bytes(section.data)) as u64;
            let base = if flags & COUNTS_FROM_FIELD == 0 { section.address } else { field };
            let code = base.offset(list.read_i32().ok()?).in_output().span(list.read_u32().ok()?);
            let (mut own, count) = (bytes(rows.get(list.read_u32().ok()? as usize..)?), list.read_u32().ok()?);
            rows_left = rows_left.checked_sub(count as usize)?;
            let (flags, extra) = (list.read_u8().ok()?, list.split(*extra).ok()?.slice().into());
            let rows = (0..count).map(|_| read_row(&mut own, flags)).collect::<Option<_>>()?;
            Some(SFrameFunction { code, flags, extra, rows })
        };
        Some(Self {
            header: [start, more],
            old: (0..count?).map(read_function).collect::<Option<_>>()?,
            added: Vec::new(),
        })
    }

    /// Describes the new `code` of the function at `entry`, if all that it stands for has rows.
    pub fn add(
        &mut self,
        code: Range<NewAddr>,
        entry: OldAddr,
        stretches: impl Iterator<Item = Stretch>,
    ) -> Option<()> {
        let (first, mut rows) = (self.old.at(entry.in_output())?, RangeMap::<(u32, SFrameRow)>::default());
        for Stretch { offset, old, depth } in stretches {
            let function = self.old.at(old.start.in_output()).filter(|function| function.flags & REPEATS == 0)?;
            let start = (old.start.in_output() - function.code.start) as u32;
            let later = function.rows.within(&(start + 1..start + old.size() as u32));
            for (at, row) in [function.rows.floor(start)?].into_iter().chain(later) {
                let mut row = row.clone();
                if let Some(frame) = row.offsets.first_mut().filter(|_| row.flags & FROM_STACK_POINTER != 0) {
                    *frame = frame.checked_add_unsigned(depth)?;
                }
                if rows.last().is_none_or(|last| last.1 != row) {
                    rows.push((offset + at.saturating_sub(start), row));
                }
            }
        }
        let flags = first.flags & !START_SIZE | size_code(code.size() as i64 / 2);
        rows.starting_at(0).first()?;
        self.added.push(SFrameFunction { code, flags, extra: first.extra.clone(), rows });
        Some(())
    }

    /// The section as it is to be loaded at `address`, unless nothing was added.
    pub fn finish(mut self, address: NewAddr) -> Option<Vec<u8>> {
        self.added.sort_by_key(|function| function.code.start);
        let (mut out, mut rows) = (self.header[0].to_vec(), Vec::new());
        out[3] |= IS_SORTED;
        out.extend([0; 20].iter().chain(self.header[1]));
        let (list_start, all) = (out.len(), || self.old.iter().chain(&self.added));
        for function in all() {
            let base = if out[3] & COUNTS_FROM_FIELD == 0 { address } else { address + out.len() as u64 };
            out.extend(i32::try_from(function.code.start.distance_from(base)).ok()?.to_le_bytes());
            let fields = [function.code.size() as u32, rows.len() as u32, function.rows.len() as u32];
            out.extend(
                fields.map(u32::to_le_bytes).as_flattened().iter().chain([&function.flags]).chain(&function.extra),
            );
            for (start, SFrameRow { flags, offsets }) in function.rows.iter() {
                let size = offsets.iter().map(|&offset| size_code(offset.into())).max().unwrap_or(0);
                rows.extend(&start.to_le_bytes()[..1 << (function.flags & START_SIZE)]);
                rows.push(flags | size << 5);
                offsets.iter().for_each(|offset| rows.extend(&offset.to_le_bytes()[..1 << size]));
            }
        }
        let counts =
            [all().count(), all().map(|function| function.rows.len()).sum(), rows.len(), 0, out.len() - list_start];
        out[8..28].copy_from_slice(counts.map(|count| (count as u32).to_le_bytes()).as_flattened());
        out.extend(rows);
        (!self.added.is_empty()).then_some(out)
    }
}

/// 0, 1 or 2, for a signed number of one, two or four bytes.
fn size_code(value: i64) -> u8 {
    u8::from(i8::try_from(value).is_err()) + u8::from(i16::try_from(value).is_err())
}

fn read_row(data: &mut Bytes, function_flags: u8) -> Option<(u32, SFrameRow)> {
    let size = |code: u8| (code <= 2).then(|| 1usize << code);
    let (start, flags) = (data.read_uint(size(function_flags & START_SIZE)?).ok()?, data.read_u8().ok()?);
    let size = size((flags & OFFSET_SIZE) >> 5)?;
    let signed = |_| Some((data.read_uint(size).ok()? as i32) << (32 - 8 * size) >> (32 - 8 * size));
    let offsets = (0..flags >> 1 & 0xf).map(signed).collect::<Option<_>>()?;
    Some((start as u32, SFrameRow { flags: flags & !OFFSET_SIZE, offsets }))
}
