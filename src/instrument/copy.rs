//! The copy of one function with its counters. Blocks keep their order.

use oxc_index::IndexVec;
use rustc_hash::FxHashMap;

use super::callees::{Callees, Handover, marker_size};
use super::checks::{Checks, Reporter};
use super::dispatch::{self, MatrixPlan};
use super::flow::{ArcId, FlowGraph};
use crate::address::OldAddr;
use crate::arch::count::{CounterChange, Spot, Technique};
use crate::arch::{Flags, Inst, Target};
use crate::link::{Assembled, Body, Destination, EntryKind, Label, Likelier};
use crate::map::Origin;
use crate::profile::counters::{CallPlan, FAVOURITE_WORDS, FunctionMap, LabelPlan, SitePlan};
use crate::profile::{BlockProfile, Identity};
use crate::program::{BlockId, Callee, Cfg, Exit, Pin, Program, TableId};

pub struct CountingCopy {
    pub code: Assembled,
    pub counters: u32,
    /// The function's part of the counter map.
    pub record: Vec<u8>,
    /// A guess at how many pairs of indirect site and target it will report.
    pub expected_pairs: u64,
}

/// A counter in a block of its own, for an edge that has no other place for one.
struct EdgeStub {
    label: Label,
    arc: ArcId,
    to: Destination,
    live: Flags,
    is_indirect_target: bool,
}

struct CopyWriter<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    callees: &'p Callees<'p>,
    technique: Technique,
    graph: FlowGraph,
    interpreter: MatrixPlan,
    /// For each block, the counted arc that is the only way into it, unless the arc's source does the counting.
    counted_on_arrival: IndexVec<BlockId, Option<ArcId>>,
    body: Body<'p>,
    /// `None` once written.
    stubs: Vec<Option<EdgeStub>>,
    /// For each block, the last of the stubs that lead to it.
    last_stubs: IndexVec<BlockId, Option<usize>>,
    /// The labels for those ways into blocks that do not lead to the block's own: from a table, or else from outside.
    entries: FxHashMap<(Option<TableId>, BlockId), Label>,
    calls: Vec<CallPlan>,
    checks: Checks<'p>,
}

pub fn with_counters<'p>(
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    callees: &'p Callees<'p>,
    technique: Technique,
) -> Result<CountingCopy, Pin> {
    let interpreter = MatrixPlan::find(program, cfg);
    let graph = FlowGraph::new(cfg, callees, &interpreter);
    let counters = graph.counters + interpreter.counters();
    let mut writer = CopyWriter {
        program,
        cfg,
        callees,
        technique,
        graph,
        interpreter,
        counted_on_arrival: cfg.map(|_| None),
        body: Body::new(program, cfg),
        stubs: Vec::new(),
        last_stubs: cfg.map(|_| None),
        entries: Default::default(),
        calls: Vec::new(),
        checks: Checks::new(callees, cfg, technique, counters),
    };
    writer.choose_arrival_counters();
    let foreign_entry = writer.write_entry();
    cfg.ids().for_each(|id| writer.write_block(id));
    (0..writer.stubs.len()).for_each(|index| writer.write_stub(index));
    writer.checks.write_slow_paths(&mut writer.body);

    let CopyWriter { body, entries, graph, interpreter, calls, checks, .. } = writer;
    let label_of = |kind, id| {
        let table = if let EntryKind::Table(table) = kind { Some(table) } else { None };
        let is_own_edge = table.is_some_and(|table| cfg.tables[table].has_one_jump);
        match entries.get(&(table, id)).or(entries.get(&(None, id)).filter(|_| !is_own_edge)) {
            Some(_) if id == BlockId::ENTRY && kind == EntryKind::Foreign => foreign_entry,
            found => found.copied().unwrap_or(id.into()),
        }
    };
    let (mut code, offsets) = body.assemble(&[], Vec::new(), label_of)?;
    if !program.has_probes(cfg.function) && !callees.names_own_frames {
        code.forget_origins();
    }
    code.align(16);
    let offset_of = |label: Label| offsets[label].map_or(0, |place| place.offset);
    let site = |&Reporter { block, offset, label }| SitePlan { block, offset, new_offset: label.map_or(0, offset_of) };
    let map = FunctionMap {
        identity: Identity::of(program.function(cfg.function), cfg.hash),
        blocks: cfg.map(|id| BlockProfile::of(cfg.block(id), 0)),
        arcs: graph.stored_arcs(),
        branches: graph.branches.iter().map(|branch| branch.block).collect(),
        calls,
        sites: checks.reporters.iter().map(site).collect(),
        favourites: checks.favourites(),
        labels: dispatch::labels(cfg)
            .map(|block| LabelPlan {
                block,
                old_address: cfg.block(block).address,
                new_offset: offset_of(label_of(EntryKind::Foreign, block)),
            })
            .collect(),
        jumps: interpreter.jumps,
    };
    let jumps = cfg.blocks.iter().filter(|block| block.exit == Exit::Indirect).count() - map.jumps.len();
    let as_target = usize::from(program.is_held(cfg.entry()));
    let expected_pairs = (as_target + map.sites.len() + (jumps * map.labels.len()).min(1 << 13)) as u64;
    Ok(CountingCopy {
        code,
        counters: counters + FAVOURITE_WORDS * map.favourites,
        record: map.encode(),
        expected_pairs,
    })
}

