//! What the file itself says of its code: unwind records, symbols, relocations and imports.

use std::ops::Range;

use anyhow::Result;
use object::elf as abi;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::imports::{Callee, Import, Imports};
use super::regions::{Bounds, CodeSymbol, Region, RegionId, Regions};
use crate::address::{OldAddr, RangeMap};
use crate::arch::{self, Decoded, Flow, Inst, Isa, Reference, Scanned};
use crate::elf::{Elf, Relocation, Section, StaticRelocations, Symbol};
use crate::names;
use crate::unwind::frames::{Fde, Frames};
use crate::unwind::rows;

pub struct Loaded<'a> {
    pub elf: &'a Elf<'a>,
    pub isa: &'static dyn Isa,
    pub frames: Frames<'a>,
    pub relocations: RangeMap<Relocation>,
    pub(super) static_relocations: StaticRelocations,
    pub(super) code: Regions<'a>,
    pub(super) imports: Imports<'a>,
}

/// What [`Loaded::build`] gives for a file with this build id.
pub fn build_of_id(id: &[u8]) -> u64 {
    xxh3_64_with_seed(id, 0).max(1)
}

impl<'a> Loaded<'a> {
    pub(super) fn new(elf: &'a Elf<'a>, headers: &[Section<'a>]) -> Result<Self> {
        let isa = arch::for_machine(elf.machine())?;
        let (frames, relocations) = rayon::join(|| Frames::parse(elf), || elf.relocations(isa.abi().relocation_types));
        let frames = frames?;
        let (code, imports) = (Regions::find(elf, headers, isa, &frames), Imports::find(elf, isa, &relocations));
        Ok(Self { elf, isa, frames, relocations, static_relocations: StaticRelocations::read(elf), code, imports })
    }

    pub fn bytes_of(&self, region: RegionId) -> &'a [u8] {
        self.bytes(self.region(region).code.clone())
    }

    pub(super) fn scan(&self, code: &Range<OldAddr>) -> Scanned {
        let mut scanned = Scanned::default();
        self.isa.scan(self.bytes(code.clone()), code.start, &self.absolute_addresses(), &mut scanned);
        scanned
    }

    pub fn region(&self, id: RegionId) -> &Region {
        &self.code.regions[id.index()]
    }

    /// Every symbol at the start of the region, the preferred one first.
    pub fn names(&self, id: RegionId) -> &[CodeSymbol<'a>] {
        self.code.names_of(id)
    }

