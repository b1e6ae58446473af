//! Turns bytes into [`Inst`]s. The scan runs over all code of a binary, so its loop does as little as it can.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits};

use super::encode::COUNTER_BRANCH;
use super::{CARRY, OTHER_FLAGS, hash};
use crate::arch::{ALL_FLAGS, Constant, Decoded, Flags, Flow, Inst, Reference, Scanned};

const OTHER_BITS: u32 = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;

pub fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
}

#[inline]
fn flow(instruction: &Instruction) -> Flow {
    use iced_x86::Code::*;
    match instruction.flow_control() {
        FlowControl::Next if instruction.mnemonic() == Mnemonic::Nop => Flow::Nop,
        FlowControl::Next if instruction.code() == Hlt => Flow::Stop,
        FlowControl::Next => Flow::Next,
        FlowControl::ConditionalBranch => Flow::Branch,
        _ => match instruction.code() {
            Call_rel32_64 => Flow::Call,
            Call_rm64 => Flow::IndirectCall,
            Jmp_rel8_64 | Jmp_rel32_64 => Flow::Jump,
            Jmp_rm64 => Flow::IndirectJump,
            Retnq | Retnq_imm16 => Flow::Return,
            Syscall | Sysenter | Int_imm8 => Flow::System,
            // A debugger may resume after a breakpoint instruction.
            Int3 | Int1 => Flow::Next,
            INVALID => Flow::Invalid,
            _ if instruction.flow_control() == FlowControl::Exception => Flow::Stop,
            _ => Flow::Unsupported,
        },
    }
}

#[inline]
fn describe(decoder: &Decoder, instruction: &Instruction, code: &[u8], flow: Flow) -> Inst {
    let len = instruction.len();
    let address = instruction.ip();
    let mut inst = Inst { address, target: 0, form: 0, len: len as u8, flow, reference: Reference::None, flags: 0 };
    if flow.is_direct() || (flow == Flow::Unsupported && instruction.mnemonic() == Mnemonic::Xbegin) {
        inst.target = instruction.near_branch64();
        let bytes = &code[decoder.position() - len..decoder.position()];
        inst.form = if flow == Flow::Branch { condition(instruction, bytes) } else { (len as u32).saturating_sub(4) };
    } else if instruction.memory_base() == Register::RIP && flow != Flow::Nop {
        inst.target = instruction.memory_displacement64();
        inst.form = decoder.get_constant_offsets(instruction).displacement_offset() as u32;
        inst.reference = if instruction.mnemonic() == Mnemonic::Lea { Reference::Address } else { Reference::Memory };
    } else if instruction.memory_base() == Register::EIP {
        inst.flow = Flow::Unsupported;
    }
    inst
}

/// The low half of a `jcc` opcode, or the opcode and address size of `loop` and `jrcxz`.
fn condition(instruction: &Instruction, bytes: &[u8]) -> u32 {
    if instruction.is_jcc_near() {
        return u32::from(bytes[bytes.len() - 5] & 0xf);
    }
    let (prefixes, opcode) = (&bytes[..bytes.len() - 2], u32::from(bytes[bytes.len() - 2]));
    if instruction.is_jcc_short() {
        opcode & 0xf
    } else {
        COUNTER_BRANCH | u32::from(prefixes.contains(&0x67)) << 8 | opcode
    }
}

fn groups(carry: bool, others: bool) -> Flags {
    (Flags::from(carry) * CARRY) | (Flags::from(others) * OTHER_FLAGS)
}

pub fn flags_read(instruction: &Instruction) -> Flags {
    let read = instruction.rflags_read();
    groups(read & RflagsBits::CF != 0, read & OTHER_BITS != 0)
}

pub fn flags_overwritten(instruction: &Instruction) -> Flags {
    let written = instruction.rflags_modified();
    if written == 0 {
        return 0;
    }
    // With a count of zero, shifts and repeated string instructions leave the flags alone.
    let has_count = match instruction.mnemonic() {
        Mnemonic::Shl | Mnemonic::Sal | Mnemonic::Shr | Mnemonic::Sar => instruction.op1_kind() == OpKind::Register,
        Mnemonic::Rol | Mnemonic::Ror | Mnemonic::Rcl | Mnemonic::Rcr | Mnemonic::Shld | Mnemonic::Shrd => true,
        _ => instruction.has_repe_prefix() || instruction.has_repne_prefix(),
    };
    if has_count { 0 } else { groups(written & RflagsBits::CF != 0, written & OTHER_BITS == OTHER_BITS) }
}

