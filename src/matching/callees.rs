//! A new function called from hot code is not cold.
//!
//! A profile is silent both about functions that never ran and about those that it could not see: new ones, ones that
//! used to be inlined, and short ones that no sample hit. The counts of their callers tell the two apart.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::counts::{Counts, Outcome, graph_of};
use super::inference::{Evidence, Known, SURE, infer};
use super::odds::Lore;
use super::target::Target;
use crate::profile::{BlockHash, add};
use crate::program::{Cfg, FunctionId};

/// Guesses compound with every level of calls.
const LEVELS: usize = 4;

/// A guess is not worth its room for a smaller share of all calls.
const NEGLIGIBLE: f64 = 1e-7;

/// Gives counts to the functions that estimated code calls and that have none, here or among `taken`.
pub fn warm(
    target: &Target,
    outcome: &mut Outcome,
    taken: &[FunctionId],
    lore: &Lore,
    hashes: impl Fn(&Cfg) -> Vec<BlockHash> + Sync,
) {
    let mut has_counts = vec![false; target.program.functions.len()];
    let counted = outcome.counts.iter().filter(|counts| !counts.is_zero()).map(|counts| &counts.function);
    counted.chain(taken).for_each(|id| has_counts[id.0 as usize] = true);
    let total: f64 = outcome.counts.iter().map(|counts| counts.entries as f64).sum();
    // A count of 1 may only mean that a block is not known to be cold.
    let least = (total * NEGLIGIBLE).max(2.0) as u64;
    let mut callers = 0..outcome.counts.len();
    for _ in 0..LEVELS {
        let mut entries: FxHashMap<FunctionId, u64> = FxHashMap::default();
        let calls =
            outcome.counts[callers.clone()].iter().filter(|counts| counts.is_estimate).flat_map(|counts| &counts.calls);
        for call in calls.filter(|call| !has_counts[call.callee.0 as usize] && call.count > 1) {
            add(entries.entry(call.callee).or_default(), call.count);
        }
        let mut entries: Vec<_> = entries.into_iter().filter(|&(_, count)| count >= least).collect();
        entries.sort_unstable();
        entries.iter().for_each(|(id, _)| has_counts[id.0 as usize] = true);
        outcome.inferred += entries.len();
        outcome
            .counts
            .par_extend(entries.into_par_iter().map(|(id, entries)| guess(target, id, entries, lore, &hashes)));
        callers = callers.end..outcome.counts.len();
    }
}

/// Counts from the number of calls alone.
pub fn guess(
    target: &Target,
    id: FunctionId,
    entries: u64,
    lore: &Lore,
    hashes: impl Fn(&Cfg) -> Vec<BlockHash>,
) -> Counts {
    let Ok(cfg) = target.cfg(id) else { return Counts::pinned(id, entries, 0) };
    let graph = graph_of(cfg);
    let odds = lore.odds(target, cfg, &graph, &hashes(cfg));
    infer(target, cfg, &graph, &Evidence { entries: Known::Count(entries, SURE), ..Evidence::none(&graph, odds) })
}
