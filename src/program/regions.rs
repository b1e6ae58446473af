//! Cuts the code into regions, each a function or a fragment, and attaches the symbols.
//!
//! Bounds come from the unwind entries, which stripping leaves alone. Debug information and symbols add regions only
//! where there is no such entry.

use std::borrow::Cow;
use std::ops::Range;

use object::elf as abi;
use oxc_index::define_nonmax_u32_index_type;
use rayon::prelude::*;

use super::compiled::{self, Compiled, SizedSymbol};
use crate::address::{AddrRange, OldAddr, RangeMap, located};
use crate::arch::{Isa, Mapping};
use crate::elf::{Elf, Section, SymbolTable};
use crate::unwind::frames::Frames;

/// The bytes of code that share one entry of the look-up index.
const INDEX_STEP: u64 = 256;

define_nonmax_u32_index_type! { pub struct RegionId; }

#[derive(Clone, Debug)]
pub struct Region {
    pub code: Range<OldAddr>,
    pub(super) bounds: Bounds,
    /// Whether several unwind entries claim these bytes.
    pub(super) is_contested: bool,
    names: Range<u32>,
}
located!(Region, OldAddr, |region| region.code.clone());

/// What gives a region its start and end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// The unwind entry with this index.
    Described(u32),
    /// As for [`Compiled`].
    Compiled { is_entry: Option<bool> },
    /// A symbol, with nothing to vouch for the code.
    Guessed,
}

/// A symbol in code.
#[derive(Clone, Debug)]
pub struct CodeSymbol<'a> {
    pub text: Cow<'a, str>,
    /// For a local symbol, the name of the nearest `STT_FILE` symbol before it.
    pub file: &'a [u8],
    /// The index of that `STT_FILE` symbol, which tells files of one name apart; otherwise 0.
    pub group: u32,
    pub address: OldAddr,
    pub size: u64,
    pub is_local: bool,
    pub is_function: bool,
}
located!(CodeSymbol<'_>, OldAddr, |symbol| at symbol.address);

pub struct Regions<'a> {
    /// Without overlaps.
    pub regions: RangeMap<Region>,
    pub names: RangeMap<CodeSymbol<'a>>,
    /// Where mapping symbols say that data starts.
    pub data_marks: Vec<OldAddr>,
    /// The executable sections, less the linker's stubs.
    pub sections: RangeMap<Range<OldAddr>>,
    /// From the start of the first of them to the end of the last.
    pub span: Range<OldAddr>,
    /// For each step of `span`, the first region that ends after its start.
    index: Vec<u32>,
}

