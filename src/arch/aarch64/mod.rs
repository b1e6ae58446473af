//! AArch64. Every instruction is one word, and the few classes that matter are told apart by bit masks; `capstone`
//! gives the text, and is the second opinion in the tests.

mod check;
mod counting;
mod decode;
mod encode;
mod errata;
mod hash;
mod routine;
mod switch;
#[cfg(test)]
mod tests;
mod uses;
mod values;
mod veneers;
mod word;
mod wrappers;

use std::ops::Range;

use capstone::arch::arm64::ArchMode;
use capstone::prelude::{BuildsCapstone, Capstone};
use object::elf as abi;

use super::moves::{Convention, Move};
use super::routine::{PairTable, Step, Syscall};
use super::wrappers::Wrapper;
use super::{
    Abi, AddressUse, Code, Condition, Decoded, Dispatch, Field, Flags, Habits, Inst, Isa, Mapping, RESERVATION,
    Scanned, Space, Switch, Target, Veneers,
};
use word::{NOP, Word, Words};

const PACIASP: Word = Word(0xd503_233f);
const PACIBSP: Word = Word(0xd503_237f);

pub struct AArch64;

fn first_word(code: &[u8]) -> Word {
    Words::new(code, 0).get(0).unwrap_or(Word(0))
}

fn disassembler() -> Capstone {
    Capstone::new().arm64().mode(ArchMode::Arm).detail(cfg!(test)).build().expect("capstone is built for AArch64")
}

