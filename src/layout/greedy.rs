//! Merges connected chains, best gain first, in near-linear time.
//!
//! A merge changes the gain of every link that touches the merged chain. Scoring them all again is quadratic around a
//! node with many neighbours, such as `malloc` or an interpreter's dispatch block. But gains mostly fall as chains
//! grow, so an old figure is a fair upper bound: a link is scored when it reaches the top of the queue, and goes back
//! if it no longer belongs there. Gains rise mainly when two links fuse into one, and those are queued afresh.

use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;

use oxc_index::{IndexVec, index_vec};
use rustc_hash::FxHashMap;

use super::lists::{List, Lists};
use super::model::NodeIndex;

/// How often a link may go back into the queue before any positive gain is accepted. Without a bound, each merge at a
/// hub would send all of its other links round again.
const MAX_REQUEUES: u8 = 16;

/// Smaller gains are rounding errors.
pub const MIN_GAIN: f64 = 1e-8;

pub type ChainPair = [NodeIndex; 2];

/// The arcs between two chains, as indices into the problem's own table.
pub trait Arcs: Iterator<Item = u32> + Clone {}
impl<T: Iterator<Item = u32> + Clone> Arcs for T {}

/// A layout problem: chains, named by one of their nodes, and what merging them gains.
pub trait Chains {
    /// How to put two chains together.
    type Plan;

    /// A quick guess at the gain of `plan` that errs on the high side.
    fn estimate(&self, pair: ChainPair, arcs: impl Arcs) -> f64;

    /// The best way to merge the pair and its gain, if there is one above [`MIN_GAIN`].
    fn plan(&self, pair: ChainPair, arcs: impl Arcs) -> Option<(f64, Self::Plan)>;

    /// Carries out `plan`, calling the result `kept`. Returns whether merging with its `neighbours` (an upper bound
    /// on their number) may now gain more than before, by enough to be worth estimating them all again.
    fn merge(&mut self, plan: Self::Plan, kept: NodeIndex, arcs: impl Arcs, neighbours: u32) -> bool;
}

/// A link: everything that connects two chains. It has no arcs once it is merged or fused into another.
struct Connection {
    pair: ChainPair,
    arcs: List,
    /// The one entry of the queue that is current for this link, or zero.
    priority: u64,
    requeued: u8,
}

struct ChainGraph {
    links: Vec<Connection>,
    link_between: FxHashMap<ChainPair, u32>,
    arcs: Lists,
    /// End `side` of link `n` is item `2 * n + side`.
    ends: Lists,
    ends_at: IndexVec<NodeIndex, List>,
    queue: BinaryHeap<u64>,
}

/// Merges until nothing gains. `arcs` gives, for each arc in turn, the two chains that it connects.
pub fn merge_all(chains: &mut impl Chains, nodes: usize, arcs: Vec<ChainPair>) {
    let mut graph = ChainGraph::new(nodes, arcs);
    for link in 0..graph.links.len() as u32 {
        graph.estimate(chains, link);
    }
    while let Some(top) = graph.queue.pop() {
        let id = !(top as u32);
        let link = &mut graph.links[id as usize];
        if link.priority != top {
            continue;
        }
        link.priority = 0;
        let Some((gain, plan)) = chains.plan(link.pair, graph.arcs.iter(link.arcs)) else { continue };
        if link.requeued < MAX_REQUEUES && graph.queue.peek().is_some_and(|&rival| rival > priority(gain, id)) {
            link.requeued += 1;
            graph.enqueue(id, gain);
        } else {
            graph.contract(chains, id, plan);
        }
    }
}

/// Orders by gain, then by lowest link. Positive floats order as their bits do.
fn priority(gain: f64, link: u32) -> u64 {
    u64::from((gain as f32).to_bits()) << 32 | u64::from(!link)
}

fn sorted([a, b]: ChainPair) -> ChainPair {
    [a.min(b), a.max(b)]
}

