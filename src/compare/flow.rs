//! Carries counts from the profiled code to the same code in another order.
//!
//! Each new instruction knows the old one that it stands for, and a block with one copy simply keeps its count. The
//! rest is found by letting counts flow along the new branches, each going either way as often as its original did:
//! jumps that the new order needs, the shares of a duplicated block, and callees that were inlined.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::disassembly::{Disassembly, Reached};
use crate::address::OldAddr;
use crate::arch::{Flow, Inst};
use crate::matching::{Annotated, CallCount, Matching};
use crate::profile::EdgeProfile;
use crate::program::{Arrivals, Block, BlockId, Exit, Program};

/// Flow that has not settled after this many passes circles in an inlined loop, and stays with the callee.
const MAX_PASSES: usize = 50;

/// Straight-line code that ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountedBlock {
    pub address: OldAddr,
    /// The address of the profiled block that it stands for.
    pub origin: Option<OldAddr>,
    pub count: f64,
    /// How often the jump or branch at its end was taken to a block of the same function.
    pub taken: f64,
    /// How often it was taken out of the function.
    pub taken_out: f64,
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
#[derive(Clone, Copy, PartialEq)]
pub enum StandsFor {
    Own(OldAddr),
    /// An instruction of a callee.
    Inlined(OldAddr),
    /// It has no original, and runs ahead of this one of the function's own.
    Ahead(OldAddr),
    Nothing,
}

/// A block of the profiled program.
#[derive(Clone, Copy)]
struct OldBlock<'p> {
    function: &'p Annotated,
    id: BlockId,
}

impl CountedBlock {
    pub fn code(&self) -> Range<OldAddr> {
        self.address.span(self.len)
    }

    pub fn executed(&self) -> f64 {
        self.count * f64::from(self.instructions)
    }
}

impl<'p> Profiled<'p> {
    fn block_at(self, address: OldAddr, likely: &'p Annotated) -> Option<OldBlock<'p>> {
        let within = |function: &'p Annotated| Some(OldBlock { function, id: function.cfg.block_containing(address)? });
        within(likely).or_else(|| {
            let (functions, id) = (&self.matching.functions, self.program.function_containing(address)?);
            within(&functions[functions.binary_search_by_key(&id, |function| function.cfg.function).ok()?])
        })
    }

    /// The targets of the indirect call or jump at `site`, with their counts.
    fn callees(self, from: OldBlock, site: OldAddr) -> impl Iterator<Item = (OldAddr, u64)> {
        let calls = &from.function.calls;
        let later = &calls[calls.partition_point(|call| (call.block, call.site) < (from.id, site))..];
        let target = move |call: &CallCount| (self.program.function(call.callee).address, call.count);
        later.iter().take_while(move |call| call.site == site).map(target)
    }
}

impl<'p> OldBlock<'p> {
    fn block(self) -> &'p Block {
        self.function.cfg.block(self.id)
    }

    fn count(self) -> u64 {
        self.function.blocks[self.id]
    }

