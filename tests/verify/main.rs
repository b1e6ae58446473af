//! The verifier accepts what the optimizer writes, and rejects it after any kind of damage.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;
mod addresses;
mod calls;
mod cases;
mod layout;
mod map;
mod reach;
mod unwinding;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use common::*;
use gimli::UnwindSection;
use iced_x86::{Code, Decoder, FlowControl, Instruction, Mnemonic};
use map::{AddressMap, SpanKind};
use relayout::elf::Elf;
use relayout::verify::{Failure, Flaw, Report, verify};

const FIXED_ADDRESS: Toolchain = Toolchain { pie: false, ..Toolchain::DEFAULT };
const ROUNDS: usize = 1000;

/// A test program before and after optimizing.
struct Sample {
    dir: Scratch,
    before: Image,
    after: Image,
    map: AddressMap,
    report: Report,
}

/// Bytes to write at a file offset.
type Damage = (usize, Vec<u8>);

fn verify_bytes(before: &[u8], after: &[u8]) -> anyhow::Result<Report> {
    verify(&Elf::parse(before)?, &Elf::parse(after)?)
}

fn verify_paths(before: &Path, after: &Path) -> anyhow::Result<Report> {
    verify_bytes(&fs::read(before).unwrap(), &fs::read(after).unwrap())
}

impl Sample {
    fn new(case: Case, toolchain: Toolchain) -> Self {
        let dir = Scratch::new();
        let (original, optimized) = (case.build(toolchain, &dir.join("original")), dir.join("optimized"));
        optimize(&original, &train(&original, &[]), &optimized);
        let (before, after) = (Image::read(&original), Image::read(&optimized));
        let map = AddressMap::decode(&after.bytes[after.section(map::SECTION).unwrap().file_range().unwrap()]);
        let report = verify_bytes(&before.bytes, &after.bytes).unwrap();
        Self { dir, before, after, map, report }
    }

    fn mixed(toolchain: Toolchain) -> Self {
        Self::new(Case::named("programs/mixed").with_flags("-fcf-protection=full"), toolchain)
    }

    fn exceptions() -> Self {
        Self::new(Case::named("hazards/exceptions-split"), Toolchain::DEFAULT)
    }

    fn section(&self, name: &str) -> Range<u64> {
        let section = self.after.section(name).unwrap_or_else(|| panic!("no section {name}"));
        section.sh_addr..section.sh_addr + section.sh_size
    }

    fn offset(&self, address: u64) -> usize {
        self.after.offsets(&(address..address + 1)).start
    }

    fn new_bytes(&self, addresses: &Range<u64>) -> &[u8] {
        &self.after.bytes[self.after.offsets(addresses)]
    }

    fn old_bytes(&self, addresses: &Range<u64>) -> &[u8] {
        &self.before.bytes[self.before.offsets(addresses)]
    }

    fn decode(&self, code: &Range<u64>) -> Vec<Instruction> {
        Decoder::with_ip(64, self.new_bytes(code), code.start, 0).into_iter().collect()
    }

    fn new_instructions(&self, wanted: impl Fn(&Instruction) -> bool) -> impl Iterator<Item = Instruction> {
        self.map.parts.iter().flat_map(|part| self.decode(&part.code)).filter(wanted)
    }

