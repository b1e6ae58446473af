//! Looks for signs that the program knows a copied function by its address.
//!
//! These are the plain ones, which need no judgement. The optimizer looks for more.

use object::elf as abi;

use super::Tally;
use super::claims::Claims;
use super::findings::{Finding, Flaw};
use super::image::{Rest, State};
use super::old_code::OldCode;
use super::pointers::relocation_at;
use crate::arch::check::Action;
use crate::elf::{Elf, Relocation, RelocationKind};

/// The routines that the tests throw through.
const TESTED: [&[u8]; 6] = [
    b"__gxx_personality_v0",
    b"__gcc_personality_v0",
    b"__gnat_personality_v0",
    b"__gdc_personality_v0",
    b"_d_eh_personality",
    b"rust_eh_personality",
];

/// Finds stored pointers that name the old return address of a call that has a copy, with no label stored nearby.
/// `calls` are the old addresses of such calls, sorted.
pub fn check_stored_returns(code: &OldCode, relocations: &[Relocation], calls: &[u64], tally: &mut Tally) {
    const LONGEST_CALL: u64 = 8;
    const NEARBY: u64 = 64;
    let claims = code.claims;
    let is_return = |address: u64| {
        let call = calls[..calls.partition_point(|&call| call < address)]
            .last()
            .filter(|&&call| address - call <= LONGEST_CALL);
        call.is_some_and(|&call| claims.before.step(call).end == address)
    };
    let is_inside = |address: u64| claims.old_frames.covering(address).is_some_and(|record| record.start != address);
    for stored in
        relocations.iter().filter(|stored| stored.kind == RelocationKind::Relative && code.contains(stored.addend))
    {
        let is_label = |place| {
            relocation_at(relocations, place).is_some_and(|other| is_inside(other.addend) && !is_return(other.addend))
        };
        if is_return(stored.addend)
            && is_inside(stored.addend)
            && !(stored.place.saturating_sub(NEARBY)..stored.place + NEARBY).step_by(8).any(is_label)
        {
            tally.findings.push(Flaw::KnownAddress.at(stored.place).of(stored.addend));
        }
    }
}

/// Finds copied calls of the routine that counts for gprof.
pub fn check_profiling(claims: &Claims, relocations: &[Relocation], calls: &[u64]) -> Vec<Finding> {
    let before = &claims.before;
    let is_counter =
        |slot: u64| matches!(import_at(before.elf, relocations, slot), Some(b"mcount" | b"_mcount" | b"__fentry__"));
    let tables = before.elf.sections.iter().filter(|section| section.name.starts_with(".got"));
    let slots: Vec<_> =
        tables.flat_map(|table| table.addresses().step_by(8)).filter(|&slot| is_counter(slot)).collect();
    let counts = |&&call: &&u64| {
        let step = before.step(call);
        let through = |rest| matches!(rest, Rest::Through(state) if slots.contains(&state.at));
        matches!(step.action, Action::Call | Action::CallThrough) && through(before.rest_from(State::at(call)))
    };
    calls
        .iter()
        .filter(|_| !slots.is_empty())
        .filter(counts)
        .map(|&call| Flaw::KnownAddress.at(call).of(call))
        .collect()
}

/// The name of the symbol that the loader binds the word at `place` to.
pub fn import_at<'a>(elf: &Elf<'a>, relocations: &[Relocation], place: u64) -> Option<&'a [u8]> {
    let RelocationKind::Symbolic(index) = relocation_at(relocations, place)?.kind else { return None };
    let table = &elf.sections[elf.symbol_table(abi::SHT_DYNSYM)?];
    Some(elf.symbol_name(table, &elf.symbols(table).nth(index as usize)?))
}

/// The personality routines whose name shows that they are not among the tested ones.
pub fn untested_personalities(claims: &Claims, relocations: &[Relocation]) -> Vec<gimli::Pointer> {
    let elf = claims.before.elf;
    let names_at = |address: u64| {
        let table = elf.symbol_table(abi::SHT_SYMTAB).map(|index| &elf.sections[index]);
        let symbols = table.into_iter().flat_map(|table| elf.symbols(table).map(move |symbol| (table, symbol)));
        let here = symbols.filter(|(_, symbol)| symbol.is_function() && symbol.address == address);
        here.map(|(table, symbol)| elf.symbol_name(table, &symbol)).collect::<Vec<_>>()
    };
    let is_untested = |routine: &gimli::Pointer| {
        let names = match *routine {
            gimli::Pointer::Direct(address) => names_at(address),
            gimli::Pointer::Indirect(place) => match import_at(elf, relocations, place) {
                Some(name) => vec![name],
                None => relocation_at(relocations, place)
                    .map(|stored| stored.addend)
                    .or(elf.u64_at(place))
                    .map(names_at)
                    .unwrap_or_default(),
            },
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
