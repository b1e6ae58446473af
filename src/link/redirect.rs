//! The writes to the old image. Each sends control, or an address, to an equivalent place in new code, and each
//! rests on a proof from `program`.

use std::ops::Range;

use anyhow::Result;
use smallvec::SmallVec;

use super::assemble::{Assembled, Door};
use super::linker::{Linker, Purpose};
use crate::arch::{Code, Flow, Inst, Space, TableKind, Target};
use crate::elf::Patch;
use crate::program::{BlockId, Cfg, FarJump, OUTSIDE, Overwrite, Program};

pub enum Redirect {
    /// `far` is what takes its place if it does not reach.
    Jump {
        room: Overwrite,
        to: Target,
        is_entry: bool,
        far: Option<Box<FarJump>>,
    },
    TableEntry {
        place: u64,
        table: u64,
        kind: TableKind,
        to: Target,
    },
    /// A word that can only be called.
    Slot {
        place: u64,
        to: Target,
    },
}

/// The redirects of one function. `way_in` gives the copy of a block, if it has one.
pub fn plan(
    program: &Program,
    cfg: &Cfg,
    rejoins: Vec<(BlockId, Overwrite)>,
    way_in: impl Fn(Door, BlockId) -> Option<Target>,
) -> SmallVec<[Redirect; 1]> {
    let mut redirects = SmallVec::new();
    for (id, room) in program.rooms_for_jumps(cfg).chain(rejoins) {
        // A block that the jump damages must not be needed any more.
        let is_copied = |damaged| way_in(Door::Direct, damaged).is_some();
        if let Some(mut to) = way_in(Door::Foreign, id).filter(|_| cfg.blocks_in(id, room.end).all(is_copied)) {
            // The copy starts with the marker too, which must not run twice if it signs the return address.
            let marker = cfg.block(id).address..room.address;
            if !program.isa.undo_marker(program.bytes(marker.clone())).is_empty() {
                to.value += marker.end - marker.start;
            }
            let far = if id == 0 { program.far_jump(cfg).map(Box::new) } else { None };
            let far = far.filter(|far| cfg.blocks_in(id, far.room.end).all(is_copied));
            redirects.push(Redirect::Jump { room, to, is_entry: id == 0, far });
        }
    }
    for (table, index) in cfg.tables.iter().zip(0..).filter(|table| !table.0.keeps_entries()) {
        let places = (table.address..).step_by(table.kind.entry_size() as usize);
        for (&id, place) in table.entries.iter().zip(places).filter(|entry| *entry.0 != OUTSIDE) {
            let may_move = table.kind == TableKind::Relative || program.may_move_label(cfg, id);
            if let Some(to) = way_in(Door::Table(index), id).filter(|_| may_move) {
                redirects.push(Redirect::TableEntry { place, table: table.address, kind: table.kind, to });
            }
        }
    }
    redirects
}

impl Assembled {
    /// Makes the words at these places, which hold the function's address, lead to its copy.
    pub fn take_over_slots(&mut self, places: &[u64]) {
        self.redirects.extend(places.iter().map(|&place| Redirect::Slot { place, to: Space::Hot.at(0) }));
    }
}

/// The changes to the old image, and the old instructions that jumps have damaged.
pub struct Redirects {
    pub patches: Vec<Patch>,
    pub overwritten: Vec<Range<u64>>,
}

