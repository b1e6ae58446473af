//! Where a changed tree goes, whole or not at all.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::draft::{self, Draft, Replace, cannot_write, follow_links};
use crate::package::{FileChange, Tree, TreeKind, has_same_content};
use crate::run::{Monitor, Swap, Temporary, attributes, is_rewritten, leftovers, remove_all};

pub enum TreeOutput<'m> {
    Archive(Box<ArchiveDraft<'m>>),
    Folder(FolderDraft<'m>),
    /// The files are replaced where they are.
    InPlace,
}

impl<'m> TreeOutput<'m> {
    pub fn for_tree(tree: &Tree, output: &Path, monitor: &'m Monitor) -> Result<Self> {
        if tree.kind == TreeKind::Folder && output.canonicalize().is_ok_and(|real| real == tree.root) {
            return Ok(Self::InPlace);
        }
        Ok(match tree.kind.for_output(output)? {
            TreeKind::Folder => Self::Folder(FolderDraft::create(output, Some(&tree.root), monitor)?),
            kind => Self::Archive(Box::new(ArchiveDraft::create(tree, output, kind, monitor)?)),
        })
    }

    pub fn overlay(output: &Path, monitor: &'m Monitor) -> Result<Self> {
        TreeKind::Folder.for_output(output)?;
        Ok(Self::Folder(FolderDraft::create(output, None, monitor)?))
    }

    /// pip reads a wheel's version and platform from its name.
    pub fn advice_on_name(&self, tree: &Tree) -> Option<String> {
        let Self::Archive(archive) = self else { return None };
        let has_tags =
            |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().split('-').count() >= 5);
        let is_wheel = archive.kind == TreeKind::Wheel && TreeKind::named(&archive.path).is_some();
        (is_wheel && has_tags(&tree.path) && !has_tags(&archive.path)).then(|| {
            format!(
                "pip will not install {} under that name; give -o a folder to keep the input's",
                archive.path.display()
            )
        })
    }

    /// Commits the tree with its `changes`, together with the `others`.
    pub fn deliver(
        self,
        tree: &Tree,
        changes: &[FileChange],
        mut others: Vec<Draft<'m>>,
        monitor: &Monitor,
    ) -> Result<()> {
        monitor.step("writing the result");
        match self {
            Self::Archive(archive) => {
                let ArchiveDraft { _folder, mut draft, kind, .. } = *archive;
                draft.write(|file| tree.write_archive(changes, kind, file))?;
                draft.take_after(&tree.path, 0)?;
                others.push(draft);
                draft::commit(others, monitor)
            }
            Self::Folder(folder) => {
                let filled = tree.write_folder(changes, &folder.content()).and_then(|()| folder.ensure_no_loss());
                filled.with_context(|| cannot_write(&folder.target))?;
                let replace = || folder.replace_target(&tree.root).with_context(|| cannot_write(&folder.target));
                draft::commit_before(others, monitor, Some(&replace))
            }
            Self::InPlace => {
                let paths = |change: &FileChange| Vec::from_iter(change.names.iter().map(|name| tree.root.join(name)));
                let swap = Swap::begin(&Vec::from_iter(changes.iter().flat_map(paths)), monitor)?;
                changes.iter().try_for_each(|change| swap.put(&paths(change), change.content))?;
                draft::commit_before(others, monitor, Some(&|| swap.keep().context("cannot write the journal")))
            }
        }
    }
}

pub struct ArchiveDraft<'m> {
    draft: Draft<'m>,
    path: PathBuf,
    kind: TreeKind,
    /// The output's folder if it is new, which goes again if it stays empty.
    _folder: Option<Temporary<'m>>,
}

impl<'m> ArchiveDraft<'m> {
    /// A package is known by its name, so its output tends to have a folder of its own. Naming that is enough.
    fn create(tree: &Tree, output: &Path, kind: TreeKind, monitor: &'m Monitor) -> Result<Self> {
        let is_folder = output.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path = if is_folder { output.join(tree.path.file_name().unwrap_or_default()) } else { output.to_owned() };
        let make = |folder: &Path| monitor.temporary(|| fs::create_dir(folder).map(|()| folder.to_owned())).ok();
        let _folder = path.parent().and_then(make).inspect(Temporary::only_if_empty);
        Ok(Self { draft: Draft::create(&path, Replace::Name, monitor)?, path, kind, _folder })
    }
}

