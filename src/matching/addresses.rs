//! Counts by address, whichever format they came from, put onto blocks and edges.
//!
//! Other tools cut blocks a little differently. To BOLT, padding can be a block, a `jmp` after a `jcc` is not one,
//! and a `.cold` part is another function. Its instrumentation also has known errors where such a part rejoins its
//! parent: the jump back is written as if it went to the entry, and the edges into that point are missing. So a
//! direct jump is believed to go where its instruction says, and an edge that BOLT cannot report follows from the
//! flow through its source.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::counts::{Counts, graph_of};
use super::graph::Graph;
use super::inference::{Evidence, Known, SAMPLE_WEIGHT, SURE, infer};
use super::odds::Lore;
use super::target::{Target, is_call, is_transfer};
use super::{CallCount, callees};
use crate::arch::Flow;
use crate::profile::{self, EdgeProfile, Sample, Span, add};
use crate::program::{Arrivals, BlockId, Cfg, Exit, FunctionId, OUTSIDE};

/// About how many instructions run for each transfer that a profile counts.
pub const INSTRUCTIONS_PER_BRANCH: f64 = 5.0;

/// Link-time addresses of the target.
#[derive(Default)]
pub struct Observations {
    pub branches: Vec<Span>,
    pub runs: Vec<Span>,
    pub samples: Vec<Sample>,
    /// Counted, not sampled.
    pub is_exact: bool,
    /// A branch's source may be anywhere in its block.
    pub is_vague: bool,
    pub tolerance: Tolerance,
}

/// How many transfers may fit no edge before a function counts as changed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Tolerance {
    /// There is a better way to read a changed function.
    None,
    /// A sampler is sometimes wrong, and BOLT reads some jump tables past their end.
    #[default]
    Few,
    /// The counts were translated from rewritten code, which has transfers of its own.
    Any,
}

pub struct Placed {
    pub counts: Counts,
    /// If not, the function has changed, and its counts are a guess from its entries.
    pub fits: bool,
}

#[derive(Default)]
struct Own {
    /// Those that start in the function.
    branches: Vec<Span>,
    /// Those that come from elsewhere.
    arrivals: Vec<Span>,
    runs: Vec<Span>,
    samples: Vec<Sample>,
}

impl Observations {
    /// By function id.
    pub fn place(&self, target: &Target) -> Vec<Placed> {
        let owner = |address| target.program.function_containing(address);
        let mut functions: FxHashMap<FunctionId, Own> = FxHashMap::default();
        for branch in self.branches.iter().filter(|branch| branch.count > 0) {
            let (from, to) = (owner(branch.from), owner(branch.to));
            if let Some(from) = from {
                functions.entry(from).or_default().branches.push(*branch);
            }
            if let Some(to) = to.filter(|_| to != from) {
                functions.entry(to).or_default().arrivals.push(*branch);
            }
        }
        for (run, function) in self.runs.iter().filter_map(|run| Some((run, owner(run.from)?))) {
            functions.entry(function).or_default().runs.push(*run);
        }
        for (sample, function) in self.samples.iter().filter_map(|sample| Some((sample, owner(sample.at)?))) {
            functions.entry(function).or_default().samples.push(*sample);
        }
        let mut functions: Vec<_> = functions.into_iter().collect();
        functions.sort_by_key(|function| function.0);
        functions.into_par_iter().map(|(id, own)| self.place_function(target, id, &own)).collect()
    }

