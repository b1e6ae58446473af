//! An estimate and a confidence interval that a few disturbed runs cannot move.
//!
//! On a shared machine most pairs of runs agree within a few percent, and now and then one is off by half. A mean
//! and its t interval follow such a pair. The Hodges-Lehmann estimate is the median of the averages of all two
//! samples, and the signed-rank test says how far into those averages the interval's ends lie. All that it assumes
//! is that noise hits both sides alike.

pub const CONFIDENCE: f64 = 0.99;

/// With fewer, even samples that all agree could be chance: 2 in 2^7 is more than 1%.
pub const MIN_SAMPLES: usize = 8;

/// The work grows with the cube of this.
pub const MAX_SAMPLES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub middle: f64,
    pub high: f64,
}

/// Needs at least one value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Needs at least [`MIN_SAMPLES`].
pub fn interval(samples: &[f64]) -> Interval {
    let with_later = |(index, first): (usize, &f64)| {
        let first = *first;
        samples[index..].iter().map(move |second| first.midpoint(*second))
    };
    let mut averages: Vec<_> = samples.iter().enumerate().flat_map(with_later).collect();
    averages.sort_by(f64::total_cmp);
    let outside = critical_rank_sum(samples.len());
    Interval { low: averages[outside], high: averages[averages.len() - 1 - outside], middle: median(averages) }
}

/// The largest sum such that the ranks 1 to `count`, each taken on the toss of a coin, add up to no more than it
/// with a chance within one tail of the interval.
fn critical_rank_sum(count: usize) -> usize {
    let mut chances = vec![0.0; count * (count + 1) / 4 + 1];
    chances[0] = 1.0;
    for rank in 1..=count {
        for sum in (0..chances.len()).rev() {
            chances[sum] = f64::midpoint(chances[sum], sum.checked_sub(rank).map_or(0.0, |rest| chances[rest]));
        }
    }
    let mut total = 0.0;
    let within_tail = chances.iter().take_while(|&&chance| {
        total += chance;
        total <= (1.0 - CONFIDENCE) / 2.0
    });
    within_tail.count().saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_values_are_those_of_the_signed_rank_test() {
        assert_eq!([8, 10, 15, 20, 30].map(critical_rank_sum), [0, 3, 15, 37, 109]);
    }

    #[test]
    fn one_wild_sample_changes_little() {
        let mut samples: Vec<_> = (0..20).map(|index| 0.09 + f64::from(index) / 1000.0).collect();
        samples[3] = -2.0;
        let found = interval(&samples);
        assert!(0.08 < found.low && found.low < found.middle && found.high < 0.11, "{found:?}");
    }

    #[test]
    fn the_interval_covers_the_truth_as_often_as_it_claims() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut misses = 0;
        for _ in 0..2000 {
            let count = random.usize(MIN_SAMPLES..25);
            let mut delay = || random.f64().powi(6);
            let found = interval(&(0..count).map(|_| 0.05 + delay() - delay()).collect::<Vec<_>>());
            misses += usize::from(!(found.low..=found.high).contains(&0.05));
        }
        assert!((5..=30).contains(&misses), "{misses}");
    }
}
