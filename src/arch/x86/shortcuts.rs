//! The instructions behind inlining, promotion and the start-up routine.

use iced_x86::{InstructionInfoFactory, Register};

use super::counting::stack;
use super::decode::decoder;
use super::encode::{with_abs32, with_rel32};
use super::values::writes;
use super::{ENDBR64, X86, indirect};
use crate::arch::{Code, Condition, Expected, Inst, Shortcuts, Space, Target};
use crate::elf::Elf;

const EQUAL: Condition = Condition(4);

fn select_through_rcx(out: &mut Code, load: impl FnOnce(&mut Code)) {
    out.put(b"\x48\x89\x4c\x24\xf0"); // mov %rcx,-16(%rsp)
    load(out);
    out.put(b"\x48\x89\x4c\x24\xf8"); // mov %rcx,-8(%rsp)
    out.put(b"\x48\x8b\x4c\x24\xf0"); // mov -16(%rsp),%rcx
}

impl Shortcuts for X86 {
    fn is_frameless(&self, code: &[u8]) -> bool {
        use Register::{R12, R13, R14, R15, RBP, RBX, RSP};
        let mut factory = InstructionInfoFactory::new();
        decoder(code, 0).into_iter().filter(|instruction| instruction.code() != iced_x86::Code::Retnq).all(
            |instruction| {
                factory.info(&instruction).used_registers().iter().all(|used| match used.register().full_register() {
                    RSP => false,
                    RBX | RBP | R12 | R13 | R14 | R15 => !writes(used.access()),
                    _ => true,
                })
            },
        )
    }

    fn transfer_through(&self, out: &mut Code, slot: u64, is_call: bool) {
        with_rel32(out, &[0xff, if is_call { 0x15 } else { 0x25 }], Space::Fixed.at(slot));
    }

    fn call_instead_of_jump(&self, out: &mut Code, inst: &Inst, bytes: &[u8]) {
        indirect::call(out, inst, bytes);
    }

    fn select(&self, out: &mut Code, target: Target) {
        select_through_rcx(out, |out| with_rel32(out, b"\x48\x8d\x0d", target)); // lea target,%rcx
    }

    fn select_fixed(&self, out: &mut Code, target: Target) {
        with_abs32(out, b"\x48\xc7\x44\x24\xf8", target); // movq $target,-8(%rsp)
    }

    fn select_operand(&self, out: &mut Code, inst: &Inst, bytes: &[u8]) {
        match decoder(bytes, 0).decode().op0_register() {
            Register::None => select_through_rcx(out, |out| indirect::load_rcx(out, inst, bytes)),
            register => {
                let number = register.number() as u8;
                out.put(&[0x48 | number >> 3 << 2, 0x89, 0x44 | (number & 7) << 3, 0x24, 0xf8]); // mov register,-8(%rsp)
            }
        }
    }

    fn checks_landings(&self, elf: &Elf) -> bool {
        const FEATURES: u32 = 0xc000_0002;
        const INDIRECT_BRANCH_TRACKING: u32 = 1;
        elf.property(FEATURES) & INDIRECT_BRANCH_TRACKING != 0
    }

    fn call_selected(&self, out: &mut Code) {
        out.put(b"\x3e\xff\x54\x24\xf8"); // notrack call *-8(%rsp)
    }

    fn can_compare_target(&self, bytes: &[u8]) -> bool {
        let transfer = decoder(bytes, 0).decode();
        transfer.memory_base() != Register::RSP
            || (transfer.memory_index() == Register::None && transfer.memory_displacement64() as i64 >= 0)
    }

    fn compare_target(&self, out: &mut Code, inst: &Inst, bytes: &[u8], expected: Expected) -> Condition {
        match expected {
            Expected::Absolute(address) => indirect::compare(out, inst, bytes, address),
            Expected::Relative(address) => {
                let transfer = decoder(bytes, 0).decode();
                let used = [transfer.op0_register(), transfer.memory_base(), transfer.memory_index()]
                    .map(Register::full_register);
                let free =
                    [Register::RCX, Register::RDX, Register::RSI].into_iter().find(|register| !used.contains(register));
                let number = free.expect("an operand has two registers at most").number() as u8;
                // At a tail call, unwind rules may still name the slots of registers that have been popped.
                out.put(&[0x48, 0x89, 0x44 | number << 3, 0x24, 0x80]); // mov borrowed,-128(%rsp)
                with_rel32(out, &[0x48, 0x8d, 0x05 | number << 3], Space::Fixed.at(address)); // lea address,borrowed
                indirect::compare_with(out, inst, bytes, number);
                out.put(&[0x48, 0x8b, 0x44 | number << 3, 0x24, 0x80]); // mov -128(%rsp),borrowed
            }
        }
        EQUAL
    }

    fn advise_huge_pages(&self, out: &mut Code, ranges: &[(u64, u32)], then: u64) {
        out.put(&ENDBR64);
        for push in [0x57, 0x56, 0x52] {
            stack(out, &[push], 8); // push %rdi, %rsi, %rdx
        }
        for &(start, len) in ranges {
            with_rel32(out, b"\x48\x8d\x3d", Space::Fixed.at(start)); // lea start,%rdi
            out.put(b"\xbe"); // mov $len,%esi
            out.put(&len.to_le_bytes());
            out.put(b"\xba\x0e\0\0\0"); // mov $MADV_HUGEPAGE,%edx
            out.put(b"\xb8\x1c\0\0\0\x0f\x05"); // mov $SYS_madvise,%eax; syscall
        }
        for pop in [0x5a, 0x5e, 0x5f] {
            stack(out, &[pop], -8); // pop %rdx, %rsi, %rdi
        }
        with_rel32(out, &[0xe9], Space::Fixed.at(then));
    }
}
