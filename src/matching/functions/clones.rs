//! The one stage that is not one to one: a compiler clones a function in one build and not, or differently, in the next.

use super::by_name::Family;
use super::matcher::{FunctionMatcher, FunctionPair, RecordScope};
use crate::matching::MatchStage;
use crate::names::{self, Lineage};
use crate::profile::RecordId;
use crate::program::{CodeSymbol, FunctionId};

/// No source function has this many clones; a larger family is mostly different functions with one stem.
const MAX_FAMILY: usize = 256;

/// A function of the binary within its family.
struct Relative<'a> {
    function: FunctionId,
    lineage: Lineage<'a>,
    name: &'a CodeSymbol<'a>,
    was_free: bool,
}

impl Relative<'_> {
    fn is_sibling_of(&self, other: &Relative) -> bool {
        let groups = (self.name.group, other.name.group);
        is_same_origin(&self.lineage, &other.lineage) && (groups.0 == groups.1 || groups.0.min(groups.1) == 0)
    }
}

fn is_same_origin(a: &Lineage, b: &Lineage) -> bool {
    (a.stem, &a.renaming) == (b.stem, &b.renaming)
}

impl<'a> FunctionMatcher<'a> {
    /// Gives each record that is left over to the other clones of its source function.
    pub(super) fn pair_clones(&mut self, families: &[Family<'a>], scope: RecordScope) {
        for family in families.iter().filter(|family| family.records.len().max(family.functions.len()) <= MAX_FAMILY) {
            let is_left = |&record: &RecordId| scope == RecordScope::Source || self.is_open(record);
            let left: Vec<RecordId> = family.records.iter().copied().filter(is_left).collect();
            let own_names = family.records.iter().map(|&record| self.records[record].name);
            let all_names = own_names.chain(family.functions.iter().map(|(_, name)| &*name.text));
            if left.is_empty() || !all_names.map(names::lineage).any(|lineage| lineage.is_clone || lineage.is_piece) {
                continue;
            }
            let member = |&(function, name): &(FunctionId, &'a CodeSymbol)| Relative {
                function,
                lineage: names::lineage(&name.text),
                name,
                was_free: self.is_free(function),
            };
            let members: Vec<Relative> = family.functions.iter().map(member).collect();
            for record in left {
                let mut relatives = self.relatives(record, family, &members);
                // A clone that has a record of its own needs no other, unless the counts would be lost.
                if !self.is_open(record) || relatives.iter().any(|member| member.was_free) {
                    relatives.retain(|member| member.was_free);
                }
                self.share_among(record, &relatives, scope);
            }
        }
    }

    /// The members that come from the same source function as the record.
    fn relatives<'m>(&self, record: RecordId, family: &Family, members: &'m [Relative<'a>]) -> Vec<&'m Relative<'a>> {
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
        let is_plausible = |member: &&Relative| self.is_free(member.function) && self.is_plausible(record, member.name);
        let relatives: Vec<&Relative> = members.iter().filter(is_plausible).collect();
        let is_one_function = relatives.iter().all(|a| relatives.iter().all(|b| a.is_sibling_of(b)));
        if is_one_function { relatives } else { Vec::new() }
    }

    /// Divides the record's counts evenly, so that none is doubled or lost.
    fn share_among(&mut self, record: RecordId, relatives: &[&Relative], scope: RecordScope) {
        let is_piece = names::lineage(self.records[record].name).is_piece;
        let pairs = &mut self.pairs[record];
        // A piece in the binary has the same lines as the whole, but not the same blocks.
        let takes_pieces = scope == RecordScope::Source || is_piece;
        for member in relatives.iter().filter(|member| takes_pieces || !member.lineage.is_piece) {
            let is_piece = is_piece != member.lineage.is_piece;
            pairs.push(FunctionPair { is_piece, ..FunctionPair::whole(member.function, MatchStage::Clone) });
            self.is_taken[member.function] = true;
        }
        for kind in [false, true] {
            let count = pairs.iter().filter(|pair| pair.is_piece == kind).count();
            pairs.iter_mut().filter(|pair| pair.is_piece == kind).for_each(|pair| pair.share = 1.0 / count as f64);
        }
    }
}
