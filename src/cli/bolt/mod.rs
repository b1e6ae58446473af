//! Acting as `llvm-bolt`, `perf2bolt` and `merge-fdata`, so that pipelines written for BOLT work unedited.

mod request;
mod table;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use relayout::elf::{Elf, MappedFile};
use relayout::profile::{self, Format, Input};
use relayout::{Delivery, Draft, Instrument, Merge, Optimize, ProfileFile, Replace, Skip};

use super::{Console, execute, optimize};
use request::Request;

/// rustc's build packages a hard link to the output.
const DELIVERY: Delivery = Delivery { replace: Replace::Content, added_mode: 0o111 };

/// clang's build looks for this section to see whether a binary is done.
const MARKER: &str = ".bolt.org.text";

/// Scripts look for the second line or the third.
const VERSION: &str =
    concat!("relayout ", env!("CARGO_PKG_VERSION"), ", standing in for:\nLLVM version 22.1.8\nBOLT revision relayout");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    Bolt,
    PerfToBolt,
    MergeFdata,
}

impl Tool {
    pub const ALL: [Self; 3] = [Self::Bolt, Self::PerfToBolt, Self::MergeFdata];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bolt => "llvm-bolt",
            Self::PerfToBolt => "perf2bolt",
            Self::MergeFdata => "merge-fdata",
        }
    }

    fn usage(self) -> &'static [&'static str] {
        match self {
            Self::Bolt => &[
                "BINARY -o OUT [-data PROFILE] [-skip-funcs=REGEX,...] [-w YAML]",
                "BINARY -o OUT -instrument [-instrumentation-file=FILE] [-instrumentation-file-append-pid]",
            ],
            Self::PerfToBolt => &["BINARY -p PERF_DATA -o FILE [-profile-format=fdata|yaml] [-w YAML]"],
            Self::MergeFdata => &["PROFILE... [-o FILE] [-q]"],
        }
    }
}

pub fn main(tool: Tool, words: Vec<OsString>) -> ExitCode {
    let request = Request::parse(words);
    let threads = request.as_ref().ok().and_then(|request| request.threads);
    execute(false, threads, |console| run(tool, &request?, console).map(|()| ExitCode::SUCCESS))
}

fn run(tool: Tool, request: &Request, console: &Console) -> Result<()> {
    if request.wants_version || request.wants_help {
        let mut usage = tool.usage().iter().filter(|_| request.wants_help);
        return console.print(|out| {
            writeln!(out, "{VERSION}")?;
            usage.try_for_each(|line| writeln!(out, "USAGE: {} {line}", tool.name()))
        });
    }
    if tool == Tool::MergeFdata {
        return merge(request, console);
    }
    let [binary] = &request.files[..] else { bail!("expected one binary, not {}", request.files.len()) };
    let output = request.output.as_ref().context("no output was named with -o")?;
    if let Some(yaml) = &request.save_yaml {
        convert(request, binary, yaml, Format::Yaml, console)?;
    }
    let skip = Skip::like_bolt(&request.skipped, &request.chosen)?;
    if tool == Tool::PerfToBolt || request.aggregates_only {
        convert(request, binary, output, request.format.unwrap_or(Format::Fdata), console)
    } else if request.instruments {
        let profile = request.profile_file.as_deref().unwrap_or(Path::new("/tmp/prof.fdata"));
        let mut job = Instrument::new(binary, output, profile);
        job.profile_file = if request.appends_pid { ProfileFile::Numbered } else { ProfileFile::Fresh };
        (job.skip, job.delivery) = (skip, DELIVERY);
        job.run(&console.monitor).map(|summary| summary.warnings.iter().for_each(|warning| console.warn(warning)))
    } else {
        let mut job = Optimize::new(binary, output);
        (job.profiles, job.accepts_foreign_profile) = (inputs(&request.profiles), true);
        (job.skip, job.delivery, job.marker) = (skip, DELIVERY, Some(MARKER));
        job.settings.inlines &= !request.forbids_inlining;
        job.settings.uses_huge_pages &= !request.forbids_huge_pages;
        job.settings.allows_madvise = request.wants_huge_pages;
        optimize::report(output, &job.run(&console.monitor)?, false, console)
    }
}

fn inputs(paths: &[PathBuf]) -> Vec<Input> {
    paths.iter().map(Input::new).collect()
}

fn convert(request: &Request, binary: &Path, output: &Path, format: Format, console: &Console) -> Result<()> {
    ensure!(!request.profiles.is_empty(), "no profile was named with -p or -data");
    // Offsets into the new code would mean nothing in the original, to which the profile is going to be applied.
    let is_optimized = Elf::parse(&MappedFile::open(binary)?).is_ok_and(|elf| elf.new_code().is_some());
    ensure!(!is_optimized, "{} is optimized; name its original, which a recording maps back to", binary.display());
    let mut job = Merge::new(inputs(&request.profiles), output);
    (job.binary, job.format) = (Some(binary.into()), format);
    job.run(&console.monitor)
}

/// Text profiles stay in their format. Our counts keep their hashes, which only the native format can hold.
fn merge(request: &Request, console: &Console) -> Result<()> {
    ensure!(!request.files.is_empty(), "no profiles were named");
    if let Some(output) = request.output.as_ref().filter(|output| profile::counters::is_live(output)) {
        return Merge::new(inputs(&request.files), output).run(&console.monitor);
    }
    let sum = std::mem::ManuallyDrop::new(profile::merge(&inputs(&request.files))?);
    let write = |out: &mut dyn io::Write| profile::write(&sum, Format::natural(&sum), out);
    match &request.output {
        Some(output) => {
            let mut draft = Draft::create(output, Replace::Name, &console.monitor)?;
            draft.write(|file| write(file))?;
            draft.commit()
        }
        None if request.has_no_output => Ok(()),
        None => console.print(|out| write(out).map_err(|error| error.downcast().unwrap_or_else(io::Error::other))),
    }
}
