//! Completes partial and noisy counts to a flow that is conserved at every block.
//!
//! Left to itself, a minimum-cost flow sends everything through an unknown region along one path and leaves the rest
//! cold. So the known counts are first pushed through such regions by the odds of each branch, and the estimates
//! become targets that are cheap to miss, beside the costly ones of what was observed.

use super::circulation::{ArcCost, PricedArc, circulate};
use super::graph::FunctionGraph;
use super::{FunctionCounts, static_odds};
use crate::profile::ByBlock;
use crate::program::{Arrivals, BlockId, Exit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Known {
    Nothing,
    /// A count, and how sure it is that it belongs here, from 1 to [`SURE`].
    Count(u64, u8),
}

pub const SURE: u8 = 8;

impl Known {
    pub fn count(self) -> Option<u64> {
        if let Known::Count(count, _) = self { Some(count) } else { None }
    }
}

/// What is known of one function's counts.
pub struct Evidence<'a> {
    graph: &'a FunctionGraph<'a>,
    pub entries: Known,
    pub blocks: ByBlock<Known>,
    /// By the graph's edge numbers, as are the odds.
    pub edges: Vec<Known>,
    odds: Vec<f32>,
}

struct Estimates {
    entries: f64,
    blocks: ByBlock<f64>,
    edges: Vec<f64>,
}

impl<'a> Evidence<'a> {
    pub fn new(graph: &'a FunctionGraph<'a>) -> Self {
        Self::with_odds(graph, static_odds(graph))
    }

    pub fn with_odds(graph: &'a FunctionGraph<'a>, odds: Vec<f32>) -> Self {
        let (blocks, edges) = (graph.for_each_block(Known::Nothing), vec![Known::Nothing; graph.edge_count()]);
        Evidence { graph, entries: Known::Nothing, blocks, edges, odds }
    }

    pub fn infer(&self) -> FunctionCounts {
        let order = self.graph.forward_order();
        let estimates = self.estimate(&order);
        // Sums over all arcs have to fit in the solver's integers.
        let most = estimates.blocks.iter().chain(&estimates.edges).copied().fold(estimates.entries, f64::max);
        let unit = (most / 2f64.powi(36)).max(1.0);
        let (nodes, arcs) = (2 * self.blocks.len() + 1, self.network(&estimates, Costs { unit }));
        // With nothing observed inside the function, the estimates are all there is.
        let is_guess = self.blocks.iter().chain(&self.edges).all(|&known| known == Known::Nothing);
        let flows = if is_guess { arcs.iter().map(|arc| arc.cost.target).collect() } else { circulate(nodes, &arcs) };
        let mut counts = flows.into_iter().map(|flow| (flow as f64 * unit) as u64);
        let mut blocks = counts.by_ref().take(self.blocks.len()).collect();
        let mut edges: Vec<u64> = counts.by_ref().take(self.edges.len()).collect();
        let entries = if let Known::Count(entries, SURE) = self.entries { entries } else { counts.next().unwrap_or(0) };
        self.keep_unknown_warm(&order, &mut blocks, &mut edges);
        FunctionCounts::new(self.graph, entries, blocks, &edges)
    }

    /// The known counts, with no inference.
    pub fn as_it_is(&self) -> FunctionCounts {
        let count = |known: &Known| known.count().unwrap_or(0);
        let edges: Vec<u64> = self.edges.iter().map(count).collect();
        FunctionCounts::new(self.graph, 0, self.blocks.iter().map(count).collect(), &edges)
    }

    fn estimate(&self, order: &[BlockId]) -> Estimates {
        /// Each takes the flow once more around the loops.
        const ROUNDS: usize = 3;
        let entries = self.entries.count().unwrap_or(0) as f64;
        let (mut blocks, mut edges) = (self.graph.for_each_block(0.0), vec![0.0; self.edges.len()]);
        let mut inflow = blocks.clone();
        inflow[BlockId::ENTRY] = entries;
        for &block in std::iter::repeat_n(order, ROUNDS).flatten() {
            blocks[block] =
                self.blocks[block].count().map_or(f64::max(inflow[block], 0.0).round(), |count| count as f64);
            let (mut left, mut known_odds) = (blocks[block], 0.0);
            for (edge, _) in self.graph.edges_from(block) {
                if let Some(known) = self.edges[edge].count() {
                    (left, known_odds) = (left - known as f64, known_odds + f64::from(self.odds[edge]));
                }
            }
            for (edge, to) in self.graph.edges_from(block) {
                let share = (f64::from(self.odds[edge]) / (1.0 - known_odds).max(1e-6)).min(1.0);
                // Whole numbers that add up leave the solver nothing to mend.
                let flow = self.edges[edge].count().map(|count| count as f64).unwrap_or_else(|| {
                    let flow = (left.max(0.0) * share).round();
                    (left, known_odds) = (left - flow, known_odds + f64::from(self.odds[edge]));
                    flow
                });
                inflow[to] += flow - std::mem::replace(&mut edges[edge], flow);
            }
        }
        Estimates { entries, blocks, edges }
    }

