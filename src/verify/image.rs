//! One file as running code: its instructions, and where control comes to rest.
//!
//! Jumps, nops and landing markers change nothing but the program counter. Two addresses from which they lead to
//! the same instruction are interchangeable as destinations, and that one idea covers reordered, threaded and
//! duplicated blocks, conditional tail calls and bypassed linker stubs.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::arch::check::{Action, Checker, Step};
use crate::elf::Elf;

/// What happens first, apart from jumping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// The instruction at this address runs.
    At(u64),
    /// Control goes to whatever this word holds at the time.
    Through(u64),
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
}

impl<'a> Image<'a> {
    pub fn new(elf: &'a Elf<'a>, checker: &'static dyn Checker, slots: FxHashMap<u64, u64>, is_mapped: bool) -> Self {
        Self { elf, checker, constant_slots: slots, is_mapped }
    }

    /// Empty if nothing is stored at `address`.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        self.elf.bytes_from(address).unwrap_or_default()
    }

    pub fn step(&self, address: u64) -> Step {
        self.checker.step(self.bytes_from(address), address)
    }

    pub fn has_marker(&self, address: u64) -> bool {
        self.step(address).action == Action::Marker
    }

    pub fn rest_from(&self, mut address: u64) -> Rest {
        // Brent's test for cycles: compare with an earlier address, which is renewed at each power of two.
        let (mut earlier, mut count) = (address, 0u64);
        loop {
            let step = self.step(address);
            address = match step.action {
                Action::Nop | Action::Marker => step.end,
                Action::Jump => step.target,
                Action::JumpThrough => match self.constant_slots.get(&step.target) {
                    Some(&target) => target,
                    None => return Rest::Through(step.target),
                },
                _ => return Rest::At(address),
            };
            count += 1;
            if address == earlier {
                return Rest::Endless;
            } else if count.is_power_of_two() {
                earlier = address;
            }
        }
    }

    pub fn rest_through(&self, slot: u64) -> Rest {
        self.constant_slots.get(&slot).map_or(Rest::Through(slot), |&target| self.rest_from(target))
    }

    /// Lets the kernel take back the pages of bytes that have been checked. They return when touched.
    pub fn release(&self, addresses: Range<u64>) {
        // A multiple of every page size.
        const UNIT: usize = 1 << 16;
        let Some(bytes) = self.elf.bytes(addresses).filter(|_| self.is_mapped) else { return };
        let Range { start, end } = bytes.as_ptr_range();
        let start = start.map_addr(|start| start.next_multiple_of(UNIT));
        let len = (end.addr() / UNIT * UNIT).saturating_sub(start.addr());
        // SAFETY: the pages lie within a read-only mapping of a file, so their content does not change.
        unsafe { libc::madvise(start.cast_mut().cast(), len, libc::MADV_DONTNEED) };
    }
}
