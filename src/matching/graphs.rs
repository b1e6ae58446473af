//! Profiles that carry their own graphs and hashes, and so apply to any build.

use std::borrow::Cow;

use rayon::prelude::*;

use super::counts::{Counts, Entry, Outcome};
use super::functions::{Matcher, Pair, Pairs, Record};
use super::odds::Lore;
use super::stale::{Version, similarity};
use super::target::Target;
use super::{CallCount, Stage, callees};
use crate::profile::{BlockHash, FunctionProfile};
use crate::program::{Cfg, FunctionId};

/// The hashes that a profile's blocks are compared with.
#[derive(Clone, Copy)]
pub enum Hashes<'a> {
    Own,
    /// Another tool's, as computed for a function of the binary.
    Foreign(&'a (dyn Fn(&Cfg) -> Vec<BlockHash> + Sync)),
}

impl Hashes<'_> {
    fn of(self, cfg: &Cfg) -> Vec<BlockHash> {
        match self {
            Hashes::Own => cfg.blocks.iter().map(|block| block.hash).collect(),
            Hashes::Foreign(hashes) => hashes(cfg),
        }
    }
}

/// The outcomes of the exact and of the sampled functions. Each build is matched on its own, one to one.
pub fn attach<'a>(target: &Target, functions: &'a [FunctionProfile]) -> [Outcome<'a>; 2] {
    /// Another program shares `main`, `_init` and little else.
    const FOREIGN: f64 = 0.05;
    let mut builds: Vec<Outcome> = Vec::new();
    let mut first = 0;
    for build in functions.chunk_by(|a, b| (a.build, a.sampled) == (b.build, b.sampled)) {
        let set = Set { target, functions: build, first, hashes: Hashes::Own };
        builds.push(Outcome { is_sampled: build[0].sampled, ..set.attach(&[]) });
        first += build.len() as u32;
    }
    let share = |build: &Outcome| build.matched_weight() / build.weight().max(1.0);
    let best = builds.iter().map(share).fold(0.0, f64::max);
    let mut outcomes = [false, true].map(|is_sampled| Outcome { is_sampled, ..Outcome::default() });
    for mut build in builds {
        if share(&build) < FOREIGN * best {
            build.counts.clear();
            build.entries.iter_mut().for_each(|entry| entry.stage = None);
        }
        outcomes[usize::from(build.is_sampled)].extend(build);
    }
    outcomes
}

/// The functions of one build.
pub struct Set<'a, 't> {
    pub target: &'t Target<'t>,
    pub functions: &'a [FunctionProfile],
    /// The index by which calls name the first of them.
    pub first: u32,
    pub hashes: Hashes<'t>,
}

