//! Profile files of every format: reading, merging, converting and writing them.

mod formats;
mod merge;
mod perf_folder;

pub use formats::{Format, Profile, export, read, write};
pub use merge::{Input, list_files, merge};
