//! One function as a Markov chain, fitted to the samples that hit its blocks.
//!
//! A block is hit in proportion to its runs and its time. Each step of the fit shares every sample out among the paths
//! through its block, and then gives each branch the probabilities that explain those shares best, given its prior odds.
//!
//! Paths end at back edges and start anew at the heads of loops, so a step is two sweeps. That what arrives at a head
//! also starts there, or that a function runs as often as it is called, is evidence like any other: as if that flow had
//! been watched for some instructions.

use smallvec::SmallVec;

use super::hits::{BlockHits, Exposure, runs_on};
use crate::matching::acyclic::Acyclic;
use crate::matching::graph::FunctionGraph;
use crate::matching::learning::{Branch, BranchModel};
use crate::matching::static_odds;
use crate::profile::ByBlock;
use crate::program::{Arrivals, BlockId, Exit};

/// Keeps divisions and products of flows finite.
pub const TRACE: f32 = 1e-12;

/// How many samples the prior odds of a branch are worth.
const PRIOR_SAMPLES: f32 = 1.3;
/// The most that the hits of half a block are worth, until that is less than `LEAST_TRUST` of them.
const BLOCK_SAMPLES: f32 = 3.0;
const LEAST_TRUST: f32 = 0.03;
/// The most that it is worth that the flow around a loop is conserved.
const LOOP_SAMPLES: f32 = 40.0;

/// For how many instructions a flow that is known to equal another counts as watched, if that is to be worth no more
/// than `samples`.
pub fn watch(flow: f32, samples: f32) -> f32 {
    const INSTRUCTIONS: f32 = 16.0;
    INSTRUCTIONS * (1.0 / (1.0 + flow * INSTRUCTIONS / samples)).max(LEAST_TRUST)
}

/// Evidence on a flow: it explains `credit` samples for each unit, and would be expected to cause `time`.
#[derive(Clone, Copy, Default)]
pub struct Worth {
    pub credit: f32,
    pub time: f32,
}

impl Worth {
    pub fn add(&mut self, other: Worth, factor: f32) {
        (self.credit, self.time) = (self.credit + factor * other.credit, self.time + factor * other.time);
    }
}

/// Flows are in samples for each instruction.
#[derive(Clone, Copy, Default)]
struct Station {
    hits: BlockHits,
    flow: f32,
    /// The part of it that arrives by a jump, and what a unit of that is worth besides.
    jumped: f32,
    landing: Worth,
    /// What starts here, and what arrives by back edges and computed jumps.
    restarts: f32,
    returning: f32,
    /// Of a unit of flow from here to the end of its path.
    onward: Worth,
    join: Option<BlockId>,
}

/// How an edge gets to its target.
#[derive(Clone, Copy)]
enum Passage {
    RunsOn,
    Jumps,
    Back,
}

pub struct MarkovChain<'a> {
    pub graph: FunctionGraph<'a>,
    pub entries: f32,
    acyclic: Acyclic,
    stations: ByBlock<Station>,
    labels: Vec<BlockId>,
    branches: Vec<Branch>,
    /// By edge.
    passages: Vec<Passage>,
    prior: Vec<f32>,
    odds: Vec<f32>,
    /// By edge: the samples that it explains, and the time behind it, up to where the ways join again.
    shares: Vec<Worth>,
}

impl<'a> MarkovChain<'a> {
    /// Starts from the prior odds, and as many entries as explain the samples.
    pub fn new(graph: FunctionGraph<'a>, hits: &ByBlock<BlockHits>, model: &BranchModel) -> Self {
        const SIDE_SHARE: f32 = 0.01;
        let (cfg, acyclic, mut prior) = (graph.cfg, Acyclic::new(&graph), static_odds(&graph));
        let branches = Branch::all(&graph, &prior);
        model.apply(&branches, &mut prior);
        let joins = acyclic.joins(&graph, |id| graph.edges_from(id).map(|(edge, _)| prior[edge]).sum::<f32>() < 0.99);
        let stations = cfg.map(|id| Station { hits: hits[id], join: joins[id], ..Station::default() });
        let labels = cfg.ids().filter(|&id| cfg.block(id).arrivals.contains(Arrivals::LABEL)).collect();
        let passage = |(from, to)| match acyclic.is_back(from, to) {
            true => Passage::Back,
            false if runs_on(cfg, from, to) => Passage::RunsOn,
            false => Passage::Jumps,
        };
        let passages = graph.edges().map(passage).collect();
        let (shares, odds) = (vec![Worth::default(); prior.len()], prior.clone());
        let mut chain =
            Self { graph, entries: 1.0, acyclic, stations, labels, branches, passages, prior, odds, shares };
        for _ in 0..2 {
            chain.push_flow(|_, _| {});
            chain.stations.iter_mut().for_each(|station| station.restarts = station.returning);
        }
        // Nothing else may lead to a landing pad or a second entry that was hit.
        for (block, station) in cfg.blocks.iter().zip(&mut chain.stations).skip(1) {
            let is_side_door = !block.arrivals.is_empty() || station.flow <= TRACE;
            station.restarts += if is_side_door && station.hits.all() > 0.0 { SIDE_SHARE } else { 0.0 };
        }
        let sum = |of: fn(&Station) -> f32| chain.stations.iter().map(of).sum::<f32>();
        chain.enter(sum(|station| station.hits.all()).max(1.0) / sum(|station| station.expected().iter().sum()));
        chain
    }

