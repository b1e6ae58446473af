//! Races two builds against each other.
//!
//! The gain to be found is a few percent, and much else on a machine is worth as much:
//!
//! - Other work comes and goes. So runs come in pairs, each pair in the other order than the last, and they are
//!   timed in CPU time, on one core.
//! - How a file got into the page cache changes its start-up time by up to 30%, and which physical pages it got
//!   changes its speed a little for as long as it stays there. So both files are dropped from the cache and run once
//!   untimed, and that is repeated every few pairs, which turns a lasting bias into noise that the interval shows.
//! - Stopping at the first significant result finds differences that are not there. So a race ends early only when
//!   the interval is narrow, by itself or beside its distance from the values that matter. From a third of its budget
//!   on it asks for less, which leaves the rest for a gain that noise still hides.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use super::statistics::{self, CONFIDENCE, Interval, median};
pub use super::statistics::{MAX_SAMPLES, MIN_SAMPLES};

/// An interval that is no wider than this, as a share of the time, answers every question.
const NARROW: f64 = 0.015;
/// The pairs that run between one loading of the files and the next.
const PAIRS_PER_LOAD: usize = 8;
/// Short runs are grouped until a sample takes about this many seconds.
const SAMPLE_SECONDS: f64 = 0.15;
/// A command that keeps more cores busy than this is not confined to one.
const PARALLEL: f64 = 1.15;

/// One of the two builds. Their paths should have the same length, since it moves the stack.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    /// The file that `command` runs. Where its folder appears in the output, that is no difference.
    pub binary: &'a Path,
    pub command: &'a dyn Fn() -> Command,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    /// User and system time of the command and of the processes that it waits for.
    #[default]
    Cpu,
    /// Elapsed time, with all cores in use.
    Wall,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// No sample starts after this long, once there are [`MIN_SAMPLES`].
    pub budget: Duration,
    pub clock: Clock,
    /// A speed-up, besides 1, that the interval should be clear of before the race ends early.
    pub threshold: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { budget: Duration::from_secs(180), clock: Clock::Cpu, threshold: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Faster,
    Slower,
    NoDifference,
}

/// What one run takes; of many, the median.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub wall_seconds: f64,
    /// Resident bytes of the largest process. Never less than the caller's own heap, which a child starts with.
    pub peak_memory: u64,
    pub page_faults: u64,
    /// As a shell reports it: 128 plus the number for a signal. Of many runs, the highest.
    pub exit_status: i32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    pub verdict: Verdict,
    /// The time before, divided by the time after.
    pub speedup: f64,
    pub speedup_low: f64,
    pub speedup_high: f64,
    pub confidence: f64,
    pub clock: Clock,
    pub pairs: usize,
    /// The speed-up in each sample.
    pub samples: Vec<f64>,
    /// Whether every run of both builds had the same standard output and exit status.
    pub same_output: bool,
    pub same_status: bool,
    pub same_stderr: bool,
    /// Whether the first build agrees with itself on standard output. If not, comparing outputs says nothing.
    pub repeatable_output: bool,
    /// Before and after.
    #[serde(skip)]
    pub usage: [Usage; 2],
}

impl Timing {
    /// Whether the second build did something that the first does not.
    pub fn behaves_differently(&self) -> bool {
        !self.same_status || (!self.same_output && self.repeatable_output)
    }
}

/// Runs both builds in turn until the speed-up of the second is known. `progress` is told the pairs run so far.
pub fn race(runners: [Runner; 2], settings: &Settings, mut progress: impl FnMut(usize)) -> Result<Timing> {
    let start = Instant::now();
    let mut race = Race { runners, clock: settings.clock, core: None, untimed: Vec::new(), timed: Vec::new() };
    race.load()?;
    let first = race.untimed[0].map(|run| run.usage);
    if settings.clock == Clock::Cpu && first.iter().all(|usage| usage.cpu_seconds < PARALLEL * usage.wall_seconds) {
        // SAFETY: no arguments. The core that the scheduler has put us on is allowed, and likely the idlest.
        race.core = usize::try_from(unsafe { libc::sched_getcpu() }).ok();
    }
    // CPU time, because these first runs waited for the disk.
    let group = ((SAMPLE_SECONDS / (first[0].cpu_seconds + first[1].cpu_seconds)) as usize).clamp(1, PAIRS_PER_LOAD);
    let (mut samples, mut loaded_at) = (Vec::new(), 0);
    loop {
        if race.timed.len() - loaded_at >= PAIRS_PER_LOAD {
            race.load()?;
            loaded_at = race.timed.len();
        }
        samples.push(median((0..group).map(|_| race.time_pair()).collect::<Result<Vec<_>>>()?));
        progress(race.timed.len());
        if samples.len() >= MIN_SAMPLES {
            let interval = statistics::interval(&samples);
            let timing = race.result(&samples, interval);
            let is_spent = start.elapsed() >= settings.budget || samples.len() == MAX_SAMPLES;
            let is_late = start.elapsed() >= settings.budget / 3;
            if is_spent || timing.behaves_differently() || is_settled(interval, settings.threshold, is_late) {
                return Ok(timing);
            }
        }
    }
}

