//! Dividing a profile of many binaries among them.
//!
//! A build goes to the binary with its id, or else to the one that has most of its functions. Few of a tree's files
//! run, so code is read only where ids and names leave a doubt.

use std::path::Path;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::graphs::weight;
use super::kinship::{LEAST_SHARE, ProfiledBuild};
use super::recordings::{self, OnDisk};
use super::{Attach, GraphMatcher, MatchTarget};
use crate::elf::Elf;
use crate::map::AddressMap;
use crate::names;
use crate::profile::{ByRecord, FunctionProfile, Listed, Profile, Recording, Sum};
use crate::program::{Pins, Program, build_of_id};

/// With this share of a build's names, a binary is its owner unless another has nearly as many.
const MOST_NAMES: f64 = 0.5;
const NEARLY: f64 = 0.9;

/// A binary that a profile may be of.
#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub path: &'a Path,
    pub elf: &'a Elf<'a>,
}

/// What a profile says of one binary.
#[derive(Default)]
pub struct OwnPart<X> {
    /// Tidy, and empty if the binary never ran.
    pub profile: Profile<X>,
    /// Of the whole profile's executed instructions.
    pub share: f64,
}

/// The part of each binary. What was taken on `profiled` goes to the first.
pub fn divide<X: Attach + Clone>(
    mut profile: Profile<X>,
    binaries: &[Claimant],
    profiled: Option<&Elf>,
) -> Vec<OwnPart<X>> {
    if binaries.len() < 2 {
        return binaries.first().map(|_| OwnPart { profile, share: 1.0 }).into_iter().collect();
    }
    let (functions, recordings) = (std::mem::take(&mut profile.functions), std::mem::take(&mut profile.recordings));
    let mut parts: Vec<OwnPart<X>> = binaries.iter().map(|_| OwnPart::default()).collect();
    let mut total = 0.0;
    let mut give = |owners: Vec<usize>, piece: Profile<X>, weight: f64| {
        total += weight;
        for (&owner, mut piece) in owners.iter().zip(std::iter::repeat_n(piece, owners.len())) {
            parts[owner].profile.absorb(&mut piece);
            parts[owner].share += weight / owners.len() as f64;
        }
    };
    let builds = ProfiledBuild::all(&functions.raw);
    for (build, owners) in builds.iter().zip(owners_of_builds(&builds, binaries, profiled)) {
        let functions = if owners.is_empty() { ByRecord::new() } else { records_of(*build) };
        give(owners, Profile { functions, ..Profile::default() }, build.functions.iter().map(weight).sum());
    }
    for recording in recordings {
        if recording.path.is_empty() && recording.build_id.is_empty() {
            profile.recordings.push(recording);
            continue;
        }
        let (owners, weight) = (owners_of_recording(&recording, binaries, profiled), recordings::weight(&recording));
        give(owners, Profile { recordings: vec![recording], ..Profile::default() }, weight);
    }
    let inputs = (profile.exact_inputs, profile.sampled_inputs);
    let losses = std::mem::take(&mut profile.losses);
    if !profile.is_empty() {
        give(owners_of_rest(&profile, binaries), profile, 1.0);
    }
    for part in parts.iter_mut().filter(|part| !part.profile.is_empty()) {
        (part.profile.exact_inputs, part.profile.sampled_inputs) = inputs;
        part.profile.losses.clone_from(&losses);
        part.share /= f64::max(total, 1.0);
    }
    parts
}

fn records_of(build: ProfiledBuild) -> ByRecord<FunctionProfile> {
    let mut records = build.functions.to_vec();
    let own = build.first..build.first + records.len();
    for record in &mut records {
        record.calls.iter_mut().for_each(|call| call.callee = call.callee.filter(|id| own.contains(&id.index())));
        record.references().for_each(|id| *id -= build.first);
    }
    records.into()
}

/// For each binary, which of some canonical names its functions have.
fn names_found<'n>(wanted: impl Iterator<Item = &'n str>, binaries: &[Claimant]) -> Vec<FxHashSet<String>> {
    let wanted: FxHashSet<_> = wanted.filter(|name| names::is_telling(name)).map(names::canonical).collect();
    let found = |binary: &Claimant| {
        let symbols = binary.elf.best_symbols();
        let own = symbols.functions().filter_map(|symbol| str::from_utf8(symbols.name(&symbol)).ok());
        own.map(names::canonical).filter(|name| wanted.contains(name)).map(String::from).collect()
    };
    binaries.par_iter().map(|binary| if wanted.is_empty() { FxHashSet::default() } else { found(binary) }).collect()
}

