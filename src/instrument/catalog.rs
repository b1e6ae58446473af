//! Gives each function its counters in a slot, and collects the map that says what they mean.

use xxhash_rust::xxh3::Xxh3;

use super::runtime;
use crate::address::{NewAddr, OldAddr};
use crate::arch::count::{DistanceHome, PairTable};
use crate::profile::counters::{self, IndexEntry, MapHeader, arena};
use crate::program::FunctionId;

pub struct Catalog {
    /// Of the table of indirect transfers.
    pub capacity: u32,
    pub counters: u64,
    /// The offset of the default slot among the added variables, which it ends.
    default_slot: u64,
    index: Vec<IndexEntry>,
    records: Vec<Vec<u8>>,
}

/// The content of a map's record.
pub struct EncodedMap {
    pub pieces: Vec<Vec<u8>>,
    pub len: u64,
    pub checksum: u64,
}

impl Catalog {
    pub fn new(expected_pairs: u64, home: DistanceHome) -> Self {
        let capacity = (3 * expected_pairs).clamp(1 << 12, 1 << 22).next_power_of_two() as u32;
        let default_slot = runtime::default_slot(home).into();
        Self { capacity, counters: 0, default_slot, index: Vec::new(), records: Vec::new() }
    }

    fn pairs(&self) -> u64 {
        (self.capacity + PairTable::PROBES).into()
    }

    fn next_counter(&self) -> u64 {
        self.default_slot + counters::PAIRS_OFFSET + self.pairs() * u64::from(PairTable::ENTRY_SIZE) + 8 * self.counters
    }

    /// Lists the next function. Returns the offset of its counters among the variables.
    pub fn add(&mut self, old_address: OldAddr, counters: u32, record: Vec<u8>) -> u64 {
        let first = self.next_counter();
        self.counters += u64::from(counters);
        self.index.push(IndexEntry { old_address, new_address: None, counters, record_len: record.len() as u32 });
        self.records.push(record);
        first
    }

    pub fn variables_size(&self) -> u64 {
        self.next_counter().next_multiple_of(arena::HEADER_SIZE as u64)
    }

    pub fn slot_size(&self) -> u64 {
        self.variables_size() - self.default_slot
    }

    pub fn place(&mut self, function: FunctionId, copy: NewAddr) {
        self.index[function.index()].new_address = Some(copy);
    }

    pub fn encode(self, build: u64, variables: NewAddr) -> EncodedMap {
        let pairs_address = variables + self.default_slot + counters::PAIRS_OFFSET;
        let start = counters::encode_map(&MapHeader { build, pairs: self.pairs(), pairs_address }, &self.index);
        let (mut pieces, mut checksum) = (self.records, Xxh3::new());
        pieces.insert(0, start);
        pieces.iter().for_each(|piece| checksum.update(piece));
        EncodedMap { len: pieces.iter().map(|piece| piece.len() as u64).sum(), checksum: checksum.digest(), pieces }
    }
}
