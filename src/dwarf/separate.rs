//! Separate debug files. The output has a new build id, so the old file no longer belongs to it: it gets
//! `OUTPUT.debug` and a debug link to that.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::FileHeader;

use super::copies::Copies;
use super::sections::{Edit, Source, new_section};
use super::splice::Pieces;
use super::{Companion, Paths, STALE, Written};
use crate::elf::debug_sections::{read_unloaded, write_unloaded};
use crate::elf::{Elf, MappedFile, Output, Section, Symbol};
use crate::link::symbols;
use crate::map::AddressMap;
use crate::program::Program;

const LINK: &str = ".gnu_debuglink";
const SYSTEM_FOLDER: &str = "/usr/lib/debug";

pub struct DebugFile {
    path: PathBuf,
    data: MappedFile,
}

fn checksum(data: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(data);
    crc.sum().to_le_bytes()
}

/// Splits a path from what follows its terminator.
fn split_path(data: &[u8]) -> Option<(&Path, &[u8])> {
    let (name, rest) = data.split_at(memchr::memchr(0, data)?);
    Some((Path::new(OsStr::from_bytes(name)), rest))
}

/// The file name in the debug link.
pub fn linked_name<'a>(elf: &Elf<'a>) -> Option<&'a Path> {
    Some(split_path(elf.section(LINK)?.data)?.0)
}

/// Looks where gdb does: by build id, then by the debug link.
pub fn find(elf: &Elf, binary: &Path) -> Option<DebugFile> {
    let system = Path::new(SYSTEM_FOLDER);
    let mut places = Vec::new();
    if let Some((first, rest)) = elf.build_id().and_then(<[u8]>::split_first) {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        places.push(system.join(format!(".build-id/{first:02x}/{rest}.debug")));
    }
    let link = elf.section(LINK).and_then(|link| split_path(link.data));
    if let Some(((name, _), binary)) = link.zip(binary.canonicalize().ok()) {
        let folder = binary.parent()?;
        let mirror = system.join(folder.strip_prefix("/").ok()?);
        places.extend([folder.join(name), folder.join(".debug").join(name), mirror.join(name)]);
    }
    let belongs = |data: &[u8]| {
        let Ok((_, sections)) = read_unloaded(data) else { return false };
        let has_id = |id| sections.iter().any(|section| section.kind == abi::SHT_NOTE && section.data.ends_with(id));
        let is_stripped_code = sections.iter().any(Section::is_code) && !Source::is_in(&sections);
        !is_stripped_code
            && (elf.build_id().is_some_and(has_id) || link.is_some_and(|(_, rest)| rest.ends_with(&checksum(data))))
    };
    let open = |path: PathBuf| Some(DebugFile { data: MappedFile::open(&path).ok()?, path });
    places.into_iter().filter_map(open).find(|file| belongs(&file.data))
}

/// The link holds a checksum of the debug file, which in turn repeats the output's headers and build id. So the
/// output is written first, and the checksum filled in last.
pub fn write(
    program: &Program,
    mut output: Output,
    old: &DebugFile,
    paths: Paths,
    file: &mut File,
    written: &mut Written,
) -> Result<()> {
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
    let map = output.address_map()?;
    if !map.parts.is_empty() && Source::is_in(&read_unloaded(&old.data)?.1) {
        output.name_new_code_text();
    }
    output.write(file)?;

    // SAFETY: the file is ours alone until it gets its final name.
    let data = unsafe { memmap2::Mmap::map(&*file)? };
    let new = Elf::parse(&data)?;
    let bytes = debug_file(program, &map, &new, old, paths, written)?;
    let link = new.section(LINK).context("the debug link is missing")?;
    let checksum_at = link.offset + link.size - 4;
    drop(data);
    file.write_all_at(&checksum(&bytes), checksum_at)?;
    written.companions.push(Companion { path, source: old.path.clone(), bytes });
    Ok(())
}

