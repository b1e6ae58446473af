//! The registers and conditions that the fields of an instruction name.

use crate::arch::aarch64::word::{STACK, Word};
use crate::arch::interpret::micro::{CARRY, FlagBits, FlagTest, OVERFLOW, Reg, SIGN, VectorReg, ZERO};
use crate::arch::interpret::{Calculation, MicroCode};

pub fn source(number: u32) -> Reg {
    if number == STACK { Reg::ZERO } else { or_stack(number) }
}

pub fn destination(number: u32) -> Reg {
    if number == STACK { Reg::DISCARD } else { or_stack(number) }
}

pub fn or_stack(number: u32) -> Reg {
    Reg(number as u8)
}

pub fn vector(number: u32) -> VectorReg {
    VectorReg(number as u8 % 32)
}

/// Of the general registers of an instruction.
pub fn width(word: Word) -> u8 {
    if word.bit(31) { 8 } else { 4 }
}

/// The rest of the register is cleared.
pub fn write_vector(code: &mut MicroCode, number: u32, from: VectorReg, size: u8) {
    code.copy_vector(vector(number), from, 0..size);
    code.copy_vector(vector(number), VectorReg::ZERO, size..16);
}

pub fn write_scalar(code: &mut MicroCode, number: u32, value: Reg, width: u8) {
    let result = code.with_lane(VectorReg::ZERO, 0, value, width);
    write_vector(code, number, result, 16);
}

/// From N, Z, C and V, in the order in which they are encoded.
pub fn flag_bits(nzcv: u32) -> FlagBits {
    [OVERFLOW, CARRY, ZERO, SIGN]
        .into_iter()
        .enumerate()
        .filter(|(bit, _)| nzcv >> bit & 1 == 1)
        .map(|(_, flag)| flag)
        .sum()
}

pub fn condition(number: u32) -> FlagTest {
    let test = match number >> 1 {
        0 => const { FlagTest::any(ZERO) },
        1 => const { FlagTest::any(CARRY) },
        2 => const { FlagTest::any(SIGN) },
        3 => const { FlagTest::any(OVERFLOW) },
        4 => const { FlagTest::any(CARRY).negated().or(FlagTest::any(ZERO)).negated() },
        5 => FlagTest::LESS.negated(),
        6 => const { FlagTest::LESS.or(FlagTest::any(ZERO)).negated() },
        _ => return const { FlagTest::any(0).negated() },
    };
    if number & 1 == 1 { test.negated() } else { test }
}

/// The second register, extended as the instruction's `option` field says.
pub fn extended(word: Word, code: &mut MicroCode) -> Reg {
    match (source(word.rm()), 1 << word.bits(13, 2)) {
        (whole, 8) => whole,
        (low, width) if word.bit(15) => code.calculated(Calculation::ExtendSign, low, 8 * i64::from(width), 8),
        (low, width) => code.copied(low, width),
    }
}

/// Signing a pointer is left out, but one that the real thread has signed must lose its signature.
pub fn strip_signature(code: &mut MicroCode, to: Reg, pointer: Reg) {
    code.calculate(Calculation::And, to, pointer, (1 << 48) - 1, 8);
}
