//! Turns bytes into [`Inst`]s. The scan runs over all code of a binary, so its loop does as little as it can.

use std::ops::Range;

use iced_x86::{Decoder, FlowControl, Formatter, GasFormatter, Instruction, Mnemonic, OpKind, Register};

use super::common::{Direct, PLAIN_FORMS, Plain};
use super::encode::COUNTER_BRANCH;
use super::instructions::{decoder, flags_read, flags_written, instructions, move_to};
use super::{ENDBR64, X86, hash, llvm_names, spare};
use crate::address::OldAddr;
use crate::arch::{
    Condition, Constant, Decode, Decoded, Flags, Flow, Inst, LlvmName, Reference, Scanned, SpareUse, Stub,
};

const LOCK: u8 = 0xf0;
/// A shorter instruction has no constant of 32 bits.
const LEAST_WITH_CONSTANT: u8 = 5;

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
        let (forms, mut is_straight, mut position) = (&*PLAIN_FORMS, true, 0);
        let longest_plain = if addresses.is_empty() { u8::MAX } else { LEAST_WITH_CONSTANT - 1 };
        while let rest @ [_, ..] = &code[position..] {
            let bit = skew + position;
            out.starts[bit / 64] |= 1 << (bit % 64);
            let says_nothing = |plain: &Plain| {
                !plain.may_name_spare & !plain.flags_in_doubt.intersects(from_call) & (plain.len <= longest_plain)
            };
            if let Some(plain) = forms.read(rest).filter(says_nothing) {
                (from_call, out.is_open_ended) = (from_call - plain.flags_written, true);
                position += usize::from(plain.len);
                continue;
            }
            let needs_decoder = |direct: &Direct| {
                direct.flow.is_branch() && (!from_call.is_empty() || matches!(rest, [_, 1, LOCK, ..]))
            };
            let inst = if let Some(Direct { flow, len, distance }) = Direct::read(rest).filter(|it| !needs_decoder(it))
            {
                let inst = Inst::new(address + position as u64, len, flow);
                position += usize::from(len);
                Inst { target: inst.end().offset(distance), field: len.saturating_sub(4), ..inst }
            } else {
                move_to(&mut decoder, address, position);
                decoder.decode_out(&mut instruction);
                if !from_call.is_empty() {
                    out.insts[call].flags_read |= flags_read(&instruction) & from_call;
                    from_call -= flags_written(&instruction);
                }
                let with_lock = with_optional_lock(&mut decoder, &mut instruction, code);
                position = decoder.position();
                if !addresses.is_empty() {
                    constants(&instruction, addresses, |constant| out.constants.push(constant));
                }
                let flow = flow(&instruction, &code[..position]);
                if flow == Flow::Nop {
                    continue;
                } else if flow == Flow::IndirectCall {
                    out.spare |= spare::of_indirect_call(&instruction);
                }
                if spare::is_named(&instruction) {
                    spare::note(&instruction, is_straight, &mut out.spare);
                }
                if flow == Flow::Next && !instruction.is_ip_rel_memory_operand() {
                    out.is_open_ended = true;
                    continue;
                }
                with_lock.unwrap_or_else(|| describe(&decoder, &instruction, flow))
            };
            out.is_open_ended = inst.flow.falls_through();
            if inst.flow != Flow::Next {
                is_straight = false;
                out.spare |= if inst.flow == Flow::Call { SpareUse::CALLS_DIRECTLY } else { SpareUse::empty() };
                (call, from_call) =
                    (out.insts.len(), if inst.flow.is_call() { Flags::CONDITIONS } else { Flags::empty() });
            }
            out.insts.push(inst);
        }
    }

    fn scan_blindly(&self, code: &[u8], address: OldAddr, addresses: &Range<OldAddr>, found: &mut dyn FnMut(OldAddr)) {
        let mut decoder = decoder(code, address);
        let mut instruction = Instruction::default();
        for offset in 0..code.len() {
            move_to(&mut decoder, address, offset);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::AddrRange;

    #[test]
    fn the_scan_finds_what_decoding_all_finds() {
        let (mut random, mut scanned) = (fastrand::Rng::with_seed(1), Scanned::default());
        let (start, none) = (OldAddr::new(0x1003), Range::default());
        let essence = |inst: &Inst| (inst.code(), inst.flow, inst.target, inst.reference, inst.field);
        for _ in 0..2000 {
            let usual = [0x0f, 0x48, 0x49, 0x74, 0x84, 0x8b, 0xe8, 0xeb, 1, LOCK];
            let byte = |random: &mut fastrand::Rng| usual.get(random.usize(..20)).copied().unwrap_or(random.u8(..));
            let (code, mut all) = (Vec::from_iter((0..200).map(|_| byte(&mut random))), Decoded::default());
            X86.decode(&code, start, &none, &mut all);
            X86.scan(&code, start, &none, &mut scanned);
            let starts = start.span(200u64).every(1).filter(|at| {
                let bit = at.get() as usize - 0x1000;
                scanned.starts[bit / 64] >> (bit % 64) & 1 == 1
            });
            assert_eq!(Vec::from_iter(starts), Vec::from_iter(all.insts.iter().map(|inst| inst.address)));
            all.insts.retain(|inst| !matches!(inst.flow, Flow::Next | Flow::Nop) || inst.reference != Reference::None);
            assert!(scanned.insts.iter().map(essence).eq(all.insts.iter().map(essence)), "{code:x?}");
        }
    }
}
