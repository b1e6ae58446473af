//! Reading instructions with `iced-x86`.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpAccess, OpKind, RflagsBits};

use crate::address::{Addr, OldAddr, Space};
use crate::arch::Flags;

const OTHER_BITS: u32 = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;

pub fn decoder<S: Space>(code: &[u8], address: Addr<S>) -> Decoder<'_> {
    Decoder::with_ip(64, code, address.get(), DecoderOptions::NONE)
}

/// Makes a decoder of the code at `start` go on at this offset within it.
#[inline]
pub fn move_to<S: Space>(decoder: &mut Decoder, start: Addr<S>, offset: usize) {
    decoder.set_position(offset).expect("the offset lies within the code");
    decoder.set_ip(start.get().wrapping_add(offset as u64));
}

/// For code whose address does not matter.
pub fn instructions(code: &[u8]) -> impl Iterator<Item = Instruction> {
    decoder(code, OldAddr::ZERO).into_iter()
}

pub fn first(code: &[u8]) -> Instruction {
    decoder(code, OldAddr::ZERO).decode()
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn groups(carry: bool, others: bool) -> Flags {
    Flags::from_bits_retain(u8::from(carry) * Flags::CARRY.bits() + u8::from(others) * Flags::OTHERS.bits())
}

pub fn flags_read(instruction: &Instruction) -> Flags {
    let read = instruction.rflags_read();
    groups(read & RflagsBits::CF != 0, read & OTHER_BITS != 0)
}

#[inline]
pub fn flags_written(instruction: &Instruction) -> Flags {
    let written = instruction.rflags_modified();
    if written == 0 {
        return Flags::empty();
    }
    // With a count of zero, shifts and repeated string instructions leave the flags alone.
    let has_count = match instruction.mnemonic() {
        Mnemonic::Shl | Mnemonic::Sal | Mnemonic::Shr | Mnemonic::Sar => instruction.op1_kind() == OpKind::Register,
        Mnemonic::Rol | Mnemonic::Ror | Mnemonic::Rcl | Mnemonic::Rcr | Mnemonic::Shld | Mnemonic::Shrd => true,
        _ => instruction.has_repe_prefix() || instruction.has_repne_prefix(),
    };
    if has_count { Flags::empty() } else { groups(written & RflagsBits::CF != 0, written & OTHER_BITS == OTHER_BITS) }
}
