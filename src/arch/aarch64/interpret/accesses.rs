//! Loads, stores and atomic updates. With no other thread, an exclusive store always succeeds.

use super::operands::{destination, extended, or_stack, source, vector, write_vector};
use crate::address::NewAddr;
use crate::arch::aarch64::word::{STACK, Word};
use crate::arch::interpret::micro::{Location, MicroOp, Reg, VectorOp};
use crate::arch::interpret::{Calculation as C, MicroCode, Term};

/// What happens to one register.
#[derive(Clone, Copy)]
enum Movement {
    Store,
    Load,
    /// Into a register of this width.
    LoadSigned(u8),
    StoreVector,
    LoadVector,
    Prefetch,
}

fn transfer(code: &mut MicroCode, movement: Movement, number: u32, at: Location, size: u8) {
    match movement {
        Movement::Store => code.push(MicroOp::Store { from: source(number), at, width: size }),
        Movement::Load => code.push(MicroOp::Load { to: destination(number), at, width: size }),
        Movement::LoadSigned(width) => {
            let value = code.loaded(at, size);
            code.calculate(C::ExtendSign, destination(number), value, 8 * i64::from(size), width);
        }
        Movement::StoreVector => code.push_vector(VectorOp::Store { from: vector(number), at, size }),
        Movement::LoadVector => {
            code.push_vector(VectorOp::Load { to: vector(number), at, size });
            write_vector(code, number, vector(number), size);
        }
        Movement::Prefetch => {}
    }
}

pub fn translate(word: Word, target: NewAddr, code: &mut MicroCode) -> Option<()> {
    match word {
        _ if word.is_literal_load() => {
            let (movement, size) = match (word.bit(26), word.bits(30, 2)) {
                (true, size) => (Movement::LoadVector, 4 << size),
                (false, size @ ..2) => (Movement::Load, 4 << size),
                (false, 2) => (Movement::LoadSigned(8), 4),
                (false, _) => (Movement::Prefetch, 0),
            };
            let at = code.location(target);
            transfer(code, movement, word.rd(), at, size);
            Some(())
        }
        _ if word.is(0x3a00_0000, 0x2800_0000) => pair(word, code),
        _ if word.is(0x3f20_0c00, 0x3820_0000) => update(word, code),
        _ if word.is(0x3a00_0000, 0x3800_0000) || word.is(0x3f20_0c00, 0x1900_0000) => single(word, code),
        _ if word.is(0x3f00_0000, 0x0800_0000) => ordered(word, code),
        _ if word.is(0xbe00_0000, 0x0c00_0000) => structure(word, code),
        _ => None,
    }
}

fn single(word: Word, code: &mut MicroCode) -> Option<()> {
    let (mut scale, base) = (word.bits(30, 2) as u8, or_stack(word.rn()));
    let movement = match (word.bit(26), word.bits(22, 2), scale) {
        (true, kind, _) => {
            scale = Some(scale + 4 * (kind >> 1) as u8).filter(|&scale| scale <= 4)?;
            if kind & 1 == 1 { Movement::LoadVector } else { Movement::StoreVector }
        }
        (false, 0, _) => Movement::Store,
        (false, 1, _) => Movement::Load,
        (false, 2, 3) => Movement::Prefetch,
        (false, 2, _) => Movement::LoadSigned(8),
        (false, ..) => Movement::LoadSigned(4),
    };
    let (offset, mut step) = ((word.0 << 11) as i32 >> 23, 0);
    let at = match (word.unsigned_offset(), word.bit(21), word.bits(10, 2)) {
        (Some(offset), ..) => Location::at(base, offset as i32),
        (None, true, 2) => {
            Location { base, index: extended(word, code), shift: scale * word.bits(12, 1) as u8, offset: 0 }
        }
        (None, true, _) => return None,
        (None, false, 0 | 2) => Location::at(base, offset),
        (None, false, indexing) => {
            step = offset;
            Location::at(base, if indexing == 3 { offset } else { 0 })
        }
    };
    transfer(code, movement, word.rd(), at, 1 << scale);
    if step != 0 {
        code.assign(base, Term(base, step.into()), 8);
    }
    Some(())
}

