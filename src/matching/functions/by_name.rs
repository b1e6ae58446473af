//! The stages that go by name.
//!
//! A *family* is every record and function with one canonical name. Most have one of each. In the others the name
//! cannot be trusted: `f.lto_priv.0` and `f.lto_priv.1` swap from build to build, and so do the hashes of Rust's
//! generic instances. There the file, the callers and the code decide.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::matcher::{FunctionMatcher, Proposal, file_name, nearby};
use crate::matching::MatchStage;
use crate::matching::code::function_of;
use crate::names::{self, Lineage};
use crate::profile::RecordId;
use crate::program::{CodeSymbol, FunctionId};

#[derive(Default)]
pub(super) struct Family<'a> {
    pub records: SmallVec<[RecordId; 1]>,
    pub functions: SmallVec<[(FunctionId, &'a CodeSymbol<'a>); 1]>,
}

impl<'a> FunctionMatcher<'a> {
    pub(super) fn families(&self) -> Vec<Family<'a>> {
        let canonical: Vec<_> = self.records.raw.par_iter().map(|record| names::canonical(record.name)).collect();
        let (mut families, mut indices) = (Vec::new(), FxHashMap::default());
        for (record, name) in self.records.indices().zip(&canonical).filter(|(_, name)| !name.is_empty()) {
            let index = *indices.entry(name).or_insert(families.len());
            families.resize_with(indices.len(), Family::default);
            families[index].records.push(record);
        }
        let (target, index) = (self.target, self.target.name_index());
        families.par_iter_mut().for_each(|family| {
            let members = index.family(target, &canonical[family.records[0].index()]);
            family.functions =
                members.filter_map(|(region, name)| Some((function_of(target, region)?, name))).collect();
            // Of a function's aliases, the one that the profile uses.
            let is_used =
                |name: &CodeSymbol| family.records.len() == 1 && self.records[family.records[0]].name == name.text;
            family.functions.sort_by_key(|&(function, name)| (function, !is_used(name)));
            family.functions.dedup_by_key(|member| member.0);
        });
        families
    }

    fn file_of(&self, record: RecordId) -> &'a [u8] {
        file_name(self.records[record].file.as_bytes())
    }

    fn is_same_file(&self, record: RecordId, name: &CodeSymbol) -> bool {
        self.file_of(record) == file_name(name.file)
    }

    fn stage(&self, record: RecordId, name: &CodeSymbol) -> MatchStage {
        let is_in_place =
            self.records[record].file.is_empty() || self.is_same_file(record, name) || names::is_external(&name.text);
        if self.records[record].name == name.text && is_in_place { MatchStage::Exact } else { MatchStage::Canonical }
    }

    /// Whether the names say that the two could be one source function. A static function of another file is not,
    /// unless the record's own file is gone.
    pub(super) fn is_plausible(&self, record: RecordId, name: &CodeSymbol) -> bool {
        let file = self.file_of(record);
        let is_unknown = file.is_empty() || name.file.is_empty() || !self.files.contains(file);
        is_unknown || self.is_same_file(record, name) || names::is_external(&name.text)
    }

    /// Pairs what is alone with its canonical name in its file, on both sides.
    pub(super) fn pair_unique_names(&mut self, families: &[Family<'a>]) {
        for family in families {
            // A linker lists a hidden function under any file that happens to define it.
            if let ([record], [(function, name)]) = (&family.records[..], &family.functions[..])
                && self.records[*record].name == name.text
                && names::is_external(&name.text)
            {
                self.pair(*record, *function, MatchStage::Exact);
                continue;
            }
            let records = family.records.iter().map(|&record| (self.file_of(record), false, record.index()));
            let functions = (0..).zip(&family.functions).map(|(index, (_, name))| (file_name(name.file), true, index));
            let mut members: SmallVec<[_; 2]> = records.chain(functions).collect();
            members.sort_unstable();
            for same_file in members.chunk_by(|a, b| a.0 == b.0) {
                // A record without a file may be of a format that has none.
                let &[(file, false, record), (_, true, index)] = same_file else { continue };
                let (record, (function, name)) = (RecordId::new(record), family.functions[index]);
                let is_certain = !file.is_empty() || members.len() == 2 || self.records[record].code.is_some();
                if is_certain && is_same_kind(self.records[record].name, &name.text) {
                    self.pair(record, function, self.stage(record, name));
                }
            }
        }
    }

    fn candidate(&self, record: RecordId, function: FunctionId, name: &CodeSymbol) -> Option<Proposal> {
        let is_same_name = self.records[record].name == name.text;
        // An unstable suffix is a hint that code can overrule; a stable name in the right file is not.
        let name_bonus = match names::lineage(&name.text).renaming.is_empty() {
            _ if !is_same_name => 0.0,
            true => 0.3,
            false => 0.02,
        };
        let bonus = match self.is_plausible(record, name) {
            true if self.is_same_file(record, name) && !name.file.is_empty() => name_bonus + 1.0,
            true => name_bonus,
            // Functions move between files, and tools drop file symbols. Then the code has to show it.
            false => -0.3,
        };
        // A function that has since been cloned is shared among all its clones, not given to one.
        let is_new_clone = names::lineage(&name.text).is_clone && !names::lineage(self.records[record].name).is_clone;
        let is_possible = is_same_kind(self.records[record].name, &name.text) && !is_new_clone;
        is_possible.then(|| Proposal { record, function, stage: self.stage(record, name), bonus })
    }

    /// Namesakes with the same code are told apart only by who calls them.
    pub(super) fn pair_namesakes_by_caller(&mut self, families: &[Family<'a>]) {
        let is_open =
            |family: &&Family| family.functions.len() > 1 && family.records.iter().any(|&it| self.is_open(it));
        let (mut family_of, mut members) = (FxHashMap::default(), FxHashMap::default());
        for (index, family) in families.iter().filter(is_open).enumerate() {
            family_of.extend(family.records.iter().map(|&record| (record, index)));
            members.extend(family.functions.iter().map(|&(function, name)| ((index, function), name)));
        }
        let mut callers = if family_of.is_empty() { Vec::new() } else { self.paired_records() };
        while !callers.is_empty() {
            let candidates = |&caller: &RecordId| {
                let (wanted, offered) = self.open_callees(caller, |record| family_of.contains_key(record));
                let all = wanted.iter().take(64).flat_map(|&record| offered.iter().map(move |&it| (record, it)));
                let named = all.filter_map(|(record, it)| Some((record, it, members.get(&(family_of[&record], it))?)));
                named.filter_map(|(record, function, name)| self.candidate(record, function, name)).collect::<Vec<_>>()
            };
            let candidates: Vec<Proposal> = callers.par_iter().flat_map_iter(candidates).collect();
            callers = self.pair_best(&candidates, 0.85);
        }
    }

    pub(super) fn pair_namesakes(&mut self, families: &[Family<'a>]) {
        let mut candidates = Vec::new();
        for family in families.iter().filter(|family| family.records.iter().any(|&record| self.is_open(record))) {
            let records: Vec<_> = family.records.iter().copied().filter(|&record| self.is_open(record)).collect();
            let functions: Vec<_> = family.functions.iter().filter(|&&(function, _)| self.is_free(function)).collect();
            let followers = self.followers(family);
            let by_name: FxHashMap<&str, usize> = functions.iter().map(|(_, name)| &*name.text).zip(0..).collect();
            let same_name =
                (0..).zip(&records).filter_map(|(at, &it)| Some((at, *by_name.get(self.records[it].name)?)));
            for (left, right) in nearby(records.len(), functions.len()).chain(same_name) {
                let (record, &(function, name)) = (records[left], functions[right]);
                // Clones of one function must not each find a different function that only shares the stem.
                if !followers.contains(&record) || names::lineage(&name.text).is_clone {
                    candidates.extend(self.candidate(record, function, name));
                }
            }
        }
        self.pair_best(&candidates, 0.0);
    }

    /// The clones that are not the first record of their source function.
    fn followers(&self, family: &Family) -> FxHashSet<RecordId> {
        let records = family.records.iter().map(|&record| (record, names::lineage(self.records[record].name)));
        let mut records: Vec<_> = records.filter(|(_, lineage)| !lineage.is_piece).collect();
        records.sort_by_key(|(record, lineage)| (self.is_open(*record), lineage.is_clone));
        let mut seen = FxHashSet::default();
        let follows = |(record, Lineage { stem, renaming, is_clone, .. }): (RecordId, Lineage<'a>)| {
            (!seen.insert((stem, renaming, self.records[record].file)) && is_clone).then_some(record)
        };
        records.into_iter().filter_map(follows).collect()
    }
}

/// A whole function is never paired one to one with a piece.
pub(super) fn is_same_kind(a: &str, b: &str) -> bool {
    a == b || names::lineage(a).is_piece == names::lineage(b).is_piece
}
