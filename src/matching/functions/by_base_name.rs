//! The last stage, for a function whose scope or signature has changed and whose code no longer looks the same.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::by_name::is_same_kind;
use super::matcher::FunctionMatcher;
use crate::matching::MatchStage;
use crate::names;
use crate::profile::RecordId;
use crate::program::FunctionId;

/// A destructor's base name is spelled without its `~` in a symbol.
fn spelled(base: &str) -> &str {
    base.trim_start_matches('~')
}

impl FunctionMatcher<'_> {
    /// Pairs the only unpaired record and the only free function with a demangled base name.
    pub(super) fn pair_by_base_name(&mut self) {
        let unpaired: Vec<RecordId> = self.records.indices().filter(|&record| self.is_open(record)).collect();
        let bases: Vec<Option<String>> =
            unpaired.par_iter().map(|&record| names::base_name(self.records[record].name)).collect();
        let mut wanted: FxHashMap<&str, Option<RecordId>> = FxHashMap::default();
        for (&record, base) in unpaired.iter().zip(&bases) {
            if let Some(base) = base {
                wanted.entry(spelled(base)).and_modify(|only| *only = None).or_insert(Some(record));
            }
        }
        let wanted = wanted.into_iter().filter_map(|(base, record)| Some((base, (record?, None)))).collect();
        let program = self.target;
        for (record, function) in self.sole_bearers(wanted) {
            let (own, name) = (self.records[record].name, &program.names(program.function(function).regions[0])[0]);
            // A static function of another file has been refused once, and a constructor is not its destructor.
            let is_new_name = names::canonical(own) != names::canonical(&name.text) || self.is_plausible(record, name);
            if is_new_name && names::base_name(own) == names::base_name(&name.text) && is_same_kind(own, &name.text) {
                self.pair(record, function, MatchStage::BaseName);
            }
        }
    }

    /// For each record by base name, the one free function with that base name.
    ///
    /// Demangling every name would take seconds, so only those are tried that spell a base name which is still wanted.
    fn sole_bearers(&self, mut wanted: FxHashMap<&str, (RecordId, Option<FunctionId>)>) -> Vec<(RecordId, FunctionId)> {
        let program = self.target;
        let free: Vec<FunctionId> =
            program.function_ids().filter(|&id| !wanted.is_empty() && self.is_free(id)).collect();
        let words = |&id: &FunctionId| {
            let words: SmallVec<[&str; 2]> =
                names::identifiers(&program.function(id).name).filter(|word| wanted.contains_key(word)).collect();
            (!words.is_empty()).then_some((id, words))
        };
        for (id, words) in free.par_iter().filter_map(words).collect::<Vec<_>>() {
            let is_wanted = words.iter().any(|word| wanted.contains_key(word));
            let Some(base) = is_wanted.then(|| names::base_name(&program.function(id).name)).flatten() else {
                continue;
            };
            if wanted.get_mut(spelled(&base)).is_some_and(|(_, bearer)| bearer.replace(id).is_some()) {
                wanted.remove(spelled(&base));
            }
        }
        wanted.into_values().filter_map(|(record, bearer)| Some((record, bearer?))).collect()
    }
}
