//! Finds the edge or the call of one function that each recorded transfer stands for.
//!
//! Other tools cut blocks a little differently: padding can be a block, a `jmp` after a `jcc` need not be one, and a
//! `.cold` part may be another function. So a direct jump is believed to go where its instruction says, and a
//! transfer may stand for a short row of our edges.

use smallvec::SmallVec;

use super::code::{callee, is_transfer, site_at};
use super::graph::FunctionGraph;
use super::inference::{Evidence, Known, SURE};
use super::{CallCount, FunctionCounts};
use crate::address::{OldAddr, RangeMap};
use crate::arch::{Flow, Inst};
use crate::profile::{ByBlock, EdgeProfile, add, total};
use crate::program::{Arrivals, BlockId, Exit};

/// How closely the addresses of a profile follow the code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// A branch's source is its instruction. A few may fit no edge: a sampler is sometimes wrong, and other tools read
    /// some jump tables past their end.
    Instruction,
    /// The source may be anywhere in its block. If one branch fits no edge, the function has changed.
    Block,
    /// Likewise, but translated from rewritten code, which has any number of transfers of its own.
    Translated,
}

/// What a recording can show.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sight {
    /// Every edge, whether it is taken or runs on.
    Traces,
    /// Only taken transfers, which may or may not include conditional branches and direct calls.
    Transfers { branches: bool, calls: bool },
}

pub struct EdgeTally<'a> {
    pub graph: &'a FunctionGraph<'a>,
    precision: Precision,
    sight: Sight,
    pub entries: u64,
    /// Whether any recorded branch starts in the function.
    pub has_branches: bool,
    /// By the graph's edge numbers.
    pub edges: Vec<u64>,
    /// What each block is known to have run at least, apart from its edges.
    pub floors: ByBlock<u64>,
    /// What leaves the function from each block's end.
    pub leaving: ByBlock<u64>,
    /// Those of indirect jumps, which the graph lacks.
    pub jumps: Vec<EdgeProfile>,
    calls: Vec<CallCount>,
}

impl<'a> EdgeTally<'a> {
    pub(super) fn new(graph: &'a FunctionGraph<'a>, precision: Precision, sight: Sight, entries: u64) -> Self {
        let (edges, floors) = (vec![0; graph.edge_count()], graph.for_each_block(0));
        let (jumps, calls) = Default::default();
        Self {
            graph,
            precision,
            sight,
            entries,
            has_branches: false,
            edges,
            leaving: floors.clone(),
            floors,
            jumps,
            calls,
        }
    }

    /// The block that starts at `address`, or that the padding there leads to.
    fn block_from(&self, address: OldAddr) -> Option<BlockId> {
        let id = self.graph.cfg.block_containing(address)?;
        let block = self.graph.cfg.block(id);
        let is_padding = address >= block.end() && id + 1 < self.floors.len();
        if block.address == address { Some(id) } else { is_padding.then(|| id + 1) }
    }

    /// Counts the edge, or a short way that runs on through blocks which other tools do not cut.
    fn walk(&mut self, mut from: BlockId, to: BlockId, count: u64) -> Option<()> {
        let (graph, mut way) = (self.graph, SmallVec::<[usize; 4]>::new());
        while graph.edge(from, to).is_none() {
            let block = graph.cfg.block(from);
            let next = block.next.filter(|&next| block.exit == Exit::Fall || self.is_lone_jump(next))?;
            way.push(graph.edge(from, next).filter(|_| way.len() < 3)?);
            from = next;
        }
        way.into_iter().chain(graph.edge(from, to)).for_each(|edge| add(&mut self.edges[edge], count));
        Some(())
    }

    pub fn is_lone_jump(&self, id: BlockId) -> bool {
        let block = self.graph.cfg.block(id);
        matches!(block.exit, Exit::Jump { .. }) && block.instructions == 1 && !block.is_target
    }

