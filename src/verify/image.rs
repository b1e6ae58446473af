//! One file as running code: its instructions, and where control comes to rest.
//!
//! Jumps, nops and landing markers change nothing but the program counter. Two addresses from which they lead to
//! the same instruction are interchangeable as destinations, and that one idea covers reordered, threaded and
//! duplicated blocks, conditional tail calls and bypassed linker stubs. A call joins them if the push of its return
//! address is put off, and so does the return that would pop it again. That covers inlining.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::sealed;
use crate::address::{Addr, AddrRange, OldAddr, RangeMap, Space};
use crate::arch::check::{Action, Disassemble, Step, Sweep};
use crate::elf::{Elf, Relocation};
use crate::map::Origin;

/// What happens first, apart from jumping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest<S: Space> {
    /// An instruction runs.
    At(Origin<S>),
    /// Control goes to whatever the word at this address holds at the time.
    Through(Origin<S>),
    /// Nothing ever does.
    Endless,
}

/// The read-only slots of the offset tables whose content is known, with that. `word` reads the file in question.
pub fn constant_slots<S: Space>(
    before: &Elf,
    relocations: &RangeMap<Relocation>,
    word: impl Fn(OldAddr) -> Option<Addr<S>>,
) -> impl Iterator<Item = (OldAddr, Addr<S>)> {
    let tables =
        before.sections.iter().filter(|section| section.is_loaded() && matches!(section.name, ".got" | ".got.plt"));
    let slots = tables.flat_map(|table| table.address.span(table.data.len() as u64).every(8));
    let content = move |slot: OldAddr| match relocations.starting_at(slot) {
        [relocation, ..] => {
            relocation.pointer().and_then(|packed| relocation.addend_place.map_or(Some(Addr::new(packed.get())), &word))
        }
        [] => word(slot).filter(|_| !before.is_position_independent()),
    };
    slots.filter(|&slot| sealed::is_read_only(before, slot)).filter_map(move |slot| Some((slot, content(slot)?)))
}

pub struct Image<'a, S: Space> {
    pub elf: &'a Elf<'a, S>,
    pub decoder: &'static dyn Disassemble<S>,
    /// The slots of offset tables that hold the same address throughout every run.
    constant_slots: FxHashMap<Addr<S>, Addr<S>>,
    is_optimized: bool,
}

impl<'a, S: Space> Image<'a, S> {
    pub fn new(
        elf: &'a Elf<'a, S>,
        decoder: &'static dyn Disassemble<S>,
        constant_slots: FxHashMap<Addr<S>, Addr<S>>,
    ) -> Self {
        Self { elf, decoder, constant_slots, is_optimized: elf.section(crate::map::SECTION).is_some() }
    }

    /// Empty if nothing is stored at `address`.
    pub fn bytes_from(&self, address: Addr<S>) -> &'a [u8] {
        self.elf.bytes_from(address).unwrap_or_default()
    }

    pub fn step(&self, address: Addr<S>) -> Step<S> {
        self.decoder.step(self.bytes_from(address), address)
    }

    /// Replaces `out` with the instructions that start at these addresses.
    pub fn sweep(&self, addresses: Range<Addr<S>>, out: &mut Sweep<S>) {
        self.decoder.sweep(self.bytes_from(addresses.start), addresses, out);
    }

    pub fn veneer(&self, address: Addr<S>) -> Option<Step<S>> {
        self.decoder.veneer(self.bytes_from(address), address).filter(|_| self.is_optimized)
    }

    /// The state once the call that `state` is in has returned.
    pub fn after_return(&self, state: Origin<S>) -> Origin<S> {
        Origin::at(self.step(state.outer()).end)
    }

    pub fn rest_from(&self, mut state: Origin<S>) -> Rest<S> {
        if state.is_selected() {
            return Rest::At(state);
        }
        // Brent's test for cycles: compare with an earlier state, which is renewed at each power of two.
        let (mut earlier, mut count) = (state, 0u64);
        loop {
            let step = self.veneer(state.at).unwrap_or_else(|| self.step(state.at));
            state = match step.action {
                Action::Nop | Action::Marker => state.moved_to(step.end),
                Action::Jump | Action::JumpThrough => state.moved_to(step.target),
                Action::Call | Action::CallThrough if state.call.is_none() => Origin::inlined(step.target, state.at),
                Action::Return if state.call.is_some() => self.after_return(state),
                _ => return Rest::At(state),
            };
            if matches!(step.action, Action::JumpThrough | Action::CallThrough) {
                let Some(&target) = self.constant_slots.get(&state.at) else { return Rest::Through(state) };
                state.at = target;
            }
            count += 1;
            if state == earlier {
                return Rest::Endless;
            } else if count.is_power_of_two() {
                earlier = state;
            }
        }
    }

    pub fn rest_through(&self, slot: Addr<S>) -> Rest<S> {
        let target = self.constant_slots.get(&slot);
        target.map_or(Rest::Through(Origin::at(slot)), |&target| self.rest_from(Origin::at(target)))
    }

    /// Lets the kernel take back the pages at these addresses, or all of them. They return when touched.
    pub fn release(&self, addresses: Option<Range<Addr<S>>>) {
        self.elf
            .release_part(addresses.map_or(self.elf.data, |addresses| self.elf.bytes(addresses).unwrap_or_default()));
    }
}
