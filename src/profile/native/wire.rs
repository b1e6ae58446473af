//! The encoding of version 1: numbers as LEB128, lists after their length, and fields in the order given here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use crate::profile::cursor::Cursor;
use crate::profile::*;

pub(super) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut Cursor) -> Result<Self>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let mut value = *self as u64;
                while value >= 0x80 {
                    out.push(value as u8 | 0x80);
                    value >>= 7;
                }
                out.push(value as u8);
            }

            #[inline]
            fn get(input: &mut Cursor) -> Result<Self> {
                input.varint()?.try_into().ok().context("a number is out of range")
            }
        }
    )*};
}

macro_rules! structs {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn get(input: &mut Cursor) -> Result<Self> {
                Ok($type { $($field: Wire::get(input)?),* })
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, usize);

structs! {
    Identity { name, file, hash, address }
    CallProfile { block, offset, callee, count }
    OffsetProfile { collection, translated, events, symbols }
    SymbolProfile { name, branches, samples, loads }
    OffsetBranch { from, symbol, to, count, mispredicted }
    Sample { at, count }
    Load { at, symbol, offset, count }
    BoltProfile { collection, depth_first, xxh3, events, functions }
    BoltFunction { name, hash, block_count, entries, external_entries, blocks, edges, calls }
    BoltBlock { id, instructions, hash, entries, samples }
    BoltEdge { from, to, count, mispredicted }
    BoltCall { block, offset, callee, entry, count, mispredicted }
    Recording { path, build_id, file_offsets, samples, branches, runs }
    Span { from, to, count }
    PropellerFunction { names, module, hashes, blocks, edges, plans }
    PropellerPlan { clusters, clone_paths, prefetch_targets }
    PropellerId { base, clone }
    SourceFunction { name, file, entries, body }
    Place { line, discriminator }
    Emphasis { inputs, weight }
}

impl Wire for Profile {
    fn put(&self, out: &mut Vec<u8>) {
        // Each function has its length before it, so that threads can share the work.
        let encode = |function: &FunctionProfile| {
            let mut bytes = Vec::new();
            function.put(&mut bytes);
            bytes
        };
        let functions: Vec<Vec<u8>> = self.functions.par_iter().map(encode).collect();
        functions.len().put(out);
        functions.iter().for_each(|function| put_bytes(function, out));
        self.offsets.put(out);
        self.bolt.put(out);
        self.recordings.put(out);
        self.propeller.put(out);
        self.source.put(out);
        (self.exact_emphasis, self.sampled_emphasis).put(out);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        let functions = get_list(input, get_bytes)?;
        Ok(Profile {
            functions: functions.into_par_iter().map(|bytes| Wire::get(&mut Cursor(bytes))).collect::<Result<_>>()?,
            offsets: Wire::get(input)?,
            bolt: Wire::get(input)?,
            recordings: Wire::get(input)?,
            propeller: Wire::get(input)?,
            source: Wire::get(input)?,
            exact_emphasis: Wire::get(input)?,
            sampled_emphasis: Wire::get(input)?,
        })
    }
}

/// Offsets and edges are differences, which are small and repeat, so they take one byte and compress well.
impl Wire for FunctionProfile {
    fn put(&self, out: &mut Vec<u8>) {
        self.identity.put(out);
        ((self.build, self.sampled), self.entries).put(out);
        self.blocks.len().put(out);
        let mut offset = 0;
        for block in &self.blocks {
            put_difference(block.offset, std::mem::replace(&mut offset, block.offset), out);
            block.instructions.put(out);
            out.extend(block.hash.bits().to_le_bytes());
            block.count.put(out);
        }
        self.edges.len().put(out);
        let mut from = 0;
        for edge in &self.edges {
            put_difference(edge.from, std::mem::replace(&mut from, edge.from), out);
            put_difference(edge.to, edge.from, out);
            edge.count.put(out);
        }
        self.calls.put(out);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        let (identity, ((build, sampled), entries)) = Wire::get(input)?;
        let mut offset = 0;
        let blocks = get_list(input, |input| {
            offset = get_difference(offset, input)?;
            let instructions = Wire::get(input)?;
            let hash = BlockHash::from_bits(input.u64()?);
            Ok(BlockProfile { offset, instructions, hash, count: input.varint()? })
        })?;
        let mut from = 0;
        let edges = get_list(input, |input| {
            from = get_difference(from, input)?;
            Ok(EdgeProfile { from, to: get_difference(from, input)?, count: input.varint()? })
        })?;
        Ok(FunctionProfile { identity, build, sampled, entries, blocks, edges, calls: Wire::get(input)? })
    }
}

/// Writes `value - base` with its sign in the lowest bit.
fn put_difference(value: u32, base: u32, out: &mut Vec<u8>) {
    let difference = value.wrapping_sub(base) as i32;
    (((difference << 1) ^ (difference >> 31)) as u32).put(out);
}

#[inline]
fn get_difference(base: u32, input: &mut Cursor) -> Result<u32> {
    let folded = u32::get(input)?;
    Ok(base.wrapping_add((folded >> 1) ^ (folded & 1).wrapping_neg()))
}

impl Wire for SourceBody {
    fn put(&self, out: &mut Vec<u8>) {
        self.total.put(out);
        self.counts.put(out);
        self.targets.put(out);
        self.inlined.put(out);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        get_body(input, 0)
    }
}

fn get_body(input: &mut Cursor, depth: usize) -> Result<SourceBody> {
    ensure!(depth <= SourceBody::MAX_DEPTH, "calls are inlined more than {} deep", SourceBody::MAX_DEPTH);
    let (total, (counts, targets)) = Wire::get(input)?;
    let inlined = get_list(input, |input| Ok((Wire::get(input)?, get_body(input, depth + 1)?)))?;
    Ok(SourceBody { total, counts, targets, inlined: inlined.into_iter().collect() })
}

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        Ok(input.u8()? != 0)
    }
}

impl Wire for Collection {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        match input.u8()? {
            0 => Ok(Collection::Counters),
            1 => Ok(Collection::BranchStacks),
            2 => Ok(Collection::Samples),
            other => bail!("{other} is not a kind of collection"),
        }
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        Ok(str::from_utf8(get_bytes(input)?)?.to_owned())
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        Ok((A::get(input)?, B::get(input)?))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        get_list(input, T::get)
    }
}

impl<K: Wire + Ord, V: Wire> Wire for BTreeMap<K, V> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }

    fn get(input: &mut Cursor) -> Result<Self> {
        Ok(Vec::<(K, V)>::get(input)?.into_iter().collect())
    }
}

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    bytes.len().put(out);
    out.extend(bytes);
}

fn get_bytes<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8]> {
    let length = input.varint()?;
    input.bytes(length)
}

fn get_list<'a, T>(input: &mut Cursor<'a>, mut get: impl FnMut(&mut Cursor<'a>) -> Result<T>) -> Result<Vec<T>> {
    let length = usize::get(input)?;
    // The length is only a claim until the items have been read.
    let mut list = Vec::with_capacity(length.min(input.0.len()).min(1 << 16));
    for _ in 0..length {
        list.push(get(input)?);
    }
    Ok(list)
}
