//! Makes a copy of a binary that counts what it runs, with no help from hardware.

mod callees;
mod copy;
mod destination;
mod flow;
mod runtime;

use std::borrow::Cow;

use anyhow::Result;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

pub use destination::Destination;

use crate::arch::routine::PairTable;
use crate::elf::Output;
use crate::link::{Extras, Linker, Purpose};
use crate::profile::Identity;
use crate::profile::counters::{self, FunctionMap, IndexEntry, Kind, MapHeader};
use crate::program::{FunctionId, Pin, Program};
use runtime::Runtime;

pub struct Instrumented<'a> {
    pub output: Output<'a>,
    /// The functions that got counters.
    pub functions: Vec<FunctionId>,
    /// All others.
    pub pinned: Vec<(FunctionId, Pin)>,
    pub counters: u64,
}

/// With `is_atomic`, threads lose no counts, at several times the cost.
pub fn instrument<'a>(
    program: &'a Program<'a>,
    destination: &Destination,
    is_atomic: bool,
) -> Result<Instrumented<'a>> {
    program.ensure_rewritable()?;
    let callees = callees::Callees::find(program);
    let ids: Vec<_> = program.function_ids().collect();
    let copies = ids
        .par_iter()
        .map(|&id| program.cfg(id).and_then(|cfg| copy::with_counters(program, &cfg, &callees, is_atomic)));
    let copies: Vec<_> = copies.collect();

    let pairs = copies.iter().flatten().map(|copy| copy.expected_pairs).sum::<u64>();
    let capacity = (2 * pairs).clamp(1 << 10, 1 << 22).next_power_of_two() as u32;
    let page_size = program.isa.abi().page_size;
    let entries = u64::from(capacity + PairTable::PROBES);
    let first_counter = page_size + counters::PAIRS_OFFSET + entries * u64::from(PairTable::ENTRY_SIZE);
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
                (0, FunctionMap { identity: identity(program, id, 0), ..FunctionMap::default() }.encode())
            }
        };
        counter_count += u64::from(counters);
        let old_address = program.function(id).address;
        index.push(IndexEntry { old_address, new_address: 0, counters, record_len: record.len() as u32 });
        records.push(record);
    }

    let mut linker = Linker::new(program, assembled, Purpose::Training)?;
    for (number, id) in functions.iter().enumerate() {
        index[id.0 as usize].new_address = linker.entry_of(number);
    }
    let variables = (first_counter + 8 * counter_count).next_multiple_of(page_size);
    let pairs_address = linker.place_variables(runtime::SIZE, variables) + page_size + counters::PAIRS_OFFSET;
    let header = MapHeader { build: program.build(), pairs: entries, pairs_address };
    records.insert(0, counters::encode_map(&header, &index));
    let mut checksum = Xxh3::new();
    records.iter().for_each(|record| checksum.update(record));
    let map_len = records.iter().map(|record| record.len() as u64).sum();
    let runtime =
        Runtime { program, destination, checksum: checksum.digest(), map_len, slot_len: variables - page_size };
    let (code, paths) = runtime.assemble(capacity, is_atomic);
    let map_header = counters::record_header(Kind::Map.tag(runtime.checksum), map_len, page_size);
    let constants = [map_header].into_iter().chain(records).chain([paths]).map(Cow::Owned).collect();
    let output = linker.finish(Extras { runtime: code, constants })?;
    Ok(Instrumented { output, functions, pinned, counters: counter_count })
}

fn identity(program: &Program, id: FunctionId, hash: u64) -> Identity {
    let function = program.function(id);
    Identity { name: function.name.to_string(), file: function.file.to_string(), hash, address: function.address }
}
