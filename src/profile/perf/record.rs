//! The kernel's records, as `linux/perf_event.h` lays them out. Which fields a sample has depends on its event.

use anyhow::{Context, Result};
use gimli::Reader;

pub use crate::address::RunningAddr;
use crate::address::{Addr, Bytes};

pub const MMAP: u32 = 1;
pub const COMM: u32 = 3;
pub const FORK: u32 = 7;
pub const SAMPLE: u32 = 9;
pub const MMAP2: u32 = 10;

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

const BRANCH_ANY: u64 = 1 << 3;
/// Calls, returns, indirect calls, aborts, conditional branches, indirect jumps and direct calls.
const BRANCH_KINDS: u64 = 0b11_0100_1111_0000;
const BRANCH_IN_TRANSACTION: u64 = 1 << 8;
const BRANCH_CALL_STACK: u64 = 1 << 11;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_SIZE: usize = 24;

pub struct PerfRecord<'a> {
    pub kind: u32,
    pub flags: u16,
    pub body: Bytes<'a>,
    pub time: u64,
    /// An index into the file's formats.
    pub format: u32,
}

impl<'a> PerfRecord<'a> {
    pub fn read(input: &mut Bytes<'a>) -> Result<Self> {
        let (kind, flags, size) = (input.read_u32()?, input.read_u16()?, input.read_u16()?);
        let body = input.split(size.checked_sub(8).context("a record is shorter than its header")?.into())?;
        Ok(PerfRecord { kind, flags, body, time: 0, format: 0 })
    }
}

pub struct PerfSample<'a> {
    pub process: u32,
    pub address: RunningAddr,
    pub branch_stack: &'a [u8],
    /// Whether the stack has every taken branch, so that control ran straight from each to the next.
    pub is_trace: bool,
}

pub struct StackEntry {
    pub from: RunningAddr,
    pub to: RunningAddr,
    /// An interrupt, a system call, the return from one or an aborted transaction, which is no edge of the program.
    pub is_interruption: bool,
}

/// The kernel has the upper half of the address space.
pub fn is_in_kernel(address: u64) -> bool {
    address >> 63 == 1
}

impl PerfSample<'_> {
    /// Less those on a path that the processor only guessed at.
    pub fn branches_newest_first(&self) -> impl Iterator<Item = StackEntry> {
        const ABORT: u64 = 1 << 3;
        const WRONG_PATH: u64 = 1;
        /// System calls and their returns; returns from exceptions, interrupts and system errors.
        const INTERRUPTIONS: [u64; 5] = [7, 8, 11, 12, 13];
        let (entries, _) = self.branch_stack.as_chunks::<8>().0.as_chunks::<{ BRANCH_SIZE / 8 }>();
        entries.iter().map(|entry| entry.map(u64::from_le_bytes)).filter_map(|[from, to, flags]| {
            let (kind, speculation) = (flags >> 20 & 0xf, flags >> 24 & 3);
            let is_interruption = is_in_kernel(from | to) || flags & ABORT != 0 || INTERRUPTIONS.contains(&kind);
            (speculation != WRONG_PATH).then(|| StackEntry {
                from: Addr::new(from),
                to: Addr::new(to),
                is_interruption,
            })
        })
    }
}

/// Which fields the records of one event have.
pub struct EventFormat {
    fields: u64,
    read_format: u64,
    /// Records other than samples end in some of a sample's fields.
    has_trailer: bool,
    branch_options: u64,
}

impl EventFormat {
    pub fn parse(attribute: &[u8]) -> Result<EventFormat> {
        let field = |index| word(attribute, index).context("an event's description is cut short");
        let has_trailer = field(5)? & 1 << 18 != 0;
        Ok(EventFormat {
            fields: field(3)?,
            read_format: field(4)?,
            has_trailer,
            branch_options: field(9).unwrap_or(0),
        })
    }

    fn count(&self, fields: u64) -> usize {
        (self.fields & fields).count_ones() as usize
    }

    /// A one-word field, given the fields that come before it in a sample and after it in a trailer.
    fn find(&self, record: &PerfRecord, field: u64, before: u64, after: u64) -> Option<u64> {
        match record.kind {
            _ if self.fields & field == 0 => None,
            SAMPLE => word(&record.body, self.count(before)),
            _ if self.has_trailer => word(&record.body, (record.body.len() / 8).checked_sub(self.count(after) + 1)?),
            _ => None,
        }
    }

    pub fn id(&self, record: &PerfRecord) -> Option<u64> {
        self.find(record, IDENTIFIER, 0, 0).or_else(|| self.find(record, ID, IP | TID | TIME | ADDR, STREAM_ID | CPU))
    }

    pub fn time(&self, record: &PerfRecord) -> Option<u64> {
        self.find(record, TIME, IDENTIFIER | IP | TID, ID | STREAM_ID | CPU | IDENTIFIER)
    }

    pub fn sample<'a>(&self, mut body: Bytes<'a>) -> Result<PerfSample<'a>> {
        let optional = |body: &mut Bytes, field| if self.fields & field != 0 { body.read_u64() } else { Ok(0) };
        optional(&mut body, IDENTIFIER)?;
        let (address, process) = (Addr::new(optional(&mut body, IP)?), optional(&mut body, TID)? as u32);
        // In call-stack mode the entries are open calls, with no straight runs between them.
        if self.fields & BRANCH_STACK == 0 || self.branch_options & BRANCH_CALL_STACK != 0 {
            return Ok(PerfSample { process, address, branch_stack: &[], is_trace: false });
        }
        body.skip(8 * self.count(TIME | ADDR | ID | STREAM_ID | CPU | PERIOD))?;
        if self.fields & READ != 0 {
            self.skip_counter_values(&mut body)?;
        }
        let frames = optional(&mut body, CALLCHAIN)? as usize;
        body.skip(frames.saturating_mul(8))?;
        let raw_size = if self.fields & RAW != 0 { body.read_u32()? } else { 0 };
        body.skip(raw_size as usize)?;
        let branches = body.read_u64()? as usize;
        body.skip(if self.branch_options & BRANCH_HW_INDEX != 0 { 8 } else { 0 })?;
        let branch_stack = body.split(branches.saturating_mul(BRANCH_SIZE))?.slice();
        Ok(PerfSample { process, address, branch_stack, is_trace: branches > 0 && !self.filters_branches() })
    }

    fn filters_branches(&self) -> bool {
        let has = |options| self.branch_options & options != 0;
        (has(BRANCH_KINDS) && !has(BRANCH_ANY)) || has(BRANCH_IN_TRANSACTION)
    }

    fn skip_counter_values(&self, body: &mut Bytes) -> gimli::Result<()> {
        const TIMES: u64 = 0b11;
        const ID_AND_LOST: u64 = 0b10100;
        const GROUP: u64 = 0b1000;
        let count = |parts: u64| (self.read_format & parts).count_ones() as usize;
        let counters = if self.read_format & GROUP != 0 { body.read_u64()? as usize } else { 1 };
        body.skip(8 * count(TIMES))?;
        body.skip(counters.saturating_mul(8 * (1 + count(ID_AND_LOST))))
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.as_chunks().0.get(index).copied().map(u64::from_le_bytes)
}
