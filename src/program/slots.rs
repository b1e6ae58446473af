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

use super::functions::FunctionId;
use super::load::Program;
use super::references::{AddressHolder, HeldAddress};
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::elf::Relocation;

const WORD: u64 = 8;

/// The words that can only be called.
pub struct CalledSlots<'p> {
    program: &'p Program<'p>,
    /// Without overlaps.
    tables: RangeMap<Range<OldAddr>>,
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
        Self { program, tables: RangeMap::new(tables) }
    }

    /// The places of all words that hold the function's address, if each can only be called.
    pub fn holding(&self, id: FunctionId) -> Option<Vec<OldAddr>> {
        let (program, address) = (self.program, self.program.function(id).address);
        let slot = |held: &HeldAddress| match held.holder {
            AddressHolder::Relocation(index) => Some(&program.relocations[index as usize]),
            _ => None,
        };
        let holders = program.references.held.starting_at(address).iter();
        let places: Vec<_> =
            holders.map(|held| slot(held).and_then(|slot| self.place_of(slot))).collect::<Option<_>>()?;
        let is_all_known = !program.references.suspected.contains(address)
            && !program.isa.page_of(address).is_some_and(|page| program.references.pages.contains(page))
            && program.is_proven_entry(id);
        (is_all_known && !places.is_empty()).then_some(places)
    }

    fn place_of(&self, slot: &Relocation) -> Option<OldAddr> {
        slot.pointer().and(self.tables.at(slot.place)).map(|_| slot.place)
    }
}

/// The slots of the arrays that only the loader reads. Start files have a symbol at the first.
fn initializer_arrays(program: &Program) -> impl Iterator<Item = Range<OldAddr>> {
    let kinds = [abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
    let arrays =
        program.elf.sections.iter().filter(move |section| section.is_loaded() && kinds.contains(&section.kind));
    let unread = arrays.map(|section| section.addresses()).filter(|array| {
        !program.references.formed.contains_any(array.clone())
            && !program.relocations.iter().filter_map(Relocation::target).any(|target| array.contains(&target))
    });
    unread.flat_map(move |array| {
        let places = array.every(WORD);
        let unnamed = places.filter(move |&place| place == array.start || !program.references.named.contains(place));
        unnamed.map(|place| place..place + WORD)
    })
}

/// The C++ ABI reserves these prefixes for virtual tables, and for those that serve during construction.
fn named_virtual_tables(program: &Program) -> impl Iterator<Item = Range<OldAddr>> {
    let table = program.elf.best_symbols();
    let objects = table.iter().filter(|symbol| symbol.kind() == abi::STT_OBJECT && symbol.size > 0);
    let tables = objects.filter(move |symbol| matches!(table.name(symbol), [b'_', b'Z', b'T', b'V' | b'C', ..]));
    tables.map(|symbol| symbol.address.span(symbol.size))
}

/// Without symbols a virtual table shows by its header: the distance to the start of the object, which is never
/// positive, and a pointer to the type of a class. Objects point behind that header, where the slots start.
fn typed_virtual_tables(program: &Program) -> impl Iterator<Item = Range<OldAddr>> {
    let symbol_of =
        |relocation: &Relocation| relocation.symbol().map_or(&[][..], |_| program.name_behind(relocation.place));
    let is_class = |relocation: &&Relocation| {
        symbol_of(relocation).starts_with(b"_ZTVN10__cxxabiv1") && symbol_of(relocation).ends_with(b"class_type_infoE")
    };
    let classes: FxHashSet<_> = program.relocations.iter().filter(is_class).map(|class| class.place).collect();
    let is_named = |place| program.references.named.contains(place);
    let headers = program.relocations.iter().enumerate().filter(move |(_, typed)| {
        let distance = typed.place.saturating_sub(WORD);
        typed.pointer().is_some_and(|class| classes.contains(&class))
            && is_named(typed.place + WORD)
            && !is_named(typed.place)
            && program.relocation_at(distance).is_none()
            && program.elf.u64_at(distance).is_some_and(|distance| distance as i64 <= 0)
    });
    headers.map(move |(index, typed)| {
        let start = typed.place + WORD;
        let later = program.relocations[index + 1..].iter().zip(start.steps(WORD));
        let slots = later.take_while(|&(slot, place)| {
            let may_be_code = slot.pointer().is_none_or(|target| program.code.span.contains(&target));
            slot.place == place && may_be_code && (place == start || !is_named(place))
        });
        start..start + WORD * slots.count() as u64
    })
}
