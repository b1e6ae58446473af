//! BOLT's fdata: a line per branch or sample, keyed by symbol and offset.
//!
//! ```text
//! 1 run 1d 1 step/1 0 0 1000000      from, to, mispredictions, count
//! 1 run 22 17                        a sample, after a `no_lbr` header
//! 4 run 8 4 table 10 3               a memory read
//! ```

mod fields;
mod header;
mod read;
mod write;

pub use read::{FdataSum, parse, recognises};
pub use write::{can_hold, write};
