//! The instructions that an instrumented program gains.
//!
//! A leaf function may keep values in the 128 bytes below the stack pointer, so whatever pushes anywhere but at a
//! call steps over that red zone first.

use iced_x86::Register;
use iced_x86::code_asm::*;

use super::assembler::{self, Assembler, Assembly};
use super::encode::with_rel32;
use super::instructions::first;
use super::{X86, indirect, routine};
use crate::arch::count::{Count, Increment, PairTable, Statement};
use crate::arch::{Code, Flags, Flow, Inst, Target};

const LOCK: u8 = 0xf0;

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

/// The routine's return address is the site, and the target lies above it on the stack.
fn write_recorder(asm: &mut Assembler, table: &PairTable) -> Assembly {
    let (site, target) = (ptr(rsp + 24), ptr(rsp + 32));
    let [look_up, found, done, probe, outside, inside, again, occupied] = asm.labels();
    asm.save(&[rax, rcx, rdx])?;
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
    asm.cmp(ptr(rcx), rdx)?;
    asm.jne(probe)?;
    asm.place(found)?;
    match table.increment {
        Increment::Atomic => asm.lock().inc(qword_ptr(rcx + 8))?,
        Increment::Plain => asm.inc(qword_ptr(rcx + 8))?,
    }
    asm.place(done)?;
    asm.restore(&[rax, rcx, rdx])?;
    asm.ret()?;
    asm.pushed(24);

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
    asm.mov(rax, ptr(rcx))?;
    asm.test(rax, rax)?;
    asm.jnz(occupied)?;
    asm.lock().cmpxchg(ptr(rcx), rdx)?;
    asm.je(found)?;
    asm.place(occupied)?;
    asm.cmp(rax, rdx)?;
    asm.je(found)?;
    asm.add(rcx, PairTable::ENTRY_SIZE as i32)?;
    asm.cmp(rcx, target)?;
    asm.jb(again)?;
    asm.jmp(done)?;
    asm.pushed(-24);
    Ok(())
}

impl Count for X86 {
    fn count(&self, out: &mut Code, counter: Target, live: Flags, increment: Increment) {
        let is_atomic = increment == Increment::Atomic;
        let increment = |out: &mut Code| with_rel32(out, &[LOCK, 0x48, 0xff, 0x05][usize::from(!is_atomic)..], counter);
        if !live.contains(Flags::OTHERS) {
            increment(out);
        } else if is_atomic {
            below_red_zone(out, |out| keeping_flags(out, increment));
        } else {
            // Several times quicker than restoring the flags.
            below_red_zone(out, |out| {
                stack(out, b"\x50", 8); // push %rax
                with_rel32(out, b"\x48\x8b\x05", counter); // mov counter,%rax
                out.put(b"\x48\x8d\x40\x01"); // lea 1(%rax),%rax
                with_rel32(out, b"\x48\x89\x05", counter); // mov %rax,counter
                stack(out, b"\x58", -8); // pop %rax
            });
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

    fn recorder(&self, out: &mut Code, table: &PairTable) {
        out.append(&assembler::assemble(|asm| write_recorder(asm, table)));
    }

    fn call_routine(&self, out: &mut Code, routine: Target) {
        with_rel32(out, &[0xe8], routine);
    }

    fn guarded_routine(&self, out: &mut Code, guard: Target, body: &[Statement]) {
        out.append(&routine::assemble(guard, body));
    }
}
