//! Orders blocks within a function and functions within a binary, knowing only sizes and counts.
//!
//! Both problems are NP-hard and both yield to the same greedy scheme: every node starts as a chain of its own, and
//! the two connected chains whose union gains most are merged until no merge gains anything. `greedy` is that scheme;
//! `blocks` and `functions` say what a merge gains.

mod blocks;
mod functions;
mod greedy;
mod lists;
mod score;
#[cfg(test)]
mod tests;

pub use blocks::order_blocks;
pub use functions::order_functions;
pub use score::{Weights, score_blocks};

/// A block or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// Bytes of code. Zero counts as one.
    pub size: u32,
    /// How often it was entered.
    pub count: u64,
}

/// A way from one block to another, by index. Give those that never ran too: they show which branches are conditional
/// and which cold blocks belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub count: u64,
}

/// Calls from one function to another, by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub from: u32,
    pub to: u32,
    /// Bytes from the start of the caller to the call.
    pub offset: u32,
    pub count: u64,
}

impl Node {
    fn bytes(&self) -> i64 {
        i64::from(self.size.max(1))
    }
}
