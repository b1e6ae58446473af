//! The job of summing profiles and converting them.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::binary::{Binary, with_profiles};
use super::overlap::{ensure_apart, is_same};
use super::{Draft, Monitor, Replace};
use crate::profile::{self, Format, Input, Profile, counters};

/// Sums profiles of any formats into one file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Merge {
    pub inputs: Vec<Input>,
    pub output: PathBuf,
    pub format: Format,
    /// The binary to put the counts onto, which lets any kind of profile become any other.
    pub binary: Option<PathBuf>,
    /// The build that the profiles were taken on, if it is not `binary`.
    pub profiled: Option<PathBuf>,
}

impl Merge {
    pub fn new(inputs: Vec<Input>, output: impl Into<PathBuf>) -> Self {
        Self { inputs, output: output.into(), format: Format::Native, binary: None, profiled: None }
    }

    pub fn run(&self, monitor: &Monitor) -> Result<()> {
        monitor.step("merging");
        ensure_apart(&self.output, "a binary", self.binary.iter().chain(&self.profiled))?;
        if counters::is_live(&self.output) {
            let mut files = profile::list_files(&self.inputs)?;
            if let Some(own) = files.iter_mut().find(|file| is_same(&file.path, &self.output)) {
                own.weight -= 1;
                files.retain(|file| file.weight > 0);
                return self.add_to_counters(&files);
            }
        }
        let sum = self.sum()?;
        let mut draft = Draft::create(&self.output, Replace::Name, monitor)?;
        draft.write(|file| profile::write(&sum, self.format, file))?;
        draft.commit()
    }

    /// The output holds its own share of the sum already. It stays the file that programs count into.
    fn add_to_counters(&self, others: &[Input]) -> Result<()> {
        ensure!(
            self.format == Format::Native && self.binary.is_none(),
            "cannot write {}: instrumented programs count into it, which they could not once it is converted",
            self.output.display()
        );
        profile::read(&self.output)?;
        if others.is_empty() { Ok(()) } else { counters::add_sum(&self.output, &profile::merge(others)?) }
    }

    fn sum(&self) -> Result<Profile> {
        let Some(path) = &self.binary else { return profile::merge(&self.inputs) };
        let binary = Binary::open(path)?;
        let elf = binary.elf()?;
        let (program, profile) = with_profiles(&self.inputs, || binary.program(&elf))?;
        binary.blame(binary.matching(&program, &profile, self.profiled.as_deref())?.export(&program, self.format))
    }
}
