//! Translated code, and short ways to write it.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::calculation::Calculation;
use super::micro::{FlagBits, FlagTest, Location, MicroOp, Reg, VectorOp, VectorReg};
use crate::address::NewAddr;

/// For each byte of a result, its index in two vectors and a zero, laid end to end.
pub(super) type BytePattern = [u8; VectorReg::SIZE as usize];

/// The operations of any number of instructions.
#[derive(Default)]
pub struct MicroCode {
    pub(super) ops: Vec<MicroOp>,
    pub(super) patterns: Vec<BytePattern>,
    pattern_numbers: FxHashMap<BytePattern, u32>,
    /// How many the current instruction has taken.
    temporaries: u8,
    vector_temporaries: u8,
}

/// A register plus a constant.
#[derive(Clone, Copy)]
pub struct Term(pub Reg, pub i64);

impl From<Reg> for Term {
    fn from(register: Reg) -> Self {
        Self(register, 0)
    }
}

impl From<i64> for Term {
    fn from(constant: i64) -> Self {
        Self(Reg::ZERO, constant)
    }
}

impl From<NewAddr> for Term {
    fn from(address: NewAddr) -> Self {
        Self(Reg::BIAS, address.get() as i64)
    }
}

/// Where a lane of a permutation comes from.
#[derive(Clone, Copy)]
pub enum Pick {
    First(u8),
    Second(u8),
    Zero,
}

impl MicroCode {
    pub fn with_capacity(ops: usize) -> Self {
        Self { ops: Vec::with_capacity(ops), ..Self::default() }
    }

    /// The operations that were added since there were `start` of them.
    pub fn since(&self, start: u32) -> Range<u32> {
        start..self.size()
    }

    pub fn size(&self) -> u32 {
        self.ops.len() as u32
    }

    pub fn clear(&mut self) {
        self.ops.clear();
    }

    pub(in crate::arch) fn start_instruction(&mut self) {
        (self.temporaries, self.vector_temporaries) = (0, 0);
    }

    pub(in crate::arch) fn push(&mut self, op: MicroOp) {
        self.ops.push(op);
    }

    /// It keeps its value to the end of the instruction, and for its [`Onward`](super::Onward).
    pub(in crate::arch) fn temporary(&mut self) -> Reg {
        self.temporaries += 1;
        Reg(Reg::FIRST_TEMPORARY.0 + self.temporaries - 1)
    }

    pub(in crate::arch) fn assign(&mut self, to: Reg, from: impl Into<Term>, width: u8) {
        let Term(a, plus) = from.into();
        self.push(MicroOp::Sum { to, a, b: Reg::ZERO, shift: 0, plus, width });
    }

    /// The value in a temporary.
    pub(in crate::arch) fn copied(&mut self, from: impl Into<Term>, width: u8) -> Reg {
        let to = self.temporary();
        self.assign(to, from, width);
        to
    }

    pub(in crate::arch) fn in_register(&mut self, term: Term) -> Reg {
        if term.1 == 0 { term.0 } else { self.copied(term, 8) }
    }

    pub(in crate::arch) fn calculate(&mut self, what: Calculation, to: Reg, a: Reg, b: impl Into<Term>, width: u8) {
        let Term(b, plus) = b.into();
        self.push(MicroOp::Calculate { what, to, a, b, plus, width });
    }

    pub(in crate::arch) fn calculated(&mut self, what: Calculation, a: Reg, b: impl Into<Term>, width: u8) -> Reg {
        let to = self.temporary();
        self.calculate(what, to, a, b, width);
        to
    }

    pub(in crate::arch) fn selected(&mut self, test: FlagTest, a: Reg, b: Reg, width: u8) -> Reg {
        let to = self.temporary();
        self.push(MicroOp::Select { to, a, b, test, width });
        to
    }

    /// A CRC-32C, after `width` more bytes.
    pub(in crate::arch) fn update_crc(&mut self, to: Reg, crc: Reg, data: Reg, width: u8) {
        let (crc, data) = (self.copied(crc, 4), self.copied(data, width));
        let mixed = self.calculated(Calculation::Xor, crc, data, 8);
        self.calculate(Calculation::Crc, to, mixed, 8 * i64::from(width), 8);
    }

    /// Sets `flags` if `from` has any bit of `mask`, and else clears them.
    pub(in crate::arch) fn flag_any(&mut self, flags: FlagBits, from: Reg, mask: u64) {
        self.push(MicroOp::SetFlags { flags, from, mask, if_none: false });
    }

