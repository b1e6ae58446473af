//! Finds the return addresses that data holds, as the frame tables of garbage collectors do.
//!
//! A relocation is proof. Any other number may lead to a return address by chance, as about one in fifty does that
//! leads into code at all. So such words count only where more of them lie in a row than chance would give.

use std::ops::Range;

use super::data::Hit;
use super::load::Program;
use super::references::{AddressHolder, HeldAddress};
use super::regions::RegionId;
use crate::address::{AddrRange, OldAddr};

/// How far apart the words of one table may be.
const STRIDE: u64 = 64;
/// How many rows may be expected to arise by chance in a file, for each base.
const CHANCE_ROWS: f64 = 0.1;

impl Program<'_> {
    /// The regions that hold a call whose return address is stored.
    pub(super) fn with_stored_returns(&self) -> Vec<RegionId> {
        let references = &self.references;
        let calls = references.returns.count() as f64;
        let odds = calls.max(1.0) * f64::from(self.isa.abi().instruction_align) / self.code.span.size().max(1) as f64;
        let mut targets: Vec<_> =
            references.held.iter().filter(|held| self.holds_return(held)).map(|held| held.target).collect();
        for row in &self.stored_returns.0 {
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
    fn holds_return(&self, held: &HeldAddress) -> bool {
        let references = &self.references;
        let Some(region) = self.region_at(held.target).filter(|_| references.returns.contains(held.target)) else {
            return false;
        };
        let function = self.owner(region);
        let is_label = |target: OldAddr| {
            self.function_containing(target) == Some(function)
                && self.function(function).address != target
                && !references.returns.contains(target)
        };
        let labels_near =
            |places: Range<OldAddr>| places.every(8).filter_map(|place| self.pointer_at(place)).any(is_label);
        match held.holder {
            _ if self.region(region).code.start == held.target => false,
            AddressHolder::Relocation(index) | AddressHolder::Packed(index) => {
                let place = self.relocations[index as usize].place;
                !labels_near(place.saturating_sub(STRIDE)..place + STRIDE)
            }
            AddressHolder::Instruction(at, _) => {
                let mut others = references.held.within(&self.region(region).code).iter();
                self.function_containing(at) != Some(function) || !others.any(|other| is_label(other.target))
            }
            _ => false,
        }
    }
}
