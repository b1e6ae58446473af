//! The one stage that is not one to one: a compiler clones a function in one build and not, or differently, in the next.

use rustc_hash::FxHashSet;

use super::by_name::Family;
use super::{Matcher, Pair};
use crate::matching::Stage;
use crate::names::{self, Lineage};
use crate::program::FunctionId;

/// No source function has this many clones; a larger family is mostly different functions with one stem.
const MAX_FAMILY: usize = 256;

/// A function of the binary within its family.
struct Member<'a> {
    function: FunctionId,
    lineage: Lineage<'a>,
    /// Its `STT_FILE` group, or 0.
    group: u32,
    was_free: bool,
}

impl Member<'_> {
    fn is_sibling_of(&self, other: &Member) -> bool {
        let is_same_file = self.group == other.group || self.group.min(other.group) == 0;
        is_same_origin(&self.lineage, &other.lineage) && is_same_file
    }
}

fn is_same_origin(a: &Lineage, b: &Lineage) -> bool {
    (a.stem, &a.renaming) == (b.stem, &b.renaming)
}

impl<'a> Matcher<'a> {
    /// Gives each record that is left over to the other clones of its source function.
    pub(super) fn pair_clones(&mut self, families: &[Family<'a>], names_source: bool) {
        let files = self.files();
        for family in families.iter().filter(|family| family.records.len().max(family.functions.len()) <= MAX_FAMILY) {
            let is_open = |record: usize, matcher: &Self| names_source || matcher.pairs[record].is_empty();
            let own_names = family.records.iter().map(|&record| self.records[record].name);
            let mut lineages =
                own_names.chain(family.functions.iter().map(|(_, name)| &*name.text)).map(names::lineage);
            if !family.records.iter().any(|&record| is_open(record, self))
                || !lineages.any(|lineage| lineage.is_clone || lineage.is_piece)
            {
                continue;
            }
            let member = |&(function, name): &(FunctionId, &'a crate::program::Name)| Member {
                function,
                lineage: names::lineage(&name.text),
                group: name.group,
                was_free: self.is_free(function),
            };
            let members: Vec<Member> = family.functions.iter().map(member).collect();
            for &record in &family.records {
                if is_open(record, self) {
                    let mut relatives = self.relatives(record, family, &members, &files);
                    // A clone that has a record of its own needs no other, unless the counts would be lost.
                    if !self.pairs[record].is_empty() || relatives.iter().any(|member| member.was_free) {
                        relatives.retain(|member| member.was_free);
                    }
                    self.share_among(record, &relatives, names_source);
                }
            }
        }
    }

    /// The members that come from the same source function as the record.
    fn relatives<'m>(
        &self,
        record: usize,
        family: &Family,
        members: &'m [Member<'a>],
        files: &FxHashSet<&[u8]>,
    ) -> Vec<&'m Member<'a>> {
        let own = &self.records[record];
        // A sibling that is already paired shows which function it is, and what its renaming suffix has become.
        let paired_sibling = family.records.iter().find_map(|&other| {
            let (sibling, function) = (&self.records[other], self.pairs[other].first()?.function);
            let is_sibling =
                sibling.file == own.file && is_same_origin(&names::lineage(sibling.name), &names::lineage(own.name));
            members.iter().find(|member| is_sibling && member.function == function)
        });
        if let Some(sibling) = paired_sibling {
            return members.iter().filter(|member| member.is_sibling_of(sibling)).collect();
        }
        // Without one, a function that another record has is a different function that only shares the stem.
        let plausible = members
            .iter()
            .zip(&family.functions)
            .filter(|(member, (_, name))| self.is_free(member.function) && self.is_plausible(record, name, files));
        let relatives: Vec<&Member> = plausible.map(|(member, _)| member).collect();
        let is_one_function = relatives.iter().all(|a| relatives.iter().all(|b| a.is_sibling_of(b)));
        if is_one_function { relatives } else { Vec::new() }
    }

    /// Divides the record's counts evenly, so that none is doubled or lost.
    fn share_among(&mut self, record: usize, relatives: &[&Member], names_source: bool) {
        let is_piece = names::lineage(self.records[record].name).is_piece;
        let pairs = &mut self.pairs[record];
        // A piece in the binary has the same lines as the whole, but not the same blocks.
        for member in relatives.iter().filter(|member| names_source || is_piece || !member.lineage.is_piece) {
            pairs.push(Pair {
                function: member.function,
                stage: Stage::Clone,
                share: 1.0,
                is_piece: is_piece != member.lineage.is_piece,
            });
            self.is_taken[member.function.0 as usize] = true;
        }
        for kind in [false, true] {
            let count = pairs.iter().filter(|pair| pair.is_piece == kind).count();
            pairs.iter_mut().filter(|pair| pair.is_piece == kind).for_each(|pair| pair.share = 1.0 / count as f64);
        }
    }
}
