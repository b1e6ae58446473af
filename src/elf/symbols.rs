//! Symbol table entries, read in place and written back.

use std::marker::PhantomData;

use object::LittleEndian as LE;
use object::elf as abi;

use super::file::Elf;
use super::headers::Section;
use crate::address::{Addr, New, Old, Space};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Symbol<S: Space = Old> {
    /// An offset into the table's strings.
    pub name: u32,
    pub info: u8,
    pub other: u8,
    pub section: u16,
    pub address: Addr<S>,
    pub size: u64,
}

impl Symbol {
    pub const SIZE: u64 = 24;

    pub fn in_output(self) -> Symbol<New> {
        let Self { name, info, other, section, address, size } = self;
        Symbol { name, info, other, section, address: address.in_output(), size }
    }
}

impl<S: Space> Symbol<S> {
    pub fn local_function(name: u32, section: u16, address: Addr<S>, size: u64) -> Self {
        Self { name, info: abi::STT_FUNC.0, other: 0, section, address, size }
    }

    pub fn kind(&self) -> abi::SymbolType {
        abi::SymbolType(self.info & 0xf)
    }

    pub fn is_local(&self) -> bool {
        self.info >> 4 == abi::STB_LOCAL.0
    }

    pub fn is_function(&self) -> bool {
        matches!(self.kind(), abi::STT_FUNC | abi::STT_GNU_IFUNC) && self.section_index().is_some()
    }

    /// The section that defines the symbol, unless it is undefined, absolute or common.
    pub fn section_index(&self) -> Option<usize> {
        (1..0xff00).contains(&self.section).then_some(self.section.into())
    }

    pub fn to_bytes(self) -> [u8; Symbol::SIZE as usize] {
        let mut bytes = [0; Symbol::SIZE as usize];
        bytes[..4].copy_from_slice(&self.name.to_le_bytes());
        bytes[4..6].copy_from_slice(&[self.info, self.other]);
        bytes[6..8].copy_from_slice(&self.section.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.address.to_le_bytes());
        bytes[16..].copy_from_slice(&self.size.to_le_bytes());
        bytes
    }
}

/// The entries of a symbol table, the null one included, and its strings.
#[derive(Clone, Copy, Default)]
pub struct SymbolTable<'a, S: Space = Old> {
    entries: &'a [abi::Sym64<LE>],
    pub strings: &'a [u8],
    space: PhantomData<S>,
}

impl<'a, S: Space> SymbolTable<'a, S> {
    /// `table` is one of `sections`.
    pub fn new(sections: &[Section<'a, S>], table: &Section<'a, S>) -> Self {
        let entries = object::slice_from_bytes(table.data, table.data.len() / Symbol::SIZE as usize);
        let entries = entries.map_or(&[][..], |found| found.0);
        Self { entries, strings: sections[table.link as usize].data, space: PhantomData }
    }

    pub fn is_empty(self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(self, index: usize) -> Option<Symbol<S>> {
        self.entries.get(index).map(|raw| Symbol {
            name: raw.st_name.get(LE),
            info: raw.st_info.0,
            other: raw.st_other.0,
            section: raw.st_shndx.get(LE).0,
            address: Addr::new(raw.st_value.get(LE)),
            size: raw.st_size.get(LE),
        })
    }

    pub fn iter(self) -> impl Iterator<Item = Symbol<S>> + use<'a, S> {
        (0..self.entries.len()).filter_map(move |index| self.get(index))
    }

    pub fn functions(self) -> impl Iterator<Item = Symbol<S>> + use<'a, S> {
        self.iter().filter(Symbol::is_function)
    }

    /// Empty if it is out of bounds.
    pub fn name(self, symbol: &Symbol<S>) -> &'a [u8] {
        let rest = self.strings.get(symbol.name as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }
}

impl<'a, S: Space> Elf<'a, S> {
    /// The strings of the dynamic entries with this tag.
    pub(crate) fn dynamic_names(&self, tag: abi::DynamicTag) -> impl Iterator<Item = &'a [u8]> {
        let (table, entries) = (self.symbols(abi::SHT_DYNSYM), self.dynamic.iter());
        let entries = entries.filter(move |entry| entry.tag == tag);
        entries.map(move |entry| table.name(&Symbol { name: entry.value as u32, ..Symbol::default() }))
    }

    /// The table of the kind `SHT_SYMTAB` or `SHT_DYNSYM`; empty if there is none.
    pub(crate) fn symbols(&self, kind: abi::SectionType) -> SymbolTable<'a, S> {
        let table = self.sections.iter().find(|section| section.kind == kind);
        table.map(|table| SymbolTable::new(&self.sections, table)).unwrap_or_default()
    }

    /// `.symtab`, or in a stripped file `.dynsym`.
    pub(crate) fn best_symbols(&self) -> SymbolTable<'a, S> {
        Some(self.symbols(abi::SHT_SYMTAB)).filter(|table| !table.is_empty()).unwrap_or(self.symbols(abi::SHT_DYNSYM))
    }
}
