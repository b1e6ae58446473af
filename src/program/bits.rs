//! A set of addresses with one bit for each, which threads can fill together.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct AddressSet {
    /// A multiple of 64.
    start: u64,
    words: Vec<AtomicU64>,
}

impl AddressSet {
    /// An empty set that ignores addresses outside `range`.
    pub fn new(range: &Range<u64>) -> Self {
        let start = range.start / 64 * 64;
        let zeros = vec![0u64; range.end.saturating_sub(start).div_ceil(64) as usize];
        Self { start, words: zeros.into_iter().map(AtomicU64::new).collect() }
    }

    fn word(&self, address: u64) -> Option<&AtomicU64> {
        self.words.get((address.wrapping_sub(self.start) / 64) as usize)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.word(address).is_some_and(|word| word.load(Relaxed) >> (address % 64) & 1 == 1)
    }

    pub fn insert(&self, address: u64) {
        if let Some(word) = self.word(address).filter(|_| !self.contains(address)) {
            word.fetch_or(1 << (address % 64), Relaxed);
        }
    }

    /// Inserts the bits of `words`, which start at `address` rounded down to 64. Only the first and last
    /// may be shared with another thread.
    pub fn insert_words(&self, address: u64, words: &[u64]) {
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

    pub fn contains_any(&self, mut range: Range<u64>) -> bool {
        range.any(|address| self.contains(address))
    }
}
