//! The writes to the old image. Each sends control, or an address, to an equivalent place in new code, and each
//! rests on a proof from `program`.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::assembled::{Assembled, EntryKind, Redirect};
use super::placement::{Home, PlacedCode, Placement, Resolver, is_within_reach};
use crate::address::{AddrRange, NewAddr, OldAddr, RangeMap};
use crate::arch::{Code, Flow, Landing, Local, TableKind, Target};
use crate::elf::Patch;
use crate::program::{BlockId, Cfg, FarJump, Overwrite, Pins, Program};

/// Which direct calls in old code are made to go straight to a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldCalls {
    /// Those of functions whose entry has no room for a jump.
    Needed,
    All,
}

/// The redirects of one function. `way_in` gives the copy of a block, if it has one.
pub fn plan(
    program: &Program,
    cfg: &Cfg,
    rejoins: Vec<(BlockId, Overwrite)>,
    mut far_jump: Option<FarJump>,
    way_in: impl Fn(EntryKind, BlockId) -> Option<Local>,
) -> SmallVec<[Redirect; 1]> {
    let mut redirects = SmallVec::new();
    for (id, room) in program.rooms_for_jumps(cfg).chain(rejoins) {
        // A block that the jump damages must not be needed any more.
        let is_copied = |damaged| way_in(EntryKind::Direct, damaged).is_some();
        if let Some(mut to) = way_in(EntryKind::Foreign, id).filter(|_| cfg.blocks_in(id, room.end).all(is_copied)) {
            // The copy starts with the marker too, which must not run twice if it signs the return address.
            let marker = cfg.block(id).address..room.address;
            if !program.isa.undo_marker(program.bytes(marker.clone())).is_empty() {
                to.offset += marker.size() as u32;
            }
            let far = far_jump.take_if(|_| id == BlockId::ENTRY).map(Box::new);
            let far = far.filter(|far| cfg.blocks_in(id, far.room.end).all(is_copied));
            redirects.push(Redirect::Jump { room, to, is_entry: id == BlockId::ENTRY, far });
        }
    }
    for (id, table) in cfg.tables.iter_enumerated().filter(|(_, table)| !table.keeps_entries()) {
        for (&entry, place) in table.entries.iter().zip(table.address.steps(table.kind.entry_size())) {
            let Some((block, to)) = entry.zip(entry.and_then(|block| way_in(EntryKind::Table(id), block))) else {
                continue;
            };
            match (table.kind, table.base) {
                (TableKind::Relative, None) => redirects.push(Redirect::Distance { place, base: table.address, to }),
                _ if !program.may_move_label(cfg, block) => {}
                (_, Some(base)) => redirects.push(Redirect::Distance { place, base, to }),
                _ => redirects.push(Redirect::Pointer { place, to }),
            }
        }
    }
    redirects
}

/// The changes to the old image, and the old instructions that jumps have damaged.
pub fn apply(
    placement: &Placement,
    resolver: &Resolver,
    pins: &Pins,
    calls: OldCalls,
) -> Result<(Vec<Patch>, RangeMap<Range<OldAddr>>)> {
    let program = placement.program;
    let mut patcher = Patcher { program, resolver, patches: Vec::new() };
    let mut overwritten = Vec::new();
    // The new entries of the functions whose calls are to change.
    let mut entries = FxHashMap::default();
    for (function, home) in &placement.functions {
        let has_jump =
            function.redirects.iter().any(|redirect| matches!(redirect, Redirect::Jump { is_entry: true, .. }));
        if calls == OldCalls::All || !has_jump {
            entries.insert(program.function(function.function).regions[0], home.entry());
        }
        for redirect in &function.redirects {
            overwritten.extend(patcher.apply(redirect, function, home)?);
        }
    }
    let overwritten = RangeMap::new(overwritten);
    for call in program.direct_calls() {
        let address = program.elf.image().start + u64::from(call.offset);
        if let Some(&entry) = entries.get(&call.callee)
            && let Some(inst) = program.inst_at(address).filter(|inst| inst.flow == Flow::Call)
            && program.may_patch_operands(call.caller, pins)
            && is_within_reach(program, address, entry)
            && overwritten.touching(&inst.code()).is_empty()
        {
            let mut code = Code::default();
            program.isa.relocate(&mut code, &inst, program.bytes(inst.code()), Target::New(entry));
            patcher.patches.push(patch(program, resolver, address, code)?);
        }
    }
    Ok((patcher.patches, overwritten))
}

/// Puts `code` in the place of old bytes.
pub fn patch(program: &Program, resolver: &Resolver, address: OldAddr, code: Code) -> Result<Patch> {
    Ok(Patch::new(
        address,
        &resolver.fill(program, PlacedCode { address: address.in_output(), code }, &Home::default())?,
    ))
}

struct Patcher<'p> {
    program: &'p Program<'p>,
    resolver: &'p Resolver,
    patches: Vec<Patch>,
}

impl Patcher<'_> {
    /// Returns the instructions that it has damaged.
    fn apply(&mut self, redirect: &Redirect, function: &Assembled, home: &Home) -> Result<Option<Range<OldAddr>>> {
        let (program, isa) = (self.program, self.program.isa);
        match *redirect {
            Redirect::Jump { ref room, to: local, ref far, .. } => {
                let (to, mut code) = (home.address_of(local), Code::default());
                let jump = if is_within_reach(program, room.address, to) {
                    isa.branch(&mut code, None, isa.abi().jump_size, Target::New(to));
                    Some((room, code))
                } else {
                    let copy = &function.parts[local.part as usize].code.bytes[local.offset as usize..];
                    let landing = if isa.landing_marker(copy) > 0 { Landing::Marked } else { Landing::Unmarked };
                    far.as_ref().and_then(|far| {
                        Some((&far.room, isa.veneer(program.elf, far.scratch, Target::New(to), landing)?))
                    })
                };
                let Some((room, code)) = jump else { return Ok(None) };
                self.patches.push(patch(program, self.resolver, room.address, code)?);
                return Ok(Some(room.address..room.end));
            }
            Redirect::Distance { place, base, to } => {
                let distance = i32::try_from(home.address_of(to).distance_from(base.in_output()));
                self.patches.extend(distance.map(|distance| Patch::new(place, &distance.to_le_bytes())));
            }
            Redirect::Pointer { place, to } => self.store_pointer(place, home.address_of(to)),
        }
        Ok(None)
    }

    /// Changes the word at `place`, and its relocation if it has one.
    fn store_pointer(&mut self, place: OldAddr, address: NewAddr) {
        let relocation = self.program.relocation_at(place);
        let addend = relocation.and_then(|relocation| relocation.addend_place).filter(|&addend| addend != place);
        // Some linkers leave the word zero, as the loader overwrites it anyway.
        let is_filled = relocation.is_none_or(|relocation| self.program.elf.address_at(place) == relocation.target());
        let places = addend.into_iter().chain(is_filled.then_some(place));
        self.patches.extend(places.map(|place| Patch::new(place, &address.to_le_bytes())));
    }
}
