//! Writing a file so that a failure loses nothing: the old one stays until the new one is whole and checked.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Seek};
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
    file: File,
    temporary: Temporary<'m>,
    target: PathBuf,
    replace: Replace,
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
        let mut file = None;
        let temporary = monitor.temporary(|| {
            // Opened here, since tempfile would add its random name to the error.
            let open = |path: &Path| OpenOptions::new().read(true).write(true).create_new(true).open(path);
            let (opened, path) = tempfile::Builder::new().prefix(".relayout-").make_in(folder, open)?.keep()?;
            file = Some(opened);
            Ok(path)
        })?;
        let file = file.expect("the file was opened");
        if let Some(old) = old.filter(Metadata::is_file) {
            file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        }
        Ok(Self { file, temporary, target, replace })
    }

    /// Where the content is until the commit.
    pub fn path(&self) -> &Path {
        &self.temporary.path
    }

    /// Replaces the draft's content with what `write` writes.
    pub fn write(&mut self, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let file = &mut self.file;
        let start_over = || {
            // ext4 flushes a file on closing if it was ever cut to nothing, even an empty one.
            if file.stream_position()? > 0 {
                file.set_len(0)?;
                file.rewind()?;
            }
            write(file)
        };
        start_over().with_context(|| cannot_write(&self.target))
    }

    /// Takes the mode of `model`. A set-id bit stays only if it would grant the same rights.
    pub(super) fn copy_mode(&self, model: &Metadata, added: u32) -> Result<()> {
        let set = || {
            let own = self.file.metadata()?;
            let lost_user = if own.uid() == model.uid() { 0 } else { libc::S_ISUID };
            let lost_group = if own.gid() == model.gid() { 0 } else { libc::S_ISGID };
            self.file.set_permissions(Permissions::from_mode((model.mode() | added) & !(lost_user | lost_group)))
        };
        set().with_context(|| cannot_write(&self.target))
    }

    pub fn commit(self) -> Result<()> {
        let Self { mut file, temporary, target, replace } = self;
        let done = match replace {
            Replace::Name => {
                drop(file);
                temporary.monitor.uninterrupted(|| fs::rename(&temporary.path, &target))
            }
            Replace::Content => overwrite(&target, &mut file, temporary.monitor),
        };
        done.with_context(|| cannot_write(&target))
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

fn overwrite(target: &Path, source: &mut File, monitor: &Monitor) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).open(target)?;
    source.rewind()?;
    if !file.metadata()?.is_file() {
        return io::copy(source, &mut file).map(drop);
    }
    let new = source.metadata()?;
    monitor.uninterrupted(|| {
        // Claiming the room first lets a full disk fail while the old content is intact.
        // SAFETY: the descriptor is open.
        let claimed = unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, new.len() as i64) };
        let error = io::Error::last_os_error();
        if claimed != 0 && matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) {
            return Err(error);
        }
        io::copy(source, &mut file)?;
        file.set_len(new.len())?;
        file.set_permissions(new.permissions())
    })
}
