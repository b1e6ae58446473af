//! Making room for more program headers.
//!
//! The table grows where it is, and the sections in its way move to the new read-only segment. That works for
//! sections that only headers and dynamic tags refer to. A static executable has others there, so its first
//! segment grows downward instead, and the new headers go in front of the old ones.

use anyhow::{Result, ensure};
use object::LittleEndian as LE;
use object::elf as abi;

use crate::elf::{Elf, Section};

pub const HEADER_SIZE: u64 = 64;
pub const PROGRAM_HEADER_SIZE: u64 = 56;

/// The kernel maps nothing below this address by default.
const LOWEST_ADDRESS: u64 = 0x10000;

#[derive(Default)]
pub struct Room {
    /// Sections in the way, each with its offset in the new read-only segment.
    pub displaced: Vec<(usize, u64)>,
    /// The file offset up to which old bytes give way to the new headers.
    pub cleared: u64,
    /// The number of bytes put in front of the first segment.
    pub prefix: u64,
}

impl Room {
    pub fn find(elf: &Elf, page_size: u64, headers: usize) -> Result<Self> {
        let first = &elf.loads()[0];
        ensure!(first.offset == 0, "the ELF header is not loaded");
        // patchelf 0.14 corrupts a file that has no free slot after the table.
        let end = HEADER_SIZE + (headers as u64 + 1) * PROGRAM_HEADER_SIZE;
        if let Some(room) = Self::by_displacing(elf, end) {
            return Ok(room);
        }
        let prefix = end.next_multiple_of(page_size);
        let can_grow_down = !elf.is_position_independent() && first.address >= LOWEST_ADDRESS + prefix;
        ensure!(can_grow_down, "there is no room for more program headers");
        Ok(Self { prefix, ..Self::default() })
    }

    fn by_displacing(elf: &Elf, mut end: u64) -> Option<Self> {
        let first = &elf.loads()[0];
        let is_other_load_in_the_way = elf.loads()[1..].iter().any(|load| load.file_size > 0 && load.offset < end);
        if elf.header.e_phoff.get(LE) != HEADER_SIZE || end > first.file_size || is_other_load_in_the_way {
            return None;
        }
        let cleared = end;
        // The notes of one segment have to stay together.
        for notes in elf.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE && segment.offset < cleared) {
            end = end.max(notes.offset + notes.file_size);
        }
        let is_in_the_way = |section: &Section| section.is_loaded() && !section.data.is_empty() && section.offset < end;
        let mut sections: Vec<_> =
            elf.sections.iter().enumerate().filter(|(_, section)| is_in_the_way(section)).collect();
        if !sections.iter().all(|(_, section)| is_movable(elf, section)) {
            return None;
        }
        // `objcopy --only-keep-debug` wants notes first in their segment.
        sections.sort_by_key(|(_, section)| (section.kind != abi::SHT_NOTE, section.offset));
        let mut displaced = Vec::new();
        let mut next = 0u64;
        for (index, section) in sections {
            next = next.next_multiple_of(section.align);
            displaced.push((index, next));
            next += section.size;
        }
        Some(Self { displaced, cleared, prefix: 0 })
    }
}

fn is_movable(elf: &Elf, section: &Section) -> bool {
    match section.kind {
        abi::SHT_NOTE => true,
        abi::SHT_HASH | abi::SHT_GNU_HASH | abi::SHT_DYNSYM | abi::SHT_STRTAB | abi::SHT_RELA | abi::SHT_RELR => {
            !elf.dynamic.is_empty()
        }
        abi::SHT_GNU_VERSYM | abi::SHT_GNU_VERNEED | abi::SHT_GNU_VERDEF => true,
        _ => elf.segment(abi::PT_INTERP).is_some_and(|interpreter| interpreter.address == section.address),
    }
}
