//! Copies the fast paths of callees into their hottest call sites.
//!
//! After layout, calls and returns are most of the taken transfers. Many callees return early without ever touching
//! the stack: accessors, and functions that a compiler has shrink-wrapped. Such a path runs just as well with no return
//! address below it. Where it leaves for the rest of the callee, the copy calls that block, which puts the return
//! address where the callee expects it:
//!
//! ```text
//!     call f              test %rdi,%rdi          slow: call f+5
//!                         jnz slow                      jmp done
//!                   done:
//! ```
//!
//! Where it leaves for another function, the path of that can follow.
//!
//! No call is ever made from an inlined frame, so every backtrace through a call is as it was. Several late
//! calls are [shared](super::share) afterwards.

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::context::Context;
use super::graph::{End, Graph, Node, NodeId, To, Way, scale};
use crate::address::OldAddr;
use crate::arch::{Inst, Selectable};
use crate::map::Origin;
use crate::matching::Annotated;
use crate::program::{BlockId, Callee, Exit, FunctionId};

const MAX_BYTES: u32 = 300;
/// A path that runs more instructions than this for a call hides what the call costs.
const MAX_INSTRUCTIONS: f64 = 60.0;
/// A block is on the fast path if one in so many calls reaches it.
const RAREST: u64 = 32;
/// What the ways out of a path save, in taken transfers: a return and its call; a tail call; and a late call, which
/// needs a branch to it and a jump back.
const GAIN_OF_RETURN: f64 = 2.0;
const GAIN_OF_TAIL_CALL: f64 = 1.0;
const GAIN_OF_LATE_CALL: f64 = -1.5;
const LEAST_GAIN: f64 = 0.5;
/// What it costs a late call to select its target first.
const GAIN_OF_SELECTION: f64 = -0.5;
/// The size of a late call and its jump back, and that of a selection.
const LATE_CALL_BYTES: u32 = 7;
const SELECTION_BYTES: u32 = 14;

/// In a fast path, the node that stands for what follows the call.
const BEHIND_CALL: To = To::Node(NodeId::new(0));

pub struct FastPath<'a> {
    function: FunctionId,
    /// [`BEHIND_CALL`], the path's blocks from the entry on, and its late calls.
    nodes: IndexVec<NodeId, Node<'a>>,
    entries: u64,
    /// The taken transfers that inlining saves on an average call.
    gain: f64,
    bytes: u32,
    pub blocks: Vec<BlockId>,
    /// The blocks that late calls go to.
    pub called_blocks: Vec<BlockId>,
}

pub struct FastPaths<'a> {
    by_address: FxHashMap<OldAddr, FastPath<'a>>,
}

impl<'a> FastPaths<'a> {
    pub fn find(context: &Context, functions: &'a [Annotated]) -> Self {
        let paths =
            functions.par_iter().filter_map(|function| Some((function.cfg.entry(), FastPath::of(context, function)?)));
        Self { by_address: paths.collect() }
    }

    fn for_call(&self, context: &Context, target: OldAddr, call: &Inst, count: u64) -> Option<&FastPath<'a>> {
        let behind = || context.program.elf.bytes_from(call.end()).unwrap_or_default();
        self.get(target).filter(|path| path.pays(context, count) && !context.shortcuts.reads_return_address(behind()))
    }

    /// Whether `count` runs of a call would be inlined with no call left.
    pub fn replaces_call(&self, context: &Context, target: OldAddr, call: &Inst, count: u64) -> bool {
        self.for_call(context, target, call, count).is_some_and(|path| path.calls() == 0)
    }

    pub fn get(&self, address: OldAddr) -> Option<&FastPath<'a>> {
        self.by_address.get(&address)
    }
}

