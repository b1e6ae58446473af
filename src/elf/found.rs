//! Files that belong with a binary, and where the halves of its split DWARF units are looked for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::mapped::MappedFile;

/// A file that belongs with a binary.
pub struct FoundFile {
    pub path: PathBuf,
    pub data: MappedFile,
}

impl FoundFile {
    pub fn open(path: PathBuf) -> Option<Self> {
        Some(Self { data: MappedFile::open(&path).ok()?, path })
    }

    /// `BINARY.dwp`, by the name that the binary was given under, or else by the one that links lead to.
    pub fn package_of(binary: &Path) -> Option<Self> {
        let mut names = [Some(binary.into()), binary.canonicalize().ok()].into_iter().flatten();
        names.find_map(|name| Self::open(name.with_added_extension("dwp")))
    }

    /// The `.dwo` file that a unit names. Looks where that was compiled, and then beside the binary.
    pub fn dwo(name: &Path, compiled_in: &Path, binary: Option<&Path>) -> Result<Self> {
        let beside = binary.and_then(Path::parent).unwrap_or(Path::new(""));
        let places = [compiled_in.join(name), beside.join(name), beside.join(name.file_name().unwrap_or_default())];
        let found = places.into_iter().find_map(Self::open);
        found.with_context(|| format!("cannot find {}", compiled_in.join(name).display()))
    }
}
