//! `relayout instrument`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use relayout::Instrument;

use super::console::Console;
use super::options::Skips;
use super::text::{HumanCount, count, row};

const EXAMPLES: &str = "\
Examples:
  relayout instrument ./app -o app.counting --profile app.profile
  ./app.counting --bench input.txt
  relayout optimize ./app -o app.fast -p app.profile";

/// Make a copy of a binary that counts what it runs
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct InstrumentArgs {
    /// An executable, a shared library, or a tree: a folder, .whl, .deb or .tar[.gz|.xz|.zst]
    #[arg(value_name = "INPUT")]
    binary: PathBuf,
    /// Where to write the copy
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The file that every run of the copy adds its counts to
    #[arg(short, long, value_name = "FILE")]
    profile: PathBuf,
    /// Lose no counts even when threads outnumber the slots and share counters; slower
    #[arg(long)]
    atomic: bool,
    #[command(flatten)]
    skip: Skips,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: InstrumentArgs, console: &Console) -> Result<()> {
    let mut job = Instrument::new(arguments.binary, arguments.output, arguments.profile);
    job.atomic = arguments.atomic;
    job.skip = arguments.skip.patterns.into();
    let summary = job.run(&console.monitor)?;
    console.warn_all(&summary.warnings);
    if arguments.json {
        return console.print_json(&summary);
    }
    console.tell(|out| {
        writeln!(out, "Wrote {}; every run adds to {}", job.output.display(), job.profile.display())?;
        if !summary.files.is_empty() {
            let counting = summary.files.iter().filter(|file| file.refused.is_none()).count();
            row(out, "files that count", format!("{} of {}", count(counting), count(summary.files.len())))?;
        }
        let functions = format!("{} of {}", count(summary.functions_instrumented), count(summary.functions));
        row(out, "functions counted", functions)?;
        row(out, "counters", HumanCount(summary.counters))
    })
}
