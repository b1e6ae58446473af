//! Files in memory.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

/// The bytes of a file, mapped read-only.
pub struct MappedFile {
    bytes: Mmap,
    noted_bytes: AtomicU64,
}

impl MappedFile {
    /// Maps a regular file.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            // Asked first, since opening a pipe would block.
            ensure!(path.metadata()?.is_file(), "not a regular file");
            // SAFETY: like a linker, we rely on nobody rewriting an input while it is being read.
            Ok(Self { bytes: unsafe { Mmap::map(&File::open(path)?)? }, noted_bytes: AtomicU64::new(0) })
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn note_reading(&self, bytes: u64) {
        const PERIOD: u64 = 3 << 20;
        if self.noted_bytes.fetch_add(bytes, Relaxed) % PERIOD + bytes >= PERIOD {
            self.release_part(self);
        }
    }

    /// Gives the pages of these bytes back to the kernel, if they are the file's. They return when touched.
    pub(super) fn release_part(&self, bytes: &[u8]) {
        // The kernel maps this much around a page that is touched.
        const UNIT: usize = 1 << 16;
        let Some(offset) = bytes.first().and_then(|first| self.element_offset(first)) else { return };
        let (start, len) = (offset / UNIT * UNIT, offset % UNIT + bytes.len());
        // SAFETY: the mapping is read-only and backed by the file, so its content does not change.
        let _ = unsafe { self.bytes.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
    }
}

impl std::ops::Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
