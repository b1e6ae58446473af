//! Tests an indirect call or jump for its usual targets.
//!
//! A function's address keeps its value, so a transfer through a pointer lands on the old entry and pays for the jump
//! there. A comparison with the old address spares both, and lets the callee be inlined. The calls that remain
//! are [shared](super::share) afterwards.

use super::context::Context;
use super::graph::{End, Graph, Node, NodeId, To, Way};
use super::inline::FastPaths;
use crate::address::OldAddr;
use crate::arch::{Flow, Inst, Selectable};
use crate::map::Origin;
use crate::matching::{Annotated, CallCount};
use crate::program::{Arrivals, Callee, Exit};

const MAX_TARGETS: usize = 4;
/// The bytes that a target adds.
const GUARD_BYTES: f64 = 20.0;

pub fn run<'a>(context: &Context, paths: &FastPaths, function: &'a Annotated, graph: &mut Graph<'a>) {
    let (program, cfg) = (context.program, &function.cfg);
    if program.passes_flags_by_pointer() {
        return;
    }
    let may_keep_call = context.selectable == Selectable::Pointers && context.shortcuts.are_comparisons_cheap();
    let has_labels = cfg.blocks.iter().any(|block| block.arrivals.contains(Arrivals::LABEL));
    // Later sites first, so that the earlier ones of a block stay in its node.
    for calls in function.calls.chunk_by(|a, b| a.site == b.site).rev() {
        let (block, id) = (calls[0].block, NodeId::from(calls[0].block));
        let sites = graph.nodes[id].sites;
        let Ok(index) = sites.binary_search_by_key(&calls[0].site, |site| site.address) else { continue };
        let site = &sites[index];
        let is_tail_call = site.flow == Flow::IndirectJump
            && cfg.block(block).exit == Exit::Indirect
            && !has_labels
            && program.flags_needed_outside(cfg, block).is_empty();
        if (site.flow == Flow::IndirectCall || is_tail_call)
            && matches!(program.callee(site), Callee::Unknown)
            && context.shortcuts.can_compare_target(program.bytes(site.code()))
        {
            let mut targets = usual_targets(context, calls, graph.nodes[id].count);
            let needs_no_call =
                |&(target, count): &_| is_tail_call || paths.replaces_call(context, target, site, count);
            targets.retain(|target| may_keep_call || needs_no_call(target));
            if !targets.is_empty() {
                promote(graph, id, index, &targets);
            }
        }
    }
}

/// The addresses and counts of the targets that are worth a comparison, most frequent first.
fn usual_targets(context: &Context, calls: &[CallCount], mut total: u64) -> Vec<(OldAddr, u64)> {
    let program = context.program;
    let mut calls = calls.to_vec();
    calls.sort_by_key(|call| std::cmp::Reverse(call.count));
    let usual = calls.into_iter().take(MAX_TARGETS).map_while(|CallCount { callee, count, .. }| {
        let (address, entry) = (program.function(callee).address, program.function(callee).regions[0]);
        let is_usual = (1..=total).contains(&count)
            && count as f64 >= total as f64 * context.settings.promotion_share
            && context.is_frequent(count as f64, context.settings.price_of_byte * GUARD_BYTES)
            && !context.slots.contains_key(&callee)
            && !program.facts(entry).prologue.reads_flags
            && program.starts_like_function(entry);
        total = total.saturating_sub(count);
        is_usual.then_some((address, count))
    });
    usual.collect()
}

fn promote(graph: &mut Graph, mut id: NodeId, index: usize, targets: &[(OldAddr, u64)]) {
    let site: &Inst = &graph.nodes[id].sites[index];
    let rest = graph.split(id, index);
    let is_call = site.flow == Flow::IndirectCall;
    let miss = if is_call {
        graph.add(Node::empty(Origin::at(site.address), 0, End::CallIndirect { transfer: site, then: To::Node(rest) }))
    } else {
        let node = &mut graph.nodes[rest];
        (node.code, node.sites) = (site.code(), std::slice::from_ref(site));
        rest
    };
    let mut left = graph.nodes[id].count;
    for (&(expected, count), later) in targets.iter().zip((0..targets.len()).rev()) {
        let end = if is_call {
            End::Call { target: expected, original: Some(site), then: To::Node(rest) }
        } else {
            End::Jump { to: To::Old(expected), original: Some(site) }
        };
        let hit = graph.add(Node::empty(Origin::at(site.address), count, end));
        left -= count;
        let next = if later == 0 { miss } else { graph.add(Node::empty(Origin::at(site.address), left, end)) };
        let ways = [Way { to: To::Node(hit), count }, Way { to: To::Node(next), count: left }];
        graph.nodes[id].end = End::Guard { site, expected, ways };
        id = next;
    }
    graph.nodes[miss].count = left.max(1);
}
