//! Completes partial and noisy counts to a flow that is conserved at every block.
//!
//! Left to itself, a minimum-cost flow sends everything through an unknown region along one path and leaves the rest
//! cold. So the known counts are first pushed through such regions by the odds of each branch, and the estimates
//! become weak wishes beside the strong ones of what was observed.

use super::circulation::{Arc, Wish, circulate};
use super::counts::Counts;
use super::graph::Graph;
use super::target::{Target, is_call};
use crate::program::{Arrivals, BlockId, Cfg, Exit, OUTSIDE};

/// The instructions that one sample stands for. Only ratios matter; this leaves room to divide.
pub const SAMPLE_WEIGHT: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Known {
    #[default]
    Nothing,
    /// A count, and how sure it is that it belongs here, from 1 to [`SURE`].
    Count(u64, u8),
    /// How many timer samples hit a block; 0 says that it is not very hot.
    Samples(u64),
}

pub const SURE: u8 = 8;

pub struct Evidence {
    pub entries: Known,
    pub blocks: Vec<Known>,
    /// By the graph's edge numbers, as are the odds.
    pub edges: Vec<Known>,
    pub odds: Vec<f32>,
}

impl Evidence {
    fn is_sampled(&self) -> bool {
        matches!(self.blocks.first(), Some(Known::Samples(_)))
    }

    pub fn none(graph: &Graph, odds: Vec<f32>) -> Self {
        let (blocks, edges) = (vec![Known::Nothing; graph.len()], vec![Known::Nothing; graph.edge_count()]);
        Evidence { entries: Known::Nothing, blocks, edges, odds }
    }
}

pub fn infer(target: &Target, cfg: &Cfg, graph: &Graph, evidence: &Evidence) -> Counts {
    let order = graph.forward_order();
    let estimates = estimate(cfg, graph, &order, evidence);
    // Sums over all arcs have to fit in the solver's integers.
    let unit =
        (estimates.blocks.iter().chain(&estimates.edges).fold(estimates.entries, |most, &count| most.max(count))
            / 2f64.powi(36))
        .max(1.0);
    let arcs = network(cfg, graph, evidence, &estimates, unit);
    // With nothing observed inside the function, the estimates are all there is.
    let is_guess = evidence.blocks.iter().chain(&evidence.edges).all(|&known| known == Known::Nothing);
    let flows =
        if is_guess { arcs.iter().map(|arc| arc.wish.target).collect() } else { circulate(2 * graph.len() + 1, &arcs) };
    let mut counts = flows.into_iter().map(|flow| (flow as f64 * unit) as u64);
    let mut blocks: Vec<u64> = counts.by_ref().take(graph.len()).collect();
    let mut edges: Vec<u64> = counts.by_ref().take(graph.edge_count()).collect();
    let entries = if let Known::Count(entries, SURE) = evidence.entries { entries } else { counts.next().unwrap_or(0) };
    keep_unknown_warm(graph, &order, evidence, &mut blocks, &mut edges);
    Counts::new(target, cfg, graph, entries, blocks, &edges)
}

struct Estimates {
    entries: f64,
    blocks: Vec<f64>,
    edges: Vec<f64>,
}

/// The mean of a Poisson rate, given the samples, the count that one stands for, and what the flow so far suggests.
fn weigh(samples: u64, per_sample: f64, expected: f64) -> f64 {
    /// The suggestion rests on guessed odds, and is worth this many samples.
    const TRUST: f64 = 0.08;
    if samples == 0 && expected < per_sample / 2.0 {
        return expected;
    }
    let prior = expected.max(per_sample / 2.0);
    (samples as f64 + TRUST) * prior / (prior / per_sample + TRUST)
}

/// The time that a block takes, in instructions. A branch or a call costs several.
fn cost(cfg: &Cfg, block: BlockId) -> f64 {
    f64::from(cfg.block(block).instructions) + 2.0
}

