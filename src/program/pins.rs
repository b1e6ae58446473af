//! Which functions are left alone.

use std::ops::{Index, IndexMut};

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;

use super::functions::FunctionId;
use super::go;
use super::load::Program;
use super::pin::Pin;
use super::regions::{Bounds, RegionId};
use crate::address::{AddrRange, OldAddr};

const MAX_FUNCTION_SIZE: u64 = 64 << 20;

/// Sections that list places in the code for something that patches or recognises them.
const PLACE_LISTS: [&str; 7] = [
    "__patchable_function_entries",
    "xray_instr_map",
    "__mcount_loc",
    "__rseq_cs",
    "__jump_table",
    "__ex_table",
    ".kcfi_traps",
];

/// For each function, why it stays as it is, if it does. A job may add reasons of its own.
#[derive(Clone)]
pub struct Pins(IndexVec<FunctionId, Option<Pin>>);

impl Pins {
    /// The reasons that show without a function's graph. [`Program::cfg`] may find more.
    pub fn find(program: &Program) -> Self {
        let mut pins = Self(index_vec![program.pin_for_all(); program.functions.len()]);
        if program.pin_for_all().is_none() {
            let (own, known) = rayon::join(|| by_own_code(program), || program.known_by_address());
            own.into_iter().chain(known).for_each(|(region, pin)| _ = pins[program.owner(region)].get_or_insert(pin));
        }
        pins
    }
}

impl Index<FunctionId> for Pins {
    type Output = Option<Pin>;

    fn index(&self, id: FunctionId) -> &Option<Pin> {
        &self.0[id]
    }
}

impl IndexMut<FunctionId> for Pins {
    fn index_mut(&mut self, id: FunctionId) -> &mut Option<Pin> {
        &mut self.0[id]
    }
}

fn of_region(program: &Program, id: RegionId) -> Option<Pin> {
    let (region, facts, references) = (program.region(id), program.facts(id), &program.references);
    let interior = region.code.start + 1..region.code.end;
    if region.bounds == Bounds::Guessed {
        return Some(Pin::NoUnwindEntry);
    }
    let holds_data = !references.reads.within(&interior).is_empty()
        || program.code.names.within(&interior).iter().any(|name| !name.is_function && name.size > 0);
    let mut entered = references.links.within(&region.code).iter();
    (region.is_contested.then_some(Pin::OddUnwindEntry))
        .or(program.fde(id).is_some_and(|fde| program.frames.cie(fde).is_signal_frame).then_some(Pin::SignalFrame))
        .or((region.code.size() > MAX_FUNCTION_SIZE).then_some(Pin::TooLarge))
        .or(holds_data.then_some(Pin::DataInCode))
        .or(facts.flaw)
        .or((!facts.is_clean).then_some(Pin::DataInCode))
        .or(entered
            .any(|link| !references.instruction_starts.contains(link.to))
            .then_some(Pin::OverlappingInstructions))
}

/// What a region's own bytes and those of its callees show.
fn by_own_code(program: &Program) -> Vec<(RegionId, Pin)> {
    let mut pins: Vec<_> = program.code.within(go::code(program)).map(|region| (region, Pin::GoCode)).collect();
    pins.extend(listed_places(program).map(|region| (region, Pin::PatchedAtRunTime)));
    let start_up = program.start_up_code().into_vec().into_iter().flat_map(|code| program.code.within(code));
    pins.extend(start_up.filter(|&region| !program.is_bounded(region)).map(|region| (region, Pin::StartFile)));
    pins.par_extend(program.code.par_ids().filter_map(|region| Some((region, of_region(program, region)?))));
    let takes_return_address: IndexVec<RegionId, _> = (program.code.ids())
        .map(|region| {
            let is_split_stack = program.names(region).iter().any(|name| name.text.starts_with("__morestack"));
            is_split_stack || program.facts(region).prologue.takes_return_address
        })
        .collect();
    let callers = program.direct_calls().filter(|call| takes_return_address[call.callee]);
    pins.extend(callers.map(|call| (call.caller, Pin::ReturnAddressAsData)));
    pins
}

/// The regions that the loader or a run-time patcher writes to, or looks up.
fn listed_places(program: &Program) -> impl Iterator<Item = RegionId> {
    let relocated = program.relocations.within(&program.code.span);
    let lists =
        program.elf.sections.iter().filter(|section| section.is_loaded() && PLACE_LISTS.contains(&section.name));
    let listed = lists
        .flat_map(|section| section.address.span(section.data.len() as u64).every(4))
        .flat_map(|place| [program.pointer_at(place), program.elf.relative_at(place, place)].into_iter().flatten());
    // Patchable space may lie just before a function's entry.
    const PREFIX: u64 = 64;
    let region_near = |address: OldAddr| address.span(PREFIX).every(1).find_map(|at| program.region_at(at));
    relocated.iter().filter_map(|relocation| program.region_at(relocation.place)).chain(listed.filter_map(region_near))
}
