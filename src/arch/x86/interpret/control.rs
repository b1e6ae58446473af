//! Jumps, calls and returns.

use iced_x86::{Code, FlowControl, Mnemonic};

use super::operands::{Lowering, RCX};
use crate::address::NewAddr;
use crate::arch::interpret::Onward;

/// `None` for an instruction that always runs on to the next.
pub fn transfer(it: &mut Lowering) -> Option<Onward> {
    let instruction = it.instruction;
    let target = NewAddr::new(instruction.near_branch_target());
    let onward = match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Call_rel32_64 => Onward::Jump(target),
        Code::Jmp_rm64 | Code::Call_rm64 => {
            let pointer = it.read(0);
            Onward::Through(it.code.copied(pointer, 8))
        }
        Code::Retnq | Code::Retnq_imm16 => {
            let pointer = it.code.temporary();
            it.pop_into(pointer, 8 + if instruction.op_count() == 1 { it.constant(0)? as u32 } else { 0 });
            Onward::Through(pointer)
        }
        Code::Jrcxz_rel8_64 => Onward::IfZero(RCX, target),
        _ if instruction.is_jcc_short_or_near() => Onward::If(it.condition()?, target),
        // No other thread can end a wait here. The string instructions are only taken upward.
        _ if matches!(instruction.mnemonic(), Mnemonic::Pause | Mnemonic::Hlt | Mnemonic::Std) => Onward::Stop,
        _ if instruction.flow_control() == FlowControl::Next => return None,
        _ => Onward::Stop,
    };
    if matches!(instruction.code(), Code::Call_rel32_64 | Code::Call_rm64) {
        it.push_value(NewAddr::new(instruction.next_ip()).into());
        return Some(onward.as_call());
    }
    Some(onward)
}
