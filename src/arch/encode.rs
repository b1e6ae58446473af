//! Writing the instructions that every rewrite needs.

use super::code::{Code, Field, Target};
use super::inst::{Condition, Inst};
use crate::address::{NewAddr, OldAddr};

pub trait Encode {
    /// Appends a copy of `inst` whose pc-relative operand names `target`. It is longer if the original form
    /// cannot reach far.
    fn relocate(&self, out: &mut Code, inst: &Inst, bytes: &[u8], target: Target);

    /// The size of the shortest jump or branch that reaches `distance` bytes from its own start; with no distance,
    /// of one that reaches anywhere. `None` if the condition has no such form.
    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8>;

    /// Appends a jump or branch of a size that [`Encode::branch_size`] gave.
    fn branch(&self, out: &mut Code, condition: Option<Condition>, size: u8, target: Target);

    fn opposite(&self, condition: Condition) -> Option<Condition>;

    fn call(&self, out: &mut Code, target: Target);

    fn wrapper(&self, out: &mut Code, wrapper: Wrapper);

    /// Appends what takes the place of `transfer`, which goes through a slot, so that it enters the wrapper at `to`.
    /// False if it is of a form that the wrapper cannot go on from.
    fn divert(&self, out: &mut Code, transfer: &Inst, bytes: &[u8], to: NewAddr) -> bool;

    fn pad(&self, out: &mut Code, len: usize);

    /// Makes the field at the start of `bytes`, loaded at `place`, name `address`. False if it is out of reach.
    fn fill(&self, field: Field, bytes: &mut [u8], place: NewAddr, address: NewAddr) -> bool;
}

/// Faults of processors that compilers and linkers work around, and that new code must not bring back.
pub trait Errata {
    /// Whether some processor would run `code` wrongly at this address.
    fn is_misplaced(&self, _code: &[u8], _address: NewAddr) -> bool {
        false
    }

    /// Whether some processor would run `code` wrongly right after `before`, with no padding between.
    fn must_not_follow(&self, _before: &[u8], _code: &[u8]) -> bool {
        false
    }

    /// Whether a linker may have put this jump in the place of an instruction that it has moved out to a stub.
    fn may_replace_instruction(&self, _jump: &Inst) -> bool {
        false
    }
}

/// A routine that turns new addresses into old ones for the C library to name.
///
/// Its table is a list of pairs of signed 32-bit distances from its own start: a limit and an old address. An
/// address belongs to the first pair whose limit is not below it. The limit itself becomes the old address, and
/// anything lower the byte before that. An old address of 0 leaves all as it is, and the last limit is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wrapper {
    /// Whether the arguments are a list and its length. Otherwise the first is the address.
    pub takes_list: bool,
    pub table: NewAddr,
    /// Where the loader puts the address of the function that is wrapped. Without one, the routine goes on to whatever
    /// a linker's stub has loaded.
    pub slot: Option<OldAddr>,
}

impl Wrapper {
    /// A longer list is passed on as it is, since its copy would not fit on a signal's stack.
    pub const MOST_ADDRESSES: u32 = 256;
}
