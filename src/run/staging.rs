//! A place where changed copies of binaries can run as if they were the originals.
//!
//! The copies lie below `$TMPDIR/relayout-X/SECRET`. A command may switch to another user, so anyone who is told that
//! path can follow it. Nobody can list `relayout-X`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::attributes;
use super::leftovers;
use super::monitor::{Monitor, Temporary};
use super::mounts::Mounts;
use super::shadow::{Shadow, named_like};
use super::stage::{Installed, Stage};
use super::swap::Swap;
use crate::elf::MappedFile;
use crate::instrument::secret;

/// A temporary stand-in for the surroundings of a set of binaries, which go by their index.
pub struct Staging<'m> {
    route: Route<'m>,
    temporary: Temporary<'m>,
    /// The folder with the secret name.
    root: PathBuf,
    files: Vec<StagedFile>,
    /// What `{}` stands for.
    path: PathBuf,
}

/// How the command comes to run the copies.
enum Route<'m> {
    /// `{}` is the first copy, under the name that the user gave.
    Beside(Shadow),
    /// `{}` is the root, which holds a whole tree.
    Mirror,
    /// The copies are mounted over the installed files, for the command alone.
    Mounted,
    /// They replace the installed files for the time being, once those are selected.
    Swapped(Option<Swap<'m>>),
}

