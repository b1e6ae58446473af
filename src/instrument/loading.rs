//! Running a routine as the binary is loaded, before the program can have confined itself.

use object::elf as abi;

use crate::address::{NewAddr, OldAddr};
use crate::elf::{Elf, Output, Patch};

enum LoaderHook {
    /// The dynamic tag at `place`, which names `function`.
    Initializer {
        place: OldAddr,
        function: OldAddr,
    },
    Entry(OldAddr),
}

pub struct Loading {
    pub is_executable: bool,
    /// Whether it is an executable that no loader has prepared a thread for.
    pub is_static: bool,
    /// A library without one has to wait for its first check.
    hook: Option<LoaderHook>,
}

impl Loading {
    pub fn of(elf: &Elf) -> Self {
        let is_pie = elf.dynamic_value(abi::DT_FLAGS_1).is_some_and(|flags| flags & abi::DF_1_PIE.0 != 0);
        let is_executable = is_pie || !elf.is_position_independent();
        let is_static = is_executable && elf.segment(abi::PT_INTERP).is_none();
        let initializer = elf.dynamic.iter().find(|entry| entry.tag == abi::DT_INIT && !is_static);
        let hook = initializer.map(|tag| LoaderHook::Initializer { place: tag.place, function: tag.address() });
        Self { is_executable, is_static, hook: hook.or(is_executable.then(|| LoaderHook::Entry(elf.entry()))) }
    }

    /// Where the routine has to go on.
    pub fn first_code(&self) -> Option<OldAddr> {
        self.hook.as_ref().map(|&(LoaderHook::Initializer { function: code, .. } | LoaderHook::Entry(code))| code)
    }

    pub fn divert(&self, routine: NewAddr, output: &mut Output) {
        match self.hook {
            Some(LoaderHook::Initializer { place, .. }) => output.patch([Patch::new(place, &routine.to_le_bytes())]),
            Some(LoaderHook::Entry(_)) => output.entry = routine,
            None => {}
        }
    }
}