pub fn decode(code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Decoded) {
    let mut decoder = decoder(code, address);
    let mut instruction = Instruction::default();
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        let mut inst = describe(&decoder, &instruction, code, flow(&instruction));
        inst.flags = flags_read(&instruction) | flags_overwritten(&instruction) << 4;
        out.hashes.push(hash::hash(&instruction, inst.flow, addresses));
        out.insts.push(inst);
    }
}

#[inline]
fn constants(instruction: &Instruction, addresses: &Range<u64>, mut found: impl FnMut(Constant)) {
    let displacement = instruction.memory_displacement64();
    if addresses.contains(&displacement)
        && instruction.memory_displ_size() >= 4
        && instruction.memory_base() != Register::RIP
    {
        found(Constant {
            at: instruction.ip(),
            value: displacement,
            is_dereferenced: instruction.mnemonic() != Mnemonic::Lea,
        });
    }
    let value = match instruction.op_kind(instruction.op_count().saturating_sub(1).min(3)) {
        OpKind::Immediate32 | OpKind::Immediate32to64 => instruction.immediate32().into(),
        OpKind::Immediate64 => instruction.immediate64(),
        _ => return,
    };
    if addresses.contains(&value) {
        found(Constant { at: instruction.ip(), value, is_dereferenced: false });
    }
}

pub fn scan(code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Scanned) {
    out.insts.clear();
    out.constants.clear();
    out.starts.clear();
    let skew = (address % 64) as usize;
    out.starts.resize((skew + code.len()).div_ceil(64), 0);
    out.is_open_ended = true;
    let mut decoder = decoder(code, address);
    let mut instruction = Instruction::default();
    // The last call, and the flags that nothing has overwritten since.
    let (mut call, mut from_call) = (0, 0);
    while decoder.can_decode() {
        let bit = skew + decoder.position();
        out.starts[bit / 64] |= 1 << (bit % 64);
        decoder.decode_out(&mut instruction);
        if from_call != 0 {
            out.insts[call].flags |= flags_read(&instruction) & from_call;
            from_call &= !flags_overwritten(&instruction);
        }
        if !addresses.is_empty() {
            constants(&instruction, addresses, |constant| out.constants.push(constant));
        }
        let flow = flow(&instruction);
        if flow == Flow::Nop {
            continue;
        }
        out.is_open_ended = flow.falls_through();
        if flow != Flow::Next || instruction.is_ip_rel_memory_operand() {
            if flow != Flow::Next {
                (call, from_call) =
                    (out.insts.len(), if matches!(flow, Flow::Call | Flow::IndirectCall) { ALL_FLAGS } else { 0 });
            }
            out.insts.push(describe(&decoder, &instruction, code, flow));
        }
    }
}

pub fn scan_blindly(code: &[u8], address: u64, addresses: &Range<u64>, found: &mut dyn FnMut(u64)) {
    let mut decoder = decoder(code, address);
    let mut instruction = Instruction::default();
    for offset in 0..code.len() {
        if decoder.set_position(offset).is_err() {
            break;
        }
        decoder.set_ip(address + offset as u64);
        decoder.decode_out(&mut instruction);
        if instruction.op0_kind() == OpKind::NearBranch64 {
            found(instruction.near_branch64());
        } else if instruction.memory_base() == Register::RIP {
            found(instruction.memory_displacement64());
        }
        constants(&instruction, addresses, |constant| found(constant.value));
    }
}

pub fn stub_slot(code: &[u8], address: u64) -> Option<(u64, bool)> {
    let mut is_pure = true;
    for instruction in decoder(code, address).into_iter().take(3) {
        match flow(&instruction) {
            Flow::IndirectJump if instruction.memory_base() == Register::RIP => {
                return Some((instruction.memory_displacement64(), is_pure));
            }
            Flow::Next if instruction.mnemonic() == Mnemonic::Endbr64 => {}
            // mold passes the slot's number in a register.
            Flow::Next if instruction.mnemonic() == Mnemonic::Mov => is_pure = false,
            _ => break,
        }
    }
    None
}

pub fn is_padding(code: &[u8]) -> bool {
    let is_filler = |instruction: Instruction| matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    code.iter().all(|&byte| byte == 0xcc) || decoder(code, 0).into_iter().all(is_filler)
}
