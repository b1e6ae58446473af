//! Runs commands under limits, so that a broken rewrite fails its test instead of hanging it.

use std::os::unix::process::CommandExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{env, fmt, io};

use rayon::prelude::*;

/// A `Command` from a program and its arguments, which may be any mix of strings and paths.
macro_rules! command {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = std::process::Command::new(&$program);
        $(command.arg(std::convert::AsRef::<std::ffi::OsStr>::as_ref(&$argument));)*
        command
    }};
}

/// A `Command` that runs the tool under test.
macro_rules! relayout {
    ($($argument:expr),* $(,)?) => { command![$crate::common::relayout_path() $(, $argument)*] };
}

const CPU_SECONDS: u64 = 120;
const WALL_SECONDS: u32 = 900;

/// The tool under test: `$RELAYOUT` if that is set, or else the one that Cargo built.
pub fn relayout_path() -> PathBuf {
    env::var_os("RELAYOUT").unwrap_or_else(|| env!("CARGO_BIN_EXE_relayout").into()).into()
}

/// The command, through `sudo` unless the tests run as root.
pub fn as_root(command: Command) -> Command {
    // SAFETY: the call has no arguments and cannot fail.
    if unsafe { libc::geteuid() } == 0 {
        return command;
    }
    let mut sudo = command!["sudo", command.get_program()];
    sudo.args(command.get_args());
    sudo
}

/// How a command ended and what it printed.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}\n{}{}", self.status, self.stdout, self.stderr)
    }
}

pub trait Run {
    /// Runs to the end, whether it succeeds or not.
    fn outcome(&mut self) -> Outcome;

    /// Requires success, and returns the standard output.
    fn ok(&mut self) -> String;

    /// Requires success, and parses the standard output.
    fn json(&mut self) -> serde_json::Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
    }
}

impl Run for Command {
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        // SAFETY: `set_limits` only makes system calls, which is allowed between fork and exec.
        let output = unsafe { self.pre_exec(set_limits) }.output();
        let output = output.unwrap_or_else(|error| panic!("{self:?}: {error} (scripts/test installs every tool)"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    fn ok(&mut self) -> String {
        let outcome = self.outcome();
        assert!(outcome.status.success(), "{self:?}: {outcome}");
        outcome.stdout
    }
}

fn set_limits() -> io::Result<()> {
    // SAFETY: the pointers are to live values.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::setrlimit(libc::RLIMIT_CPU, &libc::rlimit { rlim_cur: CPU_SECONDS, rlim_max: CPU_SECONDS });
        libc::alarm(WALL_SECONDS);
    }
    Ok(())
}

/// Checks every item, even after one has failed, and then names all that did.
#[track_caller]
pub fn for_each_in_parallel<T: Sync>(items: &[T], name: impl Fn(&T) -> String + Sync, check: impl Fn(&T) + Sync) {
    assert!(!items.is_empty(), "nothing was chosen to check");
    let failure = |item: &T| {
        let panic = panic::catch_unwind(AssertUnwindSafe(|| check(item))).err()?;
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Some(format!("--- {}: {}", name(item), message.unwrap_or_default().trim_end()))
    };
    let failures: Vec<String> = items.par_iter().with_max_len(1).filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} failed\n{}", failures.len(), items.len(), failures.join("\n"));
}
