//! What it takes to get between old and new code where plain jumps may not reach.

use super::{Cfg, Overwrite, Program};
use crate::arch::{Scratch, Veneers};

impl Program<'_> {
    /// The veneers of this instruction set, if the program's new code could be large or far enough to need them.
    pub fn possible_veneers(&self) -> Option<&'static dyn Veneers> {
        /// Even atomic counters make code less than this many times larger.
        const GROWTH: u64 = 8;
        let (image, end) = (self.elf.image(), self.elf.loads().last()?.addresses().end);
        self.isa.veneers().filter(|veneers| end - image.start + GROWTH * (image.end - image.start) > veneers.reach())
    }

    /// Room for a veneer at the function's entry, if it could need one.
    pub fn room_for_far_jump(&self, cfg: &Cfg) -> Option<Overwrite> {
        self.room_for_jump(cfg, 0, self.possible_veneers()?.size())
    }

    /// A register that a veneer may change on its way to the old code at `address`, or to a copy of that.
    pub fn scratch_at(&self, veneers: &dyn Veneers, address: u64) -> Option<Scratch> {
        // Between functions lie padding and linkers' stubs, which are short.
        const STUB_SIZE: u64 = 16;
        let code = self
            .region_at(address)
            .map_or(address..address.saturating_add(STUB_SIZE), |id| self.region(id).code.clone());
        let found = veneers.scratch_at(self.bytes(code.clone()), code.start, address);
        // Only a call that does not return leads past the end of all code.
        found.or_else(|| {
            (self.function_at(address).is_some() || self.bytes(code).is_empty()).then(|| veneers.at_calls())
        })
    }
}
