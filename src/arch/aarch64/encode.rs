//! Branch forms and pc-relative fields.
//!
//! | Form | Reach | When that is too little |
//! |---|---|---|
//! | `tbz` | 32 KiB | by way of a `b` |
//! | `b.cond`, `cbz` | 1 MiB | by way of a `b` |
//! | `adr`, literal loads | 1 MiB | always rewritten with `adrp` |
//! | `b`, `bl` | 128 MiB | by way of a veneer |
//! | `adrp` | 4 GiB | never |

use super::assemble::{
    self, B, BL, BR_X17, BRANCH_14, BRANCH_19, BRANCH_26, PAGE_21, address, pop, push, put, put_naming,
};
use super::word::{NOP, STACK, Word};
use super::{AArch64, wrappers};
use crate::address::NewAddr;
use crate::arch::{Code, Condition, Encode, Field, Inst, Target, Wrapper};

fn load_literal(out: &mut Code, word: Word, target: Target) {
    const GENERAL: [u32; 4] = [0xb940_0000, 0xf940_0000, 0xb980_0000, 0xf980_0000]; // w, x, signed w, prefetch
    const VECTOR: [u32; 3] = [0xbd40_0000, 0xfd40_0000, 0x3dc0_0000]; // s, d, q
    let (size, register) = (word.bits(30, 2) as usize, word.rd());
    if !word.bit(26) && size < 3 && register != STACK {
        address(out, register, target);
        return put(out, GENERAL[size] | register << 5 | register);
    }
    // No general register is about to be overwritten, so one is borrowed.
    let borrowed = if register == 16 { 17 } else { 16 };
    push(out, [16, 17], 16);
    address(out, borrowed, target);
    put(out, if word.bit(26) { VECTOR[size] } else { GENERAL[size] } | borrowed << 5 | register);
    pop(out, [16, 17], 16);
}

fn field_of(condition: Option<Condition>) -> Field {
    match condition {
        None => BRANCH_26,
        Some(condition) if Word(condition.0).branches_on_bit() => BRANCH_14,
        Some(_) => BRANCH_19,
    }
}

impl Encode for AArch64 {
    fn relocate(&self, out: &mut Code, _: &Inst, bytes: &[u8], target: Target) {
        let word = Word::first(bytes);
        match word {
            _ if word.has_26_bit_offset() => put_naming(out, word.0, BRANCH_26, target),
            _ if word.is_adrp() => put_naming(out, word.0, PAGE_21, target),
            _ if word.is_adr() => address(out, word.rd(), target),
            _ => load_literal(out, word, target),
        }
    }

    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8> {
        let reaches =
            |distance: i64| self.fill(field_of(condition), &mut [0; 4], NewAddr::ZERO, NewAddr::ZERO.offset(distance));
        (condition.is_none() || distance.is_some_and(reaches)).then_some(4)
    }

    /// A condition is its branch with an offset of 0.
    fn branch(&self, out: &mut Code, condition: Option<Condition>, _: u8, target: Target) {
        put_naming(out, condition.map_or(B, |condition| condition.0), field_of(condition), target);
    }

    fn opposite(&self, Condition(word): Condition) -> Option<Condition> {
        Some(Condition(word ^ if Word(word).branches_on_flags() { 1 } else { 1 << 24 }))
    }

    fn call(&self, out: &mut Code, target: Target) {
        put_naming(out, BL, BRANCH_26, target);
    }

    fn wrapper(&self, out: &mut Code, wrapper: Wrapper) {
        wrappers::write(out, wrapper);
    }

    fn divert(&self, out: &mut Code, _: &Inst, bytes: &[u8], to: NewAddr) -> bool {
        put_naming(out, B, BRANCH_26, Target::New(to));
        Word::first(bytes).0 == BR_X17
    }

    fn pad(&self, out: &mut Code, len: usize) {
        (0..len / 4).for_each(|_| put(out, NOP.0));
    }

    fn fill(&self, field: Field, bytes: &mut [u8], place: NewAddr, address: NewAddr) -> bool {
        assemble::fill(field, bytes, place, address)
    }
}
