//! Instructions on the general registers.

use iced_x86::{Mnemonic as M, OpKind};

use super::operands::{Lowering, RAX, RBP, RCX, RDI, RDX, RSI, STACK, ones, whole};
use crate::arch::interpret::micro::{
    ALL_FLAGS, CARRY, FlagBits, FlagTest, Location, MicroOp, OVERFLOW, PARITY, Reg, SIGN, VectorOp, ZERO,
};
use crate::arch::interpret::{Calculation as C, Term};

const IF_CARRY: FlagTest = FlagTest::any(CARRY);
const IF_ZERO: FlagTest = FlagTest::any(ZERO);

/// `None`, with nothing changed but temporaries, for an instruction that has no translation.
pub fn translate(it: &mut Lowering) -> Option<()> {
    let mnemonic = it.instruction.mnemonic();
    if it.instruction.is_string_instruction() {
        return string(it);
    }
    match mnemonic {
        M::Nop | M::Endbr64 => {}
        M::Vzeroupper => it.code.push_vector(VectorOp::ClearUppers),
        M::Mov | M::Movzx | M::Movnti => copy(it),
        M::Movsx | M::Movsxd => {
            let (value, bits) = (it.read(1), 8 * i64::from(it.width(1)));
            result(it, C::ExtendSign, value, bits);
        }
        M::Lea => {
            let to = it.target(0);
            it.compute_address(to, it.width(0));
            it.write(0, to);
        }
        M::Push if it.instruction.stack_pointer_increment() == -8 => {
            let value = it.term(0);
            it.push_value(value);
        }
        M::Pop if it.instruction.stack_pointer_increment() == 8 => {
            let to = it.target(0);
            it.pop_into(to, 8);
            it.write(0, to);
        }
        M::Leave => {
            it.code.assign(STACK, RBP, 8);
            it.pop_into(RBP, 8);
        }
        M::Add | M::Sub | M::Cmp | M::And | M::Test | M::Or | M::Xor | M::Inc | M::Dec | M::Neg => arithmetic(it),
        M::Not => {
            let value = it.read(0);
            result(it, C::Xor, value, -1);
        }
        M::Adc | M::Sbb => {
            let subtracts = mnemonic == M::Sbb;
            let [a, b] = if subtracts && it.are_same(0, 1) { [Reg::ZERO; 2] } else { [it.read(0), it.read(1)] };
            let (carry, to, width) = (it.code.selected(IF_CARRY, Reg::ONE, Reg::ZERO, 1), it.target(0), it.width(0));
            it.code.push(MicroOp::WithCarry { to, a, b, carry, subtracts, width });
            it.write(0, to);
        }
        M::Shl | M::Sal | M::Shr | M::Sar | M::Rol | M::Ror => shift(it),
        M::Shld | M::Shrd if it.width(0) >= 4 => double_shift(it),
        M::Shlx | M::Shrx | M::Sarx | M::Rorx => {
            let (value, count) = (it.read(1), shift_count(it, 2));
            result(it, shift_kind(mnemonic), value, count);
        }
        M::Imul | M::Mul | M::Mulx => multiply(it),
        M::Div | M::Idiv => divide(it),
        M::Cbw | M::Cwde | M::Cdqe => {
            let width: u8 = 2 << [M::Cbw, M::Cwde, M::Cdqe].iter().position(|&own| own == mnemonic)?;
            let value = it.code.calculated(C::ExtendSign, RAX, 4 * i64::from(width), width);
            it.write_low(RAX, value, width);
        }
        M::Cwd | M::Cdq | M::Cqo => {
            let width: u8 = 2 << [M::Cwd, M::Cdq, M::Cqo].iter().position(|&own| own == mnemonic)?;
            let value = it.code.calculated(C::ShiftRightSigned, RAX, 63, width);
            it.write_low(RDX, value, width);
        }
        M::Xchg | M::Xadd => exchange(it),
        M::Cmpxchg if it.is_memory(0) => compare_and_exchange(it),
        M::Bt | M::Bts | M::Btr | M::Btc => test_bit(it),
        M::Bsf | M::Bsr | M::Tzcnt | M::Lzcnt | M::Popcnt => count_bits(it),
        M::Bswap | M::Movbe => {
            let value = it.read(it.instruction.op_count() - 1);
            result(it, C::SwapBytes, value, 0);
        }
        M::Andn | M::Blsr | M::Blsi | M::Blsmsk | M::Bzhi => mask_bits(it),
        M::Pdep | M::Pext => {
            let (value, mask) = (it.read(1), it.read(2));
            result(it, if mnemonic == M::Pdep { C::Deposit } else { C::Extract }, value, mask);
        }
        M::Crc32 => {
            let (crc, data, width) = (it.read(0), it.read(1), it.width(1));
            it.code.update_crc(crc, crc, data, width);
        }
        M::Stc => it.code.flag_none(CARRY, Reg::ZERO, 0),
        M::Clc => it.code.flag_any(CARRY, Reg::ZERO, 0),
        _ => conditional(it)?,
    }
    Some(())
}

