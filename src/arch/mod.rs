//! All knowledge of an instruction set, behind one trait.
//!
//! The rest of the program sees instructions only as [`Inst`]: how control flows on, and which address is named.
//! Everything else is copied as bytes. Calls on the trait work on whole stretches of code, so the dynamic
//! dispatch costs nothing that can be measured.

pub mod aarch64;
pub mod check;
mod code;
pub mod moves;
mod reach;
pub mod routine;
pub mod wrappers;
pub mod x86;

use std::ops::Range;

use anyhow::{Result, bail};
use object::elf as abi;

use crate::elf::Elf;
pub use code::{Code, Field, Fixup, Space, Target};
pub use reach::{Scratch, Switch, Veneers};

pub fn for_machine(machine: abi::Machine) -> Result<&'static dyn Isa> {
    match machine {
        abi::EM_X86_64 => Ok(&x86::X86),
        abi::EM_AARCH64 => Ok(&aarch64::AArch64),
        _ => bail!("built for another architecture (ELF machine {}); only x86-64 and AArch64 are supported", machine.0),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// Does nothing; padding.
    Nop,
    Call,
    IndirectCall,
    Jump,
    /// A conditional jump.
    Branch,
    IndirectJump,
    Return,
    /// A trap that compilers put where control never arrives.
    Stop,
    /// Enters the kernel, and goes on to the next instruction.
    System,
    /// Valid, but transfers control in a way that a copy could not.
    Unsupported,
    Invalid,
}

impl Flow {
    pub fn ends_block(self) -> bool {
        matches!(self, Self::Jump | Self::Branch | Self::IndirectJump | Self::Return | Self::Stop)
    }

    pub fn falls_through(self) -> bool {
        self == Self::Branch || !self.ends_block()
    }

    pub fn is_direct(self) -> bool {
        matches!(self, Self::Call | Self::Jump | Self::Branch)
    }
}

/// What an instruction that is no direct transfer does with its pc-relative operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    None,
    /// Puts the address in a register.
    Address,
    /// Reads or writes there.
    Memory,
    /// Puts the start of a page in a register, for other instructions to add to.
    Page,
    /// Stands for all the instructions of a switch that has a mirror; `form` is the index of its table.
    Dispatch,
}

/// What a mapping symbol says about the bytes from its address on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    Code,
    Data,
}

/// A set of condition flags, in groups that the instruction set chooses.
pub type Flags = u8;
pub const ALL_FLAGS: Flags = 0b11;
/// Tracked like a flag: an exclusive load sets it, the matching store needs it, and any store between may clear it.
pub const RESERVATION: Flags = 0b100;

#[derive(Clone, Copy, Debug)]
pub struct Inst {
    pub address: u64,
    /// Where a direct transfer goes, or what `reference` names.
    pub target: u64,
    /// Private to the instruction set: a branch's condition, or where the pc-relative field lies.
    pub form: u32,
    pub len: u8,
    pub flow: Flow,
    pub reference: Reference,
    /// The flags that it reads in the low half, and those that it always overwrites in the high half.
    flags: u8,
}

impl Inst {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.len)
    }

    pub fn condition(&self) -> Condition {
        Condition(self.form)
    }

    pub fn flags_read(&self) -> Flags {
        self.flags & 0xf
    }

    pub fn flags_overwritten(&self) -> Flags {
        self.flags >> 4
    }
}

/// What a conditional branch tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(pub u32);

/// Hashes of one instruction that no address and no register name affects. Jumps and padding have zeros.
#[derive(Clone, Copy, Debug, Default)]
pub struct InstHash {
    /// The operation, the kinds of its operands, and their constants.
    pub strict: u32,
    pub operation: u16,
    /// Of a constant that is unusual enough to recognise the place by; otherwise 0.
    pub constant: u16,
}

/// Every instruction of some code.
#[derive(Default)]
pub struct Decoded {
    pub insts: Vec<Inst>,
    pub hashes: Vec<InstHash>,
}

