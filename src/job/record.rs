//! The job of recording unchanged programs as they run.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::draft::{Draft, Replace, commit};
use super::overlap::ensure_apart;
use super::profiles::{self, Format, Profile};
use crate::profile::{InputWeights, Sum, counters};
use crate::record::{self, Harvest, Recorder};
use crate::run::descendants::are_visible;
use crate::run::{CommandTemplate, Conditions, Installed, Monitor, Watched, Watcher, Workload};

/// What to record, with all its threads, children and libraries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RecordTarget {
    /// It reads and prints where the caller does. If it is the load of a server, the server is recorded instead.
    Command(CommandTemplate),
    /// One that runs already, by its id.
    Process(u32),
}

/// Takes a profile of programs as they are, with no instrumented copy and no hardware support.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// What to record.
    pub target: RecordTarget,
    /// The profile, which is replaced.
    pub output: PathBuf,
    /// The longest to record for. A command is still waited for.
    pub duration: Option<Duration>,
    /// The percentage that recording may add to the time of each thread, up to [`Record::MAX_SLOWDOWN`]. What is traced
    /// is in proportion.
    pub slowdown: f64,
    /// Set it from another thread to have the profile written now. A command is then left running.
    pub stop: Arc<AtomicBool>,
}

/// What was recorded.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RecordSummary {
    /// How long the recording took.
    pub seconds: f64,
    /// Timer samples.
    pub samples: u64,
    /// Those for which no thread had to wait. They need an idle core, and are taken while much code is left to find.
    pub glimpses: u64,
    /// Those of all traces, as the profile counts them.
    pub instructions: u64,
    /// The busiest first.
    pub files: Vec<RecordedFile>,
    /// That of the command if it was waited for, as a shell reports it.
    pub exit_status: Option<i32>,
    /// Whether this processor can sample its own branches, for `perf record -j any,u`.
    pub has_branch_stacks: bool,
    /// What makes the profile worse than it could be.
    pub warnings: Vec<String>,
}

/// A program or library in a recording.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RecordedFile {
    /// Where the process had it from.
    pub path: PathBuf,
    /// Of the traced instructions, from 0 to 1.
    pub share_of_run: f64,
}

/// Attaches a recorder to a server once that is ready.
struct ServerWatch<'a> {
    job: &'a Record,
    harvest: Mutex<Option<(Harvest, Duration)>>,
}

impl Watcher for ServerWatch<'_> {
    fn watch(&self, server: &Watched) -> Result<()> {
        let mut recorder = self.job.recorder()?;
        recorder.follow(&server.members())?;
        *self.harvest.lock().expect("only this thread has locked it") =
            Some(self.job.record(recorder, || server.is_over()));
        Ok(())
    }
}

impl Record {
    /// Low enough for production.
    pub const DEFAULT_SLOWDOWN: f64 = 2.5;
    /// More would be more than the recorder can take up.
    pub const MAX_SLOWDOWN: f64 = 50.0;

    /// A job that records until the target ends.
    pub fn new(target: RecordTarget, output: impl Into<PathBuf>) -> Self {
        Self { target, output: output.into(), duration: None, slowdown: Self::DEFAULT_SLOWDOWN, stop: Arc::default() }
    }

    /// Whether the job starts and stops a server.
    pub fn has_server(&self) -> bool {
        matches!(&self.target, RecordTarget::Command(command) if command.server.is_some())
    }

    /// Writes the profile, also if the command fails. It may raise the caller's limit on open files to the hard
    /// limit.
    pub fn run(&self, monitor: &Monitor) -> Result<RecordSummary> {
        let most = Self::MAX_SLOWDOWN;
        ensure!(self.slowdown > 0.0 && self.slowdown <= most, "the slowdown must be above 0 and at most {most}%");
        ensure!(are_visible(), "cannot record, since /proc is missing or belongs to another PID namespace");
        ensure!(
            !counters::is_live(&self.output),
            "cannot write {}: instrumented programs count into it",
            self.output.display()
        );
        let draft = Draft::create(&self.output, Replace::Name, monitor)?;
        match &self.target {
            RecordTarget::Process(id) => self.record_process(*id, draft, monitor),
            RecordTarget::Command(command) => {
                ensure!(
                    !command.has_placeholder(),
                    "there is no binary for {{}} to stand for: name the program itself"
                );
                match command.server {
                    Some(_) => self.record_server(command, draft, monitor),
                    None => self.record_command(command, draft, monitor),
                }
            }
        }
    }

    fn recorder(&self) -> Result<Recorder> {
        Recorder::start(self.slowdown / 100.0)
    }

    fn record_process(&self, id: u32, draft: Draft, monitor: &Monitor) -> Result<RecordSummary> {
        let mut recorder = self.recorder()?;
        let process = id.try_into().ok().with_context(|| format!("there is no process {id}"))?;
        recorder.follow_tree(process)?;
        monitor.step("recording");
        self.write(self.record(recorder, || record::has_ended(process)), draft, monitor)
    }

    fn record_server(&self, load: &CommandTemplate, draft: Draft, monitor: &Monitor) -> Result<RecordSummary> {
        let watch = ServerWatch { job: self, harvest: Mutex::default() };
        let workload = Workload { watcher: Some(&watch), ..Workload::new(load, monitor) };
        let run = workload.run(&Installed, Conditions { shares_streams: true, ..Conditions::default() })?;
        let failure = run.failure.map(|symptom| format!("the command `{load}` {symptom}{}", run.quoted_lines()));
        let Some(recorded) = watch.harvest.into_inner().ok().flatten() else { bail!(failure.unwrap_or_default()) };
        let summary = self.write(recorded, draft, monitor);
        ended(summary, run.usage.exit_status, failure)
    }

