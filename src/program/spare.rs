//! Evidence that the [spare register](crate::arch::Carrier::Spare) holds nothing at an indirect call.
//!
//! The calling convention says so, and a compiler that knows which registers a callee leaves alone does not know that of
//! a pointer. But assembly code, register variables and other conventions can pass a value in it. Then the caller names
//! the register, or else the value passes through the caller to a function that reads it without having set it.

use super::functions::FunctionId;
use super::load::Program;
use crate::arch::SpareUse;

impl Program<'_> {
    fn spare_use(&self, id: FunctionId) -> SpareUse {
        self.function(id).regions.iter().fold(SpareUse::empty(), |all, &region| all | self.facts(region).spare)
    }

    pub fn names_spare(&self, id: FunctionId) -> bool {
        !self.spare_use(id).is_empty()
    }

    /// Whether any function seems to take a value in the register.
    pub fn passes_spare(&self) -> bool {
        self.function_ids().any(|id| {
            let (entry, all) = (self.function(id).regions[0], self.spare_use(id));
            let is_never_set = all.contains(SpareUse::READ) && !all.contains(SpareUse::OVERWRITTEN);
            (is_never_set || self.facts(entry).spare.contains(SpareUse::READ_AT_ONCE))
                && self.facts(entry).is_clean
                && self.is_proven_entry(id)
        })
    }
}
