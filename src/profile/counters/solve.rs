//! Recovers every edge count from the few that were counted.
//!
//! What flows into a block flows out of it, and the edges without counters form a tree. So there is always a block
//! with a single unknown edge, whose count follows from the others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::map::{Arc, FAVOURITE_WORDS, FunctionMap, JumpMatrix, MapIndex, SitePlan, decode_map};
use crate::address::{NewAddr, RangeMap, located};
use crate::profile::{ByRecord, CallProfile, EdgeProfile, FunctionProfile, RecordId, add, total};
use crate::program::BlockId;

/// Where the table of indirect transfers starts in a slot. The edge counters follow it.
pub const PAIRS_OFFSET: u64 = 64;

/// An entry of that table.
struct IndirectCount {
    site: NewAddr,
    /// `None` if it is outside the binary.
    target: Option<NewAddr>,
    count: u64,
}
located!(IndirectCount, NewAddr, |pair| at pair.site);

/// The functions that ran, from the sum of all slots.
pub fn functions(map: &[u8], slots: &[&[u8]]) -> Result<ByRecord<FunctionProfile>> {
    let (header, index) = decode_map(map)?;
    let slots: Vec<&[[u8; 8]]> =
        slots.iter().map(|slot| slot.get(PAIRS_OFFSET as usize..).unwrap_or_default().as_chunks().0).collect();
    let pair_words = (header.pairs as usize).saturating_mul(2);
    let (mut ranges, mut end) = (Vec::with_capacity(index.len()), pair_words);
    for (entry, _) in index.iter() {
        ranges.push(end..end.saturating_add(entry.counters as usize));
        end = end.saturating_add(entry.counters as usize);
    }
    ensure!(slots.iter().all(|slot| slot.len() >= end), "a slot is too short");
    let pairs = indirect_counts(slots.iter().map(|slot| &slot[..pair_words]), header.pairs_address);

    let solved = index.par_iter().zip(ranges).map(|(function, range)| {
        if slots.iter().all(|slot| slot[range.clone()].iter().all(|word| *word == [0; 8])) {
            return Ok(None);
        }
        let (map, new_address) = (FunctionMap::decode(function)?, function.0.new_address.unwrap_or_default());
        let first_favourite = range.end - (FAVOURITE_WORDS * map.favourites) as usize;
        let counters = (range.start..first_favourite)
            .map(|counter| total(slots.iter().map(|slot| u64::from_le_bytes(slot[counter]))));
        let mut favourites = (first_favourite..range.end).step_by(FAVOURITE_WORDS as usize);
        let targets_of = |site: &SitePlan| {
            let listed = pairs.starting_at(new_address.offset(site.new_offset)).iter();
            let mut targets: BTreeMap<_, _> = listed.map(|pair| (pair.target, pair.count)).collect();
            // Each slot has favourites of its own.
            let words = favourites.next().map_or(0..0, |first| first..first + FAVOURITE_WORDS as usize);
            let entries = slots.iter().flat_map(|slot| slot[words.clone()].as_chunks().0);
            for [distance, count] in entries.map(|entry| entry.map(u64::from_le_bytes)).filter(|&[_, count]| count > 0)
            {
                let target = header.pairs_address.offset(-i64::from(distance as u32));
                add(targets.entry(Some(target)).or_default(), count);
            }
            targets
        };
        Ok(Some(solve_function(map, new_address, counters, targets_of, &index)))
    });
    // Until the functions that did not run are dropped, a record's id is that of its function.
    let mut solved: ByRecord<_> = solved.collect::<Result<Vec<_>>>()?.into();

    // A function without counters is known by the calls that reach it.
    let calls = solved.iter().flatten().flat_map(|function| &function.calls);
    let calls = calls.filter_map(|call| Some((call.callee?, call.count)));
    let uncounted: Vec<_> = calls.filter(|&(callee, _)| solved.get(callee).is_some_and(Option::is_none)).collect();
    for (callee, count) in uncounted {
        let function = match &mut solved[callee] {
            Some(function) => function,
            unseen => unseen.insert(FunctionProfile {
                identity: FunctionMap::decode(&index[callee.index()])?.identity,
                ..FunctionProfile::default()
            }),
        };
        add(&mut function.entries, count);
    }
    let mut listed = (0..).map(RecordId::new);
    let ids: ByRecord<_> = solved.iter().map(|ran| ran.as_ref().and_then(|_| listed.next())).collect();
    let mut functions: ByRecord<_> = solved.into_iter().flatten().collect();
    for function in &mut functions {
        function.build = header.build;
        function.calls.iter_mut().for_each(|call| call.callee = call.callee.and_then(|callee| *ids.get(callee)?));
    }
    Ok(functions)
}

