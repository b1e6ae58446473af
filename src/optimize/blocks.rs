//! Which blocks of a function are copied, and in what order.

use crate::layout::{self, Weights};
use crate::matching::Annotated;
use crate::program::{BlockId, Exit, OUTSIDE};

/// A block that runs this many times for each call is in a loop that is worth returning to.
const LOOP_ROUNDS: u64 = 16;

/// The blocks that ran, in their new order.
pub fn order_hot(function: &Annotated, weights: &Weights) -> Vec<BlockId> {
    let cfg = &function.cfg;
    let hot: Vec<_> = cfg.ids().filter(|&id| id == 0 || function.blocks[id as usize] > 0).collect();
    if hot.len() < 3 {
        return hot;
    }
    let mut indices = vec![OUTSIDE; cfg.blocks.len()];
    for (&id, index) in hot.iter().zip(0..) {
        indices[id as usize] = index;
    }
    let nodes: Vec<_> =
        hot.iter().map(|&id| layout::Node { size: cfg.block(id).len, count: function.blocks[id as usize] }).collect();
    let edges = function.edges.iter().map(|edge| layout::Edge {
        from: indices[edge.from as usize],
        to: indices[edge.to as usize],
        count: edge.count,
    });
    let edges: Vec<_> = edges.filter(|edge| edge.from != OUTSIDE && edge.to != OUTSIDE).collect();
    layout::order_blocks(&nodes, &edges, weights).into_iter().map(|index| hot[index as usize]).collect()
}

/// The blocks that never ran but lead back into a hot loop, in their old order. The others can stay in the old
/// copy: a call that strays there soon returns, or comes back through a jump table.
pub fn cold_worth_copying(function: &Annotated) -> Vec<BlockId> {
    let cfg = &function.cfg;
    let threshold = function.entries.max(4).saturating_mul(LOOP_ROUNDS);
    let mut pending: Vec<_> = cfg.ids().filter(|&id| function.blocks[id as usize] >= threshold).collect();
    if pending.is_empty() {
        return Vec::new();
    }
    let direct = cfg.ids().filter(|&id| cfg.block(id).exit != Exit::Table);
    let mut predecessors: Vec<_> = direct.flat_map(|from| cfg.successors(from).map(move |to| (to, from))).collect();
    predecessors.sort_unstable();
    let mut leads_back = vec![false; cfg.blocks.len()];
    while let Some(id) = pending.pop() {
        let later = &predecessors[predecessors.partition_point(|edge| edge.0 < id)..];
        for &(_, from) in later.iter().take_while(|edge| edge.0 == id) {
            if !std::mem::replace(&mut leads_back[from as usize], true) {
                pending.push(from);
            }
        }
    }
    cfg.ids().filter(|&id| id != 0 && leads_back[id as usize] && function.blocks[id as usize] == 0).collect()
}
