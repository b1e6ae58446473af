//! BOLT's YAML, which has offsets like fdata and also hashes.
//!
//! A function that still fits its offsets is read by them, exactly. Any other is matched block by block, with BOLT's
//! hashes computed for the new code.

use oxc_index::index_vec;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::by_offset::attach_symbols;
use super::model::*;
use super::symbols::Spelling;
use super::view::{BoltView, blank_hash};
use crate::matching::code::{callee, callee_name};
use crate::matching::{Attached, GraphMatcher, MatchTarget, Precision, RecordMatch, SAMPLE_WEIGHT};
use crate::names;
use crate::profile::{
    BlockProfile, ByBlock, ByRecord, CallProfile, EdgeProfile, FunctionProfile, Identity, RecordId, add, total,
};
use crate::program::{BlockHash, BlockId, Cfg, FunctionId, Program};

pub fn attach(target: &MatchTarget, part: &YamlProfile) -> Attached {
    let (mut fresh, functions) = attach_symbols(target, &symbols(part), part.collection, Precision::Block);
    fresh.records.truncate(part.functions.len());
    let all = fresh.records.iter().zip(&functions);
    let is_stale = |record: &RecordMatch| record.stage.is_none() && record.weight > 0.0;
    let stale: FxHashSet<FunctionId> = all.clone().filter_map(|(record, id)| id.filter(|_| is_stale(record))).collect();
    fresh.counts.retain(|counts| !stale.contains(&counts.function));
    let is_redone = |(record, id): (&RecordMatch, &Option<_>)| {
        (is_stale(record) || id.is_some_and(|id| stale.contains(&id))) && names::fragment_parent(&record.name).is_none()
    };
    let is_redone: Vec<bool> = all.map(is_redone).collect();

    // Fresh functions stay in the list, without a name, so that calls can keep their indices.
    let graph = |(function, &is_redone)| if is_redone { graph(part, function) } else { FunctionProfile::default() };
    let graphs: Vec<FunctionProfile> = part.functions.raw.par_iter().zip(&is_redone).map(graph).collect();
    let taken: Vec<FunctionId> = fresh.counts.iter().map(|counts| counts.function).collect();
    let (hashes, mut matcher) = (|cfg: &Cfg| hashes(target, cfg, part), GraphMatcher::new(target, &graphs));
    matcher.foreign_hashes = Some(&hashes);
    let redone = matcher.attach(&taken);

    for (index, record) in fresh.records.iter_mut().enumerate().filter(|&(index, _)| is_redone[index]) {
        (record.stage, record.has_changed) = (redone.records[index].stage, true);
    }
    fresh.counts.extend(redone.counts);
    Attached { inferred: redone.inferred, ..fresh }
}

/// The offset of each listed block. A hash has only the low 16 bits, but in address order they can be carried.
fn offsets(part: &YamlProfile, function: &YamlFunction) -> Vec<u64> {
    let carry = |previous: &mut u64, block: &YamlBlock| {
        let low = block.hash & 0xffff;
        *previous = if part.depth_first { low } else { *previous + (low.wrapping_sub(*previous) & 0xffff) };
        Some(*previous)
    };
    function.blocks.iter().scan(0, carry).collect()
}

/// BOLT stores samples times 1000.
fn samples(block: &YamlBlock) -> u64 {
    block.samples.div_ceil(1000)
}

/// The functions as fdata would have them, and after them the outside.
fn symbols(part: &YamlProfile) -> ByRecord<FdataSymbol> {
    let (outside, line) = (part.functions.next_idx(), FdataBranch::new);
    let convert = |(index, function): (usize, &YamlFunction)| {
        let (own, offsets) = (RecordId::new(index), offsets(part, function));
        let offset = |id: u32| function.blocks.binary_search_by_key(&id, |block| block.id).ok().map(|at| offsets[at]);
        let edges = function.edges.iter().filter(|edge| edge.count > 0);
        let edges = edges.filter_map(|edge| Some(line(offset(edge.from)?, own, offset(edge.to)?, edge.count)));
        let calls = function.calls.iter().filter_map(|call| {
            let callee = call.callee.filter(|_| call.entry == 0).unwrap_or(outside);
            Some(line(offset(call.block)? + u64::from(call.offset), callee, 0, call.count))
        });
        let (name, branches) = (function.name.clone(), edges.chain(calls).collect());
        let (mut symbol, mut arrivals) = (FdataSymbol { name, branches, ..FdataSymbol::default() }, Vec::new());
        for (block, &at) in function.blocks.iter().zip(&offsets) {
            if block.samples > 0 {
                add(symbol.samples.entry(at).or_default(), samples(block));
            }
            arrivals.extend((block.entries > 0 && at > 0).then(|| line(0, own, at, block.entries)));
        }
        (symbol, arrivals)
    };
    let (mut symbols, arrivals): (Vec<_>, Vec<_>) = part.functions.raw.par_iter().enumerate().map(convert).unzip();
    let mut branches = arrivals.concat();
    if part.collection != Collection::Samples {
        // BOLT counts loops back to the first block as entries.
        let mut unexplained: ByRecord<u64> = part.functions.iter().map(|function| function.entries).collect();
        for call in symbols.iter().flat_map(|symbol| &symbol.branches).filter(|it| it.to == 0 && it.symbol != outside) {
            unexplained[call.symbol] = unexplained[call.symbol].saturating_sub(call.count);
        }
        branches.extend(unexplained.into_iter_enumerated().map(|(id, count)| line(0, id, 0, count)));
    }
    symbols.push(FdataSymbol { branches, ..FdataSymbol::default() });
    symbols.into()
}

