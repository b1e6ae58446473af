//! Tests for single cases of a switch, in front of its lookup.
//!
//! ```text
//!     movslq (%rdx,%rax,4),%rax       cmp $7,%rax; jne other
//!     add %rdx,%rax                   lea table,%rax; cmp %rax,%rdx; mov $7,%eax; jne other
//!     jmp *%rax                       movslq (%rdx,%rax,4),%rax; add %rdx,%rax
//!                               case 7:
//! ```

use iced_x86::Code::{Add_r64_rm64, Add_rm64_r64, Jmp_rm64, Movsxd_r64_rm32};
use iced_x86::{Instruction, Register};

use super::X86;
use super::encode::with_rel32;
use super::instructions::{first, instructions};
use super::shortcuts::EQUAL;
use crate::address::OldAddr;
use crate::arch::{CaseTests, Code, Condition, TableKind, Target};

fn is_entry(instruction: &Instruction, scale: u32, displacement: u64) -> bool {
    instruction.memory_index().is_gpr64()
        && (instruction.memory_index_scale(), instruction.memory_displacement64()) == (scale, displacement)
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
}

fn is_relative_lookup([load, add, jump]: [&Instruction; 3]) -> bool {
    let (base, entry, terms) = (load.memory_base(), load.op0_register(), (add.op0_register(), add.op1_register()));
    load.code() == Movsxd_r64_rm32
        && is_entry(load, 4, 0)
        && base.is_gpr64()
        && ![entry, load.memory_index()].contains(&base)
        && matches!(add.code(), Add_rm64_r64 | Add_r64_rm64)
        && [(entry, base), (base, entry)].contains(&terms)
        && jump.op0_register() == terms.0
}

/// The bit for the REX prefix, and the three for the instruction.
fn split(register: Register) -> (u8, u8) {
    (register.number() as u8 >> 3, register.number() as u8 & 7)
}

impl CaseTests for X86 {
    fn lookup_len(&self, block: &[u8], kind: TableKind, table: OldAddr) -> Option<u8> {
        let [load, add, jump] = instructions(block).fold([Instruction::default(); 3], |[_, a, b], c| [a, b, c]);
        let start = match kind {
            TableKind::Absolute if is_entry(&jump, 8, table.get()) && jump.memory_base() == Register::None => jump,
            TableKind::Relative if is_relative_lookup([&load, &add, &jump]) => load,
            _ => return None,
        };
        (jump.code() == Jmp_rm64).then(|| (jump.next_ip() - start.ip()) as u8)
    }

    fn compare_index(&self, out: &mut Code, lookup: &[u8], key: u16) -> Condition {
        let (high, low) = split(first(lookup).memory_index());
        if let Ok(key) = i8::try_from(key) {
            out.put(&[0x48 | high, 0x83, 0xf8 | low, key as u8]);
        } else {
            out.put(&[0x48 | high, 0x81, 0xf8 | low]);
            out.put(&u32::from(key).to_le_bytes());
        }
        EQUAL
    }

    fn compare_table(&self, out: &mut Code, lookup: &[u8], key: u16, table: OldAddr) -> Condition {
        let load = first(lookup);
        let ((high, low), base) = (split(load.memory_index()), split(load.memory_base()));
        with_rel32(out, &[0x48 | high << 2, 0x8d, 0x05 | low << 3], Target::Old(table)); // lea table,index
        out.put(&[0x48 | high << 2 | base.0, 0x39, 0xc0 | low << 3 | base.1]); // cmp index,base
        out.bytes.extend((high == 1).then_some(0x41));
        out.put(&[0xb8 | low]); // mov $key,index
        out.put(&u32::from(key).to_le_bytes());
        EQUAL
    }

    fn tested_key(&self, last: &[u8], condition: Condition) -> Option<(usize, bool)> {
        Some((first(last).try_immediate(1).ok()? as usize, condition == EQUAL))
    }
}
