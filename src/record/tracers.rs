//! The threads that turn samples into traces.
//!
//! A trace is only true while the memory that it reads is as it was at the sample. So each core has a thread that the
//! sample wakes, and that takes the core for a moment: the recorded thread waits as it would for any other. If another
//! core is idle, a thread there soon takes the trace over, with the pages read so far and any others as they then are.
//!
//! A large program needs more samples than that can pay for. So for a spell a core's thread moves to an idle core, and
//! takes *glimpses*: traces for which nothing waits.

use std::io::{self, PipeReader, PipeWriter};
use std::mem::swap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libc::pid_t;

use super::blocks::FileCounts;
use super::process::{Thread, rule_for_reading};
use super::ring::{Ring, TimerSample};
use super::run_ahead::RunAhead;
use super::schedule::{self, CoreSet, Elsewhere};
use super::trace::Trace;
use super::walk::{Halt, Manner};
use crate::arch::interpret::Interpret;

/// Room for a few samples, a whole number of pages of any size, and within what any user may lock.
const RING_SIZE: usize = 128 << 10;
/// How long a sample keeps its thread waiting if an idle core is ready to go on, and if none is.
const SHORT_PAUSE: Duration = Duration::from_micros(200);
const LONG_PAUSE: Duration = Duration::from_micros(500);
/// The longest that a trace goes on beside its thread.
const SEQUEL: Duration = Duration::from_millis(2);
/// The same for a glimpse, which has to be over before the next sample.
const GLIMPSE: Duration = Duration::from_micros(1600);
/// What a sample costs its thread besides any pause, in a virtual machine, where it costs most. For a glimpse that is
/// the interrupts. A pause adds two switches and colder caches.
pub const GLIMPSE_COST: Duration = Duration::from_micros(150);
const PAUSE_COST: Duration = Duration::from_micros(300);
/// The samples in a spell of pauses, and in one of glimpses.
const SPELLS: (u32, u32) = (4, 124);
/// After this, the thread has probably run on since its sample, and after that too far.
const PROMPT: Duration = Duration::from_micros(100);
const STALE: Duration = Duration::from_millis(10);
/// A thread that takes longer to wake has found no idle core.
const WAKING: Duration = Duration::from_micros(300);
/// For how long a worker may put off its rest, which a burst of samples calls for.
const STAMINA: Duration = Duration::from_millis(100);

/// What a recording has found.
pub struct Harvest {
    /// A file may be there several times.
    pub files: Vec<FileCounts>,
    pub samples: u64,
    /// Those that were not to keep their threads waiting.
    pub glimpses: u64,
    /// Those that were, but whose threads had run on.
    pub late_samples: u64,
    /// What it would take to read the processes that could not be read, if there were any.
    pub refusal: Option<String>,
    /// Why some threads went without timers for a while.
    pub failure: Option<anyhow::Error>,
}

/// Does a share of the work, and then rests, so that all threads together stay within one core.
struct Worker {
    run_ahead: RunAhead,
    trace: Box<Trace>,
    rests_until: Instant,
}

/// How a trace gets to an idle core.
#[derive(Default)]
struct Relay {
    /// When the second worker was first called for since it last woke, in nanoseconds of the monotonic clock; else 0.
    call: AtomicU64,
    /// Whether the first is at a trace, and whether the second waits for that.
    is_coming: AtomicBool,
    is_awaited: AtomicBool,
    /// With the time at which it was left, unless it has been taken.
    trace: Mutex<(Box<Trace>, Option<Instant>)>,
}

#[derive(Default)]
pub struct Progress {
    pub samples: AtomicU64,
    /// What they have cost their threads.
    pub lost_nanoseconds: AtomicU64,
    pub was_refused: AtomicBool,
    /// Most of the time goes to restless threads. No core then stays idle for a sequel, and no page as it is.
    pub is_restless: AtomicBool,
    glimpses: AtomicU64,
    late_samples: AtomicU64,
    /// A core has been idle, and much is left to find.
    wants_glimpses: AtomicBool,
}

struct Shared {
    isa: &'static dyn Interpret,
    /// Recorded threads never wait for a lock: a sample that finds one taken is dropped.
    first: Mutex<Worker>,
    second: Mutex<Worker>,
    relay: Relay,
    progress: Progress,
    is_over: AtomicBool,
}