/// `interval` is of the speed-up's logarithm.
fn is_settled(interval: Interval, threshold: Option<f64>, is_late: bool) -> bool {
    let width = interval.high - interval.low;
    let distance = |speedup: f64| (interval.low - speedup.ln()).max(speedup.ln() - interval.high);
    let is_clear_of = |speedup| distance(speedup) > width / 4.0;
    let is_enough = is_late && (is_clear_of(1.0) || interval.middle.abs() <= NARROW);
    (width <= NARROW || distance(1.0) > width || is_enough) && threshold.is_none_or(is_clear_of)
}

#[derive(Clone, Copy, Default)]
struct Run {
    usage: Usage,
    stdout: u64,
    stderr: u64,
}

struct Race<'a> {
    runners: [Runner<'a>; 2],
    clock: Clock,
    core: Option<usize>,
    untimed: Vec<[Run; 2]>,
    timed: Vec<[Run; 2]>,
}

impl Race<'_> {
    fn load(&mut self) -> Result<()> {
        for Runner { binary, .. } in self.runners {
            drop_from_cache(binary).with_context(|| format!("cannot read {}", binary.display()))?;
        }
        let pair = self.run_pair(self.untimed.len())?;
        self.untimed.push(pair);
        Ok(())
    }

    /// Returns the logarithm of the speed-up.
    fn time_pair(&mut self) -> Result<f64> {
        let pair = self.run_pair(self.timed.len())?;
        self.timed.push(pair);
        let [before, after] = pair.map(|run| match self.clock {
            Clock::Cpu => run.usage.cpu_seconds.max(1e-6),
            Clock::Wall => run.usage.wall_seconds,
        });
        Ok((before / after).ln())
    }

    fn run_pair(&self, number: usize) -> Result<[Run; 2]> {
        let mut pair = [Run::default(); 2];
        for side in [number % 2, 1 - number % 2] {
            let mut command = (self.runners[side].command)();
            pair[side] = run(&mut command, self.runners[side].binary, self.core)
                .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        }
        Ok(pair)
    }

    fn result(&self, samples: &[f64], interval: Interval) -> Timing {
        let (pairs, first) = (|| self.untimed.iter().chain(&self.timed), self.untimed[0][0]);
        let same_status = pairs().flatten().all(|run| run.usage.exit_status == first.usage.exit_status);
        let usage = |side: usize| {
            let typical = |of: fn(&Usage) -> f64| median(self.timed.iter().map(|pair| of(&pair[side].usage)));
            Usage {
                cpu_seconds: typical(|usage| usage.cpu_seconds),
                wall_seconds: typical(|usage| usage.wall_seconds),
                peak_memory: typical(|usage| usage.peak_memory as f64) as u64,
                page_faults: typical(|usage| usage.page_faults as f64) as u64,
                exit_status: pairs().map(|pair| pair[side].usage.exit_status).fold(0, i32::max),
            }
        };
        Timing {
            verdict: match interval {
                _ if interval.low > 0.0 => Verdict::Faster,
                _ if interval.high < 0.0 => Verdict::Slower,
                _ => Verdict::NoDifference,
            },
            speedup: interval.middle.exp(),
            speedup_low: interval.low.exp(),
            speedup_high: interval.high.exp(),
            confidence: CONFIDENCE,
            clock: self.clock,
            pairs: self.timed.len(),
            samples: samples.iter().map(|sample| sample.exp()).collect(),
            same_output: same_status && pairs().flatten().all(|run| run.stdout == first.stdout),
            same_status,
            same_stderr: pairs().flatten().all(|run| run.stderr == first.stderr),
            repeatable_output: pairs().all(|pair| pair[0].stdout == first.stdout),
            usage: [0, 1].map(usage),
        }
    }
}

