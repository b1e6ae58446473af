//! Opening a binary and its profiles, with errors that name the file.

use std::fs::Metadata;
use std::path::Path;

use anyhow::{Context, Result};

use super::Skip;
use crate::elf::{Elf, MappedFile};
use crate::matching::Matching;
use crate::profile::{self, Input, Profile};
use crate::program::Program;

pub(super) struct Binary<'p> {
    pub path: &'p Path,
    pub file: MappedFile,
    pub metadata: Metadata,
}

impl<'p> Binary<'p> {
    pub fn open(path: &'p Path) -> Result<Self> {
        Ok(Self { path, file: MappedFile::open(path)?, metadata: path.metadata()? })
    }

    /// Puts the file's name before an error.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| self.path.display().to_string())
    }

    pub fn elf(&self) -> Result<Elf<'_>> {
        self.blame(Elf::parse(&self.file))
    }

    pub fn program<'a>(&self, elf: &'a Elf<'a>) -> Result<Program<'a>> {
        self.blame(Program::load(elf))
    }

    /// The program that a rewrite starts from.
    pub fn rewritable<'a>(&self, elf: &'a Elf<'a>, skip: &Skip) -> Result<Program<'a>> {
        let mut program = self.program(elf)?;
        self.blame(program.ensure_rewritable())?;
        skip.apply(&mut program);
        Ok(program)
    }

    /// Puts `profile` onto this binary's `program`. `profiled` is the build that it was taken on, if another.
    pub fn matching(&self, program: &Program, profile: &Profile, profiled: Option<&Path>) -> Result<Matching> {
        let Some(path) = profiled else { return self.blame(Matching::new(program, profile, None)) };
        let old = Binary::open(path)?;
        let elf = old.elf()?;
        self.blame(Matching::new(program, profile, Some(&old.program(&elf)?)))
    }
}

/// Runs `load` while the profiles are being read. If both fail, the error is that of `load`.
pub(super) fn with_profiles<T: Send>(
    inputs: &[Input],
    load: impl FnOnce() -> Result<T> + Send,
) -> Result<(T, Profile)> {
    let (loaded, profile) = rayon::join(load, || profile::merge(inputs));
    Ok((loaded?, profile?))
}
