//! What rewriting one unit does to the sections. Units are rewritten side by side, so a field that depends on
//! other units is deferred, and filled in once all sizes are known.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::line_program::SourcePlace;
use super::sections::{PerSection, Sect};
use super::splice::{OffsetShifts, Splicer};
use crate::address::{OldAddr, RangeMap};

/// What a deferred field is to hold.
#[derive(Clone, Copy)]
pub enum Referent {
    /// The line table that was at this offset.
    Lines(usize),
    /// The entry that was at this offset of `.debug_info`.
    Entry(usize),
    /// The copy of that entry, or the entry itself if it has none.
    Copy(usize),
    /// Like `Copy`, with both offsets counted from the start of the unit.
    CopyInUnit(usize),
    /// This offset into what the unit adds to a section. It wraps if a table's base has been taken off.
    Added(Sect, usize),
    /// Like `Added` in `.debug_addr`, as an index in LEB128.
    AddressIndex(usize),
    /// The id that joins the two halves of a split unit.
    DwoId,
}

/// Where a field is: in a section, or in what the unit adds to it.
#[derive(Clone, Copy)]
pub enum FieldSite {
    Old(Sect, usize),
    Added(Sect, usize),
}

pub struct DeferredField {
    pub site: FieldSite,
    pub width: usize,
    pub referent: Referent,
}

/// Where the old entries of all units end up.
#[derive(Default)]
pub struct NewOffsets {
    pub entries: OffsetShifts,
    /// The old offsets of entries, each with the new one of its copy.
    pub copies: RangeMap<(usize, usize)>,
}

#[derive(Default)]
pub struct UnitChanges {
    /// For the end of each section. New entries go to `insertion` instead.
    pub added: PerSection<Vec<u8>>,
    /// The offset of the byte that closes the root's children, or of the end of a root that has none.
    pub insertion: usize,
    pub patches: Vec<(Sect, usize, Vec<u8>)>,
    /// Filled in after the patches.
    pub deferred: Vec<DeferredField>,
    /// The offsets of entries, each with that of its copy among the new ones.
    pub copied: Vec<(usize, usize)>,
    /// Inlined calls, each with where among the new entries its file, line and column go.
    pub calls: Vec<(OldAddr, usize)>,
    /// In a split unit: the offsets among the added range lists that get the next indices.
    pub indexed_ranges: Vec<usize>,
    /// For [`Referent::DwoId`].
    pub dwo_id: u64,
}

impl UnitChanges {
    pub fn defer(&mut self, site: FieldSite, width: usize, referent: Referent) {
        self.deferred.push(DeferredField { site, width, referent });
    }

    pub fn place_calls(&mut self, places: &FxHashMap<OldAddr, SourcePlace>) {
        for (call, at) in std::mem::take(&mut self.calls) {
            let SourcePlace { file, line, column, .. } = places.get(&call).copied().unwrap_or_default();
            let fields = [file, line, column].map(u32::to_le_bytes);
            self.added[Sect::Info][at..at + 12].copy_from_slice(fields.as_flattened());
        }
    }

    /// Fills in the references to copies within the unit, which starts at `start`. They depend on no other unit.
    pub fn resolve_within_unit(&mut self, start: usize) {
        let copied = RangeMap::new(std::mem::take(&mut self.copied));
        self.deferred.retain(|field| {
            let Referent::CopyInUnit(entry) = field.referent else { return true };
            if let Some((_, copy)) = copied.starting_at(start.wrapping_add(entry)).last() {
                let bytes = ((self.insertion - start + copy) as u32).to_le_bytes();
                match field.site {
                    FieldSite::Old(id, at) => self.patches.push((id, at, bytes.to_vec())),
                    FieldSite::Added(id, at) => self.added[id][at..at + 4].copy_from_slice(&bytes),
                }
            }
            false
        });
        self.deferred.shrink_to_fit();
        self.copied = copied.into_vec();
    }

    /// Patches `splices` and fills in the deferred fields. `starts` says where this unit's additions land.
    pub fn apply(
        &mut self,
        splices: &mut PerSection<Splicer>,
        starts: &PerSection<usize>,
        new: &NewOffsets,
    ) -> Result<()> {
        for (id, at, bytes) in std::mem::take(&mut self.patches) {
            splices[id].patch(at, &bytes);
        }
        for DeferredField { site, width, referent } in std::mem::take(&mut self.deferred) {
            let value = match referent {
                Referent::Lines(offset) => splices[Sect::Line].shifts.apply(offset),
                Referent::Copy(offset) if let [.., (_, copy)] = new.copies.starting_at(offset) => *copy,
                Referent::Entry(offset) | Referent::Copy(offset) => new.entries.apply(offset),
                Referent::CopyInUnit(offset) => offset,
                Referent::Added(id, offset) => starts[id].wrapping_add(offset),
                Referent::AddressIndex(offset) => padded_uleb(starts[Sect::Addr].wrapping_add(offset) / 8, width)?,
                Referent::DwoId => self.dwo_id as usize,
            } as u64;
            ensure!(width == 8 || value >> (8 * width) == 0, "a section outgrows its 32-bit offsets");
            let bytes = &value.to_le_bytes()[..width];
            match site {
                FieldSite::Old(id, at) => splices[id].patch(at, bytes),
                FieldSite::Added(id, at) => self.added[id][at..][..bytes.len()].copy_from_slice(bytes),
            }
        }
        Ok(())
    }
}

/// The bytes of `value` in LEB128 of exactly this width, as a little-endian number.
fn padded_uleb(value: usize, width: usize) -> Result<usize> {
    ensure!(value >> (7 * width) == 0, "there are too many addresses");
    let byte = |index: usize| (value >> (7 * index) & 0x7f | usize::from(index + 1 < width) << 7) << (8 * index);
    Ok((0..width).map(byte).sum())
}
