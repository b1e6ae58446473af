//! What straight-line code does with an address: after an instruction has formed it, or as an argument.

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::instructions::{decoder, instructions};
use super::{X86, routine, values};
use crate::address::OldAddr;
use crate::arch::count::Syscall;
use crate::arch::{AddressUse, Analyse, BasePlus, Dispatch, Fault, Move, Prologue};

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// The general registers that hold a value.
#[derive(Clone, Copy, Default)]
struct Holders(u16);

impl Holders {
    fn bit(register: Register) -> u16 {
        if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
    }

    fn has(self, register: Register) -> bool {
        self.0 & Self::bit(register) != 0
    }

    fn is_base_of(self, instruction: &Instruction) -> bool {
        self.has(instruction.memory_base()) || self.has(instruction.memory_index())
    }

    /// Follows copies between registers. Any other instruction is taken to overwrite its first operand.
    fn after(self, instruction: &Instruction) -> Self {
        let first = Self::bit(instruction.op0_register());
        match instruction.mnemonic() {
            Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push | Mnemonic::Nop => self,
            Mnemonic::Mov if self.has(instruction.op1_register()) => Self(self.0 | first),
            _ => Self(self.0 & !first),
        }
    }
}

fn is_arithmetic(instruction: &Instruction) -> bool {
    use Mnemonic::{Add, And, Dec, Inc, Neg, Sub};
    matches!(instruction.mnemonic(), Add | Sub | Inc | Dec | And | Neg)
}

/// `later` are the instructions behind a comparison.
fn comparison(later: impl Iterator<Item = Instruction>) -> AddressUse {
    let mut readers = later.take(4).filter(|instruction| instruction.rflags_read() != 0);
    match readers.next().map(|reader| reader.condition_code()) {
        Some(ConditionCode::e | ConditionCode::ne) => AddressUse::Equality,
        Some(_) => AddressUse::Arithmetic,
        None => AddressUse::Pointer,
    }
}

fn follow(mut holders: Holders, mut later: impl Iterator<Item = Instruction>) -> AddressUse {
    while let Some(instruction) = later.next().filter(|_| holders.0 != 0) {
        let is_operand = holders.has(instruction.op0_register()) || holders.has(instruction.op1_register());
        match (instruction.mnemonic(), instruction.flow_control()) {
            (Mnemonic::Nop, _) => {}
            (Mnemonic::Lea, _) if holders.is_base_of(&instruction) => return AddressUse::Arithmetic,
            _ if holders.is_base_of(&instruction) => return AddressUse::Read,
            (Mnemonic::Cmp, _) if is_operand => return comparison(later),
            (Mnemonic::Call | Mnemonic::Jmp, _) if is_operand => return AddressUse::Entry,
            _ if is_operand && is_arithmetic(&instruction) => return AddressUse::Arithmetic,
            (_, FlowControl::Next | FlowControl::ConditionalBranch) => {}
            _ => {
                let index = ARGUMENTS.iter().position(|&register| holders.has(register));
                let call = u8::try_from(instruction.ip()).ok();
                return index
                    .zip(call)
                    .map_or(AddressUse::Pointer, |(index, call)| AddressUse::Argument { index: index as u8, call });
            }
        }
        holders = holders.after(&instruction);
    }
    AddressUse::Pointer
}

impl Analyse for X86 {
    fn address_use(&self, code: &[u8]) -> AddressUse {
        const LOOK_AHEAD: usize = 16;
        let mut later = instructions(code);
        let Some(first) = later.next() else { return AddressUse::Pointer };
        let has_base = first.memory_base().is_gpr() || first.memory_index().is_gpr();
        match first.mnemonic() {
            Mnemonic::Cmp => comparison(later),
            Mnemonic::Lea if has_base => AddressUse::Arithmetic,
            Mnemonic::Lea | Mnemonic::Mov => {
                follow(Holders(Holders::bit(first.op0_register())), later.take(LOOK_AHEAD))
            }
            _ if is_arithmetic(&first) => AddressUse::Arithmetic,
            _ => AddressUse::Pointer,
        }
    }

