//! The words of data that may lead to code although no relocation says so.
//!
//! A file without relocations stores addresses as plain numbers. Any file may store a function as its distance from
//! the word itself, or from a base nearby whose address it has. Most matches are chance, and cost only speed. Static
//! relocations, where the file has them, tell which are.

use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;

use super::loaded::Loaded;
use super::references::References;
use crate::address::{AddrRange, OldAddr};
use crate::elf::Section;
use crate::unwind::sframe;

/// Words per parallel task.
const BATCH: usize = 1 << 14;
/// A word may count from one of the last few bases within this many bytes before it.
const BASES: usize = 3;
const BASE_REACH: u64 = 1024;

/// What a number may count from to give an address.
#[derive(Clone, Copy)]
pub enum Base {
    Zero,
    Itself,
    /// The nearest address before it that the program has.
    Table,
    Image,
    /// The function whose address lies before it.
    Function,
}

/// A word that leads to a return address.
#[derive(Clone, Copy)]
pub struct Hit {
    pub place: OldAddr,
    pub target: OldAddr,
    /// Whether the last word that led into code was a hit too.
    pub follows_hit: bool,
}

/// What some data gives with one base.
#[derive(Default)]
pub struct Hits {
    /// How many words lead into code.
    pub words: u64,
    pub hits: Vec<Hit>,
    follows_hit: bool,
}

#[derive(Default)]
pub struct StoredReturns(pub [Hits; 5]);

impl StoredReturns {
    /// Takes in the word at `place`, which leads into code.
    #[inline]
    fn note(&mut self, base: Base, place: OldAddr, target: OldAddr, is_return: bool) {
        let row = &mut self.0[base as usize];
        row.words += 1;
        if is_return {
            row.hits.push(Hit { place, target, follows_hit: row.follows_hit });
        }
        row.follows_hit = is_return;
    }

    fn start_row(&mut self, base: Base) {
        self.0[base as usize].follows_hit = false;
    }

    /// Adds what was found in later data.
    fn append(&mut self, later: Self) {
        for (row, later) in self.0.iter_mut().zip(later.0) {
            row.words += later.words;
            row.hits.extend(later.hits);
        }
    }
}

#[derive(Default)]
pub struct DataWords {
    /// The place and value of each word that may be an absolute address.
    pub absolute: Vec<(OldAddr, OldAddr)>,
    pub returns: StoredReturns,
}

/// Also marks the functions that distances may name as suspected.
pub fn scan(file: &Loaded, references: &References) -> DataWords {
    let is_data = |section: &&Section| {
        let kinds = [abi::SHT_PROGBITS, abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
        let is_for_unwinding = section.name.starts_with(".eh_frame") || section.name == sframe::SECTION;
        section.is_loaded() && !section.is_code() && kinds.contains(&section.kind) && !is_for_unwinding
    };
    let mut sections: Vec<_> = file.elf.sections.iter().filter(is_data).collect();
    sections.sort_by_key(|section| section.address);
    let batches = sections.into_par_iter().flat_map(|section| {
        let skipped = (section.address.align_up(4) - section.address) as usize;
        let (start, data) = (section.address + skipped as u64, section.data.get(skipped..).unwrap_or_default());
        let offsets = (0..data.len().div_ceil(4 * BATCH)).into_par_iter().map(|batch| 4 * BATCH * batch);
        offsets.map(move |at| DataScan::new(file, references, start + at as u64).scan(&data[at..]))
    });
    let mut words = DataWords::default();
    for batch in batches.collect::<Vec<_>>() {
        words.absolute.extend(batch.absolute);
        words.returns.append(batch.returns);
    }
    words
}

struct DataScan<'b> {
    file: &'b Loaded<'b>,
    references: &'b References,
    start: OldAddr,
    /// The last places whose addresses the program has, the nearest first.
    bases: [OldAddr; BASES],
    /// The code of the function whose address was stored last, and the place of that.
    function: (Range<OldAddr>, OldAddr),
    found: DataWords,
}

impl<'b> DataScan<'b> {
    fn new(file: &'b Loaded<'b>, references: &'b References, start: OldAddr) -> Self {
        let (bases, function, found) = Default::default();
        let mut this = Self { file, references, start, bases, function, found };
        (start.saturating_sub(BASE_REACH)..start).every(4).for_each(|place| this.note_base(place));
        this
    }