impl ChainGraph {
    fn new(nodes: usize, arcs: Vec<ChainPair>) -> ChainGraph {
        let connecting = arcs.iter().filter(|[a, b]| a != b).count();
        let mut graph = ChainGraph {
            links: Vec::with_capacity(connecting),
            link_between: FxHashMap::with_capacity_and_hasher(connecting, Default::default()),
            arcs: Lists::new(arcs.len()),
            ends: Lists::new(2 * connecting),
            ends_at: index_vec![List::EMPTY; nodes],
            queue: BinaryHeap::with_capacity(connecting),
        };
        for (arc, pair) in (0..).zip(arcs).filter(|(_, [a, b])| a != b) {
            let fresh = graph.links.len() as u32;
            let id = *graph.link_between.entry(sorted(pair)).or_insert(fresh);
            if id == fresh {
                graph.links.push(Connection { pair, arcs: List::EMPTY, priority: 0, requeued: 0 });
                graph.attach(2 * id, pair[0]);
                graph.attach(2 * id + 1, pair[1]);
            }
            let link = &mut graph.links[id as usize];
            link.arcs = graph.arcs.join(link.arcs, List::of(arc));
        }
        graph
    }

    fn attach(&mut self, end: u32, chain: NodeIndex) {
        self.ends_at[chain] = self.ends.join(self.ends_at[chain], List::of(end));
    }

    fn enqueue(&mut self, id: u32, gain: f64) {
        let link = &mut self.links[id as usize];
        if gain > MIN_GAIN && priority(gain, id) > link.priority {
            link.priority = priority(gain, id);
            self.queue.push(link.priority);
        }
    }

    fn estimate(&mut self, chains: &impl Chains, id: u32) {
        let link = &self.links[id as usize];
        self.enqueue(id, chains.estimate(link.pair, self.arcs.iter(link.arcs)));
    }

    /// Takes a link out of the graph and returns its arcs.
    fn retire(&mut self, id: u32) -> List {
        let link = &mut self.links[id as usize];
        link.priority = 0;
        std::mem::replace(&mut link.arcs, List::EMPTY)
    }

    /// Calls `visit` with each end in `ends` whose link is still in the graph. It may move that end to another list.
    fn for_live_ends(&mut self, ends: List, mut visit: impl FnMut(&mut ChainGraph, u32)) {
        let mut next = ends.first;
        for _ in 0..ends.len {
            let end = next;
            next = self.ends.next(end);
            if self.links[end as usize / 2].arcs.len > 0 {
                visit(self, end);
            }
        }
    }

    /// Merges the chains of a link. The one with fewer links hands them over, so no link moves often.
    fn contract<C: Chains>(&mut self, chains: &mut C, id: u32, plan: C::Plan) {
        let [a, b] = self.links[id as usize].pair;
        let degree = |chain: NodeIndex| self.ends_at[chain].len;
        let (kept, gone) = if degree(a) >= degree(b) { (a, b) } else { (b, a) };
        let neighbours = degree(a) + degree(b);
        let arcs = self.retire(id);
        self.link_between.remove(&sorted([a, b]));
        let refresh = chains.merge(plan, kept, self.arcs.iter(arcs), neighbours);

        self.for_live_ends(self.ends_at[gone], |graph, end| {
            if let Some(fused) = graph.hand_over(end, kept).filter(|_| !refresh) {
                graph.estimate(chains, fused);
            }
        });
        if refresh {
            let ends = std::mem::replace(&mut self.ends_at[kept], List::EMPTY);
            self.for_live_ends(ends, |graph, end| {
                graph.attach(end, kept);
                graph.estimate(chains, end / 2);
            });
        }
    }

    /// Moves one end of a link to `chain`. If that chain has a link to the same neighbour, fuses them and returns it.
    fn hand_over(&mut self, end: u32, chain: NodeIndex) -> Option<u32> {
        let pair = &mut self.links[end as usize / 2].pair;
        self.link_between.remove(&sorted(*pair));
        pair[end as usize % 2] = chain;
        match self.link_between.entry(sorted(*pair)) {
            Entry::Vacant(entry) => {
                entry.insert(end / 2);
                self.attach(end, chain);
                None
            }
            Entry::Occupied(entry) => {
                let id = *entry.get();
                let arcs = self.retire(end / 2);
                let twin = &mut self.links[id as usize];
                twin.arcs = self.arcs.join(twin.arcs, arcs);
                twin.requeued = 0;
                Some(id)
            }
        }
    }
}
