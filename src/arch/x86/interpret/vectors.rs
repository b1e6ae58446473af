//! The vector instructions that compilers use in ordinary code, and C libraries in their string functions.

use iced_x86::{Mnemonic as M, RoundingControl};

use super::operands::{Lowering, whole};
use crate::arch::interpret::micro::{ALL_FLAGS, CARRY, Reg, VectorOp, VectorReg, ZERO};
use crate::arch::interpret::{Calculation as C, Pick};

/// What an instruction does, apart from the width of its lanes.
#[derive(Clone, Copy)]
enum VectorWork {
    Move,
    Lanewise(C),
    /// By a constant.
    Shift(C),
    /// Of the lower or the upper halves of each 16 bytes.
    Interleave {
        half: u8,
    },
    /// Into a mask, by a predicate that is an operand.
    Compare {
        greater: C,
    },
    /// Into a mask: whether two lanes have bits in common, or none.
    Overlap {
        if_none: bool,
    },
    Ternary,
    Broadcast,
    /// From lanes of so many bytes.
    Widen {
        from: u8,
    },
    InsertLane,
    ExtractLane,
    Signs,
}

fn work(mnemonic: M) -> Option<(VectorWork, u8)> {
    use VectorWork::*;
    Some(match mnemonic {
        M::Vmovdqu8 => (Move, 1),
        M::Vmovdqu16 => (Move, 2),
        M::Movaps | M::Vmovaps | M::Movups | M::Vmovups | M::Vmovdqa32 | M::Vmovdqu32 | M::Movntps => (Move, 4),
        M::Movapd | M::Vmovapd | M::Movupd | M::Vmovupd | M::Vmovdqa64 | M::Vmovdqu64 => (Move, 8),
        M::Movdqa | M::Vmovdqa | M::Movdqu | M::Vmovdqu | M::Lddqu | M::Movntdq | M::Vmovntdq => (Move, 8),
        M::Pand | M::Vpand | M::Vpandd | M::Andps | M::Vandps => (Lanewise(C::And), 4),
        M::Vpandq | M::Andpd | M::Vandpd => (Lanewise(C::And), 8),
        M::Pandn | M::Vpandn | M::Vpandnd | M::Andnps | M::Vandnps => (Lanewise(C::AndNot), 4),
        M::Vpandnq | M::Andnpd | M::Vandnpd => (Lanewise(C::AndNot), 8),
        M::Por | M::Vpor | M::Vpord | M::Orps | M::Vorps => (Lanewise(C::Or), 4),
        M::Vporq | M::Orpd | M::Vorpd => (Lanewise(C::Or), 8),
        M::Pxor | M::Vpxor | M::Vpxord | M::Xorps | M::Vxorps => (Lanewise(C::Xor), 4),
        M::Vpxorq | M::Xorpd | M::Vxorpd => (Lanewise(C::Xor), 8),
        M::Paddb | M::Vpaddb => (Lanewise(C::Add), 1),
        M::Paddw | M::Vpaddw => (Lanewise(C::Add), 2),
        M::Paddd | M::Vpaddd => (Lanewise(C::Add), 4),
        M::Paddq | M::Vpaddq => (Lanewise(C::Add), 8),
        M::Psubb | M::Vpsubb => (Lanewise(C::Subtract), 1),
        M::Psubw | M::Vpsubw => (Lanewise(C::Subtract), 2),
        M::Psubd | M::Vpsubd => (Lanewise(C::Subtract), 4),
        M::Psubq | M::Vpsubq => (Lanewise(C::Subtract), 8),
        M::Paddusb | M::Vpaddusb => (Lanewise(C::AddSaturating), 1),
        M::Psubusb | M::Vpsubusb => (Lanewise(C::SubtractSaturating), 1),
        M::Pmullw | M::Vpmullw => (Lanewise(C::Multiply), 2),
        M::Pmulld | M::Vpmulld => (Lanewise(C::Multiply), 4),
        M::Pmuludq | M::Vpmuludq => (Lanewise(C::MultiplyHalves), 8),
        M::Pcmpeqb | M::Vpcmpeqb => (Lanewise(C::Equal), 1),
        M::Pcmpeqw | M::Vpcmpeqw => (Lanewise(C::Equal), 2),
        M::Pcmpeqd | M::Vpcmpeqd => (Lanewise(C::Equal), 4),
        M::Pcmpeqq | M::Vpcmpeqq => (Lanewise(C::Equal), 8),
        M::Pcmpgtb | M::Vpcmpgtb => (Lanewise(C::GreaterSigned), 1),
        M::Pcmpgtw | M::Vpcmpgtw => (Lanewise(C::GreaterSigned), 2),
        M::Pcmpgtd | M::Vpcmpgtd => (Lanewise(C::GreaterSigned), 4),
        M::Pcmpgtq | M::Vpcmpgtq => (Lanewise(C::GreaterSigned), 8),
        M::Pminub | M::Vpminub => (Lanewise(C::Minimum), 1),
        M::Pminud | M::Vpminud => (Lanewise(C::Minimum), 4),
        M::Pmaxub | M::Vpmaxub => (Lanewise(C::Maximum), 1),
        M::Pmaxud | M::Vpmaxud => (Lanewise(C::Maximum), 4),
        M::Pminsd | M::Vpminsd => (Lanewise(C::MinimumSigned), 4),
        M::Pmaxsd | M::Vpmaxsd => (Lanewise(C::MaximumSigned), 4),
        M::Addps | M::Vaddps => (Lanewise(C::FloatAdd), 4),
        M::Addpd | M::Vaddpd => (Lanewise(C::FloatAdd), 8),
        M::Subps | M::Vsubps => (Lanewise(C::FloatSubtract), 4),
        M::Subpd | M::Vsubpd => (Lanewise(C::FloatSubtract), 8),
        M::Mulps | M::Vmulps => (Lanewise(C::FloatMultiply), 4),
        M::Mulpd | M::Vmulpd => (Lanewise(C::FloatMultiply), 8),
        M::Divps | M::Vdivps => (Lanewise(C::FloatDivide), 4),
        M::Divpd | M::Vdivpd => (Lanewise(C::FloatDivide), 8),
        M::Psllw | M::Vpsllw => (Shift(C::ShiftLeft), 2),
        M::Pslld | M::Vpslld => (Shift(C::ShiftLeft), 4),
        M::Psllq | M::Vpsllq => (Shift(C::ShiftLeft), 8),
        M::Psrlw | M::Vpsrlw => (Shift(C::ShiftRight), 2),
        M::Psrld | M::Vpsrld => (Shift(C::ShiftRight), 4),
        M::Psrlq | M::Vpsrlq => (Shift(C::ShiftRight), 8),
        M::Psraw | M::Vpsraw => (Shift(C::ShiftRightSigned), 2),
        M::Psrad | M::Vpsrad => (Shift(C::ShiftRightSigned), 4),
        M::Punpcklbw | M::Vpunpcklbw => (Interleave { half: 0 }, 1),
        M::Punpcklwd | M::Vpunpcklwd => (Interleave { half: 0 }, 2),
        M::Punpckldq | M::Vpunpckldq | M::Unpcklps | M::Vunpcklps => (Interleave { half: 0 }, 4),
        M::Punpcklqdq | M::Vpunpcklqdq | M::Unpcklpd | M::Vunpcklpd | M::Movlhps | M::Vmovlhps => {
            (Interleave { half: 0 }, 8)
        }
        M::Punpckhbw | M::Vpunpckhbw => (Interleave { half: 1 }, 1),
        M::Punpckhwd | M::Vpunpckhwd => (Interleave { half: 1 }, 2),
        M::Punpckhdq | M::Vpunpckhdq | M::Unpckhps | M::Vunpckhps => (Interleave { half: 1 }, 4),
        M::Punpckhqdq | M::Vpunpckhqdq | M::Unpckhpd | M::Vunpckhpd => (Interleave { half: 1 }, 8),
        M::Vpcmpb => (Compare { greater: C::GreaterSigned }, 1),
        M::Vpcmpd => (Compare { greater: C::GreaterSigned }, 4),
        M::Vpcmpq => (Compare { greater: C::GreaterSigned }, 8),
        M::Vpcmpub => (Compare { greater: C::Greater }, 1),
        M::Vpcmpud => (Compare { greater: C::Greater }, 4),
        M::Vpcmpuq => (Compare { greater: C::Greater }, 8),
        M::Vptestmb => (Overlap { if_none: false }, 1),
        M::Vptestmd => (Overlap { if_none: false }, 4),
        M::Vptestnmb => (Overlap { if_none: true }, 1),
        M::Vptestnmd => (Overlap { if_none: true }, 4),
        M::Vpternlogd => (Ternary, 4),
        M::Vpternlogq => (Ternary, 8),
        M::Vpbroadcastb => (Broadcast, 1),
        M::Vpbroadcastw => (Broadcast, 2),
        M::Vpbroadcastd | M::Vbroadcastss => (Broadcast, 4),
        M::Vpbroadcastq | M::Vbroadcastsd => (Broadcast, 8),
        M::Pmovzxbw | M::Vpmovzxbw => (Widen { from: 1 }, 2),
        M::Pmovzxbd | M::Vpmovzxbd => (Widen { from: 1 }, 4),
        M::Pmovzxwd | M::Vpmovzxwd => (Widen { from: 2 }, 4),
        M::Pmovzxdq | M::Vpmovzxdq => (Widen { from: 4 }, 8),
        M::Pinsrb | M::Vpinsrb => (InsertLane, 1),
        M::Pinsrw | M::Vpinsrw => (InsertLane, 2),
        M::Pinsrd | M::Vpinsrd => (InsertLane, 4),
        M::Pinsrq | M::Vpinsrq => (InsertLane, 8),
        M::Pextrb | M::Vpextrb => (ExtractLane, 1),
        M::Pextrw | M::Vpextrw => (ExtractLane, 2),
        M::Pextrd | M::Vpextrd => (ExtractLane, 4),
        M::Pextrq | M::Vpextrq => (ExtractLane, 8),
        M::Pmovmskb | M::Vpmovmskb | M::Vpmovb2m => (Signs, 1),
        M::Movmskps | M::Vmovmskps => (Signs, 4),
        M::Movmskpd | M::Vmovmskpd => (Signs, 8),
        _ => return None,
    })
}

