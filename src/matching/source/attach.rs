//! Finds the count of each block's lines in a function's profile.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::lines::{ScopeId, SourceMap, SourceRow, has_lines};
use crate::matching::code::{callee, function_of, is_transfer};
use crate::matching::functions::{FunctionMatcher, FunctionPair, ProfiledFunction, RecordScope};
use crate::matching::graph::FunctionGraph;
use crate::matching::inference::{Evidence, Known, SURE};
use crate::matching::{
    Attached, CallCount, FunctionCounts, MatchStage, MatchTarget, RecordMatch, callees, static_odds,
};
use crate::names;
use crate::profile::{Accuracy, ByRecord, RecordId, SourceBody, SourceFunction, SourceLine, Sum, add, scaled};
use crate::program::{Cfg, FunctionId};

pub fn attach(target: &MatchTarget, functions: &[SourceFunction]) -> Result<Attached> {
    ensure!(has_lines(target.elf), "an AutoFDO profile counts by source line, so the binary has to be built with -g");
    let records = functions.iter().map(|it| ProfiledFunction::new(&it.name, &it.file, it.body.total as f64));
    let (records, index): (ByRecord<_>, _) = (records.collect(), target.name_index());
    let namesakes =
        functions.iter().flat_map(|it| index.family(target, &names::canonical(&it.name)).collect::<Vec<_>>());
    let read = |addresses| SourceMap::read(target.elf, &addresses).context("cannot read the debug information");
    let mut lines = read(namesakes.map(|(_, name)| name.address).collect())?;
    let likeness = |record: RecordId, cfg: &Cfg| LineLookup::new(&lines, &functions[record.index()].body).coverage(cfg);
    let pairs = FunctionMatcher::new(target, &records, &likeness, &[]).run(RecordScope::Source);

    let (mut by_function, mut records) = (BTreeMap::<FunctionId, Vec<_>>::new(), Vec::new());
    for (profile, pairs) in functions.iter().zip(&pairs) {
        pairs.iter().for_each(|pair| by_function.entry(pair.function).or_default().push((profile, pair)));
        let (weight, stage) = (profile.body.total as f64, pairs.first().map(|pair| pair.stage));
        records.push(RecordMatch { name: profile.name.clone(), weight, stage, has_changed: false });
    }
    if pairs.iter().flatten().any(|pair| pair.stage > MatchStage::Clone) {
        lines = read(by_function.keys().map(|&id| target.function(id).address).collect())?;
    }
    // Timer samples are few, and inference needs room to divide them. Profiles with entries are left as they are.
    let unit = if functions.iter().all(|profile| profile.entries == 0) { 256.0 } else { 1.0 };
    let place = |(id, clones): (_, Vec<_>)| place(target, &lines, id, &merge_clones(&clones, unit));
    let mut part = Attached::new(Accuracy::Sampled, by_function.into_par_iter().map(place).collect(), records);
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

fn place(target: &MatchTarget, lines: &SourceMap, id: FunctionId, profile: &SourceFunction) -> FunctionCounts {
    let Ok(cfg) = target.cfg(id) else { return FunctionCounts::pinned(id, profile.entries, profile.body.total) };
    let (graph, mut lookup) = (FunctionGraph::new(target, cfg), LineLookup::new(lines, &profile.body));
    let mut evidence = Evidence::new(&graph);
    evidence.blocks = cfg.map(|block| {
        let count = lines.within(cfg.block(block).code()).filter_map(|row| lookup.count(row)).max();
        count.map_or(Known::Nothing, |count| Known::Count(count, if count > 0 { 2 } else { 1 }))
    });
    if profile.entries > 0 {
        evidence.entries = Known::Count(profile.entries, SURE);
    }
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
    counts
}

/// Finds rows in one function's profile.
struct LineLookup<'a> {
    lines: &'a SourceMap,
    root: &'a SourceBody,
    bodies: FxHashMap<ScopeId, Option<&'a SourceBody>>,
}

/// The discriminators that a profile may have for one of DWARF's. Clang packs three numbers into it, and LLVM's
/// profiles have only the first; in flow-sensitive builds that is the low byte.
fn spellings(discriminator: u32) -> [u32; 3] {
    let base = match discriminator {
        _ if discriminator & 1 == 1 => 0,
        _ if discriminator & 0x40 == 0 => discriminator >> 1 & 0x1f,
        _ => discriminator >> 1 & 0x1f | (discriminator >> 7 & 0x7f) << 5,
    };
    [discriminator, base, discriminator & 0xff]
}

