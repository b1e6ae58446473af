//! The calls by which a binary asks the C library for the names of its own frames.

use super::imports::Import;
use super::load::Program;
use super::pins::Pins;
use crate::arch::{Flow, Inst};

impl<'a> Program<'a> {
    /// The instructions that enter an import which names addresses: the jumps of stubs, and calls and jumps that do without a stub.
    pub fn transfers_to_namers(&self, pins: &Pins) -> Vec<(Import<'a>, Inst)> {
        const LONGEST_STUB: usize = 6;
        if !self.names_own_frames() {
            return Vec::new();
        }
        let stubs =
            self.imports.by_stub.iter().filter(|stub| stub.1.names_addresses()).filter_map(|(&stub, &import)| {
                let mut insts =
                    std::iter::successors(self.inst_at(stub), |inst| self.inst_at(inst.end())).take(LONGEST_STUB);
                Some((import, insts.find(|inst| inst.flow == Flow::IndirectJump)?))
            });
        let direct = self.stubless_uses_of_namers().filter(|used| self.may_patch_operands(used.region, pins));
        let mut all: Vec<_> =
            direct.filter_map(|used| Some((*self.import_in(used.inst.target)?, used.inst))).chain(stubs).collect();
        all.sort_by_key(|transfer| transfer.1.address);
        all.dedup_by_key(|transfer| transfer.1.address);
        all
    }
}
