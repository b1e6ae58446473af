//! Separate debug files. The output has a new build id, so the old file no longer belongs to it: it gets
//! `OUTPUT.debug`, or a file that is named by that id, and a debug link.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::FileHeader;

use super::files::{DebugFiles, Paths};
use super::sections::{SectionEdit, has_dwarf, new_section};
use crate::address::{FileOffset, New};
use crate::elf::debug_sections::Pieces;
use crate::elf::debug_sections::{read_unloaded, write_unloaded};
use crate::elf::{Elf, FoundFile, MappedFile, Output, Section, Symbol, SymbolTable};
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

/// Where a folder keeps the debug file for a build id.
pub fn by_build_id(folder: &Path, id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(folder.join(format!(".build-id/{first:02x}/{rest}.debug")))
}

/// Where gdb looks below its `root` for debug files: by build id, then by the debug link.
fn places(elf: &Elf, binary: &Path, root: &Path) -> Vec<PathBuf> {
    let mut places = Vec::from_iter(elf.build_id().and_then(|id| by_build_id(root, id)));
    if let Some(((name, _), binary)) = link(elf).zip(binary.canonicalize().ok())
        && let Some(folder) = binary.parent()
    {
        let mirror = root.join(folder.strip_prefix("/").unwrap_or(folder));
        places.extend([folder, &folder.join(".debug"), &mirror, root].map(|folder| folder.join(name)));
    }
    places
}

/// Whether `data` is a debug file for `elf`. Without a build id or a link, only the sections can tell.
fn belongs(elf: &Elf, data: &[u8]) -> bool {
    let Ok((_, sections)) = read_unloaded(data) else { return false };
    let has_id = |id| sections.iter().any(|section| section.kind == abi::SHT_NOTE && section.data.ends_with(id));
    let outline = |sections: &[Section]| -> Vec<_> {
        sections.iter().filter(|section| section.is_loaded()).map(Section::addresses).collect()
    };
    let is_stripped_code = sections.iter().any(Section::is_code) && !has_dwarf(&sections);
    !is_stripped_code
        && match (elf.build_id(), link(elf)) {
            (None, None) => outline(&sections) == outline(&elf.sections),
            (id, link) => id.is_some_and(has_id) || link.is_some_and(|(_, rest)| rest.ends_with(&checksum(data))),
        }
}

/// A folder that is given may be the root of an unpacked package.
pub fn find(elf: &Elf, binary: &Path, given: &DebugFiles) -> Option<FoundFile> {
    let below = |given: &PathBuf| [given.clone(), given.join(SYSTEM_FOLDER.trim_start_matches('/'))];
    let roots = given.input.iter().flat_map(below).chain([SYSTEM_FOLDER.into()]);
    let places = given.input.iter().cloned().chain(roots.flat_map(|root| places(elf, binary, &root)));
    places.filter_map(FoundFile::open).find(|file| belongs(elf, &file.data))
}

/// Fails if what is `given` cannot serve, so that this shows before a long training.
pub fn check_given(elf: &Elf, binary: &Path, given: &DebugFiles) -> Result<()> {
    if let Some(file) = given.input.as_deref().filter(|input| !input.is_dir()) {
        let name = binary.file_name().unwrap_or_default().display();
        ensure!(belongs(elf, &MappedFile::open(file)?), "{} is no debug file of this build of {name}", file.display());
    }
    let Some(folder) = &given.output else { return Ok(()) };
    ensure!(folder.is_dir() || !folder.exists(), "cannot write debug files into {}: it is no folder", folder.display());
    Ok(())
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
    let mut sections: Vec<_> = loaded.iter().map(without_image).chain(unloaded.into_iter().flatten()).collect();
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
    write_debug_file(new, sections)
}

/// The debug file for an output that holds its DWARF itself.
pub fn extract(new: &Elf<New>) -> Result<Vec<u8>> {
    write_debug_file(new, new.sections.iter().skip(1).map(without_image).collect())
}

/// Of what is loaded, a debug file has only the headers and the notes.
fn without_image<'a>(&header: &Section<'a, New>) -> (Section<'a, New>, Pieces<'a>) {
    if header.is_loaded() && header.kind != abi::SHT_NOTE {
        return (Section { kind: abi::SHT_NOBITS, ..header }, Vec::new());
    }
    (header, vec![header.data.into()])
}

fn write_debug_file(new: &Elf<New>, sections: Vec<(Section<New>, Pieces)>) -> Result<Vec<u8>> {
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
