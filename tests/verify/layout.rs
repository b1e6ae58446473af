//! Damage to headers, segments and the old image.

use goblin::elf::program_header::{PF_W, PF_X, PT_GNU_RELRO, PT_GNU_STACK, PT_LOAD};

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
