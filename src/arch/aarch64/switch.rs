//! Switches. Both compilers add a small entry of a table to the address of a label:
//!
//! ```text
//! ldrb  w1, [x5, w2, uxtw]
//! adr   x0, base
//! add   x1, x0, w1, sxtb #2
//! br    x1
//! ```
//!
//! No byte or halfword reaches the new code, and nothing proves where the table ends, so it stays as it is. The copy
//! loads the same entry and looks it up in a *mirror*, which has a word for each old instruction that an entry could
//! name. That word leads to the instruction's copy or, if there is none, back to the instruction.
//!
//! ```text
//! ldrb  w1, [x5, w2, uxtw]
//! adrp  x0, mirror
//! add   x1, x0, w1, sxtb #2
//! ldrsw x1, [x1, :lo12:mirror]
//! add   x1, x0, x1
//! br    x1
//! ```
//!
//! A halfword could name too many instructions, so it is first tested against the mirror's range, and takes the old
//! way if it lies outside.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::assemble::{self, LOW_12_OF_WORD, PAGE_21, put, put_naming};
use super::liveness::{Beyond, last_write, live};
use super::word::{LINK, STACK, Word, Words, only};
use crate::address::OldAddr;
use crate::arch::{Code, Flow, Switch, Target};

/// The indices of the instructions that take part.
struct Roles {
    load: usize,
    /// The `adr` that gives the base, if one is close by.
    anchor: Option<usize>,
    sum: usize,
}

fn roles(words: Words, jump: usize) -> Option<Roles> {
    let sum = last_write(words, jump, words.at(jump).rn()).filter(|&at| words.at(at).is(0xffc0_0000, 0x8b00_0000))?;
    let is_indexed_load = |&at: &usize| words.at(at).is(0x3f20_0c00, 0x3820_0800);
    let load = last_write(words, sum, words.at(sum).rm()).filter(is_indexed_load)?;
    Some(Roles { load, anchor: last_write(words, sum, words.at(sum).rn()).filter(|&at| words.at(at).is_adr()), sum })
}

/// The switch that ends with the indirect jump at `jump`, and the address of its own `adr`. `bases` holds the
/// addresses that are known to reach instructions as their first source.
pub fn recognize(words: Words, jump: usize, bases: &FxHashMap<usize, OldAddr>) -> Option<(Switch, Option<OldAddr>)> {
    let roles = roles(words, jump)?;
    let (load, sum) = (words.at(roles.load), words.at(roles.sum));
    let base = roles.anchor.map(|anchor| words.target(anchor)).or(bases.get(&roles.sum).copied())?;
    let table = *bases.get(&roles.load)?;
    let (size, is_extended) = (load.bits(30, 2), sum.bit(21));
    let is_cut = is_extended && sum.bits(13, 2) < size;
    let shift = if is_extended { sum.bits(10, 3) } else { sum.bits(10, 6) };
    if size == 3 || shift > 4 || is_cut || (size > 0 && !load.bit(12)) || words.index_of(table).is_some() {
        return None;
    }
    let switch = Switch {
        jump: words.address_of(jump),
        table,
        base,
        len: bound(words, roles.load),
        entry_size: 1 << size,
        is_signed: load.bit(23) || (is_extended && sum.bit(15) && sum.bits(13, 2) == size),
        shift: shift as u8,
    };
    Some((switch, roles.anchor.filter(|_| base != table).map(|anchor| words.address_of(anchor))))
}

/// The number of entries, if a comparison that runs straight into the load gives it.
fn bound(words: Words, load: usize) -> Option<u32> {
    const WINDOW: usize = 8;
    const BRANCH_IF_HIGHER: u32 = 0x5400_0008;
    let index = words.at(load).rm();
    let branch = (load.saturating_sub(WINDOW)..load).rev().find(|&at| words.at(at).flow() != Flow::Next)?;
    let compare = words.get(branch.checked_sub(1)?).filter(|word| word.is(0x7fc0_001f, 0x7100_001f))?;
    let is_kept = last_write(words, load, index).is_none_or(|at| at < branch);
    (words.at(branch).is(0xff00_001f, BRANCH_IF_HIGHER) && compare.rn() == index && is_kept)
        .then(|| compare.bits(10, 12) + 1)
}

