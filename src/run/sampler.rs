//! Stopping the threads of a run now and then, to see in which file they are.
//!
//! Containers forbid `perf_event_open`, but let a process trace its own descendants. Only threads that run are stopped,
//! for some microseconds each, and no system call is intercepted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use bstr::ByteSlice;
use libc::{c_int, pid_t};
use rustc_hash::FxHashMap;

use super::mappings::CodeMappings;
use super::watcher::Watched;

/// Samples start this close, for short commands, and grow rarer.
const SHORTEST_PERIOD: Duration = Duration::from_micros(500);
const LONGEST_PERIOD: Duration = Duration::from_millis(10);
/// A plug-in may be unloaded and another take its addresses.
const MAPPINGS_LAST: Duration = Duration::from_millis(20);
const SHORTEST_NAP: Duration = Duration::from_micros(20);

/// Seconds by where they were spent.
#[derive(Default)]
pub struct Sampled {
    /// All that were seen loaded.
    pub files: BTreeMap<PathBuf, f64>,
    pub kernel: f64,
    pub outside_files: f64,
    pub samples: u64,
}

#[derive(Default)]
struct TracedThread {
    /// The seconds that the sample stands for, from when it is asked to stop until it does.
    asked: Option<f64>,
    mappings: Option<(Instant, CodeMappings)>,
}

#[derive(Default)]
pub struct Sampler {
    threads: FxHashMap<pid_t, TracedThread>,
    /// A held command is still a copy of ourselves.
    is_before_start: bool,
    found: Sampled,
}

impl Sampler {
    /// `None` if tracing is not allowed. The processes are traced until this thread ends.
    pub fn attach(processes: &Watched, is_held: bool) -> Option<Self> {
        let mut sampler = Self { is_before_start: is_held, ..Self::default() };
        if is_held {
            sampler.seize(processes.first);
        }
        // A thread that is not traced yet may start another.
        while !is_held && threads_of(processes).filter(|&thread| sampler.seize(thread)).count() > 0 {}
        processes.release();
        (!sampler.threads.is_empty()).then_some(sampler)
    }

    fn seize(&mut self, thread: pid_t) -> bool {
        let starts = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
        let options = starts | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT;
        trace(libc::PTRACE_SEIZE as _, thread, options)
            && self.threads.insert(thread, TracedThread::default()).is_none()
    }

    pub fn run(mut self, processes: &Watched) -> Sampled {
        let (start, mut last_tick, mut nap) = (Instant::now(), Instant::now(), SHORTEST_NAP);
        while !processes.is_over() {
            let period = (start.elapsed() / 1000).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
            // A thread waits for us at each signal, fork and exit, and those come in bursts.
            nap = if self.attend_next() { Duration::ZERO } else { (2 * nap).clamp(SHORTEST_NAP, SHORTEST_PERIOD) };
            if last_tick.elapsed() >= period {
                self.ask_running(last_tick.elapsed().min(2 * period).as_secs_f64());
                (last_tick, nap) = (Instant::now(), SHORTEST_NAP);
            }
            thread::sleep(nap);
        }
        // A server has not ended yet.
        processes.members().into_iter().for_each(|pid| self.found.note(&CodeMappings::read(pid)));
        self.found
    }

    fn ask_running(&mut self, seconds: f64) {
        for (&id, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.asked.is_none()) {
            if !self.is_before_start && is_running(id) && trace(libc::PTRACE_INTERRUPT as _, id, 0) {
                thread.asked = Some(seconds);
            }
        }
    }

    /// Lets one stopped thread go on. Returns whether there was any news.
    fn attend_next(&mut self) -> bool {
        let mut status = 0;
        // SAFETY: the pointer is to a live value. The children of other threads are not touched.
        let id = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD) };
        if id <= 0 || !libc::WIFSTOPPED(status) {
            self.threads.remove(&id);
            return id > 0;
        }
        // Any stop is the answer to a request for one.
        let (asked, signal) = (self.threads.entry(id).or_default().asked.take(), libc::WSTOPSIG(status));
        let mut answer = (libc::PTRACE_CONT, 0);
        match status >> 16 {
            0 => answer.1 = signal,
            // Job control has stopped it, and it stays so.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => answer.0 = libc::PTRACE_LISTEN,
            libc::PTRACE_EVENT_STOP => asked.into_iter().for_each(|seconds| self.sample(id, seconds)),
            libc::PTRACE_EVENT_EXEC => {
                self.is_before_start = false;
                self.threads.insert(id, TracedThread::default());
                self.found.note(&CodeMappings::read(id));
            }
            libc::PTRACE_EVENT_EXIT if !self.is_before_start => self.found.note(&CodeMappings::read(id)),
            _ => {}
        }
        trace(answer.0 as _, id, answer.1);
        true
    }

    fn sample(&mut self, id: pid_t, seconds: f64) {
        // The number of the system call, or -1, comes first, and the program counter last.
        let state = fs::read_to_string(format!("/proc/{id}/syscall")).unwrap_or_default();
        let Some(address) = state.trim_end().rsplit_once(" 0x").and_then(|(_, it)| u64::from_str_radix(it, 16).ok())
        else {
            return;
        };
        self.found.samples += 1;
        if !state.starts_with("-1 ") {
            self.found.kernel += seconds;
            return;
        }
        let known = &mut self.threads.entry(id).or_default().mappings;
        known.take_if(|(read, mappings)| read.elapsed() > MAPPINGS_LAST || mappings.at(address).is_none());
        let (_, mappings) = known.get_or_insert_with(|| {
            let mappings = CodeMappings::read(id);
            self.found.note(&mappings);
            (Instant::now(), mappings)
        });
        let file = mappings.at(address).flatten().and_then(|file| self.found.files.get_mut(file));
        *file.unwrap_or(&mut self.found.outside_files) += seconds;
    }
}

impl Sampled {
    /// Without tracing, all that can be seen is what is loaded for long enough.
    pub fn by_looking(processes: &Watched) -> Self {
        let (mut found, start, own) = (Self::default(), Instant::now(), std::env::current_exe().ok());
        while !processes.is_over() {
            let has_started = |pid: &pid_t| fs::read_link(format!("/proc/{pid}/exe")).ok() != own;
            processes.members().into_iter().filter(has_started).for_each(|pid| found.note(&CodeMappings::read(pid)));
            thread::sleep((start.elapsed() / 100).clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
        }
        found
    }

    fn note(&mut self, mappings: &CodeMappings) {
        mappings.files().for_each(|file| _ = self.files.entry(file.clone()).or_default());
    }
}

fn threads_of(processes: &Watched) -> impl Iterator<Item = pid_t> {
    let tasks = processes.members().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    tasks.flatten().flatten().filter_map(|task| task.file_name().to_str()?.parse().ok())
}

fn is_running(thread: pid_t) -> bool {
    let line = fs::read(format!("/proc/{thread}/task/{thread}/stat")).unwrap_or_default();
    line.rsplit_once_str(") ").is_some_and(|(_, rest)| rest.starts_with(b"R"))
}

/// Fails if the thread has been killed, which the next wait tells.
fn trace(request: libc::c_long, thread: pid_t, data: c_int) -> bool {
    // SAFETY: none of our requests takes a pointer.
    unsafe { libc::ptrace(request as _, thread, 0usize, data as usize) == 0 }
}
