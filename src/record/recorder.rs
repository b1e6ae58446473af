//! The threads that turn samples into traces, and what they may cost.
//!
//! A trace is only true while the memory that it reads is as it was at the sample. So each core has a thread that the
//! sample wakes, and that takes the core for a moment: the recorded thread waits as it would for any other. When that
//! moment is over, a thread on an idle core goes on with the pages read so far, and takes any others as they then are.

use std::io::{self, PipeReader, PipeWriter};
use std::mem::swap;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::pid_t;

use super::blocks::FileCounts;
use super::events::{self, Followed, Sampling};
use super::pace::Pace;
use super::process::{Thread, cpu_time_and_switches, rule_for_reading};
use super::ring::{Ring, TimerSample};
use super::run_ahead::{Halt, RunAhead};
use super::schedule;
use super::trace::Trace;
use crate::arch::{self, interpret::Interpret};
use crate::run::descendants::each_descendant;

/// How long a sample keeps its thread waiting for the trace, if the timers run all the time.
const PAUSE: Duration = Duration::from_micros(50);
/// With no idle core to go on, so short a pause is spent on getting started. Pauses are then saved up for one this long.
const LONG_PAUSE: Duration = Duration::from_micros(500);
/// So many traces in a row that nobody has continued show that.
const UNAIDED: u32 = 3;
/// The most instructions in a trace. Further on, too much of the memory has changed.
const LENGTH: u32 = 20_000;
/// After this, the thread has probably run on since its sample, and after that too far.
const PROMPT: Duration = Duration::from_micros(100);
const STALE: Duration = Duration::from_millis(10);
/// A thread that takes longer to wake has found no idle core.
const WAKING: Duration = Duration::from_micros(200);
/// The longest that a trace goes on beside its thread.
const SEQUEL: Duration = Duration::from_millis(2);
/// The most samples that are left out to make up for a long pause.
const MAX_DEBT: u32 = 20;
/// Turning the timers of very many threads on or off may take only one part in so many of the time.
const TOGGLING: u32 = 100;

/// What a recording has found.
pub struct Harvest {
    /// A file may be there several times.
    pub files: Vec<FileCounts>,
    pub samples: u64,
    /// Those whose threads had run on.
    pub late_samples: u64,
    /// What it would take to read the processes that could not be read, if there were any.
    pub refusal: Option<String>,
}

/// Does a share of the work, and then rests, so that all threads together stay within one core.
struct Worker {
    run_ahead: RunAhead,
    trace: Box<Trace>,
    rests_until: Instant,
}

/// A trace on its way to an idle core.
#[derive(Default)]
struct Relay {
    trace: Box<Trace>,
    /// When it was left here, and on which core.
    left: Option<(Instant, usize)>,
}

struct Shared {
    isa: &'static dyn Interpret,
    /// Recorded threads never wait for these locks: a sample that finds one taken is dropped.
    first: Mutex<Worker>,
    relay: Mutex<Relay>,
    second: Mutex<Worker>,
    pause_nanoseconds: AtomicU64,
    /// The latest, until it has been looked at; else 0.
    sampled_thread: AtomicI32,
    /// The traces left in the relay since one last found an idle core.
    unaided: AtomicU32,
    samples: AtomicU64,
    late_samples: AtomicU64,
    was_refused: AtomicBool,
    is_over: AtomicBool,
}

/// Samples nothing until it is told what to follow. Closing its events, also by dying, is all it takes to let go.
pub struct Recorder {
    sampling: Sampling,
    /// Each with the event that owns its ring.
    cores: Vec<(usize, Arc<OwnedFd>)>,
    timers: Vec<OwnedFd>,
    pace: Pace,
    next_toggle: Instant,
    shared: Arc<Shared>,
    crew: Crew,
}