    pub fn fde(&self, id: RegionId) -> Option<&Fde<'a>> {
        if let Bounds::Described(index) = self.region(id).bounds {
            Some(&self.frames.fdes[index as usize])
        } else {
            None
        }
    }

    /// Whether the bounds of the region are a compiler's or assembler's own.
    pub(super) fn is_bounded(&self, id: RegionId) -> bool {
        self.region(id).bounds != Bounds::Guessed
    }

    pub fn region_at(&self, address: OldAddr) -> Option<RegionId> {
        self.code.at(address)
    }

    /// Whether `address` is in code other than the linker's stubs.
    pub fn is_own_code(&self, address: OldAddr) -> bool {
        self.code.contains(address)
    }

    /// The bytes of old code; empty if the range is not in the file.
    pub fn bytes(&self, code: Range<OldAddr>) -> &'a [u8] {
        self.elf.bytes(code).unwrap_or_default()
    }

    /// The instruction that starts at `address`.
    pub fn inst_at(&self, address: OldAddr) -> Option<Inst> {
        const LONGEST: usize = 16;
        let (code, mut decoded) = (self.elf.bytes_from(address)?, Decoded::default());
        self.isa.decode(&code[..code.len().min(LONGEST)], address, &Range::default(), &mut decoded);
        decoded.insts.first().copied()
    }

    /// A number that tells this build from any other, and that stripping does not change.
    pub fn build(&self) -> u64 {
        let code = || self.code.sections.iter().fold(0, |seed, code| xxh3_64_with_seed(self.bytes(code.clone()), seed));
        self.elf.build_id().map_or_else(|| code().max(1), build_of_id)
    }

    /// The numbers that may be addresses without a relocation saying so.
    pub(super) fn absolute_addresses(&self) -> Range<OldAddr> {
        let all = self.elf.image().start.max(OldAddr::new(1))..self.elf.end() + 1;
        if self.elf.is_position_independent() { Range::default() } else { all }
    }

    pub fn relocation_at(&self, place: OldAddr) -> Option<&Relocation> {
        self.relocations.starting_at(place).last()
    }

    /// The address within this binary that the word at `place` holds when the program starts.
    pub(super) fn pointer_at(&self, place: OldAddr) -> Option<OldAddr> {
        match self.relocation_at(place) {
            Some(relocation) => relocation.pointer(),
            None if self.elf.is_position_independent() => None,
            None => self.elf.address_at(place),
        }
    }

    /// Whether the region starts in the state of a function that has just been called.
    pub fn starts_like_function(&self, region: RegionId) -> bool {
        let abi = self.isa.abi();
        match (self.region(region).bounds, self.fde(region)) {
            (Bounds::Compiled { is_entry }, _) => is_entry.unwrap_or_else(|| self.has_function_name(region)),
            (_, fde) => fde.is_some_and(|fde| {
                rows::starts_like_function(&self.frames, fde, abi.stack_pointer, abi.entry_frame_size)
            }),
        }
    }

    /// The name of the parent that the region's own name proposes.
    pub(super) fn proposed_parent(&self, region: RegionId) -> Option<(&CodeSymbol<'_>, &str)> {
        self.names(region).iter().find_map(|name| Some((name, names::fragment_parent(&name.text)?)))
    }

    pub(super) fn has_function_name(&self, region: RegionId) -> bool {
        self.names(region).first().is_some_and(|name| name.is_function) && self.proposed_parent(region).is_none()
    }

    /// What the code at `address` is, for a direct transfer that goes there.
    pub fn callee_at(&self, address: OldAddr) -> Callee<'a> {
        if self.code.contains(address) {
            return Callee::Known(address);
        }
        self.imports.by_stub.get(&address).map_or(Callee::Unknown, |&import| Callee::Import(import))
    }

    /// The name of the function or stub that starts at `address`; empty if there is none.
    pub fn name_at(&self, address: OldAddr) -> &[u8] {
        match self.callee_at(address) {
            Callee::Import(import) => import.name,
            _ => self
                .code
                .starting_at(address)
                .and_then(|id| self.names(id).first())
                .map_or(&[], |name| name.text.as_bytes()),
        }
    }

    /// The name of the function that the word at `place` points to; empty if it is unknown.
    pub(super) fn name_behind(&self, place: OldAddr) -> &[u8] {
        match self.relocation_at(place).and_then(Relocation::symbol) {
            Some(index) => self.imports.symbols.get(index).map_or(&[], |symbol| self.imports.symbols.name(&symbol)),
            None => self.pointer_at(place).map_or(&[], |address| self.name_at(address)),
        }
    }

    pub(super) fn is_slot(&self, place: OldAddr) -> bool {
        self.imports.offset_tables.iter().any(|slots| slots.contains(&place))
    }

    /// The import whose address the loader puts in the slot at `place`.
    pub(super) fn import_in(&self, place: OldAddr) -> Option<&Import<'a>> {
        self.imports.by_slot.get(&place)
    }

    /// What the word at `place` points to in this binary, unless another one defines the same symbol.
    pub(super) fn own_pointer_at(&self, place: OldAddr) -> Option<OldAddr> {
        match self.relocation_at(place).and_then(Relocation::symbol) {
            Some(index) => self.imports.symbols.get(index).filter(Symbol::is_function).map(|symbol| symbol.address),
            None => self.pointer_at(place),
        }
    }

    /// The addresses of the functions that have dynamic symbols.
    pub fn exported_functions(&self) -> impl Iterator<Item = OldAddr> {
        self.imports.symbols.functions().map(|symbol| symbol.address)
    }

    /// Whether the binary gets a function of this name from another.
    pub fn imports(&self, name: &[u8]) -> bool {
        let symbols = self.imports.symbols;
        symbols.iter().any(|symbol| symbol.section_index().is_none() && symbols.name(&symbol) == name)
    }

    /// Whether the file holds or imports a symbolizer, with which the program may print the names in `.symtab`.
    pub fn may_read_symbol_table(&self) -> bool {
        let mut names = self.elf.sections.iter().filter(|section| section.kind == abi::SHT_STRTAB);
        let signs: [&[u8]; 3] = [b"ymbolize", b"backtrace_syminfo", b"_get_proc_name"];
        names.any(|names| signs.iter().any(|sign| memchr::memmem::find(names.data, sign).is_some()))
    }

    /// Where the call or jump at `address` goes, also if the instructions before it load a slot.
    pub(super) fn callee_from(&self, address: OldAddr) -> Callee<'a> {
        let Some((inst, region)) = self.inst_at(address).zip(self.region_at(address)) else { return Callee::Unknown };
        let slot = || self.isa.slot_entered(self.bytes_of(region), self.region(region).code.start, address);
        (!inst.flow.is_direct()).then(slot).flatten().map_or_else(|| self.callee(&inst), |slot| self.callee_in(slot))
    }

    /// A library calls the functions that it exports as it does imports.
    pub(super) fn own_code_of(&self, callee: Callee) -> Option<RegionId> {
        self.code.starting_at(match callee {
            Callee::Known(target) => target,
            Callee::Import(import) => self.own_pointer_at(import.slot)?,
            Callee::Unknown => return None,
        })
    }

    /// Where a call or jump goes.
    pub fn callee(&self, inst: &Inst) -> Callee<'a> {
        if inst.flow.is_direct() {
            return self.callee_at(inst.target);
        }
        let is_indirect = matches!(inst.flow, Flow::IndirectCall | Flow::IndirectJump);
        if is_indirect && inst.reference == Reference::Memory { self.callee_in(inst.target) } else { Callee::Unknown }
    }

    /// Where a call through the word at `place` goes.
    fn callee_in(&self, place: OldAddr) -> Callee<'a> {
        match self.import_in(place) {
            Some(&import) => Callee::Import(import),
            None if !self.is_slot(place) => Callee::Unknown,
            None => self
                .pointer_at(place)
                .filter(|&address| self.code.starting_at(address).is_some() && self.elf.is_read_only(place))
                .map_or(Callee::Unknown, Callee::Known),
        }
    }
}
