//! Symbols for the new code. Each one that is added names a true entry, or is named as a fragment.
//!
//! A function's symbols move to its copy, so that a breakpoint or probe on it is hit once for each call. Its old code
//! and its cold part become `NAME.cold`. But a program that holds a symbolizer may print the names of its frames, which
//! then must not change. There the old symbols stay, and the copy gets local ones of the same names.

use object::elf as abi;
use rustc_hash::FxHashMap;

use crate::address::{AddrRange, New, OldAddr};
use crate::arch::Mapping;
use crate::elf::{Elf, Output, Section, Segment, Symbol};
use crate::map::{AddressMap, Part};
use crate::program::Program;

/// By old entry: the hot part and the cold part.
type PartsByEntry<'m> = FxHashMap<OldAddr, [Option<&'m Part>; 2]>;

/// A symbol table, and what it adds to its strings.
pub struct NewSymbols {
    pub symbols: Vec<Symbol<New>>,
    pub added_names: Vec<u8>,
}

/// `section` is the output's index of the section with the new code.
pub fn update<'a>(program: &Program<'a>, map: &AddressMap, section: usize, output: &mut Output<'a>) {
    let (elf, copies) = (program.elf, parts_by_function(map));
    let (own, exported) = (elf.symbols(abi::SHT_SYMTAB), elf.symbols(abi::SHT_DYNSYM));
    let (index, table) = match elf.sections.iter().find(|table| table.kind == abi::SHT_SYMTAB) {
        Some(table) => (table.link as usize, follow(program, map, section, own.iter(), own.strings)),
        // A stripped file names its frames through `.dynsym`, which covers no new code. So the exported symbols become
        // the start of a symbol table.
        None if exported.functions().any(|symbol| copies.contains_key(&symbol.address)) => {
            let defined = exported.iter().filter(|symbol| symbol.section_index().is_some());
            let symbols = [Symbol::default()].into_iter().chain(defined);
            (add_table(exported.strings, output), follow(program, map, section, symbols, exported.strings))
        }
        None => return,
    };
    output.symbols = table.symbols;
    output.extend_section(index, table.added_names);
    if !output.is_code_in_step() {
        hide_shadowing_variables(elf, output.section(section).size, &mut output.symbols);
    }
    // The new code gets a mapping symbol, if the old has one to take the name from.
    let mut untyped = own.iter().filter(|symbol| symbol.kind() == abi::STT_NOTYPE && symbol.is_local());
    let mark = untyped.find(|symbol| program.isa.mapping(own.name(symbol)) == Some(Mapping::Code));
    let (section, address) = (section as u16, output.section(section).address);
    output.symbols.extend(mark.map(|mark| Symbol { section, address, ..mark.in_output() }));
}

/// perf looks symbols up by file offset, and works one out even for a zero-filled variable. If the file has no hole
/// for those, the offset may hold new code, which perf would name after the variable. It ignores one without a type.
fn hide_shadowing_variables(elf: &Elf, code_size: u64, symbols: &mut [Symbol<New>]) {
    const MOST_PADDING: u64 = 2 << 20;
    for load in elf.loads().iter().map(Segment::in_output) {
        let start = load.address + load.file_size;
        let shadow = start..load.addresses().end.min(start + MOST_PADDING + code_size);
        for symbol in symbols.iter_mut().filter(|symbol| symbol.kind() == abi::STT_OBJECT) {
            if shadow.contains(&symbol.address) {
                symbol.info &= 0xf0;
            }
        }
    }
}

fn parts_by_function(map: &AddressMap) -> PartsByEntry<'_> {
    let mut copies = PartsByEntry::default();
    for part in map.parts.iter() {
        copies.entry(part.function).or_default()[part.kind as usize] = Some(part);
    }
    copies
}

/// The table with the `old` entries and these `names`, for a file whose new code is in `section`.
pub fn follow(
    program: &Program,
    map: &AddressMap,
    section: usize,
    old: impl Iterator<Item = Symbol>,
    names: &[u8],
) -> NewSymbols {
    let (copies, keeps_names) = (parts_by_function(map), program.may_read_symbol_table());
    let in_new_code = |symbol: Symbol<New>, part: &Part| Symbol {
        section: section as u16,
        address: part.code.start,
        size: part.code.size(),
        ..symbol
    };
    let mut table = NewSymbols {
        symbols: Vec::with_capacity(old.size_hint().1.unwrap_or(0) + map.parts.len()),
        added_names: Vec::new(),
    };
    // Of several names, the fragments take the last: that is a global one if there is any.
    let mut fragmented = FxHashMap::default();
    for symbol in old {
        let (old, symbol) = (symbol.address, symbol.in_output());
        match copies.get(&old).filter(|_| symbol.is_function()) {
            Some([Some(hot), cold]) => {
                let moved =
                    if keeps_names { Symbol::local_function(symbol.name, 0, hot.code.start, 0) } else { symbol };
                table.symbols.extend(keeps_names.then_some(symbol).into_iter().chain([in_new_code(moved, hot)]));
                fragmented.insert(old, (symbol, *cold));
            }
            _ => table.symbols.push(symbol),
        }
    }
    for part in map.entries() {
        let Some(&(symbol, cold)) = fragmented.get(&part.function).filter(|found| !keeps_names || found.1.is_some())
        else {
            continue;
        };
        let name = (names.len() + table.added_names.len()) as u32;
        let old_name = names.get(symbol.name as usize..).unwrap_or_default().iter().take_while(|&&byte| byte != 0);
        table.added_names.extend(old_name.chain(b".cold\0"));
        let fragment = Symbol::local_function(name, symbol.section, symbol.address, symbol.size);
        table.symbols.extend((!keeps_names).then_some(fragment));
        table.symbols.extend(cold.map(|cold| in_new_code(fragment, cold)));
    }
    table
}

/// Adds an empty symbol table with these strings, and returns the index of those.
fn add_table<'a>(names: &'a [u8], output: &mut Output<'a>) -> usize {
    let link = output
        .add_section(Section { name: ".strtab", kind: abi::SHT_STRTAB, ..Section::default() }, vec![names.into()]);
    let header = Section {
        name: ".symtab",
        kind: abi::SHT_SYMTAB,
        link: link as u32,
        align: 8,
        entry_size: Symbol::SIZE,
        ..Section::default()
    };
    output.add_section(header, Vec::new());
    link
}
