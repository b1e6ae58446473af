//! The job of standing in for the linker.

mod outline;
mod reason;
mod relevance;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, anyhow};
use regex::Regex;

use super::binary::Binary;
use super::optimize::{Optimize, OptimizeSummary};
use super::profiles::{self, Input, Profile};
use super::required_match::RequiredMatch;
use super::skip::Skip;
use crate::run::Monitor;
use crate::run::arguments::link_outputs;
use outline::{OutlineCache, ProfileOutline};
pub use reason::PassReason;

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
    /// If set, it is an error not to optimize a binary, unless `only` leaves it out or a build system links it for its
    /// own use.
    pub required_match: RequiredMatch,
    /// A folder in which to keep a few facts about a large profile, so that other links need not read it.
    pub cache: Option<PathBuf>,
}

/// What [`Link`] did.
#[derive(Debug)]
pub enum Linked {
    /// The linker failed.
    Failed(ExitStatus),
    /// The output, if there is one, is as the linker left it, since the profiles are not for it.
    PassedThrough(PassReason),
    /// The output is as the linker left it, since it could not be optimized.
    Unoptimized(anyhow::Error),
    /// This output was optimized.
    Optimized(PathBuf, Box<OptimizeSummary>),
}

/// What has been learnt about the profiles while the linker worked.
enum ReadAhead {
    Outline(ProfileOutline),
    Whole(Result<Box<Profile>>, Option<OutlineCache>),
}

impl Link {
    /// A job that tells by itself which output the profiles are for.
    pub fn new(linker: impl Into<OsString>, arguments: Vec<OsString>, profiles: Vec<Input>) -> Self {
        let (profiled, only, skip, required_match, cache) = Default::default();
        Self { linker: linker.into(), arguments, profiles, profiled, only, skip, required_match, cache }
    }

    /// A profile that cannot be read is an error, and so is less of a match than is required. The output is removed
    /// then, so that no build takes it for done.
    pub fn run(&self, monitor: &Monitor) -> Result<Linked> {
        let outputs = link_outputs(&self.arguments);
        let stamps: Vec<_> = outputs.iter().map(|output| stamp(output)).collect();
        let cannot_run = || format!("cannot run the linker {}", self.linker.display());
        let mut linker = Command::new(&self.linker).args(&self.arguments).spawn().with_context(cannot_run)?;
        let is_wanted = outputs.iter().any(|output| self.rule_out(output).is_none());
        let known = is_wanted.then(|| self.read_ahead());
        let status = linker.wait().with_context(cannot_run)?;
        if !status.success() {
            return Ok(Linked::Failed(status));
        }
        let written = outputs.into_iter().zip(stamps).find(|(output, old)| stamp(output) != *old && output.is_file());
        let Some((output, _)) = written else { return Ok(Linked::PassedThrough(PassReason::NoBinary)) };
        if let Some(reason) = self.rule_out(&output) {
            return Ok(Linked::PassedThrough(reason));
        }
        let binary = Binary::open(&output)?;
        if binary.elf().is_err() {
            return Ok(Linked::PassedThrough(PassReason::NoBinary));
        }
        let linked = self.apply(&binary, known, monitor).and_then(|linked| self.gate(&output, linked));
        linked.inspect_err(|_| drop(fs::remove_file(&output)))
    }

    /// What the path alone says against an output.
    fn rule_out(&self, output: &Path) -> Option<PassReason> {
        let name = output.file_name().unwrap_or_default().to_string_lossy();
        match &self.only {
            Some(only) => (!only.is_match(&name)).then(|| PassReason::NotChosen(output.into())),
            None if relevance::is_helper(output) => Some(PassReason::Helper(output.into())),
            None => (self.profiles.is_empty() && !self.required_match.is_set()).then_some(PassReason::NoProfile),
        }
    }

    fn read_ahead(&self) -> ReadAhead {
        let folder = self.cache.as_deref().filter(|_| self.only.is_none());
        let cache = folder.and_then(|folder| OutlineCache::new(folder, &self.profiles));
        match cache.as_ref().and_then(OutlineCache::read) {
            Some(outline) => ReadAhead::Outline(outline),
            None => ReadAhead::Whole(profiles::merge(&self.profiles).map(Box::new), cache),
        }
    }

    fn apply(&self, binary: &Binary, known: Option<ReadAhead>, monitor: &Monitor) -> Result<Linked> {
        let (outline, profile) = match known {
            _ if self.profiles.is_empty() => return Ok(Linked::PassedThrough(PassReason::NoProfile)),
            None => (None, None),
            Some(ReadAhead::Outline(outline)) => (Some(outline), None),
            Some(ReadAhead::Whole(profile, cache)) => {
                let profile = profile?;
                let outline = self.only.is_none().then(|| ProfileOutline::of(&profile)).flatten();
                cache.zip(outline.as_ref()).into_iter().for_each(|(cache, outline)| cache.write(outline, monitor));
                (outline, Some(*profile))
            }
        };
        if outline.is_some_and(|outline| binary.elf().is_ok_and(|elf| outline.rules_out(&elf, self.least_share()))) {
            let error = anyhow!("{}: the profile is of a larger program with other functions", binary.path.display());
            return Ok(Linked::PassedThrough(PassReason::OtherProgram(error)));
        }
        let profile = profile.map_or_else(|| profiles::merge(&self.profiles), Ok)?;
        Ok(self.optimize(binary, profile, monitor).unwrap_or_else(Linked::Unoptimized))
    }

    /// Whoever requires less than it usually takes is content with that.
    fn least_share(&self) -> f64 {
        let required = self.required_match;
        if required.is_set() { relevance::LEAST_SHARE.min(required.share()) } else { relevance::LEAST_SHARE }
    }

    fn optimize(&self, binary: &Binary, profile: Profile, monitor: &Monitor) -> Result<Linked> {
        let elf = binary.elf()?;
        let loaded @ (program, pins) = &binary.load(&elf, &self.skip)?;
        let relevant =
            |matching| relevance::ensure_for(program, &profile, &matching, self.least_share()).map(|()| matching);
        let matching = match binary.matching(program, pins, &profile, self.profiled.as_deref()) {
            matching if self.only.is_some() => matching?,
            matching => match matching.and_then(|matching| binary.blame(relevant(matching))) {
                Ok(matching) => matching,
                Err(error) => return Ok(Linked::PassedThrough(PassReason::OtherProgram(error))),
            },
        };
        drop(profile);
        self.required_match.check(binary.path, matching.share_matched)?;
        let mut job = Optimize::new(binary.path, binary.path);
        (job.profiled, job.is_just_linked) = (self.profiled.clone(), true);
        let summary = job.run_matched(binary, loaded, matching, monitor)?;
        Ok(Linked::Optimized(binary.path.into(), Box::new(summary)))
    }

    /// Turns whatever left a wanted binary as it was into an error, if a match is required.
    fn gate(&self, output: &Path, linked: Linked) -> Result<Linked> {
        let error = match linked {
            _ if !self.required_match.is_set() => return Ok(linked),
            Linked::Unoptimized(error) | Linked::PassedThrough(PassReason::OtherProgram(error)) => error,
            Linked::PassedThrough(reason) => anyhow!("{reason}"),
            Linked::Optimized(_, ref summary) if summary.functions_moved == 0 => anyhow!("no function can move"),
            _ => return Ok(linked),
        };
        Err(error.context(format!("a match is required, so {} is removed", output.display())))
    }
}

/// Changes when the file is written.
fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