fn indirect_counts<'a>(tables: impl Iterator<Item = &'a [[u8; 8]]>, base: NewAddr) -> RangeMap<IndirectCount> {
    let mut sums = FxHashMap::<u64, u64>::default();
    for &[key, count] in tables.flat_map(|table| table.as_chunks().0).filter(|[_, count]| *count != [0; 8]) {
        add(sums.entry(u64::from_le_bytes(key)).or_default(), u64::from_le_bytes(count));
    }
    // Both halves of a key are negative distances, cut to 32 bits.
    let address = |half: u32| (half != 0).then(|| base.offset(-i64::from(half.wrapping_neg())));
    let pair =
        |(key, count)| Some(IndirectCount { site: address((key >> 32) as u32)?, target: address(key as u32), count });
    sums.into_iter().filter_map(pair).collect()
}

/// `targets_of` is asked for each site in turn.
fn solve_function(
    map: FunctionMap,
    new_address: NewAddr,
    counters: impl Iterator<Item = u64>,
    mut targets_of: impl FnMut(&SitePlan) -> BTreeMap<Option<NewAddr>, u64>,
    index: &MapIndex,
) -> FunctionProfile {
    let graph = map.arcs_by_way_of_branches();
    let FunctionMap { identity, mut blocks, arcs, calls: direct, sites, labels, jumps, .. } = map;
    let (mut edges, mut calls, outside) = (Vec::with_capacity(arcs.len()), Vec::new(), blocks.len() as u32);
    let block = |node: u32| (node != outside).then(|| BlockId::new(node as usize));
    let counters: Vec<_> = counters.collect();
    let counted = graph.iter().filter(|arc| arc.is_counted);
    let (matrix, mut arrivals) = (counters.get(counted.clone().count()..).unwrap_or_default(), FxHashMap::default());
    for (index, label) in labels.iter().enumerate().filter(|_| !jumps.is_empty()) {
        let row = matrix.get(JumpMatrix { jumps: jumps.len() }.row(index)).unwrap_or_default();
        let taken = jumps.iter().zip(row).filter(|&(_, &count)| count > 0);
        edges.extend(taken.map(|(&from, &count)| EdgeProfile { from, to: label.block, count }));
        arrivals.insert((outside, label.block.index() as u32), total(row.iter().copied()));
    }
    let counts = counted.zip(&counters).map(|(arc, own)| *arrivals.get(&(arc.from, arc.to)).unwrap_or(own));
    let flows = solve_arcs(blocks.len(), &graph, counts);
    for (arc, &count) in arcs.iter().zip(&flows) {
        let Some(to) = block(arc.to) else { continue };
        add(&mut blocks[to].count, count);
        edges.extend(block(arc.from).map(|from| EdgeProfile { from, to, count }));
    }
    for call in direct {
        let count = call.arc.and_then(|arc| flows.get(arc as usize)).copied().unwrap_or(blocks[call.block].count);
        let callee = Some(RecordId::from_foreign(call.callee));
        calls.extend((count > 0).then_some(CallProfile { block: call.block, offset: call.offset, callee, count }));
    }
    let labels = labels.iter().flat_map(|label| {
        [label.old_address.in_output(), new_address.offset(label.new_offset)].map(|address| (address, label.block))
    });
    let labels: FxHashMap<NewAddr, BlockId> = labels.collect();
    let function_at = |entry| index.has_start(entry).then(|| RecordId::new(index.split(entry).0.len()));
    for site in sites {
        for (target, count) in targets_of(&site) {
            if let Some(&to) = target.and_then(|target| labels.get(&target)) {
                edges.push(EdgeProfile { from: site.block, to, count });
            } else {
                let callee = target.map(NewAddr::in_input).and_then(function_at);
                calls.push(CallProfile { block: site.block, offset: site.offset, callee, count });
            }
        }
    }
    let entries = flows.first().copied().unwrap_or(0);
    FunctionProfile { identity, entries, blocks, edges, calls, ..FunctionProfile::default() }
}

