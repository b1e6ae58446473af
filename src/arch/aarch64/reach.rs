//! Jumps beyond 128 MiB, which need a register.
//!
//! A linker takes `x16`, and only at calls. We also jump into the middle of functions, so we take a register that
//! the destination overwrites before it reads it.

use super::assemble::{self, BRANCH_26, put};
use super::liveness::{Beyond, live};
use super::word::{LINKER_REGISTERS, PAGE, Registers, Word, Words};
use super::{AArch64, switch};
use crate::address::{NewAddr, OldAddr};
use crate::arch::{Code, Condition, Field, Landing, Mirror, Reach, Scratch, Switch, Target};
use crate::elf::Elf;

/// `GNU_PROPERTY_AARCH64_FEATURE_1_AND`, and its bits for branch target identification and a guarded control stack.
pub const FEATURES: u32 = 0xc000_0000;
pub const CHECKS_LANDINGS: u32 = 1;
const CHECKS_RETURNS: u32 = 4;

fn read_in(function: &[&[u8]]) -> Registers {
    function.iter().flat_map(|code| Words::of(code).iter()).fold(0, |all, word| all | word.effects().reads)
}

impl Reach for AArch64 {
    fn jump_reach(&self) -> u64 {
        1 << 27
    }

    /// Well within the reach of the branch, since what lies between may still grow.
    fn relay_distance(&self, Condition(word): Condition) -> Option<i64> {
        Some(if Word(word).branches_on_bit() { 1 << 14 } else { 1 << 18 })
    }

    fn veneer_size(&self) -> u8 {
        12
    }

    fn can_use_veneer(&self, field: Field) -> bool {
        field == BRANCH_26
    }

    fn scratch_at_calls(&self) -> Option<Scratch> {
        Some(Scratch(16))
    }

    fn scratch_throughout(&self, function: &[&[u8]]) -> Option<Scratch> {
        [16, 17].into_iter().find(|&register| read_in(function) >> register & 1 == 0).map(Scratch)
    }

    fn scratch_at(&self, code: &[u8], address: OldAddr, at: OldAddr, function: &[&[u8]]) -> Option<Scratch> {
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

    fn veneer(&self, elf: &Elf, Scratch(register): Scratch, to: Target, landing: Landing) -> Option<Code> {
        let (features, register, mut out) = (elf.property(FEATURES), u32::from(register), Code::default());
        // Every kind of marker admits a `br` through the linker's registers. Only `ret` needs none.
        let is_admitted = landing == Landing::Marked && 1 << register & LINKER_REGISTERS != 0;
        let may_branch = features & CHECKS_LANDINGS == 0 || is_admitted;
        assemble::address(&mut out, register, to);
        put(&mut out, if may_branch { 0xd61f_0000 } else { 0xd65f_0000 } | register << 5);
        (may_branch || features & CHECKS_RETURNS == 0).then_some(out)
    }

    fn plan_mirror(&self, code: &[u8], address: OldAddr, switch: &Switch, targets: &[OldAddr]) -> Option<Mirror> {
        let start = switch::mirror_start(Words::new(code, address), switch, targets)?;
        Some(Mirror { switch: *switch, start, entries: switch::mirrored_entries(switch, targets) })
    }

    fn dispatch_by_mirror(&self, out: &mut Code, code: &[u8], mirror: &Mirror, origin: Target) {
        switch::write_mirrored(out, Words::new(code, mirror.start), mirror.entries.clone(), origin);
    }

    /// The dispatch has that page in a register.
    fn mirror_base(&self, origin: NewAddr) -> NewAddr {
        origin.align_down(PAGE)
    }
}
