//! The instructions that an instrumented program gains.
//!
//! A leaf function may keep values in the 128 bytes below the stack pointer, so whatever pushes anywhere but at a
//! call steps over that red zone first.

use std::ops::Range;

use iced_x86::Register;
use iced_x86::code_asm::*;
use memchr::memmem;

use super::assembler::{self, Assembler, Assembly};
use super::encode::with_rel32;
use super::instructions::first;
use super::routine::{ARCH_PRCTL, ARCH_SET_GS, TABLE_MASK, load_distance};
use super::{ENDBR64, X86, dead_registers, indirect, routine};
use crate::address::OldAddr;
use crate::arch::count::{
    Count, CounterChange, DistanceHome, Increment, Ownership, PairTable, RoutineKind, Script, Spot, Technique,
};
use crate::arch::{Code, Field, Flags, Flow, Inst, Target};
use crate::elf::Elf;

const LOCK: u8 = 0xf0;
const FS: u8 = 0x64;
const GS: u8 = 0x65;

/// Appends an instruction that lowers the stack pointer by `bytes`.
fn stack(out: &mut Code, instruction: &[u8], bytes: i32) {
    out.put(instruction);
    out.pushed(bytes);
}

fn below_red_zone(out: &mut Code, body: impl FnOnce(&mut Code)) {
    stack(out, b"\x48\x8d\x64\x24\x80", 128); // lea -128(%rsp),%rsp
    body(out);
    stack(out, b"\x48\x8d\xa4\x24\x80\0\0\0", -128); // lea 128(%rsp),%rsp
}

fn keeping_flags(out: &mut Code, body: impl FnOnce(&mut Code)) {
    stack(out, b"\x9c", 8); // pushf
    body(out);
    stack(out, b"\x9d", -8); // popf
}

/// The memory at an address that has had the distance added, unless that is left to the processor.
fn own(operand: AsmMemoryOperand, home: DistanceHome) -> AsmMemoryOperand {
    if matches!(home, DistanceHome::Register { .. }) { operand.gs() } else { operand }
}

/// The routine's return address is the site, and the target lies above it on the stack.
fn write_recorder(asm: &mut Assembler, table: &PairTable, Technique { increment, home }: Technique) -> Assembly {
    let saved = &[rax, rcx, rdx, rsi][..3 + usize::from(matches!(home, DistanceHome::Table(_)))];
    let depth = 8 * saved.len() as i32;
    let (site, target) = (ptr(rsp + depth), ptr(rsp + depth + 8));
    let (key, count) = (own(ptr(rcx), home), own(qword_ptr(rcx + 8), home));
    let [look_up, found, done, probe, outside, inside, again, occupied] = asm.labels();
    asm.save(saved)?;
    asm.load_address(rax, table.address)?;
    asm.place(look_up)?;
    asm.mov(edx, target)?;
    asm.sub(edx, eax)?;
    asm.mov(rcx, site)?;
    asm.sub(ecx, eax)?;
    asm.shl(rcx, 32)?;
    asm.or(rdx, rcx)?;
    asm.imul_3(rcx, rdx, 0x61c8_8647)?;
    asm.shr(rcx, 28)?;
    asm.and(ecx, (table.capacity - 1) * PairTable::ENTRY_SIZE)?;
    asm.add(rcx, rax)?;
    if let DistanceHome::Table(distances) = home {
        load_distance(asm, rsi, distances)?;
        asm.add(rcx, rsi)?;
    }
    asm.cmp(key, rdx)?;
    asm.jne(probe)?;
    asm.place(found)?;
    match increment {
        Increment::Atomic => asm.lock().inc(count)?,
        Increment::Plain => asm.inc(count)?,
    }
    asm.place(done)?;
    asm.restore(saved)?;
    asm.ret()?;
    asm.pushed(depth);

    // A target outside the binary is never found at once. It is looked up again as 0.
    asm.place(probe)?;
    asm.test(edx, edx)?;
    asm.jz(inside)?;
    asm.load_address(rax, Target::Old(table.image_start))?;
    asm.cmp(target, rax)?;
    asm.load_address(rax, table.address)?;
    asm.jb(outside)?;
    asm.cmp(target, rax)?;
    asm.jb(inside)?;
    asm.place(outside)?;
    asm.mov(target, rax)?;
    asm.jmp(look_up)?;

    // The target's word now holds the end of the entries to probe.
    asm.place(inside)?;
    asm.lea(rax, ptr(rcx + PairTable::PROBES * PairTable::ENTRY_SIZE))?;
    asm.mov(target, rax)?;
    asm.place(again)?;
    asm.mov(rax, key)?;
    asm.test(rax, rax)?;
    asm.jnz(occupied)?;
    asm.lock().cmpxchg(key, rdx)?;
    asm.je(found)?;
    asm.place(occupied)?;
    asm.cmp(rax, rdx)?;
    asm.je(found)?;
    asm.add(rcx, PairTable::ENTRY_SIZE as i32)?;
    asm.cmp(rcx, target)?;
    asm.jb(again)?;
    asm.jmp(done)?;
    asm.pushed(-depth);
    Ok(())
}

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
    let owner = own_word(asm, ownership.owner)?;
    asm.cmp(rax, owner)?;
    asm.jne(failed)?;
    let lock = own_word(asm, ownership.lock)?;
    asm.test(dword_ptr(lock), Ownership::VACANT)?;
    asm.jnz(failed)?;
    asm.restore(saved)?;
    asm.ret()?;
    asm.pushed(8 * saved.len() as i32);
    asm.place(failed)?;
    asm.restore(saved)
}

