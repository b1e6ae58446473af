//! The routines that put old addresses in the place of new ones, on the way to `dladdr` and `backtrace_symbols`.
//!
//! They keep `%r11`, in which some linkers' stubs pass the number of the slot.

use super::counting::stack;
use super::encode::with_rel32;
use crate::arch::wrappers::{MOST_ADDRESSES, Wrapper};
use crate::arch::{Code, Flow, Inst, Space};

/// Appends a short jump or branch, and returns the place that [`land`] needs.
fn leap(out: &mut Code, opcode: u8) -> u32 {
    out.put(&[opcode, 0]);
    out.offset()
}

fn land(out: &mut Code, from: u32) {
    out.bytes[from as usize - 1] = (out.offset() - from) as u8;
}

fn leap_back(out: &mut Code, opcode: u8, to: u32) {
    out.put(&[opcode, to.wrapping_sub(out.offset() + 2) as u8]);
}

/// Looks up `%rax`, and runs `store` with the result in `%r9` if there is one.
fn look_up(out: &mut Code, table: u64, store: &[u8]) {
    with_rel32(out, b"\x4c\x8d\x05", Space::Fixed.at(table)); // lea table,%r8
    out.put(b"\x4d\x89\xc1\x4c\x29\xc0"); // mov %r8,%r9; sub %r8,%rax
    let is_above = leap(out, 0x79); // jns
    let search = out.offset();
    out.put(b"\x4d\x63\x11\x49\x83\xc1\x08\x4c\x39\xd0"); // movslq (%r9),%r10; add $8,%r9; cmp %r10,%rax
    leap_back(out, 0x7f, search); // jg
    out.put(b"\x4d\x63\x49\xfc\x4d\x85\xc9"); // movslq -4(%r9),%r9; test %r9,%r9
    let is_unknown = leap(out, 0x74); // je
    out.put(b"\x4c\x39\xd0\x49\x83\xd9\x00\x4d\x01\xc1"); // cmp %r10,%rax; sbb $0,%r9; add %r8,%r9
    out.put(store);
    [is_above, is_unknown].into_iter().for_each(|from| land(out, from));
}

pub fn write(out: &mut Code, Wrapper { takes_list, table, slot }: Wrapper) {
    const FRAME: i32 = 8 * MOST_ADDRESSES as i32 + 8;
    if takes_list {
        out.put(&[&b"\x81\xfe"[..], &MOST_ADDRESSES.to_le_bytes()].concat()); // cmp $most,%esi
        let is_too_long = leap(out, 0x77); // ja
        stack(out, &[&b"\x48\x81\xec"[..], &FRAME.to_le_bytes()].concat(), FRAME); // sub $frame,%rsp
        out.put(b"\x89\xf1"); // mov %esi,%ecx
        let next = out.offset();
        out.put(b"\x48\xff\xc9"); // dec %rcx
        let is_done = leap(out, 0x78); // js
        out.put(b"\x48\x8b\x04\xcf\x48\x89\x04\xcc"); // mov (%rdi,%rcx,8),%rax; mov %rax,(%rsp,%rcx,8)
        look_up(out, table, b"\x4c\x89\x0c\xcc"); // mov %r9,(%rsp,%rcx,8)
        leap_back(out, 0xeb, next); // jmp
        land(out, is_done);
        out.put(b"\x48\x89\xe7"); // mov %rsp,%rdi
        with_rel32(out, b"\xff\x15", Space::Fixed.at(slot)); // call *slot
        stack(out, &[&b"\x48\x81\xc4"[..], &FRAME.to_le_bytes()].concat(), -FRAME); // add $frame,%rsp
        out.put(b"\xc3"); // ret
        land(out, is_too_long);
    } else {
        out.put(b"\x48\x89\xf8"); // mov %rdi,%rax
        look_up(out, table, b"\x4c\x89\xcf"); // mov %r9,%rdi
    }
    with_rel32(out, b"\xff\x25", Space::Fixed.at(slot)); // jmp *slot
}

/// A call keeps its length, and so its return address, by prefixes that mean nothing.
pub fn divert(out: &mut Code, transfer: &Inst, wrapper: u64) {
    let is_call = transfer.flow == Flow::IndirectCall;
    out.bytes.extend(std::iter::repeat_n(0x67, if is_call { usize::from(transfer.len) - 5 } else { 0 }));
    with_rel32(out, &[if is_call { 0xe8 } else { 0xe9 }], Space::Fixed.at(wrapper));
}
