//! Pairs a profile's functions with a binary's, in stages from the surest to the boldest.
//!
//! Pairs are one to one, except for clones. Each stage takes only what the earlier ones left, and looks its
//! candidates up by a key, so none is quadratic.

mod by_base_name;
mod by_content;
mod by_name;
mod clones;
mod matcher;
mod stages;

pub use matcher::{FunctionMatcher, FunctionPair, Pairs, ProfiledFunction, RecordScope};
