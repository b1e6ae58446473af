//! Jumps and calls in a program so large that they do not reach, which happens beyond 128 MiB on AArch64.
//!
//! The new code is then cut into groups that are small enough, each followed by an island with a veneer for every
//! target outside it. A jump uses the veneer only if it has to.

use std::ops::Range;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::assemble::{Assembled, Part};
use super::linker::Linker;
use crate::arch::{Code, Space, Target, Veneers};
use crate::program::{Arrivals, Cfg, Pin, Program};

/// Some functions in a row, and the veneers behind them.
#[derive(Default)]
pub struct Group {
    pub functions: Range<usize>,
    pub island: u64,
    /// The code of the veneers, with the target and offset of each.
    pub code: Code,
    offsets: FxHashMap<(Space, u64), u32>,
}

fn far_targets<'p>(veneers: &'p dyn Veneers, parts: &'p [Part]) -> impl Iterator<Item = Target> + 'p {
    let jumps = parts.iter().flat_map(|part| &part.code.fixups).filter(|fixup| veneers.extends(fixup.field));
    jumps.map(|fixup| fixup.target()).filter(|target| !matches!(target.space, Space::Hot | Space::Cold))
}

/// Fails if the function jumps to a place where a veneer would find no free register.
pub(super) fn ensure_reach(program: &Program, cfg: &Cfg, parts: &[Part]) -> Result<(), Pin> {
    let Some(veneers) = program.possible_veneers() else { return Ok(()) };
    let scratch = veneers.scratch_throughout(&program.code_around(cfg.function));
    // The veneer to an erratum's stub does not know which function the stub returns to.
    let has_stub =
        cfg.blocks[1..].iter().any(|block| block.arrivals.has(Arrivals::HELD) && block.arrivals.has(Arrivals::ENTERED));
    if has_stub && scratch != Some(veneers.at_calls()) {
        return Err(Pin::OutOfReach);
    }
    let is_reachable = |Target { space, value }| {
        space == Space::Runtime
            || (scratch.is_some() && cfg.offset_of(value).is_some())
            || program.is_surely_called(value)
            || program.scratch_at(veneers, value).is_some()
    };
    if far_targets(veneers, parts).all(is_reachable) { Ok(()) } else { Err(Pin::OutOfReach) }
}

/// The groups of functions whose new code begins at `start`: a single one without veneers if all is within reach.
pub(super) fn groups(program: &Program, functions: &[Assembled], start: u64) -> Vec<Group> {
    /// For the routines, and for padding that avoids errata.
    const MARGIN: u64 = 1 << 20;
    let size = |function: &Assembled| -> u64 {
        function.parts.iter().map(|part| u64::from(part.code.offset()) + 2 * u64::from(part.align)).sum()
    };
    let span = || start - program.elf.image().start + functions.iter().map(size).sum::<u64>() + MARGIN;
    let Some(veneers) = program.isa.veneers().filter(|veneers| span() > veneers.reach()) else {
        return vec![Group { functions: 0..functions.len(), ..Group::default() }];
    };
    let (mut ranges, mut first, mut total) = (Vec::new(), 0, 0);
    for (index, function) in functions.iter().enumerate() {
        if total + size(function) > veneers.reach() / 2 {
            ranges.push(first..index);
            (first, total) = (index, 0);
        }
        total += size(function);
    }
    ranges.push(first..functions.len());
    let group = |range: Range<usize>| {
        let (code, offsets) = island(program, veneers, &functions[range.clone()]);
        Group { functions: range, island: 0, code, offsets }
    };
    ranges.into_iter().map(group).collect()
}

fn island(program: &Program, veneers: &dyn Veneers, functions: &[Assembled]) -> (Code, FxHashMap<(Space, u64), u32>) {
    let entrances = functions.iter().flat_map(|function| &function.entrances);
    let near: rustc_hash::FxHashSet<_> = entrances.map(|entrance| (Space::Code, entrance.0)).collect();
    let targets = functions.iter().flat_map(|function| far_targets(veneers, &function.parts));
    let mut targets: Vec<_> = targets.map(|to| (to.space, to.value)).filter(|to| !near.contains(to)).collect();
    targets.par_sort_unstable();
    targets.dedup();
    let veneer = |&(space, value): &(Space, u64)| {
        // A counted copy of a function is entered behind its marker.
        let (scratch, has_marker) = match space {
            Space::Runtime => (veneers.at_calls(), true),
            _ => (program.scratch_at(veneers, value)?, false),
        };
        let mut code = Code::default();
        veneers.write(&mut code, program.elf, scratch, space.at(value), has_marker).then_some(((space, value), code))
    };
    let (mut code, mut offsets) = (Code::default(), FxHashMap::default());
    for (target, veneer) in targets.par_iter().filter_map(veneer).collect::<Vec<_>>() {
        offsets.insert(target, code.offset());
        code.append(&veneer);
    }
    (code, offsets)
}

impl Assembled {
    /// The bytes from a target in the function's own code on.
    pub(super) fn code_at(&self, target: Target) -> &[u8] {
        &self.parts[usize::from(target.space == Space::Cold)].code.bytes[target.value as usize..]
    }
}

impl Linker<'_> {
    /// The veneers, if a plain jump does not get from one address to the other.
    pub(super) fn is_beyond_jump(&self, from: u64, to: u64) -> Option<&'static dyn Veneers> {
        self.program.isa.veneers().filter(|veneers| from.abs_diff(to) >= veneers.reach())
    }

    /// The veneer that leads from the function with this index to `target`.
    pub(super) fn veneer(&self, target: Target, index: usize) -> Option<u64> {
        let group = self.groups.iter().find(|group| group.functions.contains(&index))?;
        Some(group.island + u64::from(*group.offsets.get(&(target.space, target.value))?))
    }
}
