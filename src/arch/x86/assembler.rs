//! Routines with labels, put together by `iced-x86`.

use std::ops::{Deref, DerefMut};

use iced_x86::code_asm::{AsmMemoryOperand, AsmRegister64, CodeAssembler, CodeLabel, ptr};
use iced_x86::{BlockEncoderOptions as Options, IcedError};

use crate::arch::code::Fixup;
use crate::arch::{Code, Field, Target};

pub type Assembly = Result<(), IcedError>;

/// An assembler that also notes what the linker needs: the targets, and the changes to the stack pointer.
pub struct Assembler {
    inner: CodeAssembler,
    /// It also stands in for every target until the linker fills in the true one.
    pub start: CodeLabel,
    /// Each with the index of its instruction.
    targets: Vec<(usize, Target)>,
    /// Each with the index of the instruction that follows.
    pushes: Vec<(usize, i32)>,
}

pub fn assemble(write: impl FnOnce(&mut Assembler) -> Assembly) -> Code {
    let run = || {
        let mut inner = CodeAssembler::new(64)?;
        let mut asm = Assembler { start: inner.create_label(), inner, targets: Vec::new(), pushes: Vec::new() };
        asm.place(asm.start)?;
        write(&mut asm)?;
        asm.finish()
    };
    run().expect("our own routines can be encoded")
}

impl Assembler {
    pub fn labels<const N: usize>(&mut self) -> [CodeLabel; N] {
        [(); N].map(|()| self.create_label())
    }

    pub fn place(&mut self, mut label: CodeLabel) -> Assembly {
        self.set_label(&mut label)?;
        self.zero_bytes()
    }

    /// The memory at `target`, as an operand of the next instruction.
    pub fn name(&mut self, target: Target) -> AsmMemoryOperand {
        self.targets.push((self.instructions().len(), target));
        ptr(self.start)
    }

    pub fn load_address(&mut self, register: AsmRegister64, target: Target) -> Assembly {
        let operand = self.name(target);
        self.lea(register, operand)
    }

    /// Notes that the last instruction has lowered the stack pointer by `bytes`.
    pub fn pushed(&mut self, bytes: i32) {
        self.pushes.push((self.instructions().len(), bytes));
    }

    pub fn save(&mut self, registers: &[AsmRegister64]) -> Assembly {
        registers.iter().try_for_each(|&register| self.push(register).map(|()| self.pushed(8)))
    }

    pub fn restore(&mut self, registers: &[AsmRegister64]) -> Assembly {
        registers.iter().rev().try_for_each(|&register| self.pop(register).map(|()| self.pushed(-8)))
    }

    fn finish(mut self) -> Result<Code, IcedError> {
        self.zero_bytes()?;
        let options = Options::RETURN_NEW_INSTRUCTION_OFFSETS | Options::RETURN_CONSTANT_OFFSETS;
        let encoded = self.assemble_options(0, options)?.inner;
        let starts = encoded.new_instruction_offsets;
        let fixups = self.targets.iter().map(|&(index, target)| {
            let offset = starts[index] + encoded.constant_offsets[index].displacement_offset() as u32;
            Fixup { offset, field: Field((starts[index + 1] - offset) as u8), target }
        });
        let depths = self.pushes.iter().scan(0u32, |depth, &(next, bytes)| {
            *depth = depth.wrapping_add_signed(bytes);
            Some((starts[next], *depth))
        });
        Ok(Code { fixups: fixups.collect(), depths: depths.collect(), bytes: encoded.code_buffer })
    }
}

impl Deref for Assembler {
    type Target = CodeAssembler;

    fn deref(&self) -> &CodeAssembler {
        &self.inner
    }
}

impl DerefMut for Assembler {
    fn deref_mut(&mut self) -> &mut CodeAssembler {
        &mut self.inner
    }
}
