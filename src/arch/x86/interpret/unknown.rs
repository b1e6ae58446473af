//! Instructions with no translation: all that they write becomes unknown.

use iced_x86::{InstructionInfoFactory, Mnemonic, Register, RflagsBits};

use super::operands::{FIRST_MASK, Lowering, whole};
use crate::arch::interpret::Onward;
use crate::arch::interpret::micro::{CARRY, OVERFLOW, PARITY, Reg, SIGN, VectorOp, VectorReg, ZERO};
use crate::arch::x86::instructions::writes;

pub fn forget_results(it: &mut Lowering) -> Onward {
    let (instruction, mut factory) = (it.instruction, InstructionInfoFactory::new());
    let info = factory.info(instruction);
    // Saved processor state is of no fixed size, and is not accounted for in registers. Skipping it would be wrong.
    if instruction.is_save_restore_instruction() || matches!(instruction.mnemonic(), Mnemonic::Wrfsbase) {
        return Onward::Stop;
    }
    if info.used_memory().iter().any(|memory| writes(memory.access())) {
        let size = instruction.memory_size().size();
        let is_named =
            (0..instruction.op_count()).any(|operand| it.is_memory(operand) && writes(info.op_access(operand)));
        if !is_named || !(1..=VectorReg::SIZE.into()).contains(&size) {
            return Onward::Stop;
        }
        let at = it.location();
        it.code.push_vector(VectorOp::Store { from: VectorReg::UNKNOWN, at, size: size as u8 });
    }
    let written = info.used_registers().iter().filter(|used| writes(used.access())).map(|used| used.register());
    for register in written {
        if register.is_vector_register() {
            it.code.copy_vector(VectorReg(register.number() as u8), VectorReg::UNKNOWN, 0..register.size() as u8);
        } else if register.is_k() || (register.is_gpr() && whole(register).0 < FIRST_MASK) {
            it.code.assign(whole(register), Reg::UNKNOWN, 8);
        } else if register.is_gpr() || register == Register::FS {
            return Onward::Stop;
        }
    }
    use RflagsBits as R;
    let flags = [(R::CF, CARRY), (R::ZF, ZERO), (R::SF, SIGN), (R::OF, OVERFLOW), (R::PF, PARITY)].into_iter();
    it.code.forget_flags(flags.filter(|(bit, _)| instruction.rflags_modified() & bit != 0).map(|(_, flag)| flag).sum());
    Onward::Next
}
