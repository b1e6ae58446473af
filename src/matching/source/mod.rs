//! AutoFDO profiles, which count by source line, put onto blocks through the binary's DWARF.
//!
//! A position is a line relative to its function's first, so it outlives edits elsewhere in the file and any change of
//! compiler. But a line's code is spread over many blocks, and its count is that of the hottest. So a block takes the
//! largest count among its lines, and flow inference is free to lower it.

mod lines;

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::counts::{Counts, Entry, Outcome, graph_of};
use super::functions::{Matcher, Pair, Record};
use super::inference::{Evidence, Known, SURE, infer};
use super::odds::Lore;
use super::target::{Target, is_transfer};
use super::{CallCount, callees};
use crate::names;
use crate::profile::{Place, SourceBody, SourceFunction, add, scaled};
use crate::program::{Cfg, FunctionId};
use lines::{Lines, Row};
pub use lines::{has_lines, unit_names};

pub fn attach<'a>(target: &Target, functions: &'a [SourceFunction]) -> Result<Outcome<'a>> {
    let program = target.program;
    ensure!(has_lines(program.elf), "an AutoFDO profile counts by source line, so the binary has to be built with -g");
    let record = |profile: &'a SourceFunction| Record {
        name: &profile.name,
        file: &profile.file,
        weight: profile.body.total as f64,
        ..Record::default()
    };
    let records: Vec<Record> = functions.iter().map(record).collect();
    target.index();
    let namesakes = records.iter().flat_map(|record| target.family(&names::canonical(record.name)).collect::<Vec<_>>());
    let read = |mut addresses: Vec<u64>| {
        addresses.sort_unstable();
        Lines::read(program.elf, &addresses).context("cannot read the debug information")
    };
    let mut lines = read(namesakes.map(|(_, name)| name.address).collect())?;
    let likeness = |record: usize, cfg: &Cfg| Lookup::new(&lines, &functions[record].body).coverage(cfg);
    let pairs = Matcher::new(target, &records, &likeness, &[]).run(true);

    let mut by_function: BTreeMap<FunctionId, Vec<(&SourceFunction, &Pair)>> = BTreeMap::new();
    for (profile, pair) in
        functions.iter().zip(&pairs).flat_map(|(profile, pairs)| pairs.iter().map(move |pair| (profile, pair)))
    {
        by_function.entry(pair.function).or_default().push((profile, pair));
    }
    if pairs.iter().flatten().any(|pair| pair.stage > super::Stage::Clone) {
        lines = read(by_function.keys().map(|&id| program.function(id).address).collect())?;
    }
    // Timer samples are few, and inference needs room to divide them. Profiles with entries are left as they are.
    let unit = if functions.iter().all(|profile| profile.entries == 0) { 256.0 } else { 1.0 };
    let counts = by_function
        .into_par_iter()
        .map(|(id, clones)| place(target, &lines, id, &merge_clones(&clones, unit)))
        .collect();
    let entry = |(record, pairs): (&Record<'a>, &super::functions::Pairs)| Entry {
        name: Cow::Borrowed(record.name),
        weight: record.weight,
        stage: pairs.first().map(|pair| pair.stage),
        has_changed: false,
    };
    let mut outcome = Outcome {
        is_sampled: true,
        counts,
        entries: records.iter().zip(&pairs).map(entry).collect(),
        ..Outcome::default()
    };
    callees::warm(target, &mut outcome, &[], &Lore::default(), |_| Vec::new());
    Ok(outcome)
}

/// The sum of the records that go to one function. Entering a piece is not a call.
fn merge_clones(clones: &[(&SourceFunction, &Pair)], unit: f64) -> SourceFunction {
    let mut sum = SourceFunction::default();
    for (profile, pair) in clones {
        let mut body = profile.body.clone();
        body.each_count(&|count| *count = scaled(*count, pair.share * unit));
        sum.body.absorb(body);
        add(&mut sum.entries, if pair.is_piece { 0 } else { scaled(profile.entries, pair.share) });
    }
    sum
}

fn place(target: &Target, lines: &Lines, id: FunctionId, profile: &SourceFunction) -> Counts {
    let Ok(cfg) = target.cfg(id) else { return Counts::pinned(id, profile.entries, profile.body.total) };
    let (graph, mut lookup) = (graph_of(cfg), Lookup::new(lines, &profile.body));
    let mut evidence = Evidence::none(&graph, Lore::default().odds(target, cfg, &graph, &[]));
    for (known, block) in evidence.blocks.iter_mut().zip(&cfg.blocks) {
        if let Some(count) = lines.within(block.address..block.end()).filter_map(|row| lookup.count(row)).max() {
            *known = Known::Count(count, if count > 0 { 2 } else { 1 });
        }
    }
    if profile.entries > 0 {
        evidence.entries = Known::Count(profile.entries, SURE);
    }
    let mut counts = infer(target, cfg, &graph, &evidence);
    if counts.is_zero() && profile.body.total > 0 {
        counts =
            callees::guess(target, id, profile.body.total.div_ceil(cfg.blocks.len() as u64), &Lore::default(), |_| {
                Vec::new()
            });
    }
    for block in cfg.ids().filter(|&block| counts.blocks[block as usize] > 0) {
        for site in cfg
            .sites(block)
            .iter()
            .filter(|site| is_transfer(site) && !site.flow.is_direct() && target.callee(site).is_none())
        {
            for (name, count) in lines.within(site.address..site.address + 1).flat_map(|row| lookup.targets(row)) {
                let callee = target
                    .family(&names::canonical(name))
                    .find_map(|(region, own)| target.function_of(region).filter(|_| own.text == name));
                counts.calls.extend(callee.map(|callee| CallCount { block, site: site.address, callee, count }));
            }
        }
    }
    counts
}

