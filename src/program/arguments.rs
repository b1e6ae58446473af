//! Follows a pointer from an argument through a function and its callees.
//!
//! The walk goes through the code in its order, and takes what a branch knows along to its target. That is rough,
//! and serves only to gather evidence.

use rustc_hash::FxHashMap;

use super::{Program, RegionId};
use crate::arch::moves::{Move, Place, Register};

/// How many calls deep a pointer is followed.
const DEPTH: usize = 2;

/// What becomes of a pointer.
#[derive(Default)]
pub struct Fate {
    /// The offsets from it that are read or written.
    pub accesses: Vec<std::ops::Range<i64>>,
    pub is_called: bool,
    pub is_tested_for_equality: bool,
}

/// For each register that holds the pointer: what has been added to it.
type Holders = [Option<i64>; 32];

impl Program<'_> {
    pub(super) fn fate_of_argument(&self, function: RegionId, index: usize) -> Fate {
        let (mut fate, mut holders) = (Fate::default(), Holders::default());
        holders[usize::from(self.isa.abi().convention.arguments[index])] = Some(0);
        self.follow(function, holders, DEPTH, &mut fate);
        fate
    }

    fn follow(&self, function: RegionId, mut holders: Holders, depth: usize, fate: &mut Fate) {
        /// Functions that matter here are small, or decide early.
        const LONGEST: u64 = 4096;
        let code = &self.region(function).code;
        let (mut spills, mut ahead) = (Vec::<(Place, i64)>::new(), FxHashMap::<u64, Holders>::default());
        let mut callees = Vec::new();
        for (address, step) in self.isa.moves(self.bytes(code.start..code.end.min(code.start + LONGEST)), code.start) {
            for (own, other) in holders.iter_mut().zip(ahead.remove(&address).into_iter().flatten()) {
                *own = own.or(other);
            }
            let held = |register: Register| holders[usize::from(register)];
            match step {
                Move::Form(to, from) => {
                    holders[usize::from(to)] = held(from.base).map(|added| added.wrapping_add(from.offset))
                }
                Move::Spill(from, slot) => spills.extend(held(from).map(|added| (slot, added))),
                Move::Reload(to, slot) => {
                    holders[usize::from(to)] = spills.iter().rfind(|spill| spill.0 == slot).map(|spill| spill.1)
                }
                Move::Access(place, size) => {
                    let start = held(place.base).map(|added| added.wrapping_add(place.offset));
                    fate.accesses.extend(start.map(|start| start..start.saturating_add(size.into())));
                }
                Move::Overwrite(set) => (0..32).filter(|bit| set >> bit & 1 == 1).for_each(|bit| holders[bit] = None),
                Move::TestEquality(register) => fate.is_tested_for_equality |= held(register) == Some(0),
                Move::Enter(register) => fate.is_called |= held(register) == Some(0),
                Move::Transfer(target) if code.contains(&target) => _ = ahead.entry(target).or_insert(holders),
                Move::Transfer(target) => {
                    let mut passed = Holders::default();
                    self.isa
                        .abi()
                        .convention
                        .arguments
                        .iter()
                        .for_each(|&register| passed[usize::from(register)] = held(register));
                    if self.reads_bytes(self.callee_at(target)) {
                        fate.accesses.extend(passed.into_iter().flatten().map(|start| start..start.saturating_add(1)));
                    }
                    let callee = self.code.starting_at(target).filter(|_| depth > 0 && passed != Holders::default());
                    callees.extend(callee.map(|callee| (callee, passed)).filter(|new| !callees.contains(new)));
                }
            }
        }
        /// Keeps the walk from growing with the number of calls.
        const MOST_CALLEES: usize = 8;
        callees
            .into_iter()
            .take(MOST_CALLEES)
            .for_each(|(callee, passed)| self.follow(callee, passed, depth - 1, fate));
    }
}
