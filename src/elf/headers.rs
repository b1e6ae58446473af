//! Program headers and section headers.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::FileHeader;

use crate::address::{Addr, FileOffset, New, Old, Space};

pub type Header = abi::FileHeader64<LE>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment<S: Space = Old> {
    pub kind: abi::ProgramType,
    pub flags: abi::ProgramFlags,
    pub offset: FileOffset,
    pub address: Addr<S>,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub fn in_output(&self) -> Segment<New> {
        let Self { kind, flags, offset, address, file_size, memory_size, align } = *self;
        Segment { kind, flags, offset, address: address.in_output(), file_size, memory_size, align }
    }
}

impl<S: Space> Segment<S> {
    /// The header as it is stored.
    pub fn to_raw(self) -> abi::ProgramHeader64<LE> {
        abi::ProgramHeader64 {
            p_type: self.kind.into(),
            p_flags: self.flags.into(),
            p_offset: self.offset.get().into(),
            p_vaddr: self.address.get().into(),
            p_paddr: self.address.get().into(),
            p_filesz: self.file_size.into(),
            p_memsz: self.memory_size.into(),
            p_align: self.align.into(),
        }
    }

    pub fn offsets(&self) -> Range<FileOffset> {
        self.offset.span(self.file_size)
    }

    /// Its addresses less their file offsets.
    pub fn bias(&self) -> u64 {
        self.address.get().wrapping_sub(self.offset.get())
    }

    pub fn addresses(&self) -> Range<Addr<S>> {
        self.address..self.address + self.memory_size
    }

    pub fn has(&self, flag: abi::ProgramFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Section<'a, S: Space = Old> {
    pub name: &'a str,
    pub kind: abi::SectionType,
    pub flags: abi::SectionFlags,
    pub address: Addr<S>,
    pub offset: FileOffset,
    pub size: u64,
    pub link: u32,
    pub info: u32,
    pub align: u64,
    pub entry_size: u64,
    /// The bytes as stored: still compressed, and empty for a zero-filled section.
    pub data: &'a [u8],
}

impl<'a> Section<'a> {
    pub fn in_output(&self) -> Section<'a, New> {
        let Self { name, kind, flags, address, offset, size, link, info, align, entry_size, data } = *self;
        Section { name, kind, flags, address: address.in_output(), offset, size, link, info, align, entry_size, data }
    }
}

impl<S: Space> Section<'_, S> {
    /// The header as it is stored, with the name at this offset.
    pub fn to_raw(self, name: u32) -> abi::SectionHeader64<LE> {
        abi::SectionHeader64 {
            sh_name: name.into(),
            sh_type: self.kind.into(),
            sh_flags: self.flags.into(),
            sh_addr: self.address.get().into(),
            sh_offset: self.offset.get().into(),
            sh_size: self.size.into(),
            sh_link: self.link.into(),
            sh_info: self.info.into(),
            sh_addralign: self.align.into(),
            sh_entsize: self.entry_size.into(),
        }
    }

    pub fn offsets(&self) -> Range<FileOffset> {
        self.offset.span(self.size)
    }

    pub fn addresses(&self) -> Range<Addr<S>> {
        self.address..self.address + self.size
    }

    pub fn has(&self, flag: abi::SectionFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    pub fn is_loaded(&self) -> bool {
        self.has(abi::SHF_ALLOC)
    }

    pub fn is_code(&self) -> bool {
        self.is_loaded() && self.has(abi::SHF_EXECINSTR) && !self.data.is_empty()
    }

    pub fn holds_stubs(&self) -> bool {
        self.is_code() && (self.name.starts_with(".plt") || self.name == ".iplt")
    }
}

/// Addresses stay far enough below 2^64 that adding a size or a displacement to one cannot overflow.
pub const ADDRESS_LIMIT: u64 = 1 << 56;

fn stored(data: &[u8], offset: FileOffset, size: u64) -> Option<&[u8]> {
    if size == 0 { Some(&[]) } else { data.get(offset.index()..)?.get(..size as usize) }
}

pub fn read_segments<S: Space>(header: &Header, data: &[u8]) -> Result<Vec<Segment<S>>> {
    let headers = header.program_headers(LE, data).context("truncated or corrupt program headers")?;
    let read = |(index, raw): (usize, &abi::ProgramHeader64<LE>)| {
        let segment = Segment {
            kind: raw.p_type.get(LE),
            flags: raw.p_flags.get(LE),
            offset: Addr::new(raw.p_offset.get(LE)),
            address: Addr::new(raw.p_vaddr.get(LE)),
            file_size: raw.p_filesz.get(LE),
            memory_size: raw.p_memsz.get(LE),
            align: raw.p_align.get(LE),
        };
        ensure!(
            stored(data, segment.offset, segment.file_size).is_some(),
            "truncated or corrupt: segment {index} lies beyond the end of the file"
        );
        ensure!(
            segment.address.get().max(segment.memory_size).max(segment.offset.get()) < ADDRESS_LIMIT,
            "segment {index} lies outside a program's address space"
        );
        let is_sound = segment.file_size <= segment.memory_size
            && segment.align.max(1).is_power_of_two()
            && segment.align <= 1 << 30;
        ensure!(segment.kind != abi::PT_LOAD || is_sound, "corrupt ELF file: bad size or alignment of segment {index}");
        Ok(segment)
    };
    headers.iter().enumerate().map(read).collect()
}

pub fn read_sections<'a, S: Space>(header: &Header, data: &'a [u8]) -> Result<Vec<Section<'a, S>>> {
    let table = header.sections(LE, data).context("truncated or corrupt section headers")?;
    ensure!(!table.is_empty(), "the file has no section headers");
    ensure!(table.len() < 65000, "the file has {} sections; the limit is 65,000", table.len());
    let read = |raw: &abi::SectionHeader64<LE>| {
        let name = str::from_utf8(table.section_name(LE, raw).context("corrupt section name")?);
        let mut section = Section {
            name: name.context("corrupt section name")?,
            kind: raw.sh_type.get(LE),
            flags: raw.sh_flags.get(LE),
            address: Addr::new(raw.sh_addr.get(LE)),
            offset: Addr::new(raw.sh_offset.get(LE)),
            size: raw.sh_size.get(LE),
            link: raw.sh_link.get(LE),
            info: raw.sh_info.get(LE),
            align: raw.sh_addralign.get(LE).max(1),
            entry_size: raw.sh_entsize.get(LE),
            data: &[],
        };
        let is_sound = section.address.get().max(section.size).max(section.offset.get()) < ADDRESS_LIMIT
            && section.align <= 1 << 30
            && (section.link as usize) < table.len();
        ensure!(is_sound, "corrupt header of section {}", section.name);
        if !matches!(section.kind, abi::SHT_NOBITS | abi::SHT_NULL) {
            section.data = stored(data, section.offset, section.size).with_context(|| {
                format!("truncated or corrupt: section {} lies beyond the end of the file", section.name)
            })?;
        }
        Ok(section)
    };
    table.iter().map(read).collect()
}
