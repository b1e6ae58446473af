//! Execution profiles: one model, a file per format, and merging. Knows no binary.

pub mod counters;
pub(crate) mod cursor;
mod fdata;
mod files;
mod gcov;
mod llvm_samples;
mod merge;
mod model;
mod native;
mod perf;
mod preaggregated;
mod propeller;
mod sum;
mod text;
mod yaml;

pub use files::{Format, parse, read, write};
pub use merge::{Input, list_files, merge};
pub use model::*;
pub use sum::fold_by_key;