/// Calculates the first operand, and returns where its value is.
fn result(it: &mut Lowering, what: C, a: Reg, b: impl Into<Term>) -> Reg {
    let (to, width) = (it.target(0), it.width(0));
    it.code.calculate(what, to, a, b, width);
    it.write(0, to);
    to
}

/// As a logical operation with this result does.
fn set_flags(it: &mut Lowering, a: Reg, affects: FlagBits, defines: FlagBits) {
    it.code.push(MicroOp::Test { to: Reg::DISCARD, a, b: a, plus: 0, width: it.width(0), affects, defines });
}

fn copy(it: &mut Lowering) {
    let is_whole = it.register(0).size() >= 4;
    if is_whole && it.is_memory(1) {
        let (to, at, width) = (it.target(0), it.location(), it.width(1));
        it.code.push(MicroOp::Load { to, at, width });
    } else if is_whole {
        let width = it.width(if it.instruction.mnemonic() == M::Movzx { 1 } else { 0 });
        let (to, from) = (it.target(0), it.term(1));
        it.code.assign(to, from, width);
    } else {
        let from = it.read(1);
        let from = if it.instruction.mnemonic() == M::Movzx { it.code.copied(from, it.width(1)) } else { from };
        it.write(0, from);
    }
}

fn arithmetic(it: &mut Lowering) {
    let (mnemonic, width) = (it.instruction.mnemonic(), it.width(0));
    let (a, Term(b, plus), affects) = match mnemonic {
        M::Inc | M::Dec => (it.read(0), 1.into(), ALL_FLAGS & !CARRY),
        M::Neg => (Reg::ZERO, it.term(0), ALL_FLAGS),
        M::Sub | M::Xor if it.are_same(0, 1) => (Reg::ZERO, 0.into(), ALL_FLAGS),
        _ => (it.read(0), it.term(1), ALL_FLAGS),
    };
    let to = if matches!(mnemonic, M::Cmp | M::Test) { Reg::DISCARD } else { it.target(0) };
    it.code.push(match mnemonic {
        M::Add | M::Inc => MicroOp::Add { to, a, b, plus, width, affects },
        M::And | M::Test => MicroOp::Test { to, a, b, plus, width, affects, defines: affects },
        M::Or | M::Xor => MicroOp::Combine { to, a, b, plus, width, is_exclusive: mnemonic == M::Xor },
        _ => MicroOp::Subtract { to, a, b, plus, width, affects, invert: 0 },
    });
    if to != Reg::DISCARD {
        it.write(0, to);
    }
}

/// `setcc` and `cmovcc`.
fn conditional(it: &mut Lowering) -> Option<()> {
    let (test, width) = (it.condition()?, it.width(0));
    let [a, b] = match it.instruction.op_count() {
        1 => [Reg::ONE, Reg::ZERO],
        2 => [it.read(1), it.read(0)],
        _ => return None,
    };
    let to = it.target(0);
    it.code.push(MicroOp::Select { to, a, b, test, width });
    it.write(0, to);
    Some(())
}

fn shift_kind(mnemonic: M) -> C {
    match mnemonic {
        M::Shr | M::Shrx | M::Shrd => C::ShiftRight,
        M::Sar | M::Sarx => C::ShiftRightSigned,
        M::Rol | M::Ror | M::Rorx => C::RotateRight,
        _ => C::ShiftLeft,
    }
}

fn shift_count(it: &mut Lowering, operand: u32) -> Term {
    let mask = if it.width(0) == 8 { 63 } else { 31 };
    match it.term(operand) {
        Term(Reg::ZERO, count) => (count & mask).into(),
        Term(count, _) => it.code.calculated(C::And, count, mask, 1).into(),
    }
}

fn shift(it: &mut Lowering) {
    let (mnemonic, bits) = (it.instruction.mnemonic(), 8 * i64::from(it.width(0)));
    let (kind, value, mut count) = (shift_kind(mnemonic), it.read(0), shift_count(it, 1));
    if mnemonic == M::Rol {
        count = it.code.calculated(C::Subtract, Reg::ZERO, count, 1).into();
    }
    match count {
        Term(Reg::ZERO, count) if kind != C::RotateRight && (1..bits).contains(&count) => {
            it.code.flag_any(CARRY, value, 1 << if kind == C::ShiftLeft { bits - count } else { count - 1 });
            let shifted = result(it, kind, value, count);
            set_flags(it, shifted, ALL_FLAGS & !CARRY, ZERO | SIGN);
        }
        _ if kind == C::RotateRight => {
            result(it, kind, value, count);
            it.code.forget_flags(CARRY | OVERFLOW);
        }
        _ => {
            result(it, kind, value, count);
            it.code.forget_flags(ALL_FLAGS);
        }
    }
}

