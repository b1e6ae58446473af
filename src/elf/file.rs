//! A linked ELF file, read in place.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::{FileHeader, NoteIterator};

use super::headers::{Header, Section, Segment, read_sections, read_segments};
use super::mapped::MappedFile;
use crate::address::{Addr, AddrRange, Cursor, FileOffset, Old, Space};

/// The section that holds the copied code.
pub const NEW_CODE_SECTION: &str = ".text.relayout";
/// The name of the old `.text` in a file whose copied code has taken that name.
pub const OLD_TEXT_SECTION: &str = ".old.text";

/// The most address space that a binary may span, zero-filled data aside. New code has to reach all of it
/// with 32-bit displacements.
const MAX_IMAGE_SIZE: u64 = 1 << 31;

/// One entry of the dynamic section.
#[derive(Clone, Copy, Debug)]
pub struct Dynamic<S: Space> {
    pub tag: abi::DynamicTag,
    pub value: u64,
    /// The address of `value`.
    pub place: Addr<S>,
}

impl<S: Space> Dynamic<S> {
    /// The value, for a tag that names something in memory.
    pub fn address(&self) -> Addr<S> {
        Addr::new(self.value)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Note<'a> {
    pub owner: &'a [u8],
    pub kind: u32,
    pub body: &'a [u8],
}

/// A linked 64-bit little-endian ELF file whose headers are in bounds and agree with each other. It is an
/// input unless `S` says otherwise.
pub struct Elf<'a, S: Space = Old> {
    pub(crate) data: &'a [u8],
    pub(crate) header: &'a Header,
    pub(crate) segments: Vec<Segment<S>>,
    pub(crate) sections: Vec<Section<'a, S>>,
    pub(crate) dynamic: Vec<Dynamic<S>>,
    loads: Vec<Segment<S>>,
    mapping: Option<&'a MappedFile>,
}

impl<'a, S: Space> Elf<'a, S> {
    /// Reads the headers of the file with these bytes.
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
        let mut elf = Self { data, header, segments, sections, dynamic: Vec::new(), loads, mapping: None };
        let span = elf.image().size();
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

    /// Like [`Elf::parse`], for work that is to hold only a part of the file in memory at a time.
    pub(crate) fn of_file(file: &'a MappedFile) -> Result<Self> {
        Ok(Self { mapping: Some(file), ..Self::parse(file)? })
    }

    /// Lets the kernel take back the pages of a mapped file. They return when touched.
    pub(crate) fn release(&self) {
        self.release_part(self.data);
    }

    pub(crate) fn release_part(&self, bytes: &[u8]) {
        self.mapping.into_iter().for_each(|file| file.release_part(bytes));
    }

    /// For passes over functions that lie all over the file: now and then, all its pages are released.
    pub(crate) fn note_reading(&self, bytes: u64) {
        self.mapping.into_iter().for_each(|file| file.note_reading(bytes));
    }

    fn read_dynamic(&self) -> Vec<Dynamic<S>> {
        let Some(segment) = self.segment(abi::PT_DYNAMIC) else { return Vec::new() };
        (segment.address.span(segment.file_size / 16 * 16).every(16))
            .map_while(|at| {
                let tag = abi::DynamicTag(self.u64_at(at)? as i64);
                Some(Dynamic { tag, value: self.u64_at(at + 8)?, place: at + 8 })
            })
            .take_while(|entry| entry.tag != abi::DT_NULL)
            .collect()
    }

    pub(crate) fn machine(&self) -> abi::Machine {
        self.header.e_machine.get(LE)
    }

    pub(crate) fn entry(&self) -> Addr<S> {
        Addr::new(self.header.e_entry.get(LE))
    }

    /// Whether the file can load anywhere, so that every stored address has a relocation.
    pub(crate) fn is_position_independent(&self) -> bool {
        self.header.e_type.get(LE) == abi::ET_DYN
    }