fn pair(word: Word, code: &mut MicroCode) -> Option<()> {
    let (movement, size): (_, u8) = match (word.bit(26), word.bit(22), word.bits(30, 2)) {
        (_, _, 3) | (false, false, 1) => return None,
        (true, true, size) => (Movement::LoadVector, 4 << size),
        (true, false, size) => (Movement::StoreVector, 4 << size),
        (false, true, 1) => (Movement::LoadSigned(8), 4),
        (false, true, size) => (Movement::Load, 4 << (size / 2)),
        (false, false, size) => (Movement::Store, 4 << (size / 2)),
    };
    let (base, offset) = (or_stack(word.rn()), ((word.0 << 10) as i32 >> 25) * i32::from(size));
    let start = if word.bits(23, 2) == 1 { 0 } else { offset };
    // The first register may be the base.
    let old_base = if word.rd() == word.rn() { code.copied(base, 8) } else { base };
    transfer(code, movement, word.rd(), Location::at(old_base, start), size);
    transfer(code, movement, word.ra(), Location::at(old_base, start + i32::from(size)), size);
    if word.bit(23) {
        code.assign(base, Term(base, offset.into()), 8);
    }
    Some(())
}

/// Exclusive and ordered accesses of one register, and `cas`.
fn ordered(word: Word, code: &mut MicroCode) -> Option<()> {
    let (at, width) = (Location::at(or_stack(word.rn()), 0), 1 << word.bits(30, 2));
    match (word.bit(23), word.bit(21)) {
        (false, true) => return None,
        (true, true) => {
            let old = code.loaded(at, width);
            let is_expected = code.calculated(C::Equal, old, source(word.rm()), width);
            let difference = code.calculated(C::Xor, old, source(word.rd()), width);
            let change = code.calculated(C::And, difference, is_expected, width);
            let from = code.calculated(C::Xor, old, change, width);
            code.push(MicroOp::Store { from, at, width });
            code.assign(destination(word.rm()), old, width);
        }
        _ if word.bit(22) => transfer(code, Movement::Load, word.rd(), at, width),
        (is_plain, _) => {
            transfer(code, Movement::Store, word.rd(), at, width);
            code.assign(if is_plain { Reg::DISCARD } else { destination(word.rm()) }, 0, 4);
        }
    }
    Some(())
}

/// `ldadd` and its kin, `swp` and `ldapr`.
fn update(word: Word, code: &mut MicroCode) -> Option<()> {
    const UPDATES: [C; 8] =
        [C::Add, C::AndNot, C::Xor, C::Or, C::MaximumSigned, C::MinimumSigned, C::Maximum, C::Minimum];
    let (at, width, operand) = (Location::at(or_stack(word.rn()), 0), 1 << word.bits(30, 2), source(word.rm()));
    let old = code.loaded(at, width);
    let from = match word.bits(12, 4) {
        kind @ ..8 => code.calculated(UPDATES[kind as usize], old, operand, width),
        8 => operand,
        12 => old,
        _ => return None,
    };
    code.push(MicroOp::Store { from, at, width });
    code.assign(destination(word.rd()), old, width);
    Some(())
}

/// `ld1`, `st1` and `ld1r`.
fn structure(word: Word, code: &mut MicroCode) -> Option<()> {
    let (base, size, is_load) = (or_stack(word.rn()), if word.bit(30) { 16 } else { 8 }, word.bit(22));
    let (at, register) = (Location::at(base, 0), vector(word.rd()));
    let moved = match (word.bit(24), word.bits(12, 4)) {
        (false, kind) => {
            let count = 1 + [0b0111, 0b1010, 0b0110, 0b0010].iter().position(|&own| own == kind)? as u8;
            let movement = if is_load { Movement::LoadVector } else { Movement::StoreVector };
            for index in 0..count {
                transfer(code, movement, word.rd() + u32::from(index), Location::at(base, (index * size).into()), size);
            }
            count * size
        }
        _ if word.bit(21) || word.bit(13) => return None,
        (true, 0b1100) => {
            let lane = 1 << word.bits(10, 2);
            let value = code.loaded(at, lane);
            let spread = code.spread(value, lane, size);
            write_vector(code, word.rd(), spread, size);
            lane
        }
        (true, kind) => {
            let width = if kind >> 2 == 2 && word.bit(10) { 8 } else { 1 << (kind >> 2) };
            let offset = (word.bits(30, 1) << 3 | word.bits(10, 3)) as u8 & !(width - 1);
            if is_load {
                let from = code.loaded(at, width);
                code.push_vector(VectorOp::Put { to: register, offset, from, width });
            } else {
                let from = code.lane(register, offset, width);
                code.push(MicroOp::Store { from, at, width });
            }
            width
        }
    };
    if word.bit(23) {
        let step = if word.rm() == STACK { i64::from(moved).into() } else { Term::from(source(word.rm())) };
        code.calculate(C::Add, base, base, step, 8);
    }
    Some(())
}
