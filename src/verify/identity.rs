//! Looks for signs that the program knows a copied function by its address.
//!
//! These are the plain ones, which need no judgement. The optimizer looks for more.

use object::elf as abi;

use super::claims::Claims;
use super::findings::{Finding, Flaw};
use super::image::Rest;
use super::old_code::OldCode;
use super::tally::Tally;
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::check::Action;
use crate::elf::{Relocation, StaticRelocations};
use crate::map::Origin;

/// The routines that the tests throw through.
const TESTED: [&[u8]; 6] = [
    b"__gxx_personality_v0",
    b"__gcc_personality_v0",
    b"__gnat_personality_v0",
    b"__gdc_personality_v0",
    b"_d_eh_personality",
    b"rust_eh_personality",
];

/// The place and value of each address of code that a linker has stored in data, as far as its static relocations show.
pub fn linked_pointers(code: &OldCode) -> Vec<(OldAddr, OldAddr)> {
    let elf = code.claims.before.elf;
    let relocations =
        if elf.is_position_independent() { StaticRelocations::default() } else { StaticRelocations::read(elf) };
    let data = elf
        .sections
        .iter()
        .filter(|section| section.is_loaded() && section.kind == abi::SHT_PROGBITS && !section.is_code());
    let places = data.flat_map(|section| relocations.within(&section.addresses())).filter(|place| place.is_aligned(4));
    places.filter_map(|&place| Some((place, elf.address_at(place).filter(|&value| code.contains(value))?))).collect()
}

/// Finds stored pointers that name the old return address of a call that has a copy, with no label stored nearby or
/// in the same row. `calls` are the old addresses of such calls.
pub fn check_stored_returns(code: &OldCode, calls: &RangeMap<OldAddr>, tally: &mut Tally) {
    const LONGEST_CALL: u64 = 8;
    const NEARBY: u64 = 64;
    let (claims, before) = (code.claims, code.claims.before.elf);
    let is_return = |address: OldAddr| {
        let call = calls.split(address).0.last().filter(|&&call| address - call <= LONGEST_CALL);
        call.is_some_and(|&call| claims.before.step(call).end == address)
    };
    let is_inside = |address: OldAddr| claims.bounds.at(address).is_some_and(|code| code.start != address);
    let is_label = |place| {
        let plain = || before.address_at(place).filter(|_| !before.is_position_independent());
        let stored = claims.relocation_at(place).map_or_else(plain, Relocation::target);
        stored.is_some_and(|other| is_inside(other) && !is_return(other))
    };
    let relocated = claims.relocations.iter().filter_map(|stored| Some((stored.place, stored.pointer()?)));
    let stored = relocated.filter(|stored| code.contains(stored.1)).chain(linked_pointers(code));
    let inside: Vec<_> = stored.filter(|stored| is_inside(stored.1)).collect();
    for row in inside.chunk_by(|one, next| one.0 + 8 == next.0) {
        let near = row[0].0.saturating_sub(NEARBY)..row[row.len() - 1].0 + NEARBY;
        if !near.every(8).any(is_label) {
            let returns = row.iter().filter(|stored| is_return(stored.1));
            tally.findings.extend(returns.map(|&(place, target)| Flaw::KnownAddress.at(place).of(target)));
        }
    }
}

/// Finds copied calls of the routine that counts for gprof.
pub fn check_profiling(claims: &Claims, calls: &RangeMap<OldAddr>) -> Vec<Finding> {
    let before = &claims.before;
    let is_counter = |slot: OldAddr| matches!(claims.import_at(slot), Some(b"mcount" | b"_mcount" | b"__fentry__"));
    let tables = before.elf.sections.iter().filter(|section| section.name.starts_with(".got"));
    let slots: Vec<_> = tables.flat_map(|table| table.addresses().every(8)).filter(|&slot| is_counter(slot)).collect();
    let counts = |&&call: &&OldAddr| {
        let step = before.step(call);
        let through = |rest| matches!(rest, Rest::Through(state) if slots.contains(&state.at));
        matches!(step.action, Action::Call | Action::CallThrough) && through(before.rest_from(Origin::at(call)))
    };
    calls
        .iter()
        .filter(|_| !slots.is_empty())
        .filter(counts)
        .map(|&call| Flaw::KnownAddress.at(call).of(call))
        .collect()
}

/// The personality routines whose name shows that they are not among the tested ones.
pub fn untested_personalities(claims: &Claims) -> Vec<gimli::Pointer> {
    let elf = claims.before.elf;
    let table = elf.symbols(abi::SHT_SYMTAB);
    let names_at = |address: OldAddr| {
        let here = table.functions().filter(|symbol| symbol.address == address);
        here.map(|symbol| table.name(&symbol)).collect::<Vec<_>>()
    };
    let is_untested = |routine: &gimli::Pointer| {
        let address = OldAddr::new(routine.pointer());
        let stored = || claims.relocation_at(address).map_or(elf.address_at(address), Relocation::target);
        let names = match (routine, claims.import_at(address)) {
            (gimli::Pointer::Direct(_), _) => names_at(address),
            (_, Some(name)) => vec![name],
            _ => stored().map(names_at).unwrap_or_default(),
        };
        // mold has symbols for its stubs.
        !names.is_empty() && !names.iter().any(|name| TESTED.contains(&name.strip_suffix(b"$plt").unwrap_or(name)))
    };
    let mut routines: Vec<_> = claims.old_frames.personalities().collect();
    routines.sort_by_key(|routine| routine.pointer());
    routines.dedup();
    routines.retain(is_untested);
    routines
}
