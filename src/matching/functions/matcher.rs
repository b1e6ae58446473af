//! What the stages share: the records, the pairs so far, and the choice among proposals.

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::matching::code::{callee, is_transfer};
use crate::matching::{MatchStage, MatchTarget};
use crate::profile::{ByRecord, FunctionProfile, RecordId};
use crate::program::{Cfg, FunctionId};

/// One function of a profile.
pub struct ProfiledFunction<'a> {
    pub name: &'a str,
    /// Empty for a global function, or if it is unknown.
    pub file: &'a str,
    pub weight: f64,
    /// Its blocks, if they have our hashes.
    pub code: Option<&'a FunctionProfile>,
    /// In the order of the calls.
    pub callees: Vec<RecordId>,
}

impl<'a> ProfiledFunction<'a> {
    pub fn new(name: &'a str, file: &'a str, weight: f64) -> Self {
        Self { name, file, weight, code: None, callees: Vec::new() }
    }
}

/// What a record stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum RecordScope {
    Symbol,
    /// Every clone and piece of a source function, as in profiles by line.
    Source,
}

#[derive(Clone, Copy, Debug)]
pub struct FunctionPair {
    pub function: FunctionId,
    pub stage: MatchStage,
    /// The part of the record's counts that goes here: less than 1 if several clones share them.
    pub share: f64,
    /// One side is only a piece of the other, as `f.part.0` is of `f`, so entries do not carry over.
    pub is_piece: bool,
}

impl FunctionPair {
    pub fn whole(function: FunctionId, stage: MatchStage) -> Self {
        FunctionPair { function, stage, share: 1.0, is_piece: false }
    }
}

pub type Pairs = SmallVec<[FunctionPair; 1]>;

/// How well a record fits a function's code, from 0 to 1.
pub type RecordFit<'a> = &'a (dyn Fn(RecordId, &Cfg) -> f32 + Sync);

pub struct FunctionMatcher<'a> {
    pub(super) target: &'a MatchTarget<'a>,
    pub(super) records: &'a ByRecord<ProfiledFunction<'a>>,
    pub(super) likeness: RecordFit<'a>,
    /// The names of the binary's source files.
    pub(super) files: FxHashSet<&'a [u8]>,
    pub(super) pairs: ByRecord<Pairs>,
    pub(super) is_taken: IndexVec<FunctionId, bool>,
}

/// A possible pair. Those that come first in a list win ties.
#[derive(Clone, Copy)]
pub struct Proposal {
    pub record: RecordId,
    pub function: FunctionId,
    pub stage: MatchStage,
    /// What speaks for the pair besides its code.
    pub bonus: f32,
}

/// A profile may give a path where a symbol table has a bare file name.
pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

impl<'a> FunctionMatcher<'a> {
    pub fn new(
        target: &'a MatchTarget<'a>,
        records: &'a ByRecord<ProfiledFunction<'a>>,
        likeness: RecordFit<'a>,
        taken: &[FunctionId],
    ) -> Self {
        let mut is_taken = index_vec![false; target.functions.len()];
        taken.iter().for_each(|&id| is_taken[id] = true);
        let files = target.functions.raw.chunk_by(|a, b| a.file == b.file).map(|same| same[0].file.as_bytes());
        let files = files.filter(|file| !file.is_empty()).map(file_name).collect();
        Self { target, records, likeness, files, pairs: index_vec![Pairs::new(); records.len()], is_taken }
    }

    pub(super) fn is_free(&self, function: FunctionId) -> bool {
        !self.is_taken[function]
    }

    pub(super) fn is_open(&self, record: RecordId) -> bool {
        self.pairs[record].is_empty()
    }

    /// Pairs the two if both are still free, and says whether they were.
    pub(super) fn pair(&mut self, record: RecordId, function: FunctionId, stage: MatchStage) -> bool {
        let is_possible = self.is_open(record) && self.is_free(function);
        if is_possible {
            self.pairs[record].push(FunctionPair::whole(function, stage));
            self.is_taken[function] = true;
        }
        is_possible
    }

    /// Pairs the candidates whose likeness and bonus reach `least`, the best first. Returns the newly paired records.
    pub(super) fn pair_best(&mut self, candidates: &[Proposal], least: f32) -> Vec<RecordId> {
        let score =
            |it: &Proposal| it.bonus + self.target.cfg(it.function).map_or(0.0, |cfg| (self.likeness)(it.record, cfg));
        let mut scored: Vec<_> = candidates.par_iter().map(|candidate| (score(candidate), candidate)).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        let good = scored.into_iter().take_while(|&(score, _)| score >= least).map(|(_, candidate)| candidate);
        good.filter(|it| self.pair(it.record, it.function, it.stage)).map(|it| it.record).collect()
    }

    pub(super) fn paired_records(&self) -> Vec<RecordId> {
        self.records.indices().filter(|&record| !self.is_open(record)).collect()
    }

    /// The wanted records that a paired one calls and that are still open, and the free functions that its function
    /// calls directly. Both are in the order of the calls.
    pub(super) fn open_callees(
        &self,
        caller: RecordId,
        is_wanted: impl Fn(&RecordId) -> bool,
    ) -> (Vec<RecordId>, Vec<FunctionId>) {
        let (mut seen_records, mut seen_functions) = (FxHashSet::default(), FxHashSet::default());
        let records = self.records[caller].callees.iter().copied().filter(is_wanted);
        let records: Vec<_> = records.filter(|&record| self.is_open(record) && seen_records.insert(record)).collect();
        let pair = self.pairs[caller].first().filter(|_| !records.is_empty());
        let cfg = pair.into_iter().flat_map(|pair| self.target.cfg(pair.function));
        let sites = cfg.flat_map(|cfg| cfg.ids().flat_map(|block| cfg.sites(block)));
        let functions = sites.filter(|site| is_transfer(site)).filter_map(|site| callee(self.target, site));
        (records, functions.filter(|&function| self.is_free(function) && seen_functions.insert(function)).collect())
    }
}

/// Pairs of positions in two lists that lie near each other, relative to the lists' lengths: all pairs if the lists
/// are short, and a number linear in their lengths otherwise. Equal positions come first.
pub fn nearby(left: usize, right: usize) -> impl Iterator<Item = (usize, usize)> {
    const REACH: usize = 12;
    (0..=2 * REACH).flat_map(move |step| {
        (0..left).filter_map(move |index| {
            let middle = index * right / left;
            let other = if step % 2 == 0 { middle.checked_add(step / 2) } else { middle.checked_sub(step / 2 + 1) };
            Some((index, other.filter(|&other| other < right)?))
        })
    })
}