fn add_by_register(out: &mut Code, counter: Target, live: Flags) {
    if !live.contains(Flags::OTHERS) {
        with_rel32(out, &[GS, 0x48, 0xff, 0x05], counter); // incq %gs:counter
    } else {
        // Several times quicker than restoring the flags.
        below_red_zone(out, |out| {
            stack(out, b"\x50", 8); // push %rax
            with_rel32(out, b"\x65\x48\x8b\x05", counter); // mov %gs:counter,%rax
            out.put(b"\x48\x8d\x40\x01"); // lea 1(%rax),%rax
            with_rel32(out, b"\x65\x48\x89\x05", counter); // mov %rax,%gs:counter
            stack(out, b"\x58", -8); // pop %rax
        });
    }
}

/// Two registers that calls need not keep, by their numbers.
#[derive(Clone, Copy)]
struct Spares {
    index: u8,
    base: u8,
}

fn rex(register: u8, index: u8, base: u8) -> u8 {
    0x40 | register >> 3 << 2 | index >> 3 << 1 | base >> 3
}

impl Spares {
    fn load_base(self, out: &mut Code, target: Target) {
        with_rel32(out, &[rex(self.base, 0, 0) | 8, 0x8d, (self.base & 7) << 3 | 5], target); // lea
    }

    fn mask_index(self, out: &mut Code, mask: u32) {
        out.bytes.extend((self.index >= 8).then_some(rex(0, 0, self.index)));
        out.put(&[0x81, 0xe0 | self.index & 7]); // and
        out.put(&mask.to_le_bytes());
    }

    /// Appends a 64-bit instruction on the memory at `(base,index)`. `other` is a register or extends the opcode.
    fn on_sum(self, out: &mut Code, opcode: u8, other: u8) {
        let Self { index, base } = self;
        out.put(&[rex(other, index, base) | 8, opcode, (other & 7) << 3 | 4, (index & 7) << 3 | base & 7]);
    }

    /// Puts the thread's distance into `index`.
    fn load_distance(self, out: &mut Code, table: Target) {
        out.put(&[FS]);
        out.bytes.extend((self.index >= 8).then_some(rex(self.index, 0, 0)));
        out.put(&[0x8b, (self.index & 7) << 3 | 4, 0x25, 1, 0, 0, 0]); // mov %fs:1,index
        self.mask_index(out, TABLE_MASK);
        self.load_base(out, table);
        self.on_sum(out, 0x8b, self.index); // mov
    }

