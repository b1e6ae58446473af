//! Profiles that carry their own graphs and hashes, and so apply to any build.

use oxc_index::IndexSlice;
use rayon::prelude::*;

use super::code::{callee, transfer_near};
use super::functions::{FunctionMatcher, FunctionPair, Pairs, ProfiledFunction, RecordScope};
use super::graph::FunctionGraph;
use super::kinship::{Kinship, LEAST_SHARE, ProfiledBuild};
use super::odds::BranchPredictor;
use super::stale::{PairedCallee, Stale, similarity};
use super::{Attached, CallCount, FunctionCounts, MatchStage, MatchTarget, RecordMatch, callees};
use crate::names;
use crate::profile::{Accuracy, BlockProfile, ByBlock, ByRecord, CallProfile, FunctionProfile, Identity, RecordId};
use crate::program::{BlockHash, Cfg, FunctionId};

/// The exact and the sampled functions. Each build is matched on its own, one to one, and those of other binaries are
/// left out.
pub fn attach(target: &MatchTarget, functions: &[FunctionProfile]) -> [Attached; 2] {
    let mut parts = [Accuracy::Exact, Accuracy::Sampled].map(|accuracy| Attached { accuracy, ..Attached::default() });
    for (matcher, pairs) in own_builds(target, &ProfiledBuild::all(functions)) {
        let build = matcher.attach_pairs(&pairs, &[]);
        let part = &mut parts[build.accuracy as usize];
        part.counts.extend(build.counts);
        part.records.extend(build.records);
        part.inferred += build.inferred;
    }
    parts
}

/// A profile of one build is taken to be meant for the target, however little they share.
fn own_builds<'a>(target: &'a MatchTarget, builds: &[ProfiledBuild<'a>]) -> Vec<(GraphMatcher<'a>, ByRecord<Pairs>)> {
    let is_shared = builds.iter().any(|build| build.id() != builds[0].id());
    let has_name = |name: &str| target.name_index().family(target, &names::canonical(name)).next().is_some();
    let is_possible = |build: &&ProfiledBuild| match is_shared {
        _ if build.id() == target.build => true,
        true => !build.ways_in().are_missing(target.elf, has_name),
        false => !build.ways_in().is_other_module(target.elf, has_name),
    };
    let matchers = builds.iter().filter(is_possible).map(|&build| GraphMatcher::of(target, build));
    let paired = matchers.map(|matcher| (matcher.pair(&[]), matcher)).map(|(pairs, matcher)| (matcher, pairs));
    if !is_shared {
        return paired.collect();
    }
    let mut judged: Vec<_> = paired.map(|(matcher, pairs)| (matcher.kinship(&pairs), (matcher, pairs))).collect();
    judged.retain(|(kinship, _)| kinship.share >= LEAST_SHARE);
    if judged.iter().any(|(kinship, _)| kinship.has_same_main == Some(true)) {
        judged.retain(|(kinship, _)| kinship.has_same_main != Some(false));
    }
    judged.into_iter().map(|(_, build)| build).collect()
}

/// Computes another tool's hashes for a function of the binary.
type ForeignHashes<'a> = &'a (dyn Fn(&Cfg) -> ByBlock<BlockHash> + Sync);

/// Matches the functions of one build.
pub struct GraphMatcher<'a> {
    target: &'a MatchTarget<'a>,
    functions: &'a IndexSlice<RecordId, [FunctionProfile]>,
    /// How many records of other builds come before them, which their calls count in.
    first: usize,
    /// `None` if the profile has our own hashes.
    pub foreign_hashes: Option<ForeignHashes<'a>>,
}

impl<'a> GraphMatcher<'a> {
    pub fn new(target: &'a MatchTarget<'a>, functions: &'a [FunctionProfile]) -> Self {
        Self { target, functions: functions.into(), first: 0, foreign_hashes: None }
    }

    pub(super) fn of(target: &'a MatchTarget<'a>, build: ProfiledBuild<'a>) -> Self {
        Self { first: build.first, ..Self::new(target, build.functions) }
    }

