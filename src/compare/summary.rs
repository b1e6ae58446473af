//! A comparison in words and rows, which the terminal and the page both show.

use indicatif::{HumanBytes, HumanCount};

use super::report::{BuildSummary, ChangeStatus, CompareSummary, ComparedFile, Footprint, FunctionChange};
use crate::run::Usage;
use crate::run::timing::{Clock, Timing, Verdict};

/// A smaller change of a figure is shown without praise or blame.
const NOTABLE_CHANGE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Good,
    Bad,
    Neutral,
}

pub struct Headline {
    pub tone: Tone,
    pub title: String,
    /// Sentences.
    pub details: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Measured,
    HotCode,
    Size,
    Sections,
    Winners,
    Losers,
}

pub struct FigureTable {
    pub topic: Topic,
    pub lines: Vec<Figure>,
}

/// One figure of both builds, as text.
pub struct Figure {
    /// Among winners and losers, a symbol name. Untrusted, like the names of sections.
    pub label: String,
    /// Before, after and the change.
    pub cells: [String; 3],
    pub tone: Tone,
    /// Whether it is one of the few figures to show first.
    pub is_key: bool,
}

impl Topic {
    pub fn title(self) -> &'static str {
        match self {
            Self::Measured => "Measured, per run",
            Self::HotCode => "Predicted by the profile",
            Self::Size => "Size",
            Self::Sections => "Sections that differ in size",
            Self::Winners => "Most taken branches saved",
            Self::Losers => "Most taken branches added",
        }
    }

    pub fn lists_symbols(self) -> bool {
        matches!(self, Self::Winners | Self::Losers)
    }
}

fn count(value: f64) -> String {
    HumanCount(value as u64).to_string()
}

fn bytes(value: f64) -> String {
    HumanBytes(value as u64).to_string()
}

fn seconds(value: f64) -> String {
    if value < 1.0 { format!("{:.2} ms", value * 1e3) } else { format!("{value:.3} s") }
}

/// With four digits or more.
fn significant(value: f64) -> String {
    if value >= 1e3 { count(value.round()) } else { format!("{value:.*}", (3.0 - value.log10().floor()) as usize) }
}

impl Figure {
    /// For a figure of which less is better.
    fn new(label: &str, values: [Option<f64>; 2], show: fn(f64) -> String) -> Self {
        let (change, tone) = match values {
            [before, after] if before == after => ("=".into(), Tone::Neutral),
            [_, None] => ("gone".into(), Tone::Neutral),
            [None | Some(0.0), _] => ("new".into(), Tone::Neutral),
            [Some(before), Some(after)] => {
                let change = after / before - 1.0;
                let tone = if change < 0.0 { Tone::Good } else { Tone::Bad };
                (format!("{:+.1}%", 100.0 * change), if change.abs() < NOTABLE_CHANGE { Tone::Neutral } else { tone })
            }
        };
        let [before, after] = values.map(|value| value.map_or("-".into(), show));
        Self { label: label.into(), cells: [before, after, change], tone, is_key: false }
    }

    fn key(self) -> Self {
        Self { is_key: true, ..self }
    }

    fn neutral(self) -> Self {
        Self { tone: Tone::Neutral, ..self }
    }
}

impl ComparedFile {
    /// Its share of the time, if that is known.
    pub(super) fn share(&self) -> String {
        self.share_of_run.map(|share| format!("{:.1}%", 100.0 * share)).unwrap_or_default()
    }

    /// What has become of it, in a few words.
    pub(super) fn fate(&self) -> String {
        match (self.status, &self.comparison) {
            (_, Some(comparison)) => comparison.predict().title,
            (None, _) => "not compared".into(),
            (Some(ChangeStatus::Added), _) => "added".into(),
            (Some(ChangeStatus::Removed), _) => "removed".into(),
            (Some(ChangeStatus::Unchanged), _) => "unchanged".into(),
            (Some(ChangeStatus::Changed | ChangeStatus::Moved), _) => "changed".into(),
        }
    }
}

