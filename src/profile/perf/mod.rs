//! Recordings of Linux perf. The `linux-perf-data` crate is of no use here, as it skips branch stacks.

mod file;
mod record;
mod replay;

pub use file::recognises;
pub use replay::parse;
