//! Single instructions.

use crate::address::{Addr, Space};
use crate::arch::check::{Action, Step};

pub const PAGE: u64 = 4096;
pub const BR: u32 = 0xd61f_0000;
pub const RET: u32 = 0xd65f_0000;
pub const BLR: u32 = 0xd63f_0000;
pub const LINK: u32 = 30;
const ADD_CONSTANT: u32 = 0x9100_0000;

pub fn word_of(code: &[u8], index: usize) -> Option<u32> {
    code.get(4 * index..)?.first_chunk().copied().map(u32::from_le_bytes)
}

pub fn is_computed_call(word: u32) -> bool {
    word & 0xfeff_f000 == BLR
}

/// The signed field that ends below bit `top` and starts at bit `bottom`.
fn field(word: u32, top: u32, bottom: u32) -> i64 {
    i64::from(word) << (64 - top) >> (64 - top + bottom)
}

#[inline]
pub fn describe<S: Space>(word: u32, address: Addr<S>) -> Step<S> {
    const OFFSET_19: u32 = 0x00ff_ffe0;
    let near = |top, bottom| address.offset(4 * field(word, top, bottom));
    let split = || 4 * field(word, 24, 5) + i64::from(word >> 29 & 3);
    let (action, target, operation) = match word >> 24 {
        0x14..=0x17 => (Action::Jump, near(26, 0), 0),
        0x94..=0x97 => (Action::Call, near(26, 0), 0),
        0x54 if word & 0xe != 0xe => (Action::Branch, near(24, 5), word & !OFFSET_19),
        0x34 | 0x35 | 0xb4 | 0xb5 => (Action::Branch, near(24, 5), word & !OFFSET_19),
        0x36 | 0x37 | 0xb6 | 0xb7 => (Action::Branch, near(19, 5), word & !0x0007_ffe0),
        0x10 | 0x30 | 0x50 | 0x70 => (Action::Address, address.offset(split()), word & 31),
        0x90 | 0xb0 | 0xd0 | 0xf0 => (Action::Page, address.align_down(PAGE).offset(split() << 12), word & 31),
        0x18 | 0x58 | 0x98 | 0xd8 | 0x1c | 0x5c | 0x9c => (Action::Memory, near(24, 5), word & !OFFSET_19),
        0xd5 if word == 0xd503_201f => (Action::Nop, Addr::ZERO, 0),
        0xd5 if word & !0xc0 == 0xd503_241f => (Action::Marker, Addr::ZERO, 0),
        0xd4 if word & 0x00e0_001f == 1 => (Action::System, Addr::ZERO, 0),
        0xd6 if word == RET | LINK << 5 => (Action::Return, Addr::ZERO, word),
        0xd6 | 0xd7 if word >> 21 & 7 != 1 => (Action::Leave, Addr::ZERO, word),
        0x00 if word >> 16 == 0 => (Action::Leave, Addr::ZERO, word),
        // Branches that later versions of the architecture add, and signing with the program counter.
        0x54 | 0x55 | 0x74 | 0x75 | 0xf4 | 0xf5 | 0xdc => (Action::Unknown, Addr::ZERO, 0),
        0xda if word >> 14 == 0xdac1_8000 >> 14 => (Action::Unknown, Addr::ZERO, 0),
        0xf3 if word & 0x00c0_001f == 0x0080_001f => (Action::Unknown, Addr::ZERO, 0),
        _ => (Action::Plain, Addr::ZERO, 0),
    };
    Step { address, end: address.offset(4), action, target, operation: operation.into() }
}

/// The register and the address of an `adrp` and an `add` at the start of `code`.
pub fn formed_address<S: Space>(code: &[u8], address: Addr<S>) -> Option<(u32, Addr<S>)> {
    let (page, sum) = (describe(word_of(code, 0)?, address), word_of(code, 1)?);
    let register = page.operation as u32;
    let is_pair = page.action == Action::Page && sum & 0xffc0_03ff == ADD_CONSTANT | register << 5 | register;
    (is_pair && register != 31).then(|| (register, page.target + u64::from(sum >> 10 & 0xfff)))
}

pub fn steps<S: Space>(code: &[u8], address: Addr<S>) -> impl Iterator<Item = Step<S>> {
    let skipped = address.align_up(4) - address;
    let words = code.get(skipped as usize..).unwrap_or_default().as_chunks().0.iter();
    words.zip(address.align_up(4).steps(4)).map(|(word, address)| describe(u32::from_le_bytes(*word), address))
}
