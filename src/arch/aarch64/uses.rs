//! What straight-line code does with an address: after an instruction has formed it, or as an argument.

use super::word::{CALLER_SAVED, LINK, Registers, STACK, Word, Words, only};
use crate::arch::moves::{Move, Place};
use crate::arch::{AddressUse, Flow, Habits};

const LOOK_AHEAD: usize = 10;
const ARGUMENTS: Registers = 0xff;

fn is_sum(word: Word) -> bool {
    word.is(0x1f00_0000, 0x0b00_0000) || word.is(0x1f80_0000, 0x1100_0000)
}

/// `later` are the instructions behind a comparison.
fn comparison(later: impl Iterator<Item = Word>) -> AddressUse {
    let condition = |word: Word| match word {
        _ if word.branches_on_flags() => Some(word.bits(0, 4)),
        // Conditional selects and comparisons.
        _ if word.is(0x1f20_0000, 0x1a00_0000) && word.bits(22, 2) != 0 => Some(word.bits(12, 4)),
        _ => None,
    };
    match later.take(4).find_map(condition) {
        Some(0 | 1) => AddressUse::Equality,
        Some(_) => AddressUse::Arithmetic,
        None => AddressUse::Pointer,
    }
}

/// The registers that hold a value after `word`, which may copy or overwrite it.
fn holders_after(word: Word, holders: Registers) -> Registers {
    let is_copy = word.moved_register().is_some_and(|source| holders & only(source) != 0);
    if is_copy { holders | only(word.rd()) } else { holders & !word.effects().writes }
}

fn is_base_of(word: Word, holders: Registers) -> bool {
    word.is_memory_access() && !word.is_literal_load() && holders & only(word.rn()) != 0
}

/// What the first instruction from `start` on does that reads one of `holders` for more than a copy.
fn follow(words: Words, start: usize, mut holders: Registers) -> AddressUse {
    for (index, word) in words.iter().enumerate().skip(start).take(LOOK_AHEAD) {
        let effects = word.effects();
        match word.flow() {
            _ if holders == 0 => break,
            _ if is_base_of(word, holders) => return AddressUse::Read,
            _ if is_sum(word) && effects.reads & holders != 0 => {
                return if effects.writes == 0 {
                    comparison(words.iter().skip(index + 1))
                } else {
                    AddressUse::Arithmetic
                };
            }
            Flow::Next | Flow::Nop | Flow::Branch => holders = holders_after(word, holders),
            Flow::IndirectCall | Flow::IndirectJump if holders & only(word.rn()) != 0 => return AddressUse::Entry,
            Flow::Call | Flow::Jump if holders & ARGUMENTS != 0 => {
                return AddressUse::Argument { index: holders.trailing_zeros() as u8, call: 4 * index as u8 };
            }
            _ => break,
        }
    }
    AddressUse::Pointer
}

pub fn of_address(words: Words) -> AddressUse {
    words.get(0).map_or(AddressUse::Pointer, |first| follow(words, 1, only(first.rd())))
}

pub fn habits(words: Words) -> Habits {
    let straight = words.iter().take(8).take_while(|word| matches!(word.flow(), Flow::Next | Flow::Nop | Flow::Branch));
    let uses = straight.map(|word| {
        let effects = word.effects();
        let is_summed = is_sum(word) && effects.reads & only(LINK) != 0 && effects.writes != 0;
        (is_summed || is_base_of(word, only(LINK)), effects.writes & only(LINK) != 0)
    });
    let first = uses.into_iter().find(|&(is_taken, is_overwritten)| is_taken || is_overwritten);
    // In the usual register it is `__builtin_return_address`; in any other, the caller asks for its own address.
    let mut body = words.iter().skip_while(|word| word.is_bti());
    let is_handed_back = body.next().is_some_and(|word| word.moved_register() == Some(LINK) && word.rd() != 0)
        && body.next().is_some_and(|word| word.flow() == Flow::Return);
    Habits { reads_flags: false, takes_return_address: is_handed_back || first.is_some_and(|(is_taken, _)| is_taken) }
}

