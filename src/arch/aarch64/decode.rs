//! Turns words into [`Inst`]s.

use std::ops::Range;

use super::word::{NOP, PAGE, Word, Words};
use super::{hash, values};
use crate::arch::{Constant, Decoded, Flow, Inst, RESERVATION, Reference, Scanned};

/// Whether the instruction puts the start of a page in a register. To mend erratum 843419, GNU ld turns an
/// `adrp` in the last two words of a page into an `adr`.
pub fn forms_page(word: Word, address: u64) -> bool {
    word.is_adrp() || (word.is_adr() && address % PAGE >= PAGE - 8 && word.target(address).is_multiple_of(PAGE))
}

#[inline]
fn describe(word: Word, address: u64) -> Inst {
    let flow = word.flow();
    let reference = match word {
        _ if word.is_adrp() => Reference::Page,
        _ if word.is_adr() => Reference::Address,
        _ if word.is_literal_load() => Reference::Memory,
        _ => Reference::None,
    };
    let target = if flow.is_direct() || reference != Reference::None { word.target(address) } else { 0 };
    let form = if word.branches_on_bit() { word.0 & 0xfff8_001f } else { word.0 & 0xff00_001f };
    Inst { address, target, form, len: 4, flow, reference, flags: 0 }
}

/// Stands for bytes that are not aligned as instructions are.
fn invalid(address: u64) -> Inst {
    Inst { address, target: 0, form: 0, len: 1, flow: Flow::Invalid, reference: Reference::None, flags: 0 }
}

fn is_aligned(code: &[u8], address: u64) -> bool {
    (address | code.len() as u64).is_multiple_of(4)
}

pub fn decode(code: &[u8], address: u64, out: &mut Decoded) {
    let (words, mut hasher) = (Words::new(code, address), hash::Hasher::default());
    for (index, word) in words.iter().enumerate() {
        let mut inst = describe(word, words.address_of(index));
        let is_exclusive = word.is(0x3f80_0000, 0x0800_0000) && (word.bit(31) || !word.bit(21));
        if is_exclusive {
            inst.flags = if word.bit(22) { RESERVATION << 4 } else { RESERVATION };
        }
        out.hashes.push(hasher.hash(word, &inst));
        out.insts.push(inst);
    }
}

pub fn scan(code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Scanned) {
    out.insts.clear();
    out.constants.clear();
    out.starts.clear();
    out.switches.clear();
    out.is_open_ended = true;
    if !is_aligned(code, address) {
        return out.insts.push(invalid(address));
    }
    let (words, skew) = (Words::new(code, address), (address % 64) as usize);
    out.starts.resize((skew + code.len()).div_ceil(64), 0);
    for (index, word) in words.iter().enumerate() {
        let bit = skew + 4 * index;
        out.starts[bit / 64] |= 1 << (bit % 64);
        let mut inst = describe(word, words.address_of(index));
        if inst.flow == Flow::Nop {
            continue;
        }
        out.is_open_ended = inst.flow.falls_through();
        if forms_page(word, inst.address) {
            inst.reference = Reference::Page;
        }
        if inst.flow != Flow::Next || inst.reference != Reference::None {
            out.insts.push(inst);
        } else if !addresses.is_empty() {
            let value = wide_constant(words, index).filter(|value| addresses.contains(value));
            out.constants.extend(value.map(|value| Constant { at: inst.address, value, is_dereferenced: false }));
        }
    }
    values::complete_references(words, out);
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

/// Such bytes are linkers' veneers, functions without unwind entries, and pools of constants.
pub fn scan_blindly(code: &[u8], address: u64, addresses: &Range<u64>, found: &mut dyn FnMut(u64)) {
    let skipped = (address.wrapping_neg() % 4) as usize;
    let code = code.get(skipped..).unwrap_or_default();
    let code = &code[..code.len() / 4 * 4];
    let mut scanned = Scanned::default();
    scan(code, address + skipped as u64, addresses, &mut scanned);
    let naming = scanned.insts.iter().filter(|inst| inst.flow.is_direct() || inst.reference != Reference::None);
    for inst in naming {
        found(inst.target);
        // A load names the bytes behind the first too, which keeps a jump from being written over them.
        if inst.reference == Reference::Memory {
            found(inst.target.wrapping_add(1));
        }
    }
    scanned.constants.iter().for_each(|constant| found(constant.value));
    for (offset, place) in (0..code.len()).step_by(4).zip((address + skipped as u64..).step_by(4)) {
        let Some(value) = code[offset..].first_chunk().copied().map(u64::from_le_bytes) else { break };
        if addresses.contains(&value) {
            found(value);
        }
        // The constant of a long veneer counts from the veneer's `adr`, three words before it.
        if offset >= 12 && Words::new(&code[offset - 12..], 0).at(0).is_adr() {
            found((place - 12).wrapping_add(value));
        }
    }
}

pub fn stub_slot(code: &[u8], address: u64) -> Option<(u64, bool)> {
    let words = Words::new(code, address);
    let first = usize::from(words.get(0)?.is_bti());
    let (page, load) = (words.get(first)?, words.get(first + 1)?);
    let offset = load.unsigned_offset().filter(|_| page.is_adrp() && load.rn() == page.rd())?;
    // The stub also hands the slot's address to the lazy resolver.
    Some((words.target(first).wrapping_add(offset), false))
}

pub fn is_padding(code: &[u8]) -> bool {
    // lld fills gaps with a byte that makes no instruction.
    let is_filler = |word: &[u8]| word == NOP.0.to_le_bytes() || word.iter().all(|&byte| byte == 0 || byte == 0xd4);
    code.rchunks(4).all(is_filler)
}
