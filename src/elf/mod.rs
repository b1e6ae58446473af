//! The mapped input, and the writing of an output that extends it.

pub mod debug_sections;
mod output;
mod relocations;
mod symbols;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::{FileHeader, NoteIterator};

pub use output::{Demand, Output, Patch};
pub use relocations::{Relocation, RelocationKind};
pub use symbols::Symbol;

type Header = abi::FileHeader64<LE>;

/// The section that holds the copied code.
pub const NEW_CODE_SECTION: &str = ".text.relayout";
/// The name of the old `.text` in a file whose copied code has taken that name.
pub const OLD_TEXT_SECTION: &str = ".old.text";

/// The most address space that a binary may span, zero-filled data aside. New code has to reach all of it
/// with 32-bit displacements.
pub const MAX_IMAGE_SIZE: u64 = 1 << 31;

/// The bytes of a file, mapped read-only.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            // Asked first, since opening a pipe would block.
            ensure!(path.metadata()?.is_file(), "not a regular file");
            // SAFETY: like a linker, we rely on nobody rewriting an input while it is being read.
            Ok(Self(unsafe { Mmap::map(&File::open(path)?)? }))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Gives the pages read so far back to the kernel; they return when touched.
    pub fn release(&self) {
        // SAFETY: the mapping is read-only and backed by the file, so its content does not change.
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

impl std::ops::Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub kind: abi::ProgramType,
    pub flags: abi::ProgramFlags,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.memory_size
    }

    pub fn has(&self, flag: abi::ProgramFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Section<'a> {
    pub name: &'a str,
    pub kind: abi::SectionType,
    pub flags: abi::SectionFlags,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
    pub info: u32,
    pub align: u64,
    pub entry_size: u64,
    /// The bytes as stored: still compressed, and empty for a zero-filled section.
    pub data: &'a [u8],
}

impl Section<'_> {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.size
    }

    pub fn has(&self, flag: abi::SectionFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    pub fn is_loaded(&self) -> bool {
        self.has(abi::SHF_ALLOC)
    }

    pub fn is_code(&self) -> bool {
        self.is_loaded() && self.has(abi::SHF_EXECINSTR) && !self.data.is_empty()
    }
}

/// One entry of the dynamic section.
#[derive(Clone, Copy, Debug)]
pub struct Dynamic {
    pub tag: abi::DynamicTag,
    pub value: u64,
    /// The address of `value`.
    pub place: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Note<'a> {
    pub owner: &'a [u8],
    pub kind: u32,
    pub body: &'a [u8],
}

/// A linked 64-bit little-endian ELF file whose headers are in bounds and agree with each other.
pub struct Elf<'a> {
    pub data: &'a [u8],
    pub header: &'a Header,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section<'a>>,
    pub dynamic: Vec<Dynamic>,
    loads: Vec<Segment>,
}

