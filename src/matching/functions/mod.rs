//! Pairs a profile's functions with a binary's, in stages from the surest to the boldest.
//!
//! Pairs are one to one, except for clones. Each stage takes only what the earlier ones left, and looks its
//! candidates up by a key, so none is quadratic.

mod by_base_name;
mod by_content;
mod by_name;
mod clones;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::Stage;
use super::target::Target;
use crate::profile::FunctionProfile;
use crate::program::{Cfg, FunctionId};

/// One function of a profile.
#[derive(Default)]
pub struct Record<'a> {
    pub name: &'a str,
    /// Empty for a global function, or if it is unknown.
    pub file: &'a str,
    pub weight: f64,
    /// Its blocks, if they have our hashes.
    pub code: Option<&'a FunctionProfile>,
    /// Indices of records, in the order of the calls.
    pub callees: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pair {
    pub function: FunctionId,
    pub stage: Stage,
    /// The part of the record's counts that goes here: less than 1 if several clones share them.
    pub share: f64,
    /// One side is only a piece of the other, as `f.part.0` is of `f`, so entries do not carry over.
    pub is_piece: bool,
}

impl Pair {
    pub fn whole(function: FunctionId, stage: Stage) -> Self {
        Pair { function, stage, share: 1.0, is_piece: false }
    }
}

pub type Pairs = SmallVec<[Pair; 1]>;

/// How well a record fits a function's code, from 0 to 1.
pub type Likeness<'a> = &'a (dyn Fn(usize, &Cfg) -> f32 + Sync);

/// How alike two functions with the same caller must be: at first, and once nothing better is left.
const CLOSE: f32 = 0.6;
const REMOTE: f32 = 0.25;

pub struct Matcher<'a> {
    target: &'a Target<'a>,
    records: &'a [Record<'a>],
    likeness: Likeness<'a>,
    pairs: Vec<Pairs>,
    is_taken: Vec<bool>,
}

/// A possible pair. Those that come first in a list win ties.
#[derive(Clone, Copy)]
struct Candidate {
    record: usize,
    function: FunctionId,
    stage: Stage,
    /// What speaks for the pair besides its code.
    bonus: f32,
}

impl<'a> Matcher<'a> {
    pub fn new(
        target: &'a Target<'a>,
        records: &'a [Record<'a>],
        likeness: Likeness<'a>,
        taken: &[FunctionId],
    ) -> Self {
        let mut is_taken = vec![false; target.program.functions.len()];
        taken.iter().for_each(|id| is_taken[id.0 as usize] = true);
        Matcher { target, records, likeness, pairs: vec![Pairs::new(); records.len()], is_taken }
    }

    /// The pairs of each record. With `names_source`, a record stands for every clone and piece of its function, as
    /// in profiles by source line.
    pub fn run(mut self, names_source: bool) -> Vec<Pairs> {
        let families = self.families();
        self.pair_unique_names(&families);
        self.pair_namesakes_by_caller(&families);
        self.pair_namesakes(&families);
        self.pair_clones(&families, names_source);
        self.pair_by_call_graph(CLOSE);
        self.pair_by_content();
        self.pair_by_call_graph(REMOTE);
        self.pair_by_base_name();
        self.pairs
    }

    fn is_free(&self, function: FunctionId) -> bool {
        !self.is_taken[function.0 as usize]
    }

    fn unpaired(&self) -> impl Iterator<Item = usize> {
        (0..self.records.len()).filter(|&record| self.pairs[record].is_empty())
    }

    fn pair(&mut self, record: usize, function: FunctionId, stage: Stage) {
        if self.pairs[record].is_empty() && self.is_free(function) {
            self.pairs[record].push(Pair::whole(function, stage));
            self.is_taken[function.0 as usize] = true;
        }
    }

    /// Pairs the candidates whose likeness and bonus reach `least`, the best first. Returns the newly paired records.
    fn pair_best(&mut self, candidates: &[Candidate], least: f32) -> Vec<usize> {
        let score = |candidate: &Candidate| {
            let cfg = self.target.cfg(candidate.function);
            candidate.bonus + cfg.map_or(0.0, |cfg| (self.likeness)(candidate.record, cfg))
        };
        let mut scored: Vec<(f32, &Candidate)> =
            candidates.par_iter().map(|candidate| (score(candidate), candidate)).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut paired = Vec::new();
        for (_, candidate) in scored.into_iter().take_while(|&(score, _)| score >= least) {
            if self.pairs[candidate.record].is_empty() && self.is_free(candidate.function) {
                self.pair(candidate.record, candidate.function, candidate.stage);
                paired.push(candidate.record);
            }
        }
        paired
    }

    /// The free functions that a paired record's function calls directly, in the order of the calls.
    fn free_callees(&self, record: usize) -> Vec<FunctionId> {
        let Some(Ok(cfg)) = self.pairs[record].first().map(|pair| self.target.cfg(pair.function)) else {
            return Vec::new();
        };
        let sites = cfg.ids().flat_map(|block| cfg.sites(block)).filter(|site| super::target::is_transfer(site));
        let mut seen = rustc_hash::FxHashSet::default();
        sites
            .filter_map(|site| self.target.callee(site))
            .filter(|&callee| self.is_free(callee) && seen.insert(callee))
            .collect()
    }

    /// The unpaired records that a record calls, in the order of the calls.
    fn unpaired_callees(&self, record: usize) -> Vec<usize> {
        let mut seen = rustc_hash::FxHashSet::default();
        let callees = self.records[record].callees.iter().map(|&callee| callee as usize);
        callees.filter(|&callee| self.pairs[callee].is_empty() && seen.insert(callee)).collect()
    }
}

/// Pairs of positions in two lists that lie near each other, relative to the lists' lengths: all pairs if the lists
/// are short, and a number linear in their lengths otherwise. Equal positions come first.
fn nearby(left: usize, right: usize) -> impl Iterator<Item = (usize, usize)> {
    const REACH: usize = 12;
    (0..=2 * REACH).flat_map(move |step| {
        (0..left).filter_map(move |index| {
            let middle = index * right / left;
            let other = if step % 2 == 0 { middle.checked_add(step / 2) } else { middle.checked_sub(step / 2 + 1) };
            Some((index, other.filter(|&other| other < right)?))
        })
    })
}
