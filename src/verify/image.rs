//! One file as running code: its instructions, and where control comes to rest.
//!
//! Jumps, nops and landing markers change nothing but the program counter. Two addresses from which they lead to
//! the same instruction are interchangeable as destinations, and that one idea covers reordered, threaded and
//! duplicated blocks, conditional tail calls and bypassed linker stubs. A call joins them if the push of its return
//! address is put off, and so does the return that would pop it again. That covers inlining.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::arch::check::{Action, Checker, Step};
use crate::elf::Elf;

/// A point in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// The next instruction.
    pub at: u64,
    /// The address of a call that has been entered and has not pushed its return address, or 0.
    pub call: u64,
}

impl State {
    pub fn at(address: u64) -> Self {
        Self { at: address, call: 0 }
    }

    pub fn moved_to(self, at: u64) -> Self {
        Self { at, ..self }
    }

    /// Whether the callee's next instruction is not `at`, but what a word below the stack pointer leads to.
    pub fn is_selected(self) -> bool {
        self.call != 0 && self.at == crate::map::selected(self.call)
    }
}

/// What happens first, apart from jumping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// An instruction runs.
    At(State),
    /// Control goes to whatever the word at this address holds at the time.
    Through(State),
    /// Nothing ever does.
    Endless,
}

pub struct Image<'a> {
    pub elf: &'a Elf<'a>,
    pub checker: &'static dyn Checker,
    /// The slots of offset tables that hold the same address throughout every run.
    constant_slots: FxHashMap<u64, u64>,
    /// Whether the bytes are a mapping of a file, whose pages can be given back.
    is_mapped: bool,
    is_optimized: bool,
}

impl<'a> Image<'a> {
    pub fn new(elf: &'a Elf<'a>, checker: &'static dyn Checker, slots: FxHashMap<u64, u64>, is_mapped: bool) -> Self {
        Self {
            elf,
            checker,
            constant_slots: slots,
            is_mapped,
            is_optimized: elf.section(crate::map::SECTION).is_some(),
        }
    }

    /// Empty if nothing is stored at `address`.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        self.elf.bytes_from(address).unwrap_or_default()
    }

    pub fn step(&self, address: u64) -> Step {
        self.checker.step(self.bytes_from(address), address)
    }

    pub fn has_marker(&self, address: u64) -> bool {
        self.checker.has_marker(self.bytes_from(address))
    }

    pub fn veneer(&self, address: u64) -> Option<Step> {
        self.checker.veneer(self.bytes_from(address), address).filter(|_| self.is_optimized)
    }

    /// The state once the call that `state` is in has returned.
    pub fn after_return(&self, state: State) -> State {
        State::at(self.step(state.call).end)
    }

    pub fn rest_from(&self, mut state: State) -> Rest {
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
                Action::Call | Action::CallThrough if state.call == 0 => State { at: step.target, call: state.at },
                Action::Return if state.call != 0 => self.after_return(state),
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

    pub fn rest_through(&self, slot: u64) -> Rest {
        let target = self.constant_slots.get(&slot);
        target.map_or(Rest::Through(State::at(slot)), |&target| self.rest_from(State::at(target)))
    }

    /// Lets the kernel take back the pages at these addresses, or all of them. They return when touched.
    pub fn release(&self, addresses: Option<Range<u64>>) {
        // A multiple of every page size.
        const UNIT: usize = 1 << 16;
        let bytes = addresses.map_or(Some(self.elf.data), |addresses| self.elf.bytes(addresses));
        let Some(Range { start, end }) = bytes.filter(|_| self.is_mapped).map(<[u8]>::as_ptr_range) else { return };
        let start = start.map_addr(|start| (start / UNIT * UNIT).max(self.elf.data.as_ptr().addr()));
        // SAFETY: the pages lie within a read-only mapping of a file, so their content does not change.
        unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED) };
    }
}
