//! Reading back what has been planned so far, and a `.dynsym` with more entries.

use anyhow::{Context, Result};

use super::{Content, Output};
use crate::elf::address_map::{self, AddressMap};
use crate::elf::{Elf, Section, Symbol};

impl Output<'_> {
    /// The address map, which only an optimized output has.
    pub fn address_map(&self) -> Result<AddressMap> {
        let stored = self.sections.iter().find_map(|section| match &section.content {
            Content::Pieces(pieces) if section.header.name == address_map::SECTION => Some(pieces),
            _ => None,
        });
        AddressMap::decode(&stored.context("the output has no address map")?.concat())
    }

    /// The entries of the input's `.dynsym`, which has this index, as patched so far.
    pub fn dynamic_symbols(&self, index: usize) -> Vec<Symbol> {
        let table = &self.elf.sections[index];
        let mut data = table.data.to_vec();
        for patch in self.patches.iter().filter(|patch| table.addresses().contains(&patch.address)) {
            let place = &mut data[(patch.address - table.address) as usize..];
            place.iter_mut().zip(patch.bytes()).for_each(|(old, new)| *old = *new);
        }
        let elf: &Elf = self.elf;
        elf.symbols(&Section { data: &data, ..*table }).collect()
    }

    /// Moves `.dynsym` to the current segment, with these entries.
    pub fn replace_dynamic_symbols(&mut self, index: usize, mut symbols: Vec<Symbol>) {
        // In the file, new loaded sections follow the last old one.
        let old = &self.elf.sections;
        let first_new = old.iter().rposition(Section::is_loaded).map_or(1, |last| last + 1);
        for symbol in &mut symbols {
            if let Some(earlier) = symbol.section_index().and_then(|own| self.sections.get(old.len()..own)) {
                symbol.section = (first_new + earlier.iter().filter(|new| new.header.is_loaded()).count()) as u16;
            }
        }
        let bytes = symbols.iter().flat_map(|symbol| symbol.to_bytes()).collect::<Vec<_>>();
        self.replace_section(index, old[index], vec![bytes.into()]);
    }
}
