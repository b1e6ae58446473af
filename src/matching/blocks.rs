//! Pairs the blocks of two versions of a function.
//!
//! Hashes alone are not enough: a large function has dozens of blocks that are just `test; jcc`, and an edit changes
//! the hash of the very block whose branch matters. So blocks that are unique on both sides become seeds, and pairs
//! grow outward from them along the graph, the most convincing first. A pair convinces by content and by how many of
//! its neighbours are paired with each other.

use std::collections::BinaryHeap;

use super::graph::Graph;
use crate::profile::BlockHash;

pub const UNPAIRED: u32 = u32::MAX;

/// With more neighbours than this, trying every pair of them would be quadratic.
const FEW: usize = 6;

/// What a block is recognised by.
#[derive(Clone, Copy)]
enum Key {
    Whole,
    /// Its loose hash and those of its neighbours.
    Surroundings,
    Anchor,
    Loose,
    /// Its operations alone.
    Operations,
}

#[derive(Clone, Copy)]
struct Seeds {
    key: Key,
    bonus: i32,
    /// Blocks whose key is equally frequent on both sides are proposed in order.
    takes_repeats: bool,
}

impl Seeds {
    const fn unique(key: Key, bonus: i32) -> Self {
        Seeds { key, bonus, takes_repeats: false }
    }

    const fn repeated(key: Key, bonus: i32) -> Self {
        Seeds { key, bonus, takes_repeats: true }
    }
}

struct Round {
    seeds: Seeds,
    least_score: i32,
}

/// Weak growth waits until every kind of seed has had its chance. These numbers and those of the scores were tuned
/// with `scripts/stale-score`.
const ROUNDS: [Round; 6] = [
    Round { seeds: Seeds::unique(Key::Whole, 4), least_score: 11 },
    Round { seeds: Seeds::unique(Key::Surroundings, 4), least_score: 10 },
    Round { seeds: Seeds::unique(Key::Anchor, 3), least_score: 8 },
    Round { seeds: Seeds::unique(Key::Loose, 1), least_score: 7 },
    Round { seeds: Seeds::unique(Key::Operations, 2), least_score: 8 },
    Round { seeds: Seeds::repeated(Key::Whole, 0), least_score: 2 },
];

pub struct Shape {
    hashes: Vec<BlockHash>,
    instructions: Vec<u32>,
    /// Edges keep their numbers, but lead past blocks that only jump: compilers add and drop those freely.
    pub graph: Graph,
}

impl Shape {
    pub fn new(hashes: Vec<BlockHash>, instructions: Vec<u32>, graph: &Graph) -> Self {
        let past_jump = |block: u32| match graph.successors(block) {
            &[next] if hashes[block as usize] == BlockHash::default() => next,
            _ => block,
        };
        let edges = graph.blocks().flat_map(|from| graph.successors(from).iter().map(move |&to| (from, to)));
        let edges: Vec<_> = edges.map(|(from, to)| (from, past_jump(past_jump(to)))).collect();
        Shape { graph: Graph::new(graph.len(), edges.iter().copied()), hashes, instructions }
    }

    fn hash(&self, block: u32) -> BlockHash {
        self.hashes[block as usize]
    }

    fn is_blank(&self, block: u32) -> bool {
        self.hash(block) == BlockHash::default()
    }

    /// `None` if the block has nothing of that kind.
    fn key(&self, block: u32, kind: Key) -> Option<u64> {
        let loose = |block: u32| self.hash(block).loose_bits();
        let around = |blocks: &[u32]| {
            blocks.iter().fold(0u64, |sum, &next| sum.wrapping_add(loose(next).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
        };
        let hash = self.hash(block);
        let key = match kind {
            Key::Whole => hash.bits(),
            Key::Surroundings => {
                loose(block)
                    ^ around(self.graph.successors(block))
                    ^ around(self.graph.predecessors(block)).rotate_left(21)
            }
            Key::Anchor => hash.anchor.into(),
            Key::Loose => loose(block),
            Key::Operations => hash.loose.into(),
        };
        Some(key).filter(|&key| key != 0 && !self.is_blank(block))
    }
}

pub struct Pairing<'a> {
    old: &'a Shape,
    new: &'a Shape,
    pub to_old: Vec<u32>,
    pub to_new: Vec<u32>,
    /// Score, then closeness in position, then the two blocks.
    candidates: BinaryHeap<(i32, i32, u32, u32)>,
}

impl<'a> Pairing<'a> {
    pub fn new(old: &'a Shape, new: &'a Shape) -> Self {
        let (to_old, to_new) = (vec![UNPAIRED; new.graph.len()], vec![UNPAIRED; old.graph.len()]);
        let mut pairing = Pairing { old, new, to_old, to_new, candidates: BinaryHeap::new() };
        pairing.propose(0, 0, 6);
        for round in ROUNDS {
            pairing.propose_by_key(old.graph.blocks(), new.graph.blocks(), round.seeds);
            pairing.grow(round.least_score);
        }
        pairing
    }

