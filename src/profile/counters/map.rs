//! What the counters of an instrumented binary mean.
//!
//! A header, an index with an entry of fixed size for every function in address order, and then a record for each.
//! With the index, a reader decodes only the functions that ran.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader;

use crate::address::{Bytes, NewAddr, OldAddr, RangeMap, bytes, located, push_sleb};
use crate::profile::wire::{Wire, get_list, put_list, stored_as_number, stored_by_field};
use crate::profile::{BlockProfile, ByBlock, Identity};
use crate::program::{BlockHash, BlockId, FunctionId};

#[derive(Clone, Copy, Debug, Default)]
pub struct MapHeader {
    pub build: u64,
    /// The number of entries in the table of indirect transfers.
    pub pairs: u64,
    /// The address that the keys of that table count from.
    pub pairs_address: NewAddr,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct IndexEntry {
    pub old_address: OldAddr,
    /// `None` if the function has no counters.
    pub new_address: Option<NewAddr>,
    pub counters: u32,
    pub record_len: u32,
}
located!(IndexEntry, OldAddr, |entry| at entry.old_address);

/// An edge of the flow graph. The node after the last block stands for everything outside the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arc {
    pub from: u32,
    pub to: u32,
    /// Counters are numbered in the order of their arcs.
    pub is_counted: bool,
}

/// A direct call or tail call.
#[derive(Clone, Copy, Debug)]
pub struct CallPlan {
    pub block: BlockId,
    pub offset: u32,
    pub callee: FunctionId,
    /// The arc that it runs as often as, if not as often as its block.
    pub arc: Option<u32>,
}

/// An indirect call or jump that reports its targets.
#[derive(Clone, Copy, Debug)]
pub struct SitePlan {
    pub block: BlockId,
    pub offset: u32,
    /// The offset in the instrumented function by which it reports.
    pub new_offset: u32,
}

/// A block that an indirect jump may reach, by either of two addresses.
#[derive(Clone, Copy, Debug)]
pub struct LabelPlan {
    pub block: BlockId,
    pub old_address: OldAddr,
    pub new_offset: u32,
}

#[derive(Clone, Debug, Default)]
pub struct FunctionMap {
    pub identity: Identity,
    pub blocks: ByBlock<BlockProfile>,
    /// The first enters the function.
    pub arcs: Vec<Arc>,
    /// The blocks whose branches have a counter, in order. Those follow the counters of arcs.
    pub branches: Vec<BlockId>,
    pub calls: Vec<CallPlan>,
    pub sites: Vec<SitePlan>,
    pub labels: Vec<LabelPlan>,
    /// The blocks whose indirect jumps are counted in a [`JumpMatrix`].
    pub jumps: Vec<BlockId>,
    /// So many of the sites have [`FAVOURITE_WORDS`] each, which end the function's counters.
    pub favourites: u32,
}

/// For each of a site's two favourite targets: the distance from that up to [`MapHeader::pairs_address`], and a count.
pub const FAVOURITE_WORDS: u32 = 4;

/// Counts the dispatch of an interpreter, far more quickly than the table of indirect transfers would.
///
/// It follows the counters of arcs and branches: a word in which each jump leaves its number, and then a row for each
/// label with a counter for each jump. The arc into a label has the sum of that row for a counter.
#[derive(Clone, Copy, Debug)]
pub struct JumpMatrix {
    pub jumps: usize,
}

impl JumpMatrix {
    /// The place of a label's row, in words.
    pub fn row(self, label: usize) -> Range<usize> {
        1 + label * self.jumps..1 + (label + 1) * self.jumps
    }

    /// How many bits the number of a jump takes.
    pub fn bits(self) -> u32 {
        self.jumps.max(2).next_power_of_two().ilog2()
    }

    /// In words. Whatever those bits hold, they name one of these.
    pub fn size(self, labels: usize) -> usize {
        self.row(labels).start + (1 << self.bits())
    }
}

stored_by_field! {
    CallPlan { block, offset, callee, arc }
    SitePlan { block, offset, new_offset }
    LabelPlan { block, new_offset, old_address }
}

stored_as_number! {
    Option<u32>: |arc| arc.map_or(0, |arc| u64::from(arc) + 1), |number| Some((number as u32).checked_sub(1));
}

const ENTRY_SIZE: usize = 24;

/// The start of a map; the functions' records follow it.
pub fn encode_map(header: &MapHeader, index: &[IndexEntry]) -> Vec<u8> {
    let entry = |entry: &IndexEntry| {
        let sizes = u64::from(entry.record_len) << 32 | u64::from(entry.counters);
        [entry.old_address.get(), entry.new_address.unwrap_or_default().get(), sizes]
    };
    let header = [header.build, header.pairs, header.pairs_address.get(), index.len() as u64];
    header.into_iter().chain(index.iter().flat_map(entry)).flat_map(u64::to_le_bytes).collect()
}

/// Each function's entry with its record.
pub(super) type MapIndex<'a> = RangeMap<(IndexEntry, Bytes<'a>)>;

