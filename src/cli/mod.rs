//! The command line: arguments in, a job run, messages out.

mod bolt;
mod compare;
mod console;
mod inspect;
mod instrument;
mod link;
mod manual;
mod memory;
mod merge;
mod optimize;
mod options;
mod shims;
mod signals;
mod text;
mod verify;

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use bolt::Tool;
use console::Console;
pub use memory::Allocator;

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
    Verify(verify::Arguments),
    Link(link::Arguments),
    Shims(shims::Arguments),
    Completions(manual::Completions),
    Man(manual::Page),
}

pub fn main() -> ExitCode {
    // Through a shim, the name says which tool is wanted. It may have a target before it and a version after it.
    let mut words = env::args_os();
    let path = PathBuf::from(words.next().unwrap_or_default());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(tool) = Tool::ALL.into_iter().find(|tool| name.contains(tool.name())) {
        return bolt::main(tool, words.collect());
    }
    if name.ends_with(link::CC_NAME) {
        return execute(false, None, |console| link::run_as_cc(words.collect(), console));
    }
    let arguments = Arguments::parse();
    execute(arguments.quiet, arguments.threads, |console| match arguments.command {
        Command::Optimize(arguments) => optimize::run(arguments, console),
        Command::Instrument(arguments) => instrument::run(arguments, console),
        Command::Merge(arguments) => merge::run(arguments, console),
        Command::Inspect(arguments) => inspect::run(arguments, console),
        Command::Compare(arguments) => compare::run(arguments, console),
        Command::Verify(arguments) => verify::run(arguments, console),
        Command::Link(arguments) => link::run(arguments, console),
        Command::Shims(arguments) => shims::run(arguments, console),
        Command::Completions(arguments) => manual::completions(arguments, Arguments::command(), console),
        Command::Man(_) => manual::page(Arguments::command(), console),
    })
}

/// Sets the process up, runs one command and reports its failure.
fn execute(quiet: bool, threads: Option<NonZeroUsize>, run: impl FnOnce(&Console) -> Result<ExitCode>) -> ExitCode {
    const MAX_THREADS: usize = 256;
    let console: &Console = Box::leak(Box::new(Console::new(quiet)));
    let set_up_and_run = || {
        memory::clean_up_when_exhausted(console);
        signals::clean_up_on_signals(console).context("cannot start a thread")?;
        let threads = threads.map_or(0, |threads| threads.get().min(MAX_THREADS));
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().context("cannot start a thread")?;
        run(console)
    };
    let result = set_up_and_run();
    console.clear_progress();
    result.unwrap_or_else(|error| {
        console.error(&error);
        ExitCode::FAILURE
    })
}
