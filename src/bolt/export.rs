//! Our counts on BOLT's blocks, as fdata or YAML. BOLT drops a function's whole profile for one line that does not fit.

use rayon::prelude::*;

use super::model::*;
use super::symbols::spell;
use super::view::{BoltView, ViewBlock};
use crate::address::OldAddr;
use crate::matching::code::NameIndex;
use crate::matching::{Annotated, Matching};
use crate::profile::{ByRecord, RecordId, add};
use crate::program::{BlockId, FunctionId, Program, RegionId};

/// A function or fragment that ran, with everything that leaves it.
struct HotRegion {
    region: RegionId,
    /// Arrivals at its start.
    entries: u64,
    /// `None` if only the entries are known.
    view: Option<BoltView>,
    /// For each of the view's edges.
    counts: Vec<u64>,
    departures: Vec<Departure>,
}

/// A call, or a jump to another region.
struct Departure {
    from: OldAddr,
    to: OldAddr,
    count: u64,
}

impl HotRegion {
    fn new(program: &Program, function: &Annotated, region: RegionId) -> Option<Self> {
        let (cfg, code) = (&function.cfg, &program.region(region).code);
        let is_here = |block| code.contains(&cfg.block(block).address);
        cfg.ids().find(|&block| is_here(block) && function.blocks[block] > 0)?;
        let view = BoltView::new(program, cfg, region);
        let counts = view.edges.iter().map(|edge| edge.own.map_or(0, |(from, to)| function.edge(from, to))).collect();
        let (mut departures, mut entries) = (Vec::new(), if is_here(BlockId::ENTRY) { function.entries } else { 0 });
        for call in function.calls.iter().filter(|call| is_here(call.block)) {
            departures.push(Departure {
                from: call.site,
                to: program.function(call.callee).address,
                count: call.count,
            });
        }
        for edge in function.edges.iter().filter(|edge| is_here(edge.from) != is_here(edge.to)) {
            let to = cfg.block(edge.to).address;
            match cfg.terminator(edge.from).filter(|jump| is_here(edge.from) && jump.flow.is_direct()) {
                Some(jump) => departures.push(Departure { from: jump.address, to, count: edge.count }),
                None if to == code.start => add(&mut entries, edge.count),
                None => {}
            }
        }
        Some(Self { region, entries, view: Some(view), counts, departures })
    }
}

struct HotRegions<'a> {
    program: &'a Program<'a>,
    /// By region.
    all: ByRecord<HotRegion>,
}

impl<'a> HotRegions<'a> {
    fn new(program: &'a Program<'a>, matching: &Matching) -> Self {
        let hot = matching.functions.par_iter().flat_map_iter(|function| {
            let regions = &program.function(function.cfg.function).regions;
            regions.iter().filter_map(|&region| HotRegion::new(program, function, region))
        });
        let bare = |function: FunctionId, entries| {
            let region = program.function(function).regions[0];
            HotRegion { region, entries, view: None, counts: Vec::new(), departures: Vec::new() }
        };
        let mut all: Vec<HotRegion> = hot.collect();
        all.extend(matching.pinned.iter().map(|pinned| bare(pinned.function, pinned.entries)));
        all.extend(matching.functions.iter().flat_map(|function| &function.calls).map(|call| bare(call.callee, 0)));
        all.sort_by_key(|hot| hot.region);
        all.dedup_by_key(|hot| hot.region);
        Self { program, all: all.into() }
    }

    fn start(&self, id: RecordId) -> OldAddr {
        self.program.region(self.all[id].region).code.start
    }

    /// The record that holds an address, and the offset in it.
    fn locate(&self, address: OldAddr) -> Option<(RecordId, u64)> {
        let id = self.all.binary_search_by_key(&self.program.region_at(address)?, |hot| hot.region).ok()?;
        Some((id, address - self.start(id)))
    }

    /// Where each departure arrives, and its count.
    fn arrivals(&self) -> impl Iterator<Item = ((RecordId, u64), u64)> {
        self.all.iter().flat_map(|hot| &hot.departures).filter_map(|it| Some((self.locate(it.to)?, it.count)))
    }

    /// The entries that no listed call explains.
    fn external_entries(&self) -> ByRecord<u64> {
        let mut entries: ByRecord<u64> = self.all.iter().map(|hot| hot.entries).collect();
        for ((callee, _), count) in self.arrivals().filter(|&((_, offset), _)| offset == 0) {
            entries[callee] = entries[callee].saturating_sub(count);
        }
        entries
    }

