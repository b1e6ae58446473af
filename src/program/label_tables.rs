//! Finds the tables of `goto *(&&base + table[index])`, by which `printf` and many interpreters dispatch.
//!
//! The assembler folds each `&&label - &&base` to a plain number, so nothing marks such a table, and a compiler may keep
//! its address far from the jump. The evidence is in the content: the function forms one address inside itself, and
//! counted from there the words lead to code that nothing else reaches.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::loaded::Loaded;
use super::references::{AddressHolder, References};
use super::regions::RegionId;
use crate::address::OldAddr;
use crate::arch::{AddressUse, Flow, Inst, Reference};

/// Words that lead to instructions of a region if they are counted from a label in it.
pub struct LabelTable {
    pub address: OldAddr,
    pub region: RegionId,
    pub base: OldAddr,
    pub targets: Vec<OldAddr>,
    /// Whether chance cannot explain it.
    pub is_certain: bool,
    /// Whether it and its base are formed relative to the program counter, and by this region alone.
    pub is_private: bool,
}

pub fn find(file: &Loaded, references: &References) -> Vec<LabelTable> {
    let mut bases = FxHashMap::<RegionId, Option<OldAddr>>::default();
    for held in references.held.iter().filter(|held| file.code.starting_at(held.target).is_none()) {
        let Some(((at, usage), region)) = held.holder.instruction().zip(file.region_at(held.target)) else { continue };
        if file.region_at(at) == Some(region) && references.instruction_starts.contains(held.target) {
            let base = Some(held.target).filter(|_| usage != AddressUse::Read);
            bases.entry(region).and_modify(|known| *known = base.filter(|_| *known == base)).or_insert(base);
        }
    }
    let bases = bases.into_iter().filter(|&(region, _)| references.facts[region].has_indirect_jump);
    bases.filter_map(|(region, base)| Some(of_region(file, references, region, base?))).flatten().collect()
}

fn of_region(file: &Loaded, references: &References, region: RegionId, base: OldAddr) -> Vec<LabelTable> {
    let code = &file.region(region).code;
    let scanned = file.scan(code);
    let formed = scanned.insts.iter().filter(|inst| inst.reference == Reference::Address).map(|inst| inst.target);
    let mut addresses: Vec<_> = formed.clone().chain(scanned.constants.iter().map(|found| found.value)).collect();
    addresses.retain(|&at| at.is_aligned(4) && file.elf.is_read_only(at) && !file.code.contains(at));
    addresses.sort_unstable();
    addresses.dedup();
    let (formed, orphans) = (formed.collect::<FxHashSet<_>>(), orphans(file, code, &scanned.insts));
    let is_base_private = references.held.starting_at(base).iter().all(|held| match held.holder {
        AddressHolder::Instruction(at, usage) => code.contains(&at) && !matches!(usage, AddressUse::Argument { .. }),
        _ => false,
    });
    let table = |address: OldAddr| {
        let places = address.steps(4).take_while(|&at| at == address || !references.named.contains_any(at..at + 4));
        let targets = places.map_while(|place| file.elf.relative_at(place, base));
        let targets: Vec<_> =
            targets.take_while(|at| code.contains(at) && references.instruction_starts.contains(*at)).collect();
        let explained: FxHashSet<_> = targets.iter().filter(|&&at| at != base && orphans.contains(&at)).collect();
        let is_certain = explained.len() >= 2;
        let is_private = is_base_private && formed.contains(&address) && !references.pointed_at.contains(address);
        (!targets.is_empty()).then_some(LabelTable { address, region, base, targets, is_certain, is_private })
    };
    addresses.into_iter().filter_map(table).collect()
}

/// The instructions that only an indirect jump can reach.
fn orphans(file: &Loaded, code: &Range<OldAddr>, transfers: &[Inst]) -> FxHashSet<OldAddr> {
    let behind = |barrier: &Inst| {
        let mut later = std::iter::successors(file.inst_at(barrier.end()), |inst| file.inst_at(inst.end()));
        later.find(|inst| inst.flow != Flow::Nop || !code.contains(&inst.address)).map(|inst| inst.address)
    };
    let mut orphans: FxHashSet<_> =
        transfers.iter().filter(|inst| !inst.flow.falls_through()).filter_map(behind).collect();
    transfers.iter().filter(|inst| inst.flow.is_direct()).for_each(|inst| _ = orphans.remove(&inst.target));
    orphans
}
