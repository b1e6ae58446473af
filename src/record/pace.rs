//! For how much of the time the timers run, which is what keeps the slowdown within its allowance.
//!
//! The kernel cannot change the period of timers that threads have inherited, but it can turn them off. So they tick too
//! fast, in bursts. That also reaches threads that live only for a moment.

use std::time::{Duration, Instant};

use super::tracers::GLIMPSE_COST;

/// What a timer adds to a context switch in a virtual machine while it runs, and while it is off, in seconds.
const SWITCH_COST: f64 = 12e-6;
const IDLE_SWITCH_COST: f64 = 0.9e-6;
/// The share of the allowance that goes to samples, however much the switches cost between them.
const LEAST_FOR_SAMPLING: f64 = 0.4;
/// As many samples a second as the recorder can take up, from all cores together.
const CAPACITY: f64 = 1200.0;
/// The periods in a burst. The first lasts until it has that many samples, so that a short command gets some.
const BURST: u64 = 8;
/// With very many timers a burst is longer: it costs at least so many times as much as turning them on or off.
const TOGGLING: f64 = 24.0;
/// The weight of the latest time that it took in their mean.
const NOVELTY: f64 = 0.125;

/// What is left of an allowance for samples if switches take the given share of the time.
pub fn left_for_samples(allowance: f64, for_switches: f64) -> f64 {
    (allowance - for_switches).max(LEAST_FOR_SAMPLING * allowance)
}

pub struct Pace {
    /// The share of a thread's time that recording may add.
    allowance: f64,
    /// Of the timers, in CPU time.
    pub period: Duration,
    /// The context switches of their threads in a second of CPU time.
    pub switch_rate: f64,
    /// The samples so far, and what they have cost their threads.
    spent: (u64, Duration),
    /// The seconds that each of the latest has cost. A longer mean would lag behind the end of a spell of cheap ones.
    pub sample_cost: f64,
    /// The mean seconds that it takes to turn the timers on or off.
    toggling: f64,
    /// The seconds that a thread may still lose.
    credit: f64,
    pub is_sampling: bool,
    last: Instant,
}

impl Pace {
    /// With many cores the timers need no bursts, and would take long to switch.
    pub fn new(allowance: f64, cores: usize, now: Instant) -> Self {
        let frequency = (CAPACITY / cores.max(2) as f64).max(allowance / (1.5 * GLIMPSE_COST.as_secs_f64()));
        Self {
            allowance,
            period: Duration::from_secs_f64(1.0 / frequency),
            switch_rate: 0.0,
            spent: Default::default(),
            sample_cost: GLIMPSE_COST.as_secs_f64(),
            toggling: 0.0,
            credit: 0.0,
            is_sampling: true,
            last: now,
        }
    }

    /// Both are totals.
    pub fn observe(&mut self, samples: u64, lost: Duration) {
        if samples > self.spent.0 {
            self.sample_cost = (lost - self.spent.1).as_secs_f64() / (samples - self.spent.0) as f64;
            self.spent = (samples, lost);
        }
    }

    /// Turning the timers on or off has taken this long, perhaps on a core that a thread was waiting for.
    pub fn charge(&mut self, time: Duration) {
        self.credit -= time.as_secs_f64();
        self.toggling += NOVELTY * (time.as_secs_f64() - self.toggling);
    }

    /// The shares of the elapsed time that a thread may lose to bursts, and that it loses during one.
    fn budget_and_loss(&self) -> (f64, f64) {
        let left = left_for_samples(self.allowance, IDLE_SWITCH_COST * self.switch_rate);
        let added = self.sample_cost / self.period.as_secs_f64() + SWITCH_COST * self.switch_rate;
        (left / (1.0 + left), added / (1.0 + added))
    }

    /// Decides `is_sampling`, and returns for how long that should hold.
    pub fn advance(&mut self, now: Instant) -> Duration {
        let seconds = (now - std::mem::replace(&mut self.last, now)).as_secs_f64();
        let (budget, loss) = self.budget_and_loss();
        if self.spent.0 < BURST {
            return self.period * 2;
        }
        if budget >= loss {
            self.is_sampling = true;
            return Duration::MAX;
        }
        let burst = (loss * self.period.as_secs_f64() * BURST as f64).max(TOGGLING * self.toggling);
        self.credit += seconds * if self.is_sampling { budget - loss } else { budget };
        self.is_sampling = self.credit > if self.is_sampling { 0.0 } else { burst };
        let left = if self.is_sampling { self.credit / (loss - budget) } else { (burst - self.credit) / budget };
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
            let (cost, switches) = (Duration::from_micros(random.u64(220..900)), random.u64(..4).pow(10));
            let (mut pace, mut samples, mut lost, start) = (Pace::new(allowance, cores, now), 0.0, 0.0, now);
            let (toggling, sample_cost) = (Duration::from_micros(random.u64(..3000)), cost.as_secs_f64());
            pace.switch_rate = switches as f64;
            while now - start < Duration::from_secs(100) {
                let (was_sampling, late) = (pace.is_sampling, Duration::from_micros(random.u64(50..3000)));
                let step = pace.advance(now).min(Duration::from_millis(50)) + late;
                now += step;
                if pace.is_sampling != was_sampling {
                    pace.charge(toggling);
                    lost += toggling.as_secs_f64();
                }
                if pace.is_sampling {
                    let period = pace.period.as_secs_f64();
                    let periods = step.as_secs_f64() / (period * (1.0 + switches as f64 * SWITCH_COST) + sample_cost);
                    (samples, lost) = (samples + periods, lost + step.as_secs_f64() - periods * period);
                    pace.observe(samples as u64, cost * samples as u32);
                }
            }
            let idle = (switches as f64 * IDLE_SWITCH_COST).min((1.0 - LEAST_FOR_SAMPLING) * allowance);
            let used = lost / (100.0 - lost) / (allowance - idle);
            assert!((0.9..1.1).contains(&used), "seed {seed}: {used}");
        }
    }
}