impl<'p> CopyWriter<'p> {
    /// Starts a way into the block at `old` that indirect transfers may take. The block's own marker follows later.
    fn write_marker(&mut self, old: OldAddr) {
        let marker = old..old + marker_size(self.program, old);
        let undo = self.program.isa.undo_marker(self.program.bytes(marker.clone()));
        self.body.copy(marker.clone(), &[]);
        self.body.add(marker.end, |code| code.put(undo));
    }

    fn choose_arrival_counters(&mut self) {
        for (id, arc) in self.graph.arcs.iter_enumerated().skip(1).filter(|(_, arc)| arc.counter.is_some()) {
            if let Some(to) = arc.to.filter(|&to| {
                self.graph.has_one_way_in(to) && marker_size(self.program, self.cfg.block(to).address) == 0
            }) {
                self.counted_on_arrival[to] = Some(id);
            }
        }
    }

    fn change_counter(&mut self, counter: u32, change: CounterChange, old: OldAddr, live: Flags) {
        // A store here could make an exclusive one fail forever. The spanning tree all but always spares such arcs.
        if !live.contains(Flags::RESERVATION) {
            let spot = Spot { elf: self.program.elf, next: old, live, has_handlers: self.cfg.handlers.is_some() };
            let word = Target::Variables(8 * counter);
            self.body.add(old, |code| self.program.isa.count(code, word, change, spot, self.technique));
        }
    }

    /// How the matrix counts the arc, if it does.
    fn in_matrix(&self, id: ArcId) -> Option<CounterChange> {
        let arc = self.graph.arcs[id];
        self.interpreter.arriving(arc.to.filter(|_| arc.from.is_none())?)
    }

    fn count(&mut self, arc: ArcId, old: OldAddr, live: Flags) {
        if let Some(change) = self.in_matrix(arc) {
            self.change_counter(self.graph.counters, change, old, live);
        } else if let Some(counter) = self.graph.arcs[arc].counter {
            self.change_counter(counter, CounterChange::AddOne, old, live);
        }
    }

    /// Whether the arc has a counter that its target does not take care of.
    fn needs_own_counter(&self, id: ArcId) -> bool {
        let arc = self.graph.arcs[id];
        (arc.counter.is_some() || self.in_matrix(id).is_some())
            && arc.to.is_none_or(|to| self.counted_on_arrival[to] != Some(id))
    }

    fn write_entry(&mut self) -> Label {
        let block = self.cfg.block(BlockId::ENTRY);
        let [foreign, direct] = [(); 2].map(|()| self.body.label(Origin::at(block.address)));
        self.body.place(foreign);
        self.write_marker(block.address);
        self.checks.enter(&mut self.body);
        self.body.place(direct);
        self.count(ArcId::new(0), block.address, block.live_flags);
        self.entries.insert((None, BlockId::ENTRY), direct);
        foreign
    }

    /// Plans a stub for an arc. Indirect transfers may come to it unless it is on the way of a `branch`.
    fn stub(&mut self, arc: ArcId, branch: Option<&Inst>, live: Flags) -> Label {
        let block = self.graph.arcs[arc].to;
        let to = Destination::block_or(block, branch.map(|branch| branch.target).unwrap_or_default());
        let label = self.body.label(self.body.origin(to));
        block.into_iter().for_each(|block| self.last_stubs[block] = Some(self.stubs.len()));
        self.stubs.push(Some(EdgeStub { label, arc, to, live, is_indirect_target: branch.is_none() }));
        label
    }

    fn stub_to_block(&mut self, arc: ArcId, table: Option<TableId>) {
        if let Some(id) = self.graph.arcs[arc].to.filter(|_| self.needs_own_counter(arc)) {
            let label = self.stub(arc, None, self.cfg.block(id).live_flags);
            self.entries.insert((table, id), label);
        }
    }

    fn write_stub(&mut self, index: usize) {
        let Some(stub) = self.stubs[index].take() else { return };
        let old = self.body.origin(stub.to).at;
        self.body.place(stub.label);
        if stub.is_indirect_target {
            self.write_marker(old);
        }
        self.count(stub.arc, old, stub.live);
        self.body.jump(stub.to, None);
    }

