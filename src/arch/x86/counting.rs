//! The instructions that an instrumented program gains.

mod counters;
mod recorder;
mod stack;

use std::ops::Range;

use iced_x86::code_asm::*;
use memchr::memmem;

use super::assembler::{self, Assembler, Assembly};
use super::encode::with_rel32;
use super::routine::{ARCH_PRCTL, ARCH_SET_GS, load_distance};
use super::{ENDBR64, X86, routine};
use crate::address::OldAddr;
use crate::arch::count::{
    Count, CounterChange, DistanceHome, IndirectSite, Ownership, PairTable, QuickChecks, RoutineKind, Script, Spot,
    Technique,
};
use crate::arch::{Code, Condition, Field, Flags, Target};
use crate::elf::Elf;
use counters::{FS, GS};
use stack::{below_red_zone, keeping_flags, keeping_register};

const EQUAL: Condition = Condition(4);
const NOT_EQUAL: Condition = Condition(5);

/// Runs off its end if the check fails.
fn write_owner_check(asm: &mut Assembler, ownership: &Ownership, home: DistanceHome) -> Assembly {
    let saved = &[rax, rcx, rdx][..if matches!(home, DistanceHome::Table(_)) { 3 } else { 1 }];
    let own_word = |asm: &mut Assembler, word| match home {
        DistanceHome::Register { .. } => Ok(asm.name(word).gs()),
        DistanceHome::Table(_) => asm.load_address(rcx, word).map(|()| ptr(rcx + rdx)),
    };
    let [failed] = asm.labels();
    asm.save(saved)?;
    if let DistanceHome::Table(table) = home {
        load_distance(asm, rdx, table)?;
    }
    let salt = asm.name(ownership.salt);
    asm.mov(rax, salt)?;
    asm.add(rax, qword_ptr(0).fs())?;
    let lock = own_word(asm, ownership.lock)?;
    asm.add(rax, lock)?;
    let owner = own_word(asm, ownership.owner)?;
    asm.cmp(rax, owner)?;
    asm.jne(failed)?;
    asm.restore(saved)?;
    asm.ret()?;
    asm.pushed(8 * saved.len() as i32);
    asm.place(failed)?;
    asm.restore(saved)
}

/// Whether the bytes could be a `wrgsbase`, or the making of the system call that does the same.
fn may_set_gs(code: &[u8], imports_call: bool) -> bool {
    const NEARBY: usize = 64;
    let is_instruction = |at: usize| matches!(code[at.saturating_sub(2)..], [0xf3, 0x48 | 0x49, _, _, 0xd8..=0xdf, ..]);
    // The opcodes of `mov` into the registers for a call's number and its first two arguments.
    let is_moved =
        |code: &[u8], at: usize| matches!(code[..at], [.., 0xb8 | 0xbe | 0xbf] | [.., 0xc7, 0xc0 | 0xc6 | 0xc7]);
    let is_call = |at: usize| {
        let around = &code[at.saturating_sub(NEARBY)..code.len().min(at + NEARBY)];
        let has_number = || memmem::find_iter(around, &ARCH_PRCTL.to_le_bytes()).any(|at| is_moved(around, at));
        is_moved(code, at) && (imports_call || has_number())
    };
    memmem::find_iter(code, b"\x0f\xae").any(is_instruction)
        || memmem::find_iter(code, &ARCH_SET_GS.to_le_bytes()).any(is_call)
}

impl Count for X86 {
    /// It is the base of the segment `%gs`.
    fn has_distance_register(&self, elf: &Elf) -> bool {
        let imports_call =
            elf.section(".dynstr").is_some_and(|names| memmem::find(names.data, b"arch_prctl\0").is_some());
        !elf.sections.iter().any(|section| section.is_code() && may_set_gs(section.data, imports_call))
    }

    fn count(&self, out: &mut Code, word: Target, change: CounterChange, spot: Spot, technique: Technique) {
        counters::change(out, word, change, spot, technique);
    }

    fn record(&self, out: &mut Code, site: IndirectSite, recorder: Target) -> Option<u32> {
        recorder::record(out, site, recorder)
    }

    fn quick_checks(&self) -> Option<&dyn QuickChecks> {
        Some(self)
    }

    fn recorder(&self, out: &mut Code, table: &PairTable, technique: Technique) {
        out.append(&assembler::assemble(|asm| recorder::write_routine(asm, table, technique)));
    }

    fn call_routine(&self, out: &mut Code, routine: Target, live: Flags) {
        let call = |out: &mut Code| with_rel32(out, &[0xe8], routine);
        if live.is_empty() { call(out) } else { below_red_zone(out, |out| keeping_flags(out, call)) }
    }

    fn check_guard(&self, out: &mut Code, guard: Target, otherwise: Target) {
        out.append(&assembler::assemble(|asm| {
            let ([unset], guard) = (asm.labels(), byte_ptr(asm.name(guard)));
            asm.cmp(guard, 0)?;
            asm.je(unset)?;
            asm.ret()?;
            asm.place(unset)
        }));
        with_rel32(out, &[0xe9], otherwise);
    }

    fn check_owner(&self, out: &mut Code, ownership: &Ownership, home: DistanceHome, otherwise: Target) {
        out.append(&assembler::assemble(|asm| write_owner_check(asm, ownership, home)));
        with_rel32(out, &[0xe9], otherwise);
    }

    fn routine(&self, out: &mut Code, script: &Script, home: DistanceHome, kind: RoutineKind) {
        out.append(&routine::assemble(script, home, kind));
    }

    fn start_up(&self, out: &mut Code, routine: Target, then: OldAddr) {
        out.put(&ENDBR64);
        self.call_routine(out, routine, Flags::empty());
        with_rel32(out, &[0xe9], Target::Old(then));
    }

    fn robust_list_places(&self) -> Range<i64> {
        0x2c0..0x400
    }

    fn signal_return(&self) -> &'static [u8] {
        b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05" // mov $15,%rax; syscall
    }

    fn signal_mask_offset(&self) -> i32 {
        296
    }
}

impl QuickChecks for X86 {
    fn test_guard(&self, out: &mut Code, guard: Target) -> Condition {
        out.put(&[0x80, 0x3d, 0, 0, 0, 0, 0]); // cmpb $0,guard
        out.refer(5, Field(5), guard);
        EQUAL
    }

    fn test_owner(&self, out: &mut Code, ownership: &Ownership) -> Condition {
        keeping_register(out, 0, |out| {
            out.put(&[FS, 0x48, 0x8b, 0x04, 0x25, 0, 0, 0, 0]); // mov %fs:0,%rax
            with_rel32(out, &[0x48, 0x03, 0x05], ownership.salt); // add salt,%rax
            with_rel32(out, &[GS, 0x48, 0x03, 0x05], ownership.lock); // add %gs:lock,%rax
            with_rel32(out, &[GS, 0x48, 0x3b, 0x05], ownership.owner); // cmp %gs:owner,%rax
        });
        NOT_EQUAL
    }

    fn test_favourite(
        &self,
        out: &mut Code,
        site: IndirectSite,
        favourite: Target,
        pairs: Target,
    ) -> Option<Condition> {
        recorder::compare_with_favourite(out, site, favourite, pairs).map(|()| NOT_EQUAL)
    }
}
