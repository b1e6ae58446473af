//! When to look at all threads, which takes longer the more there are.

use std::time::{Duration, Instant};

const LEAST_GAP: Duration = Duration::from_millis(100);
const LONGEST_GAP: Duration = Duration::from_secs(600);
/// New threads may be restless, and then pay dearly for the timers that they have inherited. So the two looks after a
/// birth come early, as long as no more than this is spent in advance.
const OVERDRAFT: Duration = Duration::from_secs(4);

pub struct LookTimes {
    /// Of the time, that may go to looks.
    share: f64,
    pub last: Instant,
    paid_until: Instant,
    was_after_births: bool,
}

impl LookTimes {
    pub fn new(share: f64, now: Instant) -> Self {
        Self { share, last: now, paid_until: now, was_after_births: false }
    }

    /// The births are those since the last look.
    pub fn is_due(&self, now: Instant, has_births: bool) -> bool {
        let advance = if has_births || self.was_after_births { OVERDRAFT } else { Duration::ZERO };
        now >= self.last + LEAST_GAP && now + advance >= self.paid_until
    }

    pub fn note(&mut self, now: Instant, cost: Duration, has_births: bool) {
        let rest = Duration::try_from_secs_f64(cost.as_secs_f64() / self.share).unwrap_or(LONGEST_GAP);
        self.paid_until = self.paid_until.max(now) + rest.min(LONGEST_GAP);
        (self.last, self.was_after_births) = (now, has_births);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARE: f64 = 0.002;
    const TICK: Duration = Duration::from_millis(50);

    /// The ticks of 1,000 s at which there is a look.
    fn looks(cost: Duration, mut is_birth: impl FnMut(u32) -> bool) -> Vec<u32> {
        let start = Instant::now();
        let (mut times, mut has_births) = (LookTimes::new(SHARE, start), false);
        let has_look = |&tick: &u32| {
            has_births |= is_birth(tick);
            let is_due = times.is_due(start + TICK * tick, has_births);
            if is_due {
                times.note(start + TICK * tick, cost, std::mem::take(&mut has_births));
            }
            is_due
        };
        (0..20_000).filter(has_look).collect()
    }

    #[test]
    fn a_birth_is_looked_into_twice_and_at_once() {
        assert_eq!(looks(Duration::from_millis(2), |tick| tick == 10)[..4], [2, 10, 12, 62]);
    }

    #[test]
    fn no_number_of_births_makes_looks_take_more_than_their_share() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (cost, rarity) = (Duration::from_micros(random.u64(1000..20_000)), 1 << random.u8(..10));
            let taken = looks(cost, |_| random.u32(..rarity) == 0).len() as f64 * cost.as_secs_f64();
            assert!((0.85..1.02).contains(&(taken / (1000.0 * SHARE))), "seed {seed}: {taken} s");
        }
    }
}
