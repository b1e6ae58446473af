//! The instructions behind inlining, promotion and the start-up routine.

use std::ops::Range;

use iced_x86::code_asm::{eax, edx, esi, rdi, rdx, rsi};
use iced_x86::{InstructionInfoFactory, Register};

use super::encode::{with_abs32, with_rel32};
use super::instructions::{first, instructions, writes};
use super::{X86, assembler, indirect, routine};
use crate::address::{AddrRange, NewAddr, OldAddr};
use crate::arch::count::Syscall;
use crate::arch::{Carrier, Code, Condition, HugePageAdvice, Inst, Selectable, Shortcuts, Target};
use crate::elf::Elf;

pub const EQUAL: Condition = Condition(4);
const RCX: u8 = 1;
const R11: u8 = 11;
const LEA_R11: &[u8] = b"\x4c\x8d\x1d";

/// A selection on the stack is not in the word for the return address, since a call through that is slow on AMD's processors.
fn select_through_rcx(out: &mut Code, load: impl FnOnce(&mut Code)) {
    out.put(b"\x48\x89\x4c\x24\xe8"); // mov %rcx,-24(%rsp)
    load(out);
    out.put(b"\x48\x89\x4c\x24\xf0"); // mov %rcx,-16(%rsp)
    out.put(b"\x48\x8b\x4c\x24\xe8"); // mov -24(%rsp),%rcx
}

impl Shortcuts for X86 {
    fn is_frameless(&self, code: &[u8]) -> bool {
        use Register::{R12, R13, R14, R15, RBP, RBX, RSP};
        let mut factory = InstructionInfoFactory::new();
        instructions(code).filter(|instruction| instruction.code() != iced_x86::Code::Retnq).all(|instruction| {
            factory.info(&instruction).used_registers().iter().all(|used| match used.register().full_register() {
                RSP => false,
                RBX | RBP | R12 | R13 | R14 | R15 => !writes(used.access()),
                _ => true,
            })
        })
    }

    fn bypass_bytes(&self) -> u32 {
        0
    }

    fn call_through(&self, out: &mut Code, slot: OldAddr) {
        with_rel32(out, b"\xff\x15", Target::Old(slot));
    }

    fn jump_through(&self, out: &mut Code, slot: OldAddr) {
        with_rel32(out, b"\xff\x25", Target::Old(slot));
    }

    fn call_instead_of_jump(&self, out: &mut Code, inst: &Inst, bytes: &[u8]) {
        indirect::call(out, inst, bytes);
    }

    fn select(&self, out: &mut Code, elf: &Elf, carrier: Carrier, target: Target) {
        /// If a file that loads at a fixed place ends below this, the addresses of any new code fit in 31 bits.
        const LOW: OldAddr = OldAddr::new(1 << 29);
        if carrier == Carrier::Spare {
            with_rel32(out, LEA_R11, target);
        } else if !elf.is_position_independent() && elf.end() < LOW {
            with_abs32(out, b"\x48\xc7\x44\x24\xf0", target); // movq $target,-16(%rsp)
        } else {
            select_through_rcx(out, |out| with_rel32(out, b"\x48\x8d\x0d", target)); // lea target,%rcx
        }
    }

    fn select_operand(&self, out: &mut Code, carrier: Carrier, inst: &Inst, bytes: &[u8]) {
        match first(bytes).op0_register() {
            _ if carrier == Carrier::Spare => indirect::load(out, inst, bytes, R11),
            Register::None => select_through_rcx(out, |out| indirect::load(out, inst, bytes, RCX)),
            register => {
                let number = register.number() as u8;
                out.put(&[0x48 | number >> 3 << 2, 0x89, 0x44 | (number & 7) << 3, 0x24, 0xf0]); // mov register,-16(%rsp)
            }
        }
    }

    fn selectable(&self, elf: &Elf) -> Selectable {
        const FEATURES: u32 = 0xc000_0002;
        const INDIRECT_BRANCH_TRACKING: u32 = 1;
        if elf.property(FEATURES) & INDIRECT_BRANCH_TRACKING == 0 { Selectable::Pointers } else { Selectable::Code }
    }

    fn call_selected(&self, out: &mut Code, carrier: Carrier) {
        out.put(match carrier {
            Carrier::Overwritten => b"\x3e\xff\x54\x24\xf0", // notrack call *-16(%rsp)
            Carrier::Spare => b"\x3e\x41\xff\xd3",           // notrack call *%r11
        });
    }

    fn has_spare(&self) -> bool {
        true
    }

    fn are_comparisons_cheap(&self) -> bool {
        true
    }

    fn can_compare_target(&self, bytes: &[u8]) -> bool {
        let transfer = first(bytes);
        transfer.memory_base() != Register::RSP
            || (transfer.memory_index() == Register::None && transfer.memory_displacement64() as i64 >= 0)
    }

    fn compare_target(&self, out: &mut Code, elf: &Elf, carrier: Carrier, inst: &Inst, expected: OldAddr) -> Condition {
        let bytes = elf.bytes(inst.code()).unwrap_or_default();
        match i32::try_from(expected.get()) {
            Ok(address) if !elf.is_position_independent() => indirect::compare(out, inst, bytes, address as u32),
            _ if carrier == Carrier::Spare => {
                with_rel32(out, LEA_R11, Target::Old(expected));
                indirect::compare_with(out, inst, bytes, R11);
            }
            _ => {
                let transfer = first(bytes);
                let used = [transfer.op0_register(), transfer.memory_base(), transfer.memory_index()]
                    .map(Register::full_register);
                let free =
                    [Register::RCX, Register::RDX, Register::RSI].into_iter().find(|register| !used.contains(register));
                let number = free.expect("an operand has two registers at most").number() as u8;
                // At a tail call, unwind rules may still name the slots of registers that have been popped.
                out.put(&[0x48, 0x89, 0x44 | number << 3, 0x24, 0x80]); // mov borrowed,-128(%rsp)
                with_rel32(out, &[0x48, 0x8d, 0x05 | number << 3], Target::Old(expected)); // lea expected,borrowed
                indirect::compare_with(out, inst, bytes, number);
                out.put(&[0x48, 0x8b, 0x44 | number << 3, 0x24, 0x80]); // mov -128(%rsp),borrowed
            }
        }
        EQUAL
    }
}

impl HugePageAdvice for X86 {
    fn advise_huge_pages(&self, out: &mut Code, ranges: &[Range<NewAddr>], then: OldAddr) {
        const MADV_HUGEPAGE: u32 = 14;
        out.append(&assembler::assemble(|asm| {
            asm.endbr64()?;
            asm.save(&[rdi, rsi, rdx])?;
            for range in ranges {
                asm.load_address(rdi, Target::New(range.start))?;
                asm.mov(esi, range.size() as u32)?;
                asm.mov(edx, MADV_HUGEPAGE)?;
                asm.mov(eax, routine::number(Syscall::Madvise) as u32)?;
                asm.syscall()?;
            }
            asm.restore(&[rdi, rsi, rdx])
        }));
        with_rel32(out, &[0xe9], Target::Old(then));
    }
}
