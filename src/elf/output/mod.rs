//! The output file: the input, patched, with segments appended.
//!
//! ```text
//! header, program headers | old loaded bytes | new code | new read-only data | unloaded sections | section headers
//! ```
//!
//! Strip tools rebuild a file from its sections, so every new byte is covered by one, and the program headers
//! stay right behind the ELF header, the only place where all of those tools expect them.

mod dynamic;
mod room;
mod write;

use std::borrow::Cow;

use anyhow::Result;
use object::elf as abi;

use super::{Elf, Section, Segment, Symbol};
use room::Room;

/// A change to at most 24 loaded bytes of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Patch {
    pub address: u64,
    len: u8,
    bytes: [u8; 24],
}

impl Patch {
    pub fn new(address: u64, content: &[u8]) -> Self {
        let mut bytes = [0; 24];
        bytes[..content.len()].copy_from_slice(content);
        Self { address, len: content.len() as u8, bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

enum Content<'a> {
    /// Among the old loaded bytes.
    InPlace,
    /// Old loaded bytes, patched, from this address.
    Displaced(u64),
    /// To be written one after another.
    Pieces(Vec<Cow<'a, [u8]>>),
    Removed,
}

struct OutputSection<'a> {
    header: Section<'a>,
    content: Content<'a>,
}

/// Sections keep their input index here and new ones follow; they are renumbered when the file is written.
pub struct Output<'a> {
    elf: &'a Elf<'a>,
    page_size: u64,
    room: Room,
    sections: Vec<OutputSection<'a>>,
    new_segments: Vec<Segment>,
    patches: Vec<Patch>,
    pub entry: u64,
    /// The entries of `.symtab`, locals in any order among the others; empty if there is none.
    pub symbols: Vec<Symbol>,
}

impl<'a> Output<'a> {
    /// Plans an output with `segments` more loaded segments.
    pub fn new(elf: &'a Elf<'a>, page_size: u64, segments: usize) -> Result<Self> {
        let lacks_index = elf.segment(abi::PT_GNU_EH_FRAME).is_none();
        let headers = elf.segments.len() + segments + usize::from(lacks_index);
        let sections = elf.sections.iter().map(|&header| {
            let stays = header.is_loaded() || header.kind == abi::SHT_NULL;
            let content = if stays { Content::InPlace } else { Content::Pieces(vec![header.data.into()]) };
            OutputSection { header, content }
        });
        let symbols = elf.symbol_table(abi::SHT_SYMTAB).map(|table| elf.symbols(&elf.sections[table]).collect());
        Ok(Self {
            elf,
            page_size,
            room: Room::find(elf, page_size, headers)?,
            sections: sections.collect(),
            new_segments: Vec::new(),
            patches: Vec::new(),
            entry: elf.entry(),
            symbols: symbols.unwrap_or_default(),
        })
    }

    /// Starts a loaded segment above everything so far, and returns its address.
    pub fn start_segment(&mut self, flags: abi::ProgramFlags, align: u64) -> u64 {
        let last = self.new_segments.last().or(self.elf.loads().last());
        let align = align.max(self.page_size);
        let address = last.map_or(0, |last| last.addresses().end).next_multiple_of(align);
        self.new_segments.push(Segment { kind: abi::PT_LOAD, flags, address, align, ..Segment::default() });
        address
    }

    /// Starts the read-only segment, with the sections that had to make room for the program headers.
    pub fn start_read_only_segment(&mut self) {
        let start = self.start_segment(abi::PF_R, 0);
        for (index, offset) in self.room.displaced.clone() {
            let section = &mut self.sections[index];
            section.content = Content::Displaced(section.header.address);
            section.header.address = start + offset;
            let end = section.header.addresses().end;
            self.grow_segment(end, true);
        }
    }

    fn grow_segment(&mut self, end: u64, is_stored: bool) {
        let segment = self.new_segments.last_mut().expect("a segment was started");
        segment.memory_size = end - segment.address;
        if is_stored {
            segment.file_size = segment.memory_size;
        }
    }

