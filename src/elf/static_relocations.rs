//! The relocations that a linker has applied, and has kept for `--emit-relocs`.
//!
//! An assembler cannot know an address, or a distance between sections, so each has such a relocation. Bytes without one
//! are a plain number, whatever they look like.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf as abi;
use rayon::prelude::*;

use super::file::Elf;
use super::headers::Section;
use super::relocations::entries;
use crate::address::{OldAddr, RangeMap};

#[derive(Default)]
pub struct StaticRelocations {
    /// The sections whose relocations are there. A tool may have removed those of others.
    sections: RangeMap<Range<OldAddr>>,
    places: RangeMap<OldAddr>,
}

impl StaticRelocations {
    /// Those of data, and of code if it loads at a fixed address: no other code holds an address as a number.
    pub fn read(elf: &Elf) -> Self {
        let is_wanted = |section: &&Section| {
            section.is_loaded()
                && !section.data.is_empty()
                && !(section.is_code() && elf.is_position_independent())
                && section.name != ".eh_frame"
        };
        let (mut sections, mut places) = (Vec::new(), Vec::new());
        for table in elf.sections.iter().filter(|table| table.kind == abi::SHT_RELA && !table.is_loaded()) {
            let Some(section) = elf.sections.get(table.info as usize).filter(is_wanted) else { continue };
            let own = entries::<abi::Rela64<LE>>(table).iter().map(|raw| OldAddr::new(raw.r_offset.get(LE)));
            // Otherwise a tool has moved the section since.
            if own.clone().all(|place| section.addresses().contains(&place)) {
                sections.push(section.addresses());
                places.extend(own);
            }
        }
        places.par_sort_unstable();
        Self { sections: RangeMap::new(sections), places: RangeMap::new(places) }
    }

    /// Whether the linker has filled in the field at `place`.
    pub fn has_start(&self, place: OldAddr) -> bool {
        self.places.has_start(place)
    }

    /// Whether the section at `address` has its relocations.
    #[inline]
    pub fn covers(&self, address: OldAddr) -> bool {
        !self.sections.is_empty() && self.sections.at(address).is_some()
    }

    /// Whether the linker has surely put no address or distance into these bytes.
    #[inline]
    pub fn rule_out(&self, bytes: Range<OldAddr>) -> bool {
        self.covers(bytes.start) && self.places.within(&bytes).is_empty()
    }

    /// The places among these addresses that it has filled in.
    pub fn within(&self, addresses: &Range<OldAddr>) -> &[OldAddr] {
        self.places.within(addresses)
    }
}
