//! Registers that added code may change, because the next few instructions overwrite them unread.
//!
//! The calling convention is no evidence: under GCC's `-fipa-ra`, callers keep values in whatever their callee leaves
//! alone.

use std::cell::RefCell;

use iced_x86::{FlowControl, InstructionInfoFactory, InstructionInfoOptions, OpAccess};

use super::instructions::decoder;
use crate::address::OldAddr;
use crate::arch::count::Spot;
use crate::elf::Elf;

/// A bit for each of `rax`, `rcx`, `rdx`, `rsi`, `rdi` and `r8` to `r11`.
const SCRATCH: u16 = 0b0000_1111_1100_0111;
/// `rbx` and `r12` to `r15`, which a landing pad may read if an instruction faults. An unwinder may need `rbp` itself.
const PRESERVED: u16 = 0b1111_0000_0000_1000;
/// How many instructions to look at, on all paths together.
const BUDGET: u32 = 32;

thread_local! {
    static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new());
}

/// A bit for each register that is dead at the spot. The search ends once it has found as many as are `wanted`.
pub fn at(Spot { elf, next, has_handlers, .. }: Spot, wanted: u32) -> u16 {
    let candidates = if has_handlers { SCRATCH } else { SCRATCH | PRESERVED };
    FACTORY.with_borrow_mut(|factory| Lookahead { elf, factory, budget: BUDGET }.dead(next, candidates, wanted))
}

struct Lookahead<'l> {
    elf: &'l Elf<'l>,
    factory: &'l mut InstructionInfoFactory,
    budget: u32,
}

impl Lookahead<'_> {
    fn dead(&mut self, address: OldAddr, mut open: u16, wanted: u32) -> u16 {
        let mut dead = 0u16;
        for instruction in decoder(self.elf.bytes_from(address).unwrap_or_default(), address) {
            if self.budget == 0 || open == 0 || dead.count_ones() >= wanted {
                break;
            }
            self.budget -= 1;
            let (mut read, mut written) = (0, 0);
            for used in
                self.factory.info_options(&instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers()
            {
                let register = used.register();
                let bit = if register.is_gpr() { 1 << register.full_register().number() } else { 0 };
                match used.access() {
                    OpAccess::Write if register.size() >= 4 => written |= bit,
                    _ => read |= bit,
                }
            }
            dead |= open & written & !read;
            open &= !written & !read;
            let (target, missing) =
                (OldAddr::new(instruction.near_branch_target()), wanted.saturating_sub(dead.count_ones()));
            match instruction.flow_control() {
                FlowControl::Next => {}
                FlowControl::UnconditionalBranch => return dead | self.dead(target, open, missing),
                FlowControl::Call if instruction.is_call_near() => {
                    return dead | self.dead(target, open & SCRATCH, missing);
                }
                FlowControl::ConditionalBranch if missing > 0 => {
                    // Each way gets a share of what is left.
                    let kept = self.budget / 2;
                    self.budget -= kept;
                    open = self.dead(target, open, u32::MAX);
                    self.budget += kept;
                }
                _ => break,
            }
        }
        dead
    }
}
