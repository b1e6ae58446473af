//! Split DWARF: the binary holds a skeleton of each unit and its lines, and the entries lie in a `.dwo` file or
//! in the package `BINARY.dwp`.
//!
//! Those files go on serving the input, so they are never changed. The output gets a package of its own if the
//! input has one. Otherwise each unit with new code gets a new file in the folder `OUTPUT.dwos`, and its skeleton
//! the new name and a new id.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;
use gimli::constants as dw;
use object::LittleEndian as LE;
use object::elf as abi;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::changes::{Changes, Site, Target};
use super::copies::Copies;
use super::package::PackageIndex;
use super::sections::new_section;
use super::splice::{Shifts, Splice};
use super::unit::{Abbreviations, Attributes, Contribution, Header, Id, PerSection, Sections, Unit, is_string_index};
use super::units::{Rewritten, rewrite_entries};
use super::writer::Writer;
use super::{Companion, Paths};
use crate::elf::debug_sections::{read_unloaded, write_unloaded};
use crate::elf::{MappedFile, Section};
use crate::unwind::encoding::bytes;

const RANGE_LISTS: &str = ".debug_rnglists.dwo";

/// The sections that a split unit has for itself. It shares its skeleton's addresses and older range lists.
const OWN: [(Id, &str); 7] = [
    (Id::Info, ".debug_info.dwo"),
    (Id::Abbrev, ".debug_abbrev.dwo"),
    (Id::Loc, ".debug_loc.dwo"),
    (Id::LocLists, ".debug_loclists.dwo"),
    (Id::RngLists, RANGE_LISTS),
    (Id::Str, ".debug_str.dwo"),
    (Id::StrOffsets, ".debug_str_offsets.dwo"),
];

/// For each of a unit's sections: its index in the file, and the unit's stretch of it.
type Place = PerSection<Option<(usize, Range<usize>)>>;

pub struct SplitChanges {
    id: u64,
    /// The `.dwo` file, unless the unit is in the package.
    path: Option<PathBuf>,
    place: Place,
    extent: Contribution,
    pub changes: Changes,
}

/// A `.dwo` or `.dwp` file.
struct Archive<'a> {
    header: &'a abi::FileHeader64<LE>,
    sections: Vec<(Section<'a>, Cow<'a, [u8]>)>,
}

pub struct Split<'a> {
    package: Option<(Archive<'a>, PackageIndex<'a>, &'a Path)>,
    paths: Paths<'a>,
}

impl<'a> Split<'a> {
    pub fn find_package(binary: &Path) -> Option<(PathBuf, MappedFile)> {
        let names = [Some(binary.into()), binary.canonicalize().ok()];
        let mut paths = names.into_iter().flatten().map(|name| name.with_added_extension("dwp"));
        paths.find_map(|path| MappedFile::open(&path).ok().map(|file| (path, file)))
    }

