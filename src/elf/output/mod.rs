//! The output file: the input, patched, with segments appended.
//!
//! ```text
//! header, program headers | old loaded bytes | new code | new read-only data | unloaded sections | section headers
//! ```
//!
//! Strip tools rebuild a file from its sections, so every new byte is covered by one, and the program headers
//! stay right behind the ELF header, the only place where all of those tools expect them.

mod headers;
mod offsets;
mod room;
mod write;

use std::borrow::Cow;

use anyhow::{Context, Result};
use object::elf as abi;

use super::{Elf, NEW_CODE_SECTION, OLD_TEXT_SECTION, Section, Segment, Symbol};
use crate::map::AddressMap;
use offsets::Offsets;
pub use room::Demand;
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
    /// A note that has moved within the first page.
    InFront,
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
    room: Room,
    offsets: Offsets<'a>,
    sections: Vec<OutputSection<'a>>,
    new_segments: Vec<Segment>,
    patches: Vec<Patch>,
    pub entry: u64,
    /// The entries of `.symtab`, locals in any order among the others; empty if there is none.
    pub symbols: Vec<Symbol>,
}

impl<'a> Output<'a> {
    pub fn new(elf: &'a Elf<'a>, demand: &Demand) -> Result<Self> {
        let sections = elf.sections.iter().map(|&header| {
            let stays = header.is_loaded() || header.kind == abi::SHT_NULL;
            let content = if stays { Content::InPlace } else { Content::Pieces(vec![header.data.into()]) };
            OutputSection { header, content }
        });
        let symbols = elf.symbol_table(abi::SHT_SYMTAB).map(|table| elf.symbols(&elf.sections[table]).collect());
        let room = Room::find(elf, demand, offsets::alignment(elf).max(demand.code_align))?;
        let offsets = Offsets::new(elf, room.prefix, demand.code_align);
        let flags = abi::ProgramFlags(abi::PF_R.0 | abi::PF_X.0);
        let mut output = Self {
            elf,
            room,
            offsets,
            sections: sections.collect(),
            new_segments: vec![Segment { flags, ..offsets.first_segment(demand.code_align) }],
            patches: Vec::new(),
            entry: elf.entry(),
            symbols: symbols.unwrap_or_default(),
        };
        output.rearrange_front();
        Ok(output)
    }

    /// The address of the ELF header.
    fn base(&self) -> u64 {
        self.elf.loads()[0].address - self.room.prefix
    }

    /// The number of bytes at the start of the file that hold headers and moved notes.
    fn front_size(&self) -> u64 {
        let notes = self.room.notes.iter().map(|&(index, offset)| offset + self.elf.sections[index].size);
        notes.fold(self.room.table_end, u64::max)
    }

    fn rearrange_front(&mut self) {
        let base = self.base();
        for &(index, offset) in &self.room.notes {
            let header = Section { address: base + offset, offset, ..self.sections[index].header };
            self.sections[index] = OutputSection { header, content: Content::InFront };
        }
        // Strip tools keep only the bytes that a section covers.
        self.sections.extend(self.room.vacated.iter().map(|addresses| {
            let header = Section {
                name: ".old.front",
                kind: abi::SHT_PROGBITS,
                flags: abi::SHF_ALLOC,
                address: addresses.start,
                offset: addresses.start - self.elf.loads()[0].address,
                size: addresses.end - addresses.start,
                align: 1,
                ..Section::default()
            };
            OutputSection { header, content: Content::InPlace }
        }));
    }

    /// Whether the distance between address and file offset is the same for the new code as for the old.
    pub fn is_code_in_step(&self) -> bool {
        self.new_segments[0].address.wrapping_sub(self.new_segments[0].offset) == self.offsets.code_distance()
    }

    /// Ends the current segment, which at first is the one for code, and starts one above it. If that would have no
    /// program header, the current one goes on and gains these permissions.
    pub fn start_segment(&mut self, flags: abi::ProgramFlags) {
        let count = self.new_segments.len();
        let last = &mut self.new_segments[count - 1];
        if count < self.room.segments {
            let next = self.offsets.next_segment(last);
            self.new_segments.push(Segment { flags, ..next });
        } else {
            last.flags.0 |= flags.0;
        }
    }

    /// Starts the read-only segment, with the sections that had to make room for the program headers.
    pub fn start_read_only_segment(&mut self) {
        self.start_segment(abi::PF_R);
        let aligns = self.room.displaced.iter().map(|&(index, _)| self.elf.sections[index].align);
        let start = self.next_address(aligns.fold(1, u64::max));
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
    pub fn reserve_section(&mut self, mut header: Section<'a>) -> usize {
        // Only the end of a segment can be left out of the file.
        if self.new_segments.len() == self.room.segments {
            header.kind = abi::SHT_PROGBITS;
        }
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

    /// Appends to a section that is not loaded.
    pub fn extend_section(&mut self, index: usize, bytes: Vec<u8>) {
        if let OutputSection { header, content: Content::Pieces(pieces) } = &mut self.sections[index] {
            header.size += bytes.len() as u64;
            pieces.push(bytes.into());
        }
    }

    /// Adds read-only data under a name that the input may use. The old section stays, and takes `old_name`.
    /// Returns the address of the new one.
    pub fn supersede(&mut self, name: &'a str, old_name: &'a str, align: u64, data: Vec<u8>) -> u64 {
        if let Some(header) = self.elf.section_index(name).map(|index| &mut self.sections[index].header) {
            (header.name, header.kind) = (old_name, abi::SHT_PROGBITS);
        }
        self.add_data(name, align, vec![data.into()])
    }

    /// Gives the new code the name `.text`. Valgrind looks up lines in no other section.
    pub fn name_new_code_text(&mut self) {
        let new = self.sections.iter().position(|section| section.header.name == NEW_CODE_SECTION);
        if let Some((old, new)) = self.elf.section_index(".text").zip(new) {
            (self.sections[old].header.name, self.sections[new].header.name) = (OLD_TEXT_SECTION, ".text");
        }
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

    /// The address map, which only an optimized output has.
    pub fn address_map(&self) -> Result<AddressMap> {
        let stored = self.sections.iter().find_map(|section| match &section.content {
            Content::Pieces(pieces) if section.header.name == crate::map::SECTION => Some(pieces),
            _ => None,
        });
        AddressMap::decode(&stored.context("the output has no address map")?.concat())
    }

    /// Changes old loaded bytes. Patches name old addresses, also in sections that get displaced.
    pub fn patch(&mut self, patches: impl IntoIterator<Item = Patch>) {
        self.patches.extend(patches);
    }
}
