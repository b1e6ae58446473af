//! What is laid out, and the Ext-TSP model of what a block order is worth (Newell and Pupyrev, "Improved Basic Block
//! Reordering").
//!
//! An edge earns its full count if it falls through, and a small part of it if it is a short jump, which is likely to
//! stay within lines that are already cached.

use oxc_index::{IndexSlice, IndexVec, index_vec};

oxc_index::define_nonmax_u32_index_type! {
    /// A node's place in the list that is to be ordered. A chain is named by one of its nodes.
    pub struct NodeIndex;
}

pub type Nodes = IndexSlice<NodeIndex, [SizedNode]>;

/// A block or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizedNode {
    /// Bytes of code. Zero counts as one.
    pub size: u32,
    /// How often it was entered.
    pub count: u64,
}

/// A way from one block to another. Give those that never ran too: they show which branches are conditional
/// and which cold blocks belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: NodeIndex,
    pub to: NodeIndex,
    pub count: u64,
}

/// Calls from one function to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub from: NodeIndex,
    pub to: NodeIndex,
    /// Bytes from the start of the caller to the call.
    pub offset: u32,
    pub count: u64,
}

impl SizedNode {
    pub(super) fn bytes(&self) -> i64 {
        i64::from(self.size.max(1))
    }
}

/// The worth of falling through from a block with one successor, which also saves an instruction. From a block with
/// several it is 1.
const UNCONDITIONAL_WORTH: f64 = 1.05;
/// The worth of the shortest jump.
pub const JUMP_WORTH: f64 = 0.1;

/// What can be tuned in the ordering of blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weights {
    /// The distance in bytes at which a forward jump is worth nothing.
    pub forward_reach: f64,
    /// The distance in bytes at which a backward jump is worth nothing.
    pub backward_reach: f64,
    /// Trying to cut a chain visits all its edges. A function may spend this many visits for each edge that it has;
    /// its remaining chains are then joined without cuts. Only huge switches and dense graphs reach the default.
    pub effort: usize,
}

impl Default for Weights {
    fn default() -> Weights {
        Weights { forward_reach: 1024.0, backward_reach: 640.0, effort: 1000 }
    }
}

impl Weights {
    /// What `edge` earns when its target starts `distance` bytes after its source ends.
    pub(super) fn worth(&self, edge: &HotEdge, distance: i64) -> f64 {
        if distance == 0 {
            return edge.fall_through;
        }
        let reach = if distance > 0 { self.forward_reach } else { self.backward_reach };
        edge.count * JUMP_WORTH * (1.0 - distance.abs() as f64 / reach).max(0.0)
    }
}

/// An executed edge between two different blocks.
#[derive(Clone, Copy)]
pub struct HotEdge {
    pub from: NodeIndex,
    pub to: NodeIndex,
    pub count: f64,
    /// What the edge earns if it falls through.
    pub fall_through: f64,
}

pub fn hot_edges(blocks: usize, edges: &[Edge]) -> Vec<HotEdge> {
    let successors = neighbours(blocks, edges.iter().map(|edge| (edge.from, edge.to)));
    let mut hot = Vec::with_capacity(edges.len());
    for &Edge { from, to, count } in edges.iter().filter(|edge| edge.count > 0 && edge.from != edge.to) {
        let worth = if successors[from] == Neighbours::One(to) { UNCONDITIONAL_WORTH } else { 1.0 };
        hot.push(HotEdge { from, to, count: count as f64, fall_through: count as f64 * worth });
    }
    hot
}

#[derive(Clone, Copy, PartialEq)]
pub enum Neighbours {
    None,
    One(NodeIndex),
    Several,
}

/// From pairs of a block and a neighbour of it.
pub fn neighbours(
    blocks: usize,
    pairs: impl Iterator<Item = (NodeIndex, NodeIndex)>,
) -> IndexVec<NodeIndex, Neighbours> {
    let mut all = index_vec![Neighbours::None; blocks];
    for (block, other) in pairs {
        let is_sole = [Neighbours::None, Neighbours::One(other)].contains(&all[block]);
        all[block] = if is_sole { Neighbours::One(other) } else { Neighbours::Several };
    }
    all
}
