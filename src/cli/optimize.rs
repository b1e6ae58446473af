//! `relayout optimize`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};
use relayout::{FileStatus, FileSummary, Optimize, OptimizeSummary, PinnedFunction, readable_name};

use super::console::Console;
use super::options::{Judging, Profiles, Serving, Skips};
use super::release::{DebugOptions, MatchGate};
use super::text::{self, HumanBytes, HumanCount, LISTED, count, percent, row};

const USAGE: &str = "\
relayout optimize [OPTIONS] <INPUT> -o <OUT> -- <COMMAND>...
       relayout optimize [OPTIONS] <INPUT> -o <OUT> -p <PROFILE>... [-- <COMMAND>...]
       relayout optimize [OPTIONS] --all <-o <OVERLAY>|--in-place> -- <COMMAND>...";

const EXAMPLES: &str = "\
Examples:
  relayout optimize ./app -o app.fast -- {} --bench input.txt
  relayout optimize libz.so.1 -o fast/libz.so.1 -- env LD_PRELOAD={} ./app
  relayout optimize ./app -o app.fast -p last-week.profile
  relayout optimize app.deb -o fast/app.deb -- {}/usr/bin/app --bench input.txt
  relayout optimize --all -o overlay -- clang++ -O2 -c typical.cpp

The command runs at least three times: on the original, in training and on the result.";

/// How many files the summary names.
const LISTED_FILES: usize = 20;

/// Make a binary or a whole application faster, by training it with a command or from profiles
#[derive(Args)]
#[command(override_usage = USAGE, after_help = EXAMPLES)]
#[command(group(ArgGroup::new("counts").required(true).multiple(true).args(["command", "profiles", "assume_hot"])))]
#[command(mut_arg("metric", |metric| metric.requires("tune")))]
pub struct OptimizeArgs {
    /// An executable, a shared library, or a tree: a folder, .whl, .deb or .tar[.gz|.xz|.zst]
    #[arg(value_name = "INPUT", required_unless_present = "all")]
    binary: Option<PathBuf>,
    /// Where to write the result; may be the input, or for an archive a folder to put it in
    #[arg(short, long, value_name = "OUT", required_unless_present = "in_place")]
    output: Option<PathBuf>,
    /// Optimize every file that the command spends time in; OUT holds the new ones under their absolute paths
    #[arg(long, conflicts_with_all = ["binary", "profiled"], requires = "command")]
    all: bool,
    /// With --all, replace the installed files
    #[arg(long, conflicts_with_all = ["binary", "output"], requires = "all")]
    in_place: bool,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    profiles: Profiles,
    #[command(flatten)]
    gate: MatchGate,
    #[command(flatten)]
    skip: Skips,
    #[command(flatten)]
    debug: DebugOptions,
    /// Keep the counts, for later builds
    #[arg(long, value_name = "FILE", conflicts_with = "assume_hot")]
    save_profile: Option<PathBuf>,
    /// Leave the slots of virtual tables and initializer arrays as they are
    #[arg(long)]
    keep_addresses: bool,
    /// Inline no calls, so that every function keeps its stack frame
    #[arg(long)]
    no_inline: bool,
    /// Ask for huge pages even if the program does not import madvise
    #[arg(long, conflicts_with = "no_huge_pages")]
    huge_pages: bool,
    /// Do not ask for huge pages for the hot code
    #[arg(long)]
    no_huge_pages: bool,
    /// Spend this long on timing the command with other settings
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "120", requires = "command")]
    tune: Option<u32>,
    #[command(flatten)]
    judging: Judging,
    /// Run the command only for training, and check nothing
    #[arg(long, requires = "command", conflicts_with_all = ["tune", "profiles", "assume_hot"])]
    no_check: bool,
    /// Lose no counts in training even with over 1,024 threads at once; slower
    #[arg(long, requires = "command")]
    atomic: bool,
    /// Move every function, without a profile; for testing
    #[arg(long, conflicts_with = "profiles")]
    assume_hot: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    /// Trains the binary, unless there are profiles, and checks the result; {} stands for the input
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: OptimizeArgs, console: &Console) -> Result<()> {
    let command = (!arguments.command.is_empty()).then(|| arguments.serving.command(arguments.command));
    let command = command.transpose()?.map(|command| arguments.judging.apply(command));
    let mut job = match (arguments.binary, arguments.output.clone(), command.clone()) {
        (None, Some(overlay), Some(command)) => Optimize::installed(command, overlay),
        (None, None, Some(command)) => Optimize::installed_in_place(command),
        (binary, output, _) => Optimize::new(binary.unwrap_or_default(), output.unwrap_or_default()),
    };
    job.input = command.as_ref().and_then(|_| redirected_input());
    (job.command, job.required_match) = (command, arguments.gate.require_match);
    (job.profiles, job.profiled) = (arguments.profiles.inputs(), arguments.profiles.profiled);
    job.skip = arguments.skip.patterns.into();
    job.save_profile = arguments.save_profile;
    job.debug_files = arguments.debug.into();
    job.assume_hot = arguments.assume_hot;
    job.settings.moves_addresses &= !arguments.keep_addresses;
    job.settings.inlines &= !arguments.no_inline;
    job.settings.uses_huge_pages &= !arguments.no_huge_pages;
    job.settings.allows_madvise = arguments.huge_pages;
    (job.checks, job.atomic) = (!arguments.no_check, arguments.atomic);
    job.tune = arguments.tune.map(|seconds| Duration::from_secs(seconds.into()));
    let summary = job.run(&console.monitor);
    if job.command.is_some() {
        warn_of_pipe(console);
    }
    let summary = summary?;
    warn(&summary, console);
    if arguments.json { console.print_json(&summary) } else { console.tell(|out| write(out, &job.output, &summary)) }
}

