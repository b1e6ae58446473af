//! What LLVM calls an instruction, which is what BOLT's hashes are made of.
//!
//! LLVM's opcode names are mostly regular: the mnemonic, the operand size, and a letter for each operand, as in
//! `ADD64mi8`. The rules here cover the integer and SSE instructions that compilers use. A wrong name is harmless:
//! it makes one function look edited, to BOLT or to us.

use std::sync::{LazyLock, OnceLock};

use iced_x86::{Code, Instruction, Mnemonic, OpKind};

use super::instructions::instructions;
use crate::arch::LlvmName;

pub fn of(code: &[u8]) -> impl Iterator<Item = (Option<&LlvmName>, &LlvmName)> {
    type Cache = Vec<[OnceLock<LlvmName>; 2]>;
    static CACHE: LazyLock<Cache> = LazyLock::new(|| Code::values().map(|_| Default::default()).collect());
    static LOCK: LazyLock<LlvmName> =
        LazyLock::new(|| LlvmName { opcode: "LOCK_PREFIX".into(), mnemonic: "lock".into() });
    instructions(code).map(|instruction| {
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let names = CACHE[instruction.code() as usize][usize::from(has_memory)].get_or_init(|| name(&instruction));
        (instruction.has_lock_prefix().then(|| &*LOCK), names)
    })
}

fn bits(instruction: &Instruction, operand: u32) -> usize {
    match instruction.op_kind(operand) {
        OpKind::Register => 8 * instruction.op_register(operand).size(),
        _ => 8 * instruction.memory_size().size(),
    }
}

fn suffix(bits: usize) -> &'static str {
    match bits {
        8 => "b",
        16 => "w",
        32 => "l",
        _ => "q",
    }
}

/// A letter for each operand.
fn form(instruction: &Instruction) -> String {
    let letter = |kind| match kind {
        OpKind::Register => 'r',
        OpKind::Memory => 'm',
        _ => 'i',
    };
    instruction.op_kinds().map(letter).collect()
}

fn name(instruction: &Instruction) -> LlvmName {
    let lower = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let is_vector = (0..instruction.op_count()).any(|operand| instruction.op_register(operand).is_vector_register());
    let (opcode, mnemonic) = match fixed(instruction) {
        Some((opcode, mnemonic)) => (opcode.into(), mnemonic.into()),
        None if is_vector => vector(instruction, lower),
        None => integer(instruction, lower),
    };
    LlvmName { opcode, mnemonic }
}

fn fixed(instruction: &Instruction) -> Option<(&'static str, &'static str)> {
    let by_operand = |register, memory| if instruction.op0_kind() == OpKind::Memory { memory } else { register };
    Some(match instruction.code() {
        _ if instruction.is_jcc_short_or_near() => ("JCC_1", "JMP"),
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => ("JMP_4", "jmp"),
        Code::Jmp_rm64 => (by_operand("JMP64r", "JMP64m"), "jmpq*"),
        Code::Call_rel32_64 => ("CALL64pcrel32", "callq"),
        Code::Call_rm64 => (by_operand("CALL64r", "CALL64m"), "callq*"),
        Code::Retnq => ("RET64", "retq"),
        Code::Leaveq => ("LEAVE64", "leave"),
        Code::Ud2 => ("TRAP", "ud2"),
        Code::Nopw | Code::Nopd | Code::Nopq => ("NOOP", "nop"),
        Code::Nop_rm16 => ("NOOPW", "nopw"),
        Code::Nop_rm32 => ("NOOPL", "nopl"),
        Code::Cwde => ("CWDE", "cwtl"),
        Code::Cdqe => ("CDQE", "cltq"),
        Code::Cdq => ("CDQ", "cltd"),
        Code::Cqo => ("CQO", "cqto"),
        Code::Lea_r32_m => ("LEA64_32r", "leal"),
        Code::Lea_r64_m => ("LEA64r", "leaq"),
        Code::Mov_r64_imm64 => ("MOV64ri", "movabsq"),
        Code::Pushq_imm8 => ("PUSH64i8", "pushq"),
        Code::Pushq_imm32 => ("PUSH64i32", "pushq"),
        Code::Push_rm64 => (by_operand("PUSH64rmr", "PUSH64rmm"), "pushq"),
        Code::Xchg_r32_EAX => ("XCHG32ar", "xchgl"),
        Code::Xchg_r64_RAX => ("XCHG64ar", "xchgq"),
        Code::Stosb_m8_AL => ("STOSB", "stosb%al,"),
        Code::Stosd_m32_EAX => ("STOSL", "stosl%eax,"),
        Code::Stosq_m64_RAX => ("STOSQ", "stosq%rax,"),
        Code::Movsb_m8_m8 => ("MOVSB", "movsb"),
        Code::Movsd_m32_m32 => ("MOVSL", "movsl"),
        Code::Movsq_m64_m64 => ("MOVSQ", "movsq"),
        Code::Movd_rm32_xmm => (by_operand("MOVPDI2DIrr", "MOVPDI2DImr"), "movd"),
        Code::Movq_rm64_xmm => ("MOVPQIto64rr", "movq"),
        Code::Movq_xmm_rm64 => ("MOV64toPQIrr", "movq"),
        Code::Movq_xmmm64_xmm => (by_operand("MOVPQI2QIrr", "MOVPQI2QImr"), "movq"),
        Code::Movq_xmm_xmmm64 if instruction.op1_kind() == OpKind::Memory => ("MOVQI2PQIrm", "movq"),
        Code::Movq_xmm_xmmm64 => ("MOVZPQILo2PQIrr", "movq"),
        _ => return None,
    })
}

