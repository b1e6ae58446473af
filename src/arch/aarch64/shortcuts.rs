//! The instructions behind inlining, promotion and the bypass of stubs.
//!
//! A call overwrites the link register, so just before one it is free: comparisons form their address in it, and
//! selections leave their target there.

use super::AArch64;
use super::assemble::{address, put};
use super::liveness::{Beyond, live};
use super::reach::{CHECKS_LANDINGS, FEATURES};
use super::word::{LINK, NOP, Registers, STACK, Word, Words, only};
use crate::address::OldAddr;
use crate::arch::{Carrier, Code, Condition, Flow, Inst, Selectable, Shortcuts, Target};
use crate::elf::Elf;

const BR: u32 = 0xd61f_0000;
const BLR: u32 = 0xd63f_0000;
const RET: Word = Word(0xd65f_03c0);
/// `cbz x30`. Conventions of their own may pass the flags, so comparisons leave those alone.
const EQUAL: Condition = Condition(0xb400_0000 | LINK);
/// `x19` to the link register.
const KEPT_FOR_CALLER: Registers = 0xfff << 19;

/// Whether number 31 in a field of a data-processing instruction means the stack pointer.
fn names_stack(word: Word) -> bool {
    let is_sum = word.is(0x1f00_0000, 0x1100_0000) || word.is(0x1f20_0000, 0x0b20_0000);
    let is_logical = word.is(0x1f80_0000, 0x1200_0000);
    let is_special = word.is(0x1fe0_0000, 0x1ac0_0000);
    (is_sum && (word.rn() == STACK || (word.rd() == STACK && !word.bit(29)) || word.is(0x1f80_0000, 0x1180_0000)))
        || (is_logical && word.rd() == STACK && word.bits(29, 2) != 0b11)
        || (is_special && [word.rd(), word.rn(), word.rm()].contains(&STACK))
}

/// Whether the result may be among `v8` to `v15`, alone, in a pair or in a list of up to four.
fn may_write_kept_vector(word: Word) -> bool {
    (5..16).contains(&word.rd()) || (word.is(0x3800_0000, 0x2800_0000) && (8..16).contains(&word.ra()))
}

fn is_frameless(word: Word) -> bool {
    let effects = word.effects();
    let is_harmless = match word.flow() {
        Flow::Jump | Flow::Branch(_) | Flow::Nop => true,
        Flow::IndirectJump => word.is(0xffff_fc1f, BR),
        // Their copies take several instructions, which cannot be proven within a callee.
        Flow::Next if word.is_adr() || word.is_literal_load() => false,
        // Stores of memory tags may take theirs from the stack pointer.
        Flow::Next if word.is(0xff20_0000, 0xd920_0000) => false,
        Flow::Next if word.is_data_processing() => !names_stack(word),
        Flow::Next if word.is_memory_access() => word.rn() != STACK && !(word.bit(26) && may_write_kept_vector(word)),
        Flow::Next if word.bits(25, 3) == 0b111 => !may_write_kept_vector(word),
        // Barriers, and reading the thread pointer.
        Flow::Next => word.is_bti() || word.is(0xffff_f0df, 0xd503_309f) || word.is(0xffff_ffe0, 0xd53b_d040),
        _ => false,
    };
    word == RET || word == NOP || (is_harmless && (effects.reads | effects.writes) & KEPT_FOR_CALLER == 0)
}

/// The lazy resolver takes the address of the slot from `x16`.
fn through_slot(out: &mut Code, slot: OldAddr, transfer: u32) {
    address(out, 16, Target::Old(slot));
    put(out, 0xf940_0211); // ldr x17, [x16]
    put(out, transfer | 17 << 5);
}

impl Shortcuts for AArch64 {
    fn is_frameless(&self, code: &[u8]) -> bool {
        Words::of(code).iter().all(is_frameless)
    }

    fn reads_return_address(&self, behind_call: &[u8]) -> bool {
        const LOOK_AHEAD: usize = 256;
        live(Words::of(&behind_call[..behind_call.len().min(LOOK_AHEAD)]), [0], only(LINK), Beyond::Nothing) != 0
    }

    fn bypass_bytes(&self) -> u32 {
        12
    }

    fn call_through(&self, out: &mut Code, slot: OldAddr) {
        through_slot(out, slot, BLR);
    }

    fn jump_through(&self, out: &mut Code, slot: OldAddr) {
        through_slot(out, slot, BR);
    }

    fn call_instead_of_jump(&self, out: &mut Code, _: &Inst, bytes: &[u8]) {
        put(out, BLR | Word::first(bytes).rn() << 5);
    }

    fn select(&self, out: &mut Code, _: &Elf, _: Carrier, target: Target) {
        address(out, LINK, target);
    }

    fn select_operand(&self, out: &mut Code, _: Carrier, _: &Inst, bytes: &[u8]) {
        put(out, 0xaa00_03e0 | Word::first(bytes).rn() << 16 | LINK); // mov x30, target
    }

    fn selectable(&self, elf: &Elf) -> Selectable {
        if elf.property(FEATURES) & CHECKS_LANDINGS == 0 { Selectable::Pointers } else { Selectable::Nothing }
    }

    fn call_selected(&self, out: &mut Code, _: Carrier) {
        put(out, BLR | LINK << 5);
    }

    fn has_spare(&self) -> bool {
        false
    }

    fn are_comparisons_cheap(&self) -> bool {
        false
    }

    fn can_compare_target(&self, bytes: &[u8]) -> bool {
        let word = Word::first(bytes);
        word.is(0xffff_fc1f, BLR) && word.rn() < LINK
    }

    fn compare_target(&self, out: &mut Code, elf: &Elf, _: Carrier, inst: &Inst, expected: OldAddr) -> Condition {
        let target = Word::first(elf.bytes(inst.code()).unwrap_or_default()).rn();
        address(out, LINK, Target::Old(expected));
        put(out, 0xca00_0000 | LINK << 16 | target << 5 | LINK); // eor x30, target, x30
        EQUAL
    }
}
