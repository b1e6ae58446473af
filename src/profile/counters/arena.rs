//! The record that programs count into: a header, and a row of equal slots.
//!
//! A slot is one set of counters, and serves one thread at a time. Threads take slots in order, so those that have never
//! been used come last, and are a hole in the file.

use anyhow::{Context, Result};

use crate::profile::{Loss, total};

/// From the start of the record to its first slot.
pub const HEADER_SIZE: i64 = 4096;

// The offsets of the words that follow those of every record.
pub const SLOT_SIZE: i32 = 32;
pub const SLOTS: i32 = 40;
/// How many forked processes have counted here.
pub const FORKS: i32 = 48;

/// The offset in each slot of a word that is 0 until a thread takes the slot. Threads share the first, and never take it.
pub const LOCK: i32 = 0;
/// The offset of a word that tells the slot's holder. The first slot gets one of these once threads have had to share it.
pub const OWNER: i32 = 8;
pub const SHARED: i64 = 1;
pub const SHARED_ATOMICALLY: i64 = 2;
/// The offset of the number of indirect transfers that the slot's table has had no room for.
pub const LOST_PAIRS: i32 = 40;

fn word(bytes: &[u8], offset: i32) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset as usize..)?.first_chunk()?))
}

/// The slots that may hold counts.
pub(super) fn used_slots(record: &[u8]) -> Result<Vec<&[u8]>> {
    let size = word(record, SLOT_SIZE).filter(|&size| size >= HEADER_SIZE as u64);
    let (size, slots) = size.zip(record.get(HEADER_SIZE as usize..)).context("the counters are damaged")?;
    let mut slots = slots.chunks(size as usize);
    Ok(slots.next().into_iter().chain(slots.take_while(|slot| word(slot, LOCK) != Some(0))).collect())
}

pub(super) fn losses(record: &[u8]) -> Result<impl Iterator<Item = Loss>> {
    let slots = used_slots(record)?;
    let is_shared = slots.first().and_then(|shared| word(shared, OWNER)) == Some(SHARED as u64);
    let lost = total(slots.iter().filter_map(|slot| word(slot, LOST_PAIRS)));
    let shared = is_shared.then(|| Loss::SharedSlot { slots: slots.len() - 1 });
    Ok(shared.into_iter().chain((lost > 0).then_some(Loss::Targets(lost))))
}
