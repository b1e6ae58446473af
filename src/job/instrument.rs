//! The job of making a counting copy of a binary.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use super::binary::Binary;
use super::inspect::count_reasons;
use super::monitor::Temporary;
use super::overlap::{ensure_apart, keep_source};
use super::{Delivery, Draft, Monitor, Skip};
use crate::instrument::{Destination, instrument};
use crate::program::Program;

/// Writes a copy of a binary that adds its counts to a profile each time it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instrument {
    pub binary: PathBuf,
    pub output: PathBuf,
    pub profile: PathBuf,
    pub profile_file: ProfileFile,
    /// Whether threads lose no counts, at several times the cost.
    pub atomic: bool,
    pub skip: Skip,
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

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstrumentSummary {
    pub functions: usize,
    pub functions_instrumented: usize,
    pub counters: u64,
    pub pinned_by_reason: BTreeMap<String, usize>,
    pub warnings: Vec<String>,
}

impl Instrument {
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>, profile: impl Into<PathBuf>) -> Self {
        let (binary, output, profile) = (binary.into(), output.into(), profile.into());
        Self {
            binary,
            output,
            profile,
            profile_file: ProfileFile::Kept,
            atomic: false,
            skip: Skip::default(),
            delivery: Delivery::default(),
        }
    }

    pub fn run(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        ensure_apart(&self.profile, "a binary", [&self.binary, &self.output])?;
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let mut draft = Draft::create(&self.output, self.delivery.replace, monitor)?;
        let program = binary.rewritable(&elf, &self.skip)?;
        monitor.step("instrumenting");
        let is_new = self.profile_file == ProfileFile::Kept && self.profile.symlink_metadata().is_err();
        let new_profile = is_new.then(|| monitor.temporary(|| Ok(self.profile.clone()))).transpose()?;
        let instrumented = binary.blame(instrument(&program, &self.destination(&program)?, self.atomic))?;
        draft.write(|file| instrumented.output.write(file))?;
        draft.take_after(&self.binary, self.delivery.added_mode)?;
        // `optimize` is going to need the original.
        let warnings = keep_source(&self.binary, &self.output, monitor)?.into_iter().collect();
        draft.commit()?;
        new_profile.into_iter().for_each(Temporary::keep);
        Ok(InstrumentSummary {
            functions: program.functions.len(),
            functions_instrumented: instrumented.functions.len(),
            counters: instrumented.counters,
            pinned_by_reason: count_reasons(instrumented.pinned.iter().map(|&(_, pin)| pin)),
            warnings,
        })
    }

    fn destination(&self, program: &Program) -> Result<Destination> {
        // Above every process id, so that no file which BOLT's runtime left behind has the name.
        const LOWEST_NUMBER: u64 = 1_000_000_000;
        let mut profile = self.profile.clone();
        match self.profile_file {
            ProfileFile::Kept => return Destination::prepare(&profile),
            ProfileFile::Fresh if profile.is_file() => {
                fs::remove_file(&profile).with_context(|| format!("cannot replace {}", profile.display()))?;
            }
            ProfileFile::Fresh => {}
            ProfileFile::Numbered => {
                profile.as_mut_os_string().push(format!(".{}.fdata", LOWEST_NUMBER + program.build() % LOWEST_NUMBER));
            }
        }
        Ok(Destination { profile, guest: None })
    }
}
