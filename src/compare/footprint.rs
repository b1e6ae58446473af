//! Sums up where a build's counts lie.

use std::ops::Range;

use rayon::prelude::*;

use super::build::Build;
use super::flow::Stretch;
use super::heat::Heat;
use super::report::{Counts, Footprint};

const CACHE_LINE: u64 = 64;
const PAGE: u64 = 4 << 10;
const HUGE_PAGE: u64 = 2 << 20;
const BUSY_SHARE: f64 = 0.99;

/// Each `unit` of address space that `code` touches, by number, with its part of `weight`.
pub fn spread(code: Range<u64>, weight: f64, unit: u64) -> impl Iterator<Item = (u64, f64)> {
    (code.start / unit..code.end.div_ceil(unit)).map(move |number| {
        let inside = code.end.min((number + 1) * unit) - code.start.max(number * unit);
        (number, weight * inside as f64 / (code.end - code.start).max(1) as f64)
    })
}

impl Stretch {
    pub fn code(&self) -> Range<u64> {
        self.address..self.address + u64::from(self.len)
    }

    pub fn executed(&self) -> f64 {
        self.count * f64::from(self.instructions)
    }
}

/// Joins sorted units into ones that are `factor` times as large.
fn coarsen(units: &[(u64, f64)], factor: u64) -> Vec<(u64, f64)> {
    let groups = units.chunk_by(|first, second| first.0 / factor == second.0 / factor);
    groups.map(|group| (group[0].0 / factor, group.iter().map(|unit| unit.1).sum())).collect()
}

fn busy(units: &[(u64, f64)]) -> u64 {
    let mut weights: Vec<_> = units.iter().map(|unit| unit.1).collect();
    weights.sort_unstable_by(|first, second| second.total_cmp(first));
    let mut left = weights.iter().sum::<f64>() * BUSY_SHARE;
    let needed = weights.iter().take_while(|&&weight| {
        left -= weight;
        left + weight > 0.0
    });
    needed.count() as u64
}

pub fn measure(heat: &Heat) -> Footprint {
    let stretches = || heat.0.iter().flatten().flatten();
    let mut lines: Vec<_> = stretches().flat_map(|own| spread(own.code(), own.executed(), CACHE_LINE)).collect();
    lines.par_sort_by_key(|line| line.0);
    let lines = coarsen(&lines, 1);
    let pages = coarsen(&lines, PAGE / CACHE_LINE);
    let sum = |of: fn(&Stretch) -> f64| stretches().map(of).sum::<f64>().round() as u64;
    Footprint {
        executed_instructions: sum(Stretch::executed),
        taken_branches: sum(|stretch| stretch.taken),
        calls: sum(|stretch| stretch.count * f64::from(stretch.calls)),
        hot_bytes: sum(|stretch| stretch.len.into()),
        hot_cache_lines: lines.len() as u64,
        hot_pages: pages.len() as u64,
        hot_huge_pages: coarsen(&pages, HUGE_PAGE / PAGE).len() as u64,
        busy_cache_lines: busy(&lines),
        busy_pages: busy(&pages),
    }
}

/// The counts of each body.
pub fn by_function(build: &Build, heat: &Heat) -> Vec<Counts> {
    let mut sums = vec![(0.0, 0.0); build.bodies.len()];
    for (index, body) in build.bodies.iter().enumerate() {
        for stretch in heat.of(index) {
            let is_inlined = !body.parts.is_empty() && !body.holds(stretch.origin);
            let owner = is_inlined.then(|| build.body_at(stretch.origin)).flatten().unwrap_or(index);
            sums[owner] = (sums[owner].0 + stretch.executed(), sums[owner].1 + stretch.taken);
        }
    }
    let counts = |(executed, taken): (f64, f64)| Counts {
        executed_instructions: executed.round() as u64,
        taken_branches: taken.round() as u64,
    };
    sums.into_iter().map(counts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_counts_in_every_line_and_page_that_it_touches() {
        let stretch = |address, len, count| Stretch { address, len, count, instructions: 2, ..Stretch::default() };
        let heat = Heat(vec![Some(vec![stretch(4090, 10, 1.0), stretch(4100, 60, 1000.0)]), None]);
        let found = measure(&heat);
        assert_eq!((found.hot_bytes, found.hot_cache_lines, found.hot_pages, found.hot_huge_pages), (70, 2, 2, 1));
        assert_eq!((found.executed_instructions, found.busy_cache_lines, found.busy_pages), (2002, 1, 1));
    }
}
