//! Tests a switch for its usual cases before it reads its table.
//!
//! A branch on the index is predicted better than a jump through the table, is settled before the table has been read,
//! and need not be taken at all.

use super::context::Context;
use super::graph::{End, Graph, Node, NodeId, To, Way};
use crate::address::OldAddr;
use crate::arch::{Inst, TableKind};
use crate::map::Origin;
use crate::matching::Annotated;
use crate::program::{BlockId, Exit, JumpTable};

const MAX_CASES: usize = 3;
/// The bytes that a case adds, with an absolute table and with a relative one.
const ABSOLUTE_BYTES: f64 = 10.0;
const RELATIVE_BYTES: f64 = 36.0;

pub fn run<'a>(context: &Context, function: &'a Annotated, graph: &mut Graph<'a>) {
    let (program, cfg) = (context.program, &function.cfg);
    let Some(tests) = program.isa.case_tests().filter(|_| !cfg.tables.is_empty()) else { return };
    for block in cfg.ids() {
        let (Exit::Table(table), Some(jump)) = (cfg.block(block).exit, cfg.terminator(block)) else { continue };
        let table = &cfg.tables[table];
        let cases = usual_cases(context, graph, block, table);
        if !cases.is_empty()
            && table.base.is_none()
            && program.elf.is_read_only(table.address)
            && table.targets.iter().all(|&target| cfg.block(target).live_flags.is_empty())
            && let Some(len) = tests.lookup_len(program.bytes(cfg.block(block).code()), table.kind, table.address)
        {
            let relative = (table.kind == TableKind::Relative).then_some(table.address);
            add_tests(graph, block, (jump, len), relative, &cases);
        }
    }
}

/// The index and the way of each case that is worth a test, most frequent first. Counts are by target, so one with several
/// indices is passed over.
fn usual_cases(context: &Context, graph: &Graph, block: BlockId, table: &JumpTable) -> Vec<(u16, Way)> {
    let (settings, mut left) = (context.settings, graph.nodes[NodeId::from(block)].count);
    let bytes = if table.kind == TableKind::Relative { RELATIVE_BYTES } else { ABSOLUTE_BYTES };
    let ways = graph.indirect.starting_at(block).iter().map(|edge| edge.1);
    let mut ways: Vec<_> =
        ways.filter(|way| context.is_frequent(way.count as f64, settings.price_of_byte * bytes)).collect();
    ways.sort_by_key(|way| std::cmp::Reverse(way.count));
    let usual = ways.into_iter().take(MAX_CASES).map_while(|way| {
        let leads_there = |key: &usize| table.entries[*key].is_some_and(|to| way.to == To::Node(to.into()));
        let mut keys = (0..table.entries.len()).filter(leads_there);
        let key = keys.next().filter(|_| keys.next().is_none())?.try_into().ok()?;
        let is_usual = way.count <= left && way.count as f64 >= left as f64 * settings.case_share;
        left = left.saturating_sub(way.count);
        is_usual.then_some((key, way))
    });
    usual.collect()
}

fn add_tests<'a>(
    graph: &mut Graph<'a>,
    block: BlockId,
    (jump, len): (&'a Inst, u8),
    table: Option<OldAddr>,
    cases: &[(u16, Way)],
) {
    let (mut id, lookup) = (NodeId::from(block), jump.end().saturating_sub(len.into()));
    for &(key, mut hit) in cases {
        let node = &mut graph.nodes[id];
        let (before, last) = node.sites.split_at(node.sites.len() - 1);
        let rest = Node { code: lookup..jump.end(), sites: last, count: node.count - hit.count, ..node.clone() };
        (node.code.end, node.sites) = (lookup, before);
        let (count, rest) = (rest.count, graph.add(rest));
        let (miss, mut table) = (Way { to: To::Node(rest), count }, table);
        graph.forget_indirect(block, hit.to);
        // The test of the table lies on the way to the case. If that is the rarer way, a test of the index alone leads there.
        if table.is_some() && hit.count < miss.count {
            let end = End::Case { jump, key, table: table.take(), ways: [hit, Way { count: 0, ..miss }] };
            hit.to = To::Node(graph.add(Node::empty(Origin::at(lookup), hit.count, end)));
        }
        graph.nodes[id].end = End::Case { jump, key, table, ways: [hit, miss] };
        id = rest;
    }
}
