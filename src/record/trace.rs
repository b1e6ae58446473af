//! One trace: the state that it runs on, and where the pages of its memory come from.

use libc::pid_t;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::files::{Constancy, FileId, Residence, Residences, RunningFiles};
use super::process::Thread;
use super::ring::TimerSample;
use crate::address::{NewAddr, RunningAddr};
use crate::arch::interpret::{Interpret, PAGE_SIZE, PageBytes, PageSource, Processor};

#[derive(Default)]
pub struct Trace {
    pub origin: TraceOrigin,
    pub processor: Processor,
    /// The next instruction.
    pub counter: RunningAddr,
    /// How many it has run.
    pub instructions: u32,
}

/// What a trace keeps of its sample.
#[derive(Default)]
pub struct TraceOrigin {
    pub thread: Thread,
    stack_start: RunningAddr,
    stack: Vec<u8>,
}

impl Trace {
    pub fn start(&mut self, sample: &TimerSample, isa: &dyn Interpret) {
        let registers: SmallVec<[u64; 64]> = sample.registers.iter().copied().map(u64::from_le_bytes).collect();
        self.processor.forget();
        let (standpoint, origin) = (isa.resume(&registers, &mut self.processor), &mut self.origin);
        (self.counter, self.instructions) = (standpoint.counter, 0);
        (origin.thread, origin.stack_start) = (sample.thread, standpoint.stack);
        sample.stack.clone_into(&mut origin.stack);
    }
}

/// Pages that never change, which later traces need not read again.
#[derive(Default)]
pub struct ConstantPages {
    /// With the process, unless they are the same for all.
    pages: FxHashMap<(FileId, NewAddr, Option<pid_t>), Box<PageBytes>>,
}

impl ConstantPages {
    const MAX: usize = 8192;

    /// A program that relocates itself may have been caught at it, and a process id may be used again.
    pub fn forget_those_of_processes(&mut self) {
        self.pages.retain(|(.., process), _| process.is_none());
    }
}

/// A trace's access to its process.
pub struct ProcessReader<'a> {
    pub origin: &'a TraceOrigin,
    /// Another for each trace.
    pub number: u64,
    pub files: &'a mut RunningFiles,
    pub residences: &'a mut Residences,
    pub constants: &'a mut ConstantPages,
}

impl ProcessReader<'_> {
    pub fn enter(&mut self, address: RunningAddr) -> Option<Residence> {
        self.residences.enter(address, self.number, self.origin.thread, self.files)
    }

    pub fn read_code(&mut self, mut start: RunningAddr, bytes: &mut [u8]) -> Option<()> {
        let offset = start.get() as usize % PAGE_SIZE;
        let (first, second) = bytes.split_at_mut(bytes.len().min(PAGE_SIZE - offset));
        for (part, offset) in [(first, offset), (second, 0)].into_iter().filter(|(part, _)| !part.is_empty()) {
            match self.constant_page(start.align_down(PAGE_SIZE as u64)) {
                Some(page) => part.copy_from_slice(&page[offset..][..part.len()]),
                None => self.origin.thread.read(start, part).ok()?,
            }
            start = start.saturating_add(part.len() as u64);
        }
        Some(())
    }

    fn constant_page(&mut self, start: RunningAddr) -> Option<&PageBytes> {
        let (residence, thread) = (self.residences.running_at(start)?, self.origin.thread);
        let (file, address) = (residence.file, residence.in_file(start));
        let is_own = self.files.files[file].constancy(address)? == Constancy::Process;
        let key = (file, address, is_own.then_some(thread.process));
        if !self.constants.pages.contains_key(&key) {
            // Other processes will believe it, so it must be of that file still.
            self.enter(start).filter(|now| (now.file, now.in_file(start)) == (file, address))?;
            let mut page = Box::new([0; _]);
            thread.read(start, &mut *page).ok()?;
            if self.constants.pages.len() >= ConstantPages::MAX {
                self.constants.pages.clear();
            }
            self.constants.pages.insert(key, page);
        }
        Some(&self.constants.pages[&key])
    }
}

impl PageSource for ProcessReader<'_> {
    fn fill(&mut self, start: RunningAddr, page: &mut PageBytes) -> Option<()> {
        if let Some(constant) = self.constant_page(start) {
            *page = *constant;
            return Some(());
        }
        let TraceOrigin { thread, stack_start, ref stack, .. } = *self.origin;
        let (from, to) = (
            start.max(stack_start),
            start.saturating_add(PAGE_SIZE as u64).min(stack_start.saturating_add(stack.len() as u64)),
        );
        let sampled = if from < to { &stack[(from - stack_start) as usize..(to - stack_start) as usize] } else { &[] };
        if sampled.len() < PAGE_SIZE {
            thread.read(start, page).ok()?;
        }
        page[(from - start) as usize % PAGE_SIZE..][..sampled.len()].copy_from_slice(sampled);
        Some(())
    }
}
