//! The sections, segments and patches of an output while it is being put together.

use std::borrow::Cow;

use anyhow::Result;
use object::elf as abi;

use super::offsets::{self, Offsets};
use super::room::{Needs, Room};
use crate::address::{AddrRange, FileOffset, New, NewAddr, OldAddr};
use crate::elf::{Elf, NEW_CODE_SECTION, OLD_TEXT_SECTION, Section, Segment, Symbol};

/// A change to at most 24 loaded bytes of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Patch {
    pub address: OldAddr,
    len: u8,
    bytes: [u8; 24],
}

impl Patch {
    pub fn new(address: OldAddr, content: &[u8]) -> Self {
        let mut bytes = [0; 24];
        bytes[..content.len()].copy_from_slice(content);
        Self { address, len: content.len() as u8, bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

pub(super) enum Content<'a> {
    /// Among the old loaded bytes.
    InPlace,
    /// A note that has moved within the first page.
    InFront,
    /// Old loaded bytes, patched, from this address.
    Displaced(OldAddr),
    /// To be written one after another.
    Pieces(Vec<Cow<'a, [u8]>>),
    Removed,
}

pub(super) struct OutputSection<'a> {
    pub header: Section<'a, New>,
    pub content: Content<'a>,
}

/// Sections keep their input index here and new ones follow; they are renumbered when the file is written.
pub struct Output<'a> {
    pub(super) elf: &'a Elf<'a>,
    pub(super) room: Room,
    pub(super) offsets: Offsets<'a>,
    pub(super) sections: Vec<OutputSection<'a>>,
    pub(super) new_segments: Vec<Segment<New>>,
    pub(super) patches: Vec<Patch>,
    pub entry: NewAddr,
    /// The entries of `.symtab`, locals in any order among the others. The linker supplies them.
    pub symbols: Vec<Symbol<New>>,
}

impl<'a> Output<'a> {
    pub fn new(elf: &'a Elf<'a>, needs: &Needs) -> Result<Self> {
        let sections = elf.sections.iter().map(Section::in_output).map(|header| {
            let stays = header.is_loaded() || header.kind == abi::SHT_NULL;
            let content = if stays { Content::InPlace } else { Content::Pieces(vec![header.data.into()]) };
            OutputSection { header, content }
        });
        let room = Room::find(elf, needs, offsets::alignment(elf).max(needs.code_align))?;
        let offsets = Offsets::new(elf, room.prefix, needs.code_align);
        let flags = abi::ProgramFlags(abi::PF_R.0 | abi::PF_X.0);
        let mut output = Self {
            elf,
            room,
            offsets,
            sections: sections.collect(),
            new_segments: vec![Segment { flags, ..offsets.first_segment(needs.code_align) }],
            patches: Vec::new(),
            entry: elf.entry().in_output(),
            symbols: Vec::new(),
        };
        output.rearrange_front();
        Ok(output)
    }

    /// The address of the ELF header.
    pub(super) fn base(&self) -> NewAddr {
        self.elf.image().start.in_output() - self.room.prefix
    }

    /// The end of the headers and of the notes that have moved.
    pub(super) fn front_end(&self) -> FileOffset {
        let notes = self.room.notes.iter().map(|&(index, offset)| offset + self.elf.sections[index].size);
        notes.fold(self.room.table_end, Ord::max)
    }

    fn rearrange_front(&mut self) {
        let base = self.base();
        for &(index, offset) in &self.room.notes {
            let header = Section { address: base + offset.get(), offset, ..self.sections[index].header };
            self.sections[index] = OutputSection { header, content: Content::InFront };
        }
        // Strip tools keep only the bytes that a section covers.
        self.sections.extend(self.room.vacated.iter().map(|addresses| {
            let header = Section {
                name: ".old.front",
                kind: abi::SHT_PROGBITS,
                flags: abi::SHF_ALLOC,
                address: addresses.start.in_output(),
                offset: FileOffset::new(addresses.start - self.elf.image().start),
                size: addresses.size(),
                align: 1,
                ..Section::default()
            };
            OutputSection { header, content: Content::InPlace }
        }));
    }