/// A number in an instruction that may be an absolute address.
#[derive(Clone, Copy, Debug)]
pub struct Constant {
    /// The address of the instruction.
    pub at: u64,
    pub value: u64,
    /// Whether it is the address part of a memory operand.
    pub is_dereferenced: bool,
}

/// What a quick pass over some code finds.
#[derive(Default)]
pub struct Scanned {
    /// The instructions that transfer control or have a pc-relative operand.
    /// A call counts as reading the flags that are read after it.
    pub insts: Vec<Inst>,
    pub constants: Vec<Constant>,
    pub switches: Vec<Switch>,
    /// A bit for each byte that starts an instruction, from the code's address rounded down to 64.
    pub starts: Vec<u64>,
    /// Whether control can run off the end.
    pub is_open_ended: bool,
}

/// Departures from the calling convention that show in a function's first instructions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Habits {
    pub reads_flags: bool,
    /// It removes or changes its return address, as code does that finds data after the call.
    pub takes_return_address: bool,
}

/// What the instructions after one that forms an address do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressUse {
    Pointer,
    /// Call it, or jump to it.
    Entry,
    /// Test whether it equals something.
    Equality,
    /// Compute with it, or test whether it is larger than something.
    Arithmetic,
    Read,
    /// Pass it to the call or jump that lies so many bytes on.
    Argument {
        index: u8,
        call: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableKind {
    /// 64-bit addresses.
    Absolute,
    /// 32-bit distances from the start of the table.
    Relative,
    /// The table of a [`Switch`], with the size of an entry.
    Offsets(u8),
}

impl TableKind {
    pub fn entry_size(self) -> u64 {
        match self {
            Self::Absolute => 8,
            Self::Relative => 4,
            Self::Offsets(size) => size.into(),
        }
    }
}

/// Where an indirect jump gets its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// From a table, whose address and length are given if the instructions before the jump show them.
    Table { kind: TableKind, address: Option<u64>, len: Option<u32> },
    /// A stored pointer, unchanged.
    Pointer,
    /// Other arithmetic.
    Computed,
}

/// The fixed facts of an instruction set's ELF conventions.
pub struct Abi {
    pub convention: moves::Convention,
    /// The largest page size that a kernel may use.
    pub page_size: u64,
    /// DWARF register numbers.
    pub stack_pointer: u64,
    pub program_counter: u16,
    pub return_register: u8,
    /// The distance from the stack pointer to the frame address at a function's entry.
    pub entry_frame_size: i64,
    pub relative_relocation: u32,
    pub indirect_relocation: u32,
    /// The length of a jump that reaches the new code from the old.
    pub jump_size: usize,
    /// A byte that traps when code filled with it runs.
    pub trap: u8,
    pub instruction_align: u32,
    /// `O_NOFOLLOW`, which Linux numbers differently from one machine to the next.
    pub open_no_follow: i64,
    /// The flags that added code may disturb.
    pub tracked_flags: Flags,
    /// The size of a [`Reference::Page`]. With such references, no scan can be sure of every address that code names.
    pub reference_page: Option<u64>,
    /// The DWARF register that the added routines return through, unless they return as functions do.
    pub routine_return_register: Option<u8>,
    /// Whether [`Isa::is_misplaced`] and [`Isa::must_not_follow`] are worth asking.
    pub has_errata: bool,
}

pub trait Isa: Sync {
    fn abi(&self) -> &'static Abi;

