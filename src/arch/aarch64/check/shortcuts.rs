//! Recognises the instructions of inlined callees, guarded and selected calls, and bypassed stubs.

use super::words::{BLR, BR, LINK, describe, formed_address, word_of};
use crate::address::{NewAddr, OldAddr};
use crate::arch::Carrier;
use crate::arch::aarch64::text;
use crate::arch::check::{Action, Guard, Indirect, Operand, Recoding, SelectionCode, SelectionSource};
use crate::elf::Elf;

const BTI_C: u32 = 0xd503_245f;

/// It goes by the text, in which no register may appear that belongs to the caller.
pub fn is_frameless(word: u32) -> bool {
    const IMPLICIT: [&str; 9] = [".inst", "pac", "aut", "xpac", "hint", "ret", "bl", "svc", "chk"];
    let text = text::of(word, 0);
    let (mnemonic, operands) = text.split_once(' ').unwrap_or((&text, ""));
    let is_among = |name: &str, kinds: &[char], numbers: std::ops::Range<u32>| {
        name.strip_prefix(kinds).and_then(|number| number.parse().ok()).is_some_and(|number| numbers.contains(&number))
    };
    let results = match mnemonic {
        "fcmp" | "fcmpe" | "fccmp" | "fccmpe" => "",
        _ => operands.split(if mnemonic.starts_with("ld") { '[' } else { ',' }).next().unwrap_or_default(),
    };
    !IMPLICIT.iter().any(|start| mnemonic.starts_with(start))
        && !names(operands)
            .any(|name| matches!(name, "sp" | "wsp" | "fp" | "lr") || is_among(name, &['x', 'w'], 19..31))
        && !names(results).any(|name| is_among(name, &['b', 'h', 's', 'd', 'q', 'v', 'z'], 8..16))
}

fn names(operands: &str) -> impl Iterator<Item = &str> {
    operands.split(|letter: char| !letter.is_alphanumeric())
}

fn register_at(word: u32, lowest: u32) -> Operand {
    Operand((word >> lowest & 31).into())
}

pub fn indirect(word: u32) -> Option<Indirect> {
    let is_call = word & 0xffff_fc1f == BLR;
    let is_plain = is_call || word & 0xffff_fc1f == BR;
    is_plain.then_some(Indirect { len: 4, is_call, operand: register_at(word, 5), needs_marker: true })
}

fn in_link_register(code: &[u8], address: NewAddr) -> Option<NewAddr> {
    formed_address(code, address).filter(|formed| formed.0 == LINK).map(|formed| formed.1)
}

/// `eor x30, target, x30` compares, and `cbz` or `cbnz` branches.
pub fn guard(code: &[u8], address: NewAddr) -> Option<Guard> {
    let (expected, compare, branch) = (in_link_register(code, address)?, word_of(code, 2)?, word_of(code, 3)?);
    let step = describe(branch, address + 12);
    let (if_equal, otherwise) = match branch & 0xff00_001f {
        0xb400_001e => (step.target, step.end),
        0xb500_001e => (step.end, step.target),
        _ => return None,
    };
    let is_sound = compare & 0xffff_fc1f == 0xca00_0000 | LINK << 16 | LINK && compare >> 5 & 31 < LINK;
    let operand = register_at(compare, 5);
    is_sound.then_some(Guard {
        end: step.end,
        operand,
        expected,
        is_absolute: false,
        needs_call: true,
        carrier: Carrier::Overwritten,
        if_equal,
        otherwise,
    })
}

pub fn selection(code: &[u8], address: NewAddr) -> Option<SelectionCode> {
    let word = word_of(code, 0)?;
    let (len, source) = match word & 0xffe0_ffff == 0xaa00_03e0 | LINK {
        true => (4, SelectionSource::Operand(register_at(word, 16))),
        false => (8, SelectionSource::Relative(in_link_register(code, address)?)),
    };
    Some(SelectionCode { end: address + len, source, carrier: Carrier::Overwritten })
}

/// The slot that the stub at `address` jumps through by way of `x17`, with the slot's address in `x16`.
fn slot_of(elf: &Elf, mut address: OldAddr) -> Option<OldAddr> {
    if word_of(elf.bytes_from(address)?, 0)? == BTI_C {
        address += 4;
    }
    let code = elf.bytes_from(address)?;
    let (page, low) = (describe(word_of(code, 0)?, address), word_of(code, 2)? >> 10 & 0xfff);
    let rest = [0xf940_0211 | (low / 8) << 10, 0x9100_0210 | low << 10, BR | 17 << 5].map(Some);
    let is_stub = (page.action, page.operation) == (Action::Page, 16) && [1, 2, 3].map(|at| word_of(code, at)) == rest;
    (is_stub && low % 8 == 0).then_some(page.target + u64::from(low))
}

/// A call or jump to a stub, replaced by what the stub does.
pub fn bypass(before: &Elf, old: OldAddr, code: &[u8], address: NewAddr) -> Option<Recoding> {
    let step = describe(word_of(before.bytes_from(old)?, 0)?, old);
    let (transfer, next) = match step.action {
        Action::Call => (BLR, Some(step.end)),
        Action::Jump => (BR, None),
        _ => return None,
    };
    let is_same = formed_address(code, address)? == (16, slot_of(before, step.target)?.in_output())
        && [word_of(code, 2)?, word_of(code, 3)?] == [0xf940_0211, transfer | 17 << 5];
    is_same.then_some(Recoding { end: address + 16, next, ..Recoding::default() })
}
