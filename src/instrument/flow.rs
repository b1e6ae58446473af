//! Chooses which edges get a counter.
//!
//! With one more node for everything outside the function, flow is conserved at every block. The counts of any
//! spanning tree then follow from those of the other edges, so we put the edges that would cost most into the tree.

use oxc_index::{IndexVec, define_nonmax_u32_index_type};

use super::callees::CallEffects;
use super::dispatch::MatrixPlan;
use crate::arch::Flags;
use crate::profile::counters::Arc;
use crate::program::{BlockId, Cfg, Exit};

define_nonmax_u32_index_type! { pub struct ArcId; }

#[derive(Clone, Copy)]
pub struct FlowArc {
    /// No block means the outside.
    pub from: Option<BlockId>,
    pub to: Option<BlockId>,
    /// The number of its counter, if it has one.
    pub counter: Option<u32>,
}

pub struct FlowGraph {
    /// The first enters the function. Those that leave a block follow the one that enters it from outside.
    pub arcs: IndexVec<ArcId, FlowArc>,
    pub counters: u32,
    /// The first of each block's arcs.
    firsts: IndexVec<BlockId, ArcId>,
    inflows: IndexVec<BlockId, u32>,
}

/// The cost of an arc that no counter can see, such as the way out of a call that does not return.
const UNCOUNTABLE: f32 = f32::INFINITY;

impl FlowGraph {
    pub fn new(cfg: &Cfg, callees: &CallEffects, interpreter: &MatrixPlan) -> Self {
        let heat = estimate_heat(cfg);
        let (mut arcs, mut firsts, mut costs, mut inflows) =
            (IndexVec::new(), IndexVec::new(), Vec::new(), cfg.map(|_| 0));
        for id in cfg.ids() {
            firsts.push(arcs.next_idx());
            let block = cfg.block(id);
            let mut add = |from, to: Option<BlockId>, cost| {
                arcs.push(FlowArc { from, to, counter: None });
                to.into_iter().for_each(|to| inflows[to] += 1);
                costs.push(cost);
            };
            if !block.arrivals.is_empty() {
                // The entry count is what users look at, so it has a counter of its own and is exact come what may.
                // The matrix counts its labels in any case.
                add(
                    None,
                    Some(id),
                    if id == BlockId::ENTRY || interpreter.arriving(id).is_some() { 0.0 } else { heat[id] },
                );
            }
            shares(cfg, id).for_each(|(to, share)| add(Some(id), Some(to), share * heat[id]));
            let leaks = cfg.sites(id).iter().any(|site| site.flow.is_call() && callees.may_leave(site))
                || match block.exit {
                    Exit::Table(table) => cfg.tables[table].entries.contains(&None),
                    exit => exit == Exit::Stop || block.runs_off(),
                };
            let leaves = block.jumps_out() || matches!(block.exit, Exit::Return | Exit::Indirect);
            if leaves && (block.is_branch() || !leaks) {
                add(Some(id), None, heat[id]);
            }
            if leaks {
                add(Some(id), None, UNCOUNTABLE);
            }
        }
        for (arc, cost) in arcs.iter().zip(&mut costs) {
            let Some(to) = arc.to else { continue };
            let (from, live) = (arc.from.map(|from| cfg.block(from)), cfg.block(to).live_flags);
            let is_direct = from.is_some_and(|from| from.next == Some(to) || matches!(from.exit, Exit::Jump { .. }));
            let needs_stub = !is_direct && inflows[to] > 1;
            *cost *= if needs_stub { 2.5 } else { 1.0 } * if live.is_empty() { 1.0 } else { 4.0 };
            if live.contains(Flags::RESERVATION) {
                *cost = f32::MAX;
            }
        }
        let mut graph = Self { arcs, counters: 0, firsts, inflows };
        graph.place_counters(&costs);
        graph
    }

    /// The arcs as they are stored, where the outside is the node after the last block.
    pub fn stored_arcs(&self) -> Vec<Arc> {
        let stored =
            |arc: &FlowArc| Arc { from: self.node(arc.from), to: self.node(arc.to), is_counted: arc.counter.is_some() };
        self.arcs.iter().map(stored).collect()
    }

