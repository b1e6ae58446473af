//! Makes a copy of a binary that counts what it runs, with no help from hardware.

mod callees;
mod catalog;
mod checks;
mod copy;
mod destination;
mod dispatch;
mod flow;
mod heat;
mod runtime;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use anyhow::{Result, ensure};
use rayon::prelude::*;

pub use destination::{CounterFile, secret};

use crate::address::AddrRange;
use crate::arch::count::{Increment, Technique};
use crate::elf::Output;
use crate::link::{self, Assembled, Extras, LoaderHook, OldCalls, Placed, Segments};
use crate::profile::Identity;
use crate::profile::counters::{self, FunctionMap, RecordKind};
use crate::program::{FunctionId, Pin, Pins, Program};
use catalog::{Catalog, EncodedMap};
use runtime::RuntimePlan;

pub struct Instrumented<'a> {
    pub output: Output<'a>,
    /// The functions that got counters.
    pub functions: Vec<FunctionId>,
    /// All others.
    pub pinned: Vec<(FunctionId, Pin)>,
    pub counters: u64,
}

pub fn instrument<'a>(
    program: &'a Program<'a>,
    pins: &'a Pins,
    destination: &CounterFile,
    increment: Increment,
) -> Result<Instrumented<'a>> {
    program.ensure_rewritable()?;
    // Without the register, `--atomic` also serves a program whose libraries have a use for that.
    let home = || runtime::distance_home(program, increment == Increment::Plain);
    let (callees, home) = rayon::join(|| callees::Callees::find(program, pins), home);
    let (technique, hook) = (Technique { increment, home }, LoaderHook::with_libraries_ready(program.elf));
    let copy = |id| program.cfg(id, pins).and_then(|cfg| copy::with_counters(program, &cfg, &callees, technique));
    // Large functions lie side by side, and a thread with a long run of them would finish alone.
    let mut copies: Vec<_> =
        (0..program.functions.len()).into_par_iter().with_max_len(64).map(FunctionId::new).map(copy).collect();
    if !link::will_be_near(program, copies.iter().flatten().map(|copy| &copy.code)) {
        let stranded = copies.iter_mut().filter(|copy| copy.as_ref().is_ok_and(|copy| copy.code.must_be_near));
        stranded.for_each(|copy| *copy = Err(Pin::OutOfReach));
    }

    let mut catalog = Catalog::new(copies.iter().flatten().map(|copy| copy.expected_pairs).sum(), home);
    let mut pinned = Vec::new();
    // This reuses the memory of the list, which is large.
    let assembled = copies.into_iter().zip(program.function_ids()).filter_map(|(copy, id)| {
        let function = program.function(id);
        match copy {
            Ok(mut copy) => {
                copy.code.variables = catalog.add(function.address, copy.counters, copy.record);
                Some(copy.code)
            }
            Err(pin) => {
                let map = FunctionMap { identity: Identity::of(function, 0), ..FunctionMap::default() };
                catalog.add(function.address, 0, map.encode());
                pinned.push((id, pin));
                None
            }
        }
    });
    let assembled: Vec<_> = assembled.collect();
    let functions: Vec<_> = assembled.iter().map(|copy| copy.function).collect();

    let segments = Segments { code_align: 0, variables: Some(catalog.variables_size()) };
    ensure_fits(program, &assembled, catalog.variables_size())?;
    let placed = Placed::new(program, pins, assembled, segments)?;
    functions.iter().zip(placed.entries()).for_each(|(&id, entry)| catalog.place(id, entry));
    let routines = placed.code().end;
    let reserved = placed.reserve(runtime::SIZE);
    let (capacity, counter_count, slot_size) = (catalog.capacity, catalog.counters, catalog.slot_size() as i64);
    let EncodedMap { pieces, len: map_len, checksum } = catalog.encode(program.build(), reserved.variables());
    let plan =
        RuntimePlan { program, destination, hook, technique, checksum, map_len, slot_size, texts: Default::default() };
    let code = runtime::assemble(&plan, capacity);
    let map_header = counters::record_header(RecordKind::Map.tag(checksum), map_len, program.isa.abi().page_size);
    let constants = [plan.take_texts(), map_header].into_iter().chain(pieces).map(Cow::Owned).collect();
    let mut output = reserved.link(Extras { runtime: code, constants }, OldCalls::Needed)?.output;
    hook.into_iter().for_each(|hook| hook.divert(routines + u64::from(runtime::START_UP), &mut output));
    Ok(Instrumented { output, functions, pinned, counters: counter_count })
}

/// Counters, copies and unwind tables are reached by 32-bit distances.
fn ensure_fits(program: &Program, copies: &[Assembled], variables: u64) -> Result<()> {
    let added = copies.iter().map(|copy| u64::from(copy.hot_size())).sum::<u64>() + variables;
    let room = (1 << 31) - program.elf.image().size();
    ensure!(
        added < room,
        "the program and its counting copy would span more than 2 GiB; leave out at least {}% of its code with --skip",
        101 - 100 * room / added
    );
    Ok(())
}
