//! The processes below a process, as `/proc` shows them.
//!
//! Nothing here allocates, so a child of `fork` may use it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use bstr::ByteSlice;
use libc::{c_int, pid_t};

#[derive(Clone, Copy)]
pub struct Descendant {
    pub pid: pid_t,
    pub parent: pid_t,
    /// In clock ticks since boot.
    pub started: u64,
    /// The CPU time of the children that it has waited for.
    reaped_ticks: u64,
    /// The kernel then drops its children as they end, and their CPU time with them.
    pub ignores_children: bool,
}

impl Descendant {
    pub fn read(pid: pid_t) -> Option<Self> {
        let (mut path, mut line) = ([0; 32], [0; 1024]);
        write!(&mut path[..], "/proc/{pid}/stat").ok()?;
        let size = File::open(str::from_utf8(&path[..path.find_byte(0)?]).ok()?).ok()?.read(&mut line).ok()?;
        // The name, which is the second field, may hold anything.
        let fields = str::from_utf8(line.get(line[..size].rfind_byte(b')')? + 2..size)?).ok()?;
        let field = |number: usize| fields.split(' ').nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)? as pid_t,
            started: field(22)?,
            reaped_ticks: field(16)? + field(17)?,
            ignores_children: field(33)? >> (libc::SIGCHLD - 1) & 1 == 1,
        })
    }

    /// `None` if one of its ancestors has just ended.
    fn is_below(mut self, root: &Self) -> Option<bool> {
        while self.parent != root.pid {
            if self.parent <= 1 || self.started < root.started {
                return Some(false);
            }
            self = Self::read(self.parent)?;
        }
        Some(true)
    }

    /// So far, of all its threads and of the children that it has waited for.
    pub fn cpu_time(&self) -> Duration {
        let (mut clock, mut own) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the pointers are to live values.
        let ticks_a_second = unsafe {
            if libc::clock_getcpuclockid(self.pid, &mut clock) == 0 {
                libc::clock_gettime(clock, &mut own);
            }
            libc::sysconf(libc::_SC_CLK_TCK)
        };
        Duration::new(own.tv_sec as u64, own.tv_nsec as u32)
            + Duration::from_secs(self.reaped_ticks) / ticks_a_second as u32
    }
}

/// Whether `/proc` is there, and numbers processes as this one does.
pub fn are_visible() -> bool {
    let mut link = [0u8; 16];
    // SAFETY: the path is a C string, and the size is that of the buffer.
    let size = unsafe { libc::readlink(c"/proc/self".as_ptr(), link.as_mut_ptr().cast(), link.len()) };
    link.get(..size as usize).and_then(parse_number) == Some(std::process::id() as c_int)
}

/// Visits the children of `root`, their children and so on.
pub fn each_descendant(root: pid_t, mut visit: impl FnMut(Descendant)) {
    let (Some(root), Ok(all)) = (Descendant::read(root), File::open("/proc")) else { return };
    each_number_in(&all, |pid| {
        // A process whose parent ends gets another one.
        let place = |process: Descendant| Some(process.is_below(&root)?.then_some(process));
        let attempts = (0..4).map_while(|_| Descendant::read(pid));
        attempts.filter_map(place).next().flatten().into_iter().for_each(&mut visit);
    });
}

/// Visits the entries of a folder whose names are numbers.
pub fn each_number_in(folder: &File, mut visit: impl FnMut(c_int)) {
    const SIZE_AT: usize = std::mem::offset_of!(libc::dirent64, d_reclen);
    const NAME_AT: usize = std::mem::offset_of!(libc::dirent64, d_name);
    let mut buffer = [0u8; 4096];
    // SAFETY: the size is that of the buffer.
    while let size @ 1.. =
        unsafe { libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), buffer.as_mut_ptr(), buffer.len()) }
    {
        let mut entries = &buffer[..size as usize];
        while !entries.is_empty() {
            let entry;
            (entry, entries) = entries.split_at(u16::from_ne_bytes([entries[SIZE_AT], entries[SIZE_AT + 1]]).into());
            entry[NAME_AT..].split(|&byte| byte == 0).next().and_then(parse_number).into_iter().for_each(&mut visit);
        }
    }
}

fn parse_number(digits: &[u8]) -> Option<c_int> {
    str::from_utf8(digits).ok()?.parse().ok()
}
