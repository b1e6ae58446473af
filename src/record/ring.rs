//! A ring in which the kernel leaves the records of one core.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use gimli::Reader;
use libc::pid_t;
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{self as perf, perf_event_mmap_page as Control};

use super::process::Thread;
use crate::address::bytes;

pub struct Ring {
    /// A page of control, and the records.
    map: MmapRaw,
    size: usize,
    /// The latest, in one piece.
    record: Vec<u8>,
}

pub struct TimerSample<'a> {
    pub thread: Thread,
    /// On the monotonic clock.
    pub time: Duration,
    pub registers: &'a [[u8; 8]],
    /// From the stack pointer up.
    pub stack: &'a [u8],
}

pub enum LifeEvent {
    Birth { child: Thread, parent: pid_t },
    End(Thread),
}

impl Ring {
    /// `size` is a power of two.
    pub fn map(owner: &OwnedFd, size: usize) -> Result<Self> {
        // SAFETY: the call has no pointers.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let map = MmapOptions::new().len(page + size).map_raw(owner);
        let map = map.context("cannot lock memory for samples; raise kernel.perf_event_mlock_kb or `ulimit -l`")?;
        Ok(Self { map, size, record: Vec::new() })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word in the first page, which the kernel accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// The next sample of a 64-bit thread, which has so many registers.
    pub fn next_sample(&mut self, registers: usize) -> Option<TimerSample<'_>> {
        loop {
            self.take_record()?;
            if parse_sample(&self.record, registers).is_some() {
                return parse_sample(&self.record, registers);
            }
        }
    }

    pub fn next_life_event(&mut self) -> Option<LifeEvent> {
        loop {
            self.take_record()?;
            if let Some(event) = parse_life_event(&self.record) {
                return Some(event);
            }
        }
    }

    fn take_record(&mut self) -> Option<()> {
        let head = self.position(offset_of!(Control, data_head)).load(Ordering::Acquire);
        let tail = self.position(offset_of!(Control, data_tail)).load(Ordering::Relaxed);
        if head == tail {
            return None;
        }
        let (records, start) = (self.map.as_ptr().wrapping_add(self.map.len() - self.size), tail as usize % self.size);
        // SAFETY: the kernel leaves alone what lies between the tail and the head. Records are aligned to 8 bytes, so
        // only a body can wrap around, and each part of it is within the ring.
        unsafe {
            let size = usize::from(records.add(start).cast::<perf::perf_event_header>().read().size);
            let first = size.min(self.size - start);
            self.record.clear();
            self.record.extend_from_slice(std::slice::from_raw_parts(records.add(start), first));
            self.record.extend_from_slice(std::slice::from_raw_parts(records, size - first));
        }
        self.position(offset_of!(Control, data_tail)).store(tail + self.record.len() as u64, Ordering::Release);
        Some(())
    }
}

fn parse_sample(record: &[u8], registers: usize) -> Option<TimerSample<'_>> {
    let mut body = bytes(record);
    let (kind, _flags_and_size) = (body.read_u32().ok()?, body.read_u32().ok()?);
    let thread = Thread { process: body.read_i32().ok()?, id: body.read_i32().ok()? };
    let (time, abi) = (Duration::from_nanos(body.read_u64().ok()?), body.read_u64().ok()?);
    if kind != perf::PERF_RECORD_SAMPLE || abi != u64::from(perf::PERF_SAMPLE_REGS_ABI_64) {
        return None;
    }
    let registers = body.split(8 * registers).ok()?.slice().as_chunks().0;
    let room = body.read_u64().ok()?;
    let stack = body.split(room as usize).ok()?.slice();
    Some(TimerSample { thread, time, registers, stack: stack.get(..body.read_u64().unwrap_or(0) as usize)? })
}

fn parse_life_event(record: &[u8]) -> Option<LifeEvent> {
    let words = record.first_chunk::<24>()?.as_chunks().0;
    let [kind, _flags_and_size, process, _, id, parent] = std::array::from_fn(|at| i32::from_le_bytes(words[at]));
    let child = Thread { process, id };
    match kind as u32 {
        perf::PERF_RECORD_FORK => Some(LifeEvent::Birth { child, parent }),
        perf::PERF_RECORD_EXIT => Some(LifeEvent::End(child)),
        _ => None,
    }
}
