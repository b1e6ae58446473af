//! Making the entries of an archive in a folder: never outside it, and never more than a limit.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

const MOST_ENTRIES: u64 = 1_000_000;
const OUTSIDE: &str = "it would land outside the tree";

pub struct Unpacker {
    /// With no symbolic link in its path.
    root: PathBuf,
    pub limit: SizeLimit,
    bytes: u64,
    entries: u64,
}

/// How many bytes an archive may unpack to. Programs shrink to about a quarter, and zeros to a thousandth or less.
#[derive(Clone, Copy)]
pub struct SizeLimit(pub u64);

impl SizeLimit {
    pub fn for_archive(size: u64) -> Self {
        Self(size.saturating_mul(100).saturating_add(1 << 30))
    }

    pub fn check(self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.0, "the archive unpacks to more than the limit, which is 1 GiB and 100 times its size");
        Ok(())
    }
}

impl Unpacker {
    /// Makes the folder.
    pub fn new(root: &Path, limit: SizeLimit) -> io::Result<Self> {
        make_folder(root, 0o755)?;
        Ok(Self { root: root.canonicalize()?, limit, bytes: 0, entries: 0 })
    }

    pub fn folder(&mut self, name: &Path, mode: u32) -> Result<()> {
        let path = self.place(name)?;
        match path.symlink_metadata() {
            Ok(old) if old.is_dir() => set_mode(&path, mode | 0o700)?,
            Ok(old) if old.is_symlink() => {}
            _ => make_folder(&path, mode | 0o700)?,
        }
        Ok(())
    }

    /// Returns where the file has landed, from the root. So do the functions for links.
    pub fn file(&mut self, name: &Path, about: EntryFacts, content: &mut dyn Read) -> Result<PathBuf> {
        self.bytes = self.bytes.saturating_add(about.size);
        self.limit.check(self.bytes)?;
        let (path, landed) = self.vacate(name)?;
        let mut file = File::create_new(&path)?;
        ensure!(io::copy(&mut content.take(about.size + 1), &mut file)? == about.size, "it is truncated or corrupt");
        about.modified.map_or(Ok(()), |time| file.set_modified(time))?;
        set_mode(&path, about.mode | 0o400)?;
        Ok(landed)
    }

    /// The link may lead anywhere, since nothing is written through one that leaves the tree.
    pub fn symbolic_link(&mut self, name: &Path, target: &Path) -> Result<PathBuf> {
        let (path, landed) = self.vacate(name)?;
        symlink(target, path)?;
        Ok(landed)
    }

    pub fn hard_link(&mut self, name: &Path, target: &Path) -> Result<PathBuf> {
        let source = self.place(target).with_context(|| format!("a link to {}", target.display()))?;
        let (path, landed) = self.vacate(name)?;
        fs::hard_link(source, path).with_context(|| format!("a link to {}", target.display()))?;
        Ok(landed)
    }

    /// Removes an earlier entry of the same name.
    pub fn vacate(&mut self, name: &Path) -> Result<(PathBuf, PathBuf)> {
        let path = self.place(name)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        let landed = path.strip_prefix(&self.root)?.to_owned();
        Ok((path, landed))
    }

    /// The path for an entry, in a real folder below the root.
    fn place(&mut self, name: &Path) -> Result<PathBuf> {
        self.count_entry()?;
        let mut path = self.root.clone();
        for part in name.components().filter(|&part| part != Component::CurDir) {
            let Component::Normal(part) = part else { bail!(OUTSIDE) };
            match path.symlink_metadata() {
                Ok(found) if found.is_symlink() => {
                    path = path.canonicalize().ok().filter(|real| real.starts_with(&self.root)).context(OUTSIDE)?;
                }
                Ok(_) => {}
                Err(_) => {
                    self.count_entry()?;
                    make_folder(&path, 0o755)?;
                }
            }
            path.push(part);
        }
        Ok(path)
    }

    fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= MOST_ENTRIES, "the archive has more entries than the limit, which is a million");
        Ok(())
    }
}

/// What an archive says of a file.
#[derive(Clone, Copy)]
pub struct EntryFacts {
    pub size: u64,
    pub mode: u32,
    pub modified: Option<SystemTime>,
}

fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| set_mode(path, mode))
}

/// The files are ours, so a set-id bit would grant our rights.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode & 0o1777))
}
