//! The file that instrumented programs count into.
//!
//! It is a row of records that running programs append to, each a multiple of the page size long:
//!
//! - A *map* describes one instrumented binary: its functions, blocks and edges, and which edges have counters.
//! - A *slot* is a set of counters for that binary. A process maps a slot that no other is using and adds to it, so
//!   counts are exact, outlive any kind of exit, and take room only for as many processes as run at once.
//! - A *guest* record says where processes count that may not open this file: each user in a file of this kind.
//! - A *sum* holds a native profile that has been merged into the file.

mod live;
mod map;
mod solve;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

pub use live::{add_sum, is_live};
pub use map::{Arc, CallPlan, FunctionMap, IndexEntry, LabelPlan, MapHeader, SitePlan, encode_map};

use super::Profile;
use crate::elf::MappedFile;

/// The last byte is the format's version.
pub const MAGIC: [u8; 8] = *b"RLYCNTR\x01";

/// Four little-endian words: the magic number, the tag, the length of the record with its padding, and the length
/// of its content.
pub const RECORD_HEADER_SIZE: u64 = 32;

/// The records that relayout itself writes are padded to this size, so that any machine can map those that follow.
const LARGEST_PAGE: u64 = 1 << 16;

/// Where the table of indirect transfers starts in a slot. The edge counters follow it.
pub const PAIRS_OFFSET: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Guest = 0,
    Map = 1,
    Slot = 2,
    Sum = 3,
}

impl Kind {
    /// The kind is in the low two bits. The others are a checksum of the map, or of the record's content.
    pub fn tag(self, checksum: u64) -> u64 {
        checksum & !3 | self as u64
    }
}

pub fn record_header(tag: u64, content_len: u64, page_size: u64) -> Vec<u8> {
    let len = (RECORD_HEADER_SIZE + content_len).next_multiple_of(page_size);
    [u64::from_le_bytes(MAGIC), tag, len, content_len].map(u64::to_le_bytes).concat()
}

pub fn guest_record(path: &Path) -> Vec<u8> {
    let path = path.as_os_str().as_bytes();
    let mut record = record_header(Kind::Guest.tag(xxh3_64(path)), path.len() as u64, LARGEST_PAGE);
    record.extend(path);
    record.resize(record.len().next_multiple_of(LARGEST_PAGE as usize), 0);
    record
}

pub fn is_counter_file(data: &[u8]) -> bool {
    data.starts_with(&MAGIC[..7])
}

struct Record<'a> {
    tag: u64,
    /// With the padding.
    len: u64,
    /// With the header, since a slot's offsets count from there.
    bytes: &'a [u8],
}

impl<'a> Record<'a> {
    fn content(&self) -> &'a [u8] {
        &self.bytes[RECORD_HEADER_SIZE as usize..]
    }

    fn is(&self, kind: Kind) -> bool {
        self.tag & 3 == kind as u64
    }
}

fn records(mut data: &[u8]) -> Result<Vec<Record<'_>>> {
    let mut found = Vec::new();
    // A header is written last, so zeros are a record that a killed process left unfinished.
    while data.iter().take(8).any(|&byte| byte != 0) {
        ensure!(is_counter_file(data), "the counters are damaged");
        let header = data.first_chunk::<32>().context("the counters are truncated")?.as_chunks::<8>().0;
        ensure!(header[0] == MAGIC, "the counters come from a later release of relayout");
        let [tag, len, content_len] = [1, 2, 3].map(|word| u64::from_le_bytes(header[word]));
        let used = content_len
            .checked_add(RECORD_HEADER_SIZE)
            .filter(|&used| used <= len)
            .context("the counters are damaged")?;
        let record = Record { tag, len, bytes: data.get(..used as usize).context("the counters are truncated")? };
        let is_intact = record.is(Kind::Slot) || (xxh3_64(record.content()) ^ tag) < 4;
        ensure!(is_intact, "the counters are damaged: a checksum is wrong");
        found.push(record);
        data = data.get(len as usize..).unwrap_or_default();
    }
    Ok(found)
}

/// The folder with a file for each user, for the path of a guest record.
pub fn guest_folder(path: &Path) -> PathBuf {
    path.with_added_extension("users")
}

/// The guests' files. Programs that the first release instrumented share one at the path itself.
fn guest_files(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(guest_folder(path)).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file())).map(|entry| entry.path());
    files.chain(path.is_file().then(|| path.to_owned()))
}

/// The path in the guest record.
pub fn guest_path(data: &[u8]) -> Result<Option<&Path>> {
    let guest = records(data)?.into_iter().find(|record| record.is(Kind::Guest));
    Ok(guest.map(|record| Path::new(OsStr::from_bytes(record.content()))))
}

/// One profile for each instrumented binary that has run, with the counts of guests, and one for each sum.
pub fn read(data: &[u8]) -> Result<Vec<Profile>> {
    let guests = guest_path(data)?.into_iter().flat_map(guest_files).map(|path| MappedFile::open(&path));
    let guests: Vec<_> = guests.collect::<Result<_>>()?;
    let mut all = records(data)?;
    let sums = all.iter().filter(|record| record.is(Kind::Sum)).map(|sum| super::native::parse(sum.content()));
    let mut profiles: Vec<_> = sums.collect::<Result<_>>()?;
    for guest in &guests {
        all.extend(records(guest)?);
    }
    let mut maps: Vec<_> = all.iter().filter(|record| record.is(Kind::Map)).collect();
    maps.sort_by_key(|map| map.tag);
    maps.dedup_by_key(|map| map.tag);
    for map in maps {
        let slots: Vec<_> =
            all.iter().filter(|slot| slot.tag == Kind::Slot.tag(map.tag)).map(|slot| slot.bytes).collect();
        if !slots.is_empty() {
            profiles.push(solve::profile(map.content(), &slots).context("the counters are damaged")?);
        }
    }
    Ok(profiles)
}