fn estimate(cfg: &Cfg, graph: &Graph, order: &[BlockId], evidence: &Evidence) -> Estimates {
    // Each round takes the flow once more around the loops. Samples show loops by themselves.
    let rounds = if evidence.is_sampled() { 1 } else { 3 };
    let count_of = |known: Known| if let Known::Count(count, _) = known { Some(count as f64) } else { None };
    let entries = count_of(evidence.entries).unwrap_or_else(|| sampled_entries(cfg, graph, order, evidence));
    let mut estimates = Estimates { entries, blocks: vec![0.0; graph.len()], edges: vec![0.0; graph.edge_count()] };
    let mut inflow = vec![0.0; graph.len()];
    inflow[0] = entries;
    for &block in std::iter::repeat_n(order, rounds).flatten() {
        let expected = f64::max(inflow[block as usize], 0.0);
        let count = match evidence.blocks[block as usize] {
            Known::Nothing => expected,
            Known::Count(count, _) => count as f64,
            Known::Samples(samples) => weigh(samples, SAMPLE_WEIGHT as f64 / cost(cfg, block), expected),
        };
        let count = count.round();
        estimates.blocks[block as usize] = count;
        let (mut left, mut known_odds) = (count, 0.0);
        for edge in graph.edges_from(block) {
            if let Some(known) = count_of(evidence.edges[edge]) {
                (left, known_odds) = (left - known, known_odds + f64::from(evidence.odds[edge]));
            }
        }
        for edge in graph.edges_from(block) {
            let share = (f64::from(evidence.odds[edge]) / (1.0 - known_odds).max(1e-6)).min(1.0);
            // Whole numbers that add up leave the solver nothing to mend.
            let flow = count_of(evidence.edges[edge]).unwrap_or_else(|| {
                let flow = (left.max(0.0) * share).round();
                (left, known_odds) = (left - flow, known_odds + f64::from(evidence.odds[edge]));
                flow
            });
            inflow[graph.target(edge) as usize] += flow - std::mem::replace(&mut estimates.edges[edge], flow);
        }
    }
    estimates
}

/// The number of calls that would explain half the function's samples if every branch went by its odds.
fn sampled_entries(cfg: &Cfg, graph: &Graph, order: &[BlockId], evidence: &Evidence) -> f64 {
    let mut reach = vec![0.0; graph.len()];
    reach[0] = 1.0;
    let (mut time, mut samples) = (0.0, 0.0);
    for &block in order {
        if let Known::Samples(count) = evidence.blocks[block as usize] {
            (time, samples) = (time + reach[block as usize] * cost(cfg, block), samples + count as f64);
        }
        for edge in graph.edges_from(block) {
            reach[graph.target(edge) as usize] += reach[block as usize] * f64::from(evidence.odds[edge]);
        }
    }
    samples * SAMPLE_WEIGHT as f64 / time.max(1.0) / 2.0
}

/// What a unit of flow costs, as tuned with `scripts/stale-score`. Changing an estimate costs a few.
mod price {
    /// Changing a count, for each degree of trust in it.
    pub const OBSERVED: f64 = 40.0;
    /// Changing a sampled block, for each of its instructions: a long block is the better witness.
    pub const SAMPLED: f64 = 2.0;
    /// Raising an edge, for each factor of e against it.
    pub const SURPRISE: f64 = 6.0;
    /// Arriving at a landing pad or a second entry.
    pub const SIDE_ENTRY: f64 = 100.0;
    /// Ending in a trap or running off the end.
    pub const DEAD_END: f64 = 50.0;
    /// Leaving through a call that throws, exits or jumps away.
    pub const NO_RETURN: f64 = 600.0;
}

/// Turns counts into wishes on the solver's scale.
struct Wishes {
    unit: f64,
}

impl Wishes {
    fn near(&self, target: f64, raise: [f64; 2], lower: [f64; 2]) -> Wish {
        let (target, whole) =
            ((target / self.unit).round() as i64, |prices: [f64; 2]| prices.map(|price| price as i32));
        Wish { target, slack: (target + 1) / 2, raise: whole(raise), lower: whole(lower) }
    }

    fn toll(&self, target: f64, price: f64) -> Wish {
        self.near(target, [price; 2], [0.0; 2])
    }

    /// What was counted, or else the estimate at the given prices.
    fn counted_or(&self, known: Known, estimate: f64, raise: [f64; 2], lower: [f64; 2]) -> Wish {
        let Known::Count(count, trust) = known else { return self.near(estimate, raise, lower) };
        let price = price::OBSERVED * f64::from(trust);
        self.near(count as f64, [0.7 * price, price], [price, 2.0 * price])
    }

