//! Which code is copied, and in what order.

use super::Context;
use super::function::Rewritten;
use super::graph::{End, Graph, NodeId, To};
use super::strays::Strays;
use crate::layout::{self, Weights};
use crate::link::Assembled;
use crate::matching::Annotated;
use crate::program::{Arrivals, BlockId, OUTSIDE, Overwrite, Pin, Program};

/// A block is in a loop that is worth returning to if it runs this many times for each call, and this often in a
/// billion instructions.
const LOOP_ROUNDS: u64 = 16;
const LOOP_RATE: f64 = 5000.0;
/// The usual size of what ends a node.
const BRANCH_SIZE: u32 = 3;

/// The nodes that ran, in their new order.
pub fn of_hot_nodes(graph: &Graph, weights: &Weights) -> Vec<NodeId> {
    let hot: Vec<_> = graph.ids().filter(|&id| graph.node(id).count > 0).collect();
    if hot.len() < 3 {
        return hot;
    }
    let mut indices = vec![OUTSIDE; graph.nodes.len()];
    for (&id, index) in hot.iter().zip(0..) {
        indices[id as usize] = index;
    }
    let (mut nodes, mut edges) = (Vec::with_capacity(hot.len()), Vec::with_capacity(2 * hot.len()));
    for (node, from) in hot.iter().map(|&id| graph.node(id)).zip(0..) {
        nodes.push(layout::Node { size: (node.code.end - node.code.start) as u32 + BRANCH_SIZE, count: node.count });
        let mut add = |to: NodeId, count| edges.push(layout::Edge { from, to: indices[to as usize], count });
        for way in node.end.ways(node.count) {
            if let To::Node(to) = way.to {
                add(to, way.count);
            }
        }
        if let End::Final(block) = node.end {
            graph.indirect_from(block).iter().for_each(|edge| add(edge.to, edge.count));
        }
    }
    edges.retain(|edge| edge.to != OUTSIDE);
    layout::order_blocks(&nodes, &edges, weights).into_iter().map(|index| hot[index as usize]).collect()
}

/// What is copied of a function besides the code that ran.
pub struct Cold {
    /// In their old order.
    pub blocks: Vec<BlockId>,
    /// Whether they go into a part of their own.
    pub is_part: bool,
    /// The places at which control that has strayed into old code jumps back.
    pub rejoins: Vec<(BlockId, Overwrite)>,
}

pub fn of_cold_blocks(context: &Context, function: &Annotated) -> Result<Cold, Pin> {
    let (program, cfg) = (context.program, &function.cfg);
    let has_run = |id: BlockId| id == 0 || function.blocks[id as usize] > 0;
    let strays = Strays::new(program, cfg);
    let mut is_copied = leading_back(context, function, &strays);
    let is_whole = program.needs_one_table(cfg.function);
    let is_part = cfg.ids().any(|id| is_copied[id as usize] && !has_run(id)) && !is_whole && context.splits;
    cfg.ids().for_each(|id| is_copied[id as usize] |= has_run(id) || is_whole);
    // A jump in the old code destroys what it covers. Just behind it the old copy's debug information starts, where
    // a breakpoint on the function would stop a second time.
    let rooms = program.rooms_for_jumps(cfg).chain(program.far_jump(cfg).map(|far| (0, far.room)));
    let covered = rooms.flat_map(|(id, room)| cfg.blocks_in(id, room.end + 1).skip(1));
    covered.for_each(|id| is_copied[id as usize] = true);
    let rejoins = strays.settle(&mut is_copied)?;
    Ok(Cold { blocks: cfg.ids().filter(|&id| is_copied[id as usize] && !has_run(id)).collect(), is_part, rejoins })
}

/// By block: whether it leads back into a hot loop. The others can stay in the old copy: a call that strays there
/// soon returns, or comes back through a jump table.
fn leading_back(context: &Context, function: &Annotated, strays: &Strays) -> Vec<bool> {
    let threshold = function.entries.max(4).saturating_mul(LOOP_ROUNDS);
    let is_hot_loop = |count: u64| count >= threshold && context.is_frequent(count as f64, LOOP_RATE);
    let loops = function.cfg.ids().filter(|&id| is_hot_loop(function.blocks[id as usize]));
    let is_direct = |id| !function.cfg.block(id).arrivals.has(Arrivals::LANDING_PAD);
    strays.leading_to(loops.collect(), is_direct)
}

pub fn of_functions(program: &Program, functions: Vec<Rewritten>) -> Vec<Assembled> {
    let mut indices = vec![None; program.functions.len()];
    for (function, index) in functions.iter().zip(0..) {
        indices[function.code.function.0 as usize] = Some(index);
    }
    let node = |function: &Rewritten| layout::Node { size: function.code.hot_size(), count: function.entries };
    let nodes: Vec<_> = functions.iter().map(node).collect();
    let mut calls = Vec::new();
    for (function, from) in functions.iter().zip(0..) {
        calls.extend(function.calls.iter().filter_map(|&(callee, offset, count)| {
            Some(layout::Call { from, to: indices[callee.0 as usize]?, offset, count })
        }));
    }
    let mut functions: Vec<_> = functions.into_iter().map(|function| Some(function.code)).collect();
    layout::order_functions(&nodes, &calls).into_iter().filter_map(|index| functions[index as usize].take()).collect()
}
