//! What the main job is asked to do.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::dwarf::DebugFiles;
use crate::job::draft::Delivery;
use crate::job::overlap::{ensure_apart, ensure_no_profile, ensure_paired, is_same};
use crate::job::profiles::Input;
use crate::job::required_match::RequiredMatch;
use crate::job::skip::Skip;
use crate::optimize::Settings;
use crate::package::TreeKind;
use crate::run::{CommandTemplate, Monitor, Workload};

/// Lays out the hot code of a binary anew, or that of several which run together.
///
/// The counts come from `profiles`, or if there are none from training with `command`. With neither, nothing moves.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Optimize {
    /// An executable or a shared library, for which `{}` stands. Or a tree of them: a folder, a wheel, a Debian package
    /// or a tar archive. Then `{}` stands for its root.
    pub binary: PathBuf,
    /// Of the same kind as the input, which it may name.
    pub output: PathBuf,
    pub(super) subject: Subject,
    /// The input and the output of each further binary.
    others: Vec<(PathBuf, PathBuf)>,
    /// Of any format, and of any build.
    pub profiles: Vec<Input>,
    /// The build of `binary` that the profiles were taken on, if it is another one.
    pub profiled: Option<PathBuf>,
    /// Whether profiles that match nothing are a warning and no error.
    pub accepts_foreign_profile: bool,
    /// How much of the profiles has to find its code.
    pub required_match: RequiredMatch,
    /// Takes every block for hot, in place of counts. This tests relayout and gains no speed.
    pub assume_hot: bool,
    /// Trains the binaries and checks the result. It may run many times.
    pub command: Option<CommandTemplate>,
    /// The file that each run of the command gets as its standard input, which is otherwise empty.
    pub input: Option<PathBuf>,
    /// Whether the command also runs on the original and on the result, to find functions that must not move.
    pub checks: bool,
    /// Whether training loses no counts even if threads outnumber their slots, which is slower.
    pub atomic: bool,
    /// How long to spend on timing the command with other settings.
    pub tune: Option<Duration>,
    /// The functions to leave alone.
    pub skip: Skip,
    /// Where to keep the counts.
    pub save_profile: Option<PathBuf>,
    /// Where separate debug files come from and go to.
    pub debug_files: DebugFiles,
    /// What the passes may do.
    pub settings: Settings,
    /// The name of an empty section to add, by which a script can tell that its work is done.
    pub marker: Option<&'static str>,
    /// How each output takes its place.
    pub delivery: Delivery,
    pub(in crate::job) is_just_linked: bool,
}

/// Which files a job is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Subject {
    #[default]
    Named,
    /// Those that the command spends its time in. The output is an overlay.
    Installed,
    InstalledInPlace,
}

impl Optimize {
    /// A job with the default settings, and as yet no counts.
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), output: output.into(), checks: true, ..Self::default() }
    }

    /// A job for all files that `command` spends its time in, wherever they are. The folder `overlay` gets the new ones,
    /// under their absolute paths.
    pub fn installed(command: CommandTemplate, overlay: impl Into<PathBuf>) -> Self {
        Self { subject: Subject::Installed, command: Some(command), ..Self::new("", overlay) }
    }

    /// The same, but the new files replace the installed ones.
    pub fn installed_in_place(command: CommandTemplate) -> Self {
        Self { subject: Subject::InstalledInPlace, ..Self::installed(command, "") }
    }

    /// Whether it has to choose its files among those of a tree or of the machine.
    pub fn is_for_application(&self) -> bool {
        self.subject != Subject::Named || TreeKind::of(&self.binary).is_some()
    }

    pub(super) fn workload<'w>(&'w self, monitor: &'w Monitor) -> Option<Workload<'w>> {
        Some(Workload { input: self.input.as_deref(), ..Workload::new(self.command.as_ref()?, monitor) })
    }

    /// Adds a binary that the command also runs, such as a library. All are trained and checked together, and either
    /// all outputs are written or none. Its copies lie where it does, as seen from `{}`, so `$ORIGIN` finds them.
    pub fn add_binary(&mut self, binary: impl Into<PathBuf>, output: impl Into<PathBuf>) {
        self.others.push((binary.into(), output.into()));
    }

    /// The inputs, and their outputs.
    pub(super) fn paths(&self) -> (Vec<&Path>, Vec<&Path>) {
        let others = self.others.iter().map(|(binary, output)| (&**binary, &**output));
        [(&*self.binary, &*self.output)].into_iter().chain(others).unzip()
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(self.tune.is_none() || self.command.is_some() && self.checks, "tuning needs a command to check with");
        ensure!(self.command.is_some() || self.subject == Subject::Named, "there is no command to run");
        // Whether that of a tree needs it shows only once the tree is open.
        self.command.iter().filter(|_| !self.is_for_application()).try_for_each(CommandTemplate::ensure_placeholder)?;
        if self.is_for_application() {
            ensure!(self.others.is_empty(), "binaries cannot be added to a tree or to installed files");
            ensure!(self.profiled.is_none(), "--profiled names one binary, and is not for several files");
            let is_folder = self.debug_files.input.as_deref().is_none_or(Path::is_dir);
            ensure!(is_folder, "for several files, --debug-file has to name a folder");
        }
        let (binaries, outputs) = self.paths();
        ensure_paired(&binaries, &outputs)?;
        let profiled = self.profiled.as_ref().filter(|profiled| !is_same(profiled, &self.binary));
        for output in outputs.iter().copied().chain(self.save_profile.as_deref()) {
            ensure_no_profile(output, &self.profiles)?;
            ensure_apart(output, "the build that was profiled", profiled)?;
            ensure_apart(output, "the command's input", &self.input)?;
        }
        self.save_profile
            .iter()
            .try_for_each(|profile| ensure_apart(profile, "a binary", binaries.iter().chain(&outputs)))
    }
}
