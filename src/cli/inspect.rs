//! `relayout inspect`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use relayout::{FunctionInfo, Inspect, Inspection, readable_name};

use super::console::Console;
use super::options::{Profiles, Skips};
use super::text::{self, HumanBytes, HumanCount, LISTED, count, percent, row};

const EXAMPLES: &str = "\
Examples:
  relayout inspect ./app
  relayout inspect ./app -p app.profile
  relayout inspect ./app --json | jq '.functions[] | select(.pinned)'";

/// Show a binary's functions, which of them can move, and how a profile fits
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct InspectArgs {
    /// An executable or a shared library
    binary: PathBuf,
    #[command(flatten)]
    profiles: Profiles,
    #[command(flatten)]
    skip: Skips,
    /// Print every function, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: InspectArgs, console: &Console) -> Result<()> {
    let mut job = Inspect::new(arguments.binary);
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

fn write_totals(out: &mut dyn Write, inspection: &Inspection) -> io::Result<()> {
    let functions = &inspection.functions;
    let total = |of: fn(&FunctionInfo) -> usize| count(functions.iter().map(of).sum());
    if let Some(reason) = &inspection.refused {
        row(out, "cannot be rewritten", reason)?;
    }
    let (nameless, aliases) = (total(|f| f.name.starts_with("0x").into()), total(|f| f.aliases.len()));
    row(out, "functions", format!("{} ({nameless} without a name, {aliases} aliases)", count(functions.len())))?;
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
