//! A file of split units: a `.dwo` file, or a package (`.dwp`).

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::UnitType;
use object::elf as abi;

use super::package::PackageIndex;
use super::sections::{Contribution, PerSection, Sect, new_section};
use super::splice::{Shifts, Splice};
use crate::address::bytes;
use crate::elf::Section;
use crate::elf::debug_sections::{read_unloaded, write_unloaded};

const RANGE_LISTS: &str = ".debug_rnglists.dwo";
const UNIT_INDEX: &str = ".debug_cu_index";

/// The sections that a split unit has for itself. It shares its skeleton's addresses and older range lists.
pub const OWN: [Sect; 7] =
    [Sect::Info, Sect::Abbrev, Sect::Loc, Sect::Loclists, Sect::Rnglists, Sect::Str, Sect::StrOffsets];

/// For each of a unit's sections: its index in the file, and the unit's stretch of it.
pub type UnitPlace = PerSection<Option<(usize, Range<usize>)>>;

/// A unit with the new content of each of its stretches that changes.
pub struct ChangedUnit {
    pub id: u64,
    pub place: UnitPlace,
    pub stretches: PerSection<Option<Vec<u8>>>,
}

pub struct DwoArchive<'a> {
    header: &'a abi::FileHeader64<object::LittleEndian>,
    sections: Vec<(Section<'a>, Cow<'a, [u8]>)>,
}

fn dwo_name(id: Sect) -> String {
    format!("{}.dwo", id.name())
}

impl<'a> DwoArchive<'a> {
    pub fn read(data: &'a [u8]) -> Result<Self> {
        let (header, mut sections) = read_unloaded(data)?;
        sections.retain(|section| section.name.contains("debug_") && section.kind == abi::SHT_PROGBITS);
        if !sections.iter().any(|section| section.is_called(RANGE_LISTS)) {
            sections.push(new_section(RANGE_LISTS));
        }
        let sections = sections.into_iter().map(|section| Ok((section, section.content()?)));
        Ok(Self { header, sections: sections.collect::<Result<_>>()? })
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.0.is_called(name))
    }

    pub fn index(&self) -> Result<PackageIndex<'a>> {
        PackageIndex::read(self.sections[self.find(UNIT_INDEX).context("it has no index")?].0.data)
    }

    fn whole(&self, id: Sect) -> Option<(usize, Range<usize>)> {
        let index = self.find(&dwo_name(id)).filter(|_| OWN.contains(&id))?;
        Some((index, 0..self.sections[index].1.len()))
    }

    pub fn locate_in_package(&self, index: &PackageIndex, id: u64) -> Result<UnitPlace> {
        let row = index.row(id).context("it is not in the .dwp file")?;
        let own = |id| self.whole(id).map(|(at, all)| (at, if id == Sect::Str { all } else { index.stretch(row, id) }));
        Ok(Sect::all().map(own))
    }

    /// Finds a unit in a `.dwo` file, where GCC gives each type unit a section of the same name.
    pub fn locate(&self, id: u64) -> Result<UnitPlace> {
        let name = dwo_name(Sect::Info);
        let find_in = |(index, (_, data)): (usize, &(Section, Cow<[u8]>))| {
            let is_wanted = |start| match gimli::DebugInfo::from(bytes(data))
                .header_from_offset(gimli::DebugInfoOffset(start))
            {
                Ok(header) => header.version() < 5 || header.type_() == UnitType::SplitCompilation(gimli::DwoId(id)),
                Err(_) => false,
            };
            Contribution::all(data)
                .find(|(unit, _)| is_wanted(unit.start))
                .map(|(unit, _)| (index, unit.start..unit.end))
        };
        let unit = self.sections.iter().enumerate().filter(|(_, section)| section.0.is_called(&name)).find_map(find_in);
        ensure!(unit.is_some(), "its .dwo file is of another build");
        Ok(Sect::all().map(|id| if id == Sect::Info { unit.clone() } else { self.whole(id) }))
    }

    pub fn stretch(&self, place: &UnitPlace, id: Sect) -> &[u8] {
        let found = place[id].as_ref().and_then(|(index, stretch)| self.sections.get(*index)?.1.get(stretch.clone()));
        found.unwrap_or_default()
    }

    fn splices(&self) -> Vec<Splice<'_>> {
        self.sections.iter().map(|section| Splice::new(&section.1)).collect()
    }

    /// The `.dwo` file with its unit changed.
    pub fn replace(&self, unit: ChangedUnit) -> Result<Vec<u8>> {
        let mut splices = self.splices();
        for ((index, old), new) in unit.place.into_iter().zip(unit.stretches).filter_map(|(old, new)| old.zip(new)) {
            splices[index].replace(old, new);
        }
        self.write(splices)
    }

    /// The package with these units changed. They grow where they are. Their other stretches, which type units may
    /// share, are appended anew.
    pub fn repack(&self, mut units: Vec<ChangedUnit>) -> Result<Vec<u8>> {
        let (mut index, mut splices, mut shifts, mut free_from) = (self.index()?, self.splices(), Shifts::default(), 0);
        let mut ends: Vec<_> = self.sections.iter().map(|section| section.1.len()).collect();
        units.sort_by_key(|unit| unit.place[Sect::Info].as_ref().map(|place| place.1.start));
        units.dedup_by_key(|unit| unit.id);
        for mut unit in units {
            for id in OWN {
                let Some((new, (section, old))) = unit.stretches[id].take().zip(unit.place[id].take()) else {
                    continue;
                };
                if id == Sect::Info {
                    ensure!(std::mem::replace(&mut free_from, old.end) <= old.start, "units of the .dwp file overlap");
                    shifts.replace(old.clone(), new.len());
                    splices[section].replace(old, new);
                } else if let Some(row) = index.row(unit.id) {
                    index.set(row, id, ends[section]..ends[section] + new.len());
                    ends[section] += new.len();
                    splices[section].append(new);
                }
            }
        }
        let of_types =
            self.find(".debug_tu_index").and_then(|at| Some((at, PackageIndex::read(&self.sections[at].1).ok()?)));
        for (section, mut index) in self.find(UNIT_INDEX).zip(Some(index)).into_iter().chain(of_types) {
            index.shift_units(&shifts);
            splices[section].replace(0..self.sections[section].1.len(), index.to_bytes()?);
        }
        self.write(splices)
    }

    fn write(&self, splices: Vec<Splice>) -> Result<Vec<u8>> {
        let mut sections = Vec::new();
        for (splice, &(section, _)) in splices.into_iter().zip(&self.sections) {
            let pieces =
                if splice.is_changed() { section.in_kind(splice.finish())? } else { vec![section.data.into()] };
            let flags = abi::SectionFlags(section.flags.0 & !abi::SHF_GROUP.0);
            if pieces.iter().any(|piece| !piece.is_empty()) {
                sections.push((Section { flags, ..section }, pieces));
            }
        }
        Ok(write_unloaded(*self.header, &[], sections))
    }
}
