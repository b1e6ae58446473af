//! A place where changed copies of binaries can run as if they were the originals.
//!
//! Programs find their libraries and data from their own path: `$ORIGIN/../lib`, `../share`. The original's folder
//! may be read-only, and is not ours to litter. So a temporary folder repeats the path to each binary, and at each
//! level links to everything else that is there:
//!
//! ```text
//! /tmp/relayout-X/SECRET/opt/app/bin/prog     a copy
//! /tmp/relayout-X/SECRET/opt/app/bin/helper   -> /opt/app/bin/helper
//! /tmp/relayout-X/SECRET/opt/app/lib          -> /opt/app/lib
//! ```
//!
//! A command may switch to another user, so anyone who is told the path can follow it. Nobody can list `relayout-X`.
//! What the command makes in these folders was meant for the real ones, and goes there in the end.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::monitor::{Monitor, Temporary};
use crate::instrument::secret;

/// A temporary stand-in for the surroundings of a set of binaries, which go by their index.
pub struct Staging<'m> {
    temporary: Temporary<'m>,
    shadow: Shadow,
    /// With no symbolic link in their paths.
    originals: Vec<PathBuf>,
    /// The first copy under the name that the user gave, which may be that of a symbolic link.
    path: PathBuf,
}

/// The tree below the secret name. Its paths are those of the real tree.
#[derive(Clone)]
struct Shadow {
    root: PathBuf,
    folders: BTreeSet<PathBuf>,
    /// The copies, and the names that the user gave them.
    files: BTreeSet<PathBuf>,
}

impl<'m> Staging<'m> {
    /// A place for copies of `originals`, with none in it yet.
    pub fn new(originals: &[&Path], monitor: &'m Monitor) -> Result<Self> {
        Self::padded(originals, 0, monitor)
    }

    /// A place for each binary, at paths of the same length: the length moves the stack, and with it the timing.
    pub fn pair(binaries: [&Path; 2], monitor: &'m Monitor) -> Result<[Self; 2]> {
        let length = |path: &Path| path.canonicalize().map_or(0, |real| named_like(&real, path).as_os_str().len());
        let longest = length(binaries[0]).max(length(binaries[1]));
        let [first, second] = binaries.map(|binary| Self::padded(&[binary], longest - length(binary), monitor));
        Ok([first?, second?])
    }

    fn padded(given: &[&Path], padding: usize, monitor: &'m Monitor) -> Result<Self> {
        let make = || -> Result<Self> {
            let originals = given.iter().map(fs::canonicalize).collect::<io::Result<Vec<_>>>()?;
            let names: Vec<_> = originals.iter().zip(given).map(|(real, given)| named_like(real, given)).collect();
            let temporary = monitor.temporary(|| Ok(tempfile::Builder::new().prefix("relayout-").tempdir()?.keep()))?;
            let shadow = Shadow {
                root: temporary.path.join(secret()? + &"_".repeat(padding.min(200))),
                folders: originals.iter().flat_map(|real| real.ancestors().skip(1)).map(Path::to_owned).collect(),
                files: originals.iter().chain(&names).cloned().collect(),
            };
            monitor.uninterrupted(|| {
                fs::set_permissions(&temporary.path, Permissions::from_mode(0o711))?;
                shadow.folders.iter().try_for_each(|folder| shadow.repeat(folder))?;
                let mut renamed = originals.iter().zip(&names).filter(|(real, name)| real != name);
                renamed.try_for_each(|(real, name)| symlink(shadow.of(real), shadow.of(name)))
            })?;
            let own = shadow.clone();
            temporary.before_removal(Box::new(move || own.hand_back().iter().all(Result::is_ok)));
            Ok(Self { temporary, path: shadow.of(&names[0]), shadow, originals })
        };
        make().with_context(|| format!("cannot make a temporary folder for {}", given[0].display()))
    }

    /// What `{}` stands for.
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Where that lies.
    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn copies(&self) -> impl Iterator<Item = PathBuf> {
        self.originals.iter().map(|real| self.shadow.of(real))
    }

    /// The path of a file that goes away with the copies, and that only those who are told can find.
    pub fn secret_path(&self) -> Result<PathBuf> {
        Ok(self.temporary.path.join(secret()?))
    }

