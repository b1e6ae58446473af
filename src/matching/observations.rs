//! Counts by address, whichever format they came from, sorted by function and put onto its blocks.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::graph::FunctionGraph;
use super::inference::{Evidence, Known};
use super::{
    EdgeTally, FunctionCounts, INSTRUCTIONS_PER_BRANCH, MatchTarget, Precision, SAMPLE_WEIGHT, callees, static_odds,
};
use crate::address::OldAddr;
use crate::profile::{add, total};
use crate::program::FunctionId;

/// An address is `None` where it lies outside the binary.
pub struct Observations<'a> {
    pub target: &'a MatchTarget<'a>,
    pub precision: Precision,
    functions: FxHashMap<FunctionId, Observed>,
}

/// Each address, or pair of them, has its count behind it.
#[derive(Default)]
struct Observed {
    /// Those that start in the function.
    branches: Vec<(OldAddr, Option<OldAddr>, u64)>,
    /// The targets of those that come from elsewhere.
    arrivals: Vec<(OldAddr, u64)>,
    runs: Vec<(OldAddr, Option<OldAddr>, u64)>,
    samples: Vec<(OldAddr, u64)>,
}

pub struct Fitted {
    pub counts: FunctionCounts,
    /// If so, its counts are at best a guess from its entries.
    pub has_changed: bool,
}

impl<'a> Observations<'a> {
    pub fn new(target: &'a MatchTarget<'a>, precision: Precision) -> Self {
        Self { target, precision, functions: FxHashMap::default() }
    }

    pub fn add_branch(&mut self, from: Option<OldAddr>, to: Option<OldAddr>, count: u64) {
        let owner = |end: Option<OldAddr>| self.target.function_containing(end.filter(|_| count > 0)?);
        let (source, target) = (owner(from), owner(to));
        if let Some((from, source)) = from.zip(source) {
            self.functions.entry(source).or_default().branches.push((from, to, count));
        }
        if let Some((to, target)) = to.zip(target).filter(|_| source != target) {
            self.functions.entry(target).or_default().arrivals.push((to, count));
        }
    }

    /// Straight-line execution, up to the instruction at `to`.
    pub fn add_run(&mut self, from: OldAddr, to: Option<OldAddr>, count: u64) {
        if let Some(function) = self.target.function_containing(from) {
            self.functions.entry(function).or_default().runs.push((from, to, count));
        }
    }

    pub fn add_sample(&mut self, at: OldAddr, count: u64) {
        if let Some(function) = self.target.function_containing(at) {
            self.functions.entry(function).or_default().samples.push((at, count));
        }
    }

    /// By function id. `complete` makes the counts of a function from its transfers.
    pub fn fit(mut self, complete: impl Fn(EdgeTally) -> FunctionCounts + Sync) -> Vec<Fitted> {
        let mut functions: Vec<_> = self.functions.drain().collect();
        functions.sort_by_key(|function| function.0);
        functions.into_par_iter().map(|(id, own)| self.fit_function(id, &own, &complete)).collect()
    }

    fn fit_function(&self, id: FunctionId, own: &Observed, complete: impl Fn(EdgeTally) -> FunctionCounts) -> Fitted {
        let (target, unchanged) = (self.target, |counts| Fitted { counts, has_changed: false });
        let entry = target.function(id).address;
        let entries = total(own.arrivals.iter().filter(|&&(to, _)| to == entry).map(|&(_, count)| count));
        let Ok(cfg) = target.cfg(id) else {
            let branches: f64 = own.branches.iter().map(|&(.., count)| count as f64 * INSTRUCTIONS_PER_BRANCH).sum();
            let samples: f64 = own.samples.iter().map(|&(_, count)| count as f64 * SAMPLE_WEIGHT).sum();
            return unchanged(FunctionCounts::pinned(id, entries, (branches + samples) as u64));
        };
        let graph = FunctionGraph::new(target, cfg);
        if !own.samples.is_empty() {
            return unchanged(from_samples(&graph, &own.samples));
        }
        let mut tally = EdgeTally::new(&graph, self.precision, entries);
        let misfits = own.branches.iter().filter(|&&(from, to, count)| tally.branch(from, to, count).is_none()).count()
            + own.runs.iter().filter(|&&(from, to, count)| tally.run(from, to, count).is_none()).count();
        own.arrivals.iter().for_each(|&(to, count)| tally.arrival(to, count));
        tally.raise_floors_to_calls();
        match self.precision {
            Precision::Block if misfits > 0 => Fitted { counts: FunctionCounts::pinned(id, 0, 0), has_changed: true },
            Precision::Instruction if 8 * misfits > own.branches.len() + own.runs.len() => {
                Fitted { counts: callees::guess(target, id, entries, &static_odds), has_changed: true }
            }
            _ => unchanged(complete(tally)),
        }
    }
}

fn from_samples(graph: &FunctionGraph, samples: &[(OldAddr, u64)]) -> FunctionCounts {
    let (mut hits, mut evidence) = (graph.for_each_block(0), Evidence::new(graph));
    for (block, count) in samples.iter().filter_map(|&(at, count)| Some((graph.cfg.block_containing(at)?, count))) {
        add(&mut hits[block], count);
    }
    evidence.blocks = hits.into_iter().map(Known::Samples).collect();
    evidence.infer()
}
