//! What a running program cannot write to.

use object::elf as abi;

use crate::address::{Addr, Space};
use crate::elf::Elf;

/// The loader seals whole pages, and leaves one that the end of the range shares with other data.
pub fn is_read_only<S: Space>(elf: &Elf<S>, address: Addr<S>) -> bool {
    const SMALLEST_PAGE: u64 = 4096;
    elf.segments.iter().any(|segment| match segment.kind {
        abi::PT_LOAD => !segment.has(abi::PF_W) && segment.addresses().contains(&address),
        abi::PT_GNU_RELRO => (segment.address..segment.addresses().end.align_down(SMALLEST_PAGE)).contains(&address),
        _ => false,
    })
}
