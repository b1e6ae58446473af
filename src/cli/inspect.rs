//! `relayout inspect`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use relayout::{FunctionInfo, Inspect, InspectRun, Inspection, readable_name};

use super::console::Console;
use super::optimize::{redirected_input, warn_of_pipe};
use super::options::{Profiles, Serving, Skips};
use super::text::{self, HumanBytes, HumanCount, LISTED, count, percent, row};

const EXAMPLES: &str = "\
Examples:
  relayout inspect ./app
  relayout inspect ./app -p app.profile
  relayout inspect ./app --json | jq '.functions[] | select(.pinned)'
  relayout inspect -- clang++ -O2 -c typical.cpp";

/// Show a binary's functions and how a profile fits, or in which files a command spends its time
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct InspectArgs {
    /// An executable or a shared library
    #[arg(required_unless_present = "command")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    profiles: Profiles,
    #[command(flatten)]
    skip: Skips,
    #[command(flatten)]
    serving: Serving,
    /// Print every function or file, as JSON
    #[arg(long)]
    json: bool,
    /// Runs once, with all its children sampled
    #[arg(last = true, conflicts_with_all = ["binary", "profiles", "patterns"])]
    command: Vec<OsString>,
}

pub fn run(arguments: InspectArgs, console: &Console) -> Result<()> {
    let Some(binary) = arguments.binary else { return run_command(arguments, console) };
    let mut job = Inspect::new(binary);
    (job.profiles, job.profiled) = (arguments.profiles.inputs(), arguments.profiles.profiled);
    job.skip = arguments.skip.patterns.into();
    let inspection = ManuallyDrop::new(job.run(&console.monitor)?);
    inspection.matching.iter().flat_map(|report| &report.warnings).for_each(|warning| console.warn(warning));
    if arguments.json {
        return console.print_json(&*inspection);
    }
    console.print(|out| {
        writeln!(out, "{}: {}", job.binary.display(), HumanBytes(inspection.file_size))?;
        write_totals(out, &inspection)?;
        write_lists(out, &inspection)
    })
}

fn run_command(arguments: InspectArgs, console: &Console) -> Result<()> {
    let mut job = InspectRun::new(arguments.serving.command(arguments.command)?);
    job.input = redirected_input();
    let found = job.run(&console.monitor);
    warn_of_pipe(console);
    let found = found?;
    console.warn_all(&found.warnings);
    if arguments.json {
        return console.print_json(&found);
    }
    let others = [(found.share_in_kernel, "the kernel"), (found.share_outside_files, "code that is in no file")];
    let files = found.files.iter().map(|file| (file.share_of_run, &*file.path));
    let mut places: Vec<_> = files.chain(others).filter(|&(share, _)| share > 0.0 || found.samples == 0).collect();
    places.sort_by(|one, other| other.0.total_cmp(&one.0));
    console.print(|out| {
        let (samples, files) = (HumanCount(found.samples), count(found.files.len()));
        writeln!(out, "{:.2} s of CPU time, {samples} samples, {files} files loaded", found.cpu_seconds)?;
        text::shares(out, "Where the time goes:", places.iter().map(|&(share, name)| (share, text::printable(name))))
    })
}

fn write_totals(out: &mut dyn Write, inspection: &Inspection) -> io::Result<()> {
    let functions = &inspection.functions;
    let total = |of: fn(&FunctionInfo) -> usize| count(functions.iter().map(of).sum());
    if let Some(reason) = &inspection.refused {
        row(out, "cannot be rewritten", reason)?;
    }
    let (nameless, aliases) = (total(|f| f.name.starts_with("0x").into()), total(|f| f.aliases.len()));
    row(out, "functions", format!("{} ({nameless} without a name, {aliases} aliases)", count(functions.len())))?;
    row(out, "code understood", percent(inspection.code_share_understood))?;
    let code = functions.iter().map(size).sum::<u64>();
    let movable = functions.iter().filter(|function| function.pinned.is_none()).map(size).sum::<u64>();
    let (number, share) = (total(|f| f.pinned.is_none().into()), percent(movable as f64 / code.max(1) as f64));
    row(out, "can move", format!("{number}, with {share} of {} of code", HumanBytes(code)))?;
    row(out, "blocks", total(|function| function.blocks))?;
    row(out, "jump tables", total(|function| function.jump_tables))?;
    let mut rules = BTreeMap::<_, usize>::new();
    functions.iter().flat_map(|f| &f.fragments).for_each(|fragment| *rules.entry(&fragment.rule).or_default() += 1);
    let rules: Vec<_> = rules.iter().map(|(rule, number)| format!("{rule} {}", count(*number))).collect();
    let rules = if rules.is_empty() { String::new() } else { format!(" (parent by rule: {})", rules.join(", ")) };
    row(out, "fragments", format!("{}{rules}", total(|function| function.fragments.len())))?;
    if let Some((share, report)) = inspection.profile_share_matched.zip(inspection.matching.as_ref()) {
        row(out, "functions that ran", total(|function| (function.executed_instructions > Some(0)).into()))?;
        text::matched(out, share, report)?;
    }
    Ok(())
}

fn size(function: &FunctionInfo) -> u64 {
    function.size + function.fragments.iter().map(|fragment| fragment.size).sum::<u64>()
}

/// Functions rank by the instructions that they executed, or without a profile by their size.
fn write_lists(out: &mut dyn Write, inspection: &Inspection) -> io::Result<()> {
    let weight = |function: &FunctionInfo| function.executed_instructions.unwrap_or_else(|| size(function));
    let mut ranked: Vec<_> = inspection.functions.iter().filter(|function| weight(function) > 0).collect();
    ranked.sort_by_cached_key(|function| std::cmp::Reverse(weight(function)));
    let total: f64 = ranked.iter().map(|function| weight(function) as f64).sum();
    let line = |function: &FunctionInfo, note: &str| {
        (weight(function) as f64 / total, format!("{}: {note}", readable_name(&function.name)))
    };
    let pinned = ranked.iter().filter_map(|function| Some(line(function, function.pinned.as_ref()?))).take(LISTED);
    text::reasons(out, &inspection.pinned_by_reason)?;
    let Some(report) = &inspection.matching else { return text::shares(out, "Largest pinned functions:", pinned) };
    let hottest = ranked.iter().map(|f| line(f, &format!("{} entries", HumanCount(f.entries.unwrap_or(0)))));
    text::shares(out, "Hottest functions:", hottest.take(2 * LISTED))?;
    text::shares(out, "Hottest pinned functions:", pinned)?;
    text::unmatched(out, report)
}
