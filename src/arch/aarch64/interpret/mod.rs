//! Translates AArch64 for the interpreter.

mod accesses;
mod control;
mod floats;
mod integers;
mod operands;
#[cfg(test)]
mod tests;
mod vectors;

use super::AArch64;
use super::word::{STACK, Word};
use crate::address::{NewAddr, RunningAddr};
use crate::arch::interpret::micro::Reg;
use crate::arch::interpret::{Interpret, MicroCode, Onward, Processor, Standpoint};

impl Interpret for AArch64 {
    fn translate(&self, bytes: &[u8], address: NewAddr, code: &mut MicroCode) -> (u8, Onward) {
        code.start_instruction();
        let word = Word::first(bytes);
        let target = word.target(address.in_input()).in_output();
        let translated = match word.bits(25, 4) {
            0b1010 | 0b1011 => return (4, control::translate(word, address, target, code).unwrap_or(Onward::Stop)),
            0b1000 | 0b1001 => integers::with_constant(word, target, code),
            0b0101 | 0b1101 => integers::on_registers(word, code),
            0b0111 | 0b1111 if word.is(0x5e00_0000, 0x1e00_0000) => floats::translate(word, code),
            0b0111 | 0b1111 => vectors::translate(word, code),
            _ if word.is_memory_access() => accesses::translate(word, target, code),
            _ => None,
        };
        (4, if translated.is_some() { Onward::Next } else { Onward::Stop })
    }

    /// The general ones, the stack pointer and the program counter. The kernel does not offer the flags.
    fn sampled_registers(&self) -> u64 {
        (1 << 33) - 1
    }

    fn resume(&self, registers: &[u64], processor: &mut Processor) -> Standpoint {
        (0..32).zip(registers).for_each(|(number, &value)| processor.set(Reg(number), Some(value)));
        Standpoint { counter: RunningAddr::new(registers[32]), stack: RunningAddr::new(registers[STACK as usize]) }
    }

    fn return_zero(&self, processor: &mut Processor) {
        processor.set(Reg(0), Some(0));
    }

    /// The descriptor ends at the thread pointer. The word there points to the list of the thread's blocks of
    /// variables, and the first of those follows closely.
    fn thread_pointer(
        &self,
        within: RunningAddr,
        word: &mut dyn FnMut(RunningAddr) -> Option<u64>,
    ) -> Option<RunningAddr> {
        const ALIGN: u64 = 16;
        const REACH: u64 = 4096;
        within.align_down(ALIGN).steps(ALIGN).take((REACH / ALIGN) as usize).find(|&pointer| {
            let list = word(pointer).filter(|&list| list >= REACH && word(pointer + 8) == Some(0));
            let first = list.and_then(|list| word(RunningAddr::new(list).offset(16)));
            first.is_some_and(|first| (pointer + ALIGN).span(REACH).contains(&RunningAddr::new(first)))
        })
    }
}
