//! Files that tests make.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use super::Run;

/// A temporary folder. With `KEEP_FAILURES` set, one whose test fails is left for a closer look.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Scratch {
        Scratch(tempfile::Builder::new().prefix("relayout-test-").tempdir().unwrap())
    }

    /// Makes a folder inside this one.
    pub fn folder(&self, name: &str) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(&path).unwrap();
        path
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.0.disable_cleanup(std::thread::panicking() && std::env::var_os("KEEP_FAILURES").is_some());
    }
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Another process makes the file. Were it open here while some other test forks, running it would fail as "busy".
pub fn write_executable(path: &Path, bytes: &[u8]) {
    let staged = tempfile::NamedTempFile::new().unwrap();
    fs::write(&staged, bytes).unwrap();
    command!["install", staged.path(), path].ok();
}