    /// `taken` are functions that other records of the same profile already have.
    pub fn attach(&self, taken: &[FunctionId]) -> Attached {
        self.attach_pairs(&self.pair(taken), taken)
    }

    pub(super) fn pair(&self, taken: &[FunctionId]) -> ByRecord<Pairs> {
        self.pair_by_address().unwrap_or_else(|| self.pair_by_stages(taken))
    }

    pub(super) fn kinship(&self, pairs: &ByRecord<Pairs>) -> Kinship {
        /// A long function says more than a short one, up to this many instructions.
        const TELLING: u64 = 200;
        const SAME_MAIN: f64 = 0.6;
        let judge = |(profile, pairs): (&'a FunctionProfile, &Pairs)| {
            let name = profile.identity.name.as_str();
            let likeness = pairs.first().map_or(0.0, |pair| {
                let code = self.target.cfg(pair.function).map_or(1.0, |cfg| f64::from(self.likeness(profile, cfg)));
                if pair.stage <= MatchStage::Clone && name != "main" { 0.5 + code / 2.0 } else { code }
            });
            let size = profile.blocks.iter().map(|block| u64::from(block.instructions)).sum::<u64>().clamp(1, TELLING);
            (name.is_empty() || names::is_telling(name)).then_some((name, size as f64, likeness))
        };
        let judged: Vec<_> = self.functions.raw.par_iter().zip(&pairs.raw).filter_map(judge).collect();
        let (found, all) = judged.iter().fold((0.0, 0.0), |(found, all), it| (found + it.1 * it.2, all + it.1));
        let has_same_main = judged.iter().find(|it| it.0 == "main").map(|it| it.2 >= SAME_MAIN);
        Kinship { share: if self.is_same_build() { 1.0 } else { found / f64::max(all, 1.0) }, has_same_main }
    }

    fn is_same_build(&self) -> bool {
        self.functions.first().is_some_and(|profile| profile.build == self.target.build)
    }

    fn attach_pairs(&self, pairs: &ByRecord<Pairs>, taken: &[FunctionId]) -> Attached {
        let all = self.functions.raw.par_iter().zip(&pairs.raw);
        let record = |(profile, pairs): (&'a FunctionProfile, &Pairs)| {
            let Identity { name, address, .. } = &profile.identity;
            let name = if name.is_empty() { address.to_string() } else { name.clone() };
            let mut cfgs = pairs.iter().flat_map(|pair| self.target.cfg(pair.function));
            // A record without blocks is known only by the calls that were to reach it.
            let has_changed = !profile.blocks.is_empty() && cfgs.any(|cfg| !self.is_same(profile, cfg));
            RecordMatch { name, weight: weight(profile), stage: pairs.first().map(|pair| pair.stage), has_changed }
        };
        let records: Vec<RecordMatch> = all.clone().map(record).collect();
        let is_stale = (records.iter().zip(self.functions))
            .any(|(record, profile)| record.has_changed || (record.stage.is_none() && profile.entries > 0));
        let predictor = if is_stale { BranchPredictor::learn(&self.functions.raw) } else { BranchPredictor::default() };
        let paired = |call: &CallProfile| pairs[self.callee(call)?].first().map(|pair| pair.function);
        let counts = |profile: &FunctionProfile, &FunctionPair { function, share, is_piece, .. }| {
            let mut counts = match self.target.cfg(function) {
                Err(_) if profile.blocks.is_empty() => FunctionCounts::pinned(function, profile.entries, 0),
                Err(_) => FunctionCounts::pinned(function, profile.entries, weight(profile) as u64),
                Ok(cfg) if self.is_same(profile, cfg) => self.copy(profile, cfg, &paired),
                Ok(cfg) => {
                    let (graph, hashes) = (FunctionGraph::new(self.target, cfg), self.hashes(cfg));
                    Stale { graph, hashes, profile, is_piece }.project(&predictor, &paired)
                }
            };
            counts.scale(share);
            counts
        };
        let counts = all.flat_map_iter(|(profile, own)| own.iter().map(|pair| counts(profile, pair)));
        let accuracy = self.functions.first().map(|profile| profile.accuracy).unwrap_or_default();
        let mut part = Attached::new(accuracy, counts.collect(), records);
        if is_stale {
            part.counts.iter_mut().for_each(|counts| counts.is_estimate = true);
            callees::warm(self.target, &mut part, taken, &|graph| predictor.odds(graph, &self.hashes(graph.cfg)));
        }
        part
    }