    /// The verifier's view of the instruction set, if there is one.
    fn checker(&self) -> Option<&'static dyn check::Checker> {
        None
    }

    /// Appends every instruction of `code`. Constants within `addresses` are taken for addresses.
    fn decode(&self, code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Decoded);

    /// Replaces `out` with the findings for `code`, and the constants that lie within `addresses`.
    fn scan(&self, code: &[u8], address: u64, addresses: &Range<u64>, out: &mut Scanned);

    /// Reports every address that `code` could name, wherever its instructions start.
    fn scan_blindly(&self, code: &[u8], address: u64, addresses: &Range<u64>, found: &mut dyn FnMut(u64));

    fn habits(&self, code: &[u8]) -> Habits;

    /// `code` starts with an instruction that forms an address.
    fn address_use(&self, code: &[u8]) -> AddressUse;

    /// What each instruction of `code` does with pointers, with its address.
    fn moves(&self, code: &[u8], address: u64) -> Vec<(u64, moves::Move)>;

    /// Whether the first instruction of `code` traps, or can fault for a bad argument.
    fn may_fault_at_once(&self, code: &[u8]) -> bool;

    fn may_make_system_call(&self, code: &[u8], call: routine::Syscall) -> bool;

    /// Whether `code` puts this number in the register of a second, third or fourth argument.
    fn passes_number(&self, code: &[u8], number: u16) -> bool;

    /// The 64-bit numbers that `code` puts in registers, and perhaps others.
    fn wide_constants(&self, code: &[u8]) -> Vec<u64>;

    /// `code` runs straight into the indirect jump that it ends with.
    fn dispatch(&self, code: &[u8], address: u64) -> Dispatch;

    /// If the switch in the function `code` can go through a mirror: where the instructions start that
    /// [`Isa::dispatch_by_mirror`] replaces, and the values of entries that the mirror has to cover, 0 among them.
    fn mirror_plan(&self, _code: &[u8], _address: u64, _: &Switch, _targets: &[u64]) -> Option<(u64, Range<i64>)> {
        None
    }

    /// Appends what replaces those instructions. `mirror` is the word for an entry of 0.
    fn dispatch_by_mirror(&self, _: &mut Code, _code: &[u8], _address: u64, _entries: Range<i64>, _mirror: Target) {
        unreachable!("no mirror was planned")
    }

    /// If `code` starts with a linker's stub that jumps through a slot: the slot, and whether the stub does nothing else.
    fn stub_slot(&self, code: &[u8], address: u64) -> Option<(u64, bool)>;

    /// The length of the instruction at the start of `code` that marks a legal target of indirect transfers, or 0.
    fn landing_marker(&self, code: &[u8]) -> usize;

    /// If the marker at the start of `code` does more than mark, and so must run only once: what undoes that.
    fn undo_marker(&self, _code: &[u8]) -> &'static [u8] {
        &[]
    }

    /// What a symbol of this name says, if it is there to tell code from data.
    fn mapping(&self, _name: &[u8]) -> Option<Mapping> {
        None
    }

    fn is_padding(&self, code: &[u8]) -> bool;

    /// The first instruction of `code` as text, and its length.
    fn disassemble(&self, code: &[u8], address: u64) -> (String, usize);

    /// Appends a copy of `inst` whose pc-relative operand names `target`. It is longer if the original form
    /// cannot reach far.
    fn relocate(&self, out: &mut Code, inst: &Inst, bytes: &[u8], target: Target);

    /// The size of the shortest jump or branch that reaches `distance` bytes from its own start; with no distance,
    /// of one that reaches anywhere. `None` if the condition has no such form.
    fn branch_size(&self, condition: Option<Condition>, distance: Option<i64>) -> Option<u8>;

    /// Appends a jump or branch of a size that [`Isa::branch_size`] gave.
    fn branch(&self, out: &mut Code, condition: Option<Condition>, size: u8, target: Target);

    fn opposite(&self, condition: Condition) -> Option<Condition>;

    fn call(&self, out: &mut Code, target: Target);

    fn wrapper(&self, out: &mut Code, wrapper: wrappers::Wrapper);

    /// Appends what takes the place of `transfer`, which goes through a slot, so that it enters the wrapper at `to`.
    /// False if it is of a form that the wrapper cannot go on from.
    fn divert(&self, out: &mut Code, transfer: &Inst, bytes: &[u8], to: u64) -> bool;

    /// The means for the passes that only timing can justify, if they have been timed on this instruction set.
    fn shortcuts(&self) -> Option<&'static dyn Shortcuts> {
        None
    }

    fn pad(&self, out: &mut Code, len: usize);

    /// Makes the field at the start of `bytes`, loaded at `place`, name `address`. False if it is out of reach.
    fn fill(&self, field: Field, bytes: &mut [u8], place: u64, address: u64) -> bool;

    /// For instruction sets whose jumps do not reach across every binary that we accept.
    fn veneers(&self) -> Option<&'static dyn Veneers> {
        None
    }

    /// Whether some processor would run `code` wrongly at this address.
    fn is_misplaced(&self, _code: &[u8], _address: u64) -> bool {
        false
    }

    /// Whether some processor would run `code` wrongly right after `before`, with no padding between.
    fn must_not_follow(&self, _before: &[u8], _code: &[u8]) -> bool {
        false
    }

    /// Appends code that adds one to the 64-bit `counter`.
    fn count(&self, out: &mut Code, counter: Target, live: Flags, is_atomic: bool);

    /// Appends code that hands the target of the indirect call or jump `inst` to the routine that
    /// [`Isa::recorder`] made. Returns the offset in `out` that identifies the site, if the target can be had.
    fn record(&self, out: &mut Code, inst: &Inst, bytes: &[u8], recorder: Target, live: Flags) -> Option<u32>;

    /// Appends the routine that counts pairs of site and target in a hash table.
    fn recorder(&self, out: &mut Code, table: &routine::PairTable);

    /// Appends a call of a routine that [`Isa::guarded_routine`] made. It changes nothing but the flags.
    fn call_routine(&self, out: &mut Code, routine: Target);

    /// Appends a routine that runs `steps` unless the word at `guard` is set, and keeps all registers.
    fn guarded_routine(&self, out: &mut Code, guard: Target, steps: &[routine::Step]);
}

