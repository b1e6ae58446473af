//! The job of comparing two builds.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::binary::Binary;
use super::draft::{self, Draft, Replace};
use super::overlap::is_same;
use super::profiles::{self, Input};
use crate::compare::report::CompareSummary;
use crate::compare::{BuildFile, compare};
use crate::matching::Matching;
use crate::program::{Pins, Program};
use crate::run::timing::{self, Timing, TimingPlan};
use crate::run::{CommandTemplate, Monitor, Staging, Workload};

/// The status with which the dynamic loader gives up.
const NOT_LOADED: i32 = 127;

/// Finds what differs between two builds, and measures whether the second is faster.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Compare {
    /// The build to measure against.
    pub before: PathBuf,
    /// The build to judge: optimized by relayout or BOLT, or from another commit.
    pub after: PathBuf,
    /// The counts to make predictions from.
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on, if it is a third one.
    pub profiled: Option<PathBuf>,
    /// What to time. It runs at least 18 times.
    pub command: Option<CommandTemplate>,
    /// How to time it.
    pub timing: TimingPlan,
    /// Where to write the comparison as one self-contained page.
    pub html: Option<PathBuf>,
}

impl Compare {
    /// A job that only reads the two files.
    pub fn new(before: impl Into<PathBuf>, after: impl Into<PathBuf>) -> Self {
        Self { before: before.into(), after: after.into(), ..Self::default() }
    }

    /// Builds that behave differently are a result, and no error.
    pub fn run(&self, monitor: &Monitor) -> Result<CompareSummary> {
        self.command.iter().try_for_each(CommandTemplate::ensure_placeholder)?;
        let paths: Vec<_> = [&self.before, &self.after].into_iter().chain(&self.profiled).collect();
        let binaries = paths.iter().map(|path| Binary::open(path)).collect::<Result<Vec<_>>>()?;
        let elves = binaries.iter().map(Binary::elf).collect::<Result<Vec<_>>>()?;
        let files: Vec<_> = paths.iter().zip(&elves).map(|(path, elf)| BuildFile { path, elf }).collect();
        // These mistakes would otherwise show only after the timing, or lose a file.
        for input in paths.iter().copied().chain(self.profiles.iter().map(|input| &input.path)) {
            input.metadata().with_context(|| format!("cannot read {}", input.display()))?;
            let is_lost = self.html.as_ref().is_some_and(|page| is_same(page, input));
            anyhow::ensure!(!is_lost, "--html would overwrite {}", input.display());
        }
        let page = self.html.as_ref().map(|path| Draft::create(path, Replace::Name, monitor)).transpose()?;

        // A child's peak memory starts from its parent's, so the runs come before anything large is read.
        let workload = self.command.as_ref().map(|command| Workload::new(command, monitor));
        let timing = workload.map(|workload| self.time(workload)).transpose()?;
        monitor.step("comparing the code");
        let profile = (!self.profiles.is_empty()).then(|| profiles::merge(&self.profiles)).transpose()?;
        let mut html = page.is_some().then(String::new);
        let matcher = profile.as_ref().map(|profile| {
            move |program: &Program, profiled: Option<&Program>| {
                Matching::new(program, &Pins::find(program), profile, profiled)
            }
        });
        let comparison = compare(&files, matcher.as_ref().map(|matcher| matcher as _), timing, html.as_mut())?;
        if let Some((page, html)) = page.as_ref().zip(html) {
            page.write(|file| Ok(file.write_all(html.as_bytes())?))?;
        }
        draft::commit(Vec::from_iter(page), monitor)?;
        Ok(comparison)
    }

    /// A program may act on its own name, so both builds run under the first one's. A second build that already has
    /// that name keeps its own surroundings, with its own libraries, unless it cannot start there.
    fn time(&self, workload: Workload) -> Result<Timing> {
        let time_beside = |home: &Path| {
            workload.monitor.step("warming up");
            let [before, after] = &Staging::pair([&self.before, home], workload.monitor)?;
            before.put(0, &self.before)?;
            after.put(0, &self.after)?;
            let progress = |pairs| workload.monitor.step(&format!("timing: {pairs} pairs of runs"));
            timing::measure(workload, [before, after], self.timing, progress)
        };
        if self.before.file_name() == self.after.file_name() {
            let timing = time_beside(&self.after)?;
            if timing.same_status || timing.usage[1].exit_status != NOT_LOADED {
                return Ok(timing);
            }
        }
        time_beside(&self.before)
    }
}
