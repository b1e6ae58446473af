//! Vector registers, of which each byte may be unknown.

use std::ops::Range;

use super::calculation::{Calculation, truncate};
use super::code::BytePattern;
use super::micro::VectorReg;

const SIZE: usize = VectorReg::SIZE as usize;

#[derive(Clone, Copy)]
pub struct VectorValue {
    /// With slack, so that a word can be read at any lane.
    pub bytes: [u8; SIZE + 8],
    /// A bit for each byte.
    pub unknown: u64,
}

fn bits(bytes: Range<u8>) -> u64 {
    !u64::MAX.unbounded_shl(bytes.end.into()) & u64::MAX.unbounded_shl(bytes.start.into())
}

/// The offset and the width of each lane. The last may be short.
pub fn lanes(lane: u8, size: u8) -> impl Iterator<Item = (u8, u8)> {
    (0..size).step_by(lane.into()).map(move |offset| (offset, lane.min(size - offset)))
}

impl VectorValue {
    pub const ZERO: Self = Self { bytes: [0; _], unknown: 0 };
    pub const UNKNOWN: Self = Self { bytes: [0; _], unknown: u64::MAX };

    /// The value of a lane, and a bit for each of its bytes that is unknown.
    #[inline(always)]
    pub fn get(&self, offset: u8, width: u8) -> (u64, u8) {
        let word = *self.bytes[offset.into()..].first_chunk().expect("there is slack");
        (truncate(u64::from_le_bytes(word), width), (self.unknown >> offset & bits(0..width)) as u8)
    }

    #[inline(always)]
    pub fn put(&mut self, offset: u8, width: u8, (value, unknown): (u64, u8)) {
        let word: &mut [u8; 8] = self.bytes[offset.into()..].first_chunk_mut().expect("there is slack");
        let (mask, marks) = (truncate(u64::MAX, width), bits(0..width) << offset);
        *word = (u64::from_le_bytes(*word) & !mask | value & mask).to_le_bytes();
        self.unknown = self.unknown & !marks | u64::from(unknown) << offset & marks;
    }

    pub fn copy(&mut self, from: &Self, bytes: Range<u8>) {
        let (range, marks) = (bytes.start.into()..usize::from(bytes.end), bits(bytes));
        self.bytes[range.clone()].copy_from_slice(&from.bytes[range]);
        self.unknown = self.unknown & !marks | from.unknown & marks;
    }

    pub fn calculate(what: Calculation, a: &Self, b: &Self, lane: u8, size: u8) -> Self {
        let bytewise = |byte: fn(u8, u8) -> u8| Self {
            bytes: std::array::from_fn(|at| byte(a.bytes[at], b.bytes[at])),
            unknown: a.unknown | b.unknown,
        };
        // String functions spend their time in these.
        match (what, lane) {
            (Calculation::Equal, 1) => return bytewise(|a, b| u8::from(a == b).wrapping_neg()),
            (Calculation::Minimum, 1) => return bytewise(u8::min),
            (Calculation::And, _) => return bytewise(|a, b| a & b),
            (Calculation::Or, _) => return bytewise(|a, b| a | b),
            (Calculation::Xor, _) => return bytewise(|a, b| a ^ b),
            _ => {}
        }
        let mut result = Self::UNKNOWN;
        for (offset, width) in lanes(lane, size) {
            if let ((a, 0), (b, 0)) = (a.get(offset, width), b.get(offset, width))
                && let Some(value) = what.apply(a, b, width)
            {
                result.put(offset, width, (value, 0));
            }
        }
        result
    }

    fn from_bytes(size: u8, byte: impl Fn(u8) -> (u64, u8)) -> Self {
        let mut result = Self::ZERO;
        for at in 0..size {
            let (value, unknown) = byte(at);
            result.bytes[usize::from(at)] = value as u8;
            result.unknown |= u64::from(unknown) << at;
        }
        result
    }

    pub fn permute(a: &Self, b: &Self, pattern: &BytePattern, size: u8) -> Self {
        Self::from_bytes(size, |at| {
            let index = pattern[usize::from(at)];
            [a, b, &Self::ZERO][usize::from(index) / SIZE].get(index % VectorReg::SIZE, 1)
        })
    }

    pub fn lookup(&self, indexes: &Self, size: u8) -> Self {
        Self::from_bytes(size, |at| match indexes.get(at, 1) {
            (index @ ..0x80, 0) => self.get(at & !15 | index as u8 & 15, 1),
            (_, unknown) => (0, unknown),
        })
    }

    pub fn blend(&mut self, from: &Self, mask: Option<u64>, lane: u8, size: u8) {
        let Some(mask) = mask else { return self.copy(&Self::UNKNOWN, 0..size) };
        for (_, (offset, width)) in lanes(lane, size).enumerate().filter(|(index, _)| mask >> index & 1 == 1) {
            self.put(offset, width, from.get(offset, width));
        }
    }

    pub fn signs(&self, mask: u64, lane: u8, size: u8) -> Option<u64> {
        let sign = |(index, (offset, width)): (usize, (u8, u8))| {
            let (top, unknown) = self.get(offset + width - 1, 1);
            (unknown == 0).then_some(top >> 7 << index)
        };
        lanes(lane, size).enumerate().filter(|(index, _)| mask >> index & 1 == 1).map(sign).sum()
    }
}
