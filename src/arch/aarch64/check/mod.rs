//! AArch64 as the verifier sees it. It has masks of its own, and learns what registers an instruction uses from
//! capstone's text.

mod recoding;
mod registers;
mod shortcuts;
mod words;

use std::ops::Range;

use super::AArch64;
use crate::address::{Addr, New, NewAddr, Old, OldAddr, Space};
use crate::arch::Carrier;
use crate::arch::Wrapper;
use crate::arch::check::{
    Action, Candidate, Candidates, Checker, Disassemble, Functions, Guard, Indirect, Recoding, Routine, SelectionCode,
    Step, Sweep, WatchList, wrapper_routine,
};
use crate::elf::Elf;
use words::{BLR, BR, LINK, PAGE, RET, describe, formed_address, is_computed_call, steps, word_of};

impl<S: Space> Disassemble<S> for AArch64 {
    fn step(&self, code: &[u8], address: Addr<S>) -> Step<S> {
        let unknown =
            Step { address, end: address.offset(1), action: Action::Unknown, target: Addr::ZERO, operation: 0 };
        word_of(code, 0).filter(|_| address.is_aligned(4)).map_or(unknown, |word| describe(word, address))
    }

    fn sweep(&self, code: &[u8], addresses: Range<Addr<S>>, out: &mut Sweep<S>) {
        out.reset(&addresses);
        let address = addresses.start;
        if !address.is_aligned(4) {
            out.steps.push(self.step(code, address));
        }
        for step in steps(code, address).take_while(|step| step.address < addresses.end) {
            out.mark_start(step.address);
            if !matches!(step.action, Action::Plain | Action::Nop | Action::Marker) {
                out.steps.push(step);
            } else if word_of(&code[(step.address - address) as usize..], 0).is_some_and(is_computed_call) {
                out.computed_calls.push(step.address);
            }
            out.end = step.end;
        }
    }

    fn indirect(&self, code: &[u8], _: Addr<S>) -> Option<Indirect> {
        shortcuts::indirect(word_of(code, 0)?)
    }

    fn veneer(&self, code: &[u8], address: Addr<S>) -> Option<Step<S>> {
        let ((register, target), jump) = (formed_address(code, address)?, word_of(code, 2)?);
        let step = Step { address, end: address + 12, action: Action::Jump, target, operation: jump.into() };
        [BR, RET].contains(&(jump ^ register << 5)).then_some(step)
    }
}

impl Checker for AArch64 {
    fn are_opposite(&self, one: &Step<New>, other: &Step<Old>) -> bool {
        one.operation ^ other.operation == if one.operation >> 24 == 0x54 { 1 } else { 1 << 24 }
    }

    fn find_candidates(&self, code: &[u8], address: OldAddr, watched: &WatchList, out: &mut Candidates) {
        for Step { address: at, action, target, .. } in steps(code, address) {
            match action {
                Action::Address => out.addresses.push(Candidate { target, at }),
                Action::Page => out.pages.push(target.span(PAGE)),
                Action::Memory if watched.contains(target) || watched.contains(target.offset(1)) => {
                    out.intrusions.push(Candidate { target, at });
                }
                Action::Call | Action::Jump | Action::Branch if watched.contains(target) => {
                    out.intrusions.push(Candidate { target, at });
                }
                _ => {}
            }
        }
    }

    fn unwind_vendor(&self) -> gimli::Vendor {
        gimli::Vendor::AArch64
    }

    fn has_marker(&self, code: &[u8]) -> bool {
        // `bti c`, `bti j`, `bti jc`, `paciasp` and `pacibsp`
        matches!(word_of(code, 0), Some(0xd503_245f | 0xd503_249f | 0xd503_24df | 0xd503_233f | 0xd503_237f))
    }

    fn is_frameless(&self, code: &[u8]) -> bool {
        code.as_chunks().0.iter().copied().map(u32::from_le_bytes).all(shortcuts::is_frameless)
    }

    fn guard(&self, code: &[u8], address: NewAddr) -> Option<Guard> {
        shortcuts::guard(code, address)
    }

    fn selection(&self, code: &[u8], address: NewAddr) -> Option<SelectionCode> {
        shortcuts::selection(code, address)
    }

    fn may_check_landings(&self, elf: &Elf) -> bool {
        elf.property(0xc000_0000) & 1 != 0
    }

    fn may_check_added_calls(&self, elf: &Elf) -> bool {
        self.may_check_landings(elf)
    }

    fn call_of_selection(&self, code: &[u8]) -> Option<(Carrier, usize)> {
        code.starts_with(&(BLR | LINK << 5).to_le_bytes()).then_some((Carrier::Overwritten, 4))
    }

    fn wrapper(&self, code: &[u8], address: NewAddr) -> Option<(Wrapper, Routine)> {
        const LONGEST: usize = 16;
        let (index, (_, table)) = (0..LONGEST)
            .find_map(|index| Some((index, formed_address(code.get(4 * index..)?, address + 4 * index as u64)?)))?;
        wrapper_routine(self, Wrapper { takes_list: index > 1, table, slot: None }, code, address)
    }

    fn slot_of_stub(&self, elf: &Elf, address: OldAddr) -> Option<OldAddr> {
        const LOAD_X17_FROM_X16: u32 = 0xf940_0211;
        let word = |back: u64| word_of(elf.bytes_from(address.saturating_sub(4 * back))?, 0);
        let back = (2..4).find(|&back| word(back).is_some_and(|load| load & 0xffc0_03ff == LOAD_X17_FROM_X16))?;
        let page = describe(word(back + 1)?, address - 4 * (back + 1));
        let is_stub = (page.action, page.operation) == (Action::Page, 16) && word(0)? == BR | 17 << 5;
        is_stub.then_some(page.target + 8 * u64::from(word(back)? >> 10 & 0xfff))
    }

    fn recoding(&self, before: &Elf, old: OldAddr, after: &Elf<New>, new: NewAddr) -> Option<Recoding> {
        let (old, new) = ((before.bytes_from(old)?, old), (after.bytes_from(new)?, new));
        recoding::of_operand(old, new)
            .or_else(|| shortcuts::bypass(before, old.1, new.0, new.1))
            .or_else(|| recoding::of_switch(before, old, after, new))
    }

    fn admits_veneer(&self, veneer: &Step<New>, before: &Elf, functions: &dyn Functions, at: OldAddr) -> bool {
        let register = veneer.operation as u32 >> 5 & 31;
        let is_linkers = matches!(register, 16 | 17);
        let (checks_landings, checks_returns) =
            (self.may_check_landings(before), before.property(0xc000_0000) & 4 != 0);
        let is_let_through = match veneer.operation as u32 & !(31 << 5) {
            BR => !checks_landings || (is_linkers && self.has_marker(before.bytes_from(at).unwrap_or_default())),
            _ => !checks_returns,
        };
        let is_behind_hint = before.i32_at(at.offset(-4)).is_some_and(|word| word as u32 & !0xfe0 == 0xd503_201f);
        let is_entry = || functions.is_called(at) || (is_behind_hint && functions.is_called(at - 4));
        let is_free = (is_linkers && functions.around(at).is_none())
            || registers::is_free(before, functions, at, register)
            || (is_linkers && is_entry());
        is_let_through && is_free
    }
}
