//! A figure that the command prints about itself, such as requests a second.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};
use regex::bytes::{Regex, RegexBuilder};

/// The number in a command's output to judge builds by.
#[derive(Clone, Debug)]
pub struct Metric {
    pattern: Regex,
    is_lower_better: bool,
}

impl Metric {
    /// The first group of `pattern` captures a number of which more is better. `^` and `$` match on every line.
    pub fn new(pattern: &str) -> Result<Self> {
        let pattern = RegexBuilder::new(pattern).multi_line(true).crlf(true).build()?;
        ensure!(pattern.captures_len() > 1, "the pattern needs a group around the number, as in 'ops/s: ([0-9.]+)'");
        Ok(Self { pattern, is_lower_better: false })
    }

    /// The same for a number such as a latency.
    #[must_use]
    pub fn lower_is_better(self) -> Self {
        Self { is_lower_better: true, ..self }
    }

    /// Where the group has captured anything.
    pub(super) fn places(&self, text: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.pattern.captures_iter(text).filter_map(|found| Some(found.get(1)?.range()))
    }

    /// The last one counts, since earlier ones tend to be progress or warming up.
    pub(super) fn read(&self, text: &[u8]) -> Option<f64> {
        let captured = str::from_utf8(&text[self.places(text).last()?]).ok()?;
        number(captured).filter(|number| number.is_normal() && *number > 0.0)
    }

    /// What stands in for the time: less is better.
    pub(super) fn cost(&self, value: f64) -> f64 {
        if self.is_lower_better { value } else { value.recip() }
    }
}

/// A comma before three digits separates thousands, and any other is a decimal point.
fn number(text: &str) -> Option<f64> {
    let text = text.trim().trim_end_matches(['.', ',']);
    let is_grouped = text.split(',').skip(1).all(|group| group.bytes().take_while(u8::is_ascii_digit).count() == 3);
    text.replace(',', if is_grouped && !text.starts_with("0,") { "" } else { "." }).parse().ok()
}

impl fmt::Display for Metric {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.pattern.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_number_counts_however_it_is_written() {
        let read = |text: &str| Metric::new(r"^rate: (\S+)$").unwrap().read(text.as_bytes());
        assert_eq!(read("rate: 1\r\nrate: 2.5\r\nno rate: 3\r\n"), Some(2.5));
        for (text, value) in [("1,234,567.5", 1_234_567.5), ("2,5", 2.5), ("0,125", 0.125), ("1e3", 1e3), ("7.5.", 7.5)]
        {
            assert_eq!(read(&format!("rate: {text}")), Some(value), "{text}");
        }
        for text in ["0", "-1", "inf", "NaN", "fast", "1,2,3", ""] {
            assert_eq!(read(&format!("rate: {text}")), None, "{text}");
        }
    }
}
