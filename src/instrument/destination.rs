//! Where an instrumented binary counts.
//!
//! The paths are part of the binary, so it can be copied and run with an empty environment. The profile is readable
//! by its owner alone. A process that may not open it counts into a *guest file* instead, which only its own user
//! can write. Those files lie in a folder whose name is a secret of the binary and the profile, inside one that nobody
//! can list.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::elf::MappedFile;
use crate::profile::counters;

pub struct CounterFile {
    /// Absolute, and no symbolic link. The first process to run creates the file if need be.
    pub profile: PathBuf,
    /// As in a guest record. The first guest creates the folders.
    pub guest: Option<PathBuf>,
}

impl CounterFile {
    /// Creates the profile, or keeps the counts that it holds.
    pub fn prepare(profile: &Path) -> Result<Self> {
        let guest = Path::new("/var/tmp").join(format!("relayout-{}", secret()?)).join(secret()?);
        Self::prepare_with_guests(profile, guest)
    }

    /// `guest` is the path for the guest record of a new profile.
    pub fn prepare_with_guests(profile: &Path, guest: PathBuf) -> Result<Self> {
        Self::try_prepare(profile, guest).with_context(|| format!("cannot count into {}", profile.display()))
    }

    fn try_prepare(profile: &Path, guest: PathBuf) -> Result<Self> {
        ensure!(profile.metadata().map_or(true, |found| found.is_file()), "not a regular file");
        let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(profile)?;
        let old = MappedFile::open(profile)?;
        let guest = if old.is_empty() {
            file.write_all(&counters::guest_record(&guest))?;
            Some(guest)
        } else {
            ensure!(
                counters::is_counter_file(&old),
                "it holds something other than counters; remove it or choose another name"
            );
            counters::guest_path(&old)?.map(Path::to_path_buf)
        };
        Ok(Self { profile: fs::canonicalize(profile)?, guest })
    }
}

/// A name that nobody can guess.
pub fn secret() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}
