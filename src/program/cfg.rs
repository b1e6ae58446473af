//! The control-flow graph of a function and its fragments.
//!
//! A call does not end a block, and we never assume that one does not return. A block holds a range of old bytes
//! and a list of the few instructions in it that cannot simply be copied.

use std::cell::RefCell;
use std::ops::Range;

use smallvec::SmallVec;

use super::dispatch::{self, Dispatches};
use super::{Callee, Function, FunctionId, Mirror, Pin, Program, hash};
use crate::arch::{ALL_FLAGS, Decoded, Flags, Flow, Inst, Reference, TableKind};
use crate::profile::BlockHash;
use crate::unwind::lsda::Handlers;

/// An index into [`Cfg::blocks`]. The entry is 0.
pub type BlockId = u32;

/// Stands for a target that is no block of the function.
pub const OUTSIDE: BlockId = BlockId::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Runs on into `next`.
    Fall,
    /// Jumps to `taken`.
    Jump,
    /// Goes to `taken` or `next`.
    Branch,
    /// The only jump through the table with the index `taken`.
    Table,
    /// Any other indirect jump: to a label of this function, or a tail call.
    Indirect,
    Return,
    Stop,
}

/// The ways into a block other than the graph's edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrivals(u8);

impl Arrivals {
    /// Other functions jump here or call here. True of the entry.
    pub const ENTERED: Self = Self(1);
    pub const LANDING_PAD: Self = Self(2);
    /// Any [`Exit::Indirect`] of the function may come here.
    pub const LABEL: Self = Self(4);
    /// The address is held outside the function's tables, so it has to keep its value.
    pub const HELD: Self = Self(8);

    pub fn has(self, kind: Self) -> bool {
        self.0 & kind.0 != 0
    }

    pub fn any(self) -> bool {
        self.0 != 0
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub address: u64,
    /// Without the padding that follows.
    pub len: u32,
    /// Bytes from the entry, counting the fragments as if they followed the function without gaps.
    pub offset: u32,
    pub instructions: u32,
    first_site: u32,
    pub taken: BlockId,
    pub next: BlockId,
    pub hash: BlockHash,
    pub exit: Exit,
    pub arrivals: Arrivals,
    /// The flags whose values on entry may be read.
    pub live_flags: Flags,
    /// Whether anything but running on from the block before leads here.
    pub is_target: bool,
}

impl Block {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.len)
    }
}

#[derive(Clone, Debug)]
pub struct Table {
    pub address: u64,
    pub kind: TableKind,
    /// The block of each entry, or [`OUTSIDE`].
    pub entries: Vec<BlockId>,
    /// The distinct blocks among the entries, sorted.
    pub targets: Vec<BlockId>,
    /// Whether an [`Exit::Table`] is the only jump through it. Otherwise its targets are labels.
    pub has_one_jump: bool,
    pub mirror: Option<Box<Mirror>>,
}

impl Table {
    /// Whether its entries cannot reach new code, so that old code comes back through jumps at their targets.
    pub fn keeps_entries(&self) -> bool {
        matches!(self.kind, TableKind::Offsets(_))
    }
}

#[derive(Clone, Debug)]
pub struct Cfg {
    pub function: FunctionId,
    /// Region by region, in address order within each.
    pub blocks: Vec<Block>,
    pub tables: Vec<Table>,
    pub handlers: Option<Box<Handlers>>,
    pub hash: u64,
    /// The flags that may be read after an [`Exit::Indirect`].
    pub live_after_indirect: Flags,
    sites: Vec<Inst>,
    /// The code of each region, and the offset of its start.
    regions: SmallVec<[(Range<u64>, u32); 2]>,
}

impl Cfg {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    pub fn ids(&self) -> Range<BlockId> {
        0..self.blocks.len() as BlockId
    }

    /// The block's calls, its instructions with a pc-relative operand, and the jump or return that ends it.
    pub fn sites(&self, id: BlockId) -> &[Inst] {
        let end = self.blocks.get(id as usize + 1).map_or(self.sites.len(), |next| next.first_site as usize);
        &self.sites[self.block(id).first_site as usize..end]
    }

    /// The instruction that ends the block, unless it runs on.
    pub fn terminator(&self, id: BlockId) -> Option<&Inst> {
        self.sites(id).last().filter(|_| self.block(id).exit != Exit::Fall)
    }

