//! Which flags are live, so that added code knows what it may disturb.

use oxc_index::IndexSlice;

use super::cfg::{Arrivals, BlockId, Cfg, Exit};
use super::imports::Callee;
use super::load::Program;
use crate::address::OldAddr;
use crate::arch::Flags;

impl Program<'_> {
    /// By the calling convention a function needs no flags, but assembly code has conventions of its own.
    pub fn flags_needed_by(&self, callee: Callee) -> Flags {
        let address = match callee {
            Callee::Known(address) => address,
            Callee::Unknown if self.passes_flags_by_pointer() => return Flags::CONDITIONS,
            _ => return Flags::empty(),
        };
        let is_entry = |&region: &_| self.region(region).code.start == address && self.is_bounded(region);
        let keeps_convention = self.region_at(address).filter(is_entry).is_some_and(|region| {
            !self.facts(region).prologue.reads_flags
                && (self.references.called.contains(address) || self.has_function_name(region))
        });
        if keeps_convention { Flags::empty() } else { Flags::CONDITIONS }
    }

    /// Whether data or an instruction holds this address of code as a value.
    pub fn is_held(&self, address: OldAddr) -> bool {
        self.references.held.has_start(address)
    }

    /// Whether flags are passed to or from a function through a pointer somewhere, so that any indirect call may.
    pub fn passes_flags_by_pointer(&self) -> bool {
        self.references.passes_flags_by_pointer
    }

    /// Whether callers read the flags that the code at `address` returns with.
    fn returns_flags(&self, address: OldAddr) -> bool {
        self.region_at(address).is_some_and(|region| self.references.returning_flags.contains(&region))
    }

    /// The flags that may be read after control leaves the function from the end of a block.
    pub fn flags_needed_outside(&self, cfg: &Cfg, id: BlockId) -> Flags {
        let block = cfg.block(id);
        let by_callers = if self.returns_flags(cfg.entry()) || self.passes_flags_by_pointer() {
            Flags::CONDITIONS
        } else {
            Flags::empty()
        };
        match (block.exit, cfg.terminator(id)) {
            _ if block.runs_off() => Flags::CONDITIONS,
            (Exit::Return, _) => by_callers,
            (Exit::Indirect, Some(jump)) => {
                by_callers | cfg.live_after_indirect | self.flags_needed_by(self.callee(jump))
            }
            (_, Some(jump)) if block.jumps_out() => by_callers | self.flags_needed_by(self.callee(jump)),
            _ => Flags::empty(),
        }
    }

    /// `kept` are the flags that pass through each block untouched.
    pub(super) fn find_live_flags(&self, cfg: &mut Cfg, kept: &IndexSlice<BlockId, [Flags]>) {
        let has_indirect =
            self.function(cfg.function).regions.iter().any(|&region| self.facts(region).has_indirect_jump);
        let mut open: Vec<_> = cfg.ids().rev().filter(|&id| !cfg.block(id).live_flags.contains(kept[id])).collect();
        // Liveness only grows. Chains of blocks that keep the flags are short, but a hostile one must not cost
        // quadratic time, so after a few rounds whatever is undecided counts as live.
        const ROUNDS: usize = 12;
        for round in 0..=ROUNDS {
            if has_indirect {
                let labels = cfg.blocks.iter().filter(|block| block.arrivals.contains(Arrivals::LABEL));
                cfg.live_after_indirect = labels.fold(Flags::empty(), |live, block| live | block.live_flags);
            }
            let mut has_changed = false;
            open.retain(|&id| {
                let unknown = if round >= ROUNDS - 1 { Flags::CONDITIONS } else { self.flags_needed_outside(cfg, id) };
                let after = cfg.successors(id).fold(unknown, |live, to| live | cfg.block(to).live_flags);
                let block = &mut cfg.blocks[id.index()];
                has_changed |= !block.live_flags.contains(after & kept[id]);
                block.live_flags |= after & kept[id];
                !block.live_flags.contains(kept[id])
            });
            if !has_changed {
                break;
            }
        }
    }
}
