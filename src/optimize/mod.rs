//! Lays the code that ran out anew.
//!
//! Each function becomes a graph of nodes with counts. The passes reshape it, the nodes get their order, and the
//! result is written as a body. Then the functions get theirs. Every pass has been timed on real programs and
//! stays only because it paid.

mod function;
mod graph;
mod huge_pages;
mod inline;
mod order;
mod promote;
mod settings;
mod share;
mod strays;
mod tails;
mod write;

use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

pub use settings::Settings;

use crate::arch::Shortcuts;
use crate::elf::Output;
use crate::link::{Extras, Linker, Purpose};
use crate::matching::{Annotated, Matching, PinnedHot};
use crate::program::{CalledSlots, FunctionId, Program};
use function::Rewritten;
use huge_pages::HugePages;

/// A profile of which this much has matched is taken to know all code that runs.
const COMPLETE_SHARE: f64 = 0.99;

/// Counts are those that the profile predicts.
#[derive(Clone, Debug, Default)]
pub struct Summary {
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
    pub summary: Summary,
}

/// What the passes know about the whole program.
struct Context<'a> {
    program: &'a Program<'a>,
    settings: Settings,
    shortcuts: Option<&'static dyn Shortcuts>,
    paths: inline::FastPaths,
    /// By function: the slots that are to hold the address of its copy, and are all that holds its address.
    slots: FxHashMap<FunctionId, Vec<u64>>,
    /// Whether functions may get a second part, whose symbol has another name.
    splits: bool,
    /// Whether a pointer may go by way of a selection, whose call the processor does not check.
    selects_pointers: bool,
    /// The instructions that the whole program ran.
    instructions: f64,
}

impl Context<'_> {
    /// Whether something that ran `count` times did so at least `rate` times in a billion instructions.
    /// A handful of runs never counts, however short the training was.
    fn is_frequent(&self, count: f64, rate: f64) -> bool {
        count >= (self.instructions * 1e-9 * rate).max(50.0)
    }
}

pub fn optimize<'a>(program: &'a Program<'a>, matching: Matching, settings: &Settings) -> Result<Optimized<'a>> {
    program.ensure_rewritable()?;
    let mut summary = Summary { pinned: matching.pinned, ..Summary::default() };
    // What an old or sampled profile has missed still runs, and should not pay for the jump at each old entry.
    let redirects_old_calls = matching.is_sampled || matching.share_matched < COMPLETE_SHARE;
    let shortcuts = program.isa.shortcuts();
    let instructions = matching.functions.iter().map(|function| function.executed_instructions() as f64).sum();
    let slots = if settings.moves_addresses { called_slots(program, &matching.functions) } else { Default::default() };
    let (splits, paths) = (!program.may_read_symbol_table(), Default::default());
    let selects_pointers = shortcuts.is_some_and(|shortcuts| !shortcuts.checks_landings(program.elf));
    let mut context = Context {
        program,
        settings: settings.clone(),
        shortcuts,
        paths,
        slots,
        splits,
        selects_pointers,
        instructions,
    };
    context.paths = inline::FastPaths::find(&context, &matching.functions);
    let results = matching.functions.into_par_iter().map(|function| {
        let (id, entries) = (function.cfg.function, function.entries);
        let rewritten = program.function(id).pinned.map_or_else(|| function::rewrite(&context, &function), Err);
        rewritten.map_err(|pin| PinnedHot {
            function: id,
            pin,
            entries,
            instructions: function.executed_instructions(),
        })
    });
    let mut rewritten = Vec::new();
    for result in results.collect::<Vec<_>>() {
        match result {
            Ok(function) => rewritten.push(function),
            Err(pinned) => summary.pinned.push(pinned),
        }
    }
    summary.add(&rewritten);

    let huge_pages = HugePages::plan(&context, summary.hot_bytes);
    let code_align = huge_pages.as_ref().map_or(0, HugePages::code_align);
    let purpose = Purpose::Release { redirects_old_calls, code_align, is_advice_requested: settings.allows_madvise };
    let linker = Linker::new(program, order::of_functions(program, rewritten), purpose)?;
    let output = match huge_pages {
        Some(huge_pages) => huge_pages.finish(linker)?,
        None => linker.finish(Extras::default())?,
    };
    Ok(Optimized { output, summary })
}

fn called_slots(program: &Program, functions: &[Annotated]) -> FxHashMap<FunctionId, Vec<u64>> {
    let slots = CalledSlots::find(program);
    let ids = functions.par_iter().map(|function| function.cfg.function);
    ids.filter_map(|id| Some((id, slots.holding(id)?))).collect()
}

impl Summary {
    fn add(&mut self, functions: &[Rewritten]) {
        let sum = |of: fn(&Rewritten) -> u64| functions.iter().map(of).fold(0, u64::saturating_add);
        self.moved = functions.iter().map(|function| function.code.function).collect();
        self.taken_branches_before = sum(|function| function.taken_before);
        self.taken_branches_after = sum(|function| function.taken_after);
        self.calls_inlined = sum(|function| function.calls_inlined);
        self.hot_bytes = sum(|function| function.code.hot_size().into());
        self.pinned.sort_by_key(|pinned| (std::cmp::Reverse(pinned.instructions), pinned.function));
        let moved = sum(|function| function.instructions) as f64;
        let total = moved + self.pinned.iter().map(|pinned| pinned.instructions as f64).sum::<f64>();
        self.executed_share_moved = if total > 0.0 { moved / total } else { 0.0 };
    }
}
