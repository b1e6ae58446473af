//! Training and optimizing what Cargo builds.
//!
//! Both start from Cargo's finished files and not from its link step. So the project keeps its linker and its flags,
//! nothing is compiled twice, and a new profile counts at once although Cargo knows nothing of it.

mod artifacts;
mod precautions;

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::optimize::{Optimize, OptimizeSummary};
use super::profiles::Input;
use super::required_match::RequiredMatch;
use crate::dwarf::DebugFiles;
use crate::run::{CommandTemplate, Monitor, Temporary, leftovers};
use artifacts::Artifact;

/// Builds a package for release, trains its program, and keeps the counts as `NAME.profile` beside its manifest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CargoTrain {
    /// For `cargo build`. They have to choose one program, or one shared library.
    pub options: Vec<OsString>,
    /// Trains that, and checks that a rewrite of it works.
    pub command: CommandTemplate,
    /// The file that each run of the command gets as its standard input.
    pub input: Option<PathBuf>,
    /// Whether the command also runs on the original and on a rewrite.
    pub checks: bool,
    /// The functions to leave alone, also in later builds.
    pub skip: Vec<Regex>,
}

/// What [`CargoTrain`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CargoTraining {
    /// The file with the counts.
    pub profile: PathBuf,
    /// The file with the options that builds need, if they need any.
    pub precautions: Option<PathBuf>,
    /// Of the rewrite that was checked.
    pub summary: OptimizeSummary,
}

/// Builds for release, and optimizes in place each program and shared library that has a profile from [`CargoTrain`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CargoBuild {
    /// For `cargo build`.
    pub options: Vec<OsString>,
    /// Of each profile.
    pub required_match: RequiredMatch,
    /// Where separate debug files go.
    pub debug_files: DebugFiles,
}

/// One of the files that [`CargoBuild`] built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CargoBuilt {
    /// Where Cargo puts it.
    pub path: PathBuf,
    /// Where its profile is, or would be.
    pub profile: PathBuf,
    /// `None` if it has no profile, and so is as Cargo built it.
    pub summary: Option<OptimizeSummary>,
}

impl CargoTrain {
    /// A job with the default settings.
    pub fn new(options: Vec<OsString>, command: CommandTemplate) -> Self {
        Self { options, command, input: None, checks: true, skip: Vec::new() }
    }

    /// Replaces the profile, once the command has passed.
    pub fn run(&self, monitor: &Monitor) -> Result<CargoTraining> {
        let mut built = artifacts::build(&self.options)?;
        if built.iter().any(|artifact| artifact.is_executable) {
            built.retain(|artifact| artifact.is_executable);
        }
        let artifact = match &built[..] {
            [only] => only,
            [] => bail!("Cargo built no program or shared library; choose one with --package, --bin or --example"),
            several => {
                let names: Vec<_> = several.iter().map(Artifact::name).collect();
                bail!("Cargo built {}; choose one with --package or --bin", names.join(", "))
            }
        };
        ensure!(
            artifact.is_executable || !self.command.starts_binary(),
            "{} is a library: give a whole command that loads it from {{}}, such as `env LD_PRELOAD={{}} ./app`",
            artifact.name()
        );
        artifact.ensure_plain()?;
        let mut job = Optimize::new(&artifact.path, "/dev/null");
        (job.command, job.input, job.checks) = (Some(self.command.clone()), self.input.clone(), self.checks);
        (job.skip, job.save_profile) = (self.skip.clone().into(), Some(artifact.profile.clone()));
        precautions::apply(&artifact.profile, &mut job)?;
        let summary = job.run(monitor)?;
        let precautions = precautions::keep(&artifact.profile, &self.skip, &summary, monitor)?;
        Ok(CargoTraining { profile: artifact.profile.clone(), precautions, summary })
    }
}

impl CargoBuild {
    /// A job with the default settings.
    pub fn new(options: Vec<OsString>) -> Self {
        Self { options, ..Self::default() }
    }

    /// Fails if nothing that was built has a profile. A file that cannot be optimized stays as Cargo built it.
    pub fn run(&self, monitor: &Monitor) -> Result<Vec<CargoBuilt>> {
        let built = artifacts::build(&self.options)?;
        let has_profile = |artifact: &Artifact| artifact.profile.symlink_metadata().is_ok();
        let first = built.first().context("Cargo built no program or shared library")?;
        let missing = first.profile.display();
        ensure!(built.iter().any(has_profile), "there is no {missing}; make it with `cargo relayout train -- ARGS`");
        let finish = |artifact: Artifact| {
            let summary = has_profile(&artifact).then(|| self.optimize(&artifact, monitor)).transpose()?;
            Ok(CargoBuilt { path: artifact.path, profile: artifact.profile, summary })
        };
        built.into_iter().map(finish).collect()
    }

    fn optimize(&self, artifact: &Artifact, monitor: &Monitor) -> Result<OptimizeSummary> {
        artifact.ensure_plain()?;
        let aside = set_aside(artifact, monitor).with_context(|| format!("cannot copy {}", artifact.path.display()))?;
        let input = aside.as_ref().map_or(artifact.path.clone(), |folder| folder.path.join(artifact.name()));
        let mut job = Optimize::new(input, &artifact.path);
        (job.profiles, job.debug_files) = (vec![Input::new(&artifact.profile)], self.debug_files.clone());
        job.required_match = self.required_match;
        precautions::apply(&artifact.profile, &mut job)?;
        job.run(monitor)
    }
}

/// A folder with copies of a binary and of its package of split units, if it has one. Cargo has the originals of both,
/// so a job in place would keep one more old package with each build for nothing.
fn set_aside<'m>(artifact: &Artifact, monitor: &'m Monitor) -> Result<Option<Temporary<'m>>> {
    let package = artifact.path.with_added_extension("dwp");
    let Some(parent) = package.parent().filter(|_| package.is_file()) else { return Ok(None) };
    let folder = leftovers::hidden_folder(parent, monitor)?;
    for file in [&artifact.path, &package] {
        fs::copy(file, folder.path.join(file.strip_prefix(parent)?))?;
    }
    Ok(Some(folder))
}
