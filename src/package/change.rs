//! What is new in a tree. Files are only ever replaced, never added or removed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The new content of one file.
#[derive(Clone, Copy)]
pub struct FileChange<'c> {
    /// From the root. There are several if the file has hard links.
    pub names: &'c [PathBuf],
    pub content: &'c [u8],
}

pub fn by_name<'c>(changes: &[FileChange<'c>]) -> BTreeMap<&'c Path, &'c [u8]> {
    changes.iter().flat_map(|change| change.names.iter().map(|name| (&**name, change.content))).collect()
}
