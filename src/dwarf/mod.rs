//! Debug information for the new code.
//!
//! Both copies of a function run, so both are described, in the unit that described the original:
//!
//! ```text
//! .debug_info    | unit: root, old entries, entries of the copies | next unit, shifted ...
//! .debug_line    | header, old sequences, sequences of the copies | next table, shifted ...
//! lists          | all old lists                                  | lists of the copies
//! ```
//!
//! Staying in the unit keeps file-scope names, types, macros and the meaning of each copied attribute. Appending
//! keeps every reference within the unit, so that only offsets from one unit to another have to follow. Nothing is
//! converted: old bytes stay borrowed from the input, and a unit that cannot be read stays as it is.
//!
//! Start at `update`, which calls `rewrite` for all sections, which calls `units` for each unit. Before that,
//! `foreign` gathers the callees that were inlined across units.

mod archive;
mod changes;
mod copies;
mod entries;
mod files;
mod foreign;
mod frames;
mod functions;
mod imported;
mod indexes;
mod line_program;
mod lines;
mod lists;
mod package;
mod portable;
mod rewrite;
mod sections;
mod separate;
mod source_files;
mod splice;
mod split;
mod survey;
mod unit;
mod units;
mod update;
mod writer;

pub use files::{Companion, DebugFiles, Paths};
pub use separate::{check_given, find as find_debug_file};
pub use update::{DebugOutput, LinkChecksum, drop_stale_sections, update};
