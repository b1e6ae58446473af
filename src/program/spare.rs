//! Evidence that the [spare register](crate::arch::Carrier::Spare) holds nothing at a call.
//!
//! The calling convention says so. But a compiler may keep a value in it across a call of code that it can see to leave it
//! alone; and assembly code, register variables and other conventions can pass a value in it. Then the caller names the
//! register; or one further up counts on it to make no call of unknown code; or the value passes through the caller to a
//! function that reads it without having set it.

use oxc_index::IndexVec;

use super::functions::FunctionId;
use super::load::Program;
use super::regions::RegionId;
use crate::address::OldAddr;
use crate::arch::{Carrier, SpareUse};

/// Which code leaves the spare register free.
pub struct SpareRegister<'p> {
    program: &'p Program<'p>,
    /// Whether a region, or one a few calls below it, calls unknown code, and none on the way names the register.
    is_lost: IndexVec<RegionId, bool>,
}

impl<'p> SpareRegister<'p> {
    /// None if the instruction set has no use for it, or any function seems to take a value in it.
    pub fn find(program: &'p Program<'p>) -> Option<Self> {
        if !program.isa.shortcuts().has_spare() || program.function_ids().any(|id| takes_value(program, id)) {
            return None;
        }
        let regions = program.references.facts.iter_enumerated();
        let mut is_lost: IndexVec<RegionId, _> =
            regions.map(|(id, facts)| facts.spare.is_lost() && leaves_alone(program, id)).collect();
        let mut open: Vec<_> = program.direct_calls().filter(|call| !is_lost[call.caller]).collect();
        open.retain(|call| leaves_alone(program, call.caller));
        for _ in 0..Carrier::MOST_CALLS_TO_UNKNOWN {
            let losing: Vec<_> = open.extract_if(.., |call| is_lost[call.callee]).collect();
            losing.iter().for_each(|call| is_lost[call.caller] = true);
        }
        Some(Self { program, is_lost })
    }

    /// Whether it is free at the call at `site`, also if the code at the `inlined` addresses has run there.
    pub fn is_free(&self, site: OldAddr, inlined: impl IntoIterator<Item = OldAddr>) -> bool {
        let program = self.program;
        let is_unnamed = |id| program.function(id).regions.iter().all(|&region| leaves_alone(program, region));
        program.region_at(site).is_some_and(|region| self.is_lost[region])
            && inlined.into_iter().chain([site]).all(|at| program.function_containing(at).is_some_and(is_unnamed))
    }
}

/// Without an unwind entry, the verifier may not know where the region ends.
fn leaves_alone(program: &Program, region: RegionId) -> bool {
    !program.facts(region).spare.contains(SpareUse::NAMED) && program.fde(region).is_some()
}

fn uses_of(program: &Program, id: FunctionId) -> SpareUse {
    program.function(id).regions.iter().map(|&region| program.facts(region).spare).collect()
}

fn takes_value(program: &Program, id: FunctionId) -> bool {
    let (entry, all) = (program.facts(program.function(id).regions[0]), uses_of(program, id));
    let is_never_set = all.contains(SpareUse::READ) && !all.contains(SpareUse::OVERWRITTEN);
    (is_never_set || entry.spare.contains(SpareUse::READ_AT_ONCE)) && entry.is_clean && program.is_proven_entry(id)
}
