//! Makes a copy of a binary that counts what it runs, with no help from hardware.

mod callees;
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

use anyhow::Result;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

pub use destination::{CounterFile, secret};

use crate::arch::count::{Increment, PairTable, Technique};
use crate::elf::Output;
use crate::link::{Extras, LoaderHook, OldCalls, Placed, Segments};
use crate::profile::Identity;
use crate::profile::counters::{self, FunctionMap, IndexEntry, MapHeader, RecordKind, arena};
use crate::program::{FunctionId, Pin, Pins, Program};
use runtime::RuntimePlan;

const HUGE_PAGE: u64 = 2 << 20;
/// Less gains nothing from them.
const LEAST_CODE_FOR_HUGE_PAGES: u64 = 8 * HUGE_PAGE;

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
    let callees = callees::Callees::find(program, pins);
    let hook = LoaderHook::with_libraries_ready(program.elf);
    // Without the register, `--atomic` also serves a program whose libraries have a use for that.
    let technique = Technique { increment, home: runtime::distance_home(program, increment == Increment::Plain) };
    let ids: Vec<_> = program.function_ids().collect();
    let copies = ids
        .par_iter()
        .map(|&id| program.cfg(id, pins).and_then(|cfg| copy::with_counters(program, &cfg, &callees, technique)));
    let copies: Vec<_> = copies.collect();

    let pairs = copies.iter().flatten().map(|copy| copy.expected_pairs).sum::<u64>();
    let capacity = (3 * pairs).clamp(1 << 12, 1 << 22).next_power_of_two() as u32;
    let page_size = program.isa.abi().page_size;
    let entries = u64::from(capacity + PairTable::PROBES);
    let default_slot = u64::from(runtime::default_slot(technique.home));
    let first_counter = default_slot + counters::PAIRS_OFFSET + entries * u64::from(PairTable::ENTRY_SIZE);
    let (mut functions, mut pinned, mut assembled, mut counter_count) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let (mut index, mut records) = (Vec::new(), Vec::new());
    for (id, copy) in ids.into_iter().zip(copies) {
        let (counters, record) = match copy {
            Ok(mut copy) => {
                copy.code.variables = first_counter + 8 * counter_count;
                functions.push(id);
                assembled.push(copy.code);
                (copy.counters, copy.record)
            }
            Err(pin) => {
                pinned.push((id, pin));
                (0, FunctionMap { identity: Identity::of(program.function(id), 0), ..FunctionMap::default() }.encode())
            }
        };
        counter_count += u64::from(counters);
        let old_address = program.function(id).address;
        index.push(IndexEntry { old_address, new_address: None, counters, record_len: record.len() as u32 });
        records.push(record);
    }

    let variables = (first_counter + 8 * counter_count).next_multiple_of(arena::HEADER_SIZE as u64);
    let code_size: u64 = assembled.iter().map(|copy| u64::from(copy.hot_size())).sum();
    let has_huge_pages = program.isa.huge_page_advice().is_some() && code_size >= LEAST_CODE_FOR_HUGE_PAGES;
    let segments = Segments { code_align: if has_huge_pages { HUGE_PAGE } else { 0 }, variables: Some(variables) };
    let placed = Placed::new(program, pins, assembled, segments)?;
    functions.iter().zip(placed.entries()).for_each(|(id, entry)| index[id.index()].new_address = Some(entry));
    let (routines, huge_pages) = (placed.code().end, has_huge_pages.then(|| placed.code()));
    let reserved = placed.reserve(runtime::SIZE);
    let pairs_address = reserved.variables() + default_slot + counters::PAIRS_OFFSET;
    let header = MapHeader { build: program.build(), pairs: entries, pairs_address };
    records.insert(0, counters::encode_map(&header, &index));
    let mut checksum = Xxh3::new();
    records.iter().for_each(|record| checksum.update(record));
    let map_len = records.iter().map(|record| record.len() as u64).sum();
    let (checksum, slot_size) = (checksum.digest(), (variables - default_slot) as i64);
    let plan = RuntimePlan {
        program,
        destination,
        hook,
        huge_pages,
        technique,
        checksum,
        map_len,
        slot_size,
        texts: Default::default(),
    };
    let code = runtime::assemble(&plan, capacity);
    let map_header = counters::record_header(RecordKind::Map.tag(checksum), map_len, page_size);
    let constants = [plan.take_texts(), map_header].into_iter().chain(records).map(Cow::Owned).collect();
    let mut output = reserved.link(Extras { runtime: code, constants }, OldCalls::Needed)?.output;
    hook.into_iter().for_each(|hook| hook.divert(routines + u64::from(runtime::START_UP), &mut output));
    Ok(Instrumented { output, functions, pinned, counters: counter_count })
}
