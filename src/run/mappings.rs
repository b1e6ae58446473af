//! Which file a process has its code from.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use libc::pid_t;

/// The executable memory of a process, with the file if it is from one.
#[derive(Default)]
pub struct CodeMappings(Vec<(Range<u64>, Option<PathBuf>)>);

impl CodeMappings {
    /// Empty if the process is gone.
    pub fn read(pid: pid_t) -> Self {
        Self(fs::read(format!("/proc/{pid}/maps")).unwrap_or_default().lines().filter_map(parse).collect())
    }

    pub fn at(&self, address: u64) -> Option<Option<&Path>> {
        self.0.iter().find(|(range, _)| range.contains(&address)).map(|(_, file)| file.as_deref())
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().filter_map(|(_, file)| file.as_ref())
    }
}

fn parse(line: &[u8]) -> Option<(Range<u64>, Option<PathBuf>)> {
    let mut fields = line.splitn_str(6, " ");
    let (start, end) = fields.next()?.to_str().ok()?.split_once('-')?;
    fields.next().filter(|rights| rights.contains(&b'x'))?;
    let name = fields.nth(3).unwrap_or_default().trim_ascii_start();
    // Compilers at run time map their code from files that have no name any more.
    let is_file = name.starts_with(b"/") && !name.ends_with(b" (deleted)");
    let file = is_file.then(|| OsStr::from_bytes(&name.replace("\\012", "\n")).into());
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, file))
}
