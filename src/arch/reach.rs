//! Getting between old and new code when jumps, branches and jump tables do not reach that far.

use std::ops::Range;

use super::code::{Code, Field, Target};
use super::decode::Switch;
use super::inst::Condition;
use crate::address::{NewAddr, OldAddr};
use crate::elf::Elf;

/// A *veneer* is a jump that reaches anywhere, at the price of a register. The defaults suit an instruction set that
/// reaches across every binary that we accept.
pub trait Reach {
    /// From what distance on a plain jump or call needs a veneer.
    fn jump_reach(&self) -> u64 {
        u64::MAX
    }

    /// If a branch out of its part should go by way of a jump that lies out of the way: within how many bytes.
    fn relay_distance(&self, _: Condition) -> Option<i64> {
        None
    }

    /// Whether this is the field of a plain jump or call, which can lead to a veneer instead.
    fn can_use_veneer(&self, _: Field) -> bool {
        false
    }

    fn veneer_size(&self) -> u8 {
        0
    }

    /// The register that the calling convention gives up between a call and its callee.
    fn scratch_at_calls(&self) -> Option<Scratch> {
        None
    }

    /// A register that is free throughout a function with these pieces of code.
    fn scratch_throughout(&self, _function: &[&[u8]]) -> Option<Scratch> {
        None
    }

    /// A register that is free at `at`, in the piece `code` that starts at `address`. It is one of those of `function`.
    fn scratch_at(&self, _code: &[u8], _address: OldAddr, _at: OldAddr, _function: &[&[u8]]) -> Option<Scratch> {
        None
    }

    /// A veneer for use in this file, unless its protections would stop one.
    fn veneer(&self, _: &Elf, _: Scratch, _to: Target, _: Landing) -> Option<Code> {
        None
    }

    /// How the switch in the function `code` can go through a mirror, if it can.
    fn plan_mirror(&self, _code: &[u8], _address: OldAddr, _: &Switch, _targets: &[OldAddr]) -> Option<Mirror> {
        None
    }

    /// Appends what replaces `code`, the instructions of a dispatch. `origin` is the mirror's word for an entry of 0.
    fn dispatch_by_mirror(&self, _: &mut Code, _code: &[u8], _: &Mirror, _origin: Target) {}

    /// What the words of a mirror count from, given the place of the one for an entry of 0.
    fn mirror_base(&self, origin: NewAddr) -> NewAddr {
        origin
    }
}

/// A register whose value does not matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scratch(pub(super) u8);

/// Whether a place is known to be marked as a target of indirect jumps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Landing {
    Marked,
    Unmarked,
}

/// How a switch is dispatched in new code: by a table that has a word for each value of an entry.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub switch: Switch,
    /// The first of the instructions that are replaced; the jump is the last.
    pub start: OldAddr,
    /// The values that have a word, 0 among them.
    pub entries: Range<i64>,
}

impl Mirror {
    const WORD: u32 = 4;

    pub fn size(&self) -> u32 {
        Self::WORD * (self.entries.end - self.entries.start) as u32
    }

    /// The offset of the word for an entry of 0.
    pub fn origin(&self) -> u32 {
        Self::WORD * -self.entries.start as u32
    }
}