fn double_shift(it: &mut Lowering) {
    let (kind, width) = (shift_kind(it.instruction.mnemonic()), it.width(0));
    let (value, filling, count) = (it.read(0), it.read(1), shift_count(it, 2));
    let bits = it.code.copied(8 * i64::from(width), 1);
    let rest = it.code.calculated(C::Subtract, bits, count, 1);
    let filling =
        it.code.calculated(if kind == C::ShiftLeft { C::ShiftRight } else { C::ShiftLeft }, filling, rest, width);
    let shifted = it.code.calculated(kind, value, count, width);
    result(it, C::Or, shifted, filling);
    it.code.forget_flags(ALL_FLAGS);
}

fn multiply(it: &mut Lowering) {
    let (mnemonic, operands, width) = (it.instruction.mnemonic(), it.instruction.op_count(), it.width(0));
    let (a, b) = match operands {
        1 => (RAX, it.term(0)),
        _ if mnemonic == M::Mulx => (RDX, it.term(2)),
        _ => (it.read(operands - 2), it.term(operands - 1)),
    };
    let low = it.code.calculated(C::Multiply, a, b, width);
    let high =
        it.code.calculated(if mnemonic == M::Imul { C::MultiplyHighSigned } else { C::MultiplyHigh }, a, b, width);
    match operands {
        1 if width == 1 => write_both_bytes(it, low, high),
        1 => [(RAX, low), (RDX, high)].into_iter().for_each(|(to, from)| it.write_low(to, from, width)),
        _ if mnemonic == M::Mulx => return [(1, low), (0, high)].into_iter().for_each(|(to, from)| it.write(to, from)),
        _ => it.write(0, low),
    }
    let fitting = if mnemonic == M::Imul { it.code.calculated(C::ShiftRightSigned, low, 63, width) } else { Reg::ZERO };
    let excess = it.code.calculated(C::Xor, high, fitting, width);
    it.code.flag_any(CARRY | OVERFLOW, excess, u64::MAX);
    it.code.forget_flags(ZERO | SIGN | PARITY);
}

fn write_both_bytes(it: &mut Lowering, low: Reg, high: Reg) {
    for (from, shift) in [(low, 0), (high, 8)] {
        it.code.push(MicroOp::Insert { to: RAX, from, shift, bits: 8 });
    }
}

fn divide(it: &mut Lowering) {
    let (by, width, is_signed) = (it.read(0), it.width(0), it.instruction.mnemonic() == M::Idiv);
    let high = if width == 1 { it.code.calculated(C::ShiftRight, RAX, 8, 8) } else { RDX };
    let (quotient, remainder) = (it.code.temporary(), it.code.temporary());
    it.code.push(MicroOp::Divide { quotient, remainder, high, low: RAX, by, is_signed, width });
    if width == 1 {
        write_both_bytes(it, quotient, remainder);
    } else {
        it.write_low(RAX, quotient, width);
        it.write_low(RDX, remainder, width);
    }
    it.code.forget_flags(ALL_FLAGS);
}

fn exchange(it: &mut Lowering) {
    let width = it.width(0);
    let [old, new] = [0, 1].map(|operand| {
        let value = it.read(operand);
        it.code.copied(value, width)
    });
    if it.instruction.mnemonic() == M::Xadd {
        it.code.push(MicroOp::Add { to: new, a: old, b: new, plus: 0, width, affects: ALL_FLAGS });
    }
    // The register may be part of the address. If it is both operands, the first counts.
    let writes = if it.is_memory(0) { [(0, new), (1, old)] } else { [(1, old), (0, new)] };
    writes.into_iter().for_each(|(operand, value)| it.write(operand, value));
}

fn compare_and_exchange(it: &mut Lowering) {
    let (old, new, width) = (it.read(0), it.read(1), it.width(0));
    it.code.push(MicroOp::Subtract { to: Reg::DISCARD, a: RAX, b: old, plus: 0, width, affects: ALL_FLAGS, invert: 0 });
    let stored = it.code.selected(IF_ZERO, new, old, width);
    it.write(0, stored);
    match width {
        4 => it.code.push(MicroOp::Select { to: RAX, a: RAX, b: old, test: IF_ZERO, width: 8 }),
        _ => it.write_low(RAX, old, width),
    }
}

