//! Recognises the instructions of inlined callees, guarded calls and the start-up routine.

use iced_x86::{
    Code, ConditionCode, Decoder, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use crate::address::NewAddr;
use crate::arch::Carrier;
use crate::arch::check::{Guard, Indirect, Operand, Routine, SelectionCode, SelectionSource as Source};
use crate::arch::x86::instructions::{decoder, instructions};

const KEPT_FOR_CALLER: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

pub fn is_frameless(code: &[u8]) -> bool {
    thread_local!(static FACTORY: std::cell::RefCell<InstructionInfoFactory> = InstructionInfoFactory::new().into());
    FACTORY.with_borrow_mut(|factory| {
        instructions(code).all(|instruction| {
            !factory.info(&instruction).used_registers().iter().any(|used| {
                let is_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                let register = used.register().full_register();
                register == Register::RSP || (!is_read && KEPT_FOR_CALLER.contains(&register))
            })
        })
    })
}

fn first_operand(instruction: &Instruction) -> Operand {
    if instruction.op0_kind() == OpKind::Register {
        return Operand(instruction.op0_register() as u128);
    }
    memory_operand(instruction)
}

fn memory_operand(instruction: &Instruction) -> Operand {
    // Other segment prefixes are ignored, or mean something else.
    let segment = Some(instruction.segment_prefix()).filter(|segment| matches!(segment, Register::FS | Register::GS));
    let registers = [segment.unwrap_or(Register::None), instruction.memory_base(), instruction.memory_index()];
    let form =
        registers.iter().fold(instruction.memory_index_scale().into(), |form: u128, &next| form << 16 | next as u128);
    Operand(form << 64 | u128::from(instruction.memory_displacement64()))
}

pub fn indirect(instruction: &Instruction) -> Option<Indirect> {
    matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64).then(|| Indirect {
        len: instruction.len(),
        is_call: instruction.code() == Code::Call_rm64,
        operand: first_operand(instruction),
        needs_marker: instruction.segment_prefix() != Register::DS,
    })
}

pub fn names_spare(code: &[u8]) -> bool {
    instructions(code).any(|instruction| {
        let operands = (0..instruction.op_count()).map(|at| instruction.op_register(at));
        let mut all = operands.chain([instruction.memory_base(), instruction.memory_index()]);
        all.any(|register| register.full_register() == Register::R11)
    })
}

/// `call *(%rax)` may be for a TLS descriptor. A register or a stack slot may hold a constant, if all calls are made so.
pub fn calls_unknown_pointer(code: &[u8]) -> bool {
    let (mut has_direct, mut has_pointer) = (false, false);
    instructions(code).any(|call| {
        let operand = (call.memory_base(), call.memory_index(), call.memory_displacement64());
        let is_pointer = call.code() == Code::Call_rm64 && operand != (Register::RAX, Register::None, 0);
        has_direct |= call.code() == Code::Call_rel32_64;
        has_pointer |= is_pointer;
        let is_in_object = call.op0_kind() == OpKind::Memory && !matches!(operand.0, Register::RSP | Register::RBP);
        (is_pointer && is_in_object) || (has_direct && has_pointer)
    })
}

/// Whether the memory operand lies so many bytes below the stack pointer.
fn is_below_stack(instruction: &Instruction, bytes: i64) -> bool {
    let operand = (instruction.memory_base(), instruction.memory_index(), instruction.memory_displacement64() as i64);
    operand == (Register::RSP, Register::None, -bytes)
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
}

pub fn call_of_selection(call: &Instruction) -> Option<(Carrier, usize)> {
    let carrier = match call.op0_register() {
        Register::R11 => Carrier::Spare,
        _ => is_below_stack(call, 16).then_some(Carrier::Overwritten)?,
    };
    (call.code() == Code::Call_rm64).then(|| (carrier, call.len()))
}

/// What `load` puts in its register.
fn source_of(load: &Instruction) -> Option<Source> {
    match load.code() {
        Code::Lea_r64_m if load.memory_base() == Register::RIP => {
            Some(Source::Relative(NewAddr::new(load.memory_displacement64())))
        }
        Code::Mov_r64_rm64 if load.op1_kind() == OpKind::Memory => Some(Source::Operand(memory_operand(load))),
        Code::Mov_r64_rm64 => Some(Source::Operand(Operand(load.op1_register() as u128))),
        _ => None,
    }
}

pub fn selection(code: &[u8], address: NewAddr) -> Option<SelectionCode> {
    let mut decoder = decoder(code, address);
    let first = decoder.decode();
    let carrier = if first.op0_register() == Register::R11 { Carrier::Spare } else { Carrier::Overwritten };
    let (source, last) = match first.code() {
        _ if carrier == Carrier::Spare => (source_of(&first)?, first),
        Code::Mov_rm64_imm32 if is_below_stack(&first, 16) => {
            (Source::Absolute(NewAddr::new(first.immediate(1))), first)
        }
        Code::Mov_rm64_r64 if is_below_stack(&first, 16) => {
            (Source::Operand(Operand(first.op1_register() as u128)), first)
        }
        Code::Mov_rm64_r64 if is_below_stack(&first, 24) => {
            let [load, store, restore] = [(); 3].map(|()| decoder.decode());
            let is_sound = [store.code(), restore.code()] == [Code::Mov_rm64_r64, Code::Mov_r64_rm64]
                && [first.op1_register(), load.op0_register(), store.op1_register(), restore.op0_register()]
                    == [Register::RCX; 4]
                && is_below_stack(&store, 16)
                && is_below_stack(&restore, 24)
                && !may_be_below_stack(&load);
            (source_of(&load)?, is_sound.then_some(restore)?)
        }
        _ => return None,
    };
    Some(SelectionCode { end: NewAddr::new(last.next_ip()), source, carrier })
}

