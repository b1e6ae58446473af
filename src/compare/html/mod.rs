//! The comparison as one page that needs nothing else.
//!
//! The verdict and the figures are plain HTML, and show at once. The rest can be a hundred thousand functions, so it
//! is compressed JSON that the page's script unpacks, and each function's disassembly is unpacked only when asked for.
//! Names from the binaries reach the markup only through [`escape`], and the script only sets them as text.

mod data;

use serde_json::json;

use super::diff::{Diff, PairedFunction};
use super::report::{BuildSummary, CompareSummary};
use super::summary::{Figure, FigureTable, Tone, Topic};
use crate::names;
use data::PageData;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn class(tone: Tone) -> &'static str {
    match tone {
        Tone::Good => "good",
        Tone::Bad => "bad",
        Tone::Neutral => "neutral",
    }
}

fn join<T>(items: impl IntoIterator<Item = T>, markup: impl Fn(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

pub fn page(comparison: &CompareSummary, diff: &Diff, functions: &[PairedFunction]) -> String {
    let (headline, tables) = (comparison.headline(), comparison.tables());
    let tiles = tables.iter().flat_map(|table| &table.lines).filter(|line| line.is_key);
    let in_column = |topics: &[Topic]| join(tables.iter().filter(|table| topics.contains(&table.topic)), table);
    let timing = comparison.timing.as_ref().map(|timing| {
            json!({ "samples": timing.samples, "interval": [timing.speedup_low, timing.speedup, timing.speedup_high] })
        });
    let (mut left, mut right) =
        (vec![Topic::Measured, Topic::HotCode, Topic::Size], vec![Topic::Winners, Topic::Losers]);
    let height = |topics: &[Topic]| {
        tables.iter().filter(|table| topics.contains(&table.topic)).map(|table| table.lines.len() + 2).sum::<usize>()
    };
    if height(&left) < height(&right) { &mut left } else { &mut right }.push(Topic::Sections);
    format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        tone = class(headline.tone),
        title = escape(&headline.title),
        details = join(headline.details.iter().chain(&comparison.warnings), |text| format!("<p>{}</p>", escape(text))),
        before = build_name(&comparison.before),
        after = build_name(&comparison.after),
        tiles = join(tiles, tile),
        left = in_column(&left),
        right = in_column(&right),
        // Numbers and base64 alone, so nothing in it can end the element.
        data = json!({ "timing": timing, "data": PageData::new(diff, functions) }),
    )
}

fn build_name(side: &BuildSummary) -> String {
    let optimizer = join(side.optimizer, |name| format!(" <span class=\"tag\">{name}</span>"));
    format!("<code>{}</code>{optimizer}", escape(&side.path))
}

fn tile(Figure { label, cells: [before, after, change], tone, .. }: &Figure) -> String {
    let tone = class(*tone);
    format!("<div class=\"card tile\"><h3>{label}</h3><b class=\"{tone}\">{change}</b><p>{before} → {after}</p></div>")
}

fn table(table: &FigureTable) -> String {
    let row = |Figure { label, cells: [before, after, change], tone, .. }: &Figure| {
        let (label, tone) =
            (escape(&if table.topic.lists_symbols() { names::demangle(label) } else { label.into() }), class(*tone));
        format!("<tr><td title=\"{label}\">{label}<td>{before}<td>{after}<td class=\"{tone}\">{change}")
    };
    let kind = if table.topic.lists_symbols() { "figures symbols" } else { "figures" };
    format!(
        "<div class=\"card\"><table class=\"{kind}\"><thead><tr><th>{}<th>Before<th>After<th>Change<tbody>{}</table></div>",
        table.topic.title(),
        join(&table.lines, row)
    )
}