    fn edges(self) -> impl Iterator<Item = &'p EdgeProfile> {
        let edges = &self.function.edges;
        edges[edges.partition_point(|edge| edge.from < self.id)..].iter().take_while(move |edge| edge.from == self.id)
    }

    /// How often its branch is taken, and how often not.
    fn branch_counts(self) -> [u64; 2] {
        let (block, count) = (self.block(), self.count());
        let [taken, next] =
            [block.taken(), block.next].map(|to| to.map_or(0, |to| self.function.edge(self.id, to).min(count)));
        match (block.taken(), block.next) {
            (to, next) if to == next => [0, count],
            (None, _) => [count - next, next],
            (_, None) => [taken, count - taken],
            _ => [taken, next],
        }
    }

    /// How often it jumps to a block of its function.
    fn taken(self) -> u64 {
        let is_indirect = matches!(self.block().exit, Exit::Table(_) | Exit::Indirect);
        let jumps = self.edges().filter(|edge| is_indirect || Some(edge.to) != self.block().next);
        jumps.map(|edge| edge.count).fold(0, u64::saturating_add)
    }

    fn share(self, count: u64) -> f64 {
        count as f64 / self.count().max(1) as f64
    }

    fn in_place(self) -> CountedBlock {
        let Block { address, len, instructions, exit, .. } = *self.block();
        let jumps = match exit {
            Exit::Branch { .. } => self.branch_counts()[0],
            Exit::Jump { .. } | Exit::Table(_) | Exit::Indirect => self.count(),
            _ => 0,
        };
        let [count, taken, taken_out] =
            [self.count(), self.taken(), jumps.saturating_sub(self.taken())].map(|n| n as f64);
        let calls = self.function.cfg.sites(self.id).iter().filter(|site| site.flow.is_call()).count() as u32;
        CountedBlock { address, origin: Some(address), count, taken, taken_out, len, instructions, calls }
    }
}

fn blocks_that_ran(function: &Annotated) -> impl Iterator<Item = OldBlock<'_>> {
    function.cfg.ids().map(move |id| OldBlock { function, id }).filter(|old| old.count() > 0)
}

/// The blocks that ran, where the profile has them.
pub fn in_place(function: &Annotated) -> impl Iterator<Item = CountedBlock> {
    blocks_that_ran(function).map(OldBlock::in_place)
}

/// How a block's runs divide between its jump and the next instruction.
#[derive(Clone, Copy)]
enum Outflow {
    Shares([f64; 2]),
    /// A test for one target of an indirect transfer, which that goes to so often.
    Guard {
        hits: f64,
        jumps_on_hit: bool,
    },
}

impl Outflow {
    fn of(self, count: f64) -> [f64; 2] {
        match self {
            Self::Shares(shares) => shares.map(|share| share * count),
            Self::Guard { hits, jumps_on_hit: true } => [hits.min(count), count - hits.min(count)],
            Self::Guard { hits, jumps_on_hit: false } => [count - hits.min(count), hits.min(count)],
        }
    }
}

struct NewBlock<'p> {
    counted: CountedBlock,
    old: Option<OldBlock<'p>>,
    is_inlined: bool,
    /// Whether every run of this copy of `old` comes through here.
    is_head: bool,
    last: Inst,
    outflow: Outflow,
    successors: [Option<usize>; 2],
}

impl NewBlock<'_> {
    fn own_block(&self) -> Option<BlockId> {
        self.old.filter(|_| !self.is_inlined).map(|old| old.id)
    }
}

/// The new code of one function.
pub struct NewFunction<'p> {
    profiled: Profiled<'p>,
    function: &'p Annotated,
    entry: OldAddr,
    blocks: Vec<NewBlock<'p>>,
    /// The old address of each indirect call or jump, by the index of its block.
    indirect: Vec<(usize, OldAddr)>,
    /// The targets that guards test for, by the old address of their transfer.
    guards: FxHashSet<(OldAddr, OldAddr)>,
    /// The old addresses ahead of which a guard takes some runs away.
    guarded: FxHashSet<OldAddr>,
}

impl<'p> NewFunction<'p> {
    pub fn new(profiled: Profiled<'p>, function: &'p Annotated, code: &Disassembly, origins: &[StandsFor]) -> Self {
        let entry = code.body.live_code()[0].start;
        let (blocks, indirect, guards, guarded) = Default::default();
        let mut new = Self { profiled, function, entry, blocks, indirect, guards, guarded };
        new.cut(code, origins);
        let Self { blocks, guarded, .. } = &mut new;
        for at in 0..blocks.len() {
            let (last, origin) = (blocks[at].last, blocks[at].counted.origin);
            let at_address = |address| blocks.binary_search_by_key(&address, |block| block.counted.address).ok();
            let target = last.flow.is_direct_jump().then(|| at_address(last.target)).flatten();
            blocks[at].successors = [target, at_address(last.end())];
            // A guarded call that starts a block has lost runs to the other side of its guard.
            blocks[at].is_head &= !origin.is_some_and(|origin| guarded.contains(&origin));
        }
        new
    }

