//! What it takes to get between old and new code where plain jumps may not reach.

use super::cfg::{BlockId, Cfg};
use super::functions::FunctionId;
use super::load::Program;
use super::proofs::Overwrite;
use crate::address::{AddrRange, OldAddr};
use crate::arch::Scratch;

pub struct FarJump {
    pub room: Overwrite,
    pub scratch: Scratch,
}

impl Program<'_> {
    /// Whether a counting copy could be large or far enough to need veneers.
    pub fn may_need_veneers(&self) -> bool {
        /// Even atomic counters make code less than this many times larger.
        const GROWTH: u64 = 8;
        let image = self.elf.image();
        self.elf.end() - image.start + GROWTH * image.size() > self.isa.jump_reach()
    }

    /// Whether a plain jump gets from anywhere in the old code to anywhere in optimized copies of these functions.
    pub fn is_near_copies(&self, functions: impl Iterator<Item = FunctionId>) -> bool {
        /// For inlining, alignment and the start of a segment.
        const MARGIN: u64 = 4 << 20;
        let copied: u64 = functions.flat_map(|id| self.code_of(id)).map(AddrRange::size).sum();
        // Passes add to frequent code alone, so the more is copied, the less it grows.
        let new_code = (2 * copied).min(self.code.span.size() / 4 * 5);
        self.elf.end() - self.code.span.start + new_code + MARGIN < self.isa.jump_reach()
    }

    /// A veneer for the function's entry, if it has both room and a register for it.
    pub fn far_jump(&self, cfg: &Cfg) -> Option<FarJump> {
        let room = self.room_for_jump(cfg, BlockId::ENTRY, self.isa.veneer_size())?;
        Some(FarJump { scratch: self.scratch_at(room.address)?, room })
    }

    /// The code that may share registers with a function outside the calling convention: its own, and that of the
    /// regions which it branches to or is entered from. A fragment may have stayed single.
    pub fn code_around(&self, id: FunctionId) -> Vec<&[u8]> {
        let mut regions = self.function(id).regions.to_vec();
        let mut next = 0;
        while let Some(&region) = regions.get(next) {
            let code = &self.region(region).code;
            let entering = self.references.links.within(code).iter().filter(|link| !self.is_surely_called(link.to));
            let jumps =
                self.scan(&self.region(region).code).insts.into_iter().filter(|inst| inst.flow.is_direct_jump());
            let entered =
                jumps.filter(|jump| !self.is_surely_called(jump.target)).filter_map(|jump| self.region_at(jump.target));
            for other in entering.map(|link| link.from).chain(entered) {
                regions.extend((!regions.contains(&other)).then_some(other));
            }
            next += 1;
        }
        regions.iter().map(|&region| self.bytes_of(region)).collect()
    }

    /// Whether the calling convention holds at `address`. A fragment of a function without a frame starts as a
    /// function does, so it takes a call, a pointer or a name to be sure.
    pub fn is_surely_called(&self, address: OldAddr) -> bool {
        self.function_at(address).is_some_and(|id| {
            self.references.called.contains(address)
                || self.has_function_name(self.function(id).regions[0])
                || !self.references.held.starting_at(address).is_empty()
        })
    }

    /// A register that a veneer may change on its way to the old code at `address`, or to a copy of that.
    pub fn scratch_at(&self, address: OldAddr) -> Option<Scratch> {
        // Between functions lie padding and linkers' stubs, which are short.
        const STUB_SIZE: u64 = 16;
        let region = self.region_at(address);
        let code = region.map_or(address.span(STUB_SIZE), |id| self.region(id).code.clone());
        let bytes = self.bytes(code.clone());
        let around = region.map_or_else(|| vec![bytes], |region| self.code_around(self.owner(region)));
        // Only a call that does not return leads past the end of all code.
        let is_called = || self.is_surely_called(address) || bytes.is_empty();
        self.isa
            .scratch_at(bytes, code.start, address, &around)
            .or_else(|| self.isa.scratch_at_calls().filter(|_| is_called()))
    }
}
