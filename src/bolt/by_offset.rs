//! BOLT's profiles, which count by symbol and offset, in both directions.

pub mod export;
mod symbols;
mod view;
pub mod yaml;

use std::borrow::Cow;

use rayon::prelude::*;

use super::addresses::{INSTRUCTIONS_PER_BRANCH, Observations, Tolerance};
use super::callees;
use super::counts::{Entry, Outcome};
use super::inference::SAMPLE_WEIGHT;
use super::odds::Lore;
use super::target::Target;
use crate::profile::{Collection, OUTSIDE, FdataProfile, Sample, Span, FdataSymbol};
use crate::program::{FunctionId, RegionId};
use symbols::{Resolver, Spelling, at_offset};

pub fn attach_fdata<'a>(target: &Target, part: &'a FdataProfile) -> Outcome<'a> {
    let observations = Observations {
        is_exact: part.collection == Collection::Counters,
        is_vague: part.translated,
        tolerance: if part.translated { Tolerance::Any } else { Tolerance::Few },
        ..Observations::default()
    };
    let (mut outcome, _) = attach_symbols(target, &part.symbols, observations);
    let changed = outcome.entries.iter().filter(|entry| entry.has_changed).count();
    if changed > 0 {
        outcome.warnings.push(format!("{changed} functions have changed since the fdata profile was taken; give --profiled with the binary that it was taken on"));
    }
    callees::warm(target, &mut outcome, &[], &Lore::default(), |_| Vec::new());
    outcome.entries.retain(|entry| entry.weight > 0.0);
    outcome
}

/// An outcome with an entry for each symbol, and the function that each belongs to.
fn attach_symbols<'a>(
    target: &Target,
    symbols: &'a [FdataSymbol],
    mut observations: Observations,
) -> (Outcome<'a>, Vec<Option<FunctionId>>) {
    let program = target.program;
    let found = Resolver::resolve(target, symbols);
    let address = |symbol: usize, offset: u64| {
        let code = &program.region(found.get(symbol).copied()??.0).code;
        code.start.checked_add(offset).filter(|address| code.contains(address))
    };
    let is_sound = |(symbol, found): (&FdataSymbol, &Option<(RegionId, _)>)| {
        let Some((region, _)) = *found else { return false };
        let size = program.region(region).code.end - program.region(region).code.start;
        let code = if symbol.samples.is_empty() { Vec::new() } else { target.instructions(region) };
        let strays = symbol.samples.iter().filter(|sample| at_offset(&code, sample.at).is_none()).count();
        // A translated sample may lie inside an instruction that BOLT made shorter.
        symbol.branches.iter().all(|branch| branch.from < size)
            && (observations.tolerance == Tolerance::Any || 4 * strays <= symbol.samples.len())
    };
    let sound: Vec<bool> = symbols.par_iter().zip(&found).map(is_sound).collect();
    let mut weights = vec![0.0; symbols.len()];
    for (index, symbol) in symbols.iter().enumerate() {
        for branch in &symbol.branches {
            let (from, to) =
                (address(index, branch.from).filter(|_| sound[index]), address(branch.symbol as usize, branch.to));
            observations.branches.push(Span {
                from: from.unwrap_or(OUTSIDE),
                to: to.unwrap_or(OUTSIDE),
                count: branch.count,
            });
            weights[branch.symbol as usize] += branch.count as f64 * INSTRUCTIONS_PER_BRANCH;
        }
        for sample in &symbol.samples {
            let at = address(index, if sound[index] { sample.at } else { 0 });
            observations.samples.extend(at.map(|at| Sample { at, count: sample.count }));
            weights[index] += sample.count as f64 * SAMPLE_WEIGHT as f64;
        }
    }
    let placed = observations.place(target);
    let fits = |region| {
        placed
            .binary_search_by_key(&program.owner(region), |placed| placed.counts.function)
            .ok()
            .is_none_or(|at| placed[at].fits)
    };
    let entry = |(index, symbol): (usize, &'a FdataSymbol)| {
        let spelling = Spelling::parse(&symbol.name);
        let has_changed = found[index].is_some_and(|(region, _)| !sound[index] || !fits(region));
        let stage = found[index].map(|(_, stage)| stage).filter(|_| !has_changed);
        Entry {
            name: Cow::Borrowed(spelling.name),
            weight: if spelling.is_foreign() { 0.0 } else { weights[index] },
            stage,
            has_changed,
        }
    };
    let entries = symbols.iter().enumerate().map(entry).collect();
    let counts = placed.into_iter().map(|placed| placed.counts).collect();
    let functions = found.iter().map(|found| found.map(|(region, _)| program.owner(region))).collect();
    (Outcome { is_sampled: !observations.is_exact, counts, entries, ..Outcome::default() }, functions)
}