    fn cut(&mut self, code: &Disassembly, origins: &[StandsFor]) {
        let (insts, program) = (code.insts(), self.profiled.program);
        let mut is_target = vec![false; insts.len()];
        let jumps = insts.iter().filter(|inst| inst.flow.is_direct_jump());
        jumps.filter_map(|jump| code.index_at(jump.target)).for_each(|index| is_target[index] = true);
        for (index, (inst, &origin)) in insts.iter().zip(origins).enumerate() {
            let address = match origin {
                StandsFor::Ahead(_) if matches!(inst.flow, Flow::Jump | Flow::Nop) => None,
                StandsFor::Own(old) | StandsFor::Inlined(old) | StandsFor::Ahead(old) => Some(old),
                StandsFor::Nothing => None,
            };
            let (last, is_inlined) = (self.blocks.last(), matches!(origin, StandsFor::Inlined(_)));
            let current = last.filter(|last| last.is_inlined == is_inlined).and_then(|last| last.old);
            let same = current.filter(|old| address.is_some_and(|at| old.block().code().contains(&at)));
            let old = same.or_else(|| self.profiled.block_at(address?, self.function));
            // In a file that is optimized itself, one body may span several functions of the profile.
            let is_inlined =
                is_inlined || old.is_some_and(|old| old.function.cfg.function != self.function.cfg.function);
            let is_head = old.map(OldBlock::block).is_some_and(|block| {
                // An inlined block has no need of a landing marker.
                let marker = || program.isa.landing_marker(program.bytes(block.code()));
                origin == StandsFor::Own(block.address) || is_inlined && address == Some(block.address + marker())
            });
            let is_open = last.is_some_and(|last| !last.last.flow.ends_block() && last.last.end() == inst.address);
            if !is_open || is_target[index] || is_head || (old.is_some() && same.is_none()) {
                let origin = old.map(|old| old.block().address);
                let counted = CountedBlock { address: inst.address, origin, ..CountedBlock::default() };
                // Other copies of a jump may have been dropped, so its count cannot be shared out.
                let is_head = is_head && inst.flow != Flow::Jump;
                let (last, outflow, successors) = (*inst, Outflow::Shares([0.0; 2]), [None; 2]);
                self.blocks.push(NewBlock { counted, old, is_inlined, is_head, last, outflow, successors });
            }
            let outflow = match (inst.flow, old.zip(address)) {
                (Flow::Branch(_), Some((old, site))) if let Some(test) = self.case(code, index, old, site) => test,
                (Flow::Branch(_), Some((old, site))) if origin == StandsFor::Ahead(site) => {
                    self.guard(code, origins, index, old, site)
                }
                (Flow::Branch(_), Some((old, _))) => {
                    let [taken, next] = old.branch_counts().map(|count| old.share(count));
                    let original = old.function.cfg.terminator(old.id);
                    let is_flipped = original.is_some_and(|original| original.flow != inst.flow);
                    Outflow::Shares(if is_flipped { [next, taken] } else { [taken, next] })
                }
                (Flow::Jump | Flow::IndirectJump, _) => Outflow::Shares([1.0, 0.0]),
                (flow, _) => Outflow::Shares([0.0, f64::from(u8::from(flow.falls_through()))]),
            };
            let at = self.blocks.len() - 1;
            if let (Flow::IndirectCall | Flow::IndirectJump, Some(site)) = (inst.flow, address) {
                self.indirect.push((at, site));
            }
            let block = &mut self.blocks[at];
            (block.last, block.outflow) = (*inst, outflow);
            block.counted.len += u32::from(inst.len);
            block.counted.instructions += 1;
            block.counted.calls += u32::from(inst.flow.is_call());
        }
    }

