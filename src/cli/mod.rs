//! The command line: arguments in, a job run, messages out.

mod bolt;
mod cargo;
mod compare;
mod console;
mod inspect;
mod instrument;
mod link;
mod locate;
mod manual;
mod memory;
mod merge;
mod optimize;
mod options;
mod record;
mod release;
mod run;
mod shims;
mod signals;
mod text;
mod verify;

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use relayout::{Bolt, BoltTool};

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
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    general: General,
}

#[derive(Args, Default)]
struct General {
    /// Print no progress, summary or warnings
    #[arg(short, long, global = true, help_heading = "General options")]
    quiet: bool,
    /// Use this many threads [default: one for each processor]
    #[arg(long, global = true, value_name = "N", help_heading = "General options")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    Optimize(optimize::OptimizeArgs),
    Instrument(instrument::InstrumentArgs),
    Run(run::RunArgs),
    Record(record::RecordArgs),
    Merge(merge::MergeArgs),
    Inspect(inspect::InspectArgs),
    Compare(compare::CompareArgs),
    Verify(verify::VerifyArgs),
    Link(link::LinkArgs),
    Cargo(cargo::CargoArgs),
    Locate(locate::LocateArgs),
    Shims(shims::ShimsArgs),
    Completions(manual::Completions),
    Man(manual::ManPage),
}

pub fn main() -> ExitCode {
    // Through a shim, the name says which tool is wanted.
    let mut words = env::args_os();
    let path = PathBuf::from(words.next().unwrap_or_default());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(tool) = BoltTool::ALL.into_iter().find(|tool| name.contains(tool.name())) {
        let job = Bolt::new(tool, words.collect());
        let threads = job.as_ref().ok().and_then(Bolt::threads);
        return execute(General { threads, ..General::default() }, |console| bolt::run(&job?, console));
    }
    if name.ends_with(link::CC_NAME) {
        return execute(General::default(), |console| link::run_as_cc(words.collect(), console));
    }
    let arguments = if name == cargo::CARGO_NAME {
        CommandLine::parse_from(cargo::command_line(words))
    } else {
        CommandLine::parse()
    };
    match arguments.command {
        Command::Run(arguments) => run::run(arguments),
        command => execute(arguments.general, |console| dispatch(command, console)),
    }
}

fn dispatch(command: Command, console: &Console) -> Result<ExitCode> {
    match command {
        Command::Compare(arguments) => return compare::run(arguments, console),
        Command::Record(arguments) => return record::run(arguments, console),
        Command::Link(arguments) => return link::run(arguments, console),
        Command::Run(_) => unreachable!("it has to start before any thread does"),
        Command::Optimize(arguments) => optimize::run(arguments, console)?,
        Command::Instrument(arguments) => instrument::run(arguments, console)?,
        Command::Merge(arguments) => merge::run(arguments, console)?,
        Command::Inspect(arguments) => inspect::run(arguments, console)?,
        Command::Verify(arguments) => verify::run(arguments, console)?,
        Command::Cargo(arguments) => cargo::run(arguments, console)?,
        Command::Locate(arguments) => locate::run(arguments, console)?,
        Command::Shims(arguments) => shims::run(arguments, console)?,
        Command::Completions(arguments) => manual::completions(arguments, CommandLine::command(), console)?,
        Command::Man(_) => console.print(|out| manual::write_page(CommandLine::command(), out))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Sets the process up, runs one command and reports its failure.
fn execute(General { quiet, threads }: General, run: impl FnOnce(&Console) -> Result<ExitCode>) -> ExitCode {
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
