//! The vector instructions that compilers use in ordinary code, and C libraries in their string functions.

use super::floats::{expand, from_integer};
use super::operands::{destination, source, vector, write_scalar, write_vector};
use crate::arch::aarch64::word::Word;
use crate::arch::interpret::micro::{VectorOp, VectorReg};
use crate::arch::interpret::{Calculation as C, MicroCode, Pick};

pub fn translate(word: Word, code: &mut MicroCode) -> Option<()> {
    if word.is(0x8fe0_8400, 0x0e00_0400) {
        return copy_lane(word, code);
    }
    if word.is(0xdfbf_fc00, 0x5e21_d800) {
        let width = 4 << word.bits(22, 1);
        let integer = code.lane(vector(word.rn()), 0, width);
        let value = from_integer(code, integer, width, !word.bit(29), width);
        write_scalar(code, word.rd(), value, width);
        return Some(());
    }
    let result = match word {
        _ if word.is(0x9f20_0400, 0x0e20_0400) => on_two_vectors(word, code),
        _ if word.is(0x9f3e_0c00, 0x0e20_0800) => on_one_vector(word, code),
        _ if word.is(0x9f3e_0c00, 0x0e30_0800) => across_lanes(word, code),
        _ if word.is(0x9ff8_0c00, 0x0f00_0400) => with_constant(word, code),
        _ if word.is(0x9f80_0400, 0x0f00_0400) => shift(word, code),
        _ if word.is(0xbf20_8c00, 0x0e00_0800) || word.is(0xbfe0_8400, 0x2e00_0000) => permute(word, code),
        _ => None,
    };
    let (result, size) = result.unwrap_or((VectorReg::UNKNOWN, 16));
    write_vector(code, word.rd(), result, size);
    Some(())
}

/// A result and its size.
type SizedVector = Option<(VectorReg, u8)>;

fn size(word: Word) -> u8 {
    if word.bit(30) { 16 } else { 8 }
}

fn lane(word: Word) -> u8 {
    1 << word.bits(22, 2)
}

/// `dup`, `ins`, `smov` and `umov`.
fn copy_lane(word: Word, code: &mut MicroCode) -> Option<()> {
    let width = [1, 2, 4, 8].get(word.rm().trailing_zeros() as usize).copied()?;
    let (offset, from, to) = ((word.rm() >> 1) as u8 & !(width - 1), vector(word.rn()), destination(word.rd()));
    let kind = if word.bit(29) { None } else { Some(word.bits(11, 4)) };
    let value = match kind {
        None => code.lane(from, word.bits(11, 4) as u8 & !(width - 1), width),
        Some(1 | 3) => source(word.rn()),
        Some(_) => code.lane(from, offset, width),
    };
    match kind {
        Some(0) if word.bit(28) => write_scalar(code, word.rd(), value, width),
        Some(0 | 1) => {
            let spread = code.spread(value, width, size(word));
            write_vector(code, word.rd(), spread, size(word));
        }
        None | Some(3) => code.push_vector(VectorOp::Put { to: vector(word.rd()), offset, from: value, width }),
        Some(5) => code.calculate(C::ExtendSign, to, value, 8 * i64::from(width), size(word) / 2),
        Some(7) => code.assign(to, value, width),
        Some(_) => return None,
    }
    Some(())
}

fn inverted(code: &mut MicroCode, value: VectorReg) -> VectorReg {
    code.lanewise(C::Equal, [value, VectorReg::ZERO], 1, 16)
}

/// The even or the odd lanes of two vectors, one after the other.
fn unzipped(code: &mut MicroCode, sources: [VectorReg; 2], odd: u8, lane: u8, size: u8) -> VectorReg {
    let count = size / lane;
    code.permuted(sources, lane, size, |at| {
        if 2 * at < count { Pick::First(2 * at + odd) } else { Pick::Second(2 * at + odd - count) }
    })
}

