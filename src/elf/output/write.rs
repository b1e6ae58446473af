//! Gives every part of the output its file offset and index, and writes the bytes.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf as abi;
use xxhash_rust::xxh3::Xxh3;

use super::room::{HEADER_SIZE, PROGRAM_HEADER_SIZE};
use super::{Content, Output, OutputSection, Patch};
use crate::elf::{Section, Segment, Symbol};

/// The page cache keeps a file in pieces as large as the writes that made it, and programs start faster
/// from large pieces.
const WRITE_SIZE: usize = 2 << 20;

/// The dynamic tags that hold the address of a table.
const TABLE_TAGS: [abi::DynamicTag; 10] = [
    abi::DT_HASH,
    abi::DT_GNU_HASH,
    abi::DT_SYMTAB,
    abi::DT_STRTAB,
    abi::DT_RELA,
    abi::DT_RELR,
    abi::DT_JMPREL,
    abi::DT_VERSYM,
    abi::DT_VERNEED,
    abi::DT_VERDEF,
];

impl<'a> Output<'a> {
    pub fn write(mut self, file: &mut dyn Write) -> Result<()> {
        let (order, numbers) = self.number_sections();
        self.follow_moved_sections(&numbers);
        self.finish_symbols(&numbers);
        let names = self.name_sections(&order)?;
        let section_table = self.assign_offsets(&order);
        let segments = self.program_headers();
        self.patches.sort_unstable();
        self.renew_build_id();

        let mut sink = Sink { file, buffer: Vec::with_capacity(WRITE_SIZE), position: 0 };
        self.write_headers(&mut sink, &segments, section_table, &numbers, order.len())?;
        let mut by_offset: Vec<_> = order.iter().map(|&index| &self.sections[index]).collect();
        by_offset
            .retain(|section| section.header.kind != abi::SHT_NOBITS && !matches!(section.content, Content::InPlace));
        by_offset.sort_by_key(|section| section.header.offset);
        sink.pad_to(self.new_offset(self.room.cleared))?;
        self.write_old(&mut sink, self.room.cleared..self.old_end())?;
        by_offset.into_iter().try_for_each(|section| self.write_section(&mut sink, section))?;
        sink.pad_to(section_table)?;
        for (&index, name) in order.iter().zip(names) {
            sink.put(object::bytes_of(&section_header(&self.sections[index].header, name, &numbers)))?;
        }
        Ok(sink.flush()?)
    }

    /// The sections in output order, and each one's index there (0 if removed). New loaded sections come right
    /// after the old ones: strip tools do not renumber `.dynsym` when they remove a section before them.
    fn number_sections(&self) -> (Vec<usize>, Vec<u32>) {
        let old = self.elf.sections.len();
        let last_loaded = self.elf.sections.iter().rposition(Section::is_loaded).unwrap_or(0);
        let mut order: Vec<_> = (0..self.sections.len()).collect();
        order.retain(|&index| !matches!(self.sections[index].content, Content::Removed));
        order.sort_by_key(|&index| index > last_loaded && (index < old || !self.sections[index].header.is_loaded()));
        let mut numbers = vec![0; self.sections.len()];
        for (&index, number) in order.iter().zip(0..) {
            numbers[index] = number;
        }
        (order, numbers)
    }

    /// How far the section with this input index has moved.
    fn shift(&self, index: usize) -> u64 {
        self.elf.sections.get(index).map_or(0, |old| self.sections[index].header.address.wrapping_sub(old.address))
    }

    /// The moved section that held `address`.
    fn moved_from(&self, address: u64) -> Option<usize> {
        (0..self.elf.sections.len())
            .find(|&index| self.shift(index) != 0 && self.elf.sections[index].addresses().contains(&address))
    }

