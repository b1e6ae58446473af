//! The Ext-TSP model of what a block order is worth (Newell and Pupyrev, "Improved Basic Block Reordering").
//!
//! An edge earns its full count if it falls through, and a small part of it if it is a short jump, which is likely to
//! stay within lines that are already cached.

use super::lists::NONE;
use super::{Edge, Node};

/// The constants of the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weights {
    /// Worth of falling through from a block with several successors.
    pub conditional_fall_through: f64,
    /// Worth of falling through from a block with one successor, which also saves an instruction.
    pub unconditional_fall_through: f64,
    /// Worth of the shortest forward jump.
    pub forward: f64,
    /// Worth of the shortest backward jump.
    pub backward: f64,
    /// The distance in bytes at which a forward jump is worth nothing.
    pub forward_reach: f64,
    /// The distance in bytes at which a backward jump is worth nothing.
    pub backward_reach: f64,
    /// Chains whose counts per byte differ by a larger factor are not interleaved, so hot code stays dense.
    pub max_density_ratio: f64,
    /// Trying to cut a chain visits all its edges. A function may spend this many visits for each edge that it has;
    /// its remaining chains are then joined without cuts. Only huge switches and dense graphs reach the default.
    pub effort: usize,
}

impl Default for Weights {
    fn default() -> Weights {
        Weights {
            conditional_fall_through: 1.0,
            unconditional_fall_through: 1.05,
            forward: 0.1,
            backward: 0.1,
            forward_reach: 1024.0,
            backward_reach: 640.0,
            max_density_ratio: 100.0,
            effort: 1000,
        }
    }
}

/// An executed edge between two different blocks.
#[derive(Clone, Copy)]
pub(super) struct Jump {
    pub from: u32,
    pub to: u32,
    pub count: f64,
    /// What the edge earns if it falls through.
    pub fall_through: f64,
}

/// Remembers whether a block has no neighbour, exactly one, or several.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sole(u32);

impl Sole {
    pub const NOBODY: Sole = Sole(NONE);
    const SEVERAL: Sole = Sole(NONE - 1);

    pub fn add(&mut self, block: u32) {
        *self = if *self == Sole::NOBODY || self.is(block) { Sole(block) } else { Sole::SEVERAL };
    }

    pub fn is(self, block: u32) -> bool {
        self.0 == block
    }
}

impl Weights {
    pub(super) fn jumps(&self, blocks: usize, edges: &[Edge]) -> Vec<Jump> {
        let mut successor = vec![Sole::NOBODY; blocks];
        for edge in edges {
            successor[edge.from as usize].add(edge.to);
        }
        let mut jumps = Vec::with_capacity(edges.len());
        jumps.extend(edges.iter().filter(|edge| edge.count > 0 && edge.from != edge.to).map(|edge| {
            let alone = successor[edge.from as usize].is(edge.to);
            let weight = if alone { self.unconditional_fall_through } else { self.conditional_fall_through };
            Jump { from: edge.from, to: edge.to, count: edge.count as f64, fall_through: edge.count as f64 * weight }
        }));
        jumps
    }

    /// What `jump` earns when its target starts `distance` bytes after its source ends.
    pub(super) fn worth(&self, jump: &Jump, distance: i64) -> f64 {
        if distance == 0 {
            return jump.fall_through;
        }
        let (weight, reach) =
            if distance > 0 { (self.forward, self.forward_reach) } else { (self.backward, self.backward_reach) };
        jump.count * weight * (1.0 - distance.abs() as f64 / reach).max(0.0)
    }
}

/// The worth of `order`, a permutation of the blocks. Higher is better.
pub fn score_blocks(nodes: &[Node], edges: &[Edge], weights: &Weights, order: &[u32]) -> f64 {
    let mut spans = vec![0..0; nodes.len()];
    let mut end = 0;
    for &block in order {
        let start = end;
        end += nodes[block as usize].bytes();
        spans[block as usize] = start..end;
    }
    let worth = |jump: &Jump| weights.worth(jump, spans[jump.to as usize].start - spans[jump.from as usize].end);
    weights.jumps(nodes.len(), edges).iter().map(worth).sum()
}
