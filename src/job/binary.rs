//! Opening a binary and its profiles, with errors that name the file.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use object::elf as abi;

use super::profiles::{self, Input, Profile};
use super::skip::Skip;
use crate::dwarf::{self, DebugFiles};
use crate::elf::debug_sections::read_unloaded;
use crate::elf::{Elf, MappedFile, Section};
use crate::matching::{MatchTarget, Matching};
use crate::program::{Pins, Program};

pub struct Binary<'p> {
    pub path: &'p Path,
    pub file: MappedFile,
    /// Where to look for the debug file of a stripped binary, whose symbols name its functions.
    debug_files: DebugFiles,
    debug_file: OnceLock<Option<MappedFile>>,
}

impl<'p> Binary<'p> {
    pub fn open(path: &'p Path) -> Result<Self> {
        Ok(Self {
            path,
            file: MappedFile::open(path)?,
            debug_files: DebugFiles::default(),
            debug_file: OnceLock::new(),
        })
    }

    pub fn open_with(path: &'p Path, debug_files: &DebugFiles) -> Result<Self> {
        Ok(Self { debug_files: debug_files.clone(), ..Self::open(path)? })
    }

    /// Puts the file's name before an error.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| self.path.display().to_string())
    }

    pub fn elf(&self) -> Result<Elf<'_>> {
        self.blame(Elf::of_file(&self.file))
    }

    /// The program, with its own pins and those that the user asks for.
    pub fn load<'a>(&'a self, elf: &'a Elf<'a>, skip: &Skip) -> Result<(Program<'a>, Pins)> {
        let has_symbols = |headers: &[Section]| headers.iter().any(|section| section.kind == abi::SHT_SYMTAB);
        let find =
            || (!has_symbols(&elf.sections)).then(|| dwarf::find_debug_file(elf, self.path, &self.debug_files))?;
        let separate =
            self.debug_file.get_or_init(|| Some(find()?.data)).as_ref().and_then(|file| read_unloaded(file).ok());
        let headers = separate.as_ref().map(|found| &found.1).filter(|headers| has_symbols(headers));
        let program = self.blame(Program::with_names(elf, headers.unwrap_or(&elf.sections)))?;
        let pins = skip.pins(&program);
        Ok((program, pins))
    }

    /// The same for a rewrite to start from.
    pub fn rewritable<'a>(&'a self, elf: &'a Elf<'a>, skip: &Skip) -> Result<(Program<'a>, Pins)> {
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
