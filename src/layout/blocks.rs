//! Orders the blocks of one function for the Ext-TSP score.
//!
//! Joining chains end to end is not enough. The arm of an `if` belongs in the middle of the chain that skips it, and a
//! loop should be rotated so that its exit falls through. So a merge may cut one chain, the *host*, into a front and
//! a back, and arrange the two pieces and the *guest* in one of three ways.
//!
//! Trying every cut costs the square of the host's length. Only a few can win: those that let an edge between host and
//! guest fall through, and the *seams* (places that nothing falls through) nearest to such an edge. Most of these are
//! ruled out by the fall-through that they would break, before the host's own edges are looked at.

use std::cell::{Cell, LazyCell};

use oxc_index::IndexVec;
use smallvec::SmallVec;

use super::greedy::{self, Arcs, ChainPair, Chains, MIN_GAIN};
use super::lists::{List, Lists};
use super::model::{
    Edge, HotEdge, JUMP_WORTH, Neighbours, NodeIndex, Nodes, SizedNode, Weights, hot_edges, neighbours,
};

const ENTRY: NodeIndex = NodeIndex::new(0);
/// Chains whose counts per byte differ by a larger factor are not interleaved, so hot code stays dense.
const MAX_DENSITY_RATIO: f64 = 100.0;
/// Longer chains are only joined end to end, once the search is over. This bounds the cost of a merge.
const MAX_CHAIN_BLOCKS: u32 = 512;
/// Cuts are sought near this many of the heaviest edges between two chains.
const MAX_ANCHORS: usize = 6;
/// On each side of such an edge, this many seams are tried if they lie within this many blocks.
const MAX_SEAMS: usize = 4;
const MAX_SEAM_DISTANCE: usize = 64;
/// A merged chain with more links than this does not have them estimated again.
const MAX_REFRESHED_LINKS: u32 = 64;

/// Returns the blocks in their new order. Block 0, the entry, stays first, and blocks that never ran come last.
///
/// # Panics
/// If an edge names a block that is not in `nodes`.
pub fn order_blocks(nodes: &Nodes, edges: &[Edge], weights: &Weights) -> Vec<NodeIndex> {
    if nodes.len() <= 2 {
        return nodes.indices().collect();
    }
    let jumps = hot_edges(nodes.len(), edges);
    let mut layout = BlockLayout::new(nodes, &jumps, weights);
    layout.join_straight_runs();
    let arcs = jumps.iter().map(|jump| [layout.blocks[jump.from].chain, layout.blocks[jump.to].chain]).collect();
    greedy::merge_all(&mut layout, nodes.len(), arcs);
    layout.join_leftovers(edges);
    layout.into_order()
}

struct ChainedBlock {
    chain: NodeIndex,
    previous: Option<NodeIndex>,
    next: Option<NodeIndex>,
    /// Offsets within the chain.
    start: i64,
    end: i64,
    /// What the edge from `previous` earns; zero at a seam.
    fall_in: f64,
}

/// Gives the block before, or the block after.
type Direction = fn(&ChainedBlock) -> Option<NodeIndex>;

/// Blocks from `first` to `last`, along their `next` fields.
#[derive(Clone, Copy)]
struct BlockRun {
    first: NodeIndex,
    last: NodeIndex,
}

#[derive(Clone, Copy)]
struct Chain {
    run: BlockRun,
    /// Zero once the chain is part of another.
    blocks: u32,
    size: i64,
    count: f64,
    /// The jumps with both ends in the chain, but for those within straight runs, which are never cut.
    inner: List,
    /// What the edge from the last block to the first would earn by falling through.
    wrap: f64,
}

impl Chain {
    fn density(&self) -> f64 {
        self.count / self.size as f64
    }

