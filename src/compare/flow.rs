//! Carries counts from the profiled code to the same code in another order.
//!
//! Each new instruction knows the old one that it stands for, and a block with one copy simply keeps its count. The
//! rest is found by letting counts flow along the new branches, each going either way as often as its original did:
//! jumps that the new order needs, the shares of a duplicated block, and callees that were inlined.

use rustc_hash::FxHashMap;

use super::code::Code;
use crate::arch::{Flow, Inst};
use crate::matching::{Annotated, CallCount, Matching};
use crate::profile::EdgeProfile;
use crate::program::{Arrivals, Block, BlockId, Exit, OUTSIDE, Program};

/// Flow that has not settled after this many passes circles in an inlined loop, and stays with the callee.
const MAX_PASSES: usize = 50;

/// Straight-line code that ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stretch {
    pub address: u64,
    /// The address of the profiled block that it stands for, or 0.
    pub origin: u64,
    pub count: f64,
    /// How often the jump or branch at its end was taken.
    pub taken: f64,
    pub len: u32,
    pub instructions: u32,
    pub calls: u32,
}

/// A program with the counts of its blocks.
#[derive(Clone, Copy)]
pub struct Profiled<'p> {
    pub program: &'p Program<'p>,
    pub matching: &'p Matching,
}

/// What an instruction in new code stands for.
#[derive(Clone, Copy)]
pub enum Origin {
    Same(u64),
    /// It has no original, and runs ahead of this one.
    Ahead(u64),
    Unknown,
}

/// A block, with the index of its function in [`Matching::functions`].
pub type Key = (usize, BlockId);

impl Profiled<'_> {
    fn locate(&self, address: u64, likely: usize) -> Option<Key> {
        let functions = &self.matching.functions;
        let within = |index: usize| Some((index, functions[index].cfg.block_containing(address)?));
        within(likely).or_else(|| {
            let id = self.program.function_containing(address)?;
            within(functions.binary_search_by_key(&id, |function| function.cfg.function).ok()?)
        })
    }
}

/// The shares of a block's runs in which its branch is taken and in which it is not.
fn branch_shares(function: &Annotated, id: BlockId) -> [f64; 2] {
    let (block, count) = (function.cfg.block(id), function.blocks[id as usize]);
    let [taken, next] = [block.taken, block.next].map(|to| function.edge(id, to).min(count));
    let ways = match (block.taken, block.next) {
        (to, next) if to == next => [0, count],
        (OUTSIDE, _) => [count - next, next],
        (_, OUTSIDE) => [taken, count - taken],
        _ => [taken, next],
    };
    ways.map(|way| way as f64 / count.max(1) as f64)
}

fn calls_at(function: &Annotated, id: BlockId, site: u64) -> impl Iterator<Item = &CallCount> {
    let later = &function.calls[function.calls.partition_point(|call| (call.block, call.site) < (id, site))..];
    later.iter().take_while(move |call| call.site == site)
}

fn edges_from(function: &Annotated, id: BlockId) -> impl Iterator<Item = &EdgeProfile> {
    let later = &function.edges[function.edges.partition_point(|edge| edge.from < id)..];
    later.iter().take_while(move |edge| edge.from == id)
}

fn is_call(inst: &Inst) -> bool {
    matches!(inst.flow, Flow::Call | Flow::IndirectCall)
}

/// A block where the profile has it.
pub fn in_place(function: &Annotated, id: BlockId) -> Stretch {
    let (block, count) = (function.cfg.block(id), function.blocks[id as usize] as f64);
    let taken = match block.exit {
        Exit::Branch => count * branch_shares(function, id)[0],
        Exit::Jump | Exit::Table | Exit::Indirect => count,
        _ => 0.0,
    };
    let calls = function.cfg.sites(id).iter().filter(|site| is_call(site)).count() as u32;
    let Block { address, len, instructions, .. } = *block;
    Stretch { address, origin: address, count, taken, len, instructions, calls }
}

