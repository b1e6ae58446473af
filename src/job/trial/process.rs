//! One run of the user's command, which may crash, hang or print without end.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use regex::bytes::Regex;
use xxhash_rust::xxh3::Xxh3;

use crate::job::monitor::{Monitor, ProcessGroup};

#[derive(Clone, Copy, Default)]
pub struct Conditions {
    /// The time and the bytes of output beyond which the command counts as hung.
    pub limits: Option<(Duration, u64)>,
    /// The command is stopped for most of this long, which shows whether its output depends on the clock.
    pub hindered_for: Duration,
}

pub struct Run {
    /// `None` if the command hung.
    pub status: Option<ExitStatus>,
    pub time: Duration,
    /// On both streams.
    pub output_size: u64,
    /// Of standard output, timings aside.
    pub digest: u64,
    /// The last lines of standard error, or else of standard output.
    pub last_words: String,
}

pub fn run(mut command: Command, input: Option<File>, conditions: Conditions, monitor: &Monitor) -> io::Result<Run> {
    // Files, because a server that the command leaves running would keep a pipe open.
    let mut streams = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(input.map_or(Stdio::null(), Stdio::from));
    command.stdout(streams[0].try_clone()?).stderr(streams[1].try_clone()?);
    // SAFETY: `detach` only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(detach) };
    let output_size = || streams.iter().flat_map(File::metadata).map(|stream| stream.len()).sum();
    let start = Instant::now();
    let status = monitor.supervise(&mut command, |child, group| wait(child, group, conditions, output_size))?;
    let (time, output_size) = (start.elapsed(), output_size());
    let last_words = last_lines(&mut streams[1])?;
    let last_words = if last_words.is_empty() { last_lines(&mut streams[0])? } else { last_words };
    streams[0].rewind()?;
    let digest = if status.is_some() { digest(&streams[0])? } else { 0 };
    Ok(Run { status, time, output_size, digest, last_words })
}

/// A process group can be ended as a whole. Without a terminal, a prompt fails where it would wait unseen.
fn detach() -> io::Result<()> {
    // SAFETY: the pointer is to a live value.
    unsafe {
        libc::setsid();
        // A search for a culprit crashes the program many times.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
    Ok(())
}

fn wait(
    mut child: Child,
    group: ProcessGroup,
    conditions: Conditions,
    output_size: impl Fn() -> u64,
) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        let elapsed = start.elapsed();
        if conditions.limits.is_some_and(|(time, size)| elapsed > time || output_size() > size) {
            thread::scope(|scope| {
                scope.spawn(|| group.end());
                child.wait()
            })?;
            return Ok(None);
        }
        let nap = (elapsed / 16).clamp(Duration::from_micros(500), Duration::from_millis(20));
        thread::sleep(nap);
        if elapsed < conditions.hindered_for {
            group.signal(libc::SIGSTOP);
            thread::sleep(4 * nap);
            group.signal(libc::SIGCONT);
        }
    }
}

fn last_lines(file: &mut File) -> io::Result<String> {
    const BYTES: u64 = 2000;
    const LINES: usize = 12;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES)))?;
    file.take(BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.trim_end().lines().collect();
    Ok(lines[lines.len().saturating_sub(LINES)..].join("\n"))
}

/// A number with a unit of time or a rate, or one that follows a word for such a thing.
static TIMING: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"[0-9][0-9.,:]*(?:e[-+]?[0-9]+)?";
    let units = r"(?:[mnu]|\xc2\xb5)?s(?:ec(?:ond)?s?)?|milli\w*|min(?:ute)?s?|cycles|ticks|fps|\w*/s(?:ec)?";
    let words = r"time|elapsed|took|duration|latency|throughput|speed|real|user|sys|wall|cpu|seconds";
    let pattern = format!(r"(?i-u)(?:{words})\w*[ \t:=\x22]+(?:[0-9]+m)?{number}|(?:[0-9]+m)?{number} ?(?:{units})\b");
    Regex::new(&pattern).expect("the pattern is valid")
});

/// A hash of the text without its timings, which a faster build changes. It may be larger than memory.
fn digest(mut text: impl Read) -> io::Result<u64> {
    const PIECE: u64 = 1 << 20;
    let (mut hash, mut pending) = (Xxh3::new(), Vec::new());
    loop {
        let is_last = text.by_ref().take(PIECE).read_to_end(&mut pending)? < PIECE as usize;
        let whole_lines = memchr::memrchr(b'\n', &pending).filter(|_| !is_last).map_or(pending.len(), |end| end + 1);
        TIMING.split(&pending[..whole_lines]).for_each(|part| hash.update(part));
        pending.drain(..whole_lines);
        if is_last {
            return Ok(hash.digest());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differs(line: &str) -> bool {
        let digest_with = |number| digest(line.replace('#', number).as_bytes()).unwrap();
        digest_with("9") != digest_with("12")
    }

    #[test]
    fn timings_are_no_difference() {
        for line in ["done in #s", "0.# ms", "# µs each", "Elapsed: #", "real\t0m0.#s", "# MB/s", "{\"time_us\": #}"] {
            assert!(!differs(line), "{line}");
        }
    }

    #[test]
    fn results_are_a_difference_even_beside_timings() {
        for line in ["#", "sum # in 3 s", "took 3 ms, # rows", "# solutions", "pi = 3.#"] {
            assert!(differs(line), "{line}");
        }
    }

    #[test]
    fn a_timing_may_lie_across_the_border_of_two_pieces() {
        for padding in (1 << 20) - 8..(1 << 20) - 4 {
            assert!(!differs(&format!("{}\ntook # ms\nend", "x".repeat(padding))));
        }
    }
}