/// `None`, with nothing changed but temporaries, for an instruction that has no translation.
pub fn translate(it: &mut Lowering) -> Option<()> {
    if it.instruction.rounding_control() != RoundingControl::None {
        return None;
    }
    let Some((work, lane)) = work(it.instruction.mnemonic()) else { return move_part(it).or_else(|| shuffle(it)) };
    let (first, size) = (it.first_source(), it.size());
    let result = match work {
        VectorWork::Move => it.vector(1),
        VectorWork::Lanewise(what) => {
            let is_constant = it.are_same(first, first + 1) && matches!(what, C::Xor | C::Subtract | C::Equal);
            let [a, b] = if is_constant { [VectorReg::ZERO; 2] } else { it.sources() };
            it.code.lanewise(what, if what == C::AndNot { [b, a] } else { [a, b] }, lane, size)
        }
        VectorWork::Shift(what) => {
            let count = it.constant(first + 1)?;
            let operands = [it.vector(first), it.code.spread(count, lane, size)];
            it.code.lanewise(what, operands, lane, size)
        }
        VectorWork::Interleave { half } => {
            let (sources, count) = (it.sources(), 16 / lane);
            let source = |index: u8| index / count * count + half * count / 2 + index % count / 2;
            it.code.permuted(sources, lane, size, |index| {
                [Pick::First, Pick::Second][usize::from(index % 2)](source(index))
            })
        }
        VectorWork::Compare { greater } => {
            let (predicate, [a, b]) = (it.constant(3)? & 7, it.sources());
            let (what, operands) =
                *[(C::Equal, [a, b]), (greater, [b, a]), (greater, [a, b])].get(predicate as usize % 4)?;
            let holds = it.code.lanewise(what, operands, lane, size);
            return write_mask(it, holds, lane, (predicate >= 4) != (predicate % 4 == 2));
        }
        VectorWork::Overlap { if_none } => {
            let sources = it.sources();
            let common = it.code.lanewise(C::And, sources, lane, size);
            let is_none = it.code.lanewise(C::Equal, [common, VectorReg::ZERO], lane, size);
            return write_mask(it, is_none, lane, !if_none);
        }
        VectorWork::Ternary => ternary(it)?,
        VectorWork::Broadcast => {
            let value = it.scalar(1, lane);
            it.code.spread(value, lane, size)
        }
        VectorWork::Widen { from } => {
            let (source, factor) = (it.vector(1), lane / from);
            it.code.permuted([source; 2], from, size, |index| {
                if index % factor == 0 { Pick::First(index / factor) } else { Pick::Zero }
            })
        }
        VectorWork::InsertLane => {
            let (index, value) = (it.constant(first + 2)? as u8 % (16 / lane), it.read(first + 1));
            it.write_lane(index * lane, value, lane);
            return Some(());
        }
        VectorWork::ExtractLane | VectorWork::Signs => {
            let source = it.vector(1);
            let value = match work {
                VectorWork::Signs => it.code.signs(source, lane, size),
                _ => it.code.lane(source, it.constant(2)? as u8 % (16 / lane) * lane, lane),
            };
            it.write(0, value);
            return Some(());
        }
    };
    if it.register(0).is_k() {
        return write_mask(it, result, lane, false);
    }
    it.write_vector(result, lane);
    Some(())
}