    /// The distinct blocks that the block's own edges lead to, the fall-through last.
    pub fn successors(&self, id: BlockId) -> impl Iterator<Item = BlockId> + Clone {
        let block = self.block(id);
        let (table, taken) = match block.exit {
            Exit::Table => (&self.tables[block.taken as usize].targets[..], OUTSIDE),
            _ => (&[][..], if block.taken == block.next { OUTSIDE } else { block.taken }),
        };
        table.iter().copied().chain([taken, block.next].into_iter().filter(|&to| to != OUTSIDE))
    }

    /// The offset of an address of the function, as [`Block::offset`] counts.
    pub fn offset_of(&self, address: u64) -> Option<u32> {
        let (code, offset) = self.regions.iter().find(|(code, _)| code.contains(&address))?;
        Some(offset + (address - code.start) as u32)
    }

    /// The block that holds `address`, or that the padding there follows.
    pub fn block_containing(&self, address: u64) -> Option<BlockId> {
        let offset = self.offset_of(address)?;
        Some(self.blocks.partition_point(|block| block.offset <= offset).checked_sub(1)? as BlockId)
    }

    pub fn block_at(&self, address: u64) -> Option<BlockId> {
        self.block_containing(address).filter(|&id| self.block(id).address == address)
    }

    /// `first`, and the blocks behind it that start before `end`.
    pub fn blocks_in(&self, first: BlockId, end: u64) -> impl Iterator<Item = BlockId> {
        (first..self.ids().end)
            .take_while(move |&id| (self.block(first).address..end).contains(&self.block(id).address))
    }

    /// The addresses of the landing pads that exceptions in this old code go to.
    pub fn pads_of(&self, code: Range<u64>) -> impl Iterator<Item = u64> {
        let sites = self.handlers.as_ref().map_or(&[][..], |handlers| &handlers.call_sites);
        let later = &sites[sites.partition_point(|site| site.code.end <= code.start)..];
        later.iter().take_while(move |site| site.code.start < code.end).map(|site| site.pad).filter(|&pad| pad != 0)
    }

    /// The landing pads that exceptions in the block go to.
    pub fn landing_pads(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        self.pads_of(self.block(id).address..self.block(id).end()).filter_map(|pad| self.block_at(pad))
    }
}

/// Buffers that a thread reuses from one function to the next.
#[derive(Default)]
struct Scratch {
    decoded: Decoded,
    /// For each byte of the function: [`LEADER`] and the kinds of arrival.
    marks: Vec<u8>,
    /// For each byte that starts a block, its number.
    numbers: Vec<BlockId>,
    /// For each block, the flags that pass through it untouched.
    kept_flags: Vec<Flags>,
}

