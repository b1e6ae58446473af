//! Follows values through a few straight-line instructions: into an indirect jump, and on entry.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::instructions::{decoder, flags_read, flags_written, instructions, writes};
use crate::address::OldAddr;
use crate::arch::{Dispatch, Flags, Prologue, TableKind};

/// The kernel maps nothing lower, and no constant of 32 bits names anything higher.
const LOWEST_ADDRESS: u64 = 1 << 16;
const HIGHEST_ADDRESS: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Contents {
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
struct RegisterFile([Contents; 16]);

fn number(register: Register) -> Option<usize> {
    register.is_gpr().then(|| register.full_register().number())
}

impl RegisterFile {
    fn get(&self, register: Register) -> Contents {
        number(register).map_or(Contents::Unknown, |number| self.0[number])
    }

    fn bound(&self, instruction: &Instruction) -> Option<u32> {
        match self.get(instruction.memory_index()) {
            Contents::Index(len) if instruction.memory_index_scale() > 1 => Some(len),
            _ => None,
        }
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Contents {
        match instruction.op_kind(operand) {
            OpKind::Register => self.get(instruction.op_register(operand)),
            OpKind::Memory if instruction.memory_size().size() == 4 => Contents::Word(self.bound(instruction)),
            OpKind::Memory if instruction.memory_size().size() == 8 && instruction.memory_index_scale() == 8 => {
                let base = match self.get(instruction.memory_base()) {
                    Contents::Address(address) => address,
                    _ if instruction.memory_base() == Register::None => 0,
                    _ => return Contents::Target(Dispatch::Pointer),
                };
                let address = Some(OldAddr::new(base.wrapping_add(instruction.memory_displacement64())));
                Contents::Target(Dispatch::Table { kind: TableKind::Absolute, address, len: self.bound(instruction) })
            }
            _ => Contents::Unknown,
        }
    }

    /// The value that `instruction` leaves in its first operand.
    fn result(&self, instruction: &Instruction) -> Contents {
        let immediate = instruction.try_immediate(1).ok();
        match instruction.mnemonic() {
            Mnemonic::Lea if instruction.memory_base() == Register::RIP => {
                Contents::Address(instruction.memory_displacement64())
            }
            Mnemonic::Lea if instruction.memory_displacement64() == 0 && instruction.memory_index_scale() == 1 => {
                sum(self.get(instruction.memory_base()), self.get(instruction.memory_index()))
            }
            Mnemonic::Add if immediate.is_none() => sum(self.operand(instruction, 0), self.operand(instruction, 1)),
            // Where addresses are fixed, a label is a constant.
            Mnemonic::Add
                if let (Contents::Word(_), Some(label @ LOWEST_ADDRESS..HIGHEST_ADDRESS)) =
                    (self.operand(instruction, 0), immediate) =>
            {
                sum(Contents::Word(None), Contents::Address(label))
            }
            Mnemonic::Lea | Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc | Mnemonic::Dec => {
                Contents::Target(Dispatch::Computed)
            }
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsxd => {
                immediate.map_or_else(|| self.operand(instruction, 1), Contents::Address)
            }
            Mnemonic::And => immediate.map_or(Contents::Unknown, |mask| index_below(mask.saturating_add(1))),
            _ => Contents::Unknown,
        }
    }
}

fn index_below(bound: u64) -> Contents {
    u32::try_from(bound).map_or(Contents::Unknown, Contents::Index)
}

/// Any sum may be a table's address plus an entry; the caller checks that there is such a table.
fn sum(left: Contents, right: Contents) -> Contents {
    let (mut address, mut len) = (None, None);
    for value in [left, right] {
        match value {
            Contents::Address(base) => address = Some(OldAddr::new(base)),
            Contents::Word(bound) => len = bound,
            Contents::Unknown => {}
            _ => return Contents::Target(Dispatch::Computed),
        }
    }
    Contents::Target(Dispatch::Table { kind: TableKind::Relative, address, len })
}

pub fn dispatch(code: &[u8], address: OldAddr) -> Dispatch {
    let mut registers = RegisterFile::default();
    let mut factory = InstructionInfoFactory::new();
    let mut previous = Instruction::default();
    for instruction in decoder(code, address) {
        match instruction.mnemonic() {
            Mnemonic::Jmp => {
                return match registers.operand(&instruction, 0) {
                    Contents::Target(dispatch) => dispatch,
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
                    registers.0[caller_saved] = Contents::Unknown;
                }
            }
            _ => {
                let result = registers.result(&instruction);
                for used in factory.info(&instruction).used_registers().iter().filter(|used| writes(used.access())) {
                    if let Some(written) = number(used.register()) {
                        let is_first = number(instruction.op0_register()) == Some(written);
                        registers.0[written] = if is_first { result } else { Contents::Unknown };
                    }
                }
            }
        }
        previous = instruction;
    }
    Dispatch::Computed
}

pub fn prologue(code: &[u8]) -> Prologue {
    const LOOK_AHEAD: usize = 8;
    let mut prologue = Prologue::default();
    let (mut inherited, mut is_stack_untouched) = (Flags::CONDITIONS, true);
    // The register that the return address was loaded into.
    let mut holder = None;
    for instruction in instructions(code).take(LOOK_AHEAD) {
        prologue.reads_flags |= flags_read(&instruction).intersects(inherited);
        inherited -= flags_written(&instruction);
        // In the usual register it is `__builtin_return_address`; in any other, the caller asks for its own address.
        let is_handed_back =
            instruction.mnemonic() == Mnemonic::Ret && holder.is_some_and(|holder| holder != Register::RAX);
        let is_read_through = holder == Some(instruction.memory_base())
            && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
        prologue.takes_return_address |= is_handed_back || is_read_through;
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
        prologue.takes_return_address |= is_stack_untouched && (changes_top || instruction.mnemonic() == Mnemonic::Pop);
        is_stack_untouched &= !instruction.is_stack_instruction() && instruction.op0_register() != Register::RSP;
        if instruction.flow_control() != FlowControl::Next || (inherited.is_empty() && !is_stack_untouched) {
            break;
        }
    }
    prologue
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(kind: TableKind, address: Option<u64>, len: Option<u32>) -> Dispatch {
        Dispatch::Table { kind, address: address.map(OldAddr::new), len }
    }

    #[test]
    fn finds_where_a_jump_gets_its_target() {
        let bounded = b"\x83\xff\x05\x77\x10\x89\xff"; // cmp $5,%edi; ja; mov %edi,%edi
        let base = b"\x48\x8d\x15\xf2\x0f\x00\x00"; // lea 0x2000(%rip),%rdx
        let relative = b"\x48\x63\x04\xba\x48\x01\xd0\xff\xe0"; // movslq (%rdx,%rdi,4),%rax; add %rdx,%rax; jmp *%rax
        let absolute = b"\xff\x24\xfd\x00\x30\x00\x00"; // jmp *0x3000(,%rdi,8)
        let of = |parts: &[&[u8]]| dispatch(&parts.concat(), OldAddr::new(0x1000));
        assert_eq!(of(&[bounded, base, relative]), table(TableKind::Relative, Some(0x2000), Some(6)));
        assert_eq!(of(&[relative]), table(TableKind::Relative, None, None));
        assert_eq!(of(&[bounded, absolute]), table(TableKind::Absolute, Some(0x3000), Some(6)));
        assert_eq!(of(&[b"\x48\x8b\x07\xff\x60\x10"]), Dispatch::Pointer);
        assert_eq!(of(&[base, b"\x48\x83\xc2\x10\xff\xe2"]), Dispatch::Computed);
    }
}
