//! BOLT's YAML, which has offsets like fdata and also hashes.
//!
//! A function that still fits its offsets is read by them, exactly. Any other is matched block by block, with BOLT's
//! hashes computed for the new code.

use std::borrow::Cow;

use rayon::prelude::*;

use super::attach_symbols;
use super::symbols::Spelling;
use super::view::{View, blank_hash};
use crate::matching::addresses::{Observations, Tolerance};
use crate::matching::counts::{Entry, Outcome};
use crate::matching::graphs::{Hashes, Set};
use crate::matching::target::{Target, is_call};
use crate::names;
use crate::profile::*;
use crate::program::{Cfg, FunctionId};

pub fn attach<'a>(target: &Target, part: &YamlProfile) -> Outcome<'a> {
    let symbols = symbols(part);
    let is_exact = part.collection == Collection::Counters;
    let observations = Observations { is_exact, is_vague: true, tolerance: Tolerance::None, ..Observations::default() };
    let (mut outcome, functions) = attach_symbols(target, &symbols, observations);
    outcome.entries.truncate(part.functions.len());

    let is_stale = |entry: &Entry| entry.stage.is_none() && entry.weight > 0.0;
    let mut stale_functions: Vec<FunctionId> =
        outcome.entries.iter().zip(&functions).filter(|(entry, _)| is_stale(entry)).filter_map(|(_, id)| *id).collect();
    stale_functions.sort_unstable();
    let is_fresh = |id: &FunctionId| stale_functions.binary_search(id).is_err();
    outcome.counts.retain(|counts| is_fresh(&counts.function));
    let is_redone: Vec<bool> = (outcome.entries.iter().zip(&functions))
        .map(|(entry, id)| {
            (is_stale(entry) || id.is_some_and(|id| !is_fresh(&id))) && names::fragment_parent(&entry.name).is_none()
        })
        .collect();

    // Fresh functions stay in the list, without a name, so that calls can keep their indices.
    let graph = |(function, &is_redone): (&YamlFunction, &bool)| {
        if is_redone { graph(part, function) } else { FunctionProfile::default() }
    };
    let graphs: Vec<FunctionProfile> = part.functions.par_iter().zip(&is_redone).map(graph).collect();
    let taken: Vec<FunctionId> = outcome.counts.iter().map(|counts| counts.function).collect();
    let hashes = |cfg: &Cfg| hashes(target, cfg, part.xxh3);
    let stale = Set { target, functions: &graphs, first: 0, hashes: Hashes::Foreign(&hashes) }.attach(&taken);

    let entry = |((fresh, stale), is_redone): ((Entry, Entry), bool)| {
        let (stage, has_changed) = if is_redone { (stale.stage, true) } else { (fresh.stage, fresh.has_changed) };
        Entry { name: Cow::Owned(fresh.name.into_owned()), weight: fresh.weight, stage, has_changed }
    };
    let entries = outcome.entries.into_iter().zip(stale.entries).zip(is_redone).map(entry).collect();
    outcome.counts.extend(stale.counts);
    Outcome { is_sampled: !is_exact, counts: outcome.counts, entries, inferred: stale.inferred, warnings: Vec::new() }
}

/// The offset of each listed block. A hash has only the low 16 bits, but in address order they can be carried.
fn offsets(function: &YamlFunction, is_depth_first: bool) -> Vec<u64> {
    let carry = |previous: &mut u64, block: &YamlBlock| {
        let low = block.hash & 0xffff;
        *previous = if is_depth_first { low } else { *previous + (low.wrapping_sub(*previous) & 0xffff) };
        Some(*previous)
    };
    function.blocks.iter().scan(0, carry).collect()
}

/// BOLT stores samples times 1000.
fn samples(block: &YamlBlock) -> u64 {
    block.samples.div_ceil(1000)
}

/// The functions as fdata would have them, and after them the outside.
fn symbols(part: &YamlProfile) -> Vec<FdataSymbol> {
    let outside = part.functions.len() as u32;
    let line = |from, symbol, to, count| FdataBranch { from, symbol, to, count, mispredicted: 0 };
    let convert = |(index, function): (usize, &YamlFunction)| {
        let offsets = offsets(function, part.depth_first);
        let offset = |id: u32| function.blocks.binary_search_by_key(&id, |block| block.id).ok().map(|at| offsets[at]);
        let edges = function.edges.iter().filter(|edge| edge.count > 0);
        let edges = edges.filter_map(|edge| Some(line(offset(edge.from)?, index as u32, offset(edge.to)?, edge.count)));
        let calls = function.calls.iter().filter_map(|call| {
            let callee = if call.entry == 0 { call.callee.min(outside) } else { outside };
            Some(line(offset(call.block)? + u64::from(call.offset), callee, 0, call.count))
        });
        let samples = function.blocks.iter().zip(&offsets).map(|(block, &at)| Sample { at, count: samples(block) });
        let samples = samples.filter(|sample| sample.count > 0).collect();
        let others = function.blocks.iter().zip(&offsets).filter(|(block, offset)| block.entries > 0 && **offset > 0);
        let arrivals: Vec<_> = others.map(|(block, &to)| line(0, index as u32, to, block.entries)).collect();
        (
            FdataSymbol {
                name: function.name.clone(),
                branches: edges.chain(calls).collect(),
                samples,
                loads: Vec::new(),
            },
            arrivals,
        )
    };
    let (mut symbols, arrivals): (Vec<_>, Vec<_>) = part.functions.par_iter().enumerate().map(convert).unzip();
    let mut branches = arrivals.concat();
    if part.collection != Collection::Samples {
        // BOLT counts loops back to the first block as entries.
        let mut unexplained: Vec<u64> = part.functions.iter().map(|function| function.entries).collect();
        for branch in symbols
            .iter()
            .flat_map(|symbol| &symbol.branches)
            .filter(|branch| branch.to == 0 && branch.symbol < outside)
        {
            unexplained[branch.symbol as usize] = unexplained[branch.symbol as usize].saturating_sub(branch.count);
        }
        branches.extend((0..).zip(unexplained).map(|(index, count)| line(0, index, 0, count)));
    }
    symbols.push(FdataSymbol { branches, ..FdataSymbol::default() });
    symbols
}

