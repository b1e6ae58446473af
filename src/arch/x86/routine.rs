//! Assembles the portable routines.

use iced_x86::code_asm::*;

use super::assembler::{self, Assembler, Assembly};
use crate::arch::count::{
    Cell, Comparison, DistanceHome, Expression, Operator, RoutineKind, STACK_WORDS, Script, Statement, Syscall,
    VARIABLES, Variable,
};
use crate::arch::{Code, Target};

/// The last three are the first arguments, so that those lie just above the routine's own words.
const SAVED: [AsmRegister64; 15] = [r11, rax, rcx, rbx, rbp, r8, r9, r10, r12, r13, r14, r15, rdx, rsi, rdi];
const RED_ZONE: i32 = 128;

pub const ARCH_PRCTL: u32 = 158;
pub const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;
const HWCAP2_FSGSBASE: i32 = 2;

/// The word at the thread pointer holds that pointer. These are the bits of it, from its second byte on, that give a
/// thread's offset in the table of distances.
pub const TABLE_MASK: u32 = DistanceHome::TABLE_SIZE - 16;

/// Puts the address of the thread's entry in the table into `to`, and changes `eax`.
fn find_entry(asm: &mut Assembler, to: AsmRegister64, table: Target) -> Assembly {
    asm.mov(eax, dword_ptr(1).fs())?;
    asm.and(eax, TABLE_MASK)?;
    asm.load_address(to, table)?;
    asm.add(to, rax)
}

/// Puts the thread's distance into `to`, and changes `eax`.
pub fn load_distance(asm: &mut Assembler, to: AsmRegister64, table: Target) -> Assembly {
    find_entry(asm, to, table)?;
    asm.mov(to, ptr(to))
}

pub fn assemble(script: &Script, home: DistanceHome, kind: RoutineKind) -> Code {
    let lower_stack = |asm: &mut Assembler, bytes: i32| asm.lea(rsp, ptr(rsp - bytes)).map(|()| asm.pushed(bytes));
    assembler::assemble(|asm| {
        asm.endbr64()?;
        lower_stack(asm, RED_ZONE)?;
        asm.save(&SAVED)?;
        lower_stack(asm, 8 * i32::from(STACK_WORDS))?;
        let marks: Vec<_> = (0..script.marks).map(|_| asm.create_label()).collect();
        script.statements.iter().try_for_each(|statement| write(asm, statement, &marks, home))?;
        lower_stack(asm, -8 * i32::from(STACK_WORDS))?;
        if kind == RoutineKind::Handler {
            asm.mov(ptr(rsp + 8 * (SAVED.len() - 1)), rax)?;
        }
        asm.restore(&SAVED)?;
        lower_stack(asm, -RED_ZONE)?;
        if kind == RoutineKind::Handler {
            let [done] = asm.labels();
            asm.test(r11, r11)?;
            asm.jz(done)?;
            asm.jmp(r11)?;
            asm.place(done)?;
        }
        asm.ret()
    })
}

fn register(variable: Variable) -> AsmRegister64 {
    const REGISTERS: [AsmRegister64; VARIABLES as usize] = [rax, rbx, r12, r13, r14, r15];
    REGISTERS[usize::from(variable.0)]
}

/// For statements that need `rax`, which is a variable.
fn keeping_result(asm: &mut Assembler, body: impl FnOnce(&mut Assembler) -> Assembly) -> Assembly {
    asm.mov(rbp, rax)?;
    body(asm)?;
    asm.mov(rax, rbp)
}

fn arch_prctl(asm: &mut Assembler, command: u32) -> Assembly {
    asm.mov(edi, command)?;
    asm.mov(eax, ARCH_PRCTL)?;
    asm.syscall()
}