    fn place_function(&self, target: &Target, id: FunctionId, own: &Own) -> Placed {
        let entry = target.program.function(id).address;
        let entries = own
            .arrivals
            .iter()
            .filter(|branch| branch.to == entry)
            .fold(0, |sum: u64, branch| sum.saturating_add(branch.count));
        let Ok(cfg) = target.cfg(id) else {
            let branches: f64 = own.branches.iter().map(|branch| branch.count as f64 * INSTRUCTIONS_PER_BRANCH).sum();
            let samples: f64 = own.samples.iter().map(|sample| sample.count as f64 * SAMPLE_WEIGHT as f64).sum();
            return Placed { counts: Counts::pinned(id, entries, (branches + samples) as u64), fits: true };
        };
        let graph = graph_of(cfg);
        if !own.samples.is_empty() {
            return Placed { counts: from_samples(target, cfg, &graph, &own.samples), fits: true };
        }
        let mut tally = Tally::new(target, cfg, &graph, self.is_vague, entries);
        let misfits = own.branches.iter().filter(|branch| tally.branch(branch).is_none()).count()
            + own.runs.iter().filter(|run| tally.run(run).is_none()).count();
        own.arrivals.iter().for_each(|branch| tally.arrival(branch));
        let fits = match self.tolerance {
            Tolerance::None => misfits == 0,
            Tolerance::Few => 8 * misfits <= own.branches.len() + own.runs.len(),
            Tolerance::Any => true,
        };
        let guess = || callees::guess(target, id, entries, &Lore::default(), |_| Vec::new());
        // BOLT writes nothing from inside a function whose flow it could not work out.
        let is_silent = self.is_exact && own.branches.is_empty() && cfg.block(0).exit == Exit::Branch;
        let counts = match () {
            () if !fits && self.tolerance == Tolerance::None => Counts::pinned(id, 0, 0),
            () if !fits || is_silent => guess(),
            () if self.is_exact => tally.exact(),
            () => tally.sampled(),
        };
        Placed { counts, fits }
    }
}

fn from_samples(target: &Target, cfg: &Cfg, graph: &Graph, samples: &[Sample]) -> Counts {
    let mut hits = vec![0; cfg.blocks.len()];
    for (block, sample) in samples.iter().filter_map(|sample| Some((cfg.block_containing(sample.at)?, sample))) {
        add(&mut hits[block as usize], sample.count);
    }
    let odds = Lore::default().odds(target, cfg, graph, &[]);
    infer(
        target,
        cfg,
        graph,
        &Evidence { blocks: hits.into_iter().map(Known::Samples).collect(), ..Evidence::none(graph, odds) },
    )
}

struct Tally<'a> {
    target: &'a Target<'a>,
    cfg: &'a Cfg,
    graph: &'a Graph,
    is_vague: bool,
    entries: u64,
    /// By the graph's edge numbers.
    edges: Vec<u64>,
    /// What each block is known to have run at least, apart from its edges.
    floors: Vec<u64>,
    /// What leaves the function from each block's end.
    leaving: Vec<u64>,
    jumps: Vec<EdgeProfile>,
    calls: Vec<CallCount>,
}

impl<'a> Tally<'a> {
    fn new(target: &'a Target<'a>, cfg: &'a Cfg, graph: &'a Graph, is_vague: bool, entries: u64) -> Self {
        let (edges, floors) = (vec![0; graph.edge_count()], vec![0; graph.len()]);
        let (jumps, calls) = Default::default();
        Tally { target, cfg, graph, is_vague, entries, edges, leaving: floors.clone(), floors, jumps, calls }
    }

    /// The block that starts at `address`, or that the padding there leads to.
    fn block_from(&self, address: u64) -> Option<BlockId> {
        let id = self.cfg.block_containing(address)?;
        let block = self.cfg.block(id);
        if block.address == address {
            Some(id)
        } else {
            Some(id + 1).filter(|&next| address >= block.end() && (next as usize) < self.graph.len())
        }
    }

    fn edge(&self, from: BlockId, to: BlockId) -> Option<usize> {
        let successors = self.graph.successors(from);
        let position = if successors.len() > 2 {
            successors.binary_search(&to).ok()
        } else {
            successors.iter().position(|&next| next == to)
        };
        Some(self.graph.edges_from(from).start + position?)
    }

    /// Counts the edge, or a short way that runs on through blocks which other tools do not cut.
    fn walk(&mut self, mut from: BlockId, to: BlockId, count: u64) -> Option<()> {
        let mut way = smallvec::SmallVec::<[usize; 4]>::new();
        while self.edge(from, to).is_none() {
            let block = self.cfg.block(from);
            let runs_on = block.exit == Exit::Fall || (block.next != OUTSIDE && self.is_lone_jump(block.next));
            way.push(self.edge(from, block.next).filter(|_| runs_on && way.len() < 3)?);
            from = block.next;
        }
        way.into_iter().chain(self.edge(from, to)).for_each(|edge| add(&mut self.edges[edge], count));
        Some(())
    }

    fn is_lone_jump(&self, id: BlockId) -> bool {
        let block = self.cfg.block(id);
        block.exit == Exit::Jump && block.instructions == 1 && !block.is_target
    }