impl<'a> Regions<'a> {
    pub fn find(elf: &Elf<'a>, headers: &[Section<'a>], isa: &dyn Isa, frames: &Frames) -> Self {
        let code = elf.sections.iter().filter(|section| section.is_code() && !section.holds_stubs());
        let mut sections: Vec<_> = code.map(Section::addresses).collect();
        sections.sort_by_key(|section| section.start);
        sections.dedup_by(|next, kept| next.start < kept.end);
        let span = sections.first().zip(sections.last()).map(|(first, last)| first.start..last.end).unwrap_or_default();
        let sections = RangeMap::new(sections);
        let (names, data_marks) = read_names(headers, isa, &sections);
        let mut regions = described(frames, &sections);
        regions.extend(compiled(elf, isa, &regions, &names, &sections));
        regions.sort_by_key(|region| region.code.start);
        regions.extend(undescribed(&regions, &names, &sections));
        let mut regions = RangeMap::new(regions);
        let mut name = 0;
        for region in regions.iter_mut() {
            name += names[name..].iter().take_while(|name| name.address < region.code.start).count();
            let count = names[name..].iter().take_while(|name| name.address == region.code.start).count();
            region.names = name as u32..(name + count) as u32;
        }
        let mut next = 0;
        let index = span.every(INDEX_STEP).map(|address| {
            next += regions[next..].iter().take_while(|region| region.code.end <= address).count();
            next as u32
        });
        Self { index: index.collect(), regions, names, data_marks, sections, span }
    }

    #[inline]
    pub fn contains(&self, address: OldAddr) -> bool {
        self.span.contains(&address) && self.sections.at(address).is_some()
    }

    pub fn names_of(&self, id: RegionId) -> &[CodeSymbol<'a>] {
        let names = &self.regions[id.index()].names;
        &self.names[names.start as usize..names.end as usize]
    }

    pub fn ids(&self) -> impl Iterator<Item = RegionId> + use<> {
        (0..self.regions.len()).map(RegionId::new)
    }

    pub fn par_ids(&self) -> impl IndexedParallelIterator<Item = RegionId> + use<> {
        (0..self.regions.len()).into_par_iter().map(RegionId::new)
    }

    #[inline]
    pub fn at(&self, address: OldAddr) -> Option<RegionId> {
        let first = *self.index.get(address.distance_from(self.span.start) as usize / INDEX_STEP as usize)? as usize;
        let mut later = self.regions[first..].iter().zip(first..);
        let (region, id) = later.find(|(region, _)| address < region.code.end)?;
        (region.code.start <= address).then(|| RegionId::new(id))
    }

    /// The regions that start at these addresses.
    pub fn within(&self, addresses: Range<OldAddr>) -> impl Iterator<Item = RegionId> + use<> {
        (self.regions.split(addresses.start).0.len()..self.regions.split(addresses.end).0.len()).map(RegionId::new)
    }

    /// The region that starts at `address`.
    #[inline]
    pub fn starting_at(&self, address: OldAddr) -> Option<RegionId> {
        self.at(address).filter(|id| self.regions[id.index()].code.start == address)
    }

    pub fn gap_after(&self, id: RegionId) -> Range<OldAddr> {
        let code = &self.regions[id.index()].code;
        let next = self.regions.get(id.index() + 1).map_or(OldAddr::MAX, |next| next.code.start);
        code.end..next.min(self.sections.at(code.start).map_or(code.end, |section| section.end))
    }

    /// The start of each section up to its first region.
    pub fn leading_gaps(&self) -> impl Iterator<Item = Range<OldAddr>> {
        self.sections.iter().map(|section| {
            let first = self.regions.from(section.start).first();
            section.start..first.map_or(section.end, |first| first.code.start.min(section.end))
        })
    }
}

type CodeSections = RangeMap<Range<OldAddr>>;

/// The symbols in code, and the addresses at which mapping symbols say that data starts.
fn read_names<'a>(
    headers: &[Section<'a>],
    isa: &dyn Isa,
    sections: &CodeSections,
) -> (RangeMap<CodeSymbol<'a>>, Vec<OldAddr>) {
    let of_kind = |kind| headers.iter().find(|section| section.kind == kind);
    let table = of_kind(abi::SHT_SYMTAB).or(of_kind(abi::SHT_DYNSYM)).map(|table| SymbolTable::new(headers, table));
    // In a debug file the sections of code are empty.
    let is_code: Vec<_> =
        headers.iter().map(|section| section.is_loaded() && section.has(abi::SHF_EXECINSTR)).collect();
    let (table, mut file, mut group) = (table.unwrap_or_default(), &[][..], 0);
    let (mut found, mut data_marks) = (Vec::new(), Vec::new());
    for (symbol, index) in table.iter().zip(0..) {
        if symbol.kind() == abi::STT_FILE {
            (file, group) = (table.name(&symbol), index);
        }
        let in_code = symbol.section_index().is_some_and(|index| is_code.get(index) == Some(&true));
        if in_code && symbol.kind() != abi::STT_SECTION && sections.at(symbol.address).is_some() {
            match (symbol.kind() == abi::STT_NOTYPE).then(|| isa.mapping(table.name(&symbol))).flatten() {
                Some(Mapping::Data) => data_marks.push(symbol.address),
                Some(Mapping::Code) => {}
                None => found.push(if symbol.is_local() { (symbol, file, group) } else { (symbol, &[][..], 0) }),
            }
        }
    }
    found.par_sort_by_key(|(symbol, ..)| (symbol.address, !symbol.is_function(), symbol.is_local()));
    let names = found.into_par_iter().map(|(symbol, file, group)| {
        let (bytes, address, size) = (table.name(&symbol), symbol.address, symbol.size);
        // Checking is several times quicker than converting.
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed);
        CodeSymbol { text, file, group, address, size, is_local: symbol.is_local(), is_function: symbol.is_function() }
    });
    (RangeMap::new(names.collect()), data_marks)
}

