//! Split DWARF: the binary holds a skeleton of each unit and its lines, and the entries lie in a `.dwo` file or
//! in the package `BINARY.dwp`.
//!
//! Those files go on serving the input, so they are never changed. The output gets a package of its own if the
//! input has one. Otherwise each unit with new code gets a new file in the folder `OUTPUT.dwos`, and its skeleton
//! the new name and a new id.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gimli::{Reader, constants as dw};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::archive::{DwoArchive, NewStretch, OWN, UnitPlace};
use super::changes::{FieldSite, NewOffsets, Referent, UnitChanges};
use super::entries::Abbreviations;
use super::files::{Companion, Paths};
use super::package::PackageIndex;
use super::sections::{Contribution, PerSection, Sect, bytes_at};
use super::splice::Splicer;
use super::unit::DebugUnit;
use super::writer::DieWriter;
use crate::elf::{FoundFile, MappedFile};

const DWO_NAMES: [dw::DwAt; 2] = [dw::DW_AT_dwo_name, dw::DW_AT_GNU_dwo_name];

/// The half of a unit that lies in another file, rewritten.
pub struct SplitUnit {
    path: PathBuf,
    place: UnitPlace,
    extent: Contribution,
    pub changes: UnitChanges,
}

pub struct SplitFiles<'a> {
    package: Option<(DwoArchive<'a>, PackageIndex<'a>, &'a Path)>,
    paths: Paths<'a>,
}

pub fn find_package(paths: Paths) -> Option<FoundFile> {
    if paths.is_just_linked { None } else { FoundFile::package_of(paths.input) }
}

impl<'a> SplitFiles<'a> {
    pub fn new(package: Option<&'a FoundFile>, paths: Paths<'a>) -> Result<Self> {
        let read = |FoundFile { path, data }: &'a FoundFile| {
            let archive = DwoArchive::read(data)?;
            archive.index().map(|index| (archive, index, path.as_path()))
        };
        Ok(Self { package: package.map(read).transpose().context("the .dwp file is damaged")?, paths })
    }

    /// Has `rewrite` change the other half of the skeleton that `skeleton` is about to change.
    pub fn rewrite(
        &self,
        id: u64,
        skeleton: &mut DieWriter,
        rewrite: impl FnOnce(DieWriter) -> UnitChanges,
    ) -> Result<SplitUnit> {
        if let Some((archive, index, path)) = &self.package {
            return SplitUnit::new(archive, archive.locate_in_package(index, id)?, path, skeleton, rewrite);
        }
        let unit = skeleton.unit;
        let (name, file) = (unit.root.any_of(&DWO_NAMES).context("it names no .dwo file")?, self.find_dwo(unit)?);
        let archive = DwoArchive::read(&file.data)?;
        let mut half = SplitUnit::new(&archive, archive.locate(id)?, &file.path, skeleton, rewrite)?;
        let new_name = Referent::Added(Sect::Str, 0);
        match name.form {
            dw::DW_FORM_strp => skeleton.renewed.push((name.field.start, new_name)),
            _ if name.is_string_index() => {
                let slot = FieldSite::Old(Sect::StrOffsets, unit.table_slot(Sect::StrOffsets, name.offset()));
                skeleton.changes.defer(slot, unit.extent.offset_size, new_name);
            }
            form => bail!("the name of its .dwo file has the form {form}"),
        }
        // A tool that packs both files later would take one unit for the other.
        let id = xxh3_64_with_seed(&half.changes.added[Sect::Info], id);
        skeleton.renew_id();
        (skeleton.changes.dwo_id, half.changes.dwo_id) = (id, id);
        skeleton.changes.added[Sect::Str] = [self.new_path(id)?.as_os_str().as_bytes(), &[0]].concat();
        Ok(half)
    }

    /// Lets `read` look at the other half of a skeleton.
    pub fn visit<T>(&self, id: u64, skeleton: &DebugUnit, read: impl FnOnce(&DebugUnit) -> Result<T>) -> Result<T> {
        if let Some((archive, index, _)) = &self.package {
            return with_half(archive, &archive.locate_in_package(index, id)?, skeleton, read);
        }
        let file = self.find_dwo(skeleton)?;
        let archive = DwoArchive::read(&file.data)?;
        with_half(&archive, &archive.locate(id)?, skeleton, read)
    }

    fn find_dwo(&self, skeleton: &DebugUnit) -> Result<FoundFile> {
        let path = |names: &[_]| Path::new(OsStr::from_bytes(skeleton.root_string(names).unwrap_or_default()));
        FoundFile::dwo(path(&DWO_NAMES), path(&[dw::DW_AT_comp_dir]), Some(self.paths.input))
    }

    fn new_path(&self, id: u64) -> Result<PathBuf> {
        Ok(std::path::absolute(self.paths.output.with_added_extension("dwos"))?.join(format!("{id:016x}.dwo")))
    }

    /// Makes the new files. Each unit comes with where its skeleton's additions to the binary's sections have landed.
    pub fn finish(&self, units: Vec<(SplitUnit, PerSection<usize>)>) -> Result<Vec<Companion>> {
        if let Some((archive, _, source)) = &self.package {
            let changed = units.into_par_iter().map(|(unit, starts)| unit.finish(archive, &starts));
            let bytes = archive.repack(changed.collect::<Result<_>>()?)?;
            let path = self.paths.output.with_added_extension("dwp");
            return Ok(vec![Companion { path, source: source.into(), bytes }]);
        }
        let write = |(unit, starts): (SplitUnit, _)| {
            let (source, path) = (unit.path.clone(), self.new_path(unit.changes.dwo_id)?);
            let file = MappedFile::open(&source)?;
            let archive = DwoArchive::read(&file)?;
            Ok(Companion { path, source, bytes: archive.replace(unit.finish(&archive, &starts)?)? })
        };
        units.into_par_iter().map(write).collect()
    }
}

