//! Where an instrumented binary counts.
//!
//! The paths are part of the binary, so it can be copied and run with an empty environment. The profile is readable
//! by its owner alone. A process that may not open it counts into a *guest file* instead, whose name is a secret
//! that only the binary and the profile hold, in a folder that nobody can list.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::elf::MappedFile;
use crate::profile::counters;

/// Records are padded to this size, so that every kind of machine can map those that follow.
const LARGEST_PAGE: u64 = 1 << 16;

pub struct Destination {
    /// Absolute, and no symbolic link. The first process to run creates the file if need be.
    pub profile: PathBuf,
    /// The first guest creates the file and its folder.
    pub guest: Option<PathBuf>,
}

impl Destination {
    /// Creates the profile, or keeps the counts that it holds.
    pub fn prepare(profile: &Path) -> Result<Self> {
        Self::try_prepare(profile).with_context(|| format!("cannot count into {}", profile.display()))
    }

    fn try_prepare(profile: &Path) -> Result<Self> {
        ensure!(profile.metadata().map_or(true, |found| found.is_file()), "not a regular file");
        let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(profile)?;
        let old = MappedFile::open(profile)?;
        let guest = if old.is_empty() {
            let guest =
                Path::new("/var/tmp").join(format!("relayout-{:032x}", secret()?)).join(format!("{:032x}", secret()?));
            file.write_all(&counters::guest_record(&guest, LARGEST_PAGE))?;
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

fn secret() -> Result<u128> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u128::from_le_bytes(bytes))
}