    pub fn new(package: Option<&'a (PathBuf, MappedFile)>, paths: Paths<'a>) -> Result<Self> {
        let read = |(path, data): &'a (PathBuf, MappedFile)| {
            let archive = Archive::read(data)?;
            let index = archive.find(".debug_cu_index").context("it has no index")?;
            let index = PackageIndex::read(archive.sections[index].0.data)?;
            anyhow::Ok((archive, index, path.as_path()))
        };
        Ok(Self { package: package.map(read).transpose().context("the .dwp file is damaged")?, paths })
    }

    /// Rewrites the split half of the skeleton that `skeleton` is about to rewrite.
    pub fn rewrite(
        &self,
        id: u64,
        skeleton: &mut Writer,
        root: &Attributes,
        copies: &Copies,
        out: &mut Rewritten,
    ) -> Result<SplitChanges> {
        let mut rewrite = |archive: &Archive, place: Place, path| {
            let mut sections = *skeleton.unit.sections;
            OWN.iter().for_each(|&(id, _)| sections[id] = archive.stretch(&place, id));
            let (extent, mut changes) = rewrite_unit(id, &sections, &skeleton.unit, root, copies, out)?;
            // Coming first, they keep their offsets among the skeleton's additions.
            for shared in [Id::Ranges, Id::Addr] {
                skeleton.changes.added[shared] = std::mem::take(&mut changes.added[shared]);
            }
            anyhow::Ok(SplitChanges { id, path, place, extent, changes })
        };
        if let Some((archive, index, _)) = &self.package {
            let row = index.row(id).context("it is not in the .dwp file")?;
            let mut place = archive.whole_sections();
            for (id, _) in OWN.into_iter().filter(|own| own.0 != Id::Str) {
                place[id].iter_mut().for_each(|(_, stretch)| *stretch = index.stretch(row, id));
            }
            return rewrite(archive, place, None);
        }
        let name =
            root.get(dw::DW_AT_dwo_name).or(root.get(dw::DW_AT_GNU_dwo_name)).context("it names no .dwo file")?;
        let text = |attribute| Path::new(OsStr::from_bytes(skeleton.unit.string(attribute).unwrap_or_default()));
        let (path, file) = self.open(root.get(dw::DW_AT_comp_dir).map_or(Path::new(""), text), text(name))?;
        let archive = Archive::read(&file)?;
        let mut changes = rewrite(&archive, archive.locate(id)?, Some(path))?;
        match name.spec.form {
            dw::DW_FORM_strp => skeleton.unit.renamed_at = Some(name.start),
            form if is_string_index(form) => {
                let slot = Site::Old(Id::StrOffsets, skeleton.unit.table_slot(Id::StrOffsets, name.value) as usize);
                skeleton.changes.link(slot, skeleton.unit.offset_size(), Target::Added(Id::Str, 0));
            }
            form => bail!("the name of its .dwo file has the form {form}"),
        }
        // A tool that packs both files later would take one unit for the other.
        changes.id = xxh3_64_with_seed(&changes.changes.added[Id::Info], id);
        skeleton.renew_id();
        (skeleton.changes.split_id, changes.changes.split_id) = (changes.id, changes.id);
        skeleton.changes.added[Id::Str] = [self.new_path(changes.id)?.as_os_str().as_bytes(), &[0]].concat();
        Ok(changes)
    }

    /// Looks where the file was compiled, and then beside the binary.
    fn open(&self, folder: &Path, name: &Path) -> Result<(PathBuf, MappedFile)> {
        let beside = self.paths.input.parent().unwrap_or(Path::new(""));
        let places = [folder.join(name), beside.join(name), beside.join(name.file_name().unwrap_or_default())];
        let found = places.into_iter().find_map(|path| MappedFile::open(&path).ok().map(|file| (path, file)));
        found.with_context(|| format!("cannot find {}", folder.join(name).display()))
    }

    fn new_path(&self, id: u64) -> Result<PathBuf> {
        Ok(std::path::absolute(self.paths.output.with_added_extension("dwos"))?.join(format!("{id:016x}.dwo")))
    }

    /// `starts` says where each skeleton's additions to the binary's sections have landed.
    pub fn finish(&self, units: &mut [Rewritten], starts: &[PerSection<u64>]) -> Result<Vec<Companion>> {
        let split = units.par_iter_mut().zip(starts).filter_map(|(unit, starts)| Some((unit.split.take()?, starts)));
        if let Some((archive, index, source)) = &self.package {
            let new = split.map(|(mut unit, starts)| Ok((unit.new_stretches(archive, starts)?, unit)));
            let bytes = archive.repack(index.clone(), new.collect::<Result<_>>()?)?;
            return Ok(vec![Companion {
                path: self.paths.output.with_added_extension("dwp"),
                source: source.into(),
                bytes,
            }]);
        }
        let write = |(mut unit, starts): (SplitChanges, _)| {
            let source = unit.path.clone().context("a unit has no file")?;
            let file = MappedFile::open(&source)?;
            let archive = Archive::read(&file)?;
            let mut splices = archive.splices();
            for (new, place) in unit.new_stretches(&archive, starts)?.0.into_iter().zip(&unit.place.0) {
                new.into_iter().zip(place).for_each(|(new, (index, old))| splices[*index].replace(old.clone(), new));
            }
            Ok(Companion { path: self.new_path(unit.id)?, source, bytes: archive.write(splices)? })
        };
        split.map(write).collect()
    }
}

