//! How complete a profile is, judged from the profile alone.
//!
//! The more of what a run executed it executed only once, the more new code a longer run would have found.

use std::iter::zip;

use rayon::prelude::*;

use crate::profile::ByBlock;
use crate::program::Cfg;

/// A small program is soon seen whole, however briefly it runs.
const LEAST_BLOCKS: usize = 1000;
/// Thorough training of compilers, interpreters and databases stays under a tenth of this, and start-up alone is well above.
const THIN_SHARE: f64 = 5e-4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Thinness {
    /// The count of one observation: more than 1 if the profile has a weight, or is of a repeated run.
    pub(super) unit: u64,
    blocks_seen_once: usize,
    /// Of the executed instructions.
    pub share_seen_once: f64,
}

impl Thinness {
    pub fn of<'a>(functions: impl ParallelIterator<Item = (&'a Cfg, &'a ByBlock<u64>)>) -> Self {
        const MOST_REPEATS: usize = 1000;
        // By count, the blocks and their executed instructions. Higher counts share the last.
        let none = || vec![(0, 0u128); MOST_REPEATS + 2];
        let parts = functions.fold(none, |mut by_count, (cfg, counts)| {
            for (block, &count) in cfg.blocks.iter().zip(counts) {
                let sum = &mut by_count[count.min(MOST_REPEATS as u64 + 1) as usize];
                *sum = (sum.0 + 1, sum.1 + u128::from(block.instructions) * u128::from(count));
            }
            by_count
        });
        let by_count = parts.reduce(none, |one, other| zip(one, other).map(|(a, b)| (a.0 + b.0, a.1 + b.1)).collect());
        let all = by_count.iter().map(|sum| sum.1).sum::<u128>();
        let unit = (1..=MOST_REPEATS).rev().max_by_key(|&count| by_count[count].0).unwrap_or(1);
        let (blocks_seen_once, executed) = by_count[unit];
        Self { unit: unit as u64, blocks_seen_once, share_seen_once: executed as f64 / all.max(1) as f64 }
    }

    pub fn is_thin(self) -> bool {
        self.blocks_seen_once >= LEAST_BLOCKS && self.share_seen_once >= THIN_SHARE
    }
}