    /// The arcs of the blocks, then those of the edges, then the entry's, then other ways in and out. Each block leads
    /// from a node of its own to another.
    fn network(&self, estimates: &Estimates, costs: Costs) -> Vec<PricedArc> {
        let (graph, outside) = (self.graph, 2 * self.blocks.len() as u32);
        let (start, end) = (|block: BlockId| 2 * block.index() as u32, |block: BlockId| 2 * block.index() as u32 + 1);
        let mut arcs = Vec::with_capacity(2 * self.blocks.len() + self.edges.len());
        let mut add = |from, to, cost| arcs.push(PricedArc { from, to, cost });
        for id in graph.blocks() {
            add(start(id), end(id), costs.counted_or(self.blocks[id], estimates.blocks[id], [0.0; 2], [0.0; 2]));
        }
        for (edge, (from, to)) in graph.edges().enumerate() {
            add(end(from), start(to), costs.edge(self.edges[edge], estimates.edges[edge], self.odds[edge]));
        }
        add(outside, start(BlockId::ENTRY), costs.counted_or(self.entries, estimates.entries, [1.0; 2], [1.0; 2]));
        for (id, block) in graph.blocks().zip(graph.cfg.blocks.iter()) {
            if id != BlockId::ENTRY && !block.arrivals.is_empty() {
                let price = if block.arrivals.contains(Arrivals::LABEL) { 1.0 } else { price::SIDE_ENTRY };
                add(outside, start(id), costs.above(0.0, price));
            }
            if graph.successors(id).is_empty() || block.jumps_out() {
                let onward: f64 = graph.edges_from(id).map(|(edge, _)| estimates.edges[edge]).sum();
                let price = if matches!(block.exit, Exit::Fall | Exit::Stop) { price::DEAD_END } else { 0.0 };
                add(end(id), outside, costs.above((estimates.blocks[id] - onward).max(0.0), price));
            } else if graph.cfg.has_call(id) {
                add(end(id), outside, costs.above(0.0, price::NO_RETURN));
            }
        }
        arcs
    }

    /// An unknown block is not a cold one: whatever the flow could plausibly reach gets a count of 1.
    fn keep_unknown_warm(&self, order: &[BlockId], blocks: &mut ByBlock<u64>, edges: &mut [u64]) {
        const PLAUSIBLE: f32 = 0.01;
        let mut reach: ByBlock<f64> = blocks.iter().map(|&count| count as f64).collect();
        for &block in order {
            for (edge, to) in self.graph.edges_from(block).filter(|&(edge, _)| self.odds[edge] > PLAUSIBLE) {
                let flow = reach[block] * f64::from(self.odds[edge]);
                let is_cold = [self.edges[edge], self.blocks[to]].iter().any(|known| known.count() == Some(0));
                if edges[edge] == 0 && blocks[block] > 0 && (flow >= 1.0 || blocks[to] > 0) && !is_cold {
                    (edges[edge], blocks[to], reach[to]) = (1, blocks[to].max(1), reach[to].max(flow));
                }
            }
        }
    }
}

/// What a unit of flow costs, as tuned with `scripts/stale-score`. Changing an estimate costs a few.
mod price {
    /// Changing a count, for each degree of trust in it.
    pub const OBSERVED: f64 = 40.0;
    /// Raising an edge, for each factor of e against it.
    pub const SURPRISE: f64 = 6.0;
    /// Arriving at a landing pad or a second entry.
    pub const SIDE_ENTRY: f64 = 100.0;
    /// Ending in a trap or running off the end.
    pub const DEAD_END: f64 = 50.0;
    /// Leaving through a call that throws, exits or jumps away.
    pub const NO_RETURN: f64 = 600.0;
}

/// Turns counts into the costs of arcs, on the solver's scale.
struct Costs {
    unit: f64,
}

impl Costs {
    fn near(&self, target: f64, raise: [f64; 2], lower: [f64; 2]) -> ArcCost {
        let (target, whole) = ((target / self.unit).round() as i64, |prices: [f64; 2]| prices.map(|it| it as i32));
        ArcCost { target, slack: (target + 1) / 2, raise: whole(raise), lower: whole(lower) }
    }

    /// Only flow beyond the target has a price.
    fn above(&self, target: f64, price: f64) -> ArcCost {
        self.near(target, [price; 2], [0.0; 2])
    }

    /// What was counted, or else the estimate at the given prices.
    fn counted_or(&self, known: Known, estimate: f64, raise: [f64; 2], lower: [f64; 2]) -> ArcCost {
        let Known::Count(count, trust) = known else { return self.near(estimate, raise, lower) };
        let price = price::OBSERVED * f64::from(trust);
        self.near(count as f64, [0.7 * price, price], [price, 2.0 * price])
    }

    fn edge(&self, known: Known, estimate: f64, odds: f32) -> ArcCost {
        let surprise = price::SURPRISE * -f64::from(odds.max(1e-6)).ln();
        let starving = if odds < 1.0 { 6.0 } else { 1.0 };
        self.counted_or(known, estimate, [1.0 + surprise / 2.0, 1.0 + surprise], [1.0, starving])
    }
}
