//! One instruction, as the optimizer sees it.

use std::ops::Range;

use crate::address::OldAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// Does nothing; padding.
    Nop,
    Call,
    IndirectCall,
    Jump,
    /// A conditional jump.
    Branch(Condition),
    IndirectJump,
    Return,
    /// A trap that compilers put where control never arrives.
    Stop,
    /// Enters the kernel, and goes on to the next instruction.
    System,
    /// Valid, but transfers control in a way that a copy could not.
    Unsupported,
    Invalid,
}

impl Flow {
    pub fn ends_block(self) -> bool {
        matches!(self, Self::Jump | Self::Branch(_) | Self::IndirectJump | Self::Return | Self::Stop)
    }

    pub fn falls_through(self) -> bool {
        self.is_branch() || !self.ends_block()
    }

    pub fn is_branch(self) -> bool {
        matches!(self, Self::Branch(_))
    }

    pub fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }

    /// Whether it is a jump with a fixed target, conditional or not.
    pub fn is_direct_jump(self) -> bool {
        matches!(self, Self::Jump | Self::Branch(_))
    }

    pub fn is_direct(self) -> bool {
        self == Self::Call || self.is_direct_jump()
    }
}

/// What a conditional branch tests. Only its instruction set knows what the bits mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(Rust, packed)]
pub struct Condition(pub(super) u32);

/// What an instruction that is no direct transfer does with its pc-relative operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    None,
    /// Puts the address in a register.
    Address,
    /// Reads or writes there.
    Memory,
    /// Puts the start of a page in a register, for other instructions to add to.
    Page,
    /// Stands for all the instructions of a switch that has a mirror.
    Dispatch,
}

bitflags::bitflags! {
    /// Processor state that added code could disturb.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// An increment spares this one, so it is tracked apart from the rest.
        const CARRY = 0b01;
        const OTHERS = 0b10;
        const CONDITIONS = 0b11;
        /// An exclusive load sets it, the matching store needs it, and any store between may clear it.
        const RESERVATION = 0b100;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Inst {
    pub address: OldAddr,
    /// Where a direct transfer goes, or what `reference` names.
    pub target: OldAddr,
    pub len: u8,
    pub flow: Flow,
    pub reference: Reference,
    pub flags_read: Flags,
    /// Those that it always overwrites.
    pub flags_written: Flags,
    /// The offset of the field that gives `target`, if that varies.
    pub(super) field: u8,
}

impl Inst {
    /// An instruction that names no address and touches no flags.
    pub fn new(address: OldAddr, len: u8, flow: Flow) -> Self {
        let (target, reference, none) = (OldAddr::ZERO, Reference::None, Flags::empty());
        Self { address, target, len, flow, reference, flags_read: none, flags_written: none, field: 0 }
    }

    pub fn end(&self) -> OldAddr {
        self.address + u64::from(self.len)
    }

    pub fn code(&self) -> Range<OldAddr> {
        self.address..self.end()
    }
}

/// Hashes of one instruction that no address and no register name affects. Jumps and padding have zeros.
#[derive(Clone, Copy, Debug, Default)]
pub struct InstHash {
    /// The operation, the kinds of its operands, and their constants.
    pub strict: u32,
    pub operation: u16,
    /// Of a constant that is unusual enough to recognise the place by; otherwise 0.
    pub constant: u16,
}

/// Folds a value into a hash. Stored profiles depend on it.
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
