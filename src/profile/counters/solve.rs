//! Recovers every edge count from the few that were counted.
//!
//! What flows into a block flows out of it, and the edges without counters form a tree. So there is always a block
//! with a single unknown edge, whose count follows from the others.

use anyhow::{Context, Result};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::PAIRS_OFFSET;
use super::map::{Arc, FunctionMap, IndexEntry, decode_map};
use crate::profile::{CallProfile, EdgeProfile, FunctionProfile, Profile, UNKNOWN_FUNCTION};

/// The address of a site, of its target (0 if outside the binary), and how often it went there.
type Pair = (u64, u64, u64);

pub fn profile(map: &[u8], slots: &[&[u8]]) -> Result<Profile> {
    let (header, functions) = decode_map(map)?;
    let words = |slot: &'_ [u8]| slot.get(PAIRS_OFFSET as usize..).unwrap_or_default().as_chunks::<8>().0.len();
    let slots: Vec<_> =
        slots.iter().map(|slot| &slot[slot.len() - 8 * words(slot)..]).map(|slot| slot.as_chunks::<8>().0).collect();
    let mut first = (header.pairs as usize).saturating_mul(2);
    let pairs = sum_pairs(&slots, first, header.pairs_address)?;
    let mut ranges = Vec::with_capacity(functions.len());
    for (entry, _) in &functions {
        ranges.push(first..first.saturating_add(entry.counters as usize));
        first = first.saturating_add(entry.counters as usize);
    }
    anyhow::ensure!(slots.iter().all(|slot| slot.len() >= first), "a slot is too short");

    let solved = functions.par_iter().zip(ranges).map(|(&(entry, record), range)| {
        if slots.iter().all(|slot| slot[range.clone()].iter().all(|word| *word == [0; 8])) {
            return Ok(None);
        }
        let total =
            |index: usize| slots.iter().fold(0u64, |sum, slot| sum.saturating_add(u64::from_le_bytes(slot[index])));
        let map = FunctionMap::decode(record, entry.old_address)?;
        Ok(Some(solve_function(map, &entry, range.map(total), &pairs, &functions)))
    });
    let mut solved: Vec<_> = solved.collect::<Result<_>>()?;

    // A function without counters is known by the calls that reach it.
    let calls = solved.iter().flatten().flat_map(|function| &function.calls);
    let uncounted = calls.filter(|call| solved.get(call.callee as usize).is_some_and(Option::is_none));
    for call in uncounted.copied().collect::<Vec<_>>() {
        let (entry, record) = functions[call.callee as usize];
        let function = match &mut solved[call.callee as usize] {
            Some(function) => function,
            unseen => unseen.insert(FunctionProfile {
                identity: FunctionMap::decode(record, entry.old_address)?.identity,
                ..FunctionProfile::default()
            }),
        };
        function.entries = function.entries.saturating_add(call.count);
    }
    let mut listed = 0..;
    let numbers: Vec<_> = solved.iter().map(|function| function.as_ref().and_then(|_| listed.next())).collect();
    let mut functions: Vec<_> = solved.into_iter().flatten().collect();
    for function in &mut functions {
        function.build = header.build;
        for call in &mut function.calls {
            call.callee = numbers.get(call.callee as usize).copied().flatten().unwrap_or(UNKNOWN_FUNCTION);
        }
    }
    Ok(Profile { functions, ..Profile::default() })
}

fn sum_pairs(slots: &[&[[u8; 8]]], words: usize, base: u64) -> Result<Vec<Pair>> {
    let mut sums = FxHashMap::<u64, u64>::default();
    for slot in slots {
        for &[key, count] in slot.get(..words).context("a slot is too short")?.as_chunks::<2>().0 {
            if count != [0; 8] {
                let sum = sums.entry(u64::from_le_bytes(key)).or_default();
                *sum = sum.saturating_add(u64::from_le_bytes(count));
            }
        }
    }
    // Both halves of a key are negative distances, cut to 32 bits.
    let address = |half: u32| if half == 0 { 0 } else { base.wrapping_sub(half.wrapping_neg().into()) };
    let mut pairs: Vec<_> =
        sums.into_iter().map(|(key, sum)| (address((key >> 32) as u32), address(key as u32), sum)).collect();
    pairs.sort_unstable();
    Ok(pairs)
}