    /// Whether the distance between address and file offset is the same for the new code as for the old.
    pub fn is_code_in_step(&self) -> bool {
        self.new_segments[0].bias() == self.offsets.code_bias()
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
            section.content = Content::Displaced(self.elf.sections[index].address);
            section.header.address = start + offset;
            let header = section.header;
            self.cover(&header);
        }
    }

    /// Makes the current segment end with this section.
    fn cover(&mut self, section: &Section<New>) {
        let segment = self.new_segments.last_mut().expect("a segment was started");
        segment.memory_size = section.addresses().end - segment.address;
        if section.kind != abi::SHT_NOBITS {
            segment.file_size = segment.memory_size;
        }
    }

    /// Where the next section of the current segment goes.
    pub fn next_address(&self, align: u64) -> NewAddr {
        self.new_segments[self.new_segments.len() - 1].addresses().end.align_up(align)
    }

    fn place(&mut self, header: Section<'a, New>, pieces: Vec<Cow<'a, [u8]>>) -> OutputSection<'a> {
        let size = pieces.iter().map(|piece| piece.len() as u64).sum();
        OutputSection { header: self.locate(Section { size, ..header }), content: Content::Pieces(pieces) }
    }

    fn locate(&mut self, mut header: Section<'a, New>) -> Section<'a, New> {
        header.align = header.align.max(1);
        if header.is_loaded() {
            header.address = self.next_address(header.align);
            self.cover(&header);
        }
        header
    }

    /// Adds a section of the header's size that is zero-filled, or whose content [`Output::fill_section`] gives.
    pub fn reserve_section(&mut self, mut header: Section<'a, New>) -> usize {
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
    pub fn add_section(&mut self, header: Section<'a, New>, pieces: Vec<Cow<'a, [u8]>>) -> usize {
        let section = self.place(header, pieces);
        self.sections.push(section);
        self.sections.len() - 1
    }

    /// Adds read-only data to the current segment, and returns its address.
    pub fn add_data(&mut self, name: &'a str, align: u64, pieces: Vec<Cow<'a, [u8]>>) -> NewAddr {
        let header = Section { name, kind: abi::SHT_PROGBITS, flags: abi::SHF_ALLOC, align, ..Section::default() };
        let index = self.add_section(header, pieces);
        self.sections[index].header.address
    }

    /// Gives a section a new header and content. A loaded one moves to the end of the current segment, and the
    /// dynamic tags, program headers and symbols that name it follow.
    pub fn replace_section(&mut self, index: usize, header: Section<'a, New>, pieces: Vec<Cow<'a, [u8]>>) {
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
    pub fn supersede(&mut self, name: &'a str, old_name: &'a str, align: u64, data: Vec<u8>) {
        if let Some(header) = self.elf.section_index(name).map(|index| &mut self.sections[index].header) {
            (header.name, header.kind) = (old_name, abi::SHT_PROGBITS);
        }
        self.add_data(name, align, vec![data.into()]);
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
    pub fn section(&self, index: usize) -> &Section<'a, New> {
        &self.sections[index].header
    }

    /// How far the section with this input index has moved.
    pub(super) fn shift(&self, index: usize) -> i64 {
        self.elf.sections.get(index).map_or(0, |old| self.section(index).address.distance_from(old.address.in_output()))
    }

    /// The moved section that held `address`.
    pub(super) fn moved_from(&self, address: OldAddr) -> Option<usize> {
        (0..self.elf.sections.len())
            .find(|&index| self.shift(index) != 0 && self.elf.sections[index].addresses().contains(&address))
    }

    /// Changes old loaded bytes. Patches name old addresses, also in sections that get displaced.
    pub fn patch(&mut self, patches: impl IntoIterator<Item = Patch>) {
        self.patches.extend(patches);
    }
}
