//! Propeller's profiles, which count by the compiler's block ids, put onto our blocks through the block address map.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use super::block_map::{self, BlockMap, CompilerGraph};
use super::blocks::{BlockPairs, HashedGraph};
use super::functions::{FunctionMatcher, FunctionPair, ProfiledFunction, RecordScope};
use super::graph::FunctionGraph;
use super::inference::{Evidence, Known, SURE};
use super::{Attached, FunctionCounts, INSTRUCTIONS_PER_BRANCH, MatchTarget, RecordMatch, callees, static_odds};
use crate::names;
use crate::profile::{Accuracy, ByBlock, ByRecord, PropellerFunction, RecordId, add};
use crate::program::{BlockHash, BlockId, Cfg};

/// The count of a block that a cluster lists, in a profile without counts.
const LISTED: u64 = 1000;

pub fn attach<'a>(target: &MatchTarget, functions: &'a [PropellerFunction]) -> Result<Attached> {
    let (map, index) = (block_map::read(target.elf)?, target.name_index());
    let counts: ByRecord<_> = functions.par_iter().map(BaseCounts::new).collect::<Vec<_>>().into();
    let record = |counts: &BaseCounts<'a>| {
        let PropellerFunction { names, module, .. } = counts.profile;
        let is_known = |name: &&String| index.family(target, &names::canonical(name)).next().is_some();
        let name = names.iter().find(is_known).or(names.first()).map_or("", String::as_str);
        ProfiledFunction::new(name, module, counts.weight())
    };
    let records = counts.iter().map(record).collect();
    let likeness = |id: RecordId, cfg: &Cfg| CompilerGraph::new(&map, cfg).map_or(0.0, |code| counts[id].fit(&code));
    let pairs = FunctionMatcher::new(target, &records, &likeness, &[]).run(RecordScope::Symbol);

    let place = |record: RecordId| {
        let whole = pairs[record].iter().filter(|pair| !pair.is_piece);
        let placed = whole.filter_map(|pair| counts[record].place(target, &map, pair));
        let (counts, changed): (Vec<_>, Vec<_>) = placed.unzip();
        let stage = pairs[record].first().map(|pair| pair.stage).filter(|_| !counts.is_empty());
        let ProfiledFunction { name, weight, .. } = records[record];
        (counts, RecordMatch { name: name.into(), weight, stage, has_changed: changed.contains(&true) })
    };
    let (counts, records): (Vec<_>, _) = (0..functions.len()).into_par_iter().map(RecordId::new).map(place).unzip();
    let mut part = Attached::new(Accuracy::Sampled, counts.concat(), records);
    callees::warm(target, &mut part, &[], &static_odds);
    Ok(part)
}

/// A function's counts by base id, those of clones added in.
struct BaseCounts<'a> {
    profile: &'a PropellerFunction,
    blocks: BTreeMap<u32, u64>,
    edges: BTreeMap<(u32, u32), u64>,
    /// Made up from clusters, which say only what is hot and what follows what.
    is_made_up: bool,
}

impl<'a> BaseCounts<'a> {
    fn new(profile: &'a PropellerFunction) -> Self {
        let (mut blocks, mut edges) = (BTreeMap::new(), BTreeMap::new());
        profile.blocks.iter().for_each(|(id, &count)| add(blocks.entry(id.base).or_default(), count));
        profile
            .edges
            .iter()
            .for_each(|((from, to), &count)| add(edges.entry((from.base, to.base)).or_default(), count));
        let is_made_up = blocks.values().all(|&count| count == 0);
        for cluster in profile.plan().iter().filter(|_| is_made_up).flat_map(|plan| &plan.clusters) {
            blocks.extend(cluster.iter().map(|id| (id.base, LISTED)));
            edges.extend(cluster.windows(2).map(|pair| ((pair[0].base, pair[1].base), LISTED)));
        }
        Self { profile, blocks, edges, is_made_up }
    }

    fn weight(&self) -> f64 {
        self.blocks.values().map(|&count| count as f64 * INSTRUCTIONS_PER_BRANCH).sum()
    }