fn solve_function(
    map: FunctionMap,
    entry: &IndexEntry,
    counters: impl Iterator<Item = u64>,
    pairs: &[Pair],
    functions: &[(IndexEntry, &[u8])],
) -> FunctionProfile {
    let FunctionMap { identity, mut blocks, arcs, calls: direct, sites, labels } = map;
    let flows = solve_arcs(blocks.len(), &arcs, counters);
    let mut edges = Vec::with_capacity(arcs.len());
    let outside = blocks.len() as u32;
    for (arc, &count) in arcs.iter().zip(&flows).filter(|(arc, _)| arc.to != outside) {
        blocks[arc.to as usize].count = blocks[arc.to as usize].count.saturating_add(count);
        if arc.from != outside {
            edges.push(EdgeProfile { from: arc.from, to: arc.to, count });
        }
    }
    let mut calls = Vec::new();
    for call in direct {
        let count =
            call.arc.and_then(|arc| flows.get(arc as usize)).copied().unwrap_or(blocks[call.block as usize].count);
        if count > 0 {
            calls.push(CallProfile { block: call.block, offset: call.offset, callee: call.callee, count });
        }
    }
    let new_address = |offset: u32| entry.new_address.wrapping_add(offset.into());
    let by_address = labels
        .iter()
        .flat_map(|label| [(label.old_address, label.block), (new_address(label.new_offset), label.block)]);
    let labels: FxHashMap<_, _> = by_address.collect();
    for site in sites {
        let later = &pairs[pairs.partition_point(|pair| pair.0 < new_address(site.new_offset))..];
        for &(_, target, count) in later.iter().take_while(|pair| pair.0 == new_address(site.new_offset)) {
            if let Some(&to) = labels.get(&target) {
                edges.push(EdgeProfile { from: site.block, to, count });
            } else {
                let callee = functions.binary_search_by_key(&target, |function| function.0.old_address);
                let callee = callee.map_or(UNKNOWN_FUNCTION, |index| index as u32);
                calls.push(CallProfile { block: site.block, offset: site.offset, callee, count });
            }
        }
    }
    edges.sort_unstable();
    calls.sort_unstable();
    FunctionProfile {
        identity,
        entries: flows.first().copied().unwrap_or(0),
        blocks,
        edges,
        calls,
        ..FunctionProfile::default()
    }
}

/// The count of every arc. Threads and crashes can unbalance a block, so negative results become 0.
fn solve_arcs(blocks: usize, arcs: &[Arc], mut counters: impl Iterator<Item = u64>) -> Vec<u64> {
    #[derive(Clone, Copy, Default)]
    struct Node {
        /// Known inflow less known outflow.
        surplus: i128,
        unknown: u32,
        /// The indices of the unknown arcs, combined by exclusive or: the index itself once only one is left.
        which: usize,
    }
    let mut nodes = vec![Node::default(); blocks + 1];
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
    let mut ready: Vec<_> = (0..blocks).filter(|&node| nodes[node].unknown == 1).collect();
    while let Some(node) = ready.pop() {
        let Node { surplus, unknown: 1, which } = nodes[node] else { continue };
        let arc = arcs[which];
        let (flow, other) = if arc.from as usize == node { (surplus, arc.to) } else { (-surplus, arc.from) };
        flows[which] = flow;
        nodes[node].unknown = 0;
        let neighbour = &mut nodes[other as usize];
        *neighbour = Node {
            surplus: neighbour.surplus + surplus,
            unknown: neighbour.unknown - 1,
            which: neighbour.which ^ which,
        };
        if neighbour.unknown == 1 && (other as usize) < blocks {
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
                        components
                            .iter_mut()
                            .filter(|component| **component == from)
                            .for_each(|component| *component = to);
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