impl<'a> Elf<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        ensure!(!data.starts_with(b"#!"), "this is a script, not an ELF binary; name the program that it runs");
        ensure!(data.starts_with(&abi::ELFMAG), "not an ELF file");
        ensure!(data.get(4..6).is_none_or(|id| id == [2, 1]), "only 64-bit little-endian ELF files are supported");
        let header = Header::parse(data).context("truncated or corrupt ELF header")?;
        match header.e_type.get(LE) {
            abi::ET_EXEC | abi::ET_DYN => {}
            abi::ET_REL => bail!("this is a relocatable object file; link it first"),
            _ => bail!("neither an executable nor a shared library"),
        }
        let segments = read_segments(header, data)?;
        let loads: Vec<_> = segments.iter().copied().filter(|segment| segment.kind == abi::PT_LOAD).collect();
        ensure!(!loads.is_empty(), "corrupt ELF file: nothing is loaded");
        ensure!(
            loads.is_sorted_by(|low, high| low.addresses().end <= high.address),
            "corrupt ELF file: loaded segments overlap or are out of order"
        );
        let sections = read_sections(header, data)?;
        let mut elf = Self { data, header, segments, sections, dynamic: Vec::new(), loads };
        let span = elf.image().end - elf.image().start;
        ensure!(span < MAX_IMAGE_SIZE, "the loaded image spans {span} bytes; the limit is 2 GiB");
        for section in elf.sections.iter().filter(|section| section.is_loaded() && !section.data.is_empty()) {
            ensure!(
                elf.bytes(section.addresses()).is_some_and(|bytes| std::ptr::eq(bytes, section.data)),
                "corrupt ELF file: section {} is not where the program headers load it",
                section.name
            );
        }
        elf.dynamic = elf.read_dynamic();
        Ok(elf)
    }

    fn read_dynamic(&self) -> Vec<Dynamic> {
        let Some(segment) = self.segment(abi::PT_DYNAMIC) else { return Vec::new() };
        (0..segment.file_size / 16)
            .map(|index| segment.address + index * 16)
            .map_while(|at| {
                let tag = abi::DynamicTag(self.u64_at(at)? as i64);
                Some(Dynamic { tag, value: self.u64_at(at + 8)?, place: at + 8 })
            })
            .take_while(|entry| entry.tag != abi::DT_NULL)
            .collect()
    }

    pub fn machine(&self) -> abi::Machine {
        self.header.e_machine.get(LE)
    }

    pub fn entry(&self) -> u64 {
        self.header.e_entry.get(LE)
    }

    /// Whether the file can load anywhere, so that every stored address has a relocation.
    pub fn is_position_independent(&self) -> bool {
        self.header.e_type.get(LE) == abi::ET_DYN
    }

    /// The `PT_LOAD` segments, in address order.
    pub fn loads(&self) -> &[Segment] {
        &self.loads
    }

    /// The addresses from the first to the last byte that is loaded from the file.
    pub fn image(&self) -> Range<u64> {
        let start = self.loads[0].address;
        let stored = self.loads.iter().filter(|load| load.file_size > 0);
        start..stored.map(|load| load.address + load.file_size).max().unwrap_or(start)
    }

    pub fn segment(&self, kind: abi::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub fn section_index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.name == name)
    }

    pub fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.section_index(name).map(|index| &self.sections[index])
    }

    /// The section with the copied code, in a file that we have written.
    pub fn new_code(&self) -> Option<&Section<'a>> {
        self.section(NEW_CODE_SECTION).or_else(|| self.section(OLD_TEXT_SECTION).and(self.section(".text")))
    }

    pub fn dynamic_value(&self, tag: abi::DynamicTag) -> Option<u64> {
        self.dynamic.iter().find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    fn load_at(&self, address: u64) -> Option<&Segment> {
        self.loads.iter().find(|load| address.wrapping_sub(load.address) < load.file_size)
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.load_at(address).map(|load| load.offset + (address - load.address))
    }

    /// The stored bytes from `address` to the end of its segment.
    pub fn bytes_from(&self, address: u64) -> Option<&'a [u8]> {
        let load = self.load_at(address)?;
        self.data.get((load.offset + (address - load.address)) as usize..(load.offset + load.file_size) as usize)
    }

    pub fn bytes(&self, addresses: Range<u64>) -> Option<&'a [u8]> {
        self.bytes_from(addresses.start)?.get(..addresses.end.checked_sub(addresses.start)? as usize)
    }

    pub fn i32_at(&self, address: u64) -> Option<i32> {
        self.bytes_from(address)?.first_chunk().copied().map(i32::from_le_bytes)
    }

    pub fn u64_at(&self, address: u64) -> Option<u64> {
        self.bytes_from(address)?.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// Whether the program cannot write to `address` once the loader has finished.
    pub fn is_read_only(&self, address: u64) -> bool {
        self.load_at(address).is_some_and(|load| !load.has(abi::PF_W))
            || self.segment(abi::PT_GNU_RELRO).is_some_and(|relro| {
                // The loader seals whole pages.
                (relro.address..relro.addresses().end / 4096 * 4096).contains(&address)
            })
    }

    /// Whether the section is one of those that the dynamic loader finds by their tags.
    pub fn is_loader_table(&self, section: &Section) -> bool {
        use abi::{SHT_DYNSYM, SHT_GNU_HASH, SHT_GNU_VERDEF, SHT_GNU_VERNEED, SHT_GNU_VERSYM, SHT_HASH};
        let symbols = [SHT_HASH, SHT_GNU_HASH, SHT_DYNSYM, SHT_GNU_VERSYM, SHT_GNU_VERNEED, SHT_GNU_VERDEF];
        let others = [abi::SHT_STRTAB, abi::SHT_RELA, abi::SHT_RELR];
        !self.dynamic.is_empty() && (symbols.contains(&section.kind) || others.contains(&section.kind))
    }

    /// Whether the section holds the name of the dynamic loader.
    pub fn is_interpreter(&self, section: &Section) -> bool {
        self.segment(abi::PT_INTERP).is_some_and(|interpreter| interpreter.address == section.address)
    }

    /// The file offset of bytes borrowed from this file.
    pub fn offset_of(&self, bytes: &[u8]) -> u64 {
        (bytes.as_ptr().addr() - self.data.as_ptr().addr()) as u64
    }

    /// The well-formed notes of all note sections.
    pub fn notes(&self) -> impl Iterator<Item = Note<'a>> {
        let sections = self.sections.iter().filter(|section| section.kind == abi::SHT_NOTE);
        sections.filter_map(|section| NoteIterator::<Header>::new(LE, section.align, section.data).ok()).flat_map(
            |mut notes| {
                std::iter::from_fn(move || notes.next().ok()?).map(|note| Note {
                    owner: note.name(),
                    kind: note.n_type(LE).0,
                    body: note.desc(),
                })
            },
        )
    }

    pub fn build_id(&self) -> Option<&'a [u8]> {
        self.notes().find(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_BUILD_ID.0).map(|note| note.body)
    }

    /// The bits of a GNU property of four bytes; none if the file lacks it.
    pub fn property(&self, kind: u32) -> u32 {
        let notes = self.notes().filter(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_PROPERTY_TYPE_0.0);
        let mut properties = notes.flat_map(|note| (0..note.body.len()).step_by(8).map(move |at| &note.body[at..]));
        let start = [kind, 4].map(u32::to_le_bytes);
        properties
            .find_map(|rest| rest.strip_prefix(start.as_flattened())?.first_chunk().copied())
            .map_or(0, u32::from_le_bytes)
    }

    /// The statically defined tracing probes (USDT), each with the address of its `nop`.
    pub fn probes(&self) -> impl Iterator<Item = (u64, Note<'a>)> {
        let probes = self.notes().filter(|note| note.owner == b"stapsdt");
        probes.filter_map(|note| Some((u64::from_le_bytes(*note.body.first_chunk()?), note)))
    }

    /// How many bytes follow everything that the headers describe, zeros aside.
    pub fn trailing_bytes(&self) -> usize {
        let table_end = self.header.e_shoff.get(LE) + self.sections.len() as u64 * 64;
        let sections = self.sections.iter().filter(|section| !section.data.is_empty());
        let ends = sections.map(|section| section.offset + section.size);
        let end = ends.chain(self.loads.iter().map(|load| load.offset + load.file_size)).fold(table_end, u64::max);
        let rest = self.data.get(end as usize..).unwrap_or_default();
        rest.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
    }
}