struct Node {
    stretch: Stretch,
    block: Option<Key>,
    /// Whether it starts with the first instruction of `block`.
    is_head: bool,
    last: Inst,
    /// The share of its runs that end in a taken jump, and the share that run on.
    shares: [f64; 2],
    successors: [Option<usize>; 2],
}

/// The new code of one function.
pub struct Graph<'p> {
    function: &'p Annotated,
    index: usize,
    nodes: Vec<Node>,
    /// For each old block, whether any of it is in the new code.
    is_present: Vec<bool>,
    /// Each indirect call or jump: its node, its block and its old address.
    indirect: Vec<(usize, Key, u64)>,
    /// The old addresses of the indirect transfers that have guards, once for each guard; sorted.
    guarded: Vec<u64>,
}

impl<'p> Graph<'p> {
    /// `index` is the function's in [`Matching::functions`].
    pub fn new(profiled: Profiled<'p>, index: usize, code: &Code, origins: &[Origin]) -> Self {
        let function = &profiled.matching.functions[index];
        let is_present = vec![false; function.blocks.len()];
        let mut graph =
            Self { function, index, nodes: Vec::new(), is_present, indirect: Vec::new(), guarded: Vec::new() };
        graph.cut(profiled, code, origins);
        let node_at = |nodes: &[Node], address| nodes.binary_search_by_key(&address, |node| node.stretch.address).ok();
        for at in 0..graph.nodes.len() {
            let last = graph.nodes[at].last;
            let taken = matches!(last.flow, Flow::Jump | Flow::Branch).then(|| node_at(&graph.nodes, last.target));
            let next = graph.nodes.get(at + 1).filter(|next| next.stretch.address == last.end());
            graph.nodes[at].successors = [taken.flatten(), next.map(|_| at + 1)];
        }
        graph
    }

    fn cut(&mut self, profiled: Profiled, code: &Code, origins: &[Origin]) {
        let insts = code.insts();
        let mut is_target = vec![false; insts.len()];
        let jumps = insts.iter().filter(|inst| matches!(inst.flow, Flow::Jump | Flow::Branch));
        jumps.filter_map(|jump| code.index_at(jump.target)).for_each(|index| is_target[index] = true);
        let block_of = |(function, id): Key| profiled.matching.functions[function].cfg.block(id);
        let mut guarded = Vec::new();
        for ((inst, &origin), is_target) in insts.iter().zip(origins).zip(is_target) {
            let old = if let Origin::Same(old) = origin { Some(old) } else { None };
            let current = self.nodes.last().and_then(|node| node.block);
            let block = old.and_then(|old| {
                let holds = |&key: &Key| (block_of(key).address..block_of(key).end()).contains(&old);
                current.filter(holds).or_else(|| profiled.locate(old, self.index))
            });
            let is_head = block.is_some_and(|key| old == Some(first_instruction(profiled, key, self.index)));
            let continues = self.nodes.last().is_some_and(|node| {
                let is_open = !node.last.flow.ends_block() && node.last.end() == inst.address;
                is_open && !is_target && !is_head && (block.is_none() || block == current)
            });
            if !continues {
                let origin = block.map_or(0, |key| block_of(key).address);
                let stretch = Stretch { address: inst.address, origin, ..Stretch::default() };
                // Other copies of a jump may have been dropped, so its count cannot be shared out.
                let is_head = is_head && inst.flow != Flow::Jump;
                self.nodes.push(Node { stretch, block, is_head, last: *inst, shares: [0.0; 2], successors: [None; 2] });
            }
            if let Some((_, id)) = block.filter(|key| key.0 == self.index) {
                self.is_present[id as usize] = true;
            }
            if let (Flow::IndirectCall | Flow::IndirectJump, Some(key), Some(old)) = (inst.flow, block, old) {
                self.indirect.push((self.nodes.len() - 1, key, old));
            }
            let Some(node) = self.nodes.last_mut() else { continue };
            node.last = *inst;
            node.stretch.len += u32::from(inst.len);
            node.stretch.instructions += 1;
            node.stretch.calls += u32::from(is_call(inst));
            node.shares = match (inst.flow, origin) {
                (Flow::Branch, Origin::Same(old) | Origin::Ahead(old)) => {
                    let key = block.or_else(|| profiled.locate(old, self.index));
                    let shares = key.map(|(function, id)| (&profiled.matching.functions[function], id));
                    shares.map_or([0.0, 1.0], |(function, id)| new_shares(function, id, inst, old, &mut guarded))
                }
                (Flow::Jump | Flow::IndirectJump, _) => [1.0, 0.0],
                (flow, _) => [0.0, f64::from(u8::from(flow.falls_through()))],
            };
        }
        // A guarded call that starts a block has lost runs to the other side of its guard.
        guarded.sort_unstable();
        for node in &mut self.nodes {
            node.is_head &= guarded.binary_search(&node.stretch.origin).is_err();
        }
        self.guarded = guarded;
    }

