//! Telling that two files are builds of one library.

use std::ffi::OsStr;
use std::path::Path;

use bstr::ByteSlice;

/// A file's name without a library's version.
pub fn library_stem(path: &Path) -> &[u8] {
    let name = path.file_name().map_or(&[][..], OsStr::as_encoded_bytes);
    name.find(".so.").map_or(name, |at| &name[..at + ".so".len()])
}
