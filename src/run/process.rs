//! One run of the user's command, which may crash, hang or print without end.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result};
use serde::Serialize;

use super::command::CommandTemplate;
use super::monitor::{Monitor, ProcessGroup};
use super::output::digest;
use super::staging::Staging;

/// What the user has given to exercise a program with.
#[derive(Clone, Copy)]
pub struct Workload<'w> {
    pub command: &'w CommandTemplate,
    /// The file that each run reads from its start.
    pub input: Option<&'w Path>,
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
    /// The one core to run on.
    pub core: Option<usize>,
}

/// What a command does with one build and not with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Status(ExitStatus),
    Hang,
    Output,
}

impl fmt::Display for Symptom {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status(status) => write!(out, "fails ({status})"),
            Self::Hang => out.write_str("hangs"),
            Self::Output => out.write_str("prints something else"),
        }
    }
}

/// What one run takes; of many, the median.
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
}

#[derive(Default)]
pub struct Run {
    /// How it ended, unless in success.
    pub failure: Option<Symptom>,
    pub usage: Usage,
    pub output_size: u64,
    /// The [`digest`] of each stream, unless it hung.
    pub stdout: u64,
    pub stderr: u64,
    /// The last lines of standard error, or else of standard output.
    pub last_lines: String,
}

impl Workload<'_> {
    /// Runs the command on what is staged.
    pub fn run(&self, staging: &Staging, conditions: Conditions) -> Result<Run> {
        let input = self.input.map(File::open).transpose().context("cannot open the command's input")?;
        // Files, because a pipe would need a reader that competes with the command, and a server would keep it open.
        let create = || tempfile::tempfile().context("cannot create a temporary file for the command's output");
        let (mut stdout, mut stderr) = (create()?, create()?);
        let mut command = self.command.command(staging.path());
        command.stdin(input.map_or(Stdio::null(), Stdio::from)).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        // SAFETY: `isolate` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || isolate(conditions.core)) };

        let output_size = || [&stdout, &stderr].into_iter().flat_map(File::metadata).map(|file| file.len()).sum();
        let start = Instant::now();
        let ended = self.monitor.supervise(&mut command, |group| wait_within(group, start, conditions, output_size));
        let mut run = ended.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        run.output_size = output_size();
        let lines = [last_lines(&mut stderr)?, last_lines(&mut stdout)?];
        run.last_lines = lines.into_iter().find(|lines| !lines.is_empty()).unwrap_or_default();
        if run.failure != Some(Symptom::Hang) {
            let folder = staging.folder().as_os_str().as_bytes();
            (run.stdout, run.stderr) = (digest(stdout, folder)?, digest(stderr, folder)?);
        }
        Ok(run)
    }
}

fn isolate(core: Option<usize>) -> io::Result<()> {
    // SAFETY: the pointers are to live values, all zeros is an empty set, and the size is that of the set.
    unsafe {
        // A process group can be ended as a whole. Without a terminal, a prompt fails where it would wait unseen.
        libc::setsid();
        // A search for a culprit crashes the program many times.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        let Some(core) = core else { return Ok(()) };
        let mut cores: libc::cpu_set_t = zeroed();
        libc::CPU_SET(core, &mut cores);
        if libc::sched_setaffinity(0, size_of_val(&cores), &cores) == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }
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
        exit_status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)),
    };
    Ok(Run { failure: (!status.success()).then_some(Symptom::Status(status)), usage, ..Run::default() })
}

/// Leaves the file at its start.
fn last_lines(file: &mut File) -> io::Result<String> {
    const BYTES: u64 = 2000;
    const LINES: usize = 12;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES)))?;
    file.take(BYTES).read_to_end(&mut bytes)?;
    file.rewind()?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.trim_end().lines().collect();
    Ok(lines[lines.len().saturating_sub(LINES)..].join("\n"))
}
