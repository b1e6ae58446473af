//! The job of summing profiles and converting them.

use std::path::PathBuf;

use anyhow::Result;

use super::binary::{Binary, with_profiles};
use super::{Draft, Monitor, Replace};
use crate::profile::{self, Format, Input, Profile};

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
        let sum = self.sum()?;
        let mut draft = Draft::create(&self.output, Replace::Name, monitor)?;
        draft.write(|file| profile::write(&sum, self.format, file))?;
        draft.commit()
    }

    fn sum(&self) -> Result<Profile> {
        let Some(path) = &self.binary else { return profile::merge(&self.inputs) };
        let binary = Binary::open(path)?;
        let elf = binary.elf()?;
        let (program, profile) = with_profiles(&self.inputs, || binary.program(&elf))?;
        binary.blame(binary.matching(&program, &profile, self.profiled.as_deref())?.export(&program, self.format))
    }
}