    /// Whether it is a program, and no library.
    pub(crate) fn is_executable(&self) -> bool {
        let is_pie = self.dynamic_value(abi::DT_FLAGS_1).is_some_and(|flags| flags & abi::DF_1_PIE.0 != 0);
        is_pie || !self.is_position_independent()
    }

    /// Whether it is a program that starts without a dynamic linker.
    pub(crate) fn is_static(&self) -> bool {
        self.is_executable() && self.segment(abi::PT_INTERP).is_none()
    }

    /// Whether it names any library. Otherwise what it has of the C library is linked in.
    pub(crate) fn needs_libraries(&self) -> bool {
        self.dynamic_value(abi::DT_NEEDED).is_some()
    }

    /// The `PT_LOAD` segments, in address order.
    pub(crate) fn loads(&self) -> &[Segment<S>] {
        &self.loads
    }

    /// The addresses from the first to the last byte that is loaded from the file.
    pub(crate) fn image(&self) -> Range<Addr<S>> {
        let start = self.loads[0].address;
        let stored = self.loads.iter().filter(|load| load.file_size > 0);
        start..stored.map(|load| load.address + load.file_size).max().unwrap_or(start)
    }

    /// The end of all that is loaded, zero-filled data included.
    pub(crate) fn end(&self) -> Addr<S> {
        self.loads[self.loads.len() - 1].addresses().end
    }

