//! Instructions on single floats.

use super::operands::{condition, destination, flag_bits, source, vector, width, write_scalar};
use crate::arch::aarch64::word::Word;
use crate::arch::interpret::micro::{ALL_FLAGS, CARRY, MicroOp, OVERFLOW, Reg, SIGN, VectorOp, ZERO};
use crate::arch::interpret::{Calculation as C, MicroCode};

pub fn translate(word: Word, code: &mut MicroCode) -> Option<()> {
    let is_conversion = !word.bit(24) && (!word.bit(21) || word.bits(10, 6) == 0);
    let translated = if is_conversion { convert(word, code) } else { calculate(word, code) };
    if translated.is_none() {
        write_scalar(code, word.rd(), Reg::UNKNOWN, 8);
        if is_conversion {
            code.assign(destination(word.rd()), Reg::UNKNOWN, 8);
        }
        code.forget_flags(ALL_FLAGS);
    }
    Some(())
}

fn precision(word: Word) -> Option<u8> {
    [4, 8].get(word.bits(22, 2) as usize).copied()
}

/// The float that eight bits stand for.
pub fn expand(bits: u32, width: u8) -> i64 {
    let exponent = (bits >> 4 & 7 ^ 4) as i32 - 3;
    let value = f64::from(16 + (bits & 15)) / 16.0 * 2f64.powi(exponent) * if bits >> 7 == 1 { -1.0 } else { 1.0 };
    if width == 4 { (value as f32).to_bits().into() } else { value.to_bits() as i64 }
}

fn calculate(word: Word, code: &mut MicroCode) -> Option<()> {
    let mut width = precision(word)?;
    let [a, b] = [word.rn(), word.rm()].map(|number| code.lane(vector(number), 0, width));
    let (sign, outcomes) = (1i64 << (8 * width - 1), [SIGN, ZERO | CARRY, CARRY, CARRY | OVERFLOW]);
    let result = match word.bits(10, 6) {
        _ if word.bit(24) => {
            let addend = code.lane(vector(word.ra()), 0, width);
            let a = code.calculated(C::Xor, a, if word.bit(21) == word.bit(15) { 0 } else { sign }, width);
            let (c, to) =
                (code.calculated(C::Xor, addend, if word.bit(21) { sign } else { 0 }, width), code.temporary());
            code.push(MicroOp::MultiplyAdd { to, a, b, c, width });
            to
        }
        kind if kind & 3 == 1 => {
            let holds = code.selected(condition(word.bits(12, 4)), Reg::ONE, Reg::ZERO, 1);
            code.push(MicroOp::CompareFloats { a, b, outcomes, width });
            code.push(MicroOp::ReplaceFlags { flags: flag_bits(word.bits(0, 4)), unless: holds });
            return Some(());
        }
        kind if kind & 3 == 2 => {
            let what = *[C::FloatMultiply, C::FloatDivide, C::FloatAdd, C::FloatSubtract].get(kind as usize >> 2)?;
            code.calculated(what, a, b, width)
        }
        kind if kind & 3 == 3 => code.selected(condition(word.bits(12, 4)), a, b, width),
        kind if kind & 7 == 4 => code.copied(expand(word.bits(13, 8), width), width),
        0b00_1000 => {
            code.push(MicroOp::CompareFloats { a, b: if word.bit(3) { Reg::ZERO } else { b }, outcomes, width });
            return Some(());
        }
        _ => match (word.bits(15, 6), width) {
            (0, _) => a,
            (1, _) => code.calculated(C::AndNot, a, sign, width),
            (2, _) => code.calculated(C::Xor, a, sign, width),
            (3, _) => code.calculated(C::FloatRoot, a, 0, width),
            (4, 8) | (5, 4) => {
                width = 12 - width;
                code.calculated(if width == 8 { C::SingleToDouble } else { C::DoubleToSingle }, a, i64::from(width), 8)
            }
            _ => return None,
        },
    };
    write_scalar(code, word.rd(), result, width);
    Some(())
}

/// Between a float and a general register.
fn convert(word: Word, code: &mut MicroCode) -> Option<()> {
    let (to, general) = (destination(word.rd()), width(word));
    match word.bits(16, 6) {
        0b10_1110 => code.push_vector(VectorOp::Get { to, from: vector(word.rn()), offset: 8, width: 8 }),
        0b10_1111 => {
            code.push_vector(VectorOp::Put { to: vector(word.rd()), offset: 8, from: source(word.rn()), width: 8 })
        }
        0b10_0110 => {
            code.push_vector(VectorOp::Get { to, from: vector(word.rn()), offset: 0, width: precision(word)? })
        }
        0b10_0111 => write_scalar(code, word.rd(), source(word.rn()), precision(word)?),
        0b10_0010 | 0b10_0011 => {
            let width = precision(word)?;
            let value = from_integer(code, source(word.rn()), general, !word.bit(16), width);
            write_scalar(code, word.rd(), value, width);
        }
        0b11_1000 | 0b11_1001 => {
            let width = precision(word)?;
            let value = code.lane(vector(word.rn()), 0, width);
            let double = if width == 4 { code.calculated(C::SingleToDouble, value, 8, 8) } else { value };
            let what = if word.bit(16) { C::DoubleToUnsigned } else { C::DoubleToSigned };
            code.calculate(what, to, double, i64::from(general), 8);
        }
        _ => return None,
    }
    Some(())
}

pub fn from_integer(code: &mut MicroCode, integer: Reg, own_width: u8, is_signed: bool, width: u8) -> Reg {
    let (what, whole) = if is_signed {
        (C::SignedToFloat, code.calculated(C::ExtendSign, integer, 8 * i64::from(own_width), 8))
    } else {
        (C::UnsignedToFloat, code.copied(integer, own_width))
    };
    code.calculated(what, whole, i64::from(width), 8)
}
