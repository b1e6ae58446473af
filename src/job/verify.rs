//! The job of proving an optimized file against its original.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::binary::Binary;
use crate::run::Monitor;
use crate::verify::{Report, verify_files};

/// Proves that an optimized binary behaves like its original. [`Optimize`](crate::Optimize) does this by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verify {
    /// The original.
    pub before: PathBuf,
    /// What was made of it, stripped or not.
    pub after: PathBuf,
}

impl Verify {
    /// A job for these two files.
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
