//! Things that lie at an address or cover a range, sorted so that they can be looked up by it.

use std::ops::{Deref, DerefMut, Range};

use super::position::{Addr, Space};

/// What a [`RangeMap`] holds.
pub trait Located {
    type Key: Copy + Ord;

    /// Empty for something that only has a start.
    fn extent(&self) -> Range<Self::Key>;
}

/// Implements [`Located`] for a type that covers a range, or that lies `at` one place.
macro_rules! located {
    ($type:ty, $key:ty, |$this:pat_param| at $start:expr) => {
        $crate::address::located!($type, $key, |$this| $start..$start);
    };
    ($type:ty, $key:ty, |$this:pat_param| $extent:expr) => {
        impl $crate::address::Located for $type {
            type Key = $key;

            fn extent(&self) -> std::ops::Range<$key> {
                let $this = self;
                $extent
            }
        }
    };
}
pub(crate) use located;

located!(u32, u32, |&number| at number);
located!(usize, usize, |&number| at number);

impl<S: Space> Located for Addr<S> {
    type Key = Self;

    fn extent(&self) -> Range<Self> {
        *self..*self
    }
}

impl<K: Copy + Ord> Located for Range<K> {
    type Key = K;

    fn extent(&self) -> Self {
        self.clone()
    }
}

impl<L: Located, T> Located for (L, T) {
    type Key = L::Key;

    fn extent(&self) -> Range<L::Key> {
        self.0.extent()
    }
}

/// A list in the order of starts. Several items may share one, but [`at`](Self::at) and
/// [`touching`](Self::touching) expect ranges not to overlap. A change in place has to keep the order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeMap<T>(Vec<T>);

impl<T: Located> RangeMap<T> {
    /// Items with one start keep their order. A list that is sorted already costs one pass.
    pub fn new(mut items: Vec<T>) -> Self {
        items.sort_by_key(|item| item.extent().start);
        Self(items)
    }

    /// Appends an item that starts no earlier than the last.
    pub fn push(&mut self, item: T) {
        debug_assert!(self.last().is_none_or(|last| last.extent().start <= item.extent().start));
        self.0.push(item);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn into_vec(self) -> Vec<T> {
        self.0
    }

    /// The items that start before `key`, and the others.
    pub fn split(&self, key: T::Key) -> (&[T], &[T]) {
        self.split_at(self.partition_point(|item| item.extent().start < key))
    }

    /// The items that start at `key` or later.
    pub fn from(&self, key: T::Key) -> &[T] {
        self.split(key).1
    }

    /// The items that start at `key` or earlier.
    pub fn up_to(&self, key: T::Key) -> &[T] {
        &self[..self.partition_point(|item| item.extent().start <= key)]
    }

    /// The last item that starts at `key` or earlier.
    pub fn floor(&self, key: T::Key) -> Option<&T> {
        self.up_to(key).last()
    }

    /// The item that covers `key`.
    pub fn at(&self, key: T::Key) -> Option<&T> {
        self.floor(key).filter(|item| key < item.extent().end)
    }

    /// The items that start at `key`.
    pub fn starting_at(&self, key: T::Key) -> &[T] {
        leading(self.from(key), |start| start == key)
    }

    pub fn has_start(&self, key: T::Key) -> bool {
        self.from(key).first().is_some_and(|item| item.extent().start == key)
    }

    /// The items that start in `range`.
    pub fn within(&self, range: &Range<T::Key>) -> &[T] {
        leading(self.from(range.start), |start| start < range.end)
    }

    /// The items that end behind the start of `range`, and start before its end.
    pub fn touching(&self, range: &Range<T::Key>) -> &[T] {
        let later = &self[self.partition_point(|item| item.extent().end <= range.start)..];
        leading(later, |start| start < range.end)
    }
}

fn leading<T: Located>(items: &[T], is_wanted: impl Fn(T::Key) -> bool) -> &[T] {
    &items[..items.iter().take_while(|item| is_wanted(item.extent().start)).count()]
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for RangeMap<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for RangeMap<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T: Located> FromIterator<T> for RangeMap<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::new(items.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_find_what_a_walk_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut ranges: Vec<_> = (0..random.u32(..9)).map(|n| 8 * n..8 * n + random.u32(1..9)).collect();
            random.shuffle(&mut ranges);
            let (map, key) = (RangeMap::new(ranges), random.u32(..80));
            let asked = key..key + random.u32(1..20);
            let all = |is_wanted: &dyn Fn(&Range<u32>) -> bool| -> Vec<_> {
                map.iter().filter(|range| is_wanted(range)).cloned().collect()
            };
            assert_eq!(map.at(key), all(&|range| range.contains(&key)).first());
            assert_eq!(map.floor(key), all(&|range| range.start <= key).last());
            assert_eq!(map.starting_at(key), all(&|range| range.start == key));
            assert_eq!(map.within(&asked), all(&|range| asked.contains(&range.start)));
            assert_eq!(map.touching(&asked), all(&|range| range.start < asked.end && key < range.end));
        }
    }
}
