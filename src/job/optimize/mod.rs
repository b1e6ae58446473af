//! The main job: from a binary, and counts or a command that yields them, to a faster binary.

mod check;
mod companions;
mod summary;
mod training;
mod tune;
mod verified;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::binary::{Binary, with_profiles};
use super::overlap::{ensure_apart, ensure_no_profile, is_same, keep_source};
use super::trial::{Failure, Trial};
use super::{CommandTemplate, Delivery, Draft, Monitor, Replace, Skip, Stage};
use crate::matching::Matching;
use crate::optimize::{Settings, optimize};
use crate::profile::{self, Format, Input, Profile};
use crate::program::{FunctionId, Pin, Program};
pub use summary::{Culprit, OptimizeSummary, PinnedFunction, Tuning};

/// Lays out the hot code of a binary anew.
///
/// The counts come from `profiles`, or if there are none from training with `command`. With neither, nothing moves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Optimize {
    pub binary: PathBuf,
    /// May name the input.
    pub output: PathBuf,
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on, if it is another one.
    pub profiled: Option<PathBuf>,
    /// Whether profiles that match nothing are a warning and no error.
    pub accepts_foreign_profile: bool,
    /// Takes every block for hot, in place of counts. This tests relayout and gains no speed.
    pub assume_hot: bool,
    /// Trains the binary and checks the result. It may run many times.
    pub command: Option<CommandTemplate>,
    /// The file that each run of the command gets as its standard input, which is otherwise empty.
    pub input: Option<PathBuf>,
    /// Whether the command also runs on the original and on the result, to find functions that must not move.
    pub checks: bool,
    /// Whether training loses no counts of threads, at several times the cost.
    pub atomic: bool,
    /// How long to spend on timing the command with other settings.
    pub tune: Option<Duration>,
    pub skip: Skip,
    /// Where to keep the counts.
    pub save_profile: Option<PathBuf>,
    pub settings: Settings,
    /// The name of an empty section to add, by which a script can tell that its work is done.
    pub marker: Option<&'static str>,
    pub delivery: Delivery,
    pub(super) is_just_linked: bool,
}

impl Optimize {
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            output: output.into(),
            profiles: Vec::new(),
            profiled: None,
            accepts_foreign_profile: false,
            assume_hot: false,
            command: None,
            input: None,
            checks: true,
            atomic: false,
            tune: None,
            skip: Skip::default(),
            save_profile: None,
            settings: Settings::default(),
            marker: None,
            delivery: Delivery::default(),
            is_just_linked: false,
        }
    }

    pub fn run(&self, monitor: &Monitor) -> Result<OptimizeSummary> {
        ensure!(self.tune.is_none() || self.command.is_some() && self.checks, "tuning needs a command to check with");
        ensure!(
            self.tune.is_none() || self.input.is_none(),
            "tuning cannot repeat standard input; redirect it inside the command"
        );
        self.ensure_inputs_are_safe()?;
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let (program, profile) = with_profiles(&self.profiles, || binary.rewritable(&elf, &self.skip))?;
        binary.file.release();
        let mut work = Work::new(self, &binary, program, monitor)?;
        let command = self.command.as_ref();
        let trial = command.map(|command| Trial::new(command, self.input.as_deref(), &self.binary, monitor));
        let mut trial = trial.transpose()?;
        if let Some(trial) = trial.as_mut().filter(|_| self.checks) {
            trial.run_original()?;
        }
        let matching = work.counts(profile, trial.as_mut())?;
        work.finish(matching, trial)
    }

    fn ensure_inputs_are_safe(&self) -> Result<()> {
        let profiled = self.profiled.as_ref().filter(|profiled| !is_same(profiled, &self.binary));
        for output in [&self.output].into_iter().chain(&self.save_profile) {
            ensure_no_profile(output, &self.profiles)?;
            ensure_apart(output, "the build that was profiled", profiled)?;
            ensure_apart(output, "the command's input", &self.input)?;
        }
        self.save_profile.iter().try_for_each(|profile| ensure_apart(profile, "a binary", [&self.binary, &self.output]))
    }

    /// Optimizes with a profile that has been put onto the program already.
    pub(super) fn run_matched(
        &self,
        binary: &Binary,
        program: Program,
        (profile, matching): (Profile, Matching),
        monitor: &Monitor,
    ) -> Result<OptimizeSummary> {
        Work { profile, ..Work::new(self, binary, program, monitor)? }.finish(matching, None)
    }
}

/// A job under way.
struct Work<'w, 'a> {
    job: &'w Optimize,
    binary: &'w Binary<'w>,
    monitor: &'w Monitor,
    /// Culprits are pinned in it as they are found.
    program: Program<'a>,
    profile: Profile,
    settings: Settings,
    draft: Draft<'w>,
    saved_profile: Option<Draft<'w>>,
    /// What belongs beside the draft.
    debug: crate::dwarf::Written,
    summary: OptimizeSummary,
}

