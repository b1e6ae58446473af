//! Assembles the portable routines.

use super::assemble::{self, BR_X17, BTI_C, aim, branch_ahead, land, pop, push, put};
use super::word::{STACK, Words};
use crate::arch::count::{Comparison, Expression, STACK_WORDS, Statement, Syscall, VARIABLES, Variable};
use crate::arch::{Code, Target};

/// None is an argument of a system call, so arguments can be set in any order.
const VARIABLE_REGISTERS: [u32; VARIABLES as usize] = [9, 10, 11, 12, 13, 14];
const FLAGS: u32 = 15;
const SCRATCH: [u32; 2] = [6, 7];
const CALL_NUMBER: u32 = 8;

pub fn assemble(out: &mut Code, guard: Target, body: &[Statement]) {
    put(out, BTI_C);
    assemble::address(out, 16, guard);
    put(out, 0xf940_0210); // ldr x16, [x16]
    let is_unset = branch_ahead(out, 0xb400_0010); // cbz x16, over
    put(out, BR_X17);
    land(out, is_unset);
    let saved = || (0..16).step_by(2).map(|register| [register, register + 1]);
    let room = 8 * u32::from(STACK_WORDS);
    saved().for_each(|pair| push(out, pair, 16));
    put(out, 0xd100_03ff | room << 10); // sub sp, sp, #room
    out.pushed(room as i32);
    put(out, 0xd53b_4200 | FLAGS); // mrs flags, nzcv
    assemble_body(out, body);
    put(out, 0xd51b_4200 | FLAGS); // msr nzcv, flags
    put(out, 0x9100_03ff | room << 10); // add sp, sp, #room
    out.pushed(-(room as i32));
    saved().rev().for_each(|pair| pop(out, pair, 16));
    put(out, BR_X17);
}

fn register(variable: Variable) -> u32 {
    VARIABLE_REGISTERS[usize::from(variable.0)]
}

fn assemble_body(out: &mut Code, body: &[Statement]) {
    let [first, second] = SCRATCH;
    let mut labels = [0u32; 256];
    let mut jumps = Vec::new();
    let mut jump =
        |out: &mut Code, condition: u32, label: u8| jumps.push((branch_ahead(out, 0x5400_0000 | condition), label));
    for statement in body {
        match *statement {
            Statement::Label(label) => labels[usize::from(label)] = out.offset(),
            Statement::Goto(label) => jump(out, 0xe, label),
            Statement::GotoIf(variable, test, value, label) => {
                set(out, first, value);
                put(out, 0xeb00_001f | first << 16 | register(variable) << 5); // cmp
                let condition = match test {
                    Comparison::Equal => 0x0,
                    Comparison::NotEqual => 0x1,
                    Comparison::NotLess => 0xa,
                    Comparison::Less => 0xb,
                };
                jump(out, condition, label);
            }
            Statement::Set(variable, value) => set(out, register(variable), value),
            Statement::Add(variable, value) => {
                set(out, first, value);
                put(out, 0x8b00_0000 | first << 16 | register(variable) << 5 | register(variable)); // add
            }
            Statement::And(variable, value) => {
                set(out, first, value);
                put(out, 0x8a00_0000 | first << 16 | register(variable) << 5 | register(variable)); // and
            }
            Statement::ShiftLeft(variable, bits) => {
                put(out, 0xaa00_03e0 | register(variable) << 16 | u32::from(bits) << 10 | register(variable)); // mov, lsl
            }
            Statement::Load(variable, address) => {
                set(out, first, address);
                put(out, 0xf940_0000 | first << 5 | register(variable)); // ldr
            }
            Statement::Store(address, value) => {
                set(out, first, address);
                set(out, second, value);
                put(out, 0xf900_0000 | first << 5 | second); // str
            }
            Statement::System(call, ref arguments) => {
                arguments.iter().zip(0..).for_each(|(&value, register)| set(out, register, value));
                assemble::number(out, CALL_NUMBER, number(call));
                put(out, 0xd400_0001); // svc #0
                put(out, 0xaa00_03e0 | VARIABLE_REGISTERS[0]); // mov result, x0
            }
        }
    }
    for (from, label) in jumps {
        aim(out, from, labels[usize::from(label)]);
    }
}

fn set(out: &mut Code, to: u32, value: Expression) {
    match value {
        Expression::Of(variable) => put(out, 0xaa00_03e0 | register(variable) << 16 | to), // mov
        Expression::Number(number) => assemble::number(out, to, number),
        Expression::Address(target) => assemble::address(out, to, target),
        Expression::Stack(word) => put(out, 0x9100_0000 | (8 * u32::from(word)) << 10 | STACK << 5 | to), // add
    }
}

/// Whether an instruction puts the number of this call where the kernel looks for it.
pub fn sets_number(words: Words, call: Syscall) -> bool {
    words.iter().any(|word| word.is(0x7fff_ffff, 0x5280_0000 | (number(call) as u32) << 5 | CALL_NUMBER))
}

fn number(call: Syscall) -> i64 {
    match call {
        Syscall::Fcntl => 25,
        Syscall::Mkdirat => 34,
        Syscall::Ftruncate => 46,
        Syscall::Fallocate => 47,
        Syscall::Fchmod => 52,
        Syscall::Fchmodat => 53,
        Syscall::Openat => 56,
        Syscall::Close => 57,
        Syscall::Pread => 67,
        Syscall::Pwrite => 68,
        Syscall::Sigaction => 134,
        Syscall::Geteuid => 175,
        Syscall::Mmap => 222,
        Syscall::Mprotect => 226,
        Syscall::Madvise => 233,
    }
}
