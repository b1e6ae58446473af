//! Calls that go through the dynamic linker's slots, and what they are known to reach.

use std::ops::Range;

use object::elf as abi;
use rustc_hash::FxHashMap;

use super::services::Service;
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::{Isa, Stub};
use crate::elf::{Elf, Relocation, SymbolTable};

/// A function that the dynamic linker chooses, even if this binary defines one of that name.
#[derive(Clone, Copy, Debug)]
pub struct Import<'a> {
    /// Empty for an indirect function of this binary.
    pub name: &'a [u8],
    pub slot: OldAddr,
    /// Whether going through the slot is all that the stub does.
    pub is_pure: bool,
    pub service: Option<Service>,
}

#[derive(Clone, Copy, Debug)]
pub enum Callee<'a> {
    /// Code of this binary, named directly or through a slot that cannot change.
    Known(OldAddr),
    Import(Import<'a>),
    Unknown,
}

pub struct Imports<'a> {
    pub by_stub: FxHashMap<OldAddr, Import<'a>>,
    pub by_slot: FxHashMap<OldAddr, Import<'a>>,
    /// `.dynsym`.
    pub symbols: SymbolTable<'a>,
    /// The offset tables, whose slots only the loader writes.
    pub offset_tables: Vec<Range<OldAddr>>,
}

impl<'a> Imports<'a> {
    pub fn find(elf: &Elf<'a>, isa: &dyn Isa, relocations: &RangeMap<Relocation>) -> Self {
        let symbols = elf.symbols(abi::SHT_DYNSYM);
        let offset_tables = elf.sections.iter().filter(|section| matches!(section.name, ".got" | ".got.plt"));
        let offset_tables: Vec<_> = offset_tables.map(|section| section.addresses()).collect();
        let mut by_slot = FxHashMap::default();
        let slots = offset_tables.iter().flat_map(|slots| relocations.within(slots));
        for relocation in slots.filter(|relocation| relocation.pointer().is_none()) {
            let symbol = relocation.symbol().and_then(|index| symbols.get(index));
            let (name, slot) = (symbol.map_or(&[][..], |symbol| symbols.name(&symbol)), relocation.place);
            by_slot.insert(slot, Import { name, slot, is_pure: true, service: Service::of(name) });
        }
        let mut by_stub = FxHashMap::default();
        for section in elf.sections.iter().filter(|section| section.holds_stubs()) {
            for address in section.addresses().every(8) {
                if let Some(Stub { slot, is_pure }) =
                    isa.stub(&section.data[(address - section.address) as usize..], address)
                {
                    let name = by_slot.get(&slot).map_or(&[][..], |import| import.name);
                    let import = Import { name, slot, is_pure, service: Service::of(name) };
                    by_stub.insert(address, Import { is_pure: is_pure && !import.names_addresses(), ..import });
                }
            }
        }
        Self { by_stub, by_slot, symbols, offset_tables }
    }
}

impl Import<'_> {
    pub(super) fn names_addresses(&self) -> bool {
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
