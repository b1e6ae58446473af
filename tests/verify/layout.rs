//! Damage to headers, segments and the old image.

use goblin::elf::program_header::{PF_W, PF_X, PT_GNU_RELRO, PT_GNU_STACK, PT_LOAD, PT_NOTE, ProgramHeader};

use super::*;

#[test]
fn lost_protections_are_found() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let segments = sample.after.elf().program_headers;
    let headers = || segments.iter().zip((64..).step_by(56));
    let granting = |kind, flag: u32| {
        let lacking = headers().filter(move |(segment, _)| segment.p_type == kind && segment.p_flags & flag == 0);
        lacking.map(move |(segment, offset)| (offset + 4, (segment.p_flags | flag).to_le_bytes().into()))
    };
    sample.assert_finds(&[Flaw::Hardening], granting(PT_GNU_STACK, PF_X));
    sample.assert_finds(&[Flaw::Hardening], granting(PT_LOAD, PF_X).chain(granting(PT_LOAD, PF_W)));
    let sealing = headers().filter(|(segment, _)| matches!(segment.p_type, PT_GNU_RELRO | PT_GNU_STACK));
    sample.assert_finds(&[Flaw::Hardening], sealing.map(|(_, offset)| (offset, vec![0; 4])));
    sample.assert_finds(&[Flaw::ChangedByte], [sample.flip(sample.section(".note.gnu.property").start + 24, 1)]);
}

#[test]
fn a_changed_front_is_found() {
    let sample = Sample::new(Case::named("hazards/own-note"), Toolchain::DEFAULT);
    let segments = sample.after.elf().program_headers;
    let headers = || segments.iter().zip((64..).step_by(56));
    let notes = || headers().filter(|(segment, _)| segment.p_type == PT_NOTE);
    sample.assert_finds(&[Flaw::OldImage], notes().map(|(_, offset)| (offset, vec![0; 4])));
    let longer = |(notes, offset): (&ProgramHeader, usize)| {
        (offset + 32, [notes.p_filesz + 4; 2].map(u64::to_le_bytes).concat())
    };
    sample.assert_finds(&[Flaw::OldImage], notes().map(longer));

    // The original comes to name a note that has moved.
    let (old, stamp) =
        (sample.before.section(".note.gnu.build-id").unwrap().sh_addr, sample.before.symbols("stamp")[0].clone());
    let forms = |lea: &Instruction| lea.mnemonic() == Mnemonic::Lea && stamp.contains(&lea.ip_rel_memory_address());
    let run = &sample.before.symbols("run")[0];
    let lea = Decoder::with_ip(64, sample.old_bytes(run), run.start, 0).into_iter().find(forms).unwrap();
    let (field, distance) = (lea.next_ip() - 4, (old + 4).wrapping_sub(lea.next_ip()) as u32);
    sample.assert_finds_in_both(Flaw::OldImage, field, field, &distance.to_le_bytes());
}

#[test]
fn a_stale_header_at_the_old_start_is_found() {
    let sample = Sample::mixed(Toolchain::named("nopie+static"));
    let start = sample.before.elf().program_headers.iter().find(|load| load.p_type == PT_LOAD).unwrap().p_vaddr;
    assert_ne!(sample.offset(start), 0, "the file has not grown downward");
    sample.assert_finds(
        &[Flaw::OldImage],
        [sample.write(start, sample.old_bytes(&(start..start + 64))), sample.write(start, &[0; 64])],
    );
}

#[test]
fn lost_tables_and_a_lower_alignment_are_found() {
    let sample =
        Sample::new(Case::named("programs/mixed").with_flags("-Wl,-z,max-page-size=0x4000"), Toolchain::DEFAULT);
    let elf = sample.after.elf();
    let new_loads = elf
        .program_headers
        .iter()
        .zip((64..).step_by(56))
        .filter(|(load, _)| load.p_vaddr >= sample.after.new_code().start);
    let lowered = new_loads
        .filter(|(load, _)| load.p_type == PT_LOAD)
        .map(|(_, offset)| (offset + 48, 0x1000u64.to_le_bytes().into()));
    sample.assert_finds(&[Flaw::Segment], lowered);
    let index =
        elf.section_headers.iter().position(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(".old.eh_frame"));
    sample.assert_finds(&[Flaw::OldImage], index.map(|index| (elf.header.e_shoff as usize + 64 * index, vec![0; 64])));
}

/// Without RELRO the program can change its table of labels, whatever the section is called.
#[test]
fn a_change_to_data_that_is_not_sealed_is_found() {
    let sample = Sample::new(Case::named("hazards/computed-goto").with_flags("-fPIC -Wl,-z,norelro"), FIXED_ADDRESS);
    assert_eq!(sample.changed_words(".data.rel.ro", 8).count(), 0);
    let label = |word: Range<u64>| {
        let old = u64::from_le_bytes(sample.new_bytes(&word).try_into().unwrap());
        let copy = sample.map.spans.iter().find(|span| span.old == old && span.kind == SpanKind::Copy)?;
        Some(sample.write(word.start, &copy.new.to_le_bytes()))
    };
    sample.assert_finds(
        &[Flaw::ChangedByte],
        sample.section(".data.rel.ro").step_by(8).filter_map(|at| label(at..at + 8)),
    );
}

#[test]
fn a_function_symbol_that_is_no_entry_is_found() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let (table, elf) = (sample.after.section(".symtab").unwrap().sh_offset as usize, sample.after.elf());
    let moved = elf.syms.iter().enumerate().filter(|(_, symbol)| elf.strtab.get_at(symbol.st_name) == Some("main"));
    let places = moved.flat_map(|(index, symbol)| {
        [symbol.st_value + 4, sample.before.symbols("main")[0].start + 5].map(|at| (index, at))
    });
    sample.assert_finds(&[Flaw::Symbol], places.map(|(index, at)| (table + 24 * index + 8, at.to_le_bytes().into())));
}