const LEADER: u8 = 0x80;
/// A tracing probe, whose `nop` is no padding.
const PROBE: u8 = 0x40;

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Program<'_> {
    pub fn cfg(&self, id: FunctionId) -> Result<Cfg, Pin> {
        let function = self.function(id);
        if let Some(pin) = function.pinned {
            return Err(pin);
        }
        SCRATCH.with_borrow_mut(|scratch| self.build_cfg(id, function, scratch))
    }

    fn build_cfg(&self, id: FunctionId, function: &Function, scratch: &mut Scratch) -> Result<Cfg, Pin> {
        let mut cfg = Cfg {
            function: id,
            blocks: Vec::new(),
            tables: Vec::new(),
            handlers: self.handlers(function)?,
            hash: 0,
            live_after_indirect: 0,
            sites: Vec::new(),
            regions: SmallVec::new(),
        };
        scratch.decoded.insts.clear();
        scratch.decoded.hashes.clear();
        let mut size = 0u32;
        for &region in &function.regions {
            let code = self.region(region).code.clone();
            self.isa.decode(self.bytes(code.clone()), code.start, &self.absolute_addresses(), &mut scratch.decoded);
            let len = (code.end - code.start) as u32;
            cfg.regions.push((code, size));
            size += len;
        }
        let mut dispatches = dispatch::resolve(self, function, &scratch.decoded.insts)?;
        scratch.marks.clear();
        scratch.marks.resize(size as usize, 0);
        scratch.numbers.resize(scratch.numbers.len().max(size as usize), 0);
        self.mark_leaders(&cfg, function, &dispatches, scratch)?;
        settle_mirrors(&cfg, &mut dispatches, scratch);
        self.cut_blocks(&mut cfg, scratch);
        connect(&mut cfg, &dispatches, &scratch.numbers);
        self.ensure_no_hidden_entry(&cfg, !dispatches.loose_labels.is_empty())?;
        self.find_live_flags(&mut cfg, function, &scratch.kept_flags);
        cfg.hash = hash::of_function(&cfg.blocks);
        Ok(cfg)
    }

    /// Code that nothing leads to, and that some number may name, is where a fault handler resumes. Such a handler
    /// knows the faulting instruction by its address. Where labels are held, such code is reached by adding to one.
    fn ensure_no_hidden_entry(&self, cfg: &Cfg, has_loose_labels: bool) -> Result<(), Pin> {
        let unreached = cfg.blocks.windows(2).filter(|pair| pair[0].next == OUTSIDE && !pair[1].is_target);
        let is_named =
            |at: u64| self.references.suspected.contains(at) || !self.references.holders(&(at..at + 1)).is_empty();
        for block in unreached.map(|pair| &pair[1]) {
            if is_named(block.address) {
                return Err(Pin::InteriorAddress);
            } else if has_loose_labels
                && block.exit != Exit::Stop
                && !self.isa.is_padding(self.bytes(block.address..block.end()))
            {
                return Err(Pin::ComputedJump);
            }
        }
        Ok(())
    }

    fn mark_leaders(
        &self,
        cfg: &Cfg,
        function: &Function,
        dispatches: &Dispatches,
        scratch: &mut Scratch,
    ) -> Result<(), Pin> {
        let marks = &mut scratch.marks;
        for &probe in cfg.regions.iter().flat_map(|(code, _)| super::within(&self.references.probes, code, |&at| at)) {
            cfg.offset_of(probe).into_iter().for_each(|offset| marks[offset as usize] |= PROBE);
        }
        let mut mark = |address: u64, arrivals: u8| {
            if let Some(offset) = cfg.offset_of(address) {
                marks[offset as usize] |= LEADER | arrivals;
            }
        };
        mark(function.address, Arrivals::ENTERED.0);
        for (code, _) in &cfg.regions {
            mark(code.start, 0);
            let foreign = self.references.links_into(code).iter().filter(|link| self.owner(link.from) != cfg.function);
            foreign.for_each(|link| mark(link.to, Arrivals::ENTERED.0));
            let symbols = super::within(&self.code.names, &(code.start + 1..code.end), |name| name.address);
            let entries = symbols
                .iter()
                .filter(|name| name.is_function && self.references.instruction_starts.contains(name.address));
            entries.for_each(|name| mark(name.address, Arrivals::ENTERED.0));
        }
        let jumps = scratch.decoded.insts.iter().filter(|inst| matches!(inst.flow, Flow::Jump | Flow::Branch));
        jumps.clone().for_each(|inst| mark(inst.target, 0));
        if self.isa.abi().has_errata {
            // A linker avoids an erratum by moving an instruction out to a stub, which jumps back into old code.
            let is_stub = |address| self.region_at(address).is_none_or(|region| self.fde(region).is_none());
            let detours = jumps.filter(|inst| self.references.suspected.contains(inst.end()) && is_stub(inst.target));
            detours.for_each(|inst| mark(inst.end(), Arrivals::ENTERED.0 | Arrivals::HELD.0));
        }
        for table in &dispatches.tables {
            let arrivals = if table.only_jump.is_some() { 0 } else { Arrivals::LABEL.0 };
            table.targets.iter().for_each(|&target| mark(target, arrivals));
        }
        // A switch forms the address that its entries count from, so a table of labels cannot name another for it.
        let mut bases: Vec<_> = self.switch_bases(function).collect();
        bases.sort_unstable();
        let absolute = dispatches.tables.iter().filter(|table| table.found.kind == TableKind::Absolute);
        let formed = absolute.flat_map(|table| table.targets).filter(|target| bases.binary_search(target).is_ok());
        formed.for_each(|&label| mark(label, Arrivals::HELD.0));
        dispatches.loose_labels.iter().for_each(|&label| mark(label, Arrivals::LABEL.0 | Arrivals::HELD.0));
        for site in cfg.handlers.iter().flat_map(|handlers| &handlers.call_sites).filter(|site| site.pad != 0) {
            if !self.references.instruction_starts.contains(site.pad) || cfg.offset_of(site.pad).is_none() {
                return Err(Pin::OddExceptionTable);
            }
            mark(site.pad, Arrivals::LANDING_PAD.0);
        }
        Ok(())
    }

    fn cut_blocks(&self, cfg: &mut Cfg, scratch: &mut Scratch) {
        let Scratch { decoded: Decoded { insts, hashes }, marks, numbers, kept_flags } = scratch;
        kept_flags.clear();
        let tracked_flags = self.isa.abi().tracked_flags;
        let (mut index, mut offset) = (0, 0);
        while let Some(first) = insts.get(index) {
            let is_padding = |inst: &Inst, offset: usize| inst.flow == Flow::Nop && marks[offset] & PROBE == 0;
            if is_padding(first, offset) && marks[offset] & LEADER == 0 {
                (index, offset) = (index + 1, offset + usize::from(first.len));
                continue;
            }
            numbers[offset] = cfg.blocks.len() as BlockId;
            let mut block = Block {
                address: first.address,
                len: first.len.into(),
                offset: offset as u32,
                instructions: 1,
                first_site: cfg.sites.len() as u32,
                taken: OUTSIDE,
                next: OUTSIDE,
                hash: BlockHash::default(),
                exit: Exit::Fall,
                arrivals: Arrivals(marks[offset] & !(LEADER | PROBE)),
                live_flags: 0,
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
                block.live_flags |= inst.flags_read() & kept;
                kept &= !inst.flags_overwritten();
                if !matches!(inst.flow, Flow::Next | Flow::Nop) || inst.reference != Reference::None {
                    cfg.sites.push(*inst);
                }
                if kept != 0 && matches!(inst.flow, Flow::Call | Flow::IndirectCall) {
                    block.live_flags |= kept & self.flags_needed_by(self.callee(inst));
                    kept = 0;
                }
                if inst.flow.ends_block() {
                    block.exit = exit_of(inst.flow);
                    break;
                }
            }
            block.hash = hash::of_block(self, &hashes[start..index], &cfg.sites[block.first_site as usize..]);
            kept_flags.push(kept);
            cfg.blocks.push(block);
        }
        cfg.blocks.shrink_to_fit();
        cfg.sites.shrink_to_fit();
    }

    /// By the calling convention a function needs no flags, but assembly code has conventions of its own.
    pub fn flags_needed_by(&self, callee: Callee) -> Flags {
        let address = match callee {
            Callee::Known(address) => address,
            Callee::Unknown if self.passes_flags_by_pointer() => return ALL_FLAGS,
            _ => return 0,
        };
        let is_entry = |&region: &_| self.region(region).code.start == address && self.fde(region).is_some();
        match self.region_at(address).filter(is_entry) {
            Some(region) if !self.conduct(region).habits.reads_flags && self.references.called.contains(address) => 0,
            Some(region) if !self.conduct(region).habits.reads_flags && self.has_function_name(region) => 0,
            _ => ALL_FLAGS,
        }
    }

    /// Whether flags are passed to or from a function through a pointer somewhere, so that any indirect call may.
    pub fn passes_flags_by_pointer(&self) -> bool {
        self.references.passes_flags_by_pointer
    }

    /// Whether callers read the flags that the code at `address` returns with.
    fn returns_flags(&self, address: u64) -> bool {
        self.region_at(address).is_some_and(|region| self.references.returning_flags.binary_search(&region).is_ok())
    }

    /// The flags that may be read after control leaves the function from the end of a block.
    pub fn flags_needed_outside(&self, cfg: &Cfg, id: BlockId) -> Flags {
        let block = cfg.block(id);
        let by_callers =
            if self.returns_flags(cfg.blocks[0].address) || self.passes_flags_by_pointer() { ALL_FLAGS } else { 0 };
        let runs_off = matches!(block.exit, Exit::Fall | Exit::Branch) && block.next == OUTSIDE;
        match (block.exit, cfg.terminator(id)) {
            _ if runs_off => ALL_FLAGS,
            (Exit::Return, _) => by_callers,
            (Exit::Indirect, Some(jump)) => {
                by_callers | cfg.live_after_indirect | self.flags_needed_by(self.callee(jump))
            }
            (Exit::Jump | Exit::Branch, Some(jump)) if block.taken == OUTSIDE => {
                by_callers | self.flags_needed_by(self.callee(jump))
            }
            _ => 0,
        }
    }

    fn find_live_flags(&self, cfg: &mut Cfg, function: &Function, kept: &[Flags]) {
        let has_indirect = function.regions.iter().any(|&region| self.conduct(region).has_indirect_jump);
        let mut open: Vec<_> =
            cfg.ids().rev().filter(|&id| kept[id as usize] & !cfg.block(id).live_flags != 0).collect();
        // Liveness only grows. Chains of blocks that keep the flags are short, but a hostile one must not cost
        // quadratic time, so after a few rounds whatever is undecided counts as live.
        const ROUNDS: usize = 12;
        for round in 0..=ROUNDS {
            if has_indirect {
                let labels = cfg.blocks.iter().filter(|block| block.arrivals.has(Arrivals::LABEL));
                cfg.live_after_indirect = labels.fold(0, |live, block| live | block.live_flags);
            }
            let mut has_changed = false;
            open.retain(|&id| {
                let unknown = if round >= ROUNDS - 1 { ALL_FLAGS } else { self.flags_needed_outside(cfg, id) };
                let after = cfg.successors(id).fold(unknown, |live, to| live | cfg.block(to).live_flags);
                let block = &mut cfg.blocks[id as usize];
                has_changed |= after & kept[id as usize] & !block.live_flags != 0;
                block.live_flags |= after & kept[id as usize];
                kept[id as usize] & !block.live_flags != 0
            });
            if !has_changed {
                break;
            }
        }
    }
}