    /// The instructions of this form that stand for none of the original.
    fn added(&self, code: Code) -> impl Iterator<Item = Instruction> {
        self.new_instructions(move |it| it.code() == code && self.map.span_at(it.ip()).unwrap().kind == SpanKind::Added)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Damage {
        (self.offset(address), bytes.into())
    }

    fn flip(&self, address: u64, bits: u8) -> Damage {
        self.write(address, &[self.after.bytes[self.offset(address)] ^ bits])
    }

    /// Makes the jump or branch go to `target`, if it reaches.
    fn aim(&self, jump: &Instruction, target: u64) -> Option<Damage> {
        let distance = target.wrapping_sub(jump.next_ip()) as i64;
        Some(match jump.len() {
            2 => self.write(jump.ip() + 1, &i8::try_from(distance).ok()?.to_le_bytes()),
            _ => self.write(jump.next_ip() - 4, &(distance as i32).to_le_bytes()),
        })
    }

    /// The words of a section that the optimizer has changed.
    fn changed_words(&self, name: &str, size: u64) -> impl Iterator<Item = Range<u64>> {
        let words = self.section(name).step_by(size as usize).map(move |start| start..start + size);
        let end = self.section(name).end;
        words.filter(move |word| word.end <= end && self.old_bytes(word) != self.new_bytes(word))
    }

    fn damaged(&self, (offset, bytes): &Damage) -> Vec<u8> {
        let mut file = self.after.bytes.clone();
        file[*offset..][..bytes.len()].copy_from_slice(bytes);
        file
    }

    /// Requires that each damage, on its own, is found as one of `flaws`.
    #[track_caller]
    fn assert_finds(&self, flaws: &[Flaw], damages: impl IntoIterator<Item = Damage>) {
        let damages: Vec<_> = damages.into_iter().collect();
        assert!(!damages.is_empty(), "the program has nothing to damage in this way");
        for damage in damages {
            let Err(error) = verify_bytes(&self.before.bytes, &self.damaged(&damage)) else {
                panic!("missed {damage:x?}")
            };
            let failure: &Failure = error.downcast_ref().unwrap_or_else(|| panic!("{damage:x?}: {error:#}"));
            assert!(failure.findings.iter().any(|finding| flaws.contains(&finding.flaw)), "{damage:x?}: {failure}");
        }
    }

    /// Writes `bytes` at `old` in the original and at `new` in the result, as if the optimizer had overlooked them.
    #[track_caller]
    fn assert_finds_in_both(&self, flaw: Flaw, old: u64, new: u64, bytes: &[u8]) {
        let mut before = self.before.bytes.clone();
        before[self.before.offsets(&(old..old + bytes.len() as u64))].copy_from_slice(bytes);
        let error = verify_bytes(&before, &self.damaged(&self.write(new, bytes))).unwrap_err();
        assert!(error.downcast_ref::<Failure>().unwrap().findings.iter().any(|found| found.flaw == flaw), "{error}");
    }

    /// Gives a dynamic symbol another name in both files.
    #[track_caller]
    fn assert_finds_renamed(&self, flaw: Flaw, old: &str, new: &str) {
        let [before, after] = [&self.before, &self.after].map(|image| {
            let mut bytes = image.bytes.clone();
            for at in memchr::memmem::find_iter(&image.bytes, &format!("\0{old}\0")) {
                bytes[at + 1..][..=new.len()].copy_from_slice(&[new.as_bytes(), &[0]].concat());
            }
            bytes
        });
        let error = verify_bytes(&before, &after).unwrap_err();
        assert!(error.downcast_ref::<Failure>().unwrap().findings.iter().any(|found| found.flaw == flaw), "{error}");
    }

    /// Each unwind record with its addresses, for old code or for new.
    fn records(&self, is_new: bool) -> Vec<(Range<u64>, gimli::FrameDescriptionEntry<Bytes<'_>>)> {
        let addresses = self.section(".eh_frame");
        let section = gimli::EhFrame::new(self.new_bytes(&addresses), gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(addresses.start);
        let records = section.entries(&bases).filter_map(|entry| match entry.unwrap() {
            gimli::CieOrFde::Fde(record) => Some(record.parse(gimli::EhFrame::cie_from_offset).unwrap()),
            gimli::CieOrFde::Cie(_) => None,
        });
        let wanted = records.filter(|record| self.after.new_code().contains(&record.initial_address()) == is_new);
        let start = |record: &gimli::FrameDescriptionEntry<Bytes>| addresses.start + record.offset() as u64;
        wanted.map(|record| (start(&record)..start(&record) + 4 + record.entry_len() as u64, record)).collect()
    }

    fn stripped(&self, tool: &str, file: &Image) -> PathBuf {
        let copy = with_suffix(&file.path, &format!(".{}", Path::new(tool).file_name().unwrap().display()));
        command![tool, file.path, "-o", copy].ok();
        copy
    }
}

type Bytes<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

fn is_direct(instruction: &Instruction) -> bool {
    instruction.op0_kind() == iced_x86::OpKind::NearBranch64
}

#[test]
fn the_report_counts_what_was_proven() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let report = &sample.report;
    assert_eq!(report.instructions, sample.new_instructions(|_| true).count() as u64);
    assert_eq!(report.jumps, sample.map.overwritten.len() as u64);
    assert_eq!(report.table_entries, sample.changed_words(".rodata", 4).count() as u64);
    assert!(report.functions >= 5 && report.addresses_moved == 0, "{report:?}");
}

#[test]
fn stripped_files_verify_alike() {
    let llvm_strip = format!("{LLVM_BIN}/llvm-strip");
    let linkers = [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold];
    let builds = linkers.into_iter().flat_map(|linker| {
        [true, false].map(|pie| (Toolchain { linker, pie, ..Toolchain::DEFAULT }, "exceptions-split"))
    });
    let builds: Vec<_> = builds.chain([(Toolchain::DEFAULT, "static-exe")]).collect();
    for_each_in_parallel(
        &builds,
        |build| format!("{build:?}"),
        |&(toolchain, name)| {
            let sample = Sample::new(Case::named(&format!("hazards/{name}")), toolchain);
            // llvm-strip refuses static programs from GNU ld.
            for tool in ["strip", "eu-strip", &llvm_strip].into_iter().take(if name == "static-exe" { 2 } else { 3 }) {
                let after = sample.stripped(tool, &sample.after);
                for before in [sample.before.path.clone(), sample.stripped(tool, &sample.before)] {
                    let report = verify_paths(&before, &after).unwrap_or_else(|error| panic!("{tool}: {error:#}"));
                    assert_eq!(report, sample.report, "{tool}");
                }
            }
        },
    );
}

#[test]
fn unrelated_files_are_told_apart() {
    let message =
        |before: &Image, after: &Image| format!("{:#}", verify_bytes(&before.bytes, &after.bytes).unwrap_err());
    let (one, other) = (Sample::mixed(Toolchain::DEFAULT), Sample::exceptions());
    assert!(message(&one.before, &other.after).contains("was not made from the first"));
    assert!(message(&one.before, &one.before).contains("no address map"));
    assert!(message(&one.after, &one.before).contains("name the original first"));
    let nameless = |flags| {
        Sample::new(
            Case::named("programs/mixed").with_flags("-Wl,--build-id=none").with_flags(flags),
            Toolchain::DEFAULT,
        )
    };
    assert!(message(&nameless("-O2").before, &nameless("-O1").after).contains("was not made from the first"));
}

#[test]
fn a_finding_names_its_place_and_function() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let old = sample.before.symbols("add_up")[0].start;
    let new = sample.map.parts.iter().find(|part| part.function == old).unwrap().code.start;
    let error = verify_bytes(&sample.before.bytes, &sample.damaged(&sample.flip(new + 3, 1))).unwrap_err();
    let expected = format!("at {:#x}: an instruction differs from its original ({:#x} in add_up)", new + 3, old + 3);
    assert!(error.to_string().contains(&expected), "{error}");
}

