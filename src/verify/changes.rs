//! The bytes of the original that differ in the optimized file.
//!
//! Each kind of redirect strikes out the bytes that it has explained. Whatever remains is a finding, so a write of
//! a kind that the verifier does not know cannot pass.

use std::ops::Range;

use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::check::gather;

const BLOCK: u64 = 64;

#[derive(Default)]
pub struct Changes {
    /// The start of a block and a bit for each of its bytes.
    blocks: RangeMap<(OldAddr, u64)>,
}

impl Changes {
    /// `old` and `new` have the same length.
    pub fn between(old: &[u8], new: &[u8], address: OldAddr) -> Self {
        let mut blocks = RangeMap::default();
        let ((old_blocks, old_rest), (new_blocks, new_rest)) = (old.as_chunks::<64>(), new.as_chunks::<64>());
        let mut start = address;
        for (old, new) in old_blocks.iter().zip(new_blocks) {
            if old != new {
                blocks.push((start, differences(old, new)));
            }
            start += BLOCK;
        }
        if old_rest != new_rest {
            blocks.push((start, differences(old_rest, new_rest)));
        }
        Self { blocks }
    }

    /// Joins changes that come in address order.
    pub fn join(all: impl IntoIterator<Item = Self>) -> Self {
        Self { blocks: all.into_iter().flat_map(|changes| changes.blocks.into_vec()).collect() }
    }

    pub fn explain(&mut self, addresses: Range<OldAddr>) {
        let first = self.blocks.split(addresses.start.saturating_sub(BLOCK)).0.len();
        for (start, bits) in self.blocks[first..].iter_mut().take_while(|block| block.0 < addresses.end) {
            let below = |address: OldAddr| !u64::MAX.unbounded_shl((*start..address).size().min(BLOCK) as u32);
            *bits &= below(addresses.start) | !below(addresses.end);
        }
    }

    /// The bytes that have no explanation yet, in order.
    pub fn unexplained(&self) -> impl Iterator<Item = OldAddr> {
        self.blocks.iter().flat_map(|&(start, mut bits)| {
            std::iter::from_fn(move || {
                let address = (bits != 0).then(|| start + u64::from(bits.trailing_zeros()))?;
                bits &= bits - 1;
                Some(address)
            })
        })
    }
}

#[inline]
fn differences(old: &[u8], new: &[u8]) -> u64 {
    let mut flags = [0; 64];
    for index in 0..old.len().min(new.len()).min(64) {
        flags[index] = u8::from(old[index] != new[index]);
    }
    gather(&flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_unexplained_differences_remain() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let old = vec![0; random.usize(..400)];
            let new: Vec<_> = old.iter().map(|_| u8::from(random.u8(..) < 20)).collect();
            let start = OldAddr::new(random.u64(900..1400));
            let explained = start..start + random.u64(..150);
            let mut changes = Changes::between(&old, &new, OldAddr::new(1000));
            changes.explain(explained.clone());
            let expected = OldAddr::new(1000)
                .steps(1)
                .zip(&new)
                .filter(|&(address, &byte)| byte != 0 && !explained.contains(&address));
            assert!(changes.unexplained().eq(expected.map(|found| found.0)));
        }
    }
}
