//! The stages that need no names, and so serve renamed functions and stripped binaries.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::matcher::{FunctionMatcher, Proposal, nearby};
use crate::address::AddrRange;
use crate::matching::MatchStage;
use crate::profile::RecordId;
use crate::program::FunctionId;

/// Shorter functions are too often the same by chance; only their callers can place them.
const TELLING_INSTRUCTIONS: u32 = 8;

/// How alike two functions must be when nothing but their code speaks for them.
const ALIKE: f32 = 0.4;

/// How alike two functions with the same caller must be: at first, and once nothing better is left.
pub const CLOSE: f32 = 0.6;
pub const REMOTE: f32 = 0.25;

impl FunctionMatcher<'_> {
    /// Pairs the unpaired callees of paired functions with each other, and then theirs.
    pub(super) fn pair_by_call_graph(&mut self, least: f32) {
        /// Each round reaches one call deeper into unpaired code.
        const ROUNDS: usize = 50;
        let mut callers = self.paired_records();
        for _ in 0..ROUNDS {
            let near_callees = |&caller: &RecordId| {
                let (wanted, offered) = self.open_callees(caller, |_| true);
                let found =
                    nearby(wanted.len(), offered.len()).map(move |(left, right)| (wanted[left], offered[right]));
                found.filter(|&(record, function)| self.is_near_in_size(record, function))
            };
            // Every further caller that the two share speaks for them.
            let (mut indices, mut candidates) = (FxHashMap::default(), Vec::<Proposal>::new());
            for (record, function) in callers.par_iter().flat_map_iter(near_callees).collect::<Vec<_>>() {
                let index = *indices.entry((record, function)).or_insert(candidates.len());
                match candidates.get_mut(index) {
                    Some(known) => known.bonus += (0.3 - known.bonus) / 3.0,
                    None => candidates.push(Proposal { record, function, stage: MatchStage::CallGraph, bonus: 0.0 }),
                }
            }
            callers = self.pair_best(&candidates, least);
            if callers.is_empty() {
                break;
            }
        }
    }

    /// About how many bytes the record's code has.
    fn size(&self, record: RecordId) -> Option<u64> {
        let last = self.records[record].code?.blocks.last()?;
        Some(u64::from(last.offset) + 4 * u64::from(last.instructions))
    }

    fn bytes(&self, function: FunctionId) -> u64 {
        self.target.code_of(function).map(AddrRange::size).sum()
    }

    fn is_near_in_size(&self, record: RecordId, function: FunctionId) -> bool {
        let bytes = self.bytes(function);
        self.size(record).is_none_or(|size| size.max(bytes) <= 4 * size.min(bytes) + 32)
    }

    /// Finds functions by their hash, or else by blocks that no other record has.
    pub(super) fn pair_by_content(&mut self) {
        let is_telling = |&record: &RecordId| {
            let blocks = self.records[record].code.iter().flat_map(|code| &code.blocks);
            blocks.map(|block| u64::from(block.instructions)).sum::<u64>() >= TELLING_INSTRUCTIONS.into()
        };
        let wanted: Vec<_> = self.records.indices().filter(|&record| self.is_open(record)).filter(is_telling).collect();
        let mut by_hash: FxHashMap<u64, Vec<RecordId>> = FxHashMap::default();
        let mut by_block: FxHashMap<u64, Option<RecordId>> = FxHashMap::default();
        for (&record, code) in wanted.iter().filter_map(|record| Some((record, self.records[*record].code?))) {
            by_hash.entry(code.identity.hash).or_default().push(record);
            for block in code.blocks.iter().filter(|block| block.instructions >= 4 || block.hash.anchor != 0) {
                let owner = by_block.entry(block.hash.bits()).or_insert(Some(record));
                *owner = owner.filter(|&owner| owner == record);
            }
        }
        let examine = |function: FunctionId| {
            let cfg = self.target.passing_cfg(function)?;
            let mut votes: Vec<_> = cfg.blocks.iter().filter_map(|block| *by_block.get(&block.hash.bits())?).collect();
            votes.sort_unstable();
            let favourite = votes.chunk_by(|a, b| a == b).max_by_key(|votes| votes.len()).map(|votes| votes[0]);
            let favourite = favourite
                .filter(|&record| self.is_near_in_size(record, function) && (self.likeness)(record, &cfg) >= ALIKE);
            Some((function, Some(cfg.hash).filter(|hash| by_hash.contains_key(hash)), favourite))
        };
        let found: Vec<_> = self.worth_examining(&wanted).into_par_iter().filter_map(examine).collect();

        let candidate = |record, function| Proposal { record, function, stage: MatchStage::Content, bonus: 0.0 };
        let mut same: Vec<_> = found.iter().filter_map(|&(function, hash, _)| Some((hash?, function))).collect();
        same.sort_unstable();
        let (mut sure, mut doubtful) = (Vec::new(), Vec::new());
        for functions in same.chunk_by(|a, b| a.0 == b.0) {
            let records = &by_hash[&functions[0].0];
            let list = if functions.len() == 1 && records.len() == 1 { &mut sure } else { &mut doubtful };
            let near = nearby(records.len(), functions.len());
            list.extend(near.map(|(left, right)| candidate(records[left], functions[right].1)));
        }
        let similar = found.iter().filter(|(_, hash, _)| hash.is_none());
        sure.extend(similar.filter_map(|&(function, _, record)| Some(candidate(record?, function))));
        self.pair_best(&sure, 0.0);
        // Copies of the same code are best told apart by their callers.
        self.pair_by_call_graph(CLOSE);
        doubtful.retain(|candidate| self.is_open(candidate.record) && self.is_free(candidate.function));
        self.pair_best(&doubtful, 0.95);
    }

    /// The free functions to decode. Decoding all of a large binary takes longer than the rest of the job, so the
    /// effort follows the share of the profile at stake, and goes to functions of the hottest records' sizes.
    fn worth_examining(&self, wanted: &[RecordId]) -> Vec<FunctionId> {
        const ALWAYS_AFFORDED: f64 = 8e6;
        let class = |bytes: u64| bytes.max(1).ilog2() as usize + 1;
        let free: Vec<_> =
            self.target.function_ids().filter(|&id| self.is_free(id)).map(|id| (id, self.bytes(id))).collect();
        let (mut weights, mut bytes) = ([0.0; 67], [0.0; 67]);
        free.iter().for_each(|&(_, size)| bytes[class(size)] += size as f64);
        for &record in wanted {
            weights[class(self.size(record).unwrap_or(0))] += self.records[record].weight + 1.0;
        }
        let at_stake = weights.iter().sum::<f64>() / self.records.iter().map(|record| record.weight + 1.0).sum::<f64>();
        let promise = |class: usize| {
            (weights[class - 1..=class + 1].iter().sum::<f64>() + weights[class]) / bytes[class].max(1.0)
        };
        let mut free: Vec<_> = free.into_iter().map(|(id, size)| (promise(class(size)), size, id)).collect();
        free.retain(|function| function.0 > 0.0);
        free.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut budget = ALWAYS_AFFORDED + 2.0 * at_stake * bytes.iter().sum::<f64>();
        let is_affordable = |function: &(f64, u64, FunctionId)| {
            budget -= function.1 as f64;
            budget >= 0.0
        };
        let mut chosen: Vec<_> = free.into_iter().take_while(is_affordable).map(|function| function.2).collect();
        chosen.sort_unstable();
        chosen
    }
}
