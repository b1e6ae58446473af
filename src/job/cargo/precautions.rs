//! The options that a program turned out to need in training. A build has no command that would show them again, so
//! they are kept beside the profile, one on each line.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use regex::Regex;

use crate::job::draft::Draft;
use crate::job::optimize::{Optimize, OptimizeSummary};
use crate::names;
use crate::run::Monitor;

fn path_for(profile: &Path) -> PathBuf {
    profile.with_extension("precautions")
}

/// The hash in a Rust function's name changes with every version of its package.
fn lasting_pattern(symbol: &str) -> String {
    format!(r"^{}($|\.|17h)", regex::escape(&names::canonical(symbol)))
}

/// Adds what a training was told to skip, and what it found. Returns the file, if there is one.
pub fn keep(profile: &Path, skipped: &[Regex], found: &OptimizeSummary, monitor: &Monitor) -> Result<Option<PathBuf>> {
    let (path, mut lines) = (path_for(profile), read(profile)?);
    let patterns =
        skipped.iter().map(Regex::to_string).chain(found.culprits.iter().map(|own| lasting_pattern(&own.name)));
    let skips = patterns.map(|pattern| format!("--skip {}", pattern.replace('\n', r"\n")));
    let known = lines.len();
    for line in skips.chain(found.precautions.iter().map(ToString::to_string)) {
        if !lines.contains(&line) {
            lines.push(line);
        }
    }
    if lines.len() > known {
        Draft::write_whole(&path, monitor, |file| Ok(writeln!(file, "{}", lines.join("\n"))?))?;
    }
    Ok((!lines.is_empty()).then_some(path))
}

fn read(profile: &Path) -> Result<Vec<String>> {
    let text = match fs::read_to_string(path_for(profile)) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {}", path_for(profile).display()))?,
    };
    Ok(text.trim_start_matches('\u{feff}').lines().map(|line| line.trim().into()).collect())
}

pub fn apply(profile: &Path, job: &mut Optimize) -> Result<()> {
    let mut take = |line: &str| {
        match line {
            "--keep-addresses" => job.settings.moves_addresses = false,
            "--no-inline" => job.settings.inlines = false,
            "--no-huge-pages" => job.settings.uses_huge_pages = false,
            _ if let Some(pattern) = line.strip_prefix("--skip ") => job.skip.add(pattern.trim_start())?,
            _ if line.is_empty() || line.starts_with('#') => {}
            _ => bail!("this is none of --skip REGEX, --keep-addresses, --no-inline and --no-huge-pages"),
        }
        Ok(())
    };
    for (line, number) in read(profile)?.iter().zip(1..) {
        take(line).with_context(|| format!("{}: line {number}", path_for(profile).display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_finds_its_function_in_the_next_version_and_no_other() {
        for (old, new, other) in [
            (
                "_ZN3app3run17h0123456789abcdefE",
                "_ZN3app3run17hfedcba9876543210E",
                "_ZN3app3run5inner17hfedcba9876543210E",
            ),
            ("_RNvCs15kBYyAo9fc_3app3run", "_RNvCs1234_3app3run", "_RNvCs1234_3app6runner"),
            ("parse.isra.0", "parse.constprop.1", "parser"),
        ] {
            let pattern = Regex::new(&lasting_pattern(old)).unwrap();
            let finds = |symbol| pattern.is_match(symbol) || pattern.is_match(&names::demangle(symbol));
            assert!(finds(old) && finds(new) && !finds(other), "{pattern}");
        }
    }
}