    pub(in crate::arch) fn flag_none(&mut self, flags: FlagBits, from: Reg, mask: u64) {
        self.push(MicroOp::SetFlags { flags, from, mask, if_none: true });
    }

    pub(in crate::arch) fn forget_flags(&mut self, flags: FlagBits) {
        self.flag_any(flags, Reg::UNKNOWN, 0);
    }

    pub(in crate::arch) fn location(&mut self, at: impl Into<Term>) -> Location {
        let term = at.into();
        match i32::try_from(term.1) {
            Ok(offset) => Location::at(term.0, offset),
            Err(_) => Location::at(self.copied(term, 8), 0),
        }
    }

    pub(in crate::arch) fn loaded(&mut self, at: Location, width: u8) -> Reg {
        let to = self.temporary();
        self.push(MicroOp::Load { to, at, width });
        to
    }

    pub(in crate::arch) fn push_vector(&mut self, op: VectorOp) {
        self.push(MicroOp::Vector(op));
    }

    pub(in crate::arch) fn vector_temporary(&mut self) -> VectorReg {
        self.vector_temporaries += 1;
        VectorReg(VectorReg::FIRST_TEMPORARY.0 + self.vector_temporaries - 1)
    }

    pub(in crate::arch) fn copy_vector(&mut self, to: VectorReg, from: VectorReg, Range { start, end }: Range<u8>) {
        if start < end && to != from {
            self.push_vector(VectorOp::Copy { to, from, start, size: end });
        }
    }

    pub(in crate::arch) fn loaded_vector(&mut self, at: Location, size: u8) -> VectorReg {
        let to = self.vector_temporary();
        self.push_vector(VectorOp::Load { to, at, size });
        to
    }

    pub(in crate::arch) fn lane(&mut self, from: VectorReg, offset: u8, width: u8) -> Reg {
        let to = self.temporary();
        self.push_vector(VectorOp::Get { to, from, offset, width });
        to
    }

    /// A vector of 16 bytes that is `rest` but for one lane.
    pub(in crate::arch) fn with_lane(&mut self, rest: VectorReg, offset: u8, from: Reg, width: u8) -> VectorReg {
        let to = self.vector_temporary();
        self.copy_vector(to, rest, 0..16);
        self.push_vector(VectorOp::Put { to, offset, from, width });
        to
    }

    pub(in crate::arch) fn lanewise(
        &mut self,
        what: Calculation,
        [a, b]: [VectorReg; 2],
        lane: u8,
        size: u8,
    ) -> VectorReg {
        let to = self.vector_temporary();
        self.push_vector(VectorOp::Calculate { what, to, a, b, lane, size });
        to
    }

    pub(in crate::arch) fn signs(&mut self, from: VectorReg, lane: u8, size: u8) -> Reg {
        let to = self.temporary();
        self.push_vector(VectorOp::Signs { to, mask: None, from, lane, size });
        to
    }

    /// `pick` gets the index of each lane of the result.
    pub(in crate::arch) fn permuted(
        &mut self,
        [a, b]: [VectorReg; 2],
        lane: u8,
        size: u8,
        pick: impl Fn(u8) -> Pick,
    ) -> VectorReg {
        let source = |byte: u8| match (byte < size).then(|| pick(byte / lane)) {
            Some(Pick::First(index)) => index * lane + byte % lane,
            Some(Pick::Second(index)) => VectorReg::SIZE + index * lane + byte % lane,
            Some(Pick::Zero) | None => 2 * VectorReg::SIZE,
        };
        let bytes = std::array::from_fn(|byte| source(byte as u8));
        let pattern = *self.pattern_numbers.entry(bytes).or_insert(self.patterns.len() as u32);
        self.patterns.resize(self.pattern_numbers.len(), bytes);
        let to = self.vector_temporary();
        self.push_vector(VectorOp::Permute { to, a, b, pattern, size });
        to
    }

    /// The value in every lane.
    pub(in crate::arch) fn spread(&mut self, value: impl Into<Term>, lane: u8, size: u8) -> VectorReg {
        let (from, to) = (self.in_register(value.into()), self.vector_temporary());
        self.push_vector(VectorOp::Put { to, offset: 0, from, width: lane });
        self.permuted([to; 2], lane, size, |_| Pick::First(0))
    }
}
