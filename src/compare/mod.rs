//! Before and after: what differs between any two builds of a program.

mod build;
mod diff;
mod disassembly;
mod execution;
mod flow;
mod footprint;
mod html;
mod pairing;
pub mod report;
mod similarity;
mod summary;
mod text;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::elf::Elf;
use crate::map::AddressMap;
use crate::program::Program;
use build::{Build, optimizer};
use diff::{Diff, Matcher};
pub use html::{PageData, page};
use report::CompareSummary;
pub use text::{printable, readable_name};

pub struct BuildFile<'a> {
    pub path: &'a Path,
    pub elf: &'a Elf<'a>,
}

/// `files` are the two builds, and then the one that the profile was taken on if that is a third. With `page_share`,
/// the part of the HTML page's room that this binary may take, its data for that is returned too.
pub fn compare(
    files: &[BuildFile],
    profile: Option<Matcher>,
    page_share: Option<f64>,
) -> Result<(CompareSummary, Option<PageData>)> {
    let machine = files[0].elf.machine();
    ensure!(files.iter().all(|file| file.elf.machine() == machine), "the files are built for different architectures");
    let maps = each(files, |index| Ok(AddressMap::read(files[index].elf)?.unwrap_or_default()))?;
    let originals: Vec<_> = maps.iter().map(|map| original_of(map, files)).collect();
    let programs =
        each(files, |index| originals[index].is_none().then(|| Program::load(files[index].elf)).transpose())?;
    let builds = each(files, |index| {
        let program = programs[originals[index].unwrap_or(index)].as_ref().expect("originals are loaded");
        Ok(Build::new(files[index].elf, program, &maps[index]))
    })?;

    let mut diff = Diff::new([&builds[0], &builds[1]]);
    let mut comparison = CompareSummary { sections: diff.sections(), ..CompareSummary::default() };
    if let Some(profile) = profile {
        diff.add_counts(&builds, profile, &mut comparison)?;
    }
    [comparison.before, comparison.after] = [0, 1].map(|side| diff.summary(side, files[side].path));
    let functions = diff.functions();
    comparison.add_functions(functions.iter().map(|paired| &paired.function));
    Ok((comparison, page_share.map(|share| PageData::new(&diff, &functions, share))))
}

/// Calls `read` with the index of each file, and names the file in an error.
fn each<T: Send>(files: &[BuildFile], read: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let named = |index: usize| read(index).with_context(|| files[index].path.display().to_string());
    (0..files.len()).into_par_iter().map(named).collect::<Vec<_>>().into_iter().collect()
}

/// The index of the file that an address map leads back to.
fn original_of(map: &AddressMap, files: &[BuildFile]) -> Option<usize> {
    let id = Some(&map.original_build_id[..]).filter(|id| !id.is_empty())?;
    files.iter().position(|file| file.elf.build_id() == Some(id) && optimizer(file.elf).is_none())
}
