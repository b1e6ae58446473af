//! A function's blocks and edges in flat arrays, whether they come from a binary or from a profile.

use std::mem::replace;
use std::ops::{Deref, Range};

use oxc_index::index_vec;

use crate::profile::ByBlock;
use crate::program::{BlockId, Cfg, Program};

/// A list of items for each of some owners.
pub struct Groups<T> {
    starts: Vec<u32>,
    items: Vec<T>,
}

impl<T: Copy> Groups<T> {
    /// From pairs of owner and item. Each list keeps the order of its pairs.
    pub fn new(owners: usize, pairs: impl Iterator<Item = (usize, T)> + Clone) -> Self {
        let mut starts = vec![0u32; owners + 2];
        pairs.clone().for_each(|(owner, _)| starts[owner + 2] += 1);
        (2..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut items = pairs.clone().next().map_or(Vec::new(), |(_, any)| vec![any; starts[owners + 1] as usize]);
        for (owner, item) in pairs {
            items[starts[owner + 1] as usize] = item;
            starts[owner + 1] += 1;
        }
        starts.pop();
        Groups { starts, items }
    }

    fn span(&self, owner: usize) -> Range<usize> {
        self.starts[owner] as usize..self.starts[owner + 1] as usize
    }

    pub fn of(&self, owner: usize) -> &[T] {
        &self.items[self.span(owner)]
    }
}

pub struct Digraph {
    successors: Groups<BlockId>,
    predecessors: Groups<BlockId>,
}

impl Digraph {
    /// Edges are numbered in the order of their sources, and otherwise as given.
    pub fn new(blocks: usize, edges: impl Iterator<Item = (BlockId, BlockId)> + Clone) -> Self {
        let predecessors = Groups::new(blocks, edges.clone().map(|(from, to)| (to.index(), from)));
        Digraph { successors: Groups::new(blocks, edges.map(|(from, to)| (from.index(), to))), predecessors }
    }

    pub fn block_count(&self) -> usize {
        self.successors.starts.len() - 1
    }

    pub fn edge_count(&self) -> usize {
        self.successors.items.len()
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> + Clone + use<> {
        (0..self.block_count()).map(BlockId::new)
    }

    pub fn for_each_block<T: Clone>(&self, value: T) -> ByBlock<T> {
        index_vec![value; self.block_count()]
    }

    pub fn successors(&self, block: BlockId) -> &[BlockId] {
        self.successors.of(block.index())
    }

    pub fn predecessors(&self, block: BlockId) -> &[BlockId] {
        self.predecessors.of(block.index())
    }

    /// The number and the target of each edge that leaves a block.
    pub fn edges_from(&self, block: BlockId) -> impl DoubleEndedIterator<Item = (usize, BlockId)> {
        self.successors.span(block.index()).zip(self.successors(block).iter().copied())
    }

    /// The source and the target of every edge, by number.
    pub fn edges(&self) -> impl Iterator<Item = (BlockId, BlockId)> + Clone {
        self.blocks().flat_map(|from| self.successors(from).iter().map(move |&to| (from, to)))
    }

    /// The number of an edge. More than two successors have to be sorted, as those of a jump table are.
    pub fn edge(&self, from: BlockId, to: BlockId) -> Option<usize> {
        let all = self.successors(from);
        let position = if all.len() > 2 { all.binary_search(&to).ok() } else { all.iter().position(|&it| it == to) };
        Some(self.successors.span(from.index()).start + position?)
    }

    /// Every block, each before its successors except along back edges, with what the entry cannot reach last.
    pub fn forward_order(&self) -> Vec<BlockId> {
        let mut order = Vec::with_capacity(self.block_count());
        let (mut is_seen, mut stack) = (self.for_each_block(false), Vec::new());
        for root in self.blocks() {
            let first = order.len();
            stack.extend((!replace(&mut is_seen[root], true)).then(|| (root, self.successors(root).iter())));
            while let Some((_, successors)) = stack.last_mut() {
                match successors.find(|&&next| !replace(&mut is_seen[next], true)) {
                    Some(&next) => stack.push((next, self.successors(next).iter())),
                    None => order.extend(stack.pop().map(|(block, _)| block)),
                }
            }
            order[first..].reverse();
        }
        order
    }
}

pub fn edges_of(cfg: &Cfg) -> impl Iterator<Item = (BlockId, BlockId)> + Clone {
    cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| (from, to)))
}

/// A function of a binary, with numbered edges.
pub struct FunctionGraph<'a> {
    pub program: &'a Program<'a>,
    pub cfg: &'a Cfg,
    graph: Digraph,
}

impl<'a> FunctionGraph<'a> {
    pub fn new(program: &'a Program<'a>, cfg: &'a Cfg) -> Self {
        Self { program, cfg, graph: Digraph::new(cfg.blocks.len(), edges_of(cfg)) }
    }
}

impl Deref for FunctionGraph<'_> {
    type Target = Digraph;

    fn deref(&self) -> &Digraph {
        &self.graph
    }
}