    /// `None` if the code has no such transfer.
    fn branch(&mut self, &Span { from, to, count }: &Span) -> Option<()> {
        let (cfg, program) = (self.cfg, self.target.program);
        let id = cfg.block_containing(from)?;
        let block = cfg.block(id);
        if from >= block.end() && block.exit != Exit::Fall {
            // The line into this padding has counted the edge.
            return Some(());
        }
        let site = cfg.sites(id).iter().find(|site| site.address == from && site.flow != Flow::Next);
        let inside = cfg.offset_of(to).and_then(|_| self.block_from(to));
        match site {
            Some(site) if site.flow == Flow::Return => {
                add(&mut self.leaving[id as usize], count);
                return Some(());
            }
            // The source of an edge may happen to be a call.
            Some(site)
                if is_call(site)
                    && !matches!(inside, Some(1..))
                    && (inside.is_none() || !site.flow.is_direct() || site.target == to) =>
            {
                return self.call(id, from, to, count);
            }
            Some(site)
                if site.flow.is_direct()
                    && block.taken != OUTSIDE
                    && program.region_at(site.target) != program.region_at(from)
                    && program.region_at(to) != program.region_at(from) =>
            {
                return self.walk(id, block.taken, count);
            }
            None if !self.is_vague && block.exit != Exit::Fall => return None,
            _ => {}
        }
        match inside {
            Some(to) if self.walk(id, to, count).is_some() => Some(()),
            Some(to) if block.exit == Exit::Indirect && cfg.block(to).arrivals.has(Arrivals::LABEL) => {
                self.jumps.push(EdgeProfile { from: id, to, count });
                Some(())
            }
            Some(1..) => None,
            _ => self.call(id, from, to, count),
        }
    }

    fn call(&mut self, block: BlockId, from: u64, to: u64, count: u64) -> Option<()> {
        let (cfg, program) = (self.cfg, self.target.program);
        let callee = program.function_at(to);
        let stays =
            |site: &&crate::arch::Inst| !is_call(site) && site.flow.is_direct() && cfg.block(block).taken != OUTSIDE;
        let mut sites = cfg.sites(block).iter().filter(|site| is_transfer(site) && !stays(site));
        let could_reach = |site: &&crate::arch::Inst| {
            callee.is_none() || !site.flow.is_direct() || self.target.callee(site) == callee
        };
        let site = sites
            .clone()
            .find(|site| site.address == from)
            .or_else(|| sites.find(could_reach).filter(|_| self.is_vague))?;
        if !is_call(site) {
            add(&mut self.leaving[block as usize], count);
        }
        if callee == Some(cfg.function) {
            add(&mut self.entries, count);
        }
        // Whatever the profile calls it, a direct call goes where it goes.
        match self.target.callee(site).or(callee.filter(|_| !site.flow.is_direct())) {
            Some(callee) => self.calls.push(CallCount { block, site: site.address, callee, count }),
            None => self.floors[block as usize] = self.floors[block as usize].max(count),
        }
        Some(())
    }

    fn run(&mut self, run: &Span) -> Option<()> {
        let first = self.block_from(run.from).or(self.cfg.block_containing(run.from))?;
        let last = self.cfg.block_containing(run.to).filter(|&last| last >= first)?;
        if (first..last).any(|block| self.cfg.block(block).next == OUTSIDE) {
            return None;
        }
        for block in first..last {
            self.walk(block, block + 1, run.count);
        }
        self.floors[first as usize] = self.floors[first as usize].max(run.count);
        Some(())
    }

    /// Anything else that comes from outside is a return.
    fn arrival(&mut self, branch: &Span) {
        if let Some(block) = self.cfg.block_at(branch.to).filter(|&block| block > 0 && self.cfg.block(block).is_target)
        {
            add(&mut self.floors[block as usize], branch.count);
        }
    }

    fn raise_floors_to_calls(&mut self) {
        self.calls.sort_by_key(|call| call.site);
        for calls in self.calls.chunk_by(|a, b| a.site == b.site) {
            let floor = &mut self.floors[calls[0].block as usize];
            *floor = calls.iter().fold(0, |sum: u64, call| sum.saturating_add(call.count)).max(*floor);
        }
    }