    fn is_entry(&self) -> bool {
        self.run.first == ENTRY
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Arrangement {
    FrontGuestBack,
    BackFrontGuest,
    GuestBackFront,
}

#[derive(Clone, Copy)]
struct Splice {
    host: NodeIndex,
    guest: NodeIndex,
    /// The first block of the host's back, or `None` to leave the host whole.
    cut: Option<NodeIndex>,
    arrangement: Arrangement,
}

/// Where a plan puts the blocks of both chains.
struct Shifts {
    guest: NodeIndex,
    cut_offset: i64,
    front_shift: i64,
    back_shift: i64,
    guest_shift: i64,
}

impl Shifts {
    fn shift(&self, block: &ChainedBlock) -> i64 {
        let in_host = if block.start < self.cut_offset { self.front_shift } else { self.back_shift };
        if block.chain == self.guest { self.guest_shift } else { in_host }
    }
}

/// A jump within a chain, as that is now.
struct InnerJump<'a> {
    jump: &'a HotEdge,
    /// Of the source and the target.
    starts: [i64; 2],
    distance: i64,
    worth: f64,
}

struct BlockLayout<'a> {
    weights: &'a Weights,
    jumps: &'a [HotEdge],
    blocks: IndexVec<NodeIndex, ChainedBlock>,
    chains: IndexVec<NodeIndex, Chain>,
    inner_jumps: Lists,
    visits_left: Cell<usize>,
}

