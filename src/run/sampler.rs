//! Stopping the threads of a run now and then, to see in which file they are.
//!
//! Containers forbid `perf_event_open`, but let a process trace its own descendants. Only threads that run are stopped,
//! for some microseconds each.
//!
//! A file is seen if it is loaded at a sample, or when a program starts or ends. To see those too that come and go in
//! between, the first system calls of a run can be followed. A run that has more of them is long enough for a sample to
//! fall in every file that matters. A filter or a breakpoint would be cheaper, but would outlast us in a daemon.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use libc::{c_int, pid_t};
use rustc_hash::FxHashMap;

use super::mappings::CodeMappings;
use super::thread_state::{self, StopPlace, Ticks};
use super::watcher::Watched;
use crate::address::{FileOffset, RunningAddr};

/// Samples start this close, for short commands, and grow rarer.
const SHORTEST_PERIOD: Duration = Duration::from_micros(500);
const LONGEST_PERIOD: Duration = Duration::from_millis(10);
/// A plug-in may be unloaded and another take its addresses.
const MAPPINGS_LAST: Duration = Duration::from_millis(20);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// Each call has two. All of them take about a third of a second.
const CALL_STOPS: u32 = 40_000;
/// The signal of such a stop.
const AT_CALL: c_int = libc::SIGTRAP | 0x80;
/// The next is expected this soon, which is too soon to sleep.
const CALL_GAP: Duration = Duration::from_micros(200);

/// By file: where each of its samples fell.
pub type SampledPlaces = BTreeMap<PathBuf, Vec<FileOffset>>;

/// Seconds by where they were spent.
#[derive(Default)]
pub struct Sampled {
    /// All that were seen loaded.
    pub files: BTreeMap<PathBuf, f64>,
    pub places: SampledPlaces,
    pub kernel: f64,
    pub outside_files: f64,
    pub samples: u64,
    /// Of all threads.
    pub ticks: Ticks,
}

#[derive(Default)]
struct TracedThread {
    /// The seconds that the sample stands for, from when it is asked to stop until it does.
    asked: Option<f64>,
    mappings: Option<(Instant, CodeMappings)>,
    /// Its CPU time at the last sample.
    cpu_seconds: f64,
    /// Those from before it was traced, and those that are counted already.
    ticks: Ticks,
}

#[derive(Default)]
pub struct Sampler {
    threads: FxHashMap<pid_t, TracedThread>,
    /// A held command is still a copy of ourselves.
    is_before_start: bool,
    /// How many more stops at system calls to ask for.
    call_stops: u32,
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

    /// A server is under load from the start, and has loaded its files by then.
    pub fn following_calls(self) -> Self {
        Self { call_stops: if self.is_before_start { CALL_STOPS } else { 0 }, ..self }
    }

    fn seize(&mut self, thread: pid_t) -> bool {
        let starts = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
        let options = starts | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT | libc::PTRACE_O_TRACESYSGOOD;
        let traced = || TracedThread { ticks: thread_state::ticks(thread).unwrap_or_default(), ..Default::default() };
        trace(libc::PTRACE_SEIZE as _, thread, options) && self.threads.insert(thread, traced()).is_none()
    }

    pub fn run(mut self, processes: &Watched) -> Sampled {
        let start = Instant::now();
        let (mut last_tick, mut last_news, mut nap) = (start, start, SHORTEST_NAP);
        while !processes.is_over() {
            let period = (start.elapsed() / 1000).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
            // A thread waits for us at each signal, fork and exit, and those come in bursts.
            if self.attend_next() {
                (last_news, nap) = (Instant::now(), Duration::ZERO);
            } else if self.call_stops > 0 && last_news.elapsed() < CALL_GAP && nap.is_zero() {
                thread::yield_now();
            } else {
                nap = (2 * nap).clamp(SHORTEST_NAP, SHORTEST_PERIOD);
            }
            if last_tick.elapsed() >= period {
                self.ask_running(last_tick.elapsed().min(2 * period).as_secs_f64());
                (last_tick, nap) = (Instant::now(), nap.min(SHORTEST_NAP));
            }
            thread::sleep(nap);
        }
        // A server has not ended yet.
        processes.members().into_iter().for_each(|pid| self.found.note(&CodeMappings::read(pid)));
        Vec::from_iter(self.threads.keys().copied()).into_iter().for_each(|id| self.count_ticks(id));
        self.found
    }

