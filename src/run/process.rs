//! One run of the user's command, which may crash, hang or print without end.

use std::fs::File;
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::capture::Capture;
use super::command::{CommandTemplate, Server};
use super::cores::Cores;
use super::keeper::{Keeper, Kept, dismiss};
use super::monitor::{Monitor, ProcessGroup};
use super::server::{Awaited, PATIENCE, await_ready};
use super::stage::Stage;
use super::watcher::{Watcher, watched};

/// What the user has given to exercise a program with.
#[derive(Clone, Copy)]
pub struct Workload<'w> {
    pub command: &'w CommandTemplate,
    /// The file that each run reads from its start.
    pub input: Option<&'w Path>,
    pub watcher: Option<&'w dyn Watcher>,
    pub monitor: &'w Monitor,
}

#[derive(Clone, Copy, Default)]
pub struct Conditions {
    /// Beyond this the command counts as hung.
    pub time_limit: Option<Duration>,
    /// The same in bytes, on both streams.
    pub output_limit: Option<u64>,
    /// The command is stopped for most of this long, which shows whether its output depends on the clock.
    pub hindered_for: Duration,
    pub cores: Cores,
    /// The command reads and prints where we do, and the run knows nothing of its output.
    pub shares_streams: bool,
}

/// What a command does with one build and not with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Status(ExitStatus),
    Hang,
    Output,
    /// It ended before it was ready, or failed later.
    Server(ExitStatus),
    NeverReady,
}

impl fmt::Display for Symptom {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status(status) => write!(out, "fails ({status})"),
            Self::Hang => out.write_str("hangs"),
            Self::Output => out.write_str("prints something else"),
            Self::Server(status) => write!(out, "loses its server ({status})"),
            Self::NeverReady => out.write_str("waits in vain for its server to accept"),
        }
    }
}

/// What one run takes; of many, the median. With a server under test, time on the CPU and memory are the server's.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    /// User and system time of the command and of the processes that it waits for.
    pub cpu_seconds: f64,
    /// Elapsed time.
    pub wall_seconds: f64,
    /// Resident bytes of the largest process. Never less than the caller's own heap, which a child starts with.
    pub peak_memory: u64,
    /// Minor and major ones.
    pub page_faults: u64,
    /// As a shell reports it: 128 plus the number for a signal. Of many runs, the highest.
    pub exit_status: i32,
    /// The number that the command printed, if it has a metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<f64>,
}

#[derive(Default)]
pub struct Run {
    /// How it ended, unless in success.
    pub failure: Option<Symptom>,
    pub usage: Usage,
    pub output_size: u64,
    /// The digest of each stream, unless it hung.
    pub stdout: u64,
    pub stderr: u64,
    /// The last lines of standard error, or else of standard output. They are the server's if that failed.
    pub last_lines: String,
    /// Whether the server may have had workers whose CPU time nobody collected.
    pub may_lack_workers: bool,
}

impl Run {
    /// To follow an error message.
    pub fn quoted_lines(&self) -> String {
        self.last_lines.lines().map(|line| format!("\n  | {line}")).collect()
    }
}

impl<'w> Workload<'w> {
    pub fn new(command: &'w CommandTemplate, monitor: &'w Monitor) -> Self {
        Self { command, input: None, watcher: None, monitor }
    }

    /// Runs the command on what is staged, against its server if it has one.
    pub fn run(&self, stage: &dyn Stage, conditions: Conditions) -> Result<Run> {
        match &self.command.server {
            Some(server) => self.serve(server, stage, conditions),
            None => self.run_command(stage, conditions, None),
        }
    }

    /// Fails if the command has a metric and `run` did not print it.
    pub fn ensure_metric(&self, run: &Run) -> Result<()> {
        let Some(metric) = self.command.metric.as_ref().filter(|_| run.usage.metric.is_none()) else { return Ok(()) };
        let failure = run.failure.map(|symptom| format!("{symptom} and ")).unwrap_or_default();
        let (command, lines) = (self.command, run.quoted_lines());
        bail!("the command `{command}` {failure}prints no number above 0 that the metric `{metric}` captures{lines}")
    }

