//! The copy of one function with its counters. Blocks keep their order.

use super::callees::Callees;
use super::flow::FlowGraph;
use super::runtime;
use crate::arch::{Flags, Flow, Inst, RESERVATION, Space};
use crate::link::{Assembled, Body, Destination, Door, Label};
use crate::profile::BlockProfile;
use crate::profile::counters::{CallPlan, FunctionMap, LabelPlan, SitePlan};
use crate::program::{Arrivals, BlockId, Callee, Cfg, Exit, OUTSIDE, Pin, Program};

pub struct Copy {
    pub code: Assembled,
    pub counters: u32,
    /// The function's part of the counter map.
    pub record: Vec<u8>,
    /// A guess at how many pairs of indirect site and target it will report.
    pub expected_pairs: u64,
}

/// A counter in a block of its own, for an edge that has no other place for one.
struct Stub {
    label: Label,
    arc: u32,
    to: Destination,
    live: Flags,
    is_indirect_target: bool,
}

struct Writer<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    callees: &'p Callees<'p>,
    is_atomic: bool,
    graph: FlowGraph,
    /// The number of each arc's counter, if it has one.
    counters: Vec<u32>,
    /// For each block, the counted arc that is the only way into it, unless the arc's source does the counting.
    counted_on_arrival: Vec<Option<u32>>,
    body: Body<'p>,
    /// `None` once written.
    stubs: Vec<Option<Stub>>,
    /// For each block, the last of the stubs that lead to it.
    last_stubs: Vec<Option<u32>>,
    /// The labels for those ways into blocks that do not lead to the block's own.
    doors: rustc_hash::FxHashMap<(u32, BlockId), Label>,
    calls: Vec<CallPlan>,
    sites: Vec<(BlockId, u32, Label)>,
}

/// In place of a table's index in the key of a door.
const FROM_OUTSIDE: u32 = u32::MAX;

pub fn with_counters<'p>(
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    callees: &'p Callees<'p>,
    is_atomic: bool,
) -> Result<Copy, Pin> {
    let graph = FlowGraph::new(cfg, callees);
    let mut total = 0;
    let counters = graph.arcs.iter().map(|arc| {
        total += u32::from(arc.is_counted);
        total.wrapping_sub(1)
    });
    let mut writer = Writer {
        program,
        cfg,
        callees,
        is_atomic,
        counters: counters.collect(),
        graph,
        counted_on_arrival: vec![None; cfg.blocks.len()],
        body: Body::new(program, cfg),
        stubs: Vec::new(),
        last_stubs: vec![None; cfg.blocks.len()],
        doors: Default::default(),
        calls: Vec::new(),
        sites: Vec::new(),
    };
    writer.choose_arrival_counters();
    let foreign_entry = writer.write_entry();
    cfg.ids().for_each(|id| writer.write_block(id));
    (0..writer.stubs.len()).for_each(|index| writer.write_stub(index));

    let Writer { body, doors, graph, calls, sites, .. } = writer;
    let door = |door, id| {
        let by_table = if let Door::Table(table) = door { doors.get(&(table, id)) } else { None };
        let is_own_edge = matches!(door, Door::Table(table) if cfg.tables[table as usize].has_one_jump);
        match by_table.or(doors.get(&(FROM_OUTSIDE, id)).filter(|_| !is_own_edge)) {
            Some(_) if id == 0 && door == Door::Foreign => foreign_entry,
            found => found.copied().unwrap_or(Label(id)),
        }
    };
    let (mut code, offsets) = body.assemble(&[], Vec::new(), door)?;
    if !program.has_probes(cfg.function) && !callees.names_own_frames {
        code.forget_origins();
    }
    code.align(16);
    let offset_of = |label: Label| offsets[label.0 as usize].map_or(0, |target| target.value as u32);
    let labels = cfg.ids().filter(|&id| id != 0 && cfg.block(id).arrivals.has(Arrivals::LABEL));
    let map = FunctionMap {
        identity: super::identity(program, cfg.function, cfg.hash),
        blocks: cfg
            .blocks
            .iter()
            .map(|b| BlockProfile { offset: b.offset, instructions: b.instructions, hash: b.hash, count: 0 })
            .collect(),
        arcs: graph.arcs,
        calls,
        sites: sites
            .into_iter()
            .map(|(block, offset, label)| SitePlan { block, offset, new_offset: offset_of(label) })
            .collect(),
        labels: labels
            .map(|block| LabelPlan {
                block,
                old_address: cfg.block(block).address,
                new_offset: offset_of(door(Door::Foreign, block)),
            })
            .collect(),
    };
    let jumps = cfg.blocks.iter().filter(|block| block.exit == Exit::Indirect).count();
    let expected_pairs = (map.sites.len() + (jumps * map.labels.len()).min(1 << 13)) as u64;
    Ok(Copy { code, counters: total, record: map.encode(), expected_pairs })
}

