//! Times two builds against each other.
//!
//! The gain to be found is a few percent, and much else on a machine is worth as much:
//!
//! - Other work comes and goes. So runs come in pairs, each pair in the other order than the last, and they are
//!   timed in CPU time, on one core.
//! - How a file got into the page cache changes its start-up time by up to 30%, and which physical pages it got
//!   changes its speed a little for as long as it stays there. So both files are dropped from the cache and run once
//!   untimed, and that is repeated every few pairs, which turns a lasting bias into noise that the interval shows.
//! - Stopping at the first significant result finds differences that are not there, so [`stopping`] asks for more.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::cores::Cores;
use super::process::{Conditions, Run, Symptom, Usage, Workload};
use super::stage::Stage;
use super::statistics::{self, CONFIDENCE, Interval, MAX_SAMPLES, MIN_SAMPLES, median};
use super::stopping;

/// The pairs that run between one loading of the files and the next.
const PAIRS_PER_LOAD: usize = 8;
/// Short runs are grouped until a sample has taken this long.
const SAMPLE_TIME: Duration = Duration::from_millis(100);
/// Elapsed times that differ by less than this share are set by a timer.
const STEADY: f64 = 0.002;
/// A command that keeps more cores busy than this is not confined to one.
const PARALLEL: f64 = 1.15;

/// Which time counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    /// User and system time of the command and of the processes that it waits for, or of its server alone.
    #[default]
    Cpu,
    /// Elapsed time, with all cores in use.
    Wall,
    /// No time, but the number that the command prints. A command that has a metric is always judged by it.
    Metric,
}

/// How to time two builds.
#[derive(Clone, Copy, Debug)]
pub struct TimingPlan {
    /// No sample starts after this long, once there are eight.
    pub budget: Duration,
    /// Which time counts.
    pub clock: Clock,
    /// A speed-up, besides 1, that the interval should be clear of before timing ends early.
    pub threshold: Option<f64>,
}

impl Default for TimingPlan {
    fn default() -> Self {
        Self { budget: Duration::from_secs(180), clock: Clock::Cpu, threshold: None }
    }
}

/// Where the interval of the speed-up lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Above 1.
    Faster,
    /// Below 1.
    Slower,
    /// Around 1.
    NoDifference,
}

/// How two builds did in many runs.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// About the second build.
    pub verdict: Verdict,
    /// The time before, divided by the time after; or by what factor the metric is better.
    pub speedup: f64,
    /// The low end of its confidence interval.
    pub speedup_low: f64,
    /// The high end.
    pub speedup_high: f64,
    /// Of that interval, from 0 to 1.
    pub confidence: f64,
    /// Which time was judged.
    pub clock: Clock,
    /// How often each build was timed.
    pub pairs: usize,
    /// The speed-up in each sample.
    pub samples: Vec<f64>,
    /// Whether every run of both builds had the same standard output and exit status.
    pub same_output: bool,
    /// The same for the exit status alone.
    pub same_status: bool,
    /// The same for standard error.
    pub same_stderr: bool,
    /// Whether the first build agrees with itself on standard output. If not, comparing outputs says nothing.
    pub repeatable_output: bool,
    /// Before and after.
    #[serde(skip)]
    pub usage: [Usage; 2],
    /// Whether the CPU time is that of a server.
    #[serde(skip)]
    pub is_of_server: bool,
    /// Reasons to doubt that the right thing was measured.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Timing {
    /// Whether the second build did something that the first does not.
    pub fn behaves_differently(&self) -> bool {
        !self.same_status || (!self.same_output && self.repeatable_output)
    }
}