/// A temporary folder whose content becomes that of the output.
pub struct FolderDraft<'m> {
    /// Beside a new output. Inside one that exists, since that may be a mount point.
    temporary: Temporary<'m>,
    target: PathBuf,
    /// The folder that the output is a copy of, unless it is an overlay.
    source: Option<PathBuf>,
}

impl<'m> FolderDraft<'m> {
    fn create(output: &Path, source: Option<&Path>, monitor: &'m Monitor) -> Result<Self> {
        Self::try_create(output, source, monitor).with_context(|| cannot_write(output))
    }

    fn try_create(output: &Path, source: Option<&Path>, monitor: &'m Monitor) -> Result<Self> {
        let given = follow_links(output.components().as_path())?;
        ensure!(given.is_dir() || !given.exists(), "it is no folder");
        let (home, target) = match (given.canonicalize(), given.parent().zip(given.file_name())) {
            (Ok(real), _) => (real.clone(), real),
            (_, Some((parent, name))) => parent.canonicalize().map(|parent| (parent.clone(), parent.join(name)))?,
            (Err(error), None) => return Err(error.into()),
        };
        let is_apart = source.is_none_or(|source| !target.starts_with(source) && !source.starts_with(&target));
        ensure!(is_apart, "it and the input lie inside each other");
        let temporary = leftovers::hidden_folder(&home, monitor)?;
        let draft = Self { temporary, target, source: source.map(Path::to_owned) };
        draft.ensure_no_loss()?;
        make_private(&draft.content())?;
        Ok(draft)
    }

    fn content(&self) -> PathBuf {
        self.temporary.path.join("new")
    }

    /// A folder is replaced only if it could be an earlier output, so that a slip of the hand costs nothing.
    fn ensure_no_loss(&self) -> Result<()> {
        let entries = WalkDir::new(&self.target).into_iter().filter_entry(|entry| entry.path() != self.temporary.path);
        for entry in entries.take_while(|_| self.target.exists()) {
            let entry = entry?;
            let name = entry.path().strip_prefix(&self.target)?;
            let original = self.source.as_deref().unwrap_or(Path::new("/")).join(name);
            let is_spare = entry.file_type().is_dir()
                || entry.file_type().is_file() && original.is_file() && is_rewritten(entry.path())
                || self.source.is_some() && has_same_content(&original, entry.path())?;
            ensure!(is_spare, "its {} would be lost; remove the folder or name another", name.display());
        }
        Ok(())
    }

    /// The output gets the attributes of `model`.
    fn replace_target(&self, model: &Path) -> io::Result<()> {
        let (new, old) = (self.content(), self.temporary.path.join("old"));
        let mut moves = vec![(new.clone(), self.target.clone())];
        if self.temporary.path.starts_with(&self.target) {
            moves.clear();
            make_private(&old)?;
            for (from, to) in [(&self.target, &old), (&new, &self.target)] {
                for entry in fs::read_dir(from)? {
                    let name = entry?.file_name();
                    moves.push((from.join(&name), to.join(&name)));
                }
            }
            moves.retain(|(from, _)| *from != self.temporary.path);
        }
        for (done, (from, to)) in moves.iter().enumerate() {
            let undo = |_: &_| moves[..done].iter().rev().for_each(|(from, to)| _ = move_entry(to, from));
            move_entry(from, to).inspect_err(undo)?;
        }
        // Removing it later would change the time of the output.
        remove_all(&self.temporary.path);
        // An output that was there may be somebody else's, and then keeps its own.
        let _ = attributes::copy(model, &model.metadata()?, &self.target);
        Ok(())
    }
}

fn make_private(path: &Path) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)))
}

/// A folder gets a new parent only if it can be written.
fn move_entry(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    let is_locked = found.is_dir() && found.permissions().mode() & 0o200 == 0;
    if !is_locked {
        return fs::rename(from, to);
    }
    fs::set_permissions(from, Permissions::from_mode(0o700))?;
    let moved = fs::rename(from, to);
    fs::set_permissions(if moved.is_ok() { to } else { from }, found.permissions()).and(moved)
}
