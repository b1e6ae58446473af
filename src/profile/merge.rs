//! Summing any number of profile files in memory that follows the result.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{Profile, read};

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
    let first_failure = Mutex::new(None::<(usize, anyhow::Error)>);
    // A sum per thread, and not per piece of work, is what bounds the memory.
    let sum_some_files = |_| {
        let mut sum = Sum::default();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(file) = files.get(index) else { return sum };
            match read(&file.path) {
                Ok(mut profile) => {
                    profile.multiply(file.weight);
                    sum.add(profile);
                }
                Err(error) => {
                    next.store(files.len(), Ordering::Relaxed);
                    let mut failure = first_failure.lock().expect("no thread panics holding the lock");
                    if failure.as_ref().is_none_or(|(earlier, _)| index < *earlier) {
                        *failure = Some((index, error));
                    }
                }
            }
        }
    };
    let threads = rayon::current_num_threads().min(files.len());
    let sum = (0..threads).into_par_iter().map(sum_some_files).reduce(Sum::default, |mut sum, other| {
        sum.add(other.finish());
        sum
    });
    match first_failure.into_inner().expect("no thread panics holding the lock") {
        Some((_, error)) => Err(error),
        None => Ok(sum.finish()),
    }
}

fn list_files(inputs: &[Input]) -> Result<Vec<Input>> {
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

/// A running sum of tidy profiles.
///
/// Tidying costs as much as the whole sum, so it waits until as much again has come in. That keeps the time linear
/// for thousands of small inputs, and the memory within a small multiple of the result.
#[derive(Default)]
struct Sum {
    profile: Profile,
    tidy_volume: usize,
    pending_volume: usize,
}

impl Sum {
    fn add(&mut self, profile: Profile) {
        let volume = profile.volume();
        self.profile.append(profile);
        if self.tidy_volume == 0 {
            self.tidy_volume = volume;
            return;
        }
        self.pending_volume += volume;
        if self.pending_volume >= self.tidy_volume {
            self.profile.tidy();
            (self.tidy_volume, self.pending_volume) = (self.profile.volume(), 0);
        }
    }

    fn finish(mut self) -> Profile {
        if self.pending_volume > 0 {
            self.profile.tidy();
        }
        self.profile
    }
}
