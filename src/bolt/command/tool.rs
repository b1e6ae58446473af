//! The tools, and the names by which scripts know them and their files.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// clang's build looks for this section to see whether a binary is done.
pub const MARKER: &str = ".bolt.org.text";

pub const DEFAULT_PROFILE: &str = "/tmp/prof.fdata";

/// Scripts look for the second line or the third.
pub const VERSION: &str =
    concat!("relayout ", env!("CARGO_PKG_VERSION"), ", standing in for:\nLLVM version 22.1.8\nBOLT revision relayout");

/// Distributions add the version of LLVM to the names, as in `llvm-bolt-22`.
const LLVM_VERSIONS: RangeInclusive<u32> = 15..=24;

/// A program of BOLT's that relayout can stand in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoltTool {
    /// `llvm-bolt`
    Bolt,
    /// `perf2bolt`
    PerfToBolt,
    /// `merge-fdata`
    MergeFdata,
}

impl BoltTool {
    /// Every one.
    pub const ALL: [Self; 3] = [Self::Bolt, Self::PerfToBolt, Self::MergeFdata];

    /// Of its file, which may have a target before it and a version after it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bolt => "llvm-bolt",
            Self::PerfToBolt => "perf2bolt",
            Self::MergeFdata => "merge-fdata",
        }
    }

    /// The names that scripts look for it by.
    pub fn file_names(self) -> impl Iterator<Item = String> {
        LLVM_VERSIONS.map(move |version| format!("{}-{version}", self.name())).chain([self.name().into()])
    }

    pub(crate) fn usage(self) -> &'static [&'static str] {
        match self {
            Self::Bolt => &[
                "BINARY -o OUT [-data PROFILE] [-skip-funcs=REGEX,...] [-w YAML]",
                "BINARY -o OUT -instrument [-instrumentation-file=FILE] [-instrumentation-file-append-pid]",
            ],
            Self::PerfToBolt => &["BINARY -p PERF_DATA -o FILE [-profile-format=fdata|yaml] [-w YAML]"],
            Self::MergeFdata => &["PROFILE... [-o FILE] [-q]"],
        }
    }
}

/// The file that all processes of a build share, where BOLT would add the id of each.
pub fn numbered_profile(profile: &Path, build: u64) -> PathBuf {
    // Above every process id, so that no file which BOLT's runtime left behind has the name.
    const LOWEST_NUMBER: u64 = 1_000_000_000;
    let mut path = profile.to_owned();
    path.as_mut_os_string().push(format!(".{}.fdata", LOWEST_NUMBER + build % LOWEST_NUMBER));
    path
}