fn test_bit(it: &mut Lowering) {
    let (number, width) = (it.read(1), it.width(0));
    // A register can name a bit beyond the operand.
    let beyond = (it.is_memory(0) && it.instruction.op1_kind() == OpKind::Register).then(|| {
        let (Location { base, index, shift, offset }, start) = (it.location(), it.code.temporary());
        it.code.push(MicroOp::Sum { to: start, a: base, b: index, shift, plus: 0, width: 8 });
        let number = it.code.calculated(C::ExtendSign, number, 8 * i64::from(width), 8);
        let index = it.code.calculated(C::ShiftRightSigned, number, 3 + i64::from(width.ilog2()), 8);
        Location { base: start, index, shift: width.ilog2() as u8, offset }
    });
    let value = if let Some(at) = beyond { it.code.loaded(at, width) } else { it.read(0) };
    let number = it.code.calculated(C::And, number, 8 * i64::from(width) - 1, 1);
    let bit = it.code.calculated(C::ShiftLeft, Reg::ONE, number, width);
    let old = it.code.calculated(C::And, value, bit, width);
    it.code.flag_any(CARRY, old, u64::MAX);
    it.code.forget_flags(OVERFLOW | SIGN | PARITY);
    let change = match it.instruction.mnemonic() {
        M::Bts => C::Or,
        M::Btr => C::AndNot,
        M::Btc => C::Xor,
        _ => return,
    };
    let from = it.code.calculated(change, value, bit, width);
    match beyond {
        Some(at) => it.code.push(MicroOp::Store { from, at, width }),
        None => it.write(0, from),
    }
}

fn count_bits(it: &mut Lowering) {
    let (mnemonic, value, width) = (it.instruction.mnemonic(), it.read(1), it.width(0));
    let what = match mnemonic {
        M::Bsf | M::Tzcnt => C::TrailingZeros,
        M::Bsr | M::Lzcnt => C::LeadingZeros,
        _ => C::CountOnes,
    };
    let mut count = it.code.calculated(what, value, 0, width);
    match mnemonic {
        M::Popcnt => set_flags(it, count, ALL_FLAGS, ALL_FLAGS),
        M::Tzcnt | M::Lzcnt => {
            set_flags(it, count, ALL_FLAGS, ZERO);
            it.code.flag_none(CARRY, value, ones(width));
        }
        _ => {
            set_flags(it, value, ALL_FLAGS, ZERO);
            if mnemonic == M::Bsr {
                count = it.code.calculated(C::Xor, count, 8 * i64::from(width) - 1, width);
            }
            // With no bit set, the old value stays. What becomes of its upper half differs between processors.
            let old = if width == 4 { Reg::UNKNOWN } else { whole(it.register(0)) };
            count = it.code.selected(IF_ZERO, old, count, width);
        }
    }
    it.write(0, count);
}

fn mask_bits(it: &mut Lowering) {
    let (mnemonic, width) = (it.instruction.mnemonic(), it.width(0));
    let value = it.read(1);
    let value = it.code.copied(value, width);
    let (what, a, b) = match mnemonic {
        M::Andn => (C::AndNot, it.read(2), value.into()),
        M::Blsr => (C::And, value, Term(value, -1)),
        M::Blsmsk => (C::Xor, value, Term(value, -1)),
        M::Blsi => (C::AndNot, value, Term(value, -1)),
        _ => {
            let (count, all) = (it.read(2), it.code.copied(-1, width));
            let count = it.code.copied(count, 1);
            (C::AndNot, value, it.code.calculated(C::ShiftLeft, all, count, width).into())
        }
    };
    let masked = result(it, what, a, b);
    set_flags(it, masked, ALL_FLAGS, ALL_FLAGS);
    match mnemonic {
        M::Blsr | M::Blsmsk => it.code.flag_none(CARRY, value, u64::MAX),
        M::Blsi => it.code.flag_any(CARRY, value, u64::MAX),
        M::Bzhi => it.code.flag_none(CARRY, b.0, u64::MAX),
        _ => {}
    }
}

/// `movs` and `stos`.
fn string(it: &mut Lowering) -> Option<()> {
    let instruction = it.instruction;
    if instruction.op0_kind() != OpKind::MemoryESRDI || instruction.has_segment_prefix() {
        return None;
    }
    let (width, repeats) = (instruction.memory_size().size() as u8, instruction.has_rep_prefix());
    let size = it.code.calculated(C::Multiply, if repeats { RCX } else { Reg::ONE }, i64::from(width), 8);
    match instruction.mnemonic() {
        M::Movsb | M::Movsw | M::Movsd | M::Movsq => {
            it.code.push(MicroOp::CopyBytes { to: RDI, from: RSI, size, width });
            it.code.calculate(C::Add, RSI, RSI, size, 8);
        }
        M::Stosb | M::Stosw | M::Stosd | M::Stosq => {
            it.code.push(MicroOp::FillBytes { to: RDI, value: RAX, size, width })
        }
        _ => return None,
    }
    it.code.calculate(C::Add, RDI, RDI, size, 8);
    if repeats {
        it.code.assign(RCX, 0, 8);
    }
    Some(())
}
