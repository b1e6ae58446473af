//! relayout's own format, which holds every part of a [`Profile`]. `docs/profile-format.md` specifies it.
//!
//! A header with a version and a checksum is followed by one zstd frame. A file of any version stays readable for
//! good: a change to the encoding takes a new version number, and `testbins/profiles` keeps a file of each.

mod wire;

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::cursor::Cursor;
use super::{Profile, UNKNOWN_FUNCTION};
use wire::Wire;

/// Starts with a byte that is not text, so that no text format can be taken for it.
pub(super) const MAGIC: &[u8] = b"\x89RLYPROF";
const VERSION: u32 = 1;
/// The most that the frame may expand to. A profile of a large compiler is about 20 MB.
const MAX_CONTENT: u64 = 4 << 30;

pub(super) fn write(profile: &Profile, out: &mut impl Write) -> Result<()> {
    let mut content = Vec::new();
    profile.put(&mut content);
    ensure!(content.len() as u64 <= MAX_CONTENT, "the profile is larger than {} GiB", MAX_CONTENT >> 30);
    let mut checked = (content.len() as u64).to_le_bytes().to_vec();
    checked.extend(zstd::bulk::compress(&content, 1)?);
    for part in [MAGIC, &VERSION.to_le_bytes(), &xxh3_64(&checked).to_le_bytes(), &checked] {
        out.write_all(part)?;
    }
    Ok(())
}

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut input = Cursor(&bytes[MAGIC.len()..]);
    let version = input.u32()?;
    ensure!(version == VERSION, "profile format {version} needs a newer relayout; this one reads format {VERSION}");
    ensure!(input.u64()? == xxh3_64(input.0), "the checksum is wrong: the file is damaged or cut short");
    let length = input.u64()?;
    ensure!(length <= MAX_CONTENT, "the profile is larger than {} GiB", MAX_CONTENT >> 30);

    let mut content = Vec::with_capacity((length as usize).min(input.0.len().saturating_mul(16)));
    zstd::Decoder::with_buffer(input.0)?.take(length).read_to_end(&mut content).context("cannot decompress")?;
    let mut content = Cursor(&content);
    let profile = Profile::get(&mut content)?;
    ensure!(content.is_empty() && indices_are_valid(&profile), "the profile is malformed");
    Ok(profile)
}

fn indices_are_valid(profile: &Profile) -> bool {
    let is_function = |index: u32, count: usize| index == UNKNOWN_FUNCTION || (index as usize) < count;
    let graphs = profile.functions.iter().all(|function| {
        let is_block = |index: u32| (index as usize) < function.blocks.len();
        function.edges.iter().all(|edge| is_block(edge.from) && is_block(edge.to))
            && function
                .calls
                .iter()
                .all(|call| is_block(call.block) && is_function(call.callee, profile.functions.len()))
    });
    let offsets = profile.offsets.iter().all(|part| {
        part.symbols.iter().all(|symbol| {
            let branches = symbol.branches.iter().map(|branch| branch.symbol);
            branches.chain(symbol.loads.iter().map(|load| load.symbol)).all(|to| (to as usize) < part.symbols.len())
        })
    });
    let bolt = profile.bolt.iter().all(|part| {
        part.functions
            .iter()
            .flat_map(|function| &function.calls)
            .all(|call| is_function(call.callee, part.functions.len()))
    });
    graphs && offsets && bolt
}
