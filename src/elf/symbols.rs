//! Symbol table entries, read in place and written back.

use object::LittleEndian as LE;
use object::elf as abi;

use super::{Elf, Section};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Symbol {
    /// An offset into the table's strings.
    pub name: u32,
    pub info: u8,
    pub other: u8,
    pub section: u16,
    pub address: u64,
    pub size: u64,
}

impl Symbol {
    pub const SIZE: u64 = 24;

    pub fn local_function(name: u32, section: u16, address: u64, size: u64) -> Self {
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

    pub fn to_bytes(self) -> [u8; Self::SIZE as usize] {
        let mut bytes = [0; Self::SIZE as usize];
        bytes[..4].copy_from_slice(&self.name.to_le_bytes());
        bytes[4..6].copy_from_slice(&[self.info, self.other]);
        bytes[6..8].copy_from_slice(&self.section.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.address.to_le_bytes());
        bytes[16..].copy_from_slice(&self.size.to_le_bytes());
        bytes
    }
}

impl<'a> Elf<'a> {
    /// The index of the `SHT_SYMTAB` or `SHT_DYNSYM` section.
    pub fn symbol_table(&self, kind: abi::SectionType) -> Option<usize> {
        self.sections.iter().position(|section| section.kind == kind)
    }

    /// Every entry of `table`, the null one included.
    pub fn symbols(&self, table: &Section<'a>) -> impl ExactSizeIterator<Item = Symbol> + use<'a> {
        let count = table.data.len() / Symbol::SIZE as usize;
        let entries = object::slice_from_bytes::<abi::Sym64<LE>>(table.data, count).map_or(&[][..], |found| found.0);
        entries.iter().map(|raw| Symbol {
            name: raw.st_name.get(LE),
            info: raw.st_info.0,
            other: raw.st_other.0,
            section: raw.st_shndx.get(LE).0,
            address: raw.st_value.get(LE),
            size: raw.st_size.get(LE),
        })
    }

    /// The name of a symbol of `table`; empty if it is out of bounds.
    pub fn symbol_name(&self, table: &Section<'a>, symbol: &Symbol) -> &'a [u8] {
        let rest = self.sections[table.link as usize].data.get(symbol.name as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }
}
