//! Turns timer samples into edge counts.
//!
//! Most blocks that ran are never hit, so the evidence is pooled. Within a function, a sample speaks for the whole path
//! through its block. Across functions, a callee's samples speak for the calls of it, and the lack of any against them.
//! And across the binary, branches that look alike are taken to go alike.

mod chain;
mod hits;

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;

use super::code::sure_calls;
use super::graph::FunctionGraph;
use super::learning::BranchModel;
use super::{FunctionCounts, MatchTarget, SAMPLE_WEIGHT};
use crate::address::OldAddr;
use crate::program::{BlockId, Cfg, FunctionId};
use chain::{MarkovChain, TRACE, Worth, watch};
use hits::{Samples, Skid};

/// Each round learns the odds anew, reaches one call deeper into functions without samples, and takes some steps.
const ROUNDS: usize = 5;
const STEPS: usize = 4;
/// A block or a function with less flow than this, in samples for each instruction, stays in the old code.
const COLD: f32 = 0.004;
/// But not a block that this share of its function's entries reach.
const USUAL: f32 = 0.2;
/// The most samples that it is worth that a function runs as often as it is called.
const CALL_SAMPLES: f32 = 1000.0;
/// The direct calls of a function whose address is taken need explain only this share of its entries.
const DIRECT_SHARE: f32 = 0.2;
/// The compiler's layout counts for less in the odds of a branch, the more functions there are to learn from: down to
/// this share, and halfway there with so many.
const LEAST_LAYOUT_WEIGHT: f32 = 0.3;
const FEW_FUNCTIONS: f32 = 20.0;
/// A call runs about half of a short function.
const BYTES_PER_RUN_INSTRUCTION: f32 = 8.0;

/// A function that is taken to have run.
struct Runner<'a> {
    chain: MarkovChain<'a>,
    /// Its direct calls and tail calls.
    calls: Vec<(BlockId, FunctionId)>,
}

/// How often a function runs by its own samples, and by its callers'.
#[derive(Clone, Copy, Default)]
struct Demand {
    entries: Option<f32>,
    called: f32,
}

struct Fit<'a> {
    target: &'a MatchTarget<'a>,
    runners: Vec<Runner<'a>>,
    demands: IndexVec<FunctionId, Demand>,
    model: BranchModel,
}

/// The counts of the functions that were hit, in their order, and then of those that they must have called.
pub fn estimate<'a>(target: &'a MatchTarget<'a>, hit: Vec<(&'a Cfg, Vec<(OldAddr, u64)>)>) -> Vec<FunctionCounts> {
    if hit.is_empty() {
        return Vec::new();
    }
    let layout_weight = 1.0 - (1.0 - LEAST_LAYOUT_WEIGHT) * hit.len() as f32 / (hit.len() as f32 + FEW_FUNCTIONS);
    let (model, skid) = (BranchModel::weighing_layout(layout_weight), Skid::of(target, &hit));
    let runners = hit.into_par_iter().map(|(cfg, samples)| Runner::new(target, cfg, &samples, skid, &model)).collect();
    let mut fit = Fit { target, runners, demands: index_vec![Demand::default(); target.functions.len()], model };
    fit.sum_calls();
    for round in 0..ROUNDS {
        if round > 0 {
            fit.learn();
            fit.add_callees();
        }
        (0..STEPS).for_each(|_| fit.step());
    }
    fit.runners.par_iter().map(Runner::counts).collect()
}

impl<'a> Runner<'a> {
    fn new(target: &'a MatchTarget, cfg: &'a Cfg, samples: &Samples, skid: Skid, model: &BranchModel) -> Self {
        let hits = hits::by_block(target, cfg, samples, skid);
        Self { chain: MarkovChain::new(FunctionGraph::new(target, cfg), &hits, model), calls: sure_calls(target, cfg) }
    }

    fn id(&self) -> FunctionId {
        self.chain.graph.cfg.function
    }

    fn counts(&self) -> FunctionCounts {
        let (chain, graph) = (&self.chain, &self.chain.graph);
        let count = |flow: f32| (f64::from(flow) * SAMPLE_WEIGHT).round() as u64;
        let is_warm = |id: BlockId| chain.is_hit(id) || chain.flow(id) >= COLD.min(chain.entries * USUAL).max(TRACE);
        let blocks = graph.cfg.map(|id| if is_warm(id) { count(chain.flow(id)).max(1) } else { 0 });
        let edge = |((from, to), odds): ((BlockId, BlockId), &f32)| {
            count(chain.flow(from) * odds).min(blocks[from]).min(blocks[to])
        };
        let edges: Vec<u64> = graph.edges().zip(chain.odds()).map(edge).collect();
        FunctionCounts { is_estimate: false, ..FunctionCounts::new(graph, count(chain.entries), blocks, &edges) }
    }
}

impl Fit<'_> {
    fn sum_calls(&mut self) {
        self.demands.iter_mut().for_each(|demand| demand.called = 0.0);
        for runner in &self.runners {
            self.demands[runner.id()].entries = Some(runner.chain.entries);
            runner.calls.iter().for_each(|&(block, callee)| self.demands[callee].called += runner.chain.flow(block));
        }
    }

    fn step(&mut self) {
        let (target, demands) = (self.target, &self.demands);
        // The time for which the calls of a function count as watched, and how many of its entries are due to them.
        let watched = |id: FunctionId| {
            let (function, Demand { entries, called }) = (target.function(id), demands[id]);
            let time = match entries {
                None => (function.size as f32 / BYTES_PER_RUN_INSTRUCTION).min(watch(0.0, CALL_SAMPLES)),
                Some(entries) => watch(entries.min(called), CALL_SAMPLES),
            };
            let entries = entries.unwrap_or(0.0);
            (time, if target.names_any(function.address.byte()) { entries.min(called / DIRECT_SHARE) } else { entries })
        };
        self.runners.par_iter_mut().for_each(|runner| {
            let calls = runner.calls.iter().map(|&(block, callee)| {
                let (time, entries) = watched(callee);
                (block, Worth { credit: time * entries / demands[callee].called.max(TRACE), time })
            });
            let (called, (time, due)) = (demands[runner.id()].called, watched(runner.id()));
            let time = if called > 0.0 { time } else { 0.0 };
            runner.chain.step(calls, Worth { credit: time * (called + runner.chain.entries - due), time });
        });
        self.sum_calls();
    }

    fn learn(&mut self) {
        let mut model = BranchModel::weighing_layout(self.model.layout_weight);
        self.runners.iter().for_each(|runner| runner.chain.teach(&mut model));
        self.runners.par_iter_mut().for_each(|runner| runner.chain.heed(&model));
        self.model = model;
    }

    /// Short functions and rare ones run without being hit.
    fn add_callees(&mut self) {
        let (target, model) = (self.target, &self.model);
        let new =
            self.demands.iter_enumerated().filter(|(_, demand)| demand.entries.is_none() && demand.called >= COLD);
        let runner = |(id, demand): (FunctionId, &Demand)| {
            let cfg = target.cfg(id).ok()?;
            let mut runner = Runner::new(target, cfg, &[], Skid::Unknown, model);
            runner.chain.enter(demand.called);
            Some(runner)
        };
        self.runners.par_extend(new.collect::<Vec<_>>().into_par_iter().filter_map(runner));
        self.sum_calls();
    }
}
