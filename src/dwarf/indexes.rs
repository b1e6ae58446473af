//! The indexes that lead from an address or a name to a unit or an entry.
//!
//! The copies stay in their units, so an index of units only needs their new offsets and addresses, and
//! the callees that came from other units. An index of entries would lack those of the copies; it is dropped, and
//! debuggers build their own.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::sections::{Contribution, PerSection, Sect, SectionEdit, bytes_at};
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

/// The names of functions, each with the old offset of a unit that has gained a copy of one.
type NewNames<'n> = [(Option<&'n [u8]>, usize)];

/// The `splices` hold all changes to the units.
pub fn update<'a>(
    headers: &[Section],
    new_code: &CodeByUnit,
    new_names: &NewNames,
    splices: &mut PerSection<Splicer>,
) -> Vec<SectionEdit<'a>> {
    if new_code.is_empty() {
        return Vec::new();
    }
    splices[Sect::Aranges] = update_aranges(splices[Sect::Aranges].old, new_code, &splices[Sect::Info].shifts);
    let edit = |(index, header): (usize, &Section)| {
        if header.name == ".gdb_index" {
            let updated = header.content().and_then(|old| update_gdb_index(&old, new_code, new_names, splices));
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
fn update_gdb_index(
    old: &[u8],
    new_code: &CodeByUnit,
    new_names: &NewNames,
    splices: &PerSection<Splicer>,
) -> Result<Vec<u8>> {
    let (mut header, shifts) = (bytes(old), &splices[Sect::Info].shifts);
    let version = header.read_u32()?;
    ensure!((7..=9).contains(&version), "unknown version");
    let offsets = (0..if version == 9 { 6 } else { 5 }).map(|_| header.read_sized_offset(4));
    let offsets: Vec<_> = offsets.collect::<Result<_, _>>()?;
    ensure!(offsets.is_sorted() && offsets[0] >= old.len() - header.len(), "bad offsets");
    let (head, names) = old.split_at_checked(offsets[3]).context("truncated")?;
    let (mut new, mut numbers) = (head.to_vec(), FxHashMap::default());
    let word = |at: usize| bytes(&head[at..]).read_sized_offset(8);
    for (at, number) in (offsets[0]..offsets[1]).step_by(16).zip(0u32..) {
        ensure!(at + 16 <= offsets[1], "truncated");
        let (start, size) = (word(at)?, word(at + 8)?);
        numbers.insert(start, number);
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
    // With an index that lists type units, gdb 13 aborts at a reference from one unit to another.
    ensure!(new_names.is_empty() || offsets[1] == offsets[2], "it has type units");
    let mut gains = FxHashMap::<_, BTreeSet<_>>::default();
    for (name, unit) in new_names {
        gains.entry(last_word(name.context("a name is unknown")?)).or_default().extend(numbers.get(unit).copied());
    }
    let pool = offsets[offsets.len() - 1] - offsets[3];
    new.extend(add_units_to_names(names, offsets[4] - offsets[3], pool, &gains)?);
    Ok(new)
}

/// The index qualifies names and spells templates in its own way. A unit too many for a name only costs time.
fn last_word(name: &[u8]) -> &[u8] {
    name.rsplit(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_').find(|word| !word.is_empty()).unwrap_or(name)
}

/// Each slot holds the offsets in the `pool` of a name and of its list of units. A list that grows goes to the end.
fn add_units_to_names(
    old: &[u8],
    slots_end: usize,
    pool: usize,
    gains: &FxHashMap<&[u8], BTreeSet<u32>>,
) -> Result<Vec<u8>> {
    const KIND: u32 = 7 << 28;
    const FUNCTION: u32 = 3 << 28;
    let mut new = old.to_vec();
    for slot in (0..slots_end / 8 * 8).step_by(8).take_while(|_| !gains.is_empty()) {
        let mut fields = bytes_at(old, slot)?;
        let (name, list) = (fields.read_sized_offset(4)?, fields.read_sized_offset(4)?);
        if (name, list) == (0, 0) {
            continue;
        }
        let name = bytes_at(old, pool + name)?.read_null_terminated_slice()?.slice();
        let Some(gained) = gains.get(last_word(name)) else { continue };
        let mut list = bytes_at(old, pool + list)?;
        let mut units: Vec<_> = (0..list.read_u32()?).map(|_| list.read_u32()).collect::<Result<_, _>>()?;
        // The high byte says what the name is, unless the linker did not know.
        let Some(&model) = units.iter().find(|&unit| matches!(unit & KIND, 0 | FUNCTION)) else { continue };
        units.extend(gained.iter().map(|number| number | model & 0xff00_0000));
        let offset = u32::try_from(new.len() - pool)?;
        new[slot + 4..slot + 8].copy_from_slice(&offset.to_le_bytes());
        new.extend([units.len() as u32].into_iter().chain(units).flat_map(u32::to_le_bytes));
    }
    Ok(new)
}
