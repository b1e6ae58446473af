//! What the counters of an instrumented binary mean.
//!
//! A header, an index with an entry of fixed size for every function in address order, and then a record for each.
//! With the index, a reader decodes only the functions that ran.

use anyhow::{Context, Result, ensure};
use gimli::Reader;

use crate::profile::{BlockHash, BlockProfile, Identity};
use crate::unwind::encoding::{Bytes, bytes, push_sleb, push_uleb};

#[derive(Clone, Copy, Debug, Default)]
pub struct MapHeader {
    pub build: u64,
    /// The number of entries in the table of indirect transfers.
    pub pairs: u64,
    /// The address that the keys of that table count from.
    pub pairs_address: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct IndexEntry {
    pub old_address: u64,
    /// 0 if the function has no counters.
    pub new_address: u64,
    pub counters: u32,
    pub record_len: u32,
}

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
    pub block: u32,
    pub offset: u32,
    /// An index into the map's functions.
    pub callee: u32,
    /// The arc that it runs as often as, if not as often as its block.
    pub arc: Option<u32>,
}

/// An indirect call or jump that reports its targets.
#[derive(Clone, Copy, Debug)]
pub struct SitePlan {
    pub block: u32,
    pub offset: u32,
    /// The offset in the instrumented function by which it reports.
    pub new_offset: u32,
}

/// A block that an indirect jump may reach, by either of two addresses.
#[derive(Clone, Copy, Debug)]
pub struct LabelPlan {
    pub block: u32,
    pub old_address: u64,
    pub new_offset: u32,
}

#[derive(Clone, Debug, Default)]
pub struct FunctionMap {
    pub identity: Identity,
    pub blocks: Vec<BlockProfile>,
    /// The first enters the function.
    pub arcs: Vec<Arc>,
    pub calls: Vec<CallPlan>,
    pub sites: Vec<SitePlan>,
    pub labels: Vec<LabelPlan>,
}

const HEADER_WORDS: usize = 4;
const ENTRY_SIZE: usize = 24;

/// The start of a map; the functions' records follow it.
pub fn encode_map(header: &MapHeader, index: &[IndexEntry]) -> Vec<u8> {
    let mut out = [header.build, header.pairs, header.pairs_address, index.len() as u64].map(u64::to_le_bytes).concat();
    for entry in index {
        let sizes = u64::from(entry.record_len) << 32 | u64::from(entry.counters);
        out.extend([entry.old_address, entry.new_address, sizes].map(u64::to_le_bytes).as_flattened());
    }
    out
}

/// A function's entry with its record.
pub(super) type Indexed<'a> = (IndexEntry, &'a [u8]);

pub(super) fn decode_map(data: &[u8]) -> Result<(MapHeader, Vec<Indexed<'_>>)> {
    let mut data = bytes(data);
    let mut words = [0; HEADER_WORDS];
    for word in &mut words {
        *word = data.read_u64()?;
    }
    let [build, pairs, pairs_address, count] = words;
    let mut index = data.split((count as usize).checked_mul(ENTRY_SIZE).context("too many functions")?)?;
    let mut functions = Vec::with_capacity(count as usize);
    while !index.is_empty() {
        let (old_address, new_address) = (index.read_u64()?, index.read_u64()?);
        let entry = IndexEntry { old_address, new_address, counters: index.read_u32()?, record_len: index.read_u32()? };
        functions.push((entry, data.split(entry.record_len as usize)?.slice()));
    }
    Ok((MapHeader { build, pairs, pairs_address }, functions))
}

fn push_list<T>(out: &mut Vec<u8>, items: &[T], mut push: impl FnMut(&mut Vec<u8>, &T)) {
    push_uleb(out, items.len() as u64);
    items.iter().for_each(|item| push(out, item));
}

fn push_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u32; N]) {
    numbers.into_iter().for_each(|number| push_uleb(out, number.into()));
}

