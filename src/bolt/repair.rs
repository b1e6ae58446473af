//! Completes the counts of BOLT's instrumentation, which are exact but for known errors.
//!
//! Where a `.cold` part rejoins its parent, the jump back is written as if it went to the entry, and the edges into
//! that point are missing. So is the edge to a `jmp` after a `jcc`, which is no block to BOLT. An edge that BOLT cannot
//! report follows from the flow through its source.

use crate::matching::{EdgeTally, FunctionCounts, MatchTarget, callees, static_odds};
use crate::profile::{ByBlock, add};
use crate::program::{Arrivals, BlockId, Exit};

pub fn exact_counts(target: &MatchTarget, mut tally: EdgeTally) -> FunctionCounts {
    const ENTRY: BlockId = BlockId::ENTRY;
    let (graph, cfg) = (tally.graph, tally.graph.cfg);
    // BOLT writes nothing from inside a function whose flow it could not work out.
    if !tally.has_branches && cfg.block(ENTRY).is_branch() {
        return callees::guess(target, cfg.function, tally.entries, &static_odds);
    }
    let unreported = unreported(&tally);
    let (mut inflow, outflow) = tally.flows();
    // BOLT counts a loop back to the first instruction among the entries.
    let fresh_flow = outflow[ENTRY].saturating_sub(inflow[ENTRY]);
    let entries = if inflow[ENTRY] > 0 && fresh_flow > 0 { fresh_flow } else { tally.entries.max(fresh_flow) };
    add(&mut inflow[ENTRY], entries);
    let mut blocks = graph.for_each_block(0);
    for id in graph.forward_order() {
        let exit = cfg.block(id).exit;
        blocks[id] = inflow[id].max(outflow[id]).max(tally.floors[id]);
        let is_open = |&(edge, to): &(usize, BlockId)| tally.edges[edge] == 0 && (exit == Exit::Fall || unreported[to]);
        let Some((edge, to)) = graph.edges_from(id).rfind(is_open) else { continue };
        let mut count = blocks[id] - outflow[id];
        // A call may not have returned, so the target has to show the flow too.
        if cfg.has_call(id) && graph.successors(to).len() > 1 || matches!(exit, Exit::Table(_)) {
            count = count.min(outflow[to].max(tally.floors[to]).saturating_sub(inflow[to]));
        }
        tally.edges[edge] = count;
        add(&mut inflow[to], count);
        blocks[to] = blocks[to].max(inflow[to]);
    }
    let counts = FunctionCounts::new(graph, entries, blocks, &tally.edges);
    tally.finish(counts)
}

/// The blocks into which BOLT reports no edges.
fn unreported(tally: &EdgeTally) -> ByBlock<bool> {
    let (cfg, program) = (tally.graph.cfg, tally.graph.program);
    let is_side_entry = |id| id != BlockId::ENTRY && cfg.block(id).arrivals.contains(Arrivals::ENTERED);
    let mut unreported = cfg.map(|id| tally.is_lone_jump(id) || is_side_entry(id));
    if program.function(cfg.function).regions.len() > 1 {
        let region = |id: BlockId| program.region_at(cfg.block(id).address);
        tally.graph.edges().for_each(|(from, to)| unreported[to] |= region(from) != region(to));
    }
    unreported
}