pub(super) fn decode_map(data: &[u8]) -> Result<(MapHeader, MapIndex<'_>)> {
    let mut data = bytes(data);
    let (build, pairs, pairs_address) = (data.read_u64()?, data.read_u64()?, NewAddr::new(data.read_u64()?));
    let count = data.read_u64()? as usize;
    let mut index = data.split(count.saturating_mul(ENTRY_SIZE))?;
    let mut functions = Vec::with_capacity(count);
    while !index.is_empty() {
        let old_address = OldAddr::new(index.read_u64()?);
        let new_address = Some(index.read_u64()?).filter(|&address| address != 0).map(NewAddr::new);
        let entry = IndexEntry { old_address, new_address, counters: index.read_u32()?, record_len: index.read_u32()? };
        functions.push((entry, data.split(entry.record_len as usize)?));
    }
    Ok((MapHeader { build, pairs, pairs_address }, RangeMap::new(functions)))
}

impl FunctionMap {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(64 + self.identity.name.len() + 20 * self.blocks.len());
        self.identity.name.put(&mut out);
        self.identity.file.put(&mut out);
        out.extend(self.identity.hash.to_le_bytes());
        let mut offset = 0;
        put_list(&self.blocks, &mut out, |block, out| {
            (block.offset - std::mem::replace(&mut offset, block.offset), block.instructions).put(out);
            out.extend(block.hash.bits().to_le_bytes());
        });
        // Nodes are stored as small differences, with 0 for the outside.
        let (outside, mut previous) = (self.blocks.len() as u32, 0);
        put_list(&self.arcs, &mut out, |arc, out| {
            for (node, is_counted) in [(arc.from, arc.is_counted), (arc.to, false)] {
                let step = if node == outside { 0 } else { (i64::from(node) - previous) << 1 | 1 };
                push_sleb(out, step << 1 | i64::from(is_counted));
                previous += step >> 1;
            }
        });
        self.calls.put(&mut out);
        self.sites.put(&mut out);
        self.labels.put(&mut out);
        self.branches.put(&mut out);
        self.jumps.put(&mut out);
        self.favourites.put(&mut out);
        out.shrink_to_fit();
        out
    }

    /// The arcs with a node for each counted branch, behind the outside. The last arcs lead to those nodes.
    pub fn arcs_by_way_of_branches(&self) -> Vec<Arc> {
        let outside = self.blocks.len() as u32;
        let branch = |block: u32| self.branches.binary_search(&BlockId::new(block as usize)).ok();
        let ways = self.arcs.iter().map(|&arc| match branch(arc.from).filter(|_| arc.to != outside) {
            Some(index) => Arc { from: outside + 1 + index as u32, ..arc },
            None => arc,
        });
        let to_branch = |(block, to): (&BlockId, u32)| Arc { from: block.index() as u32, to, is_counted: true };
        ways.chain(self.branches.iter().zip(outside + 1..).map(to_branch)).collect()
    }

    pub(super) fn decode(&(entry, mut record): &(IndexEntry, Bytes)) -> Result<Self> {
        let data = &mut record;
        let (name, file) = Wire::get(data)?;
        let identity = Identity { name, file, hash: data.read_u64()?, address: entry.old_address };
        let mut offset = 0u32;
        let blocks = get_list(data, |data| {
            offset = offset.saturating_add(Wire::get(data)?);
            let (instructions, hash) = (Wire::get(data)?, BlockHash::from_bits(data.read_u64()?));
            Ok(BlockProfile { offset, instructions, hash, count: 0 })
        })?;
        let (outside, mut previous) = (blocks.len() as u32, 0i64);
        let mut node = |word: i64| {
            previous = previous.wrapping_add(word >> 2);
            if word & 2 == 0 { Some(outside) } else { previous.try_into().ok().filter(|&block| block < outside) }
        };
        let arcs = get_list(data, |data| {
            let words = [data.read_sleb128()?, data.read_sleb128()?];
            let (from, to) = node(words[0]).zip(node(words[1])).context("no such block")?;
            Ok(Arc { from, to, is_counted: words[0] & 1 == 1 })
        })?;
        let (calls, (sites, labels)) = Wire::get(data)?;
        // The records of version 1 end here.
        let (branches, (jumps, favourites)) = if data.is_empty() { Default::default() } else { Wire::get(data)? };
        let map = Self { identity, blocks: blocks.into(), arcs, branches, calls, sites, labels, jumps, favourites };
        let matrix_size = map.jumps.len().saturating_mul(map.labels.len());
        let least = matrix_size.max(FAVOURITE_WORDS as usize * favourites as usize);
        ensure!(least <= entry.counters as usize, "a function has too few counters");
        let named = map.calls.iter().map(|call| call.block).chain(map.sites.iter().map(|site| site.block));
        let listed = map.jumps.iter().chain(&map.branches).copied();
        let last = named.chain(map.labels.iter().map(|label| label.block)).chain(listed).max();
        ensure!(last.is_none_or(|block| block < map.blocks.len()), "no such block");
        Ok(map)
    }
}
