//! Which files of an application are worth a look. Nothing else is read or copied, however much there is.

use std::cell::LazyCell;
use std::iter::repeat;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::member::LeftAlone;
use super::options::{Optimize, Subject};
use crate::package::{Tree, TreeBinary, TreeKind, library_stem};
use crate::run::{Check, CommandTemplate, Monitor, Mounts, OpenWatch, RunSurvey, Stage, Staging, Tracing};

pub struct Roster<'a> {
    pub tree: Tree<'a>,
    /// For each of its binaries: why it is out already.
    pub left_alone: Vec<Option<LeftAlone>>,
    /// With a staging that has no files selected yet.
    pub check: Option<Check<'a>>,
    pub survey: RunSurvey,
    /// For each binary: the path outside the mirror at which the command loaded it, if the copies can be shown there.
    twins: Vec<Option<PathBuf>>,
    /// Where the command saw the tree.
    seen_at: PathBuf,
}

impl<'a> Roster<'a> {
    pub fn in_tree(job: &'a Optimize, tree: Tree<'a>, monitor: &'a Monitor) -> Result<Self> {
        let refusal = |binary: &TreeBinary| tree.ensure_replaceable(&binary.names).err().map(LeftAlone::refused);
        let mut left_alone: Vec<_> = tree.binaries.iter().map(refusal).collect();
        let Some(workload) = job.workload(monitor) else {
            let (survey, twins, seen_at) = Default::default();
            return Ok(Self { tree, left_alone, check: None, survey, twins, seen_at });
        };
        let (has_placeholder, may_mount) = (workload.command.has_placeholder(), LazyCell::new(Mounts::are_harmless));
        let installed = Vec::from_iter(tree.binaries.iter().map(|binary| tree.installed_twin(&binary.names)));
        let is_installed = installed.iter().any(Option::is_some) && *may_mount;
        if !(has_placeholder || is_installed || tree.kind == TreeKind::Folder && *may_mount) {
            workload.command.ensure_placeholder()?;
        }
        let mut check = Check::new(workload, staging_for_tree(job, &tree, monitor)?);
        let seen_at = check.staging.path().to_owned();
        let paths = |binary: &TreeBinary| binary.names.iter().map(|name| seen_at.join(name)).collect();
        let watch = has_placeholder.then(|| OpenWatch::start(tree.binaries.iter().map(paths)));
        let survey =
            check.run_originals(if is_installed || !has_placeholder { Tracing::Close } else { Tracing::On })?;
        let twin = |(binary, installed): (&TreeBinary, Option<PathBuf>)| {
            let mut paths = tree.own_paths(&binary.names).chain(installed);
            paths.find(|path| survey.files.contains_key(path) && *may_mount)
        };
        let twins = Vec::from_iter(tree.binaries.iter().zip(installed).map(twin));
        let opened = watch.map_or_else(|| vec![false; twins.len()], OpenWatch::finish);
        // Profiles may be of more than this command runs.
        for id in (0..twins.len()).filter(|&id| job.profiles.is_empty() && !opened[id] && twins[id].is_none()) {
            left_alone[id] = Some(LeftAlone::NEVER_RAN);
        }
        Ok(Self { tree, left_alone, check: Some(check), survey, twins, seen_at })
    }

    pub fn installed(job: &'a Optimize, monitor: &'a Monitor) -> Result<Self> {
        let (start, workload) = (SystemTime::now(), job.workload(monitor).context("there is no command to run")?);
        let mut check = Check::new(workload, staging_for_installed(job, monitor)?);
        let survey = check.run_originals(Tracing::Close)?;
        if survey.tracing == Tracing::Off {
            check
                .warnings
                .push("the command cannot be traced, so files that it loads only briefly may be missed".into());
        }
        let tree = Tree::installed(survey.files.keys())?;
        // Samples vary from run to run, so they rule no file out.
        let refusal = |binary| ensure_ordinary(&tree.path_of(binary), start).err().map(LeftAlone::refused);
        let left_alone = tree.binaries.iter().map(refusal).collect();
        Ok(Self { tree, left_alone, check: Some(check), survey, twins: Vec::new(), seen_at: "/".into() })
    }

    /// Another place for the same files, with none selected yet.
    pub fn second_staging<'m>(&self, job: &Optimize, monitor: &'m Monitor) -> Result<Staging<'m>> {
        if self.tree.is_installed() { Staging::mounted(monitor) } else { staging_for_tree(job, &self.tree, monitor) }
    }

    pub fn twin(&self, id: usize) -> Option<&Path> {
        self.twins.get(id)?.as_deref()
    }

    /// Of the command's time.
    pub fn share(&self, id: usize) -> f64 {
        let own = self.tree.binaries[id].names.iter().map(|name| self.survey.share_of(&self.seen_at.join(name)));
        own.chain(self.twin(id).map(|twin| self.survey.share_of(twin))).fold(0.0, |sum, share| sum + share)
    }

    /// Whether a file that the command loaded is one of the tree's.
    pub fn holds(&self, seen: &Path) -> bool {
        seen.starts_with(&self.seen_at) || self.twins.iter().flatten().any(|twin| twin == seen)
    }

    /// The files from elsewhere that the command loaded, the busiest first, each with the binary of the same name.
    pub fn namesakes(&self) -> impl Iterator<Item = (&Path, usize)> {
        let namesake = |seen: &Path| {
            let names = self.tree.binaries.iter().enumerate().flat_map(|(id, it)| it.names.iter().zip(repeat(id)));
            // Modules in different folders often have one name.
            let likeness = |name: &Path| name.iter().rev().zip(seen.iter().rev()).take_while(|(a, b)| a == b).count();
            let alike = names.filter(|(name, _)| library_stem(name) == library_stem(seen));
            alike.max_by_key(|(name, _)| likeness(name)).map(|(_, id)| id)
        };
        let foreign = self.survey.ranked().into_iter().filter(|(seen, _)| !self.holds(seen));
        foreign.filter_map(move |(seen, _)| Some((seen, namesake(seen)?)))
    }
}

/// A command without `{}` never looks into the mirror, which then needs to hold only the copies.
fn staging_for_tree<'m>(job: &Optimize, tree: &Tree, monitor: &'m Monitor) -> Result<Staging<'m>> {
    match job.command.as_ref().is_some_and(CommandTemplate::has_placeholder) {
        true => tree.stage(monitor),
        false => Staging::mirror(monitor, |_| Ok(())).context("cannot make a temporary folder"),
    }
}

fn staging_for_installed<'m>(job: &Optimize, monitor: &'m Monitor) -> Result<Staging<'m>> {
    match Mounts::probe() {
        Ok(isolation) if isolation.suits_any_command() || job.subject == Subject::Installed || job.tune.is_some() => {
            Staging::mounted(monitor)
        }
        Err(error) if job.subject == Subject::Installed => {
            Err(error.context("the installed files cannot be trained without changing them, as --in-place does"))
        }
        Err(error) if job.tune.is_some() => Err(error.context("tuning needs two builds at a time")),
        _ => Staging::swapped(monitor),
    }
}

/// A counting copy must not run with more rights than its caller has.
fn ensure_ordinary(file: &Path, start: SystemTime) -> Result<()> {
    let metadata = file.metadata()?;
    let has_capabilities = xattr::get(file, "security.capability").is_ok_and(|found| found.is_some());
    ensure!(
        metadata.mode() & (libc::S_ISUID | libc::S_ISGID) == 0 && !has_capabilities,
        "it is set-id, or has capabilities"
    );
    ensure!(!(start..=SystemTime::now()).contains(&metadata.modified()?), "the command writes it");
    Ok(())
}