    fn follow_moved_sections(&mut self, numbers: &[u32]) {
        for entry in self.elf.dynamic.iter().filter(|entry| TABLE_TAGS.contains(&entry.tag)) {
            if let Some(index) = self.moved_from(entry.value) {
                self.patches.push(Patch::new(entry.place, &entry.value.wrapping_add(self.shift(index)).to_le_bytes()));
            }
        }
        // Patches to `.dynsym` name sections by input index.
        let Some(table) = self.elf.symbol_table(abi::SHT_DYNSYM).map(|index| &self.elf.sections[index]) else { return };
        let is_entry =
            |patch: &Patch| table.addresses().contains(&patch.address) && u64::from(patch.len) == Symbol::SIZE;
        for patch in self.patches.iter_mut().filter(|patch| is_entry(patch)) {
            let section = usize::from(u16::from_le_bytes([patch.bytes[6], patch.bytes[7]]));
            if let Some(&number) = numbers.get(section) {
                patch.bytes[6..8].copy_from_slice(&(number as u16).to_le_bytes());
            }
        }
    }

    fn finish_symbols(&mut self, numbers: &[u32]) {
        let is_table = |section: &OutputSection| section.header.kind == abi::SHT_SYMTAB;
        let Some(table) = self.sections.iter().position(is_table) else { return };
        let mut symbols = std::mem::take(&mut self.symbols);
        symbols.retain_mut(|symbol| {
            let Some(index) = symbol.section_index().filter(|&index| index < numbers.len()) else { return true };
            symbol.address = symbol.address.wrapping_add(self.shift(index));
            symbol.section = numbers[index] as u16;
            symbol.section != 0
        });
        symbols.sort_by_key(|symbol| !symbol.is_local());
        let info = symbols.partition_point(Symbol::is_local) as u32;
        let bytes = symbols.iter().map(|symbol| symbol.to_bytes()).collect::<Vec<_>>().into_flattened();
        self.replace_section(table, Section { info, ..self.sections[table].header }, vec![bytes.into()]);
    }

    fn name_table(&self) -> usize {
        self.elf.header.e_shstrndx.get(LE).0.into()
    }

    /// Stores the section names, and returns their offsets. The old strings stay, as symbols may share the table.
    fn name_sections(&mut self, order: &[usize]) -> Result<Vec<u32>> {
        let table = self.name_table();
        let section = self.sections.get_mut(table).filter(|section| !section.header.is_loaded());
        let Some(OutputSection { header, content: Content::Pieces(pieces) }) = section else {
            anyhow::bail!("the section names are in an unusual place");
        };
        let (header, mut pieces) = (*header, std::mem::take(pieces));
        let old = self.elf.sections[table].data.as_ptr_range();
        let mut added = Vec::new();
        let mut offset_of = |name: &str| {
            if old.contains(&name.as_ptr()) {
                return name.as_ptr().addr() - old.start.addr();
            }
            added.extend(name.bytes().chain([0]));
            header.size as usize + added.len() - name.len() - 1
        };
        let offsets: Result<_, _> =
            order.iter().map(|&index| offset_of(self.sections[index].header.name).try_into()).collect();
        pieces.push(Cow::Owned(added));
        self.replace_section(table, header, pieces);
        offsets.context("too many section names")
    }

    fn old_end(&self) -> u64 {
        self.elf
            .loads()
            .iter()
            .filter(|load| load.file_size > 0)
            .map(|load| load.offset + load.file_size)
            .max()
            .unwrap_or(0)
    }

    fn new_offset(&self, old: u64) -> u64 {
        self.room.prefix + old
    }

    /// Returns the offset of the section headers.
    fn assign_offsets(&mut self, order: &[usize]) -> u64 {
        let mut end = self.new_offset(self.old_end());
        let old_end = end;
        // perf turns the addresses of zero-filled variables into file offsets too, and would name new code after them.
        let with_zeros = self.elf.loads().iter().map(|load| self.new_offset(load.offset) + load.memory_size).max();
        let is_affordable = |&padded: &u64| padded > end && padded - end <= (end / 8).max(1 << 20);
        end = with_zeros.filter(is_affordable).unwrap_or(end);
        for segment in &mut self.new_segments {
            segment.offset = end.next_multiple_of(segment.align);
            end = segment.offset + segment.file_size;
        }
        // Padding can be megabytes, so unloaded sections that fit there fill it.
        let mut paddings = [old_end..self.new_segments.first().map_or(0, |segment| segment.offset)];
        for &index in &order[1..] {
            let OutputSection { header, content } = &self.sections[index];
            self.sections[index].header.offset = if matches!(content, Content::InPlace) {
                self.new_offset(header.offset)
            } else if header.is_loaded() {
                let segment = self.new_segments.iter().rfind(|segment| segment.address <= header.address);
                segment.map_or(0, |segment| segment.offset + (header.address - segment.address))
            } else {
                let (align, size) =
                    (header.align.min(self.page_size), if header.kind == abi::SHT_NOBITS { 0 } else { header.size });
                let fits = |free: &&mut Range<u64>| {
                    size > self.page_size && free.start.next_multiple_of(align) + size <= free.end
                };
                let next = paddings.iter_mut().find(fits).map_or(&mut end, |free| &mut free.start);
                let offset = next.next_multiple_of(align);
                *next = offset + size;
                offset
            };
        }
        end.next_multiple_of(8)
    }

