//! The findings as plain data, which is also the JSON.

use std::fmt;

use serde::Serialize;

use super::timing::{Timing, Usage};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub before: Side,
    pub after: Side,
    #[serde(flatten)]
    pub timing: Option<Timing>,
    /// The share of the profile's executed instructions that found their code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile_share_matched: Option<f64>,
    /// Of those, the share that both builds' figures cover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile_share_compared: Option<f64>,
    pub warnings: Vec<String>,
    pub sections: Vec<SectionSizes>,
    pub functions: Tally,
    /// The functions that lost most taken branches, best first.
    pub winners: Vec<Function>,
    /// The functions that gained most taken branches, worst first.
    pub losers: Vec<Function>,
    /// Every function that is not unchanged, in the order of the first build, then those that were added.
    pub changes: Vec<Function>,
}

impl Report {
    pub fn add_timing(&mut self, timing: Timing) {
        [self.before.usage, self.after.usage] = timing.usage.map(Some);
        self.timing = Some(timing);
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Side {
    pub path: String,
    /// `relayout` or `BOLT`, for a file that one of them wrote.
    pub optimizer: Option<&'static str>,
    pub file_size: u64,
    /// Of all executable sections.
    pub code_size: u64,
    pub functions: usize,
    #[serde(flatten)]
    pub footprint: Option<Footprint>,
    #[serde(flatten)]
    pub usage: Option<Usage>,
}

/// What the profiled run would execute and touch.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Footprint {
    pub executed_instructions: u64,
    /// Jumps of every kind, and conditional branches that were taken; not calls and returns.
    pub taken_branches: u64,
    pub calls: u64,
    /// Of the code that ran.
    pub hot_bytes: u64,
    pub hot_cache_lines: u64,
    pub hot_pages: u64,
    pub hot_huge_pages: u64,
    /// The fewest that hold 99% of the executed instructions.
    pub busy_cache_lines: u64,
    pub busy_pages: u64,
}

#[derive(Debug, Serialize)]
pub struct SectionSizes {
    pub name: String,
    pub before: Option<u64>,
    pub after: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Tally {
    pub added: usize,
    pub removed: usize,
    pub moved: usize,
    pub changed: usize,
    pub unchanged: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Added,
    Removed,
    /// The same code, with other neighbours or with its blocks in another order.
    Moved,
    Changed,
    /// The same code, at most pushed along by its neighbours.
    Unchanged,
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Function {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// The source file of a local symbol; otherwise empty.
    pub file: String,
    pub status: Status,
    pub before: Option<Figures>,
    pub after: Option<Figures>,
}

impl Function {
    /// How many more taken branches it has after than before.
    pub fn taken_change(&self) -> i128 {
        let taken =
            |figures: Option<Figures>| figures.and_then(|figures| figures.counts).map_or(0, |c| c.taken_branches);
        i128::from(taken(self.after)) - i128::from(taken(self.before))
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub address: u64,
    /// With fragments. Of a function that we copied, the size of the copy.
    pub size: u64,
    #[serde(flatten)]
    pub counts: Option<Counts>,
}

/// Code that was inlined counts for the function that it came from.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub executed_instructions: u64,
    pub taken_branches: u64,
}