impl<'a> BlockLayout<'a> {
    fn new(nodes: &Nodes, jumps: &'a [HotEdge], weights: &'a Weights) -> BlockLayout<'a> {
        let block = |(chain, node): (NodeIndex, &SizedNode)| ChainedBlock {
            chain,
            previous: None,
            next: None,
            start: 0,
            end: node.bytes(),
            fall_in: 0.0,
        };
        let chain = |(id, node): (NodeIndex, &SizedNode)| Chain {
            run: BlockRun { first: id, last: id },
            blocks: 1,
            size: node.bytes(),
            count: node.count.max(u64::from(id == ENTRY)) as f64,
            inner: List::EMPTY,
            wrap: 0.0,
        };
        let mut chains: IndexVec<NodeIndex, Chain> = nodes.iter_enumerated().map(chain).collect();
        // A sampled profile may count an edge more often than its ends.
        for jump in jumps {
            for end in [jump.from, jump.to] {
                chains[end].count = chains[end].count.max(jump.count);
            }
        }
        let blocks = nodes.iter_enumerated().map(block).collect();
        let visits_left = Cell::new(weights.effort * jumps.len());
        BlockLayout { weights, jumps, blocks, chains, inner_jumps: Lists::new(jumps.len()), visits_left }
    }

    /// Joins each block to its only successor if it is that block's only predecessor. Nothing competes for these
    /// fall-throughs, and they are about half of all merges.
    fn join_straight_runs(&mut self) {
        let successors = neighbours(self.blocks.len(), self.jumps.iter().map(|jump| (jump.from, jump.to)));
        let predecessors = neighbours(self.blocks.len(), self.jumps.iter().map(|jump| (jump.to, jump.from)));
        for jump in self.jumps {
            if successors[jump.from] == Neighbours::One(jump.to) && predecessors[jump.to] == Neighbours::One(jump.from)
            {
                self.join_ends(jump.from, jump.to);
            }
        }
        for id in self.chains.indices() {
            if self.chains[id].blocks > 1 {
                self.renumber(id);
            }
        }
        for (id, jump) in (0..).zip(self.jumps) {
            let (from, to) = (&self.blocks[jump.from], &self.blocks[jump.to]);
            if from.next == Some(jump.to) {
                self.blocks[jump.to].fall_in += jump.fall_through;
            } else if from.chain == to.chain {
                let chain = &mut self.chains[to.chain];
                chain.inner = self.inner_jumps.join(chain.inner, List::of(id));
                chain.wrap += jump.fall_through;
            }
        }
    }

    /// Puts the chain that starts with `to` after the one that ends with `from`, if there are two such chains. Takes
    /// constant time, as only the blocks at the ends learn of their new chain.
    fn join_ends(&mut self, from: NodeIndex, to: NodeIndex) {
        let (front, back) = (self.blocks[from].chain, self.blocks[to].chain);
        if to == ENTRY || self.blocks[from].next.is_some() || self.blocks[to].previous.is_some() || front == back {
            return;
        }
        let run = self.connect(self.chains[front].run, self.chains[back].run);
        self.absorb(front, back, run);
        self.blocks[run.last].chain = front;
    }

    fn connect(&mut self, front: BlockRun, back: BlockRun) -> BlockRun {
        self.blocks[front.last].next = Some(back.first);
        self.blocks[back.first].previous = Some(front.last);
        BlockRun { first: front.first, last: back.last }
    }

    fn absorb(&mut self, kept: NodeIndex, gone: NodeIndex, run: BlockRun) {
        let other = self.chains[gone];
        self.chains[gone].blocks = 0;
        let chain = &mut self.chains[kept];
        chain.run = run;
        chain.blocks += other.blocks;
        chain.size += other.size;
        chain.count += other.count;
        chain.inner = self.inner_jumps.join(chain.inner, other.inner);
    }

    fn renumber(&mut self, chain: NodeIndex) {
        let (mut id, mut offset) = (Some(self.chains[chain].run.first), 0);
        while let Some(block) = id.map(|id| &mut self.blocks[id]) {
            (block.chain, block.start, block.end) = (chain, offset, offset + block.end - block.start);
            (id, offset) = (block.next, block.end);
        }
    }

    /// Makes the fall-throughs that the search passed over, heaviest first, and strings cold blocks together.
    fn join_leftovers(&mut self, edges: &[Edge]) {
        let is_open = |edge: &&Edge| self.blocks[edge.from].next.is_none() && self.blocks[edge.to].previous.is_none();
        let mut open: Vec<&Edge> = edges.iter().filter(is_open).collect();
        open.sort_unstable_by_key(|edge| (!edge.count, edge.to != edge.from + 1, edge.from, edge.to));
        for edge in open {
            let ran = |block: NodeIndex| self.chains[self.blocks[block].chain].count > 0.0;
            if ran(edge.from) == ran(edge.to) {
                self.join_ends(edge.from, edge.to);
            }
        }
    }

    fn into_order(self) -> Vec<NodeIndex> {
        let mut chains: Vec<&Chain> = self.chains.iter().filter(|chain| chain.blocks > 0).collect();
        chains.sort_unstable_by_key(|chain| (!chain.is_entry(), !chain.density().to_bits(), chain.run.first));
        let mut order = Vec::with_capacity(self.blocks.len());
        order.extend(chains.into_iter().flat_map(|chain| self.walk(Some(chain.run.first), |block| block.next)));
        order
    }

    fn walk(&self, from: Option<NodeIndex>, step: Direction) -> impl Iterator<Item = NodeIndex> {
        std::iter::successors(from, move |&id| step(&self.blocks[id]))
    }

    fn shifts(&self, plan: Splice) -> Shifts {
        let (host, guest) = (self.chains[plan.host].size, self.chains[plan.guest].size);
        let front = plan.cut.map_or(host, |cut| self.blocks[cut].start);
        let (front_shift, back_shift, guest_shift) = match plan.arrangement {
            Arrangement::FrontGuestBack => (0, guest, front),
            Arrangement::BackFrontGuest => (host - front, -front, host),
            Arrangement::GuestBackFront => (guest + host - front, guest - front, 0),
        };
        Shifts { guest: plan.guest, cut_offset: front, front_shift, back_shift, guest_shift }
    }

    /// What the jumps between host and guest earn.
    fn earned_between(&self, shifts: &Shifts, between: &[&HotEdge]) -> f64 {
        let earned = |jump: &&HotEdge| {
            let (from, to) = (&self.blocks[jump.from], &self.blocks[jump.to]);
            self.weights.worth(jump, to.start + shifts.shift(to) - from.end - shifts.shift(from))
        };
        between.iter().map(earned).sum()
    }

    /// The host's own jumps side by side, since every cut looks at them all.
    fn inner_jumps_of(&self, host: &Chain) -> Vec<InnerJump<'a>> {
        let place = |id: u32| {
            let jump = &self.jumps[id as usize];
            let (from, to) = (&self.blocks[jump.from], &self.blocks[jump.to]);
            let distance = to.start - from.end;
            InnerJump { jump, starts: [from.start, to.start], distance, worth: self.weights.worth(jump, distance) }
        };
        self.inner_jumps.iter(host.inner).map(place).collect()
    }

    /// How much more the host's own jumps earn; usually less than nothing.
    fn change_within(&self, shifts: &Shifts, jumps: &[InnerJump]) -> f64 {
        self.visits_left.set(self.visits_left.get().saturating_sub(jumps.len()));
        let (mut change, stretch) = (0.0, shifts.back_shift - shifts.front_shift);
        for &InnerJump { jump, starts, distance, worth } in jumps {
            let [leaves_front, enters_front] = starts.map(|start| start < shifts.cut_offset);
            if leaves_front != enters_front {
                change += self.weights.worth(jump, distance + if leaves_front { stretch } else { -stretch }) - worth;
            }
        }
        change
    }

    /// The blocks of `host` before which a cut is worth trying.
    fn cuts(&self, host: NodeIndex, guest: &Chain, anchors: &[&HotEdge]) -> SmallVec<[NodeIndex; 32]> {
        let mut cuts = SmallVec::new();
        let mut add = |cut: NodeIndex| {
            if cut != self.chains[host].run.first && !cuts.contains(&cut) {
                cuts.push(cut);
            }
        };
        let seams = |from, step| {
            self.walk(from, step).take(MAX_SEAM_DISTANCE).filter(|&id| self.blocks[id].fall_in == 0.0).take(MAX_SEAMS)
        };
        for jump in anchors {
            let anchor = if self.blocks[jump.from].chain == host { jump.from } else { jump.to };
            if jump.to == guest.run.first {
                self.blocks[anchor].next.into_iter().for_each(&mut add);
            } else if jump.from == guest.run.last {
                add(anchor);
            }
            seams(Some(anchor), |block| block.previous).for_each(&mut add);
            seams(self.blocks[anchor].next, |block| block.next).for_each(&mut add);
        }
        cuts
    }

    /// Replaces `best` with any better plan that cuts `host_id`.
    fn try_cuts(
        &self,
        host_id: NodeIndex,
        guest_id: NodeIndex,
        between: &[&HotEdge],
        best: &mut (f64, Option<Splice>),
    ) {
        let (host, guest) = (&self.chains[host_id], &self.chains[guest_id]);
        if host.inner.len == 0 || self.visits_left.get() == 0 {
            return;
        }
        let arrangements: &[Arrangement] = match (host.is_entry(), guest.is_entry()) {
            (true, _) => &[Arrangement::FrontGuestBack],
            (_, true) => &[Arrangement::GuestBackFront],
            _ => &[Arrangement::FrontGuestBack, Arrangement::BackFrontGuest, Arrangement::GuestBackFront],
        };
        let inner_jumps = LazyCell::new(|| self.inner_jumps_of(host));
        for cut in self.cuts(host_id, guest, &between[..between.len().min(MAX_ANCHORS)]) {
            let least_loss = self.blocks[cut].fall_in * (1.0 - JUMP_WORTH);
            for &arrangement in arrangements {
                let plan = Splice { host: host_id, guest: guest_id, cut: Some(cut), arrangement };
                let shifts = self.shifts(plan);
                let earned = self.earned_between(&shifts, between);
                let regained = if arrangement == Arrangement::FrontGuestBack { 0.0 } else { host.wrap };
                if earned + regained - least_loss > best.0 {
                    let gain = earned + self.change_within(&shifts, &inner_jumps);
                    if gain > best.0 {
                        *best = (gain, Some(plan));
                    }
                }
            }
        }
    }

    /// Links the blocks of both chains in the planned order.
    fn rearrange(&mut self, plan: Splice) -> BlockRun {
        let (host, guest) = (self.chains[plan.host].run, self.chains[plan.guest].run);
        let Some(cut) = plan.cut else { return self.connect(host, guest) };
        let last = self.blocks[cut].previous.take().expect("no cut is before a chain's first block");
        (self.blocks[last].next, self.blocks[cut].fall_in) = (None, 0.0);
        let (front, back) = (BlockRun { last, ..host }, BlockRun { first: cut, ..host });
        let [first, second, third] = match plan.arrangement {
            Arrangement::FrontGuestBack => [front, guest, back],
            Arrangement::BackFrontGuest => [back, front, guest],
            Arrangement::GuestBackFront => [guest, back, front],
        };
        let run = self.connect(first, second);
        self.connect(run, third)
    }

    /// Brings `fall_in` and `wrap` up to date after a merge. `changed` has the jumps that may have become adjacent.
    fn note_fall_throughs(&mut self, chain: NodeIndex, changed: List) {
        let run = self.chains[chain].run;
        let mut wrap = 0.0;
        for jump in self.inner_jumps.iter(changed).map(|id| &self.jumps[id as usize]) {
            let to = &mut self.blocks[jump.to];
            if to.previous == Some(jump.from) {
                to.fall_in = to.fall_in.max(jump.fall_through);
            } else if (jump.from, jump.to) == (run.last, run.first) {
                wrap += jump.fall_through;
            }
        }
        self.chains[chain].wrap = wrap;
    }
}

