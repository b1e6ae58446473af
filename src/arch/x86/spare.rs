//! What instructions do with `%r11`, which the calling convention neither keeps nor passes anything in.

use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register};

use crate::arch::SpareUse;

/// The scan asks this of every instruction.
#[inline(always)]
pub fn is_named(instruction: &Instruction) -> bool {
    const IS_SPARE: [bool; 256] = {
        let mut table = [false; 256];
        table[Register::R11L as usize] = true;
        table[Register::R11W as usize] = true;
        table[Register::R11D as usize] = true;
        table[Register::R11 as usize] = true;
        table
    };
    let is = |register: Register| IS_SPARE[register as usize];
    is(instruction.op0_register())
        | is(instruction.op1_register())
        | is(instruction.op2_register())
        | is(instruction.memory_base())
        | is(instruction.memory_index())
}

/// What a call through a register or memory says.
pub fn of_indirect_call(call: &Instruction) -> SpareUse {
    match (call.memory_base(), call.memory_index(), call.memory_displacement64()) {
        // So is a TLS descriptor called, which keeps every other register.
        (Register::RAX, Register::None, 0) => SpareUse::empty(),
        (Register::RSP | Register::RBP, ..) => SpareUse::CALLS_VALUE,
        _ if call.op0_kind() == OpKind::Register => SpareUse::CALLS_VALUE,
        _ => SpareUse::CALLS_UNKNOWN,
    }
}

/// Adds what an instruction does that names the register. `is_straight` says that no transfer has come before it.
#[cold]
pub fn note(instruction: &Instruction, is_straight: bool, known: &mut SpareUse) {
    thread_local!(static FACTORY: std::cell::RefCell<InstructionInfoFactory> = InstructionInfoFactory::new().into());
    known.insert(SpareUse::NAMED);
    // Compilers also spill it when it stands for a variable that has no value yet.
    let is_spill = instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_kind() == OpKind::Memory
        && matches!(instruction.memory_base(), Register::RSP | Register::RBP)
        && instruction.memory_index() == Register::None;
    if is_spill || instruction.mnemonic() == Mnemonic::Push || known.contains(SpareUse::OVERWRITTEN) {
        return;
    }
    let is_read = FACTORY.with_borrow_mut(|factory| {
        let used = factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers();
        used.iter().any(|used| used.register().full_register() == Register::R11 && used.access() != OpAccess::Write)
    });
    // Subtracting a register from itself with the carry makes a mask, whatever it held.
    let is_mask = instruction.mnemonic() == Mnemonic::Sbb && instruction.op0_register() == instruction.op1_register();
    known.insert(match is_read && !is_mask {
        true if is_straight => SpareUse::READ | SpareUse::READ_AT_ONCE,
        true => SpareUse::READ,
        false => SpareUse::OVERWRITTEN,
    });
}
