//! The private memory of the routines, and the words by which a slot is held.

use crate::arch::Target;
use crate::arch::count::{Cell, DistanceHome, Ownership};
use crate::profile::counters::arena;

const fn global(offset: u32) -> Cell {
    Cell::At(Target::Globals(offset))
}

/// The kernel zeroes so many bytes from [`SALT`] on in a forked child. It suits every page size.
pub const WIPED: u32 = 1 << 16;
const SALT_AT: Target = Target::Globals(0);
/// Tells the process from all others that use the arena.
pub const SALT: Cell = Cell::At(SALT_AT);
/// Nonzero while there is nothing to do after a call.
pub const SETTLED_AT: Target = Target::Globals(8);
pub const SETTLED: Cell = Cell::At(SETTLED_AT);

/// Nonzero once a thread has begun to attach.
pub const STARTED: Cell = global(WIPED);
/// The address of the mapped arena, or 0.
pub const ARENA: Cell = global(WIPED + 8);
pub const ARENA_END: Cell = global(WIPED + 16);
/// A byte of the profile, which is locked for as long as the process that attached or a fork of it has the mapping.
pub const FAMILY: Cell = global(WIPED + 24);
pub const FEATURES_AT: Target = Target::Globals(WIPED + 32);
/// The profile's name.
pub const PATH: Cell = global(WIPED + 40);
pub const FILE_LIMIT: Cell = global(WIPED + 48);
pub const MEMORY_LIMIT: Cell = global(WIPED + 56);
/// The first handler of SIGBUS while it is making way for the program's call, or 0.
pub const HANDLER_ASIDE: Cell = global(WIPED + 64);
/// Nonzero if the C library is known to be GNU's. Others have less memory around the thread pointer.
pub const HAS_ROBUST_LISTS: Cell = global(WIPED + 72);
/// The address of the word that says whether [masks](super::masks) are lifted, or 0 if there is no handler.
pub const LIFTING: Cell = global(WIPED + 80);
/// The offset in the profile of the last arena that was passed over as too crowded, and its slots. Those start as 0.
pub const CROWDED_OFFSET: Cell = global(WIPED + 88);
pub const CROWDED_SLOTS: Cell = global(WIPED + 96);
/// In the middle of a page of zeros.
pub const FIRST_THREAD_BLOCK: Target = Target::Globals(WIPED + 0x1800);

/// For reading files of `/proc`. The byte before it is free too.
pub const BUFFER: Cell = global(WIPED + 0x3000);
pub const BUFFER_SIZE: i64 = 0x4000;

pub const DISTANCES: Target = Target::Globals(2 * WIPED);

/// The offset of the default counters, which have the form of a slot.
pub fn default_slot(home: DistanceHome) -> u32 {
    2 * WIPED + if matches!(home, DistanceHome::Table(_)) { DistanceHome::TABLE_SIZE } else { 0 }
}

// The offsets in a slot, behind its lock and its owner. The lock and the links lie as in a mutex of the GNU C library.
/// The owner's [`FAMILY`].
pub const KIN: i32 = 16;
pub const PREVIOUS: i32 = 24;
pub const NEXT: i32 = 32;

/// The lock of a slot that has been given up. The kernel sets this bit in a robust lock when its holder ends.
pub const FREE: i64 = 1 << 30;

pub fn ownership(home: DistanceHome) -> Ownership {
    let word = |offset: i32| Target::Globals(default_slot(home) + offset as u32);
    Ownership { salt: SALT_AT, owner: word(arena::OWNER), lock: word(arena::LOCK) }
}
