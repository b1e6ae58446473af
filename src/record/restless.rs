//! Sampling the threads that wait many thousand times a second, as a busy server's do.
//!
//! At each context switch the kernel stops and starts a running timer, and even looks at one that is off. That alone
//! would use up the allowance. So these threads have no events of their own. Now and then one of them gets a timer, which
//! fires once and is closed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use libc::pid_t;

use super::family::FamilyThread;
use super::pace::left_for_samples;
use super::process::Thread;

/// A thread becomes restless above so many switches in a second of CPU time, and calm again below so many.
const RESTLESS_RATE: f64 = 5000.0;
const CALM_RATE: f64 = 2000.0;
/// One that has run for less between two looks stays what it is.
const TELLING_TIME: Duration = Duration::from_millis(5);
/// Such threads wait for each other, so a pause of one costs them all this many times as much.
const KNOCK_ON: f64 = 1.3;
/// What a timer of this kind costs besides its sample, in seconds: opening, a few switches, and closing.
const TIMER_COST: f64 = 200e-6;
/// What it adds to each switch that a thread has ever had an event.
const BARE_SWITCH_COST: f64 = 0.25e-6;
/// A timer fires after one to two times this much CPU time. That spans a switch, so it fires anywhere in a thread's work.
const SHORTEST_DELAY: Duration = Duration::from_micros(200);
/// It is closed when its thread should have run for this long.
const PATIENCE: Duration = Duration::from_millis(2);
/// Between two timers, so that their samples do not collide.
const LEAST_GAP: Duration = Duration::from_millis(1);

pub struct RestlessThreads {
    /// The share of a thread's time that they may add.
    allowance: f64,
    threads: BTreeMap<pid_t, Restless>,
    /// Each with the time at which to close it.
    timers: Vec<(Instant, OwnedFd)>,
    /// How many there have been, which scatters their delays.
    opened: u32,
    last: Instant,
}

struct Restless {
    thread: Thread,
    /// The share of a core that it has used between the last two looks.
    load: f64,
    /// The seconds that it may lose in each second, and those that it may lose now.
    budget: f64,
    credit: f64,
}

impl RestlessThreads {
    pub fn new(allowance: f64, now: Instant) -> Self {
        Self { allowance, threads: BTreeMap::new(), timers: Vec::new(), opened: 0, last: now }
    }

    pub fn contains(&self, thread: Thread) -> bool {
        self.threads.contains_key(&thread.id)
    }

    /// Takes in a look at all threads, `window` after the one before. Returns whether any has changed its kind.
    ///
    /// A parent is never restless, since its children are to inherit its events. Nor is a sleeper, whose next spell of
    /// work may be over before the next look.
    pub fn review(&mut self, all: &[FamilyThread], window: Duration) -> bool {
        let (before, mut has_changed) = (std::mem::take(&mut self.threads), false);
        for &FamilyThread { thread, usage, is_parent, .. } in all {
            let (known, rate) = (before.get(&thread.id), usage.switch_rate());
            let is_restless = match known {
                _ if is_parent || usage.cpu_time.is_zero() => false,
                _ if usage.cpu_time < TELLING_TIME => known.is_some(),
                Some(_) => rate > CALM_RATE,
                None => rate > RESTLESS_RATE,
            };
            has_changed |= is_restless != known.is_some();
            if is_restless {
                let load = usage.cpu_time.div_duration_f64(window).min(1.0);
                let budget = load * left_for_samples(self.allowance, BARE_SWITCH_COST * rate);
                self.threads
                    .insert(thread.id, Restless { thread, load, budget, credit: known.map_or(0.0, |it| it.credit) });
            }
        }
        has_changed
    }

