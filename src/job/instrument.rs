//! The job of making a counting copy of a binary.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::binary::Binary;
use super::inspect::count_reasons;
use super::{Draft, Monitor, Replace, Skip};
use crate::instrument::{Destination, instrument};

/// Writes a copy of a binary that adds its counts to a profile each time it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instrument {
    pub binary: PathBuf,
    pub output: PathBuf,
    /// Created if it is missing. Counts that it holds already are kept.
    pub profile: PathBuf,
    /// Whether threads lose no counts, at several times the cost.
    pub atomic: bool,
    pub skip: Skip,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstrumentSummary {
    pub functions: usize,
    pub functions_instrumented: usize,
    pub counters: u64,
    pub pinned_by_reason: BTreeMap<String, usize>,
}

impl Instrument {
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>, profile: impl Into<PathBuf>) -> Self {
        let (binary, output, profile) = (binary.into(), output.into(), profile.into());
        Self { binary, output, profile, atomic: false, skip: Skip::default() }
    }

    pub fn run(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        ensure!(self.profile != self.output, "{} cannot be both output and profile", self.output.display());
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let mut draft = Draft::create(&self.output, Replace::Name, monitor)?;
        let program = binary.rewritable(&elf, &self.skip)?;
        monitor.step("instrumenting");
        let instrumented = binary.blame(instrument(&program, &Destination::prepare(&self.profile)?, self.atomic))?;
        draft.write(|file| instrumented.output.write(file))?;
        draft.copy_mode(&binary.metadata, 0)?;
        draft.commit()?;
        Ok(InstrumentSummary {
            functions: program.functions.len(),
            functions_instrumented: instrumented.functions.len(),
            counters: instrumented.counters,
            pinned_by_reason: count_reasons(instrumented.pinned.iter().map(|&(_, pin)| pin)),
        })
    }
}
