//! x86-64, by way of `iced-x86`. Single instructions that we add by the million are encoded by hand.

mod assembler;
mod cases;
mod check;
mod common;
mod counting;
mod dead_registers;
mod decode;
mod encode;
mod hash;
mod indirect;
mod instructions;
mod interpret;
mod llvm_names;
mod routine;
mod shortcuts;
mod spare;
mod uses;
mod values;
mod wrappers;

use object::elf as abi;

use super::check::Checker;
use super::{Abi, CaseTests, Errata, Flags, HugePageAdvice, Isa, Reach, Shortcuts};
use crate::elf::RelocationTypes;

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

pub struct X86;

impl Isa for X86 {
    fn abi(&self) -> &'static Abi {
        &Abi {
            arguments: &[7, 6, 2, 1, 8, 9],
            saved_counter: 0xa8,
            page_size: 4096,
            stack_pointer: 7,
            program_counter: 16,
            return_register: 16,
            entry_frame_size: 8,
            relocation_types: RelocationTypes {
                relative: abi::R_X86_64_RELATIVE.0,
                indirect: abi::R_X86_64_IRELATIVE.0,
            },
            jump_size: 5,
            trap: 0xcc,
            instruction_align: 1,
            open_no_follow: 0o400000,
            tracked_flags: Flags::CONDITIONS,
            routine_return_register: None,
        }
    }

    fn checker(&self) -> &'static dyn Checker {
        &X86
    }

    fn shortcuts(&self) -> &'static dyn Shortcuts {
        &X86
    }

    fn case_tests(&self) -> Option<&'static dyn CaseTests> {
        Some(&X86)
    }

    fn huge_page_advice(&self) -> Option<&'static dyn HugePageAdvice> {
        Some(&X86)
    }
}

impl Reach for X86 {}

impl Errata for X86 {}
