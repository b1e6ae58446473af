//! The indexes that lead from an address or a name to a unit or an entry.
//!
//! The copies stay in their units, so an index of units only needs their new offsets and addresses. An index of
//! entries would lack those of the copies; it is dropped, and debuggers build their own.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader;

use super::sections::{Contribution, PerSection, Sect, SectionEdit};
use super::splice::{OffsetShifts, Splicer};
use crate::address::{AddrRange, NewAddr, RangeMap, bytes};
use crate::elf::Section;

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

/// The ranges of new code, by the old offset of their unit.
type CodeByUnit = RangeMap<(usize, Range<NewAddr>)>;

/// The `splices` hold all changes to the units.
pub fn update<'a>(
    headers: &[Section],
    new_code: &CodeByUnit,
    splices: &mut PerSection<Splicer>,
) -> Vec<SectionEdit<'a>> {
    if new_code.is_empty() {
        return Vec::new();
    }
    splices[Sect::Aranges] = update_aranges(splices[Sect::Aranges].old, new_code, &splices[Sect::Info].shifts);
    let edit = |(index, header): (usize, &Section)| {
        if header.name == ".gdb_index" {
            let updated = header.content().and_then(|old| update_gdb_index(&old, new_code, splices));
            let stored = updated.and_then(|new| header.in_kind(vec![new.into()]));
            return Some(stored.map_or(SectionEdit::Remove(index), |pieces| SectionEdit::Replace(index, pieces)));
        }
        OF_ENTRIES.iter().any(|name| header.is_called(name)).then_some(SectionEdit::Remove(index))
    };
    headers.iter().enumerate().filter_map(edit).collect()
}

/// `.debug_aranges` has a set of ranges for each unit.
fn update_aranges<'a>(section: &'a [u8], new_code: &CodeByUnit, shifts: &OffsetShifts) -> Splicer<'a> {
    const PAIR_SIZE: usize = 16;
    let mut splice = Splicer::new(section);
    for (set, mut body) in Contribution::all(section) {
        let (at, width) = (set.end - body.len() + 2, set.offset_size);
        let Ok(unit) = body.skip(2).and_then(|()| body.read_sized_offset(width as u8)) else { continue };
        splice.patch(at, &shifts.apply(unit).to_le_bytes()[..width]);
        let first = set.start + (at + width + 2 - set.start).next_multiple_of(PAIR_SIZE);
        if first < set.end && body.starts_with(&[8, 0]) {
            let pairs = new_code.starting_at(unit).iter().flat_map(|(_, code)| [code.start.get(), code.size()]);
            let added: Vec<_> = pairs.flat_map(u64::to_le_bytes).collect();
            splice.patch(set.start, &set.length_field(set.size() + added.len()));
            // Before the pair of zeros that ends the set.
            let end = (set.end - PAIR_SIZE).max(first);
            splice.replace(end..end, added);
        }
    }
    splice
}

/// After the version come the offsets of the units, the type units, the addresses, and the tables of names.
fn update_gdb_index(old: &[u8], new_code: &CodeByUnit, splices: &PerSection<Splicer>) -> Result<Vec<u8>> {
    let (mut header, shifts) = (bytes(old), &splices[Sect::Info].shifts);
    let version = header.read_u32()?;
    ensure!((7..=9).contains(&version), "unknown version");
    let offsets = (0..if version == 9 { 6 } else { 5 }).map(|_| header.read_sized_offset(4));
    let offsets: Vec<_> = offsets.collect::<Result<_, _>>()?;
    ensure!(offsets.is_sorted() && offsets[0] >= old.len() - header.len(), "bad offsets");
    let (head, names) = old.split_at_checked(offsets[3]).context("truncated")?;
    let mut new = head.to_vec();
    let word = |at: usize| bytes(&head[at..]).read_sized_offset(8);
    for (at, number) in (offsets[0]..offsets[1]).step_by(16).zip(0u32..) {
        ensure!(at + 16 <= offsets[1], "truncated");
        let (start, size) = (word(at)?, word(at + 8)?);
        let (new_start, new_end) = (shifts.apply(start), shifts.apply(start.saturating_add(size)));
        let fields = [new_start, new_end.wrapping_sub(new_start)].map(usize::to_le_bytes);
        new[at..at + 16].copy_from_slice(fields.as_flattened());
        for (_, code) in new_code.starting_at(start) {
            new.extend([code.start, code.end].map(NewAddr::to_le_bytes).as_flattened());
            new.extend(number.to_le_bytes());
        }
    }
    // Without a section of their own, type units lie in `.debug_info`, which shifts.
    for at in (offsets[1]..offsets[2]).step_by(24).filter(|_| splices[Sect::Types].old.is_empty()) {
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
