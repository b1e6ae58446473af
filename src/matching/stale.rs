//! Carries the counts of one version of a function over to another.

use rustc_hash::FxHashMap;

use super::blocks::{BlockPairs, HashedGraph};
use super::code::{callee, transfer_near};
use super::graph::{Digraph, FunctionGraph};
use super::inference::{Evidence, Known, SURE};
use super::odds::BranchPredictor;
use super::{CallCount, FunctionCounts};
use crate::profile::{ByBlock, CallProfile, EdgeProfile, FunctionProfile};
use crate::program::{Arrivals, BlockHash, BlockId, Exit, FunctionId};

/// The score of a pair of blocks that may well be wrong.
const DOUBTFUL: i32 = 8;

/// By how much one way round of a branch's successors has to beat the other.
const CLEAR_LEAD: i32 = 6;

/// Says what became of the function that a call went to.
pub type PairedCallee<'a> = &'a dyn Fn(&CallProfile) -> Option<FunctionId>;

/// A function of the binary, and the tidy profile of an earlier version.
pub struct Stale<'a> {
    pub graph: FunctionGraph<'a>,
    /// Of the same kind as the profile's.
    pub hashes: ByBlock<BlockHash>,
    pub profile: &'a FunctionProfile,
    /// One of the two is only a piece, such as `f.part.0`. It was never a call of the other, and only adds to the
    /// blocks that they share.
    pub is_piece: bool,
}

impl Stale<'_> {
    pub fn project(&self, predictor: &BranchPredictor, paired: PairedCallee) -> FunctionCounts {
        let Self { graph, hashes, profile, .. } = self;
        let mut evidence = Evidence::with_odds(graph, predictor.odds(graph, hashes));
        evidence.entries = Known::Count(profile.entries, SURE);
        if profile.blocks.is_empty() {
            return evidence.infer();
        }
        let old_blocks = profile.blocks.iter().map(|block| (block.hash, block.instructions));
        let old = HashedGraph::new(old_blocks, profile.edges.iter().map(|edge| (edge.from, edge.to)));
        let new_blocks = hashes.iter().copied().zip(graph.cfg.blocks.iter().map(|block| block.instructions));
        let new = HashedGraph::new(new_blocks, graph.edges());
        let pairs = BlockPairs::new(&old, &new);
        for (block, from) in pairs.to_old.iter_enumerated().filter_map(|(block, &from)| Some((block, from?))) {
            let trust = ((pairs.score(from, block) - DOUBTFUL) / 2).clamp(1, SURE.into()) as u8;
            evidence.blocks[block] = Known::Count(profile.blocks[from].count, trust);
            for (old_edge, new_edge) in pair_edges(&pairs, &old.graph, from, &new.graph, block) {
                evidence.edges[new_edge] = Known::Count(profile.edges[old_edge].count, trust);
            }
        }
        let mut counts = if self.is_piece { evidence.as_it_is() } else { evidence.infer() };

        // Where indirect jumps and calls went, no graph shows.
        let (cfg, blocks) = (graph.cfg, &counts.blocks);
        let warm = |old: BlockId| pairs.to_new[old].filter(|&new| blocks[new] > 0);
        counts.edges.extend(profile.edges.iter().filter(|edge| edge.count > 0).filter_map(|edge| {
            let from = warm(edge.from).filter(|&from| cfg.block(from).exit == Exit::Indirect)?;
            let to = warm(edge.to).filter(|&to| cfg.block(to).arrivals.contains(Arrivals::LABEL))?;
            Some(EdgeProfile { from, to, count: edge.count.min(blocks[from]) })
        }));
        counts.calls.extend(profile.calls.iter().filter_map(|call| {
            let block = warm(call.block)?;
            let site = transfer_near(cfg, block, call.offset).filter(|site| !site.flow.is_direct())?;
            let callee = paired(call).filter(|_| callee(graph.program, site).is_none())?;
            Some(CallCount { block, site: site.address, callee, count: call.count.min(blocks[block]) })
        }));
        counts
    }
}

/// The edges of two paired blocks that correspond, by number.
fn pair_edges(pairs: &BlockPairs, old: &Digraph, from: BlockId, new: &Digraph, block: BlockId) -> Vec<(usize, usize)> {
    let (old_edges, new_edges) = (old.edges_from(from), new.edges_from(block));
    match (old.successors(from), new.successors(block)) {
        ([] | [_], _) | (_, [] | [_]) => Vec::new(),
        (&[a, b], &[x, y]) => {
            // Even if neither successor is paired, one way round is usually the more alike.
            let agreement = |old: BlockId, new| {
                if pairs.to_new[old] == Some(new) { pairs.score(old, new).max(0) + 4 } else { pairs.likeness(old, new) }
            };
            let (old_edges, new_edges) = (old_edges.map(|edge| edge.0), new_edges.map(|edge| edge.0));
            match agreement(a, x) + agreement(b, y) - agreement(a, y) - agreement(b, x) {
                lead if lead.abs() < CLEAR_LEAD => Vec::new(),
                1.. => old_edges.zip(new_edges).collect(),
                _ => old_edges.zip(new_edges.rev()).collect(),
            }
        }
        _ => {
            let by_target: FxHashMap<_, _> = old_edges.map(|(edge, to)| (pairs.to_new[to], edge)).collect();
            new_edges.filter_map(|(edge, to)| Some((*by_target.get(&Some(to))?, edge))).collect()
        }
    }
}

/// The share of two functions' instructions that lie in blocks which both have, from 0 to 1.
pub fn similarity(profile: &FunctionProfile, hashes: impl Iterator<Item = (BlockHash, u32)>) -> f32 {
    let old = profile.blocks.iter().map(|block| (block.hash, block.instructions, false));
    let all = old.chain(hashes.map(|(hash, instructions)| (hash, instructions, true)));
    let mut keyed: Vec<(u64, bool, u32)> = Vec::new();
    for (hash, instructions, is_new) in all {
        keyed.push((hash.loose_bits() >> 16, is_new, instructions.min(8)));
        keyed.extend((hash.anchor != 0).then_some((u64::from(hash.anchor) | 1 << 63, is_new, 8)));
    }
    keyed.sort_unstable();
    let weight = |blocks: &[(u64, bool, u32)]| blocks.iter().map(|block| block.2 as f32).sum::<f32>();
    let shared = keyed.chunk_by(|a, b| a.0 == b.0).map(|same| {
        let (old, new) = same.split_at(same.partition_point(|block| !block.1));
        weight(old).min(weight(new))
    });
    2.0 * shared.sum::<f32>() / weight(&keyed).max(1.0)
}
