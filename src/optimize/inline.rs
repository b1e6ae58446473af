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
//! No call is ever made from an inlined frame, so every backtrace through a call is as it was. Several late
//! calls are [shared](super::share) afterwards.

use std::ops::Range;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::Context;
use super::graph::{End, Graph, Node, NodeId, To, Way, scale};
use crate::arch::{Flow, Inst, Shortcuts};
use crate::dwarf::InlineRules;
use crate::matching::Annotated;
use crate::program::{BlockId, Callee, Exit, FunctionId, OUTSIDE, Program};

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

#[derive(Clone, Copy)]
enum Onward {
    Step(u32),
    /// The rest of the callee, or a function that it jumps to.
    Call(u64),
}

enum StepEnd {
    Return,
    Jump(Onward),
    Branch(Inst, [(Onward, u64); 2]),
    Indirect(Inst),
}

/// A block of a fast path.
struct Step {
    code: Range<u64>,
    sites: Vec<Inst>,
    count: u64,
    end: StepEnd,
}

pub struct FastPath {
    function: FunctionId,
    steps: Vec<Step>,
    entries: u64,
    /// The taken transfers that inlining saves on an average call.
    gain: f64,
    bytes: u32,
    /// The target and the count of each way out that needs a call, an indirect jump aside.
    late_calls: Vec<(u64, u64)>,
    /// The blocks that late calls go to.
    pub called_blocks: Vec<BlockId>,
}

/// By the callee's address, with the rules that keep them visible to a debugger.
#[derive(Default)]
pub struct FastPaths(FxHashMap<u64, FastPath>, InlineRules);

impl FastPaths {
    pub fn find(context: &Context, functions: &[Annotated]) -> Self {
        let Some(shortcuts) = context.shortcuts.filter(|_| context.settings.inlines) else { return Self::default() };
        let program = context.program;
        let candidates = functions.par_iter().filter(|function| {
            let callee = program.function(function.cfg.function);
            context.is_frequent(function.entries as f64, context.settings.price_of_byte)
                && function.cfg.handlers.is_none()
                && callee.pinned.is_none()
                && program.starts_like_function(callee.regions[0])
        });
        let paths = candidates.filter_map(|function| {
            let path = FastPath::new(context, function, &choose_blocks(program, shortcuts, function))?;
            Some((function.cfg.blocks[0].address, path))
        });
        Self(paths.collect(), InlineRules::new(program.elf))
    }

    fn for_call(&self, context: &Context, target: u64, call: &Inst, count: u64) -> Option<&FastPath> {
        self.get(target).filter(|path| path.pays(context, count) && self.1.allows(target, call.address))
    }

    /// Whether `count` runs of this call would be inlined with no call left.
    pub fn replaces_call(&self, context: &Context, target: u64, call: &Inst, count: u64) -> bool {
        self.for_call(context, target, call, count).is_some_and(|path| path.calls() == 0)
    }

    pub fn get(&self, address: u64) -> Option<&FastPath> {
        self.0.get(&address)
    }
}

/// The frameless blocks on the usual ways from the entry out of the function, the entry first.
fn choose_blocks(program: &Program, shortcuts: &dyn Shortcuts, function: &Annotated) -> Vec<BlockId> {
    let cfg = &function.cfg;
    let is_eligible = |id: BlockId| {
        let block = cfg.block(id);
        let runs_off = matches!(block.exit, Exit::Fall | Exit::Branch) && block.next == OUTSIDE;
        function.blocks[id as usize] > function.entries / RAREST
            && !(runs_off || matches!(block.exit, Exit::Stop | Exit::Table))
            && !cfg.sites(id).iter().any(|site| matches!(site.flow, Flow::Call | Flow::IndirectCall))
            && shortcuts.is_frameless(program.bytes(block.address..block.end()))
    };
    let (mut chosen, mut pending, mut bytes) = (Vec::new(), vec![0], 0);
    while let Some(hottest) = (0..pending.len()).max_by_key(|&at| function.blocks[pending[at] as usize]) {
        let id = pending.swap_remove(hottest);
        if !chosen.contains(&id) && bytes + cfg.block(id).len <= MAX_BYTES && is_eligible(id) {
            chosen.push(id);
            bytes += cfg.block(id).len;
            pending.extend(cfg.successors(id));
        }
    }
    // A block from which every way ends in a late call is better left to that call.
    let leaves = |&id: &BlockId| cfg.block(id).exit != Exit::Fall && cfg.block(id).taken == OUTSIDE;
    let mut useful: Vec<_> = chosen.iter().copied().filter(leaves).collect();
    while let Some(&id) =
        chosen.iter().find(|&id| !useful.contains(id) && cfg.successors(*id).any(|to| useful.contains(&to)))
    {
        useful.push(id);
    }
    chosen.retain(|id| useful.contains(id));
    chosen
}

