//! Puts a profile's counts onto a program's functions and blocks. `docs/matching.md` gives the overview.
//!
//! Each part of a profile has a module that ties its keys to code. What names no code of its own build, such as an
//! address, is tied to the profiled binary first and so becomes a graph with hashes, which `graphs` matches to any
//! other build.

mod addresses;
mod block_map;
mod blocks;
mod bolt;
mod callees;
mod circulation;
mod counts;
mod export;
mod functions;
mod graph;
mod graphs;
mod inference;
mod odds;
mod propeller;
mod recordings;
mod report;
mod source;
mod stale;
mod target;

use anyhow::{Result, bail};
use rayon::iter::Either;
use rayon::prelude::*;

use crate::profile::{EdgeProfile, Format, Profile};
use crate::program::{BlockId, Cfg, FunctionId, Pin, Program};
use counts::{Counts, Entry, Outcome, sum_by_function};
pub use report::{Report, Stage, StageShare, Unmatched};
use target::Target;

/// A call or tail call, direct or not, of a function of this binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallCount {
    pub block: BlockId,
    /// The address of the instruction.
    pub site: u64,
    pub callee: FunctionId,
    pub count: u64,
}

/// A function that ran. A block with a count of 0 is taken for cold.
#[derive(Clone, Debug)]
pub struct Annotated {
    pub cfg: Cfg,
    pub entries: u64,
    /// By block.
    pub blocks: Vec<u64>,
    /// Sorted, each pair of blocks at most once; also those of indirect jumps. Edges that never ran may be left out.
    pub edges: Vec<EdgeProfile>,
    /// By block, then site.
    pub calls: Vec<CallCount>,
}

/// A function that ran but cannot be moved.
#[derive(Clone, Copy, Debug)]
pub struct PinnedHot {
    pub function: FunctionId,
    pub pin: Pin,
    pub entries: u64,
    /// How many instructions it executed; an estimate if the profile has no counts inside it.
    pub instructions: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Matching {
    /// By function id.
    pub functions: Vec<Annotated>,
    pub pinned: Vec<PinnedHot>,
    /// The share of the profile's executed instructions that found their code, from 0 to 1.
    pub share_matched: f64,
    pub report: Report,
    /// Whether every count is an estimate from samples.
    pub is_sampled: bool,
}

impl Annotated {
    pub fn executed_instructions(&self) -> u64 {
        let counts = self.cfg.blocks.iter().zip(&self.blocks);
        counts.fold(0, |sum, (block, count)| sum.saturating_add(count.saturating_mul(block.instructions.into())))
    }

    pub fn edge(&self, from: BlockId, to: BlockId) -> u64 {
        self.edges.binary_search_by_key(&(from, to), |edge| (edge.from, edge.to)).map_or(0, |at| self.edges[at].count)
    }
}

impl Matching {
    /// As if every block and edge had run once.
    pub fn assume_hot(program: &Program) -> Self {
        let annotate = |function| -> Result<Annotated, PinnedHot> {
            let cfg = program.cfg(function).map_err(|pin| pinned(program, pin, &Counts::pinned(function, 1, 0)))?;
            let edges =
                cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| EdgeProfile { from, to, count: 1 }));
            let mut edges: Vec<_> = edges.collect();
            edges.sort_unstable();
            Ok(Annotated { entries: 1, blocks: vec![1; cfg.blocks.len()], edges, calls: Vec::new(), cfg })
        };
        let results = program.function_ids().collect::<Vec<_>>().into_par_iter().map(annotate);
        let (functions, pinned) = results.partition_map(|result| result.map_or_else(Either::Right, Either::Left));
        Self { functions, pinned, share_matched: 1.0, ..Self::default() }
    }

    /// Fails if nothing matches. `profiled` is the binary that the profile was taken on, if it is another one; it
    /// may be an optimized binary.
    pub fn new(program: &Program, profile: &Profile, profiled: Option<&Program>) -> Result<Self> {
        let mut target = Target::new(program);
        let profiled = profiled.map(Target::new);
        let mut outcomes = attach(&target, profile, profiled.as_ref())?;
        outcomes.retain(|outcome| !outcome.entries.is_empty() || !outcome.warnings.is_empty());
        balance(&target, profile, &mut outcomes);
        let (share_matched, report) = Report::new(&outcomes);
        let is_sampled = outcomes.iter().all(|outcome| outcome.is_sampled || outcome.counts.is_empty());
        let mut all: Vec<Counts> = outcomes.into_iter().flat_map(|outcome| outcome.counts).collect();
        sum_by_function(&mut all);
        if all.is_empty() || share_matched == 0.0 {
            bail!("{}", report.failure(profile));
        }
        all.par_iter_mut().for_each(Counts::tidy);
        let mut matching = Self { share_matched, report, is_sampled, ..Self::default() };
        for counts in all {
            match target.take_cfg(counts.function) {
                Ok(cfg) => {
                    let Counts { entries, blocks, edges, calls, .. } = counts;
                    matching.functions.push(Annotated { cfg, entries, blocks, edges, calls });
                }
                Err(pin) => matching.pinned.push(pinned(program, pin, &counts)),
            }
        }
        Ok(matching)
    }

    /// The counts as a tidy profile that `format` can hold.
    pub fn export(&self, program: &Program, format: Format) -> Result<Profile> {
        let counts = |function: &Annotated| Counts {
            blocks: function.blocks.clone(),
            edges: function.edges.clone(),
            calls: function.calls.clone(),
            ..Counts::pinned(function.cfg.function, function.entries, 0)
        };
        let mut profile = Profile::default();
        match format {
            Format::Native => {
                let moved = self.functions.iter().map(|function| (counts(function), Some(&function.cfg)));
                let pinned =
                    self.pinned.iter().map(|pinned| (Counts::pinned(pinned.function, pinned.entries, 0), None));
                let mut all: Vec<_> = moved.chain(pinned).collect();
                all.sort_by_key(|(counts, _)| counts.function);
                let all: Vec<_> = all.iter().map(|(counts, cfg)| (counts, *cfg)).collect();
                profile.functions = export::graphs(program, &all, self.is_sampled);
            }
            Format::Fdata => profile.offsets.push(bolt::export::fdata(Target::new(program), self)),
            Format::Yaml => profile.bolt.push(bolt::export::yaml(Target::new(program), self)),
            Format::Propeller => profile.propeller = propeller::export(&Target::new(program), self)?,
        }
        profile.tidy();
        Ok(profile)
    }
}

