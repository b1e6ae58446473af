//! Comparing the code of the builds, one binary at a time.

use std::path::Path;

use anyhow::Result;

use super::builds::Builds;
use crate::compare::report::{ChangeStatus, CompareSummary};
use crate::compare::{BuildFile, PageData, compare};
use crate::job::binary::Binary;
use crate::job::profiles::Profile;
use crate::matching::{Claimant, Matching, divide};
use crate::program::{Pins, Program};
use crate::run::Monitor;

/// With the data for the page, if there is to be one.
pub type ComparedCode = (CompareSummary, Option<PageData>);

/// `paths` are the two builds, and then the one that was profiled if that is a third.
pub fn of_binary(paths: &[&Path], profile: Option<&Profile>, page_share: Option<f64>) -> Result<ComparedCode> {
    let binaries = paths.iter().map(|path| Binary::open(path)).collect::<Result<Vec<_>>>()?;
    let elves = binaries.iter().map(Binary::elf).collect::<Result<Vec<_>>>()?;
    let files: Vec<_> = paths.iter().zip(&elves).map(|(path, elf)| BuildFile { path, elf }).collect();
    let matcher = profile.map(|profile| {
        move |program: &Program, profiled: Option<&Program>| {
            Matching::new(program, &Pins::find(program), profile, profiled)
        }
    });
    compare(&files, matcher.as_ref().map(|matcher| matcher as _), page_share)
}

/// For each file that has changed. One that cannot be read costs a warning.
pub fn of_each(
    builds: &Builds,
    profile: Option<Profile>,
    has_page: bool,
    warnings: &mut Vec<String>,
    monitor: &Monitor,
) -> Vec<Option<ComparedCode>> {
    let has_profile = profile.is_some();
    let parts = profile.map(|profile| parts_of(builds, profile)).unwrap_or_default();
    let changed = builds.files.iter().filter(|file| file.status == ChangeStatus::Changed).count();
    let page_share = has_page.then(|| 1.0 / changed as f64);
    let mut found = Vec::from_iter(builds.files.iter().map(|_| None));
    for (index, file) in builds.files.iter().enumerate().filter(|(_, file)| file.status == ChangeStatus::Changed) {
        monitor.step(&format!("comparing the code of {}", file.label));
        let paths: Vec<_> = file.paths.iter().flatten().map(|path| &**path).collect();
        let part = parts.get(index).filter(|part| !part.is_empty());
        let mut warn = |error: &anyhow::Error| warnings.push(format!("{}: {}", file.label, error.root_cause()));
        let mut compared = of_binary(&paths, part, page_share).inspect_err(&mut warn).ok();
        if compared.is_none() && part.is_some() {
            compared = of_binary(&paths, None, page_share).ok();
        }
        if let Some((own, _)) = &mut compared {
            (own.before.path, own.after.path) = (file.label.clone(), file.label.clone());
            warnings.extend(own.warnings.iter().map(|warning| format!("{}: {warning}", file.label)));
        }
        found[index] = compared;
    }
    if has_profile && found.iter().flatten().all(|(own, _)| own.profile_share_matched.is_none()) {
        warnings.push("the profile matches no binary in which the builds differ".into());
    }
    found
}

/// Files that are unchanged get their parts too, or others would be taken to have run their code.
fn parts_of(builds: &Builds, profile: Profile) -> Vec<Profile> {
    let binaries =
        Vec::from_iter(builds.side(0).filter_map(|(index, _, path)| Some((index, Binary::open(path).ok()?))));
    let elves = Vec::from_iter(binaries.iter().filter_map(|(index, own)| Some((*index, own.path, own.elf().ok()?))));
    let claimants = Vec::from_iter(elves.iter().map(|(_, path, elf)| Claimant { path, elf }));
    let mut parts = Vec::from_iter(builds.files.iter().map(|_| Profile::default()));
    elves.iter().zip(divide(profile, &claimants, None)).for_each(|((index, ..), part)| parts[*index] = part.profile);
    parts
}
