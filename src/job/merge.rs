//! The job of summing profiles and converting them.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::binary::{Binary, with_profiles};
use super::draft::Draft;
use super::overlap::{ensure_apart, is_same};
use super::profiles::{self, Format, Input, Profile};
use super::skip::Skip;
use crate::profile::counters;
use crate::run::Monitor;

/// Sums profiles of any formats into one file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Merge {
    /// Profiles, or folders of them.
    pub inputs: Vec<Input>,
    /// May be one of the inputs.
    pub output: PathBuf,
    /// Of the output.
    pub format: Format,
    /// The binary to put the counts onto, which lets any kind of profile become any other.
    pub binary: Option<PathBuf>,
    /// The build that the profiles were taken on, if it is not `binary`.
    pub profiled: Option<PathBuf>,
}

impl Merge {
    /// A job that writes the native format.
    pub fn new(inputs: Vec<Input>, output: impl Into<PathBuf>) -> Self {
        Self { inputs, output: output.into(), format: Format::Native, binary: None, profiled: None }
    }

    /// Writes the output.
    pub fn run(&self, monitor: &Monitor) -> Result<()> {
        self.run_with_warnings(monitor).map(drop)
    }

    /// The same, and returns sentences for the user about the inputs.
    pub fn run_with_warnings(&self, monitor: &Monitor) -> Result<Vec<String>> {
        monitor.step("merging");
        ensure_apart(&self.output, "a binary", self.binary.iter().chain(&self.profiled))?;
        if counters::is_live(&self.output) {
            let mut files = profiles::list_files(&self.inputs)?;
            if let Some(own) = files.iter_mut().find(|file| is_same(&file.path, &self.output)) {
                own.weight -= 1;
                files.retain(|file| file.weight > 0);
                return self.add_to_counters(&files);
            }
        }
        let sum = self.sum()?;
        Draft::write_whole(&self.output, monitor, |file| profiles::write(&sum, self.format, file))?;
        Ok(sum.warnings())
    }

    /// The output holds its own share of the sum already. It stays the file that programs count into.
    fn add_to_counters(&self, others: &[Input]) -> Result<Vec<String>> {
        ensure!(
            self.format == Format::Native && self.binary.is_none(),
            "cannot write {}: instrumented programs count into it, which they could not once it is converted",
            self.output.display()
        );
        let mut warnings = profiles::read(&self.output)?.warnings();
        if !others.is_empty() {
            let (sum, mut stored) = (profiles::merge(others)?, Vec::new());
            profiles::write(&sum, Format::Native, &mut stored)?;
            counters::add_sum(&self.output, &stored)?;
            warnings.extend(sum.warnings());
        }
        Ok(warnings)
    }

    fn sum(&self) -> Result<Profile> {
        let Some(path) = &self.binary else { return profiles::merge(&self.inputs) };
        let binary = Binary::open(path)?;
        let elf = binary.elf()?;
        let ((program, pins), profile) = with_profiles(&self.inputs, || binary.load(&elf, &Skip::default()))?;
        let matching = binary.matching(&program, &pins, &profile, self.profiled.as_deref())?;
        Ok(Profile { losses: profile.losses, ..binary.blame(profiles::export(&matching, &program, self.format))? })
    }
}
