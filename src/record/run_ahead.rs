//! Runs traces from block to block, and counts their branches.

use libc::pid_t;
use rustc_hash::FxHashMap;

use super::blocks::{BlockExit, FileCounts, TracedBlocks};
use super::files::{Residences, RunningFiles};
use super::trace::{ConstantPages, ProcessReader, Trace};
use crate::arch::interpret::{Heading, Interpret};

const BLOCKS_BETWEEN_CLOCKS: u32 = 32;
/// Nothing tells of a process's end, so all are forgotten when there are this many.
const MAX_PROCESSES: usize = 4096;
const TRACES_BETWEEN_RENEWALS: u64 = 1024;

/// Why a trace has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    /// It can go on.
    OutOfTime,
    Ended,
    /// It started in no file, or its process cannot be read.
    NeverBegan,
}

pub struct RunAhead {
    isa: &'static dyn Interpret,
    files: RunningFiles,
    processes: FxHashMap<pid_t, Residences>,
    constants: ConstantPages,
    blocks: TracedBlocks,
    traces: u64,
}

impl RunAhead {
    pub fn new(isa: &'static dyn Interpret) -> Self {
        let (files, processes, constants) = Default::default();
        Self { isa, files, processes, constants, blocks: TracedBlocks::new(isa), traces: 0 }
    }

    fn make_room(&mut self) {
        if self.blocks.is_nearly_full() {
            self.blocks.settle(&self.files);
        }
        if self.processes.len() >= MAX_PROCESSES {
            self.processes.clear();
        }
        if self.traces.is_multiple_of(TRACES_BETWEEN_RENEWALS) {
            self.constants.forget_those_of_processes();
        }
    }

    /// `length` is the most instructions of the whole trace.
    pub fn advance(&mut self, trace: &mut Trace, length: u32, is_out_of_time: &dyn Fn() -> bool) -> Halt {
        self.traces += 1;
        self.make_room();
        let Trace { origin, processor, counter, instructions } = trace;
        let (blocks, residences) = (&mut self.blocks, self.processes.entry(origin.thread.process).or_default());
        let (files, constants) = (&mut self.files, &mut self.constants);
        let reader = &mut ProcessReader { origin, number: self.traces, files, residences, constants };
        let Some(mut residence) = reader.enter(*counter) else { return Halt::NeverBegan };
        if *instructions == 0 {
            let word = &mut |address| processor.memory.word(address, reader);
            let pointer = origin.thread.robust_list().and_then(|list| self.isa.thread_pointer(list, word));
            processor.set_thread_pointer(pointer);
        }
        processor.set_bias(residence.bias);
        let mut run = || {
            let mut id = blocks.at(residence.in_file(*counter), &residence, reader)?;
            loop {
                for _ in 0..BLOCKS_BETWEEN_CLOCKS {
                    let block = &mut blocks.blocks[id];
                    processor.run(&blocks.code, block.ops.clone(), reader)?;
                    *instructions += u32::from(block.instructions);
                    let (way, target) = match processor.heading(block.onward)? {
                        Heading::Next => (0, block.end()),
                        Heading::Direct(target) => (1, target),
                        Heading::Indirect(target) => {
                            if !residence.holds(target) {
                                residence = reader.enter(target)?;
                                processor.set_bias(residence.bias);
                            }
                            let key = (id, residence.file, residence.in_file(target));
                            let known = blocks.indirect.get(&key).and_then(|exit| exit.block);
                            id = known.or_else(|| blocks.at(key.2, &residence, reader))?;
                            blocks.indirect.entry(key).or_insert(BlockExit { count: 0, block: Some(id) }).count += 1;
                            continue;
                        }
                    };
                    block.exits[way].count += 1;
                    id = match block.exits[way].block {
                        Some(next) => next,
                        None => {
                            let next = blocks.at(target, &residence, reader)?;
                            *blocks.blocks[id].exits[way].block.insert(next)
                        }
                    };
                }
                if *instructions >= length {
                    return None;
                }
                if is_out_of_time() {
                    return Some(residence.in_process(blocks.blocks[id].start));
                }
            }
        };
        let Some(next) = run() else { return Halt::Ended };
        *counter = next;
        Halt::OutOfTime
    }

    pub fn into_counts(self) -> Vec<FileCounts> {
        self.blocks.into_counts(&self.files)
    }
}