    /// The blocks into which BOLT reports no edges.
    fn unreported(&self) -> Vec<bool> {
        let (cfg, program) = (self.cfg, self.target.program);
        let mut unreported: Vec<bool> = cfg
            .ids()
            .map(|id| self.is_lone_jump(id) || (id > 0 && cfg.block(id).arrivals.has(Arrivals::ENTERED)))
            .collect();
        if program.function(cfg.function).regions.len() > 1 {
            let region = |id: BlockId| program.region_at(cfg.block(id).address);
            for (from, &to) in cfg.ids().flat_map(|from| self.graph.successors(from).iter().map(move |to| (from, to))) {
                unreported[to as usize] |= region(from) != region(to);
            }
        }
        unreported
    }

    fn exact(mut self) -> Counts {
        self.raise_floors_to_calls();
        let (graph, unreported) = (self.graph, self.unreported());
        let (mut inflow, mut outflow) = (vec![0; graph.len()], self.leaving.clone());
        let direct = graph.blocks().flat_map(|from| graph.edges_from(from).map(move |edge| (from, edge)));
        let direct = direct.map(|(from, edge)| EdgeProfile { from, to: graph.target(edge), count: self.edges[edge] });
        for edge in direct.chain(self.jumps.iter().copied()) {
            add(&mut outflow[edge.from as usize], edge.count);
            add(&mut inflow[edge.to as usize], edge.count);
        }
        // BOLT counts a loop back to the first instruction among the entries.
        let fresh_flow = outflow[0].saturating_sub(inflow[0]);
        self.entries = if inflow[0] > 0 && fresh_flow > 0 { fresh_flow } else { self.entries.max(fresh_flow) };
        add(&mut inflow[0], self.entries);
        let mut blocks = vec![0; graph.len()];
        for id in graph.forward_order() {
            let (index, block) = (id as usize, self.cfg.block(id));
            blocks[index] = inflow[index].max(outflow[index]).max(self.floors[index]);
            let is_open = |&edge: &usize| {
                self.edges[edge] == 0 && (block.exit == Exit::Fall || unreported[graph.target(edge) as usize])
            };
            let Some(edge) = graph.edges_from(id).rev().find(is_open) else { continue };
            let to = graph.target(edge) as usize;
            let mut count = blocks[index] - outflow[index];
            // A call may not have returned, so the target has to show the flow too.
            if self.cfg.sites(id).iter().any(is_call) && graph.successors(to as u32).len() > 1
                || block.exit == Exit::Table
            {
                count = count.min(outflow[to].max(self.floors[to]).saturating_sub(inflow[to]));
            }
            self.edges[edge] = count;
            add(&mut inflow[to], count);
            blocks[to] = blocks[to].max(inflow[to]);
        }
        let counts = Counts::new(self.target, self.cfg, graph, self.entries, blocks, &self.edges);
        self.finish(Counts { is_estimate: false, ..counts })
    }

    fn sampled(mut self) -> Counts {
        self.raise_floors_to_calls();
        let odds = Lore::default().odds(self.target, self.cfg, self.graph, &[]);
        let mut evidence = Evidence::none(self.graph, odds);
        evidence.entries = Known::Count(self.entries, SURE / 2);
        // An edge that was never seen may still have run, and bare branches say nothing about running on.
        let known = |&count: &u64| Known::Count(count, if count > 0 { SURE } else { 1 });
        evidence.edges = self.edges.iter().map(known).collect();
        for id in self.cfg.ids() {
            if let Some(edge) = self
                .edge(id, self.cfg.block(id).next)
                .filter(|&edge| self.edges[edge] == 0 && self.floors[id as usize + 1] > 0)
            {
                evidence.edges[edge] = Known::Nothing;
            }
        }
        let mut counts = infer(self.target, self.cfg, self.graph, &evidence);
        counts.blocks.iter_mut().zip(&self.floors).for_each(|(count, &floor)| *count = floor.max(*count));
        self.finish(Counts { is_estimate: false, ..counts })
    }

    /// Adds what the graph does not show.
    fn finish(self, mut counts: Counts) -> Counts {
        counts.edges.extend(self.jumps);
        let is_listed = |site: u64| self.calls.binary_search_by_key(&site, |call| call.site).is_ok();
        counts.calls.retain(|call| !is_listed(call.site));
        counts.calls.extend(self.calls);
        counts
    }
}

/// Whether this is [`profile::OUTSIDE`], which is no address.
pub fn is_outside(address: u64) -> bool {
    address == profile::OUTSIDE
}
