//! What lay behind the program headers: whether it is still where the program and its tools look for it.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf as abi;

use super::findings::{Finding, Flaw};
use super::layout::{SectionPair, SectionPairs};
use crate::address::{FileOffset, OldAddr, Space};
use crate::elf::{Elf, Section};

/// A core dump keeps so much of each file.
const FIRST_PAGE: u64 = 4096;

/// The old addresses that no longer hold what they held, although it lives on elsewhere; sorted.
pub fn lost(layout: &SectionPairs) -> Vec<Range<OldAddr>> {
    let lost = |pair: &SectionPair| {
        let now = layout.after.bytes_from(pair.old.address.in_output()).unwrap_or_default();
        let len = pair.new.data.len().min(FIRST_PAGE as usize);
        let last = (0..len).rfind(|&at| now.get(at) != Some(&pair.new.data[at]))?;
        // The end of a note that stays is the start of what follows.
        let is_end =
            layout.pairs.iter().any(|other| other.old.addresses().end == pair.old.address && other.shift() == 0);
        Some(pair.old.address + u64::from(is_end)..pair.old.address + last as u64 + 1)
    };
    layout.moved_pairs().filter_map(lost).collect()
}

pub fn check(layout: &SectionPairs, findings: &mut Vec<Finding>) {
    let mut require = |holds: bool, address| findings.extend((!holds).then(|| Flaw::OldImage.at(address)));
    let is_in_first_page = |offsets: Range<FileOffset>| offsets.end.get() <= FIRST_PAGE;
    for SectionPair { old, new } in layout.pairs.iter().filter(|pair| pair.old.kind == abi::SHT_NOTE) {
        // What the program names has to stay where it is, even if the file gets a new first page.
        let has_stayed = old.address.in_output() == new.address && new.name != ".note.gnu.build-id";
        require(has_stayed || !is_in_first_page(old.offsets()) || is_in_first_page(new.offsets()), new.address);
        require(is_listed(layout.before, old) == is_listed(layout.after, new), new.address);
    }
    for notes in layout.after.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE && segment.file_size > 0) {
        let is_old = layout
            .before
            .segments
            .iter()
            .any(|old| (old.kind, old.in_output().addresses()) == (notes.kind, notes.addresses()));
        let sections = layout.pairs.iter().map(|pair| pair.new).filter(|section| section.kind == abi::SHT_NOTE);
        let inside = sections.filter(|section| notes.addresses().contains(&section.address));
        let end = inside.clone().map(|section| section.addresses().end).max();
        let size: u64 = inside.map(|section| section.size.next_multiple_of(notes.align.max(1))).sum();
        require(is_old || (size >= notes.file_size && end == Some(notes.addresses().end)), notes.address);
    }
    for SectionPair { old, new } in layout.moved_pairs() {
        let old = old.in_output();
        let beyond = (old.address + FIRST_PAGE.saturating_sub(old.offset.get()))..old.addresses().end;
        let tail = new.data.get((beyond.start - old.address) as usize..).unwrap_or_default();
        require(tail.is_empty() || layout.after.bytes(beyond) == Some(tail), old.address);
    }
    let is_table =
        |pair: &SectionPair| pair.old.kind != abi::SHT_NOTE && super::layout::is_for_loader(layout.before, pair.old);
    for pairs in layout.pairs.windows(2).filter(|pairs| pairs.iter().all(is_table)) {
        require(pairs[0].shift() == pairs[1].shift(), pairs[1].new.address);
    }
    require(old_header_is_true(layout), layout.before.image().start.in_output());
}

/// Whether the ELF header at the old start of the image leads to the program headers.
fn old_header_is_true(layout: &SectionPairs) -> bool {
    let (start, header) = (layout.before.image().start.in_output(), layout.after.header);
    let found =
        layout.after.bytes_from(start).and_then(|bytes| object::from_bytes::<abi::FileHeader64<LE>>(bytes).ok());
    found.is_some_and(|(found, _)| {
        found.e_ident.magic == abi::ELFMAG
            && found.e_phnum.get(LE) == header.e_phnum.get(LE)
            && layout.after.file_offset(start.offset(found.e_phoff.get(LE) as i64))
                == Some(FileOffset::new(header.e_phoff.get(LE)))
    })
}

fn is_listed<S: Space>(elf: &Elf<S>, note: &Section<S>) -> bool {
    let mut segments = elf.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE);
    segments.any(|segment| {
        segment.address <= note.address
            && note.addresses().end <= segment.addresses().end
            && segment.offset + (note.address - segment.address) == note.offset
    })
}
