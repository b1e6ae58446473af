//! Gives each call one return address, although its function has two copies.
//!
//! Control that strays into old code stays there, and could reach a call that has a copy. A program that tells its
//! callers apart by their return addresses would then see two where it had one. So each way to such a call gets a
//! jump back to new code. Where there is no room for one, the blocks that lead there are copied too.

use oxc_index::IndexVec;

use super::context::Context;
use crate::program::{Arrivals, BlockId, Cfg, Exit, Overwrite, Pin, Program};

/// A set of blocks.
pub type Marks = IndexVec<BlockId, bool>;

/// After so many rounds of copying one block more on each way, all are copied.
const PATIENT_ROUNDS: usize = 4;

/// The ways that control can take through a function's old code.
pub struct OldPaths<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    is_near: bool,
    /// The blocks that lead to each block in old code, in rows.
    predecessors: Vec<BlockId>,
    /// By block: where its row starts. One more is the end of the last.
    rows: Vec<u32>,
}

/// What a walk through the old code has found.
struct Reachable {
    jumps: Vec<(BlockId, Overwrite)>,
    /// The copied blocks whose old code may still run.
    is_reached: Marks,
}

impl<'p> OldPaths<'p> {
    pub fn new(&Context { program, is_near, .. }: &Context<'p>, cfg: &'p Cfg) -> Self {
        let mut this = Self { program, cfg, is_near, predecessors: Vec::new(), rows: vec![0; cfg.blocks.len() + 1] };
        let mut edges = Vec::with_capacity(2 * cfg.blocks.len());
        cfg.ids().for_each(|from| this.successors(from).for_each(|to| edges.push((from, to.index()))));
        edges.iter().for_each(|&(_, to)| this.rows[to] += 1);
        (1..this.rows.len()).for_each(|index| this.rows[index] += this.rows[index - 1]);
        this.predecessors.resize(edges.len(), BlockId::ENTRY);
        for (from, to) in edges {
            this.rows[to] -= 1;
            this.predecessors[this.rows[to] as usize] = from;
        }
        this
    }

    /// The entries of a table lead to copies, or to labels that have a jump already.
    fn successors(&self, id: BlockId) -> impl Iterator<Item = BlockId> + use<'p> {
        let cfg = self.cfg;
        let direct = (!matches!(cfg.block(id).exit, Exit::Table(_))).then(|| cfg.successors(id));
        direct.into_iter().flatten().chain(cfg.landing_pads(id))
    }

    pub fn predecessors(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        self.predecessors[self.rows[id.index()] as usize..self.rows[id.index() + 1] as usize].iter().copied()
    }

    /// The blocks from which one of `targets` can be reached through blocks that `is_open` admits, with the targets.
    pub fn leading_to(&self, mut targets: Vec<BlockId>, is_open: impl Fn(BlockId) -> bool) -> Marks {
        let mut leads = self.cfg.map(|_| false);
        targets.iter().for_each(|&id| leads[id] = true);
        while let Some(id) = targets.pop() {
            let open = self.predecessors(id).filter(|&from| is_open(from));
            targets.extend(open.filter(|&from| !std::mem::replace(&mut leads[from], true)));
        }
        leads
    }

    /// Returns the jumps that the old code needs besides those at its entry and labels. May add to `is_copied`.
    pub fn settle(&self, is_copied: &mut Marks) -> Result<Vec<(BlockId, Overwrite)>, Pin> {
        for round in 0.. {
            let calls = self.cfg.ids().filter(|&id| is_copied[id] && self.cfg.has_call(id)).collect::<Vec<_>>();
            if calls.is_empty() {
                break;
            }
            let walk = self.walk(is_copied, &self.leading_to(calls.clone(), |_| true));
            let doubled: Vec<_> = calls.into_iter().filter(|&id| walk.is_reached[id]).collect();
            if doubled.is_empty() {
                return Ok(walk.jumps);
            }
            let on_the_way = self.leading_to(doubled, |id| walk.is_reached[id]);
            let ways = self.cfg.ids().filter(|&id| on_the_way[id]).flat_map(|id| self.predecessors(id));
            let sources: Vec<_> = ways.filter(|&id| !is_copied[id]).collect();
            if sources.is_empty() {
                let is_unused = self.program.seems_unused(self.cfg.function);
                return Err(if is_unused { Pin::Unused } else { Pin::TwoReturnAddresses });
            }
            sources.iter().for_each(|&id| is_copied[id] = true);
            if round == PATIENT_ROUNDS {
                is_copied.raw.fill(true);
            }
        }
        Ok(Vec::new())
    }

    fn walk(&self, is_copied: &Marks, leads_to_call: &Marks) -> Reachable {
        let Self { program, cfg, is_near, .. } = *self;
        let is_usable = |id, room: &Overwrite| cfg.blocks_in(id, room.end).all(|covered| is_copied[covered]);
        let mut is_settled = cfg.map(|_| false);
        for (id, _) in program.rooms_for_jumps(cfg).filter(|(id, room)| is_usable(*id, room)) {
            let has_far_jump =
                || id == BlockId::ENTRY && program.far_jump(cfg).is_some_and(|far| is_usable(id, &far.room));
            is_settled[id] = is_near || has_far_jump();
        }
        let is_entered = |&id: &BlockId| cfg.block(id).arrivals.intersects(Arrivals::ENTERED | Arrivals::HELD);
        let kept = cfg.tables.iter().filter(|table| table.keeps_entries()).flat_map(|table| &table.targets);
        let from_cold = cfg.ids().filter(|&id| !is_copied[id]).flat_map(|id| self.successors(id));
        // A signal handler may step over a trap, whose copy goes on in old code.
        let behind_traps = cfg.ids().skip(1).filter(|&id| cfg.block(id - 1).exit == Exit::Stop);
        let mut pending: Vec<_> =
            cfg.ids().filter(is_entered).chain(kept.copied()).chain(from_cold).chain(behind_traps).collect();
        let mut walk = Reachable { jumps: Vec::new(), is_reached: cfg.map(|_| false) };
        while let Some(id) = pending.pop() {
            if !is_copied[id] || !leads_to_call[id] || std::mem::replace(&mut is_settled[id], true) {
                continue;
            }
            let room = program.room_for_jump(cfg, id, program.isa.abi().jump_size);
            match room.filter(|room| is_near && is_usable(id, room)) {
                Some(room) => walk.jumps.push((id, room)),
                None => {
                    walk.is_reached[id] = true;
                    pending.extend(self.successors(id));
                }
            }
        }
        walk
    }
}