fn write(asm: &mut Assembler, statement: &Statement, marks: &[CodeLabel], home: DistanceHome) -> Assembly {
    match *statement {
        Statement::Place(mark) => asm.place(marks[mark.0]),
        Statement::Goto(to) => asm.jmp(marks[to.0]),
        Statement::GotoIf(left, comparison, right, to) => {
            set(asm, rcx, left)?;
            set(asm, rdx, right)?;
            asm.cmp(rcx, rdx)?;
            match comparison {
                Comparison::Equal => asm.je(marks[to.0]),
                Comparison::NotEqual => asm.jne(marks[to.0]),
                Comparison::Less => asm.jl(marks[to.0]),
                Comparison::NotLess => asm.jge(marks[to.0]),
            }
        }
        Statement::Set(variable, value) => set(asm, register(variable), value),
        Statement::Compute(variable, operator, value) => {
            set(asm, rcx, value)?;
            compute(asm, register(variable), operator)
        }
        Statement::Store(cell, value) => {
            set(asm, rdx, value)?;
            let to = memory(asm, cell);
            asm.mov(to, rdx)
        }
        Statement::Exchange(cell, value) => {
            set(asm, rdx, value)?;
            let to = memory(asm, cell);
            asm.lock().cmpxchg(to, rdx)
        }
        Statement::System(call, ref arguments) => {
            [rdi, rsi, rdx, r10, r8, r9].into_iter().zip(arguments).try_for_each(|(to, &value)| set(asm, to, value))?;
            asm.mov(eax, number(call) as u32)?;
            asm.syscall()
        }
        Statement::LoadOwn(variable, word) => {
            asm.load_address(rcx, word)?;
            let DistanceHome::Table(table) = home else { return asm.mov(register(variable), ptr(rcx).gs()) };
            keeping_result(asm, |asm| load_distance(asm, rdx, table))?;
            asm.mov(register(variable), ptr(rcx + rdx))
        }
        Statement::SetDistance(variable) => {
            asm.mov(rsi, register(variable))?;
            keeping_result(asm, |asm| set_distance(asm, home))
        }
        Statement::ProvideThreadPointer(block) => keeping_result(asm, |asm| {
            asm.load_address(rsi, block)?;
            asm.mov(ptr(rsi), rsi)?;
            arch_prctl(asm, ARCH_SET_FS)
        }),
    }
}

/// The distance is in `rsi`.
fn set_distance(asm: &mut Assembler, home: DistanceHome) -> Assembly {
    match home {
        DistanceHome::Table(table) => find_entry(asm, rcx, table).and_then(|()| asm.mov(ptr(rcx), rsi)),
        DistanceHome::Register { features } => {
            let ([by_kernel, done], features) = (asm.labels(), byte_ptr(asm.name(features)));
            asm.test(features, HWCAP2_FSGSBASE)?;
            asm.jz(by_kernel)?;
            asm.wrgsbase(rsi)?;
            asm.jmp(done)?;
            asm.place(by_kernel)?;
            arch_prctl(asm, ARCH_SET_GS)?;
            asm.place(done)
        }
    }
}

/// The other operand is in `rcx`.
fn compute(asm: &mut Assembler, to: AsmRegister64, operator: Operator) -> Assembly {
    match operator {
        Operator::Add => asm.add(to, rcx),
        Operator::Subtract => asm.sub(to, rcx),
        Operator::Multiply => asm.imul_2(to, rcx),
        Operator::And => asm.and(to, rcx),
        Operator::Or => asm.or(to, rcx),
        Operator::Divide => {
            keeping_result(asm, |asm| {
                asm.mov(rax, to)?;
                asm.xor(edx, edx)?;
                asm.div(rcx)?;
                asm.mov(rcx, rax)
            })?;
            asm.mov(to, rcx)
        }
    }
}

/// An operand for the next instruction.
fn memory(asm: &mut Assembler, cell: Cell) -> AsmMemoryOperand {
    match cell {
        Cell::At(target) => asm.name(target),
        Cell::Behind(variable, offset) => ptr(register(variable) + offset),
        Cell::Stack(word) => ptr(rsp + 8 * i32::from(word)),
    }
}

fn set(asm: &mut Assembler, to: AsmRegister64, value: Expression) -> Assembly {
    match value {
        Expression::Of(variable) => asm.mov(to, register(variable)),
        Expression::Number(number) => asm.mov(to, number),
        Expression::Content(cell) => {
            let from = memory(asm, cell);
            asm.mov(to, from)
        }
        Expression::Address(cell) => {
            let of = memory(asm, cell);
            asm.lea(to, of)
        }
        Expression::Argument(index) => set(asm, to, Cell::Stack(STACK_WORDS + index).into()),
        Expression::Start => {
            let start = asm.start;
            asm.lea(to, ptr(start))
        }
        Expression::ThreadPointer => asm.mov(to, qword_ptr(0).fs()),
    }
}

pub fn number(call: Syscall) -> i64 {
    match call {
        Syscall::Close => 3,
        Syscall::Lseek => 8,
        Syscall::Mmap => 9,
        Syscall::Mprotect => 10,
        Syscall::Sigaction => 13,
        Syscall::Sigprocmask => 14,
        Syscall::Pread => 17,
        Syscall::Pwrite => 18,
        Syscall::Writev => 20,
        Syscall::Madvise => 28,
        Syscall::Getpid => 39,
        Syscall::Kill => 62,
        Syscall::Fcntl => 72,
        Syscall::Ftruncate => 77,
        Syscall::Fchmod => 91,
        Syscall::Geteuid => 107,
        Syscall::Gettid => 186,
        Syscall::Tkill => 200,
        Syscall::Openat => 257,
        Syscall::Mkdirat => 258,
        Syscall::Fchmodat => 268,
        Syscall::GetRobustList => 274,
        Syscall::Fallocate => 285,
        Syscall::Prlimit => 302,
    }
}
