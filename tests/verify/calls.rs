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
    let direct = |lea: Instruction| {
        let distance = lea.memory_displacement64().wrapping_sub(lea.ip() + 5) as u32;
        sample.write(lea.ip(), &[&[0xe8], &distance.to_le_bytes()[..], &[0x90; 2]].concat())
    };
    sample.assert_finds(&[Flaw::ReturnAddress], sample.added(Code::Lea_r64_m).map(direct));
}

const WRONG: [Flaw; 2] = [Flaw::Instruction, Flaw::Target];

#[test]
fn wrong_uses_of_the_spare_register_are_found() {
    for sample in [trackers(FIXED_ADDRESS), trackers(Toolchain::DEFAULT)] {
        // Another address, and another register.
        sample.assert_finds(&WRONG, sample.added(Code::Lea_r64_m).map(|lea| sample.flip(lea.next_ip() - 4, 0x10)));
        let loads = sample.added(Code::Lea_r64_m).chain(sample.added(Code::Mov_r64_rm64));
        sample.assert_finds(&WRONG, loads.map(|load| sample.flip(load.ip() + 2, 0x08)));
        sample.assert_finds(&WRONG, sample.added(Code::Call_rm64).map(|call| sample.flip(call.next_ip() - 1, 1)));
    }
}

/// Its callers keep values in the spare register, so its selections are on the stack.
fn holders(toolchain: Toolchain) -> Sample {
    Sample::new(Case::named("hazards/spare-register"), toolchain)
}

fn on_stack(sample: &Sample, code: Code) -> impl Iterator<Item = Instruction> {
    sample.added(code).filter(|word| word.memory_base() == iced_x86::Register::RSP)
}

#[test]
fn wrong_selections_and_guards_on_the_stack_are_found() {
    let (fixed, movable) = (holders(FIXED_ADDRESS), holders(Toolchain::DEFAULT));
    let stores = on_stack(&fixed, Code::Mov_rm64_imm32);
    fixed.assert_finds(&WRONG, stores.map(|store| fixed.flip(store.next_ip() - 4, 0x10)));
    movable.assert_finds(&WRONG, movable.added(Code::Lea_r64_m).map(|lea| movable.flip(lea.next_ip() - 4, 0x10)));
    // Another word of the stack, and another register.
    let moves = || on_stack(&movable, Code::Mov_rm64_r64).chain(on_stack(&movable, Code::Mov_r64_rm64));
    let words = moves().chain(on_stack(&movable, Code::Call_rm64));
    movable.assert_finds(&WRONG, words.map(|word| movable.flip(word.next_ip() - 1, 0x20)));
    movable.assert_finds(&WRONG, moves().map(|word| movable.flip(word.next_ip() - 3, 0x10)));
}

#[test]
fn the_spare_register_is_refused_where_a_caller_may_keep_it() {
    let sample = holders(FIXED_ADDRESS);
    for name in ["holder", "closed", "forced", "described", "above_saver"] {
        let function = sample.before.symbols(name).remove(0);
        let parts: Vec<_> = sample.map.parts.iter().filter(|part| part.function == function.start).collect();
        let is_own = |it: &Instruction| parts.iter().any(|part| part.code.contains(&it.ip()));
        let mut file = sample.after.bytes.clone();
        let mut replace = |old: Instruction, new: &[u8]| {
            file[sample.offset(old.ip())..][..old.len()].copy_from_slice(new);
        };
        // Prefixes that mean nothing keep the lengths.
        for store in on_stack(&sample, Code::Mov_rm64_imm32).filter(is_own) {
            let distance = store.immediate(1).wrapping_sub(store.next_ip()) as u32;
            replace(store, &[&b"\x3e\x3e\x4c\x8d\x1d"[..], &distance.to_le_bytes()].concat());
        }
        on_stack(&sample, Code::Call_rm64).filter(is_own).for_each(|call| replace(call, b"\x3e\x3e\x41\xff\xd3"));
        let failure: Failure = verify_bytes(&sample.before.bytes, &file).unwrap_err().downcast().unwrap();
        assert!(failure.findings.iter().any(|finding| finding.flaw == Flaw::Instruction), "{name}: {failure}");
    }
}