    pub(crate) fn segment(&self, kind: abi::ProgramType) -> Option<&Segment<S>> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub(crate) fn section_index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.name == name)
    }

    pub(crate) fn section(&self, name: &str) -> Option<&Section<'a, S>> {
        self.section_index(name).map(|index| &self.sections[index])
    }

    /// The section with the copied code, in a file that we have written.
    pub(crate) fn new_code(&self) -> Option<&Section<'a, S>> {
        self.section(NEW_CODE_SECTION).or_else(|| self.section(OLD_TEXT_SECTION).and(self.section(".text")))
    }

    pub(crate) fn dynamic_value(&self, tag: abi::DynamicTag) -> Option<u64> {
        self.dynamic.iter().find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    pub(crate) fn dynamic_address(&self, tag: abi::DynamicTag) -> Option<Addr<S>> {
        self.dynamic_value(tag).map(Addr::new)
    }

    #[inline]
    fn load_at(&self, address: Addr<S>) -> Option<&Segment<S>> {
        self.loads.iter().find(|load| (address.distance_from(load.address) as u64) < load.file_size)
    }

    pub(crate) fn file_offset(&self, address: Addr<S>) -> Option<FileOffset> {
        self.load_at(address).map(|load| load.offset + (address - load.address))
    }

    /// Where the byte at `offset` is loaded.
    pub(crate) fn address_of(&self, offset: FileOffset) -> Option<Addr<S>> {
        let load = self.loads.iter().find(|load| load.offsets().contains(&offset))?;
        Some(load.address + (offset - load.offset))
    }

    /// The stored bytes from `address` to the end of its segment.
    pub(crate) fn bytes_from(&self, address: Addr<S>) -> Option<&'a [u8]> {
        let load = self.load_at(address)?;
        self.data.get((load.offset + (address - load.address)).index()..load.offsets().end.index())
    }

    pub(crate) fn bytes(&self, addresses: Range<Addr<S>>) -> Option<&'a [u8]> {
        self.bytes_from(addresses.start)?.get(..addresses.end.distance_from(addresses.start) as usize)
    }

    pub(crate) fn cursor(&self, address: Addr<S>) -> Result<Cursor<'a, S>> {
        Ok(Cursor::new(self.bytes_from(address).context("an address lies outside the file")?, address))
    }

    pub(crate) fn i32_at(&self, address: Addr<S>) -> Option<i32> {
        self.bytes_from(address)?.first_chunk().copied().map(i32::from_le_bytes)
    }

    pub(crate) fn u64_at(&self, address: Addr<S>) -> Option<u64> {
        self.bytes_from(address)?.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The word at `place`, taken for an address.
    pub(crate) fn address_at(&self, place: Addr<S>) -> Option<Addr<S>> {
        self.u64_at(place).map(Addr::new)
    }

    /// Where the 32-bit word at `place` leads, taken for a distance from `base`.
    pub(crate) fn relative_at(&self, place: Addr<S>, base: Addr<S>) -> Option<Addr<S>> {
        self.i32_at(place).map(|distance| base.offset(distance))
    }

    /// Whether the program cannot write to `address` once the loader has finished.
    pub(crate) fn is_read_only(&self, address: Addr<S>) -> bool {
        self.load_at(address).is_some_and(|load| !load.has(abi::PF_W))
            || self.segment(abi::PT_GNU_RELRO).is_some_and(|relro| {
                // The loader seals whole pages.
                (relro.address..relro.addresses().end.align_down(4096)).contains(&address)
            })
    }

    /// Whether the section is one of those that the dynamic loader finds by their tags.
    pub(crate) fn is_loader_table(&self, section: &Section<S>) -> bool {
        use abi::{SHT_DYNSYM, SHT_GNU_HASH, SHT_GNU_VERDEF, SHT_GNU_VERNEED, SHT_GNU_VERSYM, SHT_HASH};
        let symbols = [SHT_HASH, SHT_GNU_HASH, SHT_DYNSYM, SHT_GNU_VERSYM, SHT_GNU_VERNEED, SHT_GNU_VERDEF];
        let others = [abi::SHT_STRTAB, abi::SHT_RELA, abi::SHT_RELR, abi::SHT_ANDROID_RELA, abi::SHT_ANDROID_RELR];
        !self.dynamic.is_empty() && (symbols.contains(&section.kind) || others.contains(&section.kind))
    }

    /// Whether the section holds the name of the dynamic loader.
    pub(crate) fn is_interpreter(&self, section: &Section<S>) -> bool {
        self.segment(abi::PT_INTERP).is_some_and(|interpreter| interpreter.address == section.address)
    }

    /// The file offset of bytes borrowed from this file.
    pub(crate) fn offset_of(&self, bytes: &[u8]) -> FileOffset {
        FileOffset::new((bytes.as_ptr().addr() - self.data.as_ptr().addr()) as u64)
    }

    /// The well-formed notes of all note sections.
    pub(crate) fn notes(&self) -> impl Iterator<Item = Note<'a>> {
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

    pub(crate) fn build_id(&self) -> Option<&'a [u8]> {
        self.notes().find(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_BUILD_ID.0).map(|note| note.body)
    }

    /// The bits of a GNU property of four bytes; none if the file lacks it.
    pub(crate) fn property(&self, kind: u32) -> u32 {
        let notes = self.notes().filter(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_PROPERTY_TYPE_0.0);
        let mut properties = notes.flat_map(|note| (0..note.body.len()).step_by(8).map(move |at| &note.body[at..]));
        let start = [kind, 4].map(u32::to_le_bytes);
        properties
            .find_map(|rest| rest.strip_prefix(start.as_flattened())?.first_chunk().copied())
            .map_or(0, u32::from_le_bytes)
    }

    /// The statically defined tracing probes (USDT), each with the address of its `nop`.
    pub(crate) fn probes(&self) -> impl Iterator<Item = (Addr<S>, Note<'a>)> {
        let probes = self.notes().filter(|note| note.owner == b"stapsdt");
        probes.filter_map(|note| Some((Addr::new(u64::from_le_bytes(*note.body.first_chunk()?)), note)))
    }

    /// How many bytes follow everything that the headers describe, zeros aside.
    pub(crate) fn trailing_bytes(&self) -> usize {
        let table_end = FileOffset::new(self.header.e_shoff.get(LE)) + self.sections.len() as u64 * 64;
        let sections = self.sections.iter().filter(|section| !section.data.is_empty());
        let ends = sections.map(|section| section.offset + section.size);
        let end = ends.chain(self.loads.iter().map(|load| load.offsets().end)).fold(table_end, Ord::max);
        let rest = self.data.get(end.index()..).unwrap_or_default();
        rest.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
    }
}
