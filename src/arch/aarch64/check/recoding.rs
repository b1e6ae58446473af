//! The sequences that stand for instructions of short reach, and for switches.

use super::registers::{Use, is_read_soon, use_of};
use super::words::{BR, describe, formed_address, word_of};
use crate::address::{Addr, New, NewAddr, Old, OldAddr, Space};
use crate::arch::check::{Action, Recoding};
use crate::elf::Elf;

/// Bytes of code with their address.
type CodeAt<'a, S> = (&'a [u8], Addr<S>);

fn later<S: Space>((code, address): CodeAt<S>, words: usize) -> CodeAt<S> {
    (code.get(4 * words..).unwrap_or_default(), address + 4 * words as u64)
}

/// The load from `[x0]` that reads what this literal load does.
fn plain_load(literal: u32) -> Option<u32> {
    let opcode = match literal >> 24 {
        0x18 => 0xb94,
        0x58 => 0xf94,
        0x98 => 0xb98,
        0xd8 => 0xf98,
        0x1c => 0xbd4,
        0x5c => 0xfd4,
        0x9c => 0x3dc,
        _ => return None,
    };
    Some(opcode << 20 | literal & 31)
}

/// An `adr` or a literal load, by way of an `adrp`.
pub fn of_operand(old: CodeAt<Old>, new: CodeAt<New>) -> Option<Recoding> {
    const PUSH: u32 = 0xa9bf_47f0; // stp x16, x17, [sp, #-16]!
    const POP: u32 = 0xa8c1_47f0; // ldp x16, x17, [sp], #16
    let word = word_of(old.0, 0)?;
    let (step, borrows) = (describe(word, old.1), word_of(new.0, 0)? == PUSH);
    let pair = later(new, borrows.into());
    let (register, address) = formed_address(pair.0, pair.1)?;
    let recoding = Recoding { next: Some(step.end), ..Recoding::default() };
    if step.action == Action::Address && !borrows && register == word & 31 {
        return Some(Recoding { end: new.1 + 8, formed: Some((step.target, address)), ..recoding });
    }
    let is_same_load = word_of(pair.0, 2)? == plain_load(word)? | register << 5 && address == step.target.in_output();
    let loads_general = matches!(word >> 24, 0x18 | 0x58 | 0x98);
    let recoding = is_same_load.then_some(Recoding { read: Some(step.target), ..recoding })?;
    if borrows {
        let is_restored = matches!(register, 16 | 17) && word_of(pair.0, 3)? == POP;
        let depths = vec![(new.1 + 4, 16), (new.1 + 20, 0)];
        (is_restored && (!loads_general || word & 31 == 31)).then_some(Recoding { end: new.1 + 20, depths, ..recoding })
    } else {
        (loads_general && register == word & 31).then_some(Recoding { end: new.1 + 12, ..recoding })
    }
}

/// The original instructions of a switch: `adr`, a load of `entry_bits` and `sum`, then `jump`.
struct OldSwitch {
    base: OldAddr,
    entry_bits: u32,
    sum: u32,
    jump: u32,
    /// How many instructions the new code has taken over: the load, and any that take no part.
    kept: usize,
}

impl OldSwitch {
    /// The registers of the base, the entry and the result.
    fn registers(&self) -> [u32; 3] {
        [5, 16, 0].map(|lowest| self.sum >> lowest & 31)
    }

    fn read(old: CodeAt<Old>, new: CodeAt<New>) -> Option<Self> {
        const LONGEST: usize = 80;
        let words: Vec<_> = (0..LONGEST).map_while(|index| word_of(old.0, index)).collect();
        let len = words.iter().position(|word| word & 0xffff_fc1f == BR)?;
        let is_sum = |word: &u32| word & 0xffc0_001f == 0x8b00_0000 | words[len] >> 5 & 31;
        let sum = words[..len].iter().rposition(is_sum)?;
        let mut this = Self { base: OldAddr::ZERO, entry_bits: 0, sum: words[sum], jump: words[len], kept: 0 };
        let registers @ [base, entry, _] = this.registers();
        let mut has_base = false;
        for (index, &word) in words[..len].iter().enumerate().filter(|&(index, _)| index != sum) {
            let step = describe(word, later(old, index).1);
            if step.action == Action::Address && word & 31 == base && index < sum && !has_base {
                (this.base, has_base) = (step.target, true);
                continue;
            }
            let (copy, place) = (word_of(new.0, this.kept)?, later(new, this.kept).1);
            let is_same = match (step.action, describe(copy, place)) {
                (Action::Plain, _) => copy == word,
                (_, copy) => {
                    (copy.action, copy.operation, copy.target)
                        == (Action::Page, step.operation, step.target.in_output())
                }
            };
            let is_sound = if word & 0xbfe0_0c1f == 0x3860_0800 | entry && index < sum && this.entry_bits == 0 {
                this.entry_bits = 8 << (word >> 30);
                !has_base || use_of(word, base) == Use::None
            } else {
                let is_call = word >> 25 == 0xd6 >> 1;
                !is_call && registers.iter().all(|&register| use_of(word, register) == Use::None)
            };
            this.kept += usize::from(
                (is_same && is_sound && matches!(step.action, Action::Plain | Action::Page)).then_some(true)?,
            );
        }
        (has_base && this.entry_bits != 0 && base != entry && !registers.contains(&31)).then_some(this)
    }

