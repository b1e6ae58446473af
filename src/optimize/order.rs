//! Which of a function's code is copied, and in what order.

use oxc_index::{IndexVec, index_vec};

use super::context::Context;
use super::graph::{End, Graph, NodeId, To};
use super::rejoin::{Marks, OldPaths};
use crate::address::AddrRange;
use crate::layout::{self, NodeIndex, Weights};
use crate::matching::Annotated;
use crate::program::{Arrivals, BlockId, Overwrite, Pin};

/// A block is in a loop that is worth returning to if it runs this many times for each call, and this often in a
/// billion instructions.
const LOOP_ROUNDS: u64 = 16;
const LOOP_RATE: f64 = 5000.0;
/// The usual size of what ends a node.
const BRANCH_SIZE: u32 = 3;

/// The nodes that ran, in their new order.
pub fn of_hot_nodes(graph: &Graph, weights: &Weights) -> Vec<NodeId> {
    let hot: Vec<_> = graph.nodes.indices().filter(|&id| graph.nodes[id].count > 0).collect();
    if hot.len() < 3 {
        return hot;
    }
    let hot = IndexVec::<NodeIndex, _>::from(hot);
    let mut indices: IndexVec<NodeId, _> = index_vec![None; graph.nodes.len()];
    hot.iter_enumerated().for_each(|(index, &id)| indices[id] = Some(index));
    let (mut nodes, mut edges) = (IndexVec::with_capacity(hot.len()), Vec::with_capacity(2 * hot.len()));
    for node in hot.iter().map(|&id| &graph.nodes[id]) {
        let from = nodes.push(layout::SizedNode { size: node.code.size() as u32 + BRANCH_SIZE, count: node.count });
        let indirect = if let End::Final(block) = node.end { graph.indirect.starting_at(block) } else { &[] };
        edges.extend(node.end.ways(node.count).chain(indirect.iter().map(|edge| edge.1)).filter_map(
            |way| match way.to {
                To::Node(to) => Some(layout::Edge { from, to: indices[to]?, count: way.count }),
                To::Old(_) => None,
            },
        ));
    }
    layout::order_blocks(&nodes, &edges, weights).into_iter().map(|index| hot[index]).collect()
}

/// What is copied of a function besides the code that ran.
pub struct ColdBlocks {
    /// In their old order.
    pub blocks: Vec<BlockId>,
    /// Whether they go into a part of their own.
    pub is_part: bool,
    /// The places at which control that has strayed into old code jumps back.
    pub rejoins: Vec<(BlockId, Overwrite)>,
}

pub fn of_cold_blocks(context: &Context, function: &Annotated) -> Result<ColdBlocks, Pin> {
    let (program, cfg) = (context.program, &function.cfg);
    let has_run = |id: BlockId| id == BlockId::ENTRY || function.blocks[id] > 0;
    let paths = OldPaths::new(context, cfg);
    // Much of what samples have missed runs all the same, and should return to the copy at once.
    let mut is_copied = if context.is_sampled { cfg.map(|_| true) } else { leading_back(context, function, &paths) };
    let is_whole = program.needs_one_table(cfg.function);
    let is_part = cfg.ids().any(|id| is_copied[id] && !has_run(id)) && !is_whole && context.splits;
    cfg.ids().for_each(|id| is_copied[id] |= has_run(id) || is_whole);
    // A jump in the old code destroys what it covers. Just behind it the old copy's debug information starts, where
    // a breakpoint on the function would stop a second time.
    let far_jump = (!context.is_near).then(|| program.far_jump(cfg)).flatten();
    let rooms = program.rooms_for_jumps(cfg).chain(far_jump.map(|far| (BlockId::ENTRY, far.room)));
    let covered = rooms.flat_map(|(id, room)| cfg.blocks_in(id, room.end + 1).skip(1));
    covered.for_each(|id| is_copied[id] = true);
    let rejoins = paths.settle(&mut is_copied)?;
    Ok(ColdBlocks { blocks: cfg.ids().filter(|&id| is_copied[id] && !has_run(id)).collect(), is_part, rejoins })
}

/// By block: whether it leads back into a hot loop. The others can stay in the old copy: a call that strays there
/// soon returns, or comes back through a jump table.
fn leading_back(context: &Context, function: &Annotated, paths: &OldPaths) -> Marks {
    let threshold = function.entries.max(4).saturating_mul(LOOP_ROUNDS);
    let is_hot_loop = |count: u64| count >= threshold && context.is_frequent(count as f64, LOOP_RATE);
    let loops = function.cfg.ids().filter(|&id| is_hot_loop(function.blocks[id]));
    let is_direct = |id| !function.cfg.block(id).arrivals.contains(Arrivals::LANDING_PAD);
    paths.leading_to(loops.collect(), is_direct)
}
