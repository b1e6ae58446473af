//! What the main job reports.

use std::collections::BTreeMap;

use serde::Serialize;

use super::unseen::advice;
use crate::job::inspect::count_reasons;
use crate::matching::MatchReport;
use crate::optimize::Effects;
use crate::program::{Function, Pin, Program};
use crate::run::{Check, Symptom};

const CULPRIT_REASON: &str = "breaks the command when it moves";

/// What [`Optimize`](crate::Optimize) did. Shares are from 0 to 1. Counts are those that the profile predicts.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct OptimizeSummary {
    /// In the binary.
    pub functions: usize,
    /// Those with a new copy.
    pub functions_moved: usize,
    /// Of the instructions that ran in matched functions; or of the time, if samples show much of it elsewhere.
    pub executed_share_moved: f64,
    /// The share of the bytes of code whose functions have known bounds.
    pub code_share_understood: f64,
    /// The share of the profile's executed instructions that found their code.
    pub profile_share_matched: f64,
    /// Jumps and branches within moved functions.
    pub taken_branches_before: u64,
    /// The same in their copies.
    pub taken_branches_after: u64,
    /// Executions of the calls that were inlined.
    pub calls_inlined: u64,
    /// Of new code that ran.
    pub hot_bytes: u64,
    /// In bytes.
    pub file_size_before: u64,
    /// In bytes.
    pub file_size_after: u64,
    /// The files with debug information that were written beside the output.
    pub debug_files: Vec<String>,
    /// The functions that ran and were left alone, hottest first.
    pub pinned: Vec<PinnedFunction>,
    /// How many of those each reason pins.
    pub pinned_by_reason: BTreeMap<String, usize>,
    /// How the profile found its code.
    pub matching: MatchReport,
    /// Whether the command was run on the result.
    pub checked: bool,
    /// How often it ran, timing aside.
    pub command_runs: u32,
    /// The functions that were left alone because the command showed that they must be.
    pub culprits: Vec<Culprit>,
    /// The options, such as `--keep-addresses`, that the command turned out to need.
    pub precautions: Vec<&'static str>,
    /// If it was asked for.
    pub tuning: Option<Tuning>,
    /// Sentences for the user.
    pub warnings: Vec<String>,
    /// Of the binaries that were added to the job, in their order. Only the first summary says how the command ran.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<OptimizeSummary>,
    /// The binaries of a tree, or the installed ones that the command loaded, by path. The other fields then are the
    /// totals of those that were optimized.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSummary>,
}

/// What became of one binary among those of an application.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileSummary {
    /// From the root of the tree, or absolute for an installed file.
    pub path: String,
    /// Of the command's time. If the command was too short for that, or there was none, of the executed instructions.
    pub share_of_run: f64,
    /// Whether it was changed.
    pub status: FileStatus,
    /// Why it was refused, or why it counts as unused although it was loaded.
    pub reason: Option<String>,
    /// As if it had been optimized alone.
    #[serde(flatten)]
    pub summary: OptimizeSummary,
}

/// Only an optimized file differs from its original.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileStatus {
    /// Its hot code has moved.
    Optimized,
    /// It never ran, or too little to matter.
    Unused,
    /// It cannot be rewritten.
    Refused,
}

/// A function that ran and was left alone.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PinnedFunction {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// Of its entry in the input.
    pub address: u64,
    /// Why it cannot move.
    pub reason: String,
    /// Of all executed instructions; an estimate if nothing was counted inside the function.
    pub share: f64,
}

/// A function that breaks the command when it moves.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Culprit {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// Of its entry in the input.
    pub address: u64,
    /// What the command does when the function moves, such as `hangs`.
    pub symptom: String,
    /// The pattern that leaves the function alone.
    pub skip: String,
}

/// What came of timing other settings.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Tuning {
    /// Besides the defaults.
    pub variants_tried: usize,
    /// The variant that beat the defaults in fresh runs, if any did.
    pub winner: Option<String>,
    /// Of the result over the defaults.
    pub speedup: f64,
}

impl Culprit {
    pub(super) fn new(function: &Function, symptom: Symptom) -> Self {
        let (name, address) = (function.label().into_owned(), function.address.get());
        Self { skip: format!("^{}$", regex::escape(&name)), name, address, symptom: symptom.to_string() }
    }
}

