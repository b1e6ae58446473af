//! Symbols for the new code. Each one that is added names a true entry, or is named as a fragment.
//!
//! A function's symbols move to its copy, so that a breakpoint or probe on it is hit once for each call. Its old code
//! and its cold part become `NAME.cold`. But a program that holds a symbolizer may print the names of its frames, which
//! then must not change. There the old symbols stay, and the copy gets local ones of the same names.

use object::elf as abi;
use rustc_hash::FxHashMap;

use crate::elf::{Elf, Output, Section, Symbol};
use crate::map::{AddressMap, Part};
use crate::program::Program;

/// By old entry: the entry part and the cold part.
type Parts<'m> = FxHashMap<u64, [Option<&'m Part>; 2]>;

/// A symbol table, and what it adds to its strings.
pub struct Table {
    pub symbols: Vec<Symbol>,
    pub added_names: Vec<u8>,
}

/// `section` is the output's index of the section with the new code.
pub fn update<'a>(program: &Program<'a>, map: &AddressMap, section: usize, output: &mut Output<'a>) {
    let (elf, copies) = (program.elf, parts_by_function(map));
    let is_copied = |symbol: &Symbol| symbol.is_function() && copies.contains_key(&symbol.address);
    let own = elf.symbol_table(abi::SHT_SYMTAB).map(|table| elf.sections[table].link as usize);
    let Some((index, names)) =
        own.map(|names| (names, elf.sections[names].data)).or_else(|| restore_table(elf, is_copied, output))
    else {
        return;
    };
    let table = follow(program, map, section, std::mem::take(&mut output.symbols), names);
    output.symbols = table.symbols;
    output.extend_section(index, table.added_names);
    if !output.is_code_in_step() {
        hide_shadowing_variables(elf, output.section(section).size, &mut output.symbols);
    }
}

/// perf looks symbols up by file offset, and works one out even for a zero-filled variable. If the file has no hole
/// for those, the offset may hold new code, which perf would name after the variable. It ignores one without a type.
fn hide_shadowing_variables(elf: &Elf, code_size: u64, symbols: &mut [Symbol]) {
    const MOST_PADDING: u64 = 2 << 20;
    for load in elf.loads() {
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

/// The table with the `old` entries and these `names`, for a file whose new code is in `section`.
pub fn follow(program: &Program, map: &AddressMap, section: usize, old: Vec<Symbol>, names: &[u8]) -> Table {
    let (copies, keeps_names) = (parts_by_function(map), program.may_read_symbol_table());
    let in_new_code = |symbol: Symbol, part: &Part| Symbol {
        section: section as u16,
        address: part.code.start,
        size: part.code.end - part.code.start,
        ..symbol
    };
    let mut table = Table { symbols: Vec::with_capacity(old.len() + map.parts.len()), added_names: Vec::new() };
    // Of several names, the fragments take the last: that is a global one if there is any.
    let mut fragmented = FxHashMap::default();
    for symbol in old {
        match copies.get(&symbol.address).filter(|_| symbol.is_function()) {
            Some([Some(hot), cold]) => {
                let moved = if keeps_names { Symbol::local_function(symbol.name, 0, 0, 0) } else { symbol };
                table.symbols.extend(keeps_names.then_some(symbol).into_iter().chain([in_new_code(moved, hot)]));
                fragmented.insert(symbol.address, (symbol, *cold));
            }
            _ => table.symbols.push(symbol),
        }
    }
    for part in map.parts.iter().filter(|part| part.is_entry) {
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

/// A stripped file names its frames through `.dynsym`, which covers no new code. If a copied function has such a
/// name, the exported symbols become the start of a symbol table. Returns the index and content of its strings.
fn restore_table<'a>(
    elf: &Elf<'a>,
    is_copied: impl Fn(&Symbol) -> bool,
    output: &mut Output<'a>,
) -> Option<(usize, &'a [u8])> {
    let table = &elf.sections[elf.symbol_table(abi::SHT_DYNSYM)?];
    elf.symbols(table).find(is_copied)?;
    let defined = elf.symbols(table).filter(|symbol| symbol.section_index().is_some());
    output.symbols = [Symbol::default()].into_iter().chain(defined).collect();
    let names = elf.sections[table.link as usize].data;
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
    Some((link, names))
}