/// The recorder's threads, which end when this is dropped.
struct Crew {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    end: PipeWriter,
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Relaxed);
        let _ = io::Write::write_all(&mut self.end, &[0]);
        for handle in self.threads.drain(..) {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

impl Crew {
    fn spawn(&mut self, work: impl FnOnce(&Shared) + Send + 'static) -> Result<thread::Thread> {
        let shared = self.shared.clone();
        let handle = thread::Builder::new().spawn(move || work(&shared)).context("cannot start a thread")?;
        let thread = handle.thread().clone();
        self.threads.push(handle);
        Ok(thread)
    }
}

impl Recorder {
    pub fn start(frequency: u32) -> Result<Self> {
        let isa = arch::native_interpreter()?;
        let worker =
            || Mutex::new(Worker { run_ahead: RunAhead::new(isa), trace: Box::default(), rests_until: Instant::now() });
        let pause_nanoseconds = AtomicU64::new(PAUSE.as_nanos() as u64);
        let (relay, sampled_thread, unaided, samples, late_samples, was_refused, is_over) = Default::default();
        let shared = Arc::new(Shared {
            isa,
            first: worker(),
            relay,
            second: worker(),
            pause_nanoseconds,
            sampled_thread,
            unaided,
            samples,
            late_samples,
            was_refused,
            is_over,
        });
        let (ended, end) = io::pipe().context("cannot make a pipe")?;
        let (ended, mut crew) = (Arc::new(ended), Crew { shared: shared.clone(), threads: Vec::new(), end });
        let (second, mut cores) = (crew.spawn(Shared::continue_traces)?, Vec::new());
        for core in schedule::cores() {
            let owner = match events::open_idle(core) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                owner => Arc::new(owner.map_err(events::refusal)?),
            };
            cores.push((core, owner.clone()));
            let (ring, ended, second) = (Ring::map(&owner)?, ended.clone(), second.clone());
            crew.spawn(move |shared| shared.attend(core, ring, &owner, &ended, &second))?;
        }
        let sampling = Sampling { frequency, registers: isa.sampled_registers() };
        let now = Instant::now();
        Ok(Self {
            sampling,
            cores,
            timers: Vec::new(),
            pace: Pace::new(frequency, now),
            next_toggle: now,
            shared,
            crew,
        })
    }

    fn sample(&mut self, followed: Followed) -> io::Result<()> {
        for (core, owner) in &self.cores {
            self.timers.push(events::open_timer(self.sampling, followed, *core, owner)?);
        }
        Ok(())
    }

    /// Starts a command, and follows it from its first instruction.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Child> {
        self.sample(Followed::Children).map_err(events::refusal)?;
        command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// Follows a process, the processes below it, and all that they start.
    pub fn follow_tree(&mut self, root: pid_t) -> Result<()> {
        let threads = Thread::all_of(root);
        ensure!(!threads.is_empty(), "there is no process {root}");
        threads.into_iter().try_for_each(Thread::ensure_readable)?;
        let mut processes = vec![root];
        each_descendant(root, |descendant| processes.push(descendant.pid));
        self.follow(&processes)
    }

    /// Follows these processes, and all that they start.
    pub fn follow(&mut self, processes: &[pid_t]) -> Result<()> {
        events::allow_all_descriptors();
        let others = processes.iter().filter(|&&process| process != std::process::id() as pid_t);
        // All are listed first, since a thread that starts later has inherited its events.
        let threads: Vec<Thread> = others.flat_map(|&process| Thread::all_of(process)).collect();
        for thread in threads {
            match self.sample(Followed::Thread(thread.id)) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(_) if !thread.is_readable() => self.shared.was_refused.store(true, Relaxed),
                result => result.map_err(events::refusal)?,
            }
        }
        Ok(())
    }

    /// Call this many times a second, to keep down the cost to programs that often wait.
    pub fn keep_pace(&mut self) {
        let sampled = Some(self.shared.sampled_thread.swap(0, Relaxed)).filter(|&thread| thread != 0);
        if let Some((cpu_time, switches)) = sampled.and_then(cpu_time_and_switches) {
            self.pace.observe(cpu_time, switches);
            self.shared
                .pause_nanoseconds
                .store(PAUSE.div_f64(self.pace.share()).min(LONG_PAUSE).as_nanos() as u64, Relaxed);
        }
        let now = Instant::now();
        if now >= self.next_toggle && self.pace.advance(now) {
            let before = schedule::own_cpu_time();
            self.timers.iter().for_each(|timer| events::switch(timer, self.pace.is_sampling));
            self.next_toggle = now + (schedule::own_cpu_time() - before) * TOGGLING;
        }
    }

    pub fn finish(self) -> Harvest {
        let Self { timers, crew, shared, .. } = self;
        drop((timers, crew));
        let shared = Arc::into_inner(shared).expect("the threads have ended");
        let counts =
            |worker: Mutex<Worker>| worker.into_inner().expect("no thread has panicked").run_ahead.into_counts();
        Harvest {
            files: [shared.first, shared.second].into_iter().flat_map(counts).collect(),
            samples: shared.samples.into_inner(),
            late_samples: shared.late_samples.into_inner(),
            refusal: shared.was_refused.into_inner().then(rule_for_reading),
        }
    }
}

