//! What the traces of one worker share: translated code with its counts, and what is known of processes and files.

use libc::pid_t;
use rustc_hash::FxHashMap;

use super::blocks::{FileCounts, TracedBlocks};
use super::files::{Residences, RunningFiles};
use super::open_calls::OpenCalls;
use super::trace::{ConstantPages, ProcessReader, Trace};
use super::walk::{Halt, Manner, Walk};
use crate::arch::interpret::Interpret;

/// Much is left to find while the last so many traces have found so many new blocks each.
const RECENT_TRACES: f64 = 256.0;
const MANY_NEW_BLOCKS: f64 = 2.0;
/// Nothing tells of a process's end, so all are forgotten when there are this many.
const MAX_PROCESSES: usize = 4096;
const TRACES_BETWEEN_RENEWALS: u64 = 1024;

pub struct RunAhead {
    isa: &'static dyn Interpret,
    files: RunningFiles,
    processes: FxHashMap<pid_t, Residences>,
    constants: ConstantPages,
    blocks: TracedBlocks,
    calls: OpenCalls,
    traces: u64,
    /// The blocks that a recent trace was the first to run.
    novelty: f64,
}

impl RunAhead {
    pub fn new(isa: &'static dyn Interpret) -> Self {
        let (files, processes, constants, calls) = Default::default();
        Self { isa, files, processes, constants, blocks: TracedBlocks::new(isa), calls, traces: 0, novelty: 0.0 }
    }

    /// Whether there is much code that no trace has run yet.
    pub fn has_much_to_find(&self) -> bool {
        self.novelty > MANY_NEW_BLOCKS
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

    pub fn advance(&mut self, trace: &mut Trace, manner: Manner, is_out_of_time: &dyn Fn() -> bool) -> Halt {
        self.traces += 1;
        self.make_room();
        self.calls.clear();
        let Trace { origin, processor, counter, instructions } = trace;
        let (known, residences) = (self.blocks.blocks.len(), self.processes.entry(origin.thread.process).or_default());
        let (files, constants) = (&mut self.files, &mut self.constants);
        let mut reader = ProcessReader { origin, number: self.traces, files, residences, constants };
        let Some(residence) = reader.enter(*counter) else { return Halt::NeverBegan };
        if *instructions == 0 {
            let word = &mut |address| processor.memory.word(address, &mut reader);
            let pointer = origin.thread.robust_list().and_then(|list| self.isa.thread_pointer(list, word));
            processor.set_thread_pointer(pointer);
        }
        let (isa, blocks, calls) = (self.isa, &mut self.blocks, &mut self.calls);
        let mut walk = Walk { isa, manner, processor, instructions, residence, reader, blocks, calls, left: None };
        let halt = walk.advance(counter, is_out_of_time);
        self.novelty += ((self.blocks.blocks.len() - known) as f64 - self.novelty) / RECENT_TRACES;
        halt
    }

    pub fn into_counts(self) -> Vec<FileCounts> {
        self.blocks.into_counts(&self.files)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::record::process::Thread;
    use crate::record::ring::TimerSample;

    // Each scene faults on a null pointer. It reaches the goal only with its own %rbx and a stack that is in balance.
    std::arch::global_asm!(
        ".globl walk_goal, walk_known_callee, walk_unknown_callee, walk_older_frame, walk_caller",
        "walk_callee: push rbx; mov ebx, 1; mov rax, [rdi]; pop rbx; ret",
        "walk_abort: mov rax, [rdi]; ud2",
        "walk_known_callee: mov ebx, 7; mov rdi, rsp; call walk_callee; xor edi, edi; call walk_callee",
        "add rsp, 16; jmp walk_caller",
        "walk_unknown_callee: mov ebx, 7; xor edi, edi; call walk_abort; add rsp, 16; jmp walk_caller",
        "walk_older_frame: xor edi, edi; push rax; mov rax, [rdi]; push rax; call walk_abort; add rsp, 16",
        "test eax, eax; jz 2f; nop; 2: pop rbx; ret",
        "walk_caller: cmp ebx, 7; jne 3f; cmp qword ptr [rsp], 9; je walk_goal; 3: ud2",
        "walk_goal: jmp walk_goal",
    );
    unsafe extern "C" {
        fn walk_goal();
        fn walk_known_callee();
        fn walk_unknown_callee();
        fn walk_older_frame();
        fn walk_caller();
    }

    fn reaches_goal(scene: unsafe extern "C" fn(), manner: Manner) -> bool {
        let address = |code: unsafe extern "C" fn()| code as usize as u64;
        let (isa, process) = (crate::arch::native_interpreter().unwrap(), std::process::id() as libc::pid_t);
        let (mut stack, mut registers, mut trace) = ([0; 64], [0; 18], Trace::default());
        stack[32..35].copy_from_slice(&[7, address(walk_caller), 9]);
        (registers[7], registers[8]) = (std::hint::black_box(&stack[32..]).as_ptr() as u64, address(scene));
        let (thread, registers) = (Thread { process, id: process }, &registers.map(u64::to_le_bytes));
        trace.start(&TimerSample { thread, time: Duration::ZERO, registers, stack: &[] }, isa);
        assert!(RunAhead::new(isa).advance(&mut trace, manner, &|| false) == Halt::Ended);
        trace.counter.get() == address(walk_goal)
    }

    #[test]
    fn only_a_glimpse_leaves_a_function_that_fails_and_its_caller_finds_its_registers() {
        for scene in [walk_known_callee, walk_older_frame] {
            let manners = [Manner::Faithful, Manner::Persistent, Manner::Glimpse];
            assert_eq!(manners.map(|manner| reaches_goal(scene, manner)), [false, true, true]);
        }
    }

    #[test]
    fn a_glimpse_does_not_go_on_behind_a_call_that_may_never_return() {
        assert!(!reaches_goal(walk_unknown_callee, Manner::Glimpse));
    }
}
