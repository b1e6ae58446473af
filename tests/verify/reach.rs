//! Damage to what lets unusual code move.

use super::*;

#[test]
fn a_branch_may_skip_a_lock_prefix_and_no_more() {
    let sample = Sample::new(Case::named("hazards/lock-prefix"), Toolchain::DEFAULT);
    let skips = sample.new_instructions(|branch| is_direct(branch) && branch.near_branch64() == branch.next_ip() + 1);
    let aim = |branch: Instruction| [0, 2].map(|bytes| sample.aim(&branch, branch.next_ip() + bytes).unwrap());
    sample.assert_finds(&[Flaw::Target], skips.flat_map(aim));
}

#[test]
fn a_system_call_in_new_code_is_found() {
    let sample = Sample::new(Case::named("hazards/system-call-address"), Toolchain::DEFAULT);
    assert_eq!(sample.new_instructions(|found| found.code() == Code::Syscall).count(), 0);
    let is_plain = |found: &Instruction| found.len() == 2 && found.flow_control() == FlowControl::Next;
    let copy = sample.new_instructions(is_plain).next().unwrap().ip();
    let span = sample.map.span_at(copy).unwrap();
    sample.assert_finds_in_both(Flaw::KnownAddress, span.old + (copy - span.new), copy, b"\x0f\x05");
}

#[test]
fn wrong_differences_of_labels_are_found() {
    let sample = Sample::new(Case::named("reach/label-table"), Toolchain::DEFAULT);
    let entries: Vec<_> = sample.changed_words(".rodata", 4).collect();
    assert!(entries.len() >= 3);
    let swap = |pair: &[Range<u64>]| sample.write(pair[0].start, sample.new_bytes(&pair[1]));
    sample.assert_finds(&[Flaw::TableEntry], entries.windows(2).map(swap));
}

#[test]
fn a_copy_may_lack_a_record_only_if_its_original_does() {
    let bare = Sample::new(Case::named("hazards/built-without-unwind"), Toolchain::DEFAULT);
    assert!(bare.records(true).len() + 3 <= bare.map.parts.len());
    let described = Sample::mixed(Toolchain::DEFAULT);
    // A record for no code counts as none.
    let emptied = described.records(true).into_iter().map(|record| described.write(record.0.start + 12, &[0; 4]));
    described.assert_finds(&[Flaw::UnwindRecord], emptied);
}

#[test]
fn static_relocations_show_which_words_of_writable_data_are_addresses() {
    let flags = "-Wl,--emit-relocs -fno-omit-frame-pointer -fno-shrink-wrap";
    let sample = Sample::new(Case::named("hazards/address-bounds").with_flags(flags), FIXED_ADDRESS);
    let (run, place) = (&sample.before.symbols("run")[0], sample.before.symbols("handlers")[0].start);
    let code: Vec<_> = Decoder::with_ip(64, sample.old_bytes(run), run.start, 0).into_iter().collect();
    let call = code.iter().find(|found| found.flow_control() == FlowControl::IndirectCall).unwrap();
    sample.assert_finds_in_both(Flaw::KnownAddress, place, place, &call.next_ip().to_le_bytes());
    sample.assert_finds_in_both(Flaw::EntersJump, place, place, &code[1].ip().to_le_bytes());
}

#[test]
fn a_label_that_code_forms_keeps_its_address_and_gets_a_true_jump() {
    let sample = Sample::new(Case::named("hazards/label-behind-call"), Toolchain::DEFAULT);
    let old = &sample.before.symbols("interpret")[0];
    let is_label = |lea: &Instruction| lea.mnemonic() == Mnemonic::Lea && old.contains(&lea.ip_rel_memory_address());
    let lea = sample.new_instructions(is_label).next().unwrap();
    let jump = sample.decode(&(lea.ip_rel_memory_address()..old.end + 5))[0];
    assert!(sample.after.new_code().contains(&jump.near_branch64()));
    sample.assert_finds(&[Flaw::Operand], sample.aim(&lea, jump.near_branch64()));
    sample.assert_finds(&[Flaw::Redirect], sample.aim(&jump, lea.ip()));
}
