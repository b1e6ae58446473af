//! A section with some bytes changed, some stretches replaced and more appended. The rest stays borrowed.

use std::ops::Range;

use crate::address::RangeMap;
use crate::elf::debug_sections::Pieces;

/// Changed bytes cost a copy of a page of this size.
const PAGE: usize = 1 << 14;

/// All positions are those of the old content.
#[derive(Default)]
pub struct Splicer<'a> {
    pub old: &'a [u8],
    pub shifts: OffsetShifts,
    pages: Vec<Option<Vec<u8>>>,
    replacements: Vec<(Range<usize>, Vec<u8>)>,
}

/// Where the bytes of a section go once stretches of it have other sizes: the old and the new end of each.
#[derive(Default)]
pub struct OffsetShifts(RangeMap<(usize, usize)>);

impl OffsetShifts {
    /// Notes that `old`, which follows all stretches so far, gives way to `len` bytes. Returns where those start.
    pub fn replace(&mut self, old: Range<usize>, len: usize) -> usize {
        let start = self.apply(old.start);
        self.0.push((old.end, start + len));
        start
    }

    pub fn apply(&self, offset: usize) -> usize {
        self.0.floor(offset).map_or(offset, |(old, new)| new.wrapping_add(offset - old))
    }
}

impl<'a> Splicer<'a> {
    pub fn new(old: &'a [u8]) -> Self {
        Self { old, ..Self::default() }
    }

    /// The same changes, to the same bytes under another borrow.
    pub fn over(self, old: &[u8]) -> Splicer<'_> {
        Splicer { old, shifts: self.shifts, pages: self.pages, replacements: self.replacements }
    }

    pub fn is_changed(&self) -> bool {
        !self.pages.is_empty() || !self.replacements.is_empty()
    }

    /// Overwrites old bytes. Whatever lies beyond them is ignored.
    pub fn patch(&mut self, mut at: usize, mut bytes: &[u8]) {
        if self.old.get(at..).is_none_or(|rest| rest.len() < bytes.len()) {
            return;
        }
        while !bytes.is_empty() {
            let (index, inside) = (at / PAGE, at % PAGE);
            let (now, later) = bytes.split_at(bytes.len().min(PAGE - inside));
            if self.pages.get(index).is_some_and(Option::is_some) || !self.old[at..].starts_with(now) {
                self.pages.resize(self.old.len().div_ceil(PAGE), None);
                let old = &self.old[index * PAGE..self.old.len().min((index + 1) * PAGE)];
                self.pages[index].get_or_insert_with(|| old.to_vec())[inside..][..now.len()].copy_from_slice(now);
            }
            (at, bytes) = (at + now.len(), later);
        }
    }

    /// Replacements come in order and do not overlap. Returns where the new bytes lie in the result.
    pub fn replace(&mut self, old: Range<usize>, new: Vec<u8>) -> Range<usize> {
        if old.is_empty() && new.is_empty() {
            return self.shifts.apply(old.start)..self.shifts.apply(old.end);
        }
        let start = self.shifts.replace(old.clone(), new.len());
        self.replacements.push((old.clone(), new));
        start..self.shifts.apply(old.end)
    }

    pub fn finish(mut self) -> Pieces<'a> {
        let (mut pieces, mut next) = (Vec::new(), 0);
        for (old, new) in std::mem::take(&mut self.replacements) {
            self.keep(next..old.start, &mut pieces);
            pieces.push(new.into());
            next = old.end;
        }
        self.keep(next..self.old.len(), &mut pieces);
        pieces
    }

    fn keep(&mut self, mut range: Range<usize>, pieces: &mut Pieces<'a>) {
        while !range.is_empty() {
            let index = range.start / PAGE;
            let mut end = range.end.min((index + 1) * PAGE);
            match self.pages.get_mut(index).and_then(Option::as_mut) {
                Some(page) if page.len() == end - range.start => pieces.push(std::mem::take(page).into()),
                Some(page) => pieces.push(page[range.start % PAGE..][..end - range.start].to_vec().into()),
                None => {
                    while end < range.end && self.pages.get(end / PAGE).is_none_or(Option::is_none) {
                        end = range.end.min(end + PAGE);
                    }
                    pieces.push(self.old[range.start..end].into());
                }
            }
            range.start = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_splice_equals_the_same_edits_to_a_copy() {
        let mut random = fastrand::Rng::with_seed(1);
        let old: Vec<u8> = (0..PAGE * 5 + 100).map(|_| random.u8(..)).collect();
        for _ in 0..100 {
            let (mut splice, mut patched) = (Splicer::new(&old), old.clone());
            for _ in 0..random.usize(..4) {
                let (at, bytes) = (random.usize(..PAGE * 4), vec![random.u8(..); random.usize(..PAGE)]);
                splice.patch(at, &bytes);
                patched[at..][..bytes.len()].copy_from_slice(&bytes);
            }
            let (mut expected, mut next) = (Vec::<u8>::new(), 0);
            for _ in 0..random.usize(..4) {
                let start = next + random.usize(..PAGE);
                let (stretch, new) = (start..start + random.usize(..50), vec![1; random.usize(..50)]);
                expected.extend(&patched[next..start]);
                next = stretch.end;
                assert_eq!(splice.replace(stretch, new.clone()), expected.len()..expected.len() + new.len());
                expected.extend(new);
            }
            expected.extend(&patched[next..]);
            assert_eq!(splice.shifts.apply(old.len()), expected.len());
            assert!(splice.finish().concat() == expected);
        }
    }
}
