//! A set of addresses with one bit for each, which threads can fill together.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::address::{AddrRange, OldAddr};

#[derive(Default)]
pub struct AddressSet {
    /// A multiple of 64.
    start: OldAddr,
    words: Box<[AtomicU64]>,
}

impl AddressSet {
    /// An empty set that ignores addresses outside `range`.
    pub fn new(range: &Range<OldAddr>) -> Self {
        let start = range.start.align_down(64);
        let zeros = Box::new_zeroed_slice((start..range.end).size().div_ceil(64) as usize);
        // SAFETY: zero is a value of an atomic integer.
        Self { start, words: unsafe { zeros.assume_init() } }
    }

    fn word(&self, address: OldAddr) -> Option<&AtomicU64> {
        self.words.get(address.distance_from(self.start) as usize / 64)
    }

    pub fn contains(&self, address: OldAddr) -> bool {
        self.word(address).is_some_and(|word| word.load(Relaxed) >> (address.get() % 64) & 1 == 1)
    }

    pub fn insert(&self, address: OldAddr) {
        if let Some(word) = self.word(address).filter(|_| !self.contains(address)) {
            word.fetch_or(1 << (address.get() % 64), Relaxed);
        }
    }

    /// Inserts the bits of `words`, which start at `address` rounded down to 64. Only the first and last
    /// may be shared with another thread.
    pub fn insert_words(&self, address: OldAddr, words: &[u64]) {
        for (index, &bits) in words.iter().enumerate() {
            match self.word(address + index as u64 * 64) {
                Some(word) if index == 0 || index + 1 == words.len() => drop(word.fetch_or(bits, Relaxed)),
                Some(word) => word.store(bits, Relaxed),
                None => {}
            }
        }
    }

    pub fn count(&self) -> u64 {
        self.words.iter().map(|word| u64::from(word.load(Relaxed).count_ones())).sum()
    }

    pub fn contains_any(&self, range: Range<OldAddr>) -> bool {
        range.every(1).any(|address| self.contains(address))
    }
}
