//! Checks that no function symbol misleads a tool that puts a probe on it: each is an entry, or is named as a fragment.

use object::elf as abi;
use rustc_hash::FxHashSet;

use super::findings::{Finding, Flaw};
use crate::address::{New, NewAddr};
use crate::elf::Elf;
use crate::map::AddressMap;
use crate::names;

pub fn check(before: &Elf, after: &Elf<New>, map: &AddressMap) -> Vec<Finding> {
    let (old, new) = (before.symbols(abi::SHT_SYMTAB), after.symbols(abi::SHT_SYMTAB));
    let old_entries = old.functions().map(|symbol| symbol.address.in_output());
    let entries: FxHashSet<_> = map.entries().map(|part| part.code.start).chain(old_entries).collect();
    let is_entry =
        |address: NewAddr| entries.contains(&address) || (old.is_empty() && address < before.end().in_output());
    let added = new.functions().filter(|symbol| !is_entry(symbol.address));
    let misnamed = added.filter(|symbol| names::fragment_parent(&String::from_utf8_lossy(new.name(symbol))).is_none());
    misnamed.map(|symbol| Flaw::Symbol.at(symbol.address)).collect()
}
