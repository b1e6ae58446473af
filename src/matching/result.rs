//! A profile's counts on a program, as the optimizer takes them.

use rayon::iter::Either;
use rayon::prelude::*;

use super::graph::edges_of;
use super::thinness::Thinness;
use super::{CallCount, FunctionCounts, MatchReport, MatchTarget};
use crate::profile::{Accuracy, ByBlock, EdgeProfile, fold_equal_keys, total};
use crate::program::{BlockId, Cfg, FunctionId, Pin, Pins, Program};

/// A function that ran. A block with a count of 0 is taken for cold.
#[derive(Clone, Debug)]
pub struct Annotated {
    pub cfg: Cfg,
    pub entries: u64,
    pub blocks: ByBlock<u64>,
    /// Sorted, each pair of blocks at most once; also those of indirect jumps. Edges that never ran may be left out.
    pub edges: Vec<EdgeProfile>,
    /// By block, then site.
    pub calls: Vec<CallCount>,
}

/// A function that ran but cannot be moved.
#[derive(Clone, Copy, Debug)]
pub struct PinnedHot {
    pub function: FunctionId,
    pub pin: Pin,
    pub entries: u64,
    /// How many instructions it executed; an estimate if the profile has no counts inside it.
    pub instructions: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Matching {
    /// By function id.
    pub functions: Vec<Annotated>,
    pub pinned: Vec<PinnedHot>,
    /// The share of the profile's executed instructions that found their code, from 0 to 1.
    pub share_matched: f64,
    pub report: MatchReport,
    /// Whether every count is an estimate from samples.
    pub is_sampled: bool,
    pub thinness: Thinness,
}

impl Annotated {
    pub(super) fn new(cfg: Cfg, FunctionCounts { entries, blocks, edges, calls, .. }: FunctionCounts) -> Self {
        Self { cfg, entries, blocks, edges, calls }
    }

    pub fn executed_instructions(&self) -> u64 {
        let blocks = self.cfg.blocks.iter().zip(&self.blocks);
        total(blocks.map(|(block, count)| count.saturating_mul(block.instructions.into())))
    }

    pub fn edge(&self, from: BlockId, to: BlockId) -> u64 {
        self.edges.binary_search_by_key(&(from, to), |edge| (edge.from, edge.to)).map_or(0, |at| self.edges[at].count)
    }
}

impl PinnedHot {
    fn new(program: &Program, pin: Pin, counts: &FunctionCounts) -> Self {
        let &FunctionCounts { function, entries, pinned_instructions: counted, .. } = counts;
        // An instruction has about four bytes, and a call runs at most a few hundred before it returns or calls on.
        let per_call = (program.function(function).size / 4).clamp(1, 200);
        let instructions = if counted > 0 { counted } else { entries.saturating_mul(per_call) };
        PinnedHot { function, pin, entries, instructions }
    }
}

impl Matching {
    /// Those of the functions that can move.
    pub fn executed_instructions(&self) -> f64 {
        self.functions.par_iter().map(|function| u128::from(function.executed_instructions())).sum::<u128>() as f64
    }

    /// As if every block and edge had run once.
    pub fn assume_hot(program: &Program, pins: &Pins) -> Self {
        let annotate = |id| match program.cfg(id, pins) {
            Ok(cfg) => {
                let mut edges: Vec<_> = edges_of(&cfg).map(|(from, to)| EdgeProfile { from, to, count: 1 }).collect();
                edges.sort_unstable();
                Either::Left(Annotated { entries: 1, blocks: cfg.map(|_| 1), edges, calls: Vec::new(), cfg })
            }
            Err(pin) => Either::Right(PinnedHot::new(program, pin, &FunctionCounts::pinned(id, 1, 0))),
        };
        let (functions, pinned) = program.function_ids().collect::<Vec<_>>().into_par_iter().partition_map(annotate);
        Self { functions, pinned, share_matched: 1.0, ..Self::default() }
    }

    /// Sums the counts of each function that ran, and takes its graph from `target`.
    pub(super) fn from_counts(target: &mut MatchTarget, mut all: Vec<FunctionCounts>, accuracy: Accuracy) -> Self {
        all.retain(|counts| !counts.is_zero());
        fold_equal_keys(&mut all);
        all.par_iter_mut().for_each(FunctionCounts::settle);
        let mut matching = Self { is_sampled: accuracy == Accuracy::Sampled, ..Self::default() };
        for counts in all {
            match target.take_cfg(counts.function) {
                Ok(cfg) => matching.functions.push(Annotated::new(cfg, counts)),
                Err(pin) => matching.pinned.push(PinnedHot::new(target, pin, &counts)),
            }
        }
        matching
    }
}