fn described(frames: &Frames, sections: &CodeSections) -> Vec<Region> {
    let mut regions: Vec<Region> = Vec::new();
    for (fde, index) in frames.fdes.iter().zip(0..) {
        let Some(section) = sections.at(fde.code.start).filter(|_| !fde.code.is_empty()) else { continue };
        let (end, is_contested) = (fde.code.end.min(section.end), fde.code.end > section.end);
        match regions.last_mut() {
            Some(last) if fde.code.start < last.code.end => {
                (last.code.end, last.is_contested) = (last.code.end.max(end), true);
            }
            _ => regions.push(Region {
                code: fde.code.start..end,
                bounds: Bounds::Described(index),
                is_contested,
                names: 0..0,
            }),
        }
    }
    regions
}

/// The functions of known compilers that lie clear of the `described` regions and of each other.
fn compiled(
    elf: &Elf,
    isa: &dyn Isa,
    described: &[Region],
    names: &[CodeSymbol],
    sections: &CodeSections,
) -> Vec<Region> {
    let is_described = |code: &Range<OldAddr>| {
        let next = described.get(described.partition_point(|region| region.code.end <= code.start));
        next.is_some_and(|region| region.code.start < code.end)
    };
    let functions = names.par_iter().filter(|name| name.is_function && name.size > 0).map(|name| {
        let code = name.address..name.address.saturating_add(name.size);
        let (is_main, has_unwind_entry) = (name.text == "main", is_described(&code));
        SizedSymbol { code, is_main, file: name.file, group: name.group, has_unwind_entry }
    });
    let mut found = compiled::by_debug_information(elf, isa.abi());
    found.extend(compiled::by_symbols(elf, functions.collect()));
    found.retain(|Compiled { code, .. }| {
        !code.is_empty()
            && !is_described(code)
            && sections.at(code.start).is_some_and(|section| code.end <= section.end)
    });
    found.sort_by_key(|found| found.code.start);
    let mut regions: Vec<Region> = Vec::new();
    for Compiled { code, is_entry } in found {
        match regions.last_mut() {
            Some(last) if code.start < last.code.end => {
                (last.is_contested, last.code.end) =
                    (last.is_contested || code != last.code, last.code.end.max(code.end));
            }
            _ => regions.push(Region { code, bounds: Bounds::Compiled { is_entry }, is_contested: false, names: 0..0 }),
        }
    }
    regions
}

fn undescribed(described: &[Region], names: &[CodeSymbol], sections: &CodeSections) -> Vec<Region> {
    let functions: Vec<_> = names.iter().filter(|name| name.is_function).collect();
    let (mut added, mut next) = (Vec::<Region>::new(), 0);
    for (index, name) in functions.iter().enumerate() {
        next += described[next..].iter().take_while(|region| region.code.end <= name.address).count();
        let limit = described.get(next).map_or(OldAddr::MAX, |region| region.code.start);
        if limit <= name.address || added.last().is_some_and(|last| name.address < last.code.end) {
            continue;
        }
        let mut later = functions[index..].iter().map(|other| other.address).filter(|&other| other > name.address);
        let end = if name.size > 0 { name.address.saturating_add(name.size) } else { later.next().unwrap_or(limit) };
        let end = end.min(limit).min(sections.at(name.address).map_or(name.address, |section| section.end));
        added.push(Region { code: name.address..end, bounds: Bounds::Guessed, is_contested: false, names: 0..0 });
    }
    added
}
