//! Writing the instructions behind inlining, promotion, tests for cases and the start-up routine.

use std::ops::Range;

use super::analyse::TableKind;
use super::code::{Code, Target};
use super::inst::{Condition, Inst};
use crate::address::{NewAddr, OldAddr};
use crate::elf::Elf;

/// Rewrites that go beyond ordering code.
pub trait Shortcuts: Sync {
    /// Whether `code` leaves alone the stack pointer and every register that a callee must keep, so that it runs
    /// and unwinds alike with and without a call before it.
    fn is_frameless(&self, code: &[u8]) -> bool;

    /// Whether the code behind a call reads the return address from where the call has left it.
    fn reads_return_address(&self, _behind_call: &[u8]) -> bool {
        false
    }

    /// The bytes that it costs to go through a slot in place of its stub, if they matter.
    fn bypass_bytes(&self) -> u32;

    /// Appends a call through the pointer at `slot`, which hands on what its stub would.
    fn call_through(&self, out: &mut Code, slot: OldAddr);

    fn jump_through(&self, out: &mut Code, slot: OldAddr);

    /// Appends the indirect jump `inst` as a call.
    fn call_instead_of_jump(&self, out: &mut Code, inst: &Inst, bytes: &[u8]);

    /// Appends code that leaves `target` for [`Shortcuts::call_selected`].
    fn select(&self, out: &mut Code, elf: &Elf, carrier: Carrier, target: Target);

    /// The same for the target of the indirect call or jump `inst`.
    fn select_operand(&self, out: &mut Code, carrier: Carrier, inst: &Inst, bytes: &[u8]);

    /// What a selection may lead to, given the checks of indirect transfers that the file asks for.
    fn selectable(&self, elf: &Elf) -> Selectable;

    /// Appends a call of what was selected, which need not be marked as a target of indirect transfers.
    fn call_selected(&self, out: &mut Code, carrier: Carrier);

    /// Whether there is a use for [`Carrier::Spare`].
    fn has_spare(&self) -> bool;

    /// Whether a comparison costs so little that it pays even if the call stays.
    fn are_comparisons_cheap(&self) -> bool;

    /// Whether the indirect call or jump in `bytes` needs nothing that a comparison changes.
    fn can_compare_target(&self, bytes: &[u8]) -> bool;

    /// Appends a comparison of the target of the indirect call or jump `inst` with an address, and returns the
    /// condition that says they are equal. It changes nothing but the flags and the carrier.
    fn compare_target(&self, out: &mut Code, elf: &Elf, carrier: Carrier, inst: &Inst, expected: OldAddr) -> Condition;
}

/// Where the code before a call keeps an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// In what any call may overwrite: the words below the stack pointer, or the link register.
    Overwritten,
    /// In the register that the calling convention leaves to linkers' stubs. That is much quicker than the stack, but takes
    /// evidence that the program keeps the convention.
    Spare,
}

impl Carrier {
    /// A call of unknown code is evidence for the functions up to so many direct calls above it.
    pub const MOST_CALLS_TO_UNKNOWN: u8 = 3;
}

/// Tests for single cases of a switch. A *lookup* is the instructions from reading the table to the jump.
pub trait CaseTests: Sync {
    /// The length of the lookup that `block` ends with, if it has a form that can be tested.
    fn lookup_len(&self, block: &[u8], kind: TableKind, table: OldAddr) -> Option<u8>;

    /// Appends a comparison of the index with `key`, and returns the condition that says they are equal.
    fn compare_index(&self, out: &mut Code, lookup: &[u8], key: u16) -> Condition;

    /// The same for the address of a relative table, once the index is known to be `key`.
    fn compare_table(&self, out: &mut Code, lookup: &[u8], key: u16, table: OldAddr) -> Condition;

    /// For the last instruction of either comparison, and the condition of a branch behind it: the key, and whether the
    /// branch is taken for that.
    fn tested_key(&self, last: &[u8], condition: Condition) -> Option<(usize, bool)>;
}

/// In ascending order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selectable {
    /// Every indirect call is checked, and by other rules than a jump.
    Nothing,
    /// The file's own code, whose call need not be checked.
    Code,
    Pointers,
}

pub trait HugePageAdvice: Sync {
    /// Appends a start-up routine that asks the kernel for huge pages in these ranges, and then goes on at
    /// `then` with its stack and arguments.
    fn advise_huge_pages(&self, out: &mut Code, ranges: &[Range<NewAddr>], then: OldAddr);
}
