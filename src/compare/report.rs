//! The findings as plain data, which is also the JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::run::Usage;
use crate::run::timing::Timing;

/// How many winners and losers are listed.
const RANKED: usize = 10;

/// What [`Compare`](crate::Compare) found.
#[derive(Debug, Default, Serialize)]
pub struct CompareSummary {
    /// The first build.
    pub before: BuildSummary,
    /// The second.
    pub after: BuildSummary,
    /// With a command.
    #[serde(flatten)]
    pub timing: Option<Timing>,
    /// The share of the profile's executed instructions that found their code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile_share_matched: Option<f64>,
    /// Of those, the share that both builds' figures cover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile_share_compared: Option<f64>,
    /// Sentences for the user.
    pub warnings: Vec<String>,
    /// Of both builds.
    pub sections: Vec<SectionSizes>,
    /// How many functions have each status.
    pub functions: BTreeMap<ChangeStatus, usize>,
    /// The functions that lost most taken branches, best first.
    pub winners: Vec<FunctionChange>,
    /// The functions that gained most taken branches, worst first.
    pub losers: Vec<FunctionChange>,
    /// Every function that is not unchanged, in the order of the first build, then those that were added.
    pub changes: Vec<FunctionChange>,
}

impl CompareSummary {
    pub(super) fn add_functions<'f>(&mut self, functions: impl Iterator<Item = &'f FunctionChange> + Clone) {
        let count = |status| (status, functions.clone().filter(|function| function.status == status).count());
        self.functions = ChangeStatus::ALL.map(count).into();
        self.before.functions = functions.clone().filter(|function| function.before.is_some()).count();
        self.after.functions = functions.clone().filter(|function| function.after.is_some()).count();
        self.changes = functions.clone().filter(|own| own.status != ChangeStatus::Unchanged).cloned().collect();
        let mut ranked: Vec<_> = functions.filter(|function| function.taken_change() != 0).collect();
        ranked.sort_by_key(|function| function.taken_change());
        let (winners, losers) = ranked.split_at(ranked.partition_point(|function| function.taken_change() < 0));
        self.winners = winners.iter().copied().take(RANKED).cloned().collect();
        self.losers = losers.iter().copied().rev().take(RANKED).cloned().collect();
    }
}

/// The figures of one build.
#[derive(Debug, Default, Serialize)]
pub struct BuildSummary {
    /// As it was given.
    pub path: String,
    /// `relayout` or `BOLT`, for a file that one of them wrote.
    pub optimizer: Option<&'static str>,
    /// In bytes.
    pub file_size: u64,
    /// Of all executable sections.
    pub code_size: u64,
    /// With their fragments and copies counted in.
    pub functions: usize,
    /// With a profile.
    #[serde(flatten)]
    pub footprint: Option<Footprint>,
    /// With a command.
    #[serde(flatten)]
    pub usage: Option<Usage>,
}

/// What the profiled run would execute and touch.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Footprint {
    /// Those of stubs and other binaries aside.
    pub executed_instructions: u64,
    /// Jumps, and conditional branches that were taken, between the blocks of a function.
    pub taken_branches: u64,
    /// Tail calls, and the jumps from old entries to new code.
    pub jumps_between_functions: u64,
    /// Direct and indirect.
    pub calls: u64,
    /// Of the code that ran.
    pub hot_bytes: u64,
    /// The units of 64 bytes that hold any of it.
    pub hot_cache_lines: u64,
    /// Of 4 KiB.
    pub hot_pages: u64,
    /// Of 2 MiB.
    pub hot_huge_pages: u64,
    /// The fewest that hold 99% of the executed instructions.
    pub busy_cache_lines: u64,
    /// Likewise.
    pub busy_pages: u64,
}

/// The sections of one name.
#[derive(Debug, Serialize)]
pub struct SectionSizes {
    /// As the files have it.
    pub name: String,
    /// Their bytes in the first build, if it has any.
    pub before: Option<u64>,
    /// In the second.
    pub after: Option<u64>,
}

/// What has become of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeStatus {
    /// Only the second build has it.
    Added,
    /// Only the first.
    Removed,
    /// The same code, with other neighbours or with its blocks in another order.
    Moved,
    /// Other instructions, conditions or callees.
    Changed,
    /// The same code, at most pushed along by its neighbours.
    Unchanged,
}

impl ChangeStatus {
    pub(super) const ALL: [Self; 5] = [Self::Added, Self::Removed, Self::Moved, Self::Changed, Self::Unchanged];
}

/// A function in both builds, or in one.
#[derive(Clone, Debug, Serialize)]
pub struct FunctionChange {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// The source file of a local symbol; otherwise empty.
    pub file: String,
    /// What has become of it.
    pub status: ChangeStatus,
    /// In the first build.
    pub before: Option<FunctionFigures>,
    /// In the second.
    pub after: Option<FunctionFigures>,
}

impl FunctionChange {
    /// How many more taken branches it has after than before.
    fn taken_change(&self) -> i128 {
        let taken = |figures: Option<FunctionFigures>| {
            figures.and_then(|figures| figures.counts).map_or(0, |c| c.taken_branches)
        };
        i128::from(taken(self.after)) - i128::from(taken(self.before))
    }
}

/// A function in one build.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FunctionFigures {
    /// Of the entry that runs.
    pub address: u64,
    /// With fragments. Of a function that we copied, the size of the copy.
    pub size: u64,
    /// With a profile.
    #[serde(flatten)]
    pub counts: Option<PredictedCounts>,
}

/// Code that was inlined counts for the function that it came from.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PredictedCounts {
    /// As the profile predicts them.
    pub executed_instructions: u64,
    /// Likewise.
    pub taken_branches: u64,
}
