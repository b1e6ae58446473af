//! Jumps beyond 128 MiB, which need a register.
//!
//! A linker takes `x16`, and only at calls. We also jump into the middle of functions, so we take a register that
//! the destination overwrites before it reads it.

use super::encode::{self, BRANCH_26, put};
use super::values::{Beyond, live};
use super::word::{LINKER_REGISTERS, Registers, Words};
use crate::arch::{Code, Field, Scratch, Target, Veneers};
use crate::elf::Elf;

/// The bits of `GNU_PROPERTY_AARCH64_FEATURE_1_AND`.
const CHECKS_LANDINGS: u32 = 1;
const CHECKS_RETURNS: u32 = 4;

pub struct ThroughRegister;

/// Whether the file asks for branch target identification, and for a guarded control stack.
pub fn protections(elf: &Elf) -> (bool, bool) {
    let bits = elf.property(0xc000_0000);
    (bits & CHECKS_LANDINGS != 0, bits & CHECKS_RETURNS != 0)
}

fn read_in(function: &[&[u8]]) -> Registers {
    function.iter().flat_map(|code| Words::new(code, 0).iter()).fold(0, |all, word| all | word.effects().reads)
}

impl Veneers for ThroughRegister {
    fn reach(&self) -> u64 {
        1 << 27
    }

    fn size(&self) -> usize {
        12
    }

    fn extends(&self, field: Field) -> bool {
        field == BRANCH_26
    }

    fn at_calls(&self) -> Scratch {
        Scratch(16)
    }

    fn scratch_throughout(&self, function: &[&[u8]]) -> Option<Scratch> {
        [16, 17].into_iter().find(|&register| read_in(function) >> register & 1 == 0).map(Scratch)
    }

    fn scratch_at(&self, code: &[u8], address: u64, at: u64, function: &[&[u8]]) -> Option<Scratch> {
        // `x18` belongs to the platform, and unwinders read the registers above it.
        const CANDIDATES: u32 = (1 << 18) - 1;
        let words = Words::new(code, address);
        let start = words.index_of(at)?;
        let first_dead = |candidates: u32| {
            let dead = candidates
                & !live(words, [start], candidates, Beyond::AllThatMayMatter { read_in_function: read_in(function) });
            (dead != 0).then(|| Scratch(dead.trailing_zeros() as u8))
        };
        self.scratch_throughout(function).or_else(|| [1 << 16, 1 << 17, CANDIDATES].into_iter().find_map(first_dead))
    }

    fn write(&self, out: &mut Code, elf: &Elf, Scratch(register): Scratch, to: Target, has_marker: bool) -> bool {
        let ((checks_landings, checks_returns), register) = (protections(elf), u32::from(register));
        // Every kind of marker admits a `br` through the linker's registers. Only `ret` needs none.
        let may_branch = !checks_landings || (has_marker && 1 << register & LINKER_REGISTERS != 0);
        encode::address(out, register, to);
        put(out, if may_branch { 0xd61f_0000 } else { 0xd65f_0000 } | register << 5);
        may_branch || !checks_returns
    }
}
