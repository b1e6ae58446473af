//! Turning bytes into instructions.

use std::ops::Range;

use super::inst::{Inst, InstHash};
use crate::address::OldAddr;

pub trait Decode {
    /// Appends every instruction of `code`. Constants within `addresses` are taken for addresses.
    fn decode(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, out: &mut Decoded);

    /// Replaces `out` with the findings for `code`, and the constants that lie within `addresses`.
    fn scan(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, out: &mut Scanned);

    /// Reports every address that `code` could name, wherever its instructions start.
    fn scan_blindly(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, found: &mut dyn FnMut(OldAddr));

    /// The linker's stub that `code` starts with.
    fn stub(&self, code: &[u8], address: OldAddr) -> Option<Stub>;

    /// The length of the instruction at the start of `code` that marks a legal target of indirect transfers, or 0.
    fn landing_marker(&self, code: &[u8]) -> u64;

    /// If the marker at the start of `code` does more than mark, and so must run only once: what undoes that.
    fn undo_marker(&self, _code: &[u8]) -> &'static [u8] {
        &[]
    }

    /// What a symbol of this name says, if it is there to tell code from data.
    fn mapping(&self, _name: &[u8]) -> Option<Mapping> {
        None
    }

    /// Whether the instructions of one build are unlikely to start where those of another do.
    fn are_starts_telling(&self) -> bool;

    /// Reports the length of each instruction of `code`, and whether it has to wait for memory that it reads.
    fn find_loads(&self, code: &[u8], found: &mut dyn FnMut(u8, bool));

    fn is_padding(&self, code: &[u8]) -> bool;

    /// The first instruction of `code` as text, and its length. `address` is only for show, and may be of any file.
    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize);

    /// What LLVM calls each instruction of `code`, after its `lock` prefix, which counts there as one of its own.
    /// Nothing if we do not know.
    fn llvm_names<'c>(&self, _code: &'c [u8]) -> Box<dyn Iterator<Item = (Option<&'c LlvmName>, &'c LlvmName)> + 'c> {
        Box::new(std::iter::empty())
    }
}

/// Every instruction of some code.
#[derive(Default)]
pub struct Decoded {
    pub insts: Vec<Inst>,
    pub hashes: Vec<InstHash>,
}

/// A number in an instruction that may be an absolute address.
#[derive(Clone, Copy, Debug)]
pub struct Constant {
    /// The address of the instruction.
    pub at: OldAddr,
    pub value: OldAddr,
    /// Whether it is the address part of a memory operand.
    pub is_dereferenced: bool,
}

/// What a quick pass over some code finds.
#[derive(Default)]
pub struct Scanned {
    /// The instructions that transfer control or have a pc-relative operand.
    /// A call counts as reading the flags that are read after it.
    pub insts: Vec<Inst>,
    pub constants: Vec<Constant>,
    pub switches: Vec<Switch>,
    /// A bit for each byte that starts an instruction, from the code's address rounded down to 64.
    pub starts: Vec<u64>,
    /// Whether control can run off the end.
    pub is_open_ended: bool,
    pub spare: SpareUse,
}

bitflags::bitflags! {
    /// What code does with the register of [`Carrier::Spare`](super::Carrier::Spare).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SpareUse: u8 {
        const NAMED = 1;
        /// Its value is used, and not just saved.
        const READ = 2;
        const OVERWRITTEN = 4;
        /// It is read before any instruction has overwritten it or transferred control.
        const READ_AT_ONCE = 8;
        /// The code calls through a stub, or a pointer that it reads from an object. No compiler knows what that runs.
        const CALLS_UNKNOWN = 16;
        /// It calls through a register or its frame.
        const CALLS_VALUE = 32;
        const CALLS_DIRECTLY = 64;
    }
}

impl SpareUse {
    /// Whether the code leaves the register alone, and yet no compiler expects it to survive. One that makes no direct
    /// call, as in the large code model, calls through a value also what it knows.
    pub fn is_lost(self) -> bool {
        !self.contains(Self::NAMED)
            && (self.contains(Self::CALLS_UNKNOWN) || self.contains(Self::CALLS_VALUE | Self::CALLS_DIRECTLY))
    }
}

impl Scanned {
    /// Empties it, for `len` bytes of code at `address`.
    pub(super) fn reset(&mut self, address: OldAddr, len: usize) {
        self.insts.clear();
        self.constants.clear();
        self.switches.clear();
        self.starts.clear();
        self.starts.resize(((address.get() % 64) as usize + len).div_ceil(64), 0);
        (self.is_open_ended, self.spare) = (true, SpareUse::empty());
    }
}

/// An indirect jump to a label plus an entry of a table. Such a table is read and never changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch {
    pub jump: OldAddr,
    pub table: OldAddr,
    /// The label.
    pub base: OldAddr,
    /// The number of entries, if the instructions before the jump show it.
    pub len: Option<u32>,
    pub entry_size: u8,
    pub is_signed: bool,
    /// An entry counts units of 2 to this power.
    pub shift: u8,
}

impl Switch {
    /// Where an entry of this value leads.
    pub fn target(&self, entry: i64) -> OldAddr {
        self.base.offset(entry << self.shift)
    }
}

/// Code of the linker's that jumps through a slot.
pub struct Stub {
    pub slot: OldAddr,
    /// Whether it does nothing else, but what [`Shortcuts::call_through`](super::Shortcuts::call_through) does too.
    pub is_pure: bool,
}

/// What a mapping symbol says about the bytes from its address on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    Code,
    Data,
}

pub struct LlvmName {
    /// Such as `MOV32rr`.
    pub opcode: String,
    /// The fixed text that the AT&T printer starts with, less spaces, such as `movl`.
    pub mnemonic: String,
}