/// The instructions that a mirror replaces become one site. If something jumps among them, the switch does without.
fn settle_mirrors(cfg: &Cfg, dispatches: &mut Dispatches, Scratch { marks, decoded, .. }: &mut Scratch) {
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
            labels.for_each(|offset| marks[offset as usize] |= Arrivals::LABEL.0);
        }
    }
}

fn exit_of(flow: Flow) -> Exit {
    match flow {
        Flow::Jump => Exit::Jump,
        Flow::Branch => Exit::Branch,
        Flow::IndirectJump => Exit::Indirect,
        Flow::Return => Exit::Return,
        _ => Exit::Stop,
    }
}

fn connect(cfg: &mut Cfg, dispatches: &Dispatches, numbers: &[BlockId]) {
    // Every target inside the function was marked as a leader, so its number is fresh.
    let number = |cfg: &Cfg, address: u64| cfg.offset_of(address).map_or(OUTSIDE, |offset| numbers[offset as usize]);
    for id in cfg.ids() {
        let (exit, target) = (cfg.block(id).exit, cfg.terminator(id).map_or(0, |last| last.target));
        if matches!(exit, Exit::Jump | Exit::Branch) {
            cfg.blocks[id as usize].taken = number(cfg, target);
        }
        let starts_region = |next: &Block| cfg.regions.iter().any(|region| region.1 == next.offset);
        let has_next = cfg.blocks.get(id as usize + 1).is_some_and(|next| !starts_region(next));
        if matches!(exit, Exit::Fall | Exit::Branch) && has_next {
            cfg.blocks[id as usize].next = id + 1;
        }
    }
    for table in &dispatches.tables {
        // An absolute entry that names the function itself is a pointer like any other.
        let is_pointer = |entry: BlockId| entry == 0 && table.found.kind == TableKind::Absolute;
        let entries = table.targets.iter().map(|&target| number(cfg, target));
        let entries: Vec<_> = entries.map(|entry| if is_pointer(entry) { OUTSIDE } else { entry }).collect();
        let mut targets: Vec<_> = entries.iter().copied().filter(|&entry| entry != OUTSIDE).collect();
        targets.sort_unstable();
        targets.dedup();
        if let Some(id) = table.only_jump.and_then(|jump| cfg.block_containing(jump)) {
            (cfg.blocks[id as usize].exit, cfg.blocks[id as usize].taken) = (Exit::Table, cfg.tables.len() as u32);
            if let Some(mirror) = &table.mirror {
                let last = cfg.block(id).first_site as usize + cfg.sites(id).len() - 1;
                let site = &mut cfg.sites[last];
                (site.address, site.len) = (mirror.start, (site.end() - mirror.start) as u8);
                (site.reference, site.form) = (Reference::Dispatch, cfg.tables.len() as u32);
            }
        }
        cfg.tables.push(Table {
            address: table.found.address,
            kind: table.found.kind,
            entries,
            targets,
            has_one_jump: table.only_jump.is_some(),
            mirror: table.mirror.clone(),
        });
    }
}
