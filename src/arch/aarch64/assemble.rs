//! Appending single instructions, and filling in their fields.

use super::word::{PAGE, STACK};
use crate::address::NewAddr;
use crate::arch::{Code, Field, Target};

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
pub const BR_X17: u32 = 0xd61f_0220;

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

/// Appends a branch with an offset of 19 bits, and returns the place that [`land`] needs.
pub fn branch_ahead(out: &mut Code, branch: u32) -> u32 {
    put(out, branch);
    out.offset() - 4
}

/// Makes the branch at `from` lead to the end.
pub fn land(out: &mut Code, from: u32) {
    aim(out, from, out.offset());
}

pub fn branch_back(out: &mut Code, branch: u32, to: u32) {
    let from = branch_ahead(out, branch);
    aim(out, from, to);
}

/// Makes the branch at one offset lead to another.
pub fn aim(out: &mut Code, from: u32, to: u32) {
    fill(BRANCH_19, &mut out.bytes[from as usize..], NewAddr::new(from.into()), NewAddr::new(to.into()));
}

pub fn fill(field: Field, bytes: &mut [u8], place: NewAddr, address: NewAddr) -> bool {
    let Some(bytes) = bytes.first_chunk_mut::<4>() else { return false };
    let mut word = u32::from_le_bytes(*bytes);
    let mut store = |lowest: u32, count: u32, value: i64| {
        let mask = ((1 << count) - 1) << lowest;
        word = word & !mask | (value as u32) << lowest & mask;
        matches!(value >> (count - 1), 0 | -1)
    };
    let (distance, low) = (address.distance_from(place), (address.get() % PAGE) as i64);
    let fits = match field {
        BRANCH_26 => store(0, 26, distance >> 2) && distance % 4 == 0,
        BRANCH_19 => store(5, 19, distance >> 2) && distance % 4 == 0,
        BRANCH_14 => store(5, 14, distance >> 2) && distance % 4 == 0,
        PAGE_21 => {
            let pages = address.align_down(PAGE).distance_from(place.align_down(PAGE)) >> 12;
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
