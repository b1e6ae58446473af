//! The proofs that allow a write to the old image. A reference that analysis missed lands in old code, which
//! still works; a wrong write breaks the program.

use super::cfg::{Arrivals, Block, BlockId, Cfg};
use super::functions::FunctionId;
use super::load::Program;
use super::pin::Pin;
use super::pins::Pins;
use super::references::{AddressHolder, HeldAddress};
use super::regions::RegionId;
use crate::address::{AddrRange, OldAddr};
use crate::arch::AddressUse;

/// Room for a jump in old code.
#[derive(Clone, Debug)]
pub struct Overwrite {
    pub address: OldAddr,
    /// The end of the last instruction that the jump damages.
    pub end: OldAddr,
}

impl Program<'_> {
    /// Where jumps to the copies of blocks can go: at the entry, and at labels that keep their old addresses.
    pub fn rooms_for_jumps<'c>(&'c self, cfg: &'c Cfg) -> impl Iterator<Item = (BlockId, Overwrite)> + 'c {
        let kept = cfg.tables.iter().filter(|table| table.keeps_entries());
        let mut labels: Vec<_> = kept.flat_map(|table| &table.targets).collect();
        labels.sort_unstable();
        let is_held = move |id| cfg.block(id).arrivals.contains(Arrivals::HELD) || labels.binary_search(&&id).is_ok();
        let wanted = cfg.ids().filter(move |&id| id == BlockId::ENTRY || is_held(id));
        wanted.filter_map(|id| Some((id, self.room_for_jump(cfg, id, self.isa.abi().jump_size)?)))
    }

    /// Room for `size` bytes at the start of a block.
    pub fn room_for_jump(&self, cfg: &Cfg, id: BlockId, size: u8) -> Option<Overwrite> {
        let (references, block) = (&self.references, cfg.block(id));
        let region = self.region_at(block.address)?;
        let code = &self.region(region).code;
        if id == BlockId::ENTRY && !self.is_proven_entry(cfg.function) {
            return None;
        }
        let address = block.address + self.isa.landing_marker(self.bytes(block.address..code.end));
        if self.isa.landing_marker(self.bytes(address..code.end)) > 0 {
            return None;
        }
        let end = address + u64::from(size);
        if end > code.end {
            let gap = self.code.gap_after(region);
            let is_free = end <= gap.end
                && !self.facts(region).is_open_ended
                && self.isa.is_padding(self.bytes(gap.clone()))
                && !references.named.contains_any(gap.start..gap.end.min(end + 64));
            if !is_free {
                return None;
            }
        }
        let later = cfg.blocks_in(id, end).skip(1);
        let is_target = |later: &Block| later.address >= address && later.is_target;
        let is_entered =
            references.named.contains_any(address + 1..end) || later.map(|id| cfg.block(id)).any(is_target);
        let is_read = !references.reads.within(&(block.address..end)).is_empty();
        if is_entered || is_read || references.probes.has_start(address) || cfg.system_call(id) == Some(address) {
            return None;
        }
        let mut boundaries = (end..code.end).every(1).filter(|&at| references.instruction_starts.contains(at));
        Some(Overwrite { address, end: boundaries.next().unwrap_or(code.end.max(end)) })
    }

    pub fn has_probes(&self, id: FunctionId) -> bool {
        self.code_of(id).any(|code| !self.references.probes.within(code).is_empty())
    }

    /// In a stripped file an unwind entry may also start a fragment or a cluster of landing pads.
    pub(super) fn is_proven_entry(&self, id: FunctionId) -> bool {
        let (function, links) = (self.function(id), &self.references.links);
        (self.is_named_as_function(id) || links.starting_at(function.address).iter().any(|link| link.is_jump))
            && self.starts_like_function(function.regions[0])
    }

    /// Whether a call, a symbol or a value may name its entry.
    fn is_named_as_function(&self, id: FunctionId) -> bool {
        let (function, references) = (self.function(id), &self.references);
        references.called.contains(function.address)
            || self.has_function_name(function.regions[0])
            || references.suspected.contains(function.address)
            || references.held.has_start(function.address)
    }

    /// Whether nothing leads to its entry, as with dead code in a stripped file.
    pub fn seems_unused(&self, id: FunctionId) -> bool {
        !self.is_named_as_function(id) && !self.references.links.has_start(self.function(id).address)
    }

    /// Whether a table's entry for this block may name its copy: nothing else holds the label to compare it with.
    pub fn may_move_label(&self, cfg: &Cfg, id: BlockId) -> bool {
        !cfg.block(id).arrivals.contains(Arrivals::HELD)
    }

    /// Whether code may build addresses from 64-bit offsets, which no scan can follow.
    pub fn has_large_code_model(&self) -> bool {
        let offset_table = self.elf.section(".got.plt").or(self.elf.section(".got")).map(|section| section.address);
        let forms_own_address = |held: &HeldAddress| matches!(held.holder, AddressHolder::Instruction(at, AddressUse::Arithmetic) if held.target == at);
        self.references.held.iter().any(forms_own_address)
            || self.elf.section(".ltext").is_some()
            || offset_table.is_some_and(|base| self.references.formed.contains(base))
    }

    /// Whether the region's instructions are surely instructions, and nothing else reads or writes their bytes.
    pub fn may_patch_operands(&self, region: RegionId, pins: &Pins) -> bool {
        let code = &self.region(region).code;
        self.facts(region).is_clean
            && matches!(pins[self.owner(region)], None | Some(Pin::NamesFrames))
            && self.references.reads.within(code).is_empty()
    }
}
