//! The comparison as one page that needs nothing else.
//!
//! The verdict and the figures are plain HTML, and show at once. The rest can be a hundred thousand functions, so it
//! is compressed JSON that the page's script unpacks, and each function's disassembly is unpacked only when asked for.
//! Names from the binaries reach the markup only through [`escape`], and the script only sets them as text.

mod data;

use serde_json::json;

use super::report::{BuildSummary, CompareSummary, ComparedFile};
use super::summary::{Figure, FigureTable, Tone, Topic};
use crate::names;
pub use data::PageData;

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

/// `binaries` has the data of the one binary, or of each of `comparison.files` that has a comparison.
pub fn page(comparison: &CompareSummary, binaries: &[PageData]) -> String {
    let (headline, tables) = (comparison.headline(), comparison.tables());
    let tiles = tables.iter().flat_map(|table| &table.lines).filter(|line| line.is_key);
    let timing = comparison.timing.as_ref().map(|timing| {
        json!({ "samples": timing.samples, "interval": [timing.speedup_low, timing.speedup, timing.speedup_high] })
    });
    let parts: Vec<_> = comparison.files.iter().filter_map(|file| Some((file, file.comparison.as_ref()?))).collect();
    let title_of = |(file, _): &(&ComparedFile, _)| {
        format!("<h2 class=\"binary\" hidden><code>{}</code></h2>", escape(&file.path))
    };
    let figures_of =
        |(_, own): &(_, &CompareSummary)| format!("<div class=\"pair binary\" hidden>{}</div>", columns(&own.tables()));
    let (totals, figures) = match binaries.len() == parts.len() {
        true => (format!("<div class=\"pair\">{}</div>", columns(&tables)), join(&parts, figures_of)),
        false => (String::new(), format!("<div class=\"pair\">{}</div>", columns(&tables))),
    };
    format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        tone = class(headline.tone),
        title = escape(&headline.title),
        details = join(&headline.details, |text| format!("<p>{}</p>", escape(text))),
        commands = join(comparison.commands(), |(label, words)| format!(
            "<p class=\"command\">{label}: <code>{}</code></p>",
            escape(words)
        )),
        warnings = join(&comparison.warnings, |text| format!("<p class=\"warning\">Warning: {}</p>", escape(text))),
        before = build_name(&comparison.before),
        after = build_name(&comparison.after),
        tiles = join(tiles, tile),
        files = files(comparison),
        totals = totals,
        titles = join(&parts, title_of),
        figures = figures,
        hidden = if binaries.is_empty() { "hidden" } else { "" },
        // Numbers and base64 alone, so nothing in it can end the element.
        data = json!({ "timing": timing, "binaries": binaries }),
    )
}

fn columns(tables: &[FigureTable]) -> String {
    let among = |topics: Vec<Topic>| tables.iter().filter(move |table| topics.contains(&table.topic));
    let height = |topics: &[Topic]| among(topics.into()).map(|table| table.lines.len() + 2).sum::<usize>();
    let (mut left, mut right) = (vec![Topic::Measured, Topic::HotCode], vec![Topic::Winners, Topic::Losers]);
    for topic in [Topic::Size, Topic::Sections] {
        if height(&left) <= height(&right) { &mut left } else { &mut right }.push(topic);
    }
    join([left, right], |topics| format!("<div class=\"stack\">{}</div>", join(among(topics), table)))
}

fn files(comparison: &CompareSummary) -> String {
    if comparison.files.is_empty() {
        return String::new();
    }
    let share_heading = join(&comparison.command, |_| "<th colspan=\"2\">Share of the time".into());
    let row = |file: &ComparedFile| {
        let path = escape(&file.path);
        let name = if file.comparison.is_some() { format!("<button>{path}</button>") } else { path.clone() };
        let bar = join(file.share_of_run, |share| format!("<i style=\"width: {:.1}%\"></i>", 100.0 * share));
        let share = join(&comparison.command, |_| format!("<td class=\"bar\"><span>{bar}</span><td>{}", file.share()));
        let kind = if file.status.is_some() { "own" } else { "foreign" };
        format!("<tr class=\"{kind}\"><td title=\"{path}\">{name}<td>{}{share}", file.fate())
    };
    format!(
        "<div class=\"card scroll\"><table id=\"files\"><thead><tr><th>File<th>Change{share_heading}<tbody>{}</table></div>",
        join(&comparison.files, row)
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
