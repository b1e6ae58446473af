//! Jumps and calls in a program so large that they do not reach, which happens beyond 128 MiB on AArch64.
//!
//! The new code is then cut into groups that are small enough, each followed by an island with a veneer for every
//! target outside it. A jump uses the veneer only if it has to.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::assembled::{Assembled, PartCode};
use crate::address::NewAddr;
use crate::arch::{Code, Isa, Landing, Target};
use crate::program::{Arrivals, Cfg, Program};

/// Veneers in a row.
#[derive(Default)]
pub struct Island {
    pub code: Code,
    pub offsets: FxHashMap<Target, u32>,
}

fn far_targets<'p>(isa: &'p dyn Isa, parts: &'p [PartCode]) -> impl Iterator<Item = Target> + 'p {
    let jumps = parts.iter().flat_map(|part| &part.code.fixups).filter(|fixup| isa.can_use_veneer(fixup.field));
    jumps.map(|fixup| fixup.target).filter(|target| !matches!(target, Target::Local(_)))
}

/// Whether a veneer would find a free register at each place that the function jumps to.
pub fn have_registers(program: &Program, cfg: &Cfg, parts: &[PartCode]) -> bool {
    let scratch = program.isa.scratch_throughout(&program.code_around(cfg.function));
    // The veneer to an erratum's stub does not know which function the stub returns to.
    let has_stub = cfg.blocks[1..].iter().any(|block| block.arrivals.contains(Arrivals::HELD | Arrivals::ENTERED));
    let is_reachable = |target| match target {
        Target::Old(to) | Target::Code(to) => {
            (scratch.is_some() && cfg.offset_of(to).is_some())
                || program.is_surely_called(to)
                || program.scratch_at(to).is_some()
        }
        _ => true,
    };
    (!has_stub || scratch == program.isa.scratch_at_calls()) && far_targets(program.isa, parts).all(is_reachable)
}

fn size(function: &Assembled) -> u64 {
    function.parts.iter().map(|part| u64::from(part.code.offset()) + 2 * u64::from(part.align)).sum()
}

/// Whether plain jumps reach everywhere, with these functions from `start` on.
fn are_near<'f>(program: &Program, functions: impl Iterator<Item = &'f Assembled>, start: NewAddr) -> bool {
    /// For the routines, and for padding that avoids errata.
    const MARGIN: u64 = 1 << 20;
    (start - program.elf.image().start.in_output()) + functions.map(size).sum::<u64>() + MARGIN
        <= program.isa.jump_reach()
}

/// Whether these functions can do without veneers, before they have their place.
pub fn will_be_near<'f>(program: &Program, functions: impl Iterator<Item = &'f Assembled>) -> bool {
    /// For the alignment of their segment, and a new first page.
    const MARGIN: u64 = 4 << 20;
    let align = program.elf.loads().iter().map(|load| load.align).fold(MARGIN, u64::max);
    are_near(program, functions, program.elf.end().in_output() + align)
}

/// The groups of functions whose new code begins at `start`: a single one without veneers if all is within reach.
pub fn groups(program: &Program, functions: &[Assembled], start: NewAddr) -> Result<Vec<(Range<usize>, Island)>> {
    if are_near(program, functions.iter(), start) {
        return Ok(vec![(0..functions.len(), Island::default())]);
    }
    ensure!(!functions.iter().any(|function| function.must_be_near), "the new code lies too far from the old");
    let reach = program.isa.jump_reach();
    let (mut ranges, mut first, mut total) = (Vec::new(), 0, 0);
    for (index, function) in functions.iter().enumerate() {
        if total + size(function) > reach / 2 {
            ranges.push(first..index);
            (first, total) = (index, 0);
        }
        total += size(function);
    }
    ranges.push(first..functions.len());
    Ok(ranges.into_iter().map(|range| (range.clone(), island(program, &functions[range]))).collect())
}

fn island(program: &Program, functions: &[Assembled]) -> Island {
    let entrances = functions.iter().flat_map(|function| &function.entrances);
    let near: FxHashSet<_> = entrances.map(|entrance| Target::Code(entrance.0)).collect();
    let targets = functions.iter().flat_map(|function| far_targets(program.isa, &function.parts));
    let mut targets: Vec<_> = targets.filter(|to| !near.contains(to)).collect();
    targets.par_sort_unstable();
    targets.dedup();
    let veneer = |&target: &Target| {
        let (scratch, landing) = match target {
            // A counted copy of a function is entered behind its marker.
            Target::Old(to) | Target::Code(to) => (program.scratch_at(to)?, Landing::Unmarked),
            _ => (program.isa.scratch_at_calls()?, Landing::Marked),
        };
        Some((target, program.isa.veneer(program.elf, scratch, target, landing)?))
    };
    let mut island = Island::default();
    for (target, veneer) in targets.par_iter().filter_map(veneer).collect::<Vec<_>>() {
        island.offsets.insert(target, island.code.offset());
        island.code.append(&veneer);
    }
    island
}
