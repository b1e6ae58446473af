//! perf recordings, turned into counts by file offset for each binary that ran.
//!
//! A sample has a process id and run-time addresses. What they mean depends on what that process had mapped at that
//! moment, so the records are replayed in time order. A file offset is the same wherever the loader put the binary,
//! which makes position-independent programs, libraries and many processes all one case.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::file::PerfFile;
use super::record::{COMM, FORK, MMAP, MMAP2, PerfRecord, PerfSample, RunningAddr, SAMPLE, StackEntry};
use crate::address::FileOffset;
use crate::profile::{Extension, Position, Profile, Recording, text};

// Flags of a record; the meaning of bit 13 depends on its kind.
const MMAP_IS_DATA: u16 = 1 << 13;
const COMM_IS_EXEC: u16 = 1 << 13;
const FORK_IS_SYNTHETIC: u16 = 1 << 13;
const MMAP_HAS_BUILD_ID: u16 = 1 << 14;

pub fn parse<X: Extension>(data: &[u8]) -> Result<Profile<X>> {
    parse_with_shards(data, &[])
}

/// `shards` are the files that `perf record --threads` writes beside the one with the header.
pub fn parse_with_shards<X: Extension>(data: &[u8], shards: &[&[u8]]) -> Result<Profile<X>> {
    let mut decompressed = Vec::new();
    let file = PerfFile::parse(data, shards, &mut decompressed)?;
    let mut replay = Replay::default();
    for record in &file.records {
        let mut body = record.body;
        match record.kind {
            SAMPLE => replay.sample(&file.formats[record.format as usize].sample(body)?),
            MMAP | MMAP2 if record.flags & MMAP_IS_DATA == 0 => replay.map(record, &file)?,
            COMM if record.flags & COMM_IS_EXEC != 0 => drop(replay.processes.remove(&body.read_u32()?)),
            FORK if record.flags & FORK_IS_SYNTHETIC == 0 => replay.fork(body.read_u32()?, body.read_u32()?),
            _ => {}
        }
    }
    let recording = |((path, build_id), index): ((&[u8], &[u8]), usize)| {
        let RecordingSums { samples, branches, runs } = std::mem::take(&mut replay.binaries[index]);
        (!samples.is_empty() || !branches.is_empty()).then(|| Recording {
            path: text::string(path.strip_suffix(b" (deleted)").unwrap_or(path)),
            build_id: build_id.to_vec(),
            file_offsets: true,
            samples: samples.into_iter().collect(),
            branches: branches.into_iter().collect(),
            runs: runs.into_iter().collect(),
        })
    };
    let recordings: Vec<Recording> = replay.binary_indices.into_iter().filter_map(recording).collect();
    ensure!(!recordings.is_empty(), "the recording has no samples in any program or library");
    Ok(Profile { recordings, ..Profile::default() })
}

#[derive(Default)]
struct Replay<'a> {
    /// Each one's code by its start. Shared between a parent and its children until one of them maps something.
    processes: FxHashMap<u32, Rc<BTreeMap<RunningAddr, MappedCode>>>,
    binaries: Vec<RecordingSums>,
    /// By path and build id.
    binary_indices: FxHashMap<(&'a [u8], &'a [u8]), usize>,
}

/// The counts of a [`Recording`], in maps that are quicker to add to.
#[derive(Default)]
struct RecordingSums {
    samples: FxHashMap<Position, u64>,
    branches: FxHashMap<(Position, Position), u64>,
    runs: FxHashMap<(Position, Position), u64>,
}

#[derive(Clone, Copy)]
struct MappedCode {
    start: RunningAddr,
    end: RunningAddr,
    offset: FileOffset,
    binary: usize,
}

impl MappedCode {
    fn offset_of(&self, address: RunningAddr) -> FileOffset {
        self.offset.offset(address.distance_from(self.start))
    }
}

impl<'a> Replay<'a> {
    fn map(&mut self, &PerfRecord { kind, flags, mut body, .. }: &PerfRecord<'a>, file: &PerfFile<'a>) -> Result<()> {
        let (process, _thread) = (body.read_u32()?, body.read_u32()?);
        let (start, length) = (RunningAddr::new(body.read_u64()?), body.read_u64()?);
        let (end, offset, mut build_id) = (start.saturating_add(length), FileOffset::new(body.read_u64()?), None);
        if kind == MMAP2 {
            let (id, _protection_and_flags) = (body.split(24)?.slice(), body.read_u64()?);
            build_id = id[4..].get(..id[0].into()).filter(|_| flags & MMAP_HAS_BUILD_ID != 0);
        }
        let path = text::until_nul(body.slice());
        // Programs that copy their text onto huge pages map anonymous memory over it: the file's mapping stays true.
        if length == 0 || path.starts_with(b"[") || path.starts_with(b"//") || path.starts_with(b"/anon_hugepage") {
            return Ok(());
        }
        let build_id = build_id.or_else(|| file.build_ids.get(path).copied()).unwrap_or_default();
        let binary = *self.binary_indices.entry((path, build_id)).or_insert(self.binaries.len());
        self.binaries.resize_with(self.binary_indices.len(), RecordingSums::default);

        let space = Rc::make_mut(self.processes.entry(process).or_default());
        let replaced: Vec<_> =
            space.range(..end).rev().map(|(_, &old)| old).take_while(|old| old.end > start).collect();
        for old in replaced {
            space.remove(&old.start);
            if old.start < start {
                space.insert(old.start, MappedCode { end: start, ..old });
            }
            if old.end > end {
                space.insert(end, MappedCode { start: end, offset: old.offset_of(end), ..old });
            }
        }
        space.insert(start, MappedCode { start, end, offset, binary });
        Ok(())
    }

    fn fork(&mut self, process: u32, parent: u32) {
        // A new thread has its parent's process id.
        if process != parent {
            let space = self.processes.get(&parent).cloned().unwrap_or_default();
            self.processes.insert(process, space);
        }
    }

    fn sample(&mut self, sample: &PerfSample) {
        let Some(space) = self.processes.get(&sample.process) else { return };
        let mut recent: Option<&MappedCode> = None;
        let mut locate = |address: RunningAddr| {
            let holds = |mapping: &&MappedCode| (mapping.start..mapping.end).contains(&address);
            let mapping =
                recent.filter(holds).or_else(|| Some(space.range(..=address).next_back()?.1).filter(holds))?;
            recent = Some(mapping);
            Some((mapping.binary, Position::new(mapping.offset_of(address).get())))
        };
        if !sample.is_trace
            && let Some((binary, position)) = locate(sample.address)
        {
            *self.binaries[binary].samples.entry(position).or_default() += 1;
        }
        let mut next_source = None;
        for StackEntry { from, to, is_interruption } in sample.branches_newest_first() {
            let (from, to) = (locate(from), locate(to));
            let mut count_branch = |binary: usize, ends| *self.binaries[binary].branches.entry(ends).or_default() += 1;
            match (from, to) {
                _ if is_interruption => {}
                (Some((binary, from)), Some((target, to))) if binary == target => count_branch(binary, (from, to)),
                _ => {
                    from.inspect(|&(binary, from)| count_branch(binary, (from, Position::OUTSIDE)));
                    to.inspect(|&(binary, to)| count_branch(binary, (Position::OUTSIDE, to)));
                }
            }
            if let (Some((binary, start)), Some((end_binary, end))) = (to, next_source)
                && binary == end_binary
                && start <= end
            {
                *self.binaries[binary].runs.entry((start, end)).or_default() += 1;
            }
            next_source = from.filter(|_| sample.is_trace);
        }
    }
}
