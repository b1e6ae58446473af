//! Any bytes as a binary: headers, symbols, relocations, unwind and exception tables, code, DWARF and our address map.

#![no_main]

use std::sync::Once;

use relayout::{Compare, Instrument, Monitor, Optimize, ProfileFile};

/// Padding for a huge alignment is legal, and of no interest.
const MAX_OUTPUT: u64 = 16 << 20;

/// Makes a write beyond [`MAX_OUTPUT`] an error like that of a full disk.
fn limit_file_size() {
    // SAFETY: the pointer is to a live value, and no handler is installed.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: MAX_OUTPUT, rlim_max: MAX_OUTPUT });
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    static LIMIT: Once = Once::new();
    LIMIT.call_once(limit_file_size);
    let (folder, monitor) = (tempfile::tempdir().unwrap(), Monitor::default());
    let binary = folder.path().join("binary");
    std::fs::write(&binary, data).unwrap();

    let _ = Compare::new(&binary, &binary).run(&monitor);
    let mut instrument = Instrument::new(&binary, "/dev/null", folder.path().join("profile"));
    instrument.profile_file = ProfileFile::Fresh;
    let _ = instrument.run(&monitor);
    // Nothing is written beside a device, whatever paths the debug information names.
    let mut optimize = Optimize::new(&binary, "/dev/null");
    optimize.assume_hot = true;
    let _ = optimize.run(&monitor);
});
