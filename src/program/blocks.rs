//! Builds the graph of a function: marks where blocks start, cuts them, and connects them.

use std::cell::RefCell;

use oxc_index::IndexVec;
use smallvec::SmallVec;

use super::cfg::{Arrivals, Block, BlockHash, BlockId, Cfg, Exit, JumpTable};
use super::dispatch::{self, Dispatches};
use super::functions::FunctionId;
use super::handlers::Personality;
use super::hash;
use super::load::Program;
use super::pin::Pin;
use super::pins::Pins;
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::{Decoded, Flags, Flow, Inst, Reference, TableKind};
use crate::unwind::lsda::Handlers;

/// Buffers that a thread reuses from one function to the next.
#[derive(Default)]
struct Buffers {
    decoded: Decoded,
    /// For each byte of the function: [`LEADER`] and the kinds of arrival.
    marks: Vec<u8>,
    /// For each byte that starts a block, its number.
    numbers: Vec<Option<BlockId>>,
    /// For each block, the flags that pass through it untouched.
    kept_flags: IndexVec<BlockId, Flags>,
}

const LEADER: u8 = 0x80;
/// A tracing probe, whose `nop` is no padding.
const PROBE: u8 = 0x40;

thread_local!(static BUFFERS: RefCell<Buffers> = RefCell::default());

