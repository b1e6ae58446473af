//! Counts on a binary's blocks as a profile again.

use anyhow::Result;
use oxc_index::IndexVec;
use rayon::prelude::*;

use super::block_map::{self, CompilerBlock, CompilerEdge, CompilerGraph};
use super::code::NameIndex;
use super::graph::edges_of;
use super::source::unit_names;
use super::{Annotated, CallCount, Matching};
use crate::address::AddrRange;
use crate::layout::{self, NodeIndex};
use crate::names;
use crate::profile::*;
use crate::program::{BlockId, FunctionId, Program};

/// With graphs and hashes, which any build can use. The result is tidy.
pub fn export_graphs(program: &Program, matching: &Matching) -> ByRecord<FunctionProfile> {
    let movable = matching.functions.iter().map(|function| (function.cfg.function, function.entries, Some(function)));
    let pinned = matching.pinned.iter().map(|pinned| (pinned.function, pinned.entries, None));
    let mut all: ByRecord<_> = movable.chain(pinned).collect();
    all.sort_by_key(|function| function.0);
    let (build, accuracy) = (program.build(), if matching.is_sampled { Accuracy::Sampled } else { Accuracy::Exact });
    let graph = |&(id, entries, annotated): &(FunctionId, u64, Option<&Annotated>)| {
        let identity = Identity::of(program.function(id), annotated.map_or(0, |function| function.cfg.hash));
        let mut profile = FunctionProfile { identity, build, accuracy, entries, ..FunctionProfile::default() };
        let Some(Annotated { cfg, blocks, edges, calls, .. }) = annotated else { return profile };
        profile.blocks = cfg.map(|id| BlockProfile::of(cfg.block(id), blocks[id]));
        profile.edges = edges_of(cfg).map(|(from, to)| EdgeProfile { from, to, count: 0 }).collect();
        profile.edges.extend(edges);
        profile.edges.tidy();
        let call = |&CallCount { block, site, callee, count }| {
            let callee = all.binary_search_by_key(&callee, |function| function.0).ok();
            CallProfile { block, offset: (cfg.block(block).address..site).size() as u32, callee, count }
        };
        profile.calls = calls.iter().map(call).collect();
        profile
    };
    all.raw.par_iter().map(graph).collect::<Vec<_>>().into()
}

/// By the compiler's block ids, with a layout for each function.
pub fn export_propeller(program: &Program, matching: &Matching) -> Result<Vec<PropellerFunction>> {
    let (map, units, index) = (block_map::read(program.elf)?, unit_names(program.elf), NameIndex::new(program));
    let export = |function: &Annotated| {
        let own = program.function(function.cfg.function);
        let code = CompilerGraph::new(&map, &function.cfg).filter(|_| !own.name.is_empty())?;
        let symbols = program.names(own.regions[0]).iter().filter(|name| name.is_function);
        let mut profile = counts_by_id(&code, function);
        profile.names = symbols.map(|name| name.text.to_string()).collect();
        // Without debug information clang matches no module at all, so one is named only where it is needed.
        let canonical = names::canonical(&own.name);
        let mut namesakes = index.family(program, &canonical).filter(|(_, name)| name.text == own.name);
        if namesakes.any(|(region, _)| region != own.regions[0]) && !own.file.is_empty() {
            let unit = units.at(own.address).map_or(&*own.file, |(_, name)| name);
            profile.module = unit.trim_start_matches("./").to_owned();
        }
        Some(profile).filter(|profile| !profile.names.is_empty())
    };
    let mut functions: Vec<PropellerFunction> = matching.functions.par_iter().filter_map(export).collect();
    // clang refuses a function that is given twice, so of namesakes that it could not tell apart the hottest stays.
    let heat = |function: &PropellerFunction| std::cmp::Reverse(function.blocks.values().max().copied());
    functions.sort_by(|a, b| (&a.names[0], &a.module, heat(a)).cmp(&(&b.names[0], &b.module, heat(b))));
    functions.dedup_by(|a, b| (&a.names[0], &a.module) == (&b.names[0], &b.module));
    Ok(functions)
}

fn counts_by_id(code: &CompilerGraph, function: &Annotated) -> PropellerFunction {
    let node = |CompilerBlock { code, .. }: &CompilerBlock| {
        let count = function.cfg.block_containing(code.start).map_or(0, |own| function.blocks[own]);
        layout::SizedNode { size: code.size() as u32, count }
    };
    let nodes: IndexVec<NodeIndex, _> = code.blocks.iter().map(node).collect();
    let edge = |edge: &CompilerEdge| {
        let [from, to] = [edge.from, edge.to].map(NodeIndex::from_foreign);
        layout::Edge { from, to, count: edge.own.map_or(nodes[from].count, |(from, to)| function.edge(from, to)) }
    };
    let edges: Vec<layout::Edge> = code.edges.iter().map(edge).collect();

    let id = |node: NodeIndex| PropellerId { base: code.blocks[BlockId::from_foreign(node)].id, clone: 0 };
    let mut profile = PropellerFunction { hashes: code.hashes(), ..PropellerFunction::default() };
    let mut cluster = Vec::new();
    for node in layout::order_blocks(&nodes, &edges, &layout::Weights::default()) {
        let count = profile.blocks.entry(id(node)).or_default();
        cluster.extend((*count == 0 && nodes[node].count > 0).then(|| id(node)));
        add(count, nodes[node].count);
    }
    for edge in edges.iter().filter(|edge| edge.count > 0) {
        add(profile.edges.entry((id(edge.from), id(edge.to))).or_default(), edge.count);
    }
    profile.plans.insert(PropellerPlan { clusters: vec![cluster], ..PropellerPlan::default() }, 1);
    profile
}