fn write_mask(it: &mut Lowering, holds: VectorReg, lane: u8, is_negated: bool) -> Option<()> {
    let (size, mask) = (it.size(), Some(it.instruction.op_mask()).filter(|mask| mask.is_k()).map(whole));
    let from = if is_negated { it.code.lanewise(C::Equal, [holds, VectorReg::ZERO], lane, size) } else { holds };
    it.code.push_vector(VectorOp::Signs { to: whole(it.register(0)), mask, from, lane, size });
    Some(())
}

/// Any function of three bits is an exclusive or of products of them.
fn ternary(it: &mut Lowering) -> Option<VectorReg> {
    let (table, size) = (it.constant(3)?, it.size());
    let (inputs, all) = ([2, 1, 0].map(|operand| it.vector(operand)), it.code.spread(-1, 8, size));
    let [sum, product] = [(); 2].map(|()| it.code.vector_temporary());
    it.code.copy_vector(sum, VectorReg::ZERO, 0..size);
    let is_needed = |&factors: &i64| (0..8).filter(|row| row & !factors == 0 && table >> row & 1 == 1).count() % 2 == 1;
    for factors in (0..8).filter(is_needed) {
        it.code.copy_vector(product, all, 0..size);
        for (_, b) in inputs.into_iter().enumerate().filter(|(bit, _)| factors >> bit & 1 == 1) {
            it.code.push_vector(VectorOp::Calculate { what: C::And, to: product, a: product, b, lane: 8, size });
        }
        it.code.push_vector(VectorOp::Calculate { what: C::Xor, to: sum, a: sum, b: product, lane: 8, size });
    }
    Some(sum)
}