    /// Makes a record of each region, given BOLT's name for it.
    fn records<R: Send>(&self, record: impl Fn(RecordId, &HotRegion, String) -> R + Sync) -> ByRecord<R> {
        let (index, all) = (NameIndex::new(self.program), self.all.raw.par_iter().enumerate());
        let records = all.map(|(id, hot)| record(id.into(), hot, spell(self.program, &index, hot.region)));
        records.collect::<Vec<_>>().into()
    }
}

pub fn fdata(program: &Program, matching: &Matching) -> FdataProfile {
    let (regions, line) = (HotRegions::new(program, matching), FdataBranch::new);
    let mut symbols = regions.records(|id, hot, name| {
        let start = regions.start(id);
        let edges =
            hot.view.iter().flat_map(|view| view.edges.iter().map(|it| (it.site, &view.blocks[it.to as usize])));
        let edges =
            edges.zip(&hot.counts).map(|((from, to), &count)| line(from - start, id, to.address - start, count));
        let departures = hot.departures.iter().filter_map(|&Departure { from, to, count }| {
            regions.locate(to).map(|(symbol, offset)| line(from - start, symbol, offset, count))
        });
        let branches = edges.chain(departures).filter(|branch| branch.count > 0).collect();
        FdataSymbol { name, branches, ..FdataSymbol::default() }
    });
    let entries = regions.external_entries().into_iter_enumerated().filter(|&(_, count)| count > 0);
    let mut branches: Vec<_> = entries.map(|(id, count)| line(0, id, 0, count)).collect();
    // All that can mark fdata as sampled is a misprediction. BOLT keeps a line between unknown places, and ignores it.
    branches.extend(matching.is_sampled.then(|| FdataBranch { mispredicted: 1, ..line(0, symbols.next_idx(), 0, 1) }));
    symbols.push(FdataSymbol { branches, ..FdataSymbol::default() });
    FdataProfile { collection: collection(matching), symbols, ..FdataProfile::default() }
}

fn collection(matching: &Matching) -> Collection {
    if matching.is_sampled { Collection::BranchStacks } else { Collection::Counters }
}

pub fn yaml(program: &Program, matching: &Matching) -> YamlProfile {
    let regions = HotRegions::new(program, matching);
    let mut arrivals: ByRecord<_> = regions.all.iter().map(|hot| vec![(0, hot.entries)]).collect();
    for ((id, offset), count) in regions.arrivals().filter(|&((_, offset), _)| offset > 0) {
        arrivals[id].push((offset, count));
    }
    let external_entries = regions.external_entries();
    let functions = regions.records(|id, hot, name| {
        let (entries, external_entries) = (hot.entries, external_entries[id]);
        let mut function = YamlFunction { name, entries, external_entries, ..YamlFunction::default() };
        let Some(view) = &hot.view else { return function };
        (function.hash, function.block_count) = (view.hash, view.blocks.len() as u32);
        for (id, &ViewBlock { instructions, hash, .. }) in (0..).zip(view.blocks.iter()) {
            function.blocks.push(YamlBlock { id, instructions, hash, entries: 0, samples: 0 });
        }
        for &(offset, count) in &arrivals[id] {
            add(&mut function.blocks[view.block_containing(regions.start(id) + offset) as usize].entries, count);
        }
        for &Departure { from, to, count } in &hot.departures {
            let block = view.block_containing(from);
            let offset = (from - view.blocks[block as usize].address) as u32;
            let callee = regions.locate(to).filter(|&(_, offset)| offset == 0).map(|(callee, _)| callee);
            function.calls.push(YamlCall { block, offset, callee, count, ..YamlCall::default() });
        }
        for (edge, &count) in view.edges.iter().zip(&hot.counts) {
            function.edges.push(YamlEdge { from: edge.from, to: edge.to, count, mispredicted: 0 });
        }
        drop_cold_blocks(function)
    });
    YamlProfile { collection: collection(matching), xxh3: true, functions, ..YamlProfile::default() }
}

fn drop_cold_blocks(mut function: YamlFunction) -> YamlFunction {
    let mut has_run: Vec<bool> = function.blocks.iter().map(|block| block.entries > 0).collect();
    let ends = function.edges.iter().filter(|edge| edge.count > 0).flat_map(|edge| [edge.from, edge.to]);
    ends.chain(function.calls.iter().map(|call| call.block)).for_each(|block| has_run[block as usize] = true);
    function.blocks.retain(|block| has_run[block.id as usize]);
    function.edges.retain(|edge| has_run[edge.from as usize]);
    function
}
