//! Translated blocks of code, which also hold their counts.
//!
//! A block runs from wherever control arrived to the next branch, so blocks may overlap. It belongs to a file, and
//! serves every process that has loaded that.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use oxc_index::{IndexVec, define_index_type};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::files::{FileId, Residence, RunningFiles};
use super::trace::ProcessReader;
use crate::address::NewAddr;
use crate::arch::interpret::{Interpret, MicroCode, Onward};
use crate::profile::{Position, Recording, add, text};

/// Beyond these, the blocks are turned into counts and translated anew.
const MAX_OPS: usize = 4 << 20;
const MAX_BLOCKS: usize = 800_000;
/// The most bytes that are read for one block.
const WINDOW: usize = 256;
const LONGEST_INSTRUCTION: usize = 15;

define_index_type! {
    pub struct TracedBlockId = u32;
}

pub struct TracedBlock {
    pub ops: Range<u32>,
    pub onward: Onward,
    pub start: NewAddr,
    pub file: FileId,
    /// From the start to the last instruction, and to its end.
    last: u16,
    size: u16,
    pub instructions: u16,
    /// Whether a call that went here has been seen to return.
    pub has_returned: bool,
    /// By way of running on, and of the direct branch.
    pub exits: [BlockExit; 2],
}

#[derive(Clone, Copy, Default)]
pub struct BlockExit {
    /// By faithful traces, and by glimpses.
    passes: [u64; 2],
    pub block: Option<TracedBlockId>,
}

impl BlockExit {
    pub fn pass(&mut self, is_glimpse: bool) {
        self.passes[usize::from(is_glimpse)] += 1;
    }

    /// Glimpses tell which code runs, but hardly how often: some go round a loop for ever.
    fn count(&self) -> u64 {
        self.passes[0] + (self.passes[1] as f64).powf(0.75).round() as u64
    }
}

impl TracedBlock {
    pub fn end(&self) -> NewAddr {
        self.start + u64::from(self.size)
    }

    /// A way of its branch that traces have gone, if there is only one, since the other may be to an `abort`.
    pub fn is_taken_by_lot(&self, lot: u64) -> bool {
        match self.exits.map(|exit| exit.block.is_some()) {
            [is_passed, is_taken] if is_passed != is_taken => is_taken,
            _ => FxBuildHasher.hash_one((lot, self.start)).count_ones() % 2 == 1,
        }
    }
}

/// What was counted in one file.
#[derive(Default)]
pub struct FileCounts {
    pub recording: Recording,
    pub instructions: u64,
}

pub struct TracedBlocks {
    isa: &'static dyn Interpret,
    pub code: MicroCode,
    pub blocks: IndexVec<TracedBlockId, TracedBlock>,
    ids: FxHashMap<(FileId, NewAddr), TracedBlockId>,
    /// Indirect branches, by their block and their target.
    pub indirect: FxHashMap<(TracedBlockId, FileId, NewAddr), BlockExit>,
    /// Of the blocks that are gone.
    totals: BTreeMap<FileId, FileCounts>,
}

impl TracedBlocks {
    /// The room is reserved, since moving it would hold up a recorded thread.
    pub fn new(isa: &'static dyn Interpret) -> Self {
        let (code, blocks) = (MicroCode::with_capacity(MAX_OPS), IndexVec::with_capacity(MAX_BLOCKS));
        Self { isa, code, blocks, ids: FxHashMap::default(), indirect: FxHashMap::default(), totals: BTreeMap::new() }
    }

    pub fn is_nearly_full(&self) -> bool {
        self.code.size() as usize > MAX_OPS / 20 * 19
            || self.blocks.len().max(self.indirect.len()) > MAX_BLOCKS / 20 * 19
    }

    /// `None` where the file has no code.
    pub fn at(&mut self, start: NewAddr, residence: &Residence, reader: &mut ProcessReader) -> Option<TracedBlockId> {
        if let Some(&id) = self.ids.get(&(residence.file, start)) {
            return Some(id);
        }
        let load = reader.files.files[residence.file].code_at(start)?;
        let size = WINDOW.min((load.address + load.file_size - start) as usize);
        let bytes = &mut [0; WINDOW][..size];
        reader.read_code(residence.in_process(start), bytes)?;
        let block = self.translate(bytes, residence.file, start);
        let id = self.blocks.push(block);
        self.ids.insert((residence.file, start), id);
        Some(id)
    }

    fn translate(&mut self, bytes: &[u8], file: FileId, start: NewAddr) -> TracedBlock {
        let (first_op, mut size, mut instructions) = (self.code.size(), 0, 0);
        loop {
            let last = size;
            let (length, onward) = self.isa.translate(&bytes[size.into()..], start + u64::from(size), &mut self.code);
            (size, instructions) = (size + u16::from(length), instructions + 1);
            if onward != Onward::Next || usize::from(size) >= bytes.len().min(WINDOW - LONGEST_INSTRUCTION) {
                let (ops, exits) = (self.code.since(first_op), Default::default());
                return TracedBlock { ops, onward, start, file, last, size, instructions, has_returned: false, exits };
            }
        }
    }

    /// Turns the blocks into counts, and forgets them.
    pub fn settle(&mut self, files: &RunningFiles) {
        let position = |file: FileId, address: NewAddr| match files.files[file].code_at(address) {
            Some(load) => Position::new((load.offset + (address - load.address)).get()),
            None => Position::OUTSIDE,
        };
        let mut count_exit = |block: &TracedBlock, target: Option<(FileId, NewAddr)>, count: u64| {
            let own = self.totals.entry(block.file).or_default();
            let [start, last, next] =
                [0, block.last, block.size].map(|at| position(block.file, block.start + u64::from(at)));
            add(&mut own.instructions, count * u64::from(block.instructions));
            // A block that runs on shows that by reaching into the next.
            let end = if target.is_none() && next != Position::OUTSIDE { next } else { last };
            add(own.recording.runs.entry((start, end)).or_default(), count);
            let Some((file, target)) = target else { return };
            let target = position(file, target);
            add(
                own.recording
                    .branches
                    .entry((last, if file == block.file { target } else { Position::OUTSIDE }))
                    .or_default(),
                count,
            );
            if file != block.file {
                add(
                    self.totals
                        .entry(file)
                        .or_default()
                        .recording
                        .branches
                        .entry((Position::OUTSIDE, target))
                        .or_default(),
                    count,
                );
            }
        };
        for block in &self.blocks {
            let targets = [None, block.onward.target().map(|target| (block.file, target))];
            let taken = block.exits.iter().zip(targets).filter(|(exit, _)| exit.count() > 0);
            taken.for_each(|(exit, target)| count_exit(block, target, exit.count()));
        }
        self.indirect
            .drain()
            .for_each(|((id, file, target), exit)| count_exit(&self.blocks[id], Some((file, target)), exit.count()));
        self.blocks.clear();
        self.ids.clear();
        self.code.clear();
    }

    /// The kernel's own code in a process is no file.
    pub fn into_counts(mut self, files: &RunningFiles) -> Vec<FileCounts> {
        self.settle(files);
        let named = |(id, mut counts): (FileId, FileCounts)| {
            let (file, recording) = (&files.files[id], &mut counts.recording);
            (recording.path, recording.build_id, recording.file_offsets) =
                (text::string(&file.path), file.build_id.clone(), true);
            file.path.starts_with(b"/").then_some(counts)
        };
        self.totals.into_iter().filter_map(named).collect()
    }
}
