//! What it takes to get between old and new code where plain jumps may not reach.

use super::{Cfg, FunctionId, Overwrite, Program};
use crate::arch::{Flow, Scratch, Veneers};

pub struct FarJump {
    pub room: Overwrite,
    pub scratch: Scratch,
}

impl Program<'_> {
    /// The veneers of this instruction set, if the program's new code could be large or far enough to need them.
    pub fn possible_veneers(&self) -> Option<&'static dyn Veneers> {
        /// Even atomic counters make code less than this many times larger.
        const GROWTH: u64 = 8;
        let (image, end) = (self.elf.image(), self.elf.loads().last()?.addresses().end);
        self.isa.veneers().filter(|veneers| end - image.start + GROWTH * (image.end - image.start) > veneers.reach())
    }

    /// Whether a plain jump gets from anywhere in the old code to anywhere in the code of an optimized output.
    pub fn is_near_new_code(&self) -> bool {
        /// For inlining, alignment and the start of a segment.
        const MARGIN: u64 = 4 << 20;
        let (span, end) = (&self.code.span, self.elf.loads().last().map_or(0, |last| last.addresses().end));
        self.isa.veneers().is_none_or(|veneers| end - span.start + (span.end - span.start) + MARGIN < veneers.reach())
    }

    /// Whether the file loads at a fixed place, so low that the addresses of any new code fit in 31 bits.
    pub fn has_low_addresses(&self) -> bool {
        let end = self.elf.loads().last().map_or(0, |last| last.addresses().end);
        !self.elf.is_position_independent() && end < 1 << 29
    }

    /// A veneer for the function's entry, if it could need one and has both room and a register for it.
    pub fn far_jump(&self, cfg: &Cfg) -> Option<FarJump> {
        let veneers = self.possible_veneers()?;
        let room = self.room_for_jump(cfg, 0, veneers.size())?;
        Some(FarJump { scratch: self.scratch_at(veneers, room.address)?, room })
    }

    /// The code that may share registers with a function outside the calling convention: its own, and that of the
    /// regions which it branches to or is entered from. A fragment may have stayed single.
    pub fn code_around(&self, id: FunctionId) -> Vec<&[u8]> {
        let mut regions = self.function(id).regions.to_vec();
        let mut next = 0;
        while let Some(&region) = regions.get(next) {
            let code = &self.region(region).code;
            let entering = self.references.links_into(code).iter().filter(|link| !self.is_surely_called(link.to));
            let jumps =
                self.scan_of(region).insts.into_iter().filter(|inst| matches!(inst.flow, Flow::Jump | Flow::Branch));
            let entered =
                jumps.filter(|jump| !self.is_surely_called(jump.target)).filter_map(|jump| self.region_at(jump.target));
            for other in entering.map(|link| link.from).chain(entered) {
                regions.extend((!regions.contains(&other)).then_some(other));
            }
            next += 1;
        }
        regions.iter().map(|&region| self.bytes(self.region(region).code.clone())).collect()
    }

    /// Whether the calling convention holds at `address`. A fragment of a function without a frame starts as a
    /// function does, so it takes a call, a pointer or a name to be sure.
    pub fn is_surely_called(&self, address: u64) -> bool {
        self.function_at(address).is_some_and(|id| {
            self.references.called.contains(address)
                || self.has_function_name(self.function(id).regions[0])
                || !self.references.holders(&(address..address + 1)).is_empty()
        })
    }

    /// A register that a veneer may change on its way to the old code at `address`, or to a copy of that.
    pub fn scratch_at(&self, veneers: &dyn Veneers, address: u64) -> Option<Scratch> {
        // Between functions lie padding and linkers' stubs, which are short.
        const STUB_SIZE: u64 = 16;
        let region = self.region_at(address);
        let code = region.map_or(address..address.saturating_add(STUB_SIZE), |id| self.region(id).code.clone());
        let bytes = self.bytes(code.clone());
        let around = region.map_or_else(|| vec![bytes], |region| self.code_around(self.owner(region)));
        // Only a call that does not return leads past the end of all code.
        let is_called = || self.is_surely_called(address) || bytes.is_empty();
        veneers.scratch_at(bytes, code.start, address, &around).or_else(|| is_called().then(|| veneers.at_calls()))
    }
}
