//! Before and after: what differs between any two builds of a program, and whether it pays.
//!
//! [`compare`] reads the files, and a profile if there is one. [`timing::race`] runs them. The [`Report`] prints as a
//! table or as JSON, and with its [`Atlas`] as a page.

mod build;
mod code;
mod flow;
mod footprint;
mod heat;
mod html;
mod likeness;
mod pairing;
mod report;
mod statistics;
pub mod summary;
pub mod timing;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::elf::Elf;
use crate::map::AddressMap;
use crate::matching::Matching;
use crate::profile::Profile;
use crate::program::Program;
use build::Build;
use flow::Profiled;
use heat::Heat;
pub use html::Atlas;
use likeness::Likeness;
use pairing::Pairing;
pub use report::{Counts, Figures, Footprint, Function, Report, SectionSizes, Side, Status, Tally};

/// How many winners and losers a report lists.
const PODIUM: usize = 10;
/// When no more of the profile than this fails to reach a build, it is left out instead of matched afresh.
const NEGLIGIBLE_SHARE: f64 = 0.005;

#[derive(Clone, Copy)]
pub struct File<'a> {
    pub path: &'a Path,
    pub elf: &'a Elf<'a>,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub before: File<'a>,
    pub after: File<'a>,
    pub profile: Option<&'a Profile>,
    /// The binary that the profile was taken on, if it is a third one.
    pub profiled: Option<File<'a>>,
    /// Whether to gather what only the page shows.
    pub wants_atlas: bool,
}

pub fn compare(request: &Request) -> Result<(Report, Option<Atlas>)> {
    let files: Vec<_> = [request.before, request.after].into_iter().chain(request.profiled).collect();
    ensure!(
        files.iter().all(|file| file.elf.machine() == request.before.elf.machine()),
        "the files are built for different architectures"
    );
    let maps = each(&files, |index| Ok(AddressMap::read(files[index].elf)?.unwrap_or_default()))?;
    let originals: Vec<_> = maps.iter().map(|map| original_of(map, &files)).collect();
    let programs =
        each(&files, |index| originals[index].is_none().then(|| Program::load(files[index].elf)).transpose())?;
    let build = |index: usize| {
        let program = programs[originals[index].unwrap_or(index)].as_ref().expect("originals are loaded");
        Build::new(files[index].elf, program, &maps[index])
    };
    let builds: Vec<_> = (0..files.len()).into_par_iter().map(build).collect();

    let mut comparison = Comparison::new([&builds[0], &builds[1]]);
    let mut report = Report { sections: sections(request), ..Report::default() };
    if let Some(profile) = request.profile {
        comparison.weigh(&builds, profile, &mut report)?;
    }
    let rows = comparison.rows();
    [report.before, report.after] = [0, 1].map(|side| comparison.side(side, files[side]));
    report.add_functions(&rows);
    let atlas = request.wants_atlas.then(|| Atlas::new(&comparison, &rows));
    Ok((report, atlas))
}

/// Calls `read` with the index of each file, and names the file in an error.
fn each<T: Send>(files: &[File], read: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let named = |index: usize| read(index).with_context(|| files[index].path.display().to_string());
    (0..files.len()).into_par_iter().map(named).collect::<Vec<_>>().into_iter().collect()
}

fn optimizer(elf: &Elf) -> Option<&'static str> {
    elf.new_code()
        .or(elf.section(crate::map::SECTION))
        .map(|_| "relayout")
        .or(build::is_from_bolt(elf).then_some("BOLT"))
}

/// The index of the file that an address map leads back to.
fn original_of(map: &AddressMap, files: &[File]) -> Option<usize> {
    let id = Some(&map.original_build_id[..]).filter(|id| !id.is_empty())?;
    files.iter().position(|file| file.elf.build_id() == Some(id) && optimizer(file.elf).is_none())
}

/// Sections of one name are added up.
fn sections(request: &Request) -> Vec<SectionSizes> {
    let (mut found, mut indices) = (Vec::new(), rustc_hash::FxHashMap::default());
    for (file, is_after) in [(request.before, false), (request.after, true)] {
        for section in file.elf.sections.iter().filter(|section| !section.name.is_empty()) {
            let index = *indices.entry(section.name).or_insert_with(|| {
                found.push(SectionSizes { name: section.name.into(), before: None, after: None });
                found.len() - 1
            });
            let size = if is_after { &mut found[index].after } else { &mut found[index].before };
            *size = Some(size.unwrap_or(0).saturating_add(section.size));
        }
    }
    found
}