impl Writer<'_> {
    fn marker(&self, address: u64) -> u64 {
        let bytes = self.program.elf.bytes_from(address).unwrap_or_default();
        self.program.isa.landing_marker(bytes) as u64
    }

    /// Starts a way into the block at `old` that indirect transfers may take. The block's own marker follows later.
    fn write_marker(&mut self, old: u64) {
        let marker = old..old + self.marker(old);
        let undo = self.program.isa.undo_marker(self.program.bytes(marker.clone()));
        self.body.copy(marker.clone(), &[]);
        self.body.add(marker.end, |code| code.put(undo));
    }

    fn is_counted(&self, arc: u32) -> bool {
        self.graph.arcs[arc as usize].is_counted
    }

    fn choose_arrival_counters(&mut self) {
        for (arc, index) in self.graph.arcs.iter().zip(0..).skip(1).filter(|(arc, _)| arc.is_counted) {
            let Some(block) = self.cfg.blocks.get(arc.to as usize) else { continue };
            if self.graph.has_one_way_in(arc.to) && self.marker(block.address) == 0 {
                self.counted_on_arrival[arc.to as usize] = Some(index);
            }
        }
    }

    fn count(&mut self, arc: u32, old: u64, live: Flags) {
        // A store here could make an exclusive one fail forever. The spanning tree all but always spares such arcs.
        if live & RESERVATION != 0 {
            return;
        }
        let counter = Space::Variables.at(8 * u64::from(self.counters[arc as usize]));
        self.body.add(old, |code| self.program.isa.count(code, counter, live, self.is_atomic));
    }

    /// Whether the arc has a counter that its target does not take care of.
    fn needs_own_counter(&self, arc: u32) -> bool {
        let to = self.graph.arcs[arc as usize].to as usize;
        self.is_counted(arc) && self.counted_on_arrival.get(to).is_none_or(|counted| *counted != Some(arc))
    }

    fn check_process(&mut self, old: u64) {
        self.body.add(old, |code| self.program.isa.call_routine(code, runtime::ATTACH));
    }

    /// Whatever comes from old code or another binary first makes sure that the process has its counters.
    fn write_entry(&mut self) -> Label {
        let block = self.cfg.block(0);
        let (foreign, direct) = (self.body.label(block.address), self.body.label(block.address));
        self.body.place(foreign);
        self.write_marker(block.address);
        if block.live_flags == 0 {
            self.check_process(block.address);
        }
        self.body.place(direct);
        self.count(0, block.address, block.live_flags);
        self.doors.insert((FROM_OUTSIDE, 0), direct);
        foreign
    }

    fn stub(&mut self, arc: u32, to: Destination, live: Flags, is_indirect_target: bool) -> Label {
        let label = self.body.label(self.body.old_address(to));
        if let Destination::Label(Label(block)) = to {
            self.last_stubs[block as usize] = Some(self.stubs.len() as u32);
        }
        self.stubs.push(Some(Stub { label, arc, to, live, is_indirect_target }));
        label
    }

    fn stub_to_block(&mut self, arc: u32, from: u32) {
        let id = self.graph.arcs[arc as usize].to;
        if let Some(block) = self.cfg.blocks.get(id as usize).filter(|_| self.needs_own_counter(arc)) {
            let label = self.stub(arc, Destination::Label(Label(id)), block.live_flags, true);
            self.doors.insert((from, id), label);
        }
    }

    fn write_stub(&mut self, index: usize) {
        let Some(stub) = self.stubs[index].take() else { return };
        let old = self.body.old_address(stub.to);
        self.body.place(stub.label);
        if stub.is_indirect_target {
            self.write_marker(old);
        }
        self.count(stub.arc, old, stub.live);
        self.body.jump(stub.to, None);
    }

    fn write_block(&mut self, id: BlockId) {
        let (cfg, block) = (self.cfg, self.cfg.block(id));
        if let Some(arc) = self.graph.door(id).filter(|_| id != 0) {
            self.stub_to_block(arc, FROM_OUTSIDE);
        }
        // Where nothing runs on into the block, one stub can, and needs no jump.
        if let Some(stub) = self.last_stubs[id as usize].filter(|_| id != 0 && cfg.block(id - 1).next != id) {
            self.write_stub(stub as usize);
        }
        self.body.place(Label(id));
        if let Some(arc) = self.counted_on_arrival[id as usize] {
            self.count(arc, block.address, block.live_flags);
        }
        let terminator = cfg.terminator(id);
        let sites = &cfg.sites(id)[..cfg.sites(id).len() - usize::from(terminator.is_some())];
        let (mut done, mut first_site) = (block.address, 0);
        for (index, call) in
            sites.iter().enumerate().filter(|(_, site)| matches!(site.flow, Flow::Call | Flow::IndirectCall))
        {
            self.body.copy(done..call.address, &sites[first_site..index]);
            self.note_transfer(id, call, None, self.program.flags_needed_by(self.program.callee(call)));
            self.body.copy(call.address..call.end(), &sites[index..=index]);
            (done, first_site) = (call.end(), index + 1);
            let returns_flags =
                || self.program.isa.habits(self.program.elf.bytes_from(call.end()).unwrap_or_default()).reads_flags;
            if self.callees.may_fork(call) && !returns_flags() && self.marker(call.end()) == 0 {
                self.check_process(call.end());
            }
        }
        self.body.copy(done..terminator.map_or(block.end(), |last| last.address), &sites[first_site..]);
        self.write_exit(id);
    }

    /// Lists a call or jump with a known callee, and makes any other report where it goes.
    fn note_transfer(&mut self, id: BlockId, inst: &Inst, arc: Option<u32>, live: Flags) {
        let offset = (inst.address - self.cfg.block(id).address) as u32;
        match self.program.callee(inst) {
            Callee::Known(address) => {
                let callee = self.program.function_at(address);
                self.calls.extend(callee.map(|callee| CallPlan { block: id, offset, callee: callee.0, arc }));
            }
            Callee::Unknown if !inst.flow.is_direct() => {
                let (isa, bytes) = (self.program.isa, self.program.bytes(inst.address..inst.end()));
                if let Some(site) =
                    self.body.add(inst.address, |code| isa.record(code, inst, bytes, runtime::RECORD, live))
                {
                    self.sites.push((id, offset, self.body.label_inside_added(site)));
                }
            }
            _ => {}
        }
    }

    fn write_exit(&mut self, id: BlockId) {
        let (cfg, block) = (self.cfg, self.cfg.block(id));
        let outside = cfg.ids().end;
        let arc_to = |writer: &Self, to: BlockId| {
            writer.graph.exits(id).find(|&arc| writer.graph.arcs[arc as usize].to == to.min(outside))
        };
        let counter_to = |writer: &Self, to: BlockId| arc_to(writer, to).filter(|&arc| writer.needs_own_counter(arc));
        let live_at = |to: BlockId| match to {
            OUTSIDE => self.program.flags_needed_outside(cfg, id),
            _ => cfg.block(to).live_flags,
        };
        let Some(last) = cfg.terminator(id) else { return self.run_on(id, counter_to(self, block.next)) };
        match block.exit {
            Exit::Branch if block.taken == block.next && block.next != OUTSIDE => {
                self.run_on(id, counter_to(self, block.next))
            }
            Exit::Branch => {
                let mut taken = self.body.taken(id);
                if block.taken == OUTSIDE {
                    self.note_transfer(id, last, arc_to(self, OUTSIDE), 0);
                }
                if let Some(arc) = counter_to(self, block.taken) {
                    taken = Destination::Label(self.stub(arc, taken, live_at(block.taken), false));
                }
                let next = self.body.label(last.end());
                self.body.branch((last.address, last.len), last.condition(), [taken, Destination::Label(next)], false);
                self.body.place(next);
                self.run_on(id, counter_to(self, block.next));
            }
            Exit::Table => {
                self.graph.exits(id).for_each(|arc| self.stub_to_block(arc, block.taken));
                self.body.copy(last.address..last.end(), std::slice::from_ref(last));
            }
            _ => {
                let live = live_at(block.taken);
                if let Some(arc) = counter_to(self, block.taken) {
                    self.count(arc, last.address, live);
                }
                if block.taken == OUTSIDE && matches!(block.exit, Exit::Jump | Exit::Indirect) {
                    self.note_transfer(id, last, None, live);
                }
                match block.exit {
                    Exit::Jump => self.body.jump(self.body.taken(id), Some(last)),
                    _ => self.body.copy(last.address..last.end(), std::slice::from_ref(last)),
                }
                self.body.resume_after_trap(id);
            }
        }
    }

    fn run_on(&mut self, id: BlockId, arc: Option<u32>) {
        let next = self.body.next(id);
        if let Some((arc, block)) = arc.zip(self.cfg.blocks.get(self.cfg.block(id).next as usize)) {
            self.count(arc, block.address, block.live_flags);
        }
        self.body.jump(next, None);
    }
}
