//! The functions that an ordinary compiler has built without unwind entries.
//!
//! Runtimes that look return addresses up in tables of their own have no unwind entries either, and nothing in their code
//! shows that. So it takes evidence of where a function comes from: its debug information, or the names of source files
//! in the symbol table.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use gimli::{AttributeValue, constants as dw};
use object::elf as abi;
use rustc_hash::FxHashSet;

use crate::address::{OldAddr, RangeMap, bytes};
use crate::arch::Abi;
use crate::elf::Elf;
use crate::unwind::frames::Frames;
use crate::unwind::rows;

/// Start files are built in a way of their own. These are their sources, or their objects if they name none.
const START_FILES: [&[u8]; 9] = [
    b"crtstuff.c",
    b"crtbegin.c",
    b"crtend.c",
    b"init.c",
    b"abi-note.c",
    b"elf-init.c",
    b"static-reloc.c",
    b"crti.o",
    b"crtn.o",
];

/// Code of a known compiler, with the bounds that it has recorded.
pub struct Compiled {
    pub code: Range<OldAddr>,
    /// Whether it starts in the state that a call leaves, unless only its name can tell.
    pub is_entry: Option<bool>,
}

/// A symbol of a function, with the name and the number of its `STT_FILE` group if it is local.
pub struct SizedSymbol<'a> {
    pub code: Range<OldAddr>,
    pub is_main: bool,
    pub file: &'a [u8],
    pub group: u32,
    pub has_unwind_entry: bool,
}

/// Those that `.debug_frame` describes within units of C, C++ or Rust. Debug information that is damaged shows none.
pub fn by_debug_information(elf: &Elf, abi: &Abi) -> Vec<Compiled> {
    let find = || -> Result<_> {
        let data = elf.debug_section(".debug_frame")?;
        let frames = Frames::parse_debug(&data)?;
        let units = if frames.fdes.is_empty() { RangeMap::default() } else { code_of_known_compilers(elf)? };
        let known = frames.fdes.iter().filter(|fde| units.at(fde.code.start).is_some());
        let is_entry = |fde| Some(rows::starts_like_function(&frames, fde, abi.stack_pointer, abi.entry_frame_size));
        Ok(known.map(|fde| Compiled { code: fde.code.clone(), is_entry: is_entry(fde) }).collect())
    };
    find().unwrap_or_default()
}

fn code_of_known_compilers(elf: &Elf) -> Result<RangeMap<Range<OldAddr>>> {
    use gimli::SectionId::{DebugAbbrev, DebugAddr, DebugInfo, DebugLine, DebugLineStr, DebugRanges, DebugRngLists};
    use gimli::SectionId::{DebugStr, DebugStrOffsets};
    const NEEDED: [gimli::SectionId; 9] = [
        DebugAbbrev,
        DebugAddr,
        DebugInfo,
        DebugLine,
        DebugLineStr,
        DebugRanges,
        DebugRngLists,
        DebugStr,
        DebugStrOffsets,
    ];
    let load =
        |id: gimli::SectionId| if NEEDED.contains(&id) { elf.debug_section(id.name()) } else { Ok(Cow::default()) };
    let sections = gimli::DwarfSections::load(load)?;
    let dwarf = sections.borrow(|data| bytes(data));
    let (mut headers, mut code) = (dwarf.units(), Vec::new());
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let root = unit.entry(unit.header.root_offset())?;
        let producer = root.attr_value(dw::DW_AT_producer).and_then(|text| dwarf.attr_string(&unit, text).ok());
        let is_assembly =
            root.attr_value(dw::DW_AT_language) == Some(AttributeValue::Language(dw::DW_LANG_Mips_Assembler));
        let has = |sign: &[u8]| producer.is_some_and(|text| memchr::memmem::find(text.slice(), sign).is_some());
        if !is_assembly && (has(b"GNU C") || has(b"GNU GIMPLE") || has(b"clang version") || has(b"rustc version")) {
            let mut ranges = dwarf.unit_ranges(&unit)?;
            while let Some(range) = ranges.next()? {
                code.push(OldAddr::new(range.begin)..OldAddr::new(range.end));
            }
        }
    }
    Ok(RangeMap::new(code))
}

