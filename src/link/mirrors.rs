//! The tables through which new code dispatches a switch whose own table cannot reach it.
//!
//! A mirror has a 32-bit word for each value that an entry of the old table could have. The word leads to the copy
//! of what that entry names or, if that has none, to the old code. So it is right whatever the old table holds.

use rayon::prelude::*;

use super::assembled::MirrorTable;
use super::placement::{Home, Placement};
use crate::address::NewAddr;
use crate::arch::Isa;
use crate::elf::Output;

/// Adds the mirrors of all functions, and returns the address of the first.
pub fn add(placement: &Placement, output: &mut Output) -> NewAddr {
    let (isa, start) = (placement.program.isa, output.next_address(4));
    let users: Vec<_> = placement.functions.iter().filter(|(function, _)| !function.mirrors.is_empty()).collect();
    let pieces = users.into_par_iter().map(|(function, home)| {
        let mut bytes = Vec::new();
        for mirror in &function.mirrors {
            bytes.extend(words(isa, mirror, home, start + home.mirrors + bytes.len() as u64).into_flattened());
        }
        bytes.into()
    });
    let pieces: Vec<_> = pieces.collect();
    if !pieces.is_empty() {
        output.add_data(".rodata.relayout.tables", 4, pieces);
    }
    start
}

fn words(isa: &dyn Isa, MirrorTable { plan, copies }: &MirrorTable, home: &Home, address: NewAddr) -> Vec<[u8; 4]> {
    let base = isa.mirror_base(address + u64::from(plan.origin()));
    let word = |target: NewAddr| (target.distance_from(base) as u32).to_le_bytes();
    let mut words: Vec<_> = plan.entries.clone().map(|entry| word(plan.switch.target(entry).in_output())).collect();
    for &(old, copy) in copies {
        let position = old.distance_from(plan.switch.target(plan.entries.start)) >> plan.switch.shift;
        if let Some(slot) = words.get_mut(position as usize) {
            *slot = word(home.address_of(copy));
        }
    }
    words
}
