//! An instruction set as a whole.

use super::analyse::Analyse;
use super::check::Checker;
use super::count::Count;
use super::decode::Decode;
use super::encode::{Encode, Errata};
use super::inst::Flags;
use super::reach::Reach;
use super::shortcuts::{CaseTests, HugePageAdvice, Shortcuts};
use crate::elf::RelocationTypes;

pub trait Isa: Decode + Analyse + Encode + Reach + Errata + Count + Sync {
    fn abi(&self) -> &'static Abi;

    /// The verifier's view of the instruction set.
    fn checker(&self) -> &'static dyn Checker;

    fn shortcuts(&self) -> &'static dyn Shortcuts;

    /// None where the tests have not been timed.
    fn case_tests(&self) -> Option<&'static dyn CaseTests> {
        None
    }

    /// None where huge pages have not been timed, since nothing else can justify them.
    fn huge_page_advice(&self) -> Option<&'static dyn HugePageAdvice> {
        None
    }
}

/// The fixed facts of an instruction set's ELF conventions.
pub struct Abi {
    /// The general registers that hold a function's arguments.
    pub arguments: &'static [u8],
    /// Where the program counter lies in the `ucontext_t` that a signal handler gets.
    pub saved_counter: i64,
    /// The largest page size that a kernel may use.
    pub page_size: u64,
    /// DWARF register numbers.
    pub stack_pointer: u64,
    pub program_counter: u16,
    pub return_register: u8,
    /// The distance from the stack pointer to the frame address at a function's entry.
    pub entry_frame_size: i64,
    pub relocation_types: RelocationTypes,
    /// The length of a jump that reaches the new code from the old.
    pub jump_size: u8,
    /// A byte that traps when code filled with it runs.
    pub trap: u8,
    pub instruction_align: u32,
    /// `O_NOFOLLOW`, which Linux numbers differently from one machine to the next.
    pub open_no_follow: i64,
    /// The flags that added code may disturb.
    pub tracked_flags: Flags,
    /// The DWARF register that the added routines return through, unless they return as functions do.
    pub routine_return_register: Option<u8>,
}