/// Instructions on a part of a vector, and `ptest`.
fn move_part(it: &mut Lowering) -> Option<()> {
    let (mnemonic, first) = (it.instruction.mnemonic(), it.first_source());
    match mnemonic {
        M::Movd | M::Vmovd | M::Movq | M::Vmovq => {
            let width = if matches!(mnemonic, M::Movd | M::Vmovd) { 4 } else { 8 };
            let value = it.scalar(1, width);
            if it.register(0).is_vector_register() {
                let result = it.code.with_lane(VectorReg::ZERO, 0, value, width);
                it.write_vector(result, 16);
            } else {
                it.write(0, value);
            }
        }
        M::Movlps | M::Vmovlps | M::Movlpd | M::Vmovlpd | M::Movhps | M::Vmovhps | M::Movhpd | M::Vmovhpd => {
            let offset = if matches!(mnemonic, M::Movhps | M::Vmovhps | M::Movhpd | M::Vmovhpd) { 8 } else { 0 };
            if it.is_memory(0) {
                let source = it.vector(1);
                let value = it.code.lane(source, offset, 8);
                it.write(0, value);
            } else {
                let value = it.read(first + 1);
                it.write_lane(offset, value, 8);
            }
        }
        M::Ptest | M::Vptest => {
            let (a, b, size) = (it.vector(0), it.vector(1), it.size());
            it.code.flag_any(ALL_FLAGS, Reg::ZERO, 0);
            for (flag, what) in [(ZERO, C::And), (CARRY, C::AndNot)] {
                let bits = it.code.lanewise(what, [b, a], 8, size);
                let is_any = it.code.lanewise(C::Greater, [bits, VectorReg::ZERO], 8, size);
                let any = it.code.signs(is_any, 8, size);
                it.code.flag_none(flag, any, u64::MAX);
            }
        }
        _ => return None,
    }
    Some(())
}

