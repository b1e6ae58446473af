//! Numbers, names and the parts that several summaries share, as text for people.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

pub use indicatif::{HumanBytes, HumanCount};
pub use relayout::printable;
use relayout::{MatchReport, readable_name};

/// How many functions a list names.
pub const LISTED: usize = 5;

pub fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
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

pub fn matched(out: &mut dyn Write, share: f64, report: &MatchReport) -> io::Result<()> {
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

pub fn unmatched(out: &mut dyn Write, report: &MatchReport) -> io::Result<()> {
    let functions = report.hottest_unmatched.iter().map(|function| (function.share, readable_name(&function.name)));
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
