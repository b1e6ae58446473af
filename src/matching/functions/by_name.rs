//! The stages that go by name.
//!
//! A *family* is every record and function with one canonical name. Most have one of each. In the others the name
//! cannot be trusted: `f.lto_priv.0` and `f.lto_priv.1` swap from build to build, and so do the hashes of Rust's
//! generic instances. There the file, the callers and the code decide.

use std::borrow::Cow;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{Candidate, Matcher, nearby};
use crate::matching::Stage;
use crate::names::{self, Lineage};
use crate::program::{FunctionId, Name};

pub(super) struct Family<'a> {
    pub records: SmallVec<[usize; 1]>,
    pub functions: SmallVec<[(FunctionId, &'a Name<'a>); 1]>,
}

/// A profile may give a path where a symbol table has a bare file name.
fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

impl<'a> Matcher<'a> {
    pub(super) fn families(&self) -> Vec<Family<'a>> {
        let canonical: Vec<Cow<str>> = self.records.par_iter().map(|record| names::canonical(record.name)).collect();
        let (mut families, mut indices) = (Vec::new(), FxHashMap::default());
        for (record, name) in canonical.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let index = *indices.entry(name).or_insert(families.len());
            if index == families.len() {
                families.push(Family { records: SmallVec::new(), functions: SmallVec::new() });
            }
            families[index].records.push(record);
        }
        let target = self.target;
        target.index();
        families.par_iter_mut().for_each(|family| {
            let members = target.family(&canonical[family.records[0]]);
            family.functions = members.filter_map(|(region, name)| Some((target.function_of(region)?, name))).collect();
            // Of a function's aliases, the one that the profile uses.
            let is_used = |name: &Name| family.records.len() == 1 && self.records[family.records[0]].name == name.text;
            family.functions.sort_by_key(|&(function, name)| (function, !is_used(name)));
            family.functions.dedup_by_key(|member| member.0);
        });
        families
    }

    fn is_same_file(&self, record: usize, name: &Name) -> bool {
        file_name(self.records[record].file.as_bytes()) == file_name(name.file)
    }

    fn stage(&self, record: usize, name: &Name) -> Stage {
        let is_in_place =
            self.records[record].file.is_empty() || self.is_same_file(record, name) || names::is_external(&name.text);
        if self.records[record].name == name.text && is_in_place { Stage::Exact } else { Stage::Canonical }
    }

    /// Whether the names say that the two could be one source function. A static function of another file is not,
    /// unless the record's own file is gone.
    pub(super) fn is_plausible(&self, record: usize, name: &Name, files: &FxHashSet<&[u8]>) -> bool {
        let file = file_name(self.records[record].file.as_bytes());
        file.is_empty()
            || name.file.is_empty()
            || file == file_name(name.file)
            || !files.contains(file)
            || names::is_external(&name.text)
    }

    pub(super) fn files(&self) -> FxHashSet<&'a [u8]> {
        let mut files: Vec<&str> = self.target.program.functions.iter().map(|function| &*function.file).collect();
        files.retain(|file| !file.is_empty());
        files.dedup();
        files.into_iter().map(|file| file_name(file.as_bytes())).collect()
    }

    /// Pairs what is alone with its canonical name in its file, on both sides.
    pub(super) fn pair_unique_names(&mut self, families: &[Family<'a>]) {
        for family in families {
            // A linker lists a hidden function under any file that happens to define it.
            if let ([record], [(function, name)]) = (&family.records[..], &family.functions[..])
                && self.records[*record].name == name.text
                && names::is_external(&name.text)
            {
                self.pair(*record, *function, Stage::Exact);
                continue;
            }
            let records =
                family.records.iter().map(|&record| (file_name(self.records[record].file.as_bytes()), false, record));
            let functions =
                family.functions.iter().enumerate().map(|(index, (_, name))| (file_name(name.file), true, index));
            let mut members: SmallVec<[_; 2]> = records.chain(functions).collect();
            members.sort_unstable();
            for same_file in members.chunk_by(|a, b| a.0 == b.0) {
                // A record without a file may be of a format that has none.
                let &[(file, false, record), (_, true, index)] = same_file else { continue };
                let (function, name) = family.functions[index];
                let is_certain = !file.is_empty() || members.len() == 2 || self.records[record].code.is_some();
                if is_certain && is_same_kind(self.records[record].name, &name.text) {
                    self.pair(record, function, self.stage(record, name));
                }
            }
        }
    }

    fn candidate(
        &self,
        record: usize,
        function: FunctionId,
        name: &Name,
        files: &FxHashSet<&[u8]>,
    ) -> Option<Candidate> {
        let is_same_name = self.records[record].name == name.text;
        // An unstable suffix is a hint that code can overrule; a stable name in the right file is not.
        let name_bonus = match names::lineage(&name.text).renaming.is_empty() {
            _ if !is_same_name => 0.0,
            true => 0.3,
            false => 0.02,
        };
        let bonus = match self.is_plausible(record, name, files) {
            true if self.is_same_file(record, name) && !name.file.is_empty() => name_bonus + 1.0,
            true => name_bonus,
            // Functions move between files, and tools drop file symbols. Then the code has to show it.
            false => -0.3,
        };
        // A function that has since been cloned is shared among all its clones, not given to one.
        let is_new_clone = names::lineage(&name.text).is_clone && !names::lineage(self.records[record].name).is_clone;
        let is_possible = is_same_kind(self.records[record].name, &name.text) && !is_new_clone;
        is_possible.then(|| Candidate { record, function, stage: self.stage(record, name), bonus })
    }

    /// Namesakes with the same code are told apart only by who calls them.
    pub(super) fn pair_namesakes_by_caller(&mut self, families: &[Family<'a>]) {
        let open = families.iter().filter(|family| {
            family.functions.len() > 1 && family.records.iter().any(|&record| self.pairs[record].is_empty())
        });
        let (mut family_of, mut members) = (FxHashMap::default(), FxHashMap::default());
        for (index, family) in open.enumerate() {
            family_of.extend(family.records.iter().map(|&record| (record, index)));
            members.extend(family.functions.iter().map(|&(function, name)| ((index, function), name)));
        }
        if family_of.is_empty() {
            return;
        }
        let files = self.files();
        let mut callers: Vec<usize> =
            (0..self.records.len()).filter(|&record| !self.pairs[record].is_empty()).collect();
        while !callers.is_empty() {
            let candidates = |&caller: &usize| {
                let mut wanted = self.unpaired_callees(caller);
                wanted.retain(|record| family_of.contains_key(record));
                let offered = if wanted.is_empty() { Vec::new() } else { self.free_callees(caller) };
                let all =
                    wanted.iter().take(64).flat_map(|&record| offered.iter().map(move |&function| (record, function)));
                let found = all.filter_map(|(record, function)| {
                    self.candidate(record, function, members.get(&(family_of[&record], function))?, &files)
                });
                found.collect::<Vec<_>>()
            };
            let candidates: Vec<Candidate> = callers.par_iter().flat_map_iter(candidates).collect();
            callers = self.pair_best(&candidates, 0.85);
        }
    }

    pub(super) fn pair_namesakes(&mut self, families: &[Family<'a>]) {
        let files = self.files();
        let mut candidates = Vec::new();
        for family in families {
            let records: Vec<usize> =
                family.records.iter().copied().filter(|&record| self.pairs[record].is_empty()).collect();
            if records.is_empty() {
                continue;
            }
            let functions: Vec<_> =
                family.functions.iter().copied().filter(|&(function, _)| self.is_free(function)).collect();
            let followers = self.followers(family);
            let by_name: FxHashMap<&str, usize> =
                functions.iter().enumerate().map(|(index, (_, name))| (&*name.text, index)).collect();
            let same_name = records
                .iter()
                .enumerate()
                .filter_map(|(index, &record)| Some((index, *by_name.get(self.records[record].name)?)));
            for (record, member) in nearby(records.len(), functions.len()).chain(same_name) {
                let (function, name) = functions[member];
                // Clones of one function must not each find a different function that only shares the stem.
                if !followers.contains(&records[record]) || names::lineage(&name.text).is_clone {
                    candidates.extend(self.candidate(records[record], function, name, &files));
                }
            }
        }
        self.pair_best(&candidates, 0.0);
    }

    /// The clones that are not the first record of their source function.
    fn followers(&self, family: &Family) -> FxHashSet<usize> {
        let mut records: Vec<_> =
            family.records.iter().map(|&record| (record, names::lineage(self.records[record].name))).collect();
        records.retain(|(_, lineage)| !lineage.is_piece);
        records.sort_by_key(|(record, lineage)| (self.pairs[*record].is_empty(), lineage.is_clone));
        let mut seen = FxHashSet::default();
        let follows = |(record, lineage): (usize, Lineage<'a>)| {
            (!seen.insert((lineage.stem, lineage.renaming, self.records[record].file)) && lineage.is_clone)
                .then_some(record)
        };
        records.into_iter().filter_map(follows).collect()
    }
}

/// A whole function is never paired one to one with a piece.
pub(super) fn is_same_kind(a: &str, b: &str) -> bool {
    a == b || names::lineage(a).is_piece == names::lineage(b).is_piece
}