    /// `None` if the code has no such transfer.
    pub(super) fn branch(&mut self, from: OldAddr, to: Option<OldAddr>, count: u64) -> Option<()> {
        self.has_branches = true;
        let (cfg, program) = (self.graph.cfg, self.graph.program);
        let id = cfg.block_containing(from)?;
        let block = cfg.block(id);
        if from >= block.end() && block.exit != Exit::Fall {
            // The transfer into this padding has counted the edge.
            return Some(());
        }
        let inside = to.and_then(|to| self.block_from(to));
        let is_elsewhere = |address| program.region_at(address) != program.region_at(from);
        let may_enter =
            |call: &Inst| inside == Some(BlockId::ENTRY) && (!call.flow.is_direct() || Some(call.target) == to);
        match (site_at(cfg, id, from).filter(|site| site.flow != Flow::Next), block.taken()) {
            (Some(site), _) if site.flow == Flow::Return => {
                add(&mut self.leaving[id], count);
                return Some(());
            }
            // The source of an edge may happen to be a call.
            (Some(site), _) if site.flow.is_call() && (inside.is_none() || may_enter(site)) => {
                return self.call(id, from, to, count);
            }
            (Some(site), Some(taken))
                if site.flow.is_direct() && is_elsewhere(site.target) && to.is_none_or(is_elsewhere) =>
            {
                return self.walk(id, taken, count);
            }
            // A branch over a `lock` prefix is part of one instruction.
            (None, _) if to == Some(from + 3) && from + 3 < block.end() => return Some(()),
            (None, _) if self.precision == Precision::Instruction && block.exit != Exit::Fall => return None,
            _ => {}
        }
        match inside {
            Some(to) if self.walk(id, to, count).is_some() => {}
            Some(to) if block.exit == Exit::Indirect && cfg.block(to).arrivals.contains(Arrivals::LABEL) => {
                self.jumps.push(EdgeProfile { from: id, to, count });
            }
            Some(to) if to != BlockId::ENTRY => return None,
            _ => self.call(id, from, to, count)?,
        }
        Some(())
    }

    fn call(&mut self, block: BlockId, from: OldAddr, to: Option<OldAddr>, count: u64) -> Option<()> {
        let (cfg, program) = (self.graph.cfg, self.graph.program);
        let named = to.and_then(|to| program.function_at(to));
        let stays = |site: &Inst| site.flow.is_direct_jump() && cfg.block(block).taken().is_some();
        let mut sites = cfg.sites(block).iter().filter(|site| is_transfer(site) && !stays(site));
        let could_reach = |site: &&Inst| named.is_none() || !site.flow.is_direct() || callee(program, site) == named;
        let exact = site_at(cfg, block, from).filter(|site| is_transfer(site) && !stays(site));
        let site = exact.or_else(|| sites.find(could_reach).filter(|_| self.precision != Precision::Instruction))?;
        if !site.flow.is_call() {
            add(&mut self.leaving[block], count);
        }
        if named == Some(cfg.function) {
            add(&mut self.entries, count);
        }
        // Whatever the profile calls it, a direct call goes where it goes.
        match callee(program, site).or(named.filter(|_| !site.flow.is_direct())) {
            Some(callee) => self.calls.push(CallCount { block, site: site.address, callee, count }),
            None => self.floors[block] = self.floors[block].max(count),
        }
        Some(())
    }

    /// `None` if control cannot run straight through this code.
    pub(super) fn run(&mut self, from: OldAddr, to: Option<OldAddr>, count: u64) -> Option<()> {
        let cfg = self.graph.cfg;
        let first = self.block_from(from).or(cfg.block_containing(from))?;
        let last = cfg.block_containing(to?).filter(|&last| last >= first)?;
        let passed = (first.index()..last.index()).map(BlockId::new);
        passed.clone().try_for_each(|block| cfg.block(block).next.map(drop))?;
        passed.for_each(|block| _ = self.walk(block, block + 1, count));
        self.floors[first] = self.floors[first].max(count);
        Some(())
    }

    /// Anything else that comes from outside is a return.
    pub(super) fn arrival(&mut self, to: OldAddr, count: u64) {
        let cfg = self.graph.cfg;
        if let Some(block) = cfg.block_at(to).filter(|&block| block != BlockId::ENTRY && cfg.block(block).is_target) {
            add(&mut self.floors[block], count);
        }
    }

