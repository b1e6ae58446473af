//! What an instruction set needs whose jumps and jump tables do not reach as far as the new code.

use super::{Code, Field, Target};
use crate::elf::Elf;

/// An indirect jump to a label plus an entry of a table. Such a table is read and never changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch {
    pub jump: u64,
    pub table: u64,
    /// The label.
    pub base: u64,
    /// The number of entries, if the instructions before the jump show it.
    pub len: Option<u32>,
    pub entry_size: u8,
    pub is_signed: bool,
    /// An entry counts units of 2 to this power.
    pub shift: u8,
}

impl Switch {
    /// Where an entry of this value leads.
    pub fn target(&self, entry: i64) -> u64 {
        self.base.wrapping_add_signed(entry << self.shift)
    }
}

/// A register whose value does not matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scratch(pub u8);

/// A veneer is a jump that reaches anywhere, at the price of a register.
pub trait Veneers: Sync {
    /// How far a plain jump or call reaches.
    fn reach(&self) -> u64;

    fn size(&self) -> usize;

    /// Whether this is the field of a plain jump or call.
    fn extends(&self, field: Field) -> bool;

    /// The register that the calling convention gives up between a call and its callee.
    fn at_calls(&self) -> Scratch;

    /// A register that is free throughout a function with these pieces of code.
    fn scratch_throughout(&self, function: &[&[u8]]) -> Option<Scratch>;

    /// A register that is free at `at`, in the piece `code` that starts at `address`. It is one of those of `function`.
    fn scratch_at(&self, code: &[u8], address: u64, at: u64, function: &[&[u8]]) -> Option<Scratch>;

    /// Appends a veneer for use in `elf`. `has_marker` says whether the target is marked as one of indirect jumps.
    /// False if the file's protections would stop it.
    fn write(&self, out: &mut Code, elf: &Elf, scratch: Scratch, to: Target, has_marker: bool) -> bool;
}
