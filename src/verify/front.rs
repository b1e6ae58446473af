//! What lay behind the program headers: whether it is still where the program and its tools look for it.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf as abi;

use super::findings::{Finding, Flaw};
use super::layout::{Layout, Pair};
use crate::elf::{Elf, Section};

/// A core dump keeps so much of each file.
const FIRST_PAGE: u64 = 4096;

impl Layout<'_> {
    fn moved_pairs(&self) -> impl Iterator<Item = &Pair<'_>> {
        self.pairs.iter().filter(|pair| pair.old.address != pair.new.address)
    }

    /// The old addresses that no longer hold what they held, although it lives on elsewhere; sorted.
    pub fn lost(&self) -> Vec<Range<u64>> {
        let lost = |pair: &Pair| {
            let now = self.after.bytes_from(pair.old.address).unwrap_or_default();
            let len = pair.new.data.len().min(FIRST_PAGE as usize);
            let last = (0..len).rfind(|&at| now.get(at) != Some(&pair.new.data[at]))?;
            // The end of a note that stays is the start of what follows.
            let is_end = self
                .pairs
                .iter()
                .any(|other| other.new.addresses().end == pair.old.address && other.old.address == other.new.address);
            Some(pair.old.address + u64::from(is_end)..pair.old.address + last as u64 + 1)
        };
        self.moved_pairs().filter_map(lost).collect()
    }

    pub(super) fn check_front(&self, findings: &mut Vec<Finding>) {
        let mut require = |holds: bool, address| findings.extend((!holds).then(|| Flaw::OldImage.at(address)));
        let is_in_first_page = |section: &Section| section.offset + section.size <= FIRST_PAGE;
        for Pair { old, new } in self.pairs.iter().filter(|pair| pair.old.kind == abi::SHT_NOTE) {
            // What the program names has to stay where it is, even if the file gets a new first page.
            let has_stayed = old.address == new.address && new.name != ".note.gnu.build-id";
            require(has_stayed || !is_in_first_page(old) || is_in_first_page(new), new.address);
            require(is_listed(self.before, old) == is_listed(self.after, new), new.address);
        }
        for notes in self.after.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE && segment.file_size > 0)
        {
            let is_old =
                self.before.segments.iter().any(|old| (old.kind, old.addresses()) == (notes.kind, notes.addresses()));
            let sections = self.pairs.iter().map(|pair| pair.new).filter(|section| section.kind == abi::SHT_NOTE);
            let inside = sections.filter(|section| notes.addresses().contains(&section.address));
            let end = inside.clone().map(|section| section.addresses().end).max();
            let size: u64 = inside.map(|section| section.size.next_multiple_of(notes.align.max(1))).sum();
            require(is_old || (size >= notes.file_size && end == Some(notes.addresses().end)), notes.address);
        }
        for Pair { old, new } in self.moved_pairs() {
            let beyond = (old.address + FIRST_PAGE.saturating_sub(old.offset))..old.addresses().end;
            let tail = new.data.get((beyond.start - old.address) as usize..).unwrap_or_default();
            require(tail.is_empty() || self.after.bytes(beyond) == Some(tail), old.address);
        }
        let is_table =
            |pair: &Pair| pair.old.kind != abi::SHT_NOTE && super::layout::is_for_loader(self.before, pair.old);
        let shift = |pair: &Pair| pair.new.address.wrapping_sub(pair.old.address);
        for pairs in self.pairs.windows(2).filter(|pairs| pairs.iter().all(is_table)) {
            require(shift(&pairs[0]) == shift(&pairs[1]), pairs[1].new.address);
        }
        require(self.old_header_is_true(), self.before.image().start);
    }

    /// Whether the ELF header at the old start of the image leads to the program headers.
    fn old_header_is_true(&self) -> bool {
        let (start, header) = (self.before.image().start, self.after.header);
        let found =
            self.after.bytes_from(start).and_then(|bytes| object::from_bytes::<abi::FileHeader64<LE>>(bytes).ok());
        found.is_some_and(|(found, _)| {
            found.e_ident.magic == abi::ELFMAG
                && found.e_phnum.get(LE) == header.e_phnum.get(LE)
                && self.after.file_offset(start.wrapping_add(found.e_phoff.get(LE))) == Some(header.e_phoff.get(LE))
        })
    }

    /// Whether something that has stayed in place leaves no room for one more program header.
    pub(super) fn has_no_room_for_header(&self) -> bool {
        let header = self.after.header;
        let end =
            header.e_phoff.get(LE) + (u64::from(header.e_phnum.get(LE)) + 1) * u64::from(header.e_phentsize.get(LE));
        let moved_notes = self.moved_pairs().filter(|pair| pair.old.kind == abi::SHT_NOTE);
        let needed = end + moved_notes.map(|pair| pair.new.size + pair.new.align).sum::<u64>();
        self.pairs.iter().any(|pair| pair.old.address == pair.new.address && pair.new.offset < needed)
    }
}

fn is_listed(elf: &Elf, note: &Section) -> bool {
    let mut segments = elf.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE);
    segments.any(|segment| {
        segment.address <= note.address
            && note.addresses().end <= segment.addresses().end
            && segment.offset.wrapping_add(note.address - segment.address) == note.offset
    })
}
