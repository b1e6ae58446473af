//! relayout's own format, which holds every part of a [`Profile`]. `docs/profile-format.md` specifies it.
//!
//! A header with a version and a checksum is followed by one zstd frame. A file of any version stays readable for
//! good: a change to the encoding takes a new version number, and `testbins/profiles` keeps a file of each.

use std::io::{Read, Write};
use std::mem::replace;

use anyhow::{Context, Result, ensure};
use gimli::Reader;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::model::*;
use super::wire::{self, Wire, get_list, put_list, stored_as_number, stored_by_field};
use crate::address::{Bytes, bytes};
use crate::program::{BlockHash, BlockId};

/// Starts with a byte that is not text, so that no text format can be taken for it.
const MAGIC: &[u8] = b"\x89RLYPROF";
const VERSION: u32 = 1;
/// The most that the frame may expand to. A profile of a large compiler is about 20 MB.
const MAX_CONTENT: u64 = 4 << 30;

pub fn recognises(data: &[u8]) -> bool {
    data.starts_with(MAGIC)
}

pub fn write(profile: &Profile<impl Extension>, out: &mut impl Write) -> Result<()> {
    let content = encode(profile);
    ensure!(content.len() as u64 <= MAX_CONTENT, "the profile is larger than {} GiB", MAX_CONTENT >> 30);
    let mut checked = (content.len() as u64).to_le_bytes().to_vec();
    checked.extend(zstd::bulk::compress(&content, 1)?);
    for part in [MAGIC, &VERSION.to_le_bytes(), &xxh3_64(&checked).to_le_bytes(), &checked] {
        out.write_all(part)?;
    }
    Ok(())
}

pub fn parse<X: Extension>(data: &[u8]) -> Result<Profile<X>> {
    let mut input = bytes(data);
    input.skip(MAGIC.len())?;
    let version = input.read_u32()?;
    ensure!(version == VERSION, "profile format {version} needs a newer relayout; this one reads format {VERSION}");
    ensure!(input.read_u64()? == xxh3_64(&input), "the checksum is wrong: the file is damaged or cut short");
    let length = input.read_u64()?;
    ensure!(length <= MAX_CONTENT, "the profile is larger than {} GiB", MAX_CONTENT >> 30);

    let mut content = Vec::with_capacity((length as usize).min(input.len().saturating_mul(16)));
    zstd::Decoder::with_buffer(input.slice())?.take(length).read_to_end(&mut content).context("cannot decompress")?;
    decode(&mut bytes(&content))
}

fn encode(profile: &Profile<impl Extension>) -> Vec<u8> {
    let mut content = Vec::new();
    // Each function has its length before it, so that threads can share the work.
    let functions: Vec<Vec<u8>> = profile.functions.raw.par_iter().map(encode_function).collect();
    put_list(functions, &mut content, |function, out| wire::put_bytes(&function, out));
    profile.extension.put(&mut content);
    profile.recordings.put(&mut content);
    profile.propeller.put(&mut content);
    profile.source.put(&mut content);
    (profile.exact_inputs, profile.sampled_inputs).put(&mut content);
    content
}

fn decode<X: Extension>(input: &mut Bytes) -> Result<Profile<X>> {
    let functions = get_list(input, wire::get_bytes)?.into_par_iter().map(|mut bytes| decode_function(&mut bytes));
    let functions = wire::checked_records(functions.collect::<Result<_>>()?)?;
    let (extension, (recordings, (propeller, source))) = Wire::get(input)?;
    let (exact_inputs, sampled_inputs) = Wire::get(input)?;
    ensure!(input.is_empty(), "the profile is malformed");
    Ok(Profile {
        functions,
        extension,
        recordings,
        propeller,
        source,
        exact_inputs,
        sampled_inputs,
        losses: Default::default(),
    })
}

stored_by_field! {
    Identity { name, file, hash, address }
    CallProfile { block, offset, callee, count }
    Recording { path, build_id, file_offsets, samples, branches, runs }
    PropellerFunction { names, module, hashes, blocks, edges, plans }
    PropellerPlan { clusters, clone_paths, prefetch_targets }
    PropellerId { base, clone }
    SourceFunction { name, file, entries, body }
    SourceLine { line, discriminator }
    InputWeights { files, weight }
}

stored_as_number! {
    Position: |position| position.0, |number| Some(Position(number));
    Accuracy: |accuracy| accuracy as u64, |number| [Accuracy::Exact, Accuracy::Sampled].get(number as usize).copied();
}

/// Offsets and edges are differences, which are small and repeat, so they take one byte and compress well.
fn encode_function(function: &FunctionProfile) -> Vec<u8> {
    let mut out = Vec::new();
    function.identity.put(&mut out);
    ((function.build, function.accuracy), function.entries).put(&mut out);
    let (mut offset, mut from) = (0, 0);
    put_list(&function.blocks, &mut out, |block, out| {
        (difference(block.offset, replace(&mut offset, block.offset)), block.instructions).put(out);
        out.extend(block.hash.bits().to_le_bytes());
        block.count.put(out);
    });
    put_list(&function.edges, &mut out, |edge, out| {
        let (source, target) = (edge.from.index() as u32, edge.to.index() as u32);
        ((difference(source, replace(&mut from, source)), difference(target, source)), edge.count).put(out);
    });
    function.calls.put(&mut out);
    out
}

fn decode_function(input: &mut Bytes) -> Result<FunctionProfile> {
    let (identity, ((build, accuracy), entries)) = Wire::get(input)?;
    let (mut offset, mut from) = (0, 0);
    let blocks = get_list(input, |input| {
        offset = add_difference(offset, Wire::get(input)?);
        let (instructions, hash) = (Wire::get(input)?, BlockHash::from_bits(input.read_u64()?));
        Ok(BlockProfile { offset, instructions, hash, count: Wire::get(input)? })
    })?;
    let block = |index: usize| (index < blocks.len()).then(|| BlockId::new(index)).context("the profile is malformed");
    let edges = get_list(input, |input| {
        from = add_difference(from, Wire::get(input)?);
        let to = add_difference(from, Wire::get(input)?);
        Ok(EdgeProfile { from: block(from as usize)?, to: block(to as usize)?, count: Wire::get(input)? })
    })?;
    let calls = Vec::<CallProfile>::get(input)?;
    calls.iter().try_for_each(|call| block(call.block.index()).map(drop))?;
    Ok(FunctionProfile { identity, build, accuracy, entries, blocks: blocks.into(), edges, calls })
}

/// `value - base`, with its sign in the lowest bit.
fn difference(value: u32, base: u32) -> u32 {
    let difference = value.wrapping_sub(base) as i32;
    ((difference << 1) ^ (difference >> 31)) as u32
}

fn add_difference(base: u32, difference: u32) -> u32 {
    base.wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg())
}

impl Wire for SourceBody {
    fn put(&self, out: &mut Vec<u8>) {
        self.total.put(out);
        self.counts.put(out);
        self.targets.put(out);
        self.inlined.put(out);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        get_body(input, 0)
    }
}

fn get_body(input: &mut Bytes, depth: usize) -> Result<SourceBody> {
    ensure!(depth <= SourceBody::MAX_DEPTH, "calls are inlined more than {} deep", SourceBody::MAX_DEPTH);
    let (total, (counts, targets)) = Wire::get(input)?;
    let inlined = get_list(input, |input| Ok((Wire::get(input)?, get_body(input, depth + 1)?)))?;
    Ok(SourceBody { total, counts, targets, inlined: inlined.into_iter().collect() })
}
