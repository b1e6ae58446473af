//! Finds the return addresses that data holds, as the frame tables of garbage collectors do.
//!
//! A relocation is proof, be it the loader's or the linker's. Any other number may lead to a return address by chance,
//! as about one in fifty does that leads into code at all. So such words count only where more of them lie in a row
//! than chance would give.

use rustc_hash::{FxHashMap, FxHashSet};

use super::data::Hit;
use super::load::Program;
use super::references::{AddressHolder, HeldAddress};
use super::regions::RegionId;
use crate::address::{AddrRange, OldAddr};
use crate::arch::TableKind;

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
        let mut has_labels = FxHashMap::default();
        let held = references.held.iter().filter(|held| self.holds_return(held, &mut has_labels));
        let mut targets: Vec<_> = held.map(|held| held.target).collect();
        for row in &self.stored_returns.0 {
            let needed = ((row.words.max(1) as f64 / CHANCE_ROWS).ln() / -odds.min(0.5).ln()).ceil().max(1.0) as usize;
            let hits: Vec<_> = row.hits.iter().filter(|hit| !self.tables.covers(hit.place)).collect();
            for table in hits.chunk_by(|one, next| next.place - one.place <= STRIDE) {
                let distinct = |row: &[&Hit]| row.iter().map(|hit| hit.target).collect::<FxHashSet<_>>().len();
                if table.chunk_by(|_, next| next.follows_hit).any(|row| row.len() >= needed && distinct(row) >= needed)
                {
                    targets.extend(table.iter().map(|hit| hit.target));
                }
            }
        }
        targets.into_iter().filter_map(|target| self.region_at(target - 1)).collect()
    }

    /// A label may follow a call too, but then it has others of its kind beside it that do not. `has_labels`
    /// remembers the regions that have such.
    fn holds_return(&self, held: &HeldAddress, has_labels: &mut FxHashMap<RegionId, bool>) -> bool {
        let references = &self.references;
        let Some(region) = references.returns.contains(held.target).then(|| self.region_at(held.target)).flatten()
        else {
            return false;
        };
        let function = self.owner(region);
        let is_label = |target: OldAddr| {
            self.function_containing(target) == Some(function)
                && self.function(function).address != target
                && !references.returns.contains(target)
        };
        let is_alone = |place: OldAddr| {
            let near = (place.saturating_sub(STRIDE)..place + STRIDE).every(8);
            !near.filter_map(|place| self.pointer_at(place)).any(is_label)
        };
        match held.holder {
            _ if self.region(region).code.start == held.target => false,
            AddressHolder::Relocation(index) | AddressHolder::Packed(index) => {
                is_alone(self.relocations[index as usize].place)
            }
            AddressHolder::Word(place) if self.static_relocations.has_start(place) => is_alone(place),
            AddressHolder::Instruction(at, _) => {
                let find = || {
                    let others = references.held.within(&self.region(region).code).iter().map(|other| other.target);
                    others.chain(self.listed_labels(region)).any(is_label)
                };
                self.function_containing(at) != Some(function) || !*has_labels.entry(region).or_insert_with(find)
            }
            _ => false,
        }
    }

    /// The entries of the region's tables of addresses. Where a switch can have such a table, those that an instruction
    /// indexes are left out.
    fn listed_labels(&self, region: RegionId) -> impl Iterator<Item = OldAddr> {
        let constants = self.scan(&self.region(region).code).constants.into_iter();
        let indexed: FxHashSet<_> = constants.filter(|found| found.is_dereferenced).map(|found| found.value).collect();
        let tables = self.tables.used_by(region).filter(|table| table.kind == TableKind::Absolute);
        tables.filter(move |table| !indexed.contains(&table.address)).flat_map(|table| table.targets.iter().copied())
    }
}
