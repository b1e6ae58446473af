//! Counts on one function of the target, while they are being gathered.

use super::MatchTarget;
use super::code::{callee, is_transfer};
use super::graph::FunctionGraph;
use crate::address::{OldAddr, located};
use crate::profile::{ByBlock, EdgeProfile, Sum, scaled, summed};
use crate::program::{BlockId, Exit, FunctionId};

/// A call or tail call, direct or not, of a function of this binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallCount {
    pub block: BlockId,
    /// The address of the instruction.
    pub site: OldAddr,
    pub callee: FunctionId,
    pub count: u64,
}
summed!(CallCount { count } by |call| (call.block, call.site, call.callee));
located!(CallCount, OldAddr, |call| at call.site);

#[derive(Clone, Debug)]
pub struct FunctionCounts {
    pub function: FunctionId,
    pub entries: u64,
    /// Empty for a pinned function.
    pub blocks: ByBlock<u64>,
    pub edges: Vec<EdgeProfile>,
    pub calls: Vec<CallCount>,
    /// What a pinned function executed; 0 if unknown.
    pub pinned_instructions: u64,
    /// Inferred, so that a function which it calls may have run although the profile does not say so.
    pub is_estimate: bool,
}
summed!(FunctionCounts { entries, blocks, edges, calls, pinned_instructions, is_estimate } by |counts| counts.function);

impl FunctionCounts {
    pub fn pinned(function: FunctionId, entries: u64, pinned_instructions: u64) -> Self {
        let (blocks, edges, calls) = Default::default();
        Self { function, entries, blocks, edges, calls, pinned_instructions, is_estimate: false }
    }

    /// From a count for each block and each edge of the graph. Direct calls run as often as their blocks.
    pub fn new(graph: &FunctionGraph, entries: u64, blocks: ByBlock<u64>, edges: &[u64]) -> Self {
        let mut counts = Self { is_estimate: true, ..Self::pinned(graph.cfg.function, entries, 0) };
        for block in blocks.indices().filter(|&block| blocks[block] > 0) {
            let mut leaving = blocks[block];
            for (edge, to) in graph.edges_from(block).filter(|&(edge, _)| edges[edge] > 0) {
                counts.edges.push(EdgeProfile { from: block, to, count: edges[edge] });
                leaving = leaving.saturating_sub(edges[edge]);
            }
            let own = graph.cfg.block(block);
            let tail_calls = if own.taken().is_some() || matches!(own.exit, Exit::Table(_)) { 0 } else { leaving };
            for site in graph.cfg.sites(block).iter().filter(|site| is_transfer(site)) {
                let count = if site.flow.is_call() { blocks[block] } else { tail_calls };
                if let Some(callee) = (count > 0).then(|| callee(graph.program, site)).flatten() {
                    counts.calls.push(CallCount { block, site: site.address, callee, count });
                }
            }
        }
        Self { blocks, ..counts }
    }

    pub fn is_zero(&self) -> bool {
        self.entries == 0 && self.pinned_instructions == 0 && self.blocks.iter().all(|&count| count == 0)
    }

    pub fn instructions(&self, target: &MatchTarget) -> f64 {
        let blocks = target.cfg(self.function).map_or(&[][..], |cfg| &cfg.blocks).iter().zip(&self.blocks);
        let executed = blocks.map(|(block, &count)| f64::from(block.instructions) * count as f64);
        executed.sum::<f64>() + self.pinned_instructions as f64
    }

    /// What ran at all still has a count afterwards.
    pub fn scale(&mut self, factor: f64) {
        if factor != 1.0 {
            self.each_count(&mut |count| *count = scaled(*count, factor).max(u64::from(*count > 0)));
        }
    }

    /// Tidies, and sees to it that the entry, every block with a call and both ends of every edge have run.
    pub fn settle(&mut self) {
        self.tidy();
        let ends = self.edges.iter().flat_map(|edge| [(edge.from, edge.count), (edge.to, edge.count)]);
        let callers = self.calls.iter().map(|call| (call.block, 1));
        for (block, least) in ends.chain(callers).chain([(BlockId::ENTRY, 1)]) {
            if let Some(count) = self.blocks.get_mut(block) {
                *count = least.max(*count);
            }
        }
    }
}