    /// Scales all flow to this many entries.
    pub fn enter(&mut self, entries: f32) {
        let factor = entries / std::mem::replace(&mut self.entries, entries).max(TRACE);
        self.stations.iter_mut().for_each(|station| station.restarts *= factor);
        self.push_flow(|_, _| {});
    }

    pub fn flow(&self, block: BlockId) -> f32 {
        self.stations[block].flow
    }

    pub fn is_hit(&self, block: BlockId) -> bool {
        self.stations[block].hits.all() > 0.0
    }

    pub fn odds(&self) -> &[f32] {
        &self.odds
    }

    /// `calls` has what callees add to the worth of their blocks, in order, and `callers` to that of the entry.
    pub fn step(&mut self, calls: impl Iterator<Item = (BlockId, Worth)>, callers: Worth) {
        self.stations.iter_mut().for_each(Station::weigh_hits);
        calls.for_each(|(block, worth)| self.stations[block].onward.add(worth, 1.0));
        self.share_out();
        let first = self.stations[BlockId::ENTRY].by_jump();
        self.entries = (self.entries * first.credit + callers.credit) / (first.time + callers.time);
        for station in self.stations.iter_mut().filter(|station| station.restarts + station.returning > 0.0) {
            let (watched, Worth { credit, time }) = (station.loop_watch(), station.by_jump());
            station.restarts = (station.restarts * credit + watched * station.returning) / (time + watched);
        }
        self.push_flow(Self::fit_odds);
    }

    fn share_out(&mut self) {
        for &block in self.acyclic.order.iter().rev() {
            let Station { mut onward, flow, join, .. } = self.stations[block];
            let common = join.map_or(Worth::default(), |join| self.stations[join].onward);
            for (edge, to) in self.graph.edges_from(block) {
                let next = &self.stations[to];
                let mut worth = match self.passages[edge] {
                    Passage::Back => Worth {
                        credit: next.loop_watch() * next.restarts / next.returning.max(TRACE),
                        time: next.loop_watch(),
                    },
                    Passage::RunsOn => next.onward,
                    Passage::Jumps => next.by_jump(),
                };
                onward.add(worth, self.odds[edge]);
                worth.add(common, -1.0);
                self.shares[edge] =
                    Worth { credit: flow * self.odds[edge] * worth.credit.max(0.0), time: worth.time.max(0.0) };
            }
            // The worth of a block that hardly any flow explains could overflow on the way up.
            self.stations[block].onward = Worth { credit: onward.credit.min(1.0 / TRACE), ..onward };
        }
    }

    /// `adapt` may change a block's odds once its flow is known.
    fn push_flow(&mut self, adapt: impl Fn(&mut Self, BlockId)) {
        for station in &mut self.stations {
            (station.flow, station.jumped, station.returning) = (station.restarts, station.restarts, 0.0);
        }
        let first = &mut self.stations[BlockId::ENTRY];
        (first.flow, first.jumped) = (first.flow + self.entries, first.jumped + self.entries);
        let mut computed = 0.0;
        for index in 0..self.acyclic.order.len() {
            let block = self.acyclic.order[index];
            adapt(self, block);
            let flow = self.stations[block].flow;
            for (edge, to) in self.graph.edges_from(block) {
                let (next, flow) = (&mut self.stations[to], flow * self.odds[edge]);
                match self.passages[edge] {
                    Passage::Back => next.returning += flow,
                    Passage::RunsOn => next.flow += flow,
                    Passage::Jumps => (next.flow, next.jumped) = (next.flow + flow, next.jumped + flow),
                }
            }
            if !self.labels.is_empty() && self.graph.cfg.block(block).exit == Exit::Indirect {
                computed += flow;
            }
        }
        self.labels.iter().for_each(|&label| self.stations[label].returning += computed / self.labels.len() as f32);
    }

