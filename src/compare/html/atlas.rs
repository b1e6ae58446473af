//! What only the page shows: every function, maps of the address space, and the disassembly of hot code.

use std::collections::BTreeMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use rayon::prelude::*;
use serde::Serialize;

use crate::arch::{Decoded, Inst};
use crate::compare::build::Build;
use crate::compare::flow::Stretch;
use crate::compare::footprint::spread;
use crate::compare::heat::Heat;
use crate::compare::report::{Figures, Status};
use crate::compare::{Comparison, Row};
use crate::elf::Section;
use crate::names;

/// The most cells in a map.
const CELLS: u64 = 6000;
const SMALLEST_CELL: u64 = 16;
/// The hottest functions are disassembled until they have this many instructions, which make a few megabytes.
const LISTED_INSTRUCTIONS: u64 = 600_000;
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
pub struct Atlas {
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
}

#[derive(Serialize)]
struct Block {
    address: u64,
    len: u32,
    origin: u64,
    count: u64,
    taken: u64,
    /// The function that it was inlined from.
    from: Option<String>,
    /// Each instruction's text, and for a direct transfer its target and the function there if it is another.
    lines: Vec<(String, Option<u64>, Option<String>)>,
}

impl Atlas {
    pub(in crate::compare) fn new(comparison: &Comparison, rows: &[Row]) -> Self {
        let size = |build: &&Build| code_sections(build).map(|section| section.size).sum::<u64>();
        let largest = comparison.builds.iter().map(size).max().unwrap_or(0);
        let cell = largest.div_ceil(CELLS).next_power_of_two().max(SMALLEST_CELL);
        let packet = |rows: &[Row]| Packet::new(&rows.iter().map(table_row).collect::<Vec<_>>());
        Self {
            has_profile: comparison.heats.is_some(),
            cell,
            maps: Packet::new(&[0, 1].map(|side| map(comparison, side, rows, cell))),
            functions: rows.par_chunks(ROWS_PER_PACKET).map(packet).collect(),
            listings: comparison.heats.as_ref().map_or_else(BTreeMap::new, |heats| listings(comparison, heats, rows)),
        }
    }
}

fn code_sections<'a>(build: &Build<'a>) -> impl Iterator<Item = &'a Section<'a>> {
    build.elf.sections.iter().filter(|section| section.is_code())
}

fn readable(symbol: &str) -> String {
    let name = names::demangle(symbol);
    name.char_indices().nth(LONGEST_NAME).map_or_else(|| name.to_string(), |(end, _)| format!("{}…", &name[..end]))
}

fn table_row(Row { function, .. }: &Row) -> impl Serialize {
    let figures = |figures: Figures| {
        let counts = figures.counts.unwrap_or_default();
        [figures.address, figures.size, counts.executed_instructions, counts.taken_branches]
    };
    let name = readable(&function.name);
    let symbol = if name == function.name { "" } else { &function.name };
    (name, symbol, &function.file, function.status, function.before.map(figures), function.after.map(figures))
}

fn map<'a>(comparison: &Comparison<'a>, side: usize, rows: &[Row], cell: u64) -> Vec<Strip<'a>> {
    let build = comparison.builds[side];
    let strip = |section: &Section<'a>| {
        let cells = section.size.div_ceil(cell) as usize;
        let Section { name, address, size, .. } = *section;
        (Strip { name, address, size, weights: vec![0.0; cells], rows: vec![None; cells] }, vec![-1.0; cells])
    };
    let mut strips: Vec<_> = code_sections(build).map(strip).collect();
    strips.sort_by_key(|strip| strip.0.address);
    let mut add = |row: usize, code: std::ops::Range<u64>, weight: f64| {
        let Some(at) = strips.partition_point(|strip| strip.0.address <= code.start).checked_sub(1) else { return };
        let (strip, heaviest) = &mut strips[at];
        let cells = spread(code.start - strip.address..code.end - strip.address, weight, cell);
        let count = heaviest.len();
        for (number, weight) in cells.map(|cell| (cell.0 as usize, cell.1)).take_while(|cell| cell.0 < count) {
            strip.weights[number] += weight as f32;
            if weight > heaviest[number] {
                (heaviest[number], strip.rows[number]) = (weight, Some(row));
            }
        }
    };
    for (number, row) in rows.iter().enumerate() {
        let Some(body) = row.bodies[side] else { continue };
        let heat = comparison.heats.as_ref().map(|heats| heats[side].of(body));
        let differs = heat.is_none() && row.function.status != Status::Unchanged;
        for code in build.live_code(&build.bodies[body]) {
            add(number, code.clone(), if differs { (code.end - code.start) as f64 } else { 0.0 });
        }
        heat.into_iter().flatten().for_each(|stretch| add(number, stretch.code(), stretch.executed()));
    }
    strips.into_iter().map(|strip| strip.0).collect()
}

fn listings(comparison: &Comparison, heats: &[Heat; 2], rows: &[Row]) -> BTreeMap<usize, Packet> {
    let stretches = |row: usize, side: usize| rows[row].bodies[side].map_or(&[][..], |body| heats[side].of(body));
    let both = |row: usize| stretches(row, 0).iter().chain(stretches(row, 1));
    let weigh = |row: usize| (row, both(row).map(Stretch::executed).sum::<f64>());
    let mut hot: Vec<_> = (0..rows.len()).map(weigh).filter(|row| row.1 > 0.0).collect();
    hot.sort_by(|first, second| second.1.total_cmp(&first.1));
    let mut listed = 0;
    hot.retain(|&(row, _)| {
        let has_room = listed < LISTED_INSTRUCTIONS;
        listed += both(row).map(|stretch| u64::from(stretch.instructions)).sum::<u64>();
        has_room
    });
    let listing = |row: usize, side: usize| {
        let mut blocks: Vec<_> = stretches(row, side).iter().map(|own| block(comparison.builds[side], own)).collect();
        blocks.sort_by_key(|block| block.address);
        blocks
    };
    hot.into_par_iter().map(|(row, _)| (row, Packet::new(&[listing(row, 0), listing(row, 1)]))).collect()
}

fn block(build: &Build, stretch: &Stretch) -> Block {
    let (isa, bytes) = (build.program.isa, build.elf.bytes(stretch.code()).unwrap_or_default());
    let owner = build.body_at(stretch.address);
    let foreign_name = |address: u64| {
        Some(build.name_at(address)).filter(|name| !name.is_empty() && build.body_at(address) != owner).map(readable)
    };
    let mut decoded = Decoded::default();
    isa.decode(bytes, stretch.address, &(0..0), &mut decoded);
    let line = |inst: &Inst| {
        let target = inst.flow.is_direct().then_some(inst.target);
        let text = isa.disassemble(&bytes[(inst.address - stretch.address) as usize..], inst.address).0;
        (text, target, target.and_then(foreign_name))
    };
    let is_copied = owner.is_some_and(|owner| !build.bodies[owner].parts.is_empty());
    Block {
        address: stretch.address,
        len: stretch.len,
        origin: stretch.origin,
        count: (stretch.count.round() as u64).max(1),
        taken: stretch.taken.round() as u64,
        from: is_copied.then(|| foreign_name(stretch.origin)).flatten(),
        lines: decoded.insts.iter().map(line).collect(),
    }
}