/// The frameless blocks on the usual ways from the entry out of the function, the entry first.
fn choose_blocks(context: &Context, function: &Annotated) -> Vec<BlockId> {
    let cfg = &function.cfg;
    let is_eligible = |id: BlockId| {
        let block = cfg.block(id);
        function.blocks[id] > function.entries / RAREST
            && !(block.runs_off() || matches!(block.exit, Exit::Stop | Exit::Table(_)))
            && !cfg.has_call(id)
            && (block.exit != Exit::Indirect || context.selectable > Selectable::Nothing)
            && context.shortcuts.is_frameless(context.program.bytes(block.code()))
    };
    let (mut chosen, mut pending, mut bytes) = (Vec::new(), vec![BlockId::ENTRY], 0);
    while let Some(hottest) = (0..pending.len()).max_by_key(|&at| function.blocks[pending[at]]) {
        let id = pending.swap_remove(hottest);
        if !chosen.contains(&id) && bytes + cfg.block(id).len <= MAX_BYTES && is_eligible(id) {
            chosen.push(id);
            bytes += cfg.block(id).len;
            pending.extend(cfg.successors(id));
        }
    }
    // A block from which every way ends in a late call is better left to that call.
    let leaves = |&id: &BlockId| cfg.block(id).exit != Exit::Fall && cfg.block(id).taken().is_none();
    let mut useful: Vec<_> = chosen.iter().copied().filter(leaves).collect();
    while let Some(&id) =
        chosen.iter().find(|&id| !useful.contains(id) && cfg.successors(*id).any(|to| useful.contains(&to)))
    {
        useful.push(id);
    }
    chosen.retain(|id| useful.contains(id));
    chosen
}

impl<'a> FastPath<'a> {
    pub fn of(context: &Context, function: &'a Annotated) -> Option<Self> {
        let (program, id) = (context.program, function.cfg.function);
        let is_candidate = context.settings.inlines
            && context.is_frequent(function.entries as f64, context.settings.price_of_byte)
            && function.cfg.handlers.is_none()
            && context.pins[id].is_none()
            && program.starts_like_function(program.function(id).regions[0]);
        is_candidate.then(|| Self::new(context, function, &choose_blocks(context, function)))?
    }

    fn new(context: &Context, function: &'a Annotated, blocks: &[BlockId]) -> Option<Self> {
        let (program, cfg, entries) = (context.program, &function.cfg, function.entries);
        let nodes = index_vec![Node::empty(Origin::at(cfg.entry()), 0, End::jump(BEHIND_CALL)); 1 + blocks.len()];
        let mut path = Self {
            function: cfg.function,
            nodes,
            entries,
            gain: 0.0,
            bytes: 0,
            blocks: blocks.into(),
            called_blocks: Vec::new(),
        };
        for (&id, node) in blocks.iter().zip((1..).map(NodeId::new)) {
            let (block, count, (sites, code)) = (cfg.block(id), function.blocks[id], cfg.body(id));
            let mut way = |to, count| Way { to: path.onward(function, blocks, id, to, count), count };
            let end = match (block.exit, cfg.terminator(id)) {
                (Exit::Branch { to, condition }, Some(original)) => {
                    let next = block.next.map_or(0, |next| function.edge(id, next)).min(count);
                    End::Branch { original, condition, ways: [way(to, count - next), way(block.next, next)] }
                }
                (Exit::Jump { to }, _) => End::jump(way(to, count).to),
                (Exit::Indirect, Some(transfer)) => {
                    path.earn(GAIN_OF_TAIL_CALL, count);
                    End::CallIndirect { transfer, then: BEHIND_CALL }
                }
                (Exit::Return, _) => {
                    path.earn(GAIN_OF_RETURN, count);
                    End::jump(BEHIND_CALL)
                }
                _ => End::jump(way(block.next, count).to),
            };
            path.bytes += block.len;
            let code = code.start + program.isa.landing_marker(program.bytes(code.clone()))..code.end;
            path.nodes[node] = Node { code, sites, call: None, count, end };
        }
        let late_calls = &path.nodes.as_raw_slice()[1 + blocks.len()..];
        let needed = if path.calls() == late_calls.len() { Selectable::Code } else { Selectable::Pointers };
        let can_share = path.calls() <= 1 || context.selectable >= needed;
        if path.calls() > 1 {
            path.earn(GAIN_OF_SELECTION, late_calls.iter().fold(0, |sum, late| late.count.saturating_add(sum)));
            path.bytes += SELECTION_BYTES * path.calls() as u32;
        }
        let executed = blocks.iter().map(|&id| function.blocks[id] as f64 * f64::from(cfg.block(id).instructions));
        (can_share && path.gain > LEAST_GAIN && executed.sum::<f64>() <= MAX_INSTRUCTIONS * entries as f64)
            .then_some(path)
    }

    /// How many ways out need a call.
    fn calls(&self) -> usize {
        self.nodes.iter().filter(|node| matches!(node.end, End::Call { .. } | End::CallIndirect { .. })).count()
    }

    fn earn(&mut self, gain: f64, count: u64) {
        self.gain += gain * count.min(self.entries) as f64 / self.entries as f64;
    }

