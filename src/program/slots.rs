//! The stored pointers that may name a function's copy.
//!
//! A function's address keeps its value, since a program can compare it with anything: a section's bounds, a
//! segment, an offset saved in a file. But the slots of C++ virtual tables and of the initializer arrays are no
//! values to the program. They can only be called, so they may lead straight to the copy, past the jump at the old
//! entry. That is done only if such slots are all that holds the address, as a compiler that guesses the target of a
//! virtual call compares the slot with it.

use std::ops::Range;

use object::elf as abi;
use rustc_hash::FxHashSet;

use super::references::{AddressHolder, Held};
use super::{FunctionId, Program};
use crate::elf::{Relocation, RelocationKind};

const WORD: u64 = 8;

/// The words that can only be called.
pub struct CalledSlots<'p> {
    program: &'p Program<'p>,
    /// By start, without overlaps.
    tables: Vec<Range<u64>>,
}

impl<'p> CalledSlots<'p> {
    /// Without relocations, no scan can tell what else holds an address, and there are none.
    pub fn find(program: &'p Program<'p>) -> Self {
        let mut tables = Vec::new();
        if program.elf.is_position_independent() && !program.has_large_code_model() {
            tables.extend(initializer_arrays(program));
            tables.extend(named_virtual_tables(program));
            tables.extend(typed_virtual_tables(program));
        }
        tables.sort_by_key(|table| table.start);
        tables.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end;
            kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
            overlaps
        });
        Self { program, tables }
    }

    /// The places of all words that hold the function's address, if each can only be called.
    pub fn holding(&self, id: FunctionId) -> Option<Vec<u64>> {
        let (program, address) = (self.program, self.program.function(id).address);
        let slot = |held: &Held| match held.holder {
            AddressHolder::Relocation(index) => Some(&program.relocations[index as usize]),
            _ => None,
        };
        let holders = program.references.holders(&(address..address + 1)).iter();
        let places: Vec<_> =
            holders.map(|held| slot(held).and_then(|slot| self.place_of(slot))).collect::<Option<_>>()?;
        let is_all_known = !program.references.suspected.contains(address)
            && !program.references.is_page_named(program, address)
            && program.is_proven_entry(id);
        (is_all_known && !places.is_empty()).then_some(places)
    }

    fn place_of(&self, &Relocation { place, kind, .. }: &Relocation) -> Option<u64> {
        let table = self.tables.get(self.tables.partition_point(|table| table.end <= place))?;
        (kind == RelocationKind::Relative && table.contains(&place)).then_some(place)
    }
}

/// The slots of the arrays that only the loader reads. Start files have a symbol at the first.
fn initializer_arrays(program: &Program) -> impl Iterator<Item = Range<u64>> {
    let kinds = [abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
    let arrays =
        program.elf.sections.iter().filter(move |section| section.is_loaded() && kinds.contains(&section.kind));
    let unread = arrays.map(|section| section.addresses()).filter(|array| {
        !program.references.formed.contains_any(array.clone())
            && !program.relocations.iter().any(|relocation| array.contains(&relocation.addend))
    });
    unread.flat_map(move |array| {
        let places = array.clone().step_by(WORD as usize);
        let unnamed = places.filter(move |&place| place == array.start || !program.references.named.contains(place));
        unnamed.map(|place| place..place + WORD)
    })
}

/// The C++ ABI reserves these prefixes for virtual tables, and for those that serve during construction.
fn named_virtual_tables(program: &Program) -> impl Iterator<Item = Range<u64>> {
    let elf = program.elf;
    let table = elf.symbol_table(abi::SHT_SYMTAB).or(elf.symbol_table(abi::SHT_DYNSYM));
    table.into_iter().map(|index| &elf.sections[index]).flat_map(move |table| {
        let objects = elf.symbols(table).filter(|symbol| symbol.kind() == abi::STT_OBJECT && symbol.size > 0);
        objects
            .filter(move |symbol| matches!(elf.symbol_name(table, symbol), [b'_', b'Z', b'T', b'V' | b'C', ..]))
            .map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size))
    })
}

/// Without symbols a virtual table shows by its header: the distance to the start of the object, which is never
/// positive, and a pointer to the type of a class. Objects point behind that header, where the slots start.
fn typed_virtual_tables(program: &Program) -> impl Iterator<Item = Range<u64>> {
    let symbol_of = |relocation: &Relocation| match relocation.kind {
        RelocationKind::Symbolic(_) => program.name_behind(relocation.place),
        _ => &[],
    };
    let is_class = |relocation: &&Relocation| {
        symbol_of(relocation).starts_with(b"_ZTVN10__cxxabiv1") && symbol_of(relocation).ends_with(b"class_type_infoE")
    };
    let classes: FxHashSet<_> = program.relocations.iter().filter(is_class).map(|class| class.place).collect();
    let is_named = |place| program.references.named.contains(place);
    let headers = program.relocations.iter().enumerate().filter(move |(_, typed)| {
        let distance = typed.place.wrapping_sub(WORD);
        typed.kind == RelocationKind::Relative
            && classes.contains(&typed.addend)
            && is_named(typed.place + WORD)
            && !is_named(typed.place)
            && program.relocation_at(distance).is_none()
            && program.elf.u64_at(distance).is_some_and(|distance| distance as i64 <= 0)
    });
    headers.map(move |(index, typed)| {
        let start = typed.place + WORD;
        let later = program.relocations[index + 1..].iter().zip((start..).step_by(WORD as usize));
        let slots = later.take_while(|&(slot, place)| {
            let may_be_code = slot.kind != RelocationKind::Relative || program.code.span.contains(&slot.addend);
            slot.place == place && may_be_code && (place == start || !is_named(place))
        });
        start..start + WORD * slots.count() as u64
    })
}
