//! Outputs that would take the place of what a job reads: they are refused, or the old file is kept.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Draft, Monitor, Replace};
use crate::profile::{self, Input};

pub(super) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.is_file() && (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Whether two paths lead to one file, by any kind of link, or will once it is made.
pub(super) fn is_same(one: &Path, other: &Path) -> bool {
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => is_same_file(&one, &other),
        (Err(_), Err(_)) => {
            std::path::absolute(one).is_ok_and(|one| std::path::absolute(other).is_ok_and(|other| one == other))
        }
        _ => false,
    }
}

/// `role` says what each of `others` is to the job, such as "the profile".
pub(super) fn ensure_apart<'p>(output: &Path, role: &str, others: impl IntoIterator<Item = &'p PathBuf>) -> Result<()> {
    let is_apart = others.into_iter().all(|other| !is_same(output, other));
    ensure!(is_apart, "cannot write {}: it is also {role}", output.display());
    Ok(())
}

pub(super) fn ensure_no_profile(output: &Path, profiles: &[Input]) -> Result<()> {
    let files = if output.exists() { profile::list_files(profiles)? } else { Vec::new() };
    ensure_apart(output, "a profile", files.iter().map(|file| &file.path))
}

/// If `output` is about to replace `source`, copies that to `NAME.original`, and returns a warning that says so.
pub(super) fn keep_source(source: &Path, output: &Path, monitor: &Monitor) -> Result<Option<String>> {
    if !is_same(output, source) {
        return Ok(None);
    }
    let name = |number: u32| {
        let mark = if number == 1 { "original".into() } else { format!("original-{number}") };
        output.with_extension(mark).with_added_extension(output.extension().unwrap_or_default())
    };
    let kept = (1..).map(name).find(|kept| kept.symlink_metadata().is_err()).context("no name is free")?;
    let mut draft = Draft::create(&kept, Replace::Name, monitor)?;
    draft.write(|file| Ok(io::copy(&mut File::open(source)?, file).map(drop)?))?;
    draft.take_after(source, 0)?;
    draft.commit()?;
    Ok(Some(format!("the old {} is now {}", output.display(), kept.display())))
}
