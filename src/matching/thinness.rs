//! How complete a profile is, judged from the profile alone.
//!
//! The more of what a run executed it executed only once, the more new code a longer run would have found.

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
    pub fn of<'a>(functions: impl Iterator<Item = (&'a Cfg, &'a ByBlock<u64>)>) -> Self {
        const MOST_REPEATS: usize = 1000;
        let (mut by_count, mut all) = (vec![(0, 0.0); MOST_REPEATS + 1], 0.0);
        for (block, &count) in functions.flat_map(|(cfg, counts)| cfg.blocks.iter().zip(counts)) {
            let executed = f64::from(block.instructions) * count as f64;
            by_count.get_mut(count as usize).into_iter().for_each(|sum| *sum = (sum.0 + 1, sum.1 + executed));
            all += executed;
        }
        let unit = (1..=MOST_REPEATS).rev().max_by_key(|&count| by_count[count].0).unwrap_or(1);
        let (blocks_seen_once, executed) = by_count[unit];
        Self { unit: unit as u64, blocks_seen_once, share_seen_once: executed / f64::max(all, 1.0) }
    }

    pub fn is_thin(self) -> bool {
        self.blocks_seen_once >= LEAST_BLOCKS && self.share_seen_once >= THIN_SHARE
    }
}
