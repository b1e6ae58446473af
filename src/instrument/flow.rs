//! Chooses which edges get a counter.
//!
//! With one more node for everything outside the function, flow is conserved at every block. The counts of any
//! spanning tree then follow from those of the other edges, so we put the edges that would cost most into the tree.

use std::ops::Range;

use super::callees::Callees;
use crate::arch::{Flow, RESERVATION};
use crate::profile::counters::Arc;
use crate::program::{BlockId, Cfg, Exit, OUTSIDE};

pub struct FlowGraph {
    /// The first enters the function.
    pub arcs: Vec<Arc>,
    /// For each block, the arc from outside into it and the range of arcs that leave it.
    blocks: Vec<(Option<u32>, Range<u32>)>,
    inflows: Vec<u32>,
}

/// The cost of an arc that no counter can see, such as the way out of a call that does not return.
const UNCOUNTABLE: f32 = f32::INFINITY;

impl FlowGraph {
    pub fn new(cfg: &Cfg, callees: &Callees) -> Self {
        let outside = cfg.ids().end;
        let heat = estimate_heat(cfg);
        let mut graph = Self { arcs: Vec::new(), blocks: Vec::new(), inflows: vec![0; outside as usize + 1] };
        let mut costs = Vec::new();
        for id in cfg.ids() {
            let block = cfg.block(id);
            let mut add = |from, to, cost| {
                graph.arcs.push(Arc { from, to, is_counted: true });
                graph.inflows[to as usize] += 1;
                costs.push(cost);
                graph.arcs.len() as u32
            };
            // The entry count is what users look at, so it has a counter of its own and is exact come what may.
            let cost = if id == 0 { 0.0 } else { heat[id as usize] };
            let door = block.arrivals.any().then(|| add(outside, id, cost) - 1);
            let mut own = smallvec::SmallVec::<[_; 4]>::new();
            own.extend(
                shares(cfg, id).filter(|share| share.0 != OUTSIDE).map(|(to, share)| (to, share * heat[id as usize])),
            );
            let is_call = |flow| matches!(flow, Flow::Call | Flow::IndirectCall);
            let leaks = cfg.sites(id).iter().any(|site| is_call(site.flow) && callees.may_leave(site))
                || match block.exit {
                    Exit::Fall | Exit::Branch => block.next == OUTSIDE,
                    Exit::Table => cfg.tables[block.taken as usize].entries.contains(&OUTSIDE),
                    exit => exit == Exit::Stop,
                };
            let leaves = match block.exit {
                Exit::Branch => block.taken == OUTSIDE,
                Exit::Jump => block.taken == OUTSIDE && !leaks,
                exit => matches!(exit, Exit::Return | Exit::Indirect) && !leaks,
            };
            own.extend(leaves.then_some((outside, heat[id as usize])));
            own.extend(leaks.then_some((outside, UNCOUNTABLE)));
            let len = own.len() as u32;
            let end = own.into_iter().map(|(to, cost)| add(id, to, cost)).last().unwrap_or(0);
            graph.blocks.push((door, end - len..end));
        }
        for (arc, cost) in graph.arcs.iter().zip(&mut costs).filter(|(arc, _)| arc.to != outside) {
            let is_direct =
                arc.from != outside && (cfg.block(arc.from).next == arc.to || cfg.block(arc.from).exit == Exit::Jump);
            let needs_stub = !is_direct && graph.inflows[arc.to as usize] > 1;
            *cost *= if needs_stub { 2.5 } else { 1.0 } * if cfg.block(arc.to).live_flags != 0 { 4.0 } else { 1.0 };
            if cfg.block(arc.to).live_flags & RESERVATION != 0 {
                *cost = f32::MAX;
            }
        }
        graph.span(&costs);
        graph
    }

    /// Takes the counters off a spanning tree of the greatest cost.
    fn span(&mut self, costs: &[f32]) {
        // The bits of a positive float order as it does.
        let mut order: Vec<_> =
            costs.iter().zip(0u32..).map(|(cost, arc)| u64::from(!cost.to_bits()) << 32 | u64::from(arc)).collect();
        order.sort_unstable();
        let mut parents: Vec<_> = (0..self.inflows.len() as u32).collect();
        let root = |parents: &mut [u32], mut node: u32| {
            while parents[node as usize] != node {
                parents[node as usize] = parents[parents[node as usize] as usize];
                node = parents[node as usize];
            }
            node
        };
        for index in order.into_iter().map(|key| key as u32).filter(|&index| index != 0) {
            let arc = &mut self.arcs[index as usize];
            let (from, to) = (root(&mut parents, arc.from), root(&mut parents, arc.to));
            if from != to {
                parents[from.min(to) as usize] = from.max(to);
                arc.is_counted = false;
            }
        }
    }

    /// The arc from outside into the block.
    pub fn door(&self, id: BlockId) -> Option<u32> {
        self.blocks[id as usize].0
    }

    /// The arcs that leave the block.
    pub fn exits(&self, id: BlockId) -> Range<u32> {
        self.blocks[id as usize].1.clone()
    }

    pub fn has_one_way_in(&self, id: BlockId) -> bool {
        self.inflows[id as usize] == 1
    }
}

/// Each successor with a guess at its share of the block's executions.
fn shares(cfg: &Cfg, id: BlockId) -> impl Iterator<Item = (BlockId, f32)> {
    let block = cfg.block(id);
    let count = cfg.successors(id).count() as f32;
    let is_in_fragment = |id: BlockId| {
        id != OUTSIDE && cfg.block(id).address.wrapping_sub(cfg.blocks[0].address) != u64::from(cfg.block(id).offset)
    };
    let taken = match block.exit {
        Exit::Branch if is_in_fragment(block.taken) && !is_in_fragment(id) => 0.01,
        Exit::Branch if block.taken <= id => 0.7,
        _ => 0.4,
    };
    cfg.successors(id).map(move |to| match block.exit {
        Exit::Branch if count > 1.0 => (to, if to == block.taken { taken } else { 1.0 - taken }),
        _ => (to, 1.0 / count),
    })
}

/// A guess at how often each block runs for one call, from a single pass in address order.
fn estimate_heat(cfg: &Cfg) -> Vec<f32> {
    const LOOP_FACTOR: f32 = 3.0;
    let mut is_loop_head = vec![false; cfg.blocks.len()];
    for id in cfg.ids().filter(|&id| cfg.block(id).exit == Exit::Branch && cfg.block(id).taken <= id) {
        is_loop_head[cfg.block(id).taken as usize] = true;
    }
    let mut heat = vec![0.0f32; cfg.blocks.len()];
    heat[0] = 1.0;
    for id in cfg.ids() {
        let factor = if is_loop_head[id as usize] { LOOP_FACTOR } else { 1.0 };
        let own = (heat[id as usize] * factor).clamp(1e-3, 1e12);
        heat[id as usize] = own;
        for (to, share) in shares(cfg, id).filter(|share| share.0 > id) {
            heat[to as usize] += own * share;
        }
    }
    heat
}
