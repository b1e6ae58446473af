//! Adding to a counter file that programs may be counting into.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::{Kind, LARGEST_PAGE, RECORD_HEADER_SIZE, is_counter_file, record_header, records};
use crate::elf::MappedFile;
use crate::profile::{self, Format, Profile};

/// Whether instrumented programs would count into the file at `path`.
pub fn is_live(path: &Path) -> bool {
    let mut start = [0; 8];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && is_counter_file(&start)
}

/// Appends the counts of `sum`, in the way that an instrumented program appends its records.
pub fn add_sum(path: &Path, sum: &Profile) -> Result<()> {
    let mut content = Vec::new();
    profile::write(sum, Format::Native, &mut content)?;
    let append = || {
        let file = OpenOptions::new().write(true).open(path)?;
        lock_first_byte(&file)?;
        let end = records(&MappedFile::open(path)?)?.iter().map(|record| record.len).sum::<u64>();
        let header = record_header(Kind::Sum.tag(xxh3_64(&content)), content.len() as u64, LARGEST_PAGE);
        let write = || {
            file.write_all_at(&content, end + RECORD_HEADER_SIZE)?;
            file.set_len(end + (RECORD_HEADER_SIZE + content.len() as u64).next_multiple_of(LARGEST_PAGE))?;
            file.write_all_at(&header, end)
        };
        anyhow::Ok(write().inspect_err(|_| drop(file.set_len(end)))?)
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

/// The lock ends when the file is closed.
fn lock_first_byte(file: &File) -> io::Result<()> {
    let lock =
        libc::flock { l_type: libc::F_WRLCK as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the pointer is to a live value.
    let failed = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &lock) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
