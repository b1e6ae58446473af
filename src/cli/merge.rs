//! `relayout merge`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use relayout::{Format, Input, Merge};

use super::console::Console;

const EXAMPLES: &str = "\
Examples:
  relayout merge profiles/ -o app.profile
  relayout merge tests.profile --weighted 10,production.profile -o app.profile
  relayout merge perf.data --binary ./app --format fdata -o app.fdata";

/// Sum profiles of any format into one, or convert one
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct MergeArgs {
    /// Profiles, or folders of them
    #[arg(value_name = "PROFILE", required_unless_present = "weighted")]
    profiles: Vec<PathBuf>,
    /// A profile or folder that counts WEIGHT times; may be repeated
    #[arg(long, value_name = "WEIGHT,PROFILE", value_parser = parse_weighted)]
    weighted: Vec<Input>,
    /// Where to write the sum; may be one of the inputs
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The format to write
    #[arg(long, value_enum, default_value_t = Format::Native)]
    format: Format,
    /// Put the counts onto this binary, which lets any format become any other
    #[arg(long)]
    binary: Option<PathBuf>,
    /// The build that the profiles were taken on, for formats that hold no hashes
    #[arg(long, value_name = "OLD_BINARY", requires = "binary")]
    profiled: Option<PathBuf>,
}

fn parse_weighted(text: &str) -> Result<Input> {
    let (weight, path) = text.split_once(',').context("there is no comma after the weight")?;
    Ok(Input { path: path.into(), weight: weight.parse::<std::num::NonZeroU64>()?.get() })
}

pub fn run(arguments: MergeArgs, console: &Console) -> Result<()> {
    let inputs = arguments.profiles.into_iter().map(Input::new).chain(arguments.weighted).collect();
    let mut job = Merge::new(inputs, arguments.output);
    (job.binary, job.profiled, job.format) = (arguments.binary, arguments.profiled, arguments.format);
    console.warn_all(&job.run_with_warnings(&console.monitor)?);
    Ok(())
}
