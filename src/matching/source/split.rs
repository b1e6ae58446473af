//! Split DWARF, where the binary has only a unit's lines, and its functions lie in a `.dwo` file or in `BINARY.dwp`.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use gimli::{DwarfPackageSections, DwarfSections, DwoId, SectionId, Unit};

use crate::address::{Bytes, bytes};
use crate::elf::debug_sections::read_unloaded;
use crate::elf::{FoundFile, Section};

type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;

/// Where the other halves of a binary's units are looked for.
pub struct SplitSources<'a> {
    package: Option<DwarfPackageSections<Cow<'a, [u8]>>>,
    binary: Option<&'a Path>,
}

/// Of a `.dwo` file, several sections may have one name, and the others hold types.
fn content<'a>(sections: &[Section<'a>], id: SectionId) -> Result<Cow<'a, [u8]>> {
    let found = id.dwo_name().and_then(|name| sections.iter().rfind(|section| section.is_called(name)));
    found.map_or(Ok(Cow::default()), Section::content)
}

impl<'a> SplitSources<'a> {
    pub fn new(binary: Option<&'a Path>, package: Option<&'a [u8]>) -> Result<Self> {
        let load = |data| {
            let (_, sections) = read_unloaded(data)?;
            DwarfPackageSections::load(|id| content(&sections, id))
        };
        let package = package.map(load).transpose().context("the .dwp file is damaged")?;
        Ok(Self { package, binary })
    }

    /// Has `read` look into the sections that hold the other half of `skeleton`.
    pub fn with_half<T>(
        &self,
        (parent, skeleton): (&Dwarf, &Unit<Bytes>),
        id: DwoId,
        read: impl FnOnce(Dwarf) -> Result<T>,
    ) -> Result<T> {
        if let Some(package) = &self.package
            && let Some(half) = package.borrow(|section| bytes(section), bytes(&[]))?.find_cu(id, parent)?
        {
            return read(half);
        }
        let name = parent.attr_string(skeleton, skeleton.dwo_name()?.context("a unit names no .dwo file")?)?;
        let [built_in, name] = [skeleton.comp_dir, Some(name)]
            .map(|path| Path::new(OsStr::from_bytes(path.map_or(&[][..], |path| path.slice()))));
        let file = FoundFile::dwo(name, built_in, self.binary)?;
        let (_, sections) = read_unloaded(&file.data)?;
        let sections = DwarfSections::load(|id| content(&sections, id))?;
        let mut half = sections.borrow(|section| bytes(section));
        half.make_dwo(parent);
        read(half).with_context(|| format!("cannot use {}", name.display()))
    }
}
