//! `relayout compare`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use relayout::compare::summary::{Line, Table, Tone};
use relayout::compare::timing::{self, Clock, Runner, Settings, Timing};
use relayout::compare::{File, Report, Request, compare};
use relayout::elf::{Elf, MappedFile};
use relayout::{CommandTemplate, Draft, Replace, Stage, profile};

use super::options::Profiles;
use super::{Console, console, text};

const EXAMPLES: &str = "\
Examples:
  relayout compare app app.fast
  relayout compare app app.fast -p app.profile --html report.html
  relayout compare app app.fast --min-speedup 1.02 -- {} --bench input.txt

In the command, {} stands for each build in turn. It runs at least 18 times.";

/// The status with which the dynamic loader gives up.
const NOT_LOADED: i32 = 127;

/// Show what differs between two builds, and measure whether the second is faster
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The build to measure against
    before: PathBuf,
    /// The build to judge: optimized by relayout or BOLT, or from another commit
    after: PathBuf,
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
    /// Judge by elapsed time on all cores: for commands that wait, or whose work a server does
    #[arg(long, requires = "command")]
    wall: bool,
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

pub fn run(arguments: Arguments, console: &Console) -> Result<ExitCode> {
    let command = (!arguments.command.is_empty()).then(|| CommandTemplate::new(&arguments.command)).transpose();
    let command = match command {
        Ok(command) => command,
        Err(error) => {
            console.error(&error);
            return Ok(ExitCode::from(2));
        }
    };
    let paths: Vec<_> = [&arguments.before, &arguments.after].into_iter().chain(&arguments.profiles.profiled).collect();
    let mapped = paths.iter().map(|path| MappedFile::open(path)).collect::<Result<Vec<_>>>()?;
    let parse = |(path, file): (&&PathBuf, _)| Elf::parse(file).with_context(|| path.display().to_string());
    let elves = paths.iter().zip(mapped.iter().map(|file| &file[..])).map(parse).collect::<Result<Vec<_>>>()?;
    let files: Vec<_> = paths.iter().zip(&elves).map(|(path, elf)| File { path, elf }).collect();
    check_paths(&arguments, &paths)?;
    let page = arguments.html.as_ref().map(|path| Draft::create(path, Replace::Name, &console.monitor)).transpose()?;

    // A child's peak memory starts from its parent's, so the runs come before anything large is read.
    let timing = command.map(|command| time(&arguments, &command, console)).transpose()?;
    console.monitor.step("comparing the code");
    let inputs = arguments.profiles.inputs();
    let profile = (!inputs.is_empty()).then(|| profile::merge(&inputs)).transpose()?;
    let (mut report, atlas) = compare(&Request {
        before: files[0],
        after: files[1],
        profile: profile.as_ref(),
        profiled: files.get(2).copied(),
        wants_atlas: page.is_some(),
    })?;
    timing.into_iter().for_each(|timing| report.add_timing(timing));

    if let Some((mut page, atlas)) = page.zip(atlas) {
        page.write(|file| Ok(file.write_all(atlas.page(&report).as_bytes())?))?;
        page.commit()?;
    }
    report.warnings.iter().for_each(|warning| console.warn(warning));
    match arguments.json {
        true => console.print_json(&report)?,
        false => console.print(|out| print(out, &report, console::has_colour(io::stdout())))?,
    }
    if let Some((timing, least)) = report.timing.as_ref().zip(arguments.min_speedup) {
        require(timing, least)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Finds the mistakes that would otherwise show only after the timing, or lose a file.
fn check_paths(arguments: &Arguments, binaries: &[&PathBuf]) -> Result<()> {
    let page = arguments.html.as_ref().and_then(|path| path.canonicalize().ok());
    for input in binaries.iter().copied().chain(&arguments.profiles.profiles) {
        input.metadata().with_context(|| format!("cannot read {}", input.display()))?;
        ensure!(page.is_none() || input.canonicalize().ok() != page, "--html would overwrite {}", input.display());
    }
    Ok(())
}

/// A program may act on its own name, so both builds run under the first one's. A second build that already has
/// that name keeps its own surroundings, with its own libraries, unless it cannot start there.
fn time(arguments: &Arguments, command: &CommandTemplate, console: &Console) -> Result<Timing> {
    let (before, after) = (arguments.before.as_path(), arguments.after.as_path());
    let clock = if arguments.wall { Clock::Wall } else { Clock::Cpu };
    let settings = Settings { budget: arguments.budget, clock, threshold: arguments.min_speedup };
    let race_beside = |home: &Path| {
        console.monitor.step("warming up");
        let stages = Stage::pair([before, home], &console.monitor)?;
        if home != after {
            stages[1].put(after)?;
        }
        let commands = stages.each_ref().map(|stage| move || command.command(stage.path()));
        let runners = [0, 1].map(|side| Runner { binary: stages[side].path(), command: &commands[side] });
        timing::race(runners, &settings, |pairs| console.monitor.step(&format!("timing: {pairs} pairs of runs")))
    };
    if before.file_name() == after.file_name() {
        let timing = race_beside(after)?;
        if timing.same_status || timing.usage[1].exit_status != NOT_LOADED {
            return Ok(timing);
        }
    }
    race_beside(before)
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

fn print(out: &mut dyn Write, report: &Report, has_colour: bool) -> io::Result<()> {
    let paint = |text: &str, style: &str| match has_colour && !style.is_empty() {
        true => format!("\x1b[{style}m{text}\x1b[0m"),
        false => text.into(),
    };
    let colour = |tone| match tone {
        Tone::Good => "1;32",
        Tone::Bad => "1;31",
        Tone::Neutral => "",
    };
    let headline = report.headline();
    let [before, after] = [&report.before, &report.after].map(|side| text::printable(&side.path));
    writeln!(out, "{before} -> {after}: {}", paint(&headline.title, colour(headline.tone)))?;
    headline.details.iter().try_for_each(|detail| writeln!(out, "  {detail}"))?;

    let mut tables = report.tables();
    for Table { topic, lines } in &mut tables {
        if topic.lists_symbols() {
            lines.truncate(text::LISTED);
        }
        let shown = if topic.lists_symbols() { text::function_name } else { text::printable };
        lines.iter_mut().for_each(|line| line.label = format!("  {}", shown(&line.label)));
    }
    let widest = |of: &dyn Fn(&Line) -> &str, least: usize| {
        tables.iter().flat_map(|table| &table.lines).map(|line| of(line).chars().count()).fold(least, usize::max)
    };
    let label = widest(&|line| &line.label, tables.iter().map(|table| table.topic.title().len()).max().unwrap_or(0));
    let [first, second, third] = [0, 1, 2].map(|column| widest(&|line| &line.cells[column], "before".len()) + 2);
    for table in &tables {
        let title = table.topic.title();
        let heading = format!("{title:label$}{:>first$}{:>second$}{:>third$}", "before", "after", "change");
        writeln!(out, "\n{}", paint(&heading, "1"))?;
        for Line { label: name, cells: [before, after, change], tone, .. } in &table.lines {
            let change = paint(&format!("{change:>third$}"), colour(*tone));
            writeln!(out, "{name:label$}{before:>first$}{after:>second$}{change}")?;
        }
    }
    Ok(())
}
