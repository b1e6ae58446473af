//! The job of showing in which files a command spends its time.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::run::{CommandTemplate, Conditions, Installed, Monitor, RunSurvey, Tracing, Workload};

/// Runs a command once, with no file changed, and samples it and all its children.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InspectRun {
    /// It needs no `{}`.
    pub command: CommandTemplate,
    /// The file that it gets as its standard input, which is otherwise empty.
    pub input: Option<PathBuf>,
}

/// What [`InspectRun`] found. The shares are of the CPU time, and add up to 1.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunInspection {
    /// User and system time.
    pub cpu_seconds: f64,
    /// How many samples the shares rest on.
    pub samples: u64,
    /// All that were loaded, with the largest share first.
    pub files: Vec<LoadedFile>,
    /// In system calls, above all.
    pub share_in_kernel: f64,
    /// In code that was made at run time, and in the vDSO.
    pub share_outside_files: f64,
    /// Sentences for the user.
    pub warnings: Vec<String>,
}

/// A program or a shared library that a command loaded.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LoadedFile {
    /// Absolute, with no symbolic link in it.
    pub path: String,
    /// From 0 to 1.
    pub share_of_run: f64,
}

impl InspectRun {
    /// A job with no input.
    pub fn new(command: CommandTemplate) -> Self {
        Self { command, input: None }
    }

    /// It is an error if the command fails.
    pub fn run(&self, monitor: &Monitor) -> Result<RunInspection> {
        monitor.step("running the command");
        let workload = Workload { input: self.input.as_deref(), ..Workload::new(&self.command, monitor) };
        let (run, survey) = RunSurvey::take(workload, &Installed, Conditions::default(), Tracing::On)?;
        if let Some(symptom) = run.failure {
            bail!("the command `{}` {symptom}{}", self.command, run.quoted_lines());
        }
        let warning = match survey.tracing {
            Tracing::Off => Some("the command cannot be traced, so only its files are known"),
            _ => (!survey.is_telling()).then_some("the command is too short for the shares to say much"),
        };
        let files = survey.ranked().into_iter();
        Ok(RunInspection {
            cpu_seconds: survey.cpu_seconds,
            samples: survey.samples,
            files: files
                .map(|(path, share_of_run)| LoadedFile { path: path.display().to_string(), share_of_run })
                .collect(),
            share_in_kernel: survey.kernel,
            share_outside_files: survey.outside_files,
            warnings: Vec::from_iter(warning.map(String::from)),
        })
    }
}
