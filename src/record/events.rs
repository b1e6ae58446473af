//! The kernel's timer events, and what to tell the user when it refuses them.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io};

use anyhow::anyhow;
use libc::pid_t;
use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};

use super::process::kernel_setting;
use crate::run::checked;

/// How much of the stack a sample holds. Of all memory, that changes soonest.
pub const STACK_BYTES: u32 = 16 << 10;

/// How threads are sampled.
#[derive(Clone, Copy)]
pub struct Sampling {
    /// In a thread's CPU time.
    pub period: Duration,
    pub registers: u64,
}

fn software_event(kind: u32) -> perf::perf_event_attr {
    let size = size_of::<perf::perf_event_attr>() as u32;
    let mut event =
        perf::perf_event_attr { type_: perf::PERF_TYPE_SOFTWARE, size, config: kind.into(), ..Default::default() };
    event.set_exclude_kernel(1);
    event.set_exclude_hv(1);
    event.set_use_clockid(1);
    event.clockid = libc::CLOCK_MONOTONIC;
    event
}

fn open(mut event: perf::perf_event_attr, thread: pid_t, core: usize) -> io::Result<OwnedFd> {
    // SAFETY: the description is live and states its size, and a new descriptor has no other owner.
    unsafe {
        let file = checked(perf_event_open(&mut event, thread, core as i32, -1, perf::PERF_FLAG_FD_CLOEXEC.into()))?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}

/// An event that counts nothing, to own the ring of a core. Unlike the recorded threads, it stays.
pub fn open_idle(core: usize) -> io::Result<OwnedFd> {
    open(software_event(perf::PERF_COUNT_SW_DUMMY), 0, core)
}

fn timer(sampling: Sampling, is_on: bool) -> perf::perf_event_attr {
    let mut event = software_event(perf::PERF_COUNT_SW_CPU_CLOCK);
    let fields =
        perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER;
    (event.sample_type, event.sample_regs_user, event.sample_stack_user) =
        (fields.into(), sampling.registers, STACK_BYTES);
    event.__bindgen_anon_1.sample_period = sampling.period.as_nanos() as u64;
    event.__bindgen_anon_2.wakeup_events = 1;
    event.set_disabled((!is_on).into());
    event
}

/// Samples of the thread, and of all that it goes on to start, go to the ring of `owner` until the result is closed.
///
/// The timer does not wait for an `exec`: every later `exec` would then turn it on again.
pub fn open_timer(sampling: Sampling, is_on: bool, thread: pid_t, core: usize, owner: &OwnedFd) -> io::Result<OwnedFd> {
    let mut event = timer(sampling, is_on);
    event.set_inherit(1);
    open_into(event, thread, core, owner)
}

/// A timer that turns itself off with its first sample, and is not inherited.
pub fn open_single_timer(sampling: Sampling, thread: pid_t, core: usize, owner: &OwnedFd) -> io::Result<OwnedFd> {
    let file = open_into(timer(sampling, false), thread, core, owner)?;
    // SAFETY: the descriptor is open.
    checked(unsafe { ioctls::REFRESH(file.as_raw_fd(), 1) }).map(|_| file)
}

/// Reports each thread and process that is born or ends, and is inherited.
pub fn open_watch(thread: pid_t, core: usize, owner: &OwnedFd) -> io::Result<OwnedFd> {
    let mut event = software_event(perf::PERF_COUNT_SW_DUMMY);
    event.set_task(1);
    event.set_inherit(1);
    open_into(event, thread, core, owner)
}

fn open_into(event: perf::perf_event_attr, thread: pid_t, core: usize, owner: &OwnedFd) -> io::Result<OwnedFd> {
    let file = open(event, thread, core)?;
    // SAFETY: both descriptors are open.
    checked(unsafe { ioctls::SET_OUTPUT(file.as_raw_fd(), owner.as_raw_fd()) }).map(|_| file)
}

/// Turns a timer on or off, with all that were inherited from it.
pub fn switch(timer: &OwnedFd, is_on: bool) {
    let request = if is_on { ioctls::ENABLE } else { ioctls::DISABLE };
    // SAFETY: the descriptor is open.
    unsafe { request(timer.as_raw_fd(), 0) };
}

/// Each thread takes two descriptors for each core, unless it has inherited its events.
pub fn allow_all_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to live values.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

/// Names what stands in the way of opening an event.
pub fn refusal(error: io::Error) -> anyhow::Error {
    anyhow!("cannot sample threads: {}", reason(&error, kernel_setting("perf_event_paranoid")))
}

fn reason(error: &io::Error, paranoia: Option<i32>) -> String {
    match (error.raw_os_error(), paranoia) {
        (Some(libc::EACCES | libc::EPERM), Some(level @ 3..)) => format!(
            "kernel.perf_event_paranoid is {level}; set it to 2, or give relayout CAP_PERFMON (CAP_SYS_ADMIN on Debian and Ubuntu)"
        ),
        (Some(libc::EACCES | libc::EPERM | libc::ENOSYS), Some(_)) => {
            "the security policy forbids perf_event_open; give \
            relayout or its container CAP_PERFMON, or allow the call in its seccomp profile"
                .into()
        }
        (Some(libc::ENOSYS), None) => "the kernel has no perf_event_open; it needs CONFIG_PERF_EVENTS".into(),
        (Some(libc::EMFILE), _) => "each needs two file descriptors for each core; raise `ulimit -Hn`".into(),
        _ => format!("perf_event_open: {error}"),
    }
}

/// Whether the processor can sample its own branches.
pub fn has_branch_stacks() -> bool {
    let mut units = fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten().flatten();
    units.any(|unit| fs::read_to_string(unit.path().join("caps/branches")).is_ok_and(|depth| depth.trim() != "0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_setting_or_the_capability() {
        let said = |code, paranoia| reason(&io::Error::from_raw_os_error(code), paranoia);
        assert!(said(libc::EACCES, Some(4)).starts_with("kernel.perf_event_paranoid is 4; set it to 2"));
        assert!(said(libc::EPERM, Some(2)).contains("seccomp") && said(libc::EPERM, Some(2)).contains("CAP_PERFMON"));
        assert!(said(libc::ENOSYS, None).contains("CONFIG_PERF_EVENTS"));
        assert!(said(libc::EMFILE, Some(2)).contains("ulimit"));
    }
}
