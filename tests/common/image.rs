//! Looks into binaries with a reader that shares nothing with relayout's, and shows which copy of the code runs.
//!
//! A rewrite that changed nothing would pass any comparison of outputs. So tests also damage a copy of the result:
//! with traps for its new code it must die, and with traps for the old code of a hot function it must live.

use std::fs;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use capstone::arch::arm64::ArchMode;
use capstone::prelude::{BuildsCapstone, Capstone};
use goblin::elf::{Elf, SectionHeader, header, program_header};

use super::{Outcome, Run, write_executable};

/// The section that holds the code which relayout adds.
pub const NEW_CODE: &str = ".text.relayout";

/// An ELF file in memory.
pub struct Image {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl Image {
    pub fn read(path: &Path) -> Image {
        let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        Image { path: path.into(), bytes }
    }

    pub fn elf(&self) -> Elf<'_> {
        Elf::parse(&self.bytes).unwrap_or_else(|error| panic!("{}: {error}", self.path.display()))
    }

    pub fn section(&self, name: &str) -> Option<SectionHeader> {
        let elf = self.elf();
        elf.section_headers.iter().find(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(name)).cloned()
    }

    /// The addresses of the new code.
    pub fn new_code(&self) -> Range<u64> {
        let name = if self.section(".old.text").is_some() { ".text" } else { NEW_CODE };
        let section = self.section(name).unwrap_or_else(|| panic!("{} has no {NEW_CODE}", self.path.display()));
        section.sh_addr..section.sh_addr + section.sh_size
    }

    /// The addresses of each symbol called `name`, lowest first.
    pub fn symbols(&self, name: &str) -> Vec<Range<u64>> {
        let elf = self.elf();
        let named = elf.syms.iter().filter(|symbol| elf.strtab.get_at(symbol.st_name) == Some(name));
        let mut ranges: Vec<_> = named.map(|symbol| symbol.st_value..symbol.st_value + symbol.st_size).collect();
        ranges.sort_by_key(|range| range.start);
        ranges
    }

    /// Where in the file these addresses are loaded from.
    pub fn offsets(&self, addresses: &Range<u64>) -> Range<usize> {
        let segments = self.elf().program_headers;
        let mut loads = segments.iter().filter(|segment| segment.p_type == program_header::PT_LOAD);
        let load = loads.find(|load| load.p_vaddr <= addresses.start && addresses.end <= load.p_vaddr + load.p_filesz);
        let load = load.unwrap_or_else(|| panic!("{} does not load {addresses:x?}", self.path.display()));
        let offset = |address: u64| (address - load.p_vaddr + load.p_offset) as usize;
        offset(addresses.start)..offset(addresses.end)
    }

    /// Runs the file with the bytes at `offsets` turned into traps, and then puts it back as it was. It keeps its
    /// path, so that it finds its libraries and, if it is a library, is found.
    fn run_with_traps(&self, offsets: impl Iterator<Item = usize>, run: impl Fn(&Path) -> Command) -> Outcome {
        // `int3` on x86-64; zeros are an undefined instruction on AArch64.
        let trap = if self.elf().header.e_machine == header::EM_X86_64 { 0xcc } else { 0 };
        let mut damaged = self.bytes.clone();
        offsets.for_each(|offset| damaged[offset] = trap);
        assert!(damaged != self.bytes, "{}: there is nothing to turn into traps", self.path.display());
        write_executable(&self.path, &damaged);
        let outcome = run(&self.path).outcome();
        write_executable(&self.path, &self.bytes);
        outcome
    }
}

/// The mnemonic and operands of each word of the new code for AArch64, by address.
pub fn new_arm_instructions(binary: &Path) -> Vec<(u64, String, String)> {
    let (image, mut capstone) = (Image::read(binary), Capstone::new().arm64().mode(ArchMode::Arm).build().unwrap());
    capstone.set_skipdata(true).unwrap();
    let found = capstone.disasm_all(&image.bytes[image.offsets(&image.new_code())], image.new_code().start).unwrap();
    found.iter().map(|inst| (inst.address(), inst.mnemonic().unwrap().into(), inst.op_str().unwrap().into())).collect()
}

/// Requires that the command which `run` makes from the path of `binary` reaches the new code in that file.
#[track_caller]
pub fn assert_new_code_runs(binary: &Path, run: impl Fn(&Path) -> Command) {
    let image = Image::read(binary);
    let outcome = image.run_with_traps(image.offsets(&image.new_code()), run);
    let trapped = matches!(outcome.status.signal(), Some(libc::SIGTRAP | libc::SIGILL));
    assert!(trapped, "the new code of {} did not run: {outcome}", binary.display());
}

/// Requires that the command succeeds without running the old copy of `functions`, apart from jumps to the new one.
#[track_caller]
pub fn assert_old_code_is_idle(original: &Path, binary: &Path, functions: &[&str], run: impl Fn(&Path) -> Command) {
    let (before, after) = (Image::read(original), Image::read(binary));
    // A jump that was written may agree with the old bytes in places, and may follow a four-byte branch target mark.
    // On AArch64 its opcode comes last.
    let margin = if before.elf().header.e_machine == header::EM_X86_64 { 4 } else { 7 };
    let mut traps = Vec::new();
    for name in functions {
        let copies = before.symbols(name);
        assert!(!copies.is_empty(), "{} has no function {name}", original.display());
        for addresses in copies {
            let (old, new) = (before.offsets(&addresses), after.offsets(&addresses));
            let near = |bytes: &[u8], at: usize| bytes[at - margin..=at + margin].to_vec();
            let untouched = old.zip(new).filter(|&(old, new)| near(&before.bytes, old) == near(&after.bytes, new));
            traps.extend(untouched.map(|(_, new)| new));
        }
    }
    let outcome = after.run_with_traps(traps.into_iter(), run);
    assert!(outcome.status.success(), "{} still runs old code of {functions:?}: {outcome}", binary.display());
}
