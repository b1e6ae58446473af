//! When timing has gone on for long enough.
//!
//! A difference ends it only if the interval is well clear of 1, since one of many looks would find a narrow margin by
//! chance. Equal builds end it by a sequential test: the samples have to be likelier with no change than with the
//! smallest change that is worth the search. That can miss a gain, but cannot invent one.

use super::statistics::Interval;

/// An interval that is no wider than this, as a share of the time, is exact enough.
const NARROW: f64 = 0.015;
/// Timing does not give up early while a change of this share is still possible.
const LARGE: f64 = 0.05;
/// The change to search for is half the scatter of the samples, within these bounds. Less would take too many of them.
const SOUGHT: (f64, f64) = (0.01, 0.025);
/// How much likelier no change has to be.
const ODDS: f64 = 3.0;

/// `interval` is of the speed-up's logarithm, and `spent` is a share of the budget. `threshold` is a speed-up that it
/// has to be clear of as well.
pub fn is_settled(interval: Interval, samples: usize, threshold: Option<f64>, spent: f64) -> bool {
    let (width, offset) = (interval.high - interval.low, interval.middle.abs());
    let is_clear_of =
        |speedup: f64, widths: f64| (interval.low - speedup.ln()).max(speedup.ln() - interval.high) >= widths * width;
    let (is_narrow, is_late) = (width <= NARROW, spent >= 1.0 / 3.0);
    let differs = is_clear_of(1.0, 1.0) || is_narrow && is_clear_of(1.0, 0.125) || is_late && is_clear_of(1.0, 0.25);

    let error = width / 6.0;
    let sought = (error * (samples as f64).sqrt() / 2.0).clamp(SOUGHT.0, SOUGHT.1);
    let favours_no_change = sought * (sought / 2.0 - offset) >= ODDS.ln() * error * error;
    let is_small = interval.high.max(-interval.low) <= LARGE;
    let is_flat = favours_no_change && is_small && (is_narrow || spent >= 1.0 / 18.0) || is_late && offset <= error;
    spent >= 1.0 || (differs || is_flat) && threshold.is_none_or(|speedup| is_clear_of(speedup, 0.25))
}

#[cfg(test)]
mod tests {
    use super::super::statistics::{self, MIN_SAMPLES, median};
    use super::*;

    #[test]
    fn timing_ends_early_only_when_more_runs_would_change_nothing() {
        let interval =
            |low: f64, high: f64| Interval { low: low.ln(), middle: low.midpoint(high).ln(), high: high.ln() };
        let settled = |low, high, threshold| is_settled(interval(low, high), 10, threshold, 0.0);
        assert!(settled(0.995, 1.005, None) && settled(1.08, 1.12, None) && settled(0.5, 0.6, None));
        assert!(!settled(0.97, 1.03, None) && !settled(1.04, 1.12, None) && !settled(0.999, 1.013, None));
        assert!(!settled(1.08, 1.12, Some(1.1)) && settled(1.08, 1.12, Some(1.02)));
        let settled_late = |low, high| is_settled(interval(low, high), 10, None, 0.4);
        assert!(settled_late(0.97, 1.03) && settled_late(1.04, 1.12));
        assert!(!settled_late(0.99, 1.15) && !settled_late(1.001, 1.05));
    }

    /// Of 60 timings of a command of half a second whose pairs scatter by 2%: the median number of seconds, and how many
    /// find a difference.
    fn simulate(gain: f64) -> (f64, usize) {
        let mut random = fastrand::Rng::with_seed(7);
        let mut time = || {
            let mut samples = Vec::new();
            loop {
                samples.push(gain + 0.04 * (random.f64() + random.f64() + random.f64() - 1.5));
                let (count, seconds) = (samples.len(), 1.125 * samples.len() as f64);
                let interval = (count >= MIN_SAMPLES).then(|| statistics::interval(&samples));
                if let Some(interval) = interval.filter(|&it| is_settled(it, count, None, seconds / 180.0)) {
                    return (seconds, interval.low > 0.0 || interval.high < 0.0);
                }
            }
        };
        let results: Vec<_> = (0..60).map(|_| time()).collect();
        (median(results.iter().map(|result| result.0)), results.iter().filter(|result| result.1).count())
    }

    #[test]
    fn equal_builds_are_soon_called_equal_and_a_small_gain_is_still_found() {
        let [(seconds, false_verdicts), (_, found)] = [0.0, 0.01].map(simulate);
        assert!(seconds < 20.0 && false_verdicts <= 2 && found >= 40, "{seconds} s, {false_verdicts}, {found}");
    }
}
