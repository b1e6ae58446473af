//! The commonest instructions, read without a decoder. Passes over all code of a binary need little more of them than
//! their lengths.

use std::sync::LazyLock;

use iced_x86::Mnemonic;

use super::instructions::{decoder, flags_read, flags_written};
use crate::address::OldAddr;
use crate::arch::{Condition, Flags, Flow};

/// A call, jump or branch without prefixes.
pub struct Direct {
    pub flow: Flow,
    pub len: u8,
    /// From the instruction's end.
    pub distance: i64,
}

impl Direct {
    #[inline(always)]
    pub fn read(code: &[u8]) -> Option<Self> {
        let far = |bytes| i64::from(i32::from_le_bytes(bytes));
        let branch = |opcode: u8| Flow::Branch(Condition(u32::from(opcode & 0xf)));
        let (flow, len, distance) = match *code {
            [opcode @ 0x70..=0x7f, distance, ..] => (branch(opcode), 2, i64::from(distance as i8)),
            [0xeb, distance, ..] => (Flow::Jump, 2, i64::from(distance as i8)),
            [0xe8, a, b, c, d, ..] => (Flow::Call, 5, far([a, b, c, d])),
            [0xe9, a, b, c, d, ..] => (Flow::Jump, 5, far([a, b, c, d])),
            [ESCAPE, opcode @ 0x80..=0x8f, a, b, c, d, ..] => (branch(opcode), 6, far([a, b, c, d])),
            _ => return None,
        };
        Some(Self { flow, len, distance })
    }
}

/// An instruction that goes on to the next, is no padding, and has no operand in memory without a base register.
#[derive(Clone, Copy, Debug)]
pub struct Plain {
    pub len: u8,
    pub may_name_spare: bool,
    /// Those that it reads, or writes only for some operands.
    pub flags_in_doubt: Flags,
    /// True for those that are not in doubt.
    pub flags_written: Flags,
}

/// What all instructions with one opcode have in common.
#[derive(Clone, Copy, Default)]
struct Form {
    /// Without the REX prefix, and the bytes that follow ModRM to make an address. 0 if the form is not plain.
    len: u8,
    has_modrm: bool,
    flags_in_doubt: Flags,
    flags_written: Flags,
}

/// A [`Form`] for each opcode of one or two bytes, with no prefix but REX. The decoder fills it.
pub struct PlainForms([Form; 1 << 14]);

pub static PLAIN_FORMS: LazyLock<Box<PlainForms>> = LazyLock::new(PlainForms::new);

const ESCAPE: u8 = 0x0f;
const REX: u8 = 0x40;
const WIDE: u8 = 8;
const LONGEST: usize = 15;

/// By ModRM: the bytes that follow it to make an address with a base register.
const ADDRESS_LENS: [u8; 256] = {
    let (mut lens, mut modrm) = ([0; 256], 0);
    while modrm < 0xc0 {
        lens[modrm] = [0, 1, 4][modrm >> 6] + (modrm & 7 == 4) as u8;
        modrm += 1;
    }
    lens
};

impl PlainForms {
    fn new() -> Box<Self> {
        let mut forms = Box::new(Self([Form::default(); _]));
        for (rex, opcode) in [REX, REX | WIDE].into_iter().flat_map(|rex| (0..512).map(move |opcode| (rex, opcode))) {
            // Each extension of the opcode, with an operand in memory and in a register.
            for modrm in (0..8).flat_map(|extension| [extension << 3, 0xc0 | extension << 3]) {
                let mut code = [1; LONGEST];
                let at = 2 + (opcode >> 8);
                (code[0], code[1], code[at - 1], code[at]) = (rex, ESCAPE, opcode as u8, modrm);
                forms.0[Self::index(rex, opcode, modrm)] = Form::of(&code, at).unwrap_or_default();
            }
        }
        forms
    }

    /// An opcode of two bytes is 256 more than its second.
    #[inline(always)]
    fn index(rex: u8, opcode: usize, modrm: u8) -> usize {
        usize::from(rex & WIDE) << 10 | opcode << 4 | usize::from(modrm >> 3 & 7) << 1 | usize::from(modrm >= 0xc0)
    }

