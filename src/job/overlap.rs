//! Refusing to write over what a job reads.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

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
