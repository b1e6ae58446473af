//! The job of standing in for the linker.

mod arguments;
mod relevance;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use regex::Regex;

use super::binary::Binary;
use super::{Monitor, Optimize, OptimizeSummary, Skip};
use crate::profile::{self, Input, Profile};
pub use arguments::expand_response_files;

/// Runs a link command, and optimizes its output in place if the profiles are for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Link {
    pub linker: OsString,
    pub arguments: Vec<OsString>,
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on.
    pub profiled: Option<PathBuf>,
    /// If given, this alone decides which outputs are optimized, by their file name.
    pub only: Option<Regex>,
    pub skip: Skip,
}

#[derive(Debug)]
pub enum Linked {
    /// The linker failed.
    Failed(ExitStatus),
    /// The output, if there is one, is as the linker left it, since the profiles are not for it.
    PassedThrough,
    /// The output is as the linker left it, since it could not be optimized.
    Unoptimized(anyhow::Error),
    Optimized(PathBuf, Box<OptimizeSummary>),
}

impl Link {
    pub fn new(linker: impl Into<OsString>, arguments: Vec<OsString>, profiles: Vec<Input>) -> Self {
        Self { linker: linker.into(), arguments, profiles, profiled: None, only: None, skip: Skip::default() }
    }

    /// A profile that cannot be read is an error. The output is removed then, so that no build takes it for done.
    pub fn run(&self, monitor: &Monitor) -> Result<Linked> {
        let mut outputs = arguments::outputs(&self.arguments);
        outputs.retain(|output| !self.profiles.is_empty() && self.may_be_for(output));
        let stamps: Vec<_> = outputs.iter().map(|output| stamp(output)).collect();
        let cannot_run = || format!("cannot run the linker {}", self.linker.display());
        let mut linker = Command::new(&self.linker).args(&self.arguments).spawn().with_context(cannot_run)?;
        // While the linker works.
        let profile = (!outputs.is_empty()).then(|| profile::merge(&self.profiles));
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
        let mut program = binary.program(&elf)?;
        self.skip.apply(&mut program);
        let matching = match binary.matching(&program, &profile, self.profiled.as_deref()) {
            matching if self.only.is_some() => matching?,
            Ok(matching) if relevance::is_for(&program, &profile, &matching) => matching,
            _ => return Ok(Linked::PassedThrough),
        };
        let job = Optimize {
            profiled: self.profiled.clone(),
            is_just_linked: true,
            ..Optimize::new(binary.path, binary.path)
        };
        let summary = job.run_matched(binary, program, (profile, matching), monitor)?;
        Ok(Linked::Optimized(binary.path.into(), Box::new(summary)))
    }
}

/// Changes when the file is written.
fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
