//! Writing a file so that a failure loses nothing: the old one stays until the new one is whole and checked.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::monitor::{Monitor, Temporary};
use super::overlap::is_same_file;

/// How a new file takes the place of an old one. A symbolic link is followed either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    pub replace: Replace,
    /// Bits to set in the mode besides those of the input.
    pub added_mode: u32,
}

/// A temporary file that becomes the output on [`Draft::commit`], and is otherwise removed.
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

    /// Where the content is until the commit.
    pub fn path(&self) -> &Path {
        &self.temporary.path
    }

    /// Replaces the draft's content with what `write` writes.
    pub fn write<T>(&mut self, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        let start_over = || {
            // ext4 flushes a file on closing if it was ever cut to nothing, even an empty one.
            let has_content = self.path().metadata()?.len() > 0;
            write(&mut OpenOptions::new().read(true).write(true).truncate(has_content).open(self.path())?)
        };
        start_over().with_context(|| cannot_write(&self.target))
    }

    /// Takes the mode and the access list of the file that the draft is made from, with the bits of `added`. A set-id
    /// bit stays only if it would grant the same rights, and a group gets rights only if it is the same.
    pub(super) fn take_after(&mut self, model: &Path, added: u32) -> Result<()> {
        let metadata = model.metadata().with_context(|| format!("cannot read {}", model.display()))?;
        let is_in_place = self.old.as_ref().is_some_and(|old| is_same_file(old, &metadata));
        let own = self.settle_owner(Some(&metadata), is_in_place).with_context(|| cannot_write(&self.target))?;
        let lost_user = if own.uid() == metadata.uid() { 0 } else { libc::S_ISUID };
        let as_others = libc::S_IRWXG & !(metadata.mode() << 3);
        let lost_group = if own.gid() == metadata.gid() { 0 } else { libc::S_ISGID | as_others };
        self.mode = (metadata.mode() & !(lost_user | lost_group)) | added;
        self.model = Some(model.to_owned());
        Ok(())
    }

    /// Gives the draft the owner of the file that it replaces, or else the group of its model. If that is not
    /// allowed and `must_keep_owner`, the old file is overwritten instead. Returns the metadata of what will be.
    fn settle_owner(&mut self, model: Option<&Metadata>, must_keep_owner: bool) -> io::Result<Metadata> {
        let (user, group) = (self.old.as_ref().map(Metadata::uid), self.old.as_ref().or(model).map(Metadata::gid));
        if self.replace == Replace::Name && chown(self.path(), user, group).is_err() {
            let _ = chown(self.path(), None, group);
            if must_keep_owner || (self.old.is_some() && OpenOptions::new().write(true).open(&self.target).is_ok()) {
                self.replace = Replace::Content;
            }
        }
        if self.replace == Replace::Name { self.path().metadata() } else { self.target.metadata() }
    }

    pub fn commit(mut self) -> Result<()> {
        if self.model.is_none() {
            self.settle_owner(None, false).with_context(|| cannot_write(&self.target))?;
        }
        let done = match self.replace {
            Replace::Name => self.temporary.monitor.uninterrupted(|| {
                self.copy_attributes()?;
                self.set_mode(self.path())?;
                fs::rename(self.path(), &self.target)
            }),
            Replace::Content => self.overwrite(),
        };
        done.with_context(|| cannot_write(&self.target))
    }

    /// Without its access list, a file's mode would give its group what the list gave only to some. Capabilities and
    /// signatures are for the old content, and are not taken over.
    fn copy_attributes(&self) -> io::Result<()> {
        const ACCESS_LIST: &str = "system.posix_acl_access";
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

    fn overwrite(&self) -> io::Result<()> {
        let (mut source, mut file) = (File::open(self.path())?, OpenOptions::new().write(true).open(&self.target)?);
        if !file.metadata()?.is_file() {
            return io::copy(&mut source, &mut file).map(drop);
        }
        let size = source.metadata()?.len();
        self.temporary.monitor.uninterrupted(|| {
            // Claiming the room first lets a full disk fail while the old content is intact.
            // SAFETY: the descriptor is open.
            let claimed = unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, size as i64) };
            let error = io::Error::last_os_error();
            if claimed != 0 && matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) {
                return Err(error);
            }
            io::copy(&mut source, &mut file)?;
            file.set_len(size)?;
            self.set_mode(&self.target)
        })
    }
}

fn cannot_write(target: &Path) -> String {
    format!("cannot write {}", target.display())
}

/// Unlike `canonicalize`, this accepts a link to a file that does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(link);
    }
    anyhow::bail!("its symbolic links form a loop")
}
