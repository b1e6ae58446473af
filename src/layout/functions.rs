//! Orders functions by cache-directed sort (CDSort).
//!
//! Two things make a function order good: calls are short, and hot bytes share their pages with other hot bytes. A
//! merge of two chains gains by the first and usually loses by the second, since it dilutes the denser chain. The net
//! gain is taken per byte of the smaller chain, so small functions get the places next to their callers.

use oxc_index::IndexVec;

use super::greedy::{self, Arcs, ChainPair, Chains, MIN_GAIN};
use super::lists::{List, Lists};
use super::model::{Call, NodeIndex, Nodes};

/// The cache that the model assumes: this many pages of this size.
const CACHE_PAGES: i32 = 16;
const PAGE_BYTES: f64 = 2048.0;
/// The worth of an avoided miss against that of shorter calls.
const MISS_WEIGHT: f64 = 0.25;
/// Longer chains gain nothing measurable, and this bounds the cost of a merge.
const MAX_CHAIN_FUNCTIONS: u32 = 128;
/// A chain with more links than this has them estimated again only once it has grown by this factor.
const MAX_REFRESHED_LINKS: u32 = 16;
const REFRESHING_GROWTH: f64 = 1.5;

/// Returns the functions in their new order. Those that never ran come last, in their original order.
///
/// # Panics
/// If a call names a function that is not in `nodes`.
pub fn order_functions(nodes: &Nodes, calls: &[Call]) -> Vec<NodeIndex> {
    let calls: Vec<Call> = calls.iter().filter(|call| call.count > 0 && call.from != call.to).copied().collect();
    let mut layout = CallLayout::new(nodes, &calls);
    greedy::merge_all(&mut layout, nodes.len(), calls.iter().map(|call| [call.from, call.to]).collect());

    let mut chains: Vec<&Cluster> = layout.chains.iter().filter(|chain| chain.functions.len > 0).collect();
    chains.sort_unstable_by_key(|chain| (!(chain.count / chain.size).to_bits(), chain.functions.first));
    chains.iter().flat_map(|chain| layout.members.iter(chain.functions)).map(|id| NodeIndex::new(id as usize)).collect()
}

/// A chain of functions.
#[derive(Clone, Copy)]
struct Cluster {
    /// Empty once the chain is part of another.
    functions: List,
    size: f64,
    count: f64,
    misses: f64,
    /// Its size when its links were last estimated.
    estimated_size: f64,
}

#[derive(Clone, Copy)]
struct InCluster {
    chain: NodeIndex,
    offset: f64,
}

struct CallLayout<'a> {
    calls: &'a [Call],
    places: IndexVec<NodeIndex, InCluster>,
    chains: IndexVec<NodeIndex, Cluster>,
    members: Lists,
    total_count: f64,
    /// The closeness of two functions in different chains, which may end up anywhere in the executed code.
    closeness_apart: f64,
}

/// Distance to the power of -1/4. Square roots are quicker than `powf`, and round alike on every machine.
fn closeness(distance: f64) -> f64 {
    1.0 / distance.abs().max(0.1).sqrt().sqrt()
}

impl<'a> CallLayout<'a> {
    fn new(nodes: &Nodes, calls: &'a [Call]) -> CallLayout<'a> {
        let mut flows: IndexVec<NodeIndex, _> = vec![(0.0, 0.0); nodes.len()].into();
        for call in calls {
            flows[call.to].0 += call.count as f64;
            flows[call.from].1 += call.count as f64;
        }
        let (mut total_count, mut executed_size) = (0.0, 0.0);
        let mut chains = IndexVec::with_capacity(nodes.len());
        for ((id, node), (called, calling)) in (0..).zip(nodes).zip(flows) {
            let (size, entries) = (node.bytes() as f64, (node.count as f64).max(called));
            // Each return from a callee fetches the function again.
            let count = entries.max(calling);
            total_count += entries;
            executed_size += if count > 0.0 { size } else { 0.0 };
            chains.push(Cluster { functions: List::of(id), size, count, misses: 0.0, estimated_size: size });
        }
        let mut layout = CallLayout {
            calls,
            places: nodes.indices().map(|chain| InCluster { chain, offset: 0.0 }).collect(),
            chains,
            members: Lists::new(nodes.len()),
            total_count,
            closeness_apart: closeness(executed_size),
        };
        for id in nodes.indices() {
            layout.chains[id].misses = layout.misses(layout.chains[id].count, layout.chains[id].size);
        }
        layout
    }

    /// How many of `count` visits to code of this size find that its page has left the cache.
    fn misses(&self, count: f64, size: f64) -> f64 {
        let share_of_visits = PAGE_BYTES * count / (size * self.total_count);
        count * (1.0 - share_of_visits).max(0.0).powi(CACHE_PAGES)
    }
}

impl Chains for CallLayout<'_> {
    /// The two chains, in their new order.
    type Plan = ChainPair;

    fn estimate(&self, pair: ChainPair, arcs: impl Arcs) -> f64 {
        self.plan(pair, arcs).map_or(0.0, |(gain, _)| gain)
    }

    fn plan(&self, [a, b]: ChainPair, arcs: impl Arcs) -> Option<(f64, ChainPair)> {
        let (one, other) = (&self.chains[a], &self.chains[b]);
        if one.functions.len + other.functions.len > MAX_CHAIN_FUNCTIONS {
            return None;
        }
        let (mut a_first, mut b_first) = (0.0, 0.0);
        for call in arcs.map(|id| &self.calls[id as usize]) {
            let (caller, callee) = (self.places[call.from], self.places[call.to]);
            let site = caller.offset + f64::from(call.offset);
            let (in_a, in_b) = if caller.chain == a { (site, callee.offset) } else { (callee.offset, site) };
            a_first += call.count as f64 * (closeness(one.size + in_b - in_a) - self.closeness_apart);
            b_first += call.count as f64 * (closeness(other.size + in_a - in_b) - self.closeness_apart);
        }
        let avoided = one.misses + other.misses - self.misses(one.count + other.count, one.size + other.size);
        let gain = (a_first.max(b_first) + MISS_WEIGHT * avoided) / one.size.min(other.size);
        let a_leads = a_first > b_first || (a_first == b_first && one.functions.first < other.functions.first);
        (gain > MIN_GAIN).then_some((gain, if a_leads { [a, b] } else { [b, a] }))
    }

    fn merge(&mut self, pair: ChainPair, kept: NodeIndex, _: impl Arcs, neighbours: u32) -> bool {
        let [front, back] = pair.map(|id| self.chains[id]);
        for (chain, shift) in [(front, 0.0), (back, front.size)] {
            for function in self.members.iter(chain.functions) {
                let place = &mut self.places.raw[function as usize];
                *place = InCluster { chain: kept, offset: place.offset + shift };
            }
        }
        let (size, count) = (front.size + back.size, front.count + back.count);
        for id in pair {
            self.chains[id].functions = List::EMPTY;
        }
        let functions = self.members.join(front.functions, back.functions);
        // Gains depend on density, so all have changed, though little if a small chain joins a large one.
        let last = self.chains[kept].estimated_size;
        let refreshes = neighbours <= MAX_REFRESHED_LINKS || size >= last * REFRESHING_GROWTH;
        let estimated_size = if refreshes { size } else { last };
        self.chains[kept] = Cluster { functions, size, count, misses: self.misses(count, size), estimated_size };
        refreshes
    }
}
