//! Chooses which edges get a counter.
//!
//! With one more node for everything outside the function, flow is conserved at every block. The counts of any
//! spanning tree then follow from those of the other edges, so we put the edges that would cost most into the tree.
//!
//! A counter on a taken branch may need a stub and a second jump. So the branch gets a node of its own, with an edge from
//! the rest of its block: a counter there runs more often, but in line.

use oxc_index::{IndexVec, define_nonmax_u32_index_type};

use super::callees::{CallEffects, Callees, marker_size};
use super::dispatch::MatrixPlan;
use super::heat::Heat;
use crate::address::OldAddr;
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

/// Counts how often the branch that ends a block runs.
#[derive(Clone, Copy)]
pub struct BranchCounter {
    pub block: BlockId,
    /// The block's start, or the end of its last call.
    pub place: OldAddr,
    pub live: Flags,
}

pub struct FlowGraph {
    /// The first enters the function. Those that leave a block follow the one that enters it from outside.
    pub arcs: IndexVec<ArcId, FlowArc>,
    /// In the order of their blocks. They are the last of the counters.
    pub branches: Vec<BranchCounter>,
    pub counters: u32,
    /// The first of each block's arcs.
    firsts: IndexVec<BlockId, ArcId>,
    inflows: IndexVec<BlockId, u32>,
}

/// The cost of an arc that no counter can see, such as the way out of a call that does not return.
const UNCOUNTABLE: f32 = f32::INFINITY;

/// How much more a counter costs with a jump behind it.
const JUMP_FACTOR: f32 = 8.0;

/// An edge that the tree may have: an arc, or the way to a branch.
struct PricedEdge {
    nodes: [u32; 2],
    cost: f32,
}

/// The outside is the node after the last block.
fn node(block: Option<BlockId>, blocks: usize) -> u32 {
    block.map_or(blocks, BlockId::index) as u32
}

/// Of a counter that runs so often, where these flags are live.
fn cost_of(runs: f32, live: Flags) -> f32 {
    match live {
        _ if live.contains(Flags::RESERVATION) => f32::MAX,
        _ if live.contains(Flags::OTHERS) => 4.0 * runs,
        _ => runs,
    }
}

impl BranchCounter {
    fn of(cfg: &Cfg, block: BlockId, callees: &Callees) -> Option<Self> {
        let Some(call) = cfg.sites(block).iter().rfind(|site| site.flow.is_call()) else {
            // Indirect transfers to the entry pass a marker of their own.
            let (place, live) = (cfg.block(block).address, cfg.block(block).live_flags);
            return (block == BlockId::ENTRY || marker_size(callees.program, place) == 0).then_some(Self {
                block,
                place,
                live,
            });
        };
        let live = cfg.successors(block).fold(Flags::empty(), |live, to| live | cfg.block(to).live_flags);
        callees.has_room_behind(call).then_some(Self { block, place: call.end(), live })
    }
}

impl FlowGraph {
    pub fn new(cfg: &Cfg, callees: &Callees, interpreter: &MatrixPlan) -> Self {
        let heat = Heat::estimate(cfg);
        let (mut graph, mut candidates) = Self::with_arcs(cfg, callees, interpreter, &heat);
        graph.price_stubs(cfg, callees, &heat, &mut candidates);
        graph.place_counters(&candidates);
        graph
    }

    /// With a candidate for each arc, whose cost is its heat as yet.
    fn with_arcs(cfg: &Cfg, callees: &Callees, interpreter: &MatrixPlan, heat: &Heat) -> (Self, Vec<PricedEdge>) {
        let (mut firsts, mut inflows) = (IndexVec::with_capacity(cfg.blocks.len()), cfg.map(|_| 0));
        let room = 3 * cfg.blocks.len() + 2;
        let (mut arcs, mut candidates) = (IndexVec::with_capacity(room), Vec::with_capacity(room));
        for id in cfg.ids() {
            firsts.push(arcs.next_idx());
            let block = cfg.block(id);
            let mut add = |from, to: Option<BlockId>, cost| {
                arcs.push(FlowArc { from, to, counter: None });
                to.into_iter().for_each(|to| inflows[to] += 1);
                candidates.push(PricedEdge { nodes: [from, to].map(|block| node(block, cfg.blocks.len())), cost });
            };
            if !block.arrivals.is_empty() {
                // The entry count is what users look at, so it has a counter of its own and is exact come what may.
                // The matrix counts its labels in any case.
                add(
                    None,
                    Some(id),
                    if id == BlockId::ENTRY || interpreter.arriving(id).is_some() { 0.0 } else { heat.block(id) },
                );
            }
            heat.edges(id).for_each(|(to, runs)| add(Some(id), Some(to), runs));
            let leaks = cfg
                .sites(id)
                .iter()
                .any(|site| site.flow.is_call() && callees.of(site).effects.contains(CallEffects::MAY_LEAVE))
                || match block.exit {
                    Exit::Table(table) => cfg.tables[table].entries.contains(&None),
                    exit => exit == Exit::Stop || block.runs_off(),
                };
            let leaves = block.jumps_out() || matches!(block.exit, Exit::Return | Exit::Indirect);
            if leaves && (block.is_branch() || !leaks) {
                add(Some(id), None, heat.block(id));
            }
            if leaks {
                add(Some(id), None, UNCOUNTABLE);
            }
        }
        (Self { arcs, branches: Vec::new(), counters: 0, firsts, inflows }, candidates)
    }

