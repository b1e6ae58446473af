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
use super::layout::SectionPairs;
use super::old_code::OldCode;
use super::slots;
use super::start_up::StartUp;
use super::tally::{Holder, Tally};
use crate::address::{NewAddr, OldAddr, RangeMap};
use crate::arch::check::Candidate;
use crate::elf::{Relocation, RelocationKind, Symbol, SymbolTable};

pub struct Pointers<'c> {
    pub code: &'c OldCode<'c>,
    pub layout: &'c SectionPairs<'c>,
    pub start_up: Option<&'c StartUp>,
}

impl Pointers<'_> {
    pub fn check(&self, changes: &mut Changes, tally: &mut Tally) {
        self.check_symbols(changes, tally);
        let symbols = self.layout.before.symbols(abi::SHT_DYNSYM);
        for relocation in self.code.claims.relocations.iter() {
            match relocation.kind {
                RelocationKind::Relative(old) | RelocationKind::Indirect(old) => {
                    self.check_relocation(relocation, old, changes, tally)
                }
                RelocationKind::Symbolic { addend: 0, .. } => {}
                // An offset from a symbol means another place once the symbol has moved.
                RelocationKind::Symbolic { symbol, addend } => {
                    let function = symbols.get(symbol as usize).filter(Symbol::is_function);
                    for old in function.iter().flat_map(|symbol| [symbol.address, symbol.address.offset(addend)]) {
                        self.hold(relocation.place.in_output(), old, old.in_output(), tally);
                    }
                }
            }
        }
        self.check_dynamic(changes, tally);
        let (before, after) = (self.code.claims.before.elf, self.code.claims.after.elf);
        self.hold_hook(after.image().start, before.entry(), after.entry(), tally);
    }

    /// An address that the loader starts at, and that the start-up routine may replace.
    fn hold_hook(&self, at: NewAddr, old: OldAddr, new: NewAddr, tally: &mut Tally) {
        if self.start_up.is_none_or(|routine| (routine.replaced, routine.code.start) != (old, new)) {
            self.hold(at, old, new, tally);
        }
    }

    fn hold(&self, at: NewAddr, old: OldAddr, new: NewAddr, tally: &mut Tally) {
        if self.code.is_lost(old) {
            tally.findings.push(Flaw::OldImage.at(at));
        } else if old.in_output() != new || self.code.contains(old) {
            tally.report.pointers += u64::from(old.in_output() != new);
            let outcome = tally.hold(self.code.claims, at, old, new, Flaw::Pointer);
            tally.findings.extend(outcome.err().map(|flaw| flaw.at(at).of(old)));
        }
    }

    /// A word that cannot be read matches nothing.
    fn new_address(&self, place: OldAddr, old: OldAddr) -> NewAddr {
        self.layout.new_address(place).unwrap_or(NewAddr::new(!old.get()))
    }

    fn check_relocation(&self, relocation: &Relocation, old: OldAddr, changes: &mut Changes, tally: &mut Tally) {
        let place = relocation.place;
        // A change to packed relocations finds no explanation.
        let Some(addend_place) = relocation.addend_place else {
            return self.hold(place.in_output(), old, old.in_output(), tally);
        };
        let new = self.new_address(addend_place, old);
        self.hold(place.in_output(), old, new, tally);
        if new != old.in_output() {
            changes.explain(addend_place..addend_place + 8);
            if self.layout.new_address(place) == Some(new) {
                changes.explain(place..place + 8);
            }
        }
    }

    fn check_symbols(&self, changes: &mut Changes, tally: &mut Tally) {
        let Some(pair) = self.layout.pairs.iter().find(|pair| pair.old.kind == abi::SHT_DYNSYM) else { return };
        let old = SymbolTable::new(&self.layout.before.sections, pair.old);
        let new = SymbolTable::new(&self.layout.after.sections, pair.new);
        for ((old, new), index) in old.iter().zip(new.iter()).zip(0..) {
            let at = pair.new.address + index * Symbol::SIZE;
            let is_address = old.section_index().is_some() && old.kind() != abi::STT_TLS;
            // The loader asks only whether there is a section, and strip tools renumber them.
            let section =
                if old.section_index().and(new.section_index()).is_some() { old.section } else { new.section };
            if (Symbol { section, ..new }) != old.in_output() {
                tally.findings.push(Flaw::DynamicSymbol.at(at));
            } else if is_address {
                self.hold(at, old.address, old.address.in_output(), tally);
            }
        }
        changes.explain(pair.old.address.span(pair.old.size / Symbol::SIZE * Symbol::SIZE));
    }

    fn check_dynamic(&self, changes: &mut Changes, tally: &mut Tally) {
        for entry in &self.code.claims.before.elf.dynamic {
            let (at, old, new) =
                (entry.place.in_output(), entry.address(), self.new_address(entry.place, entry.address()));
            match entry.tag {
                abi::DT_INIT => self.hold_hook(at, old, new, tally),
                abi::DT_FINI => self.hold(at, old, new, tally),
                tag if new == if names_table(tag) { self.layout.follow(old) } else { old.in_output() } => {}
                _ => tally.findings.push(Flaw::Header.at(entry.place)),
            }
            changes.explain(entry.place..entry.place + 8);
        }
    }

    /// Once all holders are known: checks that each address has moved everywhere or nowhere.
    pub fn check_identity(&self, formed: &[Candidate], tally: &mut Tally) {
        let claims = self.code.claims;
        let entries: FxHashMap<_, _> = claims.map.entries().map(|part| (part.function, part.code.start)).collect();
        let mut moves = FxHashMap::default();
        let called = LazyCell::new(|| slots::only_called(claims, |at| self.code.contains(at)));
        for &Holder { at, old, new } in tally.holders.iter().filter(|holder| holder.has_moved()) {
            if !claims.new_code.contains(&new) || entries.get(&old).is_some_and(|&entry| entry != new) {
                tally.findings.push(Flaw::Pointer.at(at).of(old));
            } else if entries.contains_key(&old) && !called.has_start(at.in_input()) {
                tally.findings.push(Flaw::FunctionAddress.at(at).of(old));
            }
            moves.entry(old).or_insert(new);
        }
        tally.report.addresses_moved = moves.keys().filter(|old| entries.contains_key(old)).count() as u64;
        let differs = |holder: &&Holder| moves.get(&holder.old).is_some_and(|&new| new != holder.new);
        let split = tally.holders.iter().filter(differs).map(|holder| Flaw::SplitAddress.at(holder.at).of(holder.old));
        tally.findings.extend(split);
        // An address that code may put together from its page and an offset cannot be followed, so it must stay.
        let pages = RangeMap::new(std::mem::take(&mut tally.pages));
        let in_pages = moves.iter().filter(|&(old, _)| entries.contains_key(old) && pages.at(*old).is_some());
        tally.findings.extend(in_pages.map(|(&old, &new)| Flaw::SplitAddress.at(new).of(old)));

        for candidate in formed.iter().filter(|candidate| moves.contains_key(&candidate.target)) {
            if self.code.confirm(candidate).is_some_and(|step| !claims.is_overwritten(step.address)) {
                tally.findings.push(Flaw::SplitAddress.at(candidate.at).of(candidate.target));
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
        || matches!(tag, abi::DT_ANDROID_RELA | abi::DT_ANDROID_RELR)
}
