//! Addresses and offsets as types, and what looks things up and reads them by those.

mod cursor;
mod position;
mod range_map;

pub use cursor::{Bytes, Cursor, bytes, push_sleb, push_uleb};
pub use position::{Addr, AddrRange, FileOffset, New, NewAddr, Old, OldAddr, RunningAddr, Space};
pub(crate) use range_map::located;
pub use range_map::{Located, RangeMap};