fn drop_from_cache(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    // Only clean pages are dropped.
    file.sync_data()?;
    // SAFETY: the descriptor is open. This is advice, and a file system that ignores it treats both files alike.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    Ok(())
}

fn run(command: &mut Command, binary: &Path, core: Option<usize>) -> io::Result<Run> {
    // Files, because a pipe would need a reader that competes with the command.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    // SAFETY: `confine` only makes a system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || core.map_or(Ok(()), confine)) };
    let start = Instant::now();
    let (status, used) = wait(command.spawn()?.id())?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let usage = Usage {
        wall_seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        peak_memory: used.ru_maxrss as u64 * 1024,
        page_faults: (used.ru_minflt + used.ru_majflt) as u64,
        exit_status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)),
    };
    let folder = binary.parent().unwrap_or(binary).as_os_str().as_bytes();
    Ok(Run { usage, stdout: digest(stdout, folder)?, stderr: digest(stderr, folder)? })
}

fn confine(core: usize) -> io::Result<()> {
    // SAFETY: all zeros is an empty set, and the size is that of the set.
    let failed = unsafe {
        let mut cores: libc::cpu_set_t = zeroed();
        libc::CPU_SET(core, &mut cores);
        libc::sched_setaffinity(0, size_of_val(&cores), &cores) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn wait(process: u32) -> io::Result<(ExitStatus, libc::rusage)> {
    // SAFETY: all zeros is a valid record.
    let (mut status, mut used) = (0, unsafe { zeroed() });
    // SAFETY: the pointers are to live values.
    while unsafe { libc::wait4(process as libc::pid_t, &mut status, 0, &mut used) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok((ExitStatus::from_raw(status), used))
}

/// A hash of the file's content without the places where `ignored` appears. The output may be larger than memory.
fn digest(mut file: File, ignored: &[u8]) -> io::Result<u64> {
    file.rewind()?;
    let (mut hash, mut pending) = (Xxh3::new(), Vec::new());
    while file.by_ref().take(1 << 16).read_to_end(&mut pending)? > 0 {
        let mut done = 0;
        for found in memchr::memmem::find_iter(&pending, ignored) {
            hash.update(&pending[done..found]);
            done = found + ignored.len();
        }
        // The last bytes may be the start of an appearance.
        let certain = pending.len().saturating_sub(ignored.len()).max(done);
        hash.update(&pending[done..certain]);
        pending.drain(..certain);
    }
    hash.update(&pending);
    Ok(hash.digest())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_builds_own_folder_is_no_difference_wherever_it_appears() {
        let digest_of = |padding: usize, folder: &str, rest: &str| {
            let mut file = tempfile::tempfile().unwrap();
            write!(file, "{}{folder}{rest}{folder}", "x".repeat(padding)).unwrap();
            digest(file, folder.as_bytes()).unwrap()
        };
        for padding in (0..3).chain(65_520..65_540) {
            assert_eq!(digest_of(padding, "/tmp/a", "/prog"), digest_of(padding, "/tmp/b", "/prog"));
            assert_ne!(digest_of(padding, "/tmp/a", "/prog"), digest_of(padding, "/tmp/b", "/prig"));
        }
    }

    #[test]
    fn a_race_ends_early_only_when_more_runs_would_change_nothing() {
        let interval =
            |low: f64, high: f64| Interval { low: low.ln(), middle: low.midpoint(high).ln(), high: high.ln() };
        let settled = |low, high, threshold| is_settled(interval(low, high), threshold, false);
        assert!(settled(0.995, 1.005, None) && settled(1.08, 1.12, None) && settled(0.5, 0.6, None));
        assert!(!settled(0.97, 1.03, None) && !settled(1.04, 1.12, None));
        assert!(!settled(1.08, 1.12, Some(1.1)) && settled(1.08, 1.12, Some(1.02)));
        let settled_late = |low, high| is_settled(interval(low, high), None, true);
        assert!(settled_late(0.97, 1.03) && settled_late(1.04, 1.12));
        assert!(!settled_late(0.99, 1.15) && !settled_late(1.001, 1.05));
    }
}
