//! Temporary folders that a later job clears away if theirs is killed.
//!
//! A job locks each of its folders, and only then marks it. So one that is marked and not locked has lost its job, in
//! whichever container that ran, and a folder of the user's is never taken for one, whatever its name.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::Result;

use super::monitor::{Monitor, Temporary, remove_all};
use super::shadow::Shadow;
use super::swap::Swap;

const IN_TMPDIR: &str = "relayout-";
const BESIDE_OUTPUT: &str = ".relayout-";
/// A folder, since an overlay must have no stray file.
const MARK: &str = "removed-once-unlocked";
/// In that, if the folder holds a [`Shadow`].
const SHADOW: &str = "shadow";

/// A private folder in `$TMPDIR`, with no symbolic link in its path.
pub fn private_folder(monitor: &Monitor) -> io::Result<Temporary<'_>> {
    marked_folder(&std::env::temp_dir().canonicalize()?, IN_TMPDIR, monitor)
}

/// A private, hidden folder in `home`, where those of killed jobs go first.
pub fn hidden_folder<'m>(home: &Path, monitor: &'m Monitor) -> io::Result<Temporary<'m>> {
    clear(home, BESIDE_OUTPUT);
    marked_folder(home, BESIDE_OUTPUT, monitor)
}

fn marked_folder<'m>(home: &Path, prefix: &str, monitor: &'m Monitor) -> io::Result<Temporary<'m>> {
    let make = |path: &Path| DirBuilder::new().mode(0o700).create(path);
    let mut temporary =
        monitor.temporary(|| Ok(tempfile::Builder::new().prefix(prefix).make_in(home, make)?.keep()?.1))?;
    // Not every file system has locks.
    temporary.lock = File::open(&temporary.path).ok().filter(|folder| folder.lock().is_ok());
    if temporary.lock.is_some() {
        monitor.uninterrupted(|| make(&temporary.path.join(MARK)))?;
    }
    Ok(temporary)
}

/// Keeps later jobs from removing what the command makes in `shadow`.
pub(super) fn protect(temporary: &Temporary, shadow: &Shadow) -> io::Result<()> {
    temporary.lock.iter().try_for_each(|_| fs::write(temporary.path.join(MARK).join(SHADOW), shadow.describe()))
}

/// Puts back the files that this user's killed jobs had replaced, and removes their folders in `$TMPDIR`. Returns
/// sentences for the user.
pub fn recover() -> Result<Vec<String>> {
    // Counting copies need their folder for as long as they are in place.
    Ok([Swap::recover()?, clear(&std::env::temp_dir(), IN_TMPDIR)].concat())
}

/// Returns a sentence for each folder that has to stay.
fn clear(home: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(home).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let clear_one = |folder: &Path| {
        let _locked = lock_abandoned(folder)?;
        let shadow = fs::read(folder.join(MARK).join(SHADOW)).map(|text| Shadow::described(folder, &text));
        let Some((made, _)) = shadow.ok().and_then(|shadow| shadow.products().pop()) else {
            remove_all(folder);
            return None;
        };
        Some(format!("the command of a killed job made {}; remove {} if that can go", made.display(), folder.display()))
    };
    named.filter_map(|entry| clear_one(&entry.path())).collect()
}

fn lock_abandoned(path: &Path) -> Option<File> {
    let folder = OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY).open(path).ok()?;
    // SAFETY: the call has no arguments and cannot fail.
    let is_own = folder.metadata().ok()?.uid() == unsafe { libc::geteuid() };
    (is_own && path.join(MARK).is_dir() && folder.try_lock().is_ok()).then_some(folder)
}
