//! The binary as a program: functions and their fragments, control flow, jump tables, and the proofs that
//! allow a write to the old image.
//!
//! Loading makes one quick pass over all code and data. The control-flow graph of a function is built only on
//! request, since most functions of a large program are never moved.

mod arguments;
mod bits;
mod cfg;
mod data;
mod dispatch;
mod fragments;
mod handlers;
mod hash;
mod headers;
mod imports;
mod known;
mod pins;
mod proofs;
mod reach;
mod references;
mod regions;
mod returns;
mod services;
mod slots;
mod switches;
mod tables;

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::arch::{self, Decoded, Inst, Isa};
use crate::elf::{Elf, Relocation, RelocationKind};
use crate::unwind::frames::{Fde, Frames};

pub use cfg::{Arrivals, Block, BlockId, Cfg, Exit, OUTSIDE, Table};
pub use fragments::{Fragment, Rule};
pub use imports::{Callee, Import};
pub use pins::Pin;
pub use proofs::Overwrite;
pub use reach::FarJump;
pub use references::{AddressHolder, Conduct, DirectCall};
pub use regions::{Name, Region, RegionId};
pub use slots::CalledSlots;
pub use switches::Mirror;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub u32);

#[derive(Clone, Debug)]
pub struct Function<'a> {
    /// Empty if no symbol names the function.
    pub name: Cow<'a, str>,
    /// The source file of a local symbol; otherwise empty.
    pub file: Cow<'a, str>,
    pub address: u64,
    /// Without the fragments.
    pub size: u64,
    /// The region that starts at `address`, then those of the fragments in address order.
    pub regions: SmallVec<[RegionId; 2]>,
    pub fragments: Vec<Fragment>,
    /// Why the function stays alone, as far as that shows without its graph. [`Program::cfg`] may find more.
    pub pinned: Option<Pin>,
}

impl Function<'_> {
    /// The symbol name, or the address for a function without one.
    pub fn label(&self) -> Cow<'_, str> {
        if self.name.is_empty() { format!("{:#x}", self.address).into() } else { self.name.as_ref().into() }
    }
}

pub struct Program<'a> {
    pub elf: &'a Elf<'a>,
    pub isa: &'static dyn Isa,
    pub frames: Frames<'a>,
    /// By address.
    pub functions: Vec<Function<'a>>,
    /// By place.
    pub relocations: Vec<Relocation>,
    code: regions::Regions<'a>,
    imports: imports::Imports<'a>,
    references: references::References,
    tables: tables::Tables,
    /// The function of each region.
    owners: Vec<FunctionId>,
    /// By CIE.
    personalities: Vec<handlers::Personality>,
}

impl<'a> Program<'a> {
    pub fn load(elf: &'a Elf<'a>) -> Result<Self> {
        let isa = arch::for_machine(elf.machine())?;
        let abi = isa.abi();
        let (frames, relocations) = rayon::join(
            || Frames::parse(elf),
            || {
                elf.relocations(|kind| match kind {
                    _ if kind == abi.relative_relocation => Some(RelocationKind::Relative),
                    _ if kind == abi.indirect_relocation => Some(RelocationKind::Indirect),
                    _ => None,
                })
            },
        );
        let frames = frames?;
        let mut program = Self {
            elf,
            isa,
            code: regions::Regions::find(elf, isa, &frames),
            imports: imports::Imports::find(elf, isa, &relocations),
            frames,
            relocations,
            functions: Vec::new(),
            references: Default::default(),
            tables: Default::default(),
            owners: Vec::new(),
            personalities: Vec::new(),
        };
        // Each step reads only what the steps before it have filled in.
        program.references = references::References::find(&program);
        program.tables = tables::Tables::find(&program);
        program.references.settle(&program.tables, &program.code);
        (program.functions, program.owners) = fragments::join(&program);
        program.personalities = program.find_personalities();
        for (function, pin) in pins::find(&program) {
            program.functions[function.0 as usize].pinned.get_or_insert(pin);
        }
        Ok(program)
    }