    /// `None` says only that a decoder is needed. Branches on these bytes would be mispredicted, so there is just one.
    #[inline(always)]
    pub fn read(&self, code: &[u8]) -> Option<Plain> {
        let mut bytes = u64::from_le_bytes(*code.first_chunk()?);
        let has_rex = bytes as u8 & 0xf0 == REX;
        let rex = bytes as u8 * u8::from(has_rex);
        bytes >>= 8 * u32::from(has_rex);
        let is_escaped = bytes as u8 == ESCAPE;
        let [opcode, modrm, sib, ..] = (bytes >> (8 * u32::from(is_escaped))).to_le_bytes();
        let form = self.0[Self::index(rex, usize::from(is_escaped) << 8 | usize::from(opcode), modrm)];

        // The next instruction waits for the length, so that depends on the form only in its last step.
        let address_len = ADDRESS_LENS[usize::from(modrm)] & u8::from(form.has_modrm).wrapping_neg();
        let len = u8::from(has_rex) + form.len + address_len;
        let has_sib = form.has_modrm & (modrm < 0xc0) & (modrm & 7 == 4);
        let base = [opcode, modrm, sib][usize::from(form.has_modrm) + usize::from(has_sib)] & 7;
        let has_no_base = form.has_modrm & (modrm < 0x40) & (base == 5);

        let is_spare = |rex_bit: u8, field: u8| (rex & rex_bit != 0) & (field & 7 == 3);
        let may_name_spare = is_spare(4, modrm >> 3) | is_spare(2, sib >> 3) | is_spare(1, base);
        ((form.len != 0) & !has_no_base & (usize::from(len) <= code.len())).then_some(Plain {
            len,
            may_name_spare,
            flags_in_doubt: form.flags_in_doubt,
            flags_written: form.flags_written,
        })
    }
}

impl Form {
    /// `code` starts with a REX prefix, and its opcode ends at `opcode_end`.
    fn of(code: &[u8], opcode_end: usize) -> Option<Self> {
        use Mnemonic::*;
        // A second prefix, or an opcode of three bytes.
        let is_longer = matches!(code[1], 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
            || matches!(code[1..=2], [ESCAPE, 0x38 | 0x3a]);
        // Moves of segment, control and debug registers are invalid for some of them.
        let is_special = matches!(code[1..=2], [0x8c | 0x8e, _] | [ESCAPE, 0x20..=0x23]);
        if is_longer || is_special || (opcode_end == 2 && code[1] == ESCAPE) {
            return None;
        }
        let mut decoder = decoder(code, OldAddr::ZERO);
        let instruction = decoder.decode();
        let flags_in_doubt = match instruction.mnemonic() {
            Shl | Shr | Sar | Rol | Ror => Flags::CONDITIONS,
            Mov | Movzx | Movsx | Movsxd | Movups | Movaps | Xorps | Lea | Push | Pop | Cmp | Test | Bt | Add | Sub
            | Adc | Sbb | And | Or | Xor | Not | Neg | Inc | Dec | Imul => flags_read(&instruction),
            _ if matches!(code[1..=2], [ESCAPE, 0x40..=0x4f | 0x90..=0x9f]) => flags_read(&instruction),
            _ => return None,
        };
        let constants = decoder.get_constant_offsets(&instruction);
        let constant_len = constants.immediate_size() + constants.displacement_size();
        Some(Self {
            len: instruction.len() as u8 - 1,
            has_modrm: instruction.len() - constant_len > opcode_end,
            flags_in_doubt,
            flags_written: flags_written(&instruction),
        })
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Code, FlowControl};

    use super::super::instructions::first;
    use super::super::spare;
    use super::*;

    #[test]
    fn the_table_agrees_with_the_decoder_on_every_opcode_and_operand() {
        let (mut random, mut read) = (fastrand::Rng::with_seed(1), 0);
        let prefixes = (REX..REX + 16).map(Some).chain([None]).flat_map(|rex| [[rex, None], [rex, Some(ESCAPE)]]);
        for (prefixes, pair) in prefixes.flat_map(|prefixes| (0..=u16::MAX).map(move |pair| (prefixes, pair))) {
            let mut code = [0; LONGEST];
            let head = prefixes.into_iter().flatten().chain(pair.to_le_bytes());
            let tail = std::iter::repeat_with(|| [0, 0x1b, 0x25, random.u8(..)][random.usize(..4)]);
            code.iter_mut().zip(head.chain(tail)).for_each(|(byte, value)| *byte = value);
            let Some(plain) = PLAIN_FORMS.read(&code) else { continue };
            let instruction = first(&code);
            read += 1;
            assert_eq!(usize::from(plain.len), instruction.len(), "{code:x?}");
            assert!(instruction.flow_control() == FlowControl::Next && instruction.code() != Code::Hlt, "{code:x?}");
            assert!(instruction.mnemonic() != Mnemonic::Nop && !instruction.is_ip_rel_memory_operand(), "{code:x?}");
            assert!(plain.may_name_spare || !spare::is_named(&instruction), "{code:x?}");
            let differing = flags_read(&instruction) | (flags_written(&instruction) ^ plain.flags_written);
            assert!(plain.flags_in_doubt.contains(differing), "{code:x?}");
        }
        assert!(read > 500_000, "{read}");
    }

    #[test]
    fn an_instruction_that_is_cut_short_is_left_to_the_decoder() {
        let constant = [0x48, 0xb8, 1, 2, 3, 4, 5, 6, 7, 8];
        assert_eq!(PLAIN_FORMS.read(&constant).map(|plain| plain.len), Some(10));
        assert!(PLAIN_FORMS.read(&constant[..9]).is_none());
    }
}
