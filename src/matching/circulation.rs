//! Minimum-cost circulation: the flow that is conserved at every node and strays least from what was observed.
//!
//! Every arc starts at its target, which costs nothing but leaves some nodes with too much and others with too
//! little. Each surplus is then sent along the cheapest path to the nearest shortage. Observations are mostly
//! consistent, so that path is short; the search stops at the first shortage and updates only the potentials that it
//! has seen, which makes the whole near-linear in practice where a search from a global source would be quadratic.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::graph::Groups;

/// The arcs that a search may scan for each arc of the network before the rest is left unbalanced.
const WORK_PER_ARC: usize = 400;

/// What each unit costs by which a flow strays from its target: the first price within `slack` of it, the second
/// beyond. The second is never lower, and a dearer second step is what spreads a correction over parallel paths.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArcCost {
    pub target: i64,
    pub slack: i64,
    pub raise: [i32; 2],
    pub lower: [i32; 2],
}

impl ArcCost {
    /// The price of the next unit in one direction, and for how many units it holds.
    fn step(&self, flow: i64, is_raise: bool) -> (i64, i64) {
        let (low, high) = ((self.target - self.slack).max(0), self.target + self.slack);
        let (price, limit) = match is_raise {
            true if flow < low => (-self.lower[1], low),
            true if flow < self.target => (-self.lower[0], self.target),
            true if flow < high => (self.raise[0], high),
            true => (self.raise[1], i64::MAX),
            false if flow > high => (-self.raise[1], high),
            false if flow > self.target => (-self.raise[0], self.target),
            false if flow > low => (self.lower[0], low),
            false => (self.lower[1], 0),
        };
        (price.into(), (limit - flow).abs())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PricedArc {
    pub from: u32,
    pub to: u32,
    pub cost: ArcCost,
}

/// The flow on each arc. The sum of all targets must fit in 62 bits.
pub fn circulate(nodes: usize, arcs: &[PricedArc]) -> Vec<i64> {
    let mut network = Network::new(nodes, arcs);
    for node in 0..nodes as u32 {
        while network.nodes[node as usize].surplus > 0 && network.work_left > 0 {
            match network.nearest_shortage(node) {
                Some(shortage) => network.send(node, shortage),
                None => break,
            }
        }
    }
    network.flows
}

#[derive(Clone, Copy, Default)]
struct Vertex {
    surplus: i64,
    potential: i64,
    distance: i64,
    /// The search that `distance` and `reached_by` belong to.
    search: u32,
    reached_by: Residual,
}

/// An arc of the residual network: twice an arc's index, plus one for going against it.
type Residual = u32;

struct Network<'a> {
    arcs: &'a [PricedArc],
    flows: Vec<i64>,
    nodes: Vec<Vertex>,
    moves: Groups<Residual>,
    search: u32,
    queue: BinaryHeap<Reverse<(i64, u32)>>,
    settled: Vec<u32>,
    work_left: usize,
}

impl<'a> Network<'a> {
    fn new(node_count: usize, arcs: &'a [PricedArc]) -> Self {
        let mut nodes = vec![Vertex::default(); node_count];
        for arc in arcs {
            nodes[arc.from as usize].surplus -= arc.cost.target;
            nodes[arc.to as usize].surplus += arc.cost.target;
        }
        let moves = arcs.iter().zip(0..).flat_map(|(arc, index)| [(arc.from, 2 * index), (arc.to, 2 * index + 1)]);
        Network {
            arcs,
            flows: arcs.iter().map(|arc| arc.cost.target).collect(),
            nodes,
            moves: Groups::new(node_count, moves.map(|(node, step)| (node as usize, step))),
            search: 0,
            queue: BinaryHeap::new(),
            settled: Vec::new(),
            work_left: WORK_PER_ARC * arcs.len(),
        }
    }

    fn ends(&self, step: Residual) -> (u32, u32) {
        let arc = &self.arcs[step as usize / 2];
        if step.is_multiple_of(2) { (arc.from, arc.to) } else { (arc.to, arc.from) }
    }