fn rewrite_unit(
    id: u64,
    sections: &Sections,
    skeleton: &Unit,
    skeleton_root: &Attributes,
    copies: &Copies,
    out: &mut Rewritten,
) -> Result<(Contribution, Changes)> {
    let (extent, body) = Contribution::read(sections[Id::Info], 0)?;
    let header = Header::read(Id::Info, extent, body)?;
    ensure!(header.abbreviations == 0, "its abbreviations are not the first of their file");
    let abbreviations = Abbreviations::read(sections[Id::Abbrev], &header)?;
    let (mut unit, root) = Unit::new(header, sections, &abbreviations)?;
    ensure!(header.dwo_id.or(root.value(dw::DW_AT_GNU_dwo_id)) == Some(id), "its .dwo file is of another build");
    (unit.is_split, unit.bases.address) = (true, skeleton.bases.address);
    unit.bases.tables[Id::Addr] = skeleton.bases.tables[Id::Addr];
    unit.bases.tables[Id::Ranges] = skeleton_root.value(dw::DW_AT_GNU_ranges_base).unwrap_or(0);
    if unit.version() == 5 {
        // Each table follows the header of its section.
        let length = extent.length_field(0).len() as u64;
        for (id, rest) in [(Id::StrOffsets, 4), (Id::RngLists, 8), (Id::LocLists, 8)] {
            unit.bases.tables[id] = length + rest;
        }
    }
    let mut writer = Writer::new(unit);
    writer.changes.split_id = id;
    writer.renew_id();
    Ok((extent, rewrite_entries(writer, &root, copies, out)))
}

impl SplitChanges {
    /// The new content of each stretch that changes.
    fn new_stretches(&mut self, archive: &Archive, skeleton: &PerSection<u64>) -> Result<PerSection<Option<Vec<u8>>>> {
        let (old, changes) = (PerSection::from_fn(|id| archive.stretch(&self.place, id)), &mut self.changes);
        let mut starts = PerSection::from_fn(|id| old[id].len() as u64);
        (starts[Id::Ranges], starts[Id::Addr]) = (skeleton[Id::Ranges], skeleton[Id::Addr]);
        (starts[Id::Info], starts[Id::Abbrev]) = (changes.insertion as u64, 0);
        let mut splices = PerSection::from_fn(|id| Splice::new(old[id]));
        changes.apply(&mut splices, &starts, |_, offset, _| offset)?;
        let mut new = PerSection::<Option<Vec<u8>>>::default();
        for (mut splice, (id, _)) in splices.0.into_iter().zip(Id::ALL) {
            let (added, at) = (std::mem::take(&mut changes.added[id]), starts[id] as usize);
            if !added.is_empty() {
                splice.replace(if id == Id::Abbrev { 0..old[id].len() } else { at..at }, added);
            }
            new[id] = splice.is_changed().then(|| splice.finish().concat());
        }
        if let Some(lists) = &mut new[Id::RngLists] {
            index_ranges(lists, old[Id::RngLists].len(), &changes.indexed_ranges, &self.extent)?;
        }
        for id in [Id::RngLists, Id::LocLists] {
            if let Some(lists) = &mut new[id] {
                let length = self.extent.length_field(lists.len());
                lists.get_mut(..length.len()).context("a list has no header")?.copy_from_slice(&length);
            }
        }
        Ok(new)
    }
}

