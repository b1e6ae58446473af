//! Instructions on the mask registers of AVX-512.

use iced_x86::Mnemonic as M;

use super::operands::{Lowering, ones};
use crate::arch::interpret::Calculation as C;
use crate::arch::interpret::micro::{ALL_FLAGS, CARRY, MicroOp, Reg, ZERO};

/// Each instruction on masks of 1, 2, 4 and 8 bytes, under the name of the last.
const FAMILIES: [[M; 4]; 10] = [
    [M::Kmovb, M::Kmovw, M::Kmovd, M::Kmovq],
    [M::Kandb, M::Kandw, M::Kandd, M::Kandq],
    [M::Kandnb, M::Kandnw, M::Kandnd, M::Kandnq],
    [M::Korb, M::Korw, M::Kord, M::Korq],
    [M::Kxorb, M::Kxorw, M::Kxord, M::Kxorq],
    [M::Kxnorb, M::Kxnorw, M::Kxnord, M::Kxnorq],
    [M::Knotb, M::Knotw, M::Knotd, M::Knotq],
    [M::Kortestb, M::Kortestw, M::Kortestd, M::Kortestq],
    [M::Ktestb, M::Ktestw, M::Ktestd, M::Ktestq],
    [M::INVALID, M::Kunpckbw, M::Kunpckwd, M::Kunpckdq],
];

pub fn translate(it: &mut Lowering) -> Option<()> {
    let place =
        |family: &[M; 4]| Some((family[3], 1 << family.iter().position(|&own| own == it.instruction.mnemonic())?));
    let (mnemonic, width): (M, u8) = FAMILIES.iter().find_map(place)?;
    let last = it.instruction.op_count() - 1;
    let b = it.read(last);
    let a = if matches!(mnemonic, M::Kmovq | M::Knotq) { Reg::ZERO } else { it.read(last - 1) };
    let code = &mut *it.code;
    let result = match mnemonic {
        M::Kmovq => code.copied(b, width),
        M::Kandq => code.calculated(C::And, a, b, width),
        M::Kandnq => code.calculated(C::AndNot, b, a, width),
        M::Korq => code.calculated(C::Or, a, b, width),
        M::Kxorq | M::Kxnorq | M::Knotq => {
            let differing = if a == b { Reg::ZERO } else { code.calculated(C::Xor, a, b, width) };
            code.calculated(C::Xor, differing, if mnemonic == M::Kxorq { 0 } else { -1 }, width)
        }
        M::Kunpckdq => {
            let to = code.copied(b, width / 2);
            code.push(MicroOp::Insert { to, from: a, shift: 4 * width, bits: 4 * width });
            to
        }
        _ => {
            let [none_for_zero, none_for_carry] = if mnemonic == M::Kortestq {
                let either = code.calculated(C::Or, a, b, width);
                [either, code.calculated(C::Xor, either, -1, width)]
            } else {
                [code.calculated(C::And, a, b, width), code.calculated(C::AndNot, b, a, width)]
            };
            code.flag_any(ALL_FLAGS, Reg::ZERO, 0);
            code.flag_none(ZERO, none_for_zero, ones(width));
            code.flag_none(CARRY, none_for_carry, ones(width));
            return Some(());
        }
    };
    it.write(0, result);
    Some(())
}
