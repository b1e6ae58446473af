//! Which file a process has its code from.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use libc::pid_t;

use crate::address::FileOffset;

/// The executable memory of a process, with the file and the offset if it is from one.
#[derive(Default)]
pub struct CodeMappings(Vec<CodeMapping>);

type CodeMapping = (Range<u64>, Option<(PathBuf, FileOffset)>);

impl CodeMappings {
    /// Empty if the process is gone.
    pub fn read(pid: pid_t) -> Self {
        let (lines, root) = (fs::read(format!("/proc/{pid}/maps")).unwrap_or_default(), name_of_our_root(pid));
        let from_our_root = |(addresses, file): CodeMapping| {
            let rename = |path: PathBuf| path.strip_prefix(&root).map_or(path.clone(), |it| Path::new("/").join(it));
            (addresses, file.map(|(path, offset)| (rename(path), offset)))
        };
        Self(lines.lines().filter_map(parse).map(from_our_root).collect())
    }

    pub fn at(&self, address: u64) -> Option<Option<(&Path, FileOffset)>> {
        let (range, file) = self.0.iter().find(|(range, _)| range.contains(&address))?;
        Some(file.as_ref().map(|(path, offset)| (&**path, *offset + (address - range.start))))
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().filter_map(|(_, file)| Some(&file.as_ref()?.0))
    }
}

/// Inside a `chroot`, the kernel names the files of another mount namespace as they are seen from outside.
fn name_of_our_root(pid: pid_t) -> PathBuf {
    let inode = |path: &str| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let link = format!("/proc/{pid}/root");
    fs::read_link(&link).ok().filter(|_| inode(&link) == inode("/")).unwrap_or_else(|| "/".into())
}

fn parse(line: &[u8]) -> Option<CodeMapping> {
    let mut fields = line.splitn_str(6, " ");
    let (start, end) = fields.next()?.to_str().ok()?.split_once('-')?;
    fields.next().filter(|rights| rights.contains(&b'x'))?;
    let offset = FileOffset::new(u64::from_str_radix(fields.next()?.to_str().ok()?, 16).ok()?);
    let name = fields.nth(2).unwrap_or_default().trim_ascii_start();
    // Compilers at run time map their code from files that have no name any more.
    let is_file = name.starts_with(b"/") && !name.ends_with(b" (deleted)");
    let file = is_file.then(|| (OsStr::from_bytes(&name.replace("\\012", "\n")).into(), offset));
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, file))
}
