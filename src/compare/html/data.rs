//! What only the page shows: every function, maps of the address space, and the disassembly of hot code.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use rayon::prelude::*;
use serde::Serialize;

use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::{Decoded, Inst};
use crate::compare::build::Build;
use crate::compare::diff::{Diff, PairedFunction};
use crate::compare::execution::Execution;
use crate::compare::flow::CountedBlock;
use crate::compare::footprint::spread;
use crate::compare::report::{ChangeStatus, FunctionFigures};
use crate::compare::text::shortened;
use crate::elf::Section;

/// The most cells in a map.
const CELLS: u64 = 6000;
const SMALLEST_CELL: u64 = 16;
/// The hottest functions are disassembled until they have this many instructions, which make a few megabytes.
const LISTED_INSTRUCTIONS: f64 = 600_000.0;
/// Template arguments can make a name of megabytes.
const LONGEST_NAME: usize = 400;
const ROWS_PER_PACKET: usize = 4096;

/// JSON, compressed and in base64.
#[derive(Serialize)]
struct Packet(String);

impl Packet {
    fn new(value: &impl Serialize) -> Self {
        let json = serde_json::to_vec(value).expect("the data is plain");
        let mut encoder = GzEncoder::new(Vec::new(), Compression::new(3));
        let packed = encoder.write_all(&json).and_then(|()| encoder.finish()).expect("writing to memory succeeds");
        Self(BASE64_STANDARD.encode(packed))
    }
}

#[derive(Serialize)]
pub struct PageData {
    has_profile: bool,
    /// The bytes in a cell of the maps.
    cell: u64,
    maps: Packet,
    functions: Vec<Packet>,
    /// By row.
    listings: BTreeMap<usize, Packet>,
}

/// An executable section.
#[derive(Serialize)]
struct Strip<'a> {
    name: &'a str,
    address: u64,
    size: u64,
    /// For each cell, the instructions executed there; without a profile, the bytes that differ.
    weights: Vec<f32>,
    /// For each cell, the row that weighs most there.
    rows: Vec<Option<usize>>,
    #[serde(skip)]
    heaviest: Vec<f64>,
}

#[derive(Serialize)]
struct ListedBlock {
    address: u64,
    len: u32,
    origin: Option<u64>,
    count: u64,
    taken: u64,
    /// The function that it was inlined from.
    from: Option<String>,
    /// Each instruction's text, and for a direct transfer its target and the function there if it is another.
    lines: Vec<(String, Option<u64>, Option<String>)>,
}

impl PageData {
    /// `share` is this binary's part of the room for disassembly.
    pub fn new(diff: &Diff, rows: &[PairedFunction], share: f64) -> Self {
        let size = |build: &&Build| build.code_sections().map(|section| section.size).sum::<u64>();
        let largest = diff.builds.iter().map(size).max().unwrap_or(0);
        let cell = largest.div_ceil(CELLS).next_power_of_two().max(SMALLEST_CELL);
        let packet = |rows: &[PairedFunction]| Packet::new(&rows.iter().map(table_row).collect::<Vec<_>>());
        Self {
            has_profile: diff.executions.is_some(),
            cell,
            maps: Packet::new(&[0, 1].map(|side| map(diff, side, rows, cell))),
            functions: rows.par_chunks(ROWS_PER_PACKET).map(packet).collect(),
            listings: diff.executions.as_ref().map(|both| listings(diff, both, rows, share)).unwrap_or_default(),
        }
    }
}

fn readable(symbol: &str) -> String {
    shortened(symbol, LONGEST_NAME)
}

fn table_row(PairedFunction { function, .. }: &PairedFunction) -> impl Serialize {
    let figures = |figures: FunctionFigures| {
        let counts = figures.counts.unwrap_or_default();
        [figures.address, figures.size, counts.executed_instructions, counts.taken_branches]
    };
    let name = readable(&function.name);
    let symbol = if name == function.name { "" } else { &function.name };
    (name, symbol, &function.file, function.status, function.before.map(figures), function.after.map(figures))
}