fn integer(instruction: &Instruction, lower: String) -> (String, String) {
    use Mnemonic::*;
    let (upper, mut form, code) = (lower.to_uppercase(), form(instruction), format!("{:?}", instruction.code()));
    let size = if form.is_empty() { 0 } else { bits(instruction, 0) };
    let mut mnemonic = format!("{lower}{}", suffix(size));
    match instruction.mnemonic() {
        _ if form.is_empty() || lower.starts_with("prefetch") => return (upper, lower),
        _ if lower.starts_with("set") => return (format!("SETCC{form}"), "set".into()),
        _ if lower.starts_with("cmov") => return (format!("CMOV{size}{form}"), "cmov".into()),
        Movzx | Movsx | Movsxd => {
            let from = bits(instruction, 1);
            return (
                format!("{}{size}{form}{from}", &upper[..5]),
                format!("{}{}{}", &lower[..4], suffix(from), suffix(size)),
            );
        }
        Xchg | Xadd | Cmpxchg if form == "mr" => form = "rm".into(),
        _ if code.ends_with("_CL") => {
            form.replace_range(form.len() - 1.., "CL");
            mnemonic += "%cl,";
        }
        _ if code.ends_with("_1") => form.replace_range(1.., "1"),
        Shl | Shr | Sar | Rol | Ror | Rcl | Rcr => {}
        _ if ["_AL_imm", "_AX_imm", "_EAX_imm", "_RAX_imm"].iter().any(|form| code.contains(form)) => {
            form = format!("i{}", size.min(32));
        }
        _ if code.ends_with("imm8") && size > 8 => form += "8",
        _ if code.ends_with("imm32") && size == 64 => form += "32",
        _ => {}
    }
    (format!("{upper}{size}{form}"), mnemonic)
}

fn vector(instruction: &Instruction, lower: String) -> (String, String) {
    use Mnemonic::*;
    let (mut upper, mut form, mut mnemonic) = (lower.to_uppercase(), form(instruction), lower.clone());
    let is_wide = |operand| bits(instruction, operand) == 64;
    let mut is_intrinsic = lower.ends_with("sd") || lower.ends_with("ss");
    match instruction.mnemonic() {
        Movd => upper = "MOVDI2PDI".into(),
        Pshufd | Pshufhw | Pshuflw => drop(form.remove(0)),
        Sqrtsd | Sqrtss => drop(form.remove(0)),
        Movsd | Movss | Comisd | Comiss | Ucomisd | Ucomiss => is_intrinsic = false,
        Cmpsd | Cmpss | Cmppd | Cmpps => mnemonic = "cmp".into(),
        Cvtsi2sd | Cvtsi2ss => {
            upper.insert_str(5, if is_wide(1) { "64" } else { "" });
            mnemonic += if form == "rm" { suffix(bits(instruction, 1)) } else { "" };
        }
        Cvtsd2si | Cvtss2si | Cvttsd2si | Cvttss2si => {
            upper += if is_wide(0) { "64" } else { "" };
            is_intrinsic = true;
        }
        _ if lower.starts_with('p') => is_intrinsic = false,
        _ => {}
    }
    if lower.starts_with('v') {
        // The second source of a three-operand form has no letter.
        if form.starts_with("rrr") || form.starts_with("rrm") {
            form.remove(0);
        }
        upper += if (0..instruction.op_count()).any(|operand| bits(instruction, operand) == 256) { "Y" } else { "" };
    }
    (format!("{upper}{form}{}", if is_intrinsic { "_Int" } else { "" }), mnemonic)
}
