//! Options that several commands take.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use regex::Regex;
use relayout::{CommandTemplate, Input, Metric, Ready};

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

// For commands that have an argument called `command`.
#[derive(Args)]
pub struct Serving {
    /// Start this server for each run, with the command as its load; may hold {}
    #[arg(long, value_name = "WORDS", requires_all = ["ready", "command"], value_parser = server)]
    serve: Option<CommandTemplate>,
    /// Where the server accepts once it is ready: tcp:PORT on loopback, or unix:PATH
    #[arg(long, value_name = "SOCKET", requires = "serve", value_parser = socket)]
    ready: Option<Ready>,
}

impl Serving {
    /// Neither the command nor its server has to hold `{}`.
    pub fn command(&self, words: Vec<OsString>) -> Result<CommandTemplate> {
        let command = CommandTemplate::any(words)?;
        Ok(match self.serve.clone().zip(self.ready.clone()) {
            Some((server, ready)) => command.with_server(server, ready),
            None => command,
        })
    }
}

fn server(text: &str) -> Result<CommandTemplate> {
    CommandTemplate::any(shell_words::split(text)?)
}

fn socket(text: &str) -> Result<Ready> {
    text.parse()
}

// For commands that have an argument called `command`.
#[derive(Args)]
pub struct Judging {
    /// Judge by the number that the first group captures from the command's output, not by time
    #[arg(long, value_name = "REGEX", requires = "command", value_parser = Metric::new)]
    metric: Option<Metric>,
    /// A lower metric is the better one, as with a latency
    #[arg(long, requires = "metric")]
    lower_is_better: bool,
}

impl Judging {
    pub fn apply(&self, command: CommandTemplate) -> CommandTemplate {
        match self.metric.clone() {
            Some(metric) if self.lower_is_better => command.with_metric(metric.lower_is_better()),
            Some(metric) => command.with_metric(metric),
            None => command,
        }
    }
}