fn attach<'a>(target: &Target, profile: &'a Profile, profiled: Option<&Target>) -> Result<Vec<Outcome<'a>>> {
    let mut outcomes = Vec::from(graphs::attach(target, &profile.functions));
    let source = profiled.unwrap_or(target);
    let mut on_source = Vec::new();
    on_source.extend(profile.offsets.iter().map(|part| bolt::attach_fdata(source, part)));
    on_source.extend(profile.bolt.iter().map(|part| bolt::yaml::attach(source, part)));

    // These two can do without the profiled binary, if it lacks what they need.
    if !profile.propeller.is_empty() {
        let (binary, list) =
            if block_map::is_present(source.program.elf) { (source, &mut on_source) } else { (target, &mut outcomes) };
        list.push(propeller::attach(binary, &profile.propeller)?);
    }
    if !profile.source.is_empty() {
        let (binary, list) =
            if source::has_lines(source.program.elf) { (source, &mut on_source) } else { (target, &mut outcomes) };
        list.push(source::attach(binary, &profile.source)?);
    }

    let binaries: Vec<&Target> = [target].into_iter().chain(profiled).collect();
    let recorded = recordings::sort(&profile.recordings, &binaries)?;
    outcomes.extend(recorded[0].attach(target));
    on_source.extend(recorded.get(1).into_iter().flat_map(|recorded| recorded.attach(source)));

    match profiled {
        None => outcomes.extend(on_source),
        Some(profiled) => outcomes.extend(on_source.into_iter().map(|outcome| carry_over(outcome, profiled, target))),
    }
    Ok(outcomes)
}

/// Turns an outcome on the profiled binary into one on the target.
fn carry_over<'a>(mut old: Outcome<'a>, profiled: &Target, target: &Target) -> Outcome<'a> {
    sum_by_function(&mut old.counts);
    old.counts.par_iter_mut().for_each(Counts::tidy);
    let functions: Vec<_> = old.counts.iter().map(|counts| (counts, profiled.cfg(counts.function).ok())).collect();
    let graphs = export::graphs(profiled.program, &functions, old.is_sampled);
    let new = graphs::Set { target, functions: &graphs, first: 0, hashes: graphs::Hashes::Own }.attach(&[]);

    let scale = old.matched_weight() / new.weight().max(1.0);
    old.entries.retain(|entry| entry.stage.is_none());
    let entry = |entry: Entry| Entry { name: entry.name.into_owned().into(), weight: entry.weight * scale, ..entry };
    old.entries.extend(new.entries.into_iter().map(entry));
    Outcome { counts: new.counts, inferred: new.inferred, ..old }
}

/// Brings all counts to one scale: each kind of sample has an equal say, and together as much as the exact counts.
fn balance(target: &Target, profile: &Profile, outcomes: &mut [Outcome]) {
    if outcomes.iter().filter(|outcome| !outcome.counts.is_empty()).count() < 2 {
        return;
    }
    let total = |outcome: &Outcome| outcome.counts.iter().map(|counts| counts.instructions(target)).sum::<f64>();
    let totals: Vec<f64> = outcomes.iter().map(total).collect();
    let of_kind = |is_sampled| {
        outcomes
            .iter()
            .zip(&totals)
            .filter(move |(outcome, total)| outcome.is_sampled == is_sampled && **total > 0.0)
            .map(|(_, &total)| total)
    };
    let largest = of_kind(true).fold(0.0, f64::max);
    let (exact, sampled) = profile.balance(of_kind(false).sum(), largest * of_kind(true).count() as f64);
    for (outcome, total) in outcomes.iter_mut().zip(totals).filter(|&(_, total)| total > 0.0) {
        let factor = if outcome.is_sampled { sampled * largest / total } else { exact };
        outcome.counts.iter_mut().for_each(|counts| counts.scale(factor));
        // Formats measure weight in their own ways; the counts are what they have in common.
        let per_weight = factor * total / outcome.matched_weight().max(1.0);
        outcome.entries.iter_mut().for_each(|entry| entry.weight *= per_weight);
    }
}

fn pinned(program: &Program, pin: Pin, counts: &Counts) -> PinnedHot {
    let (function, entries) = (counts.function, counts.entries);
    // An instruction has about four bytes, and a call runs at most a few hundred before it returns or calls on.
    let per_call = (program.function(function).size / 4).clamp(1, 200);
    let instructions =
        if counts.pinned_instructions > 0 { counts.pinned_instructions } else { entries.saturating_mul(per_call) };
    PinnedHot { function, pin, entries, instructions }
}
