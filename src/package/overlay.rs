//! Overlays: folders that hold files under the absolute paths of the installed ones that they stand in for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::folder;

/// Each installed file, with the overlay's file for it.
pub fn files(overlay: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let list = || {
        let root = overlay.canonicalize()?;
        ensure!(root.is_dir(), "an overlay is a folder");
        let entries = folder::list(&root)?.into_iter().filter(|entry| entry.metadata.is_file());
        let files: Vec<_> = entries.map(|entry| (Path::new("/").join(&entry.name), root.join(&entry.name))).collect();
        ensure!(!files.is_empty(), "it holds no files");
        for (installed, _) in &files {
            ensure!(installed.is_file(), "it has a file for {}, which is not installed", installed.display());
        }
        Ok(files)
    };
    list().with_context(|| format!("cannot use the overlay {}", overlay.display()))
}
