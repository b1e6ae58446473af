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
        let sections = self.elf.sections.iter().filter(|section| section.is_code());
        let section = || sections.map(|section| section.addresses()).find(|section| section.contains(&address));
        // Only a call that does not return leads past the end of all code.
        let Some(code) = self.region_at(address).map(|id| self.region(id).code.clone()).or_else(section) else {
            return Some(veneers.at_calls());
        };
        let found = veneers.scratch_at(self.bytes(code.clone()), code.start, address);
        found.or_else(|| self.function_at(address).map(|_| veneers.at_calls()))
    }
}
