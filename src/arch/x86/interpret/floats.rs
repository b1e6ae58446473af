//! Instructions on single floats, from SSE to AVX-512.

use iced_x86::{Mnemonic as M, Register, RoundingControl};

use super::operands::Lowering;
use crate::arch::interpret::Calculation as C;
use crate::arch::interpret::micro::{CARRY, MicroOp, PARITY, Reg, VectorReg, ZERO};

/// Of the moves, comparisons and conversions, those that read doubles.
const ON_DOUBLES: [M; 12] = [
    M::Movsd,
    M::Vmovsd,
    M::Comisd,
    M::Vcomisd,
    M::Ucomisd,
    M::Vucomisd,
    M::Cmpsd,
    M::Vcmpsd,
    M::Cvttsd2si,
    M::Vcvttsd2si,
    M::Cvtsd2ss,
    M::Vcvtsd2ss,
];

/// Each for singles and for doubles, in the old encoding and the new.
const CALCULATIONS: [(C, [M; 4]); 7] = [
    (C::FloatAdd, [M::Addss, M::Vaddss, M::Addsd, M::Vaddsd]),
    (C::FloatSubtract, [M::Subss, M::Vsubss, M::Subsd, M::Vsubsd]),
    (C::FloatMultiply, [M::Mulss, M::Vmulss, M::Mulsd, M::Vmulsd]),
    (C::FloatDivide, [M::Divss, M::Vdivss, M::Divsd, M::Vdivsd]),
    (C::FloatRoot, [M::Sqrtss, M::Vsqrtss, M::Sqrtsd, M::Vsqrtsd]),
    (C::FloatMinimum, [M::Minss, M::Vminss, M::Minsd, M::Vminsd]),
    (C::FloatMaximum, [M::Maxss, M::Vmaxss, M::Maxsd, M::Vmaxsd]),
];

/// Each with whether it negates the product and the addend, in its three orders of operands, for singles and doubles.
const FUSED: [([bool; 2], [M; 6]); 4] = [
    ([false, false], [M::Vfmadd132ss, M::Vfmadd213ss, M::Vfmadd231ss, M::Vfmadd132sd, M::Vfmadd213sd, M::Vfmadd231sd]),
    ([false, true], [M::Vfmsub132ss, M::Vfmsub213ss, M::Vfmsub231ss, M::Vfmsub132sd, M::Vfmsub213sd, M::Vfmsub231sd]),
    (
        [true, false],
        [M::Vfnmadd132ss, M::Vfnmadd213ss, M::Vfnmadd231ss, M::Vfnmadd132sd, M::Vfnmadd213sd, M::Vfnmadd231sd],
    ),
    (
        [true, true],
        [M::Vfnmsub132ss, M::Vfnmsub213ss, M::Vfnmsub231ss, M::Vfnmsub132sd, M::Vfnmsub213sd, M::Vfnmsub231sd],
    ),
];

