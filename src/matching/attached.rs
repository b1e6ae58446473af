//! What every part of a profile becomes: counts on the target's functions, and an account of what was matched.

use std::fmt;

use serde::Serialize;

use super::FunctionCounts;
use crate::profile::Accuracy;

/// About how many instructions run for each transfer that a profile counts.
pub const INSTRUCTIONS_PER_BRANCH: f64 = 5.0;
/// The instructions that one sample stands for. Only ratios matter; this leaves room to divide.
pub const SAMPLE_WEIGHT: f64 = 4096.0;

/// What came of a part of the profile whose counts are all on one scale.
#[derive(Debug, Default)]
pub struct Attached {
    pub accuracy: Accuracy,
    pub counts: Vec<FunctionCounts>,
    pub records: Vec<RecordMatch>,
    /// How many functions have counts only because others call them.
    pub inferred: usize,
    pub warnings: Vec<String>,
}

impl Attached {
    pub fn new(accuracy: Accuracy, counts: Vec<FunctionCounts>, records: Vec<RecordMatch>) -> Self {
        Self { accuracy, counts, records, ..Self::default() }
    }

    pub fn matched_weight(&self) -> f64 {
        self.records.iter().filter(|record| record.stage.is_some()).map(|record| record.weight).sum()
    }

    pub fn weight(&self) -> f64 {
        self.records.iter().map(|record| record.weight).sum()
    }
}

/// How one of the profile's functions was matched.
#[derive(Clone, Debug, Default)]
pub struct RecordMatch {
    pub name: String,
    /// About how many instructions it executed.
    pub weight: f64,
    /// `None` if it was not.
    pub stage: Option<MatchStage>,
    pub has_changed: bool,
}

/// What paired a profile's function with one of the binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum MatchStage {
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

impl fmt::Display for MatchStage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Exact => "exact name",
            Self::Canonical => "canonical name",
            Self::Clone => "clone",
            Self::Content => "content",
            Self::CallGraph => "call graph",
            Self::BaseName => "base name",
        })
    }
}
