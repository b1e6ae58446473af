//! Having the loader run an added routine before the binary's own code.

use object::elf as abi;

use crate::address::{NewAddr, OldAddr};
use crate::elf::{Elf, Output, Patch};

#[derive(Clone, Copy)]
pub struct LoaderHook {
    /// The dynamic tag that names the code, unless that is the entry point.
    tag: Option<OldAddr>,
    /// Where the routine has to go on.
    pub then: OldAddr,
}

impl LoaderHook {
    /// The entry point of an executable, or the initializer of a library, which may have none.
    pub fn first(elf: &Elf) -> Option<Self> {
        if elf.is_executable() { Some(Self { tag: None, then: elf.entry() }) } else { Self::initializer(elf) }
    }

    /// The same, but in a dynamic executable its initializer, which runs once the C library is ready.
    pub fn with_libraries_ready(elf: &Elf) -> Option<Self> {
        Self::initializer(elf).filter(|_| !elf.is_static()).or_else(|| Self::first(elf))
    }

    fn initializer(elf: &Elf) -> Option<Self> {
        let tag = elf.dynamic.iter().find(|entry| entry.tag == abi::DT_INIT)?;
        Some(Self { tag: Some(tag.place), then: tag.address() })
    }

    pub fn divert(self, routine: NewAddr, output: &mut Output) {
        match self.tag {
            Some(place) => output.patch([Patch::new(place, &routine.to_le_bytes())]),
            None => output.entry = routine,
        }
    }
}
