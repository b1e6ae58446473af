//! A tree of any kind, as a folder to read and a way to write it again with some files changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::elf as abi;
use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{FileChange, by_name};
use super::deb::Deb;
use super::folder::{self, TreeEntry, has_same_content};
use super::kind::TreeKind;
use super::tarball::TarIndex;
use super::unpack::{SizeLimit, Unpacker};
use super::wheel::Wheel;
use crate::run::{Monitor, Staging, Temporary};

pub struct Tree<'m> {
    /// As the user gave it.
    pub path: PathBuf,
    pub kind: TreeKind,
    /// The folder itself, or where the archive was unpacked. There is no symbolic link in this path.
    pub root: PathBuf,
    /// By their first name.
    pub binaries: Vec<TreeBinary>,
    entries: Vec<TreeEntry>,
    packing: Packing,
    _unpacked: Option<Temporary<'m>>,
}

/// A program or a shared library.
pub struct TreeBinary {
    /// From the root. There are several if the file has hard links.
    pub names: Vec<PathBuf>,
    pub size: u64,
}

enum Packing {
    Folder,
    /// Some files from all over the machine, with the folders that lead to them.
    Installed,
    Wheel(Wheel),
    Deb(Deb),
    Tar(TarIndex),
}

impl<'m> Tree<'m> {
    pub fn open(path: &Path, monitor: &'m Monitor) -> Result<Self> {
        Self::try_open(path, monitor).with_context(|| format!("cannot read {}", path.display()))
    }

    fn try_open(path: &Path, monitor: &'m Monitor) -> Result<Self> {
        let (real, kind) = (path.canonicalize()?, TreeKind::of(path));
        let kind = kind.context("it is neither a folder, a wheel, a Debian package nor a tar archive")?;
        if kind == TreeKind::Folder {
            return Self::new(path, kind, folder::list(&real)?, real, Packing::Folder, None);
        }
        monitor.step("unpacking");
        let (mut file, temporary) = (File::open(path)?, Staging::private_folder(monitor)?);
        let root = temporary.path.join("tree");
        let mut unpacker = Unpacker::new(&root, SizeLimit::for_archive(file.metadata()?.len()))?;
        let packing = match kind {
            TreeKind::Wheel => Packing::Wheel(Wheel::unpack(file, &mut unpacker)?),
            TreeKind::Deb => Packing::Deb(Deb::unpack(file, &mut unpacker, temporary.path.join("control"))?),
            _ => Packing::Tar(TarIndex::unpack(&mut file, &mut unpacker)?),
        };
        Self::new(path, kind, folder::list(&root)?, root, packing, Some(temporary))
    }

