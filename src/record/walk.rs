//! Runs a trace from block to block, and counts its branches.
//!
//! A glimpse reads pages that its thread has long since changed, so it soon follows a stale pointer or frees something
//! twice. It then leaves the function that has failed, and goes on in a caller, whose next piece of work may be sound.

use std::ops::Range;

use super::blocks::{TracedBlockId, TracedBlocks};
use super::files::Residence;
use super::open_calls::{OpenCall, OpenCalls};
use super::trace::ProcessReader;
use crate::address::RunningAddr;
use crate::arch::interpret::{Heading, Interpret, Onward, Processor};

/// The most instructions in a trace. Further on, too much of the memory has changed.
const LENGTH: u32 = 100_000;
const BLOCKS_BETWEEN_CLOCKS: u32 = 32;
/// The most blocks on a way out of a function.
const LONGEST_ESCAPE: u64 = 256;

/// How far a trace is believed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// It counts in full, and ends at its first failure.
    Faithful,
    /// From there it goes on as a glimpse.
    Persistent,
    /// It counts for less, and goes on after failures.
    Glimpse,
}

/// Why a trace has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    /// It can go on.
    OutOfTime,
    Ended,
    /// It started in no file, or its process cannot be read.
    NeverBegan,
}

pub struct Walk<'a> {
    pub isa: &'static dyn Interpret,
    pub manner: Manner,
    pub processor: &'a mut Processor,
    pub instructions: &'a mut u32,
    /// The file that it is in.
    pub residence: Residence,
    pub reader: ProcessReader<'a>,
    pub blocks: &'a mut TracedBlocks,
    pub calls: &'a mut OpenCalls,
    /// The block that it has not yet left, and the operations of that still to run.
    pub left: Option<(TracedBlockId, Range<u32>)>,
}

impl Walk<'_> {
    pub fn advance(&mut self, counter: &mut RunningAddr, is_out_of_time: &dyn Fn() -> bool) -> Halt {
        let is_over = |instructions| instructions >= LENGTH || is_out_of_time();
        loop {
            if let Some(next) = self.run(*counter, is_over) {
                *counter = next;
                return if *self.instructions < LENGTH { Halt::OutOfTime } else { Halt::Ended };
            }
            if self.manner == Manner::Faithful || is_over(*self.instructions) {
                return Halt::Ended;
            }
            self.manner = Manner::Glimpse;
            let Some(next) = self.give_up_call().or_else(|| self.escape()) else { return Halt::Ended };
            *counter = next;
        }
    }

    fn move_to(&mut self, address: RunningAddr) -> Option<()> {
        if !self.residence.holds(address) {
            self.residence = self.reader.enter(address)?;
        }
        self.processor.set_bias(self.residence.bias);
        Some(())
    }

    /// Returns where it would go on, unless it has failed.
    fn run(&mut self, start: RunningAddr, is_over: impl Fn(u32) -> bool) -> Option<RunningAddr> {
        self.left = None;
        self.move_to(start)?;
        let mut id = self.blocks.at(self.residence.in_file(start), &self.residence, &mut self.reader)?;
        loop {
            for _ in 0..BLOCKS_BETWEEN_CLOCKS {
                let block = &self.blocks.blocks[id];
                let is_noted = block.onward.is_call() && self.manner != Manner::Faithful;
                let (return_address, file) = (self.residence.in_process(block.end()), self.residence.file);
                id = self.step(id)?;
                if is_noted {
                    self.calls.enter(OpenCall { return_address, file, registers: self.processor.save(), callee: id });
                }
            }
            if is_over(*self.instructions) {
                return Some(self.residence.in_process(self.blocks.blocks[id].start));
            }
        }
    }

    /// Runs a block, counts its exit, and returns the next.
    #[inline(always)]
    fn step(&mut self, id: TracedBlockId) -> Option<TracedBlockId> {
        let (block, is_glimpse) = (&mut self.blocks.blocks[id], self.manner == Manner::Glimpse);
        *self.instructions += u32::from(block.instructions);
        let (_, ops) = self.left.insert((id, block.ops.clone()));
        self.processor.run(&self.blocks.code, ops, &mut self.reader)?;
        let (way, target) = match self.processor.heading(block.onward)? {
            Heading::Next => (0, block.end()),
            Heading::Direct(target) => (1, target),
            Heading::Indirect(target) => {
                self.calls.arrive(target, self.blocks);
                self.move_to(target)?;
                let key = (id, self.residence.file, self.residence.in_file(target));
                let known = self.blocks.indirect.get(&key).and_then(|exit| exit.block);
                let next = known.or_else(|| self.blocks.at(key.2, &self.residence, &mut self.reader))?;
                let exit = self.blocks.indirect.entry(key).or_default();
                exit.pass(is_glimpse);
                return Some(*exit.block.insert(next));
            }
        };
        block.exits[way].pass(is_glimpse);
        block.exits[way].block.or_else(|| {
            let next = self.blocks.at(target, &self.residence, &mut self.reader)?;
            Some(*self.blocks.blocks[id].exits[way].block.insert(next))
        })
    }

    /// Returns where to go on.
    fn give_up_call(&mut self) -> Option<RunningAddr> {
        let call = self.calls.give_up(self.residence.file, self.blocks)?;
        self.processor.restore(&call.registers);
        self.isa.return_zero(self.processor);
        Some(call.return_address)
    }

    /// Takes any way to the function's return, with no calls and no counts. Its own code then restores the caller's
    /// registers. Returns where to go on.
    fn escape(&mut self) -> Option<RunningAddr> {
        let (mut id, mut ops) =
            self.left.take().filter(|(id, _)| self.blocks.blocks[*id].file == self.residence.file)?;
        for turn in 0..LONGEST_ESCAPE {
            while self.processor.run(&self.blocks.code, &mut ops, &mut self.reader).is_none() {}
            let block = &self.blocks.blocks[id];
            let next = match block.onward {
                Onward::Stop => return None,
                Onward::Through(_) => {
                    let Heading::Indirect(target) = self.processor.heading(block.onward)? else { return None };
                    self.calls.arrive(target, self.blocks);
                    return Some(target);
                }
                Onward::Call(_) | Onward::CallThrough(_) => {
                    self.isa.return_zero(self.processor);
                    block.end()
                }
                Onward::Jump(target) => target,
                onward => onward.target().filter(|_| block.is_taken_by_lot(turn)).unwrap_or(block.end()),
            };
            id = self.blocks.at(next, &self.residence, &mut self.reader)?;
            ops = self.blocks.blocks[id].ops.clone();
        }
        None
    }
}
