//! Lays out by estimate what a thin profile has missed.
//!
//! A branch that ran once says little about its other way. If that stays in old code, a longer run keeps crossing between
//! the copies, and may be slower than the original. So each way that was not seen gets a fraction of an observation, by
//! the odds of branches like it, and that flows on through the function and into its callees.

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;

use super::acyclic::Acyclic;
use super::code::{callee, site_at, sure_calls};
use super::graph::{Digraph, FunctionGraph, edges_of};
use super::learning::{Branch, BranchModel};
use super::{Annotated, FunctionCounts, Matching, PinnedHot, static_odds};
use crate::profile::{ByBlock, EdgeProfile, Sum, scaled};
use crate::program::{Arrivals, BlockId, Cfg, Exit, FunctionId, Pin, Pins, Program};

/// The observations that the odds of a branch are worth. Half of that is left once it has run `WELL_SEEN` times.
const DOUBT: f32 = 1.5;
const WELL_SEEN: f32 = 30.0;
/// An unseen target of computed jumps gets more, since old code that it leads to tends to stay in control.
const LABEL_FACTOR: f32 = 4.0;
/// The observations that a block and a function must be expected to get to be copied.
const WARM_BLOCK: f32 = 0.01;
const WARM_FUNCTION: f32 = 0.1;
/// Guesses compound with every level of calls.
const LEVELS: usize = 4;
/// The count that one observation becomes.
const SCALE: f32 = 32.0;

/// Traces are spread over the whole run, and so leave less doubt about a branch.
const SPARSE_DOUBT: f32 = 0.3;

/// A compiler that guesses gets forward branches taken 4 times in 10, and one with a profile once.
const GUIDED_TAKEN_SHARE: f64 = 0.2;
const CACHED_BYTES: u64 = 1 << 19;
const START_UP_RUNS: u64 = 2;

/// A function, with its counts in observations.
struct Outline {
    seen: Annotated,
    graph: Digraph,
    acyclic: Acyclic,
    branches: Vec<Branch>,
    /// By edge: what was seen, and the probability.
    least: Vec<f32>,
    odds: Vec<f32>,
    /// What was seen of each block, or else starts there by a computed jump.
    floors: ByBlock<f32>,
    least_entries: f32,
    entries: f32,
    flows: ByBlock<f32>,
    calls: Vec<(BlockId, FunctionId)>,
}

impl Matching {
    /// Adds estimates if the profile is thin. Returns the factor by which all counts have grown to make room for them.
    pub fn complete(&mut self, program: &Program, pins: &Pins) -> f64 {
        if !self.thinness.is_thin() {
            return 1.0;
        }
        if !self.is_sampled && has_little_to_gain(&self.functions) {
            self.leave_busy_functions();
            return 1.0;
        }
        let (unit, is_sampled) = (self.thinness.unit as f32, self.is_sampled);
        let seen = std::mem::take(&mut self.functions).into_par_iter();
        let mut outlines: Vec<_> = seen.map(|function| Outline::new(program, function, unit)).collect();
        let mut model = BranchModel::untaught();
        outlines.iter().for_each(|outline| outline.teach(&mut model));
        let worth = if is_sampled { SPARSE_DOUBT } else { DOUBT };
        outlines.par_iter_mut().for_each(|outline| outline.guess(&model, worth, is_sampled));

        let mut is_known: IndexVec<FunctionId, _> = index_vec![false; program.functions.len()];
        outlines.iter().for_each(|outline| is_known[outline.seen.cfg.function] = true);
        for _ in 0..LEVELS {
            let mut called: IndexVec<FunctionId, f32> = index_vec![0.0; program.functions.len()];
            for outline in &outlines {
                outline.calls.iter().for_each(|&(block, callee)| called[callee] += outline.flows[block]);
            }
            let is_new = |&id: &FunctionId| called[id] >= WARM_FUNCTION && !std::mem::replace(&mut is_known[id], true);
            let new: Vec<_> = program.function_ids().filter(is_new).collect();
            outlines.par_extend(new.into_par_iter().filter_map(|id| {
                let mut outline = Outline::new(program, Annotated::unseen(program.cfg(id, pins).ok()?), unit);
                outline.guess(&model, worth, false);
                Some(outline)
            }));
            outlines.par_iter_mut().for_each(|outline| outline.spread(called[outline.seen.cfg.function]));
        }
        self.functions = outlines.into_par_iter().map(|outline| outline.finish(program, unit, is_sampled)).collect();
        self.functions.sort_by_key(|function| function.cfg.function);
        let factor = f64::from(SCALE / unit);
        for pinned in &mut self.pinned {
            (pinned.entries, pinned.instructions) =
                (scaled(pinned.entries, factor), scaled(pinned.instructions, factor));
        }
        factor
    }