    /// How alike two blocks are in themselves, from -4 to 21.
    pub fn likeness(&self, old: u32, new: u32) -> i32 {
        let (a, b) = (self.old.hash(old), self.new.hash(new));
        // Both lacking a part says less than both having the same.
        let part = |a: u16, b: u16, same, different| match (a, b) {
            (0, 0) => 1,
            _ if a == b => same,
            _ => different,
        };
        let content = i32::from(a.loose == b.loose) * if a.strict == b.strict { 5 } else { 2 };
        let sizes = [self.old.instructions[old as usize], self.new.instructions[new as usize]];
        let size = i32::from(sizes[0].abs_diff(sizes[1]) <= sizes[0].max(sizes[1]) / 3);
        let (old_ways, new_ways) = (self.old.graph.successors(old), self.new.graph.successors(new));
        // A profile lists where a computed jump went, but a graph does not.
        let ways =
            i32::from(old_ways.len() == new_ways.len() || matches!((old_ways.len(), new_ways.len()), (3.., 0 | 3..)));
        let is_loop = |ways: &[u32], block| ways.len() <= FEW && ways.contains(&block);
        let loops = match (is_loop(old_ways, old), is_loop(new_ways, new)) {
            (true, true) => 3,
            (false, false) => 0,
            _ => -3,
        };
        part(a.anchor, b.anchor, 5, -1) + part(a.test, b.test, 6, 0) + content + size + ways + loops
    }

    /// Likeness, and the support of neighbours that are paired with each other.
    pub fn score(&self, old: u32, new: u32) -> i32 {
        let support = |old_side: &[u32], new_side: &[u32]| {
            let (few, many, map) = if old_side.len() <= new_side.len() {
                (old_side, new_side, &self.to_new)
            } else {
                (new_side, old_side, &self.to_old)
            };
            let many = &many[..many.len().min(8 * FEW)];
            few.iter().take(FEW).filter(|&&block| many.contains(&map[block as usize])).count().min(2) as i32
        };
        let (old_graph, new_graph) = (&self.old.graph, &self.new.graph);
        let before = support(old_graph.predecessors(old), new_graph.predecessors(new));
        let after = support(old_graph.successors(old), new_graph.successors(new));
        self.likeness(old, new) + 3 * (before + after)
    }

    fn is_free(&self, old: u32, new: u32) -> bool {
        self.to_new[old as usize] == UNPAIRED && self.to_old[new as usize] == UNPAIRED
    }

    fn propose(&mut self, old: u32, new: u32, bonus: i32) {
        if self.is_free(old, new) {
            let position = |block: u32, shape: &Shape| (u64::from(block) * 1024 / shape.graph.len() as u64) as i32;
            let distance = (position(old, self.old) - position(new, self.new)).abs();
            self.candidates.push((self.score(old, new) + bonus, -distance, old, new));
        }
    }

    /// Proposes the free blocks that alone have their key on both sides.
    fn propose_by_key(
        &mut self,
        old: impl Iterator<Item = u32>,
        new: impl Iterator<Item = u32>,
        Seeds { key, bonus, takes_repeats }: Seeds,
    ) {
        let old = old.filter(|&block| self.to_new[block as usize] == UNPAIRED);
        let new = new.filter(|&block| self.to_old[block as usize] == UNPAIRED);
        let mut keyed: Vec<(u64, bool, u32)> =
            old.filter_map(|block| Some((self.old.key(block, key)?, false, block))).collect();
        keyed.extend(new.filter_map(|block| Some((self.new.key(block, key)?, true, block))));
        keyed.sort_unstable();
        for same in keyed.chunk_by(|a, b| a.0 == b.0) {
            let (old, new) = same.split_at(same.partition_point(|block| !block.1));
            if old.len() == new.len() && (old.len() == 1 || takes_repeats) {
                old.iter().zip(new).for_each(|(old, new)| self.propose(old.2, new.2, bonus));
            }
        }
    }

    fn grow(&mut self, least: i32) {
        while let Some(&(_, _, old, new)) = self.candidates.peek().filter(|&&(score, ..)| score >= least) {
            self.candidates.pop();
            if self.is_free(old, new) {
                (self.to_new[old as usize], self.to_old[new as usize]) = (new, old);
                let (old_graph, new_graph) = (&self.old.graph, &self.new.graph);
                self.propose_neighbours(old_graph.successors(old), new_graph.successors(new), (old + 1, new + 1));
                let previous = (old.wrapping_sub(1), new.wrapping_sub(1));
                self.propose_neighbours(old_graph.predecessors(old), new_graph.predecessors(new), previous);
            }
        }
    }

    /// `adjacent` are the blocks that would be neighbours by falling through, which tends to stay as it was.
    fn propose_neighbours(&mut self, old: &[u32], new: &[u32], adjacent: (u32, u32)) {
        if old.len().max(new.len()) > FEW {
            for seeds in [Seeds::repeated(Key::Whole, 1), Seeds::unique(Key::Anchor, 1)] {
                self.propose_by_key(old.iter().copied(), new.iter().copied(), seeds);
            }
            return;
        }
        for (&old, &new) in old.iter().flat_map(|old| new.iter().map(move |new| (old, new))) {
            if !self.old.is_blank(old) && !self.new.is_blank(new) {
                self.propose(old, new, i32::from((old == adjacent.0) == (new == adjacent.1)));
            }
        }
    }
}