fn owners_of_builds(builds: &[ProfiledBuild], binaries: &[Claimant], profiled: Option<&Elf>) -> Vec<Vec<usize>> {
    let mut by_id: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    for (index, elf) in binaries.iter().map(|binary| binary.elf).enumerate() {
        elf.build_id().into_iter().for_each(|id| by_id.entry(build_of_id(id)).or_default().push(index));
    }
    profiled.and_then(Elf::build_id).into_iter().for_each(|id| _ = by_id.entry(build_of_id(id)).or_insert(vec![0]));
    let mut owners: Vec<_> = builds.iter().map(|build| by_id.get(&build.id()).cloned().unwrap_or_default()).collect();

    let left: Vec<usize> = (0..builds.len()).filter(|&build| owners[build].is_empty()).collect();
    let records = left.iter().flat_map(|&build| builds[build].functions);
    let found = names_found(records.map(|record| record.identity.name.as_str()), binaries);
    let mut trials = vec![Vec::new(); binaries.len()];
    for &build in &left {
        match shortlist(builds[build], binaries, &found) {
            Shortlist::Sure(owner) => owners[build].push(owner),
            Shortlist::Doubtful(all) => all.into_iter().for_each(|binary| trials[binary].push(build)),
        }
    }
    let mut best = vec![LEAST_SHARE; builds.len()];
    // One at a time, which bounds the memory; each is matched in parallel.
    for (index, tried) in trials.into_iter().enumerate().filter(|(_, tried)| !tried.is_empty()) {
        let Ok(program) = Program::load(binaries[index].elf) else { continue };
        let target = MatchTarget::new(&program, Pins::find(&program));
        for build in tried {
            let matcher = GraphMatcher::of(&target, builds[build]);
            let is_same = builds[build].id() == target.build;
            let share = if is_same { f64::INFINITY } else { matcher.kinship(&matcher.pair(&[])).share };
            if share > best[build] {
                (best[build], owners[build]) = (share, Vec::new());
            }
            owners[build].extend((share == best[build]).then_some(index));
        }
    }
    owners
}

enum Shortlist {
    Sure(usize),
    /// The code has to decide among these, and may refuse them all.
    Doubtful(Vec<usize>),
}

fn shortlist(build: ProfiledBuild, binaries: &[Claimant], found: &[FxHashSet<String>]) -> Shortlist {
    let all = build.functions.iter().map(|record| record.identity.name.as_str());
    let own: FxHashSet<_> =
        all.filter(|&name| names::is_telling(name) && name != "main").map(names::canonical).collect();
    let ways_in = build.ways_in();
    let is_possible = |&index: &usize| {
        !ways_in.are_missing(binaries[index].elf, |name| found[index].contains(&*names::canonical(name)))
    };
    let share = |index: usize| {
        found[index].iter().filter(|&name| own.contains(name.as_str())).count() as f64 / own.len().max(1) as f64
    };
    let mut shares: Vec<_> = (0..binaries.len()).filter(is_possible).map(|index| (index, share(index))).collect();
    let best = shares.iter().map(|&(_, share)| share).fold(0.0, f64::max);
    if best >= MOST_NAMES {
        shares.retain(|&(_, share)| share >= NEARLY * best);
    } else {
        shares.retain(|&(index, _)| has_room_for(binaries[index].elf, build));
    }
    match shares[..] {
        [(only, _)] if best >= MOST_NAMES => Shortlist::Sure(only),
        _ => Shortlist::Doubtful(shares.into_iter().map(|(index, _)| index).collect()),
    }
}

/// Whether the binary's code is at least half as long as the stretch that ran in the build.
fn has_room_for(elf: &Elf, build: ProfiledBuild) -> bool {
    let addresses = || build.functions.iter().map(|record| record.identity.address);
    let stretch = addresses().max().zip(addresses().min()).map_or(0, |(last, first)| last - first);
    elf.sections.iter().filter(|section| section.is_code()).map(|section| section.size).sum::<u64>() >= stretch / 2
}

fn owners_of_recording(recording: &Recording, binaries: &[Claimant], profiled: Option<&Elf>) -> Vec<usize> {
    let file = OnDisk::open(recording);
    let (on_disk, name) = (file.elf(recording), Path::new(&recording.path).file_name());
    let original = on_disk.as_ref().and_then(|elf| AddressMap::read(elf).ok()?);
    let is_own = |elf: &Elf, path: Option<&Path>| match (&original, &recording.build_id[..]) {
        (Some(map), _) if elf.build_id().unwrap_or_default() == map.original_build_id => true,
        (_, []) => {
            on_disk.as_ref().is_some_and(|ran| ran.data == elf.data) || path.is_none_or(|it| it.file_name() == name)
        }
        (_, id) => recordings::has_id(elf, id),
    };
    let is_owner = |&index: &usize| {
        is_own(binaries[index].elf, Some(binaries[index].path))
            || (index == 0 && profiled.is_some_and(|elf| is_own(elf, None)))
    };
    (0..binaries.len()).filter(is_owner).collect()
}

/// Other tools' formats do not say which binary a function is in. The fewest binaries that have all the names get
/// all of it, or else the first.
fn owners_of_rest(rest: &Profile<impl Attach>, binaries: &[Claimant]) -> Vec<usize> {
    let propeller = rest.propeller.iter().flat_map(|function| &function.names);
    let named = propeller.chain(rest.source.iter().map(|function| &function.name)).map(String::as_str);
    let found = names_found(named.chain(rest.extension.function_names()), binaries);
    let mut owners: Vec<usize> = (0..binaries.len()).collect();
    owners.sort_by_key(|&index| std::cmp::Reverse(found[index].len()));
    let mut covered = FxHashSet::default();
    owners.retain(|&index| found[index].iter().filter(|&name| covered.insert(name)).count() > 0);
    if owners.is_empty() { vec![0] } else { owners }
}
