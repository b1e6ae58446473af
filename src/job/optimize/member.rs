//! One binary of the set, on its way from the input to a verified draft.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use object::elf as abi;

use super::options::Optimize;
use super::summary::{FileStatus, OptimizeSummary};
use super::unseen::{self, Unmovable};
use crate::address::{New, NewAddr, OldAddr};
use crate::dwarf::{self, Companion, DebugOutput, LinkChecksum};
use crate::elf::{Elf, MappedFile, Section};
use crate::job::binary::Binary;
use crate::job::draft::{Draft, Replace};
use crate::job::overlap::ensure_apart;
use crate::job::profiles::Profile;
use crate::map::AddressMap;
use crate::matching::{BareMatching, Matching};
use crate::optimize::{Optimized, Settings, optimize};
use crate::program::{Pin, Pins, Program};
use crate::run::{Monitor, SampledPlaces};
use crate::verify::{Failure, verify_files};

/// Each round mends all findings that have shown so far, so further ones are rare.
const MOST_ROUNDS: usize = 8;
/// More functions than this are only counted.
const MOST_NAMED: usize = 5;
/// Time and instructions are shared out differently, so samples overrule the counts only by more than this.
const NOTABLE_SHARE: f64 = 0.03;

pub struct Member<'a> {
    job: &'a Optimize,
    monitor: &'a Monitor,
    pub binary: &'a Binary<'a>,
    pub program: &'a Program<'a>,
    /// Grows as bisection and verification find functions that must stay.
    pub pins: Pins,
    /// Its part of the job's, or its own from training. Empty once it has been matched.
    pub profile: Profile,
    /// How large that part is, from 0 to 1.
    pub share_of_profile: f64,
    pub matching: Matching,
    /// How many instructions the counts stand for.
    pub executed: f64,
    /// Why the original stays. That is only done with the files of an application.
    pub left_alone: Option<LeftAlone>,
    /// Whether a library that is always loaded with it imports `madvise`, so that the process has that call anyway.
    pub has_advice_by_library: bool,
    output: &'a Path,
    pub draft: Draft<'a>,
    /// What belongs beside the draft.
    debug: DebugOutput,
    pub summary: OptimizeSummary,
}

#[derive(Clone)]
pub struct LeftAlone {
    pub status: FileStatus,
    pub reason: Option<String>,
}

impl LeftAlone {
    pub const NEVER_RAN: Self = Self { status: FileStatus::Unused, reason: None };

    pub fn negligible() -> Self {
        Self { status: FileStatus::Unused, reason: Some("too little of the run is spent in it".into()) }
    }

    pub fn refused(reason: impl std::fmt::Display) -> Self {
        Self { status: FileStatus::Refused, reason: Some(format!("{reason:#}")) }
    }

    /// An error of the machine, such as a full disk, is no reason to go on without a file.
    pub fn refused_for(error: anyhow::Error) -> Result<Self> {
        if error.chain().any(|cause| cause.is::<io::Error>()) { Err(error) } else { Ok(Self::refused(error)) }
    }
}

