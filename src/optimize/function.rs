//! Runs the passes on one function.

use super::context::Context;
use super::graph::{End, Graph, NodeId, Selection, To};
use super::inline::{self, FastPaths};
use super::{cases, order, promote, share, tails, write};
use crate::address::AddrRange;
use crate::layout::Weights;
use crate::link::{Assembled, Label};
use crate::matching::Annotated;
use crate::program::{Exit, FunctionId, Pin};

/// Functions that are called this often in a billion instructions are aligned; the others are packed.
const ALIGNED_RATE: f64 = 1000.0;

/// The blocks of a function that runs less than this share of all instructions get a quicker, rougher order.
const HASTY_SHARE: f64 = 2e-5;

pub struct Rewritten {
    pub code: Assembled,
    pub entries: u64,
    pub instructions: u64,
    pub taken_before: u64,
    pub taken_after: u64,
    /// The part of `taken_after` for each entry that an inlined call runs in its caller instead.
    pub taken_per_inlined_call: f64,
    /// The callee and the count of each call that was inlined.
    pub inlined: Vec<(FunctionId, u64)>,
    /// The callee, the offset in the new code and the count of each call.
    pub calls: Vec<(FunctionId, u32, u64)>,
}

pub fn rewrite<'a>(context: &Context, paths: &FastPaths<'a>, function: &'a Annotated) -> Result<Rewritten, Pin> {
    let (program, cfg, settings) = (context.program, &function.cfg, context.settings);
    let mut graph = Graph::new(program, function);
    cases::run(context, function, &mut graph);
    promote::run(context, paths, function, &mut graph);
    inline::run(context, paths, &mut graph);
    share::run(context, &mut graph);
    graph.thread_jumps();
    let instructions = function.executed_instructions();
    let effort = if (instructions as f64) < context.instructions * HASTY_SHARE { 0 } else { settings.weights.effort };
    let weights = Weights { effort, ..settings.weights };
    let mut hot = order::of_hot_nodes(&graph, &weights);
    if tails::run(context, &mut graph, &hot) {
        hot = order::of_hot_nodes(&graph, &weights);
    }
    let cold = order::of_cold_blocks(context, function)?;
    let body = write::body(context, cfg, &graph, &hot, &cold);
    let path = paths.get(cfg.entry());
    let called_blocks = path.map_or(&[][..], |path| &path.called_blocks);
    let (mut code, places) = body.assemble(called_blocks, cold.rejoins, |_, id| id.into())?;
    if code.must_be_near {
        return Err(Pin::OutOfReach);
    }
    code.take_over_slots(context.slots.get(&cfg.function).map_or(&[], Vec::as_slice));
    if context.is_frequent(function.entries as f64, ALIGNED_RATE) {
        code.align(settings.function_align);
    }

    let offset = |node: NodeId| places[Label::from(node)].map_or(0, |place| place.offset);
    graph.inlined.sort_unstable();
    let is_inlined =
        |site, callee| graph.inlined.binary_search_by_key(&(site, callee), |call| (call.0, call.1)).is_ok();
    let kept = function.calls.iter().filter(|call| !is_inlined(call.site, call.callee)).map(|call| {
        (call.callee, offset(call.block.into()) + (cfg.block(call.block).address..call.site).size() as u32, call.count)
    });
    let late = hot.iter().filter_map(|&id| match graph.nodes[id].end {
        End::Call { target, original: None, .. } | End::Select { selection: Selection::Code(target), .. } => {
            Some((program.function_containing(target)?, offset(id), graph.nodes[id].count))
        }
        _ => None,
    });
    let is_indirect = |id| matches!(cfg.block(id).exit, Exit::Table(_) | Exit::Indirect);
    let taken =
        function.edges.iter().filter(|edge| Some(edge.to) != cfg.block(edge.from).next || is_indirect(edge.from));
    let taken_on_path = path.map_or(0, |path| {
        let is_on_path =
            |id: NodeId| path.blocks.iter().any(|&own| cfg.block(own).code().contains(&graph.nodes[id].code.start));
        taken_branches(&graph, &hot, |id| graph.nodes[id].call.is_none() && is_on_path(id))
    });
    Ok(Rewritten {
        code,
        entries: function.entries,
        instructions,
        taken_before: sum(taken.map(|edge| edge.count)),
        taken_after: taken_branches(&graph, &hot, |_| true),
        taken_per_inlined_call: taken_on_path as f64 / function.entries.max(1) as f64,
        inlined: graph.inlined.iter().map(|&(_, callee, count)| (callee, count)).collect(),
        calls: kept.chain(late).collect(),
    })
}

fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

fn taken_branches(graph: &Graph, order: &[NodeId], is_counted: impl Fn(NodeId) -> bool) -> u64 {
    let direct = order.iter().enumerate().filter(|&(_, &id)| is_counted(id)).flat_map(|(at, &id)| {
        let (node, follower) = (&graph.nodes[id], order.get(at + 1).copied());
        node.end.ways(node.count).filter(move |way| matches!(way.to, To::Node(to) if Some(to) != follower))
    });
    let indirect = graph.indirect.iter().filter(|edge| is_counted(edge.0.into())).map(|edge| edge.1);
    sum(direct.chain(indirect).map(|way| way.count))
}
