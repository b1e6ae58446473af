//! Assembles the portable routines.

use iced_x86::code_asm::*;

use super::assembler::{self, Assembler, Assembly};
use crate::arch::count::{Comparison, Expression, STACK_WORDS, Statement, Syscall, VARIABLES, Variable};
use crate::arch::{Code, Target};

const SAVED: [AsmRegister64; 15] = [rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
const RED_ZONE: i32 = 128;

pub fn assemble(guard: Target, body: &[Statement]) -> Code {
    let lower_stack = |asm: &mut Assembler, bytes: i32| asm.lea(rsp, ptr(rsp - bytes)).map(|()| asm.pushed(bytes));
    assembler::assemble(|asm| {
        let ([unset], guard) = (asm.labels(), byte_ptr(asm.name(guard)));
        asm.cmp(guard, 0)?;
        asm.je(unset)?;
        asm.ret()?;
        asm.place(unset)?;
        lower_stack(asm, RED_ZONE)?;
        asm.save(&SAVED)?;
        lower_stack(asm, 8 * i32::from(STACK_WORDS))?;
        let labels = asm.labels();
        body.iter().try_for_each(|statement| write(asm, statement, &labels))?;
        lower_stack(asm, -8 * i32::from(STACK_WORDS))?;
        asm.restore(&SAVED)?;
        lower_stack(asm, -RED_ZONE)?;
        asm.ret()
    })
}

fn register(variable: Variable) -> AsmRegister64 {
    const REGISTERS: [AsmRegister64; VARIABLES as usize] = [rax, rbx, r12, r13, r14, r15];
    REGISTERS[usize::from(variable.0)]
}

fn write(asm: &mut Assembler, statement: &Statement, labels: &[CodeLabel; 256]) -> Assembly {
    let label = |number: u8| labels[usize::from(number)];
    match *statement {
        Statement::Label(number) => asm.place(label(number)),
        Statement::Goto(to) => asm.jmp(label(to)),
        Statement::GotoIf(variable, comparison, value, to) => {
            set(asm, r11, value)?;
            asm.cmp(register(variable), r11)?;
            match comparison {
                Comparison::Equal => asm.je(label(to)),
                Comparison::NotEqual => asm.jne(label(to)),
                Comparison::Less => asm.jl(label(to)),
                Comparison::NotLess => asm.jge(label(to)),
            }
        }
        Statement::Set(variable, value) => set(asm, register(variable), value),
        Statement::Add(variable, value) => set(asm, r11, value).and_then(|()| asm.add(register(variable), r11)),
        Statement::And(variable, value) => set(asm, r11, value).and_then(|()| asm.and(register(variable), r11)),
        Statement::ShiftLeft(variable, bits) => asm.shl(register(variable), u32::from(bits)),
        Statement::Load(variable, from) => set(asm, rcx, from).and_then(|()| asm.mov(register(variable), ptr(rcx))),
        Statement::Store(address, value) => {
            set(asm, rcx, address)?;
            set(asm, r11, value)?;
            asm.mov(ptr(rcx), r11)
        }
        Statement::System(call, ref arguments) => {
            [rdi, rsi, rdx, r10, r8, r9].into_iter().zip(arguments).try_for_each(|(to, &value)| set(asm, to, value))?;
            asm.mov(rax, number(call))?;
            asm.syscall()
        }
    }
}

fn set(asm: &mut Assembler, to: AsmRegister64, value: Expression) -> Assembly {
    match value {
        Expression::Of(variable) => asm.mov(to, register(variable)),
        Expression::Number(number) => asm.mov(to, number),
        Expression::Address(target) => asm.load_address(to, target),
        Expression::Stack(word) => asm.lea(to, ptr(rsp + 8 * i32::from(word))),
    }
}

pub fn number(call: Syscall) -> i64 {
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