fn on_two_vectors(word: Word, code: &mut MicroCode) -> SizedVector {
    let (sources @ [a, b], lane, size) = ([word.rn(), word.rm()].map(vector), lane(word), size(word));
    let either = |signed, unsigned| if word.bit(29) { unsigned } else { signed };
    let result = match word.bits(11, 5) {
        0b00011 => bitwise(word, code),
        0b00110 => code.lanewise(either(C::GreaterSigned, C::Greater), sources, lane, size),
        0b00111 => {
            let is_less = code.lanewise(either(C::GreaterSigned, C::Greater), [b, a], lane, size);
            inverted(code, is_less)
        }
        0b01100 => code.lanewise(either(C::MaximumSigned, C::Maximum), sources, lane, size),
        0b01101 => code.lanewise(either(C::MinimumSigned, C::Minimum), sources, lane, size),
        0b10000 => code.lanewise(either(C::Add, C::Subtract), sources, lane, size),
        0b10001 if word.bit(29) => code.lanewise(C::Equal, sources, lane, size),
        0b10001 => {
            let common = code.lanewise(C::And, sources, lane, size);
            code.lanewise(C::Greater, [common, VectorReg::ZERO], lane, size)
        }
        0b10011 if !word.bit(29) => code.lanewise(C::Multiply, sources, lane, size),
        kind @ (0b10100 | 0b10101 | 0b10111) => {
            let what = match kind & 3 {
                0 => either(C::MaximumSigned, C::Maximum),
                1 => either(C::MinimumSigned, C::Minimum),
                _ => C::Add,
            };
            let pairs = [0, 1].map(|odd| unzipped(code, sources, odd, lane, size));
            code.lanewise(what, pairs, lane, size)
        }
        _ => return None,
    };
    Some((result, size))
}

fn bitwise(word: Word, code: &mut MicroCode) -> VectorReg {
    let [old, a, b] = [word.rd(), word.rn(), word.rm()].map(vector);
    let all = |code: &mut MicroCode| inverted(code, VectorReg::ZERO);
    // The bits of `mask` say which of two values each comes from.
    let (mask, set, clear) = match word.bits(29, 1) << 2 | word.bits(22, 2) {
        0 => return code.lanewise(C::And, [a, b], 8, 16),
        1 => return code.lanewise(C::AndNot, [a, b], 8, 16),
        2 => return if a == b { a } else { code.lanewise(C::Or, [a, b], 8, 16) },
        4 => return code.lanewise(C::Xor, [a, b], 8, 16),
        3 => (b, a, all(code)),
        5 => (old, a, b),
        6 => (b, a, old),
        _ => (b, old, a),
    };
    let parts = [code.lanewise(C::And, [set, mask], 8, 16), code.lanewise(C::AndNot, [clear, mask], 8, 16)];
    code.lanewise(C::Or, parts, 8, 16)
}

/// The lower halves of lanes, in the lower half of the result or else behind that of the old value.
fn narrowed(word: Word, code: &mut MicroCode, wide: VectorReg, lane: u8) -> SizedVector {
    let kept = (size(word) - 8) / lane;
    let pick = |at| if at < kept { Pick::First(at) } else { Pick::Second(2 * (at - kept)) };
    Some((code.permuted([vector(word.rd()), wide], lane, size(word), pick), size(word)))
}

fn on_one_vector(word: Word, code: &mut MicroCode) -> SizedVector {
    let (value, zero, lane, size) = (vector(word.rn()), VectorReg::ZERO, lane(word), size(word));
    let result = match (word.bit(29), word.bits(12, 5)) {
        (false, 0b00000) => code.permuted([value; 2], lane, size, |at| Pick::First(at ^ (8 / lane - 1))),
        (false, 0b00101) => code.lanewise(C::CountOnes, [value, zero], 1, size),
        (true, 0b00101) if lane == 1 => {
            let all = inverted(code, zero);
            code.lanewise(C::Xor, [value, all], 8, size)
        }
        (false, 0b01000) => code.lanewise(C::GreaterSigned, [value, zero], lane, size),
        (false, 0b01001) => code.lanewise(C::Equal, [value, zero], lane, size),
        (false, 0b01010) => code.lanewise(C::GreaterSigned, [zero, value], lane, size),
        (true, 0b01011) => code.lanewise(C::Subtract, [zero, value], lane, size),
        (false, 0b10010) => return narrowed(word, code, value, lane),
        _ => return None,
    };
    Some((result, size))
}