    pub fn function(&self, id: FunctionId) -> &Function<'a> {
        &self.functions[id.0 as usize]
    }

    pub fn function_ids(&self) -> impl ExactSizeIterator<Item = FunctionId> + use<> {
        (0..self.functions.len() as u32).map(FunctionId)
    }

    pub fn region(&self, id: RegionId) -> &Region {
        &self.code.regions[id.0 as usize]
    }

    /// Every symbol at the start of the region, the preferred one first.
    pub fn names(&self, id: RegionId) -> &[Name<'a>] {
        self.code.names_of(id)
    }

    pub fn fde(&self, id: RegionId) -> Option<&Fde<'a>> {
        self.region(id).fde.map(|index| &self.frames.fdes[index as usize])
    }

    pub fn region_at(&self, address: u64) -> Option<RegionId> {
        self.code.at(address)
    }

    pub fn owner(&self, region: RegionId) -> FunctionId {
        self.owners[region.0 as usize]
    }

    /// The function that holds `address`, also in a fragment.
    pub fn function_containing(&self, address: u64) -> Option<FunctionId> {
        self.region_at(address).map(|region| self.owner(region))
    }

    /// The function whose entry is `address`.
    pub fn function_at(&self, address: u64) -> Option<FunctionId> {
        self.function_containing(address).filter(|&id| self.function(id).address == address)
    }

    /// The bytes of old code; empty if the range is not in the file.
    pub fn bytes(&self, code: Range<u64>) -> &'a [u8] {
        self.elf.bytes(code).unwrap_or_default()
    }

    /// The instruction that starts at `address`.
    pub fn inst_at(&self, address: u64) -> Option<Inst> {
        const LONGEST: usize = 16;
        let (code, mut decoded) = (self.elf.bytes_from(address)?, Decoded::default());
        self.isa.decode(&code[..code.len().min(LONGEST)], address, &(0..0), &mut decoded);
        decoded.insts.first().copied()
    }

    /// Pins the functions that the user wants left alone.
    pub fn skip(&mut self, is_skipped: impl Fn(&Self, FunctionId) -> bool) {
        for id in self.function_ids() {
            if is_skipped(self, id) {
                self.functions[id.0 as usize].pinned = Some(Pin::Skipped);
            }
        }
    }

    /// A number that tells this build from any other, and that stripping does not change.
    pub fn build(&self) -> u64 {
        let code = || self.code.sections.iter().fold(0, |seed, code| xxh3_64_with_seed(self.bytes(code.clone()), seed));
        self.elf.build_id().map_or_else(code, |id| xxh3_64_with_seed(id, 0)).max(1)
    }

    /// The numbers that may be addresses without a relocation saying so.
    fn absolute_addresses(&self) -> Range<u64> {
        let end = self.elf.loads().last().map_or(0, |load| load.addresses().end);
        if self.elf.is_position_independent() { 0..0 } else { self.elf.image().start.max(1)..end + 1 }
    }

    pub fn relocation_at(&self, place: u64) -> Option<&Relocation> {
        self.relocations
            .binary_search_by_key(&place, |relocation| relocation.place)
            .ok()
            .map(|at| &self.relocations[at])
    }

    /// The address within this binary that the word at `place` holds when the program starts.
    fn pointer_at(&self, place: u64) -> Option<u64> {
        match self.relocation_at(place) {
            Some(relocation) => (relocation.kind == RelocationKind::Relative).then_some(relocation.addend),
            None if self.elf.is_position_independent() => None,
            None => self.elf.u64_at(place),
        }
    }
}

/// The items of a sorted slice whose key lies in `range`.
fn within<'s, T>(sorted: &'s [T], range: &Range<u64>, key: impl Fn(&T) -> u64) -> &'s [T] {
    let rest = &sorted[sorted.partition_point(|item| key(item) < range.start)..];
    &rest[..rest.iter().take_while(|item| key(item) < range.end).count()]
}