fn may_be_below_stack(instruction: &Instruction) -> bool {
    instruction.memory_base() == Register::RSP
        && (instruction.memory_index() != Register::None || (instruction.memory_displacement64() as i64) < 0)
}

/// Where addresses are not fixed, a register is borrowed to form one, and is kept at the far end of the red zone.
fn relative_comparison(decoder: &mut Decoder, save: &Instruction) -> Option<(Instruction, u64)> {
    let [form, compare, restore] = [(); 3].map(|()| decoder.decode());
    let register = save.op1_register();
    let used = [compare.op0_register(), compare.memory_base(), compare.memory_index()].map(Register::full_register);
    let is_sound = [save, &form, &compare, &restore].map(Instruction::code)
        == [Code::Mov_rm64_r64, Code::Lea_r64_m, Code::Cmp_rm64_r64, Code::Mov_r64_rm64]
        && is_below_stack(save, 128)
        && is_below_stack(&restore, 128)
        && form.memory_base() == Register::RIP
        && [form.op0_register(), compare.op1_register(), restore.op0_register()] == [register; 3]
        && [Register::RCX, Register::RDX, Register::RSI].contains(&register)
        && !used.contains(&register)
        && !may_be_below_stack(&compare);
    is_sound.then(|| (compare, form.memory_displacement64()))
}

pub fn guard(code: &[u8], address: NewAddr) -> Option<Guard> {
    let mut decoder = decoder(code, address);
    let first = decoder.decode();
    let is_absolute = first.code() == Code::Cmp_rm64_imm32;
    let (compare, expected) = match first.code() {
        Code::Cmp_rm64_imm32 => (first, first.immediate(1)),
        Code::Mov_rm64_r64 => relative_comparison(&mut decoder, &first)?,
        Code::Lea_r64_m if (first.op0_register(), first.memory_base()) == (Register::R11, Register::RIP) => {
            let is_sound =
                |next: &Instruction| (next.code(), next.op1_register()) == (Code::Cmp_rm64_r64, Register::R11);
            (Some(decoder.decode()).filter(is_sound)?, first.memory_displacement64())
        }
        _ => return None,
    };
    let (end, [if_equal, otherwise]) = on_equality(&decoder.decode())?;
    let (operand, expected, needs_call) =
        (first_operand(&compare), NewAddr::new(expected), first.code() == Code::Lea_r64_m);
    let carrier = if needs_call { Carrier::Spare } else { Carrier::Overwritten };
    Some(Guard { end, operand, expected, is_absolute, needs_call, carrier, if_equal, otherwise })
}

/// The end of a branch on equality, and where it goes on if that holds and if not.
pub fn on_equality(branch: &Instruction) -> Option<(NewAddr, [NewAddr; 2])> {
    let [taken, end] = [branch.near_branch64(), branch.next_ip()].map(NewAddr::new);
    match branch.condition_code() {
        _ if !branch.is_jcc_short_or_near() => None,
        ConditionCode::e => Some((end, [taken, end])),
        ConditionCode::ne => Some((end, [end, taken])),
        _ => None,
    }
}

/// Accepts a routine that saves each register before it changes it, and whose system calls all advise huge pages.
/// `%rax`, `%rcx` and `%r11` hold nothing at an entry point or an initializer.
pub fn start_up_routine(code: &[u8], address: NewAddr) -> Option<(Routine, NewAddr)> {
    const MADVISE: u32 = 28;
    const MADV_HUGEPAGE: u32 = 14;
    let mut instructions = decoder(code, address).into_iter();
    instructions.next().filter(|marker| marker.code() == Code::Endbr64)?;
    let (mut saved, mut depths) = (Vec::new(), Vec::new());
    let (mut changed, mut number, mut advice) = (Vec::new(), None, None);
    for instruction in instructions {
        let (register, end) = (instruction.op0_register().full_register(), NewAddr::new(instruction.next_ip()));
        match instruction.code() {
            Code::Push_r64 if register != Register::RSP && !changed.contains(&register) => saved.push(register),
            Code::Pop_r64 if saved.pop() == Some(register) => changed.retain(|&other| other != register),
            Code::Mov_r32_imm32 if register == Register::RAX => number = Some(instruction.immediate32()),
            Code::Mov_r32_imm32 | Code::Lea_r64_m if saved.contains(&register) && register != Register::RAX => {
                changed.push(register);
            }
            Code::Syscall if (number.take(), advice) == (Some(MADVISE), Some(MADV_HUGEPAGE)) => continue,
            Code::Jmp_rel32_64 if saved.is_empty() => {
                return Some((Routine { end, depths }, NewAddr::new(instruction.near_branch64())));
            }
            _ => return None,
        }
        if register == Register::RDX {
            advice = (instruction.code() == Code::Mov_r32_imm32).then(|| instruction.immediate32());
        }
        if matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop) {
            number = None;
            depths.push((end, 8 * saved.len() as u32));
        }
    }
    None
}