    fn program_headers(&self) -> Vec<Segment> {
        let mut segments = Vec::new();
        for old in self.elf.segments.iter().filter(|segment| segment.kind != abi::PT_GNU_EH_FRAME) {
            if old.kind == abi::PT_LOAD {
                self.push_load(&mut segments, old);
            } else if let Some(index) = self.moved_from(old.address).filter(|_| old.file_size > 0) {
                let (section, inside) = (&self.sections[index].header, old.address - self.elf.sections[index].address);
                segments.push(Segment { address: section.address + inside, offset: section.offset + inside, ..*old });
            } else {
                let offset = if old.memory_size == 0 { old.offset } else { self.new_offset(old.offset) };
                segments.push(Segment { offset, ..*old });
            }
        }
        let after_loads = segments.iter().rposition(|segment| segment.kind == abi::PT_LOAD).map_or(0, |last| last + 1);
        segments.splice(after_loads..after_loads, self.new_segments.iter().copied());
        let mut headers = self.sections.iter().map(|section| &section.header);
        if let Some(&Section { offset, address, size, .. }) = headers.find(|header| header.name == ".eh_frame_hdr") {
            let (kind, flags) = (abi::PT_GNU_EH_FRAME, abi::PF_R);
            segments.push(Segment { kind, flags, offset, address, file_size: size, memory_size: size, align: 4 });
        }
        let size = segments.len() as u64 * PROGRAM_HEADER_SIZE;
        let address = self.elf.loads()[0].address - self.room.prefix + HEADER_SIZE;
        for table in segments.iter_mut().filter(|segment| segment.kind == abi::PT_PHDR) {
            *table = Segment { offset: HEADER_SIZE, address, file_size: size, memory_size: size, ..*table };
        }
        segments
    }

    fn push_load(&self, segments: &mut Vec<Segment>, old: &Segment) {
        let align = if self.room.prefix > 0 { old.align.min(self.page_size) } else { old.align };
        let mut load = Segment { offset: self.new_offset(old.offset), align, ..*old };
        if old == &self.elf.loads()[0] {
            let prefix = self.room.prefix;
            (load.offset, load.address) = (0, load.address - prefix);
            (load.file_size, load.memory_size) = (load.file_size + prefix, load.memory_size + prefix);
        }
        segments.push(load);
    }

    /// Derives the build id from the old one and from everything loaded that is new.
    fn renew_build_id(&mut self) {
        let Some(old) = self.elf.build_id() else { return };
        let offset = self.elf.offset_of(old);
        let holds_id = |load: &&Segment| offset.wrapping_sub(load.offset) < load.file_size;
        let Some(load) = self.elf.loads().iter().find(holds_id) else { return };
        let mut hash = Xxh3::new();
        hash.update(old);
        for patch in &self.patches {
            hash.update(patch.bytes());
        }
        for section in self.sections.iter().filter(|section| section.header.is_loaded()) {
            if let Content::Pieces(pieces) = &section.content {
                pieces.iter().for_each(|piece| hash.update(piece));
            }
        }
        for (old_part, address) in old.chunks(16).zip((load.address + (offset - load.offset)..).step_by(16)) {
            hash.update(old_part);
            let patch = Patch::new(address, &hash.digest128().to_le_bytes()[..old_part.len()]);
            self.patches.insert(self.patches.partition_point(|other| other < &patch), patch);
        }
    }

