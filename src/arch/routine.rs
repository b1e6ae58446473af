//! A tiny portable assembly language, in which the routines that the tool adds to a program are written once.
//!
//! They run before any library is ready and talk only to the kernel. Speed does not matter in them.

use super::Target;

/// A 64-bit variable, held in a register. System calls return in the first and keep the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub u8);

pub const RESULT: Variable = Variable(0);
pub const VARIABLES: u8 = 6;
/// How many 64-bit words of stack a routine has.
pub const STACK_WORDS: u8 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Of(Variable),
    Number(i64),
    Address(Target),
    /// The address of a word of the routine's stack.
    Stack(u8),
}

/// A comparison of signed numbers.
#[derive(Clone, Copy, Debug)]
pub enum Test {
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
pub enum Step {
    Label(u8),
    Goto(u8),
    GotoIf(Variable, Test, Value, u8),
    Set(Variable, Value),
    Add(Variable, Value),
    And(Variable, Value),
    ShiftLeft(Variable, u8),
    /// Loads the word at an address.
    Load(Variable, Value),
    /// Stores the second value at the address that the first gives.
    Store(Value, Value),
    System(Syscall, Vec<Value>),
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
    pub image_start: u64,
    pub is_atomic: bool,
}

impl PairTable {
    pub const PROBES: u32 = 64;
    pub const ENTRY_SIZE: u32 = 16;
}
