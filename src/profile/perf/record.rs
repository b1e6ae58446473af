//! The kernel's records, as `linux/perf_event.h` lays them out. Which fields a sample has depends on its event.

use anyhow::{Context, Result};

use crate::profile::cursor::Cursor;

const MMAP: u32 = 1;
const COMM: u32 = 3;
const FORK: u32 = 7;
const SAMPLE: u32 = 9;
const MMAP2: u32 = 10;

// Flags of a record; the meaning of bit 13 depends on its kind.
const MMAP_IS_DATA: u16 = 1 << 13;
const COMM_IS_EXEC: u16 = 1 << 13;
const FORK_IS_SYNTHETIC: u16 = 1 << 13;
const MMAP_HAS_BUILD_ID: u16 = 1 << 14;

// Fields of a sample.
const IP: u64 = 1 << 0;
const TID: u64 = 1 << 1;
const TIME: u64 = 1 << 2;
const ADDR: u64 = 1 << 3;
const READ: u64 = 1 << 4;
const CALLCHAIN: u64 = 1 << 5;
const ID: u64 = 1 << 6;
const CPU: u64 = 1 << 7;
const PERIOD: u64 = 1 << 8;
const STREAM_ID: u64 = 1 << 9;
const RAW: u64 = 1 << 10;
const BRANCH_STACK: u64 = 1 << 11;
const IDENTIFIER: u64 = 1 << 16;

const BRANCH_CALL_STACK: u64 = 1 << 11;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_SIZE: usize = 24;

pub(super) struct Record<'a> {
    pub kind: u32,
    pub flags: u16,
    pub body: &'a [u8],
    pub time: u64,
    /// An index into the file's layouts.
    pub layout: u32,
}

pub(super) enum Event<'a> {
    /// Code of a file was mapped.
    Map {
        process: u32,
        mapping: Mapping,
        path: &'a [u8],
        build_id: Option<&'a [u8]>,
    },
    Fork {
        process: u32,
        parent: u32,
    },
    Exec {
        process: u32,
    },
    Sample(SampleRecord<'a>),
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
}

impl Mapping {
    pub fn offset_of(&self, address: u64) -> u64 {
        (address - self.start).wrapping_add(self.offset)
    }
}

pub(super) struct SampleRecord<'a> {
    pub process: u32,
    pub address: u64,
    pub branch_stack: &'a [u8],
}

impl SampleRecord<'_> {
    pub fn branches_newest_first(&self) -> impl Iterator<Item = (u64, u64)> {
        let (words, _) = self.branch_stack.as_chunks();
        words.chunks_exact(BRANCH_SIZE / 8).map(|entry| (u64::from_le_bytes(entry[0]), u64::from_le_bytes(entry[1])))
    }
}

impl<'a> Record<'a> {
    pub fn read(input: &mut Cursor<'a>) -> Result<Self> {
        let (kind, flags, size) = (input.u32()?, input.u16()?, input.u16()?);
        let body = input.bytes(size.checked_sub(8).context("a record is shorter than its header")?.into())?;
        Ok(Record { kind, flags, body, time: 0, layout: 0 })
    }

    pub fn is_of_interest(&self) -> bool {
        matches!(self.kind, MMAP | COMM | FORK | SAMPLE | MMAP2)
    }

    pub fn event(&self, layout: &Layout) -> Result<Event<'a>> {
        let mut body = Cursor(self.body);
        Ok(match self.kind {
            SAMPLE => Event::Sample(layout.sample(body)?),
            MMAP | MMAP2 if self.flags & MMAP_IS_DATA == 0 => self.mapping()?,
            COMM if self.flags & COMM_IS_EXEC != 0 => Event::Exec { process: body.u32()? },
            FORK if self.flags & FORK_IS_SYNTHETIC == 0 => Event::Fork { process: body.u32()?, parent: body.u32()? },
            _ => Event::Other,
        })
    }

    fn mapping(&self) -> Result<Event<'a>> {
        let mut body = Cursor(self.body);
        let (process, _thread) = (body.u32()?, body.u32()?);
        let (start, length, offset) = (body.u64()?, body.u64()?, body.u64()?);
        let mut build_id = None;
        if self.kind == MMAP2 {
            let (file, _protection_and_flags) = (body.bytes(24)?, body.u64()?);
            build_id = file[4..].get(..file[0].into()).filter(|_| self.flags & MMAP_HAS_BUILD_ID != 0);
        }
        let path = body.c_string();
        // Programs that copy their text onto huge pages map anonymous memory over it: the file's mapping stays true.
        if length == 0 || path.starts_with(b"[") || path.starts_with(b"//") || path.starts_with(b"/anon_hugepage") {
            return Ok(Event::Other);
        }
        Ok(Event::Map {
            process,
            mapping: Mapping { start, end: start.saturating_add(length), offset },
            path,
            build_id,
        })
    }
}

