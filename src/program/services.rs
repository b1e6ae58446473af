//! The few services of the system whose use says something about how a program treats its own code.

use rustc_hash::FxHashSet;

use super::{Program, RegionId};
use crate::arch::Inst;
use crate::arch::routine::Syscall;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Changes the protection of memory, which code needs before it can be patched.
    Protect,
    /// Makes new memory.
    Map,
    InstallHandler,
    /// Counts a call under its return address, as for gprof.
    CountCall,
    /// Finds the start of the function around an address.
    FindFunction,
    /// Hands each frame of the stack to a function.
    WalkStack,
    /// Finds the dynamic symbol at the address in its first argument.
    NameAddress,
    /// The same for a list of addresses.
    NameAddresses,
    /// Reads the bytes that its arguments point to.
    ReadBytes,
}

impl Service {
    pub(super) fn of(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"mprotect" | b"pkey_mprotect" => Self::Protect,
            b"mmap" | b"mmap64" => Self::Map,
            b"sigaction" | b"signal" | b"sigset" => Self::InstallHandler,
            b"mcount" | b"_mcount" | b"__fentry__" => Self::CountCall,
            b"_Unwind_FindEnclosingFunction"
            | b"_Unwind_Find_FDE"
            | b"_Unwind_GetRegionStart"
            | b"unw_get_proc_info" => Self::FindFunction,
            b"_Unwind_Backtrace" => Self::WalkStack,
            b"dladdr" | b"dladdr1" => Self::NameAddress,
            b"backtrace_symbols" | b"backtrace_symbols_fd" => Self::NameAddresses,
            b"memcpy" | b"memmove" | b"memcmp" | b"bcmp" | b"memmem" | b"memchr" | b"__memcpy_chk" | b"fwrite"
            | b"write" => Self::ReadBytes,
            _ => return None,
        })
    }

    fn system_call(self) -> Option<Syscall> {
        match self {
            Self::Protect => Some(Syscall::Mprotect),
            Self::InstallHandler => Some(Syscall::Sigaction),
            _ => None,
        }
    }
}

/// An instruction that calls an import, jumps to it or loads its address.
#[derive(Clone, Copy, Debug)]
pub struct ServiceUse {
    pub service: Service,
    pub region: RegionId,
    pub inst: Inst,
}

impl Program<'_> {
    /// Whether the file holds or imports a symbolizer, with which the program may print the names in `.symtab`.
    pub fn may_read_symbol_table(&self) -> bool {
        let mut names = self.elf.sections.iter().filter(|section| section.kind == object::elf::SHT_STRTAB);
        let signs: [&[u8]; 3] = [b"ymbolize", b"backtrace_syminfo", b"_get_proc_name"];
        names.any(|names| signs.iter().any(|sign| memchr::memmem::find(names.data, sign).is_some()))
    }

    pub fn uses_of(&self, service: Service) -> impl Iterator<Item = &ServiceUse> {
        self.references.service_uses.iter().filter(move |used| used.service == service)
    }

    /// The regions that use a service, through an import, a function of its name or a system call, and those that reach them
    /// by at most `depth` calls.
    pub(super) fn users_of(&self, service: Service, depth: usize) -> FxHashSet<RegionId> {
        let makes_call = |&region: &RegionId| {
            let code = || self.bytes(self.region(region).code.clone());
            self.conduct(region).enters_kernel
                && service.system_call().is_some_and(|call| self.isa.may_make_system_call(code(), call))
        };
        let mut users: FxHashSet<_> = self.uses_of(service).map(|used| used.region).collect();
        // A C library that is linked in wraps this call twice, and the others once.
        let wrappers = if service == Service::InstallHandler { 2 } else { 1 };
        users.extend(self.with_callers(self.code.ids().filter(makes_call).collect(), wrappers));
        let own = self.code.names.iter().filter(|name| Service::of(name.text.as_bytes()) == Some(service));
        users.extend(self.with_callers(own.filter_map(|name| self.code.starting_at(name.address)).collect(), 1));
        self.with_callers(users, depth)
    }

    pub(super) fn with_callers(&self, mut regions: FxHashSet<RegionId>, depth: usize) -> FxHashSet<RegionId> {
        if regions.is_empty() {
            return regions;
        }
        let mut is_member = vec![false; self.code.regions.len()];
        for _ in 0..depth {
            regions.iter().for_each(|region| is_member[region.0 as usize] = true);
            let jumps = regions.iter().flat_map(|&region| self.references.links_into(&self.region(region).code));
            let jumpers: Vec<_> = jumps.map(|link| link.from).collect();
            let calls = self.direct_calls().filter(|call| is_member[call.callee.0 as usize]);
            regions.extend(calls.map(|call| call.caller).chain(jumpers));
        }
        regions
    }
}
