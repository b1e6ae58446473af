//! The file that instrumented programs count into.
//!
//! It is a row of records that running programs append to, each a multiple of the page size long:
//!
//! - A *map* describes one instrumented binary: its functions, blocks and edges, and which edges have counters.
//! - An *arena* has the *slots* for that binary, each a set of counters. Programs map it, and each thread adds to a slot
//!   that no other is using. So counts are exact, outlive any kind of exit, and take room only for as many threads as
//!   live at once. In version 1 of the format, each slot was a record.
//! - A *guest* record says where processes count that may not open this file: each user in a file of this kind.
//! - A *sum* holds a native profile that has been merged into the file.

pub mod arena;
mod file;
mod map;
mod solve;

pub use file::*;
pub use map::{
    Arc, CallPlan, FAVOURITE_WORDS, FunctionMap, IndexEntry, JumpMatrix, LabelPlan, MapHeader, SitePlan, encode_map,
};
pub use solve::PAIRS_OFFSET;
