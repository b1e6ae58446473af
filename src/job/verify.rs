//! The job of proving an optimized file against its original.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Monitor;
use super::binary::Binary;
use crate::verify::{Report, verify_files};

/// Proves that an optimized binary behaves like its original. [`Optimize`](super::Optimize) does this by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verify {
    pub before: PathBuf,
    pub after: PathBuf,
}

impl Verify {
    pub fn new(before: impl Into<PathBuf>, after: impl Into<PathBuf>) -> Self {
        Self { before: before.into(), after: after.into() }
    }

    /// If the files differ in behaviour, the error holds a [`Failure`](crate::verify::Failure).
    pub fn run(&self, monitor: &Monitor) -> Result<Report> {
        monitor.step("verifying");
        let (before, after) = (Binary::open(&self.before)?, Binary::open(&self.after)?);
        before.elf().and(after.elf())?;
        verify_files(&before.file, &after.file)
            .with_context(|| format!("{} is not proven against {}", self.after.display(), self.before.display()))
    }
}