impl<'a> Member<'a> {
    /// `output` is the path that the draft is going to have.
    pub fn new(
        job: &'a Optimize,
        binary: &'a Binary<'a>,
        (program, pins): &'a (Program<'a>, Pins),
        profile: Profile,
        (output, draft): (&'a Path, Draft<'a>),
        monitor: &'a Monitor,
    ) -> Result<Self> {
        binary.blame(dwarf::check_given(program.elf, binary.path, &job.debug_files))?;
        program.elf.release();
        Ok(Self {
            job,
            monitor,
            binary,
            program,
            pins: pins.clone(),
            profile,
            share_of_profile: 1.0,
            matching: Matching::default(),
            executed: 0.0,
            left_alone: None,
            has_advice_by_library: false,
            output,
            draft,
            debug: DebugOutput::default(),
            summary: OptimizeSummary { file_size_before: binary.file.len() as u64, ..OptimizeSummary::default() },
        })
    }

    pub fn takes_part(&self) -> bool {
        self.left_alone.is_none()
    }

    /// The name by which other binaries need it.
    pub fn library_name(&self) -> &'a [u8] {
        let file_name = self.binary.path.file_name().unwrap_or_default().as_encoded_bytes();
        self.program.elf.dynamic_names(abi::DT_SONAME).next().unwrap_or(file_name)
    }

    pub fn can_move_anything(&self) -> bool {
        self.program.function_ids().any(|id| self.program.cfg(id, &self.pins).is_ok())
    }

    pub fn match_profile(&self) -> Result<Matching> {
        if self.job.assume_hot {
            return Ok(Matching::assume_hot(self.program, &self.pins));
        }
        self.monitor.step("matching the profile");
        let profiled = self.job.profiled.as_deref().filter(|_| self.binary.path == self.job.binary);
        self.binary.matching(self.program, &self.pins, &self.profile, profiled)
    }

    pub fn set_matching(&mut self, mut matching: Matching) {
        self.summary.profile_share_matched = matching.share_matched;
        self.summary.warnings.extend_from_slice(&matching.report.warnings);
        self.summary.matching = std::mem::take(&mut matching.report);
        let pinned: f64 = matching.pinned.iter().map(|ran| ran.instructions as f64).sum();
        (self.executed, self.matching) = (matching.executed_instructions() + pinned, matching);
    }

    /// Writes the draft until it passes verification. A function that does not is left alone.
    pub fn write(&mut self, mut matching: Matching, settings: &Settings) -> Result<()> {
        let bare = BareMatching::of(&matching);
        for round in 1.. {
            self.write_unverified(matching, settings)?;
            self.monitor.step("verifying");
            let written = MappedFile::open(self.draft.path())?;
            self.summary.file_size_after = written.len() as u64;
            let Err(error) = verify_files(&self.binary.file, &written) else { break };
            let map = Elf::<New>::parse(&written).ok().and_then(|elf| AddressMap::read(&elf).ok()?).unwrap_or_default();
            if !error.downcast_ref().is_some_and(|failure| round < MOST_ROUNDS && self.pin_findings(failure, &map)) {
                let error = error.context("nothing was written, since the rewrite failed its verification");
                return self.binary.blame(Err(error));
            }
            matching = bare.with_graphs(self.program, &self.pins);
        }
        Ok(())
    }

    pub fn optimize<'p>(&'p self, pins: &'p Pins, matching: Matching, settings: &Settings) -> Result<Optimized<'p>> {
        let allows_madvise = settings.allows_madvise || self.has_advice_by_library;
        self.binary.blame(optimize(self.program, pins, matching, &Settings { allows_madvise, ..settings.clone() }))
    }

    fn write_unverified(&mut self, matching: Matching, settings: &Settings) -> Result<()> {
        self.monitor.step("optimizing");
        let Optimized { mut output, map, effects } = self.optimize(&self.pins, matching, settings)?;
        self.program.elf.release();
        if let Some(name) = self.job.marker {
            output.add_section(Section { name, kind: abi::SHT_PROGBITS, ..Section::default() }, Vec::new());
        }
        let (program, given, is_just_linked) = (self.program, &self.job.debug_files, self.job.is_just_linked);
        let paths = dwarf::Paths { input: self.binary.path, output: self.output, given, is_just_linked };
        let mut debug = self.binary.blame(dwarf::update(program, &map, paths, &mut output))?;
        self.draft.write(|file| {
            output.write(file)?;
            let checksum = debug.make_debug_file(program, &map, paths, &MappedFile::open(self.draft.path())?)?;
            Ok(checksum.map_or(Ok(()), |LinkChecksum { offset, bytes }| file.write_all_at(&bytes, offset.get()))?)
        })?;
        self.program.elf.release();
        self.debug = debug;
        self.summary.set_effects(program, &effects);
        Ok(())
    }

    /// Returns whether any function is newly pinned.
    fn pin_findings(&mut self, failure: &Failure, map: &AddressMap) -> bool {
        let mut warnings = Vec::new();
        for finding in &failure.findings {
            // What a finding in new code names of the original may be a callee.
            let copied = map.parts.at(NewAddr::new(finding.address)).map(|part| part.function);
            let address = copied.or(finding.original.map(OldAddr::new));
            if let Some(id) = address.and_then(|address| self.program.function_containing(address))
                && self.pins[id].replace(Pin::Unverified) != Some(Pin::Unverified)
            {
                let name = self.program.function(id).label();
                warnings.push(format!("{name} stays, since its copy failed verification: {}", finding.flaw));
            }
        }
        if warnings.len() > MOST_NAMED {
            let more = warnings.drain(MOST_NAMED..).len();
            warnings.push(format!("{more} more functions stay for that reason"));
        }
        self.summary.warnings.extend_from_slice(&warnings);
        !warnings.is_empty()
    }

    pub fn unmovable(&self, places: &SampledPlaces) -> Option<Unmovable> {
        Unmovable::find(self.program, &self.pins, self.binary.path, places)
    }

    /// Corrects the share that moved by what the samples of the original show.
    pub fn heed_samples(&mut self, places: &SampledPlaces) {
        let counted = 1.0 - self.summary.executed_share_moved;
        match self.unmovable(places).filter(|found| found.least_share > counted + NOTABLE_SHARE) {
            _ if self.summary.functions_moved == 0 => {}
            Some(found) => {
                self.summary.executed_share_moved = 1.0 - found.share;
                self.summary.warnings.push(format!("{} {}", self.binary.path.display(), found.explain()));
            }
            None if places.is_empty() => self.summary.warnings.extend(unseen::warn_of_unknown_code(self.program)),
            None => {}
        }
    }

    /// If no function can move, says why in a warning.
    pub fn explain_pins(&mut self) {
        if self.summary.functions_moved == 0 && self.summary.culprits.is_empty() && !self.can_move_anything() {
            let reasons = self.program.function_ids().filter_map(|id| self.program.cfg(id, &self.pins).err());
            self.summary.explain_pins(reasons);
        }
    }

    /// The files of debug information that belong with the draft.
    pub fn take_companions(&mut self) -> Vec<Companion> {
        self.summary.warnings.append(&mut self.debug.warnings);
        std::mem::take(&mut self.debug.companions)
    }

    pub fn add_companion(&mut self, companion: &Companion, drafts: &mut Vec<Draft<'a>>) -> Result<()> {
        let Companion { path, source, bytes } = companion;
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        // The old file alone explains the cores and recordings of the original.
        drafts.extend(Draft::keeping(source, path, &mut self.summary.warnings, self.monitor)?);
        let mut draft = Draft::create(path, Replace::Name, self.monitor)?;
        draft.write(|file| Ok(file.write_all(bytes)?))?;
        draft.take_after(source, 0)?;
        drafts.push(draft);
        self.summary.debug_files.push(path.display().to_string());
        Ok(())
    }

    /// Adds the output and what belongs beside it to the files to commit.
    pub fn finish(mut self, drafts: &mut Vec<Draft<'a>>) -> Result<OptimizeSummary> {
        self.explain_pins();
        let (output, companions) = (self.output, self.take_companions());
        ensure_apart(output, "a file of debug information", companions.iter().map(|file| &file.source))?;
        self.draft.take_after(self.binary.path, self.job.delivery.added_mode)?;
        // Nothing belongs beside a device such as /dev/null.
        for companion in companions.iter().filter(|_| output.is_file() || !output.exists()) {
            self.add_companion(companion, drafts)?;
        }
        drafts.push(self.draft);
        Ok(self.summary)
    }
}
