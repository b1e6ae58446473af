//! Which files of an application are worth a look. Nothing else is read or copied, however much there is.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::member::LeftAlone;
use super::options::{Optimize, Subject};
use crate::package::{Tree, TreeBinary};
use crate::run::{Check, Isolation, Monitor, Mounts, OpenWatch, RunSurvey, Stage, Staging, Tracing};

pub struct Roster<'a> {
    pub tree: Tree<'a>,
    /// For each of its binaries: why it is out already.
    pub left_alone: Vec<Option<LeftAlone>>,
    /// With a staging that has no files selected yet.
    pub check: Option<Check<'a>>,
    pub survey: RunSurvey,
    /// Where the command saw the tree.
    seen_at: PathBuf,
}

impl<'a> Roster<'a> {
    pub fn in_tree(job: &'a Optimize, tree: Tree<'a>, monitor: &'a Monitor) -> Result<Self> {
        let refusal = |binary: &TreeBinary| tree.ensure_replaceable(&binary.names).err().map(LeftAlone::refused);
        let mut left_alone: Vec<_> = tree.binaries.iter().map(refusal).collect();
        let Some(workload) = job.workload(monitor) else {
            return Ok(Self { tree, left_alone, check: None, survey: RunSurvey::default(), seen_at: PathBuf::new() });
        };
        let mut check = Check::new(workload, tree.stage(monitor)?);
        let seen_at = check.staging.path().to_owned();
        let paths = |binary: &TreeBinary| binary.names.iter().map(|name| seen_at.join(name)).collect();
        // Profiles may be of more than this command runs.
        let watch = job.profiles.is_empty().then(|| OpenWatch::start(tree.binaries.iter().map(paths)));
        let survey = check.run_originals(Tracing::On)?;
        for (left_alone, is_opened) in left_alone.iter_mut().zip(watch.into_iter().flat_map(OpenWatch::finish)) {
            *left_alone = if is_opened { left_alone.take() } else { Some(LeftAlone::NEVER_RAN) };
        }
        Ok(Self { tree, left_alone, check: Some(check), survey, seen_at })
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
        Ok(Self { tree, left_alone, check: Some(check), survey, seen_at: "/".into() })
    }

    /// Of the command's time.
    pub fn share(&self, binary: &TreeBinary) -> f64 {
        binary.names.iter().fold(0.0, |sum, name| sum + self.survey.share_of(&self.seen_at.join(name)))
    }

    /// A file outside the tree that the command loaded, with the name of this one.
    pub fn namesake(&self, binary: &TreeBinary) -> Option<&PathBuf> {
        let is_named_alike = |file: &Path| binary.names.iter().any(|name| name.file_name() == file.file_name());
        self.survey.files.keys().find(|file| !file.starts_with(&self.seen_at) && is_named_alike(file))
    }
}

fn staging_for_installed<'m>(job: &Optimize, monitor: &'m Monitor) -> Result<Staging<'m>> {
    // SAFETY: the call has no arguments and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    match Mounts::probe() {
        Ok(Isolation::MountsAlone) => Staging::mounted(monitor),
        // There, root could not become another user, as the commands of an image build do.
        Ok(Isolation::UserNamespace) if !is_root || job.subject == Subject::Installed || job.tune.is_some() => {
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
