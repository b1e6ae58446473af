//! Gives the new code its addresses and builds the output around it.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use object::elf as abi;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::assemble::{Assembled, Part};
use super::veneers::{self, Group};
use super::{mirrors, probes, symbols, wrappers};
use crate::arch::{Code, Mapping, Space, Target};
use crate::elf::{Demand, NEW_CODE_SECTION, Output, Section, Symbol};
use crate::map::AddressMap;
use crate::program::{FunctionId, Pin, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The output gets an address map and debug information.
    Release { redirects_old_calls: bool, code_align: u64, is_advice_requested: bool },
    /// The output gets writable data.
    Training,
}

/// What the tool adds besides the functions.
#[derive(Default)]
pub struct Extras<'a> {
    pub runtime: Code,
    /// Stored one after another.
    pub constants: Vec<Cow<'a, [u8]>>,
}

#[derive(Clone, Copy, Default)]
struct Placement {
    hot: u64,
    cold: u64,
    mirrors: u64,
}

/// Methods that take the index of a function count in the order given to [`Linker::new`].
pub struct Linker<'a> {
    pub(super) program: &'a Program<'a>,
    pub(super) functions: Vec<Assembled>,
    /// The output's index of the section with the new code.
    pub(super) section: usize,
    pub(super) groups: Vec<Group>,
    pub(super) wrappers: Vec<wrappers::Placed>,
    pub(super) purpose: Purpose,
    pub(super) output: Output<'a>,
    placements: Vec<Placement>,
    indices: Vec<Option<u32>>,
    /// By old address: the copy.
    entrances: FxHashMap<u64, u64>,
    start: u64,
    pub(super) runtime: u64,
    constants: u64,
    variables: u64,
}

impl<'a> Linker<'a> {
    /// Places the entry parts of `functions` in this order, and then their cold parts.
    pub fn new(program: &'a Program<'a>, functions: Vec<Assembled>, purpose: Purpose) -> Result<Self> {
        let least = if let Purpose::Release { code_align, .. } = purpose { code_align } else { 0 };
        let demand = Demand {
            segments: if purpose == Purpose::Training { 3 } else { 2 },
            code_align: functions.iter().map(|function| u64::from(function.parts[0].align)).fold(least, u64::max),
            is_named: &|addresses| program.names_any(addresses),
        };
        let output = Output::new(program.elf, &demand)?;
        let mut placements = vec![Placement::default(); functions.len()];
        let start = output.next_address(1);
        let mut next = start;
        let mut groups = veneers::groups(program, &functions, start);
        for group in &mut groups {
            for index in 0..2 {
                for (function, placement) in
                    functions.iter().zip(&mut placements).take(group.functions.end).skip(group.functions.start)
                {
                    let Some(part) = function.parts.get(index) else { continue };
                    // A cold part starts behind a trap, so that no debugger joins it to the part before.
                    let address = first_place(program, function, part, next + index as u64)?;
                    *[&mut placement.hot, &mut placement.cold][index] = address;
                    next = address + u64::from(part.code.offset());
                }
            }
            group.island = next;
            next += u64::from(group.code.offset());
        }
        let wrappers = if functions.is_empty() { Vec::new() } else { wrappers::place(program, next) };
        next = wrappers.last().map_or(next, |last| last.address + u64::from(last.code.offset()));
        let mut linker = Self {
            program,
            section: 0,
            groups,
            wrappers,
            purpose,
            output,
            placements,
            indices: vec![None; program.functions.len()],
            entrances: FxHashMap::default(),
            start,
            runtime: (next + 1).next_multiple_of(64),
            constants: 0,
            variables: 0,
            functions,
        };
        for (index, function) in linker.functions.iter().enumerate() {
            linker.indices[function.function.0 as usize] = Some(index as u32);
            for &(old, new) in &function.entrances {
                linker.entrances.insert(old, linker.resolve(new, index));
            }
        }
        Ok(linker)
    }

    /// The addresses of the functions' new code. The runtime code follows.
    pub fn code(&self) -> std::ops::Range<u64> {
        self.start..self.runtime
    }

    pub fn index_of(&self, function: FunctionId) -> Option<usize> {
        self.indices[function.0 as usize].map(|index| index as usize)
    }

    /// The start of a function's first part.
    pub fn entry_of(&self, index: usize) -> u64 {
        self.placements[index].hot
    }

    /// Whether no byte of the function may change.
    pub(super) fn is_left_alone(&self, function: FunctionId) -> bool {
        matches!(self.program.function(function).pinned, Some(Pin::Skipped | Pin::Unverified))
    }