/// A function, with the index of its body in each build.
struct Row {
    bodies: [Option<usize>; 2],
    function: Function,
}

struct Comparison<'a> {
    builds: [&'a Build<'a>; 2],
    pairing: Pairing,
    heats: Option<[Heat; 2]>,
    /// For each body of the second build, whether carrying counts to it has already shown it to be the same code.
    is_proven: Vec<bool>,
}

impl<'a> Comparison<'a> {
    fn new(builds: [&'a Build<'a>; 2]) -> Self {
        Self { builds, pairing: Pairing::new(builds), heats: None, is_proven: Vec::new() }
    }

    /// `all` has the two builds, and then the profiled one if there is any.
    fn weigh(&mut self, all: &[Build], profile: &Profile, report: &mut Report) -> Result<()> {
        let source = all.iter().find(|build| optimizer(build.elf).is_none()).unwrap_or(&all[0]);
        let match_to = |program: &Program| {
            let profiled = all.get(2).filter(|third| !third.has_original()).unwrap_or(source).program;
            Matching::new(program, profile, Some(profiled).filter(|&profiled| !std::ptr::eq(profiled, program)))
        };
        let matching = match_to(source.program)?;
        let profiled = Profiled { program: source.program, matching: &matching };
        let heat_of = |build: &Build| {
            if std::ptr::eq(build.program, source.program) {
                return (Heat::own(build, profiled), Vec::new());
            }
            let other = (!std::ptr::eq(source, self.builds[0])).then(|| Pairing::new([source, build]));
            let pairing = other.as_ref().unwrap_or(&self.pairing);
            let (mut heat, lost) = Heat::carried(source, profiled, build, pairing);
            let arrived = heat.0.iter().map(|own| other.is_none() && own.as_ref().is_some_and(|own| !own.is_empty()));
            let is_proven = arrived.collect();
            // A build that nothing matches shows in the share compared.
            if let Some(Ok(matching)) = (lost > NEGLIGIBLE_SHARE).then(|| match_to(build.program)) {
                let is_new = |body: usize| pairing.0[1][body].is_none() && !build.bodies[body].may_be_dead;
                heat.fill_from(Heat::own(build, Profiled { program: build.program, matching: &matching }), is_new);
            }
            (heat, is_proven)
        };
        let ((before, _), (after, is_proven)) = rayon::join(|| heat_of(self.builds[0]), || heat_of(self.builds[1]));
        let mut heats = [before, after];

        // Counts that only one side has would pass for a gain or a loss.
        let totals = heats.each_ref().map(Heat::executed_instructions);
        for (first, second) in
            self.pairing.0[0].iter().enumerate().filter_map(|(first, &second)| Some((first, second?)))
        {
            if heats[0].0[first].is_none() || heats[1].0[second].is_none() {
                (heats[0].0[first], heats[1].0[second]) = (None, None);
            }
        }
        let kept = [0, 1].map(|side| heats[side].executed_instructions() / totals[side].max(1.0));
        report.profile_share_matched = Some(matching.share_matched);
        report.profile_share_compared = Some(kept[0].min(kept[1]));
        report.warnings.extend(matching.report.warnings.iter().cloned());
        if all.iter().all(|build| optimizer(build.elf).is_some()) {
            report
                .warnings
                .push("both builds are optimized, so counts are estimates; give the original with --profiled".into());
        }
        (self.heats, self.is_proven) = (Some(heats), is_proven);
        Ok(())
    }

