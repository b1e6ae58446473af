//! Assembles the portable routines.

use super::assemble::{self, BR_X17, BTI_C, aim, branch_ahead, branch_back, land, pop, push, put};
use super::word::{STACK, Words};
use crate::arch::count::{
    Cell, Comparison, DistanceHome, Expression, Operator, RESULT, RoutineKind, STACK_WORDS, Script, Statement, Syscall,
    VARIABLES, Variable,
};
use crate::arch::{Code, Target};

/// None is an argument of a system call, so arguments can be set in any order.
const VARIABLE_REGISTERS: [u32; VARIABLES as usize] = [9, 10, 11, 12, 13, 14];
const FLAGS: u32 = 15;
const SCRATCH: [u32; 2] = [6, 7];
const CALL_NUMBER: u32 = 8;

const BARRIER: u32 = 0xd503_3bbf;

pub fn thread_pointer(out: &mut Code, to: u32) {
    put(out, 0xd53b_d040 | to); // mrs to, tpidr_el0
}

/// Loads or stores `value` at the thread's entry in the table, and changes the two other registers.
fn access_entry(out: &mut Code, opcode: u32, value: u32, [base, index]: [u32; 2], table: DistanceHome) {
    let DistanceHome::Table(table) = table else { unreachable!("there is no register for a distance") };
    let bits = (DistanceHome::TABLE_SIZE / 8).ilog2();
    thread_pointer(out, index);
    put(out, 0xd34c_0000 | (11 + bits) << 10 | index << 5 | index); // ubfx index, index, #12, #bits
    assemble::address(out, base, table);
    put(out, opcode | index << 16 | base << 5 | value); // [base, index, lsl #3]
}

/// Puts the thread's distance into `to`, and changes `other`.
pub fn load_distance(out: &mut Code, [to, other]: [u32; 2], home: DistanceHome) {
    access_entry(out, 0xf860_7800, to, [to, other], home);
}

pub fn add(out: &mut Code, to: u32, other: u32) {
    put(out, 0x8b00_0000 | other << 16 | to << 5 | to);
}

/// Puts the address of the thread's own version of `word` into `to`, and changes `other`.
pub fn own_address(out: &mut Code, [to, other]: [u32; 2], word: Target, home: DistanceHome) {
    load_distance(out, [other, to], home);
    assemble::address(out, to, word);
    add(out, to, other);
}

pub fn load(out: &mut Code, to: u32, pointer: u32) {
    put(out, 0xf940_0000 | pointer << 5 | to);
}

fn copy(out: &mut Code, to: u32, from: u32) {
    put(out, 0xaa00_03e0 | from << 16 | to);
}

pub fn assemble(script: &Script, home: DistanceHome, kind: RoutineKind) -> Code {
    let mut code = Code::default();
    let out = &mut code;
    put(out, BTI_C);
    // The first arguments come last, so that they lie just above the routine's own words.
    let saved = || (0..16).step_by(2).map(|register| [register, register + 1]);
    let room = 8 * u32::from(STACK_WORDS);
    saved().rev().for_each(|pair| push(out, pair, 16));
    put(out, 0xd100_03ff | room << 10); // sub sp, sp, #room
    out.pushed(room as i32);
    put(out, 0xd53b_4200 | FLAGS); // mrs flags, nzcv
    assemble_body(out, script, home);
    put(out, 0xd51b_4200 | FLAGS); // msr nzcv, flags
    copy(out, 16, register(RESULT));
    put(out, 0x9100_03ff | room << 10); // add sp, sp, #room
    out.pushed(-(room as i32));
    saved().for_each(|pair| pop(out, pair, 16));
    if kind == RoutineKind::Called {
        put(out, BR_X17);
    } else {
        let is_done = branch_ahead(out, 0xb400_0010); // cbz x16, done
        put(out, 0xd61f_0200); // br x16
        land(out, is_done);
        put(out, 0xd65f_03c0); // ret
    }
    code
}

fn register(variable: Variable) -> u32 {
    VARIABLE_REGISTERS[usize::from(variable.0)]
}