fn shuffle(it: &mut Lowering) -> Option<()> {
    use Pick::{First, Second, Zero};
    let (mnemonic, first, size) = (it.instruction.mnemonic(), it.first_source(), it.size());
    let control = it.constant(it.instruction.op_count() - 1).unwrap_or(0) as u8;
    let quarter = |index: u8| index & !3 | control >> (2 * (index % 4)) & 3;
    // The operands, the width of the lanes that are picked, and where each comes from.
    let (both, only) = ([first, first + 1], [1, 1]);
    let (operands, lane, pick): (_, _, &dyn Fn(u8) -> Pick) = match mnemonic {
        M::Pshufb | M::Vpshufb => {
            let ([table, indexes], to) = (it.sources(), it.code.vector_temporary());
            it.code.push_vector(VectorOp::Lookup { to, table, indexes, size });
            it.write_vector(to, 1);
            return Some(());
        }
        M::Pshufd | M::Vpshufd => (only, 4, &|at| First(quarter(at))),
        M::Pshuflw | M::Vpshuflw => (only, 2, &|at| First(if at % 8 < 4 { quarter(at) } else { at })),
        M::Pshufhw | M::Vpshufhw => (only, 2, &|at| First(if at % 8 < 4 { at } else { quarter(at) })),
        M::Vpermq if it.constant(2).is_some() => (only, 8, &|at| First(quarter(at))),
        M::Movddup | M::Vmovddup => (only, 8, &|at| First(at & !1)),
        M::Movhlps | M::Vmovhlps => (both, 8, &|at| if at == 0 { Second(1) } else { First(1) }),
        M::Shufps | M::Vshufps => (both, 4, &|at| if at % 4 < 2 { First(quarter(at)) } else { Second(quarter(at)) }),
        M::Shufpd | M::Vshufpd => (both, 8, &|at| [First, Second][usize::from(at % 2)](at & !1 | control >> at & 1)),
        M::Pblendw | M::Vpblendw => (both, 2, &|at| if control >> (at % 8) & 1 == 0 { First(at) } else { Second(at) }),
        M::Vpblendd | M::Blendps | M::Vblendps => {
            (both, 4, &|at| if control >> at & 1 == 0 { First(at) } else { Second(at) })
        }
        M::Pslldq | M::Vpslldq => ([first; 2], 1, &|at| if at % 16 >= control { First(at - control) } else { Zero }),
        M::Psrldq | M::Vpsrldq => {
            ([first; 2], 1, &|at| if control < 16 - at % 16 { First(at + control) } else { Zero })
        }
        M::Palignr | M::Vpalignr => (both, 1, &|at| match (at % 16).saturating_add(control) {
            ..16 => Second(at + control),
            16..32 => First(at + control - 16),
            _ => Zero,
        }),
        M::Vinserti128 | M::Vinsertf128 => (both, 16, &|at| if at == control % 2 { Second(0) } else { First(at) }),
        M::Vextracti128 | M::Vextractf128 => (only, 16, &|_| First(control % 2)),
        _ => return None,
    };
    let sources = operands.map(|operand| it.vector(operand));
    let result = it.code.permuted(sources, lane, size, pick);
    it.write_vector(result, lane);
    Some(())
}