    /// What ran only a few times is start-up, which gains from lying together and cannot lose much.
    fn leave_busy_functions(&mut self) {
        let most = START_UP_RUNS * self.thinness.unit;
        let busy = self.functions.extract_if(.., |function| function.blocks.iter().any(|&count| count > most));
        self.pinned.extend(busy.map(|function| PinnedHot {
            function: function.cfg.function,
            pin: Pin::BetterLaidOut,
            entries: function.entries,
            instructions: function.executed_instructions(),
        }));
    }
}

/// Whether the compiler had a profile, which was surely the better one, and the code is small enough to stay cached.
fn has_little_to_gain(functions: &[Annotated]) -> bool {
    let (mut bytes, mut branches, mut taken) = (0, 0.0, 0.0);
    for function in functions {
        for (id, &count) in function.blocks.iter_enumerated().filter(|&(_, &count)| count > 0) {
            let block = function.cfg.block(id);
            bytes += u64::from(block.len);
            if let Some(to) = block.taken().filter(|&to| to > id && block.is_branch()) {
                (branches, taken) = (branches + 1.0, taken + function.edge(id, to) as f64 / count as f64);
            }
        }
    }
    bytes < CACHED_BYTES && taken < GUIDED_TAKEN_SHARE * branches
}

impl Annotated {
    fn unseen(cfg: Cfg) -> Self {
        Self { entries: 0, blocks: cfg.map(|_| 0), edges: Vec::new(), calls: Vec::new(), cfg }
    }
}

impl Outline {
    fn new(program: &Program, seen: Annotated, unit: f32) -> Self {
        let (cfg, graph) = (&seen.cfg, FunctionGraph::new(program, &seen.cfg));
        let (acyclic, odds) = (Acyclic::new(&graph), static_odds(&graph));
        let least = graph.edges().map(|(from, to)| seen.edge(from, to) as f32 / unit).collect();
        let (floors, entries) = (cfg.map(|id| seen.blocks[id] as f32 / unit), seen.entries as f32 / unit);
        let calls = sure_calls(program, cfg);
        let (branches, graph) = (Branch::all(&graph, &odds), Digraph::new(cfg.blocks.len(), edges_of(cfg)));
        Self {
            graph,
            acyclic,
            branches,
            least,
            odds,
            flows: floors.clone(),
            floors,
            least_entries: entries,
            entries,
            calls,
            seen,
        }
    }

    fn teach(&self, model: &mut BranchModel) {
        for branch in &self.branches {
            let (taken, all) = (self.least[branch.edge], self.least[branch.edge] + self.least[branch.edge + 1]);
            if all > 0.0 {
                model.learn(branch, taken / all, all / (all + 0.5));
            }
        }
    }

    /// What a choice that was made `times` and in so many `ways` leaves to chance, in observations.
    fn doubt(worth: f32, times: f32, ways: f32) -> f32 {
        let sure = WELL_SEEN * ways * ways;
        worth * ways * sure / (sure + times)
    }

    /// `worth` is that of a branch's odds, in observations.
    fn guess(&mut self, model: &BranchModel, worth: f32, is_sampled: bool) {
        model.apply(&self.branches, &mut self.odds);
        let cfg = &self.seen.cfg;
        for block in cfg.ids() {
            let seen = || self.graph.edges_from(block).map(|(edge, _)| self.least[edge]).filter(|&count| count > 0.0);
            let times = if cfg.block(block).jumps_out() { self.floors[block] } else { seen().sum() };
            let doubt = Self::doubt(worth, times, seen().count().max(1) as f32);
            for (edge, _) in self.graph.edges_from(block) {
                self.odds[edge] = (self.least[edge] + doubt * self.odds[edge]) / (times + doubt);
            }
        }
        let labels: Vec<_> = cfg.ids().filter(|&id| cfg.block(id).arrivals.contains(Arrivals::LABEL)).collect();
        let jumps: f32 = cfg.ids().filter(|&id| cfg.block(id).exit == Exit::Indirect).map(|id| self.floors[id]).sum();
        let doubt = Self::doubt(worth, jumps, labels.iter().filter(|&&id| self.floors[id] > 0.0).count().max(1) as f32);
        for &label in labels.iter().filter(|_| jumps > 0.0) {
            self.floors[label] = self.floors[label].max(LABEL_FACTOR * doubt / labels.len() as f32);
        }
        if is_sampled {
            self.lead_back();
        }
        self.spread(0.0);
    }