    fn ask_running(&mut self, seconds: f64) {
        for (&id, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.asked.is_none()) {
            if !self.is_before_start && thread_state::is_running(id) && trace(libc::PTRACE_INTERRUPT as _, id, 0) {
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
        let mut answer = (if self.call_stops > 0 { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT }, 0);
        match status >> 16 {
            0 if signal == AT_CALL => {
                self.call_stops = self.call_stops.saturating_sub(1);
                if thread_state::is_mapping_code(id) {
                    self.found.note(&CodeMappings::read(id));
                }
            }
            0 => answer.1 = signal,
            // Job control has stopped it, and it stays so.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => answer.0 = libc::PTRACE_LISTEN,
            libc::PTRACE_EVENT_STOP => asked.into_iter().for_each(|seconds| self.sample(id, seconds)),
            libc::PTRACE_EVENT_EXEC => {
                self.is_before_start = false;
                self.threads.entry(id).or_default().mappings = None;
                self.found.note(&CodeMappings::read(id));
            }
            libc::PTRACE_EVENT_EXIT if !self.is_before_start => {
                self.found.note(&CodeMappings::read(id));
                self.count_ticks(id);
            }
            _ => {}
        }
        trace(answer.0 as _, id, answer.1);
        true
    }

    fn count_ticks(&mut self, id: pid_t) {
        let Some(now) = thread_state::ticks(id) else { return };
        let before = std::mem::replace(&mut self.threads.entry(id).or_default().ticks, now);
        self.found.ticks.user += now.user.saturating_sub(before.user);
        self.found.ticks.kernel += now.kernel.saturating_sub(before.kernel);
    }

    fn sample(&mut self, id: pid_t, period: f64) {
        let Some(place) = thread_state::stop_place(id) else { return };
        let (thread, mut seconds) = (self.threads.entry(id).or_default(), period);
        // On a busy machine a thread may only have waited for a core, and is found in the same place again and again.
        if let Some(now) = thread_state::activity(id).map(|it| it.cpu_time.as_secs_f64()) {
            seconds = (2.0 * (now - std::mem::replace(&mut thread.cpu_seconds, now))).clamp(0.0, period);
        }
        let has_run = seconds >= period / 2.0;
        self.found.samples += u64::from(has_run);
        let StopPlace::Code(address) = place else {
            self.found.kernel += seconds;
            return;
        };
        let (address, known) = (RunningAddr::new(address), &mut thread.mappings);
        known.take_if(|(read, mappings)| read.elapsed() > MAPPINGS_LAST || mappings.at(address).is_none());
        let (_, mappings) = known.get_or_insert_with(|| {
            let mappings = CodeMappings::read(id);
            self.found.note(&mappings);
            (Instant::now(), mappings)
        });
        let place = mappings.at(address).flatten();
        if let Some((file, offset)) = place.filter(|_| has_run) {
            self.found.places.entry(file.into()).or_default().push(offset);
        }
        let file = place.and_then(|(file, _)| self.found.files.get_mut(file));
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

    /// The share of the time in the kernel. A thread tends to give way to us in a system call, which the samples then
    /// overrate. The kernel's own figures are better, unless rounding has eaten them, as it does with short processes.
    pub fn share_in_kernel(&self, cpu_seconds: f64) -> f64 {
        let ticks = (self.ticks.user + self.ticks.kernel) as f64;
        match self.seconds_in_code() {
            0.0 => f64::from(u8::from(self.kernel > 0.0)),
            _ if ticks >= (80.0 * cpu_seconds).max(20.0) => self.ticks.kernel as f64 / ticks,
            in_code => self.kernel / (self.kernel + in_code),
        }
    }

    pub fn seconds_in_code(&self) -> f64 {
        self.files.values().sum::<f64>() + self.outside_files
    }

    fn note(&mut self, mappings: &CodeMappings) {
        mappings.files().for_each(|file| _ = self.files.entry(file.clone()).or_default());
    }
}

fn threads_of(processes: &Watched) -> impl Iterator<Item = pid_t> {
    let tasks = processes.members().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    tasks.flatten().flatten().filter_map(|task| task.file_name().to_str()?.parse().ok())
}

/// Fails if the thread has been killed, which the next wait tells.
fn trace(request: libc::c_long, thread: pid_t, data: c_int) -> bool {
    // SAFETY: none of our requests takes a pointer.
    unsafe { libc::ptrace(request as _, thread, 0usize, data as usize) == 0 }
}
