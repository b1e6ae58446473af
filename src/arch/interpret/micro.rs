//! The operations that all instructions are made of. Widths, sizes and offsets are in bytes.

use super::calculation::Calculation;
use crate::address::NewAddr;

/// A register of 64 bits. The first 32 are the instruction set's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reg(pub u8);

impl Reg {
    pub(super) const OWN: usize = 32;
    pub const ZERO: Self = Self(32);
    pub const ONE: Self = Self(33);
    /// Never has a value.
    pub const UNKNOWN: Self = Self(34);
    /// What turns an address in the running file into one in the process.
    pub const BIAS: Self = Self(35);
    pub const THREAD: Self = Self(36);
    /// Takes results that nothing reads.
    pub const DISCARD: Self = Self(37);
    pub(super) const FIRST_TEMPORARY: Self = Self(38);
}

/// A register of 64 bytes. The first 32 are the instruction set's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorReg(pub u8);

impl VectorReg {
    pub const ZERO: Self = Self(32);
    pub const UNKNOWN: Self = Self(33);
    pub(super) const FIRST_TEMPORARY: Self = Self(34);
    pub(super) const COUNT: usize = 48;
    pub const SIZE: u8 = 64;
}

/// A set of condition flags.
pub type FlagBits = u8;

pub const CARRY: FlagBits = 1;
pub const ZERO: FlagBits = 2;
pub const SIGN: FlagBits = 4;
pub const OVERFLOW: FlagBits = 8;
/// Known only after a comparison of floats, which is all that compilers use it for.
pub const PARITY: FlagBits = 16;
pub const ALL_FLAGS: FlagBits = 31;

/// A condition, as a truth table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed)]
pub struct FlagTest {
    /// A bit for each value of the flags.
    pub(super) table: u32,
    pub(super) needs: FlagBits,
}

impl FlagTest {
    /// Holds if any of `flags` is set.
    pub const fn any(flags: FlagBits) -> Self {
        let (mut table, mut value) = (0, 0);
        while value <= ALL_FLAGS {
            table |= ((value & flags != 0) as u32) << value;
            value += 1;
        }
        Self { table, needs: flags }
    }

    pub const LESS: Self = Self { table: Self::any(SIGN).table ^ Self::any(OVERFLOW).table, needs: SIGN | OVERFLOW };

    pub const fn or(self, other: Self) -> Self {
        Self { table: self.table | other.table, needs: self.needs | other.needs }
    }

    pub const fn negated(self) -> Self {
        Self { table: !self.table, needs: self.needs }
    }
}

/// `base + (index << shift) + offset`.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed)]
pub struct Location {
    pub base: Reg,
    pub index: Reg,
    pub shift: u8,
    pub offset: i32,
}

impl Location {
    pub fn at(base: Reg, offset: i32) -> Self {
        Self { base, index: Reg::ZERO, shift: 0, offset }
    }
}

/// An operation with a `width` reads only so many low bytes of its operands, and fills the rest of its result with
/// zeros. Its second operand is `b + plus`. Of the flags in `affects`, it forgets those that it does not compute.
#[derive(Clone, Copy, Debug)]
pub enum MicroOp {
    /// `a + (b << shift) + plus`.
    Sum {
        to: Reg,
        a: Reg,
        b: Reg,
        shift: u8,
        plus: i64,
        width: u8,
    },
    Add {
        to: Reg,
        a: Reg,
        b: Reg,
        plus: i64,
        width: u8,
        affects: FlagBits,
    },
    /// The carry means a borrow, unless it is among the flags to `invert`.
    Subtract {
        to: Reg,
        a: Reg,
        b: Reg,
        plus: i64,
        width: u8,
        affects: FlagBits,
        invert: FlagBits,
    },
    /// `a & b`. It computes the flags in `defines`; carry and overflow are clear.
    Test {
        to: Reg,
        a: Reg,
        b: Reg,
        plus: i64,
        width: u8,
        affects: FlagBits,
        defines: FlagBits,
    },
    /// `a + b + carry` or `a - b - carry`, with all flags.
    WithCarry {
        to: Reg,
        a: Reg,
        b: Reg,
        carry: Reg,
        subtracts: bool,
        width: u8,
    },
    /// `a | b` or `a ^ b`, with all flags as for `Test`.
    Combine {
        to: Reg,
        a: Reg,
        b: Reg,
        plus: i64,
        width: u8,
        is_exclusive: bool,
    },
    /// Changes no flag.
    Calculate {
        what: Calculation,
        to: Reg,
        a: Reg,
        b: Reg,
        plus: i64,
        width: u8,
    },
    /// `a * b + c` on floats, rounded once.
    MultiplyAdd {
        to: Reg,
        a: Reg,
        b: Reg,
        c: Reg,
        width: u8,
    },
    /// Of a number of twice the width. It faults if the quotient does not fit.
    Divide {
        quotient: Reg,
        remainder: Reg,
        high: Reg,
        low: Reg,
        by: Reg,
        is_signed: bool,
        width: u8,
    },
    /// Replaces some bits of `to` with the lowest of `from`.
    Insert {
        to: Reg,
        from: Reg,
        shift: u8,
        bits: u8,
    },
    /// `a` if the test holds, and else `b`.
    Select {
        to: Reg,
        a: Reg,
        b: Reg,
        test: FlagTest,
        width: u8,
    },
    /// Sets `flags` to whether `from` has any bit of `mask`, or the opposite.
    SetFlags {
        flags: FlagBits,
        from: Reg,
        mask: u64,
        if_none: bool,
    },
    /// Sets all flags, unless a register is other than zero.
    ReplaceFlags {
        flags: FlagBits,
        unless: Reg,
    },
    /// `outcomes` are the flags for less, equal, greater and unordered.
    CompareFloats {
        a: Reg,
        b: Reg,
        outcomes: [FlagBits; 4],
        width: u8,
    },
    Load {
        to: Reg,
        at: Location,
        width: u8,
    },
    Store {
        from: Reg,
        at: Location,
        width: u8,
    },
    /// Lowers `stack` by 8, and stores `from + plus` there. As one operation, since so many instructions are this or
    /// the next.
    Push {
        stack: Reg,
        from: Reg,
        plus: i64,
    },
    /// Loads 8 bytes from `stack`, and raises that by `size` unless it is `to`.
    Pop {
        stack: Reg,
        to: Reg,
        size: u32,
    },
    /// Copies `size` bytes upward, `width` at a time.
    CopyBytes {
        to: Reg,
        from: Reg,
        size: Reg,
        width: u8,
    },
    /// Fills `size` bytes with a value.
    FillBytes {
        to: Reg,
        value: Reg,
        size: Reg,
        width: u8,
    },
    Vector(VectorOp),
}

