//! Our counts on BOLT's blocks, as fdata or YAML. BOLT drops a function's whole profile for one line that does not fit.

use rayon::prelude::*;

use super::symbols::spell;
use super::view::View;
use crate::matching::target::Target;
use crate::matching::{Annotated, Matching};
use crate::profile::*;
use crate::program::{FunctionId, RegionId};

/// A region that ran, with everything that leaves it.
struct Part {
    region: RegionId,
    /// Arrivals at its start.
    entries: u64,
    view: Option<View>,
    /// For each of the view's edges.
    counts: Vec<u64>,
    /// Calls and jumps to other regions.
    transfers: Vec<Span>,
}

struct Parts<'a> {
    target: Target<'a>,
    /// By region.
    parts: Vec<Part>,
}

impl<'a> Parts<'a> {
    fn new(target: Target<'a>, matching: &Matching) -> Self {
        let program = target.program;
        let regions = |function: &Annotated| {
            program
                .function(function.cfg.function)
                .regions
                .iter()
                .map(|&region| part(&target, function, region))
                .collect::<Vec<_>>()
        };
        let mut parts: Vec<Part> = matching.functions.par_iter().flat_map_iter(regions).flatten().collect();
        let bare = |function: FunctionId, entries| Part {
            region: program.function(function).regions[0],
            entries,
            view: None,
            counts: Vec::new(),
            transfers: Vec::new(),
        };
        parts.extend(matching.pinned.iter().map(|pinned| bare(pinned.function, pinned.entries)));
        parts.extend(matching.functions.iter().flat_map(|function| &function.calls).map(|call| bare(call.callee, 0)));
        parts.sort_by_key(|part| part.region);
        parts.dedup_by_key(|part| part.region);
        target.index();
        Parts { target, parts }
    }

    fn start(&self, part: &Part) -> u64 {
        self.target.program.region(part.region).code.start
    }

    /// A part's index, and the offset in it.
    fn locate(&self, address: u64) -> Option<(u32, u64)> {
        let index =
            self.parts.binary_search_by_key(&self.target.program.region_at(address)?, |part| part.region).ok()?;
        Some((index as u32, address - self.start(&self.parts[index])))
    }

    /// Each part's entries that no listed call explains.
    fn external_entries(&self) -> Vec<u64> {
        let mut entries: Vec<u64> = self.parts.iter().map(|part| part.entries).collect();
        for transfer in self.parts.iter().flat_map(|part| &part.transfers) {
            if let Some((callee, 0)) = self.locate(transfer.to) {
                entries[callee as usize] = entries[callee as usize].saturating_sub(transfer.count);
            }
        }
        entries
    }
}

fn part(target: &Target, function: &Annotated, region: RegionId) -> Option<Part> {
    let (program, cfg) = (target.program, &function.cfg);
    let code = &program.region(region).code;
    let is_here = |block| code.contains(&cfg.block(block).address);
    cfg.ids().find(|&block| is_here(block) && function.blocks[block as usize] > 0)?;
    let view = View::new(target, cfg, region);
    let counts = view.edges.iter().map(|edge| edge.own.map_or(0, |(from, to)| function.edge(from, to))).collect();
    let calls = function.calls.iter().filter(|call| is_here(call.block));
    let mut transfers: Vec<Span> = calls
        .map(|call| Span { from: call.site, to: program.function(call.callee).address, count: call.count })
        .collect();
    let mut entries = if is_here(0) { function.entries } else { 0 };
    for edge in function.edges.iter().filter(|edge| is_here(edge.from) != is_here(edge.to)) {
        let to = cfg.block(edge.to).address;
        match cfg.terminator(edge.from).filter(|jump| is_here(edge.from) && jump.flow.is_direct()) {
            Some(jump) => transfers.push(Span { from: jump.address, to, count: edge.count }),
            None if to == code.start => add(&mut entries, edge.count),
            None => {}
        }
    }
    Some(Part { region, entries, view: Some(view), counts, transfers })
}

