//! Lets a binary's own calls of `dladdr` and `backtrace_symbols` name the frames in new code.
//!
//! Those functions know only the dynamic symbols, which stay as they are. So each instruction that would enter one
//! goes to a wrapper instead, which turns new addresses into old ones.

use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::placement::{PlacedCode, PlacedPart, Placement, Resolver, is_within_reach};
use super::redirect;
use crate::address::{NewAddr, OldAddr};
use crate::arch::{Code, Inst, Scanned, Wrapper};
use crate::elf::Output;
use crate::map::SpanKind;
use crate::program::{Import, Pins, Program};

const ALIGN: u64 = 16;

/// A wrapper that has its place, and waits for that of its table.
pub struct PlannedWrapper {
    address: NewAddr,
    wrapper: Wrapper,
    /// The instructions that are to enter it.
    transfers: Vec<Inst>,
}

fn assemble(program: &Program, address: NewAddr, wrapper: Wrapper) -> PlacedCode {
    let mut code = Code::default();
    program.isa.wrapper(&mut code, wrapper);
    PlacedCode { address, code }
}

/// The wrappers that the program needs behind its new code, and their end.
pub fn plan(placement: &Placement, pins: &Pins) -> (Vec<PlannedWrapper>, NewAddr) {
    let (program, mut end) = (placement.program, placement.code.end);
    let mut transfers = if placement.functions.is_empty() { Vec::new() } else { program.transfers_to_namers(pins) };
    transfers.sort_by_key(|(import, _)| import.slot);
    let place = |group: &[(Import, Inst)]| {
        let (import, address) = (group[0].0, (end + 1).align_up(ALIGN));
        let wrapper = Wrapper { takes_list: import.names_list(), table: address, slot: Some(import.slot) };
        end = assemble(program, address, wrapper).addresses().end;
        PlannedWrapper { address, wrapper, transfers: group.iter().map(|transfer| transfer.1).collect() }
    };
    (transfers.chunk_by(|one, other| one.0.slot == other.0.slot).map(place).collect(), end)
}

/// Adds the table and diverts the old instructions. Returns the wrappers' code.
pub fn add(
    planned: Vec<PlannedWrapper>,
    placement: &Placement,
    resolver: &Resolver,
    output: &mut Output,
) -> Result<Vec<PlacedCode>> {
    if planned.is_empty() {
        return Ok(Vec::new());
    }
    let (program, table) = (placement.program, output.next_address(8));
    let mut pairs = old_addresses(placement);
    pairs.push((table, None));
    pairs.dedup_by(|next, kept| {
        let is_same = (next.1, kept.1) == (None, None);
        kept.0 = if is_same { next.0 } else { kept.0 };
        is_same
    });
    let addresses = pairs.into_iter().flat_map(|(limit, old)| [limit, old.map_or(table, OldAddr::in_output)]);
    let bytes = addresses.flat_map(|address| (address.distance_from(table) as u32).to_le_bytes());
    output.add_data(".rodata.relayout.names", 8, vec![bytes.collect()]);
    for &PlannedWrapper { address, ref transfers, .. } in &planned {
        for transfer in transfers.iter().filter(|old| is_within_reach(program, old.address, address)) {
            let mut code = Code::default();
            if program.isa.divert(&mut code, transfer, program.bytes(transfer.code()), address) {
                output.patch([redirect::patch(program, resolver, transfer.address, code)?]);
            }
        }
    }
    Ok(planned.iter().map(|planned| assemble(program, planned.address, Wrapper { table, ..planned.wrapper })).collect())
}

/// The pairs of the table, as addresses. A return address gets its original, and any other address in an exported
/// function a place nearby.
fn old_addresses(placement: &Placement) -> Vec<(NewAddr, Option<OldAddr>)> {
    let program = placement.program;
    let exported: FxHashSet<_> = program.exported_functions().collect();
    let pairs_of = |placed: PlacedPart| {
        let (entry, last) = (program.function(placed.function.function).address, placed.code.end - 1);
        let mut pairs = vec![(placed.code.start - 1, None)];
        if exported.contains(&entry) {
            let returns = return_addresses(program, &placed).filter(|pair| pair.0 <= last);
            pairs.extend(returns.chain([(last, entry + 1)]).map(|(new, old)| (new, Some(old))));
        }
        pairs
    };
    let mut pairs: Vec<_> = placement.parts().into_par_iter().flat_map_iter(pairs_of).collect();
    pairs.dedup_by_key(|pair| pair.0);
    pairs
}

/// Where each call in a part ends, and where its original does.
fn return_addresses(program: &Program, placed: &PlacedPart) -> impl Iterator<Item = (NewAddr, OldAddr)> {
    let mut scanned = Scanned::default();
    // Scanned as if it lay at 0, so that addresses are offsets.
    program.isa.scan(&placed.part.code.bytes, OldAddr::ZERO, &Default::default(), &mut scanned);
    scanned.insts.into_iter().filter(|inst| inst.flow.is_call()).filter_map(|call| {
        let (offset, end) = (call.address.get() as u32, call.end().get());
        let span = placed.part.spans.floor(offset)?;
        let old = match (span.kind, span.old.call) {
            (SpanKind::Added, None) => return None,
            (SpanKind::Copy, None) => span.old.at + (end - u64::from(span.offset)),
            _ => program.inst_at(span.old.outer())?.end(),
        };
        Some((placed.code.start + end, old))
    })
}