    /// Finds all counts. `inlined` says how often a block ran inside other functions.
    pub fn solve(&mut self, entry: u64, inlined: &FxHashMap<Key, f64>) {
        let (function, index) = (self.function, self.index);
        let left = |id: BlockId, count: u64| (count as f64 - inlined.get(&(index, id)).unwrap_or(&0.0)).max(0.0);
        let own_block = |node: &Node| node.block.filter(|key| key.0 == index).map(|key| key.1 as usize);
        // Every copy has a little flow, so that a block that is entered in unknown ways keeps its count.
        let mut inflows = vec![1e-6; self.nodes.len()];
        let mut arrivals = vec![0.0; function.blocks.len()];
        let is_indirect = |id| matches!(function.cfg.block(id).exit, Exit::Table | Exit::Indirect);
        for edge in function.edges.iter().filter(|edge| is_indirect(edge.from)) {
            arrivals[edge.to as usize] += edge.count as f64;
        }
        let mut block_inflows = vec![0.0; function.blocks.len()];
        for (node, inflow) in self.nodes.iter_mut().zip(&mut inflows) {
            node.stretch.count = 0.0;
            *inflow += if node.stretch.address == entry { left(0, function.entries) } else { 0.0 };
            if let Some(id) = own_block(node) {
                *inflow += std::mem::take(&mut arrivals[id]);
                block_inflows[id] += if node.is_head { *inflow } else { 0.0 };
            }
        }
        for _ in 0..MAX_PASSES {
            let mut has_settled = true;
            for at in 0..self.nodes.len() {
                let node = &self.nodes[at];
                let count = match own_block(node).filter(|_| node.is_head) {
                    Some(id) => {
                        left(id as BlockId, function.blocks[id]) * (inflows[at] / block_inflows[id]).clamp(0.0, 1.0)
                    }
                    None => inflows[at],
                };
                let change = count - std::mem::replace(&mut self.nodes[at].stretch.count, count);
                has_settled &= change.abs() <= 0.01 + count * 1e-4;
                for (to, share) in self.nodes[at].successors.into_iter().zip(self.nodes[at].shares) {
                    let Some(to) = to else { continue };
                    inflows[to] += change * share;
                    if let Some(id) = own_block(&self.nodes[to]).filter(|_| self.nodes[to].is_head) {
                        block_inflows[id] += change * share;
                    }
                }
            }
            if has_settled {
                break;
            }
        }
    }

    /// The runs of other functions' blocks in this one.
    pub fn inlined(&self) -> impl Iterator<Item = (Key, f64)> {
        let heads = self.nodes.iter().filter(|node| node.is_head);
        heads.filter_map(|node| Some((node.block.filter(|key| key.0 != self.index)?, node.stretch.count)))
    }