#[test]
fn wrong_branches_are_found() {
    let (sample, mut random) = (Sample::mixed(Toolchain::DEFAULT), fastrand::Rng::with_seed(1));
    // Some tests for the cases of a switch only lead to other tests, so that either way is right.
    let is_for_switch = |branch: &Instruction| {
        let old = sample.map.span_at(branch.ip()).unwrap().old;
        Decoder::new(64, sample.old_bytes(&(old..old + 15)), 0).decode().mnemonic() == Mnemonic::Movsxd
    };
    let branches = || sample.new_instructions(|it| it.is_jcc_short_or_near() && !is_for_switch(it));
    let condition = |branch: &Instruction| branch.ip() + u64::from(branch.is_jcc_near());
    sample.assert_finds(&[Flaw::Target], branches().map(|branch| sample.flip(condition(&branch), 1)));
    sample.assert_finds(
        &[Flaw::Instruction],
        branches().map(|branch| sample.flip(condition(&branch), 2 << random.u8(..3))),
    );

    // The second of two instructions that compute is no place that a jump to the first could mean.
    let transfers =
        sample.new_instructions(is_direct).filter(|jump| sample.after.new_code().contains(&jump.near_branch64()));
    let skipping = transfers.filter_map(|jump| {
        let first = sample.decode(&(jump.near_branch64()..jump.near_branch64() + 15))[0];
        let computes =
            first.flow_control() == FlowControl::Next && !matches!(first.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64);
        sample.aim(&jump, first.ip() + random.u64(1..=first.len() as u64)).filter(|_| computes)
    });
    sample.assert_finds(&[Flaw::Target, Flaw::TableEntry], skipping);
    let jumps = sample.new_instructions(Instruction::is_jmp_short_or_near);
    sample.assert_finds(&[Flaw::Target], jumps.filter_map(|jump| sample.aim(&jump, jump.ip())));
}

