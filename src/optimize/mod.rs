//! Lays the code that ran out anew.
//!
//! Each function becomes a graph of nodes with counts. The passes reshape it, the nodes get their order, and the
//! result is written as a body. Then the functions get theirs. Every pass has been timed on real programs and
//! stays only because it paid.

mod cases;
mod context;
mod function;
mod graph;
mod huge_pages;
mod inline;
mod order;
mod promote;
mod rejoin;
mod settings;
mod share;
mod tails;
#[cfg(test)]
mod tests;
mod write;

use anyhow::Result;
use oxc_index::IndexVec;
use rayon::iter::Either;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

pub use huge_pages::imports_advice;
pub use settings::Settings;

use crate::elf::Output;
use crate::layout::{self, NodeIndex};
use crate::link::{Assembled, Extras, Finished, OldCalls, Placed, Segments};
use crate::map::{self, AddressMap};
use crate::matching::{Annotated, Matching, PinnedHot};
use crate::profile::scaled;
use crate::program::{FunctionId, Pins, Program};
use context::Context;
use function::Rewritten;
use huge_pages::HugePages;
use inline::{FastPath, FastPaths};

/// A profile of which this much has matched is taken to know all code that runs.
const COMPLETE_SHARE: f64 = 0.99;

/// What the passes did. Counts are those that the profile predicts.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub moved: Vec<FunctionId>,
    /// The functions that ran and were left alone, hottest first.
    pub pinned: Vec<PinnedHot>,
    /// Of the instructions that ran in matched functions.
    pub executed_share_moved: f64,
    /// Jumps and branches between the blocks of moved functions.
    pub taken_branches_before: u64,
    pub taken_branches_after: u64,
    /// Executions of the calls that were inlined.
    pub calls_inlined: u64,
    pub hot_bytes: u64,
}

pub struct Optimized<'a> {
    pub output: Output<'a>,
    /// As it is stored in the output.
    pub map: AddressMap,
    pub effects: Effects,
}

/// `pins` may have grown since `matching` was made.
pub fn optimize<'a>(
    program: &'a Program<'a>,
    pins: &'a Pins,
    mut matching: Matching,
    settings: &Settings,
) -> Result<Optimized<'a>> {
    program.ensure_rewritable()?;
    // What an old, thin or sampled profile missed still runs, and should not pay for the jump at each old entry.
    let is_complete = !matching.is_sampled && matching.share_matched >= COMPLETE_SHARE && !matching.thinness.is_thin();
    let scale = matching.complete(program, pins);
    let context = Context::new(program, pins, settings, &matching);
    let mut effects = Effects { pinned: matching.pinned, ..Effects::default() };
    let rewritten = rewrite_all(context, matching.functions, &mut effects);
    for count in [&mut effects.taken_branches_before, &mut effects.taken_branches_after, &mut effects.calls_inlined] {
        *count = scaled(*count, 1.0 / scale);
    }

    program.elf.release();
    let huge_pages = HugePages::plan(program, settings, effects.hot_bytes);
    let segments = Segments { code_align: huge_pages.as_ref().map_or(0, HugePages::code_align), variables: None };
    let placed = Placed::new(program, pins, in_order(rewritten), segments)?;
    let (code, old_calls) = (placed.code(), if is_complete { OldCalls::Needed } else { OldCalls::All });
    let runtime = huge_pages.as_ref().map(|pages| pages.routine(&code)).unwrap_or_default();
    let Finished { mut output, map } =
        placed.reserve(runtime.offset()).link(Extras { runtime, ..Extras::default() }, old_calls)?;
    huge_pages.into_iter().for_each(|pages| pages.hook(code.end, &mut output));
    let map = AddressMap { is_advice_requested: settings.allows_madvise, ..map };
    output.add_data(map::SECTION, 1, vec![map.encode().into()]);
    Ok(Optimized { output, map, effects })
}

fn rewrite_all(context: Context, functions: Vec<Annotated>, effects: &mut Effects) -> Vec<Rewritten> {
    // Callers borrow from the callees that they inline. Every other graph is freed as soon as it has been rewritten.
    let program = context.program;
    let note_reading = |function: &Annotated| program.elf.note_reading(program.function(function.cfg.function).size);
    let (callees, others): (Vec<_>, Vec<_>) = functions
        .into_par_iter()
        .inspect(note_reading)
        .partition(|function| FastPath::of(&context, function).is_some());
    let paths = FastPaths::find(&context, &callees);
    let rewrite = |function: &Annotated| {
        let (id, entries) = (function.cfg.function, function.entries);
        note_reading(function);
        match context.pins[id].map_or_else(|| function::rewrite(&context, &paths, function), Err) {
            Ok(rewritten) => Either::Left(rewritten),
            Err(pin) => {
                Either::Right(PinnedHot { function: id, pin, entries, instructions: function.executed_instructions() })
            }
        }
    };
    let all = others.into_par_iter().map(|function| rewrite(&function)).chain(callees.par_iter().map(rewrite));
    // Sizes and counts differ too much for long tasks to end together.
    let all = all.with_max_len(64);
    let (mut rewritten, pinned): (Vec<_>, Vec<_>) = all.partition_map(|outcome| outcome);
    rewritten.sort_by_cached_key(|function| function.code.function);
    effects.pinned.extend(pinned);
    effects.add(&rewritten);
    rewritten
}

fn in_order(functions: Vec<Rewritten>) -> Vec<Assembled> {
    let functions = IndexVec::<NodeIndex, _>::from(functions);
    let indices: FxHashMap<_, _> =
        functions.iter_enumerated().map(|(index, function)| (function.code.function, index)).collect();
    let (mut nodes, mut calls) = (IndexVec::new(), Vec::new());
    for function in &functions {
        let from = nodes.push(layout::SizedNode { size: function.code.hot_size(), count: function.entries });
        let call = |&(callee, offset, count)| Some(layout::Call { from, to: *indices.get(&callee)?, offset, count });
        calls.extend(function.calls.iter().filter_map(call));
    }
    let mut functions: IndexVec<NodeIndex, _> = functions.into_iter().map(|function| Some(function.code)).collect();
    layout::order_functions(&nodes, &calls).into_iter().filter_map(|index| functions[index].take()).collect()
}

impl Effects {
    fn add(&mut self, functions: &[Rewritten]) {
        let sum = |of: fn(&Rewritten) -> u64| functions.iter().map(of).fold(0, u64::saturating_add);
        self.moved = functions.iter().map(|function| function.code.function).collect();
        self.taken_branches_before = sum(|function| function.taken_before);
        // A callee keeps all its counts, also those of the calls that no longer reach it.
        let per_call: FxHashMap<_, _> =
            functions.iter().map(|own| (own.code.function, own.taken_per_inlined_call)).collect();
        let inlined = functions.iter().flat_map(|function| &function.inlined);
        let doubled: f64 =
            inlined.clone().filter_map(|(callee, count)| Some(per_call.get(callee)? * *count as f64)).sum();
        self.taken_branches_after = sum(|function| function.taken_after).saturating_sub(doubled as u64);
        self.calls_inlined = inlined.map(|call| call.1).fold(0, u64::saturating_add);
        self.hot_bytes = sum(|function| function.code.hot_size().into());
        self.pinned.sort_by_key(|pinned| (std::cmp::Reverse(pinned.instructions), pinned.function));
        let moved = sum(|function| function.instructions) as f64;
        let total = moved + self.pinned.iter().map(|pinned| pinned.instructions as f64).sum::<f64>();
        self.executed_share_moved = if total > 0.0 { moved / total } else { 0.0 };
    }
}
