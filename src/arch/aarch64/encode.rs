//! Branch forms and pc-relative fields.
//!
//! | Form | Reach | When that is too little |
//! |---|---|---|
//! | `tbz` | 32 KiB | by way of a `b` |
//! | `b.cond`, `cbz` | 1 MiB | by way of a `b` |
//! | `adr`, literal loads | 1 MiB | always rewritten with `adrp` |
//! | `b`, `bl` | 128 MiB | by way of a veneer |
//! | `adrp` | 4 GiB | never |

use super::word::{PAGE, STACK, Word};
use crate::arch::{Code, Condition, Field, Target};

pub const BRANCH_26: Field = Field(0);
pub const BRANCH_19: Field = Field(1);
pub const BRANCH_14: Field = Field(2);
pub const PAGE_21: Field = Field(3);
pub const LOW_12: Field = Field(4);
pub const LOW_12_OF_WORD: Field = Field(5);

pub const B: u32 = 0x1400_0000;
pub const BL: u32 = 0x9400_0000;
pub const BTI_C: u32 = 0xd503_245f;
pub const BTI_J: u32 = 0xd503_249f;

pub fn put(out: &mut Code, word: u32) {
    out.put(&word.to_le_bytes());
}

pub fn put_naming(out: &mut Code, word: u32, field: Field, target: Target) {
    put(out, word);
    out.refer(4, field, target);
}

/// Appends a store of two registers that first lowers the stack pointer by `bytes`. Linux keeps no red zone here.
pub fn push(out: &mut Code, [first, second]: [u32; 2], bytes: i32) {
    put(out, 0xa980_0000 | ((-bytes / 8) as u32 & 0x7f) << 15 | second << 10 | STACK << 5 | first);
    out.pushed(bytes);
}

pub fn pop(out: &mut Code, [first, second]: [u32; 2], bytes: i32) {
    put(out, 0xa8c0_0000 | ((bytes / 8) as u32) << 15 | second << 10 | STACK << 5 | first);
    out.pushed(-bytes);
}

/// Appends an `adrp` and an `add`. Erratum 843419 needs a load or store in second place, so these never trigger it.
pub fn address(out: &mut Code, register: u32, target: Target) {
    put_naming(out, 0x9000_0000 | register, PAGE_21, target);
    put_naming(out, 0x9100_0000 | register << 5 | register, LOW_12, target);
}

/// Appends the shortest run of `movz` or `movn` and `movk` that gives this number.
pub fn number(out: &mut Code, register: u32, value: i64) {
    let (first, blank) = if value < 0 { (0x9280_0000, 0xffff) } else { (0xd280_0000, 0) };
    let part = |index: u32| (value >> (16 * index)) as u32 & 0xffff;
    put(out, first | (part(0) ^ blank) << 5 | register);
    for index in (1..4).filter(|&index| part(index) != blank) {
        put(out, 0xf280_0000 | index << 21 | part(index) << 5 | register);
    }
}

pub fn relocate(out: &mut Code, word: Word, target: Target) {
    match word {
        _ if word.has_26_bit_offset() => put_naming(out, word.0, BRANCH_26, target),
        _ if word.is_adrp() => put_naming(out, word.0, PAGE_21, target),
        _ if word.is_adr() => address(out, word.rd(), target),
        _ => load_literal(out, word, target),
    }
}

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
        Some(Condition(word)) if Word(word).branches_on_bit() => BRANCH_14,
        Some(_) => BRANCH_19,
    }
}

pub fn branch_size(condition: Option<Condition>, distance: Option<i64>) -> Option<u8> {
    let reaches = |distance: i64| fill(field_of(condition), &mut [0; 4], 0, distance as u64);
    (condition.is_none() || distance.is_some_and(reaches)).then_some(4)
}

/// A condition is its branch with an offset of 0.
pub fn branch(out: &mut Code, condition: Option<Condition>, target: Target) {
    put_naming(out, condition.map_or(B, |condition| condition.0), field_of(condition), target);
}

pub fn opposite(Condition(word): Condition) -> Condition {
    Condition(word ^ if Word(word).branches_on_flags() { 1 } else { 1 << 24 })
}

pub fn fill(field: Field, bytes: &mut [u8], place: u64, address: u64) -> bool {
    let Some(bytes) = bytes.first_chunk_mut::<4>() else { return false };
    let mut word = u32::from_le_bytes(*bytes);
    let mut store = |lowest: u32, count: u32, value: i64| {
        let mask = ((1 << count) - 1) << lowest;
        word = word & !mask | (value as u32) << lowest & mask;
        matches!(value >> (count - 1), 0 | -1)
    };
    let (distance, low) = (address.wrapping_sub(place) as i64, (address % PAGE) as i64);
    let fits = match field {
        BRANCH_26 => store(0, 26, distance >> 2) && distance % 4 == 0,
        BRANCH_19 => store(5, 19, distance >> 2) && distance % 4 == 0,
        BRANCH_14 => store(5, 14, distance >> 2) && distance % 4 == 0,
        PAGE_21 => {
            let pages = (address as i64 >> 12) - (place as i64 >> 12);
            store(29, 2, pages);
            store(5, 19, pages >> 2)
        }
        _ => {
            let scale = if field == LOW_12_OF_WORD { 4 } else { 1 };
            store(10, 12, low / scale);
            low % scale == 0
        }
    };
    if fits {
        *bytes = word.to_le_bytes();
    }
    fits
}