/// Runs both builds in turn until the speed-up of the second is known. Their paths should have the same length.
/// `progress` is told the pairs run so far.
pub fn measure(
    workload: Workload,
    builds: [&dyn Stage; 2],
    plan: TimingPlan,
    progress: impl Fn(usize),
) -> Result<Timing> {
    let start = Instant::now();
    let clock = if workload.command.metric.is_some() { Clock::Metric } else { plan.clock };
    ensure!(clock != Clock::Metric || workload.command.metric.is_some(), "the command has no metric to judge by");
    let cores = first_conditions(workload, clock).cores;
    let mut series = Series { workload, builds, clock, cores, untimed: Vec::new(), timed: Vec::new() };
    series.load()?;
    let is_serial = |run: &Run| run.usage.cpu_seconds < PARALLEL * run.usage.wall_seconds;
    if clock == Clock::Cpu && cores == Cores::All && series.untimed[0].iter().all(is_serial) {
        series.cores = Cores::current();
    }
    let (mut samples, mut loaded_at) = (Vec::new(), 0);
    loop {
        if series.timed.len() - loaded_at >= PAIRS_PER_LOAD {
            series.load()?;
            loaded_at = series.timed.len();
        }
        samples.push(series.sample()?);
        progress(series.timed.len());
        if samples.len() >= MIN_SAMPLES {
            let samples = series.by_the_second().unwrap_or_else(|| samples.clone());
            let interval = statistics::interval(&samples);
            let timing = series.result(&samples, interval);
            let spent = start.elapsed().div_duration_f64(plan.budget);
            if samples.len() >= MAX_SAMPLES
                || timing.behaves_differently()
                || stopping::is_settled(interval, samples.len(), plan.threshold, spent)
            {
                return Ok(timing);
            }
        }
    }
}

/// For runs of which nothing is known yet.
pub fn first_conditions(workload: Workload, clock: Clock) -> Conditions {
    let is_split = workload.command.server.is_some() && clock != Clock::Wall;
    Conditions { cores: if is_split { Cores::UpperHalf } else { Cores::All }, ..Conditions::default() }
}

/// A second build that fails is a result. With a first one that cannot be measured there is none.
pub fn ensure_measurable(workload: Workload, side: usize, run: &Run) -> Result<()> {
    if let (0, Some(symptom @ Symptom::Server(_))) | (_, Some(symptom @ Symptom::NeverReady)) = (side, run.failure) {
        let (command, build) = (workload.command, ["first", "second"][side]);
        bail!("the command `{command}` {symptom} with the {build} build{}", run.quoted_lines());
    }
    if side == 0 || run.failure.is_none() { workload.ensure_metric(run) } else { Ok(()) }
}

/// The runs so far.
struct Series<'a> {
    workload: Workload<'a>,
    builds: [&'a dyn Stage; 2],
    clock: Clock,
    cores: Cores,
    untimed: Vec<[Run; 2]>,
    timed: Vec<[Run; 2]>,
}

