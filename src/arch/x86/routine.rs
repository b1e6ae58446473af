//! Assembles the portable routines.

use super::counting::{below_red_zone, stack};
use super::encode::with_rel32;
use crate::arch::routine::{STACK_WORDS, Step, Syscall, Test, VARIABLES, Value};
use crate::arch::{Code, Field, Target};

const RCX: u8 = 1;
const RSP: u8 = 4;
const R11: u8 = 11;
const VARIABLE_REGISTERS: [u8; VARIABLES as usize] = [0, 3, 12, 13, 14, 15];
const ARGUMENT_REGISTERS: [u8; 6] = [7, 6, 2, 10, 8, 9];

pub fn assemble(out: &mut Code, guard: Target, steps: &[Step]) {
    out.put(b"\x80\x3d\0\0\0\0\0"); // cmpb $0,guard
    out.refer(5, Field(5), guard);
    out.put(b"\x74\x01\xc3"); // je over; ret
    let saved = || (0..16).filter(|&register| register != RSP);
    let with_register = |opcode: u8, register: u8| [0x40 | register >> 3, opcode | register & 7];
    below_red_zone(out, |out| {
        saved().for_each(|register| stack(out, &with_register(0x50, register), 8));
        stack(out, &[0x48, 0x83, 0xec, STACK_WORDS * 8], i32::from(STACK_WORDS) * 8); // sub
        assemble_steps(out, steps);
        stack(out, &[0x48, 0x83, 0xc4, STACK_WORDS * 8], -i32::from(STACK_WORDS) * 8); // add
        saved().rev().for_each(|register| stack(out, &with_register(0x58, register), -8));
    });
    out.put(b"\xc3");
}

fn assemble_steps(out: &mut Code, steps: &[Step]) {
    let mut labels = [0u32; 256];
    let mut jumps = Vec::new();
    let mut jump = |out: &mut Code, opcode: &[u8], label: u8| {
        out.put(opcode);
        out.put(&[0; 4]);
        jumps.push((out.offset(), label));
    };
    let register = |variable: &crate::arch::routine::Variable| VARIABLE_REGISTERS[usize::from(variable.0)];
    for step in steps {
        match step {
            Step::Label(label) => labels[usize::from(*label)] = out.offset(),
            Step::Goto(label) => jump(out, &[0xe9], *label),
            Step::GotoIf(variable, test, value, label) => {
                set(out, R11, value);
                between(out, 0x39, R11, register(variable)); // cmp
                let opcode = match test {
                    Test::Equal => 0x84,
                    Test::NotEqual => 0x85,
                    Test::Less => 0x8c,
                    Test::NotLess => 0x8d,
                };
                jump(out, &[0x0f, opcode], *label);
            }
            Step::Set(variable, value) => set(out, register(variable), value),
            Step::Add(variable, value) => {
                set(out, R11, value);
                between(out, 0x01, R11, register(variable)); // add
            }
            Step::And(variable, value) => {
                set(out, R11, value);
                between(out, 0x21, R11, register(variable)); // and
            }
            Step::ShiftLeft(variable, bits) => {
                between(out, 0xc1, 4, register(variable)); // shl
                out.put(&[*bits]);
            }
            Step::Load(variable, address) => {
                set(out, RCX, address);
                out.put(b"\x4c\x8b\x19"); // mov (%rcx),%r11
                between(out, 0x89, R11, register(variable));
            }
            Step::Store(address, value) => {
                set(out, RCX, address);
                set(out, R11, value);
                out.put(b"\x4c\x89\x19"); // mov %r11,(%rcx)
            }
            Step::System(call, arguments) => {
                ARGUMENT_REGISTERS.iter().zip(arguments).for_each(|(&register, value)| set(out, register, value));
                set(out, 0, &Value::Number(number(*call)));
                out.put(b"\x0f\x05");
            }
        }
    }
    for (end, label) in jumps {
        let distance = labels[usize::from(label)].wrapping_sub(end);
        out.bytes[end as usize - 4..end as usize].copy_from_slice(&distance.to_le_bytes());
    }
}

/// Appends a 64-bit operation on two registers.
fn between(out: &mut Code, opcode: u8, source: u8, destination: u8) {
    out.put(&[0x48 | source >> 3 << 2 | destination >> 3, opcode, 0xc0 | (source & 7) << 3 | destination & 7]);
}

fn set(out: &mut Code, register: u8, value: &Value) {
    let lea = |mode: u8| [0x48 | register >> 3 << 2, 0x8d, mode | (register & 7) << 3];
    match *value {
        Value::Of(variable) => between(out, 0x89, VARIABLE_REGISTERS[usize::from(variable.0)], register),
        Value::Number(number) => {
            out.put(&[0x48 | register >> 3, 0xb8 | register & 7]);
            out.put(&number.to_le_bytes());
        }
        Value::Address(target) => with_rel32(out, &lea(0x05), target),
        Value::Stack(word) => {
            out.put(&lea(0x44));
            out.put(&[0x24, word * 8]);
        }
    }
}

/// Whether the bytes of a `mov` that puts the number of this call in `%eax` or `%rax` are among the code.
pub fn sets_number(code: &[u8], call: Syscall) -> bool {
    let number = (number(call) as u32).to_le_bytes();
    [&b"\xb8"[..], b"\xc7\xc0"]
        .iter()
        .any(|opcode| memchr::memmem::find(code, &[opcode, &number[..]].concat()).is_some())
}

fn number(call: Syscall) -> i64 {
    match call {
        Syscall::Close => 3,
        Syscall::Mmap => 9,
        Syscall::Mprotect => 10,
        Syscall::Sigaction => 13,
        Syscall::Pread => 17,
        Syscall::Pwrite => 18,
        Syscall::Madvise => 28,
        Syscall::Fcntl => 72,
        Syscall::Ftruncate => 77,
        Syscall::Fchmod => 91,
        Syscall::Geteuid => 107,
        Syscall::Openat => 257,
        Syscall::Mkdirat => 258,
        Syscall::Fchmodat => 268,
        Syscall::Fallocate => 285,
    }
}
