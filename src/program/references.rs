//! Everything that names a place in the code.

use oxc_index::IndexVec;
use rustc_hash::FxHashSet;

use super::address_set::AddressSet;
use super::loaded::Loaded;
use super::pin::Pin;
use super::regions::RegionId;
use super::services::ServiceUse;
use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{AddressUse, Prologue, SpareUse, Switch};

/// What a region's own instructions show about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RegionFacts {
    pub(super) flaw: Option<Pin>,
    /// Whether the instruction boundaries are beyond doubt.
    pub is_clean: bool,
    pub is_open_ended: bool,
    pub prologue: Prologue,
    pub(super) spare: SpareUse,
    /// It calls something that could exit, throw or fork, other than a function of this binary.
    pub calls_out: bool,
    /// It enters the kernel or jumps to a library, so that its caller may find itself in a new process.
    pub returns_from_outside: bool,
    pub(super) enters_kernel: bool,
    pub(super) has_indirect_jump: bool,
    pub(super) reads_flags_after_pointer: bool,
}

/// A transfer from one region to another that is no call.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: RegionId,
    pub to: OldAddr,
    /// Whether it is an unconditional direct jump, as tail calls are.
    pub is_jump: bool,
}
located!(Transfer, OldAddr, |transfer| at transfer.to);

/// A direct call of the start of a region. There are millions, so the address counts from the image's start.
#[derive(Clone, Copy, Debug)]
pub struct DirectCall {
    pub offset: u32,
    pub caller: RegionId,
    pub callee: RegionId,
}

/// Something that holds the address of code as a value.
#[derive(Clone, Copy, Debug)]
pub enum AddressHolder {
    /// The instruction at this address.
    Instruction(OldAddr, AddressUse),
    /// The relocation with this index in [`Loaded::relocations`].
    Relocation(u32),
    /// The same, if its addend cannot be changed.
    Packed(u32),
    DynamicSymbol,
    /// A word of data at this place, in a file without relocations: an address or a number.
    Word(OldAddr),
    /// A constant of the instruction at this address, in a file without relocations.
    Immediate(OldAddr, AddressUse),
    /// Something that we cannot change.
    Other,
}

impl AddressHolder {
    /// The address of the instruction, and what its function does with the value.
    pub fn instruction(self) -> Option<(OldAddr, AddressUse)> {
        match self {
            Self::Instruction(at, usage) | Self::Immediate(at, usage) => Some((at, usage)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct HeldAddress {
    pub target: OldAddr,
    pub holder: AddressHolder,
}
located!(HeldAddress, OldAddr, |held| at held.target);

#[derive(Default)]
pub struct References {
    pub facts: IndexVec<RegionId, RegionFacts>,
    pub instruction_starts: AddressSet,
    /// Every address, of code or data, that anything may name from outside the region that holds it.
    pub named: AddressSet,
    /// Addresses of code that bytes of unknown meaning may name.
    pub suspected: AddressSet,
    pub called: AddressSet,
    /// The addresses at which calls end.
    pub returns: AddressSet,
    pub service_uses: Vec<ServiceUse>,
    /// The data whose address an instruction forms.
    pub formed: AddressSet,
    /// The data whose address a relocation or a dynamic symbol holds.
    pub pointed_at: AddressSet,
    /// The pages in which code may form any address.
    pub pages: AddressSet,
    pub links: RangeMap<Transfer>,
    pub calls: Vec<Vec<DirectCall>>,
    /// The entries of jump tables are not among them.
    pub held: RangeMap<HeldAddress>,
    /// Addresses of code that instructions read or write.
    pub reads: RangeMap<OldAddr>,
    /// Regions whose callers read the flags afterwards.
    pub returning_flags: FxHashSet<RegionId>,
    /// Read-only data whose first word could be an entry of a jump table, with the region that names it; sorted.
    pub table_candidates: Vec<(OldAddr, RegionId)>,
    /// By the address of the jump.
    pub switches: Vec<(RegionId, Switch)>,
    pub passes_flags_by_pointer: bool,
    pub probes: RangeMap<OldAddr>,
}

impl References {
    /// Whether a jump table may lead into the region, at `target`, although no direct jump does.
    pub fn could_be_fragment(&self, file: &Loaded, region: RegionId, target: OldAddr) -> bool {
        let start = file.region(region).code.start;
        !self.called.contains(start)
            && !file.has_function_name(region)
            && (target == start || file.proposed_parent(region).is_some() || !file.starts_like_function(region))
    }
}
