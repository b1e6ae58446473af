//! Carries the counts of one version of a function over to another.

use super::CallCount;
use super::blocks::{Pairing, Shape, UNPAIRED};
use super::counts::{Counts, graph_of};
use super::graph::Graph;
use super::inference::{Evidence, Known, SURE, infer};
use super::odds::Lore;
use super::target::{Target, is_transfer};
use crate::profile::{BlockHash, EdgeProfile, FunctionProfile};
use crate::program::{Arrivals, Cfg, Exit, FunctionId};

/// The score of a pair of blocks that may well be wrong.
const DOUBTFUL: i32 = 8;

/// By how much one way round of a branch's successors has to beat the other.
const CLEAR_LEAD: i32 = 6;

/// A function of the binary.
pub struct Version<'a> {
    pub target: &'a Target<'a>,
    pub cfg: &'a Cfg,
    /// Of the same kind as the profile's.
    pub hashes: Vec<BlockHash>,
    pub lore: &'a Lore,
}

fn shape_of(profile: &FunctionProfile) -> Shape {
    let graph = Graph::new(profile.blocks.len(), profile.edges.iter().map(|edge| (edge.from, edge.to)));
    let (hashes, instructions) = profile.blocks.iter().map(|block| (block.hash, block.instructions)).unzip();
    Shape::new(hashes, instructions, &graph)
}

impl Version<'_> {
    /// `profile` must be tidy. `callee` says what became of each function that it calls.
    ///
    /// A piece, such as `f.part.0`, only adds to the blocks that it shares with the function: it was never a call of it.
    pub fn project(
        &self,
        profile: &FunctionProfile,
        is_piece: bool,
        callee: impl Fn(u32) -> Option<FunctionId>,
    ) -> Counts {
        let graph = graph_of(self.cfg);
        let mut evidence = Evidence::none(&graph, self.lore.odds(self.target, self.cfg, &graph, &self.hashes));
        evidence.entries = Known::Count(profile.entries, SURE);
        if profile.blocks.is_empty() {
            return infer(self.target, self.cfg, &graph, &evidence);
        }
        let old = shape_of(profile);
        let new =
            Shape::new(self.hashes.clone(), self.cfg.blocks.iter().map(|block| block.instructions).collect(), &graph);
        let pairing = Pairing::new(&old, &new);
        for (block, &from) in graph.blocks().zip(&pairing.to_old).filter(|(_, from)| **from != UNPAIRED) {
            let trust = ((pairing.score(from, block) - DOUBTFUL) / 2).clamp(1, SURE.into()) as u8;
            evidence.blocks[block as usize] = Known::Count(profile.blocks[from as usize].count, trust);
            for (old_edge, new_edge) in pair_edges(&pairing, &old.graph, from, &new.graph, block) {
                evidence.edges[new_edge] = Known::Count(profile.edges[old_edge].count, trust);
            }
        }
        let mut counts =
            if is_piece { self.copy(&graph, &evidence) } else { infer(self.target, self.cfg, &graph, &evidence) };
        self.add_indirect(profile, &pairing, callee, &mut counts);
        counts
    }

    fn copy(&self, graph: &Graph, evidence: &Evidence) -> Counts {
        let count = |known: &Known| if let &Known::Count(count, _) = known { count } else { 0 };
        let edges: Vec<u64> = evidence.edges.iter().map(count).collect();
        Counts::new(self.target, self.cfg, graph, 0, evidence.blocks.iter().map(count).collect(), &edges)
    }

    /// Where indirect jumps and calls went, which no graph shows.
    fn add_indirect(
        &self,
        profile: &FunctionProfile,
        pairing: &Pairing,
        callee: impl Fn(u32) -> Option<FunctionId>,
        counts: &mut Counts,
    ) {
        let blocks = &counts.blocks;
        let warm =
            |old: u32| Some(pairing.to_new[old as usize]).filter(|&new| new != UNPAIRED && blocks[new as usize] > 0);
        let jumps = profile.edges.iter().filter_map(|edge| {
            let from = warm(edge.from).filter(|&from| self.cfg.block(from).exit == Exit::Indirect)?;
            let to = warm(edge.to).filter(|&to| self.cfg.block(to).arrivals.has(Arrivals::LABEL))?;
            Some(EdgeProfile { from, to, count: edge.count.min(blocks[from as usize]) }).filter(|edge| edge.count > 0)
        });
        counts.edges.extend(jumps);
        let calls = profile.calls.iter().filter_map(|call| {
            let block = warm(call.block)?;
            let site = self.cfg.sites(block).iter().filter(|site| is_transfer(site));
            let address = self.cfg.block(block).address + u64::from(call.offset);
            let site = site.min_by_key(|site| site.address.abs_diff(address)).filter(|site| !site.flow.is_direct())?;
            let callee = callee(call.callee).filter(|_| self.target.callee(site).is_none())?;
            Some(CallCount { block, site: site.address, callee, count: call.count.min(blocks[block as usize]) })
        });
        counts.calls.extend(calls);
    }
}

/// The edges of two paired blocks that correspond, by number.
fn pair_edges(pairing: &Pairing, old: &Graph, from: u32, new: &Graph, block: u32) -> Vec<(usize, usize)> {
    let (old_edges, new_edges) = (old.edges_from(from), new.edges_from(block));
    if (old_edges.len(), new_edges.len()) == (2, 2) {
        // Even if neither successor is paired, one way round is usually the more alike.
        let agreement = |old_edge, new_edge| match (old.target(old_edge), new.target(new_edge)) {
            (old, new) if pairing.to_new[old as usize] == new => pairing.score(old, new).max(0) + 4,
            (old, new) => pairing.likeness(old, new),
        };
        let (a, b) = (old_edges.start, new_edges.start);
        let lead = agreement(a, b) + agreement(a + 1, b + 1) - agreement(a, b + 1) - agreement(a + 1, b);
        return match lead {
            _ if lead.abs() < CLEAR_LEAD => Vec::new(),
            1.. => vec![(a, b), (a + 1, b + 1)],
            _ => vec![(a, b + 1), (a + 1, b)],
        };
    }
    if new_edges.len() < 2 || old_edges.len() < 2 {
        return Vec::new();
    }
    let mut by_target: Vec<(u32, usize)> =
        old_edges.map(|edge| (pairing.to_new[old.target(edge) as usize], edge)).collect();
    by_target.sort_unstable();
    let old_edge = |to: u32| by_target.binary_search_by_key(&to, |edge| edge.0).ok().map(|at| by_target[at].1);
    new_edges.filter_map(|edge| Some((old_edge(new.target(edge))?, edge))).collect()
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
