//! What short stretches of code do with addresses and numbers.

use super::count::Syscall;
use crate::address::OldAddr;

pub trait Analyse {
    fn prologue(&self, code: &[u8]) -> Prologue;

    /// `code` starts with an instruction that forms an address.
    fn address_use(&self, code: &[u8]) -> AddressUse;

    /// What each instruction of `code` does with pointers, with its address.
    fn moves(&self, code: &[u8], address: OldAddr) -> Vec<(OldAddr, Move)>;

    /// How the first instruction of `code` traps, or can fault for a bad argument.
    fn fault_at_once(&self, code: &[u8]) -> Option<Fault>;

    fn may_make_system_call(&self, code: &[u8], call: Syscall) -> bool;

    /// Whether `code` puts this number in the register of a second, third or fourth argument.
    fn passes_number(&self, code: &[u8], number: u16) -> bool;

    /// The 64-bit numbers that `code` puts in registers, and perhaps others.
    fn wide_constants(&self, code: &[u8]) -> Vec<u64>;

    /// `code` runs straight into the indirect jump that it ends with.
    fn dispatch(&self, code: &[u8], address: OldAddr) -> Dispatch;

    /// The word that the indirect call or jump at `at` has its target from, where it takes earlier instructions to load
    /// that. `code` is that of its region, and starts at `address`.
    fn slot_entered(&self, _code: &[u8], _address: OldAddr, _at: OldAddr) -> Option<OldAddr> {
        None
    }

    /// The page from which code could put `address` together. No scan can be sure to find all that is named so.
    fn page_of(&self, _address: OldAddr) -> Option<OldAddr> {
        None
    }

    /// Whether a linker leaves a direct transfer to an undefined weak symbol as one to an address outside the image.
    fn jumps_to_undefined_symbols(&self) -> bool;
}

/// Departures from the calling convention that show in a function's first instructions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prologue {
    pub reads_flags: bool,
    /// It removes or changes its return address, as code does that finds data after the call.
    pub takes_return_address: bool,
}

/// What becomes of an instruction's signal if the handler does nothing but return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The program goes on with the next instruction.
    Passing,
    Recurring,
}

/// What the instructions after one that forms an address do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressUse {
    Pointer,
    /// Call it, or jump to it.
    Entry,
    /// Test whether it equals something.
    Equality,
    /// Compute with it, or test whether it is larger than something.
    Arithmetic,
    Read,
    /// Pass it to the call or jump that lies so many bytes on.
    Argument {
        index: u8,
        call: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableKind {
    /// 64-bit addresses.
    Absolute,
    /// 32-bit distances from the start of the table, or from a label.
    Relative,
    /// Distances that are only read, as those of a [`Switch`] are, with the size of an entry.
    Offsets(u8),
}

impl TableKind {
    pub fn entry_size(self) -> u64 {
        match self {
            Self::Absolute => 8,
            Self::Relative => 4,
            Self::Offsets(size) => size.into(),
        }
    }
}

/// Where an indirect jump gets its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// From a table, whose address and length are given if the instructions before the jump show them.
    Table { kind: TableKind, address: Option<OldAddr>, len: Option<u32> },
    /// A stored pointer, unchanged.
    Pointer,
    /// Other arithmetic.
    Computed,
}

/// An address in a register, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BasePlus {
    pub base: u8,
    pub offset: i64,
}

/// What an instruction does with the general registers, which go by their numbers, as far as it takes to follow a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Puts the address in the register.
    Form(u8, BasePlus),
    /// Stores the register in the function's frame.
    Spill(u8, BasePlus),
    Reload(u8, BasePlus),
    /// Reads or writes so many bytes.
    Access(BasePlus, u8),
    /// Gives each register in this set a value of another kind.
    Overwrite(u32),
    /// Tests whether the register equals something.
    TestEquality(u8),
    /// Calls or jumps to the address in the register, or else to one in memory.
    Enter(Option<u8>),
    /// A direct call, jump or branch.
    Transfer(OldAddr),
    /// Does not go on to the next instruction.
    Leave,
}