    fn node(&self, block: Option<BlockId>) -> u32 {
        block.map_or(self.inflows.len(), BlockId::index) as u32
    }

    /// Gives a counter to each arc outside a spanning tree of the greatest cost.
    fn place_counters(&mut self, costs: &[f32]) {
        // The bits of a positive float order as it does.
        let mut order: Vec<_> =
            costs.iter().zip(0u32..).map(|(cost, arc)| u64::from(!cost.to_bits()) << 32 | u64::from(arc)).collect();
        order.sort_unstable();
        let mut parents: Vec<_> = (0..=self.inflows.len() as u32).collect();
        let root = |parents: &mut [u32], mut node: u32| {
            while parents[node as usize] != node {
                parents[node as usize] = parents[parents[node as usize] as usize];
                node = parents[node as usize];
            }
            node
        };
        let mut is_in_tree = vec![false; costs.len()];
        for index in order.into_iter().map(|key| key as u32 as usize).filter(|&index| index != 0) {
            let arc = self.arcs.raw[index];
            let (from, to) = (root(&mut parents, self.node(arc.from)), root(&mut parents, self.node(arc.to)));
            parents[from.min(to) as usize] = from.max(to);
            is_in_tree[index] = from != to;
        }
        for (arc, _) in self.arcs.iter_mut().zip(is_in_tree).filter(|(_, is_in_tree)| !is_in_tree) {
            arc.counter = Some(self.counters);
            self.counters += 1;
        }
    }

    /// The arc from outside into the block.
    pub fn entry(&self, id: BlockId) -> Option<ArcId> {
        Some(self.firsts[id])
            .filter(|&first| self.arcs.get(first).is_some_and(|arc| (arc.from, arc.to) == (None, Some(id))))
    }

    /// The arcs that leave the block.
    pub fn exits(&self, id: BlockId) -> impl Iterator<Item = ArcId> + use<> {
        let end = self.firsts.get(id + 1).map_or(self.arcs.len(), |next| next.index());
        (self.firsts[id].index() + usize::from(self.entry(id).is_some())..end).map(ArcId::new)
    }

    pub fn has_one_way_in(&self, id: BlockId) -> bool {
        self.inflows[id] == 1
    }
}

/// Each successor with a guess at its share of the block's executions.
fn shares(cfg: &Cfg, id: BlockId) -> impl Iterator<Item = (BlockId, f32)> {
    let block = cfg.block(id);
    let count = cfg.successors(id).count() as f32;
    let is_in_fragment =
        |id: BlockId| cfg.block(id).address.distance_from(cfg.entry()) != i64::from(cfg.block(id).offset);
    let taken = match block.taken() {
        Some(to) if is_in_fragment(to) && !is_in_fragment(id) => 0.01,
        Some(to) if to <= id => 0.7,
        _ => 0.4,
    };
    let share = move |to| if block.taken() == Some(to) { taken } else { 1.0 - taken };
    cfg.successors(id).map(move |to| (to, if block.is_branch() && count > 1.0 { share(to) } else { 1.0 / count }))
}

/// A guess at how often each block runs for one call, from a single pass in address order.
fn estimate_heat(cfg: &Cfg) -> IndexVec<BlockId, f32> {
    const LOOP_FACTOR: f32 = 3.0;
    let mut is_loop_head = cfg.map(|_| false);
    let branches = cfg.ids().filter(|&id| cfg.block(id).is_branch());
    branches.filter_map(|id| cfg.block(id).taken().filter(|&to| to <= id)).for_each(|head| is_loop_head[head] = true);
    let mut heat = cfg.map(|id| f32::from(id == BlockId::ENTRY));
    for id in cfg.ids() {
        let factor = if is_loop_head[id] { LOOP_FACTOR } else { 1.0 };
        let own = (heat[id] * factor).clamp(1e-3, 1e12);
        heat[id] = own;
        for (to, share) in shares(cfg, id).filter(|share| share.0 > id) {
            heat[to] += own * share;
        }
    }
    heat
}
