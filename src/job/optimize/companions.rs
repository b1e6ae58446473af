//! Delivering the files of debug information that belong beside an output.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};

use crate::dwarf::Companion;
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
