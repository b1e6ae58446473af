//! The words of data that may lead to code although no relocation says so.
//!
//! A file without relocations stores addresses as plain numbers. Any file may store a function as its distance from
//! the word itself, or from a base nearby whose address it has. Most matches are chance, and cost only speed.

use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;

use super::references::References;
use super::returns::{Reading, StoredReturns};
use super::{Program, within};
use crate::elf::Section;

/// Words per parallel task.
const BATCH: usize = 1 << 14;
/// A word may count from one of the last few bases within this many bytes before it.
const BASES: usize = 3;
const BASE_REACH: u64 = 1024;

#[derive(Default)]
pub struct Words {
    /// The place and value of each word that may be an absolute address.
    pub absolute: Vec<(u64, u64)>,
    pub returns: StoredReturns,
}

/// Also marks the functions that distances may name as suspected.
pub fn scan(program: &Program, references: &References) -> Words {
    let is_data = |section: &&Section| {
        let kinds = [abi::SHT_PROGBITS, abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
        let is_for_unwinding = section.name.starts_with(".eh_frame") || section.name == ".sframe";
        section.is_loaded() && !section.is_code() && kinds.contains(&section.kind) && !is_for_unwinding
    };
    let mut sections: Vec<_> = program.elf.sections.iter().filter(is_data).collect();
    sections.sort_by_key(|section| section.address);
    let batches = sections.into_par_iter().flat_map(|section| {
        let skipped = (section.address.wrapping_neg() % 4) as usize;
        let (start, data) = (section.address + skipped as u64, section.data.get(skipped..).unwrap_or_default());
        let offsets = (0..data.len().div_ceil(4 * BATCH)).into_par_iter().map(|batch| 4 * BATCH * batch);
        offsets.map(move |at| Batch::new(program, references, start + at as u64).scan(&data[at..]))
    });
    let mut words = Words::default();
    for batch in batches.collect::<Vec<_>>() {
        words.absolute.extend(batch.absolute);
        words.returns.append(batch.returns);
    }
    words
}

struct Batch<'b> {
    program: &'b Program<'b>,
    references: &'b References,
    start: u64,
    /// The last places whose addresses the program has, the nearest first.
    bases: [u64; BASES],
    /// The code of the function whose address was stored last, and the place of that.
    function: (Range<u64>, u64),
    found: Words,
}

impl<'b> Batch<'b> {
    fn new(program: &'b Program<'b>, references: &'b References, start: u64) -> Self {
        let mut this =
            Self { program, references, start, bases: [0; BASES], function: (0..0, 0), found: Words::default() };
        (start.saturating_sub(BASE_REACH)..start).step_by(4).for_each(|place| this.note_base(place));
        this
    }

    fn note_base(&mut self, place: u64) {
        if self.references.formed.contains(place) || self.references.pointed_at.contains(place) {
            self.bases.rotate_right(1);
            self.bases[0] = place;
        }
    }

    fn scan(mut self, data: &[u8]) -> Words {
        let (program, start) = (self.program, self.start);
        let (absolute, first_page) = (program.absolute_addresses(), program.first_page());
        let mut relocations = within(&program.relocations, &(start..start + 4 * BATCH as u64), |found| found.place);
        for (word, offset) in data.as_chunks::<4>().0.iter().take(BATCH).zip((0..).step_by(4)) {
            let (place, distance) = (start + offset as u64, i64::from(i32::from_le_bytes(*word)));
            self.note_base(place);
            let relocation = relocations.split_off(..relocations.iter().take_while(|next| next.place <= place).count());
            if let Some(relocation) = relocation.and_then(<[_]>::last) {
                self.note_function(place, relocation.addend);
            } else if distance != 0 {
                self.note_distance(place, distance);
            }
            if first_page.contains(&place.wrapping_add_signed(distance)) && !first_page.contains(&place) {
                self.references.named.insert(place.wrapping_add_signed(distance));
            }
            let value = data[offset..].first_chunk().copied().map(u64::from_le_bytes);
            if let Some(value) = value.filter(|value| absolute.contains(value)) {
                self.found.absolute.push((place, value));
                if !self.note_function(place, value) {
                    self.note_return(Reading::Absolute, place, value);
                }
            }
        }
        self.found
    }

    /// Returns whether `address` is that of a function.
    fn note_function(&mut self, place: u64, address: u64) -> bool {
        let Some(region) = self.program.code.starting_at(address) else { return false };
        self.function = (self.program.region(region).code.clone(), place);
        self.found.returns.start_row(Reading::FromFunction);
        true
    }

    fn note_distance(&mut self, place: u64, distance: i64) {
        let (program, references) = (self.program, self.references);
        let span = &program.code.span;
        if (span.start..span.end + BASE_REACH).contains(&place.wrapping_add_signed(distance)) {
            let near = self.bases.into_iter().filter(|base| place - base <= BASE_REACH);
            for target in near.clone().chain([place]).map(|base| base.wrapping_add_signed(distance)) {
                if references.instruction_starts.contains(target) && program.code.starting_at(target).is_some() {
                    references.suspected.insert(target);
                }
            }
            self.note_return(Reading::FromItself, place, place.wrapping_add_signed(distance));
            near.take(1)
                .for_each(|base| self.note_return(Reading::FromTable, place, base.wrapping_add_signed(distance)));
        }
        if distance > 0 {
            self.note_return(Reading::FromImage, place, program.elf.loads()[0].address + distance as u64);
            let (code, stored_at) = &self.function;
            if place - stored_at <= BASE_REACH && (distance as u64) < code.end - code.start {
                self.note_return(Reading::FromFunction, place, code.start + distance as u64);
            }
        }
    }

    #[inline]
    fn note_return(&mut self, reading: Reading, place: u64, target: u64) {
        if self.program.code.span.contains(&target) {
            self.found.returns.note(reading, place, target, self.references.returns.contains(target));
        }
    }
}
