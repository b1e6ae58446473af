//! Listing a folder, and making it again: faithfully for the user, or cheaply for a command to run in.

use std::collections::hash_map::Entry;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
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
    let mut make = |entry: &TreeEntry, from: &Path, to: &Path| match entry.metadata.file_type() {
        kind if kind.is_dir() => DirBuilder::new().mode(0o700).create(to),
        kind if kind.is_symlink() => symlink(from.read_link()?, to),
        kind if kind.is_file() => match (first_names.entry(entry.inode()), contents.get(&*entry.name)) {
            (Entry::Occupied(first), _) => fs::hard_link(first.get(), to),
            (Entry::Vacant(first), content) => {
                first.insert(to.to_owned());
                content.map_or_else(
                    || copy_content(from, to),
                    |content| attributes::fill(&attributes::create(to)?, content),
                )
            }
        },
        _ => make_node(&entry.metadata, to),
    };
    for_each(entries.iter().skip(1), root, target, &mut make)?;
    // Filling a folder changes its time, and its mode may forbid that.
    for_each(entries.iter().skip(1).rev(), root, target, &mut |entry, from, to| {
        attributes::copy(from, &entry.metadata, to)
    })
}

/// Fills `target` with what works like the original, and leads back to that by no link: a program would follow it, and
/// find its libraries there. The files that are `shared` become hard links where that can be done.
pub fn mirror(root: &Path, entries: &[TreeEntry], shared: &dyn Fn(&Path) -> bool, target: &Path) -> Result<()> {
    for_each(entries.iter(), root, target, &mut |entry, from, to| match entry.metadata.file_type() {
        kind if kind.is_dir() => {
            DirBuilder::new().recursive(true).create(to)?;
            attributes::try_to_give(to, &entry.metadata);
            fs::set_permissions(to, Permissions::from_mode(entry.metadata.mode() | 0o700))
        }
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

fn for_each<'e>(
    mut entries: impl Iterator<Item = &'e TreeEntry>,
    root: &Path,
    target: &Path,
    act: &mut dyn FnMut(&TreeEntry, &Path, &Path) -> io::Result<()>,
) -> Result<()> {
    entries.try_for_each(|entry| {
        let (from, to) = (root.join(&entry.name), target.join(&entry.name));
        act(entry, &from, &to).with_context(|| format!("cannot copy {}", from.display()))
    })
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
