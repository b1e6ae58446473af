//! Gives every part of the output its file offset and index, and writes the bytes.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf as abi;
use xxhash_rust::xxh3::Xxh3;

use super::room::HEADER_SIZE;
use super::sections::{Content, Output, OutputSection, Patch};
use crate::address::{AddrRange, FileOffset, New};
use crate::elf::headers::Header;
use crate::elf::{Elf, Section};

/// The page cache keeps a file in pieces as large as the writes that made it, and programs start faster
/// from large pieces.
const WRITE_SIZE: usize = 2 << 20;

/// The dynamic tags that hold the address of a table.
const TABLE_TAGS: [abi::DynamicTag; 12] = [
    abi::DT_HASH,
    abi::DT_GNU_HASH,
    abi::DT_SYMTAB,
    abi::DT_STRTAB,
    abi::DT_RELA,
    abi::DT_RELR,
    abi::DT_ANDROID_RELA,
    abi::DT_ANDROID_RELR,
    abi::DT_JMPREL,
    abi::DT_VERSYM,
    abi::DT_VERNEED,
    abi::DT_VERDEF,
];

impl<'a> Output<'a> {
    pub fn write(mut self, file: &mut File) -> Result<()> {
        let (order, numbers) = self.number_sections();
        self.follow_moved_sections();
        self.finish_symbols(&numbers);
        let names = self.name_sections(&order)?;
        let section_table = self.assign_offsets(&order);
        self.patches.sort_unstable();
        self.renew_build_id();

        let mut header = *self.elf.header;
        header.e_shoff.set(LE, section_table.get());
        header.e_shnum.set(LE, order.len() as u16);
        header.e_shstrndx.set(LE, abi::SymbolSection(numbers[self.name_table()] as u16));
        let mut sink =
            Sink { input: self.elf, file, buffer: Vec::with_capacity(WRITE_SIZE), position: FileOffset::ZERO };
        self.write_old_image(&mut sink, header)?;
        let mut by_offset: Vec<_> = order.iter().map(|&index| &self.sections[index]).collect();
        by_offset.retain(|section| section.header.kind != abi::SHT_NOBITS);
        by_offset.sort_by_key(|section| section.header.offset);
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

    fn follow_moved_sections(&mut self) {
        for entry in self.elf.dynamic.iter().filter(|entry| TABLE_TAGS.contains(&entry.tag)) {
            if let Some(index) = self.moved_from(entry.address()) {
                self.patches.push(Patch::new(entry.place, &entry.address().offset(self.shift(index)).to_le_bytes()));
            }
        }
    }

    fn finish_symbols(&mut self, numbers: &[u32]) {
        let is_table = |section: &OutputSection| section.header.kind == abi::SHT_SYMTAB;
        let Some(table) = self.sections.iter().position(is_table) else { return };
        let mut symbols = std::mem::take(&mut self.symbols);
        symbols.retain_mut(|symbol| {
            let Some(index) = symbol.section_index().filter(|&index| index < numbers.len()) else { return true };
            symbol.address = symbol.address.offset(self.shift(index));
            symbol.section = numbers[index] as u16;
            symbol.section != 0
        });
        symbols.sort_by_key(|symbol| !symbol.is_local());
        let info = symbols.iter().filter(|symbol| symbol.is_local()).count() as u32;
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

    /// Returns the offset of the section headers.
    fn assign_offsets(&mut self, order: &[usize]) -> FileOffset {
        let mut unloaded = Vec::new();
        for &index in &order[1..] {
            let OutputSection { header, content } = &self.sections[index];
            self.sections[index].header.offset = match content {
                Content::InPlace => self.offsets.of_old(header.offset),
                Content::InFront => header.offset,
                _ if header.is_loaded() => {
                    let segment = self.new_segments.iter().rfind(|segment| segment.address <= header.address);
                    segment.map_or(FileOffset::ZERO, |segment| segment.offset + (header.address - segment.address))
                }
                _ => {
                    unloaded.push(index);
                    continue;
                }
            };
        }
        self.store_unloaded(unloaded).align_up(8)
    }

    /// Gives these sections their offsets, and returns the end of all. The padding in front of the new code can be
    /// megabytes, so those that fit fill it: the largest first, which leaves little over. The rest keep their order.
    fn store_unloaded(&mut self, mut left: Vec<usize>) -> FileOffset {
        const PAGE: u64 = 4096;
        let stored_from = |from: FileOffset, header: &Section<New>| {
            from.align_up(header.align.min(PAGE)).span(if header.kind == abi::SHT_NOBITS { 0 } else { header.size })
        };
        let mut padding =
            self.offsets.of_old(self.offsets.old_end()).max(self.front_end())..self.new_segments[0].offset;
        left.sort_by_key(|&index| Reverse(self.sections[index].header.size));
        left.retain(|&index| {
            let header = &mut self.sections[index].header;
            let offsets = stored_from(padding.start, header);
            let fits = offsets.size() > PAGE && offsets.end <= padding.end;
            if fits {
                (header.offset, padding.start) = (offsets.start, offsets.end);
            }
            !fits
        });
        left.sort_unstable();
        let mut end = self.new_segments.last().map_or(FileOffset::ZERO, |last| last.offsets().end);
        for index in left {
            let header = &mut self.sections[index].header;
            Range { start: header.offset, end } = stored_from(end, header);
        }
        end
    }

    /// Derives the build id from the old one and from everything loaded that is new.
    fn renew_build_id(&mut self) {
        let Some(old) = self.elf.build_id() else { return };
        let Some(start) = self.elf.address_of(self.elf.offset_of(old)) else { return };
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
        for (old_part, address) in old.chunks(16).zip(start.steps(16)) {
            hash.update(old_part);
            let patch = Patch::new(address, &hash.digest128().to_le_bytes()[..old_part.len()]);
            self.patches.push(patch);
        }
    }

    fn write_old_image(&self, sink: &mut Sink, header: Header) -> Result<()> {
        let (prefix, old_end) = (self.room.prefix, self.offsets.old_end());
        let done = self.front_end().saturating_sub(prefix).max(FileOffset::new(HEADER_SIZE));
        let mut front = vec![0; prefix as usize];
        self.patched(FileOffset::ZERO..done.min(old_end), |bytes| front.write_all(bytes))?;
        front.resize((done + prefix).index(), 0);
        for &(index, offset) in &self.room.notes {
            let (note, mut place) = (&self.elf.sections[index], &mut front[offset.index()..]);
            self.patched(note.offsets(), |bytes| place.write_all(bytes))?;
        }
        self.write_headers(&mut front, header)?;
        sink.put(&front)?;
        let cut = if self.offsets.gap > 0 { self.offsets.gap_at() } else { done };
        for offsets in [done..cut, cut..old_end].into_iter().filter(|offsets| !offsets.is_empty()) {
            sink.pad_to(self.offsets.of_old(offsets.start))?;
            self.patched(offsets, |bytes| sink.put(bytes))?;
        }
        Ok(())
    }

    fn write_section(&self, sink: &mut Sink, section: &OutputSection) -> io::Result<()> {
        match &section.content {
            Content::InPlace | Content::InFront | Content::Removed => Ok(()),
            Content::Displaced(from) => {
                let start = self.elf.file_offset(*from).unwrap_or_default();
                sink.pad_to(section.header.offset)?;
                self.patched(start.span(section.header.size), |bytes| sink.put(bytes))
            }
            Content::Pieces(_) if section.header.size == 0 => Ok(()),
            Content::Pieces(pieces) => {
                sink.pad_to(section.header.offset)?;
                pieces.iter().try_for_each(|piece| sink.put(piece))
            }
        }
    }

    /// Hands the input's bytes at these file offsets to `put`, patched.
    fn patched(&self, offsets: Range<FileOffset>, mut put: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let located = self.patches.iter().filter_map(|patch| {
            let at = self.elf.file_offset(patch.address)?;
            let inside = at.max(offsets.start)..(at + patch.bytes().len() as u64).min(offsets.end);
            let bytes = || &patch.bytes()[(inside.start - at) as usize..(inside.end - at) as usize];
            (!inside.is_empty()).then(|| (inside.start, bytes()))
        });
        let mut patches: Vec<_> = located.collect();
        patches.sort_by_key(|patch| patch.0);
        let mut next = offsets.start.index();
        for (at, bytes) in patches {
            let old = self.elf.data.get(next..at.index());
            put(old.ok_or_else(|| io::Error::other("two changes to the same bytes"))?)?;
            put(bytes)?;
            next = at.index() + bytes.len();
        }
        put(self.elf.data.get(next..offsets.end.index()).unwrap_or_default())
    }
}

fn section_header(section: &Section<New>, name: u32, numbers: &[u32]) -> abi::SectionHeader64<LE> {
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
    input: &'f Elf<'f>,
    file: &'f mut File,
    buffer: Vec<u8>,
    position: FileOffset,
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
            self.input.release();
            bytes = later;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn pad_to(&mut self, offset: FileOffset) -> io::Result<()> {
        let len = u64::try_from(offset.distance_from(self.position))
            .map_err(|_| io::Error::other("parts of the output overlap"))?;
        // Whole writes of zeros are left as a hole.
        let size = WRITE_SIZE as u64;
        let first = len.min(self.position.align_up(size) - self.position);
        self.put(&vec![0; first as usize])?;
        let hole = (len - first) / size * size;
        self.file.seek_relative(hole as i64)?;
        self.position += hole;
        self.put(&vec![0; (offset - self.position) as usize])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}
