//! Says which function of one build is which of the other.
//!
//! Names decide where there are any. In a stripped file content does, and then place: a linker keeps the order of
//! functions, so what lies between the same two neighbours is the same function, edited.

use std::hash::Hash;

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::build::{BodyId, Build};
use super::disassembly::Disassembly;
use crate::names;

/// For each body of each side, its partner on the other.
pub struct Pairing(pub [IndexVec<BodyId, Option<BodyId>>; 2]);

/// What becomes of several bodies with one key.
#[derive(Clone, Copy, PartialEq)]
enum Duplicates {
    Wait,
    PairInOrder,
}

impl Pairing {
    pub fn new<'a>(builds: [&Build<'a>; 2]) -> Self {
        let mut pairing = Self(builds.map(|build| index_vec![None; build.bodies.len()]));
        if builds[0].shares_program_with(builds[1]) {
            builds[0].bodies.indices().for_each(|id| pairing.join(id, id));
            return pairing;
        }
        let named = |side: usize, id: BodyId| Some(&builds[side].bodies[id]).filter(|body| !body.key.is_empty());
        pairing.by(Duplicates::Wait, |side, id| named(side, id).map(|body| body.key));
        pairing.by(Duplicates::Wait, |side, id| named(side, id).map(|body| (body.key, body.file)));
        // Content first among those of one name, since BOLT changes their order.
        let content = |side: usize, id: BodyId| Disassembly::of(builds[side], &builds[side].bodies[id]).fingerprint();
        let canonical = |side, id| named(side, id).map(|body| names::canonical(body.key));
        pairing.by(Duplicates::PairInOrder, |side, id| Some((canonical(side, id)?, content(side, id))));
        pairing.by(Duplicates::PairInOrder, |side, id| named(side, id).map(|body| body.key));
        pairing.by(Duplicates::PairInOrder, canonical);
        pairing.by_content(builds, content);
        pairing
    }

    fn by_content(&mut self, builds: [&Build; 2], content: impl Fn(usize, BodyId) -> u64 + Sync) {
        let contents = [0, 1].map(|side| {
            // A name that the other side would show, but does not, belongs to a function that it lacks.
            let is_open = |id: BodyId| {
                self.0[side][id].is_none() && (builds[side].bodies[id].key.is_empty() || !builds[1 - side].has_symbols)
            };
            IndexVec::<BodyId, _>::from_vec(
                builds[side].par_ids().map(|id| is_open(id).then(|| content(side, id))).collect(),
            )
        });
        // A copy comes before the code that it has left behind.
        let has_copies = builds.map(|build| build.bodies.iter().any(|body| body.may_be_dead));
        let is_first_choice = |side: usize, id: BodyId| !has_copies[side] || builds[side].bodies[id].is_copy;
        let at_home = |side: usize, id: BodyId| Some((builds[side].bodies[id].home, contents[side][id]?));
        self.by(Duplicates::Wait, |side, id| at_home(side, id).filter(|_| is_first_choice(side, id)));
        self.by(Duplicates::Wait, |side, id| contents[side][id].filter(|_| is_first_choice(side, id)));
        self.by(Duplicates::Wait, at_home);
        self.by(Duplicates::Wait, |side, id| contents[side][id]);
        self.by_place(|_, first, second| contents[0][first].is_some() && contents[0][first] == contents[1][second]);
        self.by(Duplicates::PairInOrder, |side, id| contents[side][id]);
        self.by_place(|pairing, first, second| {
            /// Longer runs of edited functions are not told from added and removed ones.
            const LONGEST: usize = 32;
            let gap =
                |side: usize, from: BodyId| pairing.0[side][from..].iter().take(LONGEST).position(Option::is_some);
            let is_named = !builds[0].bodies[first].key.is_empty() && !builds[1].bodies[second].key.is_empty();
            contents[0][first].and(contents[1][second]).is_some() && !is_named && gap(0, first) == gap(1, second)
        });
    }

    pub fn pairs(&self) -> impl Iterator<Item = (BodyId, BodyId)> {
        self.0[0].iter_enumerated().filter_map(|(first, &second)| Some((first, second?)))
    }

    fn join(&mut self, first: BodyId, second: BodyId) {
        (self.0[0][first], self.0[1][second]) = (Some(second), Some(first));
    }

    /// Pairs the single bodies that have the same key.
    fn by<K: Hash + Eq + Send>(&mut self, duplicates: Duplicates, key: impl Fn(usize, BodyId) -> Option<K> + Sync) {
        let mut groups: FxHashMap<K, [SmallVec<[BodyId; 1]>; 2]> = FxHashMap::default();
        for side in 0..2 {
            let ids = (0..self.0[side].len()).into_par_iter().map(BodyId::new);
            let single = ids.filter(|&id| self.0[side][id].is_none());
            let keyed: Vec<_> = single.filter_map(|id| Some((key(side, id)?, id))).collect();
            groups.reserve(keyed.len().saturating_sub(groups.len()));
            keyed.into_iter().for_each(|(key, id)| groups.entry(key).or_default()[side].push(id));
        }
        for [first, second] in groups.into_values() {
            if duplicates == Duplicates::PairInOrder || (first.len(), second.len()) == (1, 1) {
                first.into_iter().zip(second).for_each(|(first, second)| self.join(first, second));
            }
        }
    }

    /// Pairs single bodies that follow partners, if `fits` agrees.
    fn by_place(&mut self, fits: impl Fn(&Self, BodyId, BodyId) -> bool) {
        for first in self.0[0].indices().skip(1) {
            if let (Some(previous), None) = (self.0[0][first - 1], self.0[0][first])
                && self.0[1].get(previous + 1) == Some(&None)
                && fits(self, first, previous + 1)
            {
                self.join(first, previous + 1);
            }
        }
    }
}

/// Marks the most values that are in rising order. When functions are numbered by their new place, the others are
/// those that moved, while these were only pushed along.
pub fn longest_rising(values: &[impl Ord]) -> Vec<bool> {
    let (mut ends, mut previous) = (Vec::<usize>::new(), Vec::with_capacity(values.len()));
    for (index, value) in values.iter().enumerate() {
        let length = ends.partition_point(|&end| values[end] < *value);
        previous.push(length.checked_sub(1).map(|shorter| ends[shorter]));
        match ends.get_mut(length) {
            Some(end) => *end = index,
            None => ends.push(index),
        }
    }
    let mut marks = vec![false; values.len()];
    std::iter::successors(ends.last().copied(), |&index| previous[index]).for_each(|index| marks[index] = true);
    marks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_left_its_place_is_out_of_order() {
        assert_eq!(longest_rising(&[4, 0, 1, 2, 5, 6, 3]), [false, true, true, true, true, true, false]);
        assert!(longest_rising(&[0; 0]).is_empty());
    }
}