    /// Reads the guard that ends with the branch `at` that index. Its comparison names the target, and where it misses the
    /// indirect transfer is still to come.
    fn guard(&mut self, code: &Disassembly, origins: &[StandsFor], at: usize, old: OldBlock, site: OldAddr) -> Outflow {
        let is_ahead = |index: usize| origins[index] == StandsFor::Ahead(site);
        let comparison = (0..at).rev().take_while(|&index| is_ahead(index) && code.insts()[index].flow == Flow::Next);
        let named: Vec<_> = comparison.flat_map(|index| code.addresses_in(&code.insts()[index])).collect();
        let tested = self.profiled.callees(old, site).find(|(callee, _)| named.contains(callee));
        let (target, hits) = tested.unwrap_or_default();
        self.guards.insert((site, target));
        self.guarded.insert(site);
        let is_miss = |to| is_ahead(to) || origins[to] == StandsFor::Own(site) && code.insts()[to].flow != Flow::Call;
        let taken = code.settle(code.position(code.insts()[at].target));
        Outflow::Guard { hits: hits as f64, jumps_on_hit: !matches!(taken, Reached::Inside(to) if is_miss(to)) }
    }

    /// Reads the test for a case of a switch, if one ends with the branch `at` that index.
    fn case(&mut self, code: &Disassembly, at: usize, old: OldBlock, site: OldAddr) -> Option<Outflow> {
        let cfg = &old.function.cfg;
        let (Exit::Table(table), Flow::Branch(condition)) = (old.block().exit, code.insts()[at].flow) else {
            return None;
        };
        let comparison = code.bytes(code.insts()[..at].last()?);
        let (key, jumps_on_hit) = self.profiled.program.isa.case_tests()?.tested_key(comparison, condition)?;
        let case = (*cfg.tables[table].entries.get(key)?)?;
        self.guards.insert((cfg.terminator(old.id)?.address, cfg.block(case).address));
        self.guarded.insert(site);
        Some(Outflow::Guard { hits: old.function.edge(old.id, case) as f64, jumps_on_hit })
    }

    /// Finds all counts. `inlined` says, by its address, how often a block ran inside other functions.
    pub fn solve(&mut self, inlined: &FxHashMap<OldAddr, f64>) {
        let function = self.function;
        let not_inlined = |id: BlockId, count: u64| {
            (count as f64 - inlined.get(&function.cfg.block(id).address).unwrap_or(&0.0)).max(0.0)
        };
        // Every copy has a little flow, so that a block that is entered in unknown ways keeps its count.
        let mut inflows = vec![1e-6; self.blocks.len()];
        let mut arrivals = function.cfg.map(|_| 0.0);
        let is_indirect = |id| matches!(function.cfg.block(id).exit, Exit::Table(_) | Exit::Indirect);
        let is_tested = |from, to| {
            let jump = function.cfg.terminator(from);
            jump.is_some_and(|jump| self.guards.contains(&(jump.address, function.cfg.block(to).address)))
        };
        for edge in function.edges.iter().filter(|edge| is_indirect(edge.from) && !is_tested(edge.from, edge.to)) {
            arrivals[edge.to] += edge.count as f64;
        }
        let mut old_inflows = function.cfg.map(|_| 0.0);
        for (block, inflow) in self.blocks.iter_mut().zip(&mut inflows) {
            block.counted.count = 0.0;
            *inflow +=
                if block.counted.address == self.entry { not_inlined(BlockId::ENTRY, function.entries) } else { 0.0 };
            if let Some(id) = block.own_block() {
                *inflow += std::mem::take(&mut arrivals[id]);
                old_inflows[id] += if block.is_head { *inflow } else { 0.0 };
            }
        }
        let head_of = |block: &NewBlock| block.own_block().filter(|_| block.is_head);
        for _ in 0..MAX_PASSES {
            let mut has_settled = true;
            for at in 0..self.blocks.len() {
                let share_of =
                    |id| not_inlined(id, function.blocks[id]) * (inflows[at] / old_inflows[id]).clamp(0.0, 1.0);
                let block = &mut self.blocks[at];
                let count = head_of(block).map_or(inflows[at], share_of);
                let previous = std::mem::replace(&mut block.counted.count, count);
                has_settled &= (count - previous).abs() <= 0.01 + count * 1e-6;
                let (successors, now, before) = (block.successors, block.outflow.of(count), block.outflow.of(previous));
                for (to, change) in (0..2).filter_map(|way| Some((successors[way]?, now[way] - before[way]))) {
                    inflows[to] += change;
                    head_of(&self.blocks[to]).into_iter().for_each(|id| old_inflows[id] += change);
                }
            }
            if has_settled {
                break;
            }
        }
    }