    /// The status of each body of the first build.
    fn statuses(&self) -> Vec<Status> {
        let builds = self.builds;
        let status = |(first, second): (usize, &Option<usize>)| {
            let Some(second) = *second else { return Status::Removed };
            let bodies = [&builds[0].bodies[first], &builds[1].bodies[second]];
            let is_copied = bodies.iter().any(|body| body.is_copy)
                && builds[0].live_code(bodies[0]) != builds[1].live_code(bodies[1]);
            if is_copied && self.is_proven.get(second) == Some(&true) {
                return Status::Moved;
            }
            match likeness::judge(builds, bodies) {
                Likeness::Different => Status::Changed,
                Likeness::Reordered => Status::Moved,
                Likeness::Same if is_copied => Status::Moved,
                Likeness::Same => Status::Unchanged,
            }
        };
        let mut statuses: Vec<_> = self.pairing.0[0].par_iter().enumerate().map(status).collect();
        let is_unchanged = |&first: &usize| statuses[first] == Status::Unchanged;
        let pairs =
            (0..statuses.len()).filter(is_unchanged).filter_map(|first| Some((first, self.pairing.0[0][first]?)));
        let (firsts, seconds): (Vec<_>, Vec<_>) = pairs.unzip();
        for (first, _) in firsts.into_iter().zip(pairing::longest_rising(&seconds)).filter(|marked| !marked.1) {
            statuses[first] = Status::Moved;
        }
        statuses
    }

    fn rows(&self) -> Vec<Row> {
        let counts = |side: usize| Some(footprint::by_function(self.builds[side], &self.heats.as_ref()?[side]));
        let counts = [0, 1].map(counts);
        let figures = |side: usize, index: usize| {
            let code = self.builds[side].live_code(&self.builds[side].bodies[index]);
            let size = code.iter().map(|code| code.end - code.start).sum();
            Figures { address: code[0].start, size, counts: counts[side].as_ref().map(|counts| counts[index]) }
        };
        let has_symbols = self.builds.map(Build::has_symbols);
        let row = |(indices, status): ([Option<usize>; 2], Status)| {
            let mut bodies = (0..2).filter_map(|side| Some(&self.builds[side].bodies[indices[side]?]));
            let body = bodies.clone().find(|body| !body.name.is_empty()).or(bodies.next())?;
            let lone = indices.iter().position(Option::is_none).map(|absent| 1 - absent);
            let is_unseen = |side: usize| !has_symbols[1 - side] && !self.builds[side].survives_stripping(body);
            if lone.is_some_and(|side| body.may_be_dead || is_unseen(side)) {
                return None;
            }
            let name = if body.name.is_empty() { format!("{:#x}", body.entry()) } else { body.name.into() };
            let [before, after] = [0, 1].map(|side| indices[side].map(|index| figures(side, index)));
            Some(Row { bodies: indices, function: Function { name, file: body.file.into(), status, before, after } })
        };
        let [firsts, seconds] = self.pairing.0.each_ref().map(|partners| partners.par_iter().enumerate());
        let old = firsts.map(|(first, &second)| [Some(first), second]).zip(self.statuses());
        let added = seconds.filter(|entry| entry.1.is_none()).map(|(second, _)| ([None, Some(second)], Status::Added));
        old.chain(added).filter_map(row).collect()
    }

    fn side(&self, side: usize, file: File) -> Side {
        Side {
            path: file.path.display().to_string(),
            optimizer: optimizer(file.elf),
            file_size: file.elf.data.len() as u64,
            code_size: file.elf.sections.iter().filter(|section| section.is_code()).map(|section| section.size).sum(),
            footprint: self.heats.as_ref().map(|heats| footprint::measure(&heats[side])),
            ..Side::default()
        }
    }
}

impl Report {
    fn add_functions(&mut self, rows: &[Row]) {
        let functions = || rows.iter().map(|row| &row.function);
        let count = |status| functions().filter(|function| function.status == status).count();
        self.functions = Tally {
            added: count(Status::Added),
            removed: count(Status::Removed),
            moved: count(Status::Moved),
            changed: count(Status::Changed),
            unchanged: count(Status::Unchanged),
        };
        self.before.functions = rows.len() - self.functions.added;
        self.after.functions = rows.len() - self.functions.removed;
        self.changes = functions().filter(|function| function.status != Status::Unchanged).cloned().collect();
        let mut ranked: Vec<_> = functions().filter(|function| function.taken_change() != 0).collect();
        ranked.sort_by_key(|function| function.taken_change());
        let (winners, losers) = ranked.split_at(ranked.partition_point(|function| function.taken_change() < 0));
        self.winners = winners.iter().copied().take(PODIUM).cloned().collect();
        self.losers = losers.iter().copied().rev().take(PODIUM).cloned().collect();
    }
}
