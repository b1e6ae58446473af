//! What `/proc` says about one thread. Each function yields nothing once the thread is gone.

use std::fs;

use bstr::ByteSlice;
use libc::pid_t;

/// Hundredths of a second on the CPU, rounded down.
#[derive(Clone, Copy, Default)]
pub struct Ticks {
    pub user: u64,
    pub kernel: u64,
}

/// Where a stopped thread is.
pub enum StopPlace {
    SystemCall,
    Code(u64),
}

/// From the third field on. The second is the name, which may hold anything.
fn status(thread: pid_t) -> Option<String> {
    let line = fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    Some(line.rsplit_once_str(") ")?.1.to_str().ok()?.into())
}

/// Or only waits for a core.
pub fn is_running(thread: pid_t) -> bool {
    status(thread).is_some_and(|fields| fields.starts_with('R'))
}

pub fn ticks(thread: pid_t) -> Option<Ticks> {
    let fields = status(thread)?;
    let field = |number: usize| fields.split(' ').nth(number - 3)?.parse().ok();
    Some(Ticks { user: field(14)?, kernel: field(15)? })
}

/// Exact while the thread is stopped. Not every kernel counts this.
pub fn cpu_seconds(thread: pid_t) -> Option<f64> {
    let line = fs::read_to_string(format!("/proc/{thread}/task/{thread}/schedstat")).ok()?;
    line.split(' ').next()?.parse().ok().filter(|&nanoseconds: &f64| nanoseconds > 0.0).map(|it| it / 1e9)
}

pub fn stop_place(thread: pid_t) -> Option<StopPlace> {
    // The number of the system call, or -1, comes first, and the program counter last.
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let address = u64::from_str_radix(line.trim_end().rsplit_once(" 0x")?.1, 16).ok()?;
    Some(if line.starts_with("-1 ") { StopPlace::Code(address) } else { StopPlace::SystemCall })
}

/// Whether a thread that is stopped at a system call maps a file with the right to execute it.
pub fn is_mapping_code(thread: pid_t) -> bool {
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
    let mut words = line.split(' ');
    let is_mapping = words.next().and_then(|number| number.parse().ok()) == Some(libc::SYS_mmap);
    let has = |word: Option<&str>, bit| {
        word.and_then(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok())
            .is_some_and(|it| it & bit as u64 != 0)
    };
    is_mapping && has(words.nth(2), libc::PROT_EXEC) && !has(words.next(), libc::MAP_ANONYMOUS)
}
