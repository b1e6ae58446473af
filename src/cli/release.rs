//! Options for release pipelines, which several commands take.

use std::path::PathBuf;

use clap::Args;
use relayout::{DebugFiles, RequiredMatch};

pub const REQUIRE_MATCH: &str = "RELAYOUT_REQUIRE_MATCH";

#[derive(Args)]
pub struct MatchGate {
    /// Fail if less of the profile fits, from 0 to 1
    #[arg(long, value_name = "SHARE", env = REQUIRE_MATCH, default_value = "0", hide_default_value = true)]
    pub require_match: RequiredMatch,
}

#[derive(Args)]
pub struct DebugOptions {
    /// The input's separate debug file, or a folder that holds it
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
    /// Write new debug files into this folder, as .build-id/NN/REST.debug
    #[arg(long, value_name = "DIR")]
    debug_out: Option<PathBuf>,
}

impl From<DebugOptions> for DebugFiles {
    fn from(options: DebugOptions) -> Self {
        Self { input: options.debug_file, output: options.debug_out }
    }
}
