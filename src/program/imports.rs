//! Calls that go through the dynamic linker's slots, and what they are known to reach.

use object::elf as abi;
use rustc_hash::FxHashMap;

use super::Program;
use super::regions::holds_stubs;
use super::services::{Service, ServiceUse};
use crate::arch::{Flow, Inst, Isa, Reference};
use crate::elf::{Elf, Relocation, RelocationKind};

/// A function that the dynamic linker chooses, even if this binary defines one of that name.
#[derive(Clone, Copy, Debug)]
pub struct Import<'a> {
    /// Empty for an indirect function of this binary.
    pub name: &'a [u8],
    pub slot: u64,
    /// Whether going through the slot is all that the stub does.
    pub is_pure: bool,
    pub service: Option<Service>,
}

#[derive(Clone, Copy, Debug)]
pub enum Callee<'a> {
    /// Code of this binary, named directly or through a slot that cannot change.
    Known(u64),
    Import(Import<'a>),
    Unknown,
}

pub struct Imports<'a> {
    by_stub: FxHashMap<u64, Import<'a>>,
    by_slot: FxHashMap<u64, Import<'a>>,
    /// By index in `.dynsym`: the address of the function, if this binary defines it.
    definitions: Vec<Option<u64>>,
    /// By index in `.dynsym`.
    symbol_names: Vec<&'a [u8]>,
    /// The offset tables, whose slots only the loader writes.
    offset_tables: Vec<std::ops::Range<u64>>,
}

impl<'a> Imports<'a> {
    pub fn find(elf: &Elf<'a>, isa: &dyn Isa, relocations: &[Relocation]) -> Self {
        let table = elf.symbol_table(abi::SHT_DYNSYM).map(|index| &elf.sections[index]);
        let names =
            table.into_iter().flat_map(|table| elf.symbols(table).map(|symbol| elf.symbol_name(table, &symbol)));
        let symbol_names: Vec<_> = names.collect();
        let symbols = table.into_iter().flat_map(|table| elf.symbols(table));
        let definitions = symbols.map(|symbol| symbol.is_function().then_some(symbol.address)).collect();
        let offset_tables = elf.sections.iter().filter(|section| matches!(section.name, ".got" | ".got.plt"));
        let offset_tables: Vec<_> = offset_tables.map(|section| section.addresses()).collect();
        let mut by_slot = FxHashMap::default();
        for relocation in offset_tables.iter().flat_map(|slots| super::within(relocations, slots, |r| r.place)) {
            let name = match relocation.kind {
                RelocationKind::Relative => continue,
                RelocationKind::Indirect => None,
                RelocationKind::Symbolic(index) => symbol_names.get(index as usize).copied(),
            };
            let name = name.unwrap_or_default();
            by_slot.insert(
                relocation.place,
                Import { name, slot: relocation.place, is_pure: true, service: Service::of(name) },
            );
        }
        let mut by_stub = FxHashMap::default();
        for section in elf.sections.iter().filter(|section| holds_stubs(section)) {
            for offset in (0..section.data.len()).step_by(8) {
                let address = section.address + offset as u64;
                if let Some((slot, is_pure)) = isa.stub_slot(&section.data[offset..], address) {
                    let name = by_slot.get(&slot).map_or(&[][..], |import: &Import| import.name);
                    let import = Import { name, slot, is_pure, service: Service::of(name) };
                    by_stub.insert(address, Import { is_pure: is_pure && !import.names_addresses(), ..import });
                }
            }
        }
        Self { by_stub, by_slot, offset_tables, definitions, symbol_names }
    }
}

