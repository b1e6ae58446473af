//! One run of a command that tells which files it loads, and how its time is shared among them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;

use super::process::{Conditions, Run, Workload};
use super::sampler::{Sampled, SampledPlaces, Sampler};
use super::stage::Stage;
use super::watcher::{Watched, Watcher};

/// Shares are of the CPU time, from 0 to 1. All are 0 if there are no samples.
#[derive(Clone, Debug, Default)]
pub struct RunSurvey {
    /// All that were seen loaded, by their real paths.
    pub files: BTreeMap<PathBuf, f64>,
    pub(crate) places: SampledPlaces,
    pub kernel: f64,
    /// In code that was made at run time, and in the vDSO.
    pub outside_files: f64,
    pub samples: u64,
    pub cpu_seconds: f64,
    /// What came of the wish to trace.
    pub tracing: Tracing,
}

/// A traced command cannot trace its own children, and gains no rights from a set-id program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tracing {
    On,
    /// Also finds files that are loaded too briefly for a sample, which slows the first system calls.
    Close,
    /// There are no samples, and files that are loaded only briefly may be missed.
    #[default]
    Off,
}

impl RunSurvey {
    pub fn take(
        workload: Workload,
        stage: &dyn Stage,
        conditions: Conditions,
        tracing: Tracing,
    ) -> Result<(Run, Self)> {
        let is_held = tracing != Tracing::Off && !workload.command.tests_server();
        let surveyor = Surveyor { tracing, is_held, found: OnceLock::new() };
        let run = Workload { watcher: Some(&surveyor), ..workload }.run(stage, conditions)?;
        let ((found, tracing), cpu_seconds) = (surveyor.found.into_inner().unwrap_or_default(), run.usage.cpu_seconds);
        let kernel = found.share_in_kernel(cpu_seconds);
        let scale = (1.0 - kernel) / found.seconds_in_code().max(f64::MIN_POSITIVE);
        let Sampled { mut files, places, outside_files, samples, .. } = found;
        files.values_mut().for_each(|seconds| *seconds *= scale);
        let outside_files = outside_files * scale;
        Ok((run, Self { files, places, kernel, outside_files, samples, cpu_seconds, tracing }))
    }

    /// Whether the run was long enough for the shares to say where most of its time went.
    pub fn is_telling(&self) -> bool {
        self.samples >= 20 && self.cpu_seconds >= 0.02
    }

    pub fn share_of(&self, file: &Path) -> f64 {
        self.files.get(file).copied().unwrap_or(0.0)
    }

    /// The largest share first.
    pub fn ranked(&self) -> Vec<(&Path, f64)> {
        let mut files: Vec<_> = self.files.iter().map(|(path, &share)| (&**path, share)).collect();
        files.sort_by(|one, other| other.1.total_cmp(&one.1));
        files
    }
}

struct Surveyor {
    tracing: Tracing,
    is_held: bool,
    found: OnceLock<(Sampled, Tracing)>,
}

impl Watcher for Surveyor {
    fn watch(&self, processes: &Watched) -> Result<()> {
        let sampler = (self.tracing != Tracing::Off).then(|| Sampler::attach(processes, self.is_held)).flatten();
        self.found.get_or_init(|| match sampler {
            Some(sampler) if self.tracing == Tracing::Close => (sampler.following_calls().run(processes), self.tracing),
            Some(sampler) => (sampler.run(processes), self.tracing),
            None => (Sampled::by_looking(processes), Tracing::Off),
        });
        Ok(())
    }

    fn holds_start(&self) -> bool {
        self.is_held
    }
}
