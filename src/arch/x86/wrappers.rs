//! The routines that put old addresses in the place of new ones, on the way to `dladdr` and `backtrace_symbols`.
//!
//! They keep `%r11`, in which some linkers' stubs pass the number of the slot.

use iced_x86::code_asm::*;

use super::assembler::{self, Assembler, Assembly};
use crate::address::NewAddr;
use crate::arch::{Code, Target, Wrapper};

/// Looks up `%rax`, and runs `store` with the result in `%r9` if there is one.
fn look_up(asm: &mut Assembler, table: NewAddr, store: impl FnOnce(&mut Assembler) -> Assembly) -> Assembly {
    let [search, unknown] = asm.labels();
    asm.load_address(r8, Target::New(table))?;
    asm.mov(r9, r8)?;
    asm.sub(rax, r8)?;
    asm.jns(unknown)?;
    asm.place(search)?;
    asm.movsxd(r10, dword_ptr(r9))?;
    asm.add(r9, 8)?;
    asm.cmp(rax, r10)?;
    asm.jg(search)?;
    asm.movsxd(r9, dword_ptr(r9 - 4))?;
    asm.test(r9, r9)?;
    asm.je(unknown)?;
    asm.cmp(rax, r10)?;
    asm.sbb(r9, 0)?;
    asm.add(r9, r8)?;
    store(asm)?;
    asm.place(unknown)
}

/// Calls the function with a changed copy of the list, and returns. Runs on if the list is too long.
fn wrap_list(asm: &mut Assembler, table: NewAddr, slot: Target) -> Assembly {
    const FRAME: i32 = 8 * Wrapper::MOST_ADDRESSES as i32 + 8;
    let [next, done, too_long] = asm.labels();
    asm.cmp(esi, Wrapper::MOST_ADDRESSES)?;
    asm.ja(too_long)?;
    asm.sub(rsp, FRAME)?;
    asm.pushed(FRAME);
    asm.mov(ecx, esi)?;
    asm.place(next)?;
    asm.dec(rcx)?;
    asm.js(done)?;
    asm.mov(rax, ptr(rdi + rcx * 8))?;
    asm.mov(ptr(rsp + rcx * 8), rax)?;
    look_up(asm, table, |asm| asm.mov(ptr(rsp + rcx * 8), r9))?;
    asm.jmp(next)?;
    asm.place(done)?;
    asm.mov(rdi, rsp)?;
    let slot = qword_ptr(asm.name(slot));
    asm.call(slot)?;
    asm.add(rsp, FRAME)?;
    asm.pushed(-FRAME);
    asm.ret()?;
    asm.place(too_long)
}

pub fn assemble(Wrapper { takes_list, table, slot }: Wrapper) -> Code {
    let slot = Target::Old(slot.unwrap_or_default());
    assembler::assemble(|asm| {
        if takes_list {
            wrap_list(asm, table, slot)?;
        } else {
            asm.mov(rax, rdi)?;
            look_up(asm, table, |asm| asm.mov(rdi, r9))?;
        }
        let slot = qword_ptr(asm.name(slot));
        asm.jmp(slot)
    })
}
