//! Orders the blocks of one function for the Ext-TSP score.
//!
//! Joining chains end to end is not enough. The arm of an `if` belongs in the middle of the chain that skips it, and a
//! loop should be rotated so that its exit falls through. So a merge may cut one chain, the *host*, into a front and
//! a back, and arrange the two pieces and the *guest* in one of three ways.
//!
//! Trying every cut costs the square of the host's length. Only a few can win: those that let an edge between host and
//! guest fall through, and the *seams* (places that nothing falls through) nearest to such an edge. Most of these are
//! ruled out by the fall-through that they would break, before the host's own edges are looked at.

use std::cell::Cell;

use smallvec::SmallVec;

use super::greedy::{self, Arcs, Chains, MIN_GAIN};
use super::lists::{List, Lists, NONE};
use super::score::{Jump, Sole};
use super::{Edge, Node, Weights};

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
pub fn order_blocks(nodes: &[Node], edges: &[Edge], weights: &Weights) -> Vec<u32> {
    if nodes.len() <= 2 {
        return (0..nodes.len() as u32).collect();
    }
    let jumps = weights.jumps(nodes.len(), edges);
    let mut layout = Layout::new(nodes, &jumps, weights);
    layout.join_straight_runs();
    let arcs = jumps.iter().map(|jump| [layout.block(jump.from).chain, layout.block(jump.to).chain]).collect();
    greedy::merge_all(&mut layout, nodes.len(), arcs);
    layout.join_leftovers(edges);
    layout.into_order()
}

struct Block {
    chain: u32,
    previous: u32,
    next: u32,
    /// Offsets within the chain.
    start: i64,
    end: i64,
    /// What the edge from `previous` earns; zero at a seam.
    fall_in: f64,
}

/// Blocks from `first` to `last`, along their `next` fields.
#[derive(Clone, Copy)]
struct Run {
    first: u32,
    last: u32,
}

#[derive(Clone, Copy)]
struct Chain {
    run: Run,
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
        self.run.first == 0
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    FrontGuestBack,
    BackFrontGuest,
    GuestBackFront,
}

#[derive(Clone, Copy)]
struct Plan {
    host: u32,
    guest: u32,
    /// The first block of the host's back, or `NONE` to leave the host whole.
    cut: u32,
    shape: Shape,
}

/// Where a plan puts the blocks of both chains.
struct Placement {
    guest: u32,
    cut_offset: i64,
    front_shift: i64,
    back_shift: i64,
    guest_shift: i64,
}

impl Placement {
    fn shift(&self, block: &Block) -> i64 {
        let in_host = if block.start < self.cut_offset { self.front_shift } else { self.back_shift };
        if block.chain == self.guest { self.guest_shift } else { in_host }
    }
}

struct Layout<'a> {
    weights: &'a Weights,
    jumps: &'a [Jump],
    blocks: Vec<Block>,
    chains: Vec<Chain>,
    inner_jumps: Lists,
    visits_left: Cell<usize>,
}