    /// What `sum` adds to the base for an entry with these bits.
    fn distance(&self, entry: u32) -> i64 {
        if self.sum >> 21 & 1 == 0 {
            return i64::from(entry) << (self.sum >> 10 & 63);
        }
        let unused = 64 - (8 << (self.sum >> 13 & 3));
        let high = u64::from(entry) << unused;
        let extended = if self.sum >> 15 & 1 == 1 { high as i64 >> unused } else { (high >> unused) as i64 };
        extended << (self.sum >> 10 & 7)
    }
}

/// The test that lets only some halfwords through: its length, what it adds, and how many sums pass.
fn range_test(code: &[u8], [base, entry, _]: [u32; 3]) -> Option<(usize, u32, u32)> {
    let first = word_of(code, 0)?;
    let adds = first & 0xff80_03ff == 0x1100_0000 | entry << 5 | base;
    let (start, source) = if adds { (1, base) } else { (0, entry) };
    let added = if adds { (first >> 10 & 0xfff) << (12 * (first >> 22 & 1)) } else { 0 };
    let extract = word_of(code, start)?;
    let is_test = extract & 0xfff0_ffff == 0x5300_3c00 | source << 5 | base
        && word_of(code, start + 1)? == 0x3500_0000 | 6 << 5 | base;
    is_test.then_some((start + 2, added, 1 << (extract >> 16 & 15)))
}

/// A switch that looks its entry up in a mirror. The destinations are those of every value that an entry could have.
pub fn of_switch(before: &Elf, old: CodeAt<Old>, after: &Elf<New>, new: CodeAt<New>) -> Option<Recoding> {
    let original = OldSwitch::read(old, new)?;
    let (registers @ [base, entry, result], mut rest) = (original.registers(), later(new, original.kept));
    let test = range_test(rest.0, registers);
    let (test_len, added, count) = test.unwrap_or((0, 0, 1 << original.entry_bits));
    rest = later(rest, test_len);
    let words: Vec<_> = (0..5).map(|index| word_of(rest.0, index)).collect::<Option<_>>()?;
    let page = describe(words[0], rest.1);
    let looks_up = (page.action, page.operation) == (Action::Page, base.into())
        && words[1] == original.sum & !31 | entry
        && words[2] & 0xffc0_03ff == 0xb980_0000 | entry << 5 | entry
        && words[3..] == [0x8b00_0000 | entry << 16 | base << 5 | result, original.jump];
    rest = later(rest, 5);
    let has_old_way = formed_address(rest.0, rest.1) == Some((base, original.base.in_output()))
        && [word_of(rest.0, 2), word_of(rest.0, 3)] == [Some(original.sum), Some(original.jump)];
    if !looks_up || (test.is_some() && !has_old_way) {
        return None;
    }
    let mirror = page.target + 4 * u64::from(words[2] >> 10 & 0xfff);
    let mut destinations = Vec::new();
    for value in
        (0..count).map(|sum| sum.wrapping_sub(added) & 0xffff).filter(|value| value >> original.entry_bits == 0)
    {
        let distance = original.distance(value);
        let place = Some(mirror.offset(distance)).filter(|&place| after.is_read_only(place))?;
        let pair = (original.base.offset(distance), after.relative_at(place, page.target)?);
        destinations.extend(Some(pair).filter(|&(old, new)| old.in_output() != new));
    }
    let is_noticed =
        |&(old, _): &(OldAddr, NewAddr)| registers.iter().any(|&register| is_read_soon(before, old, register));
    let end = later(rest, if test.is_some() { 4 } else { 0 }).1;
    (!destinations.iter().any(is_noticed)).then_some(Recoding { end, destinations, ..Recoding::default() })
}
