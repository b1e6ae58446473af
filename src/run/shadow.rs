//! The surroundings of single binaries, repeated around their copies.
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
//! What the command makes in these folders was meant for the real ones, and goes there in the end.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The tree below the secret name. Its paths are those of the real tree.
#[derive(Clone)]
pub struct Shadow {
    root: PathBuf,
    folders: BTreeSet<PathBuf>,
    /// The copies, and the names that the user gave them.
    files: BTreeSet<PathBuf>,
}

impl Shadow {
    /// `originals` have no symbolic link in their paths. Each may have been given under the name of such a link.
    pub fn make(root: PathBuf, originals: &[PathBuf], names: &[PathBuf]) -> io::Result<Self> {
        let shadow = Self::new(root, originals.iter().chain(names).cloned().collect());
        shadow.folders.iter().try_for_each(|folder| shadow.repeat(folder))?;
        let mut renamed = originals.iter().zip(names).filter(|(real, name)| real != name);
        renamed.try_for_each(|(real, name)| symlink(shadow.of(real), shadow.of(name)))?;
        Ok(shadow)
    }

    fn new(root: PathBuf, files: BTreeSet<PathBuf>) -> Self {
        let folders = files.iter().flat_map(|real| real.ancestors().skip(1)).map(Path::to_owned).collect();
        Self { root, folders, files }
    }

    /// For another process: the secret name and the files, with zero bytes between them.
    pub fn describe(&self) -> Vec<u8> {
        let words = self.root.file_name().into_iter().chain(self.files.iter().map(|file| file.as_os_str()));
        bstr::join([0], words.map(OsStr::as_bytes))
    }

    /// The one in `folder` that has that `description`.
    pub fn described(folder: &Path, description: &[u8]) -> Self {
        let mut words = description.split(|&byte| byte == 0).map(|word| PathBuf::from(OsStr::from_bytes(word)));
        Self::new(folder.join(words.next().unwrap_or_default()), words.collect())
    }

    pub fn of(&self, real: &Path) -> PathBuf {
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

    /// Each thing that is neither a copy nor one of our links, and the path that it was meant to have.
    pub fn products(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut products = Vec::new();
        for folder in &self.folders {
            for entry in fs::read_dir(self.of(folder)).into_iter().flatten().flatten() {
                let (made, meant) = (entry.path(), folder.join(entry.file_name()));
                let is_our_link = made.read_link().is_ok_and(|link| link == meant || meant.symlink_metadata().is_ok());
                if !self.is_own(&meant) && !is_our_link {
                    products.push((made, meant));
                }
            }
        }
        products
    }

    /// For each of those: what is to be said of its move, or why it stays.
    pub fn hand_back(&self) -> Vec<Result<Option<String>, String>> {
        self.products().iter().map(|(made, meant)| move_beside(made, meant)).collect()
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

pub fn named_like(file: &Path, model: &Path) -> PathBuf {
    file.with_file_name(model.file_name().unwrap_or_default())
}
