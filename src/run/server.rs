//! Waiting for a server to be ready.

use std::thread;
use std::time::{Duration, Instant};

use super::keeper::Keeper;
use super::ready::Ready;

/// How long a server may take to start, besides the time in which it computes. A counting copy is slow, and so is a
/// busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// The limit for one that computes without end, as a multiple of the patience.
const MOST_PATIENT: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Accepts,
    Ended,
    Late,
}

pub fn await_ready(keeper: &Keeper, ready: &Ready, patience: Duration) -> Awaited {
    let (start, mut limit) = (Instant::now(), patience);
    loop {
        if keeper.is_empty() || keeper.failure().is_some() {
            return Awaited::Ended;
        }
        if ready.accepts() {
            return Awaited::Accepts;
        }
        if start.elapsed() > limit {
            limit = (patience + keeper.cpu_time()).min(patience * MOST_PATIENT);
            if start.elapsed() > limit {
                return Awaited::Late;
            }
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(500), Duration::from_millis(50)));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::super::keeper::{Kept, dismiss};
    use super::super::monitor::ProcessGroup;
    use super::*;

    #[test]
    fn a_server_that_never_accepts_is_given_up_and_stopped() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        let keeper = Keeper::attach(command.args(["-c", "setsid sleep 600 &"]).process_group(0), Kept::Server).unwrap();
        let mut child = command.spawn().unwrap();
        let awaited = await_ready(&keeper, &Ready::Unix(folder.path().join("socket")), Duration::from_millis(100));
        assert_eq!(awaited, Awaited::Late);
        assert!(!keeper.members().is_empty());
        dismiss(ProcessGroup { leader: child.id() as libc::pid_t });
        assert!(keeper.is_empty() && keeper.failure().is_none() && child.wait().unwrap().success());
    }
}
