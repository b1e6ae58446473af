//! What a process prints, kept in files.
//!
//! A pipe would need a reader that competes with the command, and a daemon would keep it open.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result};
use memmap2::Mmap;

use super::metric::Metric;
use super::output::digest;

pub struct Capture {
    stdout: File,
    stderr: File,
}

impl Capture {
    pub fn of(command: &mut Command) -> Result<Self> {
        let create = || tempfile::tempfile().context("cannot create a temporary file for the command's output");
        let (stdout, stderr) = (create()?, create()?);
        command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        Ok(Self { stdout, stderr })
    }

    pub fn size(&self) -> u64 {
        [&self.stdout, &self.stderr].into_iter().flat_map(File::metadata).map(|file| file.len()).sum()
    }

    /// Of standard error, or else of standard output.
    pub fn last_lines(&self) -> io::Result<String> {
        let lines = [last_lines(&self.stderr)?, last_lines(&self.stdout)?];
        Ok(lines.into_iter().find(|lines| !lines.is_empty()).unwrap_or_default())
    }

    /// Of standard output and standard error.
    pub fn digests(&self, folder: &[u8], metric: Option<&Metric>) -> io::Result<(u64, u64)> {
        let of = |mut file: &File| file.rewind().and_then(|()| digest(file, folder, metric));
        Ok((of(&self.stdout)?, of(&self.stderr)?))
    }

    /// From standard output, or else from standard error.
    pub fn read(&self, metric: &Metric) -> io::Result<Option<f64>> {
        // SAFETY: the files have no name, and the command that had them has ended.
        let texts = unsafe { [Mmap::map(&self.stdout)?, Mmap::map(&self.stderr)?] };
        Ok(texts.iter().find_map(|text| metric.read(text)))
    }
}

fn last_lines(file: &File) -> io::Result<String> {
    const BYTES: usize = 2000;
    const LINES: usize = 12;
    let mut bytes = [0; BYTES];
    let size = file.read_at(&mut bytes, file.metadata()?.len().saturating_sub(BYTES as u64))?;
    let text = String::from_utf8_lossy(&bytes[..size]);
    let lines: Vec<_> = text.trim_end().lines().collect();
    Ok(lines[lines.len().saturating_sub(LINES)..].join("\n"))
}
