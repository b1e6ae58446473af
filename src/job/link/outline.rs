//! Ruling a binary out without matching it, and mostly without reading the profile.
//!
//! A large project links hundreds of small programs with the profile of its large one. Reading that profile takes
//! longer than such a link, so the little that is needed of it is kept from one link to the next.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::elf::{Elf, MappedFile};
use crate::job::draft::Draft;
use crate::job::profiles::{self, Input, Profile};
use crate::names;
use crate::profile::{BlockProfile, FunctionProfile};
use crate::run::Monitor;

/// The functions that are listed make up this share of what ran. The others are taken to be in every binary.
const LISTED_SHARE: f64 = 0.95;
/// Smaller profiles are read before a linker has finished.
const LEAST_CACHED_SIZE: usize = 256 << 10;
/// The cache never has more files.
const SLOTS: u64 = 64;

/// For each binary that was profiled.
#[derive(Serialize, Deserialize)]
pub struct ProfileOutline(Vec<BuildOutline>);

#[derive(Serialize, Deserialize)]
struct BuildOutline {
    /// A lower bound for the size of the functions that ran.
    bytes: u64,
    /// The hottest of them by the key of their name, each with its share.
    functions: Vec<(u64, f32)>,
}

fn key(name: &str) -> u64 {
    xxh3_64(names::canonical(name).as_bytes())
}

impl ProfileOutline {
    /// `None` unless all counts are on graphs, which alone have sizes.
    pub fn of(profile: &Profile) -> Option<Self> {
        let builds = profile.functions.raw.chunk_by(|a, b| a.build == b.build);
        let has_only_graphs = !profile.is_empty() && profile.accuracies().count() == profile.functions.len();
        has_only_graphs.then(|| Self(builds.map(BuildOutline::of).collect()))
    }

    /// Whether `elf` is too small to be a later build of a profiled binary, whatever was renamed or stripped, and by its
    /// names holds well below `least_share` of each.
    pub fn rules_out(&self, elf: &Elf, least_share: f64) -> bool {
        let code = elf.loads().iter().filter(|load| load.has(object::elf::PF_X));
        let size: u64 = code.map(|load| load.file_size).sum();
        if self.0.iter().any(|build| size >= build.bytes / 2) {
            return false;
        }
        let symbols = elf.best_symbols();
        let own: FxHashSet<_> =
            symbols.functions().map(|symbol| key(&String::from_utf8_lossy(symbols.name(&symbol)))).collect();
        self.0.iter().all(|build| {
            let missing = build.functions.iter().filter(|(name, _)| !own.contains(name));
            1.0 - missing.map(|&(_, share)| f64::from(share)).sum::<f64>() < least_share / 2.0
        })
    }
}

impl BuildOutline {
    fn of(functions: &[FunctionProfile]) -> Self {
        let weight = |function: &FunctionProfile| function.blocks.iter().map(BlockProfile::executed_instructions).sum();
        let mut ranked: Vec<(f64, _)> = functions.iter().map(|function| (weight(function), function)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (total, mut listed) = (ranked.iter().map(|function| function.0).sum::<f64>(), 0.0);
        let hottest = ranked.iter().take_while(|(weight, _)| {
            listed += weight;
            listed - weight < LISTED_SHARE * total
        });
        let size = |function: &FunctionProfile| function.blocks.iter().map(|block| u64::from(block.offset)).max();
        Self {
            bytes: functions.iter().filter_map(size).sum(),
            functions: hottest.map(|(weight, own)| (key(&own.identity.name), (weight / total) as f32)).collect(),
        }
    }
}

/// The place for the outline of some profiles. Whatever goes wrong with it only costs time.
pub struct OutlineCache {
    path: PathBuf,
    /// Of their content, since a profile that programs count into changes without a new time stamp.
    digest: u64,
}

impl OutlineCache {
    /// `None` for profiles that are small, or that can be read only once.
    pub fn new(folder: &Path, inputs: &[Input]) -> Option<Self> {
        let (mut digest, mut size) = (xxh3_64(env!("CARGO_PKG_VERSION").as_bytes()), 0);
        for Input { path, weight } in profiles::list_files(inputs).ok()? {
            let content = MappedFile::open(&path).ok()?;
            (digest, size) = (xxh3_64_with_seed(&content, digest ^ weight), size + content.len());
        }
        (size >= LEAST_CACHED_SIZE).then(|| Self { path: folder.join(format!("{}.outline", digest % SLOTS)), digest })
    }

    pub fn read(&self) -> Option<ProfileOutline> {
        let (digest, outline): (u64, _) = serde_json::from_slice(&MappedFile::open(&self.path).ok()?).ok()?;
        (digest == self.digest).then_some(outline)
    }

    pub fn write(&self, outline: &ProfileOutline, monitor: &Monitor) {
        let _ = self.path.parent().map(fs::create_dir_all);
        let write = |file: &mut fs::File| Ok(file.write_all(&serde_json::to_vec(&(self.digest, outline))?)?);
        let _ = Draft::write_whole(&self.path, monitor, write);
    }
}
