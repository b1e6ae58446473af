//! The command line: arguments in, a job run, messages out.

mod compare;
mod console;
mod inspect;
mod instrument;
mod merge;
mod optimize;
mod options;
mod signals;
mod text;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use console::Console;

const EXAMPLES: &str = "\
Examples:
  relayout optimize ./app -o app.fast -- {} --bench input.txt
  relayout compare ./app app.fast -- {} --bench input.txt

In a command, {} stands for the binary under test.";

/// Makes Linux programs and shared libraries faster by laying out their hot code anew.
#[derive(Parser)]
#[command(name = "relayout", version, after_help = EXAMPLES, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print no progress, summary or warnings
    #[arg(short, long, global = true, help_heading = "General options")]
    quiet: bool,
    /// Use this many threads [default: one for each processor]
    #[arg(long, global = true, value_name = "N", help_heading = "General options")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    Optimize(optimize::Arguments),
    Instrument(instrument::Arguments),
    Merge(merge::Arguments),
    Inspect(inspect::Arguments),
    Compare(compare::Arguments),
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    execute(arguments.quiet, arguments.threads, |console| match arguments.command {
        Command::Optimize(arguments) => optimize::run(arguments, console),
        Command::Instrument(arguments) => instrument::run(arguments, console),
        Command::Merge(arguments) => merge::run(arguments, console),
        Command::Inspect(arguments) => inspect::run(arguments, console),
        Command::Compare(arguments) => compare::run(arguments, console),
    })
}

/// Sets the process up, runs one command and reports its failure.
fn execute(quiet: bool, threads: Option<NonZeroUsize>, run: impl FnOnce(&Console) -> Result<ExitCode>) -> ExitCode {
    const MAX_THREADS: usize = 256;
    let console: &Console = Box::leak(Box::new(Console::new(quiet)));
    let set_up_and_run = || {
        signals::clean_up_on_signals(console)?;
        if let Some(threads) = threads {
            rayon::ThreadPoolBuilder::new().num_threads(threads.get().min(MAX_THREADS)).build_global()?;
        }
        run(console)
    };
    let result = set_up_and_run();
    console.clear_progress();
    result.unwrap_or_else(|error| {
        console.error(&error);
        ExitCode::FAILURE
    })
}