/// They end when this is dropped.
pub struct Tracers {
    shared: Arc<Shared>,
    second: Arc<Elsewhere>,
    threads: Vec<JoinHandle<()>>,
    pipe: (Arc<PipeReader>, PipeWriter),
}

fn spawn(shared: &Arc<Shared>, work: impl FnOnce(&Shared) + Send + 'static) -> Result<JoinHandle<()>> {
    let shared = shared.clone();
    thread::Builder::new().spawn(move || work(&shared)).context("cannot start a thread")
}

impl Tracers {
    pub fn new(isa: &'static dyn Interpret) -> Result<Self> {
        let worker =
            || Mutex::new(Worker { run_ahead: RunAhead::new(isa), trace: Box::default(), rests_until: Instant::now() });
        let (relay, progress, is_over) = Default::default();
        let shared = Arc::new(Shared { isa, first: worker(), second: worker(), relay, progress, is_over });
        let (ended, end) = io::pipe().context("cannot make a pipe")?;
        let thread = spawn(&shared, Shared::continue_traces)?;
        Ok(Self { shared, second: Arc::new(Elsewhere::new(&thread)), threads: vec![thread], pipe: (ended.into(), end) })
    }

    /// `owner` is the event that owns the core's ring.
    pub fn attend(&mut self, core: usize, owner: Arc<OwnedFd>) -> Result<()> {
        let (ring, ended, second) = (Ring::map(&owner, RING_SIZE)?, self.pipe.0.clone(), self.second.clone());
        self.threads.push(spawn(&self.shared, move |shared| shared.attend(core, ring, &owner, &ended, &second))?);
        Ok(())
    }

    pub fn progress(&self) -> &Progress {
        &self.shared.progress
    }

    pub fn finish(self, failure: Option<anyhow::Error>) -> Harvest {
        let shared = self.shared.clone();
        drop(self);
        let Shared { first, second, progress, .. } = Arc::into_inner(shared).expect("the threads have ended");
        let counts =
            |worker: Mutex<Worker>| worker.into_inner().expect("no thread has panicked").run_ahead.into_counts();
        Harvest {
            files: [first, second].into_iter().flat_map(counts).collect(),
            samples: progress.samples.into_inner(),
            glimpses: progress.glimpses.into_inner(),
            late_samples: progress.late_samples.into_inner(),
            refusal: progress.was_refused.into_inner().then(rule_for_reading),
            failure,
        }
    }
}

