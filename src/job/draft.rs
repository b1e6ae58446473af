//! Writing files so that a failure loses nothing: the old ones stay until all new ones are whole and checked.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::overlap::is_same;
use crate::run::attributes::{self, ACCESS_LIST};
use crate::run::{Monitor, Temporary};

/// How a new file takes the place of an old one. A symbolic link is followed either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Replace {
    /// In one step. Other hard links keep the old content.
    #[default]
    Name,
    /// By overwriting it, so that all its hard links change.
    Content,
}

/// How a rewritten binary reaches its place. By default it is renamed there, with the mode of its input and
/// the owner of the file that it replaces.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    /// What becomes of an old file.
    pub replace: Replace,
    /// Bits to set in the mode besides those of the input.
    pub added_mode: u32,
}

/// A temporary file that becomes the output on [`commit`], and is otherwise removed.
pub struct Draft<'m> {
    temporary: Temporary<'m>,
    target: PathBuf,
    replace: Replace,
    /// That of the old file or of any new one, unless another is set.
    mode: u32,
    /// Of the file that is replaced.
    old: Option<Metadata>,
    /// The file that the mode is taken from.
    model: Option<PathBuf>,
}

impl<'m> Draft<'m> {
    pub fn create(target: &Path, replace: Replace, monitor: &'m Monitor) -> Result<Self> {
        Self::try_create(target, replace, monitor).with_context(|| cannot_write(target))
    }

    fn try_create(target: &Path, replace: Replace, monitor: &'m Monitor) -> Result<Self> {
        let old = target.metadata().ok();
        ensure!(!old.as_ref().is_some_and(Metadata::is_dir), "it is a folder");
        ensure!(!target.as_os_str().as_encoded_bytes().ends_with(b"/"), "there is no such folder");
        // A device or a pipe, such as /dev/null, is written to and never replaced.
        let (target, folder, replace) = if old.as_ref().is_some_and(|old| !old.is_file()) {
            (target.to_owned(), std::env::temp_dir(), Replace::Content)
        } else {
            let target = follow_links(target)?;
            let folder = target.parent().context("it names no file")?.to_owned();
            (target, folder, if old.is_some() { replace } else { Replace::Name })
        };
        // Opened here, since tempfile would add its random name to the error.
        let create = || tempfile::Builder::new().prefix(".relayout-").make_in(folder, |path| File::create_new(path));
        let temporary = monitor.temporary(|| Ok(create()?.keep()?.1))?;
        let old = old.filter(Metadata::is_file);
        let mode = old.clone().map_or_else(|| temporary.path.metadata(), Ok)?.mode() & 0o777;
        // The final mode may keep others out.
        fs::set_permissions(&temporary.path, Permissions::from_mode(0o600))?;
        Ok(Self { temporary, target, replace, mode, old, model: None })
    }

    /// Writes and commits one file.
    pub fn write_whole(target: &Path, monitor: &Monitor, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let draft = Draft::create(target, Replace::Name, monitor)?;
        draft.write(write)?;
        commit(vec![draft], monitor)
    }

    /// If `output` is about to replace `source`: a copy of that as `NAME.original`, and a warning that says so.
    pub fn keeping(
        source: &Path,
        output: &Path,
        warnings: &mut Vec<String>,
        monitor: &'m Monitor,
    ) -> Result<Option<Self>> {
        if !is_same(output, source) {
            return Ok(None);
        }
        let name = |number: u32| {
            let mark = if number == 1 { "original".into() } else { format!("original-{number}") };
            output.with_extension(mark).with_added_extension(output.extension().unwrap_or_default())
        };
        let kept = (1..).map(name).find(|kept| kept.symlink_metadata().is_err()).context("no name is free")?;
        let mut draft = Self::create(&kept, Replace::Name, monitor)?;
        draft.write(|file| Ok(io::copy(&mut File::open(source)?, file).map(drop)?))?;
        draft.take_after(source, 0)?;
        warnings.push(format!("the old {} is now {}", output.display(), kept.display()));
        Ok(Some(draft))
    }

    /// Where the content is until the commit.
    pub fn path(&self) -> &Path {
        &self.temporary.path
    }

    /// Replaces the draft's content with what `write` writes.
    pub fn write<T>(&self, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        let start_over = || {
            // ext4 flushes a file on closing if it was ever cut to nothing, even an empty one.
            let has_content = self.path().metadata()?.len() > 0;
            write(&mut OpenOptions::new().read(true).write(true).truncate(has_content).open(self.path())?)
        };
        start_over().with_context(|| cannot_write(&self.target))
    }

    /// Takes the mode and the access list of the file that the draft is made from, with the bits of `added`.
    pub fn take_after(&mut self, model: &Path, added: u32) -> Result<()> {
        let metadata = model.metadata().with_context(|| format!("cannot read {}", model.display()))?;
        self.model = Some(model.to_owned());
        let own = self.settle_owner(Some(metadata.gid())).with_context(|| cannot_write(&self.target))?;
        self.mode = attributes::mode_for(&metadata, &own) | added;
        Ok(())
    }

