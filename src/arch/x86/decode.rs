//! Turns bytes into [`Inst`]s. The scan runs over all code of a binary, so its loop does as little as it can.

use std::ops::Range;

use iced_x86::{Decoder, FlowControl, Formatter, GasFormatter, Instruction, Mnemonic, OpKind, Register};

use super::encode::COUNTER_BRANCH;
use super::instructions::{decoder, flags_read, flags_written, instructions};
use super::{ENDBR64, X86, hash, llvm_names, spare};
use crate::address::OldAddr;
use crate::arch::{Condition, Constant, Decode, Decoded, Flags, Flow, Inst, LlvmName, Reference, Scanned, SpareUse, Stub};

/// `code` ends with the instruction.
#[inline(always)]
fn flow(instruction: &Instruction, code: &[u8]) -> Flow {
    use iced_x86::Code::*;
    match instruction.flow_control() {
        FlowControl::Next if instruction.mnemonic() == Mnemonic::Nop => Flow::Nop,
        FlowControl::Next if instruction.code() == Hlt => Flow::Stop,
        FlowControl::Next => Flow::Next,
        FlowControl::ConditionalBranch => Flow::Branch(condition(instruction, &code[code.len() - instruction.len()..])),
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

#[inline(always)]
fn describe(decoder: &Decoder, instruction: &Instruction, flow: Flow) -> Inst {
    let mut inst = Inst::new(OldAddr::new(instruction.ip()), instruction.len() as u8, flow);
    if flow.is_direct() || (flow == Flow::Unsupported && instruction.mnemonic() == Mnemonic::Xbegin) {
        (inst.target, inst.field) = (OldAddr::new(instruction.near_branch64()), inst.len.saturating_sub(4));
    } else if instruction.memory_base() == Register::RIP && flow != Flow::Nop {
        inst.target = OldAddr::new(instruction.memory_displacement64());
        inst.field = decoder.get_constant_offsets(instruction).displacement_offset() as u8;
        inst.reference = if instruction.mnemonic() == Mnemonic::Lea { Reference::Address } else { Reference::Memory };
    } else if instruction.memory_base() == Register::EIP {
        inst.flow = Flow::Unsupported;
    }
    inst
}

/// glibc branches over a `lock` prefix while a program has one thread. If `instruction` is such a branch, this reads on
/// to the instruction behind it, and returns both as one that can be copied as it is.
#[inline(always)]
fn with_optional_lock(decoder: &mut Decoder, instruction: &mut Instruction, code: &[u8]) -> Option<Inst> {
    const LOCK: u8 = 0xf0;
    let at = decoder.position();
    if !instruction.is_jcc_short() || !matches!(code[at - 1..], [1, LOCK, ..]) {
        return None;
    }
    let branch = *instruction;
    decoder.decode_out(instruction);
    let locked = describe(decoder, instruction, flow(instruction, &code[..decoder.position()]));
    Some(Inst {
        address: OldAddr::new(branch.ip()),
        len: locked.len + branch.len() as u8,
        field: locked.field + branch.len() as u8,
        flags_read: flags_read(&branch) | flags_read(instruction),
        flags_written: flags_written(instruction),
        ..locked
    })
}

/// The low half of a `jcc` opcode, or the opcode and address size of `loop` and `jrcxz`.
fn condition(instruction: &Instruction, bytes: &[u8]) -> Condition {
    if instruction.is_jcc_near() {
        return Condition(u32::from(bytes[bytes.len() - 5] & 0xf));
    }
    let (prefixes, opcode) = (&bytes[..bytes.len() - 2], u32::from(bytes[bytes.len() - 2]));
    if instruction.is_jcc_short() {
        Condition(opcode & 0xf)
    } else {
        Condition(COUNTER_BRANCH | u32::from(prefixes.contains(&0x67)) << 8 | opcode)
    }
}

#[inline]
fn constants(instruction: &Instruction, addresses: &Range<OldAddr>, mut found: impl FnMut(Constant)) {
    let (at, value) = (OldAddr::new(instruction.ip()), OldAddr::new(instruction.memory_displacement64()));
    if addresses.contains(&value) && instruction.memory_displ_size() >= 4 && instruction.memory_base() != Register::RIP
    {
        found(Constant { at, value, is_dereferenced: instruction.mnemonic() != Mnemonic::Lea });
    }
    let value = OldAddr::new(match instruction.op_kind(instruction.op_count().saturating_sub(1).min(3)) {
        OpKind::Immediate32 | OpKind::Immediate32to64 => instruction.immediate32().into(),
        OpKind::Immediate64 => instruction.immediate64(),
        _ => return,
    });
    if addresses.contains(&value) {
        found(Constant { at, value, is_dereferenced: false });
    }
}

impl Decode for X86 {
    fn decode(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, out: &mut Decoded) {
        let mut decoder = decoder(code, address);
        let mut instruction = Instruction::default();
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            let inst = with_optional_lock(&mut decoder, &mut instruction, code).unwrap_or_else(|| Inst {
                flags_read: flags_read(&instruction),
                flags_written: flags_written(&instruction),
                ..describe(&decoder, &instruction, flow(&instruction, &code[..decoder.position()]))
            });
            out.hashes.push(hash::hash(&instruction, inst.flow, addresses));
            out.insts.push(inst);
        }
    }

    fn scan(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, out: &mut Scanned) {
        out.reset(address, code.len());
        let skew = (address.get() % 64) as usize;
        let mut decoder = decoder(code, address);
        let mut instruction = Instruction::default();
        // The last call, and the flags that nothing has overwritten since.
        let (mut call, mut from_call) = (0, Flags::empty());
        let mut is_straight = true;
        while decoder.can_decode() {
            let bit = skew + decoder.position();
            out.starts[bit / 64] |= 1 << (bit % 64);
            decoder.decode_out(&mut instruction);
            if !from_call.is_empty() {
                out.insts[call].flags_read |= flags_read(&instruction) & from_call;
                from_call -= flags_written(&instruction);
            }
            let with_lock = with_optional_lock(&mut decoder, &mut instruction, code);
            if !addresses.is_empty() {
                constants(&instruction, addresses, |constant| out.constants.push(constant));
            }
            let flow = flow(&instruction, &code[..decoder.position()]);
            if flow == Flow::Nop {
                continue;
            }
            if spare::is_named(&instruction) {
                spare::note(&instruction, is_straight, &mut out.spare);
            }
            out.is_open_ended = flow.falls_through();
            if flow != Flow::Next || instruction.is_ip_rel_memory_operand() {
                if flow != Flow::Next {
                    is_straight = false;
                    out.spare |= match flow {
                        Flow::Call => SpareUse::CALLS_DIRECTLY,
                        Flow::IndirectCall => spare::of_indirect_call(&instruction),
                        _ => SpareUse::empty(),
                    };
                    (call, from_call) =
                        (out.insts.len(), if flow.is_call() { Flags::CONDITIONS } else { Flags::empty() });
                }
                out.insts.push(with_lock.unwrap_or_else(|| describe(&decoder, &instruction, flow)));
            }
        }
    }

    fn scan_blindly(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, found: &mut dyn FnMut(OldAddr)) {
        let mut decoder = decoder(code, address);
        let mut instruction = Instruction::default();
        for offset in 0..code.len() {
            if decoder.set_position(offset).is_err() {
                break;
            }
            decoder.set_ip(address.get() + offset as u64);
            decoder.decode_out(&mut instruction);
            if instruction.op0_kind() == OpKind::NearBranch64 {
                found(OldAddr::new(instruction.near_branch64()));
            } else if instruction.memory_base() == Register::RIP {
                found(OldAddr::new(instruction.memory_displacement64()));
            }
            constants(&instruction, addresses, |constant| found(constant.value));
        }
    }

    fn stub(&self, code: &[u8], address: OldAddr) -> Option<Stub> {
        let mut is_pure = true;
        for instruction in decoder(code, address).into_iter().take(3) {
            match instruction.mnemonic() {
                _ if instruction.code() == iced_x86::Code::Jmp_rm64 && instruction.memory_base() == Register::RIP => {
                    return Some(Stub { slot: OldAddr::new(instruction.memory_displacement64()), is_pure });
                }
                Mnemonic::Endbr64 => {}
                // mold passes the slot's number in a register.
                Mnemonic::Mov => is_pure = false,
                _ => break,
            }
        }
        None
    }

    fn are_starts_telling(&self) -> bool {
        true
    }

    fn find_loads(&self, code: &[u8], found: &mut dyn FnMut(u8, bool)) {
        for instruction in decoder(code, OldAddr::ZERO) {
            let mut operands = (0..instruction.op_count()).filter(|&at| instruction.op_kind(at) == OpKind::Memory);
            let is_load = match instruction.mnemonic() {
                Mnemonic::Lea | Mnemonic::Nop => false,
                Mnemonic::Mov | Mnemonic::Movups | Mnemonic::Movaps => operands.any(|at| at > 0),
                _ => operands.next().is_some(),
            };
            found(instruction.len() as u8, is_load);
        }
    }

    fn is_padding(&self, code: &[u8]) -> bool {
        let is_filler = |instruction: Instruction| matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        code.iter().all(|&byte| byte == 0xcc) || instructions(code).all(is_filler)
    }

    fn landing_marker(&self, code: &[u8]) -> u64 {
        if code.starts_with(&ENDBR64) { ENDBR64.len() as u64 } else { 0 }
    }

    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize) {
        let instruction = decoder(code, OldAddr::new(address)).decode();
        let mut formatter = GasFormatter::new();
        formatter.options_mut().set_uppercase_hex(false);
        formatter.options_mut().set_branch_leading_zeros(false);
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        (text, instruction.len().max(1))
    }

    fn llvm_names<'c>(&self, code: &'c [u8]) -> Box<dyn Iterator<Item = (Option<&'c LlvmName>, &'c LlvmName)> + 'c> {
        Box::new(llvm_names::of(code))
    }
}
