//! Says which function of one build is which of the other.
//!
//! Names decide where there are any. In a stripped file content does, and then place: a linker keeps the order of
//! functions, so what lies between the same two neighbours is the same function, edited.

use std::hash::Hash;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::build::{Body, Build};
use super::code::Code;
use crate::names;

/// For each body of each side, the index of its partner on the other.
pub struct Pairing(pub [Vec<Option<usize>>; 2]);

#[derive(Clone, Copy, PartialEq)]
enum Namesakes {
    Wait,
    PairInOrder,
}

impl Pairing {
    pub fn new<'a>(builds: [&Build<'a>; 2]) -> Self {
        let mut pairing = Self(builds.map(|build| vec![None; build.bodies.len()]));
        if std::ptr::eq(builds[0].program, builds[1].program) {
            (0..builds[0].bodies.len()).for_each(|index| pairing.join(index, index));
            return pairing;
        }
        let named = |side: usize, index: usize| Some(&builds[side].bodies[index]).filter(|body| !body.key.is_empty());
        pairing.by(Namesakes::Wait, |side, index| named(side, index).map(|body| body.key));
        pairing.by(Namesakes::Wait, |side, index| named(side, index).map(|body| (body.key, body.file)));
        // Content first among namesakes, since BOLT changes their order.
        let content = |side: usize, index: usize| Code::of(builds[side], &builds[side].bodies[index]).fingerprint();
        let canonical = |side, index| named(side, index).map(|body| names::canonical(body.key));
        pairing.by(Namesakes::PairInOrder, |side, index| Some((canonical(side, index)?, content(side, index))));
        pairing.by(Namesakes::PairInOrder, |side, index| named(side, index).map(|body| body.key));
        pairing.by(Namesakes::PairInOrder, canonical);
        pairing.by_content(builds, content);
        pairing
    }

    fn by_content(&mut self, builds: [&Build; 2], content: impl Fn(usize, usize) -> u64 + Sync) {
        let has_symbols = builds.map(Build::has_symbols);
        let contents = [0, 1].map(|side| {
            // A name that the other side would show, but does not, belongs to a function that it lacks.
            let is_open = |index: usize, body: &Body| {
                self.0[side][index].is_none() && (body.key.is_empty() || !has_symbols[1 - side])
            };
            let bodies = builds[side].bodies.par_iter().enumerate();
            bodies.map(|(index, body)| is_open(index, body).then(|| content(side, index))).collect::<Vec<_>>()
        });
        // A copy comes before the code that it has left behind.
        let has_copies = builds.map(|build| build.bodies.iter().any(|body| body.may_be_dead));
        let is_first_choice = |side: usize, index: usize| !has_copies[side] || builds[side].bodies[index].is_copy;
        let at_home = |side: usize, index: usize| Some((builds[side].bodies[index].home, contents[side][index]?));
        self.by(Namesakes::Wait, |side, index| at_home(side, index).filter(|_| is_first_choice(side, index)));
        self.by(Namesakes::Wait, |side, index| contents[side][index].filter(|_| is_first_choice(side, index)));
        self.by(Namesakes::Wait, at_home);
        self.by(Namesakes::Wait, |side, index| contents[side][index]);
        self.by_place(|_, first, second| contents[0][first].is_some() && contents[0][first] == contents[1][second]);
        self.by(Namesakes::PairInOrder, |side, index| contents[side][index]);
        self.by_place(|pairing, first, second| {
            /// Longer runs of edited functions are not told from added and removed ones.
            const LONGEST: usize = 32;
            let gap = |side: usize, from: usize| pairing.0[side][from..].iter().take(LONGEST).position(Option::is_some);
            let is_named = !builds[0].bodies[first].key.is_empty() && !builds[1].bodies[second].key.is_empty();
            contents[0][first].and(contents[1][second]).is_some() && !is_named && gap(0, first) == gap(1, second)
        });
    }

    fn join(&mut self, first: usize, second: usize) {
        (self.0[0][first], self.0[1][second]) = (Some(second), Some(first));
    }

    /// Pairs the single bodies that have the same key.
    fn by<K: Hash + Eq + Send>(&mut self, namesakes: Namesakes, key: impl Fn(usize, usize) -> Option<K> + Sync) {
        let mut groups: FxHashMap<K, [SmallVec<[usize; 1]>; 2]> = FxHashMap::default();
        for side in 0..2 {
            let single = self.0[side].par_iter().enumerate().filter(|(_, partner)| partner.is_none());
            let keyed: Vec<_> = single.filter_map(|(index, _)| Some((key(side, index)?, index))).collect();
            groups.reserve(keyed.len().saturating_sub(groups.len()));
            keyed.into_iter().for_each(|(key, index)| groups.entry(key).or_default()[side].push(index));
        }
        for [first, second] in groups.into_values() {
            if namesakes == Namesakes::PairInOrder || (first.len(), second.len()) == (1, 1) {
                first.into_iter().zip(second).for_each(|(first, second)| self.join(first, second));
            }
        }
    }

    /// Pairs single bodies that follow partners, if `fits` agrees.
    fn by_place(&mut self, fits: impl Fn(&Self, usize, usize) -> bool) {
        for first in 1..self.0[0].len() {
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
pub fn longest_rising(values: &[usize]) -> Vec<bool> {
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
        assert!(longest_rising(&[]).is_empty());
    }
}
