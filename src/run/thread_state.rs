//! What `/proc` says about one thread. Each function yields nothing once the thread is gone.

use std::fs;
use std::time::Duration;

use bstr::ByteSlice;
use libc::pid_t;

/// Hundredths of a second on the CPU, rounded down.
#[derive(Clone, Copy, Default)]
pub struct Ticks {
    pub user: u64,
    pub kernel: u64,
}

/// What a thread has done.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub cpu_time: Duration,
    /// How often it has got a core.
    pub switches: u64,
}

impl std::iter::Sum for Activity {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let add = |a: Self, b: Self| Self { cpu_time: a.cpu_time + b.cpu_time, switches: a.switches + b.switches };
        all.fold(Self::default(), add)
    }
}

impl Activity {
    pub fn since(self, earlier: Self) -> Self {
        let cpu_time = self.cpu_time.saturating_sub(earlier.cpu_time);
        Self { cpu_time, switches: self.switches.saturating_sub(earlier.switches) }
    }

    /// In a second of CPU time.
    pub fn switch_rate(self) -> f64 {
        self.switches as f64 / self.cpu_time.as_secs_f64().max(1e-3)
    }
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

fn field(status: &str, number: usize) -> Option<u64> {
    status.split(' ').nth(number - 3)?.parse().ok()
}

pub fn ticks(thread: pid_t) -> Option<Ticks> {
    let fields = status(thread)?;
    Some(Ticks { user: field(&fields, 14)?, kernel: field(&fields, 15)? })
}

/// Where it has last run.
pub fn core(thread: pid_t) -> Option<usize> {
    Some(field(&status(thread)?, 39)? as usize)
}

/// Since it started; exact while it is stopped. Not every kernel counts this.
pub fn activity(thread: pid_t) -> Option<Activity> {
    let line = fs::read_to_string(format!("/proc/{thread}/task/{thread}/schedstat")).ok()?;
    let number = |index| line.split_whitespace().nth(index)?.parse().ok();
    Some(Activity { cpu_time: Duration::from_nanos(number(0).filter(|&time| time > 0)?), switches: number(2)? })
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
