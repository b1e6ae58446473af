//! The timers of a recording: which threads have them, and when they run.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::pid_t;

use super::events::{self, Sampling};
use super::pace::Pace;
use super::process::{Thread, cpu_time_and_switches};
use super::schedule;
use super::tracers::{Harvest, Tracers};
use crate::arch;
use crate::run::descendants::each_descendant;

/// Turning the timers of very many threads on or off may take only one part in so many of the time.
const TOGGLING: u32 = 100;

/// Samples nothing until it is told what to follow. Closing its events, also by dying, is all it takes to let go.
pub struct Recorder {
    sampling: Sampling,
    /// Each with the event that owns its ring.
    cores: Vec<(usize, Arc<OwnedFd>)>,
    timers: Vec<OwnedFd>,
    pace: Pace,
    next_toggle: Instant,
    tracers: Tracers,
}

impl Recorder {
    /// `allowance` is the share that it may add to the time of each thread.
    pub fn start(allowance: f64) -> Result<Self> {
        let isa = arch::native_interpreter()?;
        let (mut tracers, mut cores) = (Tracers::new(isa)?, Vec::new());
        for core in schedule::cores() {
            let owner = match events::open_idle(core) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                owner => Arc::new(owner.map_err(events::refusal)?),
            };
            tracers.attend(core, owner.clone())?;
            cores.push((core, owner));
        }
        let now = Instant::now();
        let pace = Pace::new(allowance, cores.len(), now);
        let sampling = Sampling { period: pace.period, registers: isa.sampled_registers() };
        Ok(Self { sampling, cores, timers: Vec::new(), pace, next_toggle: now, tracers })
    }

    fn sample(&mut self, thread: pid_t) -> io::Result<()> {
        for (core, owner) in &self.cores {
            self.timers.push(events::open_timer(self.sampling, thread, *core, owner)?);
        }
        Ok(())
    }

    /// Starts a command, and follows it from its first instruction.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Child> {
        const CALLER: pid_t = 0;
        self.sample(CALLER).map_err(events::refusal)?;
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
            match self.sample(thread.id) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(_) if !thread.is_readable() => self.tracers.progress().was_refused.store(true, Relaxed),
                result => result.map_err(events::refusal)?,
            }
        }
        Ok(())
    }

    /// Starts and ends the bursts of samples. Returns how soon to call it again at the latest.
    pub fn keep_pace(&mut self) -> Duration {
        let (now, progress) = (Instant::now(), self.tracers.progress());
        if now < self.next_toggle {
            return self.next_toggle - now;
        }
        let sampled = Some(progress.sampled_thread.swap(0, Relaxed)).filter(|&thread| thread != 0);
        if let Some((cpu_time, switches)) = sampled.and_then(cpu_time_and_switches) {
            self.pace.observe_switches(cpu_time, switches);
        }
        let paused = Duration::from_nanos(progress.paused_nanoseconds.load(Relaxed));
        self.pace.observe_pauses(progress.samples.load(Relaxed), paused);
        let (was_sampling, left) = (self.pace.is_sampling, self.pace.advance(now));
        if self.pace.is_sampling != was_sampling {
            let before = schedule::own_cpu_time();
            self.timers.iter().for_each(|timer| events::switch(timer, self.pace.is_sampling));
            self.next_toggle = now + (schedule::own_cpu_time() - before) * TOGGLING;
        }
        left
    }

    pub fn finish(self) -> Harvest {
        drop(self.timers);
        self.tracers.finish()
    }
}
