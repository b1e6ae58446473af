//! The job of acting as one of BOLT's tools, which maps a command line onto the other jobs.

use std::ffi::OsString;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::binary::Binary;
use super::draft::{Delivery, Draft, Replace};
use super::instrument::{Instrument, InstrumentSummary, ProfileFile};
use super::merge::Merge;
use super::optimize::{Optimize, OptimizeSummary};
use super::profiles::{self, Format, Input};
use super::skip::Skip;
use crate::bolt::command::{BoltOptions, BoltTool, DEFAULT_PROFILE, FunctionLists, MARKER, VERSION};
use crate::profile::counters;
use crate::run::Monitor;

/// rustc's build packages a hard link to the output.
const DELIVERY: Delivery = Delivery { replace: Replace::Content, added_mode: 0o111 };

/// Does what a command line written for BOLT asks, so that such pipelines work unedited.
#[derive(Debug)]
pub struct Bolt {
    tool: BoltTool,
    options: BoltOptions,
}

/// What [`Bolt`] did.
#[derive(Debug)]
pub enum BoltOutcome {
    /// Something with no summary.
    Done,
    /// It merged or converted profiles, with these warnings.
    Merged(Vec<String>),
    /// It wrote a counting copy.
    Instrumented(InstrumentSummary),
    /// It wrote this file.
    Optimized(PathBuf, Box<OptimizeSummary>),
}

impl Bolt {
    /// Fails for an option that is unknown, or asks for something that relayout does not do.
    pub fn new(tool: BoltTool, arguments: Vec<OsString>) -> Result<Self> {
        Ok(Self { tool, options: BoltOptions::parse(arguments)? })
    }

    /// How many threads the command line allows. The caller has to see to that.
    pub fn threads(&self) -> Option<NonZeroUsize> {
        self.options.threads
    }

    /// `out` gets what the tool would print as its result: help, a version or a merged profile.
    pub fn run(&self, monitor: &Monitor, out: &mut dyn Write) -> Result<BoltOutcome> {
        let Self { tool, options } = self;
        if options.wants_version || options.wants_help {
            writeln!(out, "{VERSION}")?;
            let mut usage = tool.usage().iter().filter(|_| options.wants_help);
            usage.try_for_each(|line| writeln!(out, "USAGE: {} {line}", tool.name()))?;
            return Ok(BoltOutcome::Done);
        }
        if *tool == BoltTool::MergeFdata {
            return self.merge(monitor, out).map(BoltOutcome::Merged);
        }
        let [binary] = &options.files[..] else { bail!("expected one binary, not {}", options.files.len()) };
        let output = options.output.as_ref().context("no output was named with -o")?;
        if let Some(yaml) = &options.save_yaml {
            self.convert(binary, yaml, Format::Yaml, monitor)?;
        }
        let skip = Skip { bolt: FunctionLists::new(&options.skipped, &options.chosen)?, ..Skip::default() };
        if *tool == BoltTool::PerfToBolt || options.aggregates_only {
            let format = if options.wants_yaml { Format::Yaml } else { Format::Fdata };
            self.convert(binary, output, format, monitor).map(BoltOutcome::Merged)
        } else if options.instruments {
            let profile = options.profile_file.as_deref().unwrap_or(Path::new(DEFAULT_PROFILE));
            let profile_file = if options.appends_pid { ProfileFile::Numbered } else { ProfileFile::Fresh };
            let job = Instrument { profile_file, skip, delivery: DELIVERY, ..Instrument::new(binary, output, profile) };
            job.run(monitor).map(BoltOutcome::Instrumented)
        } else {
            let mut job = Optimize::new(binary, output);
            (job.profiles, job.accepts_foreign_profile) = (inputs(&options.profiles), true);
            (job.skip, job.delivery, job.marker) = (skip, DELIVERY, Some(MARKER));
            job.settings.inlines &= !options.forbids_inlining;
            job.settings.uses_huge_pages &= !options.forbids_huge_pages;
            job.settings.allows_madvise = options.wants_huge_pages;
            Ok(BoltOutcome::Optimized(output.clone(), Box::new(job.run(monitor)?)))
        }
    }

    fn convert(&self, binary: &Path, output: &Path, format: Format, monitor: &Monitor) -> Result<Vec<String>> {
        ensure!(!self.options.profiles.is_empty(), "no profile was named with -p or -data");
        // Offsets into the new code would mean nothing in the original, to which the profile is going to be applied.
        let is_optimized = Binary::open(binary)?.elf().is_ok_and(|elf| elf.new_code().is_some());
        ensure!(!is_optimized, "{} is optimized; name its original, which a recording maps back to", binary.display());
        Merge { binary: Some(binary.into()), format, ..Merge::new(inputs(&self.options.profiles), output) }
            .run_with_warnings(monitor)
    }

    /// Text profiles stay in their format. Our counts keep their hashes, which only the native format can hold.
    fn merge(&self, monitor: &Monitor, out: &mut dyn Write) -> Result<Vec<String>> {
        let inputs = inputs(&self.options.files);
        ensure!(!inputs.is_empty(), "no profiles were named");
        if let Some(output) = self.options.output.as_ref().filter(|output| counters::is_live(output)) {
            return Merge::new(inputs, output).run_with_warnings(monitor);
        }
        let sum = ManuallyDrop::new(profiles::merge(&inputs)?);
        let format = Format::natural(&sum);
        let write = |out: &mut dyn Write| profiles::write(&sum, format, out);
        match &self.options.output {
            Some(output) => Draft::write_whole(output, monitor, |file| write(file)),
            None if self.options.hides_yaml && format == Format::Yaml => Ok(()),
            None => write(out),
        }?;
        Ok(sum.warnings())
    }
}

fn inputs(paths: &[PathBuf]) -> Vec<Input> {
    paths.iter().map(Input::new).collect()
}