pub fn translate(it: &mut Lowering) -> Option<()> {
    let instruction = it.instruction;
    if instruction.op_mask() != Register::None || instruction.rounding_control() != RoundingControl::None {
        return None;
    }
    let (mnemonic, first) = (instruction.mnemonic(), it.first_source());
    let width = if ON_DOUBLES.contains(&mnemonic) { 8 } else { 4 };
    match mnemonic {
        M::Movss | M::Vmovss | M::Movsd | M::Vmovsd if it.is_memory(0) => {
            let value = it.scalar(1, width);
            it.write(0, value);
        }
        M::Movss | M::Vmovss | M::Movsd | M::Vmovsd if it.is_memory(1) => {
            let value = it.read(1);
            let result = it.code.with_lane(VectorReg::ZERO, 0, value, width);
            it.write_vector(result, 16);
        }
        M::Movss | M::Vmovss | M::Movsd | M::Vmovsd => {
            let value = it.scalar(first + 1, width);
            it.write_lane(0, value, width);
        }
        M::Comiss | M::Vcomiss | M::Ucomiss | M::Vucomiss | M::Comisd | M::Vcomisd | M::Ucomisd | M::Vucomisd => {
            let (a, b) = (it.scalar(0, width), it.scalar(1, width));
            it.code.push(MicroOp::CompareFloats { a, b, outcomes: [CARRY, ZERO, 0, CARRY | ZERO | PARITY], width });
        }
        M::Cmpss | M::Vcmpss | M::Cmpsd | M::Vcmpsd if !it.register(0).is_k() => {
            let predicate = it.constant(first + 2).filter(|&predicate| predicate < 8)? as usize;
            let what = *[C::FloatEqual, C::FloatLess, C::FloatLessOrEqual].get(predicate % 4)?;
            let (a, b) = (it.scalar(first, width), it.scalar(first + 1, width));
            let holds = it.code.calculated(what, a, b, width);
            let value = it.code.calculated(C::Xor, holds, if predicate < 4 { 0 } else { -1 }, width);
            it.write_lane(0, value, width);
        }
        M::Cvtsi2ss | M::Vcvtsi2ss | M::Cvtsi2sd | M::Vcvtsi2sd => {
            let width = if matches!(mnemonic, M::Cvtsi2ss | M::Vcvtsi2ss) { 4 } else { 8 };
            let (integer, bits) = (it.read(first + 1), 8 * i64::from(it.width(first + 1)));
            let integer = it.code.calculated(C::ExtendSign, integer, bits, 8);
            let value = it.code.calculated(C::SignedToFloat, integer, i64::from(width), 8);
            it.write_lane(0, value, width);
        }
        M::Cvttss2si | M::Vcvttss2si | M::Cvttsd2si | M::Vcvttsd2si => {
            let value = it.scalar(1, width);
            let double = if width == 4 { it.code.calculated(C::SingleToDouble, value, 8, 8) } else { value };
            let integer = it.code.calculated(C::DoubleToSigned, double, i64::from(it.width(0)), 8);
            it.write(0, integer);
        }
        M::Cvtss2sd | M::Vcvtss2sd | M::Cvtsd2ss | M::Vcvtsd2ss => {
            let value = it.scalar(first + 1, width);
            let (what, width) = if width == 4 { (C::SingleToDouble, 8) } else { (C::DoubleToSingle, 4) };
            let value = it.code.calculated(what, value, i64::from(width), 8);
            it.write_lane(0, value, width);
        }
        _ => calculate(it).or_else(|| multiply_add(it))?,
    }
    Some(())
}

/// The row of the instruction in a table, and its place there.
fn find<T: Copy, const N: usize>(it: &Lowering, table: &[(T, [M; N])]) -> Option<(T, usize)> {
    table
        .iter()
        .find_map(|(row, names)| Some((*row, names.iter().position(|&name| name == it.instruction.mnemonic())?)))
}

fn calculate(it: &mut Lowering) -> Option<()> {
    let ((what, place), first) = (find(it, &CALCULATIONS)?, it.first_source());
    let width = [4, 8][place / 2];
    let b = it.scalar(first + 1, width);
    let a = if what == C::FloatRoot { b } else { it.scalar(first, width) };
    let value = it.code.calculated(what, a, b, width);
    it.write_lane(0, value, width);
    Some(())
}

fn multiply_add(it: &mut Lowering) -> Option<()> {
    let ([negates_product, negates_addend], place) = find(it, &FUSED)?;
    let width = [4, 8][place / 3];
    let [a, b, c] = [[0, 2, 1], [1, 0, 2], [1, 2, 0]][place % 3].map(|operand| it.scalar(operand, width));
    let mut with_sign =
        |value: Reg, negates: bool| it.code.calculated(C::Xor, value, i64::from(negates) << (8 * width - 1), width);
    let (a, c, to) = (with_sign(a, negates_product), with_sign(c, negates_addend), it.code.temporary());
    it.code.push(MicroOp::MultiplyAdd { to, a, b, c, width });
    let rest = it.vector(0);
    let result = it.code.with_lane(rest, 0, to, width);
    it.write_vector(result, 16);
    Some(())
}
