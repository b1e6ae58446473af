//! `relayout link`, and `relayout-cc`, which is the same with its settings in the environment.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use regex::Regex;
use relayout::{Input, Link, Linked, OptimizeSummary, PassReason};

use super::console::Console;
use super::optimize;
use super::options::{Profiles, Skips};
use super::release::{MatchGate, REQUIRE_MATCH};
use super::text::{count, percent};

pub const CC_NAME: &str = "relayout-cc";

const EXAMPLES: &str = "\
Examples:
  relayout link -p app.profile -- cc -o app main.o parse.o
  cmake -B build -DCMAKE_C_LINKER_LAUNCHER=\"relayout;link;-p;$PWD/app.profile;--\"

Links that the profile is not for pass through unchanged, or fail with --require-match.
`relayout shims` makes relayout-cc, which reads RELAYOUT_PROFILE, RELAYOUT_PROFILED,
RELAYOUT_ONLY, RELAYOUT_SKIP, RELAYOUT_REQUIRE_MATCH and RELAYOUT_CC.";

/// Run a link command, then optimize what it linked
#[derive(Args)]
#[command(after_help = EXAMPLES, mut_arg("profiles", |profiles| profiles.required(true)))]
pub struct LinkArgs {
    #[command(flatten)]
    profiles: Profiles,
    /// Optimize the outputs whose file name matches, however little of the profile does, and no others
    #[arg(long, value_name = "REGEX")]
    only: Option<Regex>,
    #[command(flatten)]
    skip: Skips,
    #[command(flatten)]
    gate: MatchGate,
    /// The compiler driver or linker, and its arguments
    #[arg(last = true, required = true, value_name = "LINK_COMMAND")]
    command: Vec<OsString>,
}

pub fn run(mut arguments: LinkArgs, console: &Console) -> Result<ExitCode> {
    let mut job = Link::new(arguments.command.remove(0), arguments.command, arguments.profiles.inputs());
    (job.profiled, job.only) = (arguments.profiles.profiled, arguments.only);
    (job.skip, job.required_match) = (arguments.skip.patterns.into(), arguments.gate.require_match);
    link(job, console, |_| true)
}

pub fn run_as_cc(arguments: Vec<OsString>, console: &Console) -> Result<ExitCode> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
    let pattern = |name| setting(name).map(|text| Regex::new(&text.to_string_lossy()).context(name)).transpose();
    let driver = setting("RELAYOUT_CC").unwrap_or("cc".into());
    let mut driver = shell_words::split(&driver.to_string_lossy()).context("RELAYOUT_CC")?.into_iter();
    let linker = driver.next().filter(|name| !name.ends_with(CC_NAME)).context("RELAYOUT_CC must name a compiler")?;
    let profiles = setting("RELAYOUT_PROFILE").unwrap_or_default();
    let profiles = env::split_paths(&profiles).filter(|path| !path.as_os_str().is_empty()).map(Input::new);
    let mut job = Link::new(linker, driver.map(OsString::from).chain(arguments).collect(), profiles.collect());
    (job.profiled, job.only) = (setting("RELAYOUT_PROFILED").map(Into::into), pattern("RELAYOUT_ONLY")?);
    job.skip = Vec::from_iter(pattern("RELAYOUT_SKIP")?).into();
    job.required_match = setting(REQUIRE_MATCH).unwrap_or_default().to_string_lossy().parse().context(REQUIRE_MATCH)?;
    // This is the compiler too, and most of its runs were never meant to be optimized.
    link(job, console, |reason| matches!(reason, PassReason::NotChosen(_) | PassReason::OtherProgram(_)))
}

fn link(mut job: Link, console: &Console, is_worth_telling: fn(&PassReason) -> bool) -> Result<ExitCode> {
    job.cache = cache_folder();
    // Autoconf and libtool take any output of a probe for a complaint about the option that they try.
    let is_probe = job.arguments.iter().any(|word| word.to_string_lossy().contains("conftest"));
    match job.run(&console.monitor)? {
        Linked::Failed(status) => {
            return Ok((status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into());
        }
        Linked::Optimized(output, summary) => tell_optimized(&output, &summary, console),
        Linked::Unoptimized(error) => console.warn(&format!("not optimized: {error:#}")),
        Linked::PassedThrough(reason) if is_probe || !is_worth_telling(&reason) => {}
        Linked::PassedThrough(reason) => console.note("not optimized", &reason.to_string()),
    }
    Ok(ExitCode::SUCCESS)
}

/// One line, which suits the log of a build.
pub fn tell_optimized(output: &Path, summary: &OptimizeSummary, console: &Console) {
    optimize::warn(summary, console);
    let (moved, matched) = (count(summary.functions_moved), percent(summary.profile_share_matched));
    let line = format!("{}: {matched} of the profile matched, {moved} functions moved", output.display());
    console.note("optimized", &line);
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("relayout"))
}
