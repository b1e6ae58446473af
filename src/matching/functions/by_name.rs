//! The stages that go by name.
//!
//! A *family* is every record and function with one canonical name. Most have one of each. In the others the name
//! cannot be trusted: `f.lto_priv.0` and `f.lto_priv.1` swap from build to build, and so do the hashes of Rust's
//! generic instances. There the file, the callers and the code decide.

use std::borrow::Cow;
use std::collections::hash_map::Entry;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{Candidate, Matcher, Pair, nearby};
use crate::matching::Stage;
use crate::names::{self, Lineage};
use crate::program::{FunctionId, Name};

pub(super) struct Family<'a> {
    records: SmallVec<[usize; 1]>,
    functions: SmallVec<[(FunctionId, &'a Name<'a>); 1]>,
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
    fn is_plausible(&self, record: usize, name: &Name, files: &FxHashSet<&[u8]>) -> bool {
        let file = file_name(self.records[record].file.as_bytes());
        file.is_empty()
            || name.file.is_empty()
            || file == file_name(name.file)
            || !files.contains(file)
            || names::is_external(&name.text)
    }

    fn files(&self) -> FxHashSet<&'a [u8]> {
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
        let is_possible = is_same_kind(self.records[record].name, &name.text);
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
            let by_name: FxHashMap<&str, usize> =
                functions.iter().enumerate().map(|(index, (_, name))| (&*name.text, index)).collect();
            let same_name = records
                .iter()
                .enumerate()
                .filter_map(|(index, &record)| Some((index, *by_name.get(self.records[record].name)?)));
            for (record, member) in nearby(records.len(), functions.len()).chain(same_name) {
                let (function, name) = functions[member];
                // Counts of one function must not go to just one of its new clones.
                let splits = records.len() < functions.len()
                    && names::lineage(&name.text).is_clone
                    && !names::lineage(self.records[records[record]].name).is_clone;
                candidates.extend(self.candidate(records[record], function, name, &files).filter(|_| !splits));
            }
        }
        self.pair_best(&candidates, 0.0);
    }

    /// Gives a record that is left over to the other clones of its source function.
    pub(super) fn pair_clones(&mut self, families: &[Family<'a>], names_source: bool) {
        let files = self.files();
        for family in families
            .iter()
            .filter(|family| {
                family.records.len() + family.functions.len() > 2 || self.pairs[family.records[0]].is_empty()
            })
            .collect::<Vec<_>>()
        {
            let lineages: Vec<Lineage> = family.functions.iter().map(|(_, name)| names::lineage(&name.text)).collect();
            if !lineages
                .iter()
                .cloned()
                .chain(family.records.iter().map(|&record| names::lineage(self.records[record].name)))
                .any(|lineage| lineage.is_clone || lineage.is_piece)
            {
                continue;
            }
            let was_free: Vec<bool> = family.functions.iter().map(|&(function, _)| self.is_free(function)).collect();
            for &record in family.records.iter().take(256) {
                if self.pairs[record].is_empty() || names_source {
                    let mut relatives = self.relatives(record, family, &lineages, &files);
                    if !self.pairs[record].is_empty() || relatives.iter().any(|&index| was_free[index]) {
                        relatives.retain(|&index| was_free[index]);
                    }
                    self.share_among(
                        record,
                        relatives.iter().map(|&index| (family.functions[index].0, &lineages[index])),
                        names_source,
                    );
                }
            }
        }
    }

    /// The members of a family that come from the same source function as the record.
    fn relatives(&self, record: usize, family: &Family, lineages: &[Lineage], files: &FxHashSet<&[u8]>) -> Vec<usize> {
        let own = names::lineage(self.records[record].name);
        // A sibling that is already paired shows what the record's renaming suffix has become.
        let sibling = family.records.iter().take(256).find_map(|&other| {
            let (lineage, function) = (names::lineage(self.records[other].name), self.pairs[other].first()?.function);
            let is_sibling = (lineage.stem, &lineage.renaming) == (own.stem, &own.renaming)
                && self.records[other].file == self.records[record].file;
            family.functions.iter().position(|member| member.0 == function).filter(|_| is_sibling)
        });
        let origin = |index: usize| (lineages[index].stem, &lineages[index].renaming, family.functions[index].1.group);
        let mut relatives: Vec<usize> =
            (0..lineages.len()).filter(|&index| self.is_plausible(record, family.functions[index].1, files)).collect();
        match sibling {
            Some(sibling) => relatives.retain(|&index| {
                (origin(index).0, origin(index).1) == (origin(sibling).0, origin(sibling).1)
                    && (origin(index).2 == origin(sibling).2 || origin(index).2.min(origin(sibling).2) == 0)
            }),
            // Without one, a function that another record has is a different function that only shares the stem.
            None => relatives.retain(|&index| self.is_free(family.functions[index].0)),
        }
        let is_one_function = relatives
            .iter()
            .all(|&index| (origin(index).0, origin(index).1) == (origin(relatives[0]).0, origin(relatives[0]).1));
        let mut groups: Vec<u32> = relatives.iter().map(|&index| origin(index).2).filter(|&group| group != 0).collect();
        groups.dedup();
        if is_one_function && groups.len() <= 1 { relatives } else { Vec::new() }
    }

    /// Divides the record's counts evenly among the whole functions, so that none is doubled or lost.
    fn share_among<'l>(
        &mut self,
        record: usize,
        relatives: impl Iterator<Item = (FunctionId, &'l Lineage<'l>)>,
        names_source: bool,
    ) {
        let is_piece = names::lineage(self.records[record].name).is_piece;
        let pairs = &mut self.pairs[record];
        // A piece of the binary has the same lines as the whole, but not the same blocks.
        for (function, lineage) in relatives.filter(|(_, lineage)| names_source || is_piece || !lineage.is_piece) {
            pairs.push(Pair { function, stage: Stage::Clone, share: 1.0, is_piece: is_piece != lineage.is_piece });
            self.is_taken[function.0 as usize] = true;
        }
        for kind in [false, true] {
            let count = pairs.iter().filter(|pair| pair.is_piece == kind).count();
            pairs.iter_mut().filter(|pair| pair.is_piece == kind).for_each(|pair| pair.share = 1.0 / count as f64);
        }
    }

    /// Pairs the only unpaired record and the only free function with a demangled base name.
    pub(super) fn pair_by_base_name(&mut self) {
        let unpaired: Vec<usize> = self.unpaired().collect();
        let bases: Vec<Option<String>> =
            unpaired.par_iter().map(|&record| names::base_name(self.records[record].name)).collect();
        let mut wanted: FxHashMap<&str, Option<(usize, Option<FunctionId>)>> = FxHashMap::default();
        for (&record, base) in unpaired.iter().zip(&bases) {
            match base.as_deref().map(|base| wanted.entry(base.trim_start_matches('~'))) {
                Some(Entry::Vacant(entry)) => drop(entry.insert(Some((record, None)))),
                Some(Entry::Occupied(mut entry)) => drop(entry.insert(None)),
                None => {}
            }
        }
        wanted.retain(|_, found| found.is_some());
        if wanted.is_empty() {
            return;
        }
        // Demangling every name would take seconds, so only those that spell a wanted base name are tried.
        let program = self.target.program;
        let free: Vec<FunctionId> = program.function_ids().filter(|&id| self.is_free(id)).collect();
        let spelled = |&id: &FunctionId| {
            let words: SmallVec<[&str; 2]> =
                names::identifiers(&program.function(id).name).filter(|word| wanted.contains_key(word)).collect();
            (!words.is_empty()).then_some((id, words))
        };
        let spelled: Vec<_> = free.par_iter().filter_map(spelled).collect();
        for (id, words) in spelled {
            if !words.iter().any(|word| wanted.contains_key(word)) {
                continue;
            }
            let Some(base) = names::base_name(&program.function(id).name) else { continue };
            match wanted.get_mut(base.trim_start_matches('~')) {
                Some(Some((_, found @ None))) => *found = Some(id),
                Some(_) => drop(wanted.remove(base.trim_start_matches('~'))),
                None => {}
            }
        }
        let files = self.files();
        for (record, function) in wanted.into_values().flatten() {
            let Some(function) = function else { continue };
            let (own, name) = (self.records[record].name, &program.names(program.function(function).regions[0])[0]);
            // The same canonical name has had its chance, and a constructor is not its destructor.
            let is_new_name =
                names::canonical(own) != names::canonical(&name.text) || self.is_plausible(record, name, &files);
            if is_new_name && names::base_name(own) == names::base_name(&name.text) && is_same_kind(own, &name.text) {
                self.pair(record, function, Stage::BaseName);
            }
        }
    }
}

/// A whole function is never paired one to one with a piece.
fn is_same_kind(a: &str, b: &str) -> bool {
    a == b || names::lineage(a).is_piece == names::lineage(b).is_piece
}
