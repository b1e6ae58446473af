//! Instructions on the general registers.

use super::operands::{condition, destination, extended, flag_bits, or_stack, source, strip_signature, width};
use crate::address::NewAddr;
use crate::arch::aarch64::word::Word;
use crate::arch::interpret::micro::{ALL_FLAGS, CARRY, FlagTest, MicroOp, Reg};
use crate::arch::interpret::{Calculation as C, MicroCode, Term};

const SHIFTS: [C; 4] = [C::ShiftLeft, C::ShiftRight, C::ShiftRightSigned, C::RotateRight];

pub fn with_constant(word: Word, target: NewAddr, code: &mut MicroCode) -> Option<()> {
    let (to, from, width) = (destination(word.rd()), source(word.rn()), width(word));
    let (bits, kind) = (8 * u32::from(width), word.bits(29, 2));
    match word.bits(23, 3) {
        0b000 | 0b001 => code.assign(to, target, 8),
        0b010 => {
            let constant = i64::from(word.bits(10, 12)) << (12 * word.bits(22, 1));
            sum(word, if word.bit(29) { to } else { or_stack(word.rd()) }, or_stack(word.rn()), constant.into(), code);
        }
        0b100 => logical(word, if kind == 3 { to } else { or_stack(word.rd()) }, (bit_mask(word)? as i64).into(), code),
        0b101 => {
            let (constant, shift) = (i64::from(word.bits(5, 16)), 16 * word.bits(21, 2));
            match kind {
                0 => code.assign(to, !(constant << shift), width),
                2 => code.assign(to, constant << shift, width),
                3 => insert(code, to, constant.into(), shift, 16, width),
                _ => return None,
            }
        }
        0b110 => {
            let (rotation, top) = (word.bits(16, 6) % bits, word.bits(10, 6) % bits);
            match kind {
                1 if top < rotation => insert(code, to, from.into(), bits - rotation, top + 1, width),
                1 => {
                    let field = code.calculated(C::ShiftRight, from, i64::from(rotation), width);
                    insert(code, to, field.into(), 0, top - rotation + 1, width);
                }
                _ => {
                    let raised = code.calculated(C::ShiftLeft, from, i64::from(bits - 1 - top), width);
                    let down = if kind == 0 { C::ShiftRightSigned } else { C::ShiftRight };
                    code.calculate(down, to, raised, i64::from((bits - 1 - top + rotation) % bits), width);
                }
            }
        }
        0b111 if kind == 0 => {
            let lowest = word.bits(10, 6) % bits;
            let high = code.calculated(C::ShiftLeft, from, i64::from(bits - lowest), width);
            let low = code.calculated(C::ShiftRight, source(word.rm()), i64::from(lowest), width);
            code.calculate(C::Or, to, high, low, width);
        }
        _ => return None,
    }
    Some(())
}

fn insert(code: &mut MicroCode, to: Reg, field: Term, shift: u32, bits: u32, width: u8) {
    let from = code.in_register(field);
    code.push(MicroOp::Insert { to, from, shift: shift as u8, bits: bits as u8 });
    if width == 4 {
        code.assign(to, to, width);
    }
}

/// A rotated run of ones, repeated.
fn bit_mask(word: Word) -> Option<u64> {
    let size = 1 << (word.bits(22, 1) << 6 | !word.bits(10, 6) & 63).checked_ilog2()?;
    let run = u64::MAX >> (63 - word.bits(10, 6) % size);
    Some((0..64).step_by(size as usize).fold(0u64, |mask, at| mask | run << at).rotate_right(word.bits(16, 6)))
}

/// `add` or `sub`, with flags or without.
fn sum(word: Word, to: Reg, a: Reg, Term(b, plus): Term, code: &mut MicroCode) {
    let (width, affects) = (width(word), ALL_FLAGS);
    code.push(match (word.bit(30), word.bit(29)) {
        (false, false) => MicroOp::Sum { to, a, b, shift: 0, plus, width },
        (false, true) => MicroOp::Add { to, a, b, plus, width, affects },
        (true, false) => MicroOp::Calculate { what: C::Subtract, to, a, b, plus, width },
        (true, true) => MicroOp::Subtract { to, a, b, plus, width, affects, invert: CARRY },
    });
}

fn logical(word: Word, to: Reg, Term(b, plus): Term, code: &mut MicroCode) {
    let (a, width) = (source(word.rn()), width(word));
    code.push(match [C::And, C::Or, C::Xor].get(word.bits(29, 2) as usize) {
        Some(C::Or) if a == Reg::ZERO => MicroOp::Sum { to, a, b, shift: 0, plus, width },
        Some(&what) => MicroOp::Calculate { what, to, a, b, plus, width },
        None => MicroOp::Test { to, a, b, plus, width, affects: ALL_FLAGS, defines: ALL_FLAGS },
    });
}

fn shifted(word: Word, code: &mut MicroCode) -> Reg {
    match (source(word.rm()), word.bits(10, 6)) {
        (value, 0) => value,
        (value, count) => code.calculated(SHIFTS[word.bits(22, 2) as usize], value, i64::from(count), width(word)),
    }
}