fn map<'a>(diff: &Diff<'a>, side: usize, rows: &[PairedFunction], cell: u64) -> Vec<Strip<'a>> {
    let build = diff.builds[side];
    let strip = |section: &Section<'a>| {
        let (Section { name, address, size, .. }, cells) = (*section, section.size.div_ceil(cell) as usize);
        let (weights, rows, heaviest) = (vec![0.0; cells], vec![None; cells], vec![-1.0; cells]);
        (address, Strip { name, address: address.get(), size, weights, rows, heaviest })
    };
    let mut strips: RangeMap<_> = build.code_sections().map(strip).collect();
    let mut add = |row: usize, code: Range<OldAddr>, weight: f64| {
        let earlier = strips.up_to(code.start).len();
        let Some((start, strip)) = strips[..earlier].last_mut() else { return };
        for (number, weight) in spread(code.start - *start, code.size(), weight, cell) {
            let Some(heaviest) = strip.heaviest.get_mut(number as usize) else { break };
            strip.weights[number as usize] += weight as f32;
            if weight > *heaviest {
                (*heaviest, strip.rows[number as usize]) = (weight, Some(row));
            }
        }
    };
    for (number, row) in rows.iter().enumerate() {
        let Some(body) = row.bodies[side] else { continue };
        let execution = diff.executions.as_ref().map(|executions| executions[side].of(body));
        let differs = execution.is_none() && row.function.status != ChangeStatus::Unchanged;
        for code in build.bodies[body].live_code() {
            add(number, code.clone(), if differs { code.size() as f64 } else { 0.0 });
        }
        execution.into_iter().flatten().for_each(|block| add(number, block.code(), block.executed()));
    }
    strips.into_vec().into_iter().map(|strip| strip.1).collect()
}

fn listings(diff: &Diff, executions: &[Execution; 2], rows: &[PairedFunction], share: f64) -> BTreeMap<usize, Packet> {
    let blocks = |row: usize, side: usize| rows[row].bodies[side].map_or(&[][..], |body| executions[side].of(body));
    let both = |row: usize| blocks(row, 0).iter().chain(blocks(row, 1));
    let weigh = |row: usize| (row, both(row).map(CountedBlock::executed).sum::<f64>());
    let mut hot: Vec<_> = (0..rows.len()).map(weigh).filter(|row| row.1 > 0.0).collect();
    hot.sort_by(|first, second| second.1.total_cmp(&first.1));
    let mut listed = 0;
    hot.retain(|&(row, _)| {
        let has_room = (listed as f64) < share * LISTED_INSTRUCTIONS;
        listed += both(row).map(|block| u64::from(block.instructions)).sum::<u64>();
        has_room
    });
    let listing = |row: usize, side: usize| {
        let mut listed: Vec<_> = blocks(row, side).iter().map(|own| list(diff.builds[side], own)).collect();
        listed.sort_by_key(|block| block.address);
        listed
    };
    hot.into_par_iter().map(|(row, _)| (row, Packet::new(&[listing(row, 0), listing(row, 1)]))).collect()
}

fn list(build: &Build, block: &CountedBlock) -> ListedBlock {
    let (isa, bytes) = (build.program.isa, build.elf.bytes(block.code()).unwrap_or_default());
    let owner = build.body_at(block.address);
    let foreign_name = |address| {
        Some(build.name_at(address)).filter(|name| !name.is_empty() && build.body_at(address) != owner).map(readable)
    };
    let mut decoded = Decoded::default();
    isa.decode(bytes, block.address, &Range::default(), &mut decoded);
    let line = |inst: &Inst| {
        let target = inst.flow.is_direct().then_some(inst.target);
        let text = isa.disassemble(&bytes[(inst.address - block.address) as usize..], inst.address.get()).0;
        (text, target.map(OldAddr::get), target.and_then(foreign_name))
    };
    let is_copied = owner.is_some_and(|owner| !build.bodies[owner].parts.is_empty());
    ListedBlock {
        address: block.address.get(),
        len: block.len,
        origin: block.origin.map(OldAddr::get),
        count: (block.count.round() as u64).max(1),
        taken: (block.taken + block.taken_out).round() as u64,
        from: block.origin.filter(|_| is_copied).and_then(foreign_name),
        lines: decoded.insts.iter().map(line).collect(),
    }
}
