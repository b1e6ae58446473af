//! The tables through which new code dispatches a switch whose own table cannot reach it.
//!
//! A mirror has a 32-bit word for each value that an entry of the old table could have. The word leads to the copy
//! of what that entry names or, if that has none, to the old code. So it is right whatever the old table holds.

use rayon::prelude::*;

use super::assemble::Door;
use super::body::Body;
use super::linker::Linker;
use crate::arch::{Inst, Space, Target};
use crate::program::{BlockId, Cfg, Mirror};

pub const SECTION: &str = ".rodata.relayout.tables";
const WORD: u64 = 4;

pub struct MirrorTable {
    plan: Mirror,
    /// The old targets that have copies.
    copies: Vec<(u64, Target)>,
}

fn size(mirror: &Mirror) -> u64 {
    WORD * mirror.entries.start.abs_diff(mirror.entries.end)
}

/// The offset of the word for an entry of 0.
fn origin(mirror: &Mirror) -> u64 {
    WORD * mirror.entries.start.unsigned_abs()
}

fn mirror_of(cfg: &Cfg, table: u32) -> &Mirror {
    cfg.tables[table as usize].mirror.as_ref().expect("the table has a mirror")
}

impl Body<'_> {
    /// Appends the dispatch that `site` stands for. Each copy of it has a mirror of its own.
    pub(super) fn write_dispatch(&mut self, site: &Inst, bytes: &[u8]) {
        let mirror = mirror_of(self.cfg, site.form);
        let offset = self.mirrored.last().map_or(0, |&(table, offset)| offset + size(mirror_of(self.cfg, table)));
        self.mirrored.push((site.form, offset));
        let target = Space::Mirrors.at(offset + origin(mirror));
        self.program.isa.dispatch_by_mirror(&mut self.code, bytes, site.address, mirror.entries.clone(), target);
    }

    pub(super) fn mirrors(&self, way_in: impl Fn(Door, BlockId) -> Option<Target>) -> Box<[MirrorTable]> {
        let table = |&(index, _): &(u32, u64)| {
            let targets = self.cfg.tables[index as usize].targets.iter();
            let copies = targets.filter_map(|&id| Some((self.cfg.block(id).address, way_in(Door::Table(index), id)?)));
            MirrorTable { plan: mirror_of(self.cfg, index).clone(), copies: copies.collect() }
        };
        self.mirrored.iter().map(table).collect()
    }
}

impl Linker<'_> {
    /// The address of each function's mirrors, and their bytes, if they start at `address`.
    pub(super) fn write_mirrors(&self, mut address: u64) -> Vec<(usize, u64, Vec<u8>)> {
        let users = self.functions.iter().enumerate().filter(|(_, function)| !function.mirrors.is_empty());
        let placed = users.map(|(index, function)| {
            let start = address;
            address += function.mirrors.iter().map(|mirror| size(&mirror.plan)).sum::<u64>();
            (index, start)
        });
        let write = |(index, start): (usize, u64)| {
            let mut bytes = Vec::new();
            for mirror in &self.functions[index].mirrors {
                bytes.extend(self.mirror_words(mirror, index, start + bytes.len() as u64).into_flattened());
            }
            (index, start, bytes)
        };
        placed.collect::<Vec<_>>().into_par_iter().map(write).collect()
    }

    /// Words count from the page of the one for an entry of 0, which the dispatch has in a register.
    fn mirror_words(&self, MirrorTable { plan, copies }: &MirrorTable, index: usize, address: u64) -> Vec<[u8; 4]> {
        let page = (address + origin(plan)) & !(self.program.isa.abi().reference_page.unwrap_or(1) - 1);
        let word = |target: u64| (target.wrapping_sub(page) as u32).to_le_bytes();
        let mut words: Vec<_> = plan.entries.clone().map(|entry| word(plan.switch.target(entry))).collect();
        for &(old, copy) in copies {
            let position = old.wrapping_sub(plan.switch.target(plan.entries.start)) >> plan.switch.shift;
            if let Some(slot) = words.get_mut(position as usize) {
                *slot = word(self.resolve(copy, index));
            }
        }
        words
    }
}
