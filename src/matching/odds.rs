//! Which way a branch probably goes when the profile does not say.
//!
//! The first guess is the compiler's own: it made the likely way fall through and moved the unlikely out of line. A
//! stale profile improves on that, because new code is mostly old idioms. An inlined `push_back` rarely grows its
//! vector wherever it stands, so branches that look alike elsewhere in the profile predict a new one.

use oxc_index::IndexSlice;

use super::code::callee_name;
use super::graph::FunctionGraph;
use crate::profile::FunctionProfile;
use crate::program::{BlockHash, BlockId, Exit};

/// The probability of each edge, by the compiler's layout alone.
pub fn static_odds(graph: &FunctionGraph) -> Vec<f32> {
    BranchPredictor::default().odds(graph, Default::default())
}

/// How branches with each feature went, counting every branch once however hot it was.
#[derive(Default)]
pub struct BranchPredictor {
    /// By a hash of the feature. The first feature to reach a cell keeps it.
    cells: Vec<FeatureCell>,
}

#[derive(Clone, Copy, Default)]
struct FeatureCell {
    check: u16,
    branches: u16,
    /// The sum of their probabilities.
    sum: f32,
}

/// Ever more exact descriptions of an edge that `source` may take instead of the one to `other`.
fn features(source: BlockHash, to: BlockHash, other: BlockHash, falls: bool) -> [u64; 4] {
    let loose = BlockHash::loose_bits;
    let mix = |parts: [u64; 4]| {
        parts.iter().fold(0, |hash: u64, part| (hash.rotate_left(29) ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    };
    let test = u64::from(source.test);
    [
        mix([1, test, falls.into(), 0]),
        mix([2, loose(to), falls.into(), 0]),
        mix([3, test, loose(to), 0]),
        mix([4, loose(source), loose(to), loose(other)]),
    ]
}

impl BranchPredictor {
    pub fn learn(functions: &[FunctionProfile]) -> Self {
        let edges: usize = functions.iter().map(|function| function.edges.len()).sum();
        let cells = vec![FeatureCell::default(); (2 * edges).clamp(1 << 10, 1 << 21).next_power_of_two()];
        let mut predictor = Self { cells };
        for function in functions {
            let hash = |block: BlockId| function.blocks[block].hash;
            for edges in function.edges.chunk_by(|a, b| a.from == b.from) {
                let &[first, second] = edges else { continue };
                let total = first.count as f32 + second.count as f32;
                for (edge, other) in [(first, second), (second, first)].into_iter().filter(|_| total > 0.0) {
                    let features = features(hash(edge.from), hash(edge.to), hash(other.to), edge.to == edge.from + 1);
                    features.into_iter().for_each(|feature| predictor.note(feature, edge.count as f32 / total));
                }
            }
        }
        predictor
    }

    fn cell_of(&self, feature: u64) -> (usize, u16) {
        ((feature >> 27) as usize & self.cells.len().wrapping_sub(1), (feature >> 48) as u16)
    }

    fn note(&mut self, feature: u64, probability: f32) {
        let (index, check) = self.cell_of(feature);
        let cell = &mut self.cells[index];
        if (cell.branches == 0 || cell.check == check) && cell.branches < u16::MAX {
            *cell = FeatureCell { check, branches: cell.branches + 1, sum: cell.sum + probability };
        }
    }

    /// Each more exact feature overrides the guess so far, the more so the more often it was seen.
    fn refine(&self, guess: f32, features: [u64; 4]) -> f32 {
        /// How many branches with each feature it takes to weigh as much as the guess.
        const PRIOR_WEIGHTS: [f32; 4] = [10.0, 3.0, 1.5, 0.3];
        features.into_iter().zip(PRIOR_WEIGHTS).fold(guess, |guess, (feature, prior)| {
            let (index, check) = self.cell_of(feature);
            let cell = self.cells.get(index).filter(|cell| cell.check == check);
            cell.map_or(guess, |cell| (cell.sum + prior * guess) / (f32::from(cell.branches) + prior))
        })
    }

    /// The probability of each edge. `hashes` are of the kind that was learned from.
    pub fn odds(&self, graph: &FunctionGraph, hashes: &IndexSlice<BlockId, [BlockHash]>) -> Vec<f32> {
        const UNLIKELY: f32 = 0.0005;
        let (cfg, size) = (graph.cfg, graph.program.function(graph.cfg.function).size);
        let is_cold = |block| u64::from(cfg.block(block).offset) >= size || is_dead_end(graph, block);
        let mut odds = Vec::with_capacity(graph.edge_count());
        for from in cfg.ids() {
            let block = cfg.block(from);
            match *graph.successors(from) {
                [taken, next] if block.is_branch() => {
                    let guess = if taken <= from { 0.5 } else { 0.35 };
                    let [source, taken_hash, next_hash] =
                        [from, taken, next].map(|id| hashes.get(id).copied().unwrap_or_default());
                    let taken_odds = self.refine(guess, features(source, taken_hash, next_hash, false));
                    let next_odds = self.refine(1.0 - guess, features(source, next_hash, taken_hash, true));
                    let probability = match (is_cold(taken), is_cold(next)) {
                        (true, false) => UNLIKELY,
                        (false, true) => 1.0 - UNLIKELY,
                        _ => taken_odds / (taken_odds + next_odds).max(f32::MIN_POSITIVE),
                    };
                    odds.extend([probability, 1.0 - probability]);
                }
                // A conditional tail call.
                [_] if block.jumps_out() => odds.push(0.6),
                [_] if block.exit == Exit::Fall && is_dead_end(graph, from) => odds.push(0.0),
                ref all => odds.extend(all.iter().map(|_| 1.0 / all.len() as f32)),
            }
        }
        odds
    }
}

/// Whether the block traps, or ends in a call that reports a failure and never returns.
fn is_dead_end(graph: &FunctionGraph, id: BlockId) -> bool {
    const FAILURES: [&[u8]; 6] =
        [b"abort", b"exit", b"__assert_fail", b"__stack_chk_fail", b"__cxa_throw", b"_Unwind_Resume"];
    let block = graph.cfg.block(id);
    let last_call = graph.cfg.sites(id).last().filter(|site| site.flow.is_call() && site.end() == block.end());
    let is_failure =
        |name: &[u8]| FAILURES.contains(&name) || (name.starts_with(b"_ZSt") && name.get(6..14) == Some(b"__throw_"));
    block.exit == Exit::Stop
        || last_call.is_some_and(|call| block.next.is_none() || is_failure(callee_name(graph.program, call)))
}
