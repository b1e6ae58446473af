//! Options that several commands take.

use std::path::PathBuf;

use clap::Args;
use regex::Regex;
use relayout::Input;

#[derive(Args)]
pub struct Profiles {
    /// Profiles of any format, or folders of them
    #[arg(short = 'p', long = "profile", value_name = "PROFILE", num_args = 1..)]
    pub profiles: Vec<PathBuf>,
    /// The build that the profiles were taken on, for formats that hold no hashes
    #[arg(long, value_name = "OLD_BINARY", requires = "profiles")]
    pub profiled: Option<PathBuf>,
}

impl Profiles {
    pub fn inputs(&self) -> Vec<Input> {
        self.profiles.iter().map(Input::new).collect()
    }
}

#[derive(Args)]
pub struct Skips {
    /// Leave alone the functions with a name that matches; may be repeated
    #[arg(long = "skip", value_name = "REGEX")]
    pub patterns: Vec<Regex>,
}
