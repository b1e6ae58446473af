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
    fn is_proven_entry(&self, id: FunctionId) -> bool {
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
        let forms_own_address = |held: &Held| matches!(held.holder, AddressHolder::Instruction(inst, AddressUse::Arithmetic) if inst.target == inst.address);
        self.references.held.iter().any(forms_own_address)
            || self.elf.section(".ltext").is_some()
            || offset_table.is_some_and(|base| self.references.address_formed.binary_search(&base).is_ok())
    }

    /// What linkers call `etext`: the end of the last code, or for gold that of the segment with it.
    pub(super) fn ends_of_code(&self) -> impl Iterator<Item = u64> {
        let sections = self.elf.sections.iter().filter(|section| section.is_code());
        let segments = self.elf.loads().iter().filter(|load| load.has(object::elf::PF_X));
        let ends = [sections.map(|code| code.addresses().end).max(), segments.map(|load| load.addresses().end).max()];
        ends.into_iter().flatten()
    }

    /// Whether the program holds the address of its code's end, with which it may compare those of functions.
    pub fn names_end_of_code(&self) -> bool {
        self.ends_of_code().any(|end| {
            self.references.address_formed.binary_search(&end).is_ok()
                || self.relocations.iter().any(|relocation| relocation.addend == end)
        })
    }

    /// What is known to hold the function's address.
    pub fn address_holders(&self, id: FunctionId) -> impl ExactSizeIterator<Item = AddressHolder> {
        let address = self.function(id).address;
        self.references.holders(&(address..address + 1)).iter().map(|held| held.holder)
    }

    /// Whether everything that holds the function's address is known and can be changed.
    pub fn may_move_address(&self, id: FunctionId) -> bool {
        let (function, references) = (self.function(id), &self.references);
        let region = function.regions[0];
        let holders = references.holders(&(function.address..function.address + 1));
        let is_changeable = |held: &Held| match held.holder {
            AddressHolder::Instruction(inst, usage) => {
                // Where addresses come in pages, no single instruction reaches the new code.
                usage == AddressUse::Pointer
                    && self.isa.abi().reference_page.is_none()
                    && self.region_at(inst.address).is_some_and(|at| self.may_patch_operands(at))
            }
            AddressHolder::Relocation(index) => self.code.section_at(self.relocations[index as usize].place).is_none(),
            AddressHolder::DynamicSymbol(..) => true,
            AddressHolder::Word(_) | AddressHolder::Immediate | AddressHolder::Other => false,
        };
        // A label such as `__start_x` or `table_end` may share the address, and code may look just before an entry.
        let gap = self.code.gap_before(region);
        const BIAS: u64 = 16;
        let around = references.holders(&(function.address.saturating_sub(BIAS)..function.address + function.size));
        let is_named_with_bias = around.iter().any(|held| self.code.starting_at(held.target).is_none());
        self.elf.is_position_independent()
            && !references.suspected.contains(function.address)
            && !references.is_page_named(self, function.address)
            && holders.iter().all(is_changeable)
            && !is_named_with_bias
            && self.names(region).iter().all(|name| name.is_function)
            && self.code.section_at(function.address).is_some_and(|section| section.start != function.address)
            && self.isa.is_padding(self.bytes(gap))
            && !self.follows_prefix(region)
            && !self.is_end_of_range(region, holders)
            && self.is_proven_entry(id)
    }

    /// Whether the code before the region is there to be read by its callers, as the type hash of kCFI is.
    fn follows_prefix(&self, region: super::RegionId) -> bool {
        let previous = self.region_at(self.region(region).code.start.wrapping_sub(1));
        previous.is_some_and(|previous| self.fde(previous).is_none())
    }

    /// Whether the address may be meant as the end of the code before it: something holds both that code's start
    /// and this address, side by side.
    fn is_end_of_range(&self, region: super::RegionId, holders: &[Held]) -> bool {
        const NEAR: u64 = 32;
        let Some(previous) = self.region_at(self.region(region).code.start.wrapping_sub(1)) else { return false };
        let start = self.region(previous).code.start;
        let formed_at = |held: &Held| match held.holder {
            AddressHolder::Instruction(inst, _) => Some(inst.address),
            _ => None,
        };
        let others = self.references.holders(&(start..start + 1));
        holders.len().saturating_mul(others.len()) < 4096
            && holders
                .iter()
                .filter_map(formed_at)
                .any(|at| others.iter().filter_map(formed_at).any(|other| at.abs_diff(other) <= NEAR))
    }

    /// Whether the region's instructions are surely instructions, and nothing else reads or writes their bytes.
    pub fn may_patch_operands(&self, region: super::RegionId) -> bool {
        let code = &self.region(region).code;
        let pin = self.function(self.owner(region)).pinned;
        self.conduct(region).is_clean
            && matches!(pin, None | Some(super::Pin::SystemCall))
            && super::within(&self.references.reads, code, |&at| at).is_empty()
    }
}