const STANDARD_INPUT: &str = "/dev/stdin";

/// Standard input, if it is a file that each run of a command can read from its start.
pub fn redirected_input() -> Option<PathBuf> {
    let is_file = Path::new(STANDARD_INPUT).metadata().is_ok_and(|input| input.is_file() && input.len() > 0);
    is_file.then(|| STANDARD_INPUT.into())
}

pub fn warn_of_pipe(console: &Console) {
    if Path::new(STANDARD_INPUT).metadata().is_ok_and(|input| input.file_type().is_fifo()) && has_input() {
        console.warn("the command got no input, since a pipe cannot be read twice; redirect a file with <");
    }
}

fn has_input() -> bool {
    let mut waiting: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &mut waiting) == 0 && waiting > 0 }
}

pub fn warn(summary: &OptimizeSummary, console: &Console) {
    console.warn_all(&summary.warnings);
    for culprit in &summary.culprits {
        let (name, skip) = (readable_name(&culprit.name), shell_words::quote(&culprit.skip));
        console.warn(&format!("the command {} when {name} moves, so it stays, as with --skip {skip}", culprit.symptom));
    }
    for option in &summary.precautions {
        console.warn(&format!("the command passes only as with {option}, so the result was made that way"));
    }
}

pub fn write(out: &mut dyn Write, output: &Path, summary: &OptimizeSummary) -> io::Result<()> {
    let checked = if summary.checked { " and checked with the command" } else { "" };
    match output.as_os_str().is_empty() {
        true => writeln!(out, "Replaced the installed files, verified{checked}")?,
        false => writeln!(out, "Wrote {}, verified{checked}", output.display())?,
    }
    if !summary.files.is_empty() {
        let optimized = summary.files.iter().filter(|file| file.status == FileStatus::Optimized).count();
        row(out, "files optimized", format!("{} of {}", count(optimized), count(summary.files.len())))?;
    }
    write_figures(out, summary)?;
    write_files(out, &summary.files)?;
    text::shares(out, "Hottest pinned functions:", hottest_pinned(summary))?;
    text::unmatched(out, &summary.matching)
}

/// Those of an application come with their file, since many have only an address.
fn hottest_pinned(summary: &OptimizeSummary) -> impl Iterator<Item = (f64, String)> {
    summary.pinned.iter().take(LISTED).map(|pinned| {
        let is_it = |own: &PinnedFunction| (own.address, &own.name) == (pinned.address, &pinned.name);
        let file = summary.files.iter().find(|file| file.summary.pinned.iter().any(is_it));
        let place = file.and_then(|file| file.path.rsplit('/').next()).map(|name| format!(" in {name}"));
        let place = text::printable(&place.unwrap_or_default());
        (pinned.share, format!("{}{place}: {}", readable_name(&pinned.name), pinned.reason))
    })
}

fn write_files(out: &mut dyn Write, files: &[FileSummary]) -> io::Result<()> {
    let mut ranked: Vec<_> = files.iter().filter(|file| file.status != FileStatus::Unused).collect();
    // Nobody has asked for an installed file in which no time was found.
    ranked
        .retain(|file| file.status == FileStatus::Optimized || file.share_of_run > 0.0 || !file.path.starts_with('/'));
    ranked.sort_by(|one, other| other.share_of_run.total_cmp(&one.share_of_run));
    let lines = ranked.iter().take(LISTED_FILES).map(|file| {
        let outcome = match &file.reason {
            Some(reason) => format!("refused: {reason}"),
            None => format!("{} of its executed code moved", percent(file.summary.executed_share_moved)),
        };
        (file.share_of_run, text::printable(&format!("{}: {outcome}", file.path)))
    });
    text::shares(out, "Files, by their share of the run:", lines)?;
    match ranked.len().saturating_sub(LISTED_FILES) {
        0 => Ok(()),
        more => writeln!(out, "  and {} more, which --json lists", count(more)),
    }
}

fn write_figures(out: &mut dyn Write, summary: &OptimizeSummary) -> io::Result<()> {
    row(out, "functions moved", format!("{} of {}", count(summary.functions_moved), count(summary.functions)))?;
    if summary.functions_moved > 0 {
        row(out, "code understood", percent(summary.code_share_understood))?;
        let share = percent(summary.executed_share_moved);
        row(out, "executed code moved", format!("{share}, into {}", HumanBytes(summary.hot_bytes)))?;
        let (before, after) = (summary.taken_branches_before, summary.taken_branches_after);
        let change = 100.0 * (after as f64 - before as f64) / before.max(1) as f64;
        row(out, "taken branches", format!("{} -> {} ({change:+.1}%)", HumanCount(before), HumanCount(after)))?;
        if summary.calls_inlined > 0 {
            row(out, "calls inlined", HumanCount(summary.calls_inlined))?;
        }
        text::matched(out, summary.profile_share_matched, &summary.matching)?;
    }
    row(
        out,
        "file size",
        format!("{} -> {}", HumanBytes(summary.file_size_before), HumanBytes(summary.file_size_after)),
    )?;
    if let [first, others @ ..] = &summary.debug_files[..] {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", count(others.len())) };
        row(out, "debug information", format!("{first}{others}"))?;
    }
    let Some(tuning) = &summary.tuning else { return Ok(()) };
    let outcome = match &tuning.winner {
        Some(winner) => format!("{winner} is {} faster than the defaults", percent(tuning.speedup - 1.0)),
        None => "none beat the defaults".into(),
    };
    row(out, "variants tried", format!("{}; {outcome}", tuning.variants_tried))
}