impl Program<'_> {
    pub fn cfg(&self, id: FunctionId, pins: &Pins) -> Result<Cfg, Pin> {
        pins[id].map_or_else(|| BUFFERS.with_borrow_mut(|buffers| self.build_cfg(id, buffers)), Err)
    }

    fn build_cfg(&self, id: FunctionId, buffers: &mut Buffers) -> Result<Cfg, Pin> {
        let mut cfg = Cfg {
            function: id,
            blocks: RangeMap::default(),
            tables: IndexVec::new(),
            handlers: self.handlers(id)?,
            hash: 0,
            live_after_indirect: Flags::empty(),
            sites: Vec::new(),
            regions: SmallVec::new(),
        };
        buffers.decoded.insts.clear();
        buffers.decoded.hashes.clear();
        let mut size = 0u32;
        for code in self.code_of(id) {
            self.isa.decode(self.bytes(code.clone()), code.start, &self.absolute_addresses(), &mut buffers.decoded);
            cfg.regions.push((code.clone(), size));
            size += code.size() as u32;
        }
        self.elf.note_reading(size.into());
        let mut dispatches = dispatch::resolve(self, self.function(id), &buffers.decoded.insts)?;
        buffers.marks.clear();
        buffers.marks.resize(size as usize, 0);
        buffers.numbers.resize(buffers.numbers.len().max(size as usize), None);
        self.mark_leaders(&cfg, &dispatches, buffers)?;
        settle_mirrors(&cfg, &mut dispatches, buffers);
        self.cut_blocks(&mut cfg, buffers);
        connect(&mut cfg, &dispatches, &buffers.numbers);
        leave_system_calls(&mut cfg)?;
        self.ensure_no_hidden_entry(&cfg, &dispatches)?;
        self.find_live_flags(&mut cfg, &buffers.kept_flags);
        cfg.hash = hash::of_function(&cfg.blocks);
        Ok(cfg)
    }

    /// Code that nothing leads to, and that some number may name, is where a fault handler resumes. Such a handler
    /// knows the faulting instruction by its address. Where labels are held, such code is reached by adding to one.
    fn ensure_no_hidden_entry(&self, cfg: &Cfg, dispatches: &Dispatches) -> Result<(), Pin> {
        let unreached = cfg.blocks.windows(2).filter(|pair| pair[0].next.is_none() && !pair[1].is_target);
        let is_named =
            |at: OldAddr| self.references.suspected.contains(at) || !self.references.held.starting_at(at).is_empty();
        for block in unreached.map(|pair| &pair[1]) {
            if is_named(block.address) {
                return Err(Pin::InteriorAddress);
            } else if !dispatches.loose_labels.is_empty()
                && block.exit != Exit::Stop
                && !self.isa.is_padding(self.bytes(block.code()))
            {
                return Err(Pin::ComputedJump);
            }
        }
        Ok(())
    }

    fn mark_leaders(&self, cfg: &Cfg, dispatches: &Dispatches, buffers: &mut Buffers) -> Result<(), Pin> {
        let marks = &mut buffers.marks;
        for &probe in cfg.regions.iter().flat_map(|(code, _)| self.references.probes.within(code)) {
            cfg.offset_of(probe).into_iter().for_each(|offset| marks[offset as usize] |= PROBE);
        }
        let mut mark = |address: OldAddr, arrivals: Arrivals| {
            if let Some(offset) = cfg.offset_of(address) {
                marks[offset as usize] |= LEADER | arrivals.bits();
            }
        };
        mark(cfg.regions[0].0.start, Arrivals::ENTERED);
        for (code, _) in &cfg.regions {
            mark(code.start, Arrivals::empty());
            let foreign =
                self.references.links.within(code).iter().filter(|link| self.owner(link.from) != cfg.function);
            foreign.for_each(|link| mark(link.to, Arrivals::ENTERED));
            let symbols = self.code.names.within(&(code.start + 1..code.end));
            let entries = symbols
                .iter()
                .filter(|name| name.is_function && self.references.instruction_starts.contains(name.address));
            entries.for_each(|name| mark(name.address, Arrivals::ENTERED));
        }
        let jumps = buffers.decoded.insts.iter().filter(|inst| inst.flow.is_direct_jump());
        jumps.clone().for_each(|inst| mark(inst.target, Arrivals::empty()));
        // A linker avoids an erratum by moving an instruction out to a stub, which jumps back into old code.
        let is_stub = |address| self.region_at(address).is_none_or(|region| !self.is_bounded(region));
        let detours = jumps.filter(|jump| self.references.suspected.contains(jump.end()) && is_stub(jump.target));
        for jump in detours.filter(|jump| self.isa.may_replace_instruction(jump)) {
            mark(jump.end(), Arrivals::ENTERED | Arrivals::HELD);
        }
        let system_calls = buffers.decoded.insts.iter().filter(|inst| inst.flow == Flow::System);
        system_calls.for_each(|call| mark(call.end(), Arrivals::ENTERED | Arrivals::HELD));
        for table in &dispatches.tables {
            let arrivals = if table.only_jump.is_some() { Arrivals::empty() } else { Arrivals::LABEL };
            table.targets.iter().for_each(|&target| mark(target, arrivals));
        }
        // A switch forms the address that its entries count from, so a table of labels cannot name another for it.
        let switches = cfg.regions.iter().flat_map(|(code, _)| self.tables.switches.within(code));
        let bases: RangeMap<_> = switches.map(|found| found.switch.base).collect();
        let absolute = dispatches.tables.iter().filter(|table| table.found.kind == TableKind::Absolute);
        let formed = absolute.flat_map(|table| table.targets).filter(|&&target| bases.has_start(target));
        formed.for_each(|&label| mark(label, Arrivals::HELD));
        dispatches.loose_labels.iter().for_each(|&label| mark(label, Arrivals::LABEL | Arrivals::HELD));
        for pad in cfg.handlers.iter().flat_map(|handlers| handlers.call_sites.iter()).filter_map(|site| site.pad) {
            if !self.references.instruction_starts.contains(pad) || cfg.offset_of(pad).is_none() {
                return Err(Pin::OddExceptionTable);
            }
            mark(pad, Arrivals::LANDING_PAD);
        }
        Ok(())
    }

    fn cut_blocks(&self, cfg: &mut Cfg, buffers: &mut Buffers) {
        let Buffers { decoded: Decoded { insts, hashes }, marks, numbers, kept_flags } = buffers;
        kept_flags.clear();
        let tracked_flags = self.isa.abi().tracked_flags;
        let (mut blocks, mut index, mut offset) = (Vec::new(), 0, 0);
        while let Some(first) = insts.get(index) {
            let is_padding = |inst: &Inst, offset: usize| inst.flow == Flow::Nop && marks[offset] & PROBE == 0;
            if is_padding(first, offset) && marks[offset] & LEADER == 0 {
                (index, offset) = (index + 1, offset + usize::from(first.len));
                continue;
            }
            numbers[offset] = Some(BlockId::new(blocks.len()));
            let mut block = Block {
                address: first.address,
                len: first.len.into(),
                offset: offset as u32,
                instructions: 1,
                first_site: cfg.sites.len() as u32,
                next: None,
                hash: BlockHash::default(),
                exit: Exit::Fall,
                arrivals: Arrivals::from_bits_truncate(marks[offset]),
                live_flags: Flags::empty(),
                is_target: marks[offset] & LEADER != 0,
            };
            let (start, mut kept) = (index, tracked_flags);
            for inst in &insts[start..] {
                if index > start && marks[offset] & LEADER != 0 {
                    break;
                }
                if !is_padding(inst, offset) {
                    (block.len, block.instructions) = ((inst.end() - block.address) as u32, (index - start) as u32 + 1);
                }
                (index, offset) = (index + 1, offset + usize::from(inst.len));
                block.live_flags |= inst.flags_read & kept;
                kept -= inst.flags_written;
                if !matches!(inst.flow, Flow::Next | Flow::Nop) || inst.reference != Reference::None {
                    cfg.sites.push(*inst);
                }
                if !kept.is_empty() && inst.flow.is_call() {
                    block.live_flags |= kept & self.flags_needed_by(self.callee(inst));
                    kept = Flags::empty();
                }
                if inst.flow.ends_block() || inst.flow == Flow::System {
                    block.exit = exit_of(inst.flow);
                    break;
                }
            }
            block.hash = hash::of_block(self, &hashes[start..index], &cfg.sites[block.first_site as usize..]);
            kept_flags.push(kept);
            blocks.push(block);
        }
        blocks.shrink_to_fit();
        cfg.blocks = RangeMap::new(blocks);
        cfg.sites.shrink_to_fit();
    }

    fn handlers(&self, id: FunctionId) -> Result<Option<Box<Handlers>>, Pin> {
        if self.has_personality(id, Personality::Untested) {
            return Err(Pin::UnknownPersonality);
        }
        let mut fdes: SmallVec<[_; 2]> =
            self.function(id).regions.iter().filter_map(|&region| self.fde(region)).collect();
        if fdes.iter().all(|fde| fde.lsda.is_none()) {
            return Ok(None);
        }
        if fdes.len() > 1 && self.has_personality(id, Personality::ComparesTables) {
            return Err(Pin::OddExceptionTable);
        }
        fdes.sort_by_key(|fde| fde.code.start);
        let mut handlers = Box::<Handlers>::default();
        for fde in fdes {
            handlers.add(self.elf, fde).map_err(|_| Pin::OddExceptionTable)?;
        }
        Ok(Some(handlers))
    }
}

