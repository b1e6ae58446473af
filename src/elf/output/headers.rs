//! The ELF header and the program headers of the output.

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf as abi;

use super::room::{HEADER_SIZE, PROGRAM_HEADER_SIZE};
use super::sections::Output;
use crate::address::{FileOffset, New};
use crate::elf::headers::Header;
use crate::elf::{Section, Segment};

impl Output<'_> {
    /// Puts the headers into `front`, the first bytes of the file. `header` has the fields for sections already.
    pub(super) fn write_headers(&self, front: &mut [u8], mut header: Header) -> Result<()> {
        let segments = self.program_headers();
        header.e_entry.set(LE, self.entry.get());
        header.e_phoff.set(LE, HEADER_SIZE);
        header.e_phnum.set(LE, segments.len().try_into().context("too many program headers")?);
        let mut bytes = object::bytes_of(&header).to_vec();
        segments.iter().for_each(|segment| bytes.extend(object::bytes_of(&segment.to_raw())));
        anyhow::ensure!(bytes.len() <= self.room.table_end.index(), "the program headers have outgrown their room");
        bytes.resize(self.room.table_end.index(), 0);
        front[..bytes.len()].copy_from_slice(&bytes);
        if self.room.prefix > 0 {
            // `__ehdr_start` still names the old place. From there the sum with this offset wraps around to the table.
            header.e_phoff.set(LE, HEADER_SIZE.wrapping_sub(self.room.prefix));
            front[self.room.prefix as usize..][..HEADER_SIZE as usize].copy_from_slice(object::bytes_of(&header));
        }
        Ok(())
    }

    fn program_headers(&self) -> Vec<Segment<New>> {
        let mut segments = Vec::new();
        for old in self.elf.segments.iter().filter(|segment| segment.kind != abi::PT_GNU_EH_FRAME) {
            let moved = self.moved_from(old.address).filter(|_| old.file_size > 0);
            match (old.kind, moved) {
                (abi::PT_LOAD, _) => segments.push(self.load(old)),
                (abi::PT_NOTE, _) if self.notes_in(old).any(|index| self.shift(index) != 0) => {
                    segments.extend(self.note_segments(old));
                }
                (abi::PT_GNU_SFRAME, _) if let Some(&Section { offset, address, size, .. }) = self.added(".sframe") => {
                    segments.push(Segment { offset, address, file_size: size, memory_size: size, ..old.in_output() });
                }
                (_, Some(index)) => {
                    let (section, inside) = (self.section(index), old.address - self.elf.sections[index].address);
                    segments.push(Segment {
                        address: section.address + inside,
                        offset: section.offset + inside,
                        ..old.in_output()
                    });
                }
                _ if old.memory_size == 0 => segments.push(old.in_output()),
                _ => segments.push(Segment { offset: self.offsets.of_old(old.offset), ..old.in_output() }),
            }
        }
        let after_loads = segments.iter().rposition(|segment| segment.kind == abi::PT_LOAD).map_or(0, |last| last + 1);
        segments.splice(after_loads..after_loads, self.new_segments.iter().copied());
        if let Some(&Section { offset, address, size, .. }) = self.added(".eh_frame_hdr") {
            let (kind, flags) = (abi::PT_GNU_EH_FRAME, abi::PF_R);
            segments.push(Segment { kind, flags, offset, address, file_size: size, memory_size: size, align: 4 });
        }
        let size = segments.len() as u64 * PROGRAM_HEADER_SIZE;
        let address = self.base() + HEADER_SIZE;
        for table in segments.iter_mut().filter(|segment| segment.kind == abi::PT_PHDR) {
            *table =
                Segment { offset: FileOffset::new(HEADER_SIZE), address, file_size: size, memory_size: size, ..*table };
        }
        segments
    }

    fn added(&self, name: &str) -> Option<&Section<'_, New>> {
        self.sections[self.elf.sections.len()..]
            .iter()
            .map(|section| &section.header)
            .find(|header| header.name == name)
    }

    fn load(&self, old: &Segment) -> Segment<New> {
        let mut load = Segment { offset: self.offsets.of_old(old.offset), ..old.in_output() };
        if old == &self.elf.loads()[0] {
            let file_size = (old.file_size + self.room.prefix).max(self.front_end().get());
            let memory_size = file_size + (old.memory_size - old.file_size);
            load = Segment { offset: FileOffset::ZERO, address: self.base(), file_size, memory_size, ..load };
        }
        let possible = 1u64.unbounded_shl(load.bias().trailing_zeros().min(63));
        Segment { align: if self.room.prefix > 0 { old.align.min(possible) } else { old.align }, ..load }
    }

    /// The indices of the old sections in a segment of notes.
    fn notes_in(&self, segment: &Segment) -> impl Iterator<Item = usize> {
        let is_inside = |section: &Section| section.is_loaded() && segment.addresses().contains(&section.address);
        let notes = self.elf.sections.iter().enumerate().filter(|(_, section)| section.kind == abi::SHT_NOTE);
        notes.filter(move |(_, section)| is_inside(section)).map(|(index, _)| index)
    }

    /// One segment for each stretch in which the notes of `old` now lie.
    fn note_segments(&self, old: &Segment) -> Vec<Segment<New>> {
        let mut notes: Vec<_> = self.notes_in(old).map(|index| self.section(index)).collect();
        notes.sort_by_key(|note| note.address);
        let runs = notes.chunk_by(|one, next| one.addresses().end.align_up(next.align) == next.address);
        let segment = |run: &[&Section<New>]| {
            let size = run[run.len() - 1].addresses().end - run[0].address;
            Segment {
                address: run[0].address,
                offset: run[0].offset,
                file_size: size,
                memory_size: size,
                ..old.in_output()
            }
        };
        runs.map(segment).collect()
    }
}
