//! Checks that no function symbol misleads a tool that puts a probe on it: each is an entry, or is named as a fragment.

use object::elf as abi;
use rustc_hash::FxHashSet;

use super::findings::{Finding, Flaw};
use crate::elf::Elf;
use crate::map::AddressMap;
use crate::names;

pub fn check(before: &Elf, after: &Elf, map: &AddressMap) -> Vec<Finding> {
    let Some(table) = after.symbol_table(abi::SHT_SYMTAB).map(|index| &after.sections[index]) else {
        return Vec::new();
    };
    let entries: FxHashSet<_> = map.parts.iter().filter(|part| part.is_entry).map(|part| part.code.start).collect();
    let old = before.symbol_table(abi::SHT_SYMTAB).map(|index| before.symbols(&before.sections[index]));
    let old: Option<FxHashSet<_>> =
        old.map(|symbols| symbols.filter(|symbol| symbol.is_function()).map(|symbol| symbol.address).collect());
    let old_end = before.loads().last().map_or(0, |last| last.addresses().end);
    let is_entry = |address: u64| match address < old_end {
        true => old.as_ref().is_none_or(|old| old.contains(&address)),
        false => entries.contains(&address),
    };
    let added = after.symbols(table).filter(|symbol| symbol.is_function() && !is_entry(symbol.address));
    let misnamed = added
        .filter(|symbol| names::fragment_parent(&String::from_utf8_lossy(after.symbol_name(table, symbol))).is_none());
    misnamed.map(|symbol| Flaw::Symbol.at(symbol.address)).collect()
}
