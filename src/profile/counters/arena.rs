//! The record that programs count into: a header, and a row of equal slots.
//!
//! A slot is one set of counters, and serves one thread at a time. Threads take slots in order, so those that have never
//! been used come last, and are a hole in the file.

use anyhow::{Context, Result};

/// From the start of the record to its first slot.
pub const HEADER_SIZE: i64 = 4096;

// The offsets of the words that follow those of every record.
pub const SLOT_SIZE: i32 = 32;
pub const SLOTS: i32 = 40;
/// How many forked processes have counted here.
pub const FORKS: i32 = 48;

/// The offset in each slot of a word that is 0 until a thread takes the slot. Threads share the first, and never take it.
pub const LOCK: i32 = 0;

/// The slots that may hold counts.
pub(super) fn used_slots(record: &[u8]) -> Result<Vec<&[u8]>> {
    let word = |bytes: &[u8], offset: i32| Some(u64::from_le_bytes(*bytes.get(offset as usize..)?.first_chunk()?));
    let size = word(record, SLOT_SIZE).filter(|&size| size >= HEADER_SIZE as u64);
    let (size, slots) = size.zip(record.get(HEADER_SIZE as usize..)).context("the counters are damaged")?;
    let mut slots = slots.chunks(size as usize);
    Ok(slots.next().into_iter().chain(slots.take_while(|slot| word(slot, LOCK) != Some(0))).collect())
}