    fn write_block(&mut self, id: BlockId) {
        let (cfg, block) = (self.cfg, self.cfg.block(id));
        if let Some(arc) = self.graph.entry(id).filter(|_| id != BlockId::ENTRY) {
            self.stub_to_block(arc, None);
        }
        // Where nothing runs on into the block, one stub can, and needs no jump.
        if let Some(stub) = self.last_stubs[id].filter(|_| id != BlockId::ENTRY && cfg.block(id - 1).next != Some(id)) {
            self.write_stub(stub);
        }
        self.body.place(id.into());
        if let Some(arc) = self.counted_on_arrival[id] {
            self.count(arc, block.address, block.live_flags);
        }
        let (sites, code) = cfg.body(id);
        let (mut done, mut first_site) = (block.address, 0);
        for (index, call) in sites.iter().enumerate().filter(|(_, site)| site.flow.is_call()) {
            self.body.copy(done..call.address, &sites[first_site..index]);
            let (program, handover) = (self.program, self.callees.of(call));
            self.note_transfer(id, handover, None, || program.flags_needed_by(handover.callee));
            self.body.copy(call.code(), &sites[index..=index]);
            (done, first_site) = (call.end(), index + 1);
            self.checks.after_call(&mut self.body, handover);
        }
        if let Some((branch, counter)) = self.graph.branch_counter(id) {
            self.change_counter(counter, CounterChange::AddOne, branch.place, branch.live);
        }
        self.body.copy(done..code.end, &sites[first_site..]);
        self.write_exit(id);
    }

    /// Lists a call or jump with a known callee, and makes any other report where it goes.
    fn note_transfer(&mut self, block: BlockId, handover: Handover<'p>, arc: Option<ArcId>, live: impl Fn() -> Flags) {
        let inst = handover.inst;
        if !inst.flow.is_branch() {
            self.checks.before(&mut self.body, handover, &live);
        }
        let offset = (inst.address - self.cfg.block(block).address) as u32;
        if let Some(callee) = handover.function {
            self.calls.push(CallPlan { block, offset, callee, arc: arc.map(|arc| arc.raw().get()) });
        } else if matches!(handover.callee, Callee::Unknown) && !inst.flow.is_direct() {
            self.checks.report(&mut self.body, Reporter { block, offset, label: None }, inst, live());
        }
    }

    fn write_exit(&mut self, id: BlockId) {
        let (cfg, block) = (self.cfg, self.cfg.block(id));
        let arc_to = |to| self.graph.exits(id).find(|&arc| self.graph.arcs[arc].to == to);
        let [taken, next] = [block.taken(), block.next].map(|to| arc_to(to).filter(|&arc| self.needs_own_counter(arc)));
        let live =
            || block.taken().map_or_else(|| self.program.flags_needed_outside(cfg, id), |to| cfg.block(to).live_flags);
        let Some(last) = cfg.terminator(id) else { return self.run_on(id, next) };
        let to = Destination::block_or(block.taken(), last.target);
        match block.exit {
            Exit::Branch { to: Some(to), .. } if block.next == Some(to) => self.run_on(id, next),
            Exit::Branch { condition, .. } => {
                let (leaving, stub) = (arc_to(None), taken.map(|arc| (arc, live())));
                if block.jumps_out() {
                    self.note_transfer(id, self.callees.of(last), leaving, Flags::empty);
                }
                let to = stub.map_or(to, |(arc, live)| Destination::Label(self.stub(arc, Some(last), live)));
                let behind = self.body.label(Origin::at(last.end()));
                self.body.branch(last, condition, [to, Destination::Label(behind)], Likelier::Taken);
                self.body.place(behind);
                self.run_on(id, next);
            }
            Exit::Table(table) => {
                self.graph.exits(id).for_each(|arc| self.stub_to_block(arc, Some(table)));
                self.body.copy(last.code(), &[*last]);
            }
            exit => {
                let live = live();
                taken.into_iter().for_each(|arc| self.count(arc, last.address, live));
                if let Some(change) = self.interpreter.leaving(id) {
                    self.change_counter(self.graph.counters, change, last.address, live);
                } else if block.jumps_out() || exit == Exit::Indirect {
                    self.note_transfer(id, self.callees.of(last), None, || live);
                }
                match exit {
                    Exit::Jump { .. } => self.body.jump(to, Some(last)),
                    _ => self.body.copy(last.code(), &[*last]),
                }
                self.body.resume_after_trap(id);
            }
        }
    }

    fn run_on(&mut self, id: BlockId, arc: Option<ArcId>) {
        let block = self.cfg.block(id);
        if let Some((arc, next)) = arc.zip(block.next.map(|next| self.cfg.block(next))) {
            self.count(arc, next.address, next.live_flags);
        }
        self.body.jump(Destination::block_or(block.next, block.end()), None);
    }
}
