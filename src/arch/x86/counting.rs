//! The instructions that an instrumented program gains.
//!
//! A leaf function may keep values in the 128 bytes below the stack pointer, so whatever pushes anywhere but at a
//! call steps over that red zone first.

use iced_x86::Register;

use super::decode::decoder;
use super::encode::with_rel32;
use super::{OTHER_FLAGS, indirect};
use crate::arch::routine::PairTable;
use crate::arch::{Code, Flags, Flow, Inst, Space, Target};

const LOCK: u8 = 0xf0;

/// Appends an instruction that lowers the stack pointer by `bytes`.
pub fn stack(out: &mut Code, instruction: &[u8], bytes: i32) {
    out.put(instruction);
    out.pushed(bytes);
}

pub fn below_red_zone(out: &mut Code, body: impl FnOnce(&mut Code)) {
    stack(out, b"\x48\x8d\x64\x24\x80", 128); // lea -128(%rsp),%rsp
    body(out);
    stack(out, b"\x48\x8d\xa4\x24\x80\0\0\0", -128); // lea 128(%rsp),%rsp
}

fn keeping_flags(out: &mut Code, body: impl FnOnce(&mut Code)) {
    stack(out, b"\x9c", 8); // pushf
    body(out);
    stack(out, b"\x9d", -8); // popf
}

pub fn count(out: &mut Code, counter: Target, live: Flags, is_atomic: bool) {
    let increment = |out: &mut Code| with_rel32(out, &[LOCK, 0x48, 0xff, 0x05][usize::from(!is_atomic)..], counter);
    if live & OTHER_FLAGS == 0 {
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

pub fn record(out: &mut Code, inst: &Inst, bytes: &[u8], recorder: Target, live: Flags) -> Option<u32> {
    let is_call = inst.flow == Flow::IndirectCall;
    if (!is_call || live != 0) && decoder(bytes, 0).decode().memory_base() == Register::RSP {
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
    match (is_call, live) {
        (true, 0) => report(out),
        (false, 0) => below_red_zone(out, report),
        _ => below_red_zone(out, |out| keeping_flags(out, report)),
    }
    Some(site)
}

/// Appends a short branch to an earlier offset.
fn back(out: &mut Code, opcode: u8, to: u32) {
    out.put(&[opcode, to.wrapping_sub(out.offset() + 2) as u8]);
}

/// The routine's return address is the site, and the target lies above it on the stack.
pub fn recorder(out: &mut Code, table: &PairTable) {
    for push in [0x50, 0x51, 0x52] {
        stack(out, &[push], 8); // push %rax, %rcx, %rdx
    }
    with_rel32(out, b"\x48\x8d\x05", table.address); // lea table,%rax
    let look_up = out.offset();
    out.put(b"\x8b\x54\x24\x20\x29\xc2"); // mov 32(%rsp),%edx; sub %eax,%edx
    out.put(b"\x48\x8b\x4c\x24\x18\x29\xc1"); // mov 24(%rsp),%rcx; sub %eax,%ecx
    out.put(b"\x48\xc1\xe1\x20\x48\x09\xca"); // shl $32,%rcx; or %rcx,%rdx
    out.put(b"\x48\x69\xca\x47\x86\xc8\x61\x48\xc1\xe9\x1c"); // imul $0x61c88647,%rdx,%rcx; shr $28,%rcx
    out.put(b"\x81\xe1"); // and $mask,%ecx
    out.put(&((table.capacity - 1) * PairTable::ENTRY_SIZE).to_le_bytes());
    out.put(b"\x48\x01\xc1\x48\x39\x11\x75\x00"); // add %rax,%rcx; cmp %rdx,(%rcx); jne probe
    let found = out.offset();
    out.put(&[LOCK, 0x48, 0xff, 0x41, 0x08][usize::from(!table.is_atomic)..]); // incq 8(%rcx)
    let done = out.offset();
    for pop in [0x5a, 0x59, 0x58] {
        stack(out, &[pop], -8); // pop %rdx, %rcx, %rax
    }
    stack(out, b"\xc3", 24); // ret

    out.bytes[found as usize - 1] = (out.offset() - found) as u8;
    // A target outside the binary is never found at once. It is looked up again as 0.
    out.put(b"\x85\xd2\x74\x00"); // probe: test %edx,%edx; jz inside
    let checks = out.offset();
    with_rel32(out, b"\x48\x8d\x05", Space::Fixed.at(table.image_start)); // lea image_start,%rax
    out.put(b"\x48\x39\x44\x24\x20"); // cmp %rax,32(%rsp)
    with_rel32(out, b"\x48\x8d\x05", table.address); // lea table,%rax
    out.put(b"\x72\x07\x48\x39\x44\x24\x20\x72\x07"); // jb outside; cmp %rax,32(%rsp); jb inside
    out.put(b"\x48\x89\x44\x24\x20"); // outside: mov %rax,32(%rsp)
    back(out, 0xeb, look_up); // jmp look_up
    out.bytes[checks as usize - 1] = (out.offset() - checks) as u8;
    out.put(b"\x48\x8d\x81"); // inside: lea limit(%rcx),%rax
    out.put(&(PairTable::PROBES * PairTable::ENTRY_SIZE).to_le_bytes());
    out.put(b"\x48\x89\x44\x24\x20"); // mov %rax,32(%rsp)
    let again = out.offset();
    out.put(b"\x48\x8b\x01\x48\x85\xc0\x75\x07"); // mov (%rcx),%rax; test %rax,%rax; jnz occupied
    out.put(b"\xf0\x48\x0f\xb1\x11"); // lock cmpxchg %rdx,(%rcx)
    back(out, 0x74, found); // je found
    out.put(b"\x48\x39\xd0"); // occupied: cmp %rdx,%rax
    back(out, 0x74, found); // je found
    out.put(b"\x48\x83\xc1\x10\x48\x3b\x4c\x24\x20"); // add $16,%rcx; cmp 32(%rsp),%rcx
    back(out, 0x72, again); // jb again
    back(out, 0xeb, done); // jmp done
    out.pushed(-24);
}