impl Worker {
    /// Rests for `factor` times as long as it has worked.
    fn advance(&mut self, start: Instant, limit: Duration, factor: u32) -> Halt {
        let halt = self.run_ahead.advance(&mut self.trace, LENGTH, start + limit);
        self.rests_until = start + start.elapsed().min(SEQUEL) * (factor + 1);
        halt
    }
}

impl Shared {
    /// The work of the thread on one core.
    fn attend(&self, core: usize, mut ring: Ring, owner: &OwnedFd, ended: &PipeReader, second: &thread::Thread) {
        schedule::take_turns_on(core);
        let own = std::process::id() as pid_t;
        // The credit is the seconds for which threads may yet be kept waiting.
        let (registers, mut credit) = (self.isa.sampled_registers().count_ones() as usize, 0.0);
        while schedule::await_input(owner, ended) {
            while let Some(sample) = ring.next(registers) {
                // The thread that started the command has a timer too.
                if sample.thread.process == own {
                    continue;
                }
                self.samples.fetch_add(1, Relaxed);
                self.sampled_thread.store(sample.thread.id, Relaxed);
                let (start, earned) = (Instant::now(), Duration::from_nanos(self.pause_nanoseconds.load(Relaxed)));
                let pause = if self.unaided.load(Relaxed) >= UNAIDED { LONG_PAUSE } else { earned };
                credit = LONG_PAUSE.as_secs_f64().min(credit + (earned + PAUSE / 4).as_secs_f64());
                if credit >= pause.as_secs_f64() && self.begin_trace(&sample, core, start, pause) {
                    self.unaided.fetch_add(1, Relaxed);
                    second.unpark();
                }
                credit -= start.elapsed().min(earned * MAX_DEBT).as_secs_f64();
            }
        }
    }

    /// Returns whether the trace was left in the relay.
    fn begin_trace(&self, sample: &TimerSample, core: usize, start: Instant, pause: Duration) -> bool {
        let age = schedule::monotonic_time().saturating_sub(sample.time);
        let is_waiting = age < PROMPT && schedule::current_core() == core;
        self.late_samples.fetch_add((!is_waiting).into(), Relaxed);
        let worker = self.first.try_lock().ok();
        let Some(mut worker) = worker.filter(|worker| age < STALE && worker.rests_until <= start) else { return false };
        worker.trace.start(sample, self.isa);
        let halt = if is_waiting { worker.advance(start, pause, 2) } else { Halt::OutOfTime };
        self.note(halt, &worker.trace);
        let Some(mut relay) = self.relay.try_lock().ok().filter(|_| halt == Halt::OutOfTime) else { return false };
        swap(&mut relay.trace, &mut worker.trace);
        relay.left = Some((Instant::now(), core));
        true
    }

    fn note(&self, halt: Halt, trace: &Trace) {
        if halt == Halt::NeverBegan && !trace.origin.thread.is_readable() {
            self.was_refused.store(true, Relaxed);
        }
    }

    fn continue_traces(&self) {
        schedule::give_way();
        let Ok(mut worker) = self.second.lock() else { return };
        while !self.is_over.load(Relaxed) {
            thread::park();
            let Ok(mut relay) = self.relay.lock() else { return };
            let Some((left, core)) = relay.left.take() else { continue };
            swap(&mut relay.trace, &mut worker.trace);
            drop(relay);
            let start = Instant::now();
            let has_idle_core = start - left < WAKING && schedule::current_core() != core;
            if has_idle_core {
                self.unaided.store(0, Relaxed);
            }
            if has_idle_core && worker.rests_until <= start {
                let halt = worker.advance(start, SEQUEL, 1);
                self.note(halt, &worker.trace);
            }
        }
    }
}
