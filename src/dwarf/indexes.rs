//! The indexes that lead from an address or a name to a unit or an entry.
//!
//! The copies stay in their units, so an index of units only needs their new offsets and addresses. An index of
//! entries would lack those of the copies; it is dropped, and debuggers build their own.

use anyhow::{Context, Result, ensure};
use gimli::Reader;

use super::sections::Edit;
use super::splice::{Shifts, Splice};
use super::unit::Contribution;
use super::units::Rewritten;
use crate::elf::Section;
use crate::unwind::encoding::bytes;

const OF_ENTRIES: [&str; 9] = [
    ".debug_names",
    ".debug_pubnames",
    ".debug_pubtypes",
    ".debug_gnu_pubnames",
    ".debug_gnu_pubtypes",
    ".apple_names",
    ".apple_namespaces",
    ".apple_objc",
    ".apple_types",
];

fn new_code(units: &[Rewritten], start: u64) -> &[std::ops::Range<u64>] {
    units.binary_search_by_key(&start, |unit| unit.start as u64).map_or(&[], |index| &units[index].new_code)
}

/// `.debug_aranges` has a set of ranges for each unit.
pub fn update_address_ranges(section: &[u8], units: &[Rewritten], shifts: &Shifts, splice: &mut Splice) {
    const PAIR_SIZE: usize = 16;
    for (set, mut body) in Contribution::all(section) {
        let (at, width) = (set.end - body.len() + 2, usize::from(set.offset_size));
        let Ok(unit) = body.skip(2).and_then(|()| body.read_uint(width)) else { continue };
        splice.patch(at, &shifts.apply(unit).to_le_bytes()[..width]);
        let first = set.start + (at + width + 2 - set.start).next_multiple_of(PAIR_SIZE);
        if first < set.end && body.starts_with(&[8, 0]) {
            let pairs = new_code(units, unit).iter().flat_map(|code| [code.start, code.end - code.start]);
            let added: Vec<_> = pairs.flat_map(u64::to_le_bytes).collect();
            splice.patch(set.start, &set.length_field(set.end - set.start + added.len()));
            // Before the pair of zeros that ends the set.
            let end = (set.end - PAIR_SIZE).max(first);
            splice.replace(end..end, added);
        }
    }
}

/// `has_types_in_info` says whether type units lie in `.debug_info`, which shifts.
pub fn update_others<'a>(
    headers: &[Section],
    units: &[Rewritten],
    shifts: &Shifts,
    has_types_in_info: bool,
) -> Vec<Edit<'a>> {
    let edit = |(index, header): (usize, &Section)| {
        if header.name == ".gdb_index" {
            let updated = header.content().and_then(|old| update_gdb_index(&old, units, shifts, has_types_in_info));
            let stored = updated.and_then(|new| header.in_kind(vec![new.into()]));
            return Some(stored.map_or(Edit::Remove(index), |pieces| Edit::Replace(index, pieces)));
        }
        OF_ENTRIES.iter().any(|name| header.is_called(name)).then_some(Edit::Remove(index))
    };
    headers.iter().enumerate().filter_map(edit).collect()
}

/// After the version come the offsets of the units, the type units, the addresses, and the tables of names.
fn update_gdb_index(old: &[u8], units: &[Rewritten], shifts: &Shifts, has_types_in_info: bool) -> Result<Vec<u8>> {
    let mut header = bytes(old);
    let version = header.read_u32()?;
    ensure!((7..=9).contains(&version), "unknown version");
    let offsets = (0..if version == 9 { 6 } else { 5 }).map(|_| Ok(header.read_u32()? as usize));
    let offsets: Vec<_> = offsets.collect::<Result<_>>()?;
    ensure!(offsets.is_sorted() && offsets[0] >= old.len() - header.len(), "bad offsets");
    let (head, names) = old.split_at_checked(offsets[3]).context("truncated")?;
    let mut new = head.to_vec();
    let word = |at: usize| bytes(&head[at..]).read_u64();
    for (at, number) in (offsets[0]..offsets[1]).step_by(16).zip(0u32..) {
        ensure!(at + 16 <= offsets[1], "truncated");
        let (start, size) = (word(at)?, word(at + 8)?);
        let (new_start, new_end) = (shifts.apply(start), shifts.apply(start.saturating_add(size)));
        new[at..at + 16]
            .copy_from_slice([new_start, new_end.wrapping_sub(new_start)].map(u64::to_le_bytes).as_flattened());
        for code in new_code(units, start) {
            new.extend([code.start, code.end].map(u64::to_le_bytes).as_flattened());
            new.extend(number.to_le_bytes());
        }
    }
    for at in (offsets[1]..offsets[2]).step_by(24).filter(|_| has_types_in_info) {
        let start = shifts.apply(word(at)?);
        new[at..at + 8].copy_from_slice(&start.to_le_bytes());
    }
    let growth = new.len() - head.len();
    for (index, offset) in offsets.iter().enumerate().skip(3) {
        new[4 + 4 * index..][..4].copy_from_slice(&u32::try_from(offset + growth)?.to_le_bytes());
    }
    new.extend(names);
    Ok(new)
}