impl CompareSummary {
    /// What ran, each with its label.
    pub(super) fn commands(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let command = if self.server.is_some() { "Load" } else { "Command" };
        [("Server", &self.server), (command, &self.command)]
            .into_iter()
            .filter_map(|(label, words)| Some((label, words.as_ref()?)))
    }

    pub(super) fn headline(&self) -> Headline {
        let mut headline = self.timing.as_ref().map_or_else(|| self.predict(), |timing| self.judge(timing));
        let [added, removed, moved, changed, unchanged] =
            ChangeStatus::ALL.map(|own| HumanCount(self.functions[&own] as u64));
        headline.details.push(format!(
            "Functions: {moved} moved, {changed} changed, {added} added, {removed} removed, {unchanged} unchanged."
        ));
        let covered = self.profile_share_matched.zip(self.profile_share_compared).map(|shares| shares.0 * shares.1);
        if let Some(share) = covered.filter(|&share| share < 0.9995) {
            headline.details.push(format!("Predictions cover {:.1}% of the profile.", 100.0 * share));
        }
        headline
    }

    fn judge(&self, timing: &Timing) -> Headline {
        let (tone, speed) = match timing.verdict {
            Verdict::Faster => (Tone::Good, format!("{:.1}% faster", 100.0 * (timing.speedup - 1.0))),
            Verdict::Slower => (Tone::Bad, format!("{:.1}% slower", 100.0 * (1.0 / timing.speedup - 1.0))),
            Verdict::NoDifference => (Tone::Neutral, "no measurable difference".into()),
        };
        let [before, after] = timing.usage.map(|usage| usage.exit_status);
        let (tone, title) = match timing {
            Timing { same_status: false, .. } => (Tone::Bad, "the exit status differs".into()),
            _ if timing.behaves_differently() => (Tone::Bad, "the output differs".into()),
            _ if before != 0 => (Tone::Bad, format!("{speed}, but the command fails")),
            _ => (tone, speed),
        };
        let clock = match timing.clock {
            Clock::Cpu if timing.is_of_server => "the server's CPU time",
            Clock::Cpu => "CPU time",
            Clock::Wall => "wall time",
            Clock::Metric => "by the metric",
        };
        let mut details = vec![format!(
            "Speed-up {:.3}, with {:.0}% confidence between {:.3} and {:.3} ({clock}, {} pairs of runs).",
            timing.speedup,
            100.0 * timing.confidence,
            timing.speedup_low,
            timing.speedup_high,
            timing.pairs
        )];
        details.push(match timing {
            Timing { same_status: false, .. } if before == after => "The exit status varies from run to run.".into(),
            Timing { same_status: false, .. } => format!("The exit status is {before} before and {after} after."),
            Timing { repeatable_output: false, .. } => {
                "The exit status agrees. The output varies from run to run, so it cannot be compared.".into()
            }
            Timing { same_output: false, .. } => "The exit status agrees, but the standard output does not.".into(),
            Timing { same_stderr: false, .. } => {
                "Standard output and exit status agree; standard error does not.".into()
            }
            _ => "Output and exit status agree.".into(),
        });
        details.extend((timing.same_status && before != 0).then(|| format!("Every run ends with status {before}.")));
        Headline { tone, title, details }
    }

    fn predict(&self) -> Headline {
        let statuses = self.functions.iter().filter(|(status, _)| **status != ChangeStatus::Unchanged);
        let differing: usize = statuses.map(|(_, count)| count).sum();
        let taken = [&self.before, &self.after].map(|side| side.footprint.map_or(0, |own| own.taken_branches) as f64);
        let change = taken[1] / taken[0] - 1.0;
        let (tone, title) = match differing {
            _ if change <= -NOTABLE_CHANGE => (Tone::Good, format!("{:.0}% fewer taken branches", -100.0 * change)),
            _ if change >= NOTABLE_CHANGE && change.is_finite() => {
                (Tone::Bad, format!("{:.0}% more taken branches", 100.0 * change))
            }
            0 => (Tone::Neutral, "no function differs".into()),
            1 => (Tone::Neutral, "1 function differs".into()),
            _ => (Tone::Neutral, format!("{} functions differ", HumanCount(differing as u64))),
        };
        Headline { tone, title, details: vec!["Speed was not measured; that takes a command to run.".into()] }
    }