impl<'a> Layout<'a> {
    fn new(nodes: &[Node], jumps: &'a [Jump], weights: &'a Weights) -> Layout<'a> {
        let block = |(id, node): (u32, &Node)| Block {
            chain: id,
            previous: NONE,
            next: NONE,
            start: 0,
            end: node.bytes(),
            fall_in: 0.0,
        };
        let chain = |(id, node): (u32, &Node)| Chain {
            run: Run { first: id, last: id },
            blocks: 1,
            size: node.bytes(),
            count: node.count.max(u64::from(id == 0)) as f64,
            inner: List::EMPTY,
            wrap: 0.0,
        };
        let mut chains: Vec<Chain> = (0..).zip(nodes).map(chain).collect();
        // A sampled profile may count an edge more often than its ends.
        for jump in jumps {
            for end in [jump.from, jump.to] {
                chains[end as usize].count = chains[end as usize].count.max(jump.count);
            }
        }
        let blocks = (0..).zip(nodes).map(block).collect();
        let visits_left = Cell::new(weights.effort * jumps.len());
        Layout { weights, jumps, blocks, chains, inner_jumps: Lists::new(jumps.len()), visits_left }
    }

    fn block(&self, id: u32) -> &Block {
        &self.blocks[id as usize]
    }

    fn chain(&self, id: u32) -> &Chain {
        &self.chains[id as usize]
    }

    /// Joins each block to its only successor if it is that block's only predecessor. Nothing competes for these
    /// fall-throughs, and they are about half of all merges.
    fn join_straight_runs(&mut self) {
        let mut neighbours = vec![(Sole::NOBODY, Sole::NOBODY); self.blocks.len()];
        for jump in self.jumps {
            neighbours[jump.from as usize].1.add(jump.to);
            neighbours[jump.to as usize].0.add(jump.from);
        }
        for jump in self.jumps {
            if neighbours[jump.from as usize].1.is(jump.to) && neighbours[jump.to as usize].0.is(jump.from) {
                self.join_ends(jump.from, jump.to);
            }
        }
        for id in 0..self.chains.len() as u32 {
            if self.chain(id).blocks > 1 {
                self.renumber(id);
            }
        }
        for (id, jump) in (0..).zip(self.jumps) {
            let (from, to) = (self.block(jump.from), self.block(jump.to));
            if from.next == jump.to {
                self.blocks[jump.to as usize].fall_in += jump.fall_through;
            } else if from.chain == to.chain {
                let chain = &mut self.chains[self.blocks[jump.to as usize].chain as usize];
                chain.inner = self.inner_jumps.join(chain.inner, List::of(id));
                chain.wrap += jump.fall_through;
            }
        }
    }

    /// Puts the chain that starts with `to` after the one that ends with `from`, if there are two such chains. Takes
    /// constant time, as only the blocks at the ends learn of their new chain.
    fn join_ends(&mut self, from: u32, to: u32) {
        let (front, back) = (self.block(from).chain, self.block(to).chain);
        if to == 0 || self.block(from).next != NONE || self.block(to).previous != NONE || front == back {
            return;
        }
        let run = self.connect(self.chain(front).run, self.chain(back).run);
        self.absorb(front, back, run);
        self.blocks[run.last as usize].chain = front;
    }

    fn connect(&mut self, front: Run, back: Run) -> Run {
        self.blocks[front.last as usize].next = back.first;
        self.blocks[back.first as usize].previous = front.last;
        Run { first: front.first, last: back.last }
    }

    fn absorb(&mut self, kept: u32, gone: u32, run: Run) {
        let other = *self.chain(gone);
        self.chains[gone as usize].blocks = 0;
        let chain = &mut self.chains[kept as usize];
        chain.run = run;
        chain.blocks += other.blocks;
        chain.size += other.size;
        chain.count += other.count;
        chain.inner = self.inner_jumps.join(chain.inner, other.inner);
    }

    fn renumber(&mut self, chain: u32) {
        let (mut id, mut offset) = (self.chain(chain).run.first, 0);
        while let Some(block) = self.blocks.get_mut(id as usize) {
            (block.chain, block.start, block.end) = (chain, offset, offset + block.end - block.start);
            (id, offset) = (block.next, block.end);
        }
    }

    /// Makes the fall-throughs that the search passed over, heaviest first, and strings cold blocks together.
    fn join_leftovers(&mut self, edges: &[Edge]) {
        let is_open = |edge: &&Edge| self.block(edge.from).next == NONE && self.block(edge.to).previous == NONE;
        let mut open: Vec<&Edge> = edges.iter().filter(is_open).collect();
        open.sort_unstable_by_key(|edge| (!edge.count, edge.to != edge.from + 1, edge.from, edge.to));
        for edge in open {
            let ran = |block: u32| self.chain(self.block(block).chain).count > 0.0;
            if ran(edge.from) == ran(edge.to) {
                self.join_ends(edge.from, edge.to);
            }
        }
    }

    fn into_order(self) -> Vec<u32> {
        let mut chains: Vec<&Chain> = self.chains.iter().filter(|chain| chain.blocks > 0).collect();
        chains.sort_unstable_by_key(|chain| (!chain.is_entry(), !chain.density().to_bits(), chain.run.first));
        let mut order = Vec::with_capacity(self.blocks.len());
        for chain in chains {
            order.extend(self.walk(chain.run.first, |block| block.next));
        }
        order
    }

    fn walk(&self, from: u32, step: impl Fn(&Block) -> u32) -> impl Iterator<Item = u32> {
        let present = |id: u32| (id != NONE).then_some(id);
        std::iter::successors(present(from), move |&id| present(step(self.block(id))))
    }

    fn placement(&self, plan: Plan) -> Placement {
        let (host, guest) = (self.chain(plan.host).size, self.chain(plan.guest).size);
        let front = if plan.cut == NONE { host } else { self.block(plan.cut).start };
        let (front_shift, back_shift, guest_shift) = match plan.shape {
            Shape::FrontGuestBack => (0, guest, front),
            Shape::BackFrontGuest => (host - front, -front, host),
            Shape::GuestBackFront => (guest + host - front, guest - front, 0),
        };
        Placement { guest: plan.guest, cut_offset: front, front_shift, back_shift, guest_shift }
    }

    /// What the jumps between host and guest earn.
    fn earned_between(&self, placement: &Placement, between: &[&Jump]) -> f64 {
        let earned = |jump: &&Jump| {
            let (from, to) = (self.block(jump.from), self.block(jump.to));
            self.weights.worth(jump, to.start + placement.shift(to) - from.end - placement.shift(from))
        };
        between.iter().map(earned).sum()
    }

    /// How much more the host's own jumps earn; usually less than nothing.
    fn change_within(&self, placement: &Placement, host: &Chain) -> f64 {
        self.visits_left.set(self.visits_left.get().saturating_sub(host.inner.len as usize));
        let mut change = 0.0;
        for jump in self.inner_jumps.iter(host.inner).map(|id| &self.jumps[id as usize]) {
            let (from, to) = (self.block(jump.from), self.block(jump.to));
            if (from.start < placement.cut_offset) != (to.start < placement.cut_offset) {
                let distance = to.start - from.end;
                let stretch = placement.shift(to) - placement.shift(from);
                change += self.weights.worth(jump, distance + stretch) - self.weights.worth(jump, distance);
            }
        }
        change
    }

    /// The blocks of `host` before which a cut is worth trying.
    fn cuts(&self, host: u32, guest: &Chain, anchors: &[&Jump]) -> SmallVec<[u32; 32]> {
        let mut cuts = SmallVec::new();
        let mut add = |cut: u32| {
            if cut != NONE && cut != self.chain(host).run.first && !cuts.contains(&cut) {
                cuts.push(cut);
            }
        };
        let seams = |from: u32, step: fn(&Block) -> u32| {
            self.walk(from, step).take(MAX_SEAM_DISTANCE).filter(|&id| self.block(id).fall_in == 0.0).take(MAX_SEAMS)
        };
        for jump in anchors {
            let anchor = if self.block(jump.from).chain == host { jump.from } else { jump.to };
            if jump.to == guest.run.first {
                add(self.block(anchor).next);
            } else if jump.from == guest.run.last {
                add(anchor);
            }
            seams(anchor, |block| block.previous).for_each(&mut add);
            seams(self.block(anchor).next, |block| block.next).for_each(&mut add);
        }
        cuts
    }

    /// Replaces `best` with any better plan that cuts `host_id`.
    fn try_cuts(&self, host_id: u32, guest_id: u32, between: &[&Jump], best: &mut (f64, Option<Plan>)) {
        let (host, guest) = (self.chain(host_id), self.chain(guest_id));
        if host.inner.len == 0 || self.visits_left.get() == 0 {
            return;
        }
        let shapes: &[Shape] = match (host.is_entry(), guest.is_entry()) {
            (true, _) => &[Shape::FrontGuestBack],
            (_, true) => &[Shape::GuestBackFront],
            _ => &[Shape::FrontGuestBack, Shape::BackFrontGuest, Shape::GuestBackFront],
        };
        let lost_share = 1.0 - self.weights.forward.max(self.weights.backward) / self.weights.conditional_fall_through;
        for cut in self.cuts(host_id, guest, &between[..between.len().min(MAX_ANCHORS)]) {
            let least_loss = self.block(cut).fall_in * lost_share;
            for &shape in shapes {
                let plan = Plan { host: host_id, guest: guest_id, cut, shape };
                let placement = self.placement(plan);
                let earned = self.earned_between(&placement, between);
                let regained = if shape == Shape::FrontGuestBack { 0.0 } else { host.wrap };
                if earned + regained - least_loss > best.0 {
                    let gain = earned + self.change_within(&placement, host);
                    if gain > best.0 {
                        *best = (gain, Some(plan));
                    }
                }
            }
        }
    }

    /// Links the blocks of both chains in the planned order.
    fn rearrange(&mut self, plan: Plan) -> Run {
        let (host, guest) = (self.chain(plan.host).run, self.chain(plan.guest).run);
        if plan.cut == NONE {
            return self.connect(host, guest);
        }
        let front = Run { first: host.first, last: self.block(plan.cut).previous };
        let back = Run { first: plan.cut, last: host.last };
        self.blocks[front.last as usize].next = NONE;
        self.blocks[back.first as usize].previous = NONE;
        let [first, second, third] = match plan.shape {
            Shape::FrontGuestBack => [front, guest, back],
            Shape::BackFrontGuest => [back, front, guest],
            Shape::GuestBackFront => [guest, back, front],
        };
        let run = self.connect(first, second);
        self.connect(run, third)
    }

    /// Brings `fall_in` and `wrap` up to date after a merge. `changed` has the jumps that may have become adjacent.
    fn note_fall_throughs(&mut self, chain: u32, changed: List) {
        let run = self.chain(chain).run;
        let mut wrap = 0.0;
        for jump in self.inner_jumps.iter(changed).map(|id| &self.jumps[id as usize]) {
            let to = &mut self.blocks[jump.to as usize];
            if to.previous == jump.from {
                to.fall_in = to.fall_in.max(jump.fall_through);
            } else if (jump.from, jump.to) == (run.last, run.first) {
                wrap += jump.fall_through;
            }
        }
        self.chains[chain as usize].wrap = wrap;
    }
}

