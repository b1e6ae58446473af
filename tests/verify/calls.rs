//! Damage to what gives each call one return address.

use super::*;

fn trackers(toolchain: Toolchain) -> Sample {
    Sample::new(Case::named("hazards/call-site-identity"), toolchain)
}

#[test]
fn an_old_call_that_strays_can_reach_is_found() {
    let sample = trackers(Toolchain::DEFAULT);
    let function = &sample.before.symbols("rejoined")[0];
    let mut map = sample.map.clone();
    let rejoins: Vec<_> =
        map.overwritten.extract_if(.., |jump| function.contains(&jump.start) && jump.start != function.start).collect();
    assert!(!rejoins.is_empty());
    let mut file = sample.after.bytes.clone();
    rejoins.iter().for_each(|jump| file[sample.after.offsets(jump)].copy_from_slice(sample.old_bytes(jump)));
    let (elf, encoded) = (sample.after.elf(), map.encode());
    let index = elf
        .section_headers
        .iter()
        .position(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(map::SECTION))
        .unwrap();
    file[elf.section_headers[index].sh_offset as usize..][..encoded.len()].copy_from_slice(&encoded);
    file[elf.header.e_shoff as usize + 64 * index + 32..][..8].copy_from_slice(&encoded.len().to_le_bytes());
    let failure: Failure = verify_bytes(&sample.before.bytes, &file).unwrap_err().downcast().unwrap();
    let found: Vec<_> = failure.findings.iter().map(|finding| (finding.flaw, finding.function.as_deref())).collect();
    assert_eq!(found, [(Flaw::ReturnAddress, Some("rejoined"))]);
}

#[test]
fn a_second_call_for_one_site_is_found() {
    let sample = trackers(FIXED_ADDRESS);
    // A direct call in the place of a selection does the same, but from another address.
    let direct = |store: Instruction| {
        let distance = store.immediate(1).wrapping_sub(store.ip() + 5) as u32;
        sample.write(store.ip(), &[&[0xe8], &distance.to_le_bytes()[..], &[0x90; 4]].concat())
    };
    sample.assert_finds(&[Flaw::ReturnAddress], selections(&sample, Code::Mov_rm64_imm32).map(direct));
}

/// The added instructions of this form.
fn selections(sample: &Sample, code: Code) -> impl Iterator<Item = Instruction> {
    sample.new_instructions(move |found| {
        found.code() == code && sample.map.span_at(found.ip()).unwrap().kind == SpanKind::Added
    })
}

#[test]
fn wrong_selections_and_guards_are_found() {
    let any = [Flaw::Instruction, Flaw::Target];
    let fixed = trackers(FIXED_ADDRESS);
    fixed.assert_finds(
        &any,
        selections(&fixed, Code::Mov_rm64_imm32).map(|store| fixed.flip(store.next_ip() - 4, 0x10)),
    );
    let movable = trackers(Toolchain::DEFAULT);
    movable.assert_finds(&any, selections(&movable, Code::Lea_r64_m).map(|lea| movable.flip(lea.next_ip() - 4, 0x10)));
    for sample in [&fixed, &movable] {
        let words = [Code::Mov_rm64_r64, Code::Mov_r64_rm64, Code::Call_rm64]
            .into_iter()
            .flat_map(|code| selections(sample, code));
        let on_stack: Vec<_> = words.filter(|word| word.memory_base() == iced_x86::Register::RSP).collect();
        // Another word of the stack, and another register.
        sample.assert_finds(&any, on_stack.iter().map(|word| sample.flip(word.next_ip() - 1, 0x20)));
        sample.assert_finds(
            &any,
            on_stack
                .iter()
                .filter(|word| !word.is_call_near_indirect())
                .map(|word| sample.flip(word.next_ip() - 3, 0x10)),
        );
    }
}