impl Isa for AArch64 {
    fn checker(&self) -> Option<&'static dyn super::check::Checker> {
        Some(&AArch64)
    }

    fn abi(&self) -> &'static Abi {
        &Abi {
            convention: Convention { arguments: &[0, 1, 2, 3, 4, 5, 6, 7], saved_counter: 0x1b8 },
            page_size: 1 << 16,
            stack_pointer: 31,
            program_counter: 32,
            return_register: 30,
            entry_frame_size: 0,
            relative_relocation: abi::R_AARCH64_RELATIVE.0,
            indirect_relocation: abi::R_AARCH64_IRELATIVE.0,
            jump_size: 4,
            trap: 0,
            instruction_align: 4,
            open_no_follow: 0o100000,
            // What we add keeps the condition flags, so they need no tracking.
            tracked_flags: RESERVATION,
            reference_page: Some(word::PAGE),
            routine_return_register: Some(counting::RETURN_REGISTER as u8),
            has_errata: true,
        }
    }

    fn decode(&self, code: &[u8], address: u64, _: &Range<u64>, out: &mut Decoded) {
        decode::decode(code, address, out);
    }

    fn scan(&self, code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Scanned) {
        decode::scan(code, address, addresses, out);
    }

    fn scan_blindly(&self, code: &[u8], address: u64, addresses: &Range<u64>, found: &mut dyn FnMut(u64)) {
        decode::scan_blindly(code, address, addresses, found);
    }

    fn habits(&self, code: &[u8]) -> Habits {
        uses::habits(Words::new(code, 0))
    }

    fn address_use(&self, code: &[u8]) -> AddressUse {
        uses::of_address(Words::new(code, 0))
    }

    fn moves(&self, code: &[u8], address: u64) -> Vec<(u64, Move)> {
        uses::moves(Words::new(code, address))
    }

    fn may_fault_at_once(&self, code: &[u8]) -> bool {
        uses::may_fault_at_once(Words::new(code, 0))
    }

    fn may_make_system_call(&self, code: &[u8], call: Syscall) -> bool {
        routine::sets_number(Words::new(code, 0), call)
    }

    fn passes_number(&self, code: &[u8], number: u16) -> bool {
        uses::passes_number(Words::new(code, 0), number)
    }

    fn wide_constants(&self, code: &[u8]) -> Vec<u64> {
        uses::wide_constants(Words::new(code, 0))
    }

    fn dispatch(&self, code: &[u8], address: u64) -> Dispatch {
        values::dispatch(Words::new(code, address))
    }

    fn mirror_plan(&self, code: &[u8], address: u64, switch: &Switch, targets: &[u64]) -> Option<(u64, Range<i64>)> {
        let start = switch::mirror_start(Words::new(code, address), switch, targets)?;
        Some((start, switch::mirrored_entries(switch, targets)))
    }

    fn dispatch_by_mirror(&self, out: &mut Code, code: &[u8], address: u64, entries: Range<i64>, mirror: Target) {
        switch::write_mirrored(out, Words::new(code, address), entries, mirror);
    }

    fn stub_slot(&self, code: &[u8], address: u64) -> Option<(u64, bool)> {
        decode::stub_slot(code, address)
    }

    fn landing_marker(&self, code: &[u8]) -> usize {
        let word = first_word(code);
        if word.is_bti() || word == PACIASP || word == PACIBSP { 4 } else { 0 }
    }

    fn undo_marker(&self, code: &[u8]) -> &'static [u8] {
        match first_word(code) {
            PACIASP => b"\xbf\x23\x03\xd5", // autiasp
            PACIBSP => b"\xff\x23\x03\xd5", // autibsp
            _ => &[],
        }
    }

    fn mapping(&self, name: &[u8]) -> Option<Mapping> {
        match name {
            [b'$', b'x'] | [b'$', b'x', b'.', ..] => Some(Mapping::Code),
            [b'$', b'd'] | [b'$', b'd', b'.', ..] => Some(Mapping::Data),
            _ => None,
        }
    }

    fn is_padding(&self, code: &[u8]) -> bool {
        decode::is_padding(code)
    }

    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize) {
        thread_local!(static DISASSEMBLER: Capstone = disassembler());
        let text = DISASSEMBLER.with(|disassembler| {
            let found = disassembler.disasm_count(code, address, 1).ok()?;
            Some(format!("{} {}", found.first()?.mnemonic()?, found.first()?.op_str()?).trim_end().to_owned())
        });
        (text.unwrap_or_else(|| format!(".inst {:#010x}", first_word(code).0)), 4)
    }

    fn relocate(&self, out: &mut Code, _: &Inst, bytes: &[u8], target: Target) {
        encode::relocate(out, first_word(bytes), target);
    }

    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8> {
        encode::branch_size(condition, distance)
    }

    fn branch(&self, out: &mut Code, condition: Option<Condition>, _: u8, target: Target) {
        encode::branch(out, condition, target);
    }

    fn opposite(&self, condition: Condition) -> Option<Condition> {
        Some(encode::opposite(condition))
    }

    fn call(&self, out: &mut Code, target: Target) {
        encode::put_naming(out, encode::BL, encode::BRANCH_26, target);
    }

    fn wrapper(&self, out: &mut Code, wrapper: Wrapper) {
        wrappers::write(out, wrapper);
    }

    fn divert(&self, out: &mut Code, _: &Inst, bytes: &[u8], to: u64) -> bool {
        encode::branch(out, None, Space::Fixed.at(to));
        first_word(bytes).0 == wrappers::JUMP_OF_STUB
    }

    fn veneers(&self) -> Option<&'static dyn Veneers> {
        Some(&veneers::ThroughRegister)
    }

    fn is_misplaced(&self, code: &[u8], address: u64) -> bool {
        errata::triggers_843419(Words::new(code, address))
    }

    fn must_not_follow(&self, before: &[u8], code: &[u8]) -> bool {
        before.last_chunk::<4>().is_some_and(|last| errata::triggers_835769(first_word(last), first_word(code)))
    }

    fn pad(&self, out: &mut Code, len: usize) {
        (0..len / 4).for_each(|_| encode::put(out, NOP.0));
    }

    fn fill(&self, field: Field, bytes: &mut [u8], place: u64, address: u64) -> bool {
        encode::fill(field, bytes, place, address)
    }

    fn count(&self, out: &mut Code, counter: Target, _: Flags, is_atomic: bool) {
        counting::count(out, counter, is_atomic);
    }

    fn record(&self, out: &mut Code, _: &Inst, bytes: &[u8], recorder: Target, _: Flags) -> Option<u32> {
        Some(counting::record(out, first_word(bytes), recorder))
    }

    fn recorder(&self, out: &mut Code, table: &PairTable) {
        counting::recorder(out, table);
    }

    fn call_routine(&self, out: &mut Code, routine: Target) {
        counting::call_routine(out, routine, None);
    }

    fn guarded_routine(&self, out: &mut Code, guard: Target, steps: &[Step]) {
        routine::assemble(out, guard, steps);
    }
}