/// Where the instructions start that a mirrored dispatch replaces, if one can. The three registers of the
/// dispatch get other values, so none of the `targets` may read them.
pub fn mirror_start(words: Words, switch: &Switch, targets: &[OldAddr]) -> Option<OldAddr> {
    let jump = words.index_of(switch.jump)?;
    let Roles { load, anchor: Some(anchor), sum } = roles(words, jump)? else { return None };
    let (base, entry, result) = (words.at(anchor).rd(), words.at(load).rd(), words.at(sum).rd());
    let (own, start) = (only(base) | only(entry) | only(result), load.min(anchor));
    let is_bystander = |word: Word| {
        let effects = word.effects();
        let moves_stack = word.rd() == STACK && word.is(0x2000_0000, 0);
        let is_plain =
            (word.is_data_processing() && !moves_stack && !word.is_adr()) || word.unsigned_offset().is_some();
        is_plain && (effects.reads | effects.writes) & own == 0 && effects.writes & (only(29) | only(LINK)) == 0
    };
    let is_mirrorable = switch.entry_size <= 2
        && switch.shift == 2
        && switch.table != switch.base
        && words.at(load).bits(22, 2) == 0b01
        && words.at(jump).is(0xffff_fc1f, 0xd61f_0000)
        && base != entry
        && (load < anchor || words.at(load).effects().reads & only(base) == 0)
        && (start..jump).all(|at| [load, anchor, sum].contains(&at) || is_bystander(words.at(at)))
        && live(words, targets.iter().filter_map(|&target| words.index_of(target)), own, Beyond::Nothing) == 0;
    is_mirrorable.then(|| words.address_of(start))
}

/// The entries that a mirror for these targets covers.
pub fn mirrored_entries(switch: &Switch, targets: &[OldAddr]) -> Range<i64> {
    if switch.entry_size == 1 {
        return if switch.is_signed { -128..128 } else { 0..256 };
    }
    let entries = targets.iter().map(|&target| target.distance_from(switch.base) / 4);
    let (lowest, highest) = entries.fold((0, 0), |(low, high), entry| (entry.min(low), entry.max(high)));
    // The test adds this much with one instruction.
    let below = if -lowest < 1 << 12 { -lowest } else { (lowest.unsigned_abs().next_multiple_of(1 << 12)) as i64 };
    let len = ((below + highest + 1) as u64).next_power_of_two() as i64;
    match switch.is_signed {
        true if len - below > 1 << 15 => -(1 << 15)..1 << 15,
        _ => -below..len - below,
    }
}

/// `words` run from the start of the dispatch to its jump, and `mirror` is the word for an entry of 0.
pub fn write_mirrored(out: &mut Code, words: Words, entries: Range<i64>, mirror: Target) {
    let jump = words.len() - 1;
    let Some(Roles { load, anchor: Some(anchor), sum }) = roles(words, jump) else {
        unreachable!("the dispatch was found to be mirrorable")
    };
    for index in (0..jump).filter(|&index| index != anchor && index != sum) {
        match words.at(index) {
            word if word.is_adrp() => put_naming(out, word.0, PAGE_21, Target::Old(words.target(index))),
            word => put(out, word.0),
        }
    }
    let (base, entry, result) = (words.at(anchor).rd(), words.at(load).rd(), words.at(sum).rd());
    let bits = (entries.end - entries.start).ilog2();
    let is_tested = bits < 8 << words.at(load).bits(30, 2);
    if is_tested {
        let (below, mut source) = (-entries.start as u32, entry);
        if below > 0 {
            let constant = if below < 1 << 12 { below } else { 1 << 12 | below >> 12 };
            put(out, 0x1100_0000 | constant << 10 | entry << 5 | base); // add base, entry, #below
            source = base;
        }
        put(out, 0x5300_3c00 | bits << 16 | source << 5 | base); // ubfx base, source, #bits, #16-bits
        put(out, 0x3500_0000 | 6 << 5 | base); // cbnz base, the old way
    }
    put_naming(out, 0x9000_0000 | base, PAGE_21, mirror); // adrp base, mirror
    put(out, words.at(sum).0 & !0x1f | entry); // add entry, base, entry
    put_naming(out, 0xb980_0000 | entry << 5 | entry, LOW_12_OF_WORD, mirror); // ldrsw entry, [entry, :lo12:mirror]
    put(out, 0x8b00_0000 | entry << 16 | base << 5 | result); // add result, base, entry
    put(out, words.at(jump).0);
    if is_tested {
        assemble::address(out, base, Target::Old(words.target(anchor)));
        put(out, words.at(sum).0);
        put(out, words.at(jump).0);
    }
}
