//! The job of describing a binary: its functions, which of them can move, and how a profile fits.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use super::binary::{Binary, with_profiles};
use super::profiles::Input;
use super::skip::Skip;
use crate::matching::{MatchReport, Matching};
use crate::program::{FunctionId, Pin, Pins, Program};
use crate::run::Monitor;

/// Describes a binary without changing it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspect {
    /// An executable or a shared library.
    pub binary: PathBuf,
    /// The counts to show, if any.
    pub profiles: Vec<Input>,
    /// The build that the profiles were taken on, if it is another one.
    pub profiled: Option<PathBuf>,
    /// The functions to take for pinned.
    pub skip: Skip,
}

/// What [`Inspect`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// In bytes.
    pub file_size: u64,
    /// Whether it may be loaded at any address.
    pub position_independent: bool,
    /// Why the file as a whole cannot be rewritten.
    pub refused: Option<String>,
    /// The share of the bytes of code whose functions have known bounds.
    pub code_share_understood: f64,
    /// How many functions each reason pins.
    pub pinned_by_reason: BTreeMap<String, usize>,
    /// The share of the profile's executed instructions that found their code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile_share_matched: Option<f64>,
    /// How they did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matching: Option<MatchReport>,
    /// By address.
    pub functions: Vec<FunctionInfo>,
}

/// A function with its fragments.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FunctionInfo {
    /// The symbol name, or the address of a function without one.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// The source file of a local symbol.
    pub file: Option<String>,
    /// Of the entry.
    pub address: u64,
    /// Without the fragments.
    pub size: u64,
    /// Why the function cannot move.
    pub pinned: Option<String>,
    /// Of a function that can move.
    pub blocks: usize,
    /// Likewise.
    pub jump_tables: usize,
    /// How often the function was entered. Only with a profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entries: Option<u64>,
    /// How many instructions it executed. Only with a profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executed_instructions: Option<u64>,
    /// By address.
    pub fragments: Vec<FragmentInfo>,
}

/// A part of a function that lies apart from it, such as `f.cold`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FragmentInfo {
    /// The symbol name, or the address.
    pub name: String,
    /// Of its start.
    pub address: u64,
    /// In bytes.
    pub size: u64,
    /// What decided the parent: `unique`, `file`, `last-local` or `control-flow`.
    pub rule: String,
}

impl Inspect {
    /// A job with no profiles.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), ..Self::default() }
    }

    /// Reads the files.
    pub fn run(&self, monitor: &Monitor) -> Result<Inspection> {
        monitor.step("reading");
        let binary = Binary::open(&self.binary)?;
        let elf = binary.elf()?;
        let ((program, pins), profile) = with_profiles(&self.profiles, || binary.load(&elf, &self.skip))?;
        let ids = (0..program.functions.len()).into_par_iter().map(FunctionId::new);
        let (functions, reasons): (Vec<_>, Vec<_>) = ids.map(|id| describe(&program, &pins, id)).unzip();
        let mut inspection = Inspection {
            file_size: binary.file.len() as u64,
            position_independent: elf.is_position_independent(),
            refused: program.ensure_rewritable().err().map(|error| format!("{error:#}")),
            code_share_understood: program.share_understood(),
            pinned_by_reason: count_reasons(reasons.into_iter().flatten()),
            profile_share_matched: None,
            matching: None,
            functions,
        };
        if !self.profiles.is_empty() {
            monitor.step("matching the profile");
            inspection.add_counts(binary.matching(&program, &pins, &profile, self.profiled.as_deref())?);
        }
        Ok(inspection)
    }
}

impl Inspection {
    fn add_counts(&mut self, matching: Matching) {
        let cold = (0..self.functions.len()).map(|id| (FunctionId::new(id), 0, 0));
        let movable = matching.functions.iter().map(|ran| (ran.cfg.function, ran.entries, ran.executed_instructions()));
        let pinned = matching.pinned.iter().map(|ran| (ran.function, ran.entries, ran.instructions));
        for (id, entries, instructions) in cold.chain(movable).chain(pinned) {
            let function = &mut self.functions[id.index()];
            (function.entries, function.executed_instructions) = (Some(entries), Some(instructions));
        }
        self.profile_share_matched = Some(matching.share_matched);
        self.matching = Some(matching.report);
    }
}

fn describe(program: &Program, pins: &Pins, id: FunctionId) -> (FunctionInfo, Option<Pin>) {
    let (function, cfg) = (program.function(id), program.cfg(id, pins));
    let fragments = function.fragments.iter().map(|fragment| {
        let code = &program.region(fragment.region).code;
        let name = program.names(fragment.region).first().map(|name| name.text.to_string());
        FragmentInfo {
            name: name.unwrap_or_else(|| code.start.to_string()),
            address: code.start.get(),
            size: code.end - code.start,
            rule: fragment.rule.to_string(),
        }
    });
    let aliases = program.names(function.regions[0]).iter().filter(|name| name.text != function.name);
    let info = FunctionInfo {
        name: function.label().into_owned(),
        aliases: aliases.map(|name| name.text.to_string()).collect(),
        file: (!function.file.is_empty()).then(|| function.file.to_string()),
        address: function.address.get(),
        size: function.size,
        pinned: cfg.as_ref().err().map(Pin::to_string),
        blocks: cfg.as_ref().map_or(0, |cfg| cfg.blocks.len()),
        jump_tables: cfg.as_ref().map_or(0, |cfg| cfg.tables.len()),
        entries: None,
        executed_instructions: None,
        fragments: fragments.collect(),
    };
    (info, cfg.err())
}

/// How many functions each reason pins.
pub(super) fn count_reasons(pins: impl Iterator<Item = impl Ord + ToString>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    pins.for_each(|pin| *counts.entry(pin).or_default() += 1);
    counts.into_iter().map(|(pin, count)| (pin.to_string(), count)).collect()
}
