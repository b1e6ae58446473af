//! `relayout compare`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use relayout::{Clock, Compare, Timing, TimingPlan};

use super::console::{Console, has_colour};
use super::options::{Judging, Profiles, Serving};

const USAGE: &str = "\
relayout compare [OPTIONS] <BEFORE> <AFTER> [-- <COMMAND>...]
       relayout compare [OPTIONS] --overlay <OVERLAY> [-- <COMMAND>...]";

const EXAMPLES: &str = "\
Examples:
  relayout compare app app.fast
  relayout compare app app.fast -p app.profile --html report.html
  relayout compare app app.fast --min-speedup 1.02 -- {} --bench input.txt
  relayout compare app.deb fast.deb -- {}/usr/bin/app --bench input.txt
  relayout compare --overlay overlay -- clang -c input.c
  relayout compare httpd httpd.fast --serve '{} -p 8080' --ready tcp:8080 \\
      --metric 'Requests/sec: *([0-9.]+)' -- wrk -d 2 http://127.0.0.1:8080/

In the command, {} stands for each build in turn, or for the root of a tree. It runs at least 20 times.";

/// Show what differs between two builds, and measure whether the second is faster
#[derive(Args)]
#[command(override_usage = USAGE, after_help = EXAMPLES)]
pub struct CompareArgs {
    /// The build to measure against: a binary, folder, package or archive
    #[arg(required_unless_present = "overlay")]
    before: Option<PathBuf>,
    /// The build to judge: optimized by relayout or BOLT, or from another commit
    #[arg(required_unless_present = "overlay")]
    after: Option<PathBuf>,
    /// Compare the installed files with those of this overlay; the command needs no {}
    #[arg(long, conflicts_with_all = ["before", "after", "profiled"])]
    overlay: Option<PathBuf>,
    #[command(flatten)]
    profiles: Profiles,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Fail unless the whole confidence interval reaches this, such as 1.02, and the builds behave alike
    #[arg(long, value_name = "RATIO", requires = "command", value_parser = positive)]
    min_speedup: Option<f64>,
    /// The longest to go on timing; all but doubtful results take at most a third of it
    #[arg(long, value_name = "SECONDS", requires = "command", value_parser = duration, default_value = "180")]
    budget: Duration,
    /// Judge by elapsed time on all cores, not by CPU time
    #[arg(long, requires = "command", conflicts_with = "metric")]
    wall: bool,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    judging: Judging,
    /// The command to time
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn positive(text: &str) -> Result<f64> {
    let number: f64 = text.parse()?;
    ensure!(number > 0.0 && number.is_finite(), "it must be above 0");
    Ok(number)
}

fn duration(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn run(arguments: CompareArgs, console: &Console) -> Result<ExitCode> {
    let mut job = match &arguments.overlay {
        Some(overlay) => Compare::overlay(overlay),
        None => Compare::new(arguments.before.unwrap_or_default(), arguments.after.unwrap_or_default()),
    };
    let template = |words| {
        let command = arguments.judging.apply(arguments.serving.command(words)?);
        if job.is_for_application() { Ok(command) } else { command.ensure_placeholder().map(|()| command) }
    };
    let command = (!arguments.command.is_empty()).then(|| template(arguments.command)).transpose();
    let Ok(command) = command.inspect_err(|error| console.error(error)) else { return Ok(ExitCode::from(2)) };
    (job.profiles, job.profiled) = (arguments.profiles.inputs(), arguments.profiles.profiled);
    (job.command, job.html) = (command, arguments.html);
    let clock = if arguments.wall { Clock::Wall } else { Clock::Cpu };
    job.timing = TimingPlan { budget: arguments.budget, clock, threshold: arguments.min_speedup };
    let report = job.run(&console.monitor)?;
    console.warn_all(&report.warnings);
    match arguments.json {
        true => console.print_json(&report)?,
        false if has_colour(io::stdout()) => console.print(|out| write!(out, "{report:#}"))?,
        false => console.print(|out| write!(out, "{report}"))?,
    }
    if let Some((timing, least)) = report.timing.as_ref().zip(arguments.min_speedup) {
        require(timing, least)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn require(timing: &Timing, least: f64) -> Result<()> {
    ensure!(!timing.behaves_differently(), "the builds do not behave alike");
    ensure!(timing.usage[0].exit_status == 0, "the command fails");
    ensure!(
        timing.speedup_low >= least,
        "the speed-up may be as low as {:.3}; {least} is required",
        timing.speedup_low
    );
    Ok(())
}