    /// The address of a target in the code of the function with this index.
    pub(super) fn resolve(&self, Target { space, value }: Target, index: usize) -> u64 {
        match space {
            Space::Fixed => value,
            Space::Code => self.entrances.get(&value).copied().unwrap_or(value),
            Space::Hot => self.placements[index].hot + value,
            Space::Cold => self.placements[index].cold + value,
            Space::Runtime => self.runtime + value,
            Space::Constants => self.constants + value,
            Space::Mirrors => self.placements[index].mirrors + value,
            Space::Variables => self.variables + self.functions.get(index).map_or(0, |own| own.variables) + value,
        }
    }

    pub(super) fn fill(&self, code: &mut Code, address: u64, index: usize) -> Result<()> {
        for fixup in &code.fixups {
            let (place, target) = (address + u64::from(fixup.offset), self.resolve(fixup.target(), index));
            let mut fill =
                |target| self.program.isa.fill(fixup.field, &mut code.bytes[fixup.offset as usize..], place, target);
            ensure!(
                fill(target) || self.veneer(fixup.target(), index).is_some_and(fill),
                "new code at {place:#x} cannot reach {target:#x}; the program and its zero-filled data span too much"
            );
        }
        Ok(())
    }

    /// Each part in address order: its function's index, its own index there, and its address.
    pub(super) fn parts(&self) -> Vec<(usize, usize, u64)> {
        let placed = self.placements.iter().enumerate();
        let hot = placed.clone().map(|(index, placement)| (index, 0, placement.hot));
        let cold = placed.filter(|part| part.1.cold != 0).map(|(index, placement)| (index, 1, placement.cold));
        let mut parts: Vec<_> = hot.chain(cold).collect();
        parts.sort_by_key(|part| part.2);
        parts
    }

    fn reserve_code(&mut self, runtime_size: u64) {
        let size = self.runtime + runtime_size - self.start;
        let flags = abi::SectionFlags(abi::SHF_ALLOC.0 | abi::SHF_EXECINSTR.0);
        let header =
            Section { name: NEW_CODE_SECTION, kind: abi::SHT_PROGBITS, flags, size, align: 64, ..Section::default() };
        self.section = self.output.reserve_section(header);
    }

    /// For [`Purpose::Training`]: adds `size` zero-filled bytes after runtime code of this size, and returns their address.
    pub fn place_variables(&mut self, runtime_size: u64, size: u64) -> u64 {
        self.reserve_code(runtime_size);
        self.output.start_segment(abi::ProgramFlags(abi::PF_R.0 | abi::PF_W.0));
        let flags = abi::SectionFlags(abi::SHF_ALLOC.0 | abi::SHF_WRITE.0);
        // elfutils takes a writable segment with no stored bytes for a mistake.
        let stored = Section { name: ".data.relayout", kind: abi::SHT_PROGBITS, flags, ..Section::default() };
        self.output.add_section(stored, vec![[0; 8][..].into()]);
        let align = self.program.isa.abi().page_size;
        let zeros = self.output.reserve_section(Section {
            name: ".bss.relayout",
            kind: abi::SHT_NOBITS,
            size,
            align,
            ..stored
        });
        self.variables = self.output.section(zeros).address;
        self.variables
    }

