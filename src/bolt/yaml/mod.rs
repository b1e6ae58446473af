//! BOLT's YAML: counts on its own blocks, with its hashes. Pseudo-probes are not kept.

mod read;
mod syntax;
mod write;

pub use read::{parse, recognises};
pub use write::{can_hold, write};
