//! Proves the changes to jump tables that have no relocations.
//!
//! An entry is an address, or a 32-bit distance from the start of its table. Nothing in the file says where a
//! table starts, so the verifier takes the nearest address at or below the entry that an instruction forms. An
//! entry that was patched as part of the table before its own therefore fails. If the function that forms the address
//! of a table also forms exactly one inside itself, distances may count from that label.

use std::ops::Range;

use object::elf as abi;
use rustc_hash::FxHashMap;

use super::changes::Changes;
use super::findings::{Finding, Flaw};
use super::old_code::OldCode;
use super::tally::Tally;
use super::{identity, sealed};
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::check::{Candidate, Functions, Sweep};
use crate::elf::Section;

pub struct TableCheck<'c> {
    code: &'c OldCode<'c>,
    /// The addresses that old code seems to form.
    formed: &'c RangeMap<Candidate>,
    /// By the start of each function that forms addresses inside itself: the only one, if it is.
    labels: FxHashMap<OldAddr, Option<OldAddr>>,
}

impl<'c> TableCheck<'c> {
    pub fn new(code: &'c OldCode<'c>, formed: &'c RangeMap<Candidate>) -> Self {
        let mut labels = FxHashMap::<_, Option<_>>::default();
        for candidate in formed.iter().filter(|candidate| code.contains(candidate.target)) {
            let (label, function) = (Some(candidate.target), code.claims.around(candidate.target));
            if let Some(function) = function.filter(|own| own.start < candidate.target && own.contains(&candidate.at))
                && labels.get(&function.start).is_none_or(|&known| known.is_some() && known != label)
                && code.confirm(candidate).is_some()
            {
                labels.entry(function.start).and_modify(|known| *known = None).or_insert(label);
            }
        }
        Self { code, formed, labels }
    }

    /// The label that the entries of a table with these users may count from.
    fn label_for(&self, users: &[Candidate]) -> Option<OldAddr> {
        let label = |user: &Candidate| *self.labels.get(&self.code.claims.around(user.at)?.start)?;
        users.iter().filter(|_| !self.labels.is_empty()).find_map(label)
    }

    /// Takes every remaining change to read-only data for an entry.
    pub fn check_changes(&self, changes: &Changes, tally: &mut Tally) {
        const ENOUGH: usize = 1000;
        let before = self.code.claims.before.elf;
        let (mut judged_until, mut failures) = (OldAddr::ZERO, 0);
        for address in changes.unexplained() {
            if address < judged_until {
                continue;
            }
            let (word, half) = (address.align_down(8), address.align_down(4));
            let pointer =
                before.address_at(word).filter(|&old| !before.is_position_independent() && self.is_label(old));
            judged_until = if pointer.is_some() { word + 8 } else { half + 4 };
            let outcome = match pointer {
                _ if !sealed::is_read_only(before, address) => Err((Flaw::ChangedByte, None)),
                Some(old) => self.check_absolute(word, old, tally).map_err(|flaw| (flaw, Some(old))),
                None => self.check_relative(half),
            };
            let Err((flaw, original)) = outcome else {
                tally.report.table_entries += 1;
                continue;
            };
            tally.findings.push(original.into_iter().fold(flaw.at(address), Finding::of));
            failures += 1;
            if failures == ENOUGH {
                return;
            }
        }
    }

    /// The entries for impossible cases may name the end of the code.
    fn is_label(&self, address: OldAddr) -> bool {
        self.code.contains(address) || self.code.contains(address.offset(-1))
    }

    fn check_absolute(&self, place: OldAddr, old: OldAddr, tally: &mut Tally) -> Result<(), Flaw> {
        let new = self.code.claims.after.elf.address_at(place.in_output()).ok_or(Flaw::ChangedByte)?;
        tally.hold(self.code.claims, place.in_output(), old, new, Flaw::TableEntry)
    }

