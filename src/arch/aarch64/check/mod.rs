//! AArch64 as the verifier sees it. It has masks of its own, and learns what registers an instruction uses from
//! capstone's text.

mod recoding;
mod registers;

use super::AArch64;
use crate::arch::check::{
    Action, Checker, Functions, Recoding, Routine, Sighting, Sightings, Step, Sweep, Watched, wrapper_routine,
};
use crate::arch::wrappers::Wrapper;
use crate::elf::Elf;

const BR: u32 = 0xd61f_0000;
const RET: u32 = 0xd65f_0000;
const ADD_CONSTANT: u32 = 0x9100_0000;

fn word_of(code: &[u8], index: usize) -> Option<u32> {
    code.get(4 * index..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn is_computed_call(word: u32) -> bool {
    word & 0xfeff_f000 == 0xd63f_0000
}

/// The signed field that ends below bit `top` and starts at bit `bottom`.
fn field(word: u32, top: u32, bottom: u32) -> i64 {
    i64::from(word) << (64 - top) >> (64 - top + bottom)
}

#[inline]
fn describe(word: u32, address: u64) -> Step {
    const OFFSET_19: u32 = 0x00ff_ffe0;
    let near = |top, bottom| address.wrapping_add_signed(4 * field(word, top, bottom));
    let split = || 4 * field(word, 24, 5) + i64::from(word >> 29 & 3);
    let (action, target, operation) = match word >> 24 {
        0x14..=0x17 => (Action::Jump, near(26, 0), 0),
        0x94..=0x97 => (Action::Call, near(26, 0), 0),
        0x54 if word & 0xe != 0xe => (Action::Branch, near(24, 5), word & !OFFSET_19),
        0x34 | 0x35 | 0xb4 | 0xb5 => (Action::Branch, near(24, 5), word & !OFFSET_19),
        0x36 | 0x37 | 0xb6 | 0xb7 => (Action::Branch, near(19, 5), word & !0x0007_ffe0),
        0x10 | 0x30 | 0x50 | 0x70 => (Action::Address, address.wrapping_add_signed(split()), word & 31),
        0x90 | 0xb0 | 0xd0 | 0xf0 => (Action::Page, (address >> 12).wrapping_add_signed(split()) << 12, word & 31),
        0x18 | 0x58 | 0x98 | 0xd8 | 0x1c | 0x5c | 0x9c => (Action::Memory, near(24, 5), word & !OFFSET_19),
        0xd5 if word == 0xd503_201f => (Action::Nop, 0, 0),
        0xd5 if word & !0xc0 == 0xd503_241f => (Action::Marker, 0, 0),
        0xd6 | 0xd7 if word >> 21 & 7 != 1 => (Action::Leave, 0, word),
        0x00 if word >> 16 == 0 => (Action::Leave, 0, word),
        // Branches that later versions of the architecture add, and signing with the program counter.
        0x54 | 0x55 | 0x74 | 0x75 | 0xf4 | 0xf5 | 0xdc => (Action::Unknown, 0, 0),
        0xda if word >> 14 == 0xdac1_8000 >> 14 => (Action::Unknown, 0, 0),
        0xf3 if word & 0x00c0_001f == 0x0080_001f => (Action::Unknown, 0, 0),
        _ => (Action::Plain, 0, 0),
    };
    Step { address, end: address.wrapping_add(4), action, target, operation: operation.into() }
}

/// The register and the address of an `adrp` and an `add` at the start of `code`.
fn formed_address(code: &[u8], address: u64) -> Option<(u32, u64)> {
    let (page, sum) = (describe(word_of(code, 0)?, address), word_of(code, 1)?);
    let register = page.operation as u32;
    let is_pair = page.action == Action::Page && sum & 0xffc0_03ff == ADD_CONSTANT | register << 5 | register;
    (is_pair && register != 31).then(|| (register, page.target + u64::from(sum >> 10 & 0xfff)))
}

fn steps(code: &[u8], address: u64) -> impl Iterator<Item = Step> {
    let skipped = address.wrapping_neg() % 4;
    let words = code.get(skipped as usize..).unwrap_or_default().as_chunks().0.iter();
    words.zip((address + skipped..).step_by(4)).map(|(word, address)| describe(u32::from_le_bytes(*word), address))
}

impl Checker for AArch64 {
    fn step(&self, code: &[u8], address: u64) -> Step {
        let unknown = Step { address, end: address.wrapping_add(1), action: Action::Unknown, target: 0, operation: 0 };
        word_of(code, 0).filter(|_| address.is_multiple_of(4)).map_or(unknown, |word| describe(word, address))
    }

    fn sweep(&self, code: &[u8], len: usize, address: u64, out: &mut Sweep) {
        out.reset(address, len);
        if !address.is_multiple_of(4) {
            out.steps.push(self.step(code, address));
        }
        for step in steps(code, address).take_while(|step| step.address - address < len as u64) {
            out.mark_start(step.address);
            if !matches!(step.action, Action::Plain | Action::Nop | Action::Marker) {
                out.steps.push(step);
            } else if word_of(&code[(step.address - address) as usize..], 0).is_some_and(is_computed_call) {
                out.computed_calls.push(step.address);
            }
            out.end = step.end;
        }
    }

    fn are_opposite(&self, one: &Step, other: &Step) -> bool {
        one.operation ^ other.operation == if one.operation >> 24 == 0x54 { 1 } else { 1 << 24 }
    }

    fn sight(&self, code: &[u8], address: u64, watched: &Watched, out: &mut Sightings) {
        for Step { address: at, action, target, .. } in steps(code, address) {
            match action {
                Action::Address => out.addresses.push(Sighting { target, at }),
                Action::Page => out.pages.push(Sighting { target, at }),
                Action::Memory if watched.contains(target) || watched.contains(target.wrapping_add(1)) => {
                    out.intrusions.push(Sighting { target, at });
                }
                Action::Call | Action::Jump | Action::Branch if watched.contains(target) => {
                    out.intrusions.push(Sighting { target, at });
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

    fn wrapper(&self, code: &[u8], address: u64) -> Option<(Wrapper, Routine)> {
        const LONGEST: usize = 16;
        let (index, (_, table)) = (0..LONGEST)
            .find_map(|index| Some((index, formed_address(code.get(4 * index..)?, address + 4 * index as u64)?)))?;
        wrapper_routine(self, Wrapper { takes_list: index > 1, table, slot: 0 }, code, address)
    }

    fn slot_of_stub(&self, elf: &Elf, address: u64) -> Option<u64> {
        const LOAD_X17_FROM_X16: u32 = 0xf940_0211;
        let word = |back: u64| word_of(elf.bytes_from(address.checked_sub(4 * back)?)?, 0);
        let back = (2..4).find(|&back| word(back).is_some_and(|load| load & 0xffc0_03ff == LOAD_X17_FROM_X16))?;
        let page = describe(word(back + 1)?, address - 4 * (back + 1));
        let is_stub = (page.action, page.operation) == (Action::Page, 16) && word(0)? == BR | 17 << 5;
        is_stub.then_some(page.target + 8 * u64::from(word(back)? >> 10 & 0xfff))
    }

    fn recoding(&self, before: &Elf, old: u64, after: &Elf, new: u64) -> Option<Recoding> {
        let (old, new) = ((before.bytes_from(old)?, old), (after.bytes_from(new)?, new));
        recoding::of_operand(old, new).or_else(|| recoding::of_switch(before, old, after, new))
    }

    fn veneer(&self, code: &[u8], address: u64) -> Option<Step> {
        let ((register, target), jump) = (formed_address(code, address)?, word_of(code, 2)?);
        let step = Step { address, end: address + 12, action: Action::Jump, target, operation: jump.into() };
        [BR, RET].contains(&(jump ^ register << 5)).then_some(step)
    }

    fn admits_veneer(&self, veneer: &Step, before: &Elf, functions: &dyn Functions, at: u64) -> bool {
        let register = veneer.operation as u32 >> 5 & 31;
        let is_linkers = matches!(register, 16 | 17);
        let (checks_landings, checks_returns) = super::veneers::protections(before);
        let is_let_through = match veneer.operation as u32 & !(31 << 5) {
            BR => !checks_landings || (is_linkers && self.has_marker(before.bytes_from(at).unwrap_or_default())),
            _ => !checks_returns,
        };
        let is_behind_hint = before.i32_at(at.wrapping_sub(4)).is_some_and(|word| word as u32 & !0xfe0 == 0xd503_201f);
        let is_entry = || functions.is_called(at) || (is_behind_hint && functions.is_called(at - 4));
        let is_free = (is_linkers && functions.around(at).is_none())
            || registers::is_free(before, functions, at, register)
            || (is_linkers && is_entry());
        is_let_through && is_free
    }
}
