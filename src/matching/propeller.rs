//! Propeller's profiles, which count by the compiler's block ids, in both directions.
//!
//! The compiler's blocks are not ours: it ends one after a call that may throw, and not between a `jcc` and a `jmp`.
//! So its graph is derived from ours through the block address map, and counts pass along the edges that both have.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use super::block_map::{self, CompilerBlock};
use super::blocks::{Pairing, Shape, UNPAIRED};
use super::counts::{Counts, Entry, Outcome, graph_of};
use super::functions::{Matcher, Pair, Record};
use super::graph::Graph;
use super::inference::{Evidence, Known, SURE, infer};
use super::odds::Lore;
use super::source::unit_names;
use super::target::Target;
use super::{Annotated, Matching, callees};
use crate::layout;
use crate::names;
use crate::profile::{BlockHash, PropellerFunction, PropellerId, PropellerPlan, add};
use crate::program::Cfg;

/// The count of a block that a cluster lists, in a profile without counts.
const LISTED: u64 = 1000;

type Ends = (u32, u32);
type Map = [(u64, Vec<CompilerBlock>)];

/// A function in the compiler's blocks, which are named by their index in the map.
struct Compiled<'a> {
    blocks: &'a [CompilerBlock],
    /// Each edge, and the same edge of ours unless it lies within one of our blocks.
    edges: Vec<(Ends, Option<Ends>)>,
}

impl<'a> Compiled<'a> {
    fn new(map: &'a Map, cfg: &Cfg) -> Option<Self> {
        let blocks = &map[map.binary_search_by_key(&cfg.block(0).address, |function| function.0).ok()?].1;
        let mut starts: Vec<(u64, u32)> = blocks.iter().map(|block| block.code.start).zip(0..).collect();
        starts.sort_unstable();
        // An empty block shares its address with the next, and comes first.
        let at = |address: u64| {
            starts.get(starts.partition_point(|start| start.0 < address)).filter(|start| start.0 == address)
        };
        let mut edges = Vec::new();
        for (index, block) in (0..).zip(blocks) {
            let own =
                cfg.block_containing(block.code.start).zip(cfg.block_containing(block.code.end.saturating_sub(1)));
            let own = own.filter(|_| !block.code.is_empty()).map_or(0..0, |(first, last)| first..last + 1);
            let ends_inside = own.clone().last().is_none_or(|last| block.code.end < cfg.block(last).end());
            if ends_inside && block.can_fall_through && (index as usize + 1) < blocks.len() {
                edges.push(((index, index + 1), None));
            }
            for from in own.filter(|&from| cfg.block(from).end() <= block.code.end) {
                edges.extend(
                    cfg.successors(from)
                        .filter_map(|to| Some(((index, at(cfg.block(to).address)?.1), Some((from, to))))),
                );
            }
        }
        (!blocks.is_empty()).then_some(Compiled { blocks, edges })
    }

    fn hashes(&self) -> BTreeMap<u32, u64> {
        self.blocks.iter().rev().filter_map(|block| Some((block.id, block.hash?))).collect()
    }

    /// Whether the profile's ids mean the same here, as far as hashes can tell.
    fn is_same(&self, profile: &PropellerFunction) -> bool {
        let hashes = self.hashes();
        let agrees = |(id, &hash): (&u32, &u64)| hashes.get(id).is_some_and(|&own| stable(own) == stable(hash));
        hashes.is_empty() || profile.hashes.iter().all(agrees)
    }

    /// The profile's base id of each block.
    fn old_ids(&self, profile: &PropellerFunction, counts: &BaseCounts) -> Vec<Option<u32>> {
        if self.is_same(profile) {
            return self.blocks.iter().map(|block| Some(block.id)).collect();
        }
        // A hash starts with the number of instructions before the block, which restores their order.
        let mut ids: Vec<u32> = profile.hashes.keys().copied().collect();
        ids.sort_by_key(|id| profile.hashes[id] & 0xffff);
        let indices: BTreeMap<u32, u32> = ids.iter().copied().zip(0..).collect();
        let edges = counts.edges.keys().filter_map(|(from, to)| Some((*indices.get(from)?, *indices.get(to)?)));
        let old = shape(ids.iter().map(|id| profile.hashes[id]), edges);
        let new = shape(self.blocks.iter().map(|block| block.hash.unwrap_or(0)), self.edges.iter().map(|edge| edge.0));
        Pairing::new(&old, &new).to_old.iter().map(|&old| (old != UNPAIRED).then(|| ids[old as usize])).collect()
    }
}

/// The opcode and neighbour parts of a hash.
fn stable(hash: u64) -> u64 {
    hash & 0xffff_0000_ffff_0000
}