fn debug_file(
    program: &Program,
    map: &AddressMap,
    new: &Elf,
    old: &DebugFile,
    paths: Paths,
    written: &mut Written,
) -> Result<Vec<u8>> {
    let (_, headers) = read_unloaded(&old.data)?;
    let is_kept =
        |header: &Section| !header.is_loaded() && header.kind == abi::SHT_PROGBITS && !STALE.contains(&header.name);
    let mut unloaded: Vec<_> =
        headers.iter().map(|&header| is_kept(&header).then(|| (header, content(&header, old)))).collect();
    let source = Source::new(&headers);
    for edit in source.update(&Copies::new(program, map), paths, written) {
        match edit {
            Edit::Replace(index, pieces) => unloaded[index] = Some((headers[index], pieces)),
            Edit::Remove(index) => unloaded[index] = None,
            Edit::Add(header, pieces) => unloaded.push(Some((header, pieces))),
        }
    }

    let loaded: Vec<_> = new.sections.iter().copied().filter(Section::is_loaded).collect();
    let outline = |&header: &Section<'_>| match header.kind {
        abi::SHT_NOTE => (header.kind, vec![header.data.to_vec().into()]),
        _ => (abi::SHT_NOBITS, Vec::new()),
    };
    let outlines = loaded.iter().zip(loaded.iter().map(outline));
    let mut sections: Vec<_> = outlines.map(|(&header, (kind, pieces))| (Section { kind, ..header }, pieces)).collect();
    sections.extend(unloaded.into_iter().flatten());
    for (header, _) in &mut sections {
        (header.link, header.info, header.flags.0) =
            (0, 0, header.flags.0 & !(abi::SHF_INFO_LINK.0 | abi::SHF_LINK_ORDER.0));
    }
    if let Some(table) = headers.iter().find(|header| header.kind == abi::SHT_SYMTAB) {
        let symbols::Table { mut symbols, added_names } = symbol_table(program, map, table, &headers, &loaded);
        symbols.sort_by_key(|symbol| !symbol.is_local());
        let (info, strings) = (symbols.partition_point(Symbol::is_local) as u32, headers[table.link as usize]);
        let entries: Vec<_> = symbols.iter().flat_map(|symbol| symbol.to_bytes()).collect();
        sections.push((Section { info, link: sections.len() as u32 + 2, ..*table }, vec![entries.into()]));
        sections.push((strings, vec![strings.data.into(), added_names.into()]));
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
fn content<'a>(header: &Section<'a>, file: &DebugFile) -> Pieces<'a> {
    let anchored = || {
        let (name, rest) = split_path(header.data).filter(|_| header.name == ".gnu_debugaltlink")?;
        let path = file.path.canonicalize().ok()?.parent()?.join(name).canonicalize().ok()?;
        Some([path.as_os_str().as_bytes(), rest].concat().into())
    };
    vec![anchored().unwrap_or(header.data.into())]
}

/// The symbols for a file that starts with the `loaded` sections.
fn symbol_table(
    program: &Program,
    map: &AddressMap,
    table: &Section,
    old: &[Section],
    loaded: &[Section],
) -> symbols::Table {
    let named = |name: &str| loaded.iter().position(|new| new.name == name);
    let successor = |old: &Section| {
        let stayed = loaded.iter().position(|new| new.addresses() == old.addresses() && new.flags == old.flags);
        stayed.or_else(|| named(old.name)).map(|index| (index + 1, loaded[index].address.wrapping_sub(old.address)))
    };
    let successors: Vec<_> = old.iter().map(successor).collect();
    let renumber = |symbol: Symbol| {
        let Some(index) = symbol.section_index() else { return Some(symbol) };
        let (section, shift) = (*successors.get(index)?)?;
        Some(Symbol { section: section as u16, address: symbol.address.wrapping_add(shift), ..symbol })
    };
    let renumbered = program.elf.symbols(table).filter_map(renumber).collect();
    let section = loaded.iter().rposition(Section::is_code).map_or(0, |index| index + 1);
    symbols::follow(program, map, section, renumbered, old[table.link as usize].data)
}