    fn write_headers(
        &self,
        sink: &mut Sink,
        segments: &[Segment],
        table: u64,
        numbers: &[u32],
        count: usize,
    ) -> Result<()> {
        let mut header = *self.elf.header;
        header.e_entry.set(LE, self.entry);
        header.e_phoff.set(LE, HEADER_SIZE);
        header.e_phnum.set(LE, segments.len().try_into().context("too many program headers")?);
        header.e_shoff.set(LE, table);
        header.e_shnum.set(LE, count as u16);
        header.e_shstrndx.set(LE, abi::SymbolSection(numbers[self.name_table()] as u16));
        sink.put(object::bytes_of(&header))?;
        for segment in segments {
            sink.put(object::bytes_of(&abi::ProgramHeader64::<LE> {
                p_type: segment.kind.into(),
                p_flags: segment.flags.into(),
                p_offset: segment.offset.into(),
                p_vaddr: segment.address.into(),
                p_paddr: segment.address.into(),
                p_filesz: segment.file_size.into(),
                p_memsz: segment.memory_size.into(),
                p_align: segment.align.into(),
            }))?;
        }
        Ok(())
    }

    fn write_section(&self, sink: &mut Sink, section: &OutputSection) -> io::Result<()> {
        match &section.content {
            Content::InPlace | Content::Removed => Ok(()),
            Content::Displaced(from) => {
                let start = self.elf.file_offset(*from).unwrap_or(0);
                sink.pad_to(section.header.offset)?;
                self.write_old(sink, start..start + section.header.size)
            }
            Content::Pieces(_) if section.header.size == 0 => Ok(()),
            Content::Pieces(pieces) => {
                sink.pad_to(section.header.offset)?;
                pieces.iter().try_for_each(|piece| sink.put(piece))
            }
        }
    }

    /// Writes the input's bytes at these file offsets, patched.
    fn write_old(&self, sink: &mut Sink, offsets: Range<u64>) -> io::Result<()> {
        let located =
            self.patches.iter().filter_map(|patch| Some((self.elf.file_offset(patch.address)?, patch.bytes())));
        let mut patches: Vec<_> =
            located.filter(|(at, bytes)| offsets.start <= *at && at + bytes.len() as u64 <= offsets.end).collect();
        patches.sort_by_key(|patch| patch.0);
        let mut next = offsets.start as usize;
        for (at, bytes) in patches {
            let old = self.elf.data.get(next..at as usize);
            sink.put(old.ok_or_else(|| io::Error::other("two changes to the same bytes"))?)?;
            sink.put(bytes)?;
            next = at as usize + bytes.len();
        }
        sink.put(self.elf.data.get(next..offsets.end as usize).unwrap_or_default())
    }
}

fn section_header(section: &Section, name: u32, numbers: &[u32]) -> abi::SectionHeader64<LE> {
    let renumber = |index: u32| numbers.get(index as usize).copied().unwrap_or(0);
    let info_is_index = section.has(abi::SHF_INFO_LINK) || section.kind == abi::SHT_RELA;
    if section.kind == abi::SHT_NULL {
        return *object::from_bytes(&[0; 64]).expect("a section header has 64 bytes").0;
    }
    let info = if info_is_index { renumber(section.info) } else { section.info };
    Section { link: renumber(section.link), info, ..*section }.to_raw(name)
}

/// A buffered writer whose writes all start at multiples of [`WRITE_SIZE`].
struct Sink<'f> {
    file: &'f mut dyn Write,
    buffer: Vec<u8>,
    position: u64,
}

impl Sink<'_> {
    fn put(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len() as u64;
        while self.buffer.len() + bytes.len() >= WRITE_SIZE {
            let (now, later) = bytes.split_at(WRITE_SIZE - self.buffer.len());
            if self.buffer.is_empty() {
                self.file.write_all(now)?;
            } else {
                self.buffer.extend_from_slice(now);
                self.flush()?;
            }
            bytes = later;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn pad_to(&mut self, offset: u64) -> io::Result<()> {
        let len = offset.checked_sub(self.position).ok_or_else(|| io::Error::other("parts of the output overlap"))?;
        self.put(&vec![0; len as usize])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}
