//! Recordings of Linux perf. The `linux-perf-data` crate skips branch stacks, and trusts the sizes in a file.

mod file;
mod record;
mod replay;

pub use file::recognises;
pub use replay::parse;
