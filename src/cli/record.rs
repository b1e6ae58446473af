//! `relayout record`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use relayout::{Record, RecordSummary, RecordTarget};

use super::console::Console;
use super::options::Serving;
use super::signals;
use super::text::{HumanCount, LISTED, row, shares};

const EXAMPLES: &str = "\
Examples:
  relayout record -o app.profile -- ./app --bench input.txt
  relayout record -o server.profile --pid 4711 --seconds 60
  relayout optimize server -o server.fast -p server.profile

Ctrl-C ends the recording early and writes the profile.";

/// Take a profile of unchanged programs, their children and their libraries
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct RecordArgs {
    /// Where to write the profile
    #[arg(short, long, value_name = "PROFILE")]
    output: PathBuf,
    /// Record this running process, and those below it
    #[arg(long, required_unless_present = "command", conflicts_with = "command")]
    pid: Option<u32>,
    /// Record for at most this long [default: until the process ends]
    #[arg(long, value_name = "N", value_parser = seconds)]
    seconds: Option<Duration>,
    /// By how much the program may be slowed down; what is traced is in proportion
    #[arg(long, value_name = "PERCENT", default_value_t = Record::DEFAULT_SLOWDOWN)]
    slowdown: f64,
    #[command(flatten)]
    serving: Serving,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    /// The command to record, or the load of the server
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "it must be above 0");
    Ok(duration)
}

pub fn run(arguments: RecordArgs, console: &Console) -> Result<ExitCode> {
    let target = match arguments.pid {
        Some(id) => RecordTarget::Process(id),
        None => RecordTarget::Command(arguments.serving.command(arguments.command)?),
    };
    let mut job = Record::new(target, arguments.output);
    (job.duration, job.slowdown) = (arguments.seconds, arguments.slowdown);
    // A server of our own has to be stopped, as in any other job.
    if !job.has_server() {
        signals::stop_first(job.stop.clone());
    }
    let summary = job.run(&console.monitor)?;
    console.warn_all(&summary.warnings);
    if arguments.json {
        console.print_json(&summary)?;
    } else {
        // Standard output is the command's.
        console.tell(|_| describe(&mut io::stderr(), &job, &summary))?;
    }
    Ok(ExitCode::from(summary.exit_status.unwrap_or(0) as u8))
}

fn describe(out: &mut dyn Write, job: &Record, summary: &RecordSummary) -> io::Result<()> {
    writeln!(out, "Wrote {}", job.output.display())?;
    row(out, "samples", format!("{} in {:.1} s", HumanCount(summary.samples), summary.seconds))?;
    row(out, "instructions traced", HumanCount(summary.instructions))?;
    let files =
        summary.files.iter().map(|file| (file.share_of_run, file.path.to_string_lossy().escape_debug().to_string()));
    shares(out, "Busiest files:", files.take(LISTED))?;
    if summary.has_branch_stacks {
        writeln!(
            out,
            "This processor has branch stacks: what `perf record -j any,u` writes is read as a profile too."
        )?;
    }
    Ok(())
}
