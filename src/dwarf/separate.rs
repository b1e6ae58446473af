//! Separate debug files. The output has a new build id, so the old file no longer belongs to it: it gets
//! `OUTPUT.debug` and a debug link to that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::FileHeader;

use super::files::{FoundFile, Paths};
use super::sections::{SectionEdit, has_dwarf, new_section};
use crate::address::{FileOffset, New};
use crate::elf::debug_sections::Pieces;
use crate::elf::debug_sections::{read_unloaded, write_unloaded};
use crate::elf::{Elf, Output, Section, Symbol, SymbolTable};
use crate::link::symbols::{self, NewSymbols};
use crate::map::AddressMap;
use crate::program::Program;

pub const LINK: &str = ".gnu_debuglink";
const SYSTEM_FOLDER: &str = "/usr/lib/debug";

pub fn checksum(data: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(data);
    crc.sum().to_le_bytes()
}

/// Splits a path from what follows its terminator.
fn split_path(data: &[u8]) -> Option<(&Path, &[u8])> {
    let (name, rest) = data.split_at(memchr::memchr(0, data)?);
    Some((Path::new(OsStr::from_bytes(name)), rest))
}

/// The file name in the debug link, and what follows it.
pub fn link<'a>(elf: &Elf<'a>) -> Option<(&'a Path, &'a [u8])> {
    split_path(elf.section(LINK)?.data)
}

/// Looks where gdb does: by build id, then by the debug link.
pub fn find(elf: &Elf, binary: &Path) -> Option<FoundFile> {
    let (system, link, mut places) = (Path::new(SYSTEM_FOLDER), link(elf), Vec::new());
    if let Some((first, rest)) = elf.build_id().and_then(<[u8]>::split_first) {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        places.push(system.join(format!(".build-id/{first:02x}/{rest}.debug")));
    }
    if let Some(((name, _), binary)) = link.zip(binary.canonicalize().ok()) {
        let folder = binary.parent()?;
        let mirror = system.join(folder.strip_prefix("/").ok()?);
        places.extend([folder.join(name), folder.join(".debug").join(name), mirror.join(name)]);
    }
    let belongs = |data: &[u8]| {
        let Ok((_, sections)) = read_unloaded(data) else { return false };
        let has_id = |id| sections.iter().any(|section| section.kind == abi::SHT_NOTE && section.data.ends_with(id));
        let is_stripped_code = sections.iter().any(Section::is_code) && !has_dwarf(&sections);
        !is_stripped_code
            && (elf.build_id().is_some_and(has_id) || link.is_some_and(|(_, rest)| rest.ends_with(&checksum(data))))
    };
    places.into_iter().filter_map(FoundFile::open).find(|file| belongs(&file.data))
}

/// Chooses the path of the new debug file, and gives the output a link to it that still lacks its checksum.
pub fn add_link(old: &FoundFile, paths: Paths, output: &mut Output) -> PathBuf {
    let is_same = |one: &Path, other: &Path| {
        one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
    };
    let mut path = paths.output.with_added_extension("debug");
    if is_same(&path, &old.path) && !is_same(paths.input, paths.output) {
        path = paths.output.with_added_extension("optimized.debug");
    }
    let mut link = path.file_name().unwrap_or_default().as_bytes().to_vec();
    link.resize((link.len() + 1).next_multiple_of(4) + 4, 0);
    output.add_section(Section { align: 4, ..new_section(LINK) }, vec![link.into()]);
    path
}

pub fn checksum_offset(new: &Elf<New>) -> Result<FileOffset> {
    new.section(LINK).map(|link| link.offsets().end - 4).context("the debug link is missing")
}