/// Each leaves alone the bytes of its result from `size` on.
#[derive(Clone, Copy, Debug)]
pub enum VectorOp {
    Load {
        to: VectorReg,
        at: Location,
        size: u8,
    },
    Store {
        from: VectorReg,
        at: Location,
        size: u8,
    },
    /// The bytes from `start` up to `size`.
    Copy {
        to: VectorReg,
        from: VectorReg,
        start: u8,
        size: u8,
    },
    /// Clears all but 16 bytes of the first 16 registers.
    ClearUppers,
    Put {
        to: VectorReg,
        offset: u8,
        from: Reg,
        width: u8,
    },
    Get {
        to: Reg,
        from: VectorReg,
        offset: u8,
        width: u8,
    },
    /// Lane by lane.
    Calculate {
        what: Calculation,
        to: VectorReg,
        a: VectorReg,
        b: VectorReg,
        lane: u8,
        size: u8,
    },
    /// Picks each byte from `a` or `b`, as a pattern of the [`MicroCode`](super::MicroCode) says.
    Permute {
        to: VectorReg,
        a: VectorReg,
        b: VectorReg,
        pattern: u32,
        size: u8,
    },
    /// Picks each byte from the same 16 of `table`, or zero where the index is negative.
    Lookup {
        to: VectorReg,
        table: VectorReg,
        indexes: VectorReg,
        size: u8,
    },
    /// Takes the lanes whose bit is set in `mask`.
    Blend {
        to: VectorReg,
        from: VectorReg,
        mask: Reg,
        lane: u8,
        size: u8,
    },
    /// The top bit of each lane. Any that `mask` leaves out may be unknown, and give zero.
    Signs {
        to: Reg,
        mask: Option<Reg>,
        from: VectorReg,
        lane: u8,
        size: u8,
    },
}

/// Where control goes after an instruction. A call has already stored its return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Onward {
    Next,
    Jump(NewAddr),
    If(FlagTest, NewAddr),
    IfZero(Reg, NewAddr),
    UnlessZero(Reg, NewAddr),
    Through(Reg),
    Call(NewAddr),
    CallThrough(Reg),
    /// The instruction cannot be run in private, or waits for another thread.
    Stop,
}

impl Onward {
    /// That of a direct branch.
    pub fn target(self) -> Option<NewAddr> {
        match self {
            Self::Jump(target) | Self::Call(target) => Some(target),
            Self::If(_, target) | Self::IfZero(_, target) | Self::UnlessZero(_, target) => Some(target),
            Self::Next | Self::Through(_) | Self::CallThrough(_) | Self::Stop => None,
        }
    }

    pub fn is_call(self) -> bool {
        matches!(self, Self::Call(_) | Self::CallThrough(_))
    }

    /// The call that goes where this jump does.
    pub(in crate::arch) fn as_call(self) -> Self {
        match self {
            Self::Jump(target) => Self::Call(target),
            Self::Through(register) => Self::CallThrough(register),
            _ => Self::Stop,
        }
    }
}
