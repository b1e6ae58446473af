//! Hashes of single instructions that stay the same when code or data moves or registers are renamed.

use xxhash_rust::xxh3::xxh3_64;

use super::word::{Registers, STACK, Word, only};
use crate::arch::{Flow, Inst, InstHash, Reference};

/// The fields that name registers.
const RD: u32 = 0x1f;
const RN: u32 = 0x1f << 5;
const RA: u32 = 0x1f << 10;
const RM: u32 = 0x1f << 16;

/// Remembers which registers hold pages, since what is added to those is part of an address.
#[derive(Default)]
pub struct InstHasher {
    pages: Registers,
}

impl InstHasher {
    #[inline]
    pub fn hash(&mut self, word: Word, inst: &Inst) -> InstHash {
        let is_address = self.pages & only(word.rn()) != 0 || word.rn() == STACK;
        self.pages &= !word.effects().writes;
        if inst.reference == Reference::Page {
            self.pages |= only(word.rd());
        }
        let (operation, number) = match inst.flow {
            // A compiler adds jumps and flips conditions whenever it orders blocks anew.
            Flow::Nop | Flow::Jump => return InstHash::default(),
            Flow::Branch(_) => (word.0 & 0x7e00_0000, 0),
            Flow::Call => (word.0 & 0xfc00_0000, 0),
            _ if inst.reference != Reference::None => (word.0 & 0x1f00_0000, 0),
            _ => split(word),
        };
        let is_move = word.is(0x1f80_0000, 0x1280_0000);
        let number = if is_address && !is_move { 0 } else { number };
        let is_unusual = (is_move && number >> 5 > 64) || (word.is(0x1f80_0000, 0x1100_0000) && number >> 10 > 64);
        let hash = |value: u32| xxh3_64(&value.to_le_bytes());
        InstHash {
            strict: hash(operation | number) as u32 | 1,
            operation: hash(operation) as u16,
            constant: if is_unusual { hash(number) as u16 } else { 0 },
        }
    }
}

/// The bits that say what the instruction does, and those of its constant.
fn split(word: Word) -> (u32, u32) {
    let (registers, constant) = match word {
        _ if word.is(0x1f80_0000, 0x1280_0000) => (RD, 0x007f_ffe0),
        _ if word.is(0x1f80_0000, 0x1380_0000) => (RD | RN | RM, 0x0000_fc00),
        _ if word.is(0x1c00_0000, 0x1000_0000) => (RD | RN, 0x007f_fc00),
        _ if word.unsigned_offset().is_some() => (RD | RN, 0x003f_fc00),
        _ if word.is(0x3a00_0000, 0x2800_0000) => (RD | RN | RA, 0x003f_8000),
        _ if word.is(0x3b20_0000, 0x3800_0000) => (RD | RN, 0x001f_f000),
        _ if word.is(0x1b00_0000, 0x1b00_0000) => (RD | RN | RM | RA, 0),
        _ if word.is(0x1c00_0000, 0x1400_0000) => (if word.bit(25) { RN } else { RD }, 0),
        _ => (RD | RN | RM, 0),
    };
    (word.0 & !(registers | constant), word.0 & constant)
}
