//! Damage to what a program sees of its own addresses, and to the routines that are added to it.

use super::*;

fn copy_of(sample: &Sample, name: &str) -> (u64, u64) {
    let old = sample.before.symbols(name)[0].start;
    (old, sample.map.parts.iter().find(|part| part.function == old && part.is_entry).unwrap().code.start)
}

/// The places in `section` that hold `address`.
fn words_holding(sample: &Sample, section: &str, address: u64) -> Vec<u64> {
    sample.section(section).step_by(8).filter(|&at| sample.new_bytes(&(at..at + 8)) == address.to_le_bytes()).collect()
}

#[test]
fn a_function_address_with_another_value_is_found() {
    let case = Case::named("hazards/virtual-slots").with_flags("-fcf-protection=full -fno-devirtualize-speculatively");
    let sample = Sample::new(case, Toolchain::DEFAULT);
    let moving = |(old, new): (u64, u64)| {
        let places = words_holding(&sample, ".rela.dyn", old);
        places.into_iter().map(|at| sample.write(at, &new.to_le_bytes())).collect::<Vec<_>>()
    };
    sample.assert_finds(&[Flaw::FunctionAddress], moving(copy_of(&sample, "_Z10drop_valuem")));
    // Its one slot may change, but an instruction forms the address too.
    sample.assert_finds(&[Flaw::SplitAddress], moving(copy_of(&sample, "_ZN6Circle4stepEm")));

    let (old, new) = copy_of(&sample, "_ZN5Shape9inheritedEm");
    let slots = words_holding(&sample, ".rela.dyn", new);
    assert_eq!(slots.len(), 2);
    sample.assert_finds(&[Flaw::SplitAddress], slots.iter().map(|&at| sample.write(at, &old.to_le_bytes())));
    // A pointer to just behind the marker of a function is equivalent, but the processor would refuse it.
    sample.assert_finds(&[Flaw::Hardening], slots.iter().map(|&at| sample.write(at, &(new + 4).to_le_bytes())));
}

#[test]
fn an_instruction_that_forms_the_address_of_a_copy_is_found() {
    let sample = Sample::new(Case::named("hazards/address-saved"), Toolchain::DEFAULT);
    let (old, new) = copy_of(&sample, "by_content");
    let forms = |lea: &Instruction| lea.mnemonic() == Mnemonic::Lea && lea.ip_rel_memory_address() == old;
    sample.assert_finds(&[Flaw::Operand], sample.new_instructions(forms).filter_map(|lea| sample.aim(&lea, new)));
}

#[test]
fn a_changed_dynamic_symbol_is_found() {
    let sample = Sample::new(Case::named("hazards/dynamic-symbol-walk"), Toolchain::DEFAULT);
    let (old, new) = copy_of(&sample, "test_one");
    let values = words_holding(&sample, ".dynsym", old);
    sample.assert_finds(&[Flaw::DynamicSymbol], values.iter().map(|&at| sample.write(at, &new.to_le_bytes())));
    sample.assert_finds(&[Flaw::DynamicSymbol], values.iter().map(|&at| sample.flip(at + 8, 1)));
}

#[test]
fn a_wrong_start_up_routine_is_found() {
    let dir = Scratch::new();
    let source = r#"__asm__(".text; .fill 17 << 20, 1, 0xcc"); int madvise(); void *import = madvise;"#;
    fs::write(dir.join("large.c"), source).unwrap();
    let sample = Sample::new(
        Case::named("programs/mixed").with_flags(dir.join("large.c").to_str().unwrap()),
        Toolchain::DEFAULT,
    );
    let routine = sample.decode(&(sample.after.elf().entry..sample.after.new_code().end));
    let last = |code| routine.iter().rfind(|instruction| instruction.code() == code).unwrap();
    let (jump, system_call) = (last(Code::Jmp_rel32_64), last(Code::Syscall));
    sample.assert_finds(&[Flaw::Target], sample.aim(jump, sample.before.symbols("main")[0].start));
    let (number, advice) = (system_call.ip() - 4, system_call.ip() - 9);
    sample.assert_finds(
        &[Flaw::Padding],
        [number, advice, last(Code::Pop_r64).ip()].map(|address| sample.flip(address, 1)),
    );

    sample.assert_finds_renamed(Flaw::SystemCall, "madvise", "sadvise");
}

#[test]
fn a_copy_of_code_that_is_known_by_its_address_is_found() {
    let sample = Sample::new(Case::named("hazards/frame-names"), Toolchain::DEFAULT);
    sample.assert_finds_renamed(Flaw::KnownAddress, "backtrace", "mcount");

    // A pointer of the original comes to hold a return address.
    let run = &sample.before.symbols("describe")[0];
    let call =
        Decoder::with_ip(64, sample.old_bytes(run), run.start, 0).into_iter().find(Instruction::is_call_near).unwrap();
    let [old, new] = [&sample.before, &sample.after].map(|image| image.section(".rela.dyn").unwrap().sh_addr + 16);
    sample.assert_finds_in_both(Flaw::KnownAddress, old, new, &call.next_ip().to_le_bytes());
}

#[test]
fn wrong_addresses_for_the_c_library_to_name_are_found() {
    let sample = Sample::new(Case::named("hazards/frame-names"), Toolchain::DEFAULT);
    let table = sample.section(".rodata.relayout.names");
    let known =
        table.clone().step_by(8).map(|pair| pair + 4).filter(|&old| sample.new_bytes(&(old..old + 4)) != [0; 4]);
    sample.assert_finds(&[Flaw::Names], known.map(|old| sample.flip(old + 1, 1)));
    sample.assert_finds(&[Flaw::Names], [sample.flip(table.end - 5, 0x80)]);
    sample.assert_finds_renamed(Flaw::Names, "dladdr", "dlsym");
    let wrappers = sample.decode(&(sample.map.parts.last().unwrap().code.end..sample.after.new_code().end));
    let sums = wrappers.iter().filter(|instruction| instruction.mnemonic() == Mnemonic::Sbb);
    sample.assert_finds(&[Flaw::Padding], sums.map(|sum| sample.flip(sum.next_ip() - 1, 1)));
}
