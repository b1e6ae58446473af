//! Other instructions on the operand of an indirect call or jump.

use crate::arch::{Code, Field, Inst, Reference, Target};

const REX_W: u8 = 0x48;
const NOTRACK: u8 = 0x3e;

/// An opcode and the extension of it that the ModRM byte holds.
type Operation = (u8, u8);
const CALL: Operation = (0xff, 2);
const PUSH: Operation = (0xff, 6);
const COMPARE_WITH_32_BITS: Operation = (0x81, 7);

fn with_operand(out: &mut Code, inst: &Inst, bytes: &[u8], rex: u8, operation: Operation, immediate: &[u8]) {
    let at = bytes.iter().position(|&byte| byte == 0xff).expect("indirect transfers have this opcode");
    let matters = |prefix: &&u8| matches!(prefix, 0x64 | 0x65 | 0x67) || (**prefix == NOTRACK && operation == CALL);
    out.bytes.extend(bytes[..at].iter().filter(matters));
    let rex = rex | bytes[..at].last().filter(|&&prefix| prefix & 0xf0 == 0x40).map_or(0, |prefix| prefix & 0x43);
    out.bytes.extend((rex != 0).then_some(rex));
    out.put(&[operation.0, bytes[at + 1] & 0xc7 | operation.1 << 3]);
    out.put(&bytes[at + 2..]);
    out.put(immediate);
    if inst.reference == Reference::Memory {
        let back = 4 + immediate.len() as u8;
        out.refer(back.into(), Field(back), Target::Old(inst.target));
    }
}

pub fn push(out: &mut Code, inst: &Inst, bytes: &[u8]) {
    with_operand(out, inst, bytes, 0, PUSH, &[]);
}

pub fn call(out: &mut Code, inst: &Inst, bytes: &[u8]) {
    with_operand(out, inst, bytes, 0, CALL, &[]);
}

/// The prefix and the field for the register with this number.
fn for_register(number: u8) -> (u8, u8) {
    (REX_W | number >> 3 << 2, number & 7)
}

pub fn load(out: &mut Code, inst: &Inst, bytes: &[u8], register: u8) {
    let (rex, field) = for_register(register);
    with_operand(out, inst, bytes, rex, (0x8b, field), &[]);
}

pub fn compare_with(out: &mut Code, inst: &Inst, bytes: &[u8], register: u8) {
    let (rex, field) = for_register(register);
    with_operand(out, inst, bytes, rex, (0x39, field), &[]);
}

pub fn compare(out: &mut Code, inst: &Inst, bytes: &[u8], expected: u32) {
    with_operand(out, inst, bytes, REX_W, COMPARE_WITH_32_BITS, &expected.to_le_bytes());
}