/// Reads the half of a unit that lies at `place`, with what it takes from the skeleton `main`.
fn with_half<T>(
    archive: &DwoArchive,
    place: &UnitPlace,
    main: &DebugUnit,
    read: impl FnOnce(&DebugUnit) -> Result<T>,
) -> Result<T> {
    let sections = Sect::all().map(|id| if OWN.contains(&id) { archive.stretch(place, id) } else { main.sections[id] });
    let mut abbreviations = Abbreviations::default();
    let mut unit = DebugUnit::read(&sections, Sect::Info, 0, &mut abbreviations)?;
    ensure!(unit.abbreviations.is_first(), "its abbreviations are not the first of their file");
    let ids = main.dwo_id.zip(unit.dwo_id);
    ensure!(ids.is_some_and(|(one, other)| one.0 == other.0), "its .dwo file is of another build");
    (unit.is_split, unit.base, unit.tables[Sect::Addr]) = (true, main.base, main.tables[Sect::Addr]);
    unit.tables[Sect::Ranges] = main.root.get(dw::DW_AT_GNU_ranges_base).map_or(0, |base| base.offset());
    if unit.version() == 5 {
        // Each table follows the header of its section.
        for (id, rest) in [(Sect::StrOffsets, 4), (Sect::Rnglists, 8), (Sect::Loclists, 8)] {
            unit.tables[id] = unit.extent.length_size() + rest;
        }
    }
    read(&unit)
}

impl SplitUnit {
    fn new(
        archive: &DwoArchive,
        place: UnitPlace,
        path: &Path,
        skeleton: &mut DieWriter,
        rewrite: impl FnOnce(DieWriter) -> UnitChanges,
    ) -> Result<Self> {
        let (extent, mut changes) = with_half(archive, &place, skeleton.unit, |unit| {
            let mut writer = DieWriter::new(unit);
            writer.renew_id();
            Ok((unit.extent, UnitChanges { dwo_id: unit.dwo_id.map_or(0, |(id, _)| id), ..rewrite(writer) }))
        })?;
        // Coming first, they keep their offsets among the skeleton's additions.
        for shared in [Sect::Ranges, Sect::Addr] {
            skeleton.changes.added[shared] = std::mem::take(&mut changes.added[shared]);
        }
        Ok(Self { path: path.into(), extent, place, changes })
    }

    fn finish(self, archive: &DwoArchive, skeleton: &PerSection<usize>) -> Result<Vec<NewStretch>> {
        let Self { place, extent, mut changes, .. } = self;
        let old = Sect::all().map(|id| archive.stretch(&place, id));
        let starts = Sect::all().map(|id| match id {
            Sect::Ranges | Sect::Addr => skeleton[id],
            Sect::Info => changes.insertion,
            Sect::Abbrev => 0,
            _ => old[id].len(),
        });
        let (mut splices, mut stretches) = (old.map(Splicer::new), Vec::new());
        changes.apply(&mut splices, &starts, &NewOffsets::default())?;
        for id in OWN {
            let (mut splice, added) = (std::mem::take(&mut splices[id]), std::mem::take(&mut changes.added[id]));
            let is_replaced = id == Sect::Abbrev && !added.is_empty();
            splice.replace(starts[id]..if is_replaced { old[id].len() } else { starts[id] }, added);
            let Some((section, stretch)) = place[id].clone().filter(|_| splice.is_changed()) else { continue };
            let mut new = splice.finish().concat();
            if id == Sect::Rnglists {
                index_ranges(&mut new, old[id].len(), &changes.indexed_ranges, &extent).context("bad range lists")?;
            }
            if matches!(id, Sect::Rnglists | Sect::Loclists) {
                extent.set_length(&mut new);
            }
            stretches.push(NewStretch { dwo_id: changes.dwo_id, id, section, old: stretch, new });
        }
        Ok(stretches)
    }
}

/// Extends the table of a unit's range lists by those at `offsets` past the `old_size` bytes that it had.
fn index_ranges(lists: &mut Vec<u8>, old_size: usize, offsets: &[usize], extent: &Contribution) -> Result<()> {
    let (width, header_size) = (extent.offset_size, extent.list_header(0).len());
    if old_size == 0 {
        lists.splice(..0, extent.list_header(0));
    }
    let mut rest = bytes_at(lists, header_size - 4)?;
    let count = rest.read_u32()?;
    let old: Vec<_> = (0..count).map(|_| rest.read_uint(width)).collect::<Result<_, _>>()?;
    let added = offsets.iter().map(|offset| (offset + old_size.saturating_sub(header_size)) as u64);
    let all = old.iter().copied().chain(added).map(|offset| offset.wrapping_add((offsets.len() * width) as u64));
    let table = all.flat_map(|offset| offset.to_le_bytes().into_iter().take(width));
    let header = extent.list_header(count + offsets.len() as u32);
    lists.splice(..header_size + old.len() * width, header.into_iter().chain(table));
    Ok(())
}