    fn check_relative(&self, place: OldAddr) -> Result<(), (Flaw, Option<OldAddr>)> {
        let claims = self.code.claims;
        let (Some(old), Some(new)) = (claims.before.elf.i32_at(place), claims.after.elf.i32_at(place.in_output()))
        else {
            return Err((Flaw::ChangedByte, None));
        };
        let function = |address: OldAddr| claims.around(address).map(|code| code.start);
        let check = |table: OldAddr| {
            // Where data follows code closely, a small distance leads to some code from the table too.
            let stays_with = |label, base: OldAddr| function(base.offset(old)) == function(label);
            let label = self.label_for(self.formed.starting_at(table));
            let base = label.filter(|&label| stays_with(label, label) && !stays_with(label, table)).unwrap_or(table);
            let (old, new) = (base.offset(old), base.in_output().offset(new));
            if !self.is_label(old) {
                return Err((Flaw::ChangedByte, None));
            }
            claims.check_landing(new, old, Flaw::TableEntry).map_err(|flaw| (flaw, Some(old)))
        };
        // A candidate may be bytes that only look like an instruction, and the base of a table shifted a little explains
        // an entry as well as the true one. Decoding settles it, unless it lies in the very function that the entry names.
        const MOST_DISMISSED: usize = 64;
        let below = self.formed.up_to(place).iter().rev();
        for candidate in below.take(MOST_DISMISSED) {
            let names_own =
                |base: OldAddr| function(candidate.at).is_some_and(|own| function(base.offset(old)) == Some(own));
            let label = self.label_for(std::slice::from_ref(candidate));
            if names_own(candidate.target) || label.is_some_and(names_own) || self.code.confirm(candidate).is_some() {
                return check(candidate.target);
            }
        }
        Err((Flaw::ChangedByte, None))
    }

    /// Looks for unchanged entries that lead into overwritten bytes.
    pub fn check_unchanged(&self, tally: &mut Tally) {
        self.check_unchanged_distances(tally);
        let claims = self.code.claims;
        let before = claims.before.elf;
        let may_hold_tables = |section: &&Section| {
            let is_data = section.kind == abi::SHT_PROGBITS && section.is_loaded() && !section.is_code();
            is_data && !section.name.starts_with(".eh_frame") && sealed::is_read_only(before, section.address)
        };
        let sections = before.sections.iter().filter(|_| !before.is_position_independent()).filter(may_hold_tables);
        let words = sections.flat_map(|section| {
            let start = section.address.align_up(8);
            let words = section.data.get((start - section.address) as usize..).unwrap_or_default().as_chunks().0;
            start.steps(8).zip(words.iter().map(|&word| OldAddr::new(u64::from_le_bytes(word))))
        });
        // In writable data only a static relocation tells an address from a number.
        let writable =
            identity::linked_pointers(self.code).into_iter().filter(|word| !sealed::is_read_only(before, word.0));
        for (place, target) in words.chain(writable) {
            if claims.tails.contains(target)
                && claims.after.elf.address_at(place.in_output()) == Some(target.in_output())
                && self.code.is_instruction_start(target)
            {
                tally.findings.push(Flaw::EntersJump.at(place).of(target));
            }
        }
    }

    /// The same for the words from the start of `table` on that lead from `label` to instructions of its function.
    fn check_unchanged_labels(&self, table: Range<OldAddr>, label: OldAddr, tally: &mut Tally) {
        let (claims, mut sweep) = (self.code.claims, Sweep::default());
        let (before, after, function) = (claims.before.elf, claims.after.elf, claims.around(label).unwrap_or_default());
        let entries = table.every(4).map_while(|place| Some((place, before.relative_at(place, label)?)));
        let entries = entries.take_while(|entry| function.contains(&entry.1));
        if !sealed::is_read_only(before, table.start) || !entries.clone().any(|entry| claims.tails.contains(entry.1)) {
            return;
        }
        claims.before.sweep(function.clone(), &mut sweep);
        for (place, target) in entries.take_while(|entry| sweep.is_start(entry.1)) {
            if claims.tails.contains(target) && after.i32_at(place.in_output()) == before.i32_at(place) {
                tally.findings.push(Flaw::EntersJump.at(place).of(target));
            }
        }
    }

    /// Any number could be a distance, so only the tables of the overwritten function itself count.
    fn check_unchanged_distances(&self, tally: &mut Tally) {
        let claims = self.code.claims;
        let (before, after) = (claims.before.elf, claims.after.elf);
        let mut groups = self.formed.chunk_by(|one, other| one.target == other.target).peekable();
        while let Some(users) = groups.next() {
            let table = users[0].target;
            let end = groups.peek().map_or(OldAddr::MAX, |next| next[0].target);
            if self.code.contains(table) {
                continue;
            }
            if let Some(label) = self.label_for(users) {
                self.check_unchanged_labels(table..end, label, tally);
            }
            let entry = |place| Some((place, before.relative_at(place, table)?));
            let entries = (table..end).every(4).map_while(entry).take_while(|entry| self.is_label(entry.1));
            for (place, target) in entries.filter(|entry| claims.tails.contains(entry.1)) {
                let is_user = |user: &Candidate| {
                    self.code.anchor(user.at) == self.code.anchor(target) && self.code.confirm(user).is_some()
                };
                if after.i32_at(place.in_output()) == before.i32_at(place)
                    && users.iter().any(is_user)
                    && self.code.is_instruction_start(target)
                {
                    tally.findings.push(Flaw::EntersJump.at(place).of(target));
                }
            }
        }
    }
}