/// BOLT's hash of a block, recut into our parts. Its strict part changes whenever data moves, and is not used.
fn recut(hash: u64, instructions: u32, anchor: u16, is_xxh3: bool) -> BlockHash {
    let (loose, before, after) = ((hash >> 16) as u16, (hash >> 48) as u8, (hash >> 56) as u8);
    match is_xxh3 {
        true if loose == blank_hash() => BlockHash::default(),
        true => BlockHash {
            strict: u16::from_le_bytes([instructions as u8, before]),
            loose,
            test: u16::from_le_bytes([after, 1]),
            anchor,
        },
        false => BlockHash { strict: 0, loose: instructions as u16, test: 0, anchor },
    }
}

fn hashes(target: &Target, cfg: &Cfg, is_xxh3: bool) -> Vec<BlockHash> {
    let function = target.program.function(cfg.function);
    let view = View::new(target, cfg, function.regions[0]);
    let hash = |id| {
        let block = cfg.block(id);
        if u64::from(block.offset) >= function.size || block.hash == BlockHash::default() {
            return block.hash;
        }
        let own = &view.blocks[view.block_containing(block.address) as usize];
        let callees = cfg.sites(id).iter().filter(|site| is_call(site) && target.callee(site).is_some());
        let anchor = callees.fold(0u16, |sum, site| sum.wrapping_add(names::anchor(target.callee_name(site))));
        recut(own.hash, own.instructions, anchor, is_xxh3)
    };
    cfg.ids().map(hash).collect()
}

/// The function as a graph. Blocks that never ran are not listed, so they have no hash and pair with nothing.
fn graph(part: &YamlProfile, function: &YamlFunction) -> FunctionProfile {
    let mut ids: Vec<u32> = function
        .blocks
        .iter()
        .map(|block| block.id)
        .chain(function.edges.iter().map(|edge| edge.to))
        .chain([0])
        .collect();
    ids.sort_unstable();
    ids.dedup();
    let index = |id: u32| ids.binary_search(&id).ok().map(|index| index as u32);
    let mut blocks = vec![BlockProfile::default(); ids.len()];
    let mut anchors = vec![0u16; ids.len()];
    let mut calls = Vec::new();
    for site in function.calls.chunk_by(|a, b| (a.block, a.offset) == (b.block, b.offset)) {
        let Some(block) = index(site[0].block) else { continue };
        calls.extend(site.iter().map(|call| CallProfile {
            block,
            offset: call.offset,
            callee: call.callee,
            count: call.count,
        }));
        let callee = part.functions.get(site[0].callee as usize).map(|callee| Spelling::parse(&callee.name));
        if let Some(callee) = callee
            .filter(|callee| site.len() == 1 && !callee.is_foreign() && names::fragment_parent(callee.name).is_none())
        {
            anchors[block as usize] = anchors[block as usize].wrapping_add(names::anchor(callee.name.as_bytes()));
        }
    }
    for (block, offset) in function.blocks.iter().zip(offsets(function, part.depth_first)) {
        let at = ids.partition_point(|&id| id < block.id);
        let hash = recut(block.hash, block.instructions, anchors[at], part.xxh3);
        let count = block.entries.saturating_add(
            samples(block).saturating_mul(crate::matching::inference::SAMPLE_WEIGHT)
                / (u64::from(block.instructions) + 2),
        );
        blocks[at] = BlockProfile { offset: offset as u32, instructions: block.instructions, hash, count };
    }
    let edge = |edge: &YamlEdge| Some(EdgeProfile { from: index(edge.from)?, to: index(edge.to)?, count: edge.count });
    let edges: Vec<EdgeProfile> = function.edges.iter().filter_map(edge).collect();
    edges.iter().for_each(|edge| add(&mut blocks[edge.to as usize].count, edge.count));
    for leaving in edges.chunk_by(|a, b| a.from == b.from) {
        let count = &mut blocks[leaving[0].from as usize].count;
        *count = leaving.iter().fold(0, |sum: u64, edge| sum.saturating_add(edge.count)).max(*count);
    }
    let spelling = Spelling::parse(&function.name);
    let identity = Identity { name: spelling.name.into(), file: spelling.file.into(), ..Identity::default() };
    let entries = if part.collection == Collection::Samples {
        blocks[0].count
    } else {
        function.entries.min(blocks[0].count.max(function.entries * u64::from(function.blocks.is_empty())))
    };
    FunctionProfile { identity, entries, blocks, edges, calls, ..FunctionProfile::default() }
}