    /// The runs of other functions' blocks in this one, by their address.
    pub fn inlined(&self) -> impl Iterator<Item = (OldAddr, f64)> {
        let heads = self.blocks.iter().filter(|block| block.is_head && block.is_inlined);
        heads.filter_map(|block| Some((block.counted.origin?, block.counted.count)))
    }

    /// The old addresses that pointers still lead to, and how often: those of callees, and of labels whose value is
    /// held somewhere.
    pub fn pointed_to(&self) -> Vec<(OldAddr, f64)> {
        let mut found = Vec::new();
        for &(at, site) in &self.indirect {
            let Some(old) = self.blocks[at].old.filter(|_| self.blocks[at].counted.count > 0.0) else { continue };
            let is_jump = old.function.cfg.terminator(old.id).is_some_and(|last| last.address == site);
            let edges = old.edges().filter(|_| is_jump).map(|edge| (old.function.cfg.block(edge.to), edge.count));
            let labels =
                edges.filter(|edge| edge.0.arrivals.contains(Arrivals::HELD)).map(|edge| (edge.0.address, edge.1));
            let targets = self.profiled.callees(old, site).chain(labels);
            let (guarded, others): (Vec<_>, Vec<_>) =
                targets.partition(|target| self.guards.contains(&(site, target.0)));
            let unguarded = guarded.iter().fold(old.count(), |left, target| left.saturating_sub(target.1));
            let scale = (self.blocks[at].counted.count / unguarded.max(1) as f64).min(1.0);
            found.extend(others.into_iter().map(|(address, count)| (address, count as f64 * scale)));
        }
        found
    }

    /// The blocks that ran but are not in the new code. One of nothing but jumps and calls may have dissolved.
    pub fn absent(&self) -> impl Iterator<Item = CountedBlock> {
        let mut is_present = self.function.cfg.map(|_| false);
        self.blocks.iter().filter_map(NewBlock::own_block).for_each(|id| is_present[id] = true);
        let has_substance = |old: &OldBlock| {
            let transfers =
                old.function.cfg.sites(old.id).iter().filter(|site| site.flow == Flow::Jump || site.flow.is_call());
            old.block().instructions as usize > transfers.count()
        };
        let absent = blocks_that_ran(self.function).filter(move |old| !is_present[old.id]);
        absent.filter(has_substance).map(OldBlock::in_place)
    }

    pub fn counted(&self) -> impl Iterator<Item = CountedBlock> {
        self.blocks.iter().filter(|block| block.counted.count >= 0.01).map(|block| {
            let jumps = block.outflow.of(block.counted.count)[0];
            let share_within = match (block.last.flow, block.old) {
                (Flow::IndirectJump, Some(old)) => old.share(old.taken()).min(1.0),
                _ => f64::from(u8::from(block.successors[0].is_some())),
            };
            CountedBlock { taken: jumps * share_within, taken_out: jumps * (1.0 - share_within), ..block.counted }
        })
    }
}
