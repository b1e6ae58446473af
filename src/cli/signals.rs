//! Ending on a signal with nothing left behind.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{ptr, thread};

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ, c_int};
use signal_hook::iterator::Signals;

use super::console::Console;

static STOP: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// For a job that can finish early: the first SIGINT only sets `stop`.
pub fn stop_first(stop: Arc<AtomicBool>) {
    let _ = STOP.set(stop);
}

pub fn clean_up_on_signals(console: &'static Console) -> Result<()> {
    // With SIGXFSZ caught, a write beyond the file size limit fails like one to a full disk.
    let caught = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = Signals::new(caught)?;
    thread::Builder::new().spawn(move || {
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            if signal == SIGINT && STOP.get().is_some_and(|stop| !stop.swap(true, Ordering::Relaxed)) {
                continue;
            }
            console.monitor.abandon(|| {
                console.clear_progress();
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            });
        }
    })?;
    Ok(())
}

/// `nohup` and a shell's `&` ask for some signals to be ignored.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only reads the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