    /// Turns heat into cost, and adds a candidate for each branch whose ways are dear to count.
    fn price_stubs(&mut self, cfg: &Cfg, callees: &Callees, heat: &Heat, candidates: &mut Vec<PricedEdge>) {
        // The last stub that is planned before a block can run on into it, if nothing else does.
        let mut has_room_before = cfg.map(|id| id != BlockId::ENTRY && cfg.block(id - 1).next != Some(id));
        let mut is_dear = cfg.map(|_| false);
        for (arc, PricedEdge { cost, .. }) in self.arcs.iter().zip(candidates.iter_mut()).rev() {
            let Some(to) = arc.to else { continue };
            let from = arc.from.map(|from| cfg.block(from));
            let is_direct = from.is_some_and(|from| from.next == Some(to) || matches!(from.exit, Exit::Jump { .. }));
            let needs_jump = !is_direct
                && self.inflows[to] > 1
                && !(arc.from < Some(to) && std::mem::take(&mut has_room_before[to]));
            let runs = *cost;
            *cost = cost_of(if needs_jump { JUMP_FACTOR * runs } else { runs }, cfg.block(to).live_flags);
            arc.from.into_iter().for_each(|from| is_dear[from] |= *cost > heat.block(from));
        }
        let has_two_ways = |id| cfg.block(id).is_branch() && cfg.successors(id).count() == 2;
        let dear = cfg.ids().filter(|&id| is_dear[id] && has_two_ways(id));
        for branch in dear.filter_map(|id| BranchCounter::of(cfg, id, callees)) {
            let nodes = [branch.block.index(), cfg.blocks.len() + 1 + self.branches.len()].map(|node| node as u32);
            self.exits(branch.block).take(2).for_each(|arc| candidates[arc.index()].nodes[0] = nodes[1]);
            candidates.push(PricedEdge { nodes, cost: cost_of(heat.block(branch.block), branch.live) });
            self.branches.push(branch);
        }
    }

    /// The arcs as they are stored.
    pub fn stored_arcs(&self) -> Vec<Arc> {
        let node = |block| node(block, self.inflows.len());
        let stored = |arc: &FlowArc| Arc { from: node(arc.from), to: node(arc.to), is_counted: arc.counter.is_some() };
        self.arcs.iter().map(stored).collect()
    }

    /// Gives a counter to each candidate outside a spanning tree of the greatest cost.
    fn place_counters(&mut self, candidates: &[PricedEdge]) {
        // The bits of a positive float order as it does.
        let key =
            |(candidate, index): (&PricedEdge, u32)| u64::from(!candidate.cost.to_bits()) << 32 | u64::from(index);
        let mut order: Vec<_> = candidates.iter().zip(0..).skip(1).map(key).collect();
        order.sort_unstable();
        let mut parents: Vec<_> = (0..=(self.inflows.len() + self.branches.len()) as u32).collect();
        let root = |parents: &mut [u32], mut node: u32| {
            while parents[node as usize] != node {
                parents[node as usize] = parents[parents[node as usize] as usize];
                node = parents[node as usize];
            }
            node
        };
        let mut is_in_tree = vec![false; candidates.len()];
        for index in order.into_iter().map(|key| key as u32 as usize) {
            let [from, to] = candidates[index].nodes.map(|node| root(&mut parents, node));
            parents[from.min(to) as usize] = from.max(to);
            is_in_tree[index] = from != to;
        }
        let mut is_in_tree = is_in_tree.into_iter();
        for (arc, _) in self.arcs.iter_mut().zip(&mut is_in_tree).filter(|(_, is_in_tree)| !is_in_tree) {
            arc.counter = Some(self.counters);
            self.counters += 1;
        }
        self.branches.retain(|_| is_in_tree.next() == Some(false));
        self.counters += self.branches.len() as u32;
    }

    /// The block's branch counter and its number, if it has one.
    pub fn branch_counter(&self, id: BlockId) -> Option<(BranchCounter, u32)> {
        let index = self.branches.binary_search_by_key(&id, |branch| branch.block).ok()?;
        Some((self.branches[index], self.counters - (self.branches.len() - index) as u32))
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