    pub fn finish(mut self, mut extras: Extras<'a>) -> Result<Output<'a>> {
        if self.variables == 0 {
            self.reserve_code(extras.runtime.offset().into());
        }
        self.output.start_read_only_segment();
        if !extras.constants.is_empty() {
            self.constants = self.output.add_data(".rodata.relayout", 8, std::mem::take(&mut extras.constants));
        }
        self.add_mirrors();
        self.add_wrappers()?;
        self.add_unwind_tables(&extras.runtime)?;
        let redirects = self.redirect()?;
        self.output.patch(redirects.patches);
        let map = self.address_map(redirects.overwritten);
        if self.purpose != Purpose::Training {
            self.output.add_data(crate::map::SECTION, 1, vec![map.encode().into()]);
        }
        self.write_code(extras.runtime)?;

        let Self { program, mut output, section, purpose, functions, .. } = self;
        drop(functions);
        // Static relocations describe bytes that are no longer the whole truth.
        for (index, section) in program.elf.sections.iter().enumerate() {
            if matches!(section.kind, abi::SHT_RELA | abi::SHT_REL | abi::SHT_CREL) {
                output.remove_section(index);
            }
        }
        symbols::update(program, &map, section, &mut output);
        mark_as_code(program, section, &mut output);
        probes::update(program.elf, &map, &mut output);
        if purpose != Purpose::Training {
            crate::dwarf::update(program, &map, &mut output)?;
        }
        Ok(output)
    }

    fn add_mirrors(&mut self) {
        let mut pieces = Vec::new();
        for (index, address, bytes) in self.write_mirrors(self.output.next_address(4)) {
            self.placements[index].mirrors = address;
            pieces.push(Cow::Owned(bytes));
        }
        if !pieces.is_empty() {
            self.output.add_data(mirrors::SECTION, 4, pieces);
        }
    }

    fn address_map(&self, overwritten: Vec<std::ops::Range<u64>>) -> AddressMap {
        let original_build_id = self.program.elf.build_id().unwrap_or_default().to_vec();
        let is_advice_requested = matches!(self.purpose, Purpose::Release { is_advice_requested: true, .. });
        let mut map = AddressMap { original_build_id, overwritten, is_advice_requested, ..AddressMap::default() };
        for (index, number, address) in self.parts() {
            let (function, first) = (&self.functions[index], map.spans.len());
            let part = &function.parts[number];
            map.spans.extend(part.spans.iter().map(|span| crate::map::Span {
                new: address + u64::from(span.offset),
                old: span.old.address,
                call: span.old.call,
                len: span.len,
                kind: span.kind,
            }));
            map.parts.push(crate::map::Part {
                code: address..address + u64::from(part.code.offset()),
                function: self.program.function(function.function).address,
                is_entry: number == 0,
                spans: first..map.spans.len(),
            });
        }
        map
    }

    fn write_code(&mut self, mut runtime: Code) -> Result<()> {
        let places = self.parts();
        let take = |(index, part, address): (usize, usize, u64)| {
            (std::mem::take(&mut self.functions[index].parts[part].code), address, index)
        };
        let mut parts: Vec<_> = places.into_iter().map(take).collect();
        let islands = self.groups.iter_mut().filter(|group| !group.code.bytes.is_empty());
        parts.extend(islands.map(|group| (std::mem::take(&mut group.code), group.island, usize::MAX)));
        parts.extend(self.wrappers.drain(..).map(|wrapper| (wrapper.code, wrapper.address, usize::MAX)));
        parts.sort_by_key(|part| part.1);
        let ends: Vec<_> = parts.iter().skip(1).map(|part| part.1).chain([self.runtime]).collect();
        let trap = self.program.isa.abi().trap;
        parts.par_iter_mut().zip(ends).try_for_each(|((code, address, index), end)| {
            self.fill(code, *address, *index)?;
            code.fixups = Vec::new();
            code.bytes.reserve_exact((end - *address) as usize - code.bytes.len());
            code.bytes.resize((end - *address) as usize, trap);
            anyhow::Ok(())
        })?;
        self.fill(&mut runtime, self.runtime, usize::MAX)?;
        let before = vec![trap; (parts.first().map_or(self.runtime, |part| part.1) - self.start) as usize];
        let pieces = [before].into_iter().chain(parts.into_iter().map(|part| part.0.bytes)).chain([runtime.bytes]);
        self.output.fill_section(self.section, pieces.map(Cow::Owned).collect());
        Ok(())
    }
}

/// The lowest address from `from` on that suits the part.
fn first_place(program: &Program, function: &Assembled, part: &Part, from: u64) -> Result<u64> {
    let (isa, align) = (program.isa, u64::from(part.align));
    let first = from.next_multiple_of(align);
    let mut places = (first..first + isa.abi().page_size).step_by(align as usize);
    places.find(|&address| !isa.is_misplaced(&part.code.bytes, address)).with_context(|| {
        let name = program.function(function.function).label();
        format!("wherever it is put, {name} would meet an erratum of the processor; leave it out with --skip")
    })
}

/// Gives the new code a mapping symbol, if the old has one to take the name from.
fn mark_as_code(program: &Program, section: usize, output: &mut Output) {
    let elf = program.elf;
    let Some(table) = elf.symbol_table(abi::SHT_SYMTAB).map(|index| &elf.sections[index]) else { return };
    let mut untyped = elf.symbols(table).filter(|symbol| symbol.kind() == abi::STT_NOTYPE && symbol.is_local());
    if let Some(mark) =
        untyped.find(|symbol| program.isa.mapping(elf.symbol_name(table, symbol)) == Some(Mapping::Code))
    {
        output.symbols.push(Symbol { section: section as u16, address: output.section(section).address, ..mark });
    }
}