/// BOLT's hash of a block, recut into our parts. Its strict part changes whenever data moves, and is not used.
fn recut(part: &YamlProfile, hash: u64, instructions: u32, anchor: u16) -> BlockHash {
    let (loose, before, after) = ((hash >> 16) as u16, (hash >> 48) as u8, (hash >> 56) as u8);
    let [strict, test] = [[instructions as u8, before], [after, 1]].map(u16::from_le_bytes);
    match part.xxh3 {
        true if loose == blank_hash() => BlockHash::default(),
        true => BlockHash { strict, loose, test, anchor },
        false => BlockHash { strict: 0, loose: instructions as u16, test: 0, anchor },
    }
}

fn hashes(program: &Program, cfg: &Cfg, part: &YamlProfile) -> ByBlock<BlockHash> {
    let function = program.function(cfg.function);
    let view = BoltView::new(program, cfg, function.regions[0]);
    cfg.map(|id| {
        let block = cfg.block(id);
        if u64::from(block.offset) >= function.size || block.hash == BlockHash::default() {
            return block.hash;
        }
        let own = &view.blocks[view.block_containing(block.address) as usize];
        let calls = cfg.sites(id).iter().filter(|site| site.flow.is_call() && callee(program, site).is_some());
        let anchor = calls.fold(0u16, |sum, site| sum.wrapping_add(names::anchor(callee_name(program, site))));
        recut(part, own.hash, own.instructions, anchor)
    })
}

/// The function as a graph. Blocks that never ran are not listed, so they have no hash and pair with nothing.
fn graph(part: &YamlProfile, function: &YamlFunction) -> FunctionProfile {
    let listed = function.blocks.iter().map(|block| block.id);
    let mut ids: ByBlock<u32> = listed.chain(function.edges.iter().map(|edge| edge.to)).chain([0]).collect();
    ids.sort_unstable();
    ids.dedup();
    let index = |id: u32| ids.binary_search(&id).ok();
    let (mut blocks, mut calls) = (index_vec![BlockProfile::default(); ids.len()], Vec::new());
    for site in function.calls.chunk_by(|a, b| (a.block, a.offset) == (b.block, b.offset)) {
        let Some(block) = index(site[0].block) else { continue };
        calls.extend(site.iter().map(|&YamlCall { offset, callee, count, .. }| CallProfile {
            block,
            offset,
            callee,
            count,
        }));
        if let [YamlCall { callee: Some(callee), .. }] = *site
            && let callee = Spelling::parse(&part.functions[callee].name)
            && !callee.is_foreign()
            && names::fragment_parent(callee.name).is_none()
        {
            let hash = &mut blocks[block].hash;
            hash.anchor = hash.anchor.wrapping_add(names::anchor(callee.name.as_bytes()));
        }
    }
    for (block, offset) in function.blocks.iter().zip(offsets(part, function)) {
        let Some(id) = index(block.id) else { continue };
        let hash = recut(part, block.hash, block.instructions, blocks[id].hash.anchor);
        let sampled = samples(block).saturating_mul(SAMPLE_WEIGHT as u64) / (u64::from(block.instructions) + 2);
        let count = block.entries.saturating_add(sampled);
        blocks[id] = BlockProfile { offset: offset as u32, instructions: block.instructions, hash, count };
    }
    let edge = |edge: &YamlEdge| Some(EdgeProfile { from: index(edge.from)?, to: index(edge.to)?, count: edge.count });
    let edges: Vec<EdgeProfile> = function.edges.iter().filter_map(edge).collect();
    edges.iter().for_each(|edge| add(&mut blocks[edge.to].count, edge.count));
    for leaving in edges.chunk_by(|a, b| a.from == b.from) {
        let count = &mut blocks[leaving[0].from].count;
        *count = total(leaving.iter().map(|edge| edge.count)).max(*count);
    }
    let entries = match part.collection {
        Collection::Samples => blocks[BlockId::ENTRY].count,
        _ if function.blocks.is_empty() => function.entries,
        _ => function.entries.min(blocks[BlockId::ENTRY].count),
    };
    let Spelling { name, file, .. } = Spelling::parse(&function.name);
    let identity = Identity { name: name.into(), file: file.into(), ..Identity::default() };
    FunctionProfile { identity, entries, blocks, edges, calls, ..FunctionProfile::default() }
}
