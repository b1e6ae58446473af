//! perf recordings, turned into counts by file offset for each binary that ran.
//!
//! A sample has a process id and run-time addresses. What they mean depends on what that process had mapped at that
//! moment, so the records are replayed in time order. A file offset is the same wherever the loader put the binary,
//! which makes position-independent programs, libraries and many processes all one case.

mod file;
mod record;

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::{OUTSIDE, Profile, Recording, Sample, Span, text};
use file::PerfFile;
use record::{Event, Mapping, SampleRecord};

pub(super) const MAGIC: &[u8] = b"PERFILE2";

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut decompressed = Vec::new();
    let file = PerfFile::parse(bytes, &mut decompressed)?;
    let mut machine = Machine::default();
    for record in &file.records {
        match record.event(&file.layouts[record.layout as usize])? {
            Event::Map { process, mapping, path, build_id } => {
                let build_id = build_id.or_else(|| file.build_ids.get(path).copied());
                machine.map(process, mapping, path, build_id.unwrap_or_default());
            }
            Event::Fork { process, parent } => machine.fork(process, parent),
            Event::Exec { process } => drop(machine.processes.remove(&process)),
            Event::Sample(sample) => machine.sample(&sample),
            Event::Other => {}
        }
    }
    let recordings: Vec<Recording> = machine.binaries.into_iter().filter_map(Binary::into_recording).collect();
    ensure!(!recordings.is_empty(), "the recording has no samples in any program or library");
    Ok(Profile { recordings, ..Profile::default() })
}

/// A process's code, by start address, with the binary that each mapping shows.
type AddressSpace = BTreeMap<u64, (Mapping, usize)>;

#[derive(Default)]
struct Machine<'a> {
    /// Shared between a parent and its children until one of them maps something.
    processes: FxHashMap<u32, Rc<AddressSpace>>,
    binaries: Vec<Binary<'a>>,
    binary_indices: FxHashMap<(&'a [u8], &'a [u8]), usize>,
}

#[derive(Default)]
struct Binary<'a> {
    path: &'a [u8],
    build_id: &'a [u8],
    samples: FxHashMap<u64, u64>,
    branches: FxHashMap<(u64, u64), u64>,
    runs: FxHashMap<(u64, u64), u64>,
}

impl<'a> Machine<'a> {
    fn map(&mut self, process: u32, mapping: Mapping, path: &'a [u8], build_id: &'a [u8]) {
        let binary = *self.binary_indices.entry((path, build_id)).or_insert_with(|| {
            self.binaries.push(Binary { path, build_id, ..Binary::default() });
            self.binaries.len() - 1
        });
        let space = Rc::make_mut(self.processes.entry(process).or_default());
        let overlaps = |(old, _): &&(Mapping, usize)| old.end > mapping.start;
        let replaced: Vec<_> =
            space.range(..mapping.end).rev().map(|(_, old)| old).take_while(overlaps).copied().collect();
        for (old, old_binary) in replaced {
            space.remove(&old.start);
            if old.start < mapping.start {
                space.insert(old.start, (Mapping { end: mapping.start, ..old }, old_binary));
            }
            if old.end > mapping.end {
                let rest = Mapping { start: mapping.end, end: old.end, offset: old.offset_of(mapping.end) };
                space.insert(rest.start, (rest, old_binary));
            }
        }
        space.insert(mapping.start, (mapping, binary));
    }

    fn fork(&mut self, process: u32, parent: u32) {
        // A new thread has its parent's process id.
        if process != parent {
            let space = self.processes.get(&parent).cloned().unwrap_or_default();
            self.processes.insert(process, space);
        }
    }

    fn sample(&mut self, sample: &SampleRecord) {
        let Some(space) = self.processes.get(&sample.process) else { return };
        let mut recent: Option<(Mapping, usize)> = None;
        let mut locate = |address: u64| {
            let holds = |(mapping, _): &(Mapping, usize)| (mapping.start..mapping.end).contains(&address);
            let (mapping, binary) = recent
                .filter(holds)
                .or_else(|| space.range(..=address).next_back().map(|(_, found)| *found).filter(holds))?;
            recent = Some((mapping, binary));
            Some((binary, mapping.offset_of(address)))
        };
        if sample.branch_stack.is_empty() {
            if let Some((binary, offset)) = locate(sample.address) {
                *self.binaries[binary].samples.entry(offset).or_default() += 1;
            }
            return;
        }
        let mut next_source = None;
        for (from, to) in sample.branches_newest_first() {
            let (from, to) = (locate(from), locate(to));
            let mut count_branch = |binary: usize, ends| *self.binaries[binary].branches.entry(ends).or_default() += 1;
            match (from, to) {
                (Some((binary, from)), Some((target, to))) if binary == target => count_branch(binary, (from, to)),
                _ => {
                    from.inspect(|&(binary, from)| count_branch(binary, (from, OUTSIDE)));
                    to.inspect(|&(binary, to)| count_branch(binary, (OUTSIDE, to)));
                }
            }
            if let (Some((binary, start)), Some((end_binary, end))) = (to, next_source)
                && binary == end_binary
                && start <= end
            {
                *self.binaries[binary].runs.entry((start, end)).or_default() += 1;
            }
            next_source = from;
        }
    }
}

impl Binary<'_> {
    fn into_recording(self) -> Option<Recording> {
        let spans =
            |counts: FxHashMap<_, _>| counts.into_iter().map(|((from, to), count)| Span { from, to, count }).collect();
        (!self.samples.is_empty() || !self.branches.is_empty()).then(|| Recording {
            path: text::string(self.path.strip_suffix(b" (deleted)").unwrap_or(self.path)),
            build_id: self.build_id.to_vec(),
            file_offsets: true,
            samples: self.samples.into_iter().map(|(at, count)| Sample { at, count }).collect(),
            branches: spans(self.branches),
            runs: spans(self.runs),
        })
    }
}
