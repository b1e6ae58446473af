//! Hashes of single instructions that stay the same when code or data moves or registers are renamed.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::address::OldAddr;
use crate::arch::{Flow, InstHash, mix};

#[inline]
pub fn hash(instruction: &Instruction, flow: Flow, addresses: &Range<OldAddr>) -> InstHash {
    // A compiler adds jumps and flips conditions whenever it orders blocks anew.
    let mnemonic = match flow {
        Flow::Nop | Flow::Jump => return InstHash::default(),
        Flow::Branch(_) => Mnemonic::Jmp,
        _ => instruction.mnemonic(),
    };
    let operation = mix(1, mnemonic as u64);
    let (mut strict, mut constant) = (operation, 0);
    for operand in 0..instruction.op_count() {
        let (kind, number) = match instruction.op_kind(operand) {
            OpKind::Register => (1, instruction.op_register(operand).size() as u64),
            OpKind::Memory if matches!(instruction.memory_base(), Register::RIP | Register::RSP) => (2, 0),
            // A negative displacement is most likely a stack slot, whichever register holds the frame.
            OpKind::Memory => (3, (instruction.memory_displacement64() as i64).max(0) as u64),
            _ => instruction.try_immediate(operand).map_or((4, 0), |value| (5, value)),
        };
        let number = if addresses.contains(&OldAddr::new(number)) { 0 } else { number };
        if kind == 5 && number.wrapping_add(2) > 66 {
            constant = (mix(0, number) >> 48) as u16;
        }
        strict = mix(strict, number << 3 | kind);
    }
    let operation = if only_moves(instruction) { 0 } else { (operation >> 48) as u16 };
    InstHash { strict: (strict >> 32) as u32, operation, constant }
}

/// Whether this is the kind of instruction that comes and goes with register allocation.
fn only_moves(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Lea | Push | Pop | Movaps | Movups | Movdqa | Movdqu | Movq | Movd | Endbr64 => {
            true
        }
        Xor | Xorps | Pxor => instruction.op0_register() == instruction.op1_register(),
        Add | Sub => instruction.op0_register() == Register::RSP,
        _ => false,
    }
}
