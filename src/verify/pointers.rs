//! Proves the changes to stored addresses: relocations, dynamic symbols and dynamic tags.
//!
//! A pointer can be compared as well as followed. So besides leading to an equivalent place, a label that has moved
//! must have moved to the same place everywhere. A function's address may differ only in slots that can only be
//! called, and only if nothing else holds it.

use std::cell::LazyCell;

use object::elf as abi;
use rustc_hash::FxHashMap;

use super::changes::Changes;
use super::findings::Flaw;
use super::layout::Layout;
use super::old_code::OldCode;
use super::start_up::StartUp;
use super::{Holder, Tally, sealed, slots};
use crate::elf::{Elf, Relocation, RelocationKind, Symbol};

/// The read-only slots of the offset tables whose content is known, by address. `word` reads the file in question.
pub fn constant_slots(
    before: &Elf,
    relocations: &[Relocation],
    word: impl Fn(u64) -> Option<u64>,
) -> FxHashMap<u64, u64> {
    let tables =
        before.sections.iter().filter(|section| section.is_loaded() && matches!(section.name, ".got" | ".got.plt"));
    let slots = tables.flat_map(|table| (table.address..table.address + table.data.len() as u64).step_by(8));
    let content = |slot: u64| match relocation_at(relocations, slot) {
        Some(relocation) if relocation.kind == RelocationKind::Relative => word(relocation.addend_place),
        None if !before.is_position_independent() => word(slot),
        _ => None,
    };
    slots.filter(|&slot| sealed::is_read_only(before, slot)).filter_map(|slot| Some((slot, content(slot)?))).collect()
}

pub fn relocation_at(relocations: &[Relocation], place: u64) -> Option<&Relocation> {
    relocations.get(relocations.partition_point(|other| other.place < place)).filter(|found| found.place == place)
}

pub struct Pointers<'c> {
    pub code: &'c OldCode<'c>,
    pub layout: &'c Layout<'c>,
    /// Those of the original, by place.
    pub relocations: &'c [Relocation],
    pub start_up: Option<&'c StartUp>,
}

