//! A place where a changed copy of a binary can run as if it were the original.
//!
//! Programs find their libraries and data from their own path: `$ORIGIN/../lib`, `../share`. The original's folder
//! may be read-only, and is not ours to litter. So a temporary folder repeats the path to the binary, and at each
//! level links to everything else that is there:
//!
//! ```text
//! /tmp/relayout-X/SECRET/opt/app/bin/prog     the copy
//! /tmp/relayout-X/SECRET/opt/app/bin/helper   -> /opt/app/bin/helper
//! /tmp/relayout-X/SECRET/opt/app/lib          -> /opt/app/lib
//! ```
//!
//! A command may switch to another user, so anyone who is told the path can follow it. Nobody can list `relayout-X`.
//! What the command makes in these folders was meant for the real ones, and goes there in the end.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::monitor::{Monitor, Temporary};

/// A temporary stand-in for the surroundings of one binary.
pub struct Stage<'m> {
    folder: Temporary<'m>,
    /// The copy.
    file: PathBuf,
    /// The copy under the name that the user gave, which may be that of a symbolic link.
    path: PathBuf,
    /// The original, with no symbolic link in its path.
    real: PathBuf,
    mode: u32,
}

impl<'m> Stage<'m> {
    /// A stage for copies of `original`, with none on it yet.
    pub fn new(original: &Path, monitor: &'m Monitor) -> Result<Self> {
        Self::padded(original, 0, monitor)
    }

    /// A copy of each binary, at paths of the same length: the length moves the stack, and with it the timing.
    pub fn pair(binaries: [&Path; 2], monitor: &'m Monitor) -> Result<[Self; 2]> {
        let length = |path: &Path| path.canonicalize().map_or(0, |real| named_like(&real, path).as_os_str().len());
        let longest = length(binaries[0]).max(length(binaries[1]));
        let stage = |binary| {
            let stage = Self::padded(binary, longest - length(binary), monitor)?;
            stage.put(binary).map(|()| stage)
        };
        Ok([stage(binaries[0])?, stage(binaries[1])?])
    }

    fn padded(original: &Path, padding: usize, monitor: &'m Monitor) -> Result<Self> {
        let make = || -> io::Result<Self> {
            let real = original.canonicalize()?;
            let folder = monitor.temporary(|| Ok(tempfile::Builder::new().prefix("relayout-").tempdir()?.keep()))?;
            let root = folder.path.join(secret()? + &"_".repeat(padding.min(200)));
            let file = monitor.uninterrupted(|| {
                fs::set_permissions(&folder.path, Permissions::from_mode(0o711))?;
                mirror(&real, root)
            })?;
            let path = named_like(&file, original);
            if path != file {
                let _ = fs::remove_file(&path);
                symlink(&file, &path)?;
            }
            let own = [file.clone(), path.clone(), real.clone()];
            folder.before_removal(Box::new(move || hand_back(&own[0], &own[1], &own[2]).iter().all(Result::is_ok)));
            Ok(Self { folder, file, path, mode: real.metadata()?.permissions().mode() & 0o755, real })
        };
        make().with_context(|| format!("cannot make a temporary folder for {}", original.display()))
    }

    /// What `{}` stands for.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of a file that goes away with the stage, and that only those who are told can find.
    pub(super) fn secret_path(&self) -> io::Result<PathBuf> {
        Ok(self.folder.path.join(secret()?))
    }

    /// Moves what commands have made beside the copy to the same places beside the original, as also happens when the
    /// stage is dropped. Returns a sentence for each thing that could not get its name there.
    pub fn hand_back(&self) -> Vec<String> {
        let outcomes = self.folder.monitor.uninterrupted(|| hand_back(&self.file, &self.path, &self.real));
        outcomes.into_iter().filter_map(|outcome| outcome.unwrap_or_else(Some)).collect()
    }

    /// Puts a copy of `binary` on the stage, in place of the last one.
    pub fn put(&self, binary: &Path) -> Result<()> {
        self.write(|file| Ok(io::copy(&mut File::open(binary)?, file).map(drop)?))
    }

    pub(super) fn write(&self, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let replace = || {
            // A process of the last run may still have the old copy mapped.
            let _ = fs::remove_file(&self.file);
            let mut file = self.folder.monitor.uninterrupted(|| File::create_new(&self.file))?;
            write(&mut file)?;
            anyhow::Ok(file.set_permissions(Permissions::from_mode(self.mode))?)
        };
        replace().with_context(|| format!("cannot write a temporary file in {}", self.folder.path.display()))
    }
}

fn named_like(file: &Path, model: &Path) -> PathBuf {
    file.with_file_name(model.file_name().unwrap_or_default())
}

fn secret() -> io::Result<String> {
    let mut bytes = [0; 12];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// For each thing that is neither the copy nor one of our links: what is to be said of its move, or why it stays.
fn hand_back(file: &Path, path: &Path, real: &Path) -> Vec<Result<Option<String>, String>> {
    let mut outcomes = Vec::new();
    for (own, real) in file.ancestors().zip(real.ancestors()).take_while(|(_, real)| real.parent().is_some()) {
        for entry in own.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten() {
            let (made, meant) = (entry.path(), real.with_file_name(entry.file_name()));
            let is_our_link = made.read_link().is_ok_and(|link| link == meant || meant.symlink_metadata().is_ok());
            if made != own && made != path && !is_our_link {
                outcomes.push(move_beside(&made, &meant));
            }
        }
    }
    outcomes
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

/// Repeats the folders that lead to `file` below `shadow`, and returns the place of `file` there.
fn mirror(file: &Path, mut shadow: PathBuf) -> io::Result<PathBuf> {
    let mut real = PathBuf::from("/");
    for next in file.iter().skip(1) {
        fs::create_dir(&shadow)?;
        fs::set_permissions(&shadow, Permissions::from_mode(0o755))?;
        // A folder on the way may be one that can be entered but not listed.
        for entry in fs::read_dir(&real).into_iter().flatten().flatten().filter(|entry| entry.file_name() != next) {
            // Links such as `libz.so.1 -> libz.so.1.3` have to lead to the copy.
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let relative = is_link.then(|| entry.path().read_link().ok()).flatten().filter(|link| link.is_relative());
            match symlink(relative.unwrap_or_else(|| entry.path()), shadow.join(entry.file_name())) {
                // A folder that changes while it is listed can yield a name twice.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => result?,
            }
        }
        real.push(next);
        shadow.push(next);
    }
    Ok(shadow)
}