impl Drop for Tracers {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Release);
        let _ = io::Write::write_all(&mut self.pipe.1, &[0]);
        // The second worker's thread goes last, since the others name it.
        for handle in self.threads.drain(..).rev() {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

impl Progress {
    fn wants_glimpses(&self) -> bool {
        self.wants_glimpses.load(Relaxed) && !self.is_restless.load(Relaxed)
    }
}

impl Worker {
    /// Rests for `factor` times as long as it has worked.
    fn advance(&mut self, manner: Manner, start: Instant, factor: u32, is_enough: &dyn Fn(Duration) -> bool) -> Halt {
        let halt = self.run_ahead.advance(&mut self.trace, manner, &|| is_enough(start.elapsed()));
        let rested = start.checked_sub(STAMINA).unwrap_or(start);
        self.rests_until = self.rests_until.max(rested) + start.elapsed().min(SEQUEL) * (factor + 1);
        halt
    }
}

impl Shared {
    /// The work of the thread on one core.
    fn attend(&self, core: usize, mut ring: Ring, owner: &OwnedFd, ended: &PipeReader, second: &Elsewhere) {
        let (others, mut is_away, mut spell) = (CoreSet::allowed().without(core), false, 0);
        schedule::take_turns_on(core);
        let (own, registers) = (std::process::id() as pid_t, self.isa.sampled_registers().count_ones() as usize);
        while schedule::await_input(owner, ended) {
            while let Some(sample) = ring.next_sample(registers) {
                // The thread that started the command has a timer too.
                if sample.thread.process == own {
                    continue;
                }
                let start = Instant::now();
                let lost = if is_away {
                    self.glimpse(&sample, start);
                    GLIMPSE_COST
                } else {
                    self.begin_trace(&sample, core, start, second);
                    // Beyond that, this thread has had to wait itself.
                    PAUSE_COST + start.elapsed().min(SEQUEL)
                };
                self.progress.lost_nanoseconds.fetch_add(lost.as_nanos() as u64, Relaxed);
                self.progress.samples.fetch_add(1, Relaxed);
                spell += 1;
                let is_due = if is_away { spell < SPELLS.1 } else { spell >= SPELLS.0 };
                let away = others.filter(|_| is_due && self.progress.wants_glimpses());
                if away.is_some() != is_away {
                    (is_away, spell) = (!is_away, 0);
                    away.map_or_else(|| schedule::take_turns_on(core), schedule::give_way_on);
                }
            }
        }
    }

    fn glimpse(&self, sample: &TimerSample, start: Instant) {
        self.progress.glimpses.fetch_add(1, Relaxed);
        if schedule::monotonic_time().saturating_sub(sample.time) > SEQUEL {
            return self.progress.wants_glimpses.store(false, Relaxed);
        }
        if let Some(mut worker) = self.second.try_lock().ok().filter(|worker| worker.rests_until <= start) {
            worker.trace.start(sample, self.isa);
            worker.advance(Manner::Glimpse, start, 1, &|time| time >= GLIMPSE);
        }
    }

    fn begin_trace(&self, sample: &TimerSample, core: usize, start: Instant, second: &Elsewhere) {
        let (relay, now) = (&self.relay, schedule::monotonic_time());
        let age = now.saturating_sub(sample.time);
        let is_waiting = age < PROMPT && schedule::current_core() == core;
        self.progress.late_samples.fetch_add((!is_waiting).into(), Relaxed);
        let worker = self.first.try_lock().ok();
        let Some(mut worker) = worker.filter(|worker| age < STALE && worker.rests_until <= start) else { return };
        relay.is_coming.store(true, Release);
        let is_restless = self.progress.is_restless.load(Relaxed);
        if !is_restless && relay.call.compare_exchange(0, now.as_nanos() as u64, Release, Relaxed).is_ok() {
            second.wake_beside(core);
        }
        worker.trace.start(sample, self.isa);
        let is_enough = |time| time >= if relay.is_awaited.load(Relaxed) { SHORT_PAUSE } else { LONG_PAUSE };
        let halt = worker.advance(Manner::Faithful, start, 2, &is_enough);
        self.note(halt, worker.trace.origin.thread);
        if halt == Halt::OutOfTime
            && let Ok(mut left) = relay.trace.try_lock()
        {
            swap(&mut left.0, &mut worker.trace);
            left.1 = Some(Instant::now());
        }
        relay.is_coming.store(false, Release);
    }

    fn note(&self, halt: Halt, thread: Thread) {
        if halt == Halt::NeverBegan && !thread.is_readable() {
            self.progress.was_refused.store(true, Relaxed);
        }
    }

    /// The work of the second worker's thread.
    fn continue_traces(&self) {
        schedule::give_way();
        let (relay, mut was_prompt) = (&self.relay, true);
        loop {
            let parked = schedule::monotonic_time();
            thread::park();
            if self.is_over.load(Acquire) {
                return;
            }
            let (call, start) = (Duration::from_nanos(relay.call.swap(0, Acquire)), Instant::now());
            let is_prompt = schedule::monotonic_time().saturating_sub(call.max(parked)) < WAKING;
            // Once may be luck: the turn of a busy core's thread happened to be over.
            let is_idle = std::mem::replace(&mut was_prompt, is_prompt) && is_prompt;
            let Ok(mut worker) = self.second.try_lock() else { continue };
            let has_much_to_find = worker.run_ahead.has_much_to_find();
            self.progress.wants_glimpses.store(is_idle && has_much_to_find, Relaxed);
            if !is_idle || worker.rests_until > start {
                continue;
            }
            relay.is_awaited.store(true, Relaxed);
            while relay.is_coming.load(Acquire) && start.elapsed() < LONG_PAUSE {
                std::hint::spin_loop();
            }
            relay.is_awaited.store(false, Relaxed);
            let Ok(mut left) = relay.trace.lock() else { return };
            if left.1.take().is_some_and(|time| time.elapsed() < WAKING) {
                swap(&mut left.0, &mut worker.trace);
                drop(left);
                let manner = if has_much_to_find { Manner::Persistent } else { Manner::Faithful };
                let halt = worker.advance(manner, start, 1, &|time| time >= SEQUEL);
                self.note(halt, worker.trace.origin.thread);
            }
        }
    }
}
