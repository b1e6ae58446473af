//! The two builds as files: which is which, and how a command comes to run each.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::iter::repeat;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::compare::report::ChangeStatus;
use crate::package::{Tree, has_same_content, overlay};
use crate::run::{Monitor, Mounts, Stage, Staging};

/// A binary in both builds, or in one.
pub struct Counterparts {
    /// What the user calls it.
    pub label: String,
    /// Where it can be read.
    pub paths: [Option<PathBuf>; 2],
    /// From the root of its tree. There are several if the file has hard links.
    names: [Vec<PathBuf>; 2],
    pub status: ChangeStatus,
    /// The path at which the command finds the first tree's file without `{}`. Each build can be shown there.
    twin: Option<PathBuf>,
}

pub enum BuildKind<'m> {
    Binaries,
    Trees(Box<[Tree<'m>; 2]>),
    /// The first build is what is installed.
    Overlay,
}

pub struct Builds<'m> {
    pub kind: BuildKind<'m>,
    pub files: Vec<Counterparts>,
}

impl Counterparts {
    fn new(label: &Path, paths: [Option<PathBuf>; 2], names: [Vec<PathBuf>; 2]) -> Result<Self> {
        let status = match &paths {
            [Some(before), Some(after)] if has_same_content(before, after)? => ChangeStatus::Unchanged,
            [Some(_), Some(_)] => ChangeStatus::Changed,
            [None, _] => ChangeStatus::Added,
            [_, None] => ChangeStatus::Removed,
        };
        Ok(Self { label: label.display().to_string(), paths, names, status, twin: None })
    }
}

impl<'m> Builds<'m> {
    pub fn binaries(before: &Path, after: &Path) -> Result<Self> {
        let paths = [Some(before.canonicalize()?), Some(after.canonicalize()?)];
        Ok(Self { kind: BuildKind::Binaries, files: vec![Counterparts::new(before, paths, Default::default())?] })
    }

    /// Without `{}`, a command may name the files of the first folder.
    pub fn trees(before: &Path, after: &Path, has_placeholder: bool, monitor: &'m Monitor) -> Result<Self> {
        let trees = [Tree::open(before, monitor)?, Tree::open(after, monitor)?];
        let mut found = BTreeMap::<_, ([Option<PathBuf>; 2], [Vec<PathBuf>; 2])>::new();
        for (side, tree) in trees.iter().enumerate() {
            for binary in &tree.binaries {
                let (paths, names) = found.entry(binary.names[0].clone()).or_default();
                (paths[side], names[side]) = (Some(tree.path_of(binary)), binary.names.clone());
            }
        }
        let files = found.into_iter().map(|(name, (paths, names))| Counterparts::new(&name, paths, names));
        let mut files: Vec<_> = files.collect::<Result<_>>()?;
        let may_mount = LazyCell::new(Mounts::are_harmless);
        for file in files.iter_mut().filter(|file| file.status == ChangeStatus::Changed) {
            let own = || trees[0].own_paths(&file.names[0]).find(|_| !has_placeholder);
            file.twin = trees[0].installed_twin(&file.names[0]).or_else(own).filter(|_| *may_mount);
        }
        Ok(Self { files, kind: BuildKind::Trees(Box::new(trees)) })
    }

    pub fn overlay(folder: &Path) -> Result<Self> {
        let pair = |(installed, new): (PathBuf, PathBuf)| {
            let real = installed.canonicalize()?;
            let names = vec![real.strip_prefix("/")?.to_owned()];
            Counterparts::new(&real, [Some(real.clone()), Some(new)], [names.clone(), names])
        };
        let files = overlay::files(folder)?.into_iter().map(pair).collect::<Result<_>>()?;
        Ok(Self { kind: BuildKind::Overlay, files })
    }

    /// Whether a command can run both builds without `{}`.
    pub fn stand_in_for_installed(&self) -> bool {
        matches!(self.kind, BuildKind::Overlay) || self.files.iter().any(|file| file.twin.is_some())
    }

    /// The files of one build, each with its index and its path.
    pub fn side(&self, side: usize) -> impl Iterator<Item = (usize, &Counterparts, &PathBuf)> {
        self.files.iter().enumerate().filter_map(move |(index, file)| Some((index, file, file.paths[side].as_ref()?)))
    }

    /// Both builds run from fresh copies, in the same way. Single binaries take the name and the surroundings of
    /// their `homes`.
    pub fn stage<'s>(&self, homes: [&Path; 2], monitor: &'s Monitor) -> Result<[Staging<'s>; 2]> {
        let mut stages = match &self.kind {
            BuildKind::Binaries => Staging::pair(homes, monitor)?,
            BuildKind::Trees(trees) => [trees[0].stage(monitor)?, trees[1].stage(monitor)?],
            BuildKind::Overlay => {
                Mounts::probe().and_then(|_| Ok([Staging::mounted(monitor)?, Staging::mounted(monitor)?]))?
            }
        };
        for (side, stage) in stages.iter_mut().enumerate() {
            if !matches!(self.kind, BuildKind::Binaries) {
                stage.select(self.side(side).map(|(_, file, path)| (path.clone(), file.names[side].clone())))?;
            }
            for (place, (_, file, path)) in self.side(side).enumerate() {
                if file.status != ChangeStatus::Unchanged || !matches!(self.kind, BuildKind::Trees(_)) {
                    stage.put(place, path)?;
                }
                file.twin.iter().for_each(|twin| stage.add_twin(place, twin));
            }
        }
        Ok(stages)
    }

    /// The index of the file for each path at which the command sees one of a build.
    pub fn as_seen(&self, side: usize, stage: &dyn Stage) -> BTreeMap<PathBuf, usize> {
        let root = match self.kind {
            BuildKind::Binaries => return stage.copies().into_iter().zip(0..).collect(),
            BuildKind::Trees(_) => stage.path(),
            BuildKind::Overlay => Path::new("/"),
        };
        let paths = |file: &Counterparts| {
            Vec::from_iter(file.names[side].iter().map(|name| root.join(name)).chain(file.twin.clone()))
        };
        self.files.iter().enumerate().flat_map(|(index, file)| paths(file).into_iter().zip(repeat(index))).collect()
    }
}
