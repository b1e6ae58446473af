//! Delivering the files of debug information that belong beside an output.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::emit::debug::Companion;
use crate::job::overlap::is_same;
use crate::job::{Draft, Monitor, Replace};

/// The file is no more readable than the one that it was made from.
pub fn draft<'m>(Companion { path, source, bytes }: &Companion, monitor: &'m Monitor) -> Result<Draft<'m>> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut draft = Draft::create(path, Replace::Name, monitor)?;
    draft.write(|file| Ok(file.write_all(bytes)?))?;
    draft.take_after(source, 0)?;
    Ok(draft)
}

/// If the companion is about to replace its source, gives that a second name and returns it. The old file alone
/// explains the cores and recordings of the original.
pub fn keep_source(Companion { path, source, .. }: &Companion) -> Result<Option<PathBuf>> {
    if !is_same(path, source) {
        return Ok(None);
    }
    let name = |number: u32| {
        let mark = if number == 1 { "original".into() } else { format!("original-{number}") };
        path.with_extension(mark).with_added_extension(path.extension().unwrap_or_default())
    };
    let keep_as = |kept: &Path| match fs::hard_link(source.canonicalize()?, kept) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => fs::copy(source, kept).map(drop),
        linked => linked,
    };
    let kept = (1..).map(name).find(|kept| kept.symlink_metadata().is_err()).context("no name is free")?;
    keep_as(&kept).with_context(|| format!("cannot keep {} as {}", source.display(), kept.display()))?;
    Ok(Some(kept))
}
