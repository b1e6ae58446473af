//! The perf.data container, written to a file or through a pipe, compressed or not.
//!
//! Records stay where they are in the mapped file; only a list of them is built, and sorted by time, because perf
//! writes one processor's buffer after another's.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use super::record::{Layout, Record};
use crate::profile::cursor::Cursor;

const PIPE_HEADER_SIZE: u64 = 16;
const FEATURE_BUILD_ID: u32 = 2;
/// The most that compressed records may expand to.
const MAX_DECOMPRESSED: u64 = 16 << 30;

// perf's own records, numbered above the kernel's.
const HEADER_ATTR: u32 = 64;
const HEADER_TRACING_DATA: u32 = 66;
const HEADER_BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

#[derive(Default)]
pub(super) struct PerfFile<'a> {
    /// One for each recorded event.
    pub layouts: Vec<Layout>,
    /// By path.
    pub build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    /// The kernel's records, oldest first.
    pub records: Vec<Record<'a>>,
    layout_by_id: FxHashMap<u64, u32>,
    compressed: Vec<u8>,
}

impl<'a> PerfFile<'a> {
    pub fn parse(bytes: &'a [u8], decompressed: &'a mut Vec<u8>) -> Result<Self> {
        let mut file = PerfFile::default();
        let mut header = Cursor(&bytes[super::MAGIC.len()..]);
        let data = if header.u64()? == PIPE_HEADER_SIZE { header } else { file.read_header(header, bytes)? };
        file.read_records(data)?;
        if !file.compressed.is_empty() {
            decompress(&std::mem::take(&mut file.compressed), decompressed)?;
            file.read_records(Cursor(decompressed))?;
        }
        file.sort_records()?;
        Ok(file)
    }

    /// Reads the events and build ids, and returns the records.
    fn read_header(&mut self, mut header: Cursor<'a>, bytes: &'a [u8]) -> Result<Cursor<'a>> {
        let attribute_size = header.u64()?;
        let mut attributes = section(&mut header, bytes)?;
        while !attributes.is_empty() {
            let attribute = attributes.bytes(attribute_size.checked_sub(16).context("an event has no size")?)?;
            self.add_event(attribute, section(&mut attributes, bytes)?)?;
        }
        let (data_offset, data_size) = (header.u64()?, header.u64()?);
        ensure!(data_size > 0, "the recording is unfinished: perf was killed before it could close the file");
        let mut rest = Cursor(bytes);
        rest.bytes(data_offset)?;
        let data = Cursor(rest.bytes(data_size)?);

        let _event_types = header.bytes(16)?;
        let features = header.u64()?;
        if features & 1 << FEATURE_BUILD_ID != 0 {
            let earlier_features = (features & ((1 << FEATURE_BUILD_ID) - 1)).count_ones();
            rest.bytes(16 * u64::from(earlier_features))?;
            let mut build_ids = section(&mut rest, bytes)?;
            while !build_ids.is_empty() {
                self.add_build_id(&Record::read(&mut build_ids)?)?;
            }
        }
        Ok(data)
    }

    fn add_event(&mut self, attribute: &[u8], mut ids: Cursor) -> Result<()> {
        while !ids.is_empty() {
            self.layout_by_id.insert(ids.u64()?, self.layouts.len() as u32);
        }
        self.layouts.push(Layout::parse(attribute)?);
        Ok(())
    }

    fn add_build_id(&mut self, record: &Record<'a>) -> Result<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let mut body = Cursor(record.body);
        let (_process, id) = (body.u32()?, body.bytes(24)?);
        let size = if record.flags & HAS_SIZE != 0 { id[20].min(20) } else { 20 };
        self.build_ids.insert(body.c_string(), &id[..size.into()]);
        Ok(())
    }

    fn read_records(&mut self, mut data: Cursor<'a>) -> Result<()> {
        while !data.is_empty() {
            let record = Record::read(&mut data)?;
            let mut body = Cursor(record.body);
            match record.kind {
                HEADER_ATTR => {
                    let size = Cursor(record.body.get(4..).unwrap_or_default()).u32()?;
                    self.add_event(body.bytes(size.into())?, body)?;
                }
                HEADER_BUILD_ID => self.add_build_id(&record)?,
                // These two are followed by data that their own size does not include.
                HEADER_TRACING_DATA => drop(data.bytes(body.u32()?.into())?),
                AUXTRACE => drop(data.bytes(body.u64()?)?),
                COMPRESSED => self.compressed.extend(record.body),
                COMPRESSED2 => {
                    let size = body.u64()?;
                    self.compressed.extend(body.bytes(size)?);
                }
                _ if record.is_of_interest() => self.records.push(record),
                _ => {}
            }
        }
        Ok(())
    }

    fn sort_records(&mut self) -> Result<()> {
        let first = self.layouts.first().context("the recording describes no event")?;
        for record in &mut self.records {
            // perf makes sure that every event has its id in the same place.
            if self.layouts.len() > 1 {
                record.layout = first.id(record).and_then(|id| self.layout_by_id.get(&id).copied()).unwrap_or(0);
            }
            record.time = self.layouts[record.layout as usize].time(record).unwrap_or(0);
        }
        self.records.sort_by_key(|record| record.time);
        Ok(())
    }
}

/// The part of the file that an offset and a size at `table` describe.
fn section<'a>(table: &mut Cursor, bytes: &'a [u8]) -> Result<Cursor<'a>> {
    let mut file = Cursor(bytes);
    file.bytes(table.u64()?)?;
    file.bytes(table.u64()?).map(Cursor)
}

fn decompress(stream: &[u8], out: &mut Vec<u8>) -> Result<()> {
    match zstd::Decoder::with_buffer(stream)?.take(MAX_DECOMPRESSED).read_to_end(out) {
        // perf flushes its stream but never ends it.
        Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => Err(error).context("cannot decompress"),
        _ => {
            ensure!((out.len() as u64) < MAX_DECOMPRESSED, "the records take over {} GiB", MAX_DECOMPRESSED >> 30);
            Ok(())
        }
    }
}
