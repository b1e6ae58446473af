//! `relayout verify`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use relayout::Verify;

use super::Console;
use super::text::{HumanCount, row};

const EXAMPLES: &str = "\
Examples:
  relayout verify ./app app.fast
  strip app.fast && relayout verify ./app app.fast";

/// Prove that an optimized binary behaves like its original
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The original
    before: PathBuf,
    /// What `relayout optimize` made of it, stripped or not
    after: PathBuf,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments, console: &Console) -> Result<ExitCode> {
    let job = Verify::new(arguments.before, arguments.after);
    let report = job.run(&console.monitor)?;
    console.summarize(&report, arguments.json, |out| {
        writeln!(out, "Verified {} against {}", job.after.display(), job.before.display())?;
        let proven = [
            ("functions", report.functions),
            ("instructions", report.instructions),
            ("redirects", report.jumps + report.operands + report.table_entries + report.pointers),
            ("unwind rows", report.unwind_rows),
            ("landing pads", report.landing_pads),
        ];
        proven.into_iter().try_for_each(|(what, number)| row(out, what, HumanCount(number)))
    })?;
    Ok(ExitCode::SUCCESS)
}
