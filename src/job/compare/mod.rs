//! The job of comparing two builds.

mod builds;
mod code;
mod loaded;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::binary::Binary;
use super::draft::{self, Draft, Replace};
use super::overlap::is_same;
use super::profiles::{self, Input};
use crate::compare::report::{ChangeStatus, CompareSummary, ComparedFile};
use crate::compare::{PageData, page};
use crate::package::TreeKind;
use crate::run::timing::{self, Timing, TimingPlan};
use crate::run::{CommandTemplate, Monitor, Workload, leftovers};
use builds::{BuildKind, Builds};
use loaded::LoadedFiles;

/// The status with which the dynamic loader gives up.
const NOT_LOADED: i32 = 127;

/// Finds what differs between two builds, and measures whether the second is faster.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Compare {
    /// The build to measure against: a binary, or a folder, package or archive of them.
    pub before: PathBuf,
    /// The build to judge: optimized by relayout or BOLT, or from another commit.
    pub after: PathBuf,
    /// The counts to make predictions from.
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on, if it is a third one.
    pub profiled: Option<PathBuf>,
    /// What to time. It runs at least 20 times.
    pub command: Option<CommandTemplate>,
    /// How to time it.
    pub timing: TimingPlan,
    /// Where to write the comparison as one self-contained page.
    pub html: Option<PathBuf>,
    is_overlay: bool,
}

impl Compare {
    /// A job that only reads the two builds.
    pub fn new(before: impl Into<PathBuf>, after: impl Into<PathBuf>) -> Self {
        Self { before: before.into(), after: after.into(), ..Self::default() }
    }

    /// A job that holds an overlay against the installed files. Its command needs no `{}`.
    pub fn overlay(folder: impl Into<PathBuf>) -> Self {
        Self { is_overlay: true, ..Self::new("/", folder) }
    }

    /// Whether the builds are trees, or an overlay and the installed files.
    pub fn is_for_application(&self) -> bool {
        self.is_overlay || TreeKind::of(&self.before).is_some()
    }

    /// Builds that behave differently are a result, and no error.
    pub fn run(&self, monitor: &Monitor) -> Result<CompareSummary> {
        let recovered = leftovers::recover()?;
        let builds = self.open(monitor)?;
        let draft = self.html.as_ref().map(|path| Draft::create(path, Replace::Name, monitor)).transpose()?;
        // A child's peak memory starts from its parent's, so the runs come before anything large is read.
        let workload = self.command.as_ref().map(|command| Workload::new(command, monitor));
        let (timing, loaded) = workload.map(|workload| self.time(&builds, workload)).transpose()?.unzip();
        let (mut summary, binaries) = self.compare_code(&builds, loaded.as_ref(), monitor)?;
        if let Some((command, timing)) = self.command.as_ref().zip(timing) {
            summary.command = Some(command.to_string());
            summary.server = command.server.as_ref().map(|server| server.command.to_string());
            [summary.before.usage, summary.after.usage] = timing.usage.map(Some);
            summary.warnings.splice(..0, timing.warnings.clone());
            summary.timing = Some(timing);
        }
        summary.warnings.splice(..0, recovered);
        if let Some(draft) = &draft {
            draft.write(|file| Ok(file.write_all(page(&summary, &binaries).as_bytes())?))?;
        }
        draft::commit(Vec::from_iter(draft), monitor)?;
        Ok(summary)
    }

    /// The two builds, and the one that was profiled.
    fn paths(&self) -> Vec<&Path> {
        [&self.before, &self.after].into_iter().chain(&self.profiled).map(|path| &**path).collect()
    }

