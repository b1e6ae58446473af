//! Which functions count their indirect jumps in a matrix.

use crate::arch::Flags;
use crate::arch::count::CounterChange;
use crate::profile::counters::JumpMatrix;
use crate::program::{Arrivals, BlockId, Callee, Cfg, Exit, Program};

/// A function with fewer labels is no interpreter. Its jumps may well be tail calls, which a matrix does not see.
const LEAST_LABELS: usize = 8;
const MOST_COUNTERS: usize = 1 << 18;

/// The blocks that an indirect jump may lead to.
pub fn labels(cfg: &Cfg) -> impl Iterator<Item = BlockId> {
    cfg.ids().filter(|&id| id != BlockId::ENTRY && cfg.block(id).arrivals.contains(Arrivals::LABEL))
}

/// Both lists are sorted, and empty if the function has no matrix.
#[derive(Default)]
pub struct MatrixPlan {
    pub jumps: Vec<BlockId>,
    labels: Vec<BlockId>,
}

impl MatrixPlan {
    pub fn find(program: &Program, cfg: &Cfg) -> Self {
        let labels: Vec<_> = labels(cfg).collect();
        if labels.len() < LEAST_LABELS {
            return Self::default();
        }
        let goes_anywhere = |id| cfg.terminator(id).is_some_and(|jump| matches!(program.callee(jump), Callee::Unknown));
        let jumps: Vec<_> = cfg.ids().filter(|&id| cfg.block(id).exit == Exit::Indirect && goes_anywhere(id)).collect();
        // Each jump has to arrive in new code, and nothing else may arrive by the same way.
        let redirected: Vec<_> = program.rooms_for_jumps(cfg).map(|(id, _)| id).collect();
        let is_redirected = |id| redirected.binary_search(&id).is_ok();
        let is_seen = |&id: &BlockId| {
            let block = cfg.block(id);
            (Arrivals::LABEL | Arrivals::HELD).contains(block.arrivals)
                && !block.live_flags.contains(Flags::RESERVATION)
                && (is_redirected(id) || program.may_move_label(cfg, id))
        };
        let suits = (1..=MOST_COUNTERS / labels.len()).contains(&jumps.len())
            && is_redirected(BlockId::ENTRY)
            && !cfg.block(BlockId::ENTRY).arrivals.contains(Arrivals::LABEL)
            && cfg.tables.iter().all(|table| table.has_one_jump || !table.keeps_entries())
            && labels.iter().all(is_seen);
        if suits { Self { jumps, labels } } else { Self::default() }
    }

    fn matrix(&self) -> JumpMatrix {
        JumpMatrix { jumps: self.jumps.len() }
    }

    pub fn counters(&self) -> u32 {
        if self.jumps.is_empty() { 0 } else { self.matrix().size(self.labels.len()) as u32 }
    }

    /// What the jump that ends the block does to the matrix.
    pub fn leaving(&self, id: BlockId) -> Option<CounterChange> {
        self.jumps.binary_search(&id).ok().map(|number| CounterChange::Store(number as u16))
    }

    /// What an arrival from outside the graph does to the matrix.
    pub fn arriving(&self, id: BlockId) -> Option<CounterChange> {
        let row = self.matrix().row(self.labels.binary_search(&id).ok()?);
        Some(CounterChange::AddOneInRow { offset: 8 * row.start as u32, bits: self.matrix().bits() })
    }
}
