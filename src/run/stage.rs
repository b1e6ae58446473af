//! What a run needs to know of the place where the files under test are.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

pub trait Stage {
    /// What `{}` stands for.
    fn path(&self) -> &Path;

    /// What is left out when outputs are compared.
    fn folder(&self) -> &Path;

    /// The files that timing drops from the page cache.
    fn copies(&self) -> Vec<PathBuf>;

    /// Sets up the program under test: the command, or its server alone.
    fn prepare(&self, _command: &mut Command) -> Result<()> {
        Ok(())
    }
}

/// The machine as it is. `{}` stands for itself.
pub struct Installed;

impl Stage for Installed {
    fn path(&self) -> &Path {
        Path::new("{}")
    }

    fn folder(&self) -> &Path {
        Path::new("")
    }

    fn copies(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}
