//! Loading a program: one pass over all code and data, and what follows from it.

use std::ops::{Deref, Range};

use anyhow::Result;
use oxc_index::IndexVec;

use super::data::StoredReturns;
use super::functions::{self, Function, FunctionId};
use super::handlers::{self, Personality};
use super::loaded::Loaded;
use super::references::{DirectCall, References, RegionFacts};
use super::regions::RegionId;
use super::scan;
use super::tables::Tables;
use crate::address::OldAddr;
use crate::elf::{Elf, Section};

/// A binary with its functions, and with all that names a place in its code. It never changes.
pub struct Program<'a> {
    loaded: Loaded<'a>,
    /// By address.
    pub functions: IndexVec<FunctionId, Function<'a>>,
    /// The function of each region.
    owners: IndexVec<RegionId, FunctionId>,
    pub(super) references: References,
    pub(super) stored_returns: StoredReturns,
    pub(super) tables: Tables,
    /// By CIE.
    pub(super) personalities: Vec<Personality>,
}

impl<'a> Deref for Program<'a> {
    type Target = Loaded<'a>;

    fn deref(&self) -> &Loaded<'a> {
        &self.loaded
    }
}

impl<'a> Program<'a> {
    pub fn load(elf: &'a Elf<'a>) -> Result<Self> {
        Self::with_names(elf, &elf.sections)
    }

    /// The symbols among `headers` name the code. They may be those of a separate debug file.
    pub fn with_names(elf: &'a Elf<'a>, headers: &[Section<'a>]) -> Result<Self> {
        let loaded = Loaded::new(elf, headers)?;
        let (references, stored_returns) = scan::references(&loaded);
        let (tables, references) = Tables::find(&loaded, references);
        let ((functions, owners), personalities) =
            rayon::join(|| functions::join(&loaded, &references), || handlers::personalities(&loaded));
        Ok(Self { loaded, functions, owners, references, stored_returns, tables, personalities })
    }

    pub fn function(&self, id: FunctionId) -> &Function<'a> {
        &self.functions[id]
    }

    pub fn function_ids(&self) -> impl ExactSizeIterator<Item = FunctionId> + Clone + use<> {
        (0..self.functions.len()).map(FunctionId::new)
    }

    pub fn owner(&self, region: RegionId) -> FunctionId {
        self.owners[region]
    }

    /// The function that holds `address`, also in a fragment.
    pub fn function_containing(&self, address: OldAddr) -> Option<FunctionId> {
        self.region_at(address).map(|region| self.owner(region))
    }

    /// The function whose entry is `address`.
    pub fn function_at(&self, address: OldAddr) -> Option<FunctionId> {
        self.function_containing(address).filter(|&id| self.function(id).address == address)
    }

    /// The code of each of the function's regions.
    pub fn code_of(&self, id: FunctionId) -> impl Iterator<Item = &Range<OldAddr>> + Clone {
        self.function(id).regions.iter().map(|&region| &self.region(region).code)
    }

    /// Whether code, data or a dynamic symbol may name one of these addresses.
    pub fn names_any(&self, addresses: Range<OldAddr>) -> bool {
        self.references.named.contains_any(addresses)
    }

    /// Whether all of the function has to run under one exception table.
    pub fn needs_one_table(&self, id: FunctionId) -> bool {
        self.has_personality(id, Personality::ComparesTables)
    }

    pub(super) fn has_personality(&self, id: FunctionId, wanted: Personality) -> bool {
        let mut fdes = self.function(id).regions.iter().filter_map(|&region| self.fde(region));
        fdes.any(|fde| self.personalities[fde.cie as usize] == wanted)
    }

    pub fn facts(&self, region: RegionId) -> &RegionFacts {
        &self.references.facts[region]
    }

    pub fn direct_calls(&self) -> impl Iterator<Item = &DirectCall> {
        self.references.calls.iter().flatten()
    }

    /// Every transfer between regions that is no call: the source, and the region entered if there is one.
    pub fn jumps_between_regions(&self) -> impl Iterator<Item = (RegionId, Option<RegionId>)> {
        self.references.links.iter().map(|link| (link.from, self.region_at(link.to)))
    }

    /// Whether the region has an indirect jump that no jump table explains.
    pub fn may_jump_anywhere(&self, region: RegionId) -> bool {
        self.facts(region).has_indirect_jump
            && self.tables.used_by(region).next().is_none()
            && self.tables.switches.within(&self.region(region).code).is_empty()
    }
}