impl Series<'_> {
    fn load(&mut self) -> Result<()> {
        for copy in self.builds.into_iter().flat_map(Stage::copies) {
            drop_from_cache(&copy).with_context(|| format!("cannot read {}", copy.display()))?;
        }
        self.untimed.push(self.run_pair(self.untimed.len())?);
        Ok(())
    }

    /// Returns the logarithm of the speed-up.
    fn sample(&mut self) -> Result<f64> {
        let (start, mut speedups) = (Instant::now(), Vec::new());
        while speedups.is_empty() || (speedups.len() < PAIRS_PER_LOAD && start.elapsed() < SAMPLE_TIME) {
            let pair = self.run_pair(self.timed.len())?;
            let [before, after] = pair.each_ref().map(|run| self.cost(run.usage));
            speedups.push(before.zip(after).map_or(0.0, |(before, after)| before.ln() - after.ln()));
            self.timed.push(pair);
        }
        Ok(median(speedups))
    }

    /// A build that fails may have printed no metric.
    fn cost(&self, usage: Usage) -> Option<f64> {
        match self.clock {
            Clock::Cpu => Some(usage.cpu_seconds.max(1e-6)),
            Clock::Wall => Some(usage.wall_seconds.max(1e-6)),
            Clock::Metric => Some(self.workload.command.metric.as_ref()?.cost(usage.metric?)),
        }
    }

    fn run_pair(&self, number: usize) -> Result<[Run; 2]> {
        let (mut pair, conditions) = (<[Run; 2]>::default(), Conditions { cores: self.cores, ..Conditions::default() });
        for side in [number % 2, 1 - number % 2] {
            let run = self.workload.run(self.builds[side], conditions)?;
            ensure_measurable(self.workload, side, &run)?;
            pair[side] = run;
        }
        Ok(pair)
    }

    /// A busy server uses as much CPU time as a fixed-time load happens to last, which is no fault of the build.
    fn by_the_second(&self) -> Option<Vec<f64>> {
        let busy = |run: &Run| (run.usage.cpu_seconds.max(1e-6) / run.usage.wall_seconds.max(1e-6)).ln();
        (self.clock == Clock::Cpu && self.workload.command.tests_server() && has_fixed_length(&self.timed))
            .then(|| self.timed.iter().map(|[before, after]| busy(before) - busy(after)).collect())
    }

    fn warnings(&self) -> Vec<String> {
        let doubts = [
            (
                self.workload.command.server.is_some() && self.clock != Clock::Metric && has_fixed_length(&self.timed),
                "the load seems to run for a fixed time, in which a faster server does more work; judge it with --metric",
            ),
            (
                self.clock == Clock::Cpu && self.timed.iter().flatten().any(|run| run.may_lack_workers),
                "the server ignores SIGCHLD, so workers that end during the load are not counted; try --metric or --wall",
            ),
        ];
        doubts.into_iter().filter(|doubt| doubt.0).map(|doubt| doubt.1.into()).collect()
    }

    fn result(&self, samples: &[f64], interval: Interval) -> Timing {
        let (pairs, first) = (|| self.untimed.iter().chain(&self.timed), &self.untimed[0][0]);
        let same_status = pairs().flatten().all(|run| run.usage.exit_status == first.usage.exit_status);
        let usage = |side: usize| {
            let typical = |of: fn(&Usage) -> f64| median(self.timed.iter().map(|pair| of(&pair[side].usage)));
            let metrics: Vec<_> = self.timed.iter().filter_map(|pair| pair[side].usage.metric).collect();
            Usage {
                metric: (!metrics.is_empty()).then(|| median(metrics)),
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
            is_of_server: self.workload.command.tests_server(),
            warnings: self.warnings(),
        }
    }
}

/// Whether a timer ends the runs of both builds. Some clients look at theirs only now and then, so their runs have two
/// or three lengths.
fn has_fixed_length(pairs: &[[Run; 2]]) -> bool {
    let mut walls: Vec<_> =
        pairs.iter().flat_map(|pair| pair.iter().map(|run| run.usage.wall_seconds).zip(0..)).collect();
    walls.sort_by(|one, other| one.0.total_cmp(&other.0));
    walls.windows(walls.len() / 3 + 1).any(|near| {
        let (shortest, longest) = (near[0].0, near[near.len() - 1].0);
        shortest > 0.9 && longest < shortest * (1.0 + STEADY) && near.iter().any(|(_, side)| *side != near[0].1)
    })
}

fn drop_from_cache(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    // Only clean pages are dropped.
    file.sync_data()?;
    // SAFETY: the descriptor is open. This is advice, and a file system that ignores it treats both files alike.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_has_a_fixed_length_only_if_both_builds_share_it() {
        let is_fixed = |walls: fn(f64) -> [f64; 2]| {
            let run = |wall_seconds| Run { usage: Usage { wall_seconds, ..Usage::default() }, ..Run::default() };
            has_fixed_length(&Vec::from_iter((0..8).map(|number| walls(number.into()).map(run))))
        };
        assert!(is_fixed(|number| [1.0 + number / 1e4, 1.0 + 0.1 * (number % 2.0)]));
        assert!(!is_fixed(|_| [1.1, 1.0]) && !is_fixed(|number| [1.0 + number / 100.0; 2]) && !is_fixed(|_| [0.1; 2]));
    }
}