    pub(super) fn raise_floors_to_calls(&mut self) {
        self.calls.sort_by_key(|call| call.site);
        for calls in self.calls.chunk_by(|a, b| a.site == b.site) {
            let floor = &mut self.floors[calls[0].block];
            *floor = total(calls.iter().map(|call| call.count)).max(*floor);
        }
    }

    /// The counts, if the transfers are only a sample.
    pub fn sampled(self) -> FunctionCounts {
        match self.sight {
            Sight::Traces => self.into_seen(),
            Sight::Transfers { branches, calls } => self.infer(branches, calls),
        }
    }

    /// A trace starts and ends anywhere, so flow is not conserved. Making it so would invent edges.
    fn into_seen(mut self) -> FunctionCounts {
        let (graph, cfg) = (self.graph, self.graph.cfg);
        let (mut inflow, mut outflow) = self.flows();
        let entry = BlockId::ENTRY;
        let entries = self.entries.max(outflow[entry].max(self.floors[entry]).saturating_sub(inflow[entry]));
        add(&mut inflow[entry], entries);
        let count = |id: BlockId, inflow: &ByBlock<u64>, outflow: &ByBlock<u64>| {
            inflow[id].max(outflow[id]).max(self.floors[id])
        };
        // The return from a call or system call that ends its block starts a run, and so passes no edge.
        for id in cfg.ids().filter(|&id| cfg.block(id).exit == Exit::Fall) {
            for (edge, to) in graph.edges_from(id) {
                let unexplained = count(to, &inflow, &outflow) - inflow[to];
                let returns = unexplained.min(count(id, &inflow, &outflow) - outflow[id]);
                [&mut self.edges[edge], &mut inflow[to], &mut outflow[id]]
                    .into_iter()
                    .for_each(|sum| add(sum, returns));
            }
        }
        let mut counts = FunctionCounts::new(graph, entries, cfg.map(|id| count(id, &inflow, &outflow)), &self.edges);
        counts.calls.clear();
        self.finish(counts)
    }

    /// What enters and what leaves each block, calls of the function aside.
    pub fn flows(&self) -> (ByBlock<u64>, ByBlock<u64>) {
        let (mut inflow, mut outflow) = (self.graph.for_each_block(0), self.leaving.clone());
        let jumps = self.jumps.iter().map(|edge| ((edge.from, edge.to), &edge.count));
        for ((from, to), &count) in self.graph.edges().zip(&self.edges).chain(jumps) {
            add(&mut outflow[from], count);
            add(&mut inflow[to], count);
        }
        (inflow, outflow)
    }

    /// A transfer that was never seen is cold only if the recording has any of its kind.
    fn infer(self, sees_branches: bool, sees_calls: bool) -> FunctionCounts {
        let (graph, cfg, mut evidence) = (self.graph, self.graph.cfg, Evidence::new(self.graph));
        if self.entries > 0 {
            evidence.entries = Known::Count(self.entries, SURE / 2);
        }
        let known = |((from, to), &count): ((BlockId, BlockId), &u64)| match count {
            0 if sees_branches && cfg.block(from).is_branch() && cfg.block(from).next != Some(to) => Known::Count(0, 1),
            0 => Known::Nothing,
            _ => Known::Count(count, SURE),
        };
        evidence.edges = graph.edges().zip(&self.edges).map(known).collect();
        evidence.blocks = cfg.map(|id| match self.floors[id] {
            0 if sees_calls && cfg.sites(id).iter().any(|site| site.flow == Flow::Call) => Known::Count(0, 1),
            1.. if cfg.has_call(id) => Known::Count(self.floors[id], SURE),
            _ => Known::Nothing,
        });
        let mut counts = evidence.infer();
        counts.blocks.iter_mut().zip(&self.floors).for_each(|(count, &floor)| *count = floor.max(*count));
        self.finish(counts)
    }

    /// Adds what the graph does not show.
    pub fn finish(self, mut counts: FunctionCounts) -> FunctionCounts {
        let listed = RangeMap::new(self.calls);
        counts.calls.retain(|call| !listed.has_start(call.site));
        counts.calls.extend(listed.into_vec());
        counts.edges.extend(self.jumps);
        FunctionCounts { is_estimate: false, ..counts }
    }
}
