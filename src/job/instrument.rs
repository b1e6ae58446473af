//! The job of making a counting copy of a binary.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::binary::Binary;
use super::draft::{self, Delivery, Draft};
use super::inspect::count_reasons;
use super::overlap::ensure_apart;
use super::skip::Skip;
use super::tree_output::TreeOutput;
use crate::arch::count::Increment;
use crate::bolt::command::numbered_profile;
use crate::elf::MappedFile;
use crate::instrument::{CounterFile, Instrumented, instrument};
use crate::package::{FileChange, Tree, TreeKind};
use crate::program::{Pins, Program};
use crate::run::{Monitor, Staging, Temporary};

/// Writes a copy of a binary that adds its counts to a profile each time it runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Instrument {
    /// An executable or a shared library, or a tree of them.
    pub binary: PathBuf,
    /// Of the same kind. If it names the input binary, that is kept as `NAME.original`.
    pub output: PathBuf,
    /// The file to count into, which several binaries may share.
    pub profile: PathBuf,
    /// When that is made.
    pub profile_file: ProfileFile,
    /// Whether no counts are lost even if threads outnumber their slots, which is slower.
    pub atomic: bool,
    /// The functions to leave alone.
    pub skip: Skip,
    /// How the output takes its place.
    pub delivery: Delivery,
}

/// When the profile comes to be, and under which name. The last two are what scripts written for BOLT expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProfileFile {
    /// Created now if it is missing. Counts that it holds already are kept.
    #[default]
    Kept,
    /// Removed now, and created by the first run.
    Fresh,
    /// Created by the first run, with `.NUMBER.fdata` added to its name. Each build has a number of its own.
    Numbered,
}

/// What [`Instrument`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct InstrumentSummary {
    /// In the binary, or in all that got counters.
    pub functions: usize,
    /// Those that got counters.
    pub functions_instrumented: usize,
    /// In all.
    pub counters: u64,
    /// How many of the others each reason pins.
    pub pinned_by_reason: BTreeMap<String, usize>,
    /// Sentences for the user.
    pub warnings: Vec<String>,
    /// The binaries of a tree.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<InstrumentedFile>,
}

/// One binary of a tree.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstrumentedFile {
    /// From the root.
    pub path: String,
    /// Why it stays as it was, if it does.
    pub refused: Option<String>,
}

impl InstrumentSummary {
    fn add(&mut self, program: &Program, instrumented: &Instrumented) {
        self.functions += program.functions.len();
        self.functions_instrumented += instrumented.functions.len();
        self.counters += instrumented.counters;
        for (reason, count) in count_reasons(instrumented.pinned.iter().map(|&(_, pin)| pin)) {
            *self.pinned_by_reason.entry(reason).or_default() += count;
        }
    }
}

impl Instrument {
    /// A job with the default settings.
    pub fn new(binary: impl Into<PathBuf>, output: impl Into<PathBuf>, profile: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), output: output.into(), profile: profile.into(), ..Self::default() }
    }

    /// Writes the output.
    pub fn run(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        ensure_apart(&self.profile, "a binary", [&self.binary, &self.output])?;
        let is_new = self.profile_file == ProfileFile::Kept && self.profile.symlink_metadata().is_err();
        let new_profile = is_new.then(|| monitor.temporary(|| Ok(self.profile.clone()))).transpose()?;
        let summary =
            if TreeKind::of(&self.binary).is_some() { self.run_on_tree(monitor) } else { self.run_on_binary(monitor) }?;
        new_profile.into_iter().for_each(Temporary::keep);
        Ok(summary)
    }

    fn run_on_binary(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let mut draft = Draft::create(&self.output, self.delivery.replace, monitor)?;
        let (program, pins) = binary.rewritable(&elf, &self.skip)?;
        monitor.step("instrumenting");
        let instrumented = binary.blame(self.instrument(&program, &pins, &self.counter_file(&program)?))?;
        let mut summary = InstrumentSummary::default();
        summary.add(&program, &instrumented);
        draft.write(|file| instrumented.output.write(file))?;
        draft.take_after(&self.binary, self.delivery.added_mode)?;
        // `optimize` is going to need the original.
        let original = Draft::keeping(&self.binary, &self.output, &mut summary.warnings, monitor)?;
        draft::commit(original.into_iter().chain([draft]).collect(), monitor)?;
        Ok(summary)
    }

    /// Any binary may turn out to run, so all get counters.
    fn run_on_tree(&self, monitor: &Monitor) -> Result<InstrumentSummary> {
        let tree = Tree::open(&self.binary, monitor)?;
        tree.ensure_binaries()?;
        let is_in_place = self.output.canonicalize().ok() == self.binary.canonicalize().ok();
        ensure!(!is_in_place, "cannot write {}: `optimize` is going to need the original", self.output.display());
        let output = TreeOutput::for_tree(&tree, &self.output, monitor)?;
        let (counter_file, scratch) = (CounterFile::prepare(&self.profile)?, Staging::private_folder(monitor)?);
        let (mut summary, mut copies) = (InstrumentSummary::default(), Vec::new());
        for (index, own) in tree.binaries.iter().enumerate() {
            let (path, label, copy) = (tree.path_of(own), tree.label(own), scratch.path.join(index.to_string()));
            monitor.step(&format!("instrumenting {label}"));
            let mut write = || {
                tree.ensure_replaceable(&own.names)?;
                let binary = Binary::open(&path)?;
                let elf = binary.elf()?;
                let (program, pins) = binary.rewritable(&elf, &self.skip)?;
                let instrumented = self.instrument(&program, &pins, &counter_file)?;
                ensure!(!instrumented.functions.is_empty(), "no function can move");
                summary.add(&program, &instrumented);
                instrumented.output.write(&mut File::create_new(&copy)?)?;
                MappedFile::open(&copy)
            };
            let refused = match write() {
                Err(error) if error.chain().any(|cause| cause.is::<io::Error>()) => return Err(error.context(label)),
                written => written.map(|copy| copies.push((own, copy))).err().map(|it| it.root_cause().to_string()),
            };
            summary.warnings.extend(refused.iter().map(|reason| format!("{label} gets no counters: {reason}")));
            summary.files.push(InstrumentedFile { path: label, refused });
        }
        let first = summary.warnings.first().map(|warning| format!(": {warning}")).unwrap_or_default();
        ensure!(!copies.is_empty(), "{} holds no binary that can be instrumented{first}", self.binary.display());
        let changes: Vec<_> = copies.iter().map(|(own, content)| FileChange { names: &own.names, content }).collect();
        output.deliver(&tree, &changes, Vec::new(), monitor)?;
        Ok(summary)
    }

    fn instrument<'a>(&self, program: &'a Program<'a>, pins: &'a Pins, file: &CounterFile) -> Result<Instrumented<'a>> {
        instrument(program, pins, file, if self.atomic { Increment::Atomic } else { Increment::Plain })
    }

    fn counter_file(&self, program: &Program) -> Result<CounterFile> {
        let profile = match self.profile_file {
            ProfileFile::Kept => return CounterFile::prepare(&self.profile),
            ProfileFile::Fresh => self.profile.clone(),
            ProfileFile::Numbered => numbered_profile(&self.profile, program.build()),
        };
        if self.profile_file == ProfileFile::Fresh && profile.is_file() {
            fs::remove_file(&profile).with_context(|| format!("cannot replace {}", profile.display()))?;
        }
        Ok(CounterFile { profile, guest: None })
    }
}