/// Addresses stay far enough below 2^64 that adding a size or a displacement to one cannot overflow.
pub const ADDRESS_LIMIT: u64 = 1 << 56;

fn stored(data: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    if size == 0 { Some(&[]) } else { data.get(offset as usize..)?.get(..size as usize) }
}

fn read_segments(header: &Header, data: &[u8]) -> Result<Vec<Segment>> {
    let headers = header.program_headers(LE, data).context("truncated or corrupt program headers")?;
    let read = |(index, raw): (usize, &abi::ProgramHeader64<LE>)| {
        let segment = Segment {
            kind: raw.p_type.get(LE),
            flags: raw.p_flags.get(LE),
            offset: raw.p_offset.get(LE),
            address: raw.p_vaddr.get(LE),
            file_size: raw.p_filesz.get(LE),
            memory_size: raw.p_memsz.get(LE),
            align: raw.p_align.get(LE),
        };
        ensure!(
            stored(data, segment.offset, segment.file_size).is_some(),
            "truncated or corrupt: segment {index} lies beyond the end of the file"
        );
        ensure!(
            segment.address.max(segment.memory_size).max(segment.offset) < ADDRESS_LIMIT,
            "segment {index} lies outside a program's address space"
        );
        let is_sound = segment.file_size <= segment.memory_size
            && segment.align.max(1).is_power_of_two()
            && segment.align <= 1 << 30;
        ensure!(segment.kind != abi::PT_LOAD || is_sound, "corrupt ELF file: bad size or alignment of segment {index}");
        Ok(segment)
    };
    headers.iter().enumerate().map(read).collect()
}

fn read_sections<'a>(header: &Header, data: &'a [u8]) -> Result<Vec<Section<'a>>> {
    let table = header.sections(LE, data).context("truncated or corrupt section headers")?;
    ensure!(!table.is_empty(), "the file has no section headers");
    ensure!(table.len() < 65000, "the file has {} sections; the limit is 65,000", table.len());
    let read = |raw: &abi::SectionHeader64<LE>| {
        let name = str::from_utf8(table.section_name(LE, raw).context("corrupt section name")?);
        let mut section = Section {
            name: name.context("corrupt section name")?,
            kind: raw.sh_type.get(LE),
            flags: raw.sh_flags.get(LE),
            address: raw.sh_addr.get(LE),
            offset: raw.sh_offset.get(LE),
            size: raw.sh_size.get(LE),
            link: raw.sh_link.get(LE),
            info: raw.sh_info.get(LE),
            align: raw.sh_addralign.get(LE).max(1),
            entry_size: raw.sh_entsize.get(LE),
            data: &[],
        };
        let is_sound = section.address.max(section.size).max(section.offset) < ADDRESS_LIMIT
            && section.align <= 1 << 30
            && (section.link as usize) < table.len();
        ensure!(is_sound, "corrupt header of section {}", section.name);
        if !matches!(section.kind, abi::SHT_NOBITS | abi::SHT_NULL) {
            section.data = stored(data, section.offset, section.size).with_context(|| {
                format!("truncated or corrupt: section {} lies beyond the end of the file", section.name)
            })?;
        }
        Ok(section)
    };
    table.iter().map(read).collect()
}