/// The count of every arc. Threads and crashes can unbalance a block, so negative results become 0.
fn solve_arcs(outside: usize, arcs: &[Arc], mut counters: impl Iterator<Item = u64>) -> Vec<u64> {
    #[derive(Clone, Copy, Default)]
    struct Balance {
        /// Known inflow less known outflow.
        surplus: i128,
        unknown: u32,
        /// The indices of the unknown arcs, combined by exclusive or: the index itself once only one is left.
        which: usize,
    }
    let last = arcs.iter().map(|arc| arc.from.max(arc.to) as usize).fold(outside, usize::max);
    let mut nodes = vec![Balance::default(); last + 1];
    let mut flows = vec![0i128; arcs.len()];
    for (index, arc) in arcs.iter().enumerate() {
        if arc.is_counted {
            flows[index] = counters.next().unwrap_or(0).into();
        }
        for (node, sign) in [(arc.from, -1), (arc.to, 1)] {
            let node = &mut nodes[node as usize];
            node.surplus += sign * flows[index];
            if !arc.is_counted {
                (node.unknown, node.which) = (node.unknown + 1, node.which ^ index);
            }
        }
    }
    // The outside is never solved for, so that it absorbs whatever does not add up.
    let mut ready: Vec<_> = (0..=last).filter(|&node| node != outside && nodes[node].unknown == 1).collect();
    while let Some(node) = ready.pop() {
        let Balance { surplus, unknown: 1, which } = nodes[node] else { continue };
        let arc = arcs[which];
        let (flow, other) = if arc.from as usize == node { (surplus, arc.to) } else { (-surplus, arc.from) };
        flows[which] = flow;
        nodes[node].unknown = 0;
        let neighbour = &mut nodes[other as usize];
        neighbour.surplus += surplus;
        (neighbour.unknown, neighbour.which) = (neighbour.unknown - 1, neighbour.which ^ which);
        if neighbour.unknown == 1 && other as usize != outside {
            ready.push(other as usize);
        }
    }
    flows.into_iter().map(|flow| flow.clamp(0, u64::MAX.into()) as u64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_outside_any_spanning_tree_give_every_count() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let blocks = random.u32(1..12);
            let (mut arcs, mut counts) = (Vec::<Arc>::new(), Vec::new());
            let mut components: Vec<_> = (0..=blocks).collect();
            // Closed walks from the outside conserve flow.
            for _ in 0..random.usize(1..8) {
                let walk: Vec<_> =
                    [blocks].into_iter().chain((0..6).map(|_| random.u32(..blocks))).chain([blocks]).collect();
                let count = random.u64(..1 << 40);
                for step in walk.windows(2) {
                    let known = arcs.iter().position(|arc| [arc.from, arc.to] == step);
                    let index = known.unwrap_or_else(|| {
                        let (from, to) = (components[step[0] as usize], components[step[1] as usize]);
                        components.iter_mut().filter(|it| **it == from).for_each(|it| *it = to);
                        arcs.push(Arc { from: step[0], to: step[1], is_counted: from == to });
                        counts.push(0);
                        arcs.len() - 1
                    });
                    counts[index] += count;
                }
            }
            let counted = arcs.iter().zip(&counts).filter(|(arc, _)| arc.is_counted).map(|(_, &count)| count);
            assert_eq!(solve_arcs(blocks as usize, &arcs, counted), counts);
        }
    }
}
