//! Translates x86-64 for the interpreter.

mod control;
mod floats;
mod integers;
mod masks;
mod operands;
#[cfg(test)]
mod tests;
mod unknown;
mod vectors;

use super::X86;
use super::instructions::decoder;
use crate::address::{NewAddr, RunningAddr};
use crate::arch::interpret::micro::{CARRY, FlagBits, OVERFLOW, PARITY, Reg, SIGN, ZERO};
use crate::arch::interpret::{Interpret, MicroCode, Onward, Processor, Standpoint};
use operands::{Lowering, RegisterClass, STACK};

fn flag_bits(rflags: u64) -> FlagBits {
    let places = [(0, CARRY), (2, PARITY), (6, ZERO), (7, SIGN), (11, OVERFLOW)];
    places.into_iter().filter(|(bit, _)| rflags >> bit & 1 == 1).map(|(_, flag)| flag).sum()
}

impl Interpret for X86 {
    fn translate(&self, bytes: &[u8], address: NewAddr, code: &mut MicroCode) -> (u8, Onward) {
        let instruction = decoder(bytes, address).decode();
        let mut lowering = Lowering::new(&instruction, code);
        let onward = control::transfer(&mut lowering).unwrap_or_else(|| {
            let translated = match lowering.class() {
                RegisterClass::General => integers::translate(&mut lowering),
                RegisterClass::Mask => masks::translate(&mut lowering),
                RegisterClass::Vector => vectors::translate(&mut lowering).or_else(|| floats::translate(&mut lowering)),
                RegisterClass::Other => None,
            };
            translated.map_or_else(|| unknown::forget_results(&mut lowering), |()| Onward::Next)
        });
        (instruction.len() as u8, onward)
    }

    /// All but the segment registers.
    fn sampled_registers(&self) -> u64 {
        0xff_03ff
    }

    fn resume(&self, registers: &[u64], processor: &mut Processor) -> Standpoint {
        let (low, counter, flags, high) = (&registers[..8], registers[8], registers[9], &registers[10..]);
        let numbers = [0, 3, 1, 2, 6, 7, 5, STACK.0].into_iter().chain(8..16);
        numbers.zip(low.iter().chain(high)).for_each(|(number, &value)| processor.set(Reg(number), Some(value)));
        processor.set_flags(flag_bits(flags));
        Standpoint { counter: RunningAddr::new(counter), stack: RunningAddr::new(low[7]) }
    }

    fn return_zero(&self, processor: &mut Processor) {
        processor.set(Reg(0), Some(0));
        processor.set(STACK, processor.get(STACK).map(|top| top.wrapping_add(8)));
    }

    /// The descriptor starts at the thread pointer, and its first and third words point to itself.
    fn thread_pointer(
        &self,
        within: RunningAddr,
        word: &mut dyn FnMut(RunningAddr) -> Option<u64>,
    ) -> Option<RunningAddr> {
        const ALIGN: u64 = 64;
        let mut starts = (0..32).map(|step| within.align_down(ALIGN).saturating_sub(step * ALIGN));
        starts.find(|&start| [0, 16].into_iter().all(|offset| word(start.offset(offset)) == Some(start.get())))
    }
}