impl Pointers<'_> {
    pub fn check(&self, changes: &mut Changes, tally: &mut Tally) {
        let symbols = self.check_symbols(changes, tally);
        for relocation in self.relocations {
            match relocation.kind {
                RelocationKind::Relative | RelocationKind::Indirect => {
                    self.check_relocation(relocation, changes, tally)
                }
                // An offset from a symbol means another place once the symbol has moved.
                RelocationKind::Symbolic(index) if relocation.addend != 0 => {
                    if let Some(symbol) = symbols.get(index as usize).filter(|symbol| symbol.is_function()) {
                        let target = symbol.address.wrapping_add(relocation.addend);
                        self.hold(relocation.place, symbol.address, symbol.address, tally);
                        self.hold(relocation.place, target, target, tally);
                    }
                }
                RelocationKind::Symbolic(_) => {}
            }
        }
        self.check_dynamic(changes, tally);
        let (before, after) = (self.code.claims.before.elf, self.code.claims.after.elf);
        self.hold_hook(after.image().start, before.entry(), after.entry(), tally);
    }

    /// An address that the loader starts at, and that the start-up routine may replace.
    fn hold_hook(&self, at: u64, old: u64, new: u64, tally: &mut Tally) {
        if self.start_up.is_none_or(|routine| (routine.replaced, routine.code.start) != (old, new)) {
            self.hold(at, old, new, tally);
        }
    }

    fn hold(&self, at: u64, old: u64, new: u64, tally: &mut Tally) {
        if self.code.is_lost(old) {
            tally.findings.push(Flaw::OldImage.at(at));
        } else if old != new || self.code.contains(old) {
            tally.report.pointers += u64::from(old != new);
            let outcome = tally.hold(self.code.claims, at, old, new, Flaw::Pointer);
            tally.findings.extend(outcome.err().map(|flaw| flaw.at(at).of(old)));
        }
    }

    fn check_relocation(&self, relocation: &Relocation, changes: &mut Changes, tally: &mut Tally) {
        let Relocation { place, addend, addend_place, .. } = *relocation;
        let new = self.layout.new_word(addend_place).unwrap_or(!addend);
        self.hold(place, addend, new, tally);
        if new != addend {
            changes.explain(addend_place..addend_place + 8);
            if self.layout.new_word(place) == Some(new) {
                changes.explain(place..place + 8);
            }
        }
    }

    /// Returns the dynamic symbols of the original.
    fn check_symbols(&self, changes: &mut Changes, tally: &mut Tally) -> Vec<Symbol> {
        let Some(pair) = self.layout.pairs.iter().find(|pair| pair.old.kind == abi::SHT_DYNSYM) else {
            return Vec::new();
        };
        let elf = self.code.claims.before.elf;
        let symbols: Vec<_> = elf.symbols(pair.old).collect();
        for ((old, new), index) in symbols.iter().zip(elf.symbols(pair.new)).zip(0..) {
            let at = pair.new.address + index * Symbol::SIZE;
            let is_address = old.section_index().is_some() && old.kind() != abi::STT_TLS;
            // The loader asks only whether there is a section, and strip tools renumber them.
            let section =
                if old.section_index().and(new.section_index()).is_some() { old.section } else { new.section };
            if (Symbol { section, ..new }) != *old {
                tally.findings.push(Flaw::DynamicSymbol.at(at));
            } else if is_address {
                self.hold(at, old.address, old.address, tally);
            }
        }
        changes.explain(pair.old.address..pair.old.address + symbols.len() as u64 * Symbol::SIZE);
        symbols
    }

    fn check_dynamic(&self, changes: &mut Changes, tally: &mut Tally) {
        for entry in &self.code.claims.before.elf.dynamic {
            let new = self.layout.new_word(entry.place).unwrap_or(!entry.value);
            match entry.tag {
                abi::DT_INIT => self.hold_hook(entry.place, entry.value, new, tally),
                abi::DT_FINI => self.hold(entry.place, entry.value, new, tally),
                tag if new == if names_table(tag) { self.layout.follow(entry.value) } else { entry.value } => {}
                _ => tally.findings.push(Flaw::Header.at(entry.place)),
            }
            changes.explain(entry.place..entry.place + 8);
        }
    }

    /// Once all holders are known: checks that each address has moved everywhere or nowhere.
    pub fn check_identity(&self, tally: &mut Tally) {
        let claims = self.code.claims;
        let entries = claims.map.parts.iter().filter(|part| part.is_entry);
        let entries: FxHashMap<_, _> = entries.map(|part| (part.function, part.code.start)).collect();
        let mut moves = FxHashMap::default();
        let called =
            LazyCell::new(|| slots::only_called(claims.before.elf, self.relocations, |at| self.code.contains(at)));
        for &Holder { at, old, new } in tally.holders.iter().filter(|holder| holder.old != holder.new) {
            if !claims.new_code.contains(&new) || entries.get(&old).is_some_and(|&entry| entry != new) {
                tally.findings.push(Flaw::Pointer.at(at).of(old));
            } else if entries.contains_key(&old) && !called.contains(at) {
                tally.findings.push(Flaw::FunctionAddress.at(at).of(old));
            }
            moves.entry(old).or_insert(new);
        }
        tally.report.addresses_moved = moves.keys().filter(|old| entries.contains_key(old)).count() as u64;
        let differs = |holder: &&Holder| moves.get(&holder.old).is_some_and(|&new| new != holder.new);
        let split = tally.holders.iter().filter(differs).map(|holder| Flaw::SplitAddress.at(holder.at).of(holder.old));
        tally.findings.extend(split);
        // An address that code may put together from its page and an offset cannot be followed, so it must stay.
        if let Some(size) = claims.abi.reference_page {
            tally.pages.sort_unstable();
            let formed = moves.iter().filter(|(old, _)| {
                entries.contains_key(old) && tally.pages.binary_search(&(*old / size * size)).is_ok()
            });
            tally.findings.extend(formed.map(|(&old, &new)| Flaw::SplitAddress.at(new).of(old)));
        }

        for sighting in tally.formed.iter().filter(|sighting| moves.contains_key(&sighting.target)) {
            if self.code.confirm(sighting).is_some_and(|step| !claims.is_overwritten(step.address)) {
                tally.findings.push(Flaw::SplitAddress.at(sighting.at).of(sighting.target));
            }
        }
    }
}

fn names_table(tag: abi::DynamicTag) -> bool {
    use abi::{
        DT_GNU_HASH, DT_HASH, DT_JMPREL, DT_RELA, DT_RELR, DT_STRTAB, DT_SYMTAB, DT_VERDEF, DT_VERNEED, DT_VERSYM,
    };
    [DT_SYMTAB, DT_STRTAB, DT_HASH, DT_GNU_HASH, DT_VERSYM, DT_VERDEF, DT_VERNEED, DT_RELA, DT_JMPREL, DT_RELR]
        .contains(&tag)
}
