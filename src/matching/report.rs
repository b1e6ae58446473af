//! How much of a profile found its code, and by what means.

use std::collections::BTreeMap;

use serde::Serialize;

use super::thinness::Thinness;
use super::{Attached, MatchStage};
use crate::names;
use crate::profile::{Extension, Profile, Recording, total};

/// How much of a profile one stage matched.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StageShare {
    /// The stage.
    pub stage: MatchStage,
    /// How many of the profile's functions it paired.
    pub functions: usize,
    /// Their share of the profile.
    pub share: f64,
}

/// A function of the profile that the binary seems not to have.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unmatched {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// Its share of the profile.
    pub share: f64,
}

/// How a profile fits a binary. Shares are of the profile's executed instructions, from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct MatchReport {
    /// The stages that matched anything, in their order.
    pub stages: Vec<StageShare>,
    /// The matched functions whose code has changed since, so that their counts were partly inferred.
    pub functions_changed: usize,
    /// Their share.
    pub share_changed: f64,
    /// The functions of the profile that no stage paired.
    pub functions_unmatched: usize,
    /// Up to ten, hottest first.
    pub hottest_unmatched: Vec<Unmatched>,
    /// Functions without a profile that got counts because code that ran calls them.
    pub functions_inferred: usize,
    /// The share of the executed instructions that ran only once, which grows as training gets thinner. 0 for samples.
    pub share_run_once: f64,
    /// Whether that is so much that real use is likely to run much other code.
    pub is_thin: bool,
    /// Sentences for the user, such as advice to give `--profiled`.
    pub warnings: Vec<String>,
}

impl MatchReport {
    /// The share that matched, and the details.
    pub(super) fn new(parts: &[Attached]) -> (f64, MatchReport) {
        let records = || parts.iter().flat_map(|part| &part.records).filter(|record| record.weight > 0.0);
        let total: f64 = records().map(|record| record.weight).sum();
        let mut report = MatchReport::default();
        let (mut stages, mut unmatched, mut matched) = (BTreeMap::new(), Vec::new(), 0.0);
        for record in records() {
            let Some(stage) = record.stage else {
                unmatched.push(record);
                continue;
            };
            let sum = stages.entry(stage).or_insert(StageShare { stage, functions: 0, share: 0.0 });
            (sum.functions, sum.share) = (sum.functions + 1, sum.share + record.weight);
            matched += record.weight;
            if record.has_changed {
                report.functions_changed += 1;
                report.share_changed += record.weight;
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
            hottest.map(|record| Unmatched { name: record.name.clone(), share: share(record.weight) }).collect();
        report.functions_inferred = parts.iter().map(|part| part.inferred).sum();
        report.warnings = parts.iter().flat_map(|part| part.warnings.clone()).collect();
        (share(matched), report)
    }

    pub(super) fn judge_training(&mut self, thinness: Thinness) {
        (self.share_run_once, self.is_thin) = (thinness.share_seen_once, thinness.is_thin());
        if self.is_thin {
            self.warnings.push(format!(
                "the training looks thin: {:.2}% of the instructions that it executed ran only once; \
                 a longer and more varied one should gain more",
                100.0 * self.share_run_once
            ));
        }
    }

    /// Why nothing matched.
    pub(super) fn failure(&self, profile: &Profile<impl Extension>) -> String {
        let events = |it: &&Recording| total(it.samples.values().chain(it.branches.values()).copied());
        let busiest = profile.recordings.iter().filter(|recording| !recording.path.is_empty()).max_by_key(events);
        let reason = match (self.warnings.first(), self.hottest_unmatched.first(), busiest) {
            (Some(warning), ..) => warning.clone(),
            (_, Some(hottest), _) => format!("its hottest function is {}", names::demangle(&hottest.name)),
            (.., Some(Recording { path, .. })) => {
                format!("it is mostly of {path}; if that is another build of this binary, name it with --profiled")
            }
            _ if !profile.functions.is_empty() => "it is of other binaries, and this one never ran".into(),
            _ => "it holds no counts".into(),
        };
        format!("the profile matches nothing in the binary: {reason}")
    }
}
