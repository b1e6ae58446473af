//! Cuts the code into regions, each a function or a fragment, and attaches the symbols.
//!
//! Bounds come from the unwind entries, which stripping leaves alone. A symbol adds a region only where there is
//! no such entry.

use std::borrow::Cow;
use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;

use crate::arch::{Isa, Mapping};
use crate::elf::{Elf, Section};
use crate::unwind::frames::Frames;

/// The bytes of code that share one entry of the look-up index.
const INDEX_STEP: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(pub u32);

#[derive(Clone, Debug)]
pub struct Region {
    pub code: Range<u64>,
    pub(super) fde: Option<u32>,
    /// Whether several unwind entries claim these bytes.
    pub(super) is_contested: bool,
    names: Range<u32>,
}

/// A symbol in code.
#[derive(Clone, Debug)]
pub struct Name<'a> {
    pub text: Cow<'a, str>,
    /// For a local symbol, the name of the nearest `STT_FILE` symbol before it.
    pub file: &'a [u8],
    /// The index of that `STT_FILE` symbol, which tells files of one name apart; otherwise 0.
    pub group: u32,
    pub address: u64,
    pub size: u64,
    pub is_local: bool,
    pub is_function: bool,
}

pub struct Regions<'a> {
    /// By address, without overlaps.
    pub regions: Vec<Region>,
    /// By address.
    pub names: Vec<Name<'a>>,
    /// Where mapping symbols say that data starts.
    pub data_marks: Vec<u64>,
    /// The executable sections, less the linker's stubs; by address.
    pub sections: Vec<Range<u64>>,
    /// From the start of the first of them to the end of the last.
    pub span: Range<u64>,
    /// For each step of `span`, the first region that ends after its start.
    index: Vec<u32>,
}

pub fn holds_stubs(section: &Section) -> bool {
    section.is_code() && (section.name.starts_with(".plt") || section.name == ".iplt")
}

impl<'a> Regions<'a> {
    pub fn find(elf: &Elf<'a>, isa: &dyn Isa, frames: &Frames) -> Self {
        let code = elf.sections.iter().filter(|section| section.is_code() && !holds_stubs(section));
        let mut sections: Vec<_> = code.map(Section::addresses).collect();
        sections.sort_by_key(|section| section.start);
        sections.dedup_by(|next, kept| next.start < kept.end);
        let span = sections.first().zip(sections.last()).map_or(0..0, |(first, last)| first.start..last.end);
        let mut this =
            Self { regions: Vec::new(), names: Vec::new(), data_marks: Vec::new(), sections, span, index: Vec::new() };
        this.read_names(elf, isa);
        this.add_described(frames);
        this.add_undescribed();
        let mut name = 0;
        for region in &mut this.regions {
            name += this.names[name..].iter().take_while(|name| name.address < region.code.start).count();
            let count = this.names[name..].iter().take_while(|name| name.address == region.code.start).count();
            region.names = name as u32..(name + count) as u32;
        }
        let mut next = 0;
        for address in this.span.clone().step_by(INDEX_STEP as usize) {
            next += this.regions[next..].iter().take_while(|region| region.code.end <= address).count();
            this.index.push(next as u32);
        }
        this
    }

    pub fn section_at(&self, address: u64) -> Option<&Range<u64>> {
        self.sections
            .get(self.sections.partition_point(|section| section.end <= address))
            .filter(|s| s.start <= address)
    }

