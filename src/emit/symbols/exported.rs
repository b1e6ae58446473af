//! Names for `dladdr` and `backtrace_symbols`, which see only `.dynsym`.
//!
//! An exported function has one entry there, but its code now lies in up to three places. Each further place gets
//! an entry of the same name. The C library finds those by walking all hash chains, while a look-up by name
//! meets the original first: they come last in their chain. Old entries keep their numbers, so no relocation
//! changes. The tables grow and move, so this is done only for files that ask for such names.

use object::elf as abi;

use super::Parts;
use crate::elf::{Elf, Output, Section, Symbol};

const ASKERS: [&[u8]; 4] = [b"backtrace_symbols", b"backtrace_symbols_fd", b"dladdr", b"dladdr1"];

struct Table {
    old_count: usize,
    /// For each added entry, the number of the one that it repeats.
    originals: Vec<usize>,
}

pub fn update<'a>(elf: &Elf<'a>, parts: &Parts, section: usize, output: &mut Output<'a>) {
    let Some(index) = elf.symbol_table(abi::SHT_DYNSYM) else { return };
    let header = &elf.sections[index];
    let mut imports = elf.symbols(header).filter(|symbol| symbol.section_index().is_none());
    if !imports.any(|symbol| ASKERS.contains(&elf.symbol_name(header, &symbol))) {
        return;
    }
    let mut symbols = output.dynamic_symbols(index);
    let mut table = Table { old_count: symbols.len(), originals: Vec::new() };
    // GNU ld warns when it links against a library that repeats a weak name, or one with a version.
    let is_library = elf.segment(abi::PT_INTERP).is_none();
    let versions = elf.sections.iter().find(|section| section.kind == abi::SHT_GNU_VERSYM);
    let has_version = |number| versions.and_then(|table| version(table, number)).is_some_and(|version| version > 1);
    for (number, old) in elf.symbols(header).enumerate() {
        let is_global = old.info >> 4 == abi::STB_GLOBAL.0;
        let may_repeat = if is_library { is_global && !has_version(number) } else { !old.is_local() };
        let is_exported = old.is_function() && old.kind() == abi::STT_FUNC && may_repeat;
        let Some(copies) = parts.get(&old.address).filter(|_| is_exported) else { continue };
        let new =
            copies.iter().flatten().map(|part| (section as u16, part.code.start, part.code.end - part.code.start));
        for (section, address, size) in new.chain([(old.section, old.address, old.size)]) {
            if address != symbols[number].address {
                symbols.push(Symbol { section, address, size, ..old });
                table.originals.push(number);
            }
        }
    }
    let companions =
        elf.sections.iter().enumerate().filter(|(_, other)| other.link as usize == index && other.is_loaded());
    let grown = companions.filter_map(|(at, other)| match other.kind {
        abi::SHT_GNU_HASH => Some(table.gnu_hash(other).map(|bytes| (at, bytes))),
        abi::SHT_HASH => Some(table.hash(other).map(|bytes| (at, bytes))),
        abi::SHT_GNU_VERSYM => Some(table.versions(other).map(|bytes| (at, bytes))),
        _ => None,
    });
    // A table that is not as expected leaves all of them alone.
    let Some(grown) = grown.collect::<Option<Vec<_>>>().filter(|_| !table.originals.is_empty()) else { return };
    output.replace_dynamic_symbols(index, symbols);
    for (at, bytes) in grown {
        output.replace_section(at, elf.sections[at], vec![bytes.into()]);
    }
}

fn version(table: &Section, number: usize) -> Option<u16> {
    table.data.as_chunks().0.get(number).copied().map(u16::from_le_bytes)
}

fn words(section: &Section) -> Vec<u32> {
    section.data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

fn to_bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

impl Table {
    /// A header, a filter and buckets, then a hash for each symbol, whose lowest bit ends a chain. Chains are runs
    /// of symbols, so the new ones extend the last.
    fn gnu_hash(&self, section: &Section) -> Option<Vec<u8>> {
        let mut words = words(section);
        let [buckets, first, filter_size] = words.first_chunk()?.map(|word| word as usize);
        let chains = 4 + 2 * filter_size + buckets;
        if words.len() != chains + self.old_count.checked_sub(first)? {
            return None;
        }
        *words.last_mut()? &= !1;
        for original in &self.originals {
            words.push(words[chains + original.checked_sub(first)?] & !1);
        }
        *words.last_mut()? |= 1;
        Some(to_bytes(words))
    }

    /// The numbers of buckets and of symbols, the buckets, then for each symbol the next in its chain.
    fn hash(&self, section: &Section) -> Option<Vec<u8>> {
        let mut words = words(section);
        let chains = 2 + *words.first()? as usize;
        if words.len() != chains + self.old_count || *words.get(1)? as usize != self.old_count {
            return None;
        }
        for &original in &self.originals {
            let next =
                |&number: &usize| words.get(chains + number).map(|&next| next as usize).filter(|&next| next != 0);
            let last = std::iter::successors(Some(original), next).take(words.len()).last()?;
            *words.get_mut(chains + last)? = words[1];
            words[1] += 1;
            words.push(0);
        }
        Some(to_bytes(words))
    }

    /// `dlsym` gives up on a name with two visible versions, so the repeats are hidden.
    fn versions(&self, section: &Section) -> Option<Vec<u8>> {
        const HIDDEN: u16 = 0x8000;
        if section.data.len() != 2 * self.old_count {
            return None;
        }
        let versions = self.originals.iter().filter_map(|&original| version(section, original));
        let added = versions.flat_map(|version| if version > 1 { version | HIDDEN } else { version }.to_le_bytes());
        Some(section.data.iter().copied().chain(added).collect())
    }
}
