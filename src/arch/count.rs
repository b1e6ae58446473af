//! Writing the code that an instrumented program gains.
//!
//! Code names the *default counters*, which are private memory of the binary. Each thread adds its own *distance* to
//! those addresses. A distance starts as 0 or as that of the thread's creator, so counting is safe at any time.

mod script;

use std::ops::Range;

pub(crate) use script::system;
pub use script::{
    Cell, Comparison, Expression, Mark, Operator, RESULT, STACK_WORDS, Script, Statement, Syscall, VARIABLES, Variable,
};

use super::code::{Code, Target};
use super::inst::{Condition, Flags, Inst};
use crate::address::OldAddr;
use crate::elf::Elf;

pub trait Count {
    /// Whether there is a register for [`DistanceHome::Register`], and this executable shows no sign of using it.
    fn has_distance_register(&self, _elf: &Elf) -> bool {
        false
    }

    /// Appends code that changes the thread's own version of the 64-bit `word`, or of a counter behind it.
    fn count(&self, out: &mut Code, word: Target, change: CounterChange, spot: Spot, technique: Technique);

    /// Appends code that hands the target of the indirect call or jump to the routine that
    /// [`Count::recorder`] made. Returns the offset in `out` that identifies the site, if the target can be had.
    fn record(&self, out: &mut Code, site: IndirectSite, recorder: Target) -> Option<u32>;

    /// None where only routines make the checks.
    fn quick_checks(&self) -> Option<&dyn QuickChecks> {
        None
    }

    /// Appends the routine that counts pairs of site and target in a hash table.
    fn recorder(&self, out: &mut Code, table: &PairTable, technique: Technique);

    /// Appends a call of a routine, in a place where a function starts or has just returned.
    fn call_routine(&self, out: &mut Code, routine: Target, live: Flags);

    /// Appends a routine that goes on at the routine `otherwise` unless the byte at `guard` is set.
    fn check_guard(&self, out: &mut Code, guard: Target, otherwise: Target);

    /// Appends a routine that goes on at the routine `otherwise` unless the thread owns its counters.
    fn check_owner(&self, out: &mut Code, ownership: &Ownership, home: DistanceHome, otherwise: Target);

    /// Appends a routine that runs `script` and keeps all registers.
    fn routine(&self, out: &mut Code, script: &Script, home: DistanceHome, kind: RoutineKind);

    /// Appends an entry for the loader that calls a routine and goes on in old code.
    fn start_up(&self, out: &mut Code, routine: Target, then: OldAddr);

    /// The offsets from the thread pointer at which the GNU C library may keep the head of a thread's list of robust
    /// mutexes. In every version they lie within its record of the thread.
    fn robust_list_places(&self) -> Range<i64>;

    /// The code that a signal handler returns to.
    fn signal_return(&self) -> &'static [u8];

    /// The offset of the blocked signals in the context that a signal handler gets.
    fn signal_mask_offset(&self) -> i32;
}

/// Checks that are made on the spot, so that the usual case calls no routine. Each changes the flags, and returns the
/// condition under which it has failed. Those that name a thread's own words need [`DistanceHome::Register`].
pub trait QuickChecks {
    /// As [`Count::check_guard`].
    fn test_guard(&self, out: &mut Code, guard: Target) -> Condition;

    /// As [`Count::check_owner`], where a function starts.
    fn test_owner(&self, out: &mut Code, ownership: &Ownership) -> Condition;

    /// Whether the site goes to the `favourite`. Appends nothing if that cannot be tested.
    fn test_favourite(&self, out: &mut Code, site: IndirectSite, favourite: Target, pairs: Target)
    -> Option<Condition>;
}

/// An indirect call or jump, and the flags that are needed behind it.
#[derive(Clone, Copy)]
pub struct IndirectSite<'a> {
    pub inst: &'a Inst,
    pub bytes: &'a [u8],
    pub live: Flags,
    /// Where its [favourites](PairTable::FAVOURITE_COUNTS) start, if it has any.
    pub favourites: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Increment {
    Plain,
    /// Even threads that have to share their counters lose no counts, at several times the cost.
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterChange {
    AddOne,
    Store(u16),
    /// Adds one to a counter of the row that starts `offset` bytes behind the word. The word's lowest `bits` say which:
    /// no more, since anyone may write to the file.
    AddOneInRow {
        offset: u32,
        bits: u32,
    },
}

/// Where a thread keeps its distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DistanceHome {
    /// In a register that costs nothing to add. There is only one, so it is for the executable. The word at `features`
    /// holds the kernel's `AT_HWCAP2`. Increments are plain.
    Register { features: Target },
    /// In a table that starts a page. The number of the page with the thread pointer is the index, less its high bits.
    Table(Target),
}

impl DistanceHome {
    /// Few of its pages are ever touched. Two threads meet in it only if they lie a multiple of 8 GiB apart.
    pub const TABLE_SIZE: u32 = 32 << 20;
}

#[derive(Clone, Copy, Debug)]
pub struct Technique {
    pub increment: Increment,
    pub home: DistanceHome,
}

/// The place of a counter: where the program goes on, and the flags that it needs there.
#[derive(Clone, Copy)]
pub struct Spot<'a> {
    pub elf: &'a Elf<'a>,
    pub next: OldAddr,
    pub live: Flags,
    /// Whether a fault may lead to a landing pad of the function.
    pub has_handlers: bool,
}

/// A thread owns its counters if their `owner` is the sum of its thread pointer, `salt` and their `lock`. The kernel
/// changes the lock when its holder ends.
pub struct Ownership {
    pub salt: Target,
    pub owner: Target,
    pub lock: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoutineKind {
    /// For [`Count::call_routine`].
    Called,
    /// A signal handler. It ends by passing its arguments on to the handler in [`RESULT`], unless that is 0.
    Handler,
}

/// A lock-free hash table that counts where indirect transfers go.
///
/// An entry is a 64-bit key and a 64-bit count. The key's high half is the site and its low half the target, each
/// less the address of the default table; a target outside the binary is 0. A pair that finds no room adds to `lost`.
pub struct PairTable {
    pub address: Target,
    pub lost: Target,
    /// A power of two. [`PairTable::PROBES`] more entries follow, so that probing never wraps around.
    pub capacity: u32,
    /// The lowest address of the binary. The table lies above all code.
    pub image_start: OldAddr,
}

impl PairTable {
    pub const PROBES: u32 = 64;
    pub const ENTRY_SIZE: u32 = 16;
    /// A site's *favourites* are targets that it counts by itself: for each of these powers of two, the first in the binary
    /// to reach a multiple of it in the table. The second makes up for a first that was busy only at the start.
    ///
    /// Each has an entry of its own. Its key is the distance from the target up to the default table, or 0, and never
    /// changes again.
    pub const FAVOURITE_COUNTS: [u32; 2] = [1 << 11, 1 << 15];
}
