//! A graph less its back edges, through which flow can be pushed in one sweep.

use super::graph::Digraph;
use crate::profile::ByBlock;
use crate::program::BlockId;

pub struct Acyclic {
    /// Each block comes before its successors.
    pub order: Vec<BlockId>,
    ranks: ByBlock<u32>,
}

impl Acyclic {
    pub fn new(graph: &Digraph) -> Self {
        let (order, mut ranks) = (graph.forward_order(), graph.for_each_block(0));
        order.iter().zip(0..).for_each(|(&block, rank)| ranks[block] = rank);
        Self { order, ranks }
    }

    pub fn is_back(&self, from: BlockId, to: BlockId) -> bool {
        self.ranks[to] <= self.ranks[from]
    }

    /// For each block, the first that all ways on from it pass. A back edge leaves, as does a block that `may_leave`.
    pub fn joins(&self, graph: &Digraph, may_leave: impl Fn(BlockId) -> bool) -> ByBlock<Option<BlockId>> {
        /// Bounds the time. A join that is not found only slows a fit down.
        const MOST_STEPS: usize = 256;
        let mut joins = graph.for_each_block(None);
        for &block in self.order.iter().rev().filter(|&&block| !may_leave(block)) {
            let meet = |a: Option<BlockId>, b: Option<BlockId>| {
                let (mut a, mut b) = (a?, b?);
                for _ in 0..MOST_STEPS {
                    match self.ranks[a].cmp(&self.ranks[b]) {
                        std::cmp::Ordering::Equal => return Some(a),
                        std::cmp::Ordering::Less => a = joins[a]?,
                        std::cmp::Ordering::Greater => b = joins[b]?,
                    }
                }
                None
            };
            let ways = graph.successors(block).iter().map(|&to| Some(to).filter(|_| !self.is_back(block, to)));
            joins[block] = ways.reduce(meet).flatten();
        }
        joins
    }
}
