//! Opening a binary and its profiles, with errors that name the file.

use std::path::Path;

use anyhow::{Context, Result};

use super::profiles::{self, Input, Profile};
use super::skip::Skip;
use crate::elf::{Elf, MappedFile};
use crate::matching::{MatchTarget, Matching};
use crate::program::{Pins, Program};

pub struct Binary<'p> {
    pub path: &'p Path,
    pub file: MappedFile,
}

impl<'p> Binary<'p> {
    pub fn open(path: &'p Path) -> Result<Self> {
        Ok(Self { path, file: MappedFile::open(path)? })
    }

    /// Puts the file's name before an error.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| self.path.display().to_string())
    }

    pub fn elf(&self) -> Result<Elf<'_>> {
        self.blame(Elf::parse(&self.file))
    }

    /// The program, with its own pins and those that the user asks for.
    pub fn load<'a>(&self, elf: &'a Elf<'a>, skip: &Skip) -> Result<(Program<'a>, Pins)> {
        let program = self.blame(Program::load(elf))?;
        let pins = skip.pins(&program);
        Ok((program, pins))
    }

    /// The same for a rewrite to start from.
    pub fn rewritable<'a>(&self, elf: &'a Elf<'a>, skip: &Skip) -> Result<(Program<'a>, Pins)> {
        let loaded = self.load(elf, skip)?;
        self.blame(loaded.0.ensure_rewritable()).map(|()| loaded)
    }

    /// Puts `profile` onto this binary's `program`. `profiled` is the build that it was taken on, if another.
    pub fn matching(
        &self,
        program: &Program,
        pins: &Pins,
        profile: &Profile,
        profiled: Option<&Path>,
    ) -> Result<Matching> {
        let target = MatchTarget::new(program, pins.clone()).at(self.path);
        let Some(path) = profiled else { return self.blame(Matching::onto(target, profile, None)) };
        let old = Binary::open(path)?;
        let elf = old.elf()?;
        let program = old.blame(Program::load(&elf))?;
        self.blame(Matching::onto(target, profile, Some(MatchTarget::new(&program, Pins::find(&program)).at(path))))
    }
}

/// Runs `load` while the profiles are being read. If both fail, the error is that of `load`.
pub fn with_profiles<T: Send>(inputs: &[Input], load: impl FnOnce() -> Result<T> + Send) -> Result<(T, Profile)> {
    let (loaded, profile) = rayon::join(load, || profiles::merge(inputs));
    Ok((loaded?, profile?))
}
