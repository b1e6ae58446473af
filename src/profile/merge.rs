//! Summing any number of profile files in memory that follows the result.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::files::{is_fdata, parse, with_content};
use super::{Profile, fdata};

/// A profile file, or a folder of them, and how many times it counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub path: PathBuf,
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
        let mut sum = Sum::default();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(file) = files.get(index) else { return Ok(sum.finish()) };
            if let Err(error) = with_content(&file.path, |bytes| sum.add_file(bytes, file.weight)) {
                next.store(files.len(), Ordering::Relaxed);
                return Err((index, error));
            }
        }
    };
    let add_sums = |a: Result<Profile, (usize, anyhow::Error)>, b| match (a, b) {
        (Ok(mut sum), Ok(other)) => {
            sum.append(other);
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
        for entry in
            walk.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            let entry = entry.with_context(|| format!("cannot list {}", input.path.display()))?;
            if entry.file_type().is_file() {
                files.push(Input { path: entry.into_path(), weight: input.weight });
            }
        }
        ensure!(files.len() > before, "{}: the folder holds no files", input.path.display());
    }
    Ok(files)
}

/// A running sum.
///
/// Tidying costs as much as the whole sum, so it waits until as much again has come in. That keeps the time linear
/// for thousands of small inputs, and the memory within a small multiple of the result.
#[derive(Default)]
struct Sum {
    profile: Profile,
    tidy_volume: usize,
    pending_volume: usize,
    fdata: fdata::Reader,
}

impl Sum {
    fn add_file(&mut self, bytes: &[u8], weight: u64) -> Result<()> {
        if is_fdata(bytes) {
            return self.fdata.add(bytes, weight);
        }
        let mut profile = parse(bytes)?;
        profile.multiply(weight);
        *if self.tidy_volume == 0 { &mut self.tidy_volume } else { &mut self.pending_volume } += profile.volume();
        self.profile.append(profile);
        if self.pending_volume >= self.tidy_volume {
            self.profile.tidy();
            (self.tidy_volume, self.pending_volume) = (self.profile.volume(), 0);
        }
        Ok(())
    }

    fn finish(mut self) -> Profile {
        let fdata = self.fdata.finish();
        if self.pending_volume > 0 || !fdata.is_empty() {
            self.profile.append(fdata);
            self.profile.tidy();
        }
        self.profile
    }
}
