//! Branch forms, padding, and pc-relative fields.

use super::X86;
use super::wrappers;
use crate::address::NewAddr;
use crate::arch::{Code, Condition, Encode, Field, Flow, Inst, Target, Wrapper};

/// Marks the condition of `loop` and `jrcxz`, which have no long form and no opposite.
pub const COUNTER_BRANCH: u32 = 1 << 16;

/// Any other field is 32 bits wide, and its number is the distance from its start to the instruction's end.
const REL8: Field = Field(1);
const REL32: Field = Field(4);
/// The address itself, in 32 bits with a sign.
const ABS32: Field = Field(0);

pub fn with_rel32(out: &mut Code, opcode: &[u8], target: Target) {
    out.put(opcode);
    out.put(&[0; 4]);
    out.refer(4, REL32, target);
}

pub fn with_abs32(out: &mut Code, opcode: &[u8], target: Target) {
    out.put(opcode);
    out.put(&[0; 4]);
    out.refer(4, ABS32, target);
}

impl Encode for X86 {
    fn relocate(&self, out: &mut Code, inst: &Inst, bytes: &[u8], target: Target) {
        out.put(bytes);
        let back = inst.len - inst.field;
        out.refer(back.into(), Field(back), target);
    }

    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8> {
        let (short, long) = match condition.map(|condition| condition.0) {
            None => (2, Some(5)),
            Some(code) if code & COUNTER_BRANCH != 0 => (2 + (code >> 8 & 1) as u8, None),
            Some(_) => (2, Some(6)),
        };
        if distance.is_some_and(|distance| i8::try_from(distance - i64::from(short)).is_ok()) {
            Some(short)
        } else {
            long
        }
    }

    fn branch(&self, out: &mut Code, condition: Option<Condition>, size: u8, target: Target) {
        match (condition.map(|condition| condition.0), size) {
            (None, 5) => return with_rel32(out, &[0xe9], target),
            (Some(code), 6) => return with_rel32(out, &[0x0f, 0x80 | code as u8], target),
            (None, _) => out.put(&[0xeb, 0]),
            (Some(code), 3) => out.put(&[0x67, code as u8, 0]),
            (Some(code), _) if code & COUNTER_BRANCH != 0 => out.put(&[code as u8, 0]),
            (Some(code), _) => out.put(&[0x70 | code as u8, 0]),
        }
        out.refer(1, REL8, target);
    }

    fn opposite(&self, Condition(code): Condition) -> Option<Condition> {
        (code & COUNTER_BRANCH == 0).then_some(Condition(code ^ 1))
    }

    fn pad(&self, out: &mut Code, mut len: usize) {
        const NOPS: [&[u8]; 10] = [
            b"\x90",
            b"\x66\x90",
            b"\x0f\x1f\x00",
            b"\x0f\x1f\x40\x00",
            b"\x0f\x1f\x44\x00\x00",
            b"\x66\x0f\x1f\x44\x00\x00",
            b"\x0f\x1f\x80\x00\x00\x00\x00",
            b"\x0f\x1f\x84\x00\x00\x00\x00\x00",
            b"\x66\x0f\x1f\x84\x00\x00\x00\x00\x00",
            b"\x66\x2e\x0f\x1f\x84\x00\x00\x00\x00\x00",
        ];
        while len > 0 {
            let nop = NOPS[len.min(NOPS.len()) - 1];
            out.put(nop);
            len -= nop.len();
        }
    }

    fn fill(&self, field: Field, bytes: &mut [u8], place: NewAddr, address: NewAddr) -> bool {
        let distance = address.distance_from(if field == ABS32 { NewAddr::ZERO } else { place + u64::from(field.0) });
        if field == REL8 {
            i8::try_from(distance).map(|distance| bytes[0] = distance as u8).is_ok()
        } else {
            i32::try_from(distance).map(|distance| bytes[..4].copy_from_slice(&distance.to_le_bytes())).is_ok()
        }
    }

    fn call(&self, out: &mut Code, target: Target) {
        with_rel32(out, &[0xe8], target);
    }

    fn wrapper(&self, out: &mut Code, wrapper: Wrapper) {
        out.append(&wrappers::assemble(wrapper));
    }

    /// A call keeps its length, and so its return address, by prefixes that mean nothing.
    fn divert(&self, out: &mut Code, transfer: &Inst, _: &[u8], to: NewAddr) -> bool {
        let is_call = transfer.flow == Flow::IndirectCall;
        out.bytes.extend(std::iter::repeat_n(0x67, if is_call { usize::from(transfer.len) - 5 } else { 0 }));
        with_rel32(out, &[if is_call { 0xe8 } else { 0xe9 }], Target::New(to));
        true
    }
}
