//! The findings as plain data, which is also the JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::run::Usage;
use crate::run::timing::Timing;

/// How many winners and losers are listed.
const RANKED: usize = 10;

/// What [`Compare`](crate::Compare) found. For trees, the figures are sums over the binaries that have changed, and
/// `sections` and `changes` are left to `files`.
#[derive(Debug, Default, Serialize)]
pub struct CompareSummary {
    /// The first build.
    pub before: BuildSummary,
    /// The second.
    pub after: BuildSummary,
    /// What was timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The server that it was the load of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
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
    /// The files that took any of the command's time, and the binaries in which two trees differ. Busiest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<ComparedFile>,
}

/// A file of either build, or another that the command ran.
#[derive(Debug, Serialize)]
pub struct ComparedFile {
    /// Within the tree, or as it was given. Absolute for an installed file.
    pub path: String,
    /// Of the command's time with the first build, from 0 to 1.
    pub share_of_run: Option<f64>,
    /// Never `Moved`. `None` for a file that belongs to neither build.
    pub status: Option<ChangeStatus>,
    /// For a binary that has changed between two trees.
    #[serde(flatten)]
    pub comparison: Option<CompareSummary>,
}

impl CompareSummary {
    pub(super) fn add_functions<'f>(&mut self, functions: impl Iterator<Item = &'f FunctionChange> + Clone) {
        let count = |status| (status, functions.clone().filter(|function| function.status == status).count());
        self.functions = ChangeStatus::ALL.map(count).into();
        self.before.functions = functions.clone().filter(|function| function.before.is_some()).count();
        self.after.functions = functions.clone().filter(|function| function.after.is_some()).count();
        self.changes = functions.clone().filter(|own| own.status != ChangeStatus::Unchanged).cloned().collect();
        (self.winners, self.losers) = rank(functions);
    }

    /// The sums for two trees.
    pub(crate) fn of_files(files: Vec<ComparedFile>) -> Self {
        let parts = || files.iter().filter_map(|file| file.comparison.as_ref());
        let mut total = Self::default();
        for part in parts() {
            total.before.add(&part.before);
            total.after.add(&part.after);
        }
        total.functions = ChangeStatus::ALL.map(|own| (own, parts().map(|part| part.functions[&own]).sum())).into();
        (total.winners, total.losers) = rank(parts().flat_map(|part| part.winners.iter().chain(&part.losers)));
        let mean = |share: fn(&Self) -> Option<f64>| {
            let weight = |side: &BuildSummary| Some(side.footprint?.executed_instructions as f64);
            let sum: f64 = parts().filter_map(|part| Some(share(part)? * weight(&part.before)?)).sum();
            weight(&total.before).filter(|&all| all > 0.0).map(|all| sum / all)
        };
        let shares = (mean(|part| part.profile_share_matched), mean(|part| part.profile_share_compared));
        Self { profile_share_matched: shares.0, profile_share_compared: shares.1, files, ..total }
    }
}

/// The winners and the losers.
fn rank<'f>(functions: impl Iterator<Item = &'f FunctionChange>) -> (Vec<FunctionChange>, Vec<FunctionChange>) {
    let mut ranked: Vec<_> = functions.filter(|function| function.taken_change() != 0).collect();
    ranked.sort_by_key(|function| function.taken_change());
    let (winners, losers) = ranked.split_at(ranked.partition_point(|function| function.taken_change() < 0));
    (
        winners.iter().copied().take(RANKED).cloned().collect(),
        losers.iter().copied().rev().take(RANKED).cloned().collect(),
    )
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

impl BuildSummary {
    fn add(&mut self, part: &Self) {
        self.optimizer = self.optimizer.or(part.optimizer);
        self.file_size += part.file_size;
        self.code_size += part.code_size;
        self.functions += part.functions;
        if let Some(mut more) = part.footprint {
            let figures = self.footprint.get_or_insert_default().figures().into_iter().zip(more.figures());
            figures.for_each(|(sum, more)| *sum = sum.saturating_add(*more));
        }
    }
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

impl Footprint {
    fn figures(&mut self) -> [&mut u64; 10] {
        [
            &mut self.executed_instructions,
            &mut self.taken_branches,
            &mut self.jumps_between_functions,
            &mut self.calls,
            &mut self.hot_bytes,
            &mut self.hot_cache_lines,
            &mut self.hot_pages,
            &mut self.hot_huge_pages,
            &mut self.busy_cache_lines,
            &mut self.busy_pages,
        ]
    }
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

/// What has become of a function, or of a file.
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
