//! The timers of a recording: which threads have them, and when they run.

use std::io;
use std::mem::take;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::pid_t;

use super::events::{self, Sampling};
use super::family::{FamilyThread, ProcessFamily};
use super::looks::LookTimes;
use super::pace::Pace;
use super::process::Thread;
use super::restless::RestlessThreads;
use super::schedule;
use super::tracers::{Harvest, Tracers};
use crate::arch;
use crate::run::thread_state::{self, Activity};

/// The share of the allowance that goes to looking at all threads.
const FOR_LOOKING: f64 = 0.1;

/// Samples nothing until it is told what to follow. Closing its events, also by dying, is all it takes to let go.
pub struct Recorder {
    registers: u64,
    /// Each with the event that owns its ring.
    cores: Vec<(usize, Arc<OwnedFd>)>,
    family: ProcessFamily,
    looks: LookTimes,
    /// All threads but the restless have these, or have inherited them.
    timers: Vec<OwnedFd>,
    watches: Vec<OwnedFd>,
    /// Whether a thread was born while they were replaced, and so may have inherited only the old ones.
    may_have_missed: bool,
    /// Why they could not all be replaced.
    failure: Option<io::Error>,
    pace: Pace,
    restless: RestlessThreads,
    tracers: Tracers,
}

impl Recorder {
    /// `allowance` is the share that it may add to the time of each thread.
    pub fn start(allowance: f64) -> Result<Self> {
        let isa = arch::native_interpreter()?;
        let (mut tracers, mut family, mut cores) = (Tracers::new(isa)?, ProcessFamily::default(), Vec::new());
        for core in schedule::cores() {
            let owner = match events::open_idle(core) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                owner => Arc::new(owner.map_err(events::refusal)?),
            };
            tracers.attend(core, owner.clone())?;
            family.attend(core)?;
            cores.push((core, owner));
        }
        let (now, for_samples) = (Instant::now(), (1.0 - FOR_LOOKING) * allowance);
        Ok(Self {
            registers: isa.sampled_registers(),
            pace: Pace::new(for_samples, cores.len(), now),
            restless: RestlessThreads::new(for_samples, now),
            cores,
            family,
            looks: LookTimes::new(FOR_LOOKING * allowance, now),
            timers: Vec::new(),
            watches: Vec::new(),
            may_have_missed: false,
            failure: None,
            tracers,
        })
    }

    /// Starts a command, and follows it from its first instruction.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Child> {
        const CALLER: pid_t = 0;
        self.attach(CALLER).map_err(events::refusal)?;
        command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// Follows a process, the processes below it, and all that they start.
    pub fn follow_tree(&mut self, root: pid_t) -> Result<()> {
        let threads = Thread::all_of(root);
        ensure!(!threads.is_empty(), "there is no process {root}");
        threads.into_iter().try_for_each(Thread::ensure_readable)?;
        self.follow(&[root])
    }

    /// Follows these processes, those below them, and all that they start.
    pub fn follow(&mut self, processes: &[pid_t]) -> Result<()> {
        processes.iter().for_each(|&process| self.family.add(process));
        let all = self.family.look();
        self.replace_events(&all).map_err(events::refusal)
    }

    fn attach(&mut self, thread: pid_t) -> io::Result<()> {
        self.watches.extend(self.family.open_watches(thread)?);
        let sampling = Sampling { period: self.pace.period, registers: self.registers };
        for (core, owner) in &self.cores {
            self.timers.push(events::open_timer(sampling, self.pace.is_sampling, thread, *core, owner)?);
        }
        Ok(())
    }

    /// That is the only way to take away an event that a thread has inherited.
    fn replace_events(&mut self, all: &[FamilyThread]) -> io::Result<()> {
        events::allow_all_descriptors();
        self.timers.clear();
        let _until_there_are_new_ones = take(&mut self.watches);
        for &FamilyThread { thread, .. } in all {
            match if self.restless.contains(thread) { Ok(()) } else { self.attach(thread.id) } {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(_) if !thread.is_readable() => self.tracers.progress().was_refused.store(true, Relaxed),
                result => result?,
            }
        }
        self.may_have_missed = self.family.has_grown();
        Ok(())
    }

    /// Sorts the threads into the restless and the others.
    fn look(&mut self, now: Instant, has_births: bool) {
        let (before, all) = (schedule::own_cpu_time(), self.family.look());
        let sum = |restless: &RestlessThreads, is_restless: bool| -> Activity {
            all.iter().filter(|it| restless.contains(it.thread) == is_restless).map(|it| it.usage).sum()
        };
        self.pace.switch_rate = sum(&self.restless, false).switch_rate();
        let has_uncovered = self.may_have_missed || all.iter().any(|it| it.is_stranger);
        if self.restless.review(&all, now - self.looks.last) || has_uncovered {
            self.failure = self.replace_events(&all).err().or(self.failure.take());
        }
        let is_restless = sum(&self.restless, true).cpu_time > sum(&self.restless, false).cpu_time;
        self.tracers.progress().is_restless.store(is_restless, Relaxed);
        self.looks.note(now, schedule::own_cpu_time() - before, has_births);
    }

    /// Starts and ends the samples. Returns how soon to call it again at the latest.
    pub fn keep_pace(&mut self) -> Duration {
        let now = Instant::now();
        let has_births = self.family.has_grown();
        if self.looks.is_due(now, has_births) {
            self.look(now, has_births);
        }
        let progress = self.tracers.progress();
        let lost = Duration::from_nanos(progress.lost_nanoseconds.load(Relaxed));
        self.pace.observe(progress.samples.load(Relaxed), lost);
        let (was_sampling, left) = (self.pace.is_sampling, self.pace.advance(now));
        if self.pace.is_sampling != was_sampling {
            let before = schedule::own_cpu_time();
            self.timers.iter().for_each(|timer| events::switch(timer, self.pace.is_sampling));
            self.pace.charge(schedule::own_cpu_time() - before);
        }
        let open = |thread: Thread, period| {
            let core = thread_state::core(thread.id)?;
            let (_, owner) = self.cores.iter().find(|(own, _)| *own == core)?;
            let sampling = Sampling { period, registers: self.registers };
            events::open_single_timer(sampling, thread.id, core, owner).ok()
        };
        left.min(self.restless.advance(now, self.pace.sample_cost, open))
    }

    pub fn finish(self) -> Harvest {
        drop((self.timers, self.watches, self.restless));
        self.tracers.finish(self.failure.map(events::refusal))
    }
}
