//! Turns words into [`Inst`]s.

use std::ops::Range;

use super::assemble::BR_X17;
use super::word::{NOP, Word, Words};
use super::{AArch64, hash, text, values};
use crate::address::OldAddr;
use crate::arch::{Constant, Decode, Decoded, Flags, Flow, Inst, Mapping, Reference, Scanned, Stub};

const PACIASP: Word = Word(0xd503_233f);
const PACIBSP: Word = Word(0xd503_237f);

#[inline]
fn describe(word: Word, address: OldAddr) -> Inst {
    let flow = word.flow();
    let reference = match word {
        _ if word.is_adrp() => Reference::Page,
        _ if word.is_adr() => Reference::Address,
        _ if word.is_literal_load() => Reference::Memory,
        _ => Reference::None,
    };
    let target = if flow.is_direct() || reference != Reference::None { word.target(address) } else { OldAddr::ZERO };
    Inst { target, reference, ..Inst::new(address, 4, flow) }
}

/// The 64-bit number that starts with a `movz` at `index`, if `movk`s set all its other parts, as they do for an
/// address in the large code model.
fn wide_constant(words: Words, index: usize) -> Option<u64> {
    const WINDOW: usize = 16;
    let first = Some(words.at(index)).filter(|word| word.is(0xff80_0000, 0xd280_0000))?;
    let part = |word: Word| u64::from(word.bits(5, 16)) << (16 * word.bits(21, 2));
    let later = words.iter().skip(index + 1).take(WINDOW).filter(|word| word.rd() == first.rd());
    let parts = later.filter(|word| word.is(0xff80_0000, 0xf280_0000)).take(3);
    let (count, value) = parts.fold((0, part(first)), |(count, value), word| (count + 1, value | part(word)));
    (count == 3).then_some(value)
}

impl Decode for AArch64 {
    fn decode(&self, code: &[u8], address: OldAddr, _: &Range<OldAddr>, out: &mut Decoded) {
        let (words, mut hasher) = (Words::new(code, address), hash::InstHasher::default());
        for (index, word) in words.iter().enumerate() {
            let mut inst = describe(word, words.address_of(index));
            let is_exclusive = word.is(0x3f80_0000, 0x0800_0000) && (word.bit(31) || !word.bit(21));
            if is_exclusive {
                *if word.bit(22) { &mut inst.flags_written } else { &mut inst.flags_read } = Flags::RESERVATION;
            }
            out.hashes.push(hasher.hash(word, &inst));
            out.insts.push(inst);
        }
    }

    fn scan(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, out: &mut Scanned) {
        out.reset(address, code.len());
        if !address.is_aligned(4) || !code.len().is_multiple_of(4) {
            return out.insts.push(Inst::new(address, 1, Flow::Invalid));
        }
        let (words, skew) = (Words::new(code, address), (address.get() % 64) as usize);
        for (index, word) in words.iter().enumerate() {
            let bit = skew + 4 * index;
            out.starts[bit / 64] |= 1 << (bit % 64);
            let mut inst = describe(word, words.address_of(index));
            if inst.flow == Flow::Nop {
                continue;
            }
            out.is_open_ended = inst.flow.falls_through();
            if word.forms_page(inst.address) {
                inst.reference = Reference::Page;
            }
            if inst.flow != Flow::Next || inst.reference != Reference::None {
                out.insts.push(inst);
            } else if !addresses.is_empty() {
                let value = wide_constant(words, index).map(OldAddr::new).filter(|value| addresses.contains(value));
                out.constants.extend(value.map(|value| Constant { at: inst.address, value, is_dereferenced: false }));
            }
        }
        values::complete_references(words, out);
    }

    /// Such bytes are linkers' veneers, functions without unwind entries, and pools of constants.
    fn scan_blindly(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, found: &mut dyn FnMut(OldAddr)) {
        let skipped = (address.align_up(4) - address) as usize;
        let code = code.get(skipped..).unwrap_or_default();
        let code = &code[..code.len() / 4 * 4];
        let mut scanned = Scanned::default();
        self.scan(code, address.align_up(4), addresses, &mut scanned);
        let naming = scanned.insts.iter().filter(|inst| inst.flow.is_direct() || inst.reference != Reference::None);
        for inst in naming {
            found(inst.target);
            // A load names the bytes behind the first too, which keeps a jump from being written over them.
            if inst.reference == Reference::Memory {
                found(inst.target.offset(1));
            }
        }
        scanned.constants.iter().for_each(|constant| found(constant.value));
        for (offset, place) in (0..code.len()).step_by(4).zip(address.align_up(4).steps(4)) {
            let Some(value) = code[offset..].first_chunk().copied().map(u64::from_le_bytes) else { break };
            if addresses.contains(&OldAddr::new(value)) {
                found(OldAddr::new(value));
            }
            // The constant of a long veneer counts from the veneer's `adr`, three words before it.
            if offset >= 12 && Word::first(&code[offset - 12..]).is_adr() {
                found((place - 12).offset(value as i64));
            }
        }
    }

    fn stub(&self, code: &[u8], address: OldAddr) -> Option<Stub> {
        let words = Words::new(code, address);
        let first = usize::from(words.get(0)?.is_bti());
        let (page, load) = (words.get(first)?, words.get(first + 1)?);
        let offset = load.unsigned_offset().filter(|_| page.is_adrp() && load.rn() == page.rd())?;
        // ldr x17, [x16, #offset]; add x16, x16, #offset; br x17
        let usual = [0xf940_0211 | (offset as u32) << 7, 0x9100_0210 | (offset as u32) << 10, BR_X17];
        let is_pure = words.iter().skip(first + 1).take(3).eq(usual.map(Word));
        Some(Stub { slot: words.target(first).offset(offset as i64), is_pure })
    }

    fn are_starts_telling(&self) -> bool {
        false
    }

    fn find_loads(&self, code: &[u8], found: &mut dyn FnMut(u8, bool)) {
        Words::new(code, OldAddr::ZERO).iter().for_each(|word| found(4, word.is(0x0a40_0000, 0x0840_0000)));
    }

    fn is_padding(&self, code: &[u8]) -> bool {
        // lld fills gaps with a byte that makes no instruction.
        let is_filler = |word: &[u8]| word == NOP.0.to_le_bytes() || word.iter().all(|&byte| byte == 0 || byte == 0xd4);
        code.rchunks(4).all(is_filler)
    }

    fn landing_marker(&self, code: &[u8]) -> u64 {
        let word = Word::first(code);
        if word.is_bti() || word == PACIASP || word == PACIBSP { 4 } else { 0 }
    }

    fn undo_marker(&self, code: &[u8]) -> &'static [u8] {
        match Word::first(code) {
            PACIASP => b"\xbf\x23\x03\xd5", // autiasp
            PACIBSP => b"\xff\x23\x03\xd5", // autibsp
            _ => &[],
        }
    }

    fn mapping(&self, name: &[u8]) -> Option<Mapping> {
        match name {
            [b'$', b'x'] | [b'$', b'x', b'.', ..] => Some(Mapping::Code),
            [b'$', b'd'] | [b'$', b'd', b'.', ..] => Some(Mapping::Data),
            _ => None,
        }
    }

    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize) {
        (text::of(Word::first(code).0, address), 4)
    }
}