/// Extends the table of a unit's range lists by those at `offsets` past the `old_size` bytes that it had.
fn index_ranges(lists: &mut Vec<u8>, old_size: usize, offsets: &[u64], extent: &Contribution) -> Result<()> {
    let width = usize::from(extent.offset_size);
    let header_size = extent.list_header(0, 0).len();
    if old_size == 0 {
        lists.splice(..0, extent.list_header(0, 0));
    }
    let mut rest = bytes(lists.get(header_size - 4..).context("a list has no header")?);
    let count = rest.read_u32()?;
    let old: Vec<_> = (0..count).map(|_| rest.read_uint(width)).collect::<Result<_, _>>()?;
    let added = offsets.iter().map(|offset| offset + old_size.saturating_sub(header_size) as u64);
    let all = old.iter().copied().chain(added).map(|offset| offset.wrapping_add((offsets.len() * width) as u64));
    let table = all.flat_map(|offset| offset.to_le_bytes().into_iter().take(width));
    let header = extent.list_header(0, count + offsets.len() as u32);
    lists.splice(..header_size + old.len() * width, header.into_iter().chain(table));
    Ok(())
}

impl<'a> Archive<'a> {
    fn read(data: &'a [u8]) -> Result<Self> {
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

    fn whole_sections(&self) -> Place {
        let mut place = Place::default();
        for (id, name) in OWN {
            place[id] = self.find(name).map(|index| (index, 0..self.sections[index].1.len()));
        }
        place
    }

    /// Finds a unit in a `.dwo` file, where GCC gives each type unit a section of the same name.
    fn locate(&self, id: u64) -> Result<Place> {
        let sections = self.sections.iter().enumerate().filter(|(_, section)| section.0.is_called(OWN[0].1));
        let mut units =
            sections.flat_map(|(index, section)| Contribution::all(&section.1).map(move |unit| (index, unit)));
        let is_wanted = |header: Header| header.encoding.version < 5 || header.dwo_id == Some(id);
        let found = units.find(|&(_, (extent, body))| Header::read(Id::Info, extent, body).is_ok_and(is_wanted));
        let (index, (extent, _)) = found.context("its .dwo file is of another build")?;
        let mut place = self.whole_sections();
        place[Id::Info] = Some((index, extent.start..extent.end));
        Ok(place)
    }

    fn stretch(&self, place: &Place, id: Id) -> &[u8] {
        let found = place[id].as_ref().and_then(|(index, stretch)| self.sections.get(*index)?.1.get(stretch.clone()));
        found.unwrap_or_default()
    }

    fn splices(&self) -> Vec<Splice<'_>> {
        self.sections.iter().map(|section| Splice::new(&section.1)).collect()
    }

    /// Units grow where they are. Their other stretches, which type units may share, are appended anew.
    fn repack(
        &self,
        mut index: PackageIndex,
        mut units: Vec<(PerSection<Option<Vec<u8>>>, SplitChanges)>,
    ) -> Result<Vec<u8>> {
        let (mut splices, mut shifts, mut free_from) = (self.splices(), Shifts::default(), 0);
        let mut ends: Vec<_> = self.sections.iter().map(|section| section.1.len()).collect();
        units.sort_by_key(|(_, unit)| unit.place[Id::Info].as_ref().map(|place| place.1.start));
        units.dedup_by_key(|(_, unit)| unit.id);
        for (mut new, unit) in units {
            for (id, _) in OWN {
                let Some((new, (section, old))) = new[id].take().zip(unit.place[id].clone()) else { continue };
                if id == Id::Info {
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
        for (name, own) in [(".debug_cu_index", Some(index)), (".debug_tu_index", None)] {
            let Some(section) = self.find(name).filter(|&section| !self.sections[section].1.is_empty()) else {
                continue;
            };
            let old = &self.sections[section].1;
            let Ok(mut index) = own.map_or_else(|| PackageIndex::read(old), Ok) else { continue };
            index.shift_units(&shifts);
            splices[section].replace(0..old.len(), index.to_bytes()?);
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