/// `addv`, `uaddlv`, `umaxv` and `uminv`.
fn across_lanes(word: Word, code: &mut MicroCode) -> SizedVector {
    let (from, lane) = (vector(word.rn()), lane(word));
    let (what, width) = match (word.bit(29), word.bits(12, 5)) {
        (false, 0b11011) => (C::Add, lane),
        (true, 0b00011) if lane < 8 => (C::Add, 2 * lane),
        (true, 0b01010) => (C::Maximum, lane),
        (true, 0b11010) => (C::Minimum, lane),
        _ => return None,
    };
    let total = code.lane(from, 0, lane);
    for offset in (lane..size(word)).step_by(lane.into()) {
        let next = code.lane(from, offset, lane);
        code.calculate(what, total, total, next, width);
    }
    Some((code.with_lane(VectorReg::ZERO, 0, total, width), 16))
}

/// `movi`, `mvni`, `orr`, `bic` and `fmov`.
fn with_constant(word: Word, code: &mut MicroCode) -> SizedVector {
    let (bits, mode, is_other) = (word.bits(16, 3) << 5 | word.bits(5, 5), word.bits(12, 4), word.bit(29));
    let byte = i64::from(bits);
    let (constant, lane) = match mode {
        ..8 => (byte << (8 * (mode >> 1)), 4),
        8..12 => (byte << (8 * (mode >> 1 & 1)), 2),
        12 | 13 => (((byte + 1) << (8 * (mode - 11))) - 1, 4),
        14 if is_other => ((0..8).fold(0, |mask, at| mask | ((byte >> at & 1) * 0xff) << (8 * at)), 8),
        14 => (byte, 1),
        _ => (expand(bits, if is_other { 8 } else { 4 }), if is_other { 8 } else { 4 }),
    };
    let constant = code.spread(if is_other && mode < 14 { !constant } else { constant }, lane, size(word));
    let what = if is_other { C::And } else { C::Or };
    let combines = mode < 12 && mode & 1 == 1;
    Some((
        if combines { code.lanewise(what, [vector(word.rd()), constant], 8, size(word)) } else { constant },
        size(word),
    ))
}

fn shift(word: Word, code: &mut MicroCode) -> SizedVector {
    let (value, lane, size) = (vector(word.rn()), 1u8 << word.bits(19, 4).checked_ilog2()?, size(word));
    let left = i64::from(word.bits(16, 7)) - 8 * i64::from(lane);
    let right = 8 * i64::from(lane) - left;
    let by = |code: &mut MicroCode, what, value, count: i64, lane| {
        let counts = code.spread(count, lane, 16);
        code.lanewise(what, [value, counts], lane, 16)
    };
    match (word.bit(29), word.bits(11, 5)) {
        (false, 0b00000) => Some((by(code, C::ShiftRightSigned, value, right, lane), size)),
        (true, 0b00000) => Some((by(code, C::ShiftRight, value, right, lane), size)),
        (false, 0b01010) => Some((by(code, C::ShiftLeft, value, left, lane), size)),
        (false, 0b10000) if lane < 8 => {
            let wide = by(code, C::ShiftRight, value, right, 2 * lane);
            narrowed(word, code, wide, lane)
        }
        // Each lane goes to the top of a wider one, and from there down to its place.
        (is_unsigned, 0b10100) if lane < 8 => {
            let first = (size - 8) / lane;
            let raised =
                code.permuted(
                    [value; 2],
                    lane,
                    16,
                    |at| if at % 2 == 1 { Pick::First(first + at / 2) } else { Pick::Zero },
                );
            Some((by(code, if is_unsigned { C::ShiftRight } else { C::ShiftRightSigned }, raised, right, 2 * lane), 16))
        }
        _ => None,
    }
}

/// `ext`, `uzp` and `zip`.
fn permute(word: Word, code: &mut MicroCode) -> SizedVector {
    let (sources, lane, size, second) =
        ([word.rn(), word.rm()].map(vector), lane(word), size(word), word.bits(14, 1) as u8);
    let result = match word.bits(12, 2) {
        _ if word.bit(29) => {
            let start = word.bits(11, 4) as u8;
            code.permuted(sources, 1, size, |at| {
                if start + at < size { Pick::First(start + at) } else { Pick::Second(start + at - size) }
            })
        }
        1 => unzipped(code, sources, second, lane, size),
        3 => code.permuted(sources, lane, size, |at| {
            [Pick::First, Pick::Second][usize::from(at % 2)]((second * size / lane + at) / 2)
        }),
        _ => return None,
    };
    Some((result, size))
}
