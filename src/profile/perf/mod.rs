//! Recordings of Linux perf. The `linux-perf-data` crate skips branch stacks, and trusts the sizes in a file.

mod file;
mod record;
mod replay;

pub use file::{has_shards, recognises};
pub use record::is_in_kernel;
pub use replay::{parse, parse_with_shards};
