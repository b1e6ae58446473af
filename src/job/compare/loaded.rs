//! What the command really loads with each build.
//!
//! A program finds its libraries by their names or by absolute paths, which may well lead past the build under test to
//! installed ones. Timing those on both sides would find no difference, and say nothing of why.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::builds::{BuildKind, Builds};
use crate::compare::report::ChangeStatus;
use crate::package::{has_same_content, library_stem};
use crate::run::{
    CommandTemplate, Conditions, Mounts, OpenWatch, RunSurvey, Stage, Symptom, Tracing, Workload, is_rewritten, timing,
};

/// How many files a warning names.
const NAMED: usize = 3;

/// One run of one build. Shares are of its time.
pub struct LoadedFiles {
    /// By their index in [`Builds`].
    pub own: BTreeMap<usize, f64>,
    /// Those that belong to neither build, the largest share first.
    pub others: Vec<(PathBuf, f64)>,
    /// The command may also copy a file, or give it to an emulator.
    opened: BTreeSet<usize>,
    pub survey: RunSurvey,
    pub exit_status: i32,
}

impl LoadedFiles {
    pub fn find(
        workload: Workload,
        builds: &Builds,
        side: usize,
        stage: &dyn Stage,
        conditions: Conditions,
    ) -> Result<Self> {
        let watch = OpenWatch::start(stage.copies().into_iter().map(|copy| vec![copy]));
        let (run, survey) = RunSurvey::take(workload, stage, conditions, Tracing::On)?;
        let opened =
            builds.side(side).zip(watch.finish()).filter_map(|((index, ..), is)| is.then_some(index)).collect();
        // Any other failure may come of being traced.
        if matches!(run.failure, None | Some(Symptom::NeverReady)) {
            timing::ensure_measurable(workload, side, &run)?;
        }
        let (seen, mut own, mut others) = (builds.as_seen(side, stage), BTreeMap::new(), Vec::new());
        for (path, share) in survey.ranked() {
            match seen.get(path) {
                Some(&index) => *own.entry(index).or_default() += share,
                None => others.push((path.to_owned(), share)),
            }
        }
        Ok(Self { own, others, opened, survey, exit_status: run.usage.exit_status })
    }
}

/// Returns warnings. It is an error if installed files take the place of all that differs.
pub fn review(builds: &Builds, command: &CommandTemplate, [before, after]: &[LoadedFiles; 2]) -> Result<Vec<String>> {
    let is_single = matches!(builds.kind, BuildKind::Binaries);
    let new = || builds.side(1).filter(|(_, file, _)| file.status != ChangeStatus::Unchanged);
    let mut warnings = Vec::new();
    for (_, file, path) in new().filter(|(index, ..)| !after.own.contains_key(index)) {
        let names = file.paths.iter().flatten().map(|path| library_stem(path));
        let is_stand_in = |other: &&Path| names.clone().any(|name| name == library_stem(other)) && differs(other, path);
        let Some(other) = after.others.iter().map(|other| &*other.0).find(is_stand_in) else { continue };
        let (label, advice) = (&file.label, advice(builds, Path::new(&file.label), other));
        warnings.push(format!("the command loads {} in place of {label}, which is not timed{advice}", other.display()));
    }
    if new().next().is_some() && !new().any(|(index, ..)| after.opened.contains(&index)) {
        if !warnings.is_empty() {
            bail!("{}", warnings.join("\n"));
        }
        if matches!(builds.kind, BuildKind::Trees(_)) {
            command.ensure_placeholder()?;
        }
        warnings.push("the command runs no binary in which the builds differ".into());
    }

    let is_common = |path: &Path| before.survey.files.contains_key(path) && after.survey.files.contains_key(path);
    let common: Vec<_> = before.others.iter().filter(|(path, _)| is_common(path)).collect();
    let as_folders = "to compare libraries too, compare two folders, or use --overlay";
    if let Some((_, _, binary)) = builds.side(1).next().filter(|_| is_single) {
        for (neighbour, old) in
            newer_neighbours(binary, &common).filter(|(path, _)| !after.survey.files.contains_key(path))
        {
            warnings.push(format!("both builds load {}, not {}; {as_folders}", old.display(), neighbour.display()));
        }
    }
    let share: f64 = common.iter().map(|(_, share)| share).sum();
    if warnings.is_empty() && before.survey.is_telling() && share > (1.0 - before.survey.kernel) / 2.0 {
        let named = common.iter().take(NAMED).filter(|(_, own)| *own >= share / 10.0);
        let named: Vec<_> = named.map(|(path, share)| format!("{} ({:.0}%)", path.display(), 100.0 * share)).collect();
        let advice = if is_single { format!("; {as_folders}") } else { String::new() };
        warnings.push(format!("most of the time is in files that both builds share: {}{advice}", named.join(", ")));
    }
    if after.survey.tracing == Tracing::Off {
        warnings
            .push("the command cannot be traced, so an installed library that it loads briefly may go unseen".into());
    }
    Ok(warnings)
}

/// How to have the command load the file `label`, and not `other`, as the end of a sentence.
fn advice(builds: &Builds, label: &Path, other: &Path) -> String {
    match &builds.kind {
        BuildKind::Overlay => String::new(),
        BuildKind::Trees(trees) if other.starts_with(&trees[0].root) && Mounts::are_harmless() => {
            format!("; write {} in place of {{}}, and each build is shown there", trees[0].path.display())
        }
        _ if !library_stem(label).ends_with(b".so") => "; run it through {}".into(),
        BuildKind::Binaries => "; start the command with `env LD_PRELOAD={}`".into(),
        BuildKind::Trees(_) => {
            let file = Path::new("{}").join(label);
            format!("; start the command with `env LD_LIBRARY_PATH={}`", file.parent().unwrap_or(&file).display())
        }
    }
}

/// A file that is gone was a copy that the command made.
fn differs(one: &Path, other: &Path) -> bool {
    one.exists() && has_same_content(one, other).is_ok_and(|is_same| !is_same)
}

/// Other builds of `loaded` files in the places where `binary` would keep its libraries, each with the loaded one.
fn newer_neighbours<'l>(binary: &Path, loaded: &[&'l (PathBuf, f64)]) -> impl Iterator<Item = (PathBuf, &'l Path)> {
    let folders = [".", "lib", "../lib", "../lib64"].map(|folder| binary.with_file_name(folder));
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let replaced = |path: PathBuf| {
        let old = &loaded
            .iter()
            .find(|(old, _)| library_stem(old).ends_with(b".so") && library_stem(old) == library_stem(&path))?
            .0;
        let path = path.canonicalize().ok().filter(|path| path != binary && path.is_file() && differs(path, old))?;
        (path.file_name() == old.file_name() || is_rewritten(&path)).then_some((path, &**old))
    };
    entries.map(|entry| entry.path()).filter_map(replaced).collect::<BTreeMap<_, _>>().into_iter()
}