#[test]
fn wrong_operands_are_found() {
    let (sample, mut random) = (Sample::mixed(Toolchain::DEFAULT), fastrand::Rng::with_seed(2));
    let relative = sample.new_instructions(|instruction| instruction.is_ip_rel_memory_operand());
    let displaced = relative.map(|instruction| {
        let bytes = sample.new_bytes(&(instruction.ip()..instruction.next_ip()));
        let mut decoder = Decoder::new(64, bytes, 0);
        let decoded = decoder.decode();
        sample.flip(instruction.ip() + decoder.get_constant_offsets(&decoded).displacement_offset() as u64, 8)
    });
    sample.assert_finds(&[Flaw::Operand, Flaw::Target, Flaw::SplitAddress, Flaw::Hardening], displaced);
    let plain = sample.new_instructions(|instruction| {
        matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Add) && !instruction.is_ip_rel_memory_operand()
    });
    let flipped =
        plain.map(|instruction| sample.flip(random.u64(instruction.ip()..instruction.next_ip()), 1 << random.u8(..8)));
    sample.assert_finds(&[Flaw::Instruction, Flaw::Inlining], flipped);
}

#[test]
fn running_off_a_part_is_found() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let last = sample.map.parts.iter().filter_map(|part| sample.decode(&part.code).pop());
    let jumps = last
        .filter(|last| last.is_jmp_short_or_near() && sample.map.span_at(last.ip()).unwrap().kind != SpanKind::Copy);
    sample.assert_finds(&[Flaw::FallsOut], jumps.map(|jump| sample.write(jump.ip(), &vec![0x90; jump.len()])));
    let gaps = sample.map.parts.windows(2).filter(|pair| pair[0].code.end < pair[1].code.start);
    sample.assert_finds(&[Flaw::Padding], gaps.map(|pair| sample.write(pair[0].code.end, &[0x90])));
}

#[test]
fn wrong_table_entries_are_found() {
    for (toolchain, size) in [(Toolchain::DEFAULT, 4), (FIXED_ADDRESS, 8)] {
        let sample = Sample::mixed(toolchain);
        let entries: Vec<_> = sample.changed_words(".rodata", size).collect();
        let swapped = entries.windows(2).filter(|pair| sample.new_bytes(&pair[0]) != sample.new_bytes(&pair[1]));
        sample.assert_finds(
            &[Flaw::TableEntry],
            swapped.map(|pair| sample.write(pair[0].start, sample.new_bytes(&pair[1]))),
        );
    }
}

#[test]
fn wrong_redirects_are_found() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    let jumps: Vec<_> = sample.map.overwritten.iter().map(|jump| sample.decode(jump)[0]).collect();
    let crossed = jumps.windows(2).filter_map(|pair| sample.aim(&pair[0], pair[1].near_branch64()));
    sample.assert_finds(&[Flaw::Redirect], crossed);
    sample.assert_finds(&[Flaw::Redirect], jumps.iter().filter_map(|jump| sample.aim(jump, jump.ip())));
}

#[test]
fn an_entry_into_overwritten_bytes_is_found() {
    let sample = Sample::mixed(Toolchain::DEFAULT);
    // `_start` never runs as a copy. Its call becomes one into a jump, in both files alike.
    let start = sample.before.symbols("_start").remove(0);
    let call = sample.decode(&start).into_iter().find(Instruction::is_call_near_indirect).unwrap();
    for tail in 1..5 {
        let distance = (sample.map.overwritten[0].start + tail).wrapping_sub(call.next_ip()) as u32;
        let code = [&[0x90, 0xe8][..], &distance.to_le_bytes()].concat();
        sample.assert_finds_in_both(Flaw::EntersJump, call.ip(), call.ip(), &code);
    }
}

#[test]
fn a_table_entry_into_overwritten_bytes_is_found() {
    for (toolchain, size) in [(Toolchain::DEFAULT, 4), (FIXED_ADDRESS, 8)] {
        // The first instructions of `choose` are short, so its second one starts inside the jump.
        let sample = Sample::new(
            Case::named("programs/mixed").with_flags("-fno-omit-frame-pointer -fno-shrink-wrap"),
            toolchain,
        );
        let entry = sample.before.symbols("choose")[0].start;
        let second = Decoder::with_ip(64, sample.old_bytes(&(entry..entry + 15)), entry, 0).decode().next_ip();
        let place = sample.changed_words(".rodata", size).next().unwrap();
        let word = &(if size == 4 { second.wrapping_sub(place.start) } else { second }).to_le_bytes()[..size as usize];
        sample.assert_finds_in_both(Flaw::EntersJump, place.start, place.start, word);
    }
}

