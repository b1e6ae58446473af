//! Writing the instructions behind inlining, promotion and the start-up routine.

use std::ops::Range;

use super::code::{Code, Target};
use super::inst::{Condition, Inst};
use crate::address::{NewAddr, OldAddr};
use crate::elf::Elf;

/// Rewrites that go beyond ordering code.
pub trait Shortcuts: Sync {
    /// Whether `code` leaves alone the stack pointer and every register that a callee must keep, so that it runs
    /// and unwinds alike with and without a call before it.
    fn is_frameless(&self, code: &[u8]) -> bool;

    /// Appends a call through the pointer at `slot`.
    fn call_through(&self, out: &mut Code, slot: OldAddr);

    fn jump_through(&self, out: &mut Code, slot: OldAddr);

    /// Appends the indirect jump `inst` as a call.
    fn call_instead_of_jump(&self, out: &mut Code, inst: &Inst, bytes: &[u8]);

    /// Appends code that leaves `target` for [`Shortcuts::call_selected`], below the stack pointer.
    fn select(&self, out: &mut Code, elf: &Elf, target: Target);

    /// The same for the target of the indirect call or jump `inst`.
    fn select_operand(&self, out: &mut Code, inst: &Inst, bytes: &[u8]);

    /// Whether the file asks that indirect transfers arrive only at markers.
    fn checks_landings(&self, elf: &Elf) -> bool;

    /// Appends a call of what was selected, which need not be marked as a target of indirect transfers.
    fn call_selected(&self, out: &mut Code);

    /// Whether the operand of the indirect call or jump in `bytes` lies clear of what a comparison changes.
    fn can_compare_target(&self, bytes: &[u8]) -> bool;

    /// Appends a comparison of the target of the indirect call or jump `inst` with an address, and returns the
    /// condition that says they are equal. It changes nothing but the flags and a word below the stack pointer.
    fn compare_target(&self, out: &mut Code, elf: &Elf, inst: &Inst, expected: OldAddr) -> Condition;

    /// Appends a start-up routine that asks the kernel for huge pages in these ranges, and then goes on at
    /// `then` with its stack and arguments.
    fn advise_huge_pages(&self, out: &mut Code, ranges: &[Range<NewAddr>], then: OldAddr);
}
