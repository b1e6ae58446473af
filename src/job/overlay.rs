//! Running programs with the files of an overlay, which need not be installed for that.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::package::overlay;
use crate::run::Mounts;

/// A folder that [`Optimize::installed`](crate::Optimize::installed) has written.
#[derive(Clone)]
pub struct Overlay {
    mounts: Mounts,
}

impl Overlay {
    /// Fails if one of its files stands in for nothing, or if this process may not have a mount namespace.
    pub fn open(folder: &Path) -> Result<Self> {
        let mounts = Mounts::new(overlay::files(folder)?)?;
        mounts.try_out().map(|_| Self { mounts })
    }

    /// Lets `command` and its children, and nobody else, see the overlay's files in place of the installed ones.
    pub fn apply(&self, command: &mut Command) {
        self.mounts.clone().apply(command);
    }
}
