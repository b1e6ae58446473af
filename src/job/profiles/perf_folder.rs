//! The folder that `perf record --threads` writes, which is one recording: `data` has the header, and `data.N` the
//! records of each thread.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::elf::MappedFile;
use crate::profile::perf;

/// The file that stands for the whole folder, if this is such a folder.
pub fn header_in(folder: &Path) -> Option<PathBuf> {
    Some(folder.join("data")).filter(|header| MappedFile::open(header).is_ok_and(|data| perf::has_shards(&data)))
}

/// The files that belong with the header at this path.
pub fn shards_beside(header: &Path) -> Result<Vec<MappedFile>> {
    let folder = header.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    let is_numbered =
        |path: &Path| path.extension().and_then(|it| it.to_str()).is_some_and(|it| it.parse::<u32>().is_ok());
    paths.retain(|path| path.file_stem().is_some_and(|stem| stem == "data") && is_numbered(path));
    paths.sort();
    paths.iter().map(|path| MappedFile::open(path)).collect()
}
