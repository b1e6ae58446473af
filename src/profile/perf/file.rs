//! The perf.data container, written to a file or through a pipe, compressed or not.
//!
//! Records stay where they are in the mapped file; only a list of them is built, and sorted by time, because perf
//! writes one processor's buffer after another's.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::record::{COMM, EventFormat, FORK, MMAP, MMAP2, PerfRecord, SAMPLE};
use crate::address::{Bytes, bytes};
use crate::profile::text;

const MAGIC: &[u8] = b"PERFILE2";
const PIPE_HEADER_SIZE: u64 = 16;
const FEATURE_BUILD_ID: u32 = 2;
const FEATURE_FOLDER: u32 = 24;
const FEATURES_OFFSET: usize = 72;
/// The most that compressed records may expand to.
const MAX_DECOMPRESSED: u64 = 16 << 30;

// perf's own records, numbered above the kernel's.
const HEADER_ATTR: u32 = 64;
const HEADER_TRACING_DATA: u32 = 66;
const HEADER_BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

pub fn recognises(data: &[u8]) -> bool {
    data.starts_with(MAGIC)
}

/// Whether this is the file `data` of a folder, whose other records lie in `data.0`, `data.1` and so on.
pub fn has_shards(data: &[u8]) -> bool {
    let word = |offset: usize| Some(u64::from_le_bytes(*data.get(offset..)?.first_chunk()?));
    recognises(data)
        && word(MAGIC.len()) != Some(PIPE_HEADER_SIZE)
        && word(FEATURES_OFFSET).is_some_and(|features| features & 1 << FEATURE_FOLDER != 0)
}

#[derive(Default)]
pub(super) struct PerfFile<'a> {
    /// One for each recorded event.
    pub formats: Vec<EventFormat>,
    /// By path.
    pub build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    /// The kernel's records, oldest first.
    pub records: Vec<PerfRecord<'a>>,
    format_by_id: FxHashMap<u64, u32>,
    compressed: Vec<u8>,
}

impl<'a> PerfFile<'a> {
    pub fn parse(data: &'a [u8], shards: &[&'a [u8]], decompressed: &'a mut Vec<u8>) -> Result<Self> {
        let mut file = PerfFile::default();
        let mut header = bytes(&data[MAGIC.len()..]);
        let records = if header.read_u64()? == PIPE_HEADER_SIZE { header } else { file.read_header(header, data)? };
        for records in [records].into_iter().chain(shards.iter().map(|shard| bytes(shard))) {
            file.read_records(records)?;
            // Each file has a stream of its own.
            decompress(&std::mem::take(&mut file.compressed), decompressed)?;
        }
        file.read_records(bytes(decompressed))?;
        file.sort_records()?;
        Ok(file)
    }

    /// Reads the events and build ids, and returns the records.
    fn read_header(&mut self, mut header: Bytes<'a>, data: &'a [u8]) -> Result<Bytes<'a>> {
        let attribute_size = header.read_u64()? as usize;
        let (mut attributes, _) = section(&mut header, data)?;
        while !attributes.is_empty() {
            let attribute = attributes.split(attribute_size.checked_sub(16).context("an event has no size")?)?;
            self.add_event(&attribute, section(&mut attributes, data)?.0)?;
        }
        let (records, mut features) = section(&mut header, data)?;
        ensure!(
            !records.is_empty() || has_shards(data),
            "the recording is unfinished: perf was killed before it could close the file"
        );
        let _event_types = header.split(16)?;
        let present = header.read_u64()?;
        if present & 1 << FEATURE_BUILD_ID != 0 {
            features.skip(16 * (present & ((1 << FEATURE_BUILD_ID) - 1)).count_ones() as usize)?;
            let (mut build_ids, _) = section(&mut features, data)?;
            while !build_ids.is_empty() {
                self.add_build_id(PerfRecord::read(&mut build_ids)?)?;
            }
        }
        Ok(records)
    }

    fn add_event(&mut self, attribute: &[u8], mut ids: Bytes) -> Result<()> {
        while !ids.is_empty() {
            self.format_by_id.insert(ids.read_u64()?, self.formats.len() as u32);
        }
        self.formats.push(EventFormat::parse(attribute)?);
        Ok(())
    }

    fn add_build_id(&mut self, PerfRecord { flags, mut body, .. }: PerfRecord<'a>) -> Result<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let (_process, id) = (body.read_u32()?, body.split(24)?.slice());
        let size = if flags & HAS_SIZE != 0 { id[20].min(20) } else { 20 };
        self.build_ids.insert(text::until_nul(body.slice()), &id[..size.into()]);
        Ok(())
    }

    fn read_records(&mut self, mut data: Bytes<'a>) -> Result<()> {
        while !data.is_empty() {
            let record = PerfRecord::read(&mut data)?;
            let mut body = record.body;
            match record.kind {
                HEADER_ATTR => {
                    let size = body.clone().read_u64()? >> 32;
                    self.add_event(&body.split(size as usize)?, body)?;
                }
                HEADER_BUILD_ID => self.add_build_id(record)?,
                // These two are followed by data that their own size does not include.
                HEADER_TRACING_DATA => data.skip(body.read_u32()? as usize)?,
                AUXTRACE => data.skip(body.read_u64()? as usize)?,
                COMPRESSED => self.compressed.extend(body.slice()),
                COMPRESSED2 => {
                    let size = body.read_u64()?;
                    self.compressed.extend(body.split(size as usize)?.slice());
                }
                MMAP | COMM | FORK | SAMPLE | MMAP2 => self.records.push(record),
                _ => {}
            }
        }
        Ok(())
    }

    fn sort_records(&mut self) -> Result<()> {
        let first = self.formats.first().context("the recording describes no event")?;
        for record in &mut self.records {
            // perf makes sure that every event has its id in the same place.
            if self.formats.len() > 1 {
                record.format = first.id(record).and_then(|id| self.format_by_id.get(&id).copied()).unwrap_or(0);
            }
            record.time = self.formats[record.format as usize].time(record).unwrap_or(0);
        }
        self.records.sort_by_key(|record| record.time);
        Ok(())
    }
}

/// The part of the file that an offset and a size at `table` describe, and what follows it.
fn section<'a>(table: &mut Bytes, data: &'a [u8]) -> Result<(Bytes<'a>, Bytes<'a>)> {
    let mut rest = bytes(data);
    rest.skip(table.read_u64()? as usize)?;
    Ok((rest.split(table.read_u64()? as usize)?, rest))
}

fn decompress(stream: &[u8], out: &mut Vec<u8>) -> Result<()> {
    match zstd::Decoder::with_buffer(stream)?.take(MAX_DECOMPRESSED - out.len() as u64).read_to_end(out) {
        // perf flushes its stream but never ends it.
        Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => Err(error).context("cannot decompress")?,
        _ => ensure!((out.len() as u64) < MAX_DECOMPRESSED, "the records take over {} GiB", MAX_DECOMPRESSED >> 30),
    }
    Ok(())
}
