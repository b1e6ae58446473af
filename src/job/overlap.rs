//! Outputs that would take the place of what a job reads.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::profiles::{self, Input};

/// Equal for two paths that lead to one file, by any kind of link, or will once it is made.
#[derive(PartialEq, Eq, Hash)]
enum FileKey {
    Existing { device: u64, inode: u64 },
    Missing(PathBuf),
}

/// `None` for a device or a pipe, which can be shared.
fn key(path: &Path) -> Option<FileKey> {
    match path.metadata() {
        Ok(file) => file.is_file().then(|| FileKey::Existing { device: file.dev(), inode: file.ino() }),
        Err(_) => std::path::absolute(path).ok().map(FileKey::Missing),
    }
}

pub fn is_same(one: &Path, other: &Path) -> bool {
    key(one).is_some_and(|one| Some(one) == key(other))
}

/// `role` says what each of `others` is to the job, such as "the profile".
pub fn ensure_apart(output: &Path, role: &str, others: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
    let is_apart = others.into_iter().all(|other| !is_same(output, other.as_ref()));
    ensure!(is_apart, "cannot write {}: it is also {role}", output.display());
    Ok(())
}

pub fn ensure_no_profile(output: &Path, profiles: &[Input]) -> Result<()> {
    let files = if output.exists() { profiles::list_files(profiles)? } else { Vec::new() };
    ensure_apart(output, "a profile", files.iter().map(|file| &file.path))
}

/// An output may be its own input, but no file may belong to two pairs.
pub fn ensure_paired(inputs: &[&Path], outputs: &[&Path]) -> Result<()> {
    let mut pairs = FxHashMap::default();
    for (pair, path) in inputs.iter().enumerate().chain(outputs.iter().enumerate()) {
        let first = key(path).map_or(pair, |key| *pairs.entry(key).or_insert(pair));
        ensure!(first == pair, "{} is also the input or output of another binary of the job", path.display());
    }
    Ok(())
}