    /// Has `open` make a timer with the given delay if a sample is due. Returns when the next one is.
    pub fn advance(
        &mut self,
        now: Instant,
        sample_cost: f64,
        open: impl FnOnce(Thread, Duration) -> Option<OwnedFd>,
    ) -> Duration {
        let seconds = (now - std::mem::replace(&mut self.last, now)).as_secs_f64();
        let cost = KNOCK_ON * (sample_cost + TIMER_COST);
        self.timers.retain(|(end, _)| now < *end);
        self.threads.values_mut().for_each(|it| it.credit = (it.credit + seconds * it.budget).min(2.0 * cost));
        // They share their credit, so that many threads with a little each are sampled too.
        let (mut credit, budget) =
            self.threads.values().fold((0.0, 0.0), |sum, it| (sum.0 + it.credit, sum.1 + it.budget));
        let most_owed = self.threads.values_mut().max_by(|a, b| a.credit.total_cmp(&b.credit));
        if let Some(next) = most_owed.filter(|_| credit >= cost) {
            (next.credit, credit, self.opened) = (next.credit - cost, credit - cost, self.opened.wrapping_add(1));
            let scatter = (f64::from(self.opened) * std::f64::consts::SQRT_2).fract();
            let end = now + PATIENCE.div_f64(next.load.max(1e-3));
            self.timers.extend(open(next.thread, SHORTEST_DELAY.mul_f64(1.0 + scatter)).map(|timer| (end, timer)));
        }
        Duration::try_from_secs_f64((cost - credit).max(0.0) / budget).map_or(Duration::MAX, |due| due.max(LEAST_GAP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::thread_state::Activity;

    const WINDOW: Duration = Duration::from_secs(1);

    fn member(id: pid_t, milliseconds: u64, switch_rate: u64) -> FamilyThread {
        let usage =
            Activity { cpu_time: Duration::from_millis(milliseconds), switches: switch_rate * milliseconds / 1000 };
        FamilyThread { thread: Thread { process: 1, id }, usage, is_stranger: false, is_parent: false }
    }

    #[test]
    fn a_thread_changes_its_kind_only_on_clear_evidence() {
        let mut restless = RestlessThreads::new(0.02, Instant::now());
        let history = [
            (member(1, 1, 50_000), false),
            (member(1, 100, 3000), false),
            (member(1, 100, 9000), true),
            (member(1, 100, 3000), true),
            (member(1, 1, 0), true),
            (member(1, 0, 0), false),
            (member(1, 100, 9000), true),
            (FamilyThread { is_parent: true, ..member(1, 100, 9000) }, false),
            (member(1, 100, 9000), true),
            (member(1, 100, 500), false),
        ];
        for (step, (member, expected)) in history.into_iter().enumerate() {
            let (thread, before) = (member.thread, restless.contains(member.thread));
            assert_eq!(restless.review(&[member], WINDOW), expected != before, "step {step}");
            assert_eq!(restless.contains(thread), expected, "step {step}");
        }
    }

    #[test]
    fn each_thread_is_sampled_in_proportion_to_its_time_and_within_the_allowance() {
        for seed in 0..40 {
            let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(seed));
            let (allowance, rate, sample_cost) = (f64::from(random.u8(2..6)) / 100.0, random.u64(6000..30_000), 500e-6);
            let threads = 1 << random.u8(..7);
            let all: Vec<_> = (0..threads).map(|id| member(id, 5 + random.u64(..995 / threads as u64), rate)).collect();
            let (mut restless, mut samples, mut now) =
                (RestlessThreads::new(allowance, start), vec![0.0; all.len()], start);
            restless.review(&all, WINDOW);
            while now - start < 100 * WINDOW {
                let open = |thread: Thread, delay| {
                    assert!((SHORTEST_DELAY..2 * SHORTEST_DELAY).contains(&delay));
                    samples[thread.id as usize] += 1.0;
                    None
                };
                now += restless.advance(now, sample_cost, open) + Duration::from_micros(random.u64(50..1000));
            }
            for (member, samples) in all.iter().zip(samples) {
                let allowed =
                    100.0 * member.usage.cpu_time.as_secs_f64() * (allowance - BARE_SWITCH_COST * rate as f64);
                let expected = allowed / (KNOCK_ON * (sample_cost + TIMER_COST));
                assert!((samples - expected).abs() < 2.0 + 0.05 * expected, "seed {seed}: {samples}, not {expected}");
            }
        }
    }
}
