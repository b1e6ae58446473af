//! For how much of the time the timers run.
//!
//! The kernel stops and starts a thread's timer whenever the thread leaves or gets a core. For a server that waits
//! thousands of times a second, that costs far more than its samples. Such a program is sampled for only a share of
//! the time, and its traces are longer in proportion.

use std::time::{Duration, Instant};

/// So many switches cost about half as much as one sample.
const SWITCHES_PER_SAMPLE: f64 = 6.0;
const LEAST_SHARE: f64 = 0.1;
/// The weight of the latest thread in the rate of switches.
const NOVELTY: f64 = 0.25;

pub struct Pace {
    /// The rate of switches that is affordable all the time, and that of the sampled threads, in a second of CPU time.
    affordable: f64,
    switches: Option<f64>,
    /// The seconds for which the timers are still to run.
    credit: f64,
    pub is_sampling: bool,
    last: Instant,
}

impl Pace {
    pub fn new(frequency: u32, now: Instant) -> Self {
        let affordable = SWITCHES_PER_SAMPLE * f64::from(frequency);
        Self { affordable, switches: None, credit: 0.0, is_sampling: true, last: now }
    }

    /// Of a thread that was sampled.
    pub fn observe(&mut self, cpu_time: Duration, switches: u64) {
        let rate = switches as f64 / cpu_time.as_secs_f64().max(1e-3);
        self.switches = Some(self.switches.map_or(rate, |old| old + NOVELTY * (rate - old)));
    }

    pub fn share(&self) -> f64 {
        self.switches.map_or(1.0, |switches| (self.affordable / switches).clamp(LEAST_SHARE, 1.0))
    }

    /// Returns whether `is_sampling` has changed.
    pub fn advance(&mut self, now: Instant) -> bool {
        let seconds = (now - std::mem::replace(&mut self.last, now)).as_secs_f64();
        self.credit += seconds * (self.share() - f64::from(u8::from(self.is_sampling)));
        let was_sampling = std::mem::replace(&mut self.is_sampling, self.credit >= 0.0);
        was_sampling != self.is_sampling
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_more_a_thread_waits_the_less_of_the_time_it_is_sampled() {
        for (switches, share) in [(0, 1.0), (600, 1.0), (1200, 0.5), (2400, 0.25), (1_000_000, LEAST_SHARE)] {
            let (mut now, mut random) = (Instant::now(), fastrand::Rng::with_seed(switches));
            let (mut pace, mut times) = (Pace::new(100, now), [0.0; 2]);
            for _ in 0..2000 {
                let step = Duration::from_millis(random.u64(1..50));
                now += step;
                times[usize::from(pace.is_sampling)] += step.as_secs_f64();
                pace.observe(Duration::from_secs(2), 2 * switches);
                pace.advance(now);
            }
            assert!((times[1] / (times[0] + times[1]) - share).abs() < 0.01, "{switches}: {times:?}");
        }
    }
}