    fn price_and_room(&self, step: Residual) -> (i64, i64) {
        self.arcs[step as usize / 2].cost.step(self.flows[step as usize / 2], step.is_multiple_of(2))
    }

    /// Dijkstra's search. Potentials keep every price that it sees from being negative.
    fn nearest_shortage(&mut self, start: u32) -> Option<u32> {
        self.search += 1;
        self.queue.clear();
        self.settled.clear();
        (self.nodes[start as usize].distance, self.nodes[start as usize].search) = (0, self.search);
        self.queue.push(Reverse((0, start)));
        while let Some(Reverse((distance, id))) = self.queue.pop() {
            let node = self.nodes[id as usize];
            if distance > node.distance {
                continue;
            }
            if node.surplus < 0 {
                for &settled in &self.settled {
                    let settled = &mut self.nodes[settled as usize];
                    settled.potential += settled.distance - distance;
                }
                return Some(id);
            }
            self.settled.push(id);
            self.work_left = self.work_left.saturating_sub(self.moves.of(id as usize).len());
            for &step in self.moves.of(id as usize) {
                let ((price, room), (_, to)) = (self.price_and_room(step), self.ends(step));
                let next = &mut self.nodes[to as usize];
                let distance = distance + price + node.potential - next.potential;
                if room > 0 && (next.search != self.search || distance < next.distance) {
                    (next.distance, next.search, next.reached_by) = (distance, self.search, step);
                    self.queue.push(Reverse((distance, to)));
                }
            }
        }
        None
    }

    fn send(&mut self, start: u32, end: u32) {
        let mut amount = self.nodes[start as usize].surplus.min(-self.nodes[end as usize].surplus);
        let mut path = std::mem::take(&mut self.settled);
        path.clear();
        let mut node = end;
        while node != start {
            let step = self.nodes[node as usize].reached_by;
            amount = amount.min(self.price_and_room(step).1);
            path.push(step);
            node = self.ends(step).0;
        }
        for &step in &path {
            self.flows[step as usize / 2] += if step.is_multiple_of(2) { amount } else { -amount };
        }
        self.nodes[start as usize].surplus -= amount;
        self.nodes[end as usize].surplus += amount;
        self.settled = path;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A flow is the cheapest one exactly if no cycle of moves has a negative price.
    fn has_negative_cycle(nodes: usize, arcs: &[PricedArc], flows: &[i64]) -> bool {
        let mut distances = vec![0; nodes];
        (0..=nodes).all(|_| {
            let before = distances.clone();
            for (arc, &flow) in arcs.iter().zip(flows) {
                for (from, to, is_raise) in [(arc.from, arc.to, true), (arc.to, arc.from, false)] {
                    if let (price, 1..) = arc.cost.step(flow, is_raise) {
                        distances[to as usize] = distances[to as usize].min(distances[from as usize] + price);
                    }
                }
            }
            distances != before
        })
    }

    #[test]
    fn flows_are_conserved_and_cheapest() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let nodes = random.u32(1..12);
            let mut random_arc = || {
                let [raise, lower] = [(); 2].map(|()| random.i32(0..9)).map(|first| [first, first + random.i32(0..9)]);
                let cost = ArcCost { target: random.i64(0..100), slack: random.i64(0..60), raise, lower };
                PricedArc { from: random.u32(..nodes), to: random.u32(..nodes), cost }
            };
            let arcs: Vec<PricedArc> = std::iter::repeat_with(&mut random_arc).take(25).collect();
            let flows = circulate(nodes as usize, &arcs);
            let mut balance = vec![0; nodes as usize];
            for (arc, &flow) in arcs.iter().zip(&flows) {
                assert!(flow >= 0);
                balance[arc.from as usize] -= flow;
                balance[arc.to as usize] += flow;
            }
            assert!(balance.iter().all(|&left| left == 0));
            assert!(!has_negative_cycle(nodes as usize, &arcs, &flows));
        }
    }
}