    /// Moves what commands have made beside the copies to the same places beside the originals, as also happens when
    /// this is dropped. Returns a sentence for each thing that could not get its name there.
    pub fn hand_back(&self) -> Vec<String> {
        let outcomes = self.temporary.monitor.uninterrupted(|| self.shadow.hand_back());
        outcomes.into_iter().filter_map(|outcome| outcome.unwrap_or_else(Some)).collect()
    }

    pub(super) fn put_originals(&self) -> Result<()> {
        self.originals.iter().enumerate().try_for_each(|(index, original)| self.put(index, original))
    }

    pub fn put(&self, index: usize, binary: &Path) -> Result<()> {
        self.write(index, |file| Ok(io::copy(&mut File::open(binary)?, file).map(drop)?))
    }

    /// Makes a new copy in place of the last one.
    pub fn write(&self, index: usize, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let replace = || {
            let (real, copy) = (&self.originals[index], self.shadow.of(&self.originals[index]));
            // A process of the last run may still have the old copy mapped.
            let _ = fs::remove_file(&copy);
            let mut file = self.temporary.monitor.uninterrupted(|| File::create_new(&copy))?;
            write(&mut file)?;
            anyhow::Ok(file.set_permissions(Permissions::from_mode(real.metadata()?.permissions().mode() & 0o755))?)
        };
        replace().with_context(|| format!("cannot write a temporary file in {}", self.temporary.path.display()))
    }
}

impl Shadow {
    fn of(&self, real: &Path) -> PathBuf {
        self.root.join(real.strip_prefix("/").unwrap_or(real))
    }

    fn is_own(&self, real: &Path) -> bool {
        self.folders.contains(real) || self.files.contains(real)
    }

    /// Makes the folder, with a link to each thing in the real one.
    fn repeat(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir(self.of(folder))?;
        fs::set_permissions(self.of(folder), Permissions::from_mode(0o755))?;
        // A folder on the way may be one that can be entered but not listed.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| !self.is_own(&entry.path())) {
            // Links such as `libz.so.1 -> libz.so.1.3` have to lead to the copy.
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let relative = is_link.then(|| entry.path().read_link().ok()).flatten().filter(|link| link.is_relative());
            match symlink(relative.unwrap_or_else(|| entry.path()), self.of(&entry.path())) {
                // A folder that changes while it is listed can yield a name twice.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// For each thing that is neither a copy nor one of our links: what is to be said of its move, or why it stays.
    fn hand_back(&self) -> Vec<Result<Option<String>, String>> {
        let mut outcomes = Vec::new();
        for folder in &self.folders {
            for entry in fs::read_dir(self.of(folder)).into_iter().flatten().flatten() {
                let (made, meant) = (entry.path(), folder.join(entry.file_name()));
                let is_our_link = made.read_link().is_ok_and(|link| link == meant || meant.symlink_metadata().is_ok());
                if !self.is_own(&meant) && !is_our_link {
                    outcomes.push(move_beside(&made, &meant));
                }
            }
        }
        outcomes
    }
}

/// Never replaces a file, since the command saw only a link to it.
fn move_beside(made: &Path, meant: &Path) -> Result<Option<String>, String> {
    let numbered = (1..).map(|number: u32| meant.with_added_extension(number.to_string()));
    let mut names = [meant.to_owned()].into_iter().chain(numbered);
    let free = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    // `mv` can take a folder to another file system.
    let copy_over = || Command::new("mv").arg("--").arg(made).arg(&free).output().is_ok_and(|mv| mv.status.success());
    match fs::rename(made, &free) {
        Err(error) if error.kind() != io::ErrorKind::CrossesDevices || !copy_over() => Err(format!(
            "the command made {}, which cannot be written; it is kept as {}",
            meant.display(),
            made.display()
        )),
        _ => Ok((free != meant)
            .then(|| format!("the command made a new {}; it is kept as {}", meant.display(), free.display()))),
    }
}

fn named_like(file: &Path, model: &Path) -> PathBuf {
    file.with_file_name(model.file_name().unwrap_or_default())
}
