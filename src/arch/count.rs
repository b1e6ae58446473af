//! Writing the code that an instrumented program gains.
//!
//! Its longer routine is written once, in a tiny portable assembly language. That runs before any library is ready and
//! talks only to the kernel. Speed does not matter in it.

use super::code::{Code, Target};
use super::inst::{Flags, Inst};
use crate::address::OldAddr;

pub trait Count {
    /// Appends code that adds one to the 64-bit `counter`.
    fn count(&self, out: &mut Code, counter: Target, live: Flags, increment: Increment);

    /// Appends code that hands the target of the indirect call or jump `inst` to the routine that
    /// [`Count::recorder`] made. Returns the offset in `out` that identifies the site, if the target can be had.
    fn record(&self, out: &mut Code, inst: &Inst, bytes: &[u8], recorder: Target, live: Flags) -> Option<u32>;

    /// Appends the routine that counts pairs of site and target in a hash table.
    fn recorder(&self, out: &mut Code, table: &PairTable);

    /// Appends a call of a routine that [`Count::guarded_routine`] made. It changes nothing but the flags.
    fn call_routine(&self, out: &mut Code, routine: Target);

    /// Appends a routine that runs `body` unless the word at `guard` is set, and keeps all registers.
    fn guarded_routine(&self, out: &mut Code, guard: Target, body: &[Statement]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Increment {
    Plain,
    /// Threads lose no counts, at several times the cost.
    Atomic,
}

/// A 64-bit variable, held in a register. System calls return in the first and keep the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub u8);

pub const RESULT: Variable = Variable(0);
pub const VARIABLES: u8 = 6;
/// How many 64-bit words of stack a routine has.
pub const STACK_WORDS: u8 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Expression {
    Of(Variable),
    Number(i64),
    Address(Target),
    /// The address of a word of the routine's stack.
    Stack(u8),
}

/// A comparison of signed numbers.
#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    NotLess,
}

#[derive(Clone, Copy, Debug)]
pub enum Syscall {
    Close,
    Fallocate,
    Fchmod,
    Fchmodat,
    Fcntl,
    Ftruncate,
    Geteuid,
    Madvise,
    Mkdirat,
    Mmap,
    Mprotect,
    Openat,
    Pread,
    Pwrite,
    Sigaction,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Label(u8),
    Goto(u8),
    GotoIf(Variable, Comparison, Expression, u8),
    Set(Variable, Expression),
    Add(Variable, Expression),
    And(Variable, Expression),
    ShiftLeft(Variable, u8),
    /// Loads the word at an address.
    Load(Variable, Expression),
    /// Stores the second value at the address that the first gives.
    Store(Expression, Expression),
    System(Syscall, Vec<Expression>),
}

/// A lock-free hash table that counts where indirect transfers go.
///
/// An entry is a 64-bit key and a 64-bit count. The key's high half is the site and its low half the target, each
/// less the table's own address; a target outside the binary is 0. A pair that finds no room is not counted.
pub struct PairTable {
    pub address: Target,
    /// A power of two. [`PairTable::PROBES`] more entries follow, so that probing never wraps around.
    pub capacity: u32,
    /// The lowest address of the binary. The table lies above all code.
    pub image_start: OldAddr,
    pub increment: Increment,
}

impl PairTable {
    pub const PROBES: u32 = 64;
    pub const ENTRY_SIZE: u32 = 16;
}