pub fn on_registers(word: Word, code: &mut MicroCode) -> Option<()> {
    let (to, a, b, width) = (destination(word.rd()), source(word.rn()), source(word.rm()), width(word));
    match word.bits(21, 8) {
        0b0101_0000..=0b0101_0111 => {
            let b = shifted(word, code);
            let b = if word.bit(21) { code.calculated(C::Xor, b, -1, width) } else { b };
            logical(word, to, b.into(), code);
        }
        0b0101_1001 => {
            let b = extended(word, code);
            let b = code.calculated(C::ShiftLeft, b, i64::from(word.bits(10, 3)), 8);
            sum(word, if word.bit(29) { to } else { or_stack(word.rd()) }, or_stack(word.rn()), b.into(), code);
        }
        0b0101_1000 | 0b0101_1010 | 0b0101_1100 => sum(word, to, a, shifted(word, code).into(), code),
        0b1101_0000 if word.bits(10, 6) == 0 => {
            let carry = code.selected(const { FlagTest::any(CARRY) }, Reg::ONE, Reg::ZERO, 1);
            let b = if word.bit(30) { code.calculated(C::Xor, b, -1, width) } else { b };
            if word.bit(29) {
                code.push(MicroOp::WithCarry { to, a, b, carry, subtracts: false, width });
            } else {
                let partial = code.calculated(C::Add, a, b, width);
                code.calculate(C::Add, to, partial, carry, width);
            }
        }
        0b1101_0010 => {
            let holds = code.selected(condition(word.bits(12, 4)), Reg::ONE, Reg::ZERO, 1);
            sum(word, Reg::DISCARD, a, if word.bit(11) { i64::from(word.rm()).into() } else { b.into() }, code);
            code.push(MicroOp::ReplaceFlags { flags: flag_bits(word.bits(0, 4)), unless: holds });
        }
        0b1101_0100 => {
            let b = if word.bit(30) { code.calculated(C::Xor, b, -1, width) } else { b };
            let b = code.in_register(Term(b, word.bit(10).into()));
            code.push(MicroOp::Select { to, a, b, test: condition(word.bits(12, 4)), width });
        }
        0b1101_0110 if word.bit(30) => on_one_register(word, code)?,
        0b1101_0110 => on_two_registers(word, code)?,
        0b1101_1000..=0b1101_1111 => multiply(word, code)?,
        _ => return None,
    }
    Some(())
}

fn on_one_register(word: Word, code: &mut MicroCode) -> Option<()> {
    let (to, value, width) = (destination(word.rd()), source(word.rn()), width(word));
    match (word.rm(), word.bits(10, 6), width) {
        (0, 0, _) => code.calculate(C::ReverseBits, to, value, 0, width),
        (0, 1, _) => {
            const EVEN_BYTES: i64 = 0x00ff_00ff_00ff_00ff;
            let even = code.calculated(C::And, value, EVEN_BYTES, width);
            let odd = code.calculated(C::AndNot, value, EVEN_BYTES, width);
            let (up, down) =
                (code.calculated(C::ShiftLeft, even, 8, width), code.calculated(C::ShiftRight, odd, 8, width));
            code.calculate(C::Or, to, up, down, width);
        }
        (0, 2, 4) | (0, 3, 8) => code.calculate(C::SwapBytes, to, value, 0, width),
        (0, 4, _) => code.calculate(C::LeadingZeros, to, value, 0, width),
        (0, ..) => code.assign(to, Reg::UNKNOWN, 8),
        (1, 0..=3 | 8..=11, _) => {}
        (1, 4..=7 | 12..=17, _) => strip_signature(code, to, source(word.rd())),
        _ => return None,
    }
    Some(())
}

fn on_two_registers(word: Word, code: &mut MicroCode) -> Option<()> {
    let (to, a, b, width) = (destination(word.rd()), source(word.rn()), source(word.rm()), width(word));
    match word.bits(10, 6) {
        2 => code.calculate(C::Quotient, to, a, b, width),
        3 => code.calculate(C::QuotientSigned, to, a, b, width),
        8..=11 => {
            let count = code.calculated(C::And, b, 8 * i64::from(width) - 1, 1);
            code.calculate(SHIFTS[word.bits(10, 2) as usize], to, a, count, width);
        }
        16..=19 => code.assign(to, Reg::UNKNOWN, 8),
        20..=23 => code.update_crc(to, a, b, 1 << word.bits(10, 2)),
        _ => return None,
    }
    Some(())
}

fn multiply(word: Word, code: &mut MicroCode) -> Option<()> {
    let (to, factors, width) = (destination(word.rd()), [word.rn(), word.rm()].map(source), width(word));
    let (what, [a, b]) = match word.bits(21, 3) {
        0 => (C::Multiply, factors),
        1 => (C::Multiply, factors.map(|factor| code.calculated(C::ExtendSign, factor, 32, 8))),
        2 => (C::MultiplyHighSigned, factors),
        5 => (C::MultiplyHalves, factors),
        6 => (C::MultiplyHigh, factors),
        _ => return None,
    };
    let product = code.calculated(what, a, b, width);
    code.calculate(if word.bit(15) { C::Subtract } else { C::Add }, to, source(word.ra()), product, width);
    Some(())
}
