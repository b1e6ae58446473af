//! The arithmetic of profiles: adding and weighting.
//!
//! Every part of a profile is a set of counts under keys. Adding two profiles is joining their lists and then
//! *tidying*: sorting by key and folding equal keys. A tidy profile has one spelling, and saturating sums commute and
//! associate, so neither the order nor the grouping of a merge can show in its result.
//!
//! A key holds everything that gives the counts their meaning. Two builds of a function differ in hash, so they stay
//! two records, and each is matched to the code on its own.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use oxc_index::IndexVec;
use rayon::prelude::*;

use crate::program::BlockId;

oxc_index::define_nonmax_u32_index_type! {
    /// A function's place in a profile's list. Matching finds the `FunctionId` that it stands for.
    pub struct RecordId;
}

pub type ByRecord<T> = IndexVec<RecordId, T>;
pub type ByBlock<T> = IndexVec<BlockId, T>;

/// Adds to a count; sums saturate everywhere.
pub fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

/// `count * factor`, saturating, and exact for a factor of 1.
pub fn scaled(count: u64, factor: f64) -> u64 {
    if factor == 1.0 { count } else { (count as f64 * factor).round() as u64 }
}

/// A count, or anything that holds counts.
pub trait Sum {
    /// Takes the counts out of `other`. The result is valid, but only [`tidy`](Self::tidy) folds equal keys.
    fn absorb(&mut self, other: &mut Self);
    fn each_count(&mut self, _visit: &mut impl FnMut(&mut u64)) {}
    fn tidy(&mut self) {}
}

/// An item of a list, which absorbs the items that have its key.
pub trait Keyed: Sum {
    fn compare_keys(&self, other: &Self) -> Ordering;
}

/// An item that refers to others of its list, as a function does to its callees.
pub trait Listed: Keyed + Default + Send + Sync {
    fn references(&mut self) -> impl Iterator<Item = &mut RecordId>;
}

/// Implements [`Sum`] for a struct through the fields that hold its counts, and [`Keyed`] if a key follows.
macro_rules! summed {
    ($type:ident $(<$inner:ident>)? { $($field:ident),* }) => {
        impl $(<$inner: $crate::profile::Sum>)? $crate::profile::Sum for $type $(<$inner>)? {
            fn absorb(&mut self, other: &mut Self) {
                $($crate::profile::Sum::absorb(&mut self.$field, &mut other.$field);)*
            }

            fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
                $($crate::profile::Sum::each_count(&mut self.$field, visit);)*
            }

            fn tidy(&mut self) {
                $($crate::profile::Sum::tidy(&mut self.$field);)*
            }
        }
    };
    ($type:ident $fields:tt by |$this:ident| $key:expr) => {
        $crate::profile::summed!($type $fields);

        impl $crate::profile::Keyed for $type {
            fn compare_keys(&self, other: &Self) -> std::cmp::Ordering {
                fn key($this: &$type) -> impl Ord {
                    $key
                }
                Ord::cmp(&key(self), &key(other))
            }
        }
    };
}
pub(crate) use summed;

impl Sum for u64 {
    fn absorb(&mut self, other: &mut Self) {
        add(self, *other);
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        visit(self);
    }
}

impl Sum for bool {
    fn absorb(&mut self, other: &mut Self) {
        *self |= *other;
    }
}

impl<T: Ord> Sum for BTreeSet<T> {
    fn absorb(&mut self, other: &mut Self) {
        self.append(other);
    }
}

impl<K: Ord, V: Sum + Default> Sum for BTreeMap<K, V> {
    fn absorb(&mut self, other: &mut Self) {
        take(other).into_iter().for_each(|(key, mut value)| self.entry(key).or_default().absorb(&mut value));
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        self.values_mut().for_each(|value| value.each_count(visit));
    }
}

impl<T: Keyed> Sum for Vec<T> {
    fn absorb(&mut self, other: &mut Self) {
        self.extend(take(other));
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        self.iter_mut().for_each(|item| item.each_count(visit));
    }

    fn tidy(&mut self) {
        fold_equal_keys(self);
        self.iter_mut().for_each(T::tidy);
    }
}

/// Sorts a list and folds its items, but leaves what they hold untidy.
pub fn fold_equal_keys<T: Keyed>(list: &mut Vec<T>) {
    // A stable sort finds the runs that tidy inputs leave, and merges them in linear time.
    list.sort_by(T::compare_keys);
    list.dedup_by(|item, sum| sum.compare_keys(item).is_eq().then(|| sum.absorb(item)).is_some());
}

/// Block by block.
impl<T: Sum + Default> Sum for ByBlock<T> {
    fn absorb(&mut self, other: &mut Self) {
        self.resize_with(self.len().max(other.len()), T::default);
        self.iter_mut().zip(other).for_each(|(sum, block)| sum.absorb(block));
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        self.iter_mut().for_each(|block| block.each_count(visit));
    }
}

/// Like any list, but references follow the records as they move.
impl<R: Listed> Sum for ByRecord<R> {
    fn absorb(&mut self, other: &mut Self) {
        if !self.is_empty() {
            other.iter_mut().flat_map(R::references).for_each(|id| *id += self.len());
        }
        self.raw.absorb(&mut other.raw);
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        self.raw.each_count(visit);
    }

    fn tidy(&mut self) {
        let mut order: Vec<RecordId> = self.indices().collect();
        order.sort_by(|&a, &b| self[a].compare_keys(&self[b]));
        let (mut folded, mut new_ids) = (Self::new(), self.indices().collect::<ByRecord<_>>());
        for id in order {
            let mut record = take(&mut self[id]);
            match folded.last_mut() {
                Some(last) if last.compare_keys(&record).is_eq() => last.absorb(&mut record),
                _ => folded.raw.push(record),
            }
            new_ids[id] = folded.last_idx();
        }
        folded.raw.par_iter_mut().for_each(|record| {
            record.references().for_each(|id| *id = new_ids[*id]);
            record.tidy();
        });
        *self = folded;
    }
}