    /// Those that have any lines.
    pub(super) fn tables(&self) -> Vec<FigureTable> {
        let sections = self.sections.iter().filter(|section| section.before != section.after).map(|section| {
            Figure::new(&section.name, [section.before, section.after].map(|size| Some(size? as f64)), bytes).neutral()
        });
        let ranking = |functions: &[FunctionChange]| {
            let line = |function: &FunctionChange| {
                let taken = [function.before, function.after].map(|side| Some(side?.counts?.taken_branches as f64));
                Figure::new(&function.name, taken, count)
            };
            functions.iter().map(line).collect()
        };
        let tables = [
            (Topic::Measured, self.measured()),
            (Topic::HotCode, self.hot_code()),
            (Topic::Winners, ranking(&self.winners)),
            (Topic::Losers, ranking(&self.losers)),
            (Topic::Size, self.sizes()),
            (Topic::Sections, sections.collect()),
        ];
        tables
            .into_iter()
            .filter(|table| !table.1.is_empty())
            .map(|(topic, lines)| FigureTable { topic, lines })
            .collect()
    }

    fn measured(&self) -> Vec<Figure> {
        let (Some(before), Some(after)) = (self.before.usage, self.after.usage) else { return Vec::new() };
        let line = |label, of: fn(Usage) -> f64, show| Figure::new(label, [before, after].map(of).map(Some), show);
        // Only the interval may say whether a time is better.
        let metrics = [before.metric, after.metric];
        let metric = before.metric.map(|_| Figure::new("metric", metrics, significant).neutral().key());
        let lines = [
            line("CPU time", |usage| usage.cpu_seconds, seconds).neutral(),
            line("wall time", |usage| usage.wall_seconds, seconds).neutral(),
            line("peak memory", |usage| usage.peak_memory as f64, bytes).key(),
            line("page faults", |usage| usage.page_faults as f64, count),
        ];
        metric.into_iter().chain(lines).collect()
    }

    fn hot_code(&self) -> Vec<Figure> {
        let (Some(before), Some(after)) = (self.before.footprint, self.after.footprint) else { return Vec::new() };
        let line = |label, of: fn(Footprint) -> u64, show| {
            Figure::new(label, [before, after].map(|side| Some(of(side) as f64)), show)
        };
        vec![
            line("taken branches", |side| side.taken_branches, count).key(),
            line("jumps between functions", |side| side.jumps_between_functions, count),
            line("calls", |side| side.calls, count),
            line("instructions", |side| side.executed_instructions, count),
            line("hot code", |side| side.hot_bytes, bytes),
            line("hot cache lines", |side| side.hot_cache_lines, count).key(),
            line("cache lines for 99% of the work", |side| side.busy_cache_lines, count),
            line("hot pages", |side| side.hot_pages, count).key(),
            line("pages for 99% of the work", |side| side.busy_pages, count),
            line("hot huge pages", |side| side.hot_huge_pages, count),
        ]
    }

    fn sizes(&self) -> Vec<Figure> {
        let line = |label, of: fn(&BuildSummary) -> u64, show| {
            Figure::new(label, [&self.before, &self.after].map(|side| Some(of(side) as f64)), show).neutral()
        };
        vec![
            line("file size", |side| side.file_size, bytes).key(),
            line("code size", |side| side.code_size, bytes),
            line("functions", |side| side.functions as u64, count),
        ]
    }
}