impl<'a> Set<'a, '_> {
    /// `taken` are functions that other records of the same profile already have.
    pub fn attach(&self, taken: &[FunctionId]) -> Outcome<'a> {
        let pairs = self.pair_by_address().unwrap_or_else(|| self.pair_by_stages(taken));
        let is_unchanged = |(profile, pairs): (&FunctionProfile, &Pairs)| {
            pairs.iter().all(|pair| self.target.cfg(pair.function).ok().is_none_or(|cfg| self.is_same(profile, cfg)))
        };
        let unchanged: Vec<bool> = self.functions.par_iter().zip(&pairs).map(is_unchanged).collect();
        let is_stale = unchanged.contains(&false)
            || self.functions.iter().zip(&pairs).any(|(profile, pairs)| pairs.is_empty() && profile.entries > 0);
        let lore = if is_stale { Lore::learn(self.functions) } else { Lore::default() };

        let all = self.functions.par_iter().zip(&pairs);
        let (pairs, lore) = (&pairs, &lore);
        let counts =
            all.flat_map_iter(|(profile, own)| own.iter().map(move |pair| self.counts(profile, pair, pairs, lore)));
        let mut outcome = Outcome { counts: counts.collect(), ..Outcome::default() };
        for ((profile, pairs), is_unchanged) in self.functions.iter().zip(pairs).zip(unchanged) {
            let identity = &profile.identity;
            let name = if identity.name.is_empty() {
                Cow::Owned(format!("{:#x}", identity.address))
            } else {
                Cow::from(&identity.name)
            };
            let stage = pairs.first().map(|pair| pair.stage);
            outcome.entries.push(Entry { name, weight: weight(profile), stage, has_changed: !is_unchanged });
        }
        if is_stale {
            outcome.counts.iter_mut().for_each(|counts| counts.is_estimate = true);
            callees::warm(self.target, &mut outcome, taken, lore, |cfg| self.hashes.of(cfg));
        }
        outcome
    }

    fn pair_by_address(&self) -> Option<Vec<Pairs>> {
        let program = self.target.program;
        let pair = |profile: &FunctionProfile| {
            let function = program.function_at(profile.identity.address);
            function.map(|function| Pair::whole(function, Stage::Exact)).into_iter().collect()
        };
        (self.functions.first()?.build == self.target.build).then(|| self.functions.iter().map(pair).collect())
    }

    fn pair_by_stages(&self, taken: &[FunctionId]) -> Vec<Pairs> {
        let record = |profile: &'a FunctionProfile| Record {
            name: &profile.identity.name,
            file: &profile.identity.file,
            weight: weight(profile),
            code: Some(profile).filter(|_| matches!(self.hashes, Hashes::Own)),
            callees: profile.calls.iter().filter_map(|call| self.index(call.callee)).collect(),
        };
        let likeness = |record: usize, cfg: &Cfg| match &self.functions[record] {
            profile
                if self.is_same(profile, cfg)
                    && profile.blocks.iter().zip(&cfg.blocks).all(|(a, b)| a.hash == b.hash) =>
            {
                1.0
            }
            profile => {
                let sizes = cfg.blocks.iter().map(|block| block.instructions);
                let likeness = 0.9 * similarity(profile, self.hashes.of(cfg).into_iter().zip(sizes));
                if self.is_same(profile, cfg) { 0.5 + likeness / 2.0 } else { likeness }
            }
        };
        let records: Vec<Record> = self.functions.iter().map(record).collect();
        Matcher::new(self.target, &records, &likeness, taken).run(false)
    }

    fn index(&self, callee: u32) -> Option<u32> {
        callee.checked_sub(self.first).filter(|&index| (index as usize) < self.functions.len())
    }

    fn is_same(&self, profile: &FunctionProfile, cfg: &Cfg) -> bool {
        matches!(self.hashes, Hashes::Own)
            && profile.identity.hash == cfg.hash
            && profile.blocks.len() == cfg.blocks.len()
    }

    fn counts(&self, profile: &FunctionProfile, pair: &Pair, pairs: &[Pairs], lore: &Lore) -> Counts {
        let callee = |callee: u32| pairs[self.index(callee)? as usize].first().map(|pair| pair.function);
        let mut counts = match self.target.cfg(pair.function) {
            Err(_) => Counts::pinned(
                pair.function,
                profile.entries,
                if profile.blocks.is_empty() { 0 } else { weight(profile) as u64 },
            ),
            Ok(cfg) if self.is_same(profile, cfg) => self.copy(profile, cfg, callee),
            Ok(cfg) => Version { target: self.target, cfg, hashes: self.hashes.of(cfg), lore }.project(
                profile,
                pair.is_piece,
                callee,
            ),
        };
        counts.scale(pair.share);
        counts
    }

    /// The code is the same, though it may have been encoded differently and may call other functions.
    fn copy(&self, profile: &FunctionProfile, cfg: &Cfg, callee: impl Fn(u32) -> Option<FunctionId>) -> Counts {
        let is_same_build = profile.build == self.target.build;
        let call = |call: &crate::profile::CallProfile| {
            let address = cfg.block(call.block).address + u64::from(call.offset);
            let sites = cfg.sites(call.block).iter().filter(|site| super::target::is_transfer(site));
            let site = sites.min_by_key(|site| site.address.abs_diff(address))?;
            let callee = if is_same_build { None } else { self.target.callee(site) }.or_else(|| callee(call.callee))?;
            Some(CallCount { block: call.block, site: site.address, callee, count: call.count })
        };
        Counts {
            blocks: profile.blocks.iter().map(|block| block.count).collect(),
            edges: profile.edges.iter().copied().filter(|edge| edge.count > 0).collect(),
            calls: profile.calls.iter().filter_map(call).collect(),
            ..Counts::pinned(cfg.function, profile.entries, 0)
        }
    }
}

fn weight(profile: &FunctionProfile) -> f64 {
    let executed = profile.blocks.iter().map(|block| block.count as f64 * f64::from(block.instructions));
    executed.sum::<f64>().max(profile.entries as f64)
}
