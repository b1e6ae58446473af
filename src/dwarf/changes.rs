//! What rewriting one unit does to the sections. Units are rewritten side by side, so an offset that depends on
//! other units is left as a link, to be filled in once all sizes are known.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::lines::Place;
use super::splice::Splice;
use super::unit::{Id, PerSection};

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// What was at this offset.
    Old(Id, u64),
    /// The copy of the entry at this offset of `.debug_info`, or the entry itself if it has none.
    Copy(u64),
    /// This offset into what the unit adds to a section. It wraps if a table's base has been taken off.
    Added(Id, u64),
    /// Like `Added` in `.debug_addr`, as an index in LEB128.
    AddressIndex(u64),
    /// The id that joins the two halves of a split unit.
    SplitId,
}

#[derive(Clone, Copy, Debug)]
pub enum Site {
    Old(Id, usize),
    Added(Id, usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub site: Site,
    pub width: u8,
    pub target: Target,
}

#[derive(Default)]
pub struct Changes {
    /// For the end of each section. New entries go to `insertion` instead.
    pub added: PerSection<Vec<u8>>,
    /// The offset of the byte that closes the root's children.
    pub insertion: usize,
    pub patches: Vec<(Id, usize, Vec<u8>)>,
    /// Applied after the patches.
    pub links: Vec<Link>,
    /// The offsets of entries, each with that of its copy among the new ones; in order.
    pub copied: Vec<(usize, usize)>,
    /// Inlined calls by old address, each with where among the new entries its file, line and column go.
    pub calls: Vec<(u64, usize)>,
    /// In a split unit: the offsets among the added range lists that get the next indices.
    pub indexed_ranges: Vec<u64>,
    /// For [`Target::SplitId`].
    pub split_id: u64,
}

impl Changes {
    pub fn link(&mut self, site: Site, width: u8, target: Target) {
        self.links.push(Link { site, width, target });
    }

    pub fn place_calls(&mut self, places: &FxHashMap<u64, Place>) {
        for (call, at) in std::mem::take(&mut self.calls) {
            let Place { file, line, column, .. } = places.get(&call).copied().unwrap_or_default();
            self.added[Id::Info][at..at + 12]
                .copy_from_slice([file, line, column].map(u32::to_le_bytes).as_flattened());
        }
    }

    pub fn copy_of(&self, entry: usize) -> Option<usize> {
        self.copied.binary_search_by_key(&entry, |pair| pair.0).ok().map(|index| self.copied[index].1)
    }

    /// Patches `splices` and fills in the links. `starts` says where this unit's additions land, and `locate`
    /// gives the new offset for an old one, or that of an entry's copy.
    pub fn apply(
        &mut self,
        splices: &mut PerSection<Splice>,
        starts: &PerSection<u64>,
        locate: impl Fn(Id, u64, bool) -> u64,
    ) -> Result<()> {
        for (id, at, bytes) in std::mem::take(&mut self.patches) {
            splices[id].patch(at, &bytes);
        }
        for Link { site, width, target } in std::mem::take(&mut self.links) {
            let value = match target {
                Target::Old(id, offset) => locate(id, offset, false),
                Target::Copy(offset) => locate(Id::Info, offset, true),
                Target::Added(id, offset) => starts[id].wrapping_add(offset),
                Target::AddressIndex(offset) => padded_uleb(starts[Id::Addr].wrapping_add(offset) / 8, width)?,
                Target::SplitId => self.split_id,
            };
            ensure!(width == 8 || value >> (8 * width) == 0, "a section outgrows its 32-bit offsets");
            let bytes = &value.to_le_bytes()[..width.into()];
            match site {
                Site::Old(id, at) => splices[id].patch(at, bytes),
                Site::Added(id, at) => self.added[id][at..][..bytes.len()].copy_from_slice(bytes),
            }
        }
        Ok(())
    }
}

/// The bytes of `value` in LEB128 of exactly this width, which is at most 8, as a little-endian number.
fn padded_uleb(value: u64, width: u8) -> Result<u64> {
    ensure!(value >> (7 * width) == 0, "there are too many addresses");
    let byte = |index: u8| (value >> (7 * index) & 0x7f | u64::from(index + 1 < width) << 7) << (8 * index);
    Ok((0..width).map(byte).sum())
}