pub fn fdata(target: Target, matching: &Matching) -> FdataProfile {
    let all = Parts::new(target, matching);
    let line = |from, (symbol, to), count| FdataBranch { from, symbol, to, count, mispredicted: 0 };
    let symbol = |(index, part): (usize, &Part)| {
        let start = all.start(part);
        let edges = part
            .view
            .iter()
            .flat_map(|view| view.edges.iter().map(|edge| (edge.site, view.blocks[edge.to as usize].address)));
        let edges =
            edges.zip(&part.counts).map(|((from, to), &count)| line(from - start, (index as u32, to - start), count));
        let transfers =
            part.transfers.iter().filter_map(|span| Some(line(span.from - start, all.locate(span.to)?, span.count)));
        let branches = edges.chain(transfers).filter(|branch| branch.count > 0).collect();
        FdataSymbol { name: spell(&all.target, part.region), branches, ..FdataSymbol::default() }
    };
    let mut symbols: Vec<FdataSymbol> = all.parts.par_iter().enumerate().map(symbol).collect();
    let entries = (0..).zip(all.external_entries()).filter(|&(_, count)| count > 0);
    symbols.push(FdataSymbol {
        branches: entries.map(|(index, count)| line(0, (index, 0), count)).collect(),
        ..FdataSymbol::default()
    });
    FdataProfile { symbols, ..FdataProfile::default() }
}

pub fn yaml(target: Target, matching: &Matching) -> YamlProfile {
    let all = Parts::new(target, matching);
    let mut arrivals = vec![Vec::new(); all.parts.len()];
    for transfer in all.parts.iter().flat_map(|part| &part.transfers) {
        if let Some((index, 1..)) = all.locate(transfer.to) {
            arrivals[index as usize].push((transfer.to, transfer.count));
        }
    }
    let external_entries = all.external_entries();
    let function = |(index, part): (usize, &Part)| {
        let (arrivals, external_entries) = (&arrivals[index], external_entries[index]);
        let mut function = YamlFunction {
            name: spell(&all.target, part.region),
            entries: part.entries,
            external_entries,
            ..YamlFunction::default()
        };
        let Some(view) = &part.view else { return function };
        (function.hash, function.block_count) = (view.hash, view.blocks.len() as u32);
        let block = |(id, block): (u32, &super::view::ViewBlock)| YamlBlock {
            id,
            instructions: block.instructions,
            hash: block.hash,
            ..YamlBlock::default()
        };
        function.blocks = (0..).zip(&view.blocks).map(block).collect();
        for &(address, count) in arrivals.iter().chain([&(all.start(part), part.entries)]) {
            add(&mut function.blocks[view.block_containing(address) as usize].entries, count);
        }
        for transfer in &part.transfers {
            let block = view.block_containing(transfer.from);
            let offset = (transfer.from - view.blocks[block as usize].address) as u32;
            let callee = all
                .locate(transfer.to)
                .filter(|&(_, offset)| offset == 0)
                .map_or(UNKNOWN_FUNCTION, |(callee, _)| callee);
            function.calls.push(YamlCall { block, offset, callee, count: transfer.count, ..YamlCall::default() });
        }
        function.edges = view
            .edges
            .iter()
            .zip(&part.counts)
            .map(|(edge, &count)| YamlEdge { from: edge.from, to: edge.to, count, mispredicted: 0 })
            .collect();
        let mut has_run: Vec<bool> = function.blocks.iter().map(|block| block.entries > 0).collect();
        let ends = function.edges.iter().filter(|edge| edge.count > 0).flat_map(|edge| [edge.from, edge.to]);
        ends.chain(function.calls.iter().map(|call| call.block)).for_each(|block| has_run[block as usize] = true);
        function.blocks.retain(|block| has_run[block.id as usize]);
        function.edges.retain(|edge| has_run[edge.from as usize]);
        function
    };
    let functions: Vec<YamlFunction> = all.parts.par_iter().enumerate().map(function).collect();
    YamlProfile { xxh3: true, functions, ..YamlProfile::default() }
}
