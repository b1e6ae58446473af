//! A new function called from hot code is not cold.
//!
//! A profile is silent both about functions that never ran and about those that it could not see: new ones, ones that
//! used to be inlined, and short ones that no sample hit. The counts of their callers tell the two apart.

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::graph::FunctionGraph;
use super::inference::{Evidence, Known, SURE};
use super::{Attached, FunctionCounts, MatchTarget};
use crate::profile::add;
use crate::program::FunctionId;

/// Gives the probability of each edge of a function.
pub type Odds<'a> = &'a (dyn Fn(&FunctionGraph) -> Vec<f32> + Sync);

/// Guesses compound with every level of calls.
const LEVELS: usize = 4;

/// A guess is not worth its room for a smaller share of all calls.
const NEGLIGIBLE: f64 = 1e-7;

/// Gives counts to the functions that estimated code calls and that have none, here or among `taken`.
pub fn warm(target: &MatchTarget, part: &mut Attached, taken: &[FunctionId], odds: Odds) {
    let mut has_counts: IndexVec<FunctionId, _> = index_vec![false; target.functions.len()];
    let counted = part.counts.iter().filter(|counts| !counts.is_zero()).map(|counts| &counts.function);
    counted.chain(taken).for_each(|&id| has_counts[id] = true);
    let total: f64 = part.counts.iter().map(|counts| counts.entries as f64).sum();
    // A count of 1 may only mean that a block is not known to be cold.
    let least = (total * NEGLIGIBLE).max(2.0) as u64;
    let mut first_caller = 0;
    for _ in 0..LEVELS {
        let mut entries: FxHashMap<FunctionId, u64> = FxHashMap::default();
        let calls = part.counts[first_caller..].iter().filter(|counts| counts.is_estimate).flat_map(|it| &it.calls);
        for call in calls.filter(|call| !has_counts[call.callee] && call.count > 1) {
            add(entries.entry(call.callee).or_default(), call.count);
        }
        let mut entries: Vec<_> = entries.into_iter().filter(|&(_, count)| count >= least).collect();
        entries.sort_unstable();
        entries.iter().for_each(|&(id, _)| has_counts[id] = true);
        (first_caller, part.inferred) = (part.counts.len(), part.inferred + entries.len());
        part.counts.par_extend(entries.into_par_iter().map(|(id, entries)| guess(target, id, entries, odds)));
    }
}

/// Counts from the number of calls alone.
pub fn guess(target: &MatchTarget, id: FunctionId, entries: u64, odds: Odds) -> FunctionCounts {
    let Ok(cfg) = target.cfg(id) else { return FunctionCounts::pinned(id, entries, 0) };
    let graph = FunctionGraph::new(target, cfg);
    let mut evidence = Evidence::with_odds(&graph, odds(&graph));
    evidence.entries = Known::Count(entries, SURE);
    evidence.infer()
}
