//! Tracing probes (USDT). A note names the `nop` that a tracer replaces, so each copy of it needs a note of its own.

use crate::address::RangeMap;
use crate::elf::{Elf, Output};
use crate::map::AddressMap;

pub fn update<'a>(elf: &Elf<'a>, map: &AddressMap, output: &mut Output<'a>) {
    let Some(index) = elf.section_index(".note.stapsdt").filter(|&index| !elf.sections[index].is_loaded()) else {
        return;
    };
    let probes: RangeMap<_> = elf.probes().collect();
    let mut notes = elf.sections[index].data.to_vec();
    for span in map.spans.iter().filter(|_| !probes.is_empty()) {
        for &(address, note) in probes.within(&(span.old.at..span.old_end())) {
            notes.resize(notes.len().next_multiple_of(4), 0);
            notes.extend([8, note.body.len() as u32, note.kind].map(u32::to_le_bytes).as_flattened());
            notes.extend(b"stapsdt\0");
            notes.extend((span.new + (address - span.old.at)).to_le_bytes());
            notes.extend(&note.body[8..]);
        }
    }
    notes.resize(notes.len().next_multiple_of(4), 0);
    output.replace_section(index, elf.sections[index].in_output(), vec![notes.into()]);
}