#[test]
fn wrong_guards_and_inlined_callees_are_found() {
    let sample = Sample::mixed(FIXED_ADDRESS);
    assert!(sample.report.guards > 0 && sample.report.inlined_bytes > 0, "{:?}", sample.report);
    let guards = || sample.added(Code::Cmp_rm64_imm32);
    let branch = |compare: &Instruction| sample.decode(&(compare.next_ip()..compare.next_ip() + 6))[0];
    sample.assert_finds(&[Flaw::Target], guards().map(|compare| sample.flip(compare.next_ip() - 4, 0x10)));
    sample.assert_finds(&[Flaw::Instruction], guards().map(|compare| sample.flip(compare.ip() + 2, 1)));
    let inverted =
        guards().map(|compare| sample.flip(compare.next_ip() + u64::from(branch(&compare).is_jcc_near()), 1));
    sample.assert_finds(&[Flaw::Target], inverted);
    sample.assert_finds(&[Flaw::Target], guards().filter_map(|compare| sample.aim(&branch(&compare), compare.ip())));
    sample
        .assert_finds(&[Flaw::Target], guards().filter_map(|compare| sample.aim(&branch(&compare), compare.next_ip())));

    // The callee and its copy both come to read the stack, where the copy has no return address.
    let inlined =
        sample.map.spans.iter().find(|span| span.call != 0 && span.kind == SpanKind::Copy && span.len >= 4).unwrap();
    let code = [&b"\x48\x8b\x04\x24"[..], &vec![0x90; inlined.len as usize - 4]].concat();
    sample.assert_finds_in_both(Flaw::Inlining, inlined.old, inlined.new, &code);
}

/// Whatever damage passes must be harmless, which running shows as far as the program's own checks go.
#[test]
fn random_damage_is_found_or_harmless() {
    let samples = [Sample::exceptions(), Sample::mixed(FIXED_ADDRESS)];
    for_each_in_parallel(
        &samples,
        |sample| sample.before.path.display().to_string(),
        |sample| {
            let (expected, mut random) = (command![sample.before.path, "full"].ok(), fastrand::Rng::with_seed(3));
            let elf = sample.after.elf();
            let loaded = elf
                .section_headers
                .iter()
                .filter(|section| section.is_alloc())
                .filter_map(|section| section.file_range());
            let mut places: Vec<_> = loaded.filter(|offsets| !offsets.is_empty()).collect();
            for name in [NEW_CODE, map::SECTION, ".eh_frame"] {
                places.extend(std::iter::repeat_n(sample.after.section(name).unwrap().file_range().unwrap(), 8));
            }
            let mut passed = 0;
            for _ in 0..ROUNDS {
                let offset = random.choice(&places).cloned().map(|offsets| random.usize(offsets)).unwrap();
                let damaged = sample.damaged(&(offset, vec![sample.after.bytes[offset] ^ 1 << random.u8(..8)]));
                if verify_bytes(&sample.before.bytes, &damaged).is_ok() {
                    passed += 1;
                    write_executable(&sample.dir.join("damaged"), &damaged);
                    let outcome = command![sample.dir.join("damaged"), "full"].outcome();
                    assert_eq!(outcome.stdout, expected, "missed damage at offset {offset:#x}: {outcome}");
                }
            }
            assert!(passed < ROUNDS / 10, "{passed} of {ROUNDS} passed");
        },
    );
}

#[test]
fn damaged_headers_never_panic() {
    let (sample, mut random) = (Sample::exceptions(), fastrand::Rng::with_seed(4));
    let mut refused = 0;
    for round in 0..ROUNDS {
        let mut files = [sample.before.bytes.clone(), sample.after.bytes.clone()];
        let (file, header) = (&mut files[round % 2], [&sample.before, &sample.after][round % 2].elf().header);
        let tables = [0..64 + 56 * usize::from(header.e_phnum), header.e_shoff as usize..file.len(), 0..file.len()];
        for _ in 0..random.usize(1..4) {
            let offset = random.choice(&tables).cloned().map(|offsets| random.usize(offsets)).unwrap();
            file[offset] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        refused += usize::from(verify_bytes(&files[0], &files[1]).is_err());
    }
    assert!(refused > ROUNDS / 10, "{refused} were refused");
}