    /// Where the next section of the current segment goes.
    pub fn next_address(&self, align: u64) -> u64 {
        self.new_segments.last().map_or(0, |segment| segment.addresses().end).next_multiple_of(align)
    }

    fn place(&mut self, header: Section<'a>, pieces: Vec<Cow<'a, [u8]>>) -> OutputSection<'a> {
        let size = pieces.iter().map(|piece| piece.len() as u64).sum();
        OutputSection { header: self.locate(Section { size, ..header }), content: Content::Pieces(pieces) }
    }

    fn locate(&mut self, mut header: Section<'a>) -> Section<'a> {
        header.align = header.align.max(1);
        if header.is_loaded() {
            header.address = self.next_address(header.align);
            self.grow_segment(header.addresses().end, header.kind != abi::SHT_NOBITS);
        }
        header
    }

    /// Adds a section of the header's size that is zero-filled, or whose content [`Output::fill_section`] gives.
    pub fn reserve_section(&mut self, header: Section<'a>) -> usize {
        let header = self.locate(header);
        self.sections.push(OutputSection { header, content: Content::Pieces(Vec::new()) });
        self.sections.len() - 1
    }

    pub fn fill_section(&mut self, index: usize, pieces: Vec<Cow<'a, [u8]>>) {
        let section = &mut self.sections[index];
        debug_assert_eq!(pieces.iter().map(|piece| piece.len() as u64).sum::<u64>(), section.header.size);
        section.content = Content::Pieces(pieces);
    }

    /// Adds a section and returns its index. A loaded one extends the current segment.
    /// The header's address, offset and size are filled in here.
    pub fn add_section(&mut self, header: Section<'a>, pieces: Vec<Cow<'a, [u8]>>) -> usize {
        let section = self.place(header, pieces);
        self.sections.push(section);
        self.sections.len() - 1
    }

    /// Adds read-only data to the current segment, and returns its address.
    pub fn add_data(&mut self, name: &'a str, align: u64, pieces: Vec<Cow<'a, [u8]>>) -> u64 {
        let header = Section { name, kind: abi::SHT_PROGBITS, flags: abi::SHF_ALLOC, align, ..Section::default() };
        let index = self.add_section(header, pieces);
        self.sections[index].header.address
    }

    /// Gives a section a new header and content. A loaded one moves to the end of the current segment, and the
    /// dynamic tags, program headers and symbols that name it follow.
    pub fn replace_section(&mut self, index: usize, header: Section<'a>, pieces: Vec<Cow<'a, [u8]>>) {
        self.sections[index] = self.place(header, pieces);
    }

    /// Adds read-only data under a name that the input may use. The old section stays, and takes `old_name`.
    /// Returns the address of the new one.
    pub fn supersede(&mut self, name: &'a str, old_name: &'a str, align: u64, data: Vec<u8>) -> u64 {
        if let Some(header) = self.elf.section_index(name).map(|index| &mut self.sections[index].header) {
            (header.name, header.kind) = (old_name, abi::SHT_PROGBITS);
        }
        self.add_data(name, align, vec![data.into()])
    }

    /// Drops a section that is not loaded, with the symbols that it defines.
    pub fn remove_section(&mut self, index: usize) {
        let precedes_loaded = self.elf.sections.iter().skip(index).any(Section::is_loaded);
        let section = &mut self.sections[index];
        if section.header.is_loaded() {
            return;
        }
        // `.dynsym` numbers the loaded sections, so one before them leaves an inactive header behind.
        *section = OutputSection {
            header: Section::default(),
            content: if precedes_loaded { Content::InPlace } else { Content::Removed },
        };
    }

    /// The header of a section as it stands now.
    pub fn section(&self, index: usize) -> &Section<'a> {
        &self.sections[index].header
    }

    /// Changes old loaded bytes. Patches name old addresses, also in sections that get displaced.
    pub fn patch(&mut self, patches: impl IntoIterator<Item = Patch>) {
        self.patches.extend(patches);
    }
}