fn has_extension(file: &[u8], extensions: &[&str]) -> bool {
    let own = file.rsplit(|&byte| byte == b'.').next().filter(|own| own.len() < file.len());
    own.is_some_and(|own| extensions.iter().any(|extension| extension.as_bytes() == own))
}

/// The last two are what link-time optimization leaves.
fn is_source(file: &[u8]) -> bool {
    (has_extension(file, &["c", "cc", "cpp", "cxx", "C"]) && !START_FILES.contains(&file))
        || file == b"<artificial>"
        || file == b"ld-temp.o"
}

/// The local functions of C and C++ files in which none has an unwind entry. Nothing ties a global symbol to its file, so
/// those count only if the whole program is built that way, and by no other compiler.
pub fn by_symbols(elf: &Elf, mut functions: Vec<SizedSymbol>) -> Vec<Compiled> {
    let table = elf.symbols(abi::SHT_SYMTAB);
    // The verifier needs the symbols too, so those of a debug file are not enough.
    if table.is_empty() || functions.iter().all(|function| function.has_unwind_entry) {
        return Vec::new();
    }
    let files: Vec<_> = table.iter().filter(|it| it.kind() == abi::STT_FILE).map(|it| table.name(&it)).collect();
    // GNU ld starts a group for each object, and a nameless one for itself. Other linkers list their own symbols, and
    // those of an object that names no source, under the name of the file before.
    let are_groups_true = files.iter().any(|file| file.is_empty());
    if !are_groups_true && !elf.needs_libraries() {
        set_libraries_apart(&mut functions);
    }
    let (described, bare): (Vec<_>, Vec<_>) = functions.iter().partition(|function| function.has_unwind_entry);
    let mixed: FxHashSet<_> = described.iter().map(|function| function.group).collect();
    let own = |all: &[&SizedSymbol]| all.iter().filter(|function| function.is_main || is_source(function.file)).count();
    let is_start = |function: &&SizedSymbol| function.code.start == elf.entry() || START_FILES.contains(&function.file);
    let is_usual = described.iter().all(is_start)
        || (own(&bare) > own(&described) && (are_groups_true || bare.iter().any(|function| function.is_main)));
    let is_compiled = |function: &SizedSymbol| {
        is_source(function.file) && !mixed.contains(&function.group) && (are_groups_true || is_usual)
    };
    let takes_globals = is_usual
        && bare.iter().all(|function| function.file.is_empty() || is_compiled(function) || is_start(function))
        && has_only_known_sources(elf, &files);
    let known =
        bare.into_iter().filter(|function| is_compiled(function) || (takes_globals && function.file.is_empty()));
    known.map(|function| Compiled { code: function.code.clone(), is_entry: None }).collect()
}

/// In a static link the objects of the C library, which name no source, follow the program's last file and seem to be
/// part of it. An object has unwind entries throughout or not at all, so they start with the first function that has one.
/// `functions` are by address.
fn set_libraries_apart(functions: &mut [SizedSymbol]) {
    let last = functions.iter().filter(|function| is_source(function.file)).map(|function| function.group).max();
    let group = functions.iter_mut().filter(|function| Some(function.group) == last);
    for function in group.skip_while(|function| !function.has_unwind_entry) {
        (function.file, function.group) = (b"library.o", u32::MAX);
    }
}

fn has_only_known_sources(elf: &Elf, files: &[&[u8]]) -> bool {
    let comment = elf.section(".comment").map_or(&[][..], |found| found.data);
    let is_known =
        |file: &[u8]| file.is_empty() || is_source(file) || has_extension(file, &["c", "o", "os", "oS", "s", "S"]);
    [&b"GCC:"[..], b"clang version"].iter().any(|sign| memchr::memmem::find(comment, sign).is_some())
        && files.iter().copied().any(is_source)
        && files.iter().copied().all(is_known)
}
