//! The proofs that allow a write to the old image. A reference that analysis missed lands in old code, which
//! still works; a wrong write breaks the program.

use super::references::{AddressHolder, Held};
use super::{Arrivals, BlockId, Cfg, FunctionId, Program};
use crate::arch::AddressUse;

/// Room for a jump in old code.
#[derive(Clone, Debug)]
pub struct Overwrite {
    pub address: u64,
    /// The end of the last instruction that the jump damages.
    pub end: u64,
}

impl Program<'_> {
    /// Where jumps to the copies of blocks can go: at the entry, and at labels that keep their old addresses.
    pub fn rooms_for_jumps<'c>(&'c self, cfg: &'c Cfg) -> impl Iterator<Item = (BlockId, Overwrite)> + 'c {
        let kept = cfg.tables.iter().filter(|table| table.keeps_entries());
        let mut labels: Vec<_> = kept.flat_map(|table| &table.targets).collect();
        labels.sort_unstable();
        let is_held = move |id| cfg.block(id).arrivals.has(Arrivals::HELD) || labels.binary_search(&&id).is_ok();
        let wanted = cfg.ids().filter(move |&id| id == 0 || is_held(id));
        wanted.filter_map(|id| Some((id, self.room_for_jump(cfg, id, self.isa.abi().jump_size)?)))
    }

    /// Room for `size` bytes at the start of a block.
    pub fn room_for_jump(&self, cfg: &Cfg, id: BlockId, size: usize) -> Option<Overwrite> {
        let (references, block) = (&self.references, cfg.block(id));
        let region = self.region_at(block.address)?;
        let code = &self.region(region).code;
        if id == 0 && !self.is_proven_entry(cfg.function) {
            return None;
        }
        let address = block.address + self.isa.landing_marker(self.bytes(block.address..code.end)) as u64;
        if self.isa.landing_marker(self.bytes(address..code.end)) > 0 {
            return None;
        }
        let end = address + size as u64;
        if end > code.end {
            let gap = self.code.gap_after(region);
            let is_free = end <= gap.end
                && !self.conduct(region).is_open_ended
                && self.isa.is_padding(self.bytes(gap.clone()))
                && !references.named.contains_any(gap.start..gap.end.min(end + 64));
            if !is_free {
                return None;
            }
        }
        let later = cfg.blocks_in(id, end).skip(1);
        let is_target = |later: &super::Block| later.address >= address && later.is_target;
        let is_entered =
            references.named.contains_any(address + 1..end) || later.map(|id| cfg.block(id)).any(is_target);
        let is_read = !super::within(&references.reads, &(block.address..end), |&at| at).is_empty();
        if is_entered || is_read || self.is_probe(address) {
            return None;
        }
        let mut boundaries = (end..code.end).filter(|&at| references.instruction_starts.contains(at));
        Some(Overwrite { address, end: boundaries.next().unwrap_or(code.end.max(end)) })
    }

    pub fn has_probes(&self, id: FunctionId) -> bool {
        let mut codes = self.function(id).regions.iter().map(|&region| &self.region(region).code);
        codes.any(|code| !super::within(&self.references.probes, code, |&at| at).is_empty())
    }

    fn is_probe(&self, address: u64) -> bool {
        self.references.probes.binary_search(&address).is_ok()
    }

    /// In a stripped file an unwind entry may also start a fragment or a cluster of landing pads.
    pub(super) fn is_proven_entry(&self, id: FunctionId) -> bool {
        let (function, references) = (self.function(id), &self.references);
        let start = function.address..function.address + 1;
        let has_evidence = references.called.contains(function.address)
            || self.has_function_name(function.regions[0])
            || references.suspected.contains(function.address)
            || !references.holders(&start).is_empty()
            || references.links_into(&start).iter().any(|link| link.is_jump);
        has_evidence && self.starts_like_function(function.regions[0])
    }

    /// Whether a table's entry for this block may name its copy: nothing else holds the label to compare it with.
    pub fn may_move_label(&self, cfg: &Cfg, id: BlockId) -> bool {
        !cfg.block(id).arrivals.has(Arrivals::HELD)
    }

    /// Whether code may build addresses from 64-bit offsets, which no scan can follow.
    pub fn has_large_code_model(&self) -> bool {
        let offset_table = self.elf.section(".got.plt").or(self.elf.section(".got")).map(|section| section.address);
        let forms_own_address = |held: &Held| matches!(held.holder, AddressHolder::Instruction(at, AddressUse::Arithmetic) if held.target == at);
        self.references.held.iter().any(forms_own_address)
            || self.elf.section(".ltext").is_some()
            || offset_table.is_some_and(|base| self.references.address_formed.binary_search(&base).is_ok())
    }

    /// Whether the region's instructions are surely instructions, and nothing else reads or writes their bytes.
    pub fn may_patch_operands(&self, region: super::RegionId) -> bool {
        let code = &self.region(region).code;
        let pin = self.function(self.owner(region)).pinned;
        self.conduct(region).is_clean
            && matches!(pin, None | Some(super::Pin::SystemCall | super::Pin::NamesFrames))
            && super::within(&self.references.reads, code, |&at| at).is_empty()
    }
}