    /// Gives the draft the owner of the file that it replaces, or else the group of its model. If that is not allowed,
    /// an old file is overwritten instead, or always if it is the model. Returns the metadata of what will be.
    fn settle_owner(&mut self, model_group: Option<u32>) -> io::Result<Metadata> {
        let (user, group) =
            (self.old.as_ref().map(Metadata::uid), self.old.as_ref().map(Metadata::gid).or(model_group));
        if self.replace == Replace::Name && chown(self.path(), user, group).is_err() {
            let _ = chown(self.path(), None, group);
            let is_in_place = self.model.as_ref().is_some_and(|model| is_same(model, &self.target));
            if is_in_place || (self.old.is_some() && OpenOptions::new().write(true).open(&self.target).is_ok()) {
                self.replace = Replace::Content;
            }
        }
        if self.replace == Replace::Name { self.path().metadata() } else { self.target.metadata() }
    }

    /// Does all that may fail or wait without harm to an old file.
    fn prepare(&mut self) -> io::Result<()> {
        if self.model.is_none() {
            self.settle_owner(None)?;
        }
        if self.replace == Replace::Name {
            return self.copy_attributes().and_then(|()| self.set_mode(self.path()));
        }
        let (mut source, mut file) = (File::open(self.path())?, OpenOptions::new().write(true).open(&self.target)?);
        if self.old.is_none() {
            return io::copy(&mut source, &mut file).map(drop);
        }
        // Claiming the room first lets a full disk fail while the old content is intact.
        let size = source.metadata()?.len() as i64;
        // SAFETY: the descriptor is open.
        let claimed = unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, size) };
        let error = io::Error::last_os_error();
        if claimed != 0 && matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) {
            Err(error)
        } else {
            Ok(())
        }
    }

    /// Capabilities and signatures are for the old content, and are not taken over.
    fn copy_attributes(&self) -> io::Result<()> {
        let names = xattr::list(&self.target).into_iter().flatten();
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"user.") || name == "security.selinux") {
            if let Ok(Some(value)) = xattr::get(&self.target, &name) {
                let _ = xattr::set(self.path(), name, &value);
            }
        }
        let list = xattr::get_deref(self.model.as_ref().unwrap_or(&self.target), ACCESS_LIST);
        list.ok().flatten().map_or(Ok(()), |list| xattr::set(self.path(), ACCESS_LIST, &list))
    }

    fn set_mode(&self, path: &Path) -> io::Result<()> {
        let is_set = path.metadata()?.mode() & 0o7777 == self.mode & 0o7777;
        if is_set { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(self.mode)) }
    }

    fn replace_target(&self) -> io::Result<()> {
        match self.replace {
            Replace::Name => fs::rename(self.path(), &self.target),
            // A device has been written to already.
            Replace::Content if self.old.is_none() => Ok(()),
            Replace::Content => {
                let mut file = OpenOptions::new().write(true).open(&self.target)?;
                let size = io::copy(&mut File::open(self.path())?, &mut file)?;
                file.set_len(size)?;
                self.set_mode(&self.target)
            }
        }
    }

    /// A second name for the old file, by which it can come back.
    fn backup(&self) -> PathBuf {
        self.path().with_added_extension("old")
    }
}

/// Puts all drafts in their places, or none. What is overwritten cannot be brought back, and so comes last.
pub fn commit(drafts: Vec<Draft>, monitor: &Monitor) -> Result<()> {
    commit_before(drafts, monitor, None)
}

/// The same with a `last` step, which has to succeed too.
pub fn commit_before(mut drafts: Vec<Draft>, monitor: &Monitor, last: Option<&dyn Fn() -> Result<()>>) -> Result<()> {
    drafts.iter_mut().try_for_each(|draft| draft.prepare().with_context(|| cannot_write(&draft.target)))?;
    drafts.sort_by_key(|draft| draft.replace);
    monitor.uninterrupted(|| {
        let mut renamed = Vec::new();
        let result = drafts.iter().enumerate().try_for_each(|(index, draft)| {
            if draft.replace == Replace::Name && (index + 1 < drafts.len() || last.is_some()) {
                let _ = fs::hard_link(&draft.target, draft.backup());
                renamed.push(draft);
            }
            draft.replace_target().with_context(|| cannot_write(&draft.target))
        });
        let result = result.and_then(|()| last.map_or(Ok(()), |last| last()));
        for draft in renamed {
            if result.is_err() && fs::rename(draft.backup(), &draft.target).is_err() && draft.old.is_none() {
                let _ = fs::remove_file(&draft.target);
            }
            let _ = fs::remove_file(draft.backup());
        }
        result
    })
}

pub fn cannot_write(target: &Path) -> String {
    format!("cannot write {}", target.display())
}

/// Unlike `canonicalize`, this accepts a link to a file that does not exist yet.
pub fn follow_links(path: &Path) -> Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(link);
    }
    anyhow::bail!("its symbolic links form a loop")
}