/// The instructions that a mirror replaces become one site. If something jumps among them, the switch does without.
fn settle_mirrors(cfg: &Cfg, dispatches: &mut Dispatches, Buffers { marks, decoded, .. }: &mut Buffers) {
    for table in &mut dispatches.tables {
        let Some(mirror) = &table.mirror else { continue };
        let Some((start, jump)) = cfg.offset_of(mirror.start).zip(cfg.offset_of(mirror.switch.jump)) else { continue };
        if marks[start as usize + 1..=jump as usize].iter().all(|&mark| mark == 0) {
            let first = decoded.insts.partition_point(|inst| cfg.offset_of(inst.address) < Some(start));
            let replaced = decoded.insts[first..].iter_mut().take_while(|inst| inst.address < mirror.switch.jump);
            replaced.for_each(|inst| inst.reference = Reference::None);
        } else {
            (table.mirror, table.only_jump) = (None, None);
            let labels = table.targets.iter().filter_map(|&target| cfg.offset_of(target));
            labels.for_each(|offset| marks[offset as usize] |= Arrivals::LABEL.bits());
        }
    }
}

fn exit_of(flow: Flow) -> Exit {
    match flow {
        Flow::Jump | Flow::System => Exit::Jump { to: None },
        Flow::Branch(condition) => Exit::Branch { to: None, condition },
        Flow::IndirectJump => Exit::Indirect,
        Flow::Return => Exit::Return,
        _ => Exit::Stop,
    }
}

fn connect(cfg: &mut Cfg, dispatches: &Dispatches, numbers: &[Option<BlockId>]) {
    // Every target inside the function was marked as a leader, so its number is fresh.
    let number = |cfg: &Cfg, address: OldAddr| numbers[cfg.offset_of(address)? as usize];
    for id in cfg.ids() {
        let taken = cfg.terminator(id).filter(|last| last.flow.is_direct()).and_then(|last| number(cfg, last.target));
        let starts_region = |next: &Block| cfg.regions.binary_search_by_key(&next.offset, |region| region.1).is_ok();
        let has_next = cfg.blocks.get(id.index() + 1).is_some_and(|next| !starts_region(next));
        let block = &mut cfg.blocks[id.index()];
        if let Exit::Jump { to } | Exit::Branch { to, .. } = &mut block.exit {
            *to = taken;
        }
        block.next = (has_next && block.runs_off()).then(|| id + 1);
    }
    for table in &dispatches.tables {
        // An absolute entry that names the function itself is a pointer like any other.
        let is_label = |&entry: &BlockId| entry != BlockId::ENTRY || table.found.kind != TableKind::Absolute;
        let entries: Vec<_> = table.targets.iter().map(|&target| number(cfg, target).filter(is_label)).collect();
        let mut targets: Vec<_> = entries.iter().copied().flatten().collect();
        targets.sort_unstable();
        targets.dedup();
        if let Some(id) = table.only_jump.and_then(|jump| cfg.block_containing(jump)) {
            cfg.blocks[id.index()].exit = Exit::Table(cfg.tables.next_idx());
            if let Some(mirror) = &table.mirror {
                let last = cfg.block(id).first_site as usize + cfg.sites(id).len() - 1;
                let site = &mut cfg.sites[last];
                (site.address, site.len) = (mirror.start, (site.end() - mirror.start) as u8);
                site.reference = Reference::Dispatch;
            }
        }
        cfg.tables.push(JumpTable {
            address: table.found.address,
            kind: table.found.kind,
            base: table.found.base,
            entries,
            targets,
            has_one_jump: table.only_jump.is_some(),
            mirror: table.mirror.clone(),
        });
    }
}

/// Filters and signal handlers may know a system call by its address, so it runs only in old code. To the graph it is
/// a jump that leaves for its own address, and what follows is entered from outside.
fn leave_system_calls(cfg: &mut Cfg) -> Result<(), Pin> {
    if cfg.terminator(BlockId::ENTRY).is_some_and(|last| last.flow == Flow::System) {
        return Err(Pin::SystemCall);
    }
    for call in cfg.sites.iter_mut().filter(|site| site.flow == Flow::System) {
        (call.flow, call.target) = (Flow::Jump, call.address);
    }
    Ok(())
}
