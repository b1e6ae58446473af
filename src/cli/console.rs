//! Where words go: results to standard output, progress and messages to standard error.

use std::env;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use relayout::Monitor;
use serde::Serialize;

pub struct Console {
    pub monitor: Monitor,
    is_quiet: bool,
    progress: ProgressBar,
}

/// Whether text for this stream may be coloured.
pub fn has_colour(stream: impl IsTerminal) -> bool {
    stream.is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|terminal| terminal != "dumb")
}

/// A reader that has seen enough, like `head`, is no error.
pub fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

impl Console {
    pub fn new(is_quiet: bool) -> Self {
        if is_quiet || !io::stderr().is_terminal() {
            return Self { monitor: Monitor::default(), is_quiet, progress: ProgressBar::hidden() };
        }
        let spinner = if has_colour(io::stderr()) { "{spinner:.green}" } else { "{spinner}" };
        let style = ProgressStyle::with_template(&format!("{spinner} {{elapsed}} {{wide_msg}}"));
        let progress = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
        let shown = progress.clone();
        let monitor = Monitor::new(move |step| {
            shown.set_message(step.to_owned());
            shown.enable_steady_tick(Duration::from_millis(100));
        });
        Self { monitor, is_quiet, progress }
    }

    pub fn clear_progress(&self) {
        self.progress.finish_and_clear();
    }

    pub fn error(&self, error: &anyhow::Error) {
        self.message("error", 31, &format!("{error:#}"));
    }

    pub fn warn(&self, warning: &str) {
        if !self.is_quiet {
            self.message("warning", 33, warning);
        }
    }

    /// Says what became of something, where standard output is another program's.
    pub fn note(&self, outcome: &str, text: &str) {
        if !self.is_quiet {
            self.message(outcome, 32, text);
        }
    }

    pub fn warn_all(&self, warnings: &[String]) {
        warnings.iter().for_each(|warning| self.warn(warning));
    }

    fn message(&self, kind: &str, colour: u8, text: &str) {
        let kind = if has_colour(io::stderr()) { format!("\x1b[1;{colour}m{kind}\x1b[0m") } else { kind.into() };
        // Names come from files, and must not be able to steer the terminal.
        let text = text.replace(|letter: char| letter.is_control() && !"\t\n".contains(letter), "\u{fffd}");
        // There is nowhere left to report a failure of standard error.
        let _ = self.progress.suspend(|| writeln!(io::stderr(), "relayout: {kind}: {text}"));
    }

    /// Writes a result to standard output.
    pub fn print(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.clear_progress();
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        match write(&mut out).and_then(|()| out.flush()) {
            Err(error) if is_broken_pipe(&error) => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }

    pub fn print_json(&self, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec_pretty(value)?;
        self.print(|out| out.write_all(&json).and_then(|()| writeln!(out)))
    }

    /// Prints what a job did in words, unless quiet.
    pub fn tell(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        if self.is_quiet { Ok(()) } else { self.print(write) }
    }
}
