//! AArch64. Every instruction is one word, and the few classes that matter are told apart by bit masks; `capstone`
//! gives the text, and is the second opinion in the tests.

mod assemble;
mod check;
mod counting;
mod decode;
mod encode;
mod errata;
mod hash;
mod interpret;
mod liveness;
mod reach;
mod routine;
mod shortcuts;
mod switch;
#[cfg(test)]
mod tests;
mod text;
mod uses;
mod values;
mod word;
mod wrappers;

use object::elf as abi;

use super::check::Checker;
use super::{Abi, Flags, Isa, Shortcuts};
use crate::elf::RelocationTypes;

/// The register that the added routines return through.
const RETURN_REGISTER: u32 = 17;

pub struct AArch64;

impl Isa for AArch64 {
    fn checker(&self) -> &'static dyn Checker {
        &AArch64
    }

    fn shortcuts(&self) -> &'static dyn Shortcuts {
        &AArch64
    }

    fn abi(&self) -> &'static Abi {
        &Abi {
            arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
            saved_counter: 0x1b8,
            page_size: 1 << 16,
            stack_pointer: 31,
            program_counter: 32,
            return_register: 30,
            entry_frame_size: 0,
            relocation_types: RelocationTypes {
                relative: abi::R_AARCH64_RELATIVE.0,
                indirect: abi::R_AARCH64_IRELATIVE.0,
            },
            jump_size: 4,
            trap: 0,
            instruction_align: 4,
            open_no_follow: 0o100000,
            // What we add keeps the condition flags, so they need no tracking.
            tracked_flags: Flags::RESERVATION,
            routine_return_register: Some(RETURN_REGISTER as u8),
        }
    }
}