/// Finds rows in one function's profile.
struct Lookup<'a> {
    lines: &'a Lines,
    root: &'a SourceBody,
    bodies: FxHashMap<u32, Option<&'a SourceBody>>,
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

impl<'a> Lookup<'a> {
    fn new(lines: &'a Lines, root: &'a SourceBody) -> Self {
        Lookup { lines, root, bodies: FxHashMap::default() }
    }

    fn line(&self, scope: u32, line: u32) -> u16 {
        line.wrapping_sub(self.lines.scopes[scope as usize].declared_at) as u16
    }

    /// `None` if the profiled build did not inline this call.
    fn body(&mut self, id: u32) -> Option<&'a SourceBody> {
        let scope = &self.lines.scopes[id as usize];
        let Some(parent) = scope.parent else { return Some(self.root) };
        if let Some(&body) = self.bodies.get(&id) {
            return body;
        }
        let line = self.line(parent, scope.call.0);
        let body = self.body(parent).and_then(|parent| {
            let callees = on_line(&parent.inlined, line);
            let is_it = |name: &str| is_same_callee(name, &scope.name);
            let best = callees
                .filter(|((_, name), _)| is_it(name))
                .min_by_key(|((place, _), _)| !spellings(scope.call.1).contains(&place.discriminator));
            best.map(|(_, body)| body)
        });
        *self.bodies.entry(id).or_insert(body)
    }

    /// `None` if the profile cannot know. A line that it could have seen and did not counts 0.
    fn count(&mut self, row: &Row) -> Option<u64> {
        let scope = row.scope.filter(|_| row.line != 0)?;
        let line = self.line(scope, row.line);
        let Some(body) = self.body(scope) else {
            // The call stands for all that was inlined here.
            let scope = &self.lines.scopes[scope as usize];
            let call = Row { scope: scope.parent, line: scope.call.0, discriminator: scope.call.1, ..*row };
            return self.count(&call).filter(|&count| count == 0);
        };
        let exact = spellings(row.discriminator)
            .into_iter()
            .find_map(|discriminator| body.counts.get(&Place { line, discriminator }));
        // The profiled build may have had no discriminators.
        let whole_line = || {
            let mut places =
                body.counts.range(Place { line, discriminator: 0 }..=Place { line, discriminator: u32::MAX });
            places.next_back().filter(|(place, _)| place.discriminator == 0).map(|(_, count)| count)
        };
        // A call that the profiled build inlined ran as often as the callee's first line.
        let inlined = on_line(&body.inlined, line)
            .filter_map(|(_, callee)| callee.counts.values().find(|&&count| count > 0))
            .max();
        Some(exact.or_else(whole_line).or(inlined).copied().unwrap_or(0))
    }

    fn targets(&mut self, row: &Row) -> Vec<(&'a str, u64)> {
        let Some((scope, body)) = row.scope.and_then(|scope| Some((scope, self.body(scope)?))) else {
            return Vec::new();
        };
        let targets = on_line(&body.targets, self.line(scope, row.line));
        targets
            .filter(|((place, _), _)| spellings(row.discriminator).contains(&place.discriminator))
            .map(|((_, name), &count)| (&name[..], count))
            .collect()
    }

    /// The share of the profile's own lines and inlined calls that the function has.
    fn coverage(&mut self, cfg: &Cfg) -> f32 {
        let (all, mut lines, mut calls) = (self.lines, FxHashSet::default(), FxHashSet::default());
        let rows = cfg.blocks.iter().flat_map(|block| all.within(block.address..block.end()));
        for (scope, line) in rows.filter_map(|row| Some((row.scope?, row.line))) {
            match all.scopes[scope as usize].parent {
                None => drop(lines.insert(self.line(scope, line))),
                Some(parent) if all.scopes[parent as usize].parent.is_none() => {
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

fn on_line<T>(sites: &BTreeMap<(Place, String), T>, line: u16) -> impl Iterator<Item = (&(Place, String), &T)> {
    sites
        .range((Place { line, discriminator: 0 }, String::new())..)
        .take_while(move |((place, _), _)| place.line == line)
}
