//! The gate that fails a build whose profile no longer fits.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

/// The share of a profile that has to find its code in a binary. By default, none has to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequiredMatch(f64);

impl RequiredMatch {
    /// Fails unless `share` is from 0 to 1.
    pub fn new(share: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&share), "a share is from 0 to 1, such as 0.9");
        Ok(Self(share))
    }

    /// From 0 to 1.
    pub fn share(self) -> f64 {
        self.0
    }

    /// Whether anything is required.
    pub fn is_set(self) -> bool {
        self.0 > 0.0
    }

    pub(super) fn check(self, binary: &Path, matched: f64) -> Result<()> {
        // Rounded down, so that the share never reads as if it were enough.
        let (found, required) = ((1000.0 * matched).floor() / 10.0, (1e8 * self.0).round() / 1e6);
        ensure!(
            matched >= self.0,
            "{}: {found:.1}% of the profile matches, and {required}% is required",
            binary.display()
        );
        Ok(())
    }
}

/// Blank text requires nothing, as an empty environment variable should.
impl FromStr for RequiredMatch {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "" => Ok(Self::default()),
            number => Self::new(number.parse().ok().context("a share is a number, such as 0.9")?),
        }
    }
}
