//! Finds the count of each block's lines in a function's profile.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::lines::{SourceMap, has_lines};
use super::lookup::{LineLookup, Numbering};
use crate::matching::code::{callee, function_of, is_transfer};
use crate::matching::functions::{FunctionMatcher, FunctionPair, Pairs, ProfiledFunction, RecordScope};
use crate::matching::graph::FunctionGraph;
use crate::matching::inference::{Evidence, Known, SURE};
use crate::matching::{
    Attached, CallCount, FunctionCounts, MatchStage, MatchTarget, RecordMatch, callees, static_odds,
};
use crate::names;
use crate::profile::{Accuracy, ByRecord, RecordId, SourceFunction, Sum, add, scaled};
use crate::program::{Cfg, FunctionId};

pub fn attach(target: &MatchTarget, functions: &[SourceFunction]) -> Result<Attached> {
    ensure!(has_lines(target.elf), "an AutoFDO profile counts by source line, so the binary has to be built with -g");
    let records = functions.iter().map(|it| ProfiledFunction::new(&it.name, &it.file, it.body.total as f64));
    let (records, index): (ByRecord<_>, _) = (records.collect(), target.name_index());
    let namesakes =
        functions.iter().flat_map(|it| index.family(target, &names::canonical(&it.name)).collect::<Vec<_>>());
    let read =
        |addresses| SourceMap::read(target.elf, target.path, &addresses).context("cannot read the debug information");
    let mut lines = read(namesakes.map(|(_, name)| name.address).collect())?;
    let likeness = |record: RecordId, cfg: &Cfg| {
        LineLookup::new(&lines, &functions[record.index()].body, Numbering::Whole).coverage(cfg)
    };
    let pairs = FunctionMatcher::new(target, &records, &likeness, &[]).run(RecordScope::Source);

    let mut by_function = BTreeMap::<FunctionId, Vec<_>>::new();
    for (profile, pairs) in functions.iter().zip(&pairs) {
        pairs.iter().for_each(|pair| by_function.entry(pair.function).or_default().push((profile, pair)));
    }
    if pairs.iter().flatten().any(|pair| pair.stage > MatchStage::Clone) {
        lines = read(by_function.keys().map(|&id| target.function(id).address).collect())?;
    }
    // Timer samples are few, and inference needs room to divide them. Profiles with entries are left as they are.
    let unit = if functions.iter().all(|profile| profile.entries == 0) { 256.0 } else { 1.0 };
    let merged: Vec<_> = by_function.into_par_iter().map(|(id, clones)| (id, merge_clones(&clones, unit))).collect();
    let bodies = merged.iter().filter_map(|(id, profile)| Some((target.cfg(*id).ok()?, &profile.body)));
    let numbering = Numbering::choose(&lines, &bodies.collect::<Vec<_>>());
    let (counts, are_guesses): (Vec<_>, Vec<_>) =
        merged.par_iter().map(|(id, profile)| place(target, &lines, numbering, *id, profile)).unzip();

    let is_guess = |id| merged.binary_search_by_key(&id, |(own, _)| *own).is_ok_and(|index| are_guesses[index]);
    let record = |(profile, pairs): (&SourceFunction, &Pairs)| {
        let stage = pairs.iter().find(|pair| !is_guess(pair.function)).map(|pair| pair.stage);
        RecordMatch { name: profile.name.clone(), weight: profile.body.total as f64, stage, has_changed: false }
    };
    let mut part = Attached::new(Accuracy::Sampled, counts, functions.iter().zip(&pairs).map(record).collect());
    part.warnings.extend(lines.failure.map(|failure| format!("some source lines lack their function: {failure}")));
    callees::warm(target, &mut part, &[], &static_odds);
    Ok(part)
}

/// The sum of the records that go to one function. Entering a piece is not a call.
fn merge_clones(clones: &[(&SourceFunction, &FunctionPair)], unit: f64) -> SourceFunction {
    let mut sum = SourceFunction::default();
    for (profile, pair) in clones {
        let mut body = profile.body.clone();
        body.each_count(&mut |count| *count = scaled(*count, pair.share * unit));
        sum.body.absorb(&mut body);
        add(&mut sum.entries, if pair.is_piece { 0 } else { scaled(profile.entries, pair.share) });
    }
    sum
}

/// The counts, and whether they are only a guess, since the function has none of the lines that ran.
fn place(
    target: &MatchTarget,
    lines: &SourceMap,
    numbering: Numbering,
    id: FunctionId,
    profile: &SourceFunction,
) -> (FunctionCounts, bool) {
    let Ok(cfg) = target.cfg(id) else {
        return (FunctionCounts::pinned(id, profile.entries, profile.body.total), false);
    };
    let (graph, mut lookup) = (FunctionGraph::new(target, cfg), LineLookup::new(lines, &profile.body, numbering));
    let mut evidence = Evidence::new(&graph);
    evidence.blocks = cfg.map(|block| {
        let count = lines.within(cfg.block(block).code()).filter_map(|row| lookup.count(row)).max();
        count.map_or(Known::Nothing, |count| Known::Count(count, if count > 0 { 2 } else { 1 }))
    });
    if profile.entries > 0 {
        evidence.entries = Known::Count(profile.entries, SURE);
    }
    let is_guess = profile.body.total > 0 && evidence.blocks.iter().all(|known| known.count().unwrap_or(0) == 0);
    let mut counts = evidence.infer();
    if counts.is_zero() && profile.body.total > 0 {
        counts = callees::guess(target, id, profile.body.total.div_ceil(cfg.blocks.len() as u64), &static_odds);
    }
    for block in cfg.ids().filter(|&block| counts.blocks[block] > 0) {
        let indirect = cfg.sites(block).iter().filter(|site| is_transfer(site) && !site.flow.is_direct());
        for site in indirect.filter(|site| callee(target, site).is_none()) {
            for (name, count) in lines.within(site.address.byte()).flat_map(|row| lookup.targets(row)) {
                let canonical = names::canonical(name);
                let mut named = target.name_index().family(target, &canonical).filter(|(_, own)| own.text == name);
                let callee = named.find_map(|(region, _)| function_of(target, region));
                counts.calls.extend(callee.map(|callee| CallCount { block, site: site.address, callee, count }));
            }
        }
    }
    (counts, is_guess)
}
