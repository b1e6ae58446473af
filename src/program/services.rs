//! The few services of the system whose use says something about how a program treats its own code.

use super::regions::RegionId;
use crate::arch::Inst;
use crate::arch::count::Syscall;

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

    pub(super) fn system_call(self) -> Option<Syscall> {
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
