//! What every kind of profile becomes: counts on the target's functions, and an account of what was matched.

use std::borrow::Cow;

use super::graph::Graph;
use super::target::{Target, is_call, is_transfer};
use super::{CallCount, Stage};
use crate::profile::{EdgeProfile, add, fold_by_key, scaled};
use crate::program::{Cfg, Exit, FunctionId, OUTSIDE};

#[derive(Clone, Debug)]
pub struct Counts {
    pub function: FunctionId,
    pub entries: u64,
    /// Empty for a pinned function.
    pub blocks: Vec<u64>,
    pub edges: Vec<EdgeProfile>,
    pub calls: Vec<CallCount>,
    /// What a pinned function executed; 0 if unknown.
    pub pinned_instructions: u64,
    /// Inferred, so that a function which it calls may have run although the profile does not say so.
    pub is_estimate: bool,
}

impl Counts {
    pub fn pinned(function: FunctionId, entries: u64, pinned_instructions: u64) -> Self {
        let (blocks, edges, calls) = Default::default();
        Counts { function, entries, blocks, edges, calls, pinned_instructions, is_estimate: false }
    }

    /// From a count for each block and each edge of the function's graph. Direct calls run as often as their blocks.
    pub fn new(target: &Target, cfg: &Cfg, graph: &Graph, entries: u64, blocks: Vec<u64>, edges: &[u64]) -> Self {
        let mut counts = Counts { is_estimate: true, ..Counts::pinned(cfg.function, entries, 0) };
        for block in cfg.ids().filter(|&block| blocks[block as usize] > 0) {
            let mut leaving = blocks[block as usize];
            for edge in graph.edges_from(block).filter(|&edge| edges[edge] > 0) {
                counts.edges.push(EdgeProfile { from: block, to: graph.target(edge), count: edges[edge] });
                leaving = leaving.saturating_sub(edges[edge]);
            }
            let is_tail_call = cfg.block(block).taken == OUTSIDE && cfg.block(block).exit != Exit::Table;
            for site in cfg.sites(block).iter().filter(|site| is_call(site) || (is_tail_call && is_transfer(site))) {
                let count = if is_call(site) { blocks[block as usize] } else { leaving };
                if let Some(callee) = target.callee(site).filter(|_| count > 0) {
                    counts.calls.push(CallCount { block, site: site.address, callee, count });
                }
            }
        }
        Counts { blocks, ..counts }
    }

    pub fn is_zero(&self) -> bool {
        self.entries == 0 && self.pinned_instructions == 0 && self.blocks.iter().all(|&count| count == 0)
    }

    pub fn instructions(&self, target: &Target) -> f64 {
        let blocks = target.cfg(self.function).map_or(&[][..], |cfg| &cfg.blocks);
        let executed =
            blocks.iter().zip(&self.blocks).map(|(block, &count)| f64::from(block.instructions) * count as f64);
        executed.sum::<f64>() + self.pinned_instructions as f64
    }

    /// What ran at all still has a count afterwards.
    pub fn scale(&mut self, factor: f64) {
        let scale = |count: &mut u64| *count = scaled(*count, factor).max(u64::from(*count > 0));
        if factor != 1.0 {
            [&mut self.entries, &mut self.pinned_instructions].into_iter().chain(&mut self.blocks).for_each(scale);
            self.edges.iter_mut().for_each(|edge| scale(&mut edge.count));
            self.calls.iter_mut().for_each(|call| scale(&mut call.count));
        }
    }

    pub fn absorb(&mut self, other: &Counts) {
        add(&mut self.entries, other.entries);
        add(&mut self.pinned_instructions, other.pinned_instructions);
        self.blocks.resize(self.blocks.len().max(other.blocks.len()), 0);
        self.blocks.iter_mut().zip(&other.blocks).for_each(|(sum, &count)| add(sum, count));
        self.edges.extend(&other.edges);
        self.calls.extend(&other.calls);
        self.is_estimate |= other.is_estimate;
    }

    /// Sorts the lists, and sees to it that the entry and both ends of every edge count as having run.
    pub fn tidy(&mut self) {
        fold_by_key(&mut self.edges, |edge| (edge.from, edge.to), |sum, edge| add(&mut sum.count, edge.count));
        let site = |call: &CallCount| (call.block, call.site, call.callee);
        fold_by_key(&mut self.calls, site, |sum, call| add(&mut sum.count, call.count));
        let ends = self.edges.iter().flat_map(|edge| [(edge.from, edge.count), (edge.to, edge.count)]);
        let callers = self.calls.iter().map(|call| (call.block, 1));
        for (block, least) in ends.chain(callers).chain([(0, 1)]) {
            if let Some(count) = self.blocks.get_mut(block as usize) {
                *count = least.max(*count);
            }
        }
    }
}

/// The fate of one of the profile's functions.
#[derive(Clone, Debug)]
pub struct Entry<'a> {
    pub name: Cow<'a, str>,
    /// About how many instructions it executed.
    pub weight: f64,
    pub stage: Option<Stage>,
    pub has_changed: bool,
}

/// What came of a part of the profile whose counts are all on one scale.
#[derive(Debug, Default)]
pub struct Outcome<'a> {
    pub is_sampled: bool,
    pub counts: Vec<Counts>,
    pub entries: Vec<Entry<'a>>,
    pub inferred: usize,
    pub warnings: Vec<String>,
}

impl<'a> Outcome<'a> {
    pub fn extend(&mut self, other: Outcome<'a>) {
        self.counts.extend(other.counts);
        self.entries.extend(other.entries);
        self.inferred += other.inferred;
        self.warnings.extend(other.warnings);
    }

    pub fn matched_weight(&self) -> f64 {
        self.entries.iter().filter(|entry| entry.stage.is_some()).map(|entry| entry.weight).sum()
    }

    pub fn weight(&self) -> f64 {
        self.entries.iter().map(|entry| entry.weight).sum()
    }
}

/// Leaves one entry for each function that ran, by id.
pub fn sum_by_function(counts: &mut Vec<Counts>) {
    counts.retain(|counts| !counts.is_zero());
    fold_by_key(counts, |counts| counts.function, Counts::absorb);
}

pub fn graph_of(cfg: &Cfg) -> Graph {
    Graph::new(cfg.blocks.len(), cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| (from, to))))
}
