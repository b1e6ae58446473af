//! Finds the return addresses that data holds, as the frame tables of garbage collectors do.
//!
//! A relocation is proof. Any other number may lead to a return address by chance, as about one in fifty does that
//! leads into code at all. So such words count only where more of them lie in a row than chance would give.

use std::ops::Range;

use super::references::{AddressHolder, Held};
use super::{Program, RegionId};

/// How far apart the words of one table may be.
const STRIDE: u64 = 64;
/// How many rows may be expected to arise by chance in a file, for each reading.
const CHANCE_ROWS: f64 = 0.1;

/// The ways in which a number may give an address.
#[derive(Clone, Copy)]
pub enum Reading {
    Absolute,
    FromItself,
    /// From the nearest address before it that the program has.
    FromTable,
    FromImage,
    /// From the function whose address lies before it.
    FromFunction,
}

/// A word that leads to a return address.
#[derive(Clone, Copy)]
struct Hit {
    place: u64,
    target: u64,
    /// Whether the last word that led into code was a hit too.
    follows_hit: bool,
}

/// What one reading makes of some data.
#[derive(Default)]
struct Row {
    /// How many words lead into code.
    words: u64,
    hits: Vec<Hit>,
    follows_hit: bool,
}

#[derive(Default)]
pub struct StoredReturns([Row; 5]);

impl StoredReturns {
    /// Takes in the word at `place`, which leads into code.
    #[inline]
    pub fn note(&mut self, reading: Reading, place: u64, target: u64, is_return: bool) {
        let row = &mut self.0[reading as usize];
        row.words += 1;
        if is_return {
            row.hits.push(Hit { place, target, follows_hit: row.follows_hit });
        }
        row.follows_hit = is_return;
    }

    pub fn start_row(&mut self, reading: Reading) {
        self.0[reading as usize].follows_hit = false;
    }

    /// Adds what was found in later data.
    pub fn append(&mut self, later: Self) {
        for (row, later) in self.0.iter_mut().zip(later.0) {
            row.words += later.words;
            row.hits.extend(later.hits);
        }
    }
}

impl Program<'_> {
    /// The regions that hold a call whose return address is stored.
    pub(super) fn with_stored_returns(&self) -> Vec<RegionId> {
        let references = &self.references;
        let calls = references.returns.count() as f64;
        let odds = calls.max(1.0) * f64::from(self.isa.abi().instruction_align)
            / (self.code.span.end - self.code.span.start).max(1) as f64;
        let mut targets: Vec<_> =
            references.held.iter().filter(|held| self.holds_return(held)).map(|held| held.target).collect();
        for row in &references.stored_returns.0 {
            let needed = ((row.words.max(1) as f64 / CHANCE_ROWS).ln() / -odds.min(0.5).ln()).ceil().max(1.0) as usize;
            let hits: Vec<_> = row.hits.iter().filter(|hit| !self.tables.covers(hit.place)).collect();
            for table in hits.chunk_by(|one, next| next.place - one.place <= STRIDE) {
                let distinct =
                    |row: &[&Hit]| row.iter().map(|hit| hit.target).collect::<rustc_hash::FxHashSet<_>>().len();
                if table.chunk_by(|_, next| next.follows_hit).any(|row| row.len() >= needed && distinct(row) >= needed)
                {
                    targets.extend(table.iter().map(|hit| hit.target));
                }
            }
        }
        targets.into_iter().filter_map(|target| self.region_at(target - 1)).collect()
    }

    /// A label may follow a call too, but then it has others of its kind beside it that do not.
    fn holds_return(&self, held: &Held) -> bool {
        let references = &self.references;
        let Some(region) = self.region_at(held.target).filter(|_| references.returns.contains(held.target)) else {
            return false;
        };
        let function = self.owner(region);
        let is_label = |target: u64| {
            self.function_containing(target) == Some(function)
                && self.function(function).address != target
                && !references.returns.contains(target)
        };
        let labels_near =
            |places: Range<u64>| places.step_by(8).filter_map(|place| self.pointer_at(place)).any(is_label);
        match held.holder {
            _ if self.region(region).code.start == held.target => false,
            AddressHolder::Relocation(index) => {
                let place = self.relocations[index as usize].place;
                !labels_near(place.saturating_sub(STRIDE)..place + STRIDE)
            }
            AddressHolder::Instruction(at, _) => {
                let mut others = references.holders(&self.region(region).code).iter();
                self.function_containing(at) != Some(function) || !others.any(|other| is_label(other.target))
            }
            _ => false,
        }
    }
}
