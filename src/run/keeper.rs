//! A process between us and a server, from which no part of the server gets away.
//!
//! A daemon leaves its process group and its parent. The keeper is a subreaper, so such orphans become its children,
//! and all that the server starts stays below it. On SIGTERM, which it also gets if we are killed, it stops them all.
//! It is a fork that never calls `exec`, so it may neither allocate nor lock. It reports through shared memory.

use std::fs::File;
use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use anyhow::{Context, Result, ensure};
use libc::{c_int, pid_t};
use memmap2::MmapRaw;

use super::checked;
use super::descendants::{self, Descendant, each_descendant, each_number_in};
use super::monitor::ProcessGroup;

/// From SIGTERM to SIGKILL, and from that to giving up.
const GRACE: Duration = Duration::from_secs(5);
const CRASHES: [c_int; 7] =
    [libc::SIGSEGV, libc::SIGILL, libc::SIGBUS, libc::SIGFPE, libc::SIGTRAP, libc::SIGABRT, libc::SIGSYS];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kept {
    /// The keeper ends with the first process.
    Command,
    /// It ends with the last.
    Server,
}

/// All zeros at first.
struct Board {
    keeper: AtomicI32,
    first: AtomicI32,
    /// The first process waits before its `exec`.
    is_held: AtomicBool,
    /// The first status that means a failure.
    failure: AtomicI32,
    /// The CPU time of the processes that the keeper has waited for.
    reaped_microseconds: AtomicU64,
    is_empty: AtomicBool,
}

/// Our hold on a keeper.
#[derive(Clone)]
pub struct Keeper(Arc<MmapRaw>);

impl Keeper {
    /// Makes spawning `command` start a keeper, with the program as its first process. What is added to `command`
    /// with `pre_exec` after this concerns only the program.
    pub fn attach(command: &mut Command, kept: Kept) -> Result<Self> {
        ensure!(descendants::are_visible(), "cannot follow the command's processes, since /proc does not show them");
        let share = || {
            let file = tempfile::tempfile()?;
            io::Write::write_all(&mut &file, &[0; size_of::<Board>()])?;
            MmapRaw::map_raw(&file)
        };
        let keeper = Self(Arc::new(share().context("cannot create a temporary file")?));
        let (own, owner) = (keeper.clone(), std::process::id() as pid_t);
        // SAFETY: this only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || own.board().split(kept, owner)) };
        Ok(keeper)
    }

    fn board(&self) -> &Board {
        // SAFETY: the mapping is aligned, large enough and lives as long, and any bytes that it gets are atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn hold(&self, is_held: bool) {
        self.board().is_held.store(is_held, SeqCst);
    }

    /// Once there is one.
    pub fn first(&self) -> Option<pid_t> {
        Some(self.board().first.load(SeqCst)).filter(|&pid| pid > 0)
    }

    /// The processes that live now.
    pub fn members(&self) -> Vec<Descendant> {
        let mut members = Vec::new();
        if !self.is_empty() {
            each_descendant(self.board().keeper.load(SeqCst), |member| members.push(member));
        }
        members
    }

    /// Of all processes so far.
    pub fn cpu_time(&self) -> Duration {
        let reaped = Duration::from_micros(self.board().reaped_microseconds.load(SeqCst));
        reaped + self.members().iter().map(Descendant::cpu_time).sum::<Duration>()
    }

    /// A crash of any process that the keeper has waited for, or the failure of the first or last before it was told
    /// to stop.
    pub fn failure(&self) -> Option<ExitStatus> {
        Some(ExitStatus::from_raw(self.board().failure.load(SeqCst))).filter(|status| !status.success())
    }

    /// Whether all processes have ended.
    pub fn is_empty(&self) -> bool {
        self.board().is_empty.load(SeqCst)
    }
}

/// Has the keeper that leads `group` stop its processes, and returns once it has ended. It is left to be waited for.
pub fn dismiss(group: ProcessGroup) {
    // SAFETY: the pointer is to a live value, for which all zeros are valid.
    unsafe {
        libc::kill(group.leader, libc::SIGTERM);
        while libc::waitid(libc::P_PID, group.leader as libc::id_t, &mut zeroed(), libc::WEXITED | libc::WNOWAIT) < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
    }
}

