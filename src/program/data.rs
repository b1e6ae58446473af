//! The words of data that may lead to code although no relocation says so.
//!
//! A file without relocations stores addresses as plain numbers. Any file may store a function as its distance from
//! the word itself, or from a base nearby that the code forms. Most matches are chance, and cost only speed.

use object::elf as abi;
use rayon::prelude::*;

use super::Program;
use super::references::References;
use crate::elf::Section;

/// Words per parallel task.
const BATCH: usize = 1 << 14;
/// A word may count from one of the last few bases within this many bytes before it.
const BASES: usize = 3;
const BASE_REACH: u64 = 1024;

/// Marks the functions that distances may name as suspected, and returns the place and value of each word that
/// may be an absolute address.
pub fn scan(program: &Program, references: &References) -> Vec<(u64, u64)> {
    let is_data = |section: &&Section| {
        let kinds = [abi::SHT_PROGBITS, abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
        let is_for_unwinding = section.name.starts_with(".eh_frame") || section.name == ".sframe";
        section.is_loaded() && !section.is_code() && kinds.contains(&section.kind) && !is_for_unwinding
    };
    let mut words = Vec::new();
    for section in program.elf.sections.iter().filter(is_data) {
        let skipped = (section.address.wrapping_neg() % 4) as usize;
        let (start, data) = (section.address + skipped as u64, section.data.get(skipped..).unwrap_or_default());
        let batches = (0..data.len().div_ceil(4 * BATCH)).into_par_iter().map(|batch| 4 * BATCH * batch);
        words.par_extend(batches.flat_map_iter(|at| scan_batch(program, references, start + at as u64, &data[at..])));
    }
    words
}

fn scan_batch(program: &Program, references: &References, start: u64, data: &[u8]) -> Vec<(u64, u64)> {
    let (span, absolute) = (&program.code.span, program.absolute_addresses());
    let mut found = Vec::new();
    let mut bases = [0; BASES];
    let note_base = |bases: &mut [u64; BASES], place| {
        if references.formed.contains(place) {
            bases.rotate_right(1);
            bases[0] = place;
        }
    };
    (start.saturating_sub(BASE_REACH)..start).step_by(4).for_each(|place| note_base(&mut bases, place));
    for (word, offset) in data.as_chunks::<4>().0.iter().take(BATCH).zip((0..).step_by(4)) {
        let (place, distance) = (start + offset as u64, i64::from(i32::from_le_bytes(*word)));
        note_base(&mut bases, place);
        if (span.start..span.end + BASE_REACH).contains(&place.wrapping_add_signed(distance)) {
            let near = bases.into_iter().filter(|base| place - base <= BASE_REACH);
            for target in near.chain([place]).map(|base| base.wrapping_add_signed(distance)) {
                if references.instruction_starts.contains(target) && program.code.starting_at(target).is_some() {
                    references.suspected.insert(target);
                }
            }
        }
        if !absolute.is_empty() {
            let value = data[offset..].first_chunk().copied().map(u64::from_le_bytes);
            found.extend(value.filter(|value| absolute.contains(value)).map(|value| (place, value)));
        }
    }
    found
}