    /// A command has no keeper and no process group of its own, so that it outlives the recorder.
    fn record_command(&self, command: &CommandTemplate, draft: Draft, monitor: &Monitor) -> Result<RecordSummary> {
        let mut recorder = self.recorder()?;
        let mut child = recorder.spawn(&mut command.command(Path::new("")))?;
        let recorded = self.record(recorder, || !matches!(child.try_wait(), Ok(None)));
        let summary = self.write(recorded, draft, monitor);
        let Some(status) = self.wait(&mut child) else { return summary };
        let failure = (!status.success()).then(|| format!("the command `{command}` fails ({status})"));
        ended(summary, status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)), failure)
    }

    /// `work` returns how soon it is due again, or `None` when it is done.
    fn repeat(&self, mut work: impl FnMut() -> Option<Duration>) {
        let start = Instant::now();
        while !self.stop.load(Ordering::Relaxed)
            && let Some(due) = work()
        {
            thread::sleep(due.min((start.elapsed() / 16).clamp(Duration::from_millis(1), Duration::from_millis(50))));
        }
    }

    fn wait(&self, child: &mut Child) -> Option<ExitStatus> {
        self.repeat(|| matches!(child.try_wait(), Ok(None)).then_some(Duration::MAX));
        child.try_wait().ok().flatten().filter(|_| !self.stop.load(Ordering::Relaxed))
    }

    fn record(&self, mut recorder: Recorder, mut has_ended: impl FnMut() -> bool) -> (Harvest, Duration) {
        let start = Instant::now();
        self.repeat(|| {
            let left = self.duration.unwrap_or(Duration::MAX).checked_sub(start.elapsed())?;
            (!has_ended()).then(|| recorder.keep_pace().min(left))
        });
        let duration = start.elapsed();
        (recorder.finish(), duration)
    }

    fn write(
        &self,
        (harvest, duration): (Harvest, Duration),
        draft: Draft,
        monitor: &Monitor,
    ) -> Result<RecordSummary> {
        let summary = summarize(&harvest, duration);
        if summary.instructions == 0 {
            bail!("nothing was recorded: {}", why_empty(&harvest));
        }
        ensure_apart(&self.output, "a recorded binary", summary.files.iter().map(|file| &file.path))?;
        let recordings = harvest.files.into_iter().map(|file| file.recording).collect();
        let mut profile =
            Profile { recordings, sampled_inputs: InputWeights { files: 1, weight: 1 }, ..Profile::default() };
        profile.tidy();
        draft.write(|file| profiles::write(&profile, Format::Native, file))?;
        commit(vec![draft], monitor)?;
        Ok(summary)
    }
}

/// A failure of the command is a warning, or else the likely cause of an error.
fn ended(summary: Result<RecordSummary>, status: i32, failure: Option<String>) -> Result<RecordSummary> {
    let mut summary = match (summary, &failure) {
        (Err(error), Some(failure)) => return Err(error.context(failure.clone())),
        (summary, _) => summary?,
    };
    summary.exit_status = Some(status);
    summary.warnings.extend(failure);
    Ok(summary)
}

fn why_empty(harvest: &Harvest) -> String {
    match &harvest.refusal {
        Some(rule) => format!("the memory of the processes cannot be read; {rule}"),
        None if harvest.samples == 0 => {
            "no thread ran long enough for a sample; record more work, or instrument the program".into()
        }
        None => format!("none of the {} samples was taken up in time and in the code of a file", harvest.samples),
    }
}

fn summarize(harvest: &Harvest, duration: Duration) -> RecordSummary {
    /// Fewer than this leave out much of the hot code of any but a small program.
    const FEW_SAMPLES: u64 = 500;
    let mut by_path: BTreeMap<&str, u64> = BTreeMap::new();
    harvest.files.iter().for_each(|file| *by_path.entry(&file.recording.path).or_default() += file.instructions);
    let (samples, instructions) = (harvest.samples, by_path.values().sum());
    let file =
        |(path, own): (&str, u64)| RecordedFile { path: path.into(), share_of_run: own as f64 / instructions as f64 };
    let mut files: Vec<_> = by_path.into_iter().map(file).collect();
    files.sort_by(|a, b| b.share_of_run.total_cmp(&a.share_of_run));
    let warnings = [
        harvest
            .refusal
            .as_ref()
            .map(|rule| format!("some processes are left out, since their memory cannot be read; {rule}")),
        harvest.failure.as_ref().map(|error| format!("part of the run is left out: {error}")),
        (samples < FEW_SAMPLES).then(|| format!("only {samples} samples; record for longer, or raise --slowdown")),
        (2 * harvest.late_samples > samples - harvest.glimpses).then(|| {
            "most threads ran on before their samples were taken up, which makes traces less true; \
             let relayout run on the same cores, with at least the same priority"
                .into()
        }),
    ];
    RecordSummary {
        seconds: duration.as_secs_f64(),
        samples,
        glimpses: harvest.glimpses,
        instructions,
        files,
        exit_status: None,
        has_branch_stacks: record::has_branch_stacks(),
        warnings: warnings.into_iter().flatten().collect(),
    }
}
