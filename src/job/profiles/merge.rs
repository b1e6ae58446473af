//! Summing any number of profile files in memory that follows the result.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use walkdir::{DirEntry, WalkDir};

use super::formats::{Profile, parse, with_content};
use super::perf_folder;
use crate::bolt::fdata;
use crate::profile::{Sum, text};

/// A profile file, or a folder of them, and how many times it counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// The file or folder.
    pub path: PathBuf,
    /// At least 1.
    pub weight: u64,
}

impl Input {
    /// An input that counts once.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Input { path: path.into(), weight: 1 }
    }
}

/// The sum of all inputs, the same in any order or grouping. Folders are walked recursively, less hidden files.
pub fn merge(inputs: &[Input]) -> Result<Profile> {
    let files = list_files(inputs)?;
    let next = AtomicUsize::new(0);
    // A sum per thread, and not per piece of work, is what bounds the memory.
    let sum_some_files = |_| {
        let mut sum = RunningSum::default();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(file) = files.get(index) else { return Ok(sum.finish()) };
            if let Err(error) = with_content(&file.path, |bytes| sum.add_file(bytes, file)) {
                next.store(files.len(), Ordering::Relaxed);
                return Err((index, error));
            }
        }
    };
    let add_sums = |a: Result<Profile, (usize, anyhow::Error)>, b| match (a, b) {
        (Ok(mut sum), Ok(mut other)) => {
            sum.absorb(&mut other);
            sum.tidy();
            Ok(sum)
        }
        // The error is that of the first bad file, whichever thread met it.
        (Err(first), Err(second)) => Err(std::cmp::min_by_key(first, second, |(index, _)| *index)),
        (Err(error), _) | (_, Err(error)) => Err(error),
    };
    let threads = rayon::current_num_threads().min(files.len());
    let sum = (0..threads).into_par_iter().map(sum_some_files).reduce_with(add_sums);
    sum.unwrap_or_else(|| Ok(Profile::default())).map_err(|(_, error)| error)
}

/// The inputs with each folder replaced by its files.
pub fn list_files(inputs: &[Input]) -> Result<Vec<Input>> {
    let mut files = Vec::new();
    for input in inputs {
        ensure!(input.weight > 0, "{}: a weight must be at least 1", input.path.display());
        if !input.path.is_dir() {
            files.push(input.clone());
            continue;
        }
        let before = files.len();
        let walk = WalkDir::new(&input.path).follow_links(true).sort_by_file_name().into_iter();
        let is_hidden = |entry: &DirEntry| entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".");
        let mut walk = walk.filter_entry(|entry| !is_hidden(entry));
        while let Some(entry) = walk.next() {
            let entry = entry.with_context(|| format!("cannot list {}", input.path.display()))?;
            if entry.file_type().is_file() {
                files.push(Input { path: entry.into_path(), weight: input.weight });
            } else if let Some(header) = perf_folder::header_in(entry.path()) {
                files.push(Input { path: header, weight: input.weight });
                walk.skip_current_dir();
            }
        }
        ensure!(files.len() > before, "{}: the folder holds no files", input.path.display());
    }
    Ok(files)
}

/// Tidying costs as much as the whole sum, so it waits until as much again has come in. That keeps the time linear
/// for thousands of small inputs, and the memory within a small multiple of the result.
#[derive(Default)]
struct RunningSum {
    profile: Profile,
    tidy_volume: usize,
    pending_volume: usize,
    fdata: fdata::FdataSum,
}

impl RunningSum {
    fn add_file(&mut self, bytes: &[u8], &Input { ref path, weight }: &Input) -> Result<()> {
        if fdata::recognises(bytes) && !text::has_bare_cr(bytes) {
            return self.fdata.add(bytes, weight);
        }
        let mut profile = parse(bytes, path)?;
        if weight > 1 {
            profile.each_count(&mut |count| *count = count.saturating_mul(weight));
        }
        *if self.tidy_volume == 0 { &mut self.tidy_volume } else { &mut self.pending_volume } += volume(&mut profile);
        self.profile.absorb(&mut profile);
        if self.pending_volume >= self.tidy_volume {
            self.profile.tidy();
            (self.tidy_volume, self.pending_volume) = (volume(&mut self.profile), 0);
        }
        Ok(())
    }

    fn finish(mut self) -> Profile {
        let mut fdata = self.fdata.finish();
        if self.pending_volume > 0 || !fdata.is_empty() {
            self.profile.absorb(&mut fdata);
            self.profile.tidy();
        }
        self.profile
    }
}

/// How many counts a profile has.
fn volume(profile: &mut Profile) -> usize {
    let mut volume = 0;
    profile.each_count(&mut |_| volume += 1);
    volume
}
