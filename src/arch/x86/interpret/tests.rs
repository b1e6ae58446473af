//! The translation against this processor, by single-stepping a child.

use std::arch::x86_64::__cpuid_count;
use std::fs::File;
use std::mem::zeroed;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use iced_x86::Mnemonic;

use super::flag_bits;
use crate::address::RunningAddr;
use crate::arch::interpret::comparison::{self, Fetched, MemoryView, RealThread, TrueState, Witness};
use crate::arch::interpret::micro::Reg;
use crate::arch::interpret::{Interpret, PageBytes, PageSource, Processor};
use crate::arch::x86::X86;
use crate::arch::x86::instructions::first;

struct Stepped {
    child: Child,
    memory: File,
    /// Where the saved state has the masks, the upper halves of 16 vectors and the other 16, if there are such.
    wide_parts: Option<[usize; 3]>,
}

impl Stepped {
    /// It stands at its breakpoint.
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(comparison::build("gcc", "forms.S", folder.path()));
        // SAFETY: this only makes a system call.
        unsafe { command.pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize))) };
        // The kernel would write the number of the current core to its memory.
        command.env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
        let child = command.stdin(comparison::operands()).spawn().unwrap();
        let wide_parts =
            is_x86_feature_detected!("avx512f").then(|| [5, 6, 7].map(|part| __cpuid_count(0xd, part).ebx as usize));
        let stepped = Self { memory: File::open(format!("/proc/{}/mem", child.id())).unwrap(), child, wide_parts };
        stepped.await_trap();
        stepped.request(libc::PTRACE_CONT, 0, 0);
        stepped.await_trap();
        stepped
    }

    fn request(&self, what: libc::c_uint, address: usize, data: usize) {
        // SAFETY: callers pass the address of a live buffer where the request takes one.
        assert_eq!(unsafe { libc::ptrace(what, self.child.id(), address, data) }, 0);
    }

    fn await_trap(&self) {
        let mut status = 0;
        // SAFETY: the pointer is to a live value.
        unsafe { libc::waitpid(self.child.id() as i32, &mut status, 0) };
        assert!(libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP, "{status:#x}");
    }

    fn registers(&self) -> libc::user_regs_struct {
        // SAFETY: all zeros are valid registers.
        let mut registers = unsafe { zeroed() };
        self.request(libc::PTRACE_GETREGS, 0, &raw mut registers as usize);
        registers
    }
}

impl Drop for Stepped {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl PageSource for Stepped {
    fn fill(&mut self, start: RunningAddr, page: &mut PageBytes) -> Option<()> {
        self.memory.read_exact_at(page, start.get()).ok()
    }
}

impl RealThread for Stepped {
    fn state(&mut self) -> TrueState {
        const NT_X86_XSTATE: usize = 0x202;
        let (it, mut saved) = (self.registers(), [0u8; 4096]);
        let mut buffer = libc::iovec { iov_base: saved.as_mut_ptr().cast(), iov_len: saved.len() };
        self.request(libc::PTRACE_GETREGSET, NT_X86_XSTATE, &raw mut buffer as usize);
        let part = |start: usize, size: usize, number: usize| &saved[start + size * number..][..size];
        let mut registers = vec![it.rax, it.rcx, it.rdx, it.rbx, it.rsp, it.rbp, it.rsi, it.rdi];
        registers.extend([it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15]);
        let mut vectors: Vec<_> =
            (0..16).map(|number| [part(160, 16, number), part(576, 16, number)].concat()).collect();
        if let Some([masks, uppers, others]) = self.wide_parts {
            registers.extend((0..8).map(|number| u64::from_le_bytes(part(masks, 8, number).try_into().unwrap())));
            vectors.iter_mut().enumerate().for_each(|(number, vector)| vector.extend(part(uppers, 32, number)));
            vectors.extend((0..16).map(|number| part(others, 64, number).to_vec()));
        }
        TrueState { counter: RunningAddr::new(it.rip), registers, flags: flag_bits(it.eflags), vectors }
    }

    /// A repeated instruction traps after each round.
    fn step(&mut self) {
        let start = self.registers().rip;
        loop {
            self.request(libc::PTRACE_SINGLESTEP, 0, 0);
            self.await_trap();
            if self.registers().rip != start {
                return;
            }
        }
    }

    fn check_memory(&mut self, view: &MemoryView) {
        comparison::compare_memory(view, self);
    }
}

#[test]
fn every_known_value_is_the_processors() {
    use Mnemonic::*;
    let mut child = Stepped::start();
    let (descriptor, thread_pointer) = (child.registers().rsi, RunningAddr::new(child.registers().fs_base));
    let mut view = MemoryView::default();
    let found = X86.thread_pointer(RunningAddr::new(descriptor), &mut |at| view.word(at, &mut child));
    assert_eq!(found, Some(thread_pointer));

    let Witness { steps, never_known } = comparison::follow(&X86, &mut child, thread_pointer);
    let last = child.registers();
    assert!(
        steps > 20_000 && last.rax == libc::SYS_exit_group as u64,
        "it stopped after {steps} steps, at {:#x}",
        last.rip
    );
    let mut unknown: Vec<_> = never_known.iter().map(|bytes| first(bytes).mnemonic()).collect();
    // The C library loads the rounding mode, and may search a mask that has no bit set.
    unknown.retain(|mnemonic| ![Movzx, Bsf, Bsr].contains(mnemonic));
    assert_eq!(unknown, [Rdtsc, Rcl, Bextr, Pmaddwd, Vpsadbw, Pcmpistri]);
}

/// This processor may not have them, so they are checked by what they return.
#[test]
fn the_string_functions_for_avx_512_give_the_right_answers() {
    let (mut child, mut processor) = (Stepped::start(), Processor::default());
    let state = child.state();
    comparison::adopt(&mut processor, &state);
    processor.set_thread_pointer(Some(RunningAddr::new(child.registers().fs_base)));
    // The program has left the address of its check in `rdi`. That ends in a trap, with the answers counted in `rax`.
    let (mut at, mut seen) = (RunningAddr::new(child.registers().rdi), std::collections::BTreeMap::new());
    while let Some(next) =
        seen.entry(at).or_insert_with(|| Fetched::new(&X86, at, &mut child)).run(&mut processor, &mut child)
    {
        at = next;
    }
    assert_eq!([0, 2].map(|number| processor.get(Reg(number))), [Some(0), Some(0x600d)], "at {at}");
}

#[test]
fn any_bytes_translate_and_run_without_a_panic() {
    comparison::try_noise(&X86, 30_000);
}