impl OptimizeSummary {
    pub(super) fn set_effects(&mut self, program: &Program, effects: &Effects) {
        let pinned_instructions: f64 = effects.pinned.iter().map(|pinned| pinned.instructions as f64).sum();
        let is_culprit = |address| self.culprits.iter().any(|culprit| culprit.address == address);
        let pinned = effects.pinned.iter().map(|pinned| {
            let function = program.function(pinned.function);
            PinnedFunction {
                name: function.label().into(),
                address: function.address.get(),
                reason: if is_culprit(function.address.get()) { CULPRIT_REASON.into() } else { pinned.pin.to_string() },
                share: (1.0 - effects.executed_share_moved) * pinned.instructions as f64 / pinned_instructions.max(1.0),
            }
        });
        self.pinned = pinned.collect();
        self.pinned_by_reason = count_reasons(self.pinned.iter().map(|pinned| pinned.reason.as_str()));
        (self.functions, self.code_share_understood) = (program.functions.len(), program.share_understood());
        self.functions_moved = effects.moved.len();
        self.executed_share_moved = effects.executed_share_moved;
        (self.taken_branches_before, self.taken_branches_after) =
            (effects.taken_branches_before, effects.taken_branches_after);
        (self.calls_inlined, self.hot_bytes) = (effects.calls_inlined, effects.hot_bytes);
    }

    pub(super) fn add_check(&mut self, mut check: Check) {
        (self.checked, self.command_runs) = (check.has_baseline(), check.runs);
        self.warnings.append(&mut check.warnings);
        self.warnings.extend(check.staging.hand_back());
    }

    /// Takes over what concerns the whole job. Its warnings come first.
    pub(super) fn add_whole(&mut self, mut whole: Self) {
        (self.checked, self.command_runs) = (whole.checked, whole.command_runs);
        (self.precautions, self.tuning) = (whole.precautions, whole.tuning);
        whole.warnings.append(&mut self.warnings);
        self.warnings = whole.warnings;
    }

    /// Sets the totals from `files`.
    pub(super) fn add_files(&mut self, mut files: Vec<FileSummary>) {
        let (mut moved, mut understood, mut weight) = (0.0, 0.0, 0.0);
        for FileSummary { share_of_run, summary: own, .. } in
            files.iter_mut().filter(|file| file.status == FileStatus::Optimized)
        {
            (own.checked, own.command_runs) = (self.checked, self.command_runs);
            self.functions += own.functions;
            self.functions_moved += own.functions_moved;
            self.taken_branches_before = self.taken_branches_before.saturating_add(own.taken_branches_before);
            self.taken_branches_after = self.taken_branches_after.saturating_add(own.taken_branches_after);
            self.calls_inlined = self.calls_inlined.saturating_add(own.calls_inlined);
            self.hot_bytes += own.hot_bytes;
            self.file_size_before += own.file_size_before;
            self.file_size_after += own.file_size_after;
            self.debug_files.extend_from_slice(&own.debug_files);
            self.culprits.extend_from_slice(&own.culprits);
            for (reason, count) in &own.pinned_by_reason {
                *self.pinned_by_reason.entry(reason.clone()).or_default() += count;
            }
            let share = share_of_run.max(f64::EPSILON);
            self.pinned.extend(own.pinned.iter().map(|it| PinnedFunction { share: it.share * share, ..it.clone() }));
            understood += share * own.code_share_understood;
            (moved, weight) = (moved + share * own.executed_share_moved, weight + share);
        }
        self.pinned.iter_mut().for_each(|pinned| pinned.share /= weight);
        self.pinned.sort_by(|one, other| other.share.total_cmp(&one.share));
        self.code_share_understood = understood / weight;
        (self.executed_share_moved, self.files) = (moved / weight, files);
    }

    /// Says why nothing can move, given the pin of each function.
    pub(super) fn explain_pins(&mut self, pins: impl Iterator<Item = Pin>) {
        let mut pins: Vec<_> = pins.collect();
        pins.sort_unstable();
        let commonest = pins.chunk_by(PartialEq::eq).max_by_key(|same| same.len()).map(|same| same[0]);
        let reason = commonest.map_or("no functions were found".into(), |pin| pin.to_string());
        self.warnings.push(format!("no function can move, so the code is as it was: {reason}{}", advice(commonest)));
        self.pinned_by_reason = count_reasons(pins.into_iter());
    }
}
