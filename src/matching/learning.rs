//! Learns from the branches that a profile has seen how the others of the same binary go.
//!
//! The model is a logistic regression on top of the compiler's layout. Each weight has a variance, so that one pass
//! suffices: what surprises is put down to the features of which least is known.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::graph::FunctionGraph;
use crate::program::{BlockId, Exit};

const CELLS: usize = 1 << 19;
const FEATURES: usize = 12;

/// Of each weight, before anything is known.
const PRIOR_VARIANCE: f32 = 0.5;
/// No likeness makes a branch surer than this, in log-odds.
const SUREST: f32 = 5.0;
/// Keeps one surprise from overturning what seemed sure.
const LEAST_INFORMATION: f32 = 0.05;

/// The first so many features speak of the way that runs on, and so count against the branch being taken.
const AGAINST: usize = 3;

/// A conditional branch within a function.
#[derive(Clone, Copy)]
pub struct Branch {
    pub block: BlockId,
    /// The number of its taken edge. The other follows.
    pub edge: usize,
    /// The log-odds of its being taken, by the layout alone.
    layout: f32,
    features: [u32; FEATURES],
}

impl Branch {
    /// Those of a function that are in any doubt, given the probability of each edge by the layout.
    pub fn all(graph: &FunctionGraph, layout: &[f32]) -> Vec<Self> {
        let cfg = graph.cfg;
        let shapes = cfg.map(|id| {
            let block = cfg.block(id);
            let follows_jump = id.index() > 0 && cfg.block(id - 1).next.is_none();
            (cfg.has_call(id), std::mem::discriminant(&block.exit), graph.predecessors(id).len() > 1, follows_jump)
        });
        let branch = |block: BlockId| {
            let (own, (edge, _)) = (cfg.block(block), graph.edges_from(block).next()?);
            let (Exit::Branch { condition, .. }, &[taken, next]) = (own.exit, graph.successors(block)) else {
                return None;
            };
            let odds = Some(layout[edge]).filter(|odds| (0.01..0.99).contains(odds))?;
            let (is_back, hash) = (taken <= block, |id| cfg.block(id).hash);
            let distance = cfg.block(taken).offset.abs_diff(own.offset).max(1).ilog2();
            let shape = |id: BlockId| cell((1, shapes[id], cfg.block(id).instructions.max(1).ilog2()));
            let content = |id| cell((2, hash(id).loose_bits()));
            let callee = |id| cell((3, cfg.sites(id).iter().find(|site| site.flow.is_call()).map(|site| site.target)));
            let features = [
                shape(next),
                content(next),
                callee(next),
                shape(taken),
                content(taken),
                callee(taken),
                cell((4, is_back, condition)),
                cell((5, is_back, shapes[taken], shapes[next])),
                cell((6, is_back, distance, shapes[taken].3)),
                cell((7, condition, own.hash.test)),
                cell((8, condition, own.hash.test, hash(taken).loose, hash(next).loose)),
                cell((9, condition, own.hash.bits())),
            ];
            Some(Self { block, edge, layout: (odds / (1.0 - odds)).ln(), features })
        };
        cfg.ids().filter_map(branch).collect()
    }

    fn signed(&self) -> impl Iterator<Item = (usize, f32)> {
        self.features.iter().enumerate().map(|(index, &cell)| (cell as usize, if index < AGAINST { -1.0 } else { 1.0 }))
    }
}

fn cell(feature: impl std::hash::Hash) -> u32 {
    (FxBuildHasher.hash_one(feature) % CELLS as u64) as u32
}

#[derive(Clone, Copy)]
struct Weight {
    mean: f32,
    variance: f32,
}

pub struct BranchModel {
    pub layout_weight: f32,
    cells: Vec<Weight>,
}

impl BranchModel {
    pub fn untaught() -> Self {
        Self::weighing_layout(1.0)
    }

    /// An untaught one, in which the log-odds by the layout count for so much.
    pub fn weighing_layout(layout_weight: f32) -> Self {
        Self { layout_weight, cells: vec![Weight { mean: 0.0, variance: PRIOR_VARIANCE }; CELLS] }
    }

    /// The probability that the branch is taken.
    pub fn predict(&self, branch: &Branch) -> f32 {
        let learned: f32 = branch.signed().map(|(cell, sign)| sign * self.cells[cell].mean).sum();
        let log_odds = self.layout_weight * branch.layout + learned;
        1.0 / (1.0 + (-log_odds.clamp(-SUREST, SUREST)).exp())
    }

    /// Overwrites the probabilities of the branches' edges.
    pub fn apply(&self, branches: &[Branch], odds: &mut [f32]) {
        for branch in branches {
            let taken = self.predict(branch);
            (odds[branch.edge], odds[branch.edge + 1]) = (taken, 1.0 - taken);
        }
    }

    /// `taken` is an unbiased estimate of how the branch goes, and so may lie outside 0 to 1. `weight` is 1 if it is sure.
    pub fn learn(&mut self, branch: &Branch, taken: f32, weight: f32) {
        let expected = self.predict(branch);
        let (surprise, information) =
            (weight * (taken - expected), weight * (expected * (1.0 - expected)).max(LEAST_INFORMATION));
        let damping = 1.0 + information * branch.signed().map(|(cell, _)| self.cells[cell].variance).sum::<f32>();
        for (cell, sign) in branch.signed() {
            let Weight { mean, variance } = &mut self.cells[cell];
            *mean += sign * *variance * surprise / damping;
            *variance -= *variance * *variance * information / damping;
        }
    }
}