    /// The node for `count` runs that go from one block to another, or out of the function.
    fn onward(
        &mut self,
        function: &Annotated,
        blocks: &[BlockId],
        from: BlockId,
        to: Option<BlockId>,
        count: u64,
    ) -> To {
        if let Some(index) = blocks.iter().position(|&block| Some(block) == to) {
            return To::Node(NodeId::new(1 + index));
        }
        self.earn(if to.is_some() { GAIN_OF_LATE_CALL } else { GAIN_OF_TAIL_CALL }, count);
        self.called_blocks.extend(to);
        let leaving = || function.cfg.terminator(from).map(|jump| jump.target).unwrap_or_default();
        let target = to.map_or_else(leaving, |to| function.cfg.block(to).address);
        let known = self.nodes.position(|node| matches!(node.end, End::Call { target: own, .. } if own == target));
        let late = known.unwrap_or_else(|| {
            self.bytes += LATE_CALL_BYTES;
            self.nodes.push(Node::empty(Origin::at(target), 0, End::Call { target, original: None, then: BEHIND_CALL }))
        });
        self.nodes[late].count = self.nodes[late].count.saturating_add(count);
        To::Node(late)
    }

    fn pays(&self, context: &Context, count: u64) -> bool {
        let added = self.bytes.saturating_sub(context.program.isa.abi().jump_size.into());
        context.is_frequent(self.gain * count as f64, context.settings.price_of_byte * f64::from(added))
    }

    /// Adds a copy for `count` runs of the call at `call`, and returns its first node.
    fn add_to(&self, graph: &mut Graph<'a>, call: OldAddr, count: u64, then: To) -> NodeId {
        let first = graph.nodes.next_idx();
        for node in self.nodes.iter().skip(1) {
            let mut copy = Node { call: Some(call), count: scale(node.count, count, self.entries), ..node.clone() };
            copy.end.redirect(|to| match to {
                To::Node(own) if to != BEHIND_CALL => To::Node(first + (own.index() - 1)),
                _ => then,
            });
            if let End::Branch { ways, .. } = &mut copy.end {
                ways.iter_mut().for_each(|way| way.count = scale(way.count, count, self.entries));
            }
            graph.add(copy);
        }
        graph.inlined.push((call, self.function, count));
        first
    }
}

pub fn run<'a>(context: &Context, paths: &FastPaths<'a>, graph: &mut Graph<'a>) {
    // Splitting a node adds its rest at the end, where the loop finds it.
    for id in (0..).map(NodeId::new) {
        let Some(node) = graph.nodes.get(id) else { break };
        let count = node.count;
        if node.call.is_some() || !context.is_frequent(count as f64 * GAIN_OF_RETURN, 0.0) {
            continue;
        }
        let path_for = |target: OldAddr, call: &Inst| paths.for_call(context, target, call, count);
        let calls = node.sites.iter().enumerate().filter(|(_, site)| site.flow.is_call());
        let mut inlinable = calls.filter_map(|(index, site)| match context.program.callee(site) {
            Callee::Known(target) => Some((index, site.address, path_for(target, site)?)),
            _ => None,
        });
        let (path, call, then) = match (inlinable.next(), node.end) {
            (Some((index, call, path)), _) => (path, call, To::Node(graph.split(id, index))),
            (None, End::Call { target, original: Some(site), then }) if let Some(path) = path_for(target, site) => {
                (path, site.address, then)
            }
            _ => continue,
        };
        let first = path.add_to(graph, call, count, then);
        graph.nodes[id].end = End::jump(To::Node(first));
    }
    follow_tail_calls(context, paths, graph);
}

/// Inlines the functions that inlined paths jump to, each once for a call.
fn follow_tail_calls<'a>(context: &Context, paths: &FastPaths<'a>, graph: &mut Graph<'a>) {
    let mut known: FxHashSet<_> = graph.inlined.iter().map(|&(call, callee, _)| (call, callee)).collect();
    for id in (graph.first_added.index()..).map(NodeId::new) {
        let Some(&Node { call, count, end, .. }) = graph.nodes.get(id) else { break };
        if let (Some(call), End::Call { target, then, .. }) = (call, end)
            && let Some(path) = paths.get(target).filter(|path| path.pays(context, count))
            && (path.calls() == 0 || context.selectable == Selectable::Pointers)
            && known.insert((call, path.function))
        {
            graph.nodes[id].end = End::jump(To::Node(path.add_to(graph, call, count, then)));
        }
    }
}
