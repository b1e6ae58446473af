//! Tests an indirect call or jump for its usual targets.
//!
//! A function's address keeps its value, so a transfer through a pointer lands on the old entry and pays for the jump
//! there. A comparison with the old address spares both, and lets the callee be inlined. The calls that remain
//! are [shared](super::share) afterwards.

use super::Context;
use super::graph::{End, Graph, NodeId, To, Way};
use crate::arch::{Flow, Inst};
use crate::matching::{Annotated, CallCount};
use crate::program::{Arrivals, Callee, Exit};

const MAX_TARGETS: usize = 4;
/// The bytes that a target adds.
const GUARD_BYTES: f64 = 20.0;

pub fn run<'a>(context: &Context, function: &'a Annotated, graph: &mut Graph<'a>) {
    let (program, cfg) = (context.program, &function.cfg);
    let Some(shortcuts) = context.shortcuts.filter(|_| !program.passes_flags_by_pointer()) else { return };
    let has_labels = cfg.blocks.iter().any(|block| block.arrivals.has(Arrivals::LABEL));
    // Later sites first, so that the earlier ones of a block stay in its node.
    for calls in function.calls.chunk_by(|a, b| a.site == b.site).rev() {
        let id = calls[0].block;
        let sites = graph.node(id).sites;
        let Ok(index) = sites.binary_search_by_key(&calls[0].site, |site| site.address) else { continue };
        let site = &sites[index];
        let is_tail_call = site.flow == Flow::IndirectJump
            && cfg.block(id).exit == Exit::Indirect
            && !has_labels
            && program.flags_needed_outside(cfg, id) == 0;
        if (site.flow == Flow::IndirectCall || is_tail_call)
            && matches!(program.callee(site), Callee::Unknown)
            && shortcuts.can_compare_target(program.bytes(site.address..site.end()))
        {
            let mut targets = usual_targets(context, calls, graph.node(id).count);
            let needs_no_call =
                |&(target, count): &_| is_tail_call || context.paths.replaces_call(context, target, site, count);
            targets.retain(|target| context.selects_pointers || needs_no_call(target));
            if !targets.is_empty() {
                promote(graph, id, index, &targets);
            }
        }
    }
}

/// The addresses and counts of the targets that are worth a comparison, most frequent first.
fn usual_targets(context: &Context, calls: &[CallCount], mut total: u64) -> Vec<(u64, u64)> {
    let program = context.program;
    let mut calls = calls.to_vec();
    calls.sort_by_key(|call| std::cmp::Reverse(call.count));
    let usual = calls.into_iter().take(MAX_TARGETS).map_while(|CallCount { callee, count, .. }| {
        let (address, entry) = (program.function(callee).address, program.function(callee).regions[0]);
        let is_usual = (1..=total).contains(&count)
            && count as f64 >= total as f64 * context.settings.promotion_share
            && context.is_frequent(count as f64, context.settings.price_of_byte * GUARD_BYTES)
            && !context.slots.contains_key(&callee)
            && !program.conduct(entry).habits.reads_flags
            && program.starts_like_function(entry);
        total = total.saturating_sub(count);
        is_usual.then_some((address, count))
    });
    usual.collect()
}

fn promote(graph: &mut Graph, mut id: NodeId, index: usize, targets: &[(u64, u64)]) {
    let site: &Inst = &graph.node(id).sites[index];
    let rest = graph.split(id, index);
    let is_call = site.flow == Flow::IndirectCall;
    let miss = if is_call {
        graph.add_empty(site.address, 0, 0, End::CallIndirect { transfer: site, then: To::Node(rest) })
    } else {
        let node = graph.node_mut(rest);
        (node.code, node.sites) = (site.address..site.end(), std::slice::from_ref(site));
        rest
    };
    let mut left = graph.node(id).count;
    for (&(expected, count), is_last) in targets.iter().zip((0..targets.len()).rev().map(|later| later == 0)) {
        let end = if is_call {
            End::Call { target: expected, original: Some(site), then: To::Node(rest) }
        } else {
            End::Jump { to: To::Old(expected), original: Some(site) }
        };
        let hit = graph.add_empty(site.address, 0, count, end);
        left -= count;
        let next = if is_last { miss } else { graph.add_empty(site.address, 0, left, end) };
        let ways = [Way { to: To::Node(hit), count }, Way { to: To::Node(next), count: left }];
        graph.node_mut(id).end = End::Guard { site, expected, ways };
        id = next;
    }
    graph.node_mut(miss).count = left.max(1);
}
