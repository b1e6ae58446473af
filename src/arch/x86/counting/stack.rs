//! Keeping the program's state on the stack.
//!
//! A leaf function may keep values in the 128 bytes below the stack pointer, so whatever pushes anywhere but at a
//! call steps over that red zone first.

use crate::arch::Code;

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

pub fn keeping_flags(out: &mut Code, body: impl FnOnce(&mut Code)) {
    stack(out, b"\x9c", 8); // pushf
    body(out);
    stack(out, b"\x9d", -8); // popf
}

pub fn keeping_register(out: &mut Code, register: u8, body: impl FnOnce(&mut Code)) {
    stack(out, &[0x50 + register], 8); // push
    body(out);
    stack(out, &[0x58 + register], -8); // pop
}
