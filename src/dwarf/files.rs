//! Files of debug information beside the input and the output.

use std::path::{Path, PathBuf};

/// Where separate debug files come from and go to.
#[derive(Clone, Debug, Default)]
pub struct DebugFiles {
    /// The debug file of the input, or a folder to look in before the places where gdb does.
    pub input: Option<PathBuf>,
    /// The folder for new ones, which are then named by build id. By default they lie beside the output.
    pub output: Option<PathBuf>,
}

/// Where the input is, and where the output is going to be.
#[derive(Clone, Copy)]
pub struct Paths<'a> {
    pub input: &'a Path,
    pub output: &'a Path,
    pub given: &'a DebugFiles,
    /// Whether the input has only just been linked, so that a package beside it is of an earlier build.
    pub is_just_linked: bool,
}

/// A file that belongs with the output.
pub struct Companion {
    pub path: PathBuf,
    /// The input's file that it is made from.
    pub source: PathBuf,
    pub bytes: Vec<u8>,
}