/// An old address, as an instruction can name it.
#[derive(Clone, Copy, Debug)]
pub enum Expected {
    /// Below 2 GiB, in a file that loads at a fixed place.
    Absolute(u32),
    Relative(u64),
}

/// Rewrites that go beyond ordering code.
pub trait Shortcuts: Sync {
    /// Whether `code` leaves alone the stack pointer and every register that a callee must keep, so that it runs
    /// and unwinds alike with and without a call before it.
    fn is_frameless(&self, code: &[u8]) -> bool;

    /// Appends a call or a jump through the pointer at `slot`.
    fn transfer_through(&self, out: &mut Code, slot: u64, is_call: bool);

    /// Appends the indirect jump `inst` as a call.
    fn call_instead_of_jump(&self, out: &mut Code, inst: &Inst, bytes: &[u8]);

    /// Appends code that leaves `target` for [`Shortcuts::call_selected`], below the stack pointer.
    fn select(&self, out: &mut Code, target: Target);

    /// The same in a file that loads at a fixed place.
    fn select_fixed(&self, out: &mut Code, target: Target);

    /// The same for the target of the indirect call or jump `inst`.
    fn select_operand(&self, out: &mut Code, inst: &Inst, bytes: &[u8]);

    /// Whether the file asks that indirect transfers arrive only at markers.
    fn checks_landings(&self, elf: &Elf) -> bool;

    /// Appends a call of what was selected, which need not be marked as a target of indirect transfers.
    fn call_selected(&self, out: &mut Code);

    /// Whether the operand of the indirect call or jump in `bytes` lies clear of what a comparison changes.
    fn can_compare_target(&self, bytes: &[u8]) -> bool;

    /// Appends a comparison of the target of the indirect call or jump `inst` with an address, and returns the
    /// condition that says they are equal. It changes nothing but the flags and a word below the stack pointer.
    fn compare_target(&self, out: &mut Code, inst: &Inst, bytes: &[u8], expected: Expected) -> Condition;

    /// Appends a start-up routine that asks the kernel for huge pages for each start and length, and then goes on at
    /// `then` with its stack and arguments.
    fn advise_huge_pages(&self, out: &mut Code, ranges: &[(u64, u32)], then: u64);
}
