//! Branches and system instructions.

use super::operands::{condition, destination, or_stack, source, strip_signature, width};
use crate::address::NewAddr;
use crate::arch::aarch64::word::{LINK, Word};
use crate::arch::interpret::micro::Reg;
use crate::arch::interpret::{Calculation, MicroCode, Onward};

pub fn translate(word: Word, address: NewAddr, target: NewAddr, code: &mut MicroCode) -> Option<Onward> {
    let on_register =
        |register| if word.bit(24) { Onward::UnlessZero(register, target) } else { Onward::IfZero(register, target) };
    let (onward, is_call) = match word {
        _ if word.has_26_bit_offset() => (Onward::Jump(target), word.bit(31)),
        _ if word.branches_on_flags() => (Onward::If(condition(word.bits(0, 4)), target), false),
        _ if word.branches_on_bit() => {
            let bit = word.bits(31, 1) << 5 | word.bits(19, 5);
            (on_register(code.calculated(Calculation::And, source(word.rd()), 1i64 << bit, 8)), false)
        }
        _ if word.is(0x7e00_0000, 0x3400_0000) => (on_register(code.copied(source(word.rd()), width(word))), false),
        _ if word.is(0xfe9f_f000, 0xd61f_0000) => {
            let is_signed_return = word.bit(22) && word.bit(11);
            let pointer = code.temporary();
            strip_signature(code, pointer, source(if is_signed_return { LINK } else { word.rn() }));
            (Onward::Through(pointer), word.bit(21))
        }
        _ => return system(word, code).map(|()| Onward::Next),
    };
    if is_call {
        code.assign(or_stack(LINK), address + 4, 8);
        return Some(onward.as_call());
    }
    Some(onward)
}

fn system(word: Word, code: &mut MicroCode) -> Option<()> {
    let mut strip = |number| strip_signature(code, or_stack(number), or_stack(number));
    match word {
        _ if word.is(0xffff_f01f, 0xd503_201f) => match word.bits(5, 7) {
            // `yield`, `wfe` and `wfi` wait for another thread.
            1..=3 => return None,
            7 | 28..=31 => strip(LINK),
            12 | 14 => strip(17),
            // `chkfeat`.
            40 => code.assign(or_stack(16), Reg::UNKNOWN, 8),
            _ => {}
        },
        // Barriers.
        _ if word.is(0xffff_f01f, 0xd503_301f) => {}
        _ if word.is(0xffff_ffe0, 0xd53b_d040) => code.assign(destination(word.rd()), Reg::THREAD, 8),
        _ if word.is(0xfff0_0000, 0xd530_0000) => code.assign(destination(word.rd()), Reg::UNKNOWN, 8),
        _ => return None,
    }
    Some(())
}
