//! Gives each call one return address, although its function has two copies.
//!
//! Control that strays into old code stays there, and could reach a call that has a copy. A program that tells its
//! callers apart by their return addresses would then see two where it had one. So each way to such a call gets a
//! jump back to new code. Where there is no room for one, the blocks that lead there are copied too.

use crate::arch::Flow;
use crate::program::{Arrivals, BlockId, Cfg, Exit, Overwrite, Pin, Program};

/// After so many rounds of copying one block more on each way, all are copied.
const PATIENT_ROUNDS: usize = 4;

pub struct Strays<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    /// The blocks that lead to each block in old code, in rows.
    predecessors: Vec<BlockId>,
    /// By block: where its row starts. One more is the end of the last.
    rows: Vec<u32>,
}

/// What a walk through the old code has found.
#[derive(Default)]
struct Walk {
    jumps: Vec<(BlockId, Overwrite)>,
    /// The copied blocks whose old code may still run.
    is_reached: Vec<bool>,
}

impl<'p> Strays<'p> {
    pub fn new(program: &'p Program<'p>, cfg: &'p Cfg) -> Self {
        let mut this = Self { program, cfg, predecessors: Vec::new(), rows: vec![0; cfg.blocks.len() + 1] };
        let mut edges = Vec::with_capacity(2 * cfg.blocks.len());
        cfg.ids().for_each(|from| this.successors(from).for_each(|to| edges.push((from, to as usize))));
        edges.iter().for_each(|&(_, to)| this.rows[to] += 1);
        (1..this.rows.len()).for_each(|index| this.rows[index] += this.rows[index - 1]);
        this.predecessors.resize(edges.len(), 0);
        for (from, to) in edges {
            this.rows[to] -= 1;
            this.predecessors[this.rows[to] as usize] = from;
        }
        this
    }

    /// The entries of a table lead to copies, or to labels that have a jump already.
    fn successors(&self, id: BlockId) -> impl Iterator<Item = BlockId> + use<'p> {
        let cfg = self.cfg;
        let direct = (cfg.block(id).exit != Exit::Table).then(|| cfg.successors(id));
        direct.into_iter().flatten().chain(cfg.landing_pads(id))
    }

    pub fn predecessors(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        self.predecessors[self.rows[id as usize] as usize..self.rows[id as usize + 1] as usize].iter().copied()
    }

    /// The blocks from which one of `targets` can be reached through blocks that `is_open` admits, with the targets.
    pub fn leading_to(&self, mut targets: Vec<BlockId>, is_open: impl Fn(BlockId) -> bool) -> Vec<bool> {
        let mut leads = vec![false; self.cfg.blocks.len()];
        targets.iter().for_each(|&id| leads[id as usize] = true);
        while let Some(id) = targets.pop() {
            let open = self.predecessors(id).filter(|&from| is_open(from));
            targets.extend(open.filter(|&from| !std::mem::replace(&mut leads[from as usize], true)));
        }
        leads
    }

    fn has_call(&self, id: BlockId) -> bool {
        self.cfg.sites(id).iter().any(|site| matches!(site.flow, Flow::Call | Flow::IndirectCall))
    }

    /// Returns the jumps that the old code needs besides those at its entry and labels. May add to `is_copied`.
    pub fn settle(&self, is_copied: &mut [bool]) -> Result<Vec<(BlockId, Overwrite)>, Pin> {
        for round in 0.. {
            let calls = self.cfg.ids().filter(|&id| is_copied[id as usize] && self.has_call(id)).collect::<Vec<_>>();
            if calls.is_empty() {
                break;
            }
            let walk = self.walk(is_copied, &self.leading_to(calls.clone(), |_| true));
            let doubled: Vec<_> = calls.into_iter().filter(|&id| walk.is_reached[id as usize]).collect();
            if doubled.is_empty() {
                return Ok(walk.jumps);
            }
            let on_the_way = self.leading_to(doubled, |id| walk.is_reached[id as usize]);
            let ways = self.cfg.ids().filter(|&id| on_the_way[id as usize]).flat_map(|id| self.predecessors(id));
            let sources: Vec<_> = ways.filter(|&id| !is_copied[id as usize]).collect();
            if sources.is_empty() {
                return Err(Pin::TwoReturnAddresses);
            }
            sources.iter().for_each(|&id| is_copied[id as usize] = true);
            if round == PATIENT_ROUNDS {
                is_copied.fill(true);
            }
        }
        Ok(Vec::new())
    }

    fn walk(&self, is_copied: &[bool], leads_to_call: &[bool]) -> Walk {
        let (program, cfg) = (self.program, self.cfg);
        let is_near = program.is_near_new_code();
        let is_usable = |id, room: &Overwrite| cfg.blocks_in(id, room.end).all(|covered| is_copied[covered as usize]);
        let mut is_settled = vec![false; cfg.blocks.len()];
        for (id, _) in program.rooms_for_jumps(cfg).filter(|(id, room)| is_usable(*id, room)) {
            let has_far_jump = || id == 0 && program.far_jump(cfg).is_some_and(|far| is_usable(0, &far.room));
            is_settled[id as usize] = is_near || has_far_jump();
        }
        let is_entered = |&id: &BlockId| {
            let arrivals = cfg.block(id).arrivals;
            arrivals.has(Arrivals::ENTERED) || arrivals.has(Arrivals::HELD)
        };
        let kept = cfg.tables.iter().filter(|table| table.keeps_entries()).flat_map(|table| &table.targets);
        let from_cold = cfg.ids().filter(|&id| !is_copied[id as usize]).flat_map(|id| self.successors(id));
        // A signal handler may step over a trap, whose copy goes on in old code.
        let behind_traps = cfg.ids().skip(1).filter(|&id| cfg.block(id - 1).exit == Exit::Stop);
        let mut pending: Vec<_> =
            cfg.ids().filter(is_entered).chain(kept.copied()).chain(from_cold).chain(behind_traps).collect();
        let mut walk = Walk { jumps: Vec::new(), is_reached: vec![false; cfg.blocks.len()] };
        while let Some(id) = pending.pop() {
            let index = id as usize;
            if !is_copied[index] || !leads_to_call[index] || std::mem::replace(&mut is_settled[index], true) {
                continue;
            }
            let room = program.room_for_jump(cfg, id, program.isa.abi().jump_size);
            match room.filter(|room| is_near && is_usable(id, room)) {
                Some(room) => walk.jumps.push((id, room)),
                None => {
                    walk.is_reached[index] = true;
                    pending.extend(self.successors(id));
                }
            }
        }
        walk
    }
}