    fn pair_by_address(&self) -> Option<ByRecord<Pairs>> {
        let pair = |profile: &FunctionProfile| {
            let function = self.target.function_at(profile.identity.address);
            function.map(|function| FunctionPair::whole(function, MatchStage::Exact)).into_iter().collect()
        };
        self.is_same_build().then(|| self.functions.iter().map(pair).collect())
    }

    fn pair_by_stages(&self, taken: &[FunctionId]) -> ByRecord<Pairs> {
        let record = |profile: &'a FunctionProfile| ProfiledFunction {
            code: Some(profile).filter(|_| self.foreign_hashes.is_none()),
            callees: profile.calls.iter().filter_map(|call| self.callee(call)).collect(),
            ..ProfiledFunction::new(&profile.identity.name, &profile.identity.file, weight(profile))
        };
        let likeness = |record: RecordId, cfg: &Cfg| self.likeness(&self.functions[record], cfg);
        let records = self.functions.iter().map(record).collect();
        FunctionMatcher::new(self.target, &records, &likeness, taken).run(RecordScope::Symbol)
    }

    /// From 0 to 1.
    fn likeness(&self, profile: &FunctionProfile, cfg: &Cfg) -> f32 {
        let sizes = cfg.blocks.iter().map(|block| block.instructions);
        let likeness = || 0.9 * similarity(profile, self.hashes(cfg).into_iter().zip(sizes));
        match self.is_same(profile, cfg) {
            true if profile.blocks.iter().zip(cfg.blocks.iter()).all(|(a, b)| a.hash == b.hash) => 1.0,
            true => 0.5 + likeness() / 2.0,
            false => likeness(),
        }
    }

    fn hashes(&self, cfg: &Cfg) -> ByBlock<BlockHash> {
        self.foreign_hashes.map_or_else(|| cfg.map(|id| cfg.block(id).hash), |hashes| hashes(cfg))
    }

    fn callee(&self, call: &CallProfile) -> Option<RecordId> {
        call.callee?.index().checked_sub(self.first).filter(|&index| index < self.functions.len()).map(RecordId::new)
    }

    fn is_same(&self, profile: &FunctionProfile, cfg: &Cfg) -> bool {
        self.foreign_hashes.is_none() && profile.identity.hash == cfg.hash && profile.blocks.len() == cfg.blocks.len()
    }

    /// The code is the same, though it may have been encoded differently and may call other functions.
    fn copy(&self, profile: &FunctionProfile, cfg: &Cfg, paired: PairedCallee) -> FunctionCounts {
        let call = |call: &CallProfile| {
            let site = transfer_near(cfg, call.block, call.offset)?;
            let known = if profile.build == self.target.build { None } else { callee(self.target, site) };
            let callee = known.or_else(|| paired(call))?;
            Some(CallCount { block: call.block, site: site.address, callee, count: call.count })
        };
        FunctionCounts {
            blocks: profile.blocks.iter().map(|block| block.count).collect(),
            edges: profile.edges.iter().copied().filter(|edge| edge.count > 0).collect(),
            calls: profile.calls.iter().filter_map(call).collect(),
            ..FunctionCounts::pinned(cfg.function, profile.entries, 0)
        }
    }
}

/// About how many instructions it executed.
pub fn weight(profile: &FunctionProfile) -> f64 {
    profile.blocks.iter().map(BlockProfile::executed_instructions).sum::<f64>().max(profile.entries as f64)
}