fn read_list<T>(data: &mut Bytes, mut read: impl FnMut(&mut Bytes) -> Result<T>) -> Result<Vec<T>> {
    let len = data.read_uleb128()?;
    ensure!(len <= data.len() as u64, "a list is longer than its record");
    let mut items = Vec::with_capacity(len as usize);
    for _ in 0..len {
        items.push(read(data)?);
    }
    Ok(items)
}

fn read_text(data: &mut Bytes) -> Result<String> {
    let len = data.read_uleb128()?;
    Ok(data.split(len as usize)?.to_string_lossy().into_owned())
}

impl FunctionMap {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(64 + self.identity.name.len() + 20 * self.blocks.len());
        for text in [&self.identity.name, &self.identity.file] {
            push_uleb(&mut out, text.len() as u64);
            out.extend(text.as_bytes());
        }
        out.extend(self.identity.hash.to_le_bytes());
        let mut offset = 0;
        push_list(&mut out, &self.blocks, |out, block| {
            push_numbers(out, [block.offset - offset, block.instructions]);
            out.extend(block.hash.bits().to_le_bytes());
            offset = block.offset;
        });
        // Nodes are stored as small differences, with 0 for the outside.
        let (outside, mut previous) = (self.blocks.len() as u32, 0);
        push_list(&mut out, &self.arcs, |out, arc| {
            for (node, is_counted) in [(arc.from, arc.is_counted), (arc.to, false)] {
                let step = if node == outside { 0 } else { (i64::from(node) - previous) << 1 | 1 };
                push_sleb(out, step << 1 | i64::from(is_counted));
                previous += step >> 1;
            }
        });
        push_list(&mut out, &self.calls, |out, call| {
            push_numbers(out, [call.block, call.offset, call.callee, call.arc.map_or(0, |arc| arc + 1)]);
        });
        push_list(&mut out, &self.sites, |out, site| push_numbers(out, [site.block, site.offset, site.new_offset]));
        push_list(&mut out, &self.labels, |out, label| {
            push_numbers(out, [label.block, label.new_offset]);
            push_uleb(out, label.old_address);
        });
        out.shrink_to_fit();
        out
    }

    pub(super) fn decode(record: &[u8], address: u64) -> Result<Self> {
        let data = &mut bytes(record);
        let identity = Identity { name: read_text(data)?, file: read_text(data)?, hash: data.read_u64()?, address };
        let mut offset = 0u32;
        let blocks = read_list(data, |data| {
            offset = offset.saturating_add(data.read_uleb128_u32()?);
            let (instructions, hash) = (data.read_uleb128_u32()?, BlockHash::from_bits(data.read_u64()?));
            Ok(BlockProfile { offset, instructions, hash, count: 0 })
        })?;
        let outside = blocks.len() as u32;
        let check = |block: u32| Some(block).filter(|&block| block < outside).context("no such block");
        let mut previous = 0i64;
        let mut node = |data: &mut Bytes| -> Result<(u32, bool)> {
            let word = data.read_sleb128()?;
            previous = previous.wrapping_add(word >> 2);
            Ok((if word & 2 == 0 { outside } else { check(previous.try_into()?)? }, word & 1 == 1))
        };
        let arcs = read_list(data, |data| {
            let (from, is_counted) = node(data)?;
            Ok(Arc { from, to: node(data)?.0, is_counted })
        })?;
        let calls = read_list(data, |data| {
            let (block, offset) = (check(data.read_uleb128_u32()?)?, data.read_uleb128_u32()?);
            Ok(CallPlan {
                block,
                offset,
                callee: data.read_uleb128_u32()?,
                arc: data.read_uleb128_u32()?.checked_sub(1),
            })
        })?;
        let sites = read_list(data, |data| {
            let block = check(data.read_uleb128_u32()?)?;
            Ok(SitePlan { block, offset: data.read_uleb128_u32()?, new_offset: data.read_uleb128_u32()? })
        })?;
        let labels = read_list(data, |data| {
            let block = check(data.read_uleb128_u32()?)?;
            Ok(LabelPlan { block, new_offset: data.read_uleb128_u32()?, old_address: data.read_uleb128()? })
        })?;
        Ok(Self { identity, blocks, arcs, calls, sites, labels })
    }
}
