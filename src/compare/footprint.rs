//! Sums up where a build's counts lie.

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;

use super::build::{BodyId, Build};
use super::execution::Execution;
use super::flow::CountedBlock;
use super::report::{Footprint, PredictedCounts};

const CACHE_LINE: u64 = 64;
const PAGE: u64 = 4 << 10;
const HUGE_PAGE: u64 = 2 << 20;
const BUSY_SHARE: f64 = 0.99;

/// Each `unit` of bytes that `len` bytes from `start` on touch, by number, with its part of `weight`.
pub fn spread(start: u64, len: u64, weight: f64, unit: u64) -> impl Iterator<Item = (u64, f64)> {
    (start / unit..(start + len).div_ceil(unit)).map(move |number| {
        let inside = (start + len).min((number + 1) * unit) - start.max(number * unit);
        (number, weight * inside as f64 / len.max(1) as f64)
    })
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

pub fn measure(execution: &Execution) -> Footprint {
    let mut lines: Vec<_> = execution
        .blocks()
        .flat_map(|own| spread(own.address.get(), own.len.into(), own.executed(), CACHE_LINE))
        .collect();
    lines.par_sort_by_key(|line| line.0);
    let lines = coarsen(&lines, 1);
    let pages = coarsen(&lines, PAGE / CACHE_LINE);
    let sum = |of: fn(&CountedBlock) -> f64| execution.blocks().map(of).sum::<f64>().round() as u64;
    Footprint {
        executed_instructions: sum(CountedBlock::executed),
        taken_branches: sum(|block| block.taken),
        jumps_between_functions: sum(|block| block.taken_out),
        calls: sum(|block| block.count * f64::from(block.calls)),
        hot_bytes: sum(|block| block.len.into()),
        hot_cache_lines: lines.len() as u64,
        hot_pages: pages.len() as u64,
        hot_huge_pages: coarsen(&pages, HUGE_PAGE / PAGE).len() as u64,
        busy_cache_lines: busy(&lines),
        busy_pages: busy(&pages),
    }
}

pub fn by_function(build: &Build, execution: &Execution) -> IndexVec<BodyId, PredictedCounts> {
    let mut sums = index_vec![(0.0, 0.0); build.bodies.len()];
    for (id, body) in build.bodies.iter_enumerated() {
        for block in execution.of(id) {
            let inlined = block.origin.filter(|&origin| !body.parts.is_empty() && !body.holds(origin));
            let owner = inlined.and_then(|origin| build.body_at(origin)).unwrap_or(id);
            sums[owner] = (sums[owner].0 + block.executed(), sums[owner].1 + block.taken);
        }
    }
    let counts = |(executed, taken): (f64, f64)| PredictedCounts {
        executed_instructions: executed.round() as u64,
        taken_branches: taken.round() as u64,
    };
    sums.into_iter().map(counts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::OldAddr;

    #[test]
    fn code_counts_in_every_line_and_page_that_it_touches() {
        let block = |address, len, count| CountedBlock {
            address: OldAddr::new(address),
            len,
            count,
            instructions: 2,
            ..CountedBlock::default()
        };
        let execution = Execution(index_vec![Some(vec![block(4090, 10, 1.0), block(4100, 60, 1000.0)]), None]);
        let found = measure(&execution);
        assert_eq!((found.hot_bytes, found.hot_cache_lines, found.hot_pages, found.hot_huge_pages), (70, 2, 2, 1));
        assert_eq!((found.executed_instructions, found.busy_cache_lines, found.busy_pages), (2002, 1, 1));
    }
}