impl Linker<'_> {
    pub(super) fn redirect(&self) -> Result<Redirects> {
        let mut out = Redirects { patches: Vec::new(), overwritten: Vec::new() };
        let mut needs_calls = vec![false; self.program.functions.len()];
        let wants_all = matches!(self.purpose, Purpose::Release { redirects_old_calls: true, .. });
        for (index, function) in self.functions.iter().enumerate() {
            let is_entry_jump = |redirect: &Redirect| matches!(redirect, Redirect::Jump { is_entry: true, .. });
            needs_calls[function.function.0 as usize] = wants_all || !function.redirects.iter().any(is_entry_jump);
            for redirect in &function.redirects {
                self.apply(redirect, index, &mut out)?;
            }
        }
        out.overwritten.sort_by_key(|range| range.start);
        self.redirect_calls(&needs_calls, &mut out)?;
        Ok(out)
    }

    fn apply(&self, redirect: &Redirect, function: usize, out: &mut Redirects) -> Result<()> {
        match *redirect {
            Redirect::Jump { ref room, to, ref far, .. } => {
                let (program, isa, mut code) = (self.program, self.program.isa, Code::default());
                let room = match (self.is_beyond_jump(room.address, self.resolve(to, function)), far) {
                    (None, _) => {
                        isa.branch(&mut code, None, isa.abi().jump_size as u8, to);
                        room
                    }
                    (Some(veneers), Some(far)) => {
                        let has_marker = isa.landing_marker(self.functions[function].code_at(to)) > 0;
                        if !veneers.write(&mut code, program.elf, far.scratch, to, has_marker) {
                            return Ok(());
                        }
                        &far.room
                    }
                    (Some(_), None) => return Ok(()),
                };
                self.fill(&mut code, room.address, function)?;
                out.patches.push(Patch::new(room.address, &code.bytes));
                out.overwritten.push(room.address..room.end);
            }
            Redirect::TableEntry { place, table, kind: TableKind::Relative, to } => {
                let distance = i32::try_from(self.resolve(to, function).wrapping_sub(table) as i64);
                out.patches.extend(distance.map(|distance| Patch::new(place, &distance.to_le_bytes())));
            }
            Redirect::TableEntry { place, to, .. } | Redirect::Slot { place, to } => {
                self.store_pointer(place, self.resolve(to, function), out)
            }
        }
        Ok(())
    }

    /// Changes the word at `place`, and its relocation if it has one.
    fn store_pointer(&self, place: u64, address: u64, out: &mut Redirects) {
        let relocation = self.program.relocation_at(place);
        let addend = relocation.map(|relocation| relocation.addend_place).filter(|&addend| addend != place);
        // Some linkers leave the word zero, as the loader overwrites it anyway.
        let is_filled = relocation.is_none_or(|relocation| self.program.elf.u64_at(place) == Some(relocation.addend));
        let places = addend.into_iter().chain(is_filled.then_some(place));
        out.patches.extend(places.map(|place| Patch::new(place, &address.to_le_bytes())));
    }

    /// Makes an old instruction name `address`, unless a jump has made it unreachable.
    fn retarget(&self, inst: &Inst, address: u64, out: &mut Redirects) -> Result<()> {
        let damage = out.overwritten.partition_point(|range| range.end <= inst.address);
        if out.overwritten.get(damage).is_none_or(|range| range.start >= inst.end()) {
            let mut code = Code::default();
            self.program.isa.relocate(
                &mut code,
                inst,
                self.program.bytes(inst.address..inst.end()),
                Space::Fixed.at(address),
            );
            self.fill(&mut code, inst.address, 0)?;
            out.patches.push(Patch::new(inst.address, &code.bytes));
        }
        Ok(())
    }

    /// Old code reaches a function whose entry had no room for a jump only if its calls are changed.
    fn redirect_calls(&self, needs_calls: &[bool], out: &mut Redirects) -> Result<()> {
        let program = self.program;
        for call in program.direct_calls().filter(|call| needs_calls[program.owner(call.callee).0 as usize]) {
            let address = program.elf.image().start + u64::from(call.offset);
            if let Some(inst) = &program.inst_at(address).filter(|inst| inst.flow == Flow::Call)
                && let Some(index) = self.index_of(program.owner(call.callee))
                && program.may_patch_operands(call.caller)
                && self.is_beyond_jump(address, self.entry_of(index)).is_none()
                && !self.is_left_alone(program.owner(call.caller))
            {
                self.retarget(inst, self.entry_of(index), out)?;
            }
        }
        Ok(())
    }
}
