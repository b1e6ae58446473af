//! Pairs the blocks of two versions of a function.
//!
//! Hashes alone are not enough: a large function has dozens of blocks that are just `test; jcc`, and an edit changes
//! the hash of the very block whose branch matters. So blocks that are unique on both sides become seeds, and pairs
//! grow outward from them along the graph, the most convincing first. A pair convinces by content and by how many of
//! its neighbours are paired with each other.

use std::collections::BinaryHeap;

use super::graph::Digraph;
use crate::profile::ByBlock;
use crate::program::{BlockHash, BlockId};

/// With more neighbours than this, trying every pair of them would be quadratic.
const FEW: usize = 6;

/// What a block is recognised by.
#[derive(Clone, Copy)]
enum SeedKey {
    Whole,
    /// Its loose hash and those of its neighbours.
    Surroundings,
    Anchor,
    Loose,
    /// Its operations alone.
    Operations,
}

/// Which blocks are proposed, and the bonus that they get.
#[derive(Clone, Copy)]
enum Seeds {
    /// Those that alone have their key, on both sides.
    Unique(SeedKey, i32),
    /// Those whose key is equally frequent on both sides, in order.
    Repeated(SeedKey, i32),
}

/// The seeds of each round, and the least score that a pair needs in it. Weak growth waits until every kind of seed
/// has had its chance. These numbers and those of the scores were tuned with `scripts/stale-score`.
const ROUNDS: [(Seeds, i32); 6] = [
    (Seeds::Unique(SeedKey::Whole, 4), 11),
    (Seeds::Unique(SeedKey::Surroundings, 4), 10),
    (Seeds::Unique(SeedKey::Anchor, 3), 8),
    (Seeds::Unique(SeedKey::Loose, 1), 7),
    (Seeds::Unique(SeedKey::Operations, 2), 8),
    (Seeds::Repeated(SeedKey::Whole, 0), 2),
];

/// One version of a function.
pub struct HashedGraph {
    /// The hash of each block, and how many instructions it has.
    blocks: ByBlock<(BlockHash, u32)>,
    /// Edges keep their numbers, but lead past blocks that only jump: compilers add and drop those freely.
    pub graph: Digraph,
}

impl HashedGraph {
    pub fn new(
        blocks: impl Iterator<Item = (BlockHash, u32)>,
        edges: impl Iterator<Item = (BlockId, BlockId)> + Clone,
    ) -> Self {
        let blocks: ByBlock<_> = blocks.collect();
        let graph = Digraph::new(blocks.len(), edges);
        let past_jump = |block: BlockId| match graph.successors(block) {
            &[next] if blocks[block].0 == BlockHash::default() => next,
            _ => block,
        };
        let edges: Vec<_> = graph.edges().map(|(from, to)| (from, past_jump(past_jump(to)))).collect();
        Self { graph: Digraph::new(blocks.len(), edges.iter().copied()), blocks }
    }

    fn is_blank(&self, block: BlockId) -> bool {
        self.blocks[block].0 == BlockHash::default()
    }

    /// `None` if the block has nothing of that kind.
    fn key(&self, block: BlockId, kind: SeedKey) -> Option<u64> {
        let loose = |block: BlockId| self.blocks[block].0.loose_bits();
        let around = |blocks: &[BlockId]| {
            blocks.iter().fold(0u64, |sum, &next| sum.wrapping_add(loose(next).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
        };
        let (hash, before, after) =
            (self.blocks[block].0, self.graph.predecessors(block), self.graph.successors(block));
        let key = match kind {
            SeedKey::Whole => hash.bits(),
            SeedKey::Surroundings => loose(block) ^ around(after) ^ around(before).rotate_left(21),
            SeedKey::Anchor => hash.anchor.into(),
            SeedKey::Loose => loose(block),
            SeedKey::Operations => hash.loose.into(),
        };
        Some(key).filter(|&key| key != 0 && !self.is_blank(block))
    }
}

pub struct BlockPairs<'a> {
    old: &'a HashedGraph,
    new: &'a HashedGraph,
    pub to_old: ByBlock<Option<BlockId>>,
    pub to_new: ByBlock<Option<BlockId>>,
    /// Score, then closeness in position, then the two blocks.
    candidates: BinaryHeap<(i32, i32, BlockId, BlockId)>,
}

impl<'a> BlockPairs<'a> {
    pub fn new(old: &'a HashedGraph, new: &'a HashedGraph) -> Self {
        let (to_old, to_new) = (new.graph.for_each_block(None), old.graph.for_each_block(None));
        let mut pairs = BlockPairs { old, new, to_old, to_new, candidates: BinaryHeap::new() };
        pairs.propose(BlockId::ENTRY, BlockId::ENTRY, 6);
        for (seeds, least_score) in ROUNDS {
            pairs.propose_by_key(old.graph.blocks(), new.graph.blocks(), seeds);
            pairs.grow(least_score);
        }
        pairs
    }

