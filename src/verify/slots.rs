//! Which words of the original can only be called: the slots of the initializer arrays and of C++ virtual tables.
//! No other may come to hold another address for a function.

use object::elf as abi;

use super::claims::Claims;
use crate::address::{OldAddr, RangeMap};
use crate::elf::Relocation;

pub fn only_called(claims: &Claims, is_code: impl Fn(OldAddr) -> bool) -> RangeMap<OldAddr> {
    let (elf, mut others) = (claims.before.elf, Vec::new());
    let arrays = [abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
    let arrays = elf.sections.iter().filter(|section| arrays.contains(&section.kind));
    let mut tables: Vec<_> = arrays.map(|section| section.addresses()).collect();
    for symbols in [abi::SHT_DYNSYM, abi::SHT_SYMTAB].map(|kind| elf.symbols(kind)) {
        for object in symbols.iter().filter(|symbol| symbol.kind() == abi::STT_OBJECT) {
            let is_table = matches!(symbols.name(&object), [b'_', b'Z', b'T', b'V' | b'C', ..]);
            if is_table { &mut tables } else { &mut others }.push(object.address.span(object.size));
        }
    }
    let (others, mut in_table) = (RangeMap::new(others), None);
    let mut slots: Vec<_> =
        tables.iter().flat_map(|table| claims.relocations.within(table)).map(|slot| slot.place).collect();
    for relocation in claims.relocations.iter() {
        let starts_table = || follows_header(claims, relocation.place) && others.at(relocation.place).is_none();
        let is_slot =
            relocation.target().is_none_or(&is_code) && (in_table == Some(relocation.place) || starts_table());
        in_table = is_slot.then_some(relocation.place + 8);
        slots.extend(is_slot.then_some(relocation.place));
    }
    RangeMap::new(slots)
}

/// Recognises the two words in front of a virtual table's slots.
fn follows_header(claims: &Claims, place: OldAddr) -> bool {
    let (elf, [distance, typed]) = (claims.before.elf, [-16, -8].map(|back| place.offset(back)));
    let has_type = || {
        // The symbols that showed a table to the optimizer may have been stripped since, and a class need have no type.
        let is_stripped = elf.symbols(abi::SHT_SYMTAB).is_empty();
        let is_type = |address| claims.import_at(address).is_some_and(|name| name.starts_with(b"_ZTVN10__cxxabiv1"));
        match claims.relocation_at(typed).map(Relocation::target) {
            Some(pointer) => is_stripped || pointer.is_some_and(is_type),
            None => is_stripped && elf.u64_at(typed) == Some(0),
        }
    };
    elf.u64_at(distance).is_some_and(|distance| distance as i64 <= 0)
        && claims.relocation_at(distance).is_none()
        && has_type()
}
