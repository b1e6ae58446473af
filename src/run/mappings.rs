//! Which file a process has its code from.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use libc::pid_t;

use super::maps::{self, MemoryArea};
use crate::address::{FileOffset, RunningAddr};

/// The executable memory of a process, with the file and the offset if it is from one.
#[derive(Default)]
pub struct CodeMappings(Vec<CodeMapping>);

type CodeMapping = (Range<RunningAddr>, Option<(PathBuf, FileOffset)>);

impl CodeMappings {
    /// Empty if the process is gone.
    pub fn read(pid: pid_t) -> Self {
        let (text, root) = (maps::read(pid), name_of_our_root(pid));
        let code = maps::parse(&text).into_iter().filter(|area| area.is_executable);
        Self(code.map(|area| (area.addresses.clone(), file_of(&area, &root).zip(Some(area.offset)))).collect())
    }

    pub fn at(&self, address: RunningAddr) -> Option<Option<(&Path, FileOffset)>> {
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

fn file_of(area: &MemoryArea, root: &Path) -> Option<PathBuf> {
    // Compilers at run time map their code from files that have no name any more.
    let name = (area.path.starts_with(b"/") && !area.is_deleted).then(|| area.path.replace("\\012", "\n"))?;
    let path = Path::new(OsStr::from_bytes(&name));
    Some(Path::new("/").join(path.strip_prefix(root).unwrap_or(path)))
}
