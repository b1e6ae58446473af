//! Follows values through a few straight-line instructions: into an indirect jump, and on entry.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::decode::{decoder, flags_overwritten, flags_read};
use crate::arch::{ALL_FLAGS, Dispatch, Habits, TableKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Value {
    #[default]
    Unknown,
    Address(u64),
    /// An index below this bound.
    Index(u32),
    /// 32 bits from memory; with the number of entries, if it was loaded by a bounded index.
    Word(Option<u32>),
    Target(Dispatch),
}

#[derive(Default)]
struct Registers([Value; 16]);

fn number(register: Register) -> Option<usize> {
    register.is_gpr().then(|| register.full_register().number())
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

impl Registers {
    fn get(&self, register: Register) -> Value {
        number(register).map_or(Value::Unknown, |number| self.0[number])
    }

    fn bound(&self, instruction: &Instruction) -> Option<u32> {
        match self.get(instruction.memory_index()) {
            Value::Index(len) if instruction.memory_index_scale() > 1 => Some(len),
            _ => None,
        }
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => self.get(instruction.op_register(operand)),
            OpKind::Memory if instruction.memory_size().size() == 4 => Value::Word(self.bound(instruction)),
            OpKind::Memory if instruction.memory_size().size() == 8 && instruction.memory_index_scale() == 8 => {
                let base = match self.get(instruction.memory_base()) {
                    Value::Address(address) => address,
                    _ if instruction.memory_base() == Register::None => 0,
                    _ => return Value::Target(Dispatch::Pointer),
                };
                let address = Some(base.wrapping_add(instruction.memory_displacement64()));
                Value::Target(Dispatch::Table { kind: TableKind::Absolute, address, len: self.bound(instruction) })
            }
            _ => Value::Unknown,
        }
    }

    /// The value that `instruction` leaves in its first operand.
    fn result(&self, instruction: &Instruction) -> Value {
        let immediate = instruction.try_immediate(1).ok();
        match instruction.mnemonic() {
            Mnemonic::Lea if instruction.memory_base() == Register::RIP => {
                Value::Address(instruction.memory_displacement64())
            }
            Mnemonic::Lea if instruction.memory_displacement64() == 0 && instruction.memory_index_scale() == 1 => {
                sum(self.get(instruction.memory_base()), self.get(instruction.memory_index()))
            }
            Mnemonic::Add if immediate.is_none() => sum(self.operand(instruction, 0), self.operand(instruction, 1)),
            Mnemonic::Lea | Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc | Mnemonic::Dec => {
                Value::Target(Dispatch::Computed)
            }
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsxd => {
                immediate.map_or_else(|| self.operand(instruction, 1), Value::Address)
            }
            Mnemonic::And => immediate.map_or(Value::Unknown, |mask| index_below(mask.saturating_add(1))),
            _ => Value::Unknown,
        }
    }
}

fn index_below(bound: u64) -> Value {
    u32::try_from(bound).map_or(Value::Unknown, Value::Index)
}

/// Any sum may be a table's address plus an entry; the caller checks that there is such a table.
fn sum(left: Value, right: Value) -> Value {
    let (mut address, mut len) = (None, None);
    for value in [left, right] {
        match value {
            Value::Address(base) => address = Some(base),
            Value::Word(bound) => len = bound,
            Value::Unknown => {}
            _ => return Value::Target(Dispatch::Computed),
        }
    }
    Value::Target(Dispatch::Table { kind: TableKind::Relative, address, len })
}

pub fn dispatch(code: &[u8], address: u64) -> Dispatch {
    let mut registers = Registers::default();
    let mut factory = InstructionInfoFactory::new();
    let mut previous = Instruction::default();
    for instruction in decoder(code, address) {
        match instruction.mnemonic() {
            Mnemonic::Jmp => {
                return match registers.operand(&instruction, 0) {
                    Value::Target(dispatch) => dispatch,
                    _ => Dispatch::Pointer,
                };
            }
            Mnemonic::Ja | Mnemonic::Jae if previous.mnemonic() == Mnemonic::Cmp => {
                if let (Some(number), Ok(limit)) = (number(previous.op0_register()), previous.try_immediate(1)) {
                    let inclusive = u64::from(instruction.mnemonic() == Mnemonic::Ja);
                    registers.0[number] = index_below(limit.saturating_add(inclusive));
                }
            }
            Mnemonic::Cdqe => {}
            Mnemonic::Call => {
                for caller_saved in [0, 1, 2, 6, 7, 8, 9, 10, 11] {
                    registers.0[caller_saved] = Value::Unknown;
                }
            }
            _ => {
                let result = registers.result(&instruction);
                for used in factory.info(&instruction).used_registers().iter().filter(|used| writes(used.access())) {
                    if let Some(written) = number(used.register()) {
                        let is_first = number(instruction.op0_register()) == Some(written);
                        registers.0[written] = if is_first { result } else { Value::Unknown };
                    }
                }
            }
        }
        previous = instruction;
    }
    Dispatch::Computed
}

pub fn habits(code: &[u8]) -> Habits {
    const LOOK_AHEAD: usize = 8;
    let mut habits = Habits::default();
    let (mut inherited, mut is_stack_untouched) = (ALL_FLAGS, true);
    // The register that the return address was loaded into.
    let mut holder = None;
    for instruction in decoder(code, 0).into_iter().take(LOOK_AHEAD) {
        habits.reads_flags |= flags_read(&instruction) & inherited != 0;
        inherited &= !flags_overwritten(&instruction);
        // In the usual register it is `__builtin_return_address`; in any other, the caller asks for its own address.
        let is_handed_back =
            instruction.mnemonic() == Mnemonic::Ret && holder.is_some_and(|holder| holder != Register::RAX);
        let is_read_through = holder == Some(instruction.memory_base())
            && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
        habits.takes_return_address |= is_handed_back || is_read_through;
        let loads_top = is_stack_untouched
            && instruction.code() == iced_x86::Code::Mov_r64_rm64
            && (instruction.memory_base(), instruction.memory_index(), instruction.memory_displacement64())
                == (Register::RSP, Register::None, 0);
        holder = if loads_top {
            Some(instruction.op0_register())
        } else {
            holder.filter(|&holder| instruction.op0_register().full_register() != holder)
        };
        let changes_top = instruction.op0_kind() == OpKind::Memory
            && instruction.memory_base() == Register::RSP
            && instruction.memory_displacement64() == 0
            // A locked addition of zero is a memory barrier.
            && !instruction.has_lock_prefix()
            && matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Add | Mnemonic::Inc | Mnemonic::Xchg);
        habits.takes_return_address |= is_stack_untouched && (changes_top || instruction.mnemonic() == Mnemonic::Pop);
        is_stack_untouched &= !instruction.is_stack_instruction() && instruction.op0_register() != Register::RSP;
        if instruction.flow_control() != FlowControl::Next || (inherited == 0 && !is_stack_untouched) {
            break;
        }
    }
    habits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(kind: TableKind, address: Option<u64>, len: Option<u32>) -> Dispatch {
        Dispatch::Table { kind, address, len }
    }

    #[test]
    fn finds_where_a_jump_gets_its_target() {
        let bounded = b"\x83\xff\x05\x77\x10\x89\xff"; // cmp $5,%edi; ja; mov %edi,%edi
        let base = b"\x48\x8d\x15\xf2\x0f\x00\x00"; // lea 0x2000(%rip),%rdx
        let relative = b"\x48\x63\x04\xba\x48\x01\xd0\xff\xe0"; // movslq (%rdx,%rdi,4),%rax; add %rdx,%rax; jmp *%rax
        let absolute = b"\xff\x24\xfd\x00\x30\x00\x00"; // jmp *0x3000(,%rdi,8)
        let of = |parts: &[&[u8]]| dispatch(&parts.concat(), 0x1000);
        assert_eq!(of(&[bounded, base, relative]), table(TableKind::Relative, Some(0x2000), Some(6)));
        assert_eq!(of(&[relative]), table(TableKind::Relative, None, None));
        assert_eq!(of(&[bounded, absolute]), table(TableKind::Absolute, Some(0x3000), Some(6)));
        assert_eq!(of(&[b"\x48\x8b\x07\xff\x60\x10"]), Dispatch::Pointer);
        assert_eq!(of(&[base, b"\x48\x83\xc2\x10\xff\xe2"]), Dispatch::Computed);
    }
}