    /// Each probability is `samples / (time + price)`, at the price for which they add up to 1.
    fn fit_odds(&mut self, block: BlockId) {
        let flow = self.stations[block].flow;
        let term =
            |edge: usize| (self.shares[edge].credit + PRIOR_SAMPLES * self.prior[edge], flow * self.shares[edge].time);
        match *self.graph.successors(block) {
            [] | [_] => {}
            [_, _] => {
                let edge = self.graph.edges_from(block).next().map_or(0, |(edge, _)| edge);
                let ((a, a_time), (b, b_time)) = (term(edge), term(edge + 1));
                let (less, more, gap) = if a_time > b_time { (a, b, a_time - b_time) } else { (b, a, b_time - a_time) };
                let sum = less + more + gap;
                let slower = 2.0 * less / (sum + (sum * sum - 4.0 * gap * less).max(0.0).sqrt());
                let first = if a_time > b_time { slower } else { 1.0 - slower }.clamp(1e-6, 1.0 - 1e-6);
                (self.odds[edge], self.odds[edge + 1]) = (first, 1.0 - first);
            }
            _ => {
                let terms: SmallVec<[_; 16]> = self.graph.edges_from(block).map(|(edge, _)| term(edge)).collect();
                let least = terms.iter().map(|term| term.1).fold(f32::MAX, f32::min);
                let all = |price: f32| terms.iter().map(move |&(samples, time)| samples / (time - least + price));
                // Newton's method, from a price that is too low.
                let mut price = terms.iter().map(|&(samples, time)| samples - (time - least)).fold(TRACE, f32::max);
                for _ in 0..8 {
                    let slope: f32 = all(price).zip(&terms).map(|(odds, term)| odds * odds / term.0).sum();
                    let sum: f32 = all(price).sum();
                    price += (sum - 1.0).max(0.0) * sum / slope.max(TRACE);
                }
                let sum: f32 = all(price).sum();
                self.graph.edges_from(block).zip(all(price)).for_each(|((edge, _), odds)| self.odds[edge] = odds / sum);
            }
        }
    }

    /// Passes on what the samples, and not the prior, say about each branch.
    pub fn teach(&self, model: &mut BranchModel) {
        const NEGLIGIBLE: f32 = 0.003;
        for branch in &self.branches {
            let (prior, odds) = (self.prior[branch.edge], self.odds[branch.edge]);
            let [taken, next] = [0, 1].map(|way| self.shares[branch.edge + way].time);
            let seen = self.flow(branch.block) * ((1.0 - odds) * taken + odds * next);
            let weight = seen / (seen + PRIOR_SAMPLES);
            if weight > NEGLIGIBLE {
                model.learn(branch, prior + (odds - prior) / weight, weight);
            }
        }
    }

    pub fn heed(&mut self, model: &BranchModel) {
        model.apply(&self.branches, &mut self.prior);
    }
}

impl Station {
    /// The samples of the head and of the rest.
    fn expected(&self) -> [f32; 2] {
        [self.flow * self.hits.head.time + self.jumped * self.hits.jump_time(), self.flow * self.hits.rest.time]
    }

    fn weigh_hits(&mut self) {
        // Stalls make all times uncertain, so that more samples say ever less.
        let of_time = |Exposure { hits, .. }, expected: f32| {
            let trust = (1.0 / (1.0 + expected / BLOCK_SAMPLES)).max(LEAST_TRUST);
            Worth { credit: trust * hits / expected.max(TRACE), time: trust }
        };
        let (BlockHits { head, rest }, [at_head, in_rest]) = (self.hits, self.expected());
        (self.onward, self.landing) = Default::default();
        self.onward.add(of_time(head, at_head), head.time);
        self.onward.add(of_time(rest, in_rest), rest.time);
        self.landing.add(of_time(head, at_head), self.hits.jump_time());
    }

    fn by_jump(&self) -> Worth {
        Worth { credit: self.onward.credit + self.landing.credit, time: self.onward.time + self.landing.time }
    }

    fn loop_watch(&self) -> f32 {
        watch(self.restarts + self.returning, LOOP_SAMPLES)
    }
}