impl<'a> LineLookup<'a> {
    fn new(lines: &'a SourceMap, root: &'a SourceBody) -> Self {
        LineLookup { lines, root, bodies: FxHashMap::default() }
    }

    fn line(&self, scope: ScopeId, line: u32) -> u16 {
        line.wrapping_sub(self.lines.scopes[scope].declared_at) as u16
    }

    /// `None` if the profiled build did not inline this call.
    fn body(&mut self, id: ScopeId) -> Option<&'a SourceBody> {
        let scope = &self.lines.scopes[id];
        let Some(parent) = scope.parent else { return Some(self.root) };
        if let Some(&body) = self.bodies.get(&id) {
            return body;
        }
        let line = self.line(parent, scope.call_line);
        let body = self.body(parent).and_then(|parent| {
            let callees = on_line(&parent.inlined, line).filter(|((_, name), _)| is_same_callee(name, &scope.name));
            let wanted = spellings(scope.call_discriminator);
            callees.min_by_key(|((place, _), _)| !wanted.contains(&place.discriminator)).map(|(_, body)| body)
        });
        *self.bodies.entry(id).or_insert(body)
    }

    /// `None` if the profile cannot know. A line that it could have seen and did not counts 0.
    fn count(&mut self, row: &SourceRow) -> Option<u64> {
        let scope = row.scope.filter(|_| row.line != 0)?;
        let line = self.line(scope, row.line);
        let Some(body) = self.body(scope) else {
            // The call stands for all that was inlined here.
            let scope = &self.lines.scopes[scope];
            let call = SourceRow {
                scope: scope.parent,
                line: scope.call_line,
                discriminator: scope.call_discriminator,
                ..*row
            };
            return self.count(&call).filter(|&count| count == 0);
        };
        let at = |discriminator| SourceLine { line, discriminator };
        let exact = spellings(row.discriminator).into_iter().find_map(|spelling| body.counts.get(&at(spelling)));
        // The profiled build may have had no discriminators.
        let whole_line =
            || body.counts.get(&at(0)).filter(|_| body.counts.range(at(1)..=at(u32::MAX)).next().is_none());
        // A call that the profiled build inlined ran as often as the callee's first line.
        let inlined = on_line(&body.inlined, line).filter_map(|(_, it)| it.counts.values().find(|&&count| count > 0));
        Some(exact.or_else(whole_line).or(inlined.max()).copied().unwrap_or(0))
    }

    fn targets(&mut self, row: &SourceRow) -> Vec<(&'a str, u64)> {
        let Some((scope, body)) = row.scope.and_then(|id| Some((id, self.body(id)?))) else { return Vec::new() };
        let targets = on_line(&body.targets, self.line(scope, row.line));
        let targets = targets.filter(|((place, _), _)| spellings(row.discriminator).contains(&place.discriminator));
        targets.map(|((_, name), &count)| (&name[..], count)).collect()
    }

    /// The share of the profile's own lines and inlined calls that the function has.
    fn coverage(&mut self, cfg: &Cfg) -> f32 {
        let (all, mut lines, mut calls) = (self.lines, FxHashSet::default(), FxHashSet::default());
        let rows = cfg.blocks.iter().flat_map(|block| all.within(block.code()));
        for (scope, line) in rows.filter_map(|row| Some((row.scope?, row.line))) {
            match all.scopes[scope].parent {
                None => drop(lines.insert(self.line(scope, line))),
                Some(parent) if all.scopes[parent].parent.is_none() => {
                    calls.extend(self.body(scope).map(std::ptr::from_ref))
                }
                Some(_) => {}
            }
        }
        let found = self.root.counts.keys().filter(|place| lines.contains(&place.line)).count() + calls.len();
        found as f32 / (self.root.counts.len() + self.root.inlined.len()).max(1) as f32
    }
}

/// GCC gives a static function no linkage name, so one side may have only the plain one.
fn is_same_callee(a: &str, b: &str) -> bool {
    let is_plain_form = |plain: &str, mangled: &str| {
        mangled.contains(plain) && names::base_name(mangled).is_some_and(|base| base == plain)
    };
    names::canonical(a) == names::canonical(b) || is_plain_form(a, b) || is_plain_form(b, a)
}

fn on_line<T>(
    sites: &BTreeMap<(SourceLine, String), T>,
    line: u16,
) -> impl Iterator<Item = (&(SourceLine, String), &T)> {
    let later = sites.range((SourceLine { line, discriminator: 0 }, String::new())..);
    later.take_while(move |((place, _), _)| place.line == line)
}