impl Board {
    /// Forks, and returns only in the process that is to become the program.
    fn split(&self, kept: Kept, owner: pid_t) -> io::Result<()> {
        // SAFETY: the pointers are null or to live values, for which all zeros are valid.
        unsafe {
            let (mut all, mut usual) = (zeroed(), zeroed());
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, &mut usual);
            checked(libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong))?;
            checked(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong))?;
            if libc::getppid() != owner {
                libc::_exit(1);
            }
            self.keeper.store(libc::getpid(), SeqCst);
            if let first @ 1.. = checked(libc::fork())? {
                close_all_files();
                self.keep(first, kept);
                libc::_exit(0);
            }
            // A server may signal its whole group.
            if kept == Kept::Server {
                libc::setpgid(0, 0);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &usual, ptr::null_mut());
            self.first.store(libc::getpid(), SeqCst);
        }
        while self.is_held.load(SeqCst) {
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    fn keep(&self, first: pid_t, kept: Kept) {
        let (mut is_dismissed, mut stopped_at) = (false, None::<Instant>);
        loop {
            let (mut status, mut last) = (0, 0);
            // SAFETY: the pointer is to a live value.
            while let pid @ (-1 | 1..) = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                if pid < 0 {
                    self.fail_with(if stopped_at.is_none() { last } else { 0 });
                    return self.is_empty.store(true, SeqCst);
                }
                self.reaped_microseconds.store(reaped_microseconds(), SeqCst);
                let is_crash = libc::WIFSIGNALED(status) && CRASHES.contains(&libc::WTERMSIG(status));
                match kept {
                    Kept::Command if pid == first => return self.fail_with(status),
                    Kept::Server if is_crash || (pid == first && stopped_at.is_none()) => self.fail_with(status),
                    _ => last = status,
                }
            }
            match stopped_at.map(|time| time.elapsed()) {
                None if is_dismissed => {
                    stopped_at = Some(Instant::now());
                    self.signal_all(&[libc::SIGTERM, libc::SIGCONT]);
                }
                // They belong to another user, or are stuck in the kernel.
                Some(waited) if waited > 2 * GRACE => return,
                Some(waited) if waited > GRACE => self.signal_all(&[libc::SIGKILL]),
                _ => {}
            }
            is_dismissed |= next_signal(stopped_at.map(|_| Duration::from_millis(20))) == libc::SIGTERM;
        }
    }

    fn fail_with(&self, status: c_int) {
        let _ = self.failure.compare_exchange(0, status, SeqCst, SeqCst);
    }

    fn signal_all(&self, signals: &[c_int]) {
        each_descendant(self.keeper.load(SeqCst), |member| {
            for &signal in signals {
                // SAFETY: no pointers are involved.
                unsafe { libc::kill(member.pid, signal) };
            }
        });
    }
}

/// Among them is the pipe whose closing tells our side that the program has started.
fn close_all_files() {
    let Ok(open) = File::open("/proc/self/fd") else { return };
    each_number_in(&open, |descriptor| {
        if descriptor != open.as_raw_fd() {
            // SAFETY: the keeper never returns to the code that owns them.
            unsafe { libc::close(descriptor) };
        }
    });
}

/// Waits for SIGCHLD or SIGTERM, which are blocked. A limit is under a second.
fn next_signal(limit: Option<Duration>) -> c_int {
    let limit = limit.map(|limit| libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() });
    // SAFETY: the pointers are null or to live values, and all zeros is an empty set.
    unsafe {
        let mut awaited = zeroed();
        libc::sigaddset(&mut awaited, libc::SIGCHLD);
        libc::sigaddset(&mut awaited, libc::SIGTERM);
        libc::sigtimedwait(&awaited, ptr::null_mut(), limit.as_ref().map_or(ptr::null(), ptr::from_ref))
    }
}

fn reaped_microseconds() -> u64 {
    // SAFETY: all zeros is a valid record.
    let mut used: libc::rusage = unsafe { zeroed() };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut used) };
    [used.ru_utime, used.ru_stime].iter().map(|time| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64).sum()
}
