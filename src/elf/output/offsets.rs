//! Where the old bytes and the new segments lie in the file.
//!
//! Symbolizers such as Abseil's and pprof's take the distance between address and file offset to be the same for all
//! code of a file. So the new code is stored as far behind the old as it is loaded, with a hole in the file for the
//! zero-filled data between them.

use object::elf as abi;

use crate::address::{FileOffset, New, NewAddr};
use crate::elf::{Elf, Segment};

/// Beyond this, a copy of the file that knows nothing of holes would be mostly zeros.
const MOST_PADDING: u64 = 256 << 20;
/// No kernel has larger pages, so segments that are this far apart in the file share none.
const LARGEST_PAGE: u64 = 1 << 16;

fn code_segments<'e>(elf: &'e Elf) -> impl Iterator<Item = &'e Segment> {
    elf.loads().iter().filter(|load| load.has(abi::PF_X))
}

/// The segment with `.text`, or else with most of the code. The larger one in an output of BOLT holds what never ran.
fn code_segment<'e>(elf: &'e Elf) -> &'e Segment {
    let has_text = |load: &Segment| elf.section(".text").is_some_and(|text| load.addresses().contains(&text.address));
    code_segments(elf).max_by_key(|load| (has_text(load), load.file_size)).unwrap_or(&elf.loads()[0])
}

/// The alignment that the file was linked for.
pub fn alignment(elf: &Elf) -> u64 {
    code_segments(elf).map(|load| load.align).min().unwrap_or(elf.loads()[0].align).max(4096)
}

#[derive(Clone, Copy)]
pub struct Offsets<'a> {
    elf: &'a Elf<'a>,
    /// The number of bytes put in front of the old file.
    prefix: u64,
    /// The number of bytes put in front of the old code, so that it can lie in huge pages.
    pub gap: u64,
}

impl<'a> Offsets<'a> {
    pub fn new(elf: &'a Elf<'a>, prefix: u64, code_align: u64) -> Self {
        let code = code_segment(elf);
        let gap = code.bias().wrapping_sub(prefix) % code_align.max(1);
        // Some linkers leave a page of addresses free between segments, but none of the file.
        let admits_gap = |load: &Segment| match load.offset >= code.offset {
            true => gap.is_multiple_of(load.align.max(4096)),
            false => load.offsets().end <= code.offset,
        };
        let is_possible =
            code.offset > FileOffset::ZERO && gap <= 2 * LARGEST_PAGE && elf.loads().iter().all(admits_gap);
        Self { elf, prefix, gap: if is_possible { gap } else { 0 } }
    }

    /// The old offset in front of which the gap lies.
    pub fn gap_at(&self) -> FileOffset {
        code_segment(self.elf).offset
    }

    pub fn of_old(&self, offset: FileOffset) -> FileOffset {
        offset + self.prefix + if offset >= self.gap_at() { self.gap } else { 0 }
    }

    /// The old offset of the end of all loaded bytes.
    pub fn old_end(&self) -> FileOffset {
        let stored = self.elf.loads().iter().filter(|load| load.file_size > 0);
        stored.map(|load| load.offsets().end).max().unwrap_or_default()
    }

    /// The address of old code less its new offset.
    pub fn code_bias(&self) -> u64 {
        let code = code_segment(self.elf);
        Segment { offset: self.of_old(code.offset), ..*code }.bias()
    }

    /// An empty segment for new code, above the old image. It gets the alignment `wanted` if the old code allows that.
    pub fn first_segment(&self, wanted: u64) -> Segment<New> {
        let (bias, stored) = (self.code_bias(), self.of_old(self.old_end()));
        let align = alignment(self.elf).max(if bias.is_multiple_of(wanted.max(1)) { wanted } else { 0 });
        let behind_stored = NewAddr::new(stored.get().saturating_add_signed(bias as i64));
        let address = self.elf.end().in_output().max(behind_stored).align_up(align);
        let in_step = FileOffset::new(address.get().wrapping_sub(bias));
        let is_possible = in_step.is_aligned(align) && (stored..=stored + MOST_PADDING).contains(&in_step);
        let offset = if is_possible { in_step } else { stored.align_up(align) };
        Segment { kind: abi::PT_LOAD, offset, address, align, ..Segment::default() }
    }

    /// An empty segment behind `last`.
    pub fn next_segment(&self, last: &Segment<New>) -> Segment<New> {
        let align = alignment(self.elf);
        let offset = last.offsets().end.align_up(align.min(LARGEST_PAGE));
        let address = last.addresses().end.align_up(align) + offset.get() % align;
        Segment { kind: abi::PT_LOAD, offset, address, align, ..Segment::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_gap_for_huge_pages_keeps_every_segment_aligned() {
        for (data_align, gap) in [(3, 4096), (16, 0)] {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("a.s"), format!("ret\n.data\n.p2align {data_align}\n.quad 0\n")).unwrap();
            let flags = ["-fuse-ld=lld", "-nostdlib", "-shared", "a.s"];
            assert!(Command::new("clang-22").args(flags).current_dir(&folder).status().unwrap().success());
            let bytes = std::fs::read(folder.path().join("a.out")).unwrap();
            assert_eq!(Offsets::new(&Elf::parse(&bytes).unwrap(), 0, 2 << 20).gap, gap);
        }
    }
}