impl<'a> Program<'a> {
    /// What the code at `address` is, for a direct transfer that goes there.
    pub fn callee_at(&self, address: u64) -> Callee<'a> {
        if self.code.span.contains(&address) && self.code.section_at(address).is_some() {
            return Callee::Known(address);
        }
        self.imports.by_stub.get(&address).map_or(Callee::Unknown, |&import| Callee::Import(import))
    }

    /// The name of the function or stub that starts at `address`; empty if there is none.
    pub fn name_at(&self, address: u64) -> &[u8] {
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
    pub(super) fn name_behind(&self, place: u64) -> &[u8] {
        let Some(RelocationKind::Symbolic(index)) = self.relocation_at(place).map(|relocation| relocation.kind) else {
            return self.pointer_at(place).map_or(&[], |address| self.name_at(address));
        };
        self.imports.symbol_names.get(index as usize).copied().unwrap_or_default()
    }

    pub(super) fn is_slot(&self, place: u64) -> bool {
        self.imports.offset_tables.iter().any(|slots| slots.contains(&place))
    }

    /// The import whose address the loader puts in the slot at `place`.
    pub(super) fn import_in(&self, place: u64) -> Option<&Import<'a>> {
        self.imports.by_slot.get(&place)
    }

    /// What the word at `place` points to in this binary, unless another one defines the same symbol.
    pub(super) fn own_pointer_at(&self, place: u64) -> Option<u64> {
        match self.relocation_at(place).map(|relocation| relocation.kind) {
            Some(RelocationKind::Symbolic(index)) => *self.imports.definitions.get(index as usize)?,
            _ => self.pointer_at(place),
        }
    }

    /// The addresses of the functions that have dynamic symbols.
    pub fn exported_functions(&self) -> impl Iterator<Item = u64> {
        self.imports.definitions.iter().copied().flatten()
    }

    /// Whether the binary exports a function, and imports one that names addresses after such.
    pub fn names_own_frames(&self) -> bool {
        self.imports.by_slot.values().any(Import::names_addresses) && self.exported_functions().next().is_some()
    }

    /// The instructions that enter those imports: the jumps of stubs, and calls and jumps that do without a stub.
    pub fn transfers_to_namers(&self) -> Vec<(Import<'a>, Inst)> {
        const LONGEST_STUB: usize = 6;
        if !self.names_own_frames() {
            return Vec::new();
        }
        let stubs =
            self.imports.by_stub.iter().filter(|stub| stub.1.names_addresses()).filter_map(|(&stub, &import)| {
                let mut insts =
                    std::iter::successors(self.inst_at(stub), |inst| self.inst_at(inst.end())).take(LONGEST_STUB);
                Some((import, insts.find(|inst| inst.flow == Flow::IndirectJump)?))
            });
        let direct = self.stubless_uses_of_namers().filter(|used| self.may_patch_operands(used.region));
        let mut all: Vec<_> =
            direct.filter_map(|used| Some((*self.import_in(used.inst.target)?, used.inst))).chain(stubs).collect();
        all.sort_by_key(|transfer| transfer.1.address);
        all.dedup_by_key(|transfer| transfer.1.address);
        all
    }

    pub(super) fn stubless_uses_of_namers(&self) -> impl Iterator<Item = &ServiceUse> {
        let uses = self.uses_of(Service::NameAddress).chain(self.uses_of(Service::NameAddresses));
        uses.filter(|used| matches!(used.inst.flow, Flow::IndirectCall | Flow::IndirectJump))
    }

    /// Whether the binary gets a function of this name from another.
    pub fn imports(&self, name: &[u8]) -> bool {
        let table = self.elf.symbol_table(abi::SHT_DYNSYM).map(|index| &self.elf.sections[index]);
        let mut symbols = table.into_iter().flat_map(|table| self.elf.symbols(table)).zip(&self.imports.symbol_names);
        symbols.any(|(symbol, &other)| other == name && symbol.section_index().is_none())
    }

    /// Where a call or jump goes.
    pub fn callee(&self, inst: &Inst) -> Callee<'a> {
        if inst.flow.is_direct() {
            return self.callee_at(inst.target);
        }
        let is_indirect = matches!(inst.flow, Flow::IndirectCall | Flow::IndirectJump);
        if !is_indirect || inst.reference != Reference::Memory || !self.is_slot(inst.target) {
            return Callee::Unknown;
        }
        match self.imports.by_slot.get(&inst.target) {
            Some(&import) => Callee::Import(import),
            None => self
                .pointer_at(inst.target)
                .filter(|&address| self.code.starting_at(address).is_some() && self.elf.is_read_only(inst.target))
                .map_or(Callee::Unknown, Callee::Known),
        }
    }
}

impl Import<'_> {
    fn names_addresses(&self) -> bool {
        self.service == Some(Service::NameAddress) || self.names_list()
    }

    /// Whether it takes a list of addresses to name.
    pub fn names_list(&self) -> bool {
        self.service == Some(Service::NameAddresses)
    }

    /// Whether the C and C++ standards promise that this function returns exactly once in the same process,
    /// unless the program is failing anyway.
    pub fn is_plain(&self) -> bool {
        const PREFIXES: [&str; 12] = [
            "mem",
            "str",
            "__mem",
            "__str",
            "__ctype_",
            "_Zn",
            "_Zd",
            "__cxa_guard_",
            "pthread_mutex_",
            "pthread_getspecific",
            "_ZNSt7__cxx1112basic_string",
            "_ZSt18_Rb_tree_",
        ];
        const NAMES: [&str; 20] = [
            "malloc",
            "calloc",
            "realloc",
            "free",
            "aligned_alloc",
            "posix_memalign",
            "malloc_usable_size",
            "bcmp",
            "toupper",
            "tolower",
            "abort",
            "__assert_fail",
            "__stack_chk_fail",
            "__errno_location",
            "__tls_get_addr",
            "pow",
            "log",
            "exp",
            "sqrt",
            "fmod",
        ];
        // Other libraries have names such as `stream_close`, so a short prefix must be followed by letters alone.
        let has_prefix = |prefix: &&str| {
            self.name.strip_prefix(prefix.as_bytes()).is_some_and(|rest| {
                prefix.len() > 3
                    || prefix.starts_with('_')
                    || (rest.len() <= 6 && rest.iter().all(u8::is_ascii_lowercase))
            })
        };
        PREFIXES.iter().any(has_prefix) || NAMES.iter().any(|name| name.as_bytes() == self.name)
    }
}
