//! Follows a pointer from an argument through a function and its callees.
//!
//! The walk goes through the code in its order, and takes what a branch knows along to its target. Code that no branch
//! before it leads to inherits from its neighbour, and from the indirect jumps so far, as the case of a switch does.
//! That is rough, and serves only to gather evidence.

use std::collections::BTreeMap;

use super::imports::Callee;
use super::loaded::Loaded;
use super::regions::{CodeSymbol, RegionId};
use super::services::Service;
use crate::address::OldAddr;
use crate::arch::{BasePlus, Move};

/// How many calls deep a pointer is followed.
const DEPTH: usize = 2;
/// The routines that read bytes take their pointers among so many first arguments.
pub const READ_ARGUMENTS: usize = 3;

/// What becomes of a pointer.
#[derive(Default)]
pub struct PointerUses {
    /// The offsets from it that are read or written.
    pub accesses: Vec<std::ops::Range<i64>>,
    pub is_called: bool,
    /// Whether it is an argument of a call or jump whose target is unknown.
    pub is_passed_on: bool,
    pub is_tested_for_equality: bool,
}

/// For each register that holds the pointer: what has been added to it.
type HeldOffsets = [Option<i64>; 32];

fn merge(into: &mut HeldOffsets, other: HeldOffsets) {
    into.iter_mut().zip(other).for_each(|(own, other)| *own = own.or(other));
}

impl Loaded<'_> {
    /// Whether the callee is a routine of the C library that reads what its arguments point to. Where that library
    /// is linked in, it chooses those for memory and strings as indirect functions, which shows without symbols.
    pub(super) fn reads_bytes(&self, callee: Callee) -> bool {
        let is_reader = |name: &CodeSymbol| Service::of(name.text.as_bytes()) == Some(Service::ReadBytes);
        match callee {
            Callee::Import(import) => import.service == Some(Service::ReadBytes) || import.name.is_empty(),
            Callee::Known(target) => {
                self.code.starting_at(target).is_some_and(|id| self.names(id).iter().any(is_reader))
            }
            Callee::Unknown => false,
        }
    }

    pub(super) fn uses_of_argument(&self, function: RegionId, index: usize) -> PointerUses {
        let (mut uses, mut holders) = (PointerUses::default(), HeldOffsets::default());
        holders[usize::from(self.isa.abi().arguments[index])] = Some(0);
        self.follow(function, holders, DEPTH, &mut uses);
        uses
    }

    fn follow(&self, function: RegionId, mut holders: HeldOffsets, depth: usize, uses: &mut PointerUses) {
        /// Functions that matter here are small, or decide early.
        const LONGEST: u64 = 4096;
        /// Keeps the walk from growing with the number of calls.
        const MOST_CALLEES: usize = 8;
        let code = &self.region(function).code;
        let (mut spills, mut ahead) = (Vec::<(BasePlus, i64)>::new(), BTreeMap::<OldAddr, HeldOffsets>::new());
        let (mut callees, mut has_left) = (Vec::new(), false);
        let (mut in_cases, mut last_indirect) = (HeldOffsets::default(), None);
        for (address, step) in self.isa.moves(self.bytes(code.start..code.end.min(code.start + LONGEST)), code.start) {
            // A branch may go to an instruction that does nothing with pointers.
            while let Some(branch) = ahead.first_entry().filter(|branch| *branch.key() <= address) {
                if std::mem::take(&mut has_left) {
                    holders = HeldOffsets::default();
                }
                merge(&mut holders, branch.remove());
            }
            if std::mem::replace(&mut has_left, step == Move::Leave) {
                merge(&mut holders, in_cases);
            }
            if matches!(step, Move::Enter(_)) {
                last_indirect = Some(address);
            }
            let held = |register: u8| holders[usize::from(register)];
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
                    uses.accesses.extend(start.map(|start| start..start.saturating_add(size.into())));
                }
                Move::Overwrite(set) => (0..32).filter(|bit| set >> bit & 1 == 1).for_each(|bit| holders[bit] = None),
                Move::TestEquality(register) => uses.is_tested_for_equality |= held(register) == Some(0),
                Move::Enter(register) if register.and_then(held) == Some(0) => uses.is_called = true,
                Move::Leave if last_indirect == Some(address) => merge(&mut in_cases, holders),
                Move::Leave => {}
                Move::Transfer(target) if code.contains(&target) && target <= address => {}
                Move::Transfer(target) if code.contains(&target) => merge(ahead.entry(target).or_default(), holders),
                Move::Enter(_) | Move::Transfer(_) => {
                    let (arguments, mut passed) = (self.isa.abi().arguments, HeldOffsets::default());
                    arguments.iter().for_each(|&register| passed[usize::from(register)] = held(register));
                    if passed == HeldOffsets::default() {
                        continue;
                    }
                    let callee = self.callee_from(address);
                    uses.is_passed_on |= matches!(callee, Callee::Unknown) && passed.contains(&Some(0));
                    if self.reads_bytes(callee) {
                        let read = arguments[..READ_ARGUMENTS].iter().filter_map(|&register| held(register));
                        uses.accesses.extend(read.map(|start| start..start.saturating_add(1)));
                    }
                    let callee = self.own_code_of(callee).filter(|_| depth > 0 && callees.len() < MOST_CALLEES);
                    callees.extend(callee.map(|callee| (callee, passed)).filter(|new| !callees.contains(new)));
                }
            }
        }
        callees.into_iter().for_each(|(callee, passed)| self.follow(callee, passed, depth - 1, uses));
    }
}