    /// Changes the flags and both registers.
    fn count(self, out: &mut Code, word: Target, change: CounterChange, Technique { increment, home }: Technique) {
        let Self { index, base } = self;
        let (lock, mut segment) = ((increment == Increment::Atomic).then_some(LOCK), Some(GS));
        if let DistanceHome::Table(table) = home {
            self.load_distance(out, table);
            segment = None;
        }
        self.load_base(out, word);
        match change {
            CounterChange::AddOne => {
                out.bytes.extend(lock);
                self.on_sum(out, 0xff, 0); // inc
            }
            CounterChange::Store(value) => {
                self.on_sum(out, 0xc7, 0); // mov
                out.put(&u32::from(value).to_le_bytes());
            }
            CounterChange::AddOneInRow { offset, bits } => {
                if segment.is_none() {
                    self.on_sum(out, 0x8d, base); // lea
                }
                out.bytes.extend(segment);
                out.put(&[rex(index, 0, base) | 8, 0x8b, (index & 7) << 3 | base & 7]); // mov (base),index
                self.mask_index(out, (1 << bits) - 1);
                out.bytes.extend(lock.into_iter().chain(segment));
                out.put(&[rex(0, index, base) | 8, 0xff, 0x84, 0xc0 | (index & 7) << 3 | base & 7]); // incq offset(base,index,8)
                out.put(&offset.to_le_bytes());
            }
        }
    }
}

/// Runs `body` with two registers and the flags to change. It saves those that the program needs.
fn with_spares(out: &mut Code, spot: Spot, body: impl FnOnce(&mut Code, Spares)) {
    let dead = dead_registers::at(spot.elf, spot.next, 2);
    let is_dead = |register: &u8| dead >> register & 1 == 1;
    let mut chosen = (0..16).filter(is_dead).chain((0..2).filter(|register| !is_dead(register)));
    let [index, base] = [(); 2].map(|()| chosen.next().unwrap_or_default());
    let saved = || [index, base].into_iter().filter(|register| !is_dead(register));
    let run = |out: &mut Code| {
        saved().for_each(|register| stack(out, &[0x50 + register], 8)); // push
        body(out, Spares { index, base });
        saved().rev().for_each(|register| stack(out, &[0x58 + register], -8)); // pop
    };
    match (spot.live.is_empty(), saved().count()) {
        (true, 0) => run(out),
        (true, _) => below_red_zone(out, run),
        (false, _) => below_red_zone(out, |out| keeping_flags(out, run)),
    }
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
        match (technique.home, change) {
            (DistanceHome::Register { .. }, CounterChange::AddOne) => add_by_register(out, word, spot.live),
            (DistanceHome::Register { .. }, CounterChange::Store(value)) => {
                out.put(&[GS, 0x48, 0xc7, 0x05, 0, 0, 0, 0]); // movq $value,%gs:word
                out.put(&u32::from(value).to_le_bytes());
                out.refer(8, Field(8), word);
            }
            _ => with_spares(out, spot, |out, spares| spares.count(out, word, change, technique)),
        }
    }

    fn record(&self, out: &mut Code, inst: &Inst, bytes: &[u8], recorder: Target, live: Flags) -> Option<u32> {
        let is_call = inst.flow == Flow::IndirectCall;
        if (!is_call || !live.is_empty()) && first(bytes).memory_base() == Register::RSP {
            return None;
        }
        let mut site = 0;
        let mut report = |out: &mut Code| {
            indirect::push(out, inst, bytes);
            out.pushed(8);
            with_rel32(out, &[0xe8], recorder);
            site = out.offset();
            stack(out, b"\x48\x8d\x64\x24\x08", -8); // lea 8(%rsp),%rsp
        };
        match (is_call, live.is_empty()) {
            (true, true) => report(out),
            (false, true) => below_red_zone(out, report),
            _ => below_red_zone(out, |out| keeping_flags(out, report)),
        }
        Some(site)
    }

    fn recorder(&self, out: &mut Code, table: &PairTable, technique: Technique) {
        out.append(&assembler::assemble(|asm| write_recorder(asm, table, technique)));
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
}
