//! The main job: from a binary and counts to a faster binary.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::binary::{Binary, with_profiles};
use super::inspect::count_reasons;
use super::{Draft, Monitor, Replace, Skip};
use crate::matching::{self, Matching};
use crate::optimize::{Settings, optimize};
use crate::profile::{self, Format, Input};

/// Lays out the hot code of a binary anew.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Optimize {
    pub binary: PathBuf,
    pub output: PathBuf,
    pub profiles: Vec<Input>,
    pub profiled: Option<PathBuf>,
    pub assume_hot: bool,
    pub skip: Skip,
    pub save_profile: Option<PathBuf>,
    pub settings: Settings,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OptimizeSummary {
    pub functions: usize,
    pub functions_moved: usize,
    pub executed_share_moved: f64,
    pub profile_share_matched: f64,
    pub taken_branches_before: u64,
    pub taken_branches_after: u64,
    pub hot_bytes: u64,
    pub pinned: Vec<PinnedFunction>,
    pub pinned_by_reason: BTreeMap<String, usize>,
    pub matching: matching::Report,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PinnedFunction {
    pub name: String,
    pub address: u64,
    pub reason: String,
}

impl Optimize {
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            output: output.into(),
            profiles: Vec::new(),
            profiled: None,
            assume_hot: false,
            skip: Skip::default(),
            save_profile: None,
            settings: Settings::default(),
        }
    }

    pub fn run(&self, monitor: &Monitor) -> Result<OptimizeSummary> {
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let mut draft = Draft::create(&self.output, Replace::Name, monitor)?;
        let (program, profile) = with_profiles(&self.profiles, || binary.rewritable(&elf, &self.skip))?;
        let mut matching = match self.assume_hot {
            true => Matching::assume_hot(&program),
            false => binary.matching(&program, &profile, self.profiled.as_deref())?,
        };
        drop(profile);
        if let Some(path) = &self.save_profile {
            let mut saved = Draft::create(path, Replace::Name, monitor)?;
            saved.write(|file| profile::write(&matching.export(&program, Format::Native)?, Format::Native, file))?;
            saved.commit()?;
        }
        let (share, report) = (matching.share_matched, std::mem::take(&mut matching.report));
        let optimized = binary.blame(optimize(&program, matching, &self.settings))?;
        draft.write(|file| optimized.output.write(file))?;
        draft.copy_mode(&binary.metadata, 0)?;
        draft.commit()?;
        let summary = optimized.summary;
        let pinned = summary.pinned.iter().map(|pinned| {
            let function = program.function(pinned.function);
            PinnedFunction { name: function.label().into(), address: function.address, reason: pinned.pin.to_string() }
        });
        Ok(OptimizeSummary {
            functions: program.functions.len(),
            functions_moved: summary.moved.len(),
            executed_share_moved: summary.executed_share_moved,
            profile_share_matched: share,
            taken_branches_before: summary.taken_branches_before,
            taken_branches_after: summary.taken_branches_after,
            hot_bytes: summary.hot_bytes,
            pinned: pinned.collect(),
            pinned_by_reason: count_reasons(summary.pinned.iter().map(|pinned| pinned.pin)),
            matching: report,
        })
    }
}
