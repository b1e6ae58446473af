//! Counting where indirect calls and jumps go.

use iced_x86::Register;
use iced_x86::code_asm::*;

use super::counters::GS;
use super::stack::{below_red_zone, keeping_flags, keeping_register, stack};
use crate::arch::count::{DistanceHome, Increment, IndirectSite, PairTable, Technique};
use crate::arch::x86::assembler::{Assembler, Assembly};
use crate::arch::x86::encode::with_rel32;
use crate::arch::x86::indirect;
use crate::arch::x86::instructions::first;
use crate::arch::x86::routine::load_distance;
use crate::arch::{Code, Flow, Target};

/// A `nop` with an operand. Behind the call of the routine, it names the site's favourites.
const NAMING_NOP: [u8; 3] = [0x0f, 0x1f, 0x05];

/// Returns the offset that the routine returns to.
pub fn record(out: &mut Code, site: IndirectSite, recorder: Target) -> Option<u32> {
    let IndirectSite { inst, bytes, live, favourites } = site;
    let is_call = inst.flow == Flow::IndirectCall;
    if (!is_call || !live.is_empty()) && first(bytes).memory_base() == Register::RSP {
        return None;
    }
    let mut back = 0;
    let mut report = |out: &mut Code| {
        indirect::push(out, inst, bytes);
        out.pushed(8);
        with_rel32(out, &[0xe8], recorder);
        back = out.offset();
        favourites.into_iter().for_each(|favourites| with_rel32(out, &NAMING_NOP, favourites));
        stack(out, b"\x48\x8d\x64\x24\x08", -8); // lea 8(%rsp),%rsp
    };
    match (is_call, live.is_empty()) {
        (true, true) => report(out),
        (false, true) => below_red_zone(out, report),
        _ => below_red_zone(out, |out| keeping_flags(out, report)),
    }
    Some(back)
}

pub fn compare_with_favourite(out: &mut Code, site: IndirectSite, favourite: Target, pairs: Target) -> Option<()> {
    let instruction = first(site.bytes);
    let used = [instruction.op0_register(), instruction.memory_base(), instruction.memory_index()];
    let is_used = |register| used.iter().any(|used| used.full_register() == register);
    let spare = [Register::RAX, Register::RCX, Register::RDX].into_iter().find(|&register| !is_used(register));
    let spare = spare.filter(|_| site.live.is_empty() && !is_used(Register::RSP))?.number() as u8;
    let compare = |out: &mut Code| {
        keeping_register(out, spare, |out| {
            with_rel32(out, &[0x48, 0x8d, spare << 3 | 5], pairs); // lea
            with_rel32(out, &[GS, 0x48, 0x2b, spare << 3 | 5], favourite); // sub
            indirect::compare_with(out, site.inst, site.bytes, spare);
        });
    };
    if site.inst.flow == Flow::IndirectCall {
        compare(out)
    } else {
        below_red_zone(out, compare)
    }
    Some(())
}

/// The memory at an address that has had the distance added, unless that is left to the processor.
fn own(operand: AsmMemoryOperand, home: DistanceHome) -> AsmMemoryOperand {
    if matches!(home, DistanceHome::Register { .. }) { operand.gs() } else { operand }
}

/// The routine's return address is the site, and the target lies above it on the stack.
pub fn write_routine(asm: &mut Assembler, table: &PairTable, Technique { increment, home }: Technique) -> Assembly {
    let saved = &[rax, rcx, rdx, rsi][..3 + usize::from(matches!(home, DistanceHome::Table(_)))];
    let depth = 8 * saved.len() as i32;
    let (site, target) = (ptr(rsp + depth), ptr(rsp + depth + 8));
    let (key, count) = (own(ptr(rcx), home), own(qword_ptr(rcx + 8), home));
    let [look_up, found, done, probe, outside, inside, again, occupied, frequent] = asm.labels();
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
    let has_favourites = matches!(home, DistanceHome::Register { .. });
    if has_favourites {
        // To read the count behind the increment would mean waiting for that.
        asm.mov(eax, dword_ptr(count))?;
    }
    match increment {
        Increment::Atomic => asm.lock().inc(count)?,
        Increment::Plain => asm.inc(count)?,
    }
    if has_favourites {
        asm.inc(eax)?;
        asm.test(eax, PairTable::FAVOURITE_COUNTS[0] - 1)?;
        asm.jz(frequent)?;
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
    asm.load_address(rcx, table.lost)?;
    if !has_favourites {
        asm.add(rcx, rsi)?;
    }
    asm.lock().inc(qword_ptr(key))?;
    asm.jmp(done)?;

    if has_favourites {
        asm.place(frequent)?;
        asm.mov(rcx, site)?;
        adopt_favourite(asm, done)?;
        asm.jmp(done)?;
    }
    asm.pushed(-depth);
    Ok(())
}

/// Gives the key in `rdx`, whose count is in `eax`, to a site that has room for a favourite. The site's address is in `rcx`.
fn adopt_favourite(asm: &mut Assembler, done: CodeLabel) -> Assembly {
    let [adopt] = asm.labels();
    asm.cmp(byte_ptr(rcx), u32::from(NAMING_NOP[0]))?;
    asm.jne(done)?;
    asm.neg(edx)?;
    asm.jz(done)?;
    asm.test(eax, PairTable::FAVOURITE_COUNTS[1] - 1)?;
    asm.movsxd(rax, dword_ptr(rcx + NAMING_NOP.len()))?;
    asm.lea(rcx, ptr(rcx + rax + (NAMING_NOP.len() + 4)))?;
    asm.jnz(adopt)?;
    asm.add(rcx, PairTable::ENTRY_SIZE as i32)?;
    asm.place(adopt)?;
    asm.xor(eax, eax)?;
    asm.lock().cmpxchg(ptr(rcx).gs(), rdx)
}
