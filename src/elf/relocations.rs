//! The relocations that are applied at load time.

use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::RelrIterator;

use super::file::Elf;
use super::headers::{Header, Section};
use super::packed::{self, Unpacked};
use crate::address::{OldAddr, RangeMap, located};

/// An instruction set's numbers for the relocations that use no symbol.
#[derive(Clone, Copy)]
pub struct RelocationTypes {
    pub relative: u32,
    pub indirect: u32,
}

/// What the loader puts at the place of a relocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationKind {
    /// This address, wherever the file is loaded.
    Relative(OldAddr),
    /// What the resolver at this address returns.
    Indirect(OldAddr),
    /// Something that depends on the entry of `.dynsym` with this index.
    Symbolic { symbol: u32, addend: i64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub place: OldAddr,
    pub kind: RelocationKind,
    /// Where the addend is stored: in the relocation table or, for `SHT_RELR`, at the place itself. Android's packed
    /// relocations have it in no word, so that it cannot be changed.
    pub addend_place: Option<OldAddr>,
}
located!(Relocation, OldAddr, |relocation| at relocation.place);

impl Relocation {
    /// The address that the place receives, if the file alone decides it.
    pub fn pointer(&self) -> Option<OldAddr> {
        if let RelocationKind::Relative(address) = self.kind { Some(address) } else { None }
    }

    /// The address that the addend names: a pointer, or a resolver.
    pub fn target(&self) -> Option<OldAddr> {
        if let RelocationKind::Indirect(address) = self.kind { Some(address) } else { self.pointer() }
    }

    pub fn symbol(&self) -> Option<usize> {
        if let RelocationKind::Symbolic { symbol, .. } = self.kind { Some(symbol as usize) } else { None }
    }
}

impl Elf<'_> {
    /// All load-time relocations.
    pub(crate) fn relocations(&self, types: RelocationTypes) -> RangeMap<Relocation> {
        let relocation = |Unpacked { place, info, addend }, addend_place| {
            let kind = match info as u32 {
                kind if kind == types.relative => RelocationKind::Relative(OldAddr::new(addend as u64)),
                kind if kind == types.indirect => RelocationKind::Indirect(OldAddr::new(addend as u64)),
                _ => RelocationKind::Symbolic { symbol: (info >> 32) as u32, addend },
            };
            Relocation { place: OldAddr::new(place), kind, addend_place }
        };
        let mut found = Vec::new();
        for section in self.sections.iter().filter(|section| section.is_loaded()) {
            match section.kind {
                abi::SHT_RELA => {
                    let addends = (section.address + 16).steps(24);
                    found.extend(entries::<abi::Rela64<LE>>(section).iter().zip(addends).map(|(raw, addend_place)| {
                        let (place, info, addend) = (raw.r_offset.get(LE), raw.r_info.get(LE), raw.r_addend.get(LE));
                        relocation(Unpacked { place, info, addend }, Some(addend_place))
                    }));
                }
                abi::SHT_RELR | abi::SHT_ANDROID_RELR => {
                    let places = RelrIterator::<Header>::new(LE, entries(section)).map(OldAddr::new);
                    found.extend(places.filter_map(|place| {
                        let kind = RelocationKind::Relative(self.address_at(place)?);
                        Some(Relocation { place, kind, addend_place: Some(place) })
                    }));
                }
                abi::SHT_ANDROID_RELA => {
                    found.extend(self.unpack(section).into_iter().flatten().map(|unpacked| relocation(unpacked, None)));
                }
                _ => {}
            }
        }
        RangeMap::new(found)
    }

    /// No file has more relocations than words.
    fn unpack(&self, section: &Section) -> Option<Vec<Unpacked>> {
        packed::unpack(section.data, self.data.len() as u64 / 8)
    }

    /// Whether a loaded section holds relocations in a form that [`Elf::relocations`] does not read.
    pub(crate) fn has_unknown_relocations(&self) -> bool {
        self.sections.iter().filter(|section| section.is_loaded() && section.size > 0).any(|section| {
            match section.kind {
                abi::SHT_ANDROID_RELA => self.unpack(section).is_none(),
                kind => matches!(kind, abi::SHT_REL | abi::SHT_CREL | abi::SHT_ANDROID_REL),
            }
        })
    }
}

pub(super) fn entries<'a, T: object::Pod>(section: &Section<'a>) -> &'a [T] {
    object::slice_from_bytes(section.data, section.data.len() / size_of::<T>()).map_or(&[], |found| found.0)
}