struct StagedFile {
    original: PathBuf,
    /// From the root. There are several if the file has hard links.
    names: Vec<PathBuf>,
    /// A file outside the mirror that it stands in for too.
    twin: Option<PathBuf>,
    /// Whether the command would find the original's content.
    is_original: AtomicBool,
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
            let mut staging = Self::empty(Route::Mirror, padding, monitor)?;
            let shadow = monitor.uninterrupted(|| Shadow::make(staging.root.clone(), &originals, &names))?;
            leftovers::protect(&staging.temporary, &shadow)?;
            let own = shadow.clone();
            staging.temporary.before_removal(Box::new(move || own.hand_back().iter().all(Result::is_ok)));
            (staging.path, staging.route) = (shadow.of(&names[0]), Route::Beside(shadow));
            staging.select_installed(&originals)?;
            Ok(staging)
        };
        make().with_context(|| format!("cannot make a temporary folder for {}", given[0].display()))
    }

    /// A place for a whole tree, which `fill` makes at the path that it is given.
    pub fn mirror(monitor: &'m Monitor, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        let mut staging = Self::empty(Route::Mirror, 0, monitor)?;
        monitor.uninterrupted(|| fill(&staging.root))?;
        staging.path.clone_from(&staging.root);
        Ok(staging)
    }

    /// A place for copies of installed files, which only the command sees, at the paths of those.
    pub fn mounted(monitor: &'m Monitor) -> Result<Self> {
        Self::empty(Route::Mounted, 0, monitor).context("cannot make a temporary folder")
    }

    /// The same where nothing can be mounted. Everybody sees the copies, until this is dropped.
    pub fn swapped(monitor: &'m Monitor) -> Result<Self> {
        Self::empty(Route::Swapped(None), 0, monitor).context("cannot make a temporary folder")
    }

    fn empty(route: Route<'m>, padding: usize, monitor: &'m Monitor) -> Result<Self> {
        let temporary = Self::private_folder(monitor)?;
        fs::set_permissions(&temporary.path, Permissions::from_mode(0o711))?;
        let root = temporary.path.join(secret()? + &"_".repeat(padding.min(200)));
        Ok(Self { route, temporary, root, files: Vec::new(), path: Installed.path().into() })
    }

    /// A temporary folder, with no symbolic link in its path.
    pub fn private_folder(monitor: &Monitor) -> io::Result<Temporary<'_>> {
        leftovers::private_folder(monitor)
    }

    /// Names the files that get copies, once. Each comes with its original, and its names from the root.
    pub fn select(&mut self, files: impl IntoIterator<Item = (PathBuf, Vec<PathBuf>)>) -> Result<()> {
        let file = |(original, names)| StagedFile { original, names, twin: None, is_original: true.into() };
        self.files = files.into_iter().map(file).collect();
        if let Route::Swapped(swap) = &mut self.route {
            let installed: Vec<_> = self.files.iter().flat_map(StagedFile::installed).collect();
            *swap = Some(Swap::begin(&installed, self.temporary.monitor)?);
        }
        Ok(())
    }

    /// The same for files that go by their absolute paths.
    pub fn select_installed(&mut self, files: &[PathBuf]) -> Result<()> {
        self.select(files.iter().map(|file| (file.clone(), vec![file.strip_prefix("/").unwrap_or(file).into()])))
    }

    /// Has the copies of a selected file of a mirror mounted over `twin` as well.
    pub fn add_twin(&mut self, index: usize, twin: &Path) {
        self.files[index].twin = Some(twin.into());
    }

    fn copies_of(&self, file: &StagedFile) -> Vec<PathBuf> {
        file.names.iter().map(|name| self.root.join(name)).collect()
    }

    /// The path of a file that goes away with the copies, and that only those who are told can find.
    pub fn secret_path(&self) -> Result<PathBuf> {
        Ok(self.temporary.path.join(secret()?))
    }

    /// Moves what commands have made beside single binaries to the same places beside the originals, as also happens
    /// when this is dropped. Returns a sentence for each thing that could not get its name there.
    pub fn hand_back(&self) -> Vec<String> {
        let Route::Beside(shadow) = &self.route else { return Vec::new() };
        let outcomes = self.temporary.monitor.uninterrupted(|| shadow.hand_back());
        outcomes.into_iter().filter_map(|outcome| outcome.unwrap_or_else(Some)).collect()
    }

    pub fn put_originals(&self) -> Result<()> {
        (0..self.files.len()).try_for_each(|index| self.put_original(index))
    }

    pub fn put_original(&self, index: usize) -> Result<()> {
        let file = &self.files[index];
        match &self.route {
            Route::Beside(_) => self.put(index, &file.original)?,
            _ if file.is_original.load(Relaxed) => {}
            Route::Mirror => self.put(index, &file.original)?,
            Route::Mounted => {}
            Route::Swapped(swap) => swap.iter().try_for_each(|swap| swap.put_original(&file.installed()))?,
        }
        file.is_original.store(true, Relaxed);
        Ok(())
    }

    pub fn put(&self, index: usize, binary: &Path) -> Result<()> {
        self.write(index, |file| Ok(io::copy(&mut File::open(binary)?, file).map(drop)?))
    }

    /// Makes a new copy in place of the last one.
    pub fn write(&self, index: usize, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let (staged, copies) = (&self.files[index], self.copies_of(&self.files[index]));
        let create = || {
            for copy in &copies {
                // A process of the last run may still have the old copy mapped.
                let _ = fs::remove_file(copy);
                copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            }
            let file = File::create_new(&copies[0])?;
            copies[1..].iter().try_for_each(|other| fs::hard_link(&copies[0], other)).map(|()| file)
        };
        let replace = || {
            let (mut file, model) = (self.temporary.monitor.uninterrupted(create)?, staged.original.metadata()?);
            write(&mut file)?;
            if !matches!(self.route, Route::Beside(_)) {
                // A runtime may hold a cache against the time, and a user that the command becomes may be the owner.
                file.set_modified(model.modified()?)?;
                attributes::try_to_give(&copies[0], &model);
            }
            anyhow::Ok(file.set_permissions(Permissions::from_mode(model.permissions().mode() & 0o755))?)
        };
        staged.is_original.store(false, Relaxed);
        replace().with_context(|| format!("cannot write a temporary file in {}", self.temporary.path.display()))?;
        let Route::Swapped(Some(swap)) = &self.route else { return Ok(()) };
        swap.put(&staged.installed(), &MappedFile::open(&copies[0])?)
    }
}

impl StagedFile {
    fn installed(&self) -> Vec<PathBuf> {
        self.names.iter().map(|name| Path::new("/").join(name)).collect()
    }
}

impl Stage for Staging<'_> {
    fn path(&self) -> &Path {
        &self.path
    }

    fn folder(&self) -> &Path {
        match self.route {
            Route::Beside(_) => self.path.parent().unwrap_or(&self.path),
            _ => &self.root,
        }
    }

    fn copies(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| self.root.join(&file.names[0])).filter(|copy| copy.exists()).collect()
    }

    fn prepare(&self, command: &mut Command) -> Result<()> {
        // Counting copies have to count where the job looks.
        command.env_remove("RELAYOUT_PROFILE_FILE");
        let is_mounted = matches!(self.route, Route::Mounted);
        if is_mounted || self.files.iter().any(|file| file.twin.is_some()) {
            let binds = |file: &StagedFile| {
                let installed = if is_mounted { file.installed() } else { Vec::from_iter(file.twin.clone()) };
                installed.into_iter().zip(self.copies_of(file))
            };
            Mounts::new(self.files.iter().filter(|file| !file.is_original.load(Relaxed)).flat_map(binds))?
                .apply(command);
        }
        Ok(())
    }
}
