//! A comparison for a terminal.

use std::fmt;

use super::report::CompareSummary;
use super::summary::{Figure, FigureTable, Tone};
use crate::names;

/// How many functions a table names.
const LISTED: usize = 5;
const LISTED_FILES: usize = 20;

/// The text with its control characters replaced. Names come from files, and must not be able to steer a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A symbol name from a summary, demangled, cut to fit a line and safe to print.
pub fn readable_name(symbol: &str) -> String {
    printable(&shortened(symbol, 72))
}

pub fn shortened(symbol: &str, longest: usize) -> String {
    let name = names::demangle(symbol);
    name.char_indices().nth(longest).map_or_else(|| name.to_string(), |(end, _)| format!("{}…", &name[..end]))
}

/// The verdict and the tables; with `{:#}`, in colour.
impl fmt::Display for CompareSummary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let has_colour = out.alternate();
        let paint = |text: &str, style: &str| match has_colour && !style.is_empty() {
            true => format!("\x1b[{style}m{text}\x1b[0m"),
            false => text.into(),
        };
        let colour = |tone| match tone {
            Tone::Good => "1;32",
            Tone::Bad => "1;31",
            Tone::Neutral => "",
        };
        let headline = self.headline();
        let [before, after] = [&self.before, &self.after].map(|side| printable(&side.path));
        writeln!(out, "{before} -> {after}: {}", paint(&headline.title, colour(headline.tone)))?;
        headline.details.iter().try_for_each(|detail| writeln!(out, "  {detail}"))?;
        self.commands().try_for_each(|(label, words)| writeln!(out, "  {label}: {}", printable(words)))?;

        if !self.files.is_empty() {
            let title = if self.command.is_some() { "Files, by share of the time" } else { "Files" };
            writeln!(out, "\n{}", paint(title, "1"))?;
            let (listed, others) = self.files.split_at(self.files.len().min(LISTED_FILES));
            let width = listed.iter().map(|file| file.share().len()).max().unwrap_or(0) + 2;
            for file in listed {
                let share = if width > 2 { format!("{:>width$}", file.share()) } else { String::new() };
                writeln!(out, "{share}  {}: {}", printable(&file.path), file.fate())?;
            }
            if !others.is_empty() {
                writeln!(out, "  and {} more", others.len())?;
            }
        }

        let mut tables = self.tables();
        for FigureTable { topic, lines } in &mut tables {
            if topic.lists_symbols() {
                lines.truncate(LISTED);
            }
            let shown = if topic.lists_symbols() { readable_name } else { printable };
            lines.iter_mut().for_each(|line| line.label = format!("  {}", shown(&line.label)));
        }
        let widest = |of: &dyn Fn(&Figure) -> &str, least: usize| {
            tables.iter().flat_map(|table| &table.lines).map(|line| of(line).chars().count()).fold(least, usize::max)
        };
        let label =
            widest(&|line| &line.label, tables.iter().map(|table| table.topic.title().len()).max().unwrap_or(0));
        let [first, second, third] = [0, 1, 2].map(|column| widest(&|line| &line.cells[column], "before".len()) + 2);
        for table in &tables {
            let title = table.topic.title();
            let heading = format!("{title:label$}{:>first$}{:>second$}{:>third$}", "before", "after", "change");
            writeln!(out, "\n{}", paint(&heading, "1"))?;
            for Figure { label: name, cells: [before, after, change], tone, .. } in &table.lines {
                let change = paint(&format!("{change:>third$}"), colour(*tone));
                writeln!(out, "{name:label$}{before:>first$}{after:>second$}{change}")?;
            }
        }
        Ok(())
    }
}