    fn moves(&self, code: &[u8], address: OldAddr) -> Vec<(OldAddr, Move)> {
        const CALLER_SAVED: u32 = 0b1111_1100_0111;
        let number = |register: Register| register.is_gpr().then(|| register.full_register().number() as u8);
        let mut found = Vec::new();
        for instruction in decoder(code, address) {
            let mut add = |step| found.push((OldAddr::new(instruction.ip()), step));
            let [first, second] = [instruction.op0_register(), instruction.op1_register()].map(number);
            let offset = instruction.memory_displacement64() as i64;
            let place = number(instruction.memory_base()).map(|base| BasePlus { base, offset });
            let slot = place.filter(|_| matches!(instruction.memory_base(), Register::RSP | Register::RBP));
            if let Some(place) = place.filter(|_| !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)) {
                add(Move::Access(place, instruction.memory_size().size() as u8));
            }
            match (instruction.mnemonic(), first, second) {
                (Mnemonic::Mov, Some(to), Some(base)) => add(Move::Form(to, BasePlus { base, offset: 0 })),
                (Mnemonic::Mov, None, Some(from)) if let Some(slot) = slot => add(Move::Spill(from, slot)),
                (Mnemonic::Mov, Some(to), None) if let Some(slot) = slot => add(Move::Reload(to, slot)),
                (Mnemonic::Lea, Some(to), _) if let Some(place) = place => add(Move::Form(to, place)),
                (Mnemonic::Add, Some(base), _) if let Ok(offset) = instruction.try_immediate(1) => {
                    add(Move::Form(base, BasePlus { base, offset: offset as i64 }));
                }
                (Mnemonic::Cmp, ..) => {
                    let later = instructions(&code[(instruction.next_ip() - address.get()) as usize..]);
                    if comparison(later) == AddressUse::Equality {
                        [first, second].into_iter().flatten().for_each(|register| add(Move::TestEquality(register)));
                    }
                }
                _ if instruction.op0_kind() == OpKind::NearBranch64 => {
                    add(Move::Transfer(OldAddr::new(instruction.near_branch64())))
                }
                (Mnemonic::Call | Mnemonic::Jmp, target, _) => add(Move::Enter(target)),
                // Other paths go on behind an epilogue.
                (Mnemonic::Test | Mnemonic::Push | Mnemonic::Pop, ..) | (_, None, _) => {}
                (_, Some(first), _) => add(Move::Overwrite(1 << first)),
            }
            if instruction.mnemonic() == Mnemonic::Call {
                add(Move::Overwrite(CALLER_SAVED));
            } else if matches!(instruction.mnemonic(), Mnemonic::Jmp | Mnemonic::Ret | Mnemonic::Ud2) {
                add(Move::Leave);
            }
        }
        found
    }

    fn fault_at_once(&self, code: &[u8]) -> Option<Fault> {
        let first = instructions(code).find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
        if matches!(first.mnemonic(), Mnemonic::Int3 | Mnemonic::Int1) {
            return Some(Fault::Passing);
        }
        let is_access = first.op_kinds().any(|kind| kind == OpKind::Memory)
            && !matches!(first.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
            && !matches!(first.memory_base(), Register::RSP | Register::RIP | Register::None);
        let may_fault = is_access
            || first.is_string_instruction()
            || matches!(first.mnemonic(), Mnemonic::Div | Mnemonic::Idiv | Mnemonic::Hlt)
            || first.flow_control() == FlowControl::Exception;
        may_fault.then_some(Fault::Recurring)
    }

    fn passes_number(&self, code: &[u8], number: u16) -> bool {
        instructions(code).any(|instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && ARGUMENTS[1..4].contains(&instruction.op0_register().full_register())
                && instruction.try_immediate(1).ok() == Some(number.into())
        })
    }

    /// The operands of what could be a `movabs`. Looking for its two bytes is many times quicker than decoding.
    fn wide_constants(&self, code: &[u8]) -> Vec<u64> {
        let is_move = |bytes: &&[u8; 10]| bytes[0] & 0xfe == 0x48 && bytes[1] & 0xf8 == 0xb8;
        code.array_windows()
            .filter(is_move)
            .filter_map(|bytes| bytes.last_chunk().copied().map(u64::from_le_bytes))
            .collect()
    }

    /// Looks for the bytes of a `mov` that puts the number of the call in `%eax` or `%rax`.
    fn may_make_system_call(&self, code: &[u8], call: Syscall) -> bool {
        let number = (routine::number(call) as u32).to_le_bytes();
        let is_found = |opcode: &[u8]| memchr::memmem::find(code, &[opcode, &number].concat()).is_some();
        is_found(b"\xb8") || is_found(b"\xc7\xc0")
    }

    fn prologue(&self, code: &[u8]) -> Prologue {
        values::prologue(code)
    }

    fn dispatch(&self, code: &[u8], address: OldAddr) -> Dispatch {
        values::dispatch(code, address)
    }

    fn jumps_to_undefined_symbols(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_pointers_from_data_and_arithmetic() {
        let after_lea = |rest: &[u8]| X86.address_use(&[b"\x48\x8d\x15\0\0\0\0", rest].concat());
        assert_eq!(after_lea(b"\x8b\x04\xba"), AddressUse::Read);
        assert_eq!(after_lea(b"\x48\x89\xd1\x8b\x01"), AddressUse::Read);
        assert_eq!(after_lea(b"\x0f\x1f\x02"), AddressUse::Pointer);
        assert_eq!(after_lea(b"\x48\x29\xd0"), AddressUse::Arithmetic);
        assert_eq!(after_lea(b"\x48\x39\xd0\x72\x00"), AddressUse::Arithmetic);
        assert_eq!(after_lea(b"\x48\x39\xd0\x74\x00"), AddressUse::Equality);
        assert_eq!(after_lea(b"\x90\xe8\0\0\0\0"), AddressUse::Argument { index: 2, call: 8 });
        assert_eq!(after_lea(b"\x48\x89\x17\x31\xd2\x8b\x02"), AddressUse::Pointer);
    }
}