    /// The prices follow the slopes of the Poisson likelihood, which is steep towards zero.
    fn block(&self, known: Known, estimate: f64, cost: f64) -> Wish {
        let price = price::SAMPLED * cost.min(200.0);
        match known {
            Known::Samples(0) => self.toll(estimate, price),
            Known::Samples(_) => self.near(estimate, [0.3 * price, price], [0.5 * price, 32.0 * price]),
            _ => self.counted_or(known, estimate, [0.0; 2], [0.0; 2]),
        }
    }

    fn edge(&self, known: Known, estimate: f64, odds: f32) -> Wish {
        let surprise = price::SURPRISE * -f64::from(odds.max(1e-6)).ln();
        let starving = if odds < 1.0 { 6.0 } else { 1.0 };
        self.counted_or(known, estimate, [1.0 + surprise / 2.0, 1.0 + surprise], [1.0, starving])
    }
}

/// The arcs of the blocks, then those of the edges, then the entry's, then other ways in and out. Block `b` leads from
/// node `2b` to node `2b + 1`.
fn network(cfg: &Cfg, graph: &Graph, evidence: &Evidence, estimates: &Estimates, unit: f64) -> Vec<Arc> {
    let (wishes, outside) = (Wishes { unit }, 2 * graph.len() as u32);
    let mut arcs = Vec::with_capacity(2 * graph.len() + graph.edge_count());
    let mut add = |from, to, wish| arcs.push(Arc { from, to, wish });
    for (block, (&known, &estimate)) in cfg.ids().zip(evidence.blocks.iter().zip(&estimates.blocks)) {
        add(2 * block, 2 * block + 1, wishes.block(known, estimate, cost(cfg, block)));
    }
    for (block, edge) in cfg.ids().flat_map(|block| graph.edges_from(block).map(move |edge| (block, edge))) {
        add(
            2 * block + 1,
            2 * graph.target(edge),
            wishes.edge(evidence.edges[edge], estimates.edges[edge], evidence.odds[edge]),
        );
    }
    add(outside, 0, wishes.counted_or(evidence.entries, estimates.entries, [1.0; 2], [1.0; 2]));
    for (id, block) in cfg.ids().zip(&cfg.blocks) {
        if id > 0 && block.arrivals.any() {
            add(
                outside,
                2 * id,
                wishes.toll(0.0, if block.arrivals.has(Arrivals::LABEL) { 1.0 } else { price::SIDE_ENTRY }),
            );
        }
        if graph.successors(id).is_empty() || (block.exit == Exit::Branch && block.taken == OUTSIDE) {
            let onward: f64 = graph.edges_from(id).map(|edge| estimates.edges[edge]).sum();
            let price = if matches!(block.exit, Exit::Fall | Exit::Stop) { price::DEAD_END } else { 0.0 };
            add(2 * id + 1, outside, wishes.toll((estimates.blocks[id as usize] - onward).max(0.0), price));
        } else if cfg.sites(id).iter().any(is_call) {
            add(2 * id + 1, outside, wishes.toll(0.0, price::NO_RETURN));
        }
    }
    arcs
}

/// An unknown block is not a cold one: whatever the flow could plausibly reach gets a count of 1.
fn keep_unknown_warm(graph: &Graph, order: &[BlockId], evidence: &Evidence, blocks: &mut [u64], edges: &mut [u64]) {
    const PLAUSIBLE: f32 = 0.01;
    let least = if evidence.is_sampled() { 20.0 } else { 1.0 };
    let is_cold = |known| matches!(known, Known::Count(0, _));
    let mut reach: Vec<f64> = blocks.iter().map(|&count| count as f64).collect();
    for &block in order {
        for edge in graph.edges_from(block).filter(|&edge| evidence.odds[edge] > PLAUSIBLE) {
            let (to, flow) = (graph.target(edge) as usize, reach[block as usize] * f64::from(evidence.odds[edge]));
            let is_reached = blocks[block as usize] > 0 && (flow >= least || blocks[to] > 0);
            if edges[edge] == 0 && is_reached && !is_cold(evidence.edges[edge]) && !is_cold(evidence.blocks[to]) {
                edges[edge] = 1;
                blocks[to] = blocks[to].max(1);
                reach[to] = reach[to].max(flow);
            }
        }
    }
}