fn shape(hashes: impl Iterator<Item = u64>, edges: impl Iterator<Item = (u32, u32)> + Clone) -> Shape {
    let recut = |hash: u64| BlockHash {
        strict: (hash >> 32) as u16,
        loose: (hash >> 16) as u16,
        test: (hash >> 48) as u16,
        anchor: 0,
    };
    let hashes: Vec<BlockHash> = hashes.map(recut).collect();
    let (sizes, graph) = (vec![0; hashes.len()], Graph::new(hashes.len(), edges));
    Shape::new(hashes, sizes, &graph)
}

/// Counts by base id, those of clones added in.
#[derive(Default)]
struct BaseCounts {
    blocks: BTreeMap<u32, u64>,
    edges: BTreeMap<(u32, u32), u64>,
    /// Made up from clusters, which say only what is hot and what follows what.
    is_made_up: bool,
}

impl BaseCounts {
    fn new(profile: &PropellerFunction) -> Self {
        let mut counts = BaseCounts::default();
        profile.blocks.iter().for_each(|(id, &count)| add(counts.blocks.entry(id.base).or_default(), count));
        profile
            .edges
            .iter()
            .for_each(|((from, to), &count)| add(counts.edges.entry((from.base, to.base)).or_default(), count));
        if counts.blocks.values().all(|&count| count == 0) {
            counts.is_made_up = true;
            for cluster in profile.plan().iter().flat_map(|plan| &plan.clusters) {
                counts.blocks.extend(cluster.iter().map(|id| (id.base, LISTED)));
                counts.edges.extend(cluster.windows(2).map(|pair| ((pair[0].base, pair[1].base), LISTED)));
            }
        }
        counts
    }

    fn weight(&self) -> f64 {
        self.blocks.values().map(|&count| count as f64 * super::addresses::INSTRUCTIONS_PER_BRANCH).sum()
    }
}

pub fn attach<'a>(target: &Target, functions: &'a [PropellerFunction]) -> Result<Outcome<'a>> {
    let map = block_map::read(target.program.elf)?;
    let counts: Vec<BaseCounts> = functions.par_iter().map(BaseCounts::new).collect();
    target.index();
    let record = |(profile, counts): (&'a PropellerFunction, &BaseCounts)| {
        let is_known = |name: &&String| target.family(&names::canonical(name)).next().is_some();
        let name = profile.names.iter().find(is_known).or(profile.names.first()).map_or("", String::as_str);
        Record { name, file: &profile.module, weight: counts.weight(), ..Record::default() }
    };
    let records: Vec<Record> = functions.iter().zip(&counts).map(record).collect();
    let likeness = |record: usize, cfg: &Cfg| {
        let Some(compiled) = Compiled::new(&map, cfg) else { return 0.0 };
        let mut ids: Vec<u32> = compiled.old_ids(&functions[record], &counts[record]).into_iter().flatten().collect();
        ids.retain(|id| counts[record].blocks.contains_key(id));
        ids.len() as f32 / counts[record].blocks.len().max(1) as f32
            * if compiled.is_same(&functions[record]) { 1.0 } else { 0.8 }
    };
    let pairs = Matcher::new(target, &records, &likeness, &[]).run(false);

    let place = |index: usize| {
        let place = |pair: &Pair| place(target, &map, &functions[index], &counts[index], pair);
        let (counts, changed): (Vec<Counts>, Vec<bool>) =
            pairs[index].iter().filter(|pair| !pair.is_piece).filter_map(place).unzip();
        let stage = pairs[index].first().map(|pair| pair.stage).filter(|_| !counts.is_empty());
        let Record { name, weight, .. } = records[index];
        (counts, Entry { name: Cow::Borrowed(name), weight, stage, has_changed: changed.contains(&true) })
    };
    let (counts, entries): (Vec<_>, _) = (0..functions.len()).into_par_iter().map(place).unzip();
    let mut outcome = Outcome { is_sampled: true, counts: counts.concat(), entries, ..Outcome::default() };
    callees::warm(target, &mut outcome, &[], &Lore::default(), |_| Vec::new());
    Ok(outcome)
}

