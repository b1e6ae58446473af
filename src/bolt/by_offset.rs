//! Puts counts by symbol and offset onto a binary.

use oxc_index::index_vec;
use rayon::prelude::*;

use super::model::{Collection, FdataProfile, FdataSymbol};
use super::repair::exact_counts;
use super::symbols::{self, Resolved, Spelling, at_offset};
use crate::address::AddrRange;
use crate::matching::code::instructions;
use crate::matching::*;
use crate::profile::{ByRecord, RecordId};
use crate::program::FunctionId;

pub fn attach(target: &MatchTarget, profile: &FdataProfile) -> Attached {
    let precision = if profile.translated { Precision::Translated } else { Precision::Instruction };
    let (mut part, _) = attach_symbols(target, &profile.symbols, profile.collection, precision);
    let changed = part.records.iter().filter(|record| record.has_changed).count();
    if changed > 0 {
        let advice = "give --profiled with the binary that it was taken on";
        part.warnings.push(format!("{changed} functions have changed since the fdata profile was taken; {advice}"));
    }
    callees::warm(target, &mut part, &[], &static_odds);
    part.records.retain(|record| record.weight > 0.0);
    part
}

/// The counts with a record for each symbol, and the function that each symbol belongs to.
pub fn attach_symbols(
    target: &MatchTarget,
    symbols: &ByRecord<FdataSymbol>,
    collection: Collection,
    precision: Precision,
) -> (Attached, Vec<Option<FunctionId>>) {
    let found = symbols::resolve(target, symbols);
    let address = |symbol: RecordId, offset: u64| {
        let code = &target.region(found[symbol]?.region).code;
        (offset < code.size()).then(|| code.start + offset)
    };
    let is_sound = |(symbol, found): (&FdataSymbol, &Option<Resolved>)| {
        let Some(Resolved { region, .. }) = *found else { return false };
        let code = if symbol.samples.is_empty() { Default::default() } else { instructions(target, region) };
        let strays = symbol.samples.keys().filter(|&&at| at_offset(&code, at).is_none()).count();
        // A translated sample may lie inside an instruction that BOLT made shorter.
        symbol.branches.iter().all(|branch| branch.from < target.region(region).code.size())
            && (precision == Precision::Translated || 4 * strays <= symbol.samples.len())
    };
    let sound: Vec<bool> = symbols.raw.par_iter().zip(&found.raw).map(is_sound).collect();
    let mut observations = Observations::new(target, precision);
    let mut weights: ByRecord<f64> = index_vec![0.0; symbols.len()];
    for ((id, symbol), &is_sound) in symbols.iter_enumerated().zip(&sound) {
        for branch in &symbol.branches {
            let from = address(id, branch.from).filter(|_| is_sound);
            observations.add_branch(from, address(branch.symbol, branch.to), branch.count);
            weights[branch.symbol] += branch.count as f64 * INSTRUCTIONS_PER_BRANCH;
        }
        for (&at, &count) in &symbol.samples {
            address(id, if is_sound { at } else { 0 }).inspect(|&at| observations.add_sample(at, count));
            weights[id] += count as f64 * SAMPLE_WEIGHT;
        }
    }
    let is_exact = collection == Collection::Counters;
    let fitted = observations.fit(|tally| if is_exact { exact_counts(target, tally) } else { tally.sampled() });
    let functions: Vec<_> = found.iter().map(|found| found.map(|found| target.owner(found.region))).collect();
    let misfits = |id| fitted.binary_search_by_key(&id, |it| it.counts.function).is_ok_and(|at| fitted[at].has_changed);
    let record = |(id, symbol): (RecordId, &FdataSymbol)| {
        let spelling = Spelling::parse(&symbol.name);
        let has_changed = functions[id.index()].is_some_and(|function| !sound[id.index()] || misfits(function));
        let stage = found[id].map(|found| found.stage).filter(|_| !has_changed);
        let weight = if spelling.is_foreign() { 0.0 } else { weights[id] };
        RecordMatch { name: spelling.name.into(), weight, stage, has_changed }
    };
    let records = symbols.iter_enumerated().map(record).collect();
    (Attached::new(collection.accuracy(), fitted.into_iter().map(|it| it.counts).collect(), records), functions)
}
