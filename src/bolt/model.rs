//! What BOLT's two formats say, how it adds up, and how the native format stores it.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use crate::profile::wire::{stored_as_number, stored_by_field};
use crate::profile::{Accuracy, ByRecord, Extension, Keyed, Listed, RecordId, Sum, add, summed};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BoltCounts {
    pub fdata: Vec<FdataProfile>,
    pub yaml: Vec<YamlProfile>,
}
summed!(BoltCounts { fdata, yaml });

impl Extension for BoltCounts {
    fn accuracies(&self) -> impl Iterator<Item = Accuracy> {
        let fdata = self.fdata.iter().map(|part| part.collection);
        fdata.chain(self.yaml.iter().map(|part| part.collection)).map(Collection::accuracy)
    }
}

/// How the counts were collected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collection {
    #[default]
    Counters,
    BranchStacks,
    Samples,
}

impl Collection {
    const ALL: [Self; 3] = [Self::Counters, Self::BranchStacks, Self::Samples];

    pub fn accuracy(self) -> Accuracy {
        if self == Self::Counters { Accuracy::Exact } else { Accuracy::Sampled }
    }
}

/// Counts keyed by symbol and offset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FdataProfile {
    pub collection: Collection,
    /// Recorded on BOLT's output and translated back, so a branch's source may be the start of its block.
    pub translated: bool,
    /// The sampled events, as perf names them.
    pub events: BTreeSet<String>,
    pub symbols: ByRecord<FdataSymbol>,
}
summed!(FdataProfile { events, symbols } by |part| (part.collection, part.translated));

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FdataSymbol {
    /// As BOLT writes it: `name`, `name/RANK` or `name/FILE/RANK`. Empty for everything outside the binary.
    pub name: String,
    /// The transfers that start in this symbol.
    pub branches: Vec<FdataBranch>,
    /// By offset.
    pub samples: BTreeMap<u64, u64>,
    pub loads: Vec<FdataLoad>,
}
summed!(FdataSymbol { branches, samples, loads } by |symbol| &symbol.name);

impl Listed for FdataSymbol {
    fn references(&mut self) -> impl Iterator<Item = &mut RecordId> {
        let loaded = self.loads.iter_mut().map(|load| &mut load.symbol);
        self.branches.iter_mut().map(|branch| &mut branch.symbol).chain(loaded)
    }
}

/// From an offset in its own symbol to an offset in `symbol`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FdataBranch {
    pub from: u64,
    pub symbol: RecordId,
    pub to: u64,
    pub count: u64,
    pub mispredicted: u64,
}
summed!(FdataBranch { count, mispredicted } by |branch| (branch.from, branch.symbol, branch.to));

impl FdataBranch {
    pub fn new(from: u64, symbol: RecordId, to: u64, count: u64) -> Self {
        Self { from, symbol, to, count, mispredicted: 0 }
    }
}

/// A sampled memory read. Layout has no use for it, but BOLT does, so merging keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FdataLoad {
    pub at: u64,
    pub symbol: RecordId,
    pub offset: u64,
    pub count: u64,
}
summed!(FdataLoad { count } by |load| (load.at, load.symbol, load.offset));

/// Counts on BOLT's blocks. A compiler's `.cold` part is a function of its own here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct YamlProfile {
    pub collection: Collection,
    /// Block ids follow a depth-first walk instead of the addresses.
    pub depth_first: bool,
    /// Hashes are XXH3, which can be recomputed; otherwise only their offset bits are of use.
    pub xxh3: bool,
    pub events: BTreeSet<String>,
    pub functions: ByRecord<YamlFunction>,
}
summed!(YamlProfile { events, functions } by |part| (part.collection, part.depth_first, part.xxh3));

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct YamlFunction {
    /// Spelled as [`FdataSymbol::name`].
    pub name: String,
    pub hash: u64,
    /// All blocks, listed or not.
    pub block_count: u32,
    pub entries: u64,
    pub external_entries: u64,
    pub blocks: Vec<YamlBlock>,
    pub edges: Vec<YamlEdge>,
    pub calls: Vec<YamlCall>,
}
summed!(YamlFunction { entries, external_entries, blocks, edges, calls } by |it| (&it.name, it.hash, it.block_count));

impl Listed for YamlFunction {
    fn references(&mut self) -> impl Iterator<Item = &mut RecordId> {
        self.calls.iter_mut().flat_map(|call| &mut call.callee)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct YamlBlock {
    pub id: u32,
    pub instructions: u32,
    /// The low 16 bits are the block's offset.
    pub hash: u64,
    /// Arrivals from outside the function.
    pub entries: u64,
    pub samples: u64,
}

impl Sum for YamlBlock {
    fn absorb(&mut self, other: &mut Self) {
        // BOLT's block hashes change when data moves. Any choice will do that is blind to order.
        (self.hash, self.instructions) = (self.hash, self.instructions).max((other.hash, other.instructions));
        add(&mut self.entries, other.entries);
        add(&mut self.samples, other.samples);
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        [&mut self.entries, &mut self.samples].into_iter().for_each(visit);
    }
}

impl Keyed for YamlBlock {
    fn compare_keys(&self, other: &Self) -> Ordering {
        self.id.cmp(&other.id)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct YamlEdge {
    pub from: u32,
    pub to: u32,
    pub count: u64,
    pub mispredicted: u64,
}
summed!(YamlEdge { count, mispredicted } by |edge| (edge.from, edge.to));

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct YamlCall {
    pub block: u32,
    /// Bytes from the start of the block.
    pub offset: u32,
    pub callee: Option<RecordId>,
    /// 0 for the callee's main entry, n for its n-th other one.
    pub entry: u32,
    pub count: u64,
    pub mispredicted: u64,
}
summed!(YamlCall { count, mispredicted } by |it| (it.block, it.offset, it.callee.is_none(), it.callee, it.entry));

stored_by_field! {
    BoltCounts { fdata, yaml }
    FdataProfile { collection, translated, events, symbols }
    FdataSymbol { name, branches, samples, loads }
    FdataBranch { from, symbol, to, count, mispredicted }
    FdataLoad { at, symbol, offset, count }
    YamlProfile { collection, depth_first, xxh3, events, functions }
    YamlFunction { name, hash, block_count, entries, external_entries, blocks, edges, calls }
    YamlBlock { id, instructions, hash, entries, samples }
    YamlEdge { from, to, count, mispredicted }
    YamlCall { block, offset, callee, entry, count, mispredicted }
}

stored_as_number! {
    Collection: |collection| collection as u64, |number| Collection::ALL.get(number as usize).copied();
}
