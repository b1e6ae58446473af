//! The job of making a counting copy of a binary.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use super::binary::Binary;
use super::draft::{self, Delivery, Draft};
use super::inspect::count_reasons;
use super::overlap::ensure_apart;
use super::skip::Skip;
use crate::arch::count::Increment;
use crate::bolt::command::numbered_profile;
use crate::instrument::{CounterFile, instrument};
use crate::program::Program;
use crate::run::{Monitor, Temporary};

/// Writes a copy of a binary that adds its counts to a profile each time it runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Instrument {
    /// An executable or a shared library.
    pub binary: PathBuf,
    /// If it names the input, that is kept as `NAME.original`.
    pub output: PathBuf,
    /// The file to count into, which several binaries may share.
    pub profile: PathBuf,
    /// When that is made.
    pub profile_file: ProfileFile,
    /// Whether threads lose no counts, at several times the cost.
    pub atomic: bool,
    /// The functions to leave alone.
    pub skip: Skip,
    /// How the output takes its place.
    pub delivery: Delivery,
}

/// When the profile comes to be, and under which name. The last two are what scripts written for BOLT expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProfileFile {
    /// Created now if it is missing. Counts that it holds already are kept.
    #[default]
    Kept,
    /// Removed now, and created by the first run.
    Fresh,
    /// Created by the first run, with `.NUMBER.fdata` added to its name. Each build has a number of its own.
    Numbered,
}

/// What [`Instrument`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstrumentSummary {
    /// In the binary.
    pub functions: usize,
    /// Those that got counters.
    pub functions_instrumented: usize,
    /// In all.
    pub counters: u64,
    /// How many of the others each reason pins.
    pub pinned_by_reason: BTreeMap<String, usize>,
    /// Sentences for the user.
    pub warnings: Vec<String>,
}

impl Instrument {
    /// A job with the default settings.
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>, profile: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), output: output.into(), profile: profile.into(), ..Self::default() }
    }

    /// Writes the output.
    pub fn run(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        ensure_apart(&self.profile, "a binary", [&self.binary, &self.output])?;
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let mut draft = Draft::create(&self.output, self.delivery.replace, monitor)?;
        let (program, pins) = binary.rewritable(&elf, &self.skip)?;
        monitor.step("instrumenting");
        let is_new = self.profile_file == ProfileFile::Kept && self.profile.symlink_metadata().is_err();
        let new_profile = is_new.then(|| monitor.temporary(|| Ok(self.profile.clone()))).transpose()?;
        let increment = if self.atomic { Increment::Atomic } else { Increment::Plain };
        let instrumented = binary.blame(instrument(&program, &pins, &self.counter_file(&program)?, increment))?;
        draft.write(|file| instrumented.output.write(file))?;
        draft.take_after(&self.binary, self.delivery.added_mode)?;
        // `optimize` is going to need the original.
        let mut warnings = Vec::new();
        let original = Draft::keeping(&self.binary, &self.output, &mut warnings, monitor)?;
        draft::commit(original.into_iter().chain([draft]).collect(), monitor)?;
        new_profile.into_iter().for_each(Temporary::keep);
        Ok(InstrumentSummary {
            functions: program.functions.len(),
            functions_instrumented: instrumented.functions.len(),
            counters: instrumented.counters,
            pinned_by_reason: count_reasons(instrumented.pinned.iter().map(|&(_, pin)| pin)),
            warnings,
        })
    }

    fn counter_file(&self, program: &Program) -> Result<CounterFile> {
        let profile = match self.profile_file {
            ProfileFile::Kept => return CounterFile::prepare(&self.profile),
            ProfileFile::Fresh => self.profile.clone(),
            ProfileFile::Numbered => numbered_profile(&self.profile, program.build()),
        };
        if self.profile_file == ProfileFile::Fresh && profile.is_file() {
            fs::remove_file(&profile).with_context(|| format!("cannot replace {}", profile.display()))?;
        }
        Ok(CounterFile { profile, guest: None })
    }
}