/// Which fields the records of one event have.
pub(super) struct Layout {
    fields: u64,
    read_format: u64,
    /// Records other than samples end in some of a sample's fields.
    has_trailer: bool,
    branch_options: u64,
}

impl Layout {
    pub fn parse(attribute: &[u8]) -> Result<Layout> {
        let field = |index| word(attribute, index).context("an event's description is cut short");
        let has_trailer = field(5)? & 1 << 18 != 0;
        Ok(Layout { fields: field(3)?, read_format: field(4)?, has_trailer, branch_options: field(9).unwrap_or(0) })
    }

    fn count(&self, fields: u64) -> usize {
        (self.fields & fields).count_ones() as usize
    }

    /// A one-word field, given the fields that come before it in a sample and after it in a trailer.
    fn find(&self, record: &Record, field: u64, before: u64, after: u64) -> Option<u64> {
        match record.kind {
            _ if self.fields & field == 0 => None,
            SAMPLE => word(record.body, self.count(before)),
            _ if self.has_trailer => word(record.body, (record.body.len() / 8).checked_sub(self.count(after) + 1)?),
            _ => None,
        }
    }

    pub fn id(&self, record: &Record) -> Option<u64> {
        self.find(record, IDENTIFIER, 0, 0).or_else(|| self.find(record, ID, IP | TID | TIME | ADDR, STREAM_ID | CPU))
    }

    pub fn time(&self, record: &Record) -> Option<u64> {
        self.find(record, TIME, IDENTIFIER | IP | TID, ID | STREAM_ID | CPU | IDENTIFIER)
    }

    fn sample<'a>(&self, mut body: Cursor<'a>) -> Result<SampleRecord<'a>> {
        let mut optional = |field| if self.fields & field != 0 { body.u64() } else { Ok(0) };
        let (_id, address, process) = (optional(IDENTIFIER)?, optional(IP)?, optional(TID)? as u32);
        // In call-stack mode the entries are open calls, with no straight runs between them.
        if self.fields & BRANCH_STACK == 0 || self.branch_options & BRANCH_CALL_STACK != 0 {
            return Ok(SampleRecord { process, address, branch_stack: &[] });
        }
        body.bytes(8 * self.count(TIME | ADDR | ID | STREAM_ID | CPU | PERIOD) as u64)?;
        if self.fields & READ != 0 {
            self.skip_counter_values(&mut body)?;
        }
        if self.fields & CALLCHAIN != 0 {
            let frames = body.u64()?;
            body.bytes(frames.saturating_mul(8))?;
        }
        if self.fields & RAW != 0 {
            let size = body.u32()?;
            body.bytes(size.into())?;
        }
        let branches = body.u64()?;
        if self.branch_options & BRANCH_HW_INDEX != 0 {
            body.u64()?;
        }
        Ok(SampleRecord { process, address, branch_stack: body.bytes(branches.saturating_mul(BRANCH_SIZE as u64))? })
    }

    fn skip_counter_values(&self, body: &mut Cursor) -> Result<()> {
        const TIMES: u64 = 0b11;
        const ID_AND_LOST: u64 = 0b10100;
        const GROUP: u64 = 0b1000;
        let count = |parts: u64| u64::from((self.read_format & parts).count_ones());
        let counters = if self.read_format & GROUP != 0 { body.u64()? } else { 1 };
        body.bytes(8 * count(TIMES))?;
        body.bytes(counters.saturating_mul(8 * (1 + count(ID_AND_LOST)))).map(drop)
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.as_chunks().0.get(index).copied().map(u64::from_le_bytes)
}
