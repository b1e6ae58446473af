//! x86-64. Instructions are decoded by `iced-x86`; the few that we add are encoded by hand.

mod check;
mod counting;
mod decode;
mod encode;
pub mod hash;
mod indirect;
mod routine;
mod shortcuts;
mod uses;
mod values;
mod wrappers;

use std::ops::Range;

use iced_x86::{Formatter, GasFormatter};
use object::elf as abi;

use super::moves::{Convention, Move};
use super::routine::{PairTable, Step, Syscall};
use super::wrappers::Wrapper;
use super::{
    Abi, AddressUse, Code, Condition, Decoded, Dispatch, Field, Flags, Habits, Inst, Isa, Scanned, Shortcuts, Target,
};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// `inc` spares the carry flag, so it is tracked apart from the rest.
const CARRY: Flags = 0b01;
const OTHER_FLAGS: Flags = 0b10;

pub struct X86;

impl Isa for X86 {
    fn abi(&self) -> &'static Abi {
        &Abi {
            convention: Convention { arguments: &[7, 6, 2, 1, 8, 9], saved_counter: 0xa8 },
            page_size: 4096,
            stack_pointer: 7,
            program_counter: 16,
            return_register: 16,
            entry_frame_size: 8,
            relative_relocation: abi::R_X86_64_RELATIVE.0,
            indirect_relocation: abi::R_X86_64_IRELATIVE.0,
            jump_size: 5,
            trap: 0xcc,
            instruction_align: 1,
            open_no_follow: 0o400000,
            tracked_flags: CARRY | OTHER_FLAGS,
            reference_page: None,
            routine_return_register: None,
            has_errata: false,
        }
    }

    fn checker(&self) -> Option<&'static dyn super::check::Checker> {
        Some(&X86)
    }

    fn decode(&self, code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Decoded) {
        decode::decode(code, address, addresses, out);
    }

    fn scan(&self, code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Scanned) {
        decode::scan(code, address, addresses, out);
    }

    fn scan_blindly(&self, code: &[u8], address: u64, addresses: &Range<u64>, found: &mut dyn FnMut(u64)) {
        decode::scan_blindly(code, address, addresses, found);
    }

    fn habits(&self, code: &[u8]) -> Habits {
        values::habits(code)
    }

    fn address_use(&self, code: &[u8]) -> AddressUse {
        uses::of_address(code)
    }

    fn moves(&self, code: &[u8], address: u64) -> Vec<(u64, Move)> {
        uses::moves(code, address)
    }

    fn may_fault_at_once(&self, code: &[u8]) -> bool {
        uses::may_fault_at_once(code)
    }

    fn may_make_system_call(&self, code: &[u8], call: Syscall) -> bool {
        routine::sets_number(code, call)
    }

    fn passes_number(&self, code: &[u8], number: u16) -> bool {
        uses::passes_number(code, number)
    }

    fn wide_constants(&self, code: &[u8]) -> Vec<u64> {
        uses::wide_constants(code)
    }

    fn dispatch(&self, code: &[u8], address: u64) -> Dispatch {
        values::dispatch(code, address)
    }

    fn stub_slot(&self, code: &[u8], address: u64) -> Option<(u64, bool)> {
        decode::stub_slot(code, address)
    }

    fn landing_marker(&self, code: &[u8]) -> usize {
        if code.starts_with(&ENDBR64) { ENDBR64.len() } else { 0 }
    }

    fn is_padding(&self, code: &[u8]) -> bool {
        decode::is_padding(code)
    }

    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize) {
        let instruction = decode::decoder(code, address).decode();
        let mut formatter = GasFormatter::new();
        formatter.options_mut().set_uppercase_hex(false);
        formatter.options_mut().set_branch_leading_zeros(false);
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        (text, instruction.len().max(1))
    }

    fn relocate(&self, out: &mut Code, inst: &Inst, bytes: &[u8], target: Target) {
        encode::relocate(out, inst, bytes, target);
    }

    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8> {
        encode::branch_size(condition, distance)
    }

    fn branch(&self, out: &mut Code, condition: Option<Condition>, size: u8, target: Target) {
        encode::branch(out, condition, size, target);
    }

    fn opposite(&self, condition: Condition) -> Option<Condition> {
        encode::opposite(condition)
    }

    fn call(&self, out: &mut Code, target: Target) {
        encode::with_rel32(out, &[0xe8], target);
    }

    fn wrapper(&self, out: &mut Code, wrapper: Wrapper) {
        wrappers::write(out, wrapper);
    }

    fn divert(&self, out: &mut Code, transfer: &Inst, _: &[u8], to: u64) -> bool {
        wrappers::divert(out, transfer, to);
        true
    }

    fn shortcuts(&self) -> Option<&'static dyn Shortcuts> {
        Some(&X86)
    }

    fn pad(&self, out: &mut Code, len: usize) {
        encode::pad(out, len);
    }

    fn fill(&self, field: Field, bytes: &mut [u8], place: u64, address: u64) -> bool {
        encode::fill(field, bytes, place, address)
    }

    fn count(&self, out: &mut Code, counter: Target, live: Flags, is_atomic: bool) {
        counting::count(out, counter, live, is_atomic);
    }

    fn record(&self, out: &mut Code, inst: &Inst, bytes: &[u8], recorder: Target, live: Flags) -> Option<u32> {
        counting::record(out, inst, bytes, recorder, live)
    }

    fn recorder(&self, out: &mut Code, table: &PairTable) {
        counting::recorder(out, table);
    }

    fn call_routine(&self, out: &mut Code, routine: Target) {
        self.call(out, routine);
    }

    fn guarded_routine(&self, out: &mut Code, guard: Target, steps: &[Step]) {
        routine::assemble(out, guard, steps);
    }
}
