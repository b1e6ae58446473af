//! `relayout verify`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use relayout::Verify;

use super::console::Console;
use super::text::{HumanCount, row};

const EXAMPLES: &str = "\
Examples:
  relayout verify ./app app.fast
  strip app.fast && relayout verify ./app app.fast
  relayout verify app.deb fast/app.deb";

/// Prove that an optimized binary behaves like its original
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct VerifyArgs {
    /// The original: a binary, or a tree
    before: PathBuf,
    /// What `relayout optimize` made of it, stripped or not
    after: PathBuf,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: VerifyArgs, console: &Console) -> Result<()> {
    let job = Verify::new(arguments.before, arguments.after);
    let report = job.run(&console.monitor)?;
    if arguments.json {
        return console.print_json(&report);
    }
    console.tell(|out| {
        writeln!(out, "Verified {} against {}", job.after.display(), job.before.display())?;
        let proven = [
            ("functions", report.functions),
            ("instructions", report.instructions),
            ("redirects", report.jumps + report.operands + report.table_entries + report.pointers),
            ("unwind rows", report.unwind_rows),
            ("landing pads", report.landing_pads),
        ];
        proven.into_iter().try_for_each(|(what, number)| row(out, what, HumanCount(number)))
    })
}
