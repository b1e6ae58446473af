//! Numbers, names and the parts that several summaries share, as text for people.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

pub use indicatif::{HumanBytes as Bytes, HumanCount};
use relayout::{matching, names};

/// How many functions a list names.
pub const LISTED: usize = 5;

pub fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Names come from files, and must not be able to steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\t', "\u{fffd}")
}

/// A symbol name, demangled and cut to fit a line.
pub fn function_name(symbol: &str) -> String {
    const LONGEST: usize = 72;
    let name = printable(&names::demangle(symbol));
    name.char_indices().nth(LONGEST).map_or(name.clone(), |(end, _)| format!("{}…", &name[..end]))
}

pub fn row(out: &mut dyn Write, label: &str, value: impl Display) -> io::Result<()> {
    writeln!(out, "  {label:<21}{value}")
}

pub fn reasons(out: &mut dyn Write, by_reason: &BTreeMap<String, usize>) -> io::Result<()> {
    let mut sorted: Vec<_> = by_reason.iter().collect();
    sorted.sort_by_key(|&(_, number)| std::cmp::Reverse(number));
    if !sorted.is_empty() {
        writeln!(out, "Pinned functions, by reason:")?;
    }
    sorted.iter().try_for_each(|(reason, number)| writeln!(out, "  {:>7}  {reason}", count(**number).to_string()))
}

pub fn matched(out: &mut dyn Write, share: f64, report: &matching::Report) -> io::Result<()> {
    let stages: Vec<_> =
        report.stages.iter().map(|found| format!("{} {}", found.stage, percent(found.share))).collect();
    let stages = if stages.is_empty() { String::new() } else { format!(" ({})", stages.join(", ")) };
    row(out, "profile matched", percent(share) + &stages)?;
    if report.functions_changed > 0 {
        let (functions, share) = (count(report.functions_changed), percent(report.share_changed));
        row(out, "functions changed", format!("{functions}, with {share} of the profile"))?;
    }
    Ok(())
}

pub fn unmatched(out: &mut dyn Write, report: &matching::Report) -> io::Result<()> {
    let functions = report.hottest_unmatched.iter().map(|function| (function.share, function_name(&function.name)));
    shares(out, "Hottest functions of the profile that were not found:", functions.take(LISTED))
}

/// A list under a heading, or nothing if it is empty.
pub fn shares(out: &mut dyn Write, heading: &str, items: impl Iterator<Item = (f64, String)>) -> io::Result<()> {
    for (number, (share, text)) in items.enumerate() {
        if number == 0 {
            writeln!(out, "{heading}")?;
        }
        writeln!(out, "  {:>7}  {text}", percent(share))?;
    }
    Ok(())
}
