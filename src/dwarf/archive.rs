//! A file of split units: a `.dwo` file, or a package (`.dwp`).

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::DwoId;
use gimli::UnitType::SplitCompilation;
use object::elf as abi;

use super::package::PackageIndex;
use super::sections::{Contribution, PerSection, Sect, new_section};
use super::splice::Splicer;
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

/// New content for one of a unit's stretches.
pub struct NewStretch {
    pub dwo_id: u64,
    pub id: Sect,
    /// The section's index in the file.
    pub section: usize,
    pub old: Range<usize>,
    pub new: Vec<u8>,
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
        let sections = self.sections.iter().enumerate().filter(|(_, section)| section.0.is_called(&name));
        let mut units = sections
            .flat_map(|(at, (_, data))| Contribution::all(data).map(move |unit| (at, unit.0.start..unit.0.end)));
        let unit = units.find(|(at, extent)| {
            let header = gimli::DebugInfo::from(bytes(&self.sections[*at].1[extent.clone()])).units().next();
            matches!(header, Ok(Some(unit)) if unit.version() < 5 || unit.type_() == SplitCompilation(DwoId(id)))
        });
        ensure!(unit.is_some(), "its .dwo file is of another build");
        Ok(Sect::all().map(|id| if id == Sect::Info { unit.clone() } else { self.whole(id) }))
    }

    pub fn stretch(&self, place: &UnitPlace, id: Sect) -> &[u8] {
        let found = place[id].as_ref().and_then(|(index, stretch)| self.sections.get(*index)?.1.get(stretch.clone()));
        found.unwrap_or_default()
    }

    fn splices(&self) -> Vec<Splicer<'_>> {
        self.sections.iter().map(|section| Splicer::new(&section.1)).collect()
    }

    /// The `.dwo` file with its unit changed.
    pub fn replace(&self, stretches: Vec<NewStretch>) -> Result<Vec<u8>> {
        let mut splices = self.splices();
        for NewStretch { section, old, new, .. } in stretches {
            splices[section].replace(old, new);
        }
        self.write(splices)
    }

    /// The package with these units changed. They grow where they are. Their other stretches, which type units may
    /// share, are appended anew.
    pub fn repack(&self, mut units: Vec<Vec<NewStretch>>) -> Result<Vec<u8>> {
        let (mut index, mut splices, mut free_from) = (self.index()?, self.splices(), 0);
        units.sort_by_key(|unit| index.row(unit.first()?.dwo_id).map(|row| index.stretch(row, Sect::Info).start));
        units.dedup_by_key(|unit| unit.first().map(|stretch| stretch.dwo_id));
        for NewStretch { dwo_id, id, section, old, new } in units.into_iter().flatten() {
            if id == Sect::Info {
                ensure!(std::mem::replace(&mut free_from, old.end) <= old.start, "units of the .dwp file overlap");
                splices[section].replace(old, new);
            } else if let Some(row) = index.row(dwo_id) {
                let end = splices[section].old.len();
                index.set(row, id, splices[section].replace(end..end, new));
            }
        }
        let of_types =
            self.find(".debug_tu_index").and_then(|at| Some((at, PackageIndex::read(splices[at].old).ok()?)));
        for (section, mut index) in self.find(UNIT_INDEX).zip(Some(index)).into_iter().chain(of_types) {
            if let Some((units, _)) = self.whole(Sect::Info) {
                index.shift_units(&splices[units].shifts);
            }
            splices[section].replace(0..self.sections[section].1.len(), index.to_bytes()?);
        }
        self.write(splices)
    }

    fn write(&self, splices: Vec<Splicer>) -> Result<Vec<u8>> {
        let mut sections = Vec::new();
        for (splice, &(section, _)) in splices.into_iter().zip(&self.sections) {
            let pieces =
                if splice.is_changed() { section.in_kind(splice.finish())? } else { vec![section.data.into()] };
            let flags = abi::SectionFlags(section.flags.0 & !abi::SHF_GROUP.0);
            if pieces.iter().any(|piece| !piece.is_empty()) {
                sections.push((Section { flags, ..section.in_output() }, pieces));
            }
        }
        Ok(write_unloaded(*self.header, &[], sections))
    }
}
