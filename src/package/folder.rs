//! Listing a folder, and making it again: faithfully for the user, or cheaply for a command to run in.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use walkdir::WalkDir;

use super::change::{FileChange, by_name};
use crate::elf::MappedFile;
use crate::run::attributes;

/// Anything that a tree holds, its root included.
#[derive(Clone)]
pub struct TreeEntry {
    /// From the root.
    pub name: PathBuf,
    pub metadata: Metadata,
}

impl TreeEntry {
    pub fn new(root: &Path, path: &Path) -> Result<Self> {
        let metadata = path.symlink_metadata().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { name: path.strip_prefix(root)?.to_owned(), metadata })
    }

    /// The same for all hard links to a file.
    pub fn inode(&self) -> (u64, u64) {
        (self.metadata.dev(), self.metadata.ino())
    }
}

/// By name, so that a folder comes before its content. Links are not followed.
pub fn list(root: &Path) -> Result<Vec<TreeEntry>> {
    WalkDir::new(root).sort_by_file_name().into_iter().map(|entry| TreeEntry::new(root, entry?.path())).collect()
}

/// Whether two files hold the same bytes, or two links the same path. Other things only have to be of one type.
pub fn has_same_content(one: &Path, other: &Path) -> Result<bool> {
    let (Ok(own), Ok(others)) = (one.symlink_metadata(), other.symlink_metadata()) else { return Ok(false) };
    Ok(match own.file_type() {
        kind if kind != others.file_type() => false,
        kind if kind.is_symlink() => one.read_link()? == other.read_link()?,
        _ if (own.dev(), own.ino()) == (others.dev(), others.ino()) => true,
        kind if kind.is_file() => own.len() == others.len() && *MappedFile::open(one)? == *MappedFile::open(other)?,
        _ => true,
    })
}

/// Fills `target`, which exists and keeps its own attributes. The copy shares no file with the original, so that
/// neither can be changed through the other.
pub fn copy(root: &Path, entries: &[TreeEntry], changes: &[FileChange], target: &Path) -> Result<()> {
    let (contents, mut first_names) = (by_name(changes), FxHashMap::default());
    let (folders, others): (Vec<_>, Vec<_>) = entries.iter().skip(1).partition(|entry| entry.metadata.is_dir());
    others.iter().for_each(|&entry| _ = first_names.entry(entry.inode()).or_insert(&*entry.name));
    let (firsts, links): (Vec<_>, Vec<_>) = others.iter().partition(|entry| first_names[&entry.inode()] == entry.name);
    let pair = FolderPair { root, target };
    pair.in_order(folders.iter().copied(), |_, _, to| DirBuilder::new().mode(0o700).create(to))?;
    pair.in_parallel(&firsts, |entry, from, to| {
        match (entry.metadata.file_type(), contents.get(&*entry.name)) {
            (kind, _) if kind.is_symlink() => symlink(from.read_link()?, to),
            (kind, _) if !kind.is_file() => make_node(&entry.metadata, to),
            (_, Some(content)) => attributes::fill(&attributes::create(to)?, content),
            (_, None) => copy_content(from, to),
        }?;
        attributes::copy(from, &entry.metadata, to)
    })?;
    pair.in_order(links, |entry, _, to| fs::hard_link(target.join(first_names[&entry.inode()]), to))?;
    // Filling a folder changes its time, and its mode may forbid that.
    pair.in_order(folders.into_iter().rev(), |entry, from, to| attributes::copy(from, &entry.metadata, to))
}

/// Fills `target` with what works like the original, and leads back to that by no link: a program would follow it, and
/// find its libraries there. The files that are `shared` become hard links where that can be done.
pub fn mirror(root: &Path, entries: &[TreeEntry], shared: impl Fn(&Path) -> bool + Sync, target: &Path) -> Result<()> {
    let (folders, others): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.metadata.is_dir());
    let pair = FolderPair { root, target };
    pair.in_order(folders, |entry, _, to| {
        DirBuilder::new().recursive(true).create(to)?;
        attributes::try_to_give(to, &entry.metadata);
        fs::set_permissions(to, Permissions::from_mode(entry.metadata.mode() | 0o700))
    })?;
    pair.in_parallel(&others, |entry, from, to| match entry.metadata.file_type() {
        kind if kind.is_symlink() => symlink(mirrored_link(root, &entry.name, from.read_link()?, target), to),
        kind if kind.is_file() && shared(&entry.name) && fs::hard_link(from, to).is_ok() => Ok(()),
        kind if kind.is_file() => copy_content(from, to).and_then(|()| attributes::copy(from, &entry.metadata, to)),
        _ => Ok(()),
    })
}

/// What the link `name` has to hold in the mirror at `target`.
fn mirrored_link(root: &Path, name: &Path, link: PathBuf, target: &Path) -> PathBuf {
    if let Ok(below_top) = link.strip_prefix("/") {
        // A package names its own files by the paths that they will have.
        let installed = || Some(below_top).filter(|name| root.join(name).symlink_metadata().is_ok());
        return link.strip_prefix(root).ok().or_else(installed).map_or_else(|| link.clone(), |own| target.join(own));
    }
    let levels_up = link.components().take_while(|&part| part == Component::ParentDir).count();
    if levels_up < name.iter().count() {
        return link;
    }
    let outside = root.join(name).with_file_name(link);
    let back_inside = outside.canonicalize().ok().and_then(|real| Some(target.join(real.strip_prefix(root).ok()?)));
    back_inside.unwrap_or(outside)
}

/// Takes entries from below one folder to below another. An action gets the entry and both its paths.
struct FolderPair<'p> {
    root: &'p Path,
    target: &'p Path,
}

trait EntryAction: Fn(&TreeEntry, &Path, &Path) -> io::Result<()> + Sync {}
impl<F: Fn(&TreeEntry, &Path, &Path) -> io::Result<()> + Sync> EntryAction for F {}

impl FolderPair<'_> {
    fn one(&self, entry: &TreeEntry, act: &impl EntryAction) -> Result<()> {
        let (from, to) = (self.root.join(&entry.name), self.target.join(&entry.name));
        act(entry, &from, &to).with_context(|| format!("cannot copy {}", from.display()))
    }

    fn in_order<'e>(&self, entries: impl IntoIterator<Item = &'e TreeEntry>, act: impl EntryAction) -> Result<()> {
        entries.into_iter().try_for_each(|entry| self.one(entry, &act))
    }

    fn in_parallel(&self, entries: &[&TreeEntry], act: impl EntryAction) -> Result<()> {
        entries.par_iter().try_for_each(|entry| self.one(entry, &act))
    }
}

/// A file system that can share the blocks does so.
fn copy_content(from: &Path, to: &Path) -> io::Result<()> {
    io::copy(&mut File::open(from)?, &mut attributes::create(to)?).map(drop)
}

/// Makes a pipe, a socket or a device.
fn make_node(model: &Metadata, path: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the pointer is to a live string.
    let is_made = unsafe { libc::mknod(path.as_ptr(), model.mode() & (libc::S_IFMT | 0o600), model.rdev()) } == 0;
    if is_made { Ok(()) } else { Err(io::Error::last_os_error()) }
}
