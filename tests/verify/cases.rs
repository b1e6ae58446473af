//! Damage to the tests for the usual cases of a switch.

use super::*;

const WRONG: [Flaw; 3] = [Flaw::Instruction, Flaw::Target, Flaw::TableEntry];

fn switches(toolchain: Toolchain) -> Sample {
    Sample::new(Case::named("passes/switches"), toolchain)
}

/// Each comparison of the index, with the branch behind it.
fn tests(sample: &Sample) -> Vec<[Instruction; 2]> {
    let is_recoded = |it: &Instruction| sample.map.span_at(it.ip()).unwrap().kind == SpanKind::Recoded;
    let compares = sample.new_instructions(|it| it.code() == Code::Cmp_rm64_imm8 && is_recoded(it));
    compares.map(|compare| [compare, sample.decode(&(compare.next_ip()..compare.next_ip() + 6))[0]]).collect()
}

fn invert(sample: &Sample, branch: &Instruction) -> Damage {
    sample.flip(branch.ip() + u64::from(branch.is_jcc_near()), 1)
}

#[test]
fn wrong_tests_of_an_absolute_table_are_found() {
    let sample = switches(FIXED_ADDRESS);
    let tests = tests(&sample);
    assert_eq!(tests.len(), 3);
    // Another key, another register, the other way, and a test that leads back to itself.
    sample.assert_finds(&WRONG, tests.iter().map(|[compare, _]| sample.flip(compare.next_ip() - 1, 2)));
    sample.assert_finds(&WRONG, tests.iter().map(|[compare, _]| sample.flip(compare.ip() + 2, 1)));
    sample.assert_finds(&WRONG, tests.iter().map(|[_, branch]| invert(&sample, branch)));
    sample.assert_finds(&WRONG, tests.iter().filter_map(|[compare, branch]| sample.aim(branch, compare.ip())));
}

#[test]
fn wrong_tests_of_a_relative_table_are_found() {
    let sample = switches(Toolchain::DEFAULT);
    let table_tests: Vec<_> =
        sample.added(Code::Lea_r64_m).map(|lea| sample.decode(&(lea.ip()..lea.ip() + 32))).collect();
    assert_eq!(table_tests.len(), 3);
    let each = |damage: &dyn Fn(&[Instruction]) -> Damage| {
        sample.assert_finds(&WRONG, table_tests.iter().map(|test| damage(test)));
    };
    // Another table, base or key; the other way; and another sum.
    each(&|test| sample.flip(test[0].next_ip() - 4, 4));
    each(&|test| sample.flip(test[1].next_ip() - 1, 1));
    each(&|test| sample.flip(test[2].next_ip() - 4, 2));
    each(&|test| invert(&sample, &test[3]));
    each(&|test| sample.flip(test[5].next_ip() - 1, 1));
    let branches = table_tests.iter().map(|test| &test[3]);
    let compare_before =
        |branch: &Instruction| tests(&sample).iter().map(|test| test[0].ip()).rfind(|&at| at < branch.ip());
    sample.assert_finds(&WRONG, branches.filter_map(|branch| sample.aim(branch, compare_before(branch)?)));
}

#[test]
fn a_test_of_a_table_that_can_change_is_found() {
    let sample = switches(FIXED_ADDRESS);
    let table = sample.section(".rodata").start;
    let [before, after] = [&sample.before, &sample.after].map(|image| {
        let (elf, mut bytes) = (image.elf(), image.bytes.clone());
        let holds_table = |it: &goblin::elf::ProgramHeader| {
            it.p_type == goblin::elf::program_header::PT_LOAD && it.vm_range().contains(&(table as usize))
        };
        let index = elf.program_headers.iter().position(holds_table).unwrap();
        bytes[elf.header.e_phoff as usize + 56 * index + 4] |= goblin::elf::program_header::PF_W as u8;
        bytes
    });
    let failure: Failure = verify_bytes(&before, &after).unwrap_err().downcast().unwrap();
    let is_in_new_code = |address: u64| sample.after.new_code().contains(&address);
    assert!(failure.findings.iter().any(|it| it.flaw == Flaw::TableEntry && is_in_new_code(it.address)), "{failure}");
}