impl FastPath {
    fn new(context: &Context, function: &Annotated, blocks: &[BlockId]) -> Option<Self> {
        let (program, cfg, entries) = (context.program, &function.cfg, function.entries);
        let mut path = Self {
            function: cfg.function,
            steps: Vec::new(),
            entries,
            gain: 0.0,
            bytes: 0,
            late_calls: Vec::new(),
            called_blocks: Vec::new(),
        };
        for &id in blocks {
            let (block, count) = (cfg.block(id), function.blocks[id as usize]);
            let (last, sites) = (cfg.terminator(id), cfg.sites(id));
            let end = match (block.exit, last) {
                (Exit::Branch, Some(&branch)) => {
                    let next = function.edge(id, block.next).min(count);
                    let ways = [(block.taken, count - next), (block.next, next)];
                    StepEnd::Branch(
                        branch,
                        ways.map(|(to, count)| (path.onward(function, blocks, id, to, count), count)),
                    )
                }
                (Exit::Jump, _) => StepEnd::Jump(path.onward(function, blocks, id, block.taken, count)),
                (Exit::Indirect, Some(&jump)) => {
                    path.earn(GAIN_OF_TAIL_CALL, count);
                    StepEnd::Indirect(jump)
                }
                (Exit::Return, _) => {
                    path.earn(GAIN_OF_RETURN, count);
                    StepEnd::Return
                }
                _ => StepEnd::Jump(path.onward(function, blocks, id, block.next, count)),
            };
            path.bytes += block.len;
            let stop = last.map_or(block.end(), |last| last.address);
            let start = block.address + program.isa.landing_marker(program.bytes(block.address..stop)) as u64;
            path.steps.push(Step {
                code: start..stop,
                sites: sites[..sites.len() - usize::from(last.is_some())].to_vec(),
                count,
                end,
            });
        }
        if path.calls() > 1 {
            path.bytes += SELECTION_BYTES * path.calls() as u32;
            path.earn(GAIN_OF_SELECTION, path.late_calls.iter().fold(0, |sum, late| late.1.saturating_add(sum)));
        }
        let executed =
            blocks.iter().map(|&id| function.blocks[id as usize] as f64 * f64::from(cfg.block(id).instructions));
        let can_share = path.calls() <= 1 || path.calls() == path.late_calls.len() || context.selects_pointers;
        (can_share && path.gain > LEAST_GAIN && executed.sum::<f64>() <= MAX_INSTRUCTIONS * entries as f64)
            .then_some(path)
    }

    /// How many ways out need a call.
    fn calls(&self) -> usize {
        self.late_calls.len() + self.steps.iter().filter(|step| matches!(step.end, StepEnd::Indirect(_))).count()
    }

    fn earn(&mut self, gain: f64, count: u64) {
        self.gain += gain * count.min(self.entries) as f64 / self.entries as f64;
    }

    fn onward(&mut self, function: &Annotated, blocks: &[BlockId], from: BlockId, to: BlockId, count: u64) -> Onward {
        if let Some(step) = blocks.iter().position(|&block| block == to) {
            return Onward::Step(step as u32);
        }
        let target = if to == OUTSIDE {
            self.earn(GAIN_OF_TAIL_CALL, count);
            function.cfg.terminator(from).map_or(0, |jump| jump.target)
        } else {
            self.earn(GAIN_OF_LATE_CALL, count);
            self.called_blocks.push(to);
            function.cfg.block(to).address
        };
        match self.late_calls.iter_mut().find(|late| late.0 == target) {
            Some(late) => late.1 = late.1.saturating_add(count),
            None => {
                self.bytes += LATE_CALL_BYTES;
                self.late_calls.push((target, count));
            }
        }
        Onward::Call(target)
    }

    fn pays(&self, context: &Context, count: u64) -> bool {
        let added = self.bytes.saturating_sub(context.program.isa.abi().jump_size as u32);
        context.is_frequent(self.gain * count as f64, context.settings.price_of_byte * f64::from(added))
    }

    /// Adds a copy for `count` runs of the call at `call`, and returns its first node.
    fn add_to<'a>(&'a self, graph: &mut Graph<'a>, call: u64, count: u64, then: To) -> NodeId {
        let first = graph.ids().end;
        let scaled = |own: u64| scale(own, count, self.entries);
        for step in &self.steps {
            let end = End::Jump { to: then, original: None };
            graph.add(Node { code: step.code.clone(), sites: &step.sites, call, count: scaled(step.count), end });
        }
        let first_late = graph.ids().end;
        for &(target, count) in &self.late_calls {
            graph.add_empty(target, call, scaled(count), End::Call { target, original: None, then });
        }
        let way = |(onward, count): (Onward, u64)| {
            let node = match onward {
                Onward::Step(step) => first + step,
                Onward::Call(target) => {
                    first_late + self.late_calls.iter().take_while(|late| late.0 != target).count() as u32
                }
            };
            Way { to: To::Node(node), count: scaled(count) }
        };
        for (step, id) in self.steps.iter().zip(first..) {
            graph.node_mut(id).end = match &step.end {
                StepEnd::Return => continue,
                StepEnd::Jump(onward) => End::Jump { to: way((*onward, step.count)).to, original: None },
                StepEnd::Indirect(jump) => End::CallIndirect { transfer: jump, then },
                StepEnd::Branch(original, ways) => End::Branch { original, ways: ways.map(&way) },
            };
        }
        graph.inlined.push((call, self.function, count));
        first
    }
}

pub fn run<'a>(context: &'a Context<'a>, graph: &mut Graph<'a>) {
    // Splitting a node adds its rest at the end, where the loop finds it.
    for id in 0.. {
        let Some(node) = graph.nodes.get(id as usize) else { break };
        let count = node.count;
        if node.call != 0 || !context.is_frequent(count as f64 * GAIN_OF_RETURN, 0.0) {
            continue;
        }
        let path_for = |target: u64, call: &Inst| context.paths.for_call(context, target, call, count);
        let calls =
            node.sites.iter().enumerate().filter(|(_, site)| matches!(site.flow, Flow::Call | Flow::IndirectCall));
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
        graph.node_mut(id).end = End::Jump { to: To::Node(first), original: None };
    }
}
