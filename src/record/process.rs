//! Reading another process. Nothing here can write to it, stop it or signal it.

use std::fs::{self, File};
use std::io;

use anyhow::{Result, bail};
use libc::pid_t;

use crate::address::RunningAddr;
use crate::run::checked;
use crate::run::descendants::each_number_in;

#[derive(Clone, Copy, Default)]
pub struct Thread {
    pub process: pid_t,
    /// Everything is read by this, since a process's first thread may end before the others.
    pub id: pid_t,
}

impl Thread {
    pub fn all_of(process: pid_t) -> Vec<Self> {
        let mut threads = Vec::new();
        if let Ok(folder) = File::open(format!("/proc/{process}/task")) {
            each_number_in(&folder, |id| threads.push(Self { process, id }));
        }
        threads
    }

    /// Unlike `/proc/PID/mem`, the call refuses the registers of devices, where reading can have effects.
    pub fn read(self, start: RunningAddr, bytes: &mut [u8]) -> io::Result<()> {
        let here = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let there = libc::iovec { iov_base: start.get() as *mut _, iov_len: bytes.len() };
        // SAFETY: `here` describes a live buffer, and `there` is not of this process.
        let size = checked(unsafe { libc::process_vm_readv(self.id, &here, 1, &there, 1, 0) })?;
        if size as usize == bytes.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    pub fn is_readable(self) -> bool {
        let refusal = self.read(RunningAddr::ZERO, &mut [0]).err().and_then(|error| error.raw_os_error());
        !matches!(refusal, Some(libc::EPERM | libc::ENOSYS))
    }

    pub fn ensure_readable(self) -> Result<()> {
        if !self.is_readable() {
            bail!("cannot read the memory of process {}: {}", self.process, rule_for_reading());
        }
        Ok(())
    }

    /// glibc tells the kernel of a list that lies in the thread's descriptor.
    pub fn robust_list(self) -> Option<RunningAddr> {
        let (mut head, mut size) = (0u64, 0usize);
        // SAFETY: the pointers are to live words.
        unsafe { libc::syscall(libc::SYS_get_robust_list, self.id, &mut head, &mut size) };
        (head != 0).then(|| RunningAddr::new(head))
    }
}

/// The value of a setting below `kernel.`, if there is one.
pub fn kernel_setting(name: &str) -> Option<i32> {
    fs::read_to_string(format!("/proc/sys/kernel/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// What it takes to read a process that the kernel protects.
pub fn rule_for_reading() -> String {
    match kernel_setting("yama.ptrace_scope") {
        Some(3) => "kernel.yama.ptrace_scope is 3, which forbids that to everyone".into(),
        Some(scope @ 1..) => {
            format!("that takes CAP_SYS_PTRACE, or the same user and kernel.yama.ptrace_scope=0 (it is {scope})")
        }
        _ => "that takes CAP_SYS_PTRACE, unless it is of the same user and has never changed its privileges".into(),
    }
}

/// Whether all its threads have. Its parent need not have waited for it.
pub fn has_ended(process: pid_t) -> bool {
    let is_gone = |thread: Thread| {
        thread.read(RunningAddr::ZERO, &mut [0]).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
    };
    is_gone(Thread { process, id: process }) && Thread::all_of(process).into_iter().all(is_gone)
}
