//! Guesses how often each edge of a function runs, so that counters can keep off the hot ones.

use oxc_index::IndexVec;

use crate::program::{BlockId, Cfg, Exit};

/// For one call of the function.
pub struct Heat<'c> {
    cfg: &'c Cfg,
    blocks: IndexVec<BlockId, BlockHeat>,
}

#[derive(Clone, Copy, Default)]
struct BlockHeat {
    runs: f32,
    /// The share of those that take the block's branch.
    taken: f32,
    /// Its number in a depth-first postorder, from 1. An edge that does not lower this closes a loop.
    rank: u32,
    predecessors: u32,
    is_seen: bool,
    is_loop_head: bool,
    has_call: bool,
}

const LOOP_FACTOR: f32 = 2.0;

impl<'c> Heat<'c> {
    pub fn estimate(cfg: &'c Cfg) -> Self {
        let block = |id| BlockHeat {
            runs: match id {
                BlockId::ENTRY => 1.0,
                _ if cfg.block(id).arrivals.is_empty() => 0.0,
                _ => 0.01,
            },
            has_call: cfg.has_call(id),
            ..BlockHeat::default()
        };
        let mut heat = Self { cfg, blocks: cfg.map(block) };
        for id in heat.postorder().into_iter().rev() {
            let (taken, own) = (heat.share_taken(id), &mut heat.blocks[id]);
            own.runs = (own.runs * if own.is_loop_head { LOOP_FACTOR } else { 1.0 }).clamp(1e-4, 1e12);
            own.taken = taken;
            let rank = own.rank;
            for (to, runs) in heat.edges(id) {
                let to = &mut heat.blocks[to];
                to.runs += if to.rank < rank { runs } else { 0.0 };
            }
        }
        heat
    }

    pub fn block(&self, id: BlockId) -> f32 {
        self.blocks[id].runs
    }

    /// Each successor, with the heat of the edge to it.
    pub fn edges(&self, id: BlockId) -> impl Iterator<Item = (BlockId, f32)> + use<'c> {
        let (block, BlockHeat { runs, taken, .. }) = (self.cfg.block(id), self.blocks[id]);
        let share = move |to, ways: usize| match block.exit {
            Exit::Branch { to: Some(target), .. } if ways > 1 && to == target => taken,
            Exit::Branch { .. } if ways > 1 => 1.0 - taken,
            _ => 1.0 / ways as f32,
        };
        let ways = self.cfg.successors(id).count();
        self.cfg.successors(id).map(move |to| (to, runs * share(to, ways)))
    }

    /// Of all blocks. It also finds ranks, predecessors and the heads of loops.
    fn postorder(&mut self) -> Vec<BlockId> {
        let (cfg, mut order, mut path) = (self.cfg, Vec::with_capacity(self.blocks.len()), Vec::new());
        for root in cfg.ids() {
            if !std::mem::replace(&mut self.blocks[root].is_seen, true) {
                path.push((root, cfg.successors(root)));
            }
            while let Some((id, successors)) = path.last_mut() {
                let Some(to) = successors.next() else {
                    order.push(*id);
                    self.blocks[*id].rank = order.len() as u32;
                    path.pop();
                    continue;
                };
                let next = &mut self.blocks[to];
                next.predecessors += 1;
                next.is_loop_head |= next.is_seen && next.rank == 0;
                if !std::mem::replace(&mut next.is_seen, true) {
                    path.push((to, cfg.successors(to)));
                }
            }
        }
        order
    }

    /// The compiler's layout shows what it expected. The weights are logarithms of odds, fitted to the counts of two
    /// compilers at work.
    fn share_taken(&self, id: BlockId) -> f32 {
        let (cfg, block) = (self.cfg, self.cfg.block(id));
        let Some((to, next)) = block.taken().zip(block.next) else { return 0.0 };
        let (target, follower) = (cfg.block(to), cfg.block(next));
        let is_in_fragment =
            |id: BlockId| cfg.block(id).address.distance_from(cfg.entry()) != i64::from(cfg.block(id).offset);
        if is_in_fragment(to) && !is_in_fragment(id) {
            return 0.002;
        }
        let leaves = |id| cfg.block(id).jumps_out() || matches!(cfg.block(id).exit, Exit::Return | Exit::Indirect);
        let is_ahead = to > id;
        let signs = [
            (self.blocks[to].rank >= self.blocks[id].rank, 0.6),
            (to == next + 1, 0.3),
            (is_ahead && cfg.block(to - 1).next.is_none(), -0.3),
            (is_ahead && matches!(target.exit, Exit::Jump { to: Some(back) } if back < to), -0.5),
            (is_ahead && target.offset > follower.offset + 128, -0.2),
            (self.blocks[to].predecessors > 3, -0.4),
            (self.blocks[next].predecessors > 1, 0.2),
            (matches!(follower.exit, Exit::Jump { to: Some(_) }), 0.25),
            (self.blocks[to].has_call, -0.3),
            (self.blocks[next].has_call, 0.5),
            (leaves(to), -0.55),
            (leaves(next), -0.4),
        ];
        let odds: f32 = signs.into_iter().map(|(holds, weight)| if holds { weight } else { 0.0 }).sum::<f32>() - 0.1;
        // Near enough to the logistic function, and the same on every machine.
        0.5 + 0.5 * odds / (4.0 + odds * odds).sqrt()
    }
}
