//! Telling the kinds of tree apart.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::compression::Compression;

const SUFFIXES: [(&str, TreeKind); 9] = [
    (".whl", TreeKind::Wheel),
    (".deb", TreeKind::Deb),
    (".tar", TreeKind::Tar(Compression::Plain)),
    (".tar.gz", TreeKind::Tar(Compression::Gzip)),
    (".tgz", TreeKind::Tar(Compression::Gzip)),
    (".tar.xz", TreeKind::Tar(Compression::Xz)),
    (".txz", TreeKind::Tar(Compression::Xz)),
    (".tar.zst", TreeKind::Tar(Compression::Zstd)),
    (".tzst", TreeKind::Tar(Compression::Zstd)),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TreeKind {
    Folder,
    Wheel,
    Deb,
    Tar(Compression),
}

impl TreeKind {
    /// `None` for a binary, and for anything else that is no tree. The name decides only where the content says nothing.
    pub fn of(path: &Path) -> Option<Self> {
        // Opening a pipe would block.
        if !path.is_file() {
            return path.is_dir().then_some(Self::Folder);
        }
        let mut start = Vec::new();
        File::open(path).and_then(|file| file.take(512).read_to_end(&mut start)).ok()?;
        match Compression::of(&start) {
            _ if start.starts_with(&object::elf::ELFMAG) => None,
            _ if start.get(257..262) == Some(b"ustar") && !start.starts_with(b"!<arch>\n") => {
                Some(Self::Tar(Compression::Plain))
            }
            _ if start.starts_with(b"PK\x03\x04") => Some(Self::Wheel),
            _ if start.starts_with(b"!<arch>\ndebian-binary") => Some(Self::Deb),
            Compression::Plain => Self::named(path),
            compression => Some(Self::Tar(compression)),
        }
    }

    /// The kind of archive that a file of this name should be.
    pub fn named(path: &Path) -> Option<Self> {
        let name = path.as_os_str().as_encoded_bytes();
        SUFFIXES.into_iter().find(|(suffix, _)| name.ends_with(suffix.as_bytes())).map(|(_, kind)| kind)
    }

    /// What to write to `output` for an input of this kind. A tar archive takes its compression from the name.
    pub fn for_output(self, output: &Path) -> anyhow::Result<Self> {
        match (self, Self::named(output).unwrap_or(self)) {
            (Self::Tar(_), named @ Self::Tar(_)) => Ok(named),
            (own, named) if own == named => Ok(own),
            (own, named) => anyhow::bail!("cannot write {}: the result is {own}, not {named}", output.display()),
        }
    }
}

impl fmt::Display for TreeKind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Folder => "a folder",
            Self::Wheel => "a wheel",
            Self::Deb => "a Debian package",
            Self::Tar(_) => "a tar archive",
        })
    }
}