    /// The old addresses that pointers still lead to, and how often: those of callees, and of labels whose value is
    /// held somewhere.
    pub fn pointed_to(&self, profiled: Profiled) -> Vec<(u64, f64)> {
        let mut found = Vec::new();
        for sites in self.indirect.chunk_by(|first, second| first.2 == second.2) {
            let (_, (index, id), site) = sites[0];
            let function = &profiled.matching.functions[index];
            let calls =
                calls_at(function, id, site).map(|call| (profiled.program.function(call.callee).address, call.count));
            let is_jump = function.cfg.terminator(id).is_some_and(|last| last.address == site);
            let edges =
                edges_from(function, id).filter(|_| is_jump).map(|edge| (function.cfg.block(edge.to), edge.count));
            let labels = edges.filter(|edge| edge.0.arrivals.has(Arrivals::HELD)).map(|edge| (edge.0.address, edge.1));
            let mut targets: Vec<_> = calls.chain(labels).collect();
            targets.sort_by_key(|target| target.1);
            let guards = self.guarded.iter().filter(|&&guarded| guarded == site).count();
            let promoted = targets.drain(targets.len().saturating_sub(guards)..).map(|usual| usual.1).sum();
            let runs: f64 = sites.iter().map(|site| self.nodes[site.0].stretch.count).sum();
            let scale = runs / function.blocks[id as usize].saturating_sub(promoted).max(1) as f64;
            found.extend(targets.into_iter().map(|(address, count)| (address, count as f64 * scale.min(1.0))));
        }
        found
    }

    /// The blocks that ran but are not in the new code. One of nothing but jumps and calls may have dissolved.
    pub fn absent(&self) -> impl Iterator<Item = Stretch> {
        let cfg = &self.function.cfg;
        let has_substance = |id: BlockId| {
            let transfers = cfg.sites(id).iter().filter(|site| site.flow == Flow::Jump || is_call(site));
            cfg.block(id).instructions as usize > transfers.count()
        };
        let absent = cfg.ids().filter(|&id| !self.is_present[id as usize] && self.function.blocks[id as usize] > 0);
        absent.filter(move |&id| has_substance(id)).map(|id| in_place(self.function, id))
    }

    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        let ran = self.nodes.iter().filter(|node| node.stretch.count >= 0.01);
        ran.map(|node| Stretch { taken: node.stretch.count * node.shares[0], ..node.stretch })
    }
}

/// The address of the first instruction that a copy of the block has, in the function with the index `host`.
fn first_instruction(profiled: Profiled, (function, id): Key, host: usize) -> u64 {
    let block = profiled.matching.functions[function].cfg.block(id);
    let marker = || profiled.program.isa.landing_marker(profiled.program.bytes(block.address..block.end()));
    block.address + if function == host { 0 } else { marker() as u64 }
}

/// The shares of a new branch that stands for the instruction at `old`, in the block `id`.
fn new_shares(function: &Annotated, id: BlockId, branch: &Inst, old: u64, guarded: &mut Vec<u64>) -> [f64; 2] {
    if let Some(original) = function.cfg.terminator(id).filter(|last| last.flow == Flow::Branch && last.address == old)
    {
        let [taken, next] = branch_shares(function, id);
        return if original.condition() == branch.condition() { [taken, next] } else { [next, taken] };
    }
    // Each guard compares the target of an indirect transfer with the next most usual one. Its likelier side runs on.
    let earlier = guarded.iter().filter(|&&site| site == old).count();
    guarded.push(old);
    let mut counts: Vec<_> = calls_at(function, id, old).map(|call| call.count).collect();
    if counts.is_empty() {
        counts.extend(edges_from(function, id).map(|edge| edge.count));
    }
    counts.sort_unstable_by_key(|&count| std::cmp::Reverse(count));
    let left = function.blocks[id as usize].saturating_sub(counts.iter().take(earlier).sum());
    let hits = (counts.get(earlier).copied().unwrap_or(0) as f64 / left.max(1) as f64).min(1.0);
    [hits.min(1.0 - hits), hits.max(1.0 - hits)]
}
