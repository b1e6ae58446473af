//! Files in memory.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

/// The bytes of a file, mapped read-only.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps a regular file.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            // Asked first, since opening a pipe would block.
            ensure!(path.metadata()?.is_file(), "not a regular file");
            // SAFETY: like a linker, we rely on nobody rewriting an input while it is being read.
            Ok(Self(unsafe { Mmap::map(&File::open(path)?)? }))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Gives the pages read so far back to the kernel; they return when touched.
    pub(crate) fn release(&self) {
        // SAFETY: the mapping is read-only and backed by the file, so its content does not change.
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

impl std::ops::Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