    /// What a server prints counts towards the limit too.
    fn run_command(&self, stage: &dyn Stage, conditions: Conditions, of_server: Option<&Capture>) -> Result<Run> {
        let input = self.input.map(File::open).transpose().context("cannot open the command's input")?;
        let (mut command, output) = set_up(self.command, stage, conditions.cores)?;
        command.stdin(input.map_or(Stdio::null(), Stdio::from));
        if conditions.shares_streams {
            command.stdin(Stdio::inherit()).stdout(Stdio::inherit()).stderr(Stdio::inherit());
        }
        let is_under_test = !self.command.tests_server();
        let watcher = self.watcher.filter(|_| is_under_test);
        let keeper = watcher.map(|_| Keeper::attach(&mut command, Kept::Command)).transpose()?;
        if is_under_test {
            stage.prepare(&mut command)?;
        }
        let output_size = || output.size() + of_server.map_or(0, Capture::size);
        let mut run = watched(watcher.zip(keeper.as_ref()), |watching| {
            let start = Instant::now();
            let ended = self.monitor.supervise(&mut command, |group| {
                watching.begin();
                wait_within(group, start, conditions, output_size)
            });
            ended.with_context(|| format!("cannot run {}", self.command.program().display()))
        })?;
        if let Some(status) = keeper.and_then(|keeper| keeper.failure()).filter(|_| run.failure.is_none()) {
            (run.failure, run.usage.exit_status) = (Some(Symptom::Status(status)), shell_status(status));
        }
        (run.output_size, run.last_lines) = (output_size(), output.last_lines()?);
        if run.failure != Some(Symptom::Hang) {
            let metric = self.command.metric.as_ref();
            (run.stdout, run.stderr) = output.digests(stage.folder().as_os_str().as_bytes(), metric)?;
            run.usage.metric = metric.map_or(Ok(None), |metric| output.read(metric))?;
        }
        Ok(run)
    }

    fn serve(&self, server: &Server, stage: &dyn Stage, conditions: Conditions) -> Result<Run> {
        let _claim = server.ready.claim()?;
        let (mut command, output) = set_up(&server.command, stage, conditions.cores.of_server())?;
        let keeper = Keeper::attach(command.stdin(Stdio::null()), Kept::Server)?;
        let is_under_test = self.command.tests_server();
        if is_under_test {
            stage.prepare(&mut command)?;
        }
        // Returns the CPU time of the server before and after the load, too.
        let load = |begin: &dyn Fn()| {
            let unloaded = |symptom| Ok((Run { failure: Some(symptom), ..Run::default() }, [Duration::ZERO; 2]));
            match await_ready(&keeper, &server.ready, PATIENCE) {
                Awaited::Ended => return unloaded(Symptom::Server(ExitStatus::default())),
                Awaited::Late => return unloaded(Symptom::NeverReady),
                Awaited::Accepts => begin(),
            }
            let before = keeper.cpu_time();
            let run = self.run_command(stage, conditions, Some(&output))?;
            let may_lack_workers = is_under_test && keeper.members().iter().any(|member| member.ignores_children);
            anyhow::Ok((Run { may_lack_workers, ..run }, [before, keeper.cpu_time()]))
        };
        let watcher = self.watcher.filter(|_| is_under_test);
        let ((mut run, [before, after]), whole) = watched(watcher.zip(Some(&keeper)), |watching| {
            let served = self.monitor.supervise_with(&mut command, dismiss, |group| {
                let (loaded, watch) = (load(&|| watching.begin()), watching.finish());
                dismiss(group);
                let whole = wait(group, Instant::now())?.usage;
                watch.and(loaded).map(|loaded| (loaded, whole))
            });
            served.with_context(|| format!("cannot run {}", server.command.program().display()))?
        })?;
        ensure!(keeper.is_empty(), "cannot stop all processes of the server `{}`", server.command);
        if is_under_test {
            // Only the total is exact for workers that end with the load, but it lacks those that nobody waits for.
            run.usage.cpu_seconds = keeper.cpu_time().max(after).saturating_sub(before).as_secs_f64();
            (run.usage.peak_memory, run.usage.page_faults) = (whole.peak_memory, whole.page_faults);
        }
        run.failure = keeper.failure().map(Symptom::Server).or(run.failure);
        if let Some(Symptom::Server(_) | Symptom::NeverReady) = run.failure {
            (run.usage.exit_status, run.last_lines) = (keeper.failure().map_or(1, shell_status), output.last_lines()?);
        }
        Ok(run)
    }
}