pub fn moves(words: Words) -> Vec<(u64, Move)> {
    let mut found = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let mut add = |step| found.push((words.address_of(index), step));
        let (first, base) = (word.rd() as u8, word.rn() as u8);
        let pair = word.is(0xff80_0000, 0xa900_0000).then(|| 8 * i64::from((word.bits(15, 7) << 1) as i8 >> 1));
        let unscaled = word.is(0x3b20_0c00, 0x3800_0000).then(|| i64::from((word.bits(12, 9) << 7) as i16 >> 7));
        let offset = word.unsigned_offset().map(|offset| offset as i64).or(pair).or(unscaled);
        let place = Place { base, offset: offset.unwrap_or(0) };
        let is_in_frame = matches!(word.rn(), 29 | STACK) && offset.is_some() && !word.bit(26);
        if word.is_memory_access() && !word.is_literal_load() {
            add(Move::Access(place, if pair.is_some() { 16 } else { 1 << word.bits(30, 2) }));
        }
        match word.flow() {
            _ if let Some(source) = word.moved_register() => {
                add(Move::Form(first, Place { base: source as u8, offset: 0 }))
            }
            _ if let Some(offset) = word.added_constant() => {
                add(Move::Form(first, Place { base, offset: offset as i64 }))
            }
            // Other paths go on behind an epilogue, which reloads the registers that a callee keeps.
            _ if is_in_frame && word.bit(22) && word.rd() >= 19 => {}
            _ if is_in_frame => {
                let second = pair.map(|_| (word.ra() as u8, Place { offset: place.offset + 8, ..place }));
                let transfer = if word.bit(22) { Move::Reload } else { Move::Spill };
                [(first, place)].into_iter().chain(second).for_each(|(register, slot)| add(transfer(register, slot)));
            }
            _ if is_sum(word) && word.effects().writes == 0 => {
                if comparison(words.iter().skip(index + 1)) == AddressUse::Equality {
                    (0..STACK as u8)
                        .filter(|&bit| word.effects().reads >> bit & 1 == 1)
                        .for_each(|bit| add(Move::TestEquality(bit)));
                }
            }
            Flow::IndirectCall | Flow::IndirectJump => add(Move::Enter(base)),
            flow if flow.is_direct() => add(Move::Transfer(words.target(index))),
            _ => add(Move::Overwrite(word.effects().writes)),
        }
        if matches!(word.flow(), Flow::Call | Flow::IndirectCall) {
            add(Move::Overwrite(CALLER_SAVED));
        }
    }
    found
}

pub fn may_fault_at_once(words: Words) -> bool {
    words.iter().find(|word| !word.is_bti()).is_some_and(|first| {
        let is_breakpoint = first.is(0xffe0_001f, 0xd420_0000);
        is_base_of(first, !0) || is_breakpoint || first.flow() == Flow::Stop
    })
}

pub fn passes_number(words: Words, number: u16) -> bool {
    words.iter().any(|word| word.is(0x7fff_ffe0, 0x5280_0000 | u32::from(number) << 5) && (1..4).contains(&word.rd()))
}

/// The numbers that a `movz` or `movn` and the `movk`s behind it put in a register.
pub fn wide_constants(words: Words) -> Vec<u64> {
    const WINDOW: usize = 24;
    let (shift, part) = (|word: Word| 16 * word.bits(21, 2), |word: Word| u64::from(word.bits(5, 16)));
    let number = |(index, first): (usize, Word)| {
        let start = part(first) << shift(first);
        let later =
            words.iter().skip(index + 1).take(WINDOW).filter(|word| word.effects().writes & only(first.rd()) != 0);
        let parts = later.take_while(|word| word.is(0xff80_0000, 0xf280_0000));
        let insert = |value: u64, word: Word| value & !(0xffff << shift(word)) | part(word) << shift(word);
        parts.fold(if first.bit(30) { start } else { !start }, insert)
    };
    words.iter().enumerate().filter(|(_, word)| word.is(0xbf80_0000, 0x9280_0000)).map(number).collect()
}
