//! Why a link was left alone.

use std::fmt;
use std::path::PathBuf;

/// Why [`Link`](crate::Link) had nothing to optimize. It prints as a clause for the user.
#[derive(Debug)]
#[non_exhaustive]
pub enum PassReason {
    /// None was given.
    NoProfile,
    /// The command wrote no executable or shared library.
    NoBinary,
    /// This output is a build script, or a probe of a build system.
    Helper(PathBuf),
    /// The pattern `only` does not match this output.
    NotChosen(PathBuf),
    /// The profiles are of something else. The error names the output, and says what shows that.
    OtherProgram(anyhow::Error),
}

impl fmt::Display for PassReason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoProfile => out.write_str("no profile is given"),
            Self::NoBinary => out.write_str("the command linked no executable or shared library"),
            Self::Helper(output) => write!(out, "{} is a probe or a script of the build system", output.display()),
            Self::NotChosen(output) => write!(out, "{} does not match the pattern of --only", output.display()),
            Self::OtherProgram(error) => write!(out, "{error:#}"),
        }
    }
}