fn set_up(template: &CommandTemplate, stage: &dyn Stage, cores: Cores) -> Result<(Command, Capture)> {
    let mut command = template.command(stage.path());
    // SAFETY: `isolate` only makes system calls, which is allowed between fork and exec.
    let output = Capture::of(unsafe { command.pre_exec(move || isolate(cores)) })?;
    Ok((command, output))
}

fn isolate(cores: Cores) -> io::Result<()> {
    // SAFETY: the pointer is to a live value.
    unsafe {
        // A process group can be ended as a whole. Without a terminal, a prompt fails where it would wait unseen.
        libc::setsid();
        // A search for a culprit crashes the program many times.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
    cores.enter()
}

/// This thread sleeps until the very end of the command, so another has to see to the conditions.
fn wait_within(
    group: ProcessGroup,
    start: Instant,
    conditions: Conditions,
    output_size: impl Fn() -> u64 + Send,
) -> io::Result<Run> {
    if conditions.time_limit.is_none() && conditions.output_limit.is_none() && conditions.hindered_for.is_zero() {
        return wait(group, start);
    }
    let (running, end) = mpsc::channel();
    thread::scope(|scope| {
        let watchdog = thread::Builder::new().spawn_scoped(scope, || watch(group, end, conditions, output_size));
        let watchdog = watchdog.inspect_err(|_| group.end())?;
        let run = wait(group, start);
        drop(running);
        let has_hung = watchdog.join().expect("the watchdog does not panic");
        run.map(|run| if has_hung { Run { failure: Some(Symptom::Hang), ..run } } else { run })
    })
}

/// Returns whether the command had to be ended. `end` is disconnected when it ends by itself.
fn watch(group: ProcessGroup, end: Receiver<()>, conditions: Conditions, output_size: impl Fn() -> u64) -> bool {
    let start = Instant::now();
    let nap = || (start.elapsed() / 16).clamp(Duration::from_micros(500), Duration::from_millis(20));
    while end.recv_timeout(nap()) == Err(RecvTimeoutError::Timeout) {
        let is_late = conditions.time_limit.is_some_and(|limit| start.elapsed() > limit);
        if is_late || conditions.output_limit.is_some_and(|limit| output_size() > limit) {
            group.end();
            return true;
        }
        if start.elapsed() < conditions.hindered_for {
            group.signal(libc::SIGSTOP);
            thread::sleep(4 * nap());
            group.signal(libc::SIGCONT);
        }
    }
    false
}

fn wait(group: ProcessGroup, start: Instant) -> io::Result<Run> {
    // SAFETY: all zeros is a valid record.
    let (mut status, mut used) = (0, unsafe { zeroed() });
    // SAFETY: the pointers are to live values.
    while unsafe { libc::wait4(group.leader, &mut status, 0, &mut used) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let status = ExitStatus::from_raw(status);
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let usage = Usage {
        wall_seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        peak_memory: used.ru_maxrss as u64 * 1024,
        page_faults: (used.ru_minflt + used.ru_majflt) as u64,
        exit_status: shell_status(status),
        metric: None,
    };
    Ok(Run { failure: (!status.success()).then_some(Symptom::Status(status)), usage, ..Run::default() })
}

fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
