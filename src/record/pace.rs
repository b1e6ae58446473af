//! For how much of the time the timers run, which is what keeps the slowdown within its allowance.
//!
//! The kernel cannot change the period of timers that threads have inherited, but it can turn them off. So they tick too
//! fast, in bursts. That also reaches threads that live only for a moment, and spares a server that waits thousands of
//! times a second, at each of which the kernel has to stop and start a running timer.

use std::time::{Duration, Instant};

/// What a sample costs its thread besides the pause, in seconds: the interrupt, two switches and colder caches. This and
/// the next two are for virtual machines, which pay most.
const SAMPLE_COST: f64 = 100e-6;
/// What a running timer adds to a context switch.
const SWITCH_COST: f64 = 12e-6;
/// What a timer adds to one even while it is off.
const IDLE_SWITCH_COST: f64 = 0.6e-6;
/// The share of the allowance that goes to sampling, however much the timers cost while they are off.
const LEAST_FOR_SAMPLING: f64 = 0.4;
/// As many samples a second as the recorder can take up, from all cores together.
const CAPACITY: f64 = 2000.0;
/// The periods in a burst. The first lasts until it has that many samples, so that a short command gets some.
const BURST: u64 = 8;
/// The weight of the latest observation in a mean.
const NOVELTY: f64 = 0.125;

pub struct Pace {
    /// The share of a thread's time that recording may add.
    allowance: f64,
    /// Of the timers, in CPU time.
    pub period: Duration,
    /// The samples so far, and the time for which they have kept their threads waiting.
    spent: (u64, Duration),
    /// The mean of those pauses, and the context switches in a second of CPU time.
    pause: Mean,
    switches: Mean,
    /// The seconds for which the timers are still to run.
    credit: f64,
    pub is_sampling: bool,
    last: Instant,
}

/// One that forgets.
#[derive(Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, sum: f64, weight: f64) {
        (self.sum, self.weight) = (self.sum * (1.0 - NOVELTY) + sum, self.weight * (1.0 - NOVELTY) + weight);
    }

    fn get(&self) -> f64 {
        self.sum / self.weight.max(f64::MIN_POSITIVE)
    }
}

impl Pace {
    /// With many cores the timers need no bursts, and would take long to switch.
    pub fn new(allowance: f64, cores: usize, now: Instant) -> Self {
        let frequency = (CAPACITY / cores.max(2) as f64).max(allowance / (2.0 * SAMPLE_COST));
        let (period, (spent, pause, switches)) = (Duration::from_secs_f64(1.0 / frequency), Default::default());
        Self { allowance, period, spent, pause, switches, credit: 0.0, is_sampling: true, last: now }
    }

    /// Of a thread that was sampled.
    pub fn observe_switches(&mut self, cpu_time: Duration, switches: u64) {
        self.switches.add(switches as f64 / cpu_time.as_secs_f64().max(1e-3), 1.0);
    }

    /// Both are totals.
    pub fn observe_pauses(&mut self, samples: u64, paused: Duration) {
        if samples > self.spent.0 {
            self.pause.add((paused - self.spent.1).as_secs_f64(), (samples - self.spent.0) as f64);
            self.spent = (samples, paused);
        }
    }

    fn share(&self) -> f64 {
        let samples = (SAMPLE_COST + self.pause.get()) / self.period.as_secs_f64();
        let left = (self.allowance - IDLE_SWITCH_COST * self.switches.get()).max(LEAST_FOR_SAMPLING * self.allowance);
        (left / (samples + SWITCH_COST * self.switches.get())).min(1.0)
    }

    /// Decides `is_sampling`, and returns for how long that should hold.
    pub fn advance(&mut self, now: Instant) -> Duration {
        let (seconds, share) = ((now - std::mem::replace(&mut self.last, now)).as_secs_f64(), self.share());
        let burst = self.period.as_secs_f64() * BURST as f64;
        if self.spent.0 < BURST {
            return self.period * 2;
        }
        self.credit += seconds * (share - f64::from(u8::from(self.is_sampling)));
        self.is_sampling = share == 1.0 || self.credit > if self.is_sampling { 0.0 } else { burst };
        let left = if self.is_sampling { self.credit / (1.0 - share) } else { (burst - self.credit) / share };
        Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_samples_and_switches_cost_the_allowance_is_used_and_kept() {
        for seed in 0..100 {
            let (mut now, mut random) = (Instant::now(), fastrand::Rng::with_seed(seed));
            let (allowance, cores) = (f64::from(random.u8(1..20)) / 100.0, 1 << random.u8(..8));
            let (pause, switches) = (Duration::from_micros(random.u64(80..600)), random.u64(..4).pow(10));
            let (mut pace, mut samples, mut cost, start) = (Pace::new(allowance, cores, now), 0.0, 0.0, now);
            while now - start < Duration::from_secs(100) {
                let late = Duration::from_micros(random.u64(50..3000));
                let step = pace.advance(now).min(Duration::from_millis(50)) + late;
                now += step;
                if pace.is_sampling {
                    samples += step.div_duration_f64(pace.period);
                    cost += step.as_secs_f64() * switches as f64 * SWITCH_COST;
                    pace.observe_pauses(samples as u64, pause * samples as u32);
                    pace.observe_switches(Duration::from_secs(2), 2 * switches);
                }
            }
            let idle = (switches as f64 * IDLE_SWITCH_COST).min((1.0 - LEAST_FOR_SAMPLING) * allowance);
            let used = (cost + samples * (SAMPLE_COST + pause.as_secs_f64())) / 100.0 / (allowance - idle);
            assert!((0.9..1.1).contains(&used), "seed {seed}: {used}");
        }
    }
}