    fn note_base(&mut self, place: OldAddr) {
        if self.references.formed.contains(place) || self.references.pointed_at.contains(place) {
            self.bases.rotate_right(1);
            self.bases[0] = place;
        }
    }

    fn scan(mut self, data: &[u8]) -> DataWords {
        let (file, start) = (self.file, self.start);
        // Only in the first page may sections have to give way to more program headers.
        let (absolute, first_page) = (file.absolute_addresses(), file.elf.image().start.span(4096u64));
        let mut relocations = file.relocations.within(&(start..start + 4 * BATCH as u64));
        for (word, offset) in data.as_chunks::<4>().0.iter().take(BATCH).zip((0..).step_by(4)) {
            let (place, distance) = (start + offset as u64, i64::from(i32::from_le_bytes(*word)));
            self.note_base(place);
            let relocation = relocations.split_off(..relocations.iter().take_while(|next| next.place <= place).count());
            if let Some(relocation) = relocation.and_then(<[_]>::last) {
                relocation.target().map(|target| self.note_function(place, target));
            } else if distance != 0 {
                self.note_distance(place, distance);
            }
            let target = place.offset(distance);
            if first_page.contains(&target) && !first_page.contains(&place) && self.may_name(place, target) {
                self.references.named.insert(target);
            }
            let value = data[offset..].first_chunk().copied().map(u64::from_le_bytes).map(OldAddr::new);
            if let Some(value) = value.filter(|value| absolute.contains(value)) {
                self.found.absolute.push((place, value));
                if !self.note_function(place, value) && !self.is_number(place) {
                    self.note_return(Base::Zero, place, value);
                }
            }
        }
        self.found
    }

    fn is_number(&self, place: OldAddr) -> bool {
        self.file.static_relocations.rule_out(place.byte())
    }

    /// Whether the word at `place` can be meant to lead to `target`. In tens of megabytes some word leads into the first
    /// page by chance. But no object defines a symbol within what the linker makes: a script can name the start of a table,
    /// and the fields of the build id.
    #[cold]
    fn may_name(&self, place: OldAddr, target: OldAddr) -> bool {
        let elf = self.file.elf;
        let can_have_symbol = |section: &Section| match section.name {
            ".note.gnu.build-id" => target.is_aligned(4),
            _ => !elf.is_loader_table(section) || target == section.address,
        };
        let around = elf.sections.iter().find(|section| section.is_loaded() && section.addresses().contains(&target));
        !self.is_number(place) && around.is_none_or(can_have_symbol)
    }

    /// Returns whether `address` is that of a function.
    fn note_function(&mut self, place: OldAddr, address: OldAddr) -> bool {
        let Some(region) = self.file.code.starting_at(address) else { return false };
        self.function = (self.file.region(region).code.clone(), place);
        self.found.returns.start_row(Base::Function);
        true
    }

    fn note_distance(&mut self, place: OldAddr, distance: i64) {
        let (file, references) = (self.file, self.references);
        let span = &file.code.span;
        if (span.start..span.end + BASE_REACH).contains(&place.offset(distance)) && !self.is_number(place) {
            let near = self.bases.into_iter().filter(|&base| place - base <= BASE_REACH);
            for target in near.clone().chain([place]).map(|base| base.offset(distance)) {
                if references.instruction_starts.contains(target) && file.code.starting_at(target).is_some() {
                    references.suspected.insert(target);
                }
            }
            self.note_return(Base::Itself, place, place.offset(distance));
            near.take(1).for_each(|base| self.note_return(Base::Table, place, base.offset(distance)));
        }
        if distance > 0 {
            self.note_return(Base::Image, place, file.elf.loads()[0].address + distance as u64);
            let (code, stored_at) = &self.function;
            if place - *stored_at <= BASE_REACH && (distance as u64) < code.size() {
                self.note_return(Base::Function, place, code.start + distance as u64);
            }
        }
    }

    #[inline]
    fn note_return(&mut self, base: Base, place: OldAddr, target: OldAddr) {
        if self.file.code.span.contains(&target) {
            self.found.returns.note(base, place, target, self.references.returns.contains(target));
        }
    }
}
