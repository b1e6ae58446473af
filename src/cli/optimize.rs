//! `relayout optimize`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, Args};
use relayout::Optimize;

use super::Console;
use super::options::{Profiles, Skips};
use super::text::{self, count, percent, row};

/// Make a binary faster
#[derive(Args)]
#[command(group(ArgGroup::new("counts").required(true).multiple(true).args(["profiles", "assume_hot"])))]
pub struct Arguments {
    binary: PathBuf,
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    profiles: Profiles,
    #[command(flatten)]
    skip: Skips,
    #[arg(long)]
    save_profile: Option<PathBuf>,
    #[arg(long)]
    keep_addresses: bool,
    #[arg(long)]
    assume_hot: bool,
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments, console: &Console) -> Result<ExitCode> {
    let mut job = Optimize::new(arguments.binary, arguments.output);
    (job.profiles, job.profiled) = (arguments.profiles.inputs(), arguments.profiles.profiled);
    job.skip = arguments.skip.patterns.into();
    job.save_profile = arguments.save_profile;
    job.assume_hot = arguments.assume_hot;
    job.settings.moves_addresses = !arguments.keep_addresses;
    let summary = job.run(&console.monitor)?;
    summary.matching.warnings.iter().for_each(|warning| console.warn(warning));
    console.summarize(&summary, arguments.json, |out| {
        row(out, "functions moved", count(summary.functions_moved))?;
        row(out, "executed code moved", percent(summary.executed_share_moved))?;
        text::matched(out, summary.profile_share_matched, &summary.matching)?;
        text::reasons(out, &summary.pinned_by_reason)
    })?;
    Ok(ExitCode::SUCCESS)
}