    /// How alike two blocks are in themselves, from -4 to 21.
    pub fn likeness(&self, old: BlockId, new: BlockId) -> i32 {
        let ((a, old_size), (b, new_size)) = (self.old.blocks[old], self.new.blocks[new]);
        // Both lacking a part says less than both having the same.
        let part = |a: u16, b: u16, same, different| match (a, b) {
            (0, 0) => 1,
            _ if a == b => same,
            _ => different,
        };
        let content = i32::from(a.loose == b.loose) * if a.strict == b.strict { 5 } else { 2 };
        let size = i32::from(old_size.abs_diff(new_size) <= old_size.max(new_size) / 3);
        let (old_ways, new_ways) = (self.old.graph.successors(old), self.new.graph.successors(new));
        // A profile lists where a computed jump went, but a graph does not.
        let ways = old_ways.len() == new_ways.len() || matches!((old_ways.len(), new_ways.len()), (3.., 0 | 3..));
        let is_loop = |ways: &[BlockId], block| ways.len() <= FEW && ways.contains(&block);
        let loops = match (is_loop(old_ways, old), is_loop(new_ways, new)) {
            (true, true) => 3,
            (false, false) => 0,
            _ => -3,
        };
        part(a.anchor, b.anchor, 5, -1) + part(a.test, b.test, 6, 0) + content + size + i32::from(ways) + loops
    }

    /// Likeness, and the support of neighbours that are paired with each other.
    pub fn score(&self, old: BlockId, new: BlockId) -> i32 {
        let support = |old_side: &[BlockId], new_side: &[BlockId]| {
            let (few, many, map) = if old_side.len() <= new_side.len() {
                (old_side, new_side, &self.to_new)
            } else {
                (new_side, old_side, &self.to_old)
            };
            let many = &many[..many.len().min(8 * FEW)];
            few.iter().take(FEW).filter(|&&block| map[block].is_some_and(|it| many.contains(&it))).count().min(2) as i32
        };
        let (old_graph, new_graph) = (&self.old.graph, &self.new.graph);
        let before = support(old_graph.predecessors(old), new_graph.predecessors(new));
        let after = support(old_graph.successors(old), new_graph.successors(new));
        self.likeness(old, new) + 3 * (before + after)
    }

    fn is_free(&self, old: BlockId, new: BlockId) -> bool {
        self.to_new[old].is_none() && self.to_old[new].is_none()
    }

    fn propose(&mut self, old: BlockId, new: BlockId, bonus: i32) {
        if self.is_free(old, new) {
            let position = |block: BlockId, version: &HashedGraph| (block.index() * 1024 / version.blocks.len()) as i32;
            let distance = (position(old, self.old) - position(new, self.new)).abs();
            self.candidates.push((self.score(old, new) + bonus, -distance, old, new));
        }
    }

    fn propose_by_key(&mut self, old: impl Iterator<Item = BlockId>, new: impl Iterator<Item = BlockId>, seeds: Seeds) {
        let (Seeds::Unique(key, bonus) | Seeds::Repeated(key, bonus)) = seeds;
        let old = old.filter(|&block| self.to_new[block].is_none());
        let new = new.filter(|&block| self.to_old[block].is_none());
        let mut keyed: Vec<_> = old.filter_map(|block| Some((self.old.key(block, key)?, false, block))).collect();
        keyed.extend(new.filter_map(|block| Some((self.new.key(block, key)?, true, block))));
        keyed.sort_unstable();
        for same in keyed.chunk_by(|a, b| a.0 == b.0) {
            let (old, new) = same.split_at(same.partition_point(|block| !block.1));
            if old.len() == new.len() && (old.len() == 1 || matches!(seeds, Seeds::Repeated(..))) {
                old.iter().zip(new).for_each(|(old, new)| self.propose(old.2, new.2, bonus));
            }
        }
    }

    fn grow(&mut self, least: i32) {
        while let Some(&(_, _, old, new)) = self.candidates.peek().filter(|&&(score, ..)| score >= least) {
            self.candidates.pop();
            if self.is_free(old, new) {
                (self.to_new[old], self.to_old[new]) = (Some(new), Some(old));
                let (old_graph, new_graph) = (&self.old.graph, &self.new.graph);
                self.propose_neighbours(old_graph.successors(old), new_graph.successors(new), |a, b| {
                    (a == old + 1) == (b == new + 1)
                });
                self.propose_neighbours(old_graph.predecessors(old), new_graph.predecessors(new), |a, b| {
                    (a + 1 == old) == (b + 1 == new)
                });
            }
        }
    }

    /// `falls_alike` says whether both or neither are neighbours by falling through, which tends to stay as it was.
    fn propose_neighbours(&mut self, old: &[BlockId], new: &[BlockId], falls_alike: impl Fn(BlockId, BlockId) -> bool) {
        if old.len().max(new.len()) > FEW {
            for seeds in [Seeds::Repeated(SeedKey::Whole, 1), Seeds::Unique(SeedKey::Anchor, 1)] {
                self.propose_by_key(old.iter().copied(), new.iter().copied(), seeds);
            }
            return;
        }
        for (&old, &new) in old.iter().flat_map(|old| new.iter().map(move |new| (old, new))) {
            if !self.old.is_blank(old) && !self.new.is_blank(new) {
                self.propose(old, new, falls_alike(old, new).into());
            }
        }
    }
}