    fn read_names(&mut self, elf: &Elf<'a>, isa: &dyn Isa) {
        let Some(table) = elf.symbol_table(abi::SHT_SYMTAB).or(elf.symbol_table(abi::SHT_DYNSYM)) else { return };
        let table = &elf.sections[table];
        let (mut file, mut group) = (&[][..], 0);
        let mut found = Vec::new();
        for (symbol, index) in elf.symbols(table).zip(0..) {
            if symbol.kind() == abi::STT_FILE {
                (file, group) = (elf.symbol_name(table, &symbol), index);
            }
            let in_code =
                symbol.section_index().and_then(|index| elf.sections.get(index)).is_some_and(Section::is_code);
            if in_code && symbol.kind() != abi::STT_SECTION && self.section_at(symbol.address).is_some() {
                match (symbol.kind() == abi::STT_NOTYPE).then(|| isa.mapping(elf.symbol_name(table, &symbol))).flatten()
                {
                    Some(Mapping::Data) => self.data_marks.push(symbol.address),
                    Some(Mapping::Code) => {}
                    None => found.push(if symbol.is_local() { (symbol, file, group) } else { (symbol, &[][..], 0) }),
                }
            }
        }
        found.par_sort_by_key(|(symbol, ..)| (symbol.address, !symbol.is_function(), symbol.is_local()));
        let names = found.into_par_iter().map(|(symbol, file, group)| {
            let bytes = elf.symbol_name(table, &symbol);
            Name {
                text: str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed),
                file,
                group,
                address: symbol.address,
                size: symbol.size,
                is_local: symbol.is_local(),
                is_function: symbol.is_function(),
            }
        });
        self.names = names.collect();
    }

    fn add_described(&mut self, frames: &Frames) {
        for (fde, index) in frames.fdes.iter().zip(0..) {
            let Some(section) = self.section_at(fde.code.start).filter(|_| !fde.code.is_empty()) else { continue };
            let (end, is_contested) = (fde.code.end.min(section.end), fde.code.end > section.end);
            match self.regions.last_mut() {
                Some(last) if fde.code.start < last.code.end => {
                    (last.code.end, last.is_contested) = (last.code.end.max(end), true);
                }
                _ => {
                    self.regions.push(Region { code: fde.code.start..end, fde: Some(index), is_contested, names: 0..0 })
                }
            }
        }
    }

    fn add_undescribed(&mut self) {
        let functions: Vec<_> = self.names.iter().filter(|name| name.is_function).collect();
        let mut added: Vec<Region> = Vec::new();
        let mut next = 0;
        for (index, name) in functions.iter().enumerate() {
            next += self.regions[next..].iter().take_while(|region| region.code.end <= name.address).count();
            let limit = self.regions.get(next).map_or(u64::MAX, |region| region.code.start);
            if limit <= name.address || added.last().is_some_and(|last| name.address < last.code.end) {
                continue;
            }
            let mut later = functions[index..].iter().map(|other| other.address).filter(|&other| other > name.address);
            let end =
                if name.size > 0 { name.address.saturating_add(name.size) } else { later.next().unwrap_or(u64::MAX) };
            let end = end.min(limit).min(self.section_at(name.address).map_or(0, |section| section.end));
            added.push(Region { code: name.address..end, fde: None, is_contested: false, names: 0..0 });
        }
        self.regions.append(&mut added);
        self.regions.sort_by_key(|region| region.code.start);
    }

    pub fn names_of(&self, id: RegionId) -> &[Name<'a>] {
        let names = &self.regions[id.0 as usize].names;
        &self.names[names.start as usize..names.end as usize]
    }

    pub fn ids(&self) -> impl Iterator<Item = RegionId> + use<> {
        (0..self.regions.len() as u32).map(RegionId)
    }

    pub fn at(&self, address: u64) -> Option<RegionId> {
        let first = *self.index.get((address.wrapping_sub(self.span.start) / INDEX_STEP) as usize)?;
        let mut later = self.regions[first as usize..].iter().zip(first..);
        let (region, id) = later.find(|(region, _)| address < region.code.end)?;
        (region.code.start <= address).then_some(RegionId(id))
    }

    /// The regions that start at these addresses.
    pub fn within(&self, addresses: Range<u64>) -> impl Iterator<Item = RegionId> + use<> {
        let [first, end] =
            [addresses.start, addresses.end].map(|at| self.regions.partition_point(|region| region.code.start < at));
        (first as u32..end as u32).map(RegionId)
    }

    /// The region that starts at `address`.
    pub fn starting_at(&self, address: u64) -> Option<RegionId> {
        self.at(address).filter(|id| self.regions[id.0 as usize].code.start == address)
    }

    pub fn gap_after(&self, id: RegionId) -> Range<u64> {
        let code = &self.regions[id.0 as usize].code;
        let next = self.regions.get(id.0 as usize + 1).map_or(u64::MAX, |next| next.code.start);
        code.end..next.min(self.section_at(code.start).map_or(code.end, |section| section.end))
    }

    /// The start of each section up to its first region.
    pub fn leading_gaps(&self) -> impl Iterator<Item = Range<u64>> {
        self.sections.iter().map(|section| {
            let first = self.regions.get(self.regions.partition_point(|region| region.code.start < section.start));
            section.start..first.map_or(section.end, |first| first.code.start.min(section.end))
        })
    }
}
