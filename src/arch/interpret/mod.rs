//! Running a stopped thread's instructions on a private copy of its state, part of which is unknown.
//!
//! Each instruction set translates its instructions into the same few [`MicroOp`](micro::MicroOp)s, and one
//! [`Processor`] runs those. A value is either what the real thread would compute or marked as unknown, so an
//! instruction that has no translation only has to say what it overwrites.

mod calculation;
mod code;
#[cfg(test)]
pub(super) mod comparison;
mod memory;
pub(super) mod micro;
mod processor;
mod vectors;

pub(super) use calculation::Calculation;
pub use code::MicroCode;
pub(super) use code::{Pick, Term};
pub use memory::{PAGE_SIZE, PageBytes, PageSource};
pub use micro::Onward;
pub use processor::{Heading, Processor, SavedRegisters};

use crate::address::{NewAddr, RunningAddr};

/// Where a thread stands.
#[derive(Clone, Copy, Default)]
pub struct Standpoint {
    pub counter: RunningAddr,
    pub stack: RunningAddr,
}

pub trait Interpret: Sync {
    /// Appends the first instruction of `bytes`, and returns its length. `address` is that in its file, and the result
    /// holds wherever the file is loaded.
    fn translate(&self, bytes: &[u8], address: NewAddr, code: &mut MicroCode) -> (u8, Onward);

    /// The registers that a sample has to hold, as a mask of the kernel's numbers for them.
    fn sampled_registers(&self) -> u64;

    /// Takes over the registers of a sample, in the order of their numbers.
    fn resume(&self, registers: &[u64], processor: &mut Processor) -> Standpoint;

    /// Given the state just after a call, does what a callee would that only returns zero.
    fn return_zero(&self, processor: &mut Processor);

    /// No sample holds the thread pointer. This finds it from any address within the descriptor that glibc keeps for
    /// the thread, by reading words of memory.
    fn thread_pointer(
        &self,
        within: RunningAddr,
        word: &mut dyn FnMut(RunningAddr) -> Option<u64>,
    ) -> Option<RunningAddr>;
}
