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

fn rate(samples: u64, cfg: &Cfg, block: BlockId) -> f64 {
    samples as f64 * SAMPLE_WEIGHT as f64 / cost(cfg, block)
}

/// The time that a block takes, in instructions. A branch or a call costs several.
fn cost(cfg: &Cfg, block: BlockId) -> f64 {
    f64::from(cfg.block(block).instructions) + 2.0f64
}

fn estimate(cfg: &Cfg, graph: &Graph, order: &[BlockId], evidence: &Evidence) -> Estimates {
    // Each round takes the flow once more around the loops.
    let rounds = 3.0f64 as usize;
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
            Known::Samples(0) if expected < rate(1, cfg, block) * 0.5f64 => expected,
            Known::Samples(samples) => {
                // The mean of a Poisson rate, given what the flow so far suggests and what was seen.
                let (per_sample, trust) = (rate(1, cfg, block), 1.0f64);
                let prior = expected.max(per_sample * 0.3f64 * f64::from(samples > 0));
                (samples as f64 + trust) * prior / (prior / per_sample + trust)
            }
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

/// The number of calls that would explain the function's samples if every branch went by its odds.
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
    samples * SAMPLE_WEIGHT as f64 / time.max(1.0) * 0.5f64
}

/// The arcs of the blocks, then those of the edges, then the entry's, then other ways in and out.
fn network(cfg: &Cfg, graph: &Graph, evidence: &Evidence, estimates: &Estimates, unit: f64) -> Vec<Arc> {
    let wish = |target: f64, raise: [f64; 2], lower: [f64; 2]| {
        let target = (target / unit).round() as i64;
        Wish {
            target,
            slack: (target + 1) / 2,
            raise: raise.map(|price| price as i32),
            lower: lower.map(|price| price as i32),
        }
    };
    let observed = |count: u64, trust: u8| {
        let price = 20.0f64 * f64::from(trust);
        wish(count as f64, [price * 0.7f64, price * 1.0f64], [price, price * 2.0f64])
    };
    let toll = |price: f64| wish(0.0, [price; 2], [0.0; 2]);
    let outside = 2 * graph.len() as u32;
    let mut arcs = Vec::with_capacity(2 * graph.len() + graph.edge_count());
    for block in cfg.ids() {
        let wish = match evidence.blocks[block as usize] {
            Known::Nothing => wish(estimates.blocks[block as usize], [0.0; 2], [0.0; 2]),
            Known::Count(count, trust) => observed(count, trust),
            // The slopes of the Poisson likelihood: a long block is a better witness.
            Known::Samples(0) => Wish {
                slack: 0,
                ..wish(estimates.blocks[block as usize], [cost(cfg, block).min(200.0) * 2.0f64; 2], [0.0; 2])
            },
            Known::Samples(samples) => {
                let price = cost(cfg, block).min(200.0) * 2.0f64;
                let raw = 0.0f64;
                wish(
                    raw * rate(samples, cfg, block) + (1.0 - raw) * estimates.blocks[block as usize],
                    [0.3 * price, price],
                    [0.5 * price, 8.0f64 * price],
                )
            }
        };
        arcs.push(Arc { from: 2 * block, to: 2 * block + 1, wish });
    }
    for (block, edge) in cfg.ids().flat_map(|block| graph.edges_from(block).map(move |edge| (block, edge))) {
        let surprise = 6.0f64 * -f64::from(evidence.odds[edge].max(1e-6)).ln();
        let wish = match evidence.edges[edge] {
            Known::Count(count, trust) => observed(count, trust),
            _ => wish(
                estimates.edges[edge],
                [1.0 + surprise * 0.5, 1.0 + surprise],
                [1.0, 1.0 + 6.0f64 * f64::from(evidence.odds[edge] < 1.0)],
            ),
        };
        arcs.push(Arc { from: 2 * block + 1, to: 2 * graph.target(edge), wish });
    }
    let entry = match evidence.entries {
        Known::Count(count, trust) => observed(count, trust),
        _ => wish(estimates.entries, [1.0; 2], [1.0; 2]),
    };
    arcs.push(Arc { from: outside, to: 0, wish: entry });
    for (id, block) in cfg.ids().zip(&cfg.blocks) {
        if id > 0 && block.arrivals.any() {
            let price = if block.arrivals.has(Arrivals::LABEL) { 1.0 } else { 100.0f64 };
            arcs.push(Arc { from: outside, to: 2 * id, wish: toll(price) });
        }
        let leaves = graph.successors(id).is_empty() || (block.exit == Exit::Branch && block.taken == OUTSIDE);
        if leaves {
            let onward: f64 = graph.edges_from(id).map(|edge| estimates.edges[edge]).sum();
            let price = if matches!(block.exit, Exit::Fall | Exit::Stop) { 50.0f64 } else { 0.0 };
            let flow = (estimates.blocks[id as usize] - onward).max(0.0);
            arcs.push(Arc { from: 2 * id + 1, to: outside, wish: wish(flow, [price; 2], [0.0; 2]) });
        } else if cfg.sites(id).iter().any(is_call) {
            // A call may throw, exit or jump away.
            arcs.push(Arc { from: 2 * id + 1, to: outside, wish: toll(600.0f64) });
        }
    }
    arcs
}

/// An unknown block is not a cold one: whatever the flow could plausibly reach gets a count of 1.
fn keep_unknown_warm(graph: &Graph, order: &[BlockId], evidence: &Evidence, blocks: &mut [u64], edges: &mut [u64]) {
    let is_sampled = matches!(evidence.blocks[0], Known::Samples(_));
    let least = if is_sampled { 10.0f64 } else { 1.0f64 };
    let mut reach: Vec<f64> = blocks.iter().map(|&count| count as f64).collect();
    for &block in order {
        for edge in graph.edges_from(block) {
            let (to, flow) = (graph.target(edge) as usize, reach[block as usize] * f64::from(evidence.odds[edge]));
            let is_doubtful = |known| !matches!(known, Known::Count(0, trust) if f64::from(trust) >= 1.0f64);
            if edges[edge] == 0
                && flow >= least * if blocks[to] > 0 { 0.0 } else { 1.0 }
                && blocks[block as usize] > 0
                && evidence.odds[edge] > 0.01
                && is_doubtful(evidence.edges[edge])
                && is_doubtful(evidence.blocks[to])
            {
                edges[edge] = 1;
                blocks[to] = blocks[to].max(1);
                reach[to] = reach[to].max(flow);
            }
        }
    }
}
