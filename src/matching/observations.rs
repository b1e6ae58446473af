//! Counts by address, whichever format they came from, sorted by function and put onto its blocks.

use std::iter::repeat;

use rayon::iter::Either;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::graph::FunctionGraph;
use super::tally::Sight;
use super::{
    EdgeTally, FunctionCounts, INSTRUCTIONS_PER_BRANCH, MatchTarget, Precision, SAMPLE_WEIGHT, callees, samples,
    static_odds,
};
use crate::address::OldAddr;
use crate::arch::Flow;
use crate::profile::{add, total};
use crate::program::FunctionId;

/// An address is `None` where it lies outside the binary.
pub struct Observations<'a> {
    pub target: &'a MatchTarget<'a>,
    pub precision: Precision,
    pub sight: Sight,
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
    /// About how many instructions were observed, whether they fit or not; 0 if it is only taken to have been called.
    pub weight: f64,
}

impl<'a> Observations<'a> {
    pub fn new(target: &'a MatchTarget<'a>, precision: Precision) -> Self {
        Self { target, precision, sight: Sight::Traces, functions: FxHashMap::default() }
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

    /// For a recording whose branches are all taken ones.
    pub fn judge_sight(&self) -> Sight {
        if self.functions.values().any(|own| !own.runs.is_empty()) {
            return Sight::Traces;
        }
        let sources = || self.functions.values().flat_map(|own| &own.branches).map(|&(from, ..)| from);
        let flows = || sources().filter_map(|from| self.target.inst_at(from)).map(|inst| inst.flow);
        Sight::Transfers { branches: flows().any(Flow::is_branch), calls: flows().any(|flow| flow == Flow::Call) }
    }

    /// By function id. `complete` makes the counts of a function from its transfers.
    pub fn fit(mut self, complete: impl Fn(EdgeTally) -> FunctionCounts + Sync) -> Vec<Fitted> {
        let mut functions: Vec<_> = self.functions.drain().collect();
        functions.sort_by_key(|function| function.0);
        let target = self.target;
        let (hit, others): (Vec<_>, Vec<_>) =
            functions.into_par_iter().partition_map(|(id, own)| match target.cfg(id) {
                Ok(cfg) if !own.samples.is_empty() => Either::Left((cfg, own.samples)),
                _ => Either::Right(self.fit_function(id, &own, &complete)),
            });
        let weights: Vec<_> =
            hit.iter().map(|(_, hits)| total(hits.iter().map(|hit| hit.1)) as f64 * SAMPLE_WEIGHT).collect();
        let estimated = samples::estimate(target, hit).into_iter().zip(weights.into_iter().chain(repeat(0.0)));
        let mut all: Vec<_> =
            estimated.map(|(counts, weight)| Fitted { counts, has_changed: false, weight }).chain(others).collect();
        all.sort_by_key(|fitted| fitted.counts.function);
        all
    }

    fn fit_function(&self, id: FunctionId, own: &Observed, complete: impl Fn(EdgeTally) -> FunctionCounts) -> Fitted {
        let target = self.target;
        let unchanged =
            |counts: FunctionCounts| Fitted { weight: counts.instructions(target), counts, has_changed: false };
        let entry = target.function(id).address;
        let entries = total(own.arrivals.iter().filter(|&&(to, _)| to == entry).map(|&(_, count)| count));
        let Ok(cfg) = target.cfg(id) else {
            let branches: f64 = own.branches.iter().map(|&(.., count)| count as f64 * INSTRUCTIONS_PER_BRANCH).sum();
            let samples: f64 = own.samples.iter().map(|&(_, count)| count as f64 * SAMPLE_WEIGHT).sum();
            return unchanged(FunctionCounts::pinned(id, entries, (branches + samples) as u64));
        };
        let graph = FunctionGraph::new(target, cfg);
        let mut tally = EdgeTally::new(&graph, self.precision, self.sight, entries);
        // These come first: they add up, and must not be added to the runs that they start.
        own.arrivals.iter().for_each(|&(to, count)| tally.arrival(to, count));
        let mut misfits =
            total(own.branches.iter().filter(|it| tally.branch(it.0, it.1, it.2).is_none()).map(|it| it.2));
        add(&mut misfits, total(own.runs.iter().filter(|it| tally.run(it.0, it.1, it.2).is_none()).map(|it| it.2)));
        tally.raise_floors_to_calls();
        let [branches, runs] = [&own.branches, &own.runs].map(|all| total(all.iter().map(|it| it.2)));
        let weight = branches.max(runs) as f64 * INSTRUCTIONS_PER_BRANCH;
        let changed = |counts| Fitted { counts, has_changed: true, weight };
        match self.precision {
            Precision::Block if misfits > 0 => changed(FunctionCounts::pinned(id, 0, 0)),
            Precision::Instruction if misfits > branches.saturating_add(runs) / 8 => {
                changed(callees::guess(target, id, entries, &static_odds))
            }
            _ => unchanged(complete(tally)),
        }
    }
}
