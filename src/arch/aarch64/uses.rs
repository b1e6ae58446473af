//! What straight-line code does with an address: after an instruction has formed it, or as an argument.

use super::liveness::last_write;
use super::word::{CALLER_SAVED, LINK, PAGE, Registers, STACK, Word, Words, only};
use super::{AArch64, routine};
use crate::address::OldAddr;
use crate::arch::count::Syscall;
use crate::arch::{AddressUse, Analyse, BasePlus, Dispatch, Fault, Flow, Move, Prologue, TableKind};

const LOOK_AHEAD: usize = 16;
const ARGUMENTS: Registers = 0xff;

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
            _ if word.is_sum() && effects.reads & holders != 0 => {
                return if effects.writes == 0 {
                    comparison(words.iter().skip(index + 1))
                } else {
                    AddressUse::Arithmetic
                };
            }
            Flow::Next | Flow::Nop | Flow::Branch(_) => holders = holders_after(word, holders),
            Flow::IndirectCall | Flow::IndirectJump if holders & only(word.rn()) != 0 => return AddressUse::Entry,
            Flow::Call | Flow::Jump | Flow::IndirectCall | Flow::IndirectJump if holders & ARGUMENTS != 0 => {
                return AddressUse::Argument { index: holders.trailing_zeros() as u8, call: 4 * index as u8 };
            }
            _ => break,
        }
    }
    AddressUse::Pointer
}

impl Analyse for AArch64 {
    fn address_use(&self, code: &[u8]) -> AddressUse {
        let words = Words::of(code);
        words.get(0).map_or(AddressUse::Pointer, |first| follow(words, 1, only(first.rd())))
    }

    fn prologue(&self, code: &[u8]) -> Prologue {
        let words = Words::of(code);
        let straight =
            words.iter().take(8).take_while(|word| matches!(word.flow(), Flow::Next | Flow::Nop | Flow::Branch(_)));
        let uses = straight.map(|word| {
            let effects = word.effects();
            let is_summed = word.is_sum() && effects.reads & only(LINK) != 0 && effects.writes != 0;
            (is_summed || is_base_of(word, only(LINK)), effects.writes & only(LINK) != 0)
        });
        let first = uses.into_iter().find(|&(is_taken, is_overwritten)| is_taken || is_overwritten);
        // In the usual register it is `__builtin_return_address`; in any other, the caller asks for its own address.
        let mut body = words.iter().skip_while(|word| word.is_bti());
        let is_handed_back = body.next().is_some_and(|word| word.moved_register() == Some(LINK) && word.rd() != 0)
            && body.next().is_some_and(|word| word.flow() == Flow::Return);
        Prologue {
            reads_flags: false,
            takes_return_address: is_handed_back || first.is_some_and(|(is_taken, _)| is_taken),
        }
    }

    fn moves(&self, code: &[u8], address: OldAddr) -> Vec<(OldAddr, Move)> {
        let words = Words::new(code, address);
        let mut found = Vec::new();
        for (index, word) in words.iter().enumerate() {
            let mut add = |step| found.push((words.address_of(index), step));
            let (first, base) = (word.rd() as u8, word.rn() as u8);
            let pair = word.is(0xff80_0000, 0xa900_0000).then(|| 8 * i64::from((word.bits(15, 7) << 1) as i8 >> 1));
            let unscaled = word.is(0x3b20_0c00, 0x3800_0000).then(|| i64::from((word.bits(12, 9) << 7) as i16 >> 7));
            let offset = word.unsigned_offset().map(|offset| offset as i64).or(pair).or(unscaled);
            let place = BasePlus { base, offset: offset.unwrap_or(0) };
            let is_in_frame = matches!(word.rn(), 29 | STACK) && offset.is_some() && !word.bit(26);
            if word.is_memory_access() && !word.is_literal_load() {
                add(Move::Access(place, if pair.is_some() { 16 } else { 1 << word.bits(30, 2) }));
            }
            match word.flow() {
                Flow::Nop => {}
                _ if let Some(source) = word.moved_register() => {
                    add(Move::Form(first, BasePlus { base: source as u8, offset: 0 }))
                }
                _ if let Some(offset) = word.added_constant() => {
                    add(Move::Form(first, BasePlus { base, offset: offset as i64 }))
                }
                // Other paths go on behind an epilogue, which reloads the registers that a callee keeps.
                _ if is_in_frame && word.bit(22) && word.rd() >= 19 => {}
                _ if is_in_frame => {
                    let second = pair.map(|_| (word.ra() as u8, BasePlus { offset: place.offset + 8, ..place }));
                    let transfer = if word.bit(22) { Move::Reload } else { Move::Spill };
                    [(first, place)]
                        .into_iter()
                        .chain(second)
                        .for_each(|(register, slot)| add(transfer(register, slot)));
                }
                _ if word.is_sum() && word.effects().writes == 0 => {
                    if comparison(words.iter().skip(index + 1)) == AddressUse::Equality {
                        (0..STACK as u8)
                            .filter(|&bit| word.effects().reads >> bit & 1 == 1)
                            .for_each(|bit| add(Move::TestEquality(bit)));
                    }
                }
                Flow::IndirectCall | Flow::IndirectJump => add(Move::Enter(Some(base))),
                flow if flow.is_direct() => add(Move::Transfer(words.target(index))),
                _ => add(Move::Overwrite(word.effects().writes)),
            }
            if matches!(word.flow(), Flow::Call | Flow::IndirectCall) {
                add(Move::Overwrite(CALLER_SAVED));
            } else if !word.flow().falls_through() {
                add(Move::Leave);
            }
        }
        found
    }

