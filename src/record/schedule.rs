//! Where and when the recorder's threads run.

use std::io;
use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

/// All that could ever be on line.
pub fn cores() -> std::ops::Range<usize> {
    // SAFETY: the call has no pointers.
    0..unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize
}

pub fn current_core() -> usize {
    // SAFETY: the call has no arguments.
    unsafe { libc::sched_getcpu() as usize }
}

/// The clock of samples.
pub fn monotonic_time() -> Duration {
    time(libc::CLOCK_MONOTONIC)
}

pub fn own_cpu_time() -> Duration {
    time(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn time(clock: libc::clockid_t) -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::clock_gettime(clock, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

#[derive(Clone, Copy)]
pub struct CoreSet(libc::cpu_set_t);

impl CoreSet {
    /// Empty if the core is beyond what a set can hold.
    fn only(core: usize) -> Self {
        // SAFETY: all zeros is an empty set, and the core is within it.
        unsafe {
            let mut cores = zeroed();
            if core < libc::CPU_SETSIZE as usize {
                libc::CPU_SET(core, &mut cores);
            }
            Self(cores)
        }
    }

    /// Those that this thread may run on.
    pub fn allowed() -> Self {
        // SAFETY: all zeros is an empty set, and the size is that of the live value.
        unsafe {
            let mut cores = zeroed();
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut cores);
            Self(cores)
        }
    }

    /// `None` if there is no other.
    pub fn without(mut self, core: usize) -> Option<Self> {
        // SAFETY: the core is within the set.
        unsafe {
            if core < libc::CPU_SETSIZE as usize {
                libc::CPU_CLR(core, &mut self.0);
            }
            (libc::CPU_COUNT(&self.0) > 0).then_some(self)
        }
    }

    fn confine_caller(&self) {
        // SAFETY: the size is that of the live set.
        unsafe { libc::sched_setaffinity(0, size_of_val(&self.0), &self.0) };
    }
}

/// Keeps this thread on one core, where it is to take over as soon as it wakes. The scheduler favours a thread that
/// asks for short slices.
pub fn take_turns_on(core: usize) {
    /// Above the longest pause, and below the shortest usual slice.
    const SLICE: Duration = Duration::from_micros(600);
    // SAFETY: all zeros is a thread of no special kind, and the size is that of the live value.
    unsafe {
        let mut wishes: libc::sched_attr = zeroed();
        (wishes.size, wishes.sched_runtime) = (size_of_val(&wishes) as u32, SLICE.as_nanos() as u64);
        wishes.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
        libc::syscall(libc::SYS_sched_setattr, 0, &wishes, 0);
    }
    CoreSet::only(core).confine_caller();
}

/// A parked thread that is to run on another core than the one that wakes it. Left to itself, the scheduler passes over
/// idle virtual cores.
pub struct Elsewhere {
    thread: Thread,
    handle: libc::pthread_t,
    cores: CoreSet,
    avoided: AtomicUsize,
}

impl Elsewhere {
    /// The thread has the caller's cores, and must outlive every call that wakes it.
    pub fn new(thread: &JoinHandle<()>) -> Self {
        let (handle, cores) = (thread.as_pthread_t(), CoreSet::allowed());
        Self { thread: thread.thread().clone(), handle, cores, avoided: usize::MAX.into() }
    }

    /// Does nothing if there is no other core.
    pub fn wake_beside(&self, core: usize) {
        let Some(CoreSet(others)) = self.cores.without(core) else { return };
        if self.avoided.swap(core, Ordering::Relaxed) != core {
            // SAFETY: the size is that of the set, and the thread has not been joined.
            unsafe { libc::pthread_setaffinity_np(self.handle, size_of_val(&others), &others) };
        }
        self.thread.unpark();
    }
}

pub fn give_way_on(cores: CoreSet) {
    cores.confine_caller();
    give_way();
}

/// This thread will then never take a core from another by waking.
pub fn give_way() {
    // SAFETY: the pointer is to a live value, for which all zeros are valid.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &zeroed()) };
}

/// Waits for either file, and returns whether `end` is still open.
pub fn await_input(input: &impl AsRawFd, end: &io::PipeReader) -> bool {
    let mut files =
        [input.as_raw_fd(), end.as_raw_fd()].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    // SAFETY: the count is that of the live array.
    unsafe { libc::poll(files.as_mut_ptr(), files.len() as libc::nfds_t, -1) };
    files[1].revents == 0
}