impl Chains for BlockLayout<'_> {
    type Plan = Splice;

    fn estimate(&self, _: ChainPair, arcs: impl Arcs) -> f64 {
        arcs.map(|id| self.jumps[id as usize].fall_through).sum()
    }

    fn plan(&self, [a, b]: ChainPair, arcs: impl Arcs) -> Option<(f64, Splice)> {
        let (one, other) = (&self.chains[a], &self.chains[b]);
        let ratio = one.density() / other.density();
        if one.blocks + other.blocks > MAX_CHAIN_BLOCKS || ratio.max(1.0 / ratio) > MAX_DENSITY_RATIO {
            return None;
        }
        let mut between: SmallVec<[&HotEdge; 16]> = arcs.map(|id| &self.jumps[id as usize]).collect();
        if between.len() > MAX_ANCHORS {
            between.select_nth_unstable_by_key(MAX_ANCHORS, |jump| (!jump.count.to_bits(), jump.from, jump.to));
        }
        // The first of equal plans wins, which keeps the original order where the score does not care.
        let pairs = if one.run.first < other.run.first { [(a, b), (b, a)] } else { [(b, a), (a, b)] };
        let mut best = (MIN_GAIN, None);
        for (host, guest) in pairs.into_iter().filter(|&(_, guest)| !self.chains[guest].is_entry()) {
            let plan = Splice { host, guest, cut: None, arrangement: Arrangement::FrontGuestBack };
            let gain = self.earned_between(&self.shifts(plan), &between);
            if gain > best.0 {
                best = (gain, Some(plan));
            }
        }
        for (host, guest) in pairs {
            self.try_cuts(host, guest, &between, &mut best);
        }
        Some((best.0, best.1?))
    }

    fn merge(&mut self, plan: Splice, kept: NodeIndex, arcs: impl Arcs, neighbours: u32) -> bool {
        let run = self.rearrange(plan);
        self.absorb(kept, if kept == plan.host { plan.guest } else { plan.host }, run);
        self.renumber(kept);
        let between = arcs.fold(List::EMPTY, |list, id| self.inner_jumps.join(list, List::of(id)));
        let inner = self.inner_jumps.join(self.chains[kept].inner, between);
        self.chains[kept].inner = inner;
        self.note_fall_throughs(kept, if plan.cut.is_some() { inner } else { between });
        neighbours <= MAX_REFRESHED_LINKS
    }
}