    /// Whether the profile's ids mean the same in this code, as far as hashes can tell.
    fn is_same(&self, code: &CompilerGraph) -> bool {
        let (hashes, stable) = (code.hashes(), |hash: &u64| hash & PropellerFunction::STABLE_HASH_BITS);
        hashes.is_empty()
            || self.profile.hashes.iter().all(|(id, hash)| hashes.get(id).map(stable) == Some(stable(hash)))
    }

    /// The profile's base id of each block of the code.
    fn old_ids(&self, code: &CompilerGraph) -> ByBlock<Option<u32>> {
        if self.is_same(code) {
            return code.blocks.iter().map(|block| Some(block.id)).collect();
        }
        // A hash starts with the number of instructions before the block, which restores their order.
        let mut ids: ByBlock<u32> = self.profile.hashes.keys().copied().collect();
        ids.sort_by_key(|id| self.profile.hashes[id] & 0xffff);
        let blocks: BTreeMap<u32, BlockId> = ids.iter_enumerated().map(|(block, &id)| (id, block)).collect();
        let recut = |hash: u64| {
            let [strict, loose, test] = [32, 16, 48].map(|shift| (hash >> shift) as u16);
            (BlockHash { strict, loose, test, anchor: 0 }, 0)
        };
        let edges = self.edges.keys().filter_map(|(from, to)| Some((*blocks.get(from)?, *blocks.get(to)?)));
        let old = HashedGraph::new(ids.iter().map(|id| recut(self.profile.hashes[id])), edges);
        let edges = code.edges.iter().map(|edge| (edge.from, edge.to));
        let new = HashedGraph::new(code.blocks.iter().map(|block| recut(block.hash.unwrap_or(0))), edges);
        BlockPairs::new(&old, &new).to_old.iter().map(|old| old.map(|old| ids[old])).collect()
    }

    fn fit(&self, code: &CompilerGraph) -> f32 {
        let found = self.old_ids(code).iter().flatten().filter(|id| self.blocks.contains_key(id)).count();
        found as f32 / self.blocks.len().max(1) as f32 * if self.is_same(code) { 1.0 } else { 0.8 }
    }

    /// The counts, and whether the function has changed.
    fn place(&self, target: &MatchTarget, map: &BlockMap, pair: &FunctionPair) -> Option<(FunctionCounts, bool)> {
        let count_of = |id| self.blocks.get(&id).copied().unwrap_or(0);
        let Ok(cfg) = target.cfg(pair.function) else {
            return Some((FunctionCounts::pinned(pair.function, count_of(0), self.weight() as u64), false));
        };
        let (code, graph) = (CompilerGraph::new(map, cfg)?, FunctionGraph::new(target, cfg));
        let (ids, is_same) = (self.old_ids(&code), self.is_same(&code));
        let trust = if is_same { SURE } else { SURE / 2 };
        let (mut evidence, mut listed) = (Evidence::new(&graph), Vec::new());
        for (block, &id) in code.blocks.iter().zip(&ids).filter(|(block, _)| !block.code.is_empty()) {
            match cfg.block_at(block.code.start).zip(id.map(count_of)) {
                Some((own, 1..)) if self.is_made_up => listed.push(own),
                Some((own, count)) => evidence.blocks[own] = Known::Count(count, trust),
                None => {}
            }
        }
        let lists_all_edges = is_same && !self.is_made_up && !self.edges.is_empty();
        for edge in &code.edges {
            let (Some(ends), Some((from, to))) = (ids[edge.from].zip(ids[edge.to]), edge.own) else { continue };
            match self.edges.get(&ends) {
                Some(&count) => evidence.edges[graph.edge(from, to)?] = Known::Count(count, trust),
                None if lists_all_edges => evidence.edges[graph.edge(from, to)?] = Known::Count(0, 1),
                None => {}
            }
        }
        if self.is_made_up {
            evidence.entries = Known::Count(LISTED, 1);
        }
        let mut placed = evidence.infer();
        listed.into_iter().for_each(|block| placed.blocks[block] = placed.blocks[block].max(1));
        placed.scale(pair.share);
        Some((placed, !is_same))
    }
}