    /// A trace may start in the middle of a function, which control must have reached somehow.
    fn lead_back(&mut self) {
        let mut reach = self.graph.for_each_block(0.0);
        reach[BlockId::ENTRY] = 1.0;
        for &block in &self.acyclic.order {
            for (edge, to) in self.graph.edges_from(block).filter(|&(_, to)| !self.acyclic.is_back(block, to)) {
                reach[to] += reach[block] * self.odds[edge];
            }
        }
        let mut inflow = self.graph.for_each_block(0.0);
        self.seen.edges.iter().for_each(|edge| {
            inflow[edge.to] += self.floors[edge.to] * edge.count as f32 / self.seen.blocks[edge.to].max(1) as f32
        });
        let mut outflow = self.graph.for_each_block(0.0);
        self.graph.edges().zip(&self.least).for_each(|((from, _), count)| outflow[from] += count);
        for &block in self.acyclic.order.iter().rev() {
            self.floors[block] = self.floors[block].max(outflow[block]);
            let missing = self.floors[block] - inflow[block];
            if block == BlockId::ENTRY {
                self.least_entries = self.least_entries.max(missing);
            } else if missing > 0.0 && reach[block] > 0.0 {
                for &from in self.graph.predecessors(block).iter().filter(|&&from| !self.acyclic.is_back(from, block)) {
                    let Some(edge) = self.graph.edge(from, block) else { continue };
                    let share = missing * reach[from] * self.odds[edge] / reach[block];
                    (self.least[edge], outflow[from]) = (self.least[edge] + share, outflow[from] + share);
                }
            }
        }
    }

    fn edge_flow(&self, from: BlockId, edge: usize) -> f32 {
        self.least[edge].max(self.flows[from] * self.odds[edge])
    }

    /// Each time, flow goes once more around the loops.
    fn spread(&mut self, called: f32) {
        self.entries = self.least_entries.max(called);
        let mut inflow = self.graph.for_each_block(0.0);
        inflow[BlockId::ENTRY] = self.entries;
        for (edge, (from, to)) in
            self.graph.edges().enumerate().filter(|&(_, (from, to))| self.acyclic.is_back(from, to))
        {
            inflow[to] += self.flows[from] * self.odds[edge];
        }
        for &block in &self.acyclic.order {
            self.flows[block] = self.floors[block].max(inflow[block]);
            for (edge, to) in self.graph.edges_from(block) {
                inflow[to] += self.flows[block] * self.odds[edge];
            }
        }
    }

    /// Traces have seen most of what runs, so guessed blocks would only thin out the functions that they have seen.
    fn finish(self, program: &Program, unit: f32, is_sampled: bool) -> Annotated {
        let (seen, count) = (&self.seen, |flow: f32| (flow * SCALE).round() as u64);
        let graph = FunctionGraph::new(program, &seen.cfg);
        let takes_guesses = !is_sampled || seen.blocks.iter().all(|&count| count == 0);
        let is_warm = |id: BlockId| seen.blocks[id] > 0 || (takes_guesses && self.flows[id] >= WARM_BLOCK);
        let blocks = seen.cfg.map(|id| if is_warm(id) { count(self.flows[id]).max(1) } else { 0 });
        let edge = |(edge, (from, to)): (usize, (BlockId, BlockId))| {
            count(self.edge_flow(from, edge)).min(blocks[from]).min(blocks[to])
        };
        let edges: Vec<u64> = graph.edges().enumerate().map(edge).collect();
        let mut counts = FunctionCounts::new(&graph, count(self.entries), blocks, &edges);

        // Where indirect jumps and calls went, no graph shows.
        let mut indirect = FunctionCounts::pinned(seen.cfg.function, 0, 0);
        let is_computed = |edge: &&EdgeProfile| graph.edge(edge.from, edge.to).is_none();
        indirect.edges.extend(seen.edges.iter().filter(is_computed));
        let is_direct = |site, block| site_at(&seen.cfg, block, site).and_then(|own| callee(program, own)).is_some();
        indirect.calls.extend(seen.calls.iter().filter(|call| !is_direct(call.site, call.block)));
        indirect.scale(f64::from(SCALE / unit));
        counts.absorb(&mut indirect);
        counts.settle();
        Annotated::new(self.seen.cfg, counts)
    }
}