impl<'w, 'a> Work<'w, 'a> {
    /// The outputs are opened first, so that a bad path fails before a long training.
    fn new(job: &'w Optimize, binary: &'w Binary<'w>, program: Program<'a>, monitor: &'w Monitor) -> Result<Self> {
        let saved_profile = job.save_profile.as_deref().map(|path| Draft::create(path, Replace::Name, monitor));
        Ok(Self {
            job,
            binary,
            monitor,
            program,
            profile: Profile::default(),
            settings: job.settings.clone(),
            draft: Draft::create(&job.output, job.delivery.replace, monitor)?,
            saved_profile: saved_profile.transpose()?,
            debug: crate::dwarf::Written::default(),
            summary: OptimizeSummary { file_size_before: binary.metadata.len(), ..OptimizeSummary::default() },
        })
    }

    fn can_move_anything(&self) -> bool {
        self.program.function_ids().any(|id| self.program.cfg(id).is_ok())
    }

    fn counts(&mut self, given: Profile, trial: Option<&mut Trial>) -> Result<Matching> {
        let is_trained = self.job.profiles.is_empty();
        self.profile = match trial {
            _ if self.job.assume_hot => return self.matching(),
            _ if !self.can_move_anything() => return Ok(Matching::default()),
            Some(trial) if is_trained => self.train(trial)?,
            _ => given,
        };
        if is_trained && self.profile.is_empty() {
            return Ok(Matching::default());
        }
        let matching = match self.matching() {
            Err(error) if self.job.accepts_foreign_profile => {
                self.summary.warnings.push(format!("{error:#}; the code is as it was"));
                Matching::default()
            }
            matching => matching?,
        };
        if let Some(draft) = &mut self.saved_profile {
            let exported = (!is_trained).then(|| matching.export(&self.program, Format::Native)).transpose()?;
            draft.write(|file| profile::write(exported.as_ref().unwrap_or(&self.profile), Format::Native, file))?;
        }
        Ok(matching)
    }

    fn matching(&self) -> Result<Matching> {
        if self.job.assume_hot {
            return Ok(Matching::assume_hot(&self.program));
        }
        self.monitor.step("matching the profile");
        self.binary.matching(&self.program, &self.profile, self.job.profiled.as_deref())
    }

    fn finish(mut self, mut matching: Matching, trial: Option<Trial>) -> Result<OptimizeSummary> {
        self.summary.profile_share_matched = matching.share_matched;
        self.summary.matching = std::mem::take(&mut matching.report);
        self.summary.warnings.extend(self.summary.matching.warnings.iter().cloned());
        let layout = match trial {
            Some(mut trial) => {
                let layout =
                    if self.job.checks { self.write_checked(&matching, &mut trial) } else { self.write(matching) };
                (self.summary.checked, self.summary.command_runs) = (self.job.checks, trial.runs);
                self.summary.warnings.append(&mut trial.warnings);
                self.summary.warnings.extend(trial.stage.hand_back());
                layout?
            }
            None => self.write(matching)?,
        };
        self.summary.add_layout(&self.program, &layout);
        if layout.moved.is_empty() && self.summary.culprits.is_empty() && !self.can_move_anything() {
            self.summary.add_immobility(&self.program);
        }
        self.deliver()
    }

    fn deliver(self) -> Result<OptimizeSummary> {
        let Self { job, monitor, mut draft, saved_profile, mut debug, mut summary, .. } = self;
        ensure_apart(&job.output, "a file of debug information", debug.companions.iter().map(|file| &file.source))?;
        draft.take_after(&job.binary, job.delivery.added_mode)?;
        summary.warnings.extend(debug.warnings);
        // Nothing belongs beside a device such as /dev/null.
        debug.companions.retain(|_| job.output.is_file() || !job.output.exists());
        let drafts =
            debug.companions.iter().map(|file| companions::draft(file, monitor)).collect::<Result<Vec<_>>>()?;
        for file in &debug.companions {
            // The old file alone explains the cores and recordings of the original.
            summary.warnings.extend(keep_source(&file.source, &file.path, monitor)?);
            summary.debug_files.push(file.path.display().to_string());
        }
        drafts.into_iter().chain(saved_profile).try_for_each(Draft::commit)?;
        draft.commit()?;
        Ok(summary)
    }

    fn pin_culprits(&mut self, culprits: Vec<(FunctionId, Failure)>) {
        for (id, failure) in culprits {
            self.program.functions[id.0 as usize].pinned = Some(Pin::Skipped);
            self.summary.culprits.push(Culprit::new(&self.program, id, failure));
        }
    }
}

/// Runs `work` with the functions `held` pinned for the while.
fn holding<T>(program: &mut Program, held: &[FunctionId], work: impl FnOnce(&Program) -> T) -> T {
    let mut set_pin = |id: &FunctionId, pin| std::mem::replace(&mut program.functions[id.0 as usize].pinned, pin);
    let old_pins: Vec<_> = held.iter().map(|id| set_pin(id, Some(Pin::Skipped))).collect();
    let result = work(program);
    held.iter().zip(old_pins).for_each(|(id, pin)| program.functions[id.0 as usize].pinned = pin);
    result
}

/// Puts a rewrite on the stage that is only for running.
fn stage_optimized(stage: &Stage, program: &Program, matching: &Matching, settings: &Settings) -> Result<()> {
    let optimized = optimize(program, matching.clone(), settings)?;
    stage.write(|file| optimized.output.write(file))
}
