//! The relocations that are applied at load time.

use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::RelrIterator;

use super::{Elf, Header, Section};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationKind {
    /// The place receives `addend` plus the load address.
    Relative,
    /// The place receives what the resolver at `addend` returns.
    Indirect,
    /// The place depends on the entry of `.dynsym` with this index.
    Symbolic(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub place: u64,
    pub kind: RelocationKind,
    pub addend: u64,
    /// Where the addend is stored: in the relocation table or, for packed relocations, at the place itself.
    pub addend_place: u64,
}

impl<'a> Elf<'a> {
    /// All load-time relocations, by place. `classify` gives the kind of a relocation type that uses no symbol.
    pub fn relocations(&self, classify: impl Fn(u32) -> Option<RelocationKind>) -> Vec<Relocation> {
        let mut found = Vec::new();
        for section in self.sections.iter().filter(|section| section.is_loaded()) {
            if section.kind == abi::SHT_RELA {
                found.extend(entries::<abi::Rela64<LE>>(section).iter().zip(0..).map(|(raw, index)| {
                    let info = raw.r_info.get(LE);
                    Relocation {
                        place: raw.r_offset.get(LE),
                        kind: classify(info as u32).unwrap_or(RelocationKind::Symbolic((info >> 32) as u32)),
                        addend: raw.r_addend.get(LE) as u64,
                        addend_place: section.address + index * 24 + 16,
                    }
                }));
            } else if section.kind == abi::SHT_RELR {
                found.extend(RelrIterator::<Header>::new(LE, entries(section)).filter_map(|place| {
                    let addend = self.u64_at(place)?;
                    Some(Relocation { place, kind: RelocationKind::Relative, addend, addend_place: place })
                }));
            }
        }
        found.sort_by_key(|relocation| relocation.place);
        found
    }

    /// Whether a loaded section holds relocations in a form that [`Elf::relocations`] does not read.
    pub fn has_unknown_relocations(&self) -> bool {
        let unknown = [abi::SHT_REL, abi::SHT_CREL, abi::SHT_ANDROID_REL, abi::SHT_ANDROID_RELA, abi::SHT_ANDROID_RELR];
        self.sections.iter().any(|section| section.is_loaded() && section.size > 0 && unknown.contains(&section.kind))
    }
}

fn entries<'a, T: object::Pod>(section: &Section<'a>) -> &'a [T] {
    object::slice_from_bytes(section.data, section.data.len() / size_of::<T>()).map_or(&[], |found| found.0)
}
