//! Recognises a test for one case in front of the lookup of a switch. It changes the flags, and nothing else.

use iced_x86::{Code, Decoder, Instruction, Register};

use super::shortcuts::on_equality;
use crate::address::{NewAddr, OldAddr};
use crate::arch::check::Recoding;
use crate::arch::x86::instructions::decoder;
use crate::elf::Elf;

/// `code` at `new` is to stand for the lookup at `old`.
pub fn recoding(before: &Elf, old: OldAddr, code: &[u8], new: NewAddr) -> Option<Recoding> {
    // Nearly all that is recoded is a branch, and a test starts with a prefix for 64 bits.
    code.first().filter(|&&prefix| prefix & 0xfe == 0x48)?;
    let (mut original, mut tests) = (decoder(before.bytes_from(old)?, old), decoder(code, new));
    let (lookup, compare) = (original.decode(), tests.decode());
    let is_of_index = matches!(compare.code(), Code::Cmp_rm64_imm8 | Code::Cmp_rm64_imm32)
        && compare.op0_register().is_gpr64()
        && compare.op0_register() == lookup.memory_index()
        && !matches!(lookup.segment_prefix(), Register::FS | Register::GS);
    let key = u64::from(u16::try_from(is_of_index.then(|| compare.immediate(1))?).ok()?);
    let (end, [hit, miss]) = on_equality(&tests.decode())?;
    let going_to = |case: OldAddr, entry| {
        let (next, taken) = if hit == end { (case, (old, miss)) } else { (old, (case, hit)) };
        Recoding { end, next: Some(next), destinations: vec![taken], is_test: true, entry, ..Recoding::default() }
    };
    if (lookup.code(), lookup.memory_base(), lookup.memory_index_scale()) == (Code::Jmp_rm64, Register::None, 8) {
        let entry = OldAddr::new(lookup.memory_displacement64().checked_add(8 * key)?);
        return (!before.is_position_independent()).then_some(going_to(before.address_at(entry)?, Some(entry)));
    }
    let sum = before.bytes(old..end_of_sum(&lookup, &mut original)?)?;
    let Some((table, other, rest)) = table_test(&lookup, key, &mut tests).filter(|_| hit == end) else {
        // Either way, the lookup is still to come.
        return Some(going_to(old, None));
    };
    let entry = table + 4 * key;
    code[(rest - new) as usize..].starts_with(sum).then_some(Recoding {
        end: rest + sum.len() as u64,
        next: Some(before.relative_at(entry, table)?),
        destinations: vec![(old, miss), (old, other)],
        is_test: true,
        entry: Some(entry),
        ..Recoding::default()
    })
}

/// The address of the jump, if `load` starts a lookup that adds an entry to the start of its table and jumps there.
fn end_of_sum(load: &Instruction, rest: &mut Decoder) -> Option<OldAddr> {
    let (add, jump) = (rest.decode(), rest.decode());
    let (base, entry, terms) = (load.memory_base(), load.op0_register(), [add.op0_register(), add.op1_register()]);
    let is_lookup = (load.code(), load.memory_index_scale(), load.memory_displacement64())
        == (Code::Movsxd_r64_rm32, 4, 0)
        && base.is_gpr64()
        && base != entry
        && base != load.memory_index()
        && matches!(add.code(), Code::Add_rm64_r64 | Code::Add_r64_rm64)
        && (terms == [base, entry] || terms == [entry, base])
        && (jump.code(), jump.op0_register()) == (Code::Jmp_rm64, terms[0]);
    is_lookup.then(|| OldAddr::new(jump.ip()))
}

/// The address that the lookup's base is compared with by way of the index, which then gets `key` back; where control goes if
/// they differ; and the end of the test.
fn table_test(lookup: &Instruction, key: u64, tests: &mut Decoder) -> Option<(OldAddr, NewAddr, NewAddr)> {
    let ([form, compare, restore, branch], index) = ([(); 4].map(|()| tests.decode()), lookup.memory_index());
    let (end, [hit, other]) = on_equality(&branch)?;
    let is_sound = [form.code(), compare.code(), restore.code()]
        == [Code::Lea_r64_m, Code::Cmp_rm64_r64, Code::Mov_r32_imm32]
        && (form.op0_register(), form.memory_base()) == (index, Register::RIP)
        && (compare.op0_register(), compare.op1_register()) == (lookup.memory_base(), index)
        && (restore.op0_register().full_register(), u64::from(restore.immediate32())) == (index, key)
        && hit == end;
    is_sound.then(|| (OldAddr::new(form.memory_displacement64()), other, end))
}
