//! The job of standing in for the linker.

mod relevance;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use regex::Regex;

use super::binary::Binary;
use super::optimize::{Optimize, OptimizeSummary};
use super::profiles::{self, Input, Profile};
use super::skip::Skip;
use crate::run::Monitor;
use crate::run::arguments::link_outputs;

/// Runs a link command, and optimizes its output in place if the profiles are for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Link {
    /// The compiler driver or the linker.
    pub linker: OsString,
    /// Passed on as they are.
    pub arguments: Vec<OsString>,
    /// With none, only the linker runs.
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on.
    pub profiled: Option<PathBuf>,
    /// If given, this alone decides which outputs are optimized, by their file name.
    pub only: Option<Regex>,
    /// The functions to leave alone.
    pub skip: Skip,
}

/// What [`Link`] did.
#[derive(Debug)]
pub enum Linked {
    /// The linker failed.
    Failed(ExitStatus),
    /// The output, if there is one, is as the linker left it, since the profiles are not for it.
    PassedThrough,
    /// The output is as the linker left it, since it could not be optimized.
    Unoptimized(anyhow::Error),
    /// This output was optimized.
    Optimized(PathBuf, Box<OptimizeSummary>),
}

impl Link {
    /// A job that tells by itself which output the profiles are for.
    pub fn new(linker: impl Into<OsString>, arguments: Vec<OsString>, profiles: Vec<Input>) -> Self {
        Self { linker: linker.into(), arguments, profiles, profiled: None, only: None, skip: Skip::default() }
    }

    /// A profile that cannot be read is an error. The output is removed then, so that no build takes it for done.
    pub fn run(&self, monitor: &Monitor) -> Result<Linked> {
        let mut outputs = link_outputs(&self.arguments);
        outputs.retain(|output| !self.profiles.is_empty() && self.may_be_for(output));
        let stamps: Vec<_> = outputs.iter().map(|output| stamp(output)).collect();
        let cannot_run = || format!("cannot run the linker {}", self.linker.display());
        let mut linker = Command::new(&self.linker).args(&self.arguments).spawn().with_context(cannot_run)?;
        // While the linker works.
        let profile = (!outputs.is_empty()).then(|| profiles::merge(&self.profiles));
        let status = linker.wait().with_context(cannot_run)?;
        if !status.success() {
            return Ok(Linked::Failed(status));
        }
        let written = outputs.into_iter().zip(stamps).find(|(output, old)| stamp(output) != *old && output.is_file());
        let Some(((output, _), profile)) = written.zip(profile) else { return Ok(Linked::PassedThrough) };
        let binary = Binary::open(&output)?;
        if binary.elf().is_err() {
            return Ok(Linked::PassedThrough);
        }
        let profile = profile.inspect_err(|_| drop(fs::remove_file(&output)))?;
        Ok(self.optimize(&binary, profile, monitor).unwrap_or_else(Linked::Unoptimized))
    }

    fn may_be_for(&self, output: &Path) -> bool {
        let name = output.file_name().unwrap_or_default().to_string_lossy();
        self.only.as_ref().map_or(!relevance::is_helper(output), |only| only.is_match(&name))
    }

    fn optimize(&self, binary: &Binary, profile: Profile, monitor: &Monitor) -> Result<Linked> {
        let elf = binary.elf()?;
        let loaded @ (program, pins) = &binary.load(&elf, &self.skip)?;
        let matching = match binary.matching(program, pins, &profile, self.profiled.as_deref()) {
            matching if self.only.is_some() => matching?,
            Ok(matching) if relevance::is_for(program, &profile, &matching) => matching,
            _ => return Ok(Linked::PassedThrough),
        };
        let mut job = Optimize::new(binary.path, binary.path);
        (job.profiled, job.is_just_linked) = (self.profiled.clone(), true);
        let summary = job.run_matched(binary, loaded, &profile, matching, monitor)?;
        Ok(Linked::Optimized(binary.path.into(), Box::new(summary)))
    }
}

/// Changes when the file is written.
fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
