//! The debug sections, and the contributions that each unit makes to them.

use std::ops::{Index, IndexMut};

use anyhow::{Context, Result};
use gimli::Reader;
use object::elf as abi;

use crate::address::{Bytes, New, Space, bytes};
use crate::elf::Section;
use crate::elf::debug_sections::Pieces;

/// The sections that are read or changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sect {
    Info,
    Types,
    Abbrev,
    Line,
    Ranges,
    Rnglists,
    Loc,
    Loclists,
    Addr,
    Str,
    StrOffsets,
    Macro,
    Aranges,
    LineStr,
}

const NAMES: [(Sect, &str); 14] = [
    (Sect::Info, ".debug_info"),
    (Sect::Types, ".debug_types"),
    (Sect::Abbrev, ".debug_abbrev"),
    (Sect::Line, ".debug_line"),
    (Sect::Ranges, ".debug_ranges"),
    (Sect::Rnglists, ".debug_rnglists"),
    (Sect::Loc, ".debug_loc"),
    (Sect::Loclists, ".debug_loclists"),
    (Sect::Addr, ".debug_addr"),
    (Sect::Str, ".debug_str"),
    (Sect::StrOffsets, ".debug_str_offsets"),
    (Sect::Macro, ".debug_macro"),
    (Sect::Aranges, ".debug_aranges"),
    (Sect::LineStr, ".debug_line_str"),
];

/// One value for each section, indexed by [`Sect`].
pub type PerSection<T> = [T; NAMES.len()];
pub type DebugSections<'a> = PerSection<&'a [u8]>;

impl<T> Index<Sect> for [T] {
    type Output = T;

    fn index(&self, id: Sect) -> &T {
        &self[id as usize]
    }
}

impl<T> IndexMut<Sect> for [T] {
    fn index_mut(&mut self, id: Sect) -> &mut T {
        &mut self[id as usize]
    }
}

impl Sect {
    pub fn all() -> PerSection<Self> {
        NAMES.map(|(id, _)| id)
    }

    pub fn name(self) -> &'static str {
        NAMES[self].1
    }

    /// Its index among the sections of a file.
    pub fn find(self, headers: &[Section]) -> Option<usize> {
        headers.iter().position(|header| header.is_called(self.name()) && !header.is_loaded())
    }
}

pub fn has_dwarf(headers: &[Section]) -> bool {
    Sect::Info.find(headers).is_some_and(|index| !headers[index].data.is_empty())
}

/// A change to the sections of a file, which are named by index.
pub enum SectionEdit<'a> {
    Replace(usize, Pieces<'a>),
    Remove(usize),
    Add(Section<'static, New>, Pieces<'a>),
}

pub fn new_section<S: Space>(name: &'static str) -> Section<'static, S> {
    Section { name, kind: abi::SHT_PROGBITS, align: 1, ..Section::default() }
}

pub fn bytes_at(section: &[u8], offset: usize) -> Result<Bytes<'_>> {
    Ok(bytes(section.get(offset..).context("an offset is out of bounds")?))
}

/// A stretch of a section that starts with its own length.
#[derive(Clone, Copy, Debug)]
pub struct Contribution {
    pub start: usize,
    pub end: usize,
    /// 8 in 64-bit DWARF, or else 4.
    pub offset_size: usize,
}

impl Contribution {
    /// Returns also the bytes after the length.
    pub fn read(section: &[u8], start: usize) -> Result<(Self, Bytes<'_>)> {
        let mut rest = bytes_at(section, start)?;
        let (len, format) = rest.read_initial_length()?;
        let body = rest.split(len)?;
        Ok((Self { start, end: section.len() - rest.len(), offset_size: format.word_size().into() }, body))
    }

    /// The contributions of a section, up to the first that is damaged.
    pub fn all(section: &[u8]) -> impl Iterator<Item = (Self, Bytes<'_>)> {
        std::iter::successors(Self::read(section, 0).ok(), |(last, _)| Self::read(section, last.end).ok())
    }

    pub fn size(&self) -> usize {
        self.end - self.start
    }

    pub fn length_size(&self) -> usize {
        if self.offset_size == 4 { 4 } else { 12 }
    }

    /// The header of a contribution of lists with a table of `count` offsets. Its length is still to be set.
    pub fn list_header(&self, count: u32) -> Vec<u8> {
        [&self.length_field(0)[..], &[5, 0, 8, 0], &count.to_le_bytes()].concat()
    }

    /// The length field for when the contribution has `size` bytes in all.
    pub fn length_field(&self, size: usize) -> Vec<u8> {
        match self.offset_size {
            4 => (size.saturating_sub(4) as u32).to_le_bytes().to_vec(),
            _ => [&[0xff; 4][..], &(size.saturating_sub(12) as u64).to_le_bytes()].concat(),
        }
    }

    /// Sets the length field of another contribution in this format.
    pub fn set_length(&self, other: &mut [u8]) {
        let field = self.length_field(other.len());
        other.iter_mut().zip(field).for_each(|(byte, new)| *byte = new);
    }
}