    fn fault_at_once(&self, code: &[u8]) -> Option<Fault> {
        let first = Words::of(code).iter().find(|word| !word.is_bti())?;
        let is_breakpoint = first.is(0xffe0_001f, 0xd420_0000);
        (is_base_of(first, !0) || is_breakpoint || first.flow() == Flow::Stop).then_some(Fault::Recurring)
    }

    fn passes_number(&self, code: &[u8], number: u16) -> bool {
        Words::of(code)
            .iter()
            .any(|word| word.is(0x7fff_ffe0, 0x5280_0000 | u32::from(number) << 5) && (1..4).contains(&word.rd()))
    }

    /// The numbers that a `movz` or `movn` and the `movk`s behind it put in a register.
    fn wide_constants(&self, code: &[u8]) -> Vec<u64> {
        let words = Words::of(code);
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

    fn dispatch(&self, code: &[u8], address: OldAddr) -> Dispatch {
        let words = Words::new(code, address);
        let Some(mut index) = words.len().checked_sub(1) else { return Dispatch::Computed };
        let mut register = words.at(index).rn();
        while let Some(at) = last_write(words, index, register) {
            let word = words.at(at);
            if let Some(source) = word.moved_register() {
                (index, register) = (at, source);
                continue;
            }
            let is_page = |at: usize| words.at(at).forms_page(words.address_of(at));
            let completes_address =
                word.added_constant().is_some() && last_write(words, at, word.rn()).is_some_and(is_page);
            let is_entry = |register| {
                last_write(words, at, register).is_some_and(|load| words.at(load).is(0xff20_0c00, 0xb820_0800))
            };
            if word.is(0xffe0_fc00, 0x8b00_0000) && (is_entry(word.rn()) || is_entry(word.rm())) {
                return Dispatch::Table { kind: TableKind::Relative, address: None, len: None };
            }
            return if word.is_sum() && !completes_address { Dispatch::Computed } else { Dispatch::Pointer };
        }
        Dispatch::Pointer
    }

    fn slot_entered(&self, code: &[u8], address: OldAddr, at: OldAddr) -> Option<OldAddr> {
        const NEARBY: usize = 1024;
        let words = Words::new(code, address);
        let entry = words.index_of(at)?;
        let load =
            last_write(words, entry, words.at(entry).rn()).filter(|&at| words.at(at).is(0xffc0_0000, 0xf940_0000))?;
        let page = last_write(words, load, words.at(load).rn()).filter(|&at| words.at(at).is_adrp())?;
        // Another path could bring another target.
        let joins = |index: usize| {
            words.at(index).flow().is_direct() && (words.address_of(page + 1)..=at).contains(&words.target(index))
        };
        let mut around = page.saturating_sub(NEARBY)..words.len().min(entry + NEARBY);
        Some(words.target(page) + words.at(load).unsigned_offset()?).filter(|_| !around.any(joins))
    }

    fn may_make_system_call(&self, code: &[u8], call: Syscall) -> bool {
        routine::sets_number(Words::of(code), call)
    }

    fn page_of(&self, address: OldAddr) -> Option<OldAddr> {
        Some(address.align_down(PAGE))
    }

    fn jumps_to_undefined_symbols(&self) -> bool {
        false
    }
}
