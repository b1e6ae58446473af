//! Tracing probes (USDT). A note names the `nop` that a tracer replaces, so each copy of it needs a note of its own.

use crate::elf::{Elf, Output};
use crate::map::AddressMap;

pub fn update<'a>(elf: &Elf<'a>, map: &AddressMap, output: &mut Output<'a>) {
    let Some(index) = elf.section_index(".note.stapsdt").filter(|&index| !elf.sections[index].is_loaded()) else {
        return;
    };
    let mut probes: Vec<_> = elf.probes().collect();
    probes.sort_by_key(|probe| probe.0);
    let mut notes = elf.sections[index].data.to_vec();
    for span in map.spans.iter().filter(|_| !probes.is_empty()) {
        let later = &probes[probes.partition_point(|probe| probe.0 < span.old)..];
        for (address, note) in later.iter().take_while(|probe| probe.0 < span.old_end()) {
            notes.resize(notes.len().next_multiple_of(4), 0);
            notes.extend([8, note.body.len() as u32, note.kind].map(u32::to_le_bytes).as_flattened());
            notes.extend(b"stapsdt\0");
            notes.extend((span.new + (address - span.old)).to_le_bytes());
            notes.extend(&note.body[8..]);
        }
    }
    notes.resize(notes.len().next_multiple_of(4), 0);
    output.replace_section(index, elf.sections[index], vec![notes.into()]);
}
