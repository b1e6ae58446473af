//! Orders blocks within a function and functions within a binary, knowing only sizes and counts.
//!
//! Both problems are NP-hard and both yield to the same greedy scheme: every node starts as a chain of its own, and
//! the two connected chains whose union gains most are merged until no merge gains anything. `greedy` is that scheme;
//! `blocks` and `functions` say what a merge gains.

mod blocks;
mod functions;
mod greedy;
mod lists;
mod model;
#[cfg(test)]
mod tests;

pub use blocks::order_blocks;
pub use functions::order_functions;
pub use model::{Call, Edge, NodeIndex, SizedNode, Weights};