    /// The tree below `/` that has only these files, of which it lists those that exist.
    pub fn installed<'p>(files: impl Iterator<Item = &'p PathBuf>) -> Result<Self> {
        let root = Path::new("/");
        let paths = files.filter(|path| path.is_file()).flat_map(|path| path.ancestors());
        let describe = |path| TreeEntry::new(root, path);
        let entries = BTreeSet::from_iter(paths.chain([root])).into_iter().map(describe).collect::<Result<_>>()?;
        Self::new(root, TreeKind::Folder, entries, root.into(), Packing::Installed, None)
    }

    fn new(
        path: &Path,
        kind: TreeKind,
        entries: Vec<TreeEntry>,
        root: PathBuf,
        packing: Packing,
        _unpacked: Option<Temporary<'m>>,
    ) -> Result<Self> {
        let (mut binaries, mut by_inode) = (Vec::new(), FxHashMap::default());
        for entry in entries.iter().filter(|entry| entry.metadata.is_file() && is_binary(&root.join(&entry.name))) {
            let index = *by_inode.entry(entry.inode()).or_insert(binaries.len());
            if index == binaries.len() {
                binaries.push(TreeBinary { names: Vec::new(), size: entry.metadata.len() });
            }
            binaries[index].names.push(entry.name.clone());
        }
        Ok(Self { path: path.to_owned(), kind, root, binaries, entries, packing, _unpacked })
    }

    pub fn ensure_binaries(&self) -> Result<()> {
        ensure!(!self.binaries.is_empty(), "{} holds no program or shared library", self.path.display());
        Ok(())
    }

    pub fn is_installed(&self) -> bool {
        matches!(self.packing, Packing::Installed)
    }

    /// Where a binary can be read.
    pub fn path_of(&self, binary: &TreeBinary) -> PathBuf {
        self.root.join(&binary.names[0])
    }

    /// What the user calls it.
    pub fn label(&self, binary: &TreeBinary) -> String {
        if self.is_installed() { self.path_of(binary) } else { binary.names[0].clone() }.display().to_string()
    }

    /// The same file at the path that it has if the tree is installed at `/`, as a system package is. Programs load that
    /// one, by an absolute path or from the system's folders.
    pub fn installed_twin(&self, names: &[PathBuf]) -> Option<PathBuf> {
        let mut installed = names.iter().filter_map(|name| Path::new("/").join(name).canonicalize().ok());
        installed.find(|file| has_same_content(file, &self.root.join(&names[0])).unwrap_or(false))
    }

    /// The paths at which a command can run a binary of a folder without `{}`.
    pub fn own_paths(&self, names: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
        names.iter().filter(|_| self.kind == TreeKind::Folder).map(|name| self.root.join(name))
    }

    /// Whether [`Tree::write_archive`] can give the file with these names a new content.
    pub fn ensure_replaceable(&self, names: &[PathBuf]) -> Result<()> {
        if let Packing::Tar(index) | Packing::Deb(Deb { data: index, .. }) = &self.packing {
            ensure!(index.can_replace(names), "the archive holds it as a sparse file, or with its size apart");
        }
        Ok(())
    }

    /// A mirror of the tree, for `{}` to stand for. The paths of any two have the same length.
    pub fn stage<'s>(&self, monitor: &'s Monitor) -> Result<Staging<'s>> {
        // Commands do not write to programs, and nobody needs what an archive was unpacked to.
        let binaries: FxHashSet<&Path> = self.binaries.iter().flat_map(|it| &it.names).map(|name| &**name).collect();
        let is_unpacked = self.kind != TreeKind::Folder;
        let shared = |name: &Path| is_unpacked || binaries.contains(name);
        Staging::mirror(monitor, |target| folder::mirror(&self.root, &self.entries, shared, target))
            .with_context(|| format!("cannot make a temporary folder for {}", self.path.display()))
    }

    /// Fills an empty folder. Of installed files it gets only the changed ones, which makes it an overlay.
    pub fn write_folder(&self, changes: &[FileChange], target: &Path) -> Result<()> {
        let changed: FxHashSet<_> = by_name(changes).into_keys().flat_map(Path::ancestors).collect();
        let entries = self.entries.iter().filter(|entry| !self.is_installed() || changed.contains(&*entry.name));
        folder::copy(&self.root, &entries.cloned().collect::<Vec<_>>(), changes, target)
    }

    /// `kind` is one that [`TreeKind::for_output`] allows.
    pub fn write_archive(&self, changes: &[FileChange], kind: TreeKind, out: &mut File) -> Result<()> {
        let mut source = File::open(&self.path)?;
        match (&self.packing, kind) {
            (Packing::Wheel(wheel), _) => wheel.rewrite(source, &self.root, changes, out),
            (Packing::Deb(deb), _) => deb.rewrite(source, &self.root, changes, out),
            (Packing::Tar(index), TreeKind::Tar(compression)) => {
                let mut out = BufWriter::with_capacity(1 << 16, out);
                index.rewrite(&mut source, changes, Some(compression), &mut out)?;
                Ok(out.flush()?)
            }
            _ => bail!("{} is not {kind}", self.kind),
        }
    }

    /// Whether it has a signature, which no changed package can keep.
    pub fn is_signed(&self) -> bool {
        match &self.packing {
            Packing::Wheel(wheel) => wheel.signatures().next().is_some(),
            Packing::Deb(deb) => deb.is_signed,
            _ => false,
        }
    }

    /// The binaries that `after` has with another content. Any other difference is an error, but for a package's
    /// lists, which [`Tree::ensure_lists_follow`] is for.
    pub fn changed_binaries(&self, after: &Tree) -> Result<Vec<&TreeBinary>> {
        let (old, new) = (self.modes(), after.modes());
        if let Some(name) = new.keys().find(|name| !old.contains_key(*name)) {
            bail!("{} is new", name.display());
        }
        let binaries: FxHashMap<&Path, _> =
            self.binaries.iter().flat_map(|it| it.names.iter().map(move |name| (&**name, it))).collect();
        let mut changed = BTreeMap::new();
        for (&name, mode) in &old {
            let new_mode = new.get(name).with_context(|| format!("{} is missing", name.display()))?;
            ensure!(new_mode == mode, "{} has another type or mode", name.display());
            let is_list = matches!(&self.packing, Packing::Wheel(wheel) if wheel.record == name);
            if !is_list && !has_same_content(&self.root.join(name), &after.root.join(name))? {
                let binary = binaries.get(name).with_context(|| format!("{} differs", name.display()))?;
                let is_linked = has_same_content(&after.root.join(name), &after.path_of(binary))?;
                ensure!(is_linked, "{} and {} are no longer the same", name.display(), binary.names[0].display());
                changed.insert(&binary.names[0], *binary);
            }
        }
        Ok(changed.into_values().collect())
    }

    /// Of all but the root and signatures.
    fn modes(&self) -> BTreeMap<&Path, u32> {
        let mut modes: BTreeMap<_, _> = self.entries[1..].iter().map(|it| (&*it.name, it.metadata.mode())).collect();
        if let Packing::Wheel(wheel) = &self.packing {
            wheel.signatures().for_each(|name| _ = modes.remove(&**name));
        }
        modes
    }

    /// Whether what `after` says about its files is what this tree says, with `changes` made.
    pub fn ensure_lists_follow(&self, after: &Tree, changes: &[FileChange]) -> Result<()> {
        match (&self.packing, &after.packing) {
            (Packing::Wheel(wheel), Packing::Wheel(_)) => {
                let is_true = fs::read(after.root.join(&wheel.record))? == wheel.new_record(&self.root, changes)?;
                ensure!(is_true, "{} does not follow the files", wheel.record.display());
            }
            (Packing::Deb(old), Packing::Deb(new)) => {
                let lists = BTreeMap::from_iter(old.new_control_files(&self.root, changes)?);
                for entry in [folder::list(&old.control_folder)?, folder::list(&new.control_folder)?].concat() {
                    let path = new.control_folder.join(&entry.name);
                    let is_true = match lists.get(&entry.name) {
                        Some(list) => fs::read(&path).is_ok_and(|found| found == *list),
                        None => has_same_content(&old.control_folder.join(&entry.name), &path)?,
                    };
                    ensure!(is_true, "the control file {} does not follow the original", entry.name.display());
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// Whether the header is that of a linked ELF file. One that cannot be read is not.
fn is_binary(path: &Path) -> bool {
    let mut start = [0; 18];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.starts_with(&abi::ELFMAG)
        && matches!(start[16..], [2 | 3, 0] | [0, 2 | 3])
}
