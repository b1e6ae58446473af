//! How much of a profile found its code, and by what means.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::counts::Outcome;
use crate::names;
use crate::profile::{Profile, Recording};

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

impl Report {
    /// The share that matched, and the details.
    pub(super) fn new(outcomes: &[Outcome]) -> (f64, Report) {
        let entries = || outcomes.iter().flat_map(|outcome| &outcome.entries).filter(|entry| entry.weight > 0.0);
        let total: f64 = entries().map(|entry| entry.weight).sum();
        let mut report = Report::default();
        let (mut stages, mut unmatched, mut matched) = (BTreeMap::new(), Vec::new(), 0.0);
        for entry in entries() {
            let Some(stage) = entry.stage else {
                unmatched.push(entry);
                continue;
            };
            let sum = stages.entry(stage).or_insert(StageShare { stage, functions: 0, share: 0.0 });
            (sum.functions, sum.share) = (sum.functions + 1, sum.share + entry.weight);
            matched += entry.weight;
            if entry.has_changed {
                report.functions_changed += 1;
                report.share_changed += entry.weight;
            }
        }
        // Dividing last makes everything exactly 1.
        let share = |weight: f64| if total > 0.0 { (weight / total).min(1.0) } else { 0.0 };
        report.stages = stages.into_values().map(|sum| StageShare { share: share(sum.share), ..sum }).collect();
        report.share_changed = share(report.share_changed);
        unmatched.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        report.functions_unmatched = unmatched.len();
        let hottest = unmatched.iter().take(10);
        report.hottest_unmatched =
            hottest.map(|entry| Unmatched { name: entry.name.to_string(), share: share(entry.weight) }).collect();
        report.functions_inferred = outcomes.iter().map(|outcome| outcome.inferred).sum();
        report.warnings = outcomes.iter().flat_map(|outcome| outcome.warnings.clone()).collect();
        (share(matched), report)
    }

    /// Why nothing matched.
    pub(super) fn failure(&self, profile: &Profile) -> String {
        let events = |recording: &&Recording| {
            let samples = recording.samples.iter().map(|sample| u128::from(sample.count));
            samples.chain(recording.branches.iter().map(|branch| u128::from(branch.count))).sum::<u128>()
        };
        let busiest = profile.recordings.iter().filter(|recording| !recording.path.is_empty()).max_by_key(events);
        let reason = match (self.warnings.first(), self.hottest_unmatched.first(), busiest) {
            (Some(warning), ..) => warning.clone(),
            (_, Some(hottest), _) => format!("its hottest function is {}", names::demangle(&hottest.name)),
            (.., Some(recording)) => format!(
                "it is mostly of {}; if that is another build of this binary, name it with --profiled",
                recording.path
            ),
            _ => "it holds no counts".into(),
        };
        format!("the profile matches nothing in the binary: {reason}")
    }
}
