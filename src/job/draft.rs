//! Writing a file so that a failure loses nothing: the old one stays until the new one is whole and checked.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::monitor::{Monitor, Temporary};

/// How a new file takes the place of an old one. A symbolic link is followed either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replace {
    /// In one step. Other hard links keep the old content.
    #[default]
    Name,
    /// By overwriting it, so that all its hard links change.
    Content,
}

/// How a rewritten binary reaches its place. By default it is renamed there, with the mode of its input.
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
        let mode = old.filter(Metadata::is_file).map_or_else(|| temporary.path.metadata(), Ok)?.mode() & 0o777;
        // The final mode may keep others out.
        fs::set_permissions(&temporary.path, Permissions::from_mode(0o600))?;
        Ok(Self { temporary, target, replace, mode })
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

    /// Takes the mode of `model`. A set-id bit stays only if it would grant the same rights.
    pub(super) fn copy_mode(&mut self, model: &Metadata, added: u32) -> Result<()> {
        let owner = if self.replace == Replace::Name { self.path() } else { &self.target };
        let own = owner.metadata().with_context(|| cannot_write(&self.target))?;
        let lost_user = if own.uid() == model.uid() { 0 } else { libc::S_ISUID };
        let lost_group = if own.gid() == model.gid() { 0 } else { libc::S_ISGID };
        self.mode = (model.mode() | added) & !(lost_user | lost_group);
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        let done = match self.replace {
            Replace::Name => self.temporary.monitor.uninterrupted(|| {
                self.set_mode(self.path())?;
                fs::rename(self.path(), &self.target)
            }),
            Replace::Content => self.overwrite(),
        };
        done.with_context(|| cannot_write(&self.target))
    }

    fn set_mode(&self, path: &Path) -> io::Result<()> {
        fs::set_permissions(path, Permissions::from_mode(self.mode))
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

/// Refuses a profile that is to be written over one of the binaries.
pub(super) fn ensure_apart(profile: &Path, binaries: [&PathBuf; 2]) -> Result<()> {
    let place = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let is_apart = binaries.iter().all(|binary| place(binary) != place(profile));
    ensure!(is_apart, "{} cannot be both a binary and the profile", profile.display());
    Ok(())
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
