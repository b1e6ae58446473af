//! Proves the changes to jump tables that have no relocations.
//!
//! An entry is an address, or a 32-bit distance from the start of its table. Nothing in the file says where a
//! table starts, so the verifier takes the nearest address at or below the entry that an instruction forms. An
//! entry that was patched as part of the table before its own therefore fails.

use object::elf as abi;

use super::changes::Changes;
use super::findings::{Finding, Flaw};
use super::old_code::OldCode;
use super::{Tally, sealed};
use crate::arch::check::Sighting;
use crate::elf::Section;

pub struct Tables<'c> {
    pub code: &'c OldCode<'c>,
    /// The addresses that old code seems to form, sorted.
    pub formed: &'c [Sighting],
}

impl Tables<'_> {
    /// Takes every remaining change to read-only data for an entry.
    pub fn check_changes(&self, changes: &Changes, tally: &mut Tally) {
        const ENOUGH: usize = 1000;
        let before = self.code.claims.before.elf;
        let (mut judged_until, mut failures) = (0, 0);
        for address in changes.unexplained() {
            if address < judged_until {
                continue;
            }
            let (word, half) = (address / 8 * 8, address / 4 * 4);
            let pointer = before.u64_at(word).filter(|&old| !before.is_position_independent() && self.is_label(old));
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
            tally.findings.push(Finding { original, ..flaw.at(address) });
            failures += 1;
            if failures == ENOUGH {
                return;
            }
        }
    }

    /// The entries for impossible cases may name the end of the code.
    fn is_label(&self, address: u64) -> bool {
        self.code.contains(address) || self.code.contains(address.wrapping_sub(1))
    }

    fn check_absolute(&self, place: u64, old: u64, tally: &mut Tally) -> Result<(), Flaw> {
        let new = self.code.claims.after.elf.u64_at(place).ok_or(Flaw::ChangedByte)?;
        tally.hold(self.code.claims, place, old, new, Flaw::TableEntry)
    }

    fn check_relative(&self, place: u64) -> Result<(), (Flaw, Option<u64>)> {
        let claims = self.code.claims;
        let (Some(old), Some(new)) = (claims.before.elf.i32_at(place), claims.after.elf.i32_at(place)) else {
            return Err((Flaw::ChangedByte, None));
        };
        let check = |table: u64| {
            let (old, new) = (table.wrapping_add_signed(old.into()), table.wrapping_add_signed(new.into()));
            if !self.is_label(old) {
                return Err((Flaw::ChangedByte, None));
            }
            claims.check_landing(new, old, Flaw::TableEntry).map_err(|flaw| (flaw, Some(old)))
        };
        // A sighting may be bytes that only look like an instruction, and the base of a table shifted a little explains
        // an entry as well as the true one. Decoding settles it, unless it lies in the very function that the entry names.
        let function = |address: u64| claims.old_frames.covering(address).map(|record| record.start);
        const MOST_DISMISSED: usize = 64;
        let below = self.formed[..self.formed.partition_point(|sighting| sighting.target <= place)].iter().rev();
        for sighting in below.take(MOST_DISMISSED) {
            let named = function(sighting.target.wrapping_add_signed(old.into()));
            if (named.is_some() && named == function(sighting.at)) || self.code.confirm(sighting).is_some() {
                return check(sighting.target);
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
        for section in before.sections.iter().filter(|_| !before.is_position_independent()).filter(may_hold_tables) {
            let start = section.address.next_multiple_of(8);
            let words = section.data.get((start - section.address) as usize..).unwrap_or_default().as_chunks().0;
            for (target, place) in words.iter().map(|&word| u64::from_le_bytes(word)).zip((start..).step_by(8)) {
                if claims.tails.contains(target)
                    && claims.after.elf.u64_at(place) == Some(target)
                    && self.code.is_instruction_start(target)
                {
                    tally.findings.push(Flaw::EntersJump.at(place).of(target));
                }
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
            let end = groups.peek().map_or(u64::MAX, |next| next[0].target);
            if self.code.contains(table) {
                continue;
            }
            let entry = |place| Some((place, table.wrapping_add_signed(before.i32_at(place)?.into())));
            let entries = (table..end).step_by(4).map_while(entry).take_while(|entry| self.is_label(entry.1));
            for (place, target) in entries.filter(|entry| claims.tails.contains(entry.1)) {
                let is_user = |user: &Sighting| {
                    self.code.anchor(user.at) == self.code.anchor(target) && self.code.confirm(user).is_some()
                };
                if after.i32_at(place) == before.i32_at(place)
                    && users.iter().any(is_user)
                    && self.code.is_instruction_start(target)
                {
                    tally.findings.push(Flaw::EntersJump.at(place).of(target));
                }
            }
        }
    }
}