/// The counts, and whether the function has changed.
fn place(
    target: &Target,
    map: &Map,
    profile: &PropellerFunction,
    counts: &BaseCounts,
    pair: &Pair,
) -> Option<(Counts, bool)> {
    let entries = counts.blocks.get(&0).copied().unwrap_or(0);
    let Ok(cfg) = target.cfg(pair.function) else {
        return Some((Counts::pinned(pair.function, entries, counts.weight() as u64), false));
    };
    let (compiled, graph) = (Compiled::new(map, cfg)?, graph_of(cfg));
    let (ids, is_same) = (compiled.old_ids(profile, counts), compiled.is_same(profile));
    let trust = if is_same { SURE } else { SURE / 2 };
    let mut evidence = Evidence::none(&graph, Lore::default().odds(target, cfg, &graph, &[]));
    let mut listed = Vec::new();
    for (block, id) in compiled.blocks.iter().zip(&ids) {
        let (Some(own), Some(id)) = (cfg.block_at(block.code.start).filter(|_| !block.code.is_empty()), id) else {
            continue;
        };
        match counts.blocks.get(id).copied().unwrap_or(0) {
            1.. if counts.is_made_up => listed.push(own),
            count => evidence.blocks[own as usize] = Known::Count(count, trust),
        }
    }
    for &((from, to), own) in &compiled.edges {
        let (Some(from), Some(to), Some((own_from, own_to))) = (ids[from as usize], ids[to as usize], own) else {
            continue;
        };
        let edge = graph.edges_from(own_from).find(|&edge| graph.target(edge) == own_to)?;
        match counts.edges.get(&(from, to)) {
            Some(&count) => evidence.edges[edge] = Known::Count(count, trust),
            None if is_same && !counts.is_made_up && !counts.edges.is_empty() => {
                evidence.edges[edge] = Known::Count(0, 1)
            }
            None => {}
        }
    }
    if counts.is_made_up {
        evidence.entries = Known::Count(LISTED, 1);
    }
    let mut placed = infer(target, cfg, &graph, &evidence);
    listed.into_iter().for_each(|block| placed.blocks[block as usize] = placed.blocks[block as usize].max(1));
    placed.scale(pair.share);
    Some((placed, !is_same))
}

pub fn export(target: &Target, matching: &Matching) -> Result<Vec<PropellerFunction>> {
    let program = target.program;
    let map = block_map::read(program.elf)?;
    let units = unit_names(program.elf);
    target.index();
    let export = |function: &Annotated| {
        let own = program.function(function.cfg.function);
        let mut profile = counts_by_id(&Compiled::new(&map, &function.cfg).filter(|_| !own.name.is_empty())?, function);
        profile.names = program
            .names(own.regions[0])
            .iter()
            .filter(|name| name.is_function)
            .map(|name| name.text.to_string())
            .collect();
        // Without debug information clang matches no module at all, so one is named only where it is needed.
        let has_namesake = target
            .family(&names::canonical(&own.name))
            .any(|(region, name)| region != own.regions[0] && name.text == own.name);
        if has_namesake && !own.file.is_empty() {
            let unit = units[..units.partition_point(|(code, _)| code.start <= own.address)]
                .last()
                .filter(|(code, _)| code.contains(&own.address));
            profile.module = unit.map_or(&*own.file, |(_, name)| name).trim_start_matches("./").to_owned();
        }
        Some(profile).filter(|profile| !profile.names.is_empty())
    };
    let mut functions: Vec<PropellerFunction> = matching.functions.par_iter().filter_map(export).collect();
    // clang refuses a function that is given twice, so of namesakes that it could not tell apart the hottest stays.
    let heat = |function: &PropellerFunction| std::cmp::Reverse(function.blocks.values().max().copied());
    functions.sort_by(|a, b| (&a.names[0], &a.module, heat(a)).cmp(&(&b.names[0], &b.module, heat(b))));
    functions.dedup_by(|a, b| (&a.names[0], &a.module) == (&b.names[0], &b.module));
    Ok(functions)
}

fn counts_by_id(compiled: &Compiled, function: &Annotated) -> PropellerFunction {
    let count = |block: &CompilerBlock| {
        function.cfg.block_containing(block.code.start).map_or(0, |own| function.blocks[own as usize])
    };
    let node =
        |block: &CompilerBlock| layout::Node { size: (block.code.end - block.code.start) as u32, count: count(block) };
    let nodes: Vec<layout::Node> = compiled.blocks.iter().map(node).collect();
    let edge = |&((from, to), own): &(_, Option<_>)| layout::Edge {
        from,
        to,
        count: own.map_or(nodes[from as usize].count, |(from, to)| function.edge(from, to)),
    };
    let edges: Vec<layout::Edge> = compiled.edges.iter().map(edge).collect();

    let id = |index: u32| PropellerId { base: compiled.blocks[index as usize].id, clone: 0 };
    let mut profile = PropellerFunction { hashes: compiled.hashes(), ..PropellerFunction::default() };
    let mut cluster = Vec::new();
    for index in layout::order_blocks(&nodes, &edges, &layout::Weights::default()) {
        let count = profile.blocks.entry(id(index)).or_default();
        cluster.extend((*count == 0 && nodes[index as usize].count > 0).then(|| id(index)));
        add(count, nodes[index as usize].count);
    }
    for edge in edges.iter().filter(|edge| edge.count > 0) {
        add(profile.edges.entry((id(edge.from), id(edge.to))).or_default(), edge.count);
    }
    profile.plans.insert(PropellerPlan { clusters: vec![cluster], ..PropellerPlan::default() }, 1);
    profile
}
