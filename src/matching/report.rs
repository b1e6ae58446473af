//! How much of a profile found its code, and by what means.

use std::fmt;

use serde::Serialize;

/// What paired a profile's function with one of the binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The same name and file, or the same address in the same build.
    Exact,
    /// The same name, less compiler suffixes and Rust hashes.
    Canonical,
    /// Another clone of the same source function.
    Clone,
    /// The same or similar code.
    Content,
    /// Similar code with the same callers.
    CallGraph,
    /// The only function on either side with its demangled base name.
    BaseName,
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Stage::Exact => "exact name",
            Stage::Canonical => "canonical name",
            Stage::Clone => "clone",
            Stage::Content => "content",
            Stage::CallGraph => "call graph",
            Stage::BaseName => "base name",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StageShare {
    pub stage: Stage,
    pub functions: usize,
    pub share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unmatched {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    pub share: f64,
}

/// Shares are of the profile's executed instructions, from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// The stages that matched anything, in their order.
    pub stages: Vec<StageShare>,
    /// The matched functions whose code has changed since, so that their counts were partly inferred.
    pub functions_changed: usize,
    pub share_changed: f64,
    pub functions_unmatched: usize,
    /// Up to ten, hottest first.
    pub hottest_unmatched: Vec<Unmatched>,
    /// Functions without a profile that got counts because code that ran calls them.
    pub functions_inferred: usize,
    /// Sentences for the user, such as advice to give `--profiled`.
    pub warnings: Vec<String>,
}
