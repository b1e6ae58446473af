//! Which words of the original can only be called: the slots of the initializer arrays and of C++ virtual tables.
//! No other may come to hold another address for a function.

use object::elf as abi;

use super::pointers::relocation_at;
use crate::arch::check::Watched;
use crate::elf::{Elf, Relocation, RelocationKind};

/// `relocations` are by place.
pub fn only_called(elf: &Elf, relocations: &[Relocation], is_code: impl Fn(u64) -> bool) -> Watched {
    let (mut places, mut others) = (Vec::new(), Vec::new());
    for section in &elf.sections {
        match section.kind {
            abi::SHT_INIT_ARRAY | abi::SHT_FINI_ARRAY | abi::SHT_PREINIT_ARRAY => places.push(section.addresses()),
            abi::SHT_SYMTAB | abi::SHT_DYNSYM => {
                for object in elf.symbols(section).filter(|symbol| symbol.kind() == abi::STT_OBJECT) {
                    let is_table = matches!(elf.symbol_name(section, &object), [b'_', b'Z', b'T', b'V' | b'C', ..]);
                    let addresses = object.address..object.address.saturating_add(object.size);
                    if is_table { places.push(addresses) } else { others.push(addresses) }
                }
            }
            _ => {}
        }
    }
    others.sort_unstable_by_key(|object| object.start);
    let is_in_other_object = |place| {
        others[..others.partition_point(|object| object.start <= place)].last().is_some_and(|object| place < object.end)
    };
    let (headers, mut in_table) = (Headers::new(elf, relocations), None);
    let mut slots = Vec::new();
    for relocation in relocations {
        let is_function = matches!(relocation.kind, RelocationKind::Symbolic(_)) || is_code(relocation.addend);
        let starts_table = || headers.ends_at(relocation.place) && !is_in_other_object(relocation.place);
        let is_slot = is_function && (in_table == Some(relocation.place) || starts_table());
        in_table = is_slot.then_some(relocation.place + 8);
        slots.extend(is_slot.then_some(relocation.place));
    }
    for table in places {
        let later = &relocations[relocations.partition_point(|relocation| relocation.place < table.start)..];
        slots.extend(later.iter().map(|relocation| relocation.place).take_while(|place| table.contains(place)));
    }
    slots.sort_unstable();
    slots.dedup();
    Watched::new(slots.into_iter().map(|place| place..place + 1).collect())
}

/// Recognises the two words in front of a virtual table's slots.
struct Headers<'a> {
    elf: &'a Elf<'a>,
    relocations: &'a [Relocation],
    /// The indices of the dynamic symbols from which the types of classes derive.
    type_tables: Vec<u32>,
    /// The symbols that showed a table to the optimizer may have been stripped since, and a class need have no type.
    is_stripped: bool,
}

impl<'a> Headers<'a> {
    fn new(elf: &'a Elf<'a>, relocations: &'a [Relocation]) -> Self {
        let table = elf.symbol_table(abi::SHT_DYNSYM).map(|index| &elf.sections[index]);
        let names =
            table.into_iter().flat_map(|table| elf.symbols(table).map(|symbol| elf.symbol_name(table, &symbol)));
        let type_tables = names.zip(0..).filter(|(name, _)| name.starts_with(b"_ZTVN10__cxxabiv1"));
        let is_stripped = elf.symbol_table(abi::SHT_SYMTAB).is_none();
        Self { elf, relocations, type_tables: type_tables.map(|(_, index)| index).collect(), is_stripped }
    }

    fn ends_at(&self, place: u64) -> bool {
        let relocation = |place| relocation_at(self.relocations, place);
        let [distance, typed] = [16, 8].map(|back| place.wrapping_sub(back));
        let is_type = |address| {
            relocation(address).is_some_and(
                |first| matches!(first.kind, RelocationKind::Symbolic(symbol) if self.type_tables.contains(&symbol)),
            )
        };
        let has_type = || match relocation(typed) {
            Some(pointer) => self.is_stripped || is_type(pointer.addend),
            None => self.is_stripped && self.elf.u64_at(typed) == Some(0),
        };
        self.elf.u64_at(distance).is_some_and(|distance| distance as i64 <= 0)
            && relocation(distance).is_none()
            && has_type()
    }
}
