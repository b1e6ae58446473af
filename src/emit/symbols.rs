//! Symbols for the new code.
//!
//! A function's symbols move to its copy. Its cold part and what remains of its old code get local symbols of the
//! same name, so that profilers and backtraces name the same frames as before. Those start where control never
//! arrives by a call, so that a breakpoint on the function is hit once.

use object::elf as abi;
use rustc_hash::FxHashMap;

use crate::elf::address_map::{AddressMap, Part};
use crate::elf::{Elf, Output, Section, Symbol};
use crate::program::Program;

/// By old entry: the entry part and the cold part.
type Parts<'m> = FxHashMap<u64, [Option<&'m Part>; 2]>;

/// `section` is the output's index of the section with the new code.
pub fn update<'a>(program: &Program<'a>, map: &AddressMap, section: usize, output: &mut Output<'a>) {
    let copies = parts_by_function(map);
    if program.elf.symbol_table(abi::SHT_SYMTAB).is_none() {
        restore_table(program, |symbol| symbol.is_function() && copies.contains_key(&symbol.address), output);
    }
    output.symbols = follow(program, map, section, std::mem::take(&mut output.symbols));
    hide_shadowing_variables(program.elf, output.section(section).size, &mut output.symbols);
}

/// perf looks symbols up by file offset, and works one out even for a zero-filled variable. That offset may now
/// hold new code, which perf would name after the variable; it ignores a variable whose symbol has no type.
/// A small `.bss` needs none of this, as the new code is stored beyond its reach.
fn hide_shadowing_variables(elf: &Elf, code_size: u64, symbols: &mut [Symbol]) {
    const SMALL: u64 = 1 << 20;
    const MOST_PADDING: u64 = 2 << 20;
    for load in elf.loads().iter().filter(|load| load.memory_size - load.file_size > SMALL) {
        let start = load.address + load.file_size;
        let shadow = start..load.addresses().end.min(start + MOST_PADDING + code_size);
        for symbol in symbols.iter_mut().filter(|symbol| symbol.kind() == abi::STT_OBJECT) {
            if shadow.contains(&symbol.address) {
                symbol.info &= 0xf0;
            }
        }
    }
}

fn parts_by_function(map: &AddressMap) -> Parts<'_> {
    let mut copies = Parts::default();
    for part in &map.parts {
        copies.entry(part.function).or_default()[usize::from(!part.is_entry)] = Some(part);
    }
    copies
}

/// The entries of a symbol table, for a file whose new code is in `section`.
pub fn follow(program: &Program, map: &AddressMap, section: usize, old: Vec<Symbol>) -> Vec<Symbol> {
    let copies = parts_by_function(map);
    let mut symbols = Vec::with_capacity(old.len() + map.parts.len());
    for symbol in old {
        let Some([Some(hot), cold]) = copies.get(&symbol.address).filter(|_| symbol.is_function()) else {
            symbols.push(symbol);
            continue;
        };
        let local = |section, start: u64, end: u64| Symbol::local_function(symbol.name, section, start, end - start);
        symbols.push(Symbol {
            section: section as u16,
            address: hot.code.start,
            size: hot.code.end - hot.code.start,
            ..symbol
        });
        let trap = program.isa.abi().instruction_align.into();
        symbols.extend(
            cold.map(|cold| local(section as u16, cold.code.start - u64::min(trap, cold.code.start), cold.code.end)),
        );
        let end = symbol.address.saturating_add(symbol.size);
        let jump = map.overwritten.get(map.overwritten.partition_point(|jump| jump.start < symbol.address));
        let is_at_entry = |start: u64| {
            start == symbol.address + program.isa.landing_marker(program.bytes(symbol.address..end)) as u64
        };
        let start = jump.filter(|jump| is_at_entry(jump.start)).map_or(symbol.address, |jump| jump.end);
        if start < end {
            symbols.push(local(symbol.section, start, end));
        }
    }
    symbols
}

/// A stripped file names its frames through `.dynsym`, which cannot cover all new code. If a copied function has
/// such a name, the exported symbols become the start of a symbol table.
fn restore_table<'a>(program: &Program<'a>, is_copied: impl Fn(&Symbol) -> bool, output: &mut Output<'a>) {
    let elf = program.elf;
    let Some(table) = elf.symbol_table(abi::SHT_DYNSYM).map(|index| &elf.sections[index]) else { return };
    if !elf.symbols(table).any(|symbol| is_copied(&symbol)) {
        return;
    }
    let defined = elf.symbols(table).filter(|symbol| symbol.section_index().is_some());
    output.symbols = [Symbol::default()].into_iter().chain(defined).collect();
    let strings = Section { name: ".strtab", kind: abi::SHT_STRTAB, ..Section::default() };
    let link = output.add_section(strings, vec![elf.sections[table.link as usize].data.into()]) as u32;
    let header = Section {
        name: ".symtab",
        kind: abi::SHT_SYMTAB,
        link,
        align: 8,
        entry_size: Symbol::SIZE,
        ..Section::default()
    };
    output.add_section(header, Vec::new());
}
