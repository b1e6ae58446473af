//! A function's exception tables, if its personality routine is one that would accept a copy of them.

use smallvec::SmallVec;

use super::{Function, Pin, Program};
use crate::elf::encoding::INDIRECT;
use crate::elf::lsda::Handlers;

impl Program<'_> {
    pub(super) fn handlers(&self, function: &Function) -> Result<Option<Box<Handlers>>, Pin> {
        let mut fdes: SmallVec<[_; 2]> = function.regions.iter().filter_map(|&region| self.fde(region)).collect();
        if fdes.iter().all(|fde| fde.lsda == 0) {
            return Ok(None);
        }
        fdes.sort_by_key(|fde| fde.code.start);
        let mut handlers = Box::<Handlers>::default();
        for fde in fdes {
            if let Some(routine) = self.frames.cie(fde).personality {
                let name = if routine.encoding & INDIRECT == 0 {
                    self.name_at(routine.value)
                } else {
                    self.name_behind(routine.value)
                };
                let is_known = |name: &[u8]| {
                    let families: [&[u8]; 2] = [b"_personality_v0", b"_eh_personality"];
                    name.is_empty() || families.iter().any(|family| memchr::memmem::find(name, family).is_some())
                };
                if !is_known(name) {
                    return Err(Pin::UnknownPersonality);
                }
            }
            handlers.add(self.elf, fde).map_err(|_| Pin::OddExceptionTable)?;
        }
        Ok(Some(handlers))
    }
}