/// The debug file for the output `new`, made from the `old` one with its `headers`.
pub fn successor<'a>(
    program: &Program,
    map: &AddressMap,
    new: &Elf<'a, New>,
    old: &FoundFile,
    headers: &[Section<'a>],
    edits: impl Iterator<Item = SectionEdit<'a>>,
) -> Result<Vec<u8>> {
    let is_kept = |header: &Section| !header.is_loaded() && header.kind == abi::SHT_PROGBITS;
    let mut unloaded: Vec<_> =
        headers.iter().map(|&header| is_kept(&header).then(|| (header.in_output(), content(&header, old)))).collect();
    for edit in edits {
        match edit {
            SectionEdit::Replace(index, pieces) => unloaded[index] = Some((headers[index].in_output(), pieces)),
            SectionEdit::Remove(index) => unloaded[index] = None,
            SectionEdit::Add(header, pieces) => unloaded.push(Some((header, pieces))),
        }
    }
    let loaded: Vec<_> = new.sections.iter().copied().filter(Section::is_loaded).collect();
    let outline = |&header: &Section<'a, New>| match header.kind {
        abi::SHT_NOTE => (header, vec![header.data.into()]),
        _ => (Section { kind: abi::SHT_NOBITS, ..header }, Vec::new()),
    };
    let mut sections: Vec<_> = loaded.iter().map(outline).chain(unloaded.into_iter().flatten()).collect();
    for (header, _) in &mut sections {
        (header.link, header.info, header.flags.0) =
            (0, 0, header.flags.0 & !(abi::SHF_INFO_LINK.0 | abi::SHF_LINK_ORDER.0));
    }
    if let Some(table) = headers.iter().find(|header| header.kind == abi::SHT_SYMTAB) {
        let old = SymbolTable::new(headers, table);
        let code = loaded.iter().rposition(Section::is_code).map_or(0, |index| index + 1);
        let NewSymbols { mut symbols, added_names } =
            symbols::follow(program, map, code, renumber(old, headers, &loaded), old.strings);
        symbols.sort_by_key(|symbol| !symbol.is_local());
        let (info, strings) = (symbols.partition_point(Symbol::is_local) as u32, headers[table.link as usize]);
        let entries: Vec<_> = symbols.iter().flat_map(|symbol| symbol.to_bytes()).collect();
        sections.push((Section { info, link: sections.len() as u32 + 2, ..table.in_output() }, vec![entries.into()]));
        sections.push((strings.in_output(), vec![strings.data.into(), added_names.into()]));
    }
    let mut segments = new.header.program_headers(LE, new.data)?.to_vec();
    segments.retain(|segment| matches!(segment.p_type.get(LE), abi::PT_LOAD | abi::PT_TLS));
    for segment in &mut segments {
        segment.p_offset.set(LE, segment.p_offset.get(LE) % segment.p_align.get(LE).clamp(1, 1 << 12));
        segment.p_filesz.set(LE, 0);
    }
    Ok(write_unloaded(*new.header, &segments, sections))
}

/// The file that dwz shares between several debug files may be named relative to the old one's folder.
fn content<'a>(header: &Section<'a>, file: &FoundFile) -> Pieces<'a> {
    let anchored = || {
        let (name, rest) = split_path(header.data).filter(|_| header.name == ".gnu_debugaltlink")?;
        let path = file.path.canonicalize().ok()?.parent()?.join(name).canonicalize().ok()?;
        Some([path.as_os_str().as_bytes(), rest].concat().into())
    };
    vec![anchored().unwrap_or(header.data.into())]
}

/// The symbols of the `old` sections, for a file that starts with the `loaded` ones.
fn renumber(symbols: SymbolTable, old: &[Section], loaded: &[Section<New>]) -> impl Iterator<Item = Symbol> {
    let successor = |old: Section<New>| {
        let stayed = loaded.iter().position(|new| new.addresses() == old.addresses() && new.flags == old.flags);
        let index = stayed.or_else(|| loaded.iter().position(|new| new.name == old.name))?;
        Some((index as u16 + 1, loaded[index].address.distance_from(old.address)))
    };
    let successors: Vec<_> = old.iter().map(Section::in_output).map(successor).collect();
    symbols.iter().filter_map(move |symbol| {
        let Some(index) = symbol.section_index() else { return Some(symbol) };
        let (section, shift) = (*successors.get(index)?)?;
        Some(Symbol { section, address: symbol.address.offset(shift), ..symbol })
    })
}
