//! What the main job reports.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::job::inspect::count_reasons;
use crate::job::trial::Failure;
use crate::matching;
use crate::optimize::Summary;
use crate::program::{FunctionId, Program};

const CULPRIT_REASON: &str = "breaks the command when it moves";

/// Shares are from 0 to 1. Counts are those that the profile predicts.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct OptimizeSummary {
    pub functions: usize,
    pub functions_moved: usize,
    /// Of the instructions that ran in matched functions.
    pub executed_share_moved: f64,
    pub profile_share_matched: f64,
    /// Jumps and branches within moved functions.
    pub taken_branches_before: u64,
    pub taken_branches_after: u64,
    /// Executions of the calls that were inlined.
    pub calls_inlined: u64,
    pub hot_bytes: u64,
    pub file_size_before: u64,
    pub file_size_after: u64,
    /// The files with debug information that were written beside the output.
    pub debug_files: Vec<String>,
    /// The functions that ran and were left alone, hottest first.
    pub pinned: Vec<PinnedFunction>,
    pub pinned_by_reason: BTreeMap<String, usize>,
    pub matching: matching::Report,
    /// Whether the command was run on the result.
    pub checked: bool,
    pub command_runs: u32,
    /// The functions that were left alone because the command showed that they must be.
    pub culprits: Vec<Culprit>,
    /// The options, such as `--keep-addresses`, that the command turned out to need.
    pub precautions: Vec<&'static str>,
    pub tuning: Option<Tuning>,
    /// Sentences for the user.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PinnedFunction {
    pub name: String,
    pub address: u64,
    pub reason: String,
    /// Of all executed instructions; an estimate if nothing was counted inside the function.
    pub share: f64,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Culprit {
    pub name: String,
    pub address: u64,
    /// What the command does when the function moves, such as `hangs`.
    pub symptom: String,
    /// The pattern that leaves the function alone.
    pub skip: String,
}

#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Tuning {
    pub variants_tried: usize,
    /// The variant that beat the defaults in fresh runs, if any did.
    pub winner: Option<String>,
    /// Of the result over the defaults.
    pub speedup: f64,
}

impl Culprit {
    pub(super) fn new(program: &Program, id: FunctionId, failure: Failure) -> Self {
        let function = program.function(id);
        let (name, address) = (function.label().into_owned(), function.address);
        Self { skip: format!("^{}$", regex::escape(&name)), name, address, symptom: failure.to_string() }
    }
}

impl OptimizeSummary {
    /// Takes in the result of the final layout.
    pub(super) fn add_layout(&mut self, program: &Program, layout: &Summary) {
        let pinned_instructions: f64 = layout.pinned.iter().map(|pinned| pinned.instructions as f64).sum();
        let is_culprit = |address| self.culprits.iter().any(|culprit| culprit.address == address);
        let pinned = layout.pinned.iter().map(|pinned| {
            let function = program.function(pinned.function);
            PinnedFunction {
                name: function.label().into(),
                address: function.address,
                reason: if is_culprit(function.address) { CULPRIT_REASON.into() } else { pinned.pin.to_string() },
                share: (1.0 - layout.executed_share_moved) * pinned.instructions as f64 / pinned_instructions.max(1.0),
            }
        });
        self.pinned = pinned.collect();
        self.pinned_by_reason = count_reasons(self.pinned.iter().map(|pinned| pinned.reason.as_str()));
        self.functions = program.functions.len();
        self.functions_moved = layout.moved.len();
        self.executed_share_moved = layout.executed_share_moved;
        (self.taken_branches_before, self.taken_branches_after) =
            (layout.taken_branches_before, layout.taken_branches_after);
        (self.calls_inlined, self.hot_bytes) = (layout.calls_inlined, layout.hot_bytes);
    }

    /// Says why nothing can move.
    pub(super) fn add_immobility(&mut self, program: &Program) {
        self.pinned_by_reason = count_reasons(program.function_ids().filter_map(|id| program.cfg(id).err()));
        let commonest = self.pinned_by_reason.iter().max_by_key(|&(_, count)| count);
        let reason = commonest.map_or("no functions were found", |(reason, _)| reason);
        self.warnings.push(format!("no function can move, so the code is as it was: {reason}"));
    }
}