fn assemble_body(out: &mut Code, script: &Script, home: DistanceHome) {
    let [first, second] = SCRATCH;
    let (mut marks, mut jumps) = (vec![0; script.marks], Vec::new());
    let mut jump = |out: &mut Code, condition: u32, to| jumps.push((branch_ahead(out, 0x5400_0000 | condition), to));
    for statement in &script.statements {
        match *statement {
            Statement::Place(mark) => marks[mark.0] = out.offset(),
            Statement::Goto(to) => jump(out, 0xe, to),
            Statement::GotoIf(left, test, right, to) => {
                set(out, first, left);
                set(out, second, right);
                put(out, 0xeb00_001f | second << 16 | first << 5); // cmp
                let condition = match test {
                    Comparison::Equal => 0x0,
                    Comparison::NotEqual => 0x1,
                    Comparison::NotLess => 0xa,
                    Comparison::Less => 0xb,
                };
                jump(out, condition, to);
            }
            Statement::Set(variable, value) => {
                set(out, first, value);
                copy(out, register(variable), first);
            }
            Statement::Compute(variable, operator, value) => {
                set(out, first, value);
                let opcode = match operator {
                    Operator::Add => 0x8b00_0000,
                    Operator::Subtract => 0xcb00_0000,
                    Operator::Multiply => 0x9b00_7c00,
                    Operator::Divide => 0x9ac0_0800,
                    Operator::And => 0x8a00_0000,
                    Operator::Or => 0xaa00_0000,
                };
                put(out, opcode | first << 16 | register(variable) << 5 | register(variable));
            }
            Statement::Store(cell, value) => {
                set(out, first, Expression::Address(cell));
                set(out, second, value);
                put(out, 0xf900_0000 | first << 5 | second); // str
            }
            Statement::Exchange(cell, value) => {
                set(out, first, Expression::Address(cell));
                set(out, second, value);
                exchange(out);
            }
            Statement::System(call, ref arguments) => {
                arguments.iter().zip(0..).for_each(|(&value, register)| set(out, register, value));
                assemble::number(out, CALL_NUMBER, number(call));
                put(out, 0xd400_0001); // svc #0
                copy(out, register(RESULT), 0);
            }
            Statement::LoadOwn(variable, word) => {
                own_address(out, SCRATCH, word, home);
                load(out, register(variable), first);
            }
            Statement::SetDistance(variable) => access_entry(out, 0xf820_7800, register(variable), SCRATCH, home),
            Statement::ProvideThreadPointer(_) => {}
        }
    }
    for (from, to) in jumps {
        aim(out, from, marks[to.0]);
    }
}

/// The address and the new value are in the scratch registers.
fn exchange(out: &mut Code) {
    let [pointer, value] = SCRATCH;
    put(out, BARRIER);
    let again = out.offset();
    put(out, 0xc85f_7c00 | pointer << 5); // ldxr x0, [pointer]
    put(out, 0xeb00_001f | register(RESULT) << 16); // cmp x0, result
    let differs = branch_ahead(out, 0x5400_0001); // b.ne done
    put(out, 0xc801_7c00 | pointer << 5 | value); // stxr w1, value, [pointer]
    branch_back(out, 0x3500_0001, again); // cbnz w1, again
    land(out, differs);
    put(out, BARRIER);
    copy(out, register(RESULT), 0);
}

/// `to` is no variable's register.
fn set(out: &mut Code, to: u32, value: Expression) {
    match value {
        Expression::Of(variable) => copy(out, to, register(variable)),
        Expression::Number(number) => assemble::number(out, to, number),
        Expression::Content(cell) => {
            set(out, to, Expression::Address(cell));
            load(out, to, to);
        }
        Expression::Address(Cell::At(target)) => assemble::address(out, to, target),
        Expression::Address(Cell::Behind(variable, offset)) => {
            assemble::number(out, to, offset.into());
            add(out, to, register(variable));
        }
        Expression::Address(Cell::Stack(word)) => put(out, 0x9100_0000 | (8 * u32::from(word)) << 10 | STACK << 5 | to),
        Expression::Argument(index) => set(out, to, Cell::Stack(STACK_WORDS + index).into()),
        // The offset of an `adr` lies where that of a conditional branch does.
        Expression::Start => branch_back(out, 0x1000_0000 | to, 0),
        Expression::ThreadPointer => thread_pointer(out, to),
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
        Syscall::Lseek => 62,
        Syscall::Writev => 66,
        Syscall::Pread => 67,
        Syscall::Pwrite => 68,
        Syscall::GetRobustList => 100,
        Syscall::Kill => 129,
        Syscall::Tkill => 130,
        Syscall::Sigaction => 134,
        Syscall::Sigprocmask => 135,
        Syscall::Getpid => 172,
        Syscall::Geteuid => 175,
        Syscall::Gettid => 178,
        Syscall::Mmap => 222,
        Syscall::Mprotect => 226,
        Syscall::Madvise => 233,
        Syscall::Prlimit => 261,
    }
}