impl Chains for Layout<'_> {
    type Plan = Plan;

    fn estimate(&self, _: [u32; 2], arcs: impl Arcs) -> f64 {
        arcs.map(|id| self.jumps[id as usize].fall_through).sum()
    }

    fn plan(&self, [a, b]: [u32; 2], arcs: impl Arcs) -> Option<(f64, Plan)> {
        let (one, other) = (self.chain(a), self.chain(b));
        let ratio = one.density() / other.density();
        if one.blocks + other.blocks > MAX_CHAIN_BLOCKS || ratio.max(1.0 / ratio) > self.weights.max_density_ratio {
            return None;
        }
        let mut between: SmallVec<[&Jump; 16]> = arcs.map(|id| &self.jumps[id as usize]).collect();
        if between.len() > MAX_ANCHORS {
            between.select_nth_unstable_by_key(MAX_ANCHORS, |jump| (!jump.count.to_bits(), jump.from, jump.to));
        }
        // The first of equal plans wins, which keeps the original order where the score does not care.
        let pairs = if one.run.first < other.run.first { [(a, b), (b, a)] } else { [(b, a), (a, b)] };
        let mut best = (MIN_GAIN, None);
        for (host, guest) in pairs.into_iter().filter(|&(_, guest)| !self.chain(guest).is_entry()) {
            let plan = Plan { host, guest, cut: NONE, shape: Shape::FrontGuestBack };
            let gain = self.earned_between(&self.placement(plan), &between);
            if gain > best.0 {
                best = (gain, Some(plan));
            }
        }
        for (host, guest) in pairs {
            self.try_cuts(host, guest, &between, &mut best);
        }
        Some((best.0, best.1?))
    }

    fn merge(&mut self, plan: Plan, kept: u32, arcs: impl Arcs, neighbours: u32) -> bool {
        let run = self.rearrange(plan);
        self.absorb(kept, if kept == plan.host { plan.guest } else { plan.host }, run);
        self.renumber(kept);
        let between = arcs.fold(List::EMPTY, |list, id| self.inner_jumps.join(list, List::of(id)));
        let inner = self.inner_jumps.join(self.chain(kept).inner, between);
        self.chains[kept as usize].inner = inner;
        let was_cut = plan.cut != NONE;
        if was_cut {
            self.blocks[plan.cut as usize].fall_in = 0.0;
        }
        self.note_fall_throughs(kept, if was_cut { inner } else { between });
        neighbours <= MAX_REFRESHED_LINKS
    }
}
