//! `relayout link`, and `relayout-cc`, which is the same with its settings in the environment.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use regex::Regex;
use relayout::{Input, Link, Linked};

use super::console::Console;
use super::optimize;
use super::options::{Profiles, Skips};

pub const CC_NAME: &str = "relayout-cc";

const EXAMPLES: &str = "\
Examples:
  relayout link -p app.profile -- cc -o app main.o parse.o
  cmake -B build -DCMAKE_C_LINKER_LAUNCHER=\"relayout;link;-p;$PWD/app.profile;--\"

Links that the profile is not for pass through unchanged. For Cargo, `relayout shims` makes relayout-cc,
which reads RELAYOUT_PROFILE, RELAYOUT_PROFILED, RELAYOUT_ONLY, RELAYOUT_SKIP and RELAYOUT_CC.";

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
    /// The compiler driver or linker, and its arguments
    #[arg(last = true, required = true, value_name = "LINK_COMMAND")]
    command: Vec<OsString>,
}

pub fn run(mut arguments: LinkArgs, console: &Console) -> Result<ExitCode> {
    let mut job = Link::new(arguments.command.remove(0), arguments.command, arguments.profiles.inputs());
    (job.profiled, job.only) = (arguments.profiles.profiled, arguments.only);
    job.skip = arguments.skip.patterns.into();
    let linked = job.run(&console.monitor)?;
    if let Linked::Optimized(output, summary) = &linked {
        optimize::warn(summary, console);
        console.tell(|out| optimize::write(out, output, summary))?;
    }
    Ok(conclude(linked, console))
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
    // Cargo and configure scripts take whatever a linker prints for a complaint, so there is no summary.
    Ok(conclude(job.run(&console.monitor)?, console))
}

fn conclude(linked: Linked, console: &Console) -> ExitCode {
    match linked {
        Linked::Failed(status) => {
            return (status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into();
        }
        Linked::Unoptimized(error) => console.warn(&format!("not optimized: {error:#}")),
        Linked::Optimized(..) | Linked::PassedThrough => {}
    }
    ExitCode::SUCCESS
}
