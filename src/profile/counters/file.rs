//! The records of a counter file: making them, reading them, and appending one while programs count.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::{arena, solve};
use crate::elf::MappedFile;
use crate::profile::{Extension, Profile, Sum, native, wire};

/// The last byte is the version of the format that the record has been the same since.
pub const MAGIC: [u8; 8] = *b"RLYCNTR\x01";
/// A record of slots with this one is an arena.
pub const ARENA_MAGIC: [u8; 8] = *b"RLYCNTR\x02";

/// Four little-endian words: the magic number, the tag, the length of the record with its padding, and the length
/// of its content.
pub const RECORD_HEADER_SIZE: u64 = 32;

/// The records that relayout itself writes are padded to this size, so that any machine can map those that follow.
const LARGEST_PAGE: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    Guest = 0,
    Map = 1,
    Slot = 2,
    Sum = 3,
}

impl RecordKind {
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
    let mut record = record_header(RecordKind::Guest.tag(xxh3_64(path)), path.len() as u64, LARGEST_PAGE);
    record.extend(path);
    record.resize(record.len().next_multiple_of(LARGEST_PAGE as usize), 0);
    record
}

pub fn is_counter_file(data: &[u8]) -> bool {
    data.starts_with(&MAGIC[..7])
}

struct CounterRecord<'a> {
    tag: u64,
    /// With the padding.
    len: u64,
    /// With the header, since a slot's offsets count from there.
    bytes: &'a [u8],
}

impl<'a> CounterRecord<'a> {
    fn content(&self) -> &'a [u8] {
        &self.bytes[RECORD_HEADER_SIZE as usize..]
    }

    fn is(&self, kind: RecordKind) -> bool {
        self.tag & 3 == kind as u64
    }

    fn is_arena(&self) -> bool {
        self.bytes.starts_with(&ARENA_MAGIC)
    }

    fn slots(&self) -> Result<Vec<&'a [u8]>> {
        if self.is_arena() { arena::used_slots(self.bytes) } else { Ok(vec![self.bytes]) }
    }
}

fn records(mut data: &[u8]) -> Result<Vec<CounterRecord<'_>>> {
    let mut found = Vec::new();
    // A header is written last, so zeros are a record that a killed process left unfinished.
    while data.iter().take(8).any(|&byte| byte != 0) {
        ensure!(is_counter_file(data), "the counters are damaged");
        let header = data.first_chunk::<32>().context("the counters are truncated")?.as_chunks::<8>().0;
        ensure!([MAGIC, ARENA_MAGIC].contains(&header[0]), "the counters come from a later release of relayout");
        let [tag, len, content_len] = [1, 2, 3].map(|word| u64::from_le_bytes(header[word]));
        let used = content_len
            .checked_add(RECORD_HEADER_SIZE)
            .filter(|&used| used <= len)
            .context("the counters are damaged")?;
        let record =
            CounterRecord { tag, len, bytes: data.get(..used as usize).context("the counters are truncated")? };
        let is_intact = record.is(RecordKind::Slot) || (xxh3_64(record.content()) ^ tag) < 4;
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
    let guest = records(data)?.into_iter().find(|record| record.is(RecordKind::Guest));
    Ok(guest.map(|record| Path::new(OsStr::from_bytes(record.content()))))
}

/// The counts of each instrumented binary that has run, with those of guests, and the sums.
pub fn parse<X: Extension>(data: &[u8]) -> Result<Profile<X>> {
    let guests = guest_path(data)?.into_iter().flat_map(guest_files).map(|path| MappedFile::open(&path));
    let guests: Vec<_> = guests.collect::<Result<_>>()?;
    let (mut all, mut profile) = (records(data)?, Profile::default());
    for sum in all.iter().filter(|record| record.is(RecordKind::Sum)) {
        profile.absorb(&mut native::parse(sum.content())?);
    }
    for guest in &guests {
        all.extend(records(guest)?);
    }
    for arena in all.iter().filter(|record| record.is(RecordKind::Slot) && record.is_arena()) {
        profile.losses.extend(arena::losses(arena.bytes)?);
    }
    let mut maps: Vec<_> = all.iter().filter(|record| record.is(RecordKind::Map)).collect();
    maps.sort_by_key(|map| map.tag);
    maps.dedup_by_key(|map| map.tag);
    for map in maps {
        let slots = all.iter().filter(|slot| slot.tag == RecordKind::Slot.tag(map.tag));
        let slots = slots.map(CounterRecord::slots).collect::<Result<Vec<_>>>()?.concat();
        if !slots.is_empty() {
            let functions = solve::functions(map.content(), &slots).map_err(wire::in_plain_words);
            profile.functions.absorb(&mut functions.context("the counters are damaged")?);
        }
    }
    Ok(profile)
}

/// Whether instrumented programs would count into the file at `path`.
pub fn is_live(path: &Path) -> bool {
    let mut start = [0; 8];
    let read = |mut file: File| file.read_exact(&mut start);
    path.is_file() && File::open(path).and_then(read).is_ok() && is_counter_file(&start)
}

/// Appends a native profile, in the way that an instrumented program appends its records.
pub fn add_sum(path: &Path, content: &[u8]) -> Result<()> {
    let append = || {
        let file = OpenOptions::new().write(true).open(path)?;
        lock_first_byte(&file)?;
        let end = records(&MappedFile::open(path)?)?.iter().map(|record| record.len).sum::<u64>();
        let header = record_header(RecordKind::Sum.tag(xxh3_64(content)), content.len() as u64, LARGEST_PAGE);
        let write = || {
            file.write_all_at(content, end + RECORD_HEADER_SIZE)?;
            file.set_len(end + (RECORD_HEADER_SIZE + content.len() as u64).next_multiple_of(LARGEST_PAGE))?;
            file.write_all_at(&header, end)
        };
        anyhow::Ok(write().inspect_err(|_| drop(file.set_len(end)))?)
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

/// The lock ends when the file is closed.
fn lock_first_byte(file: &File) -> io::Result<()> {
    let lock =
        libc::flock { l_type: libc::F_WRLCK as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the pointer is to a live value.
    let failed = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &lock) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