    /// Finds the mistakes that would otherwise show only after the timing, or lose a file.
    fn open<'m>(&self, monitor: &'m Monitor) -> Result<Builds<'m>> {
        let are_trees = self.is_for_application();
        ensure!(!are_trees || self.profiled.is_none(), "--profiled names one binary, and cannot be used with trees");
        let builds = if self.is_overlay {
            Builds::overlay(&self.after)?
        } else if are_trees {
            let has_placeholder = self.command.iter().all(CommandTemplate::has_placeholder);
            Builds::trees(&self.before, &self.after, has_placeholder, monitor)?
        } else {
            self.paths().into_iter().try_for_each(|path| Binary::open(path)?.elf().map(drop))?;
            Builds::binaries(&self.before, &self.after)?
        };
        let needs_placeholder = !builds.stand_in_for_installed();
        self.command.iter().filter(|_| needs_placeholder).try_for_each(CommandTemplate::ensure_placeholder)?;
        let binaries = builds.files.iter().flat_map(|file| &file.paths).flatten();
        let others = binaries.chain(self.profiles.iter().map(|input| &input.path)).map(|path| &**path);
        for input in self.paths().into_iter().chain(others) {
            input.metadata().with_context(|| format!("cannot read {}", input.display()))?;
            let is_lost = self.html.as_ref().is_some_and(|page| is_same(page, input));
            ensure!(!is_lost, "--html would overwrite {}", input.display());
        }
        Ok(builds)
    }

    /// Also returns what the first build loads.
    ///
    /// A program may act on its own name, so single binaries both run under the first one's. A second that already has
    /// that name keeps its own surroundings, with its own libraries, unless it cannot start there.
    fn time(&self, builds: &Builds, workload: Workload) -> Result<(Timing, LoadedFiles)> {
        let try_beside = |home: &Path| {
            workload.monitor.step("warming up");
            let stages = builds.stage([&self.before, home], workload.monitor)?;
            let conditions = timing::first_conditions(workload, self.timing.clock);
            let find = |side: usize| LoadedFiles::find(workload, builds, side, &stages[side], conditions);
            let loaded = [find(0)?, find(1)?];
            anyhow::Ok((stages, loaded))
        };
        let has_home = matches!(builds.kind, BuildKind::Binaries) && self.before.file_name() == self.after.file_name();
        let (mut stages, mut loaded) = try_beside(if has_home { &self.after } else { &self.before })?;
        let mut warnings = Vec::new();
        if has_home && loaded.each_ref().map(|run| run.exit_status == NOT_LOADED) == [false, true] {
            (stages, loaded) = try_beside(&self.before)?;
            let (after, before) = (self.after.display(), self.before.display());
            warnings.push(format!("{after} cannot start where it is, so it ran with the libraries of {before}"));
        }
        warnings.extend(loaded::review(builds, workload.command, &loaded)?);
        let progress = |pairs| workload.monitor.step(&format!("timing: {pairs} pairs of runs"));
        let mut timing = timing::measure(workload, [&stages[0], &stages[1]], self.timing, progress)?;
        timing.warnings.splice(..0, warnings);
        let [first, _] = loaded;
        Ok((timing, first))
    }

    /// Also returns each binary's data for the page, if there is to be one.
    fn compare_code(
        &self,
        builds: &Builds,
        loaded: Option<&LoadedFiles>,
        monitor: &Monitor,
    ) -> Result<(CompareSummary, Vec<PageData>)> {
        monitor.step("comparing the code");
        let profile = (!self.profiles.is_empty()).then(|| profiles::merge(&self.profiles)).transpose()?;
        let (loaded, has_page) = (loaded.filter(|loaded| loaded.survey.is_telling()), self.html.is_some());
        if let BuildKind::Binaries = builds.kind {
            let (summary, data) = code::of_binary(&self.paths(), profile.as_ref(), has_page.then_some(1.0))?;
            let files = loaded.map(|_| list_files(builds, loaded, vec![None]).0).unwrap_or_default();
            return Ok((CompareSummary { files, ..summary }, Vec::from_iter(data)));
        }
        let mut warnings = Vec::new();
        let (files, data) =
            list_files(builds, loaded, code::of_each(builds, profile, has_page, &mut warnings, monitor));
        let mut summary = CompareSummary { warnings, ..CompareSummary::of_files(files) };
        summary.before.path = if self.is_overlay { "installed".into() } else { self.before.display().to_string() };
        summary.after.path = self.after.display().to_string();
        Ok((summary, data))
    }
}

/// Those that differ or take any time, the busiest first, and in that order their data for the page.
fn list_files(
    builds: &Builds,
    loaded: Option<&LoadedFiles>,
    compared: Vec<Option<code::ComparedCode>>,
) -> (Vec<ComparedFile>, Vec<PageData>) {
    let own = builds.files.iter().zip(compared).enumerate().map(|(index, (file, compared))| {
        let (comparison, data) = compared.unzip();
        let share_of_run = loaded.map(|loaded| loaded.own.get(&index).copied().unwrap_or(0.0));
        (ComparedFile { path: file.label.clone(), share_of_run, status: Some(file.status), comparison }, data.flatten())
    });
    let others = loaded.iter().flat_map(|loaded| &loaded.others).map(|(path, share)| {
        let path = path.display().to_string();
        (ComparedFile { path, share_of_run: Some(*share), status: None, comparison: None }, None)
    });
    let share = |file: &ComparedFile| file.share_of_run.unwrap_or(0.0);
    let differs = |file: &ComparedFile| file.status.is_some_and(|status| status != ChangeStatus::Unchanged);
    let mut files: Vec<_> = own.chain(others).filter(|(file, _)| differs(file) || share(file) > 0.0).collect();
    files.sort_by(|one, other| share(&other.0).total_cmp(&share(&one.0)));
    let (files, data): (_, Vec<_>) = files.into_iter().unzip();
    (files, data.into_iter().flatten().collect())
}
