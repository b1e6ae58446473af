//! Each pass beyond block order takes effect, and the program still computes the same.

#[macro_use]
mod common;

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use common::*;

struct Optimized {
    dir: Scratch,
    original: PathBuf,
    program: PathBuf,
    summary: serde_json::Value,
}

const PIE: Toolchain = Toolchain::DEFAULT;
const FIXED: Toolchain = Toolchain { pie: false, ..PIE };
const CLANG_FIXED: Toolchain = Toolchain { compiler: Compiler::Clang, linker: Linker::Lld, ..FIXED };

fn optimized(case: &str, toolchain: Toolchain, flags: &[&str]) -> Optimized {
    optimized_case(Case::named(case), toolchain, flags)
}

fn optimized_case(case: Case, toolchain: Toolchain, flags: &[&str]) -> Optimized {
    let dir = Scratch::new();
    let original = case.build(toolchain, &dir.join("build"));
    let (program, profile) = (with_suffix(&original, ".optimized"), train(&original, &[]));
    let summary = relayout!["optimize", &original, "-o", &program, "-p", profile, "--json"].args(flags).json();
    assert_eq!(command![&program, "full"].ok(), command![&original, "full"].ok());
    assert_new_code_runs(&program, |copy| command![copy]);
    Optimized { dir, original, program, summary }
}

impl Optimized {
    /// Whether the program, on the paths that it was trained on, runs with traps at these addresses.
    fn runs_without(&self, addresses: impl IntoIterator<Item = Range<u64>>) -> bool {
        let mut image = Image::read(&self.program);
        for range in addresses {
            let offsets = image.offsets(&range);
            image.bytes[offsets].fill(0xcc);
        }
        let damaged = with_suffix(&self.program, ".damaged");
        write_executable(&damaged, &image.bytes);
        command![damaged].outcome().status.success()
    }

    /// The first byte of each of these functions: of its copy, or of its old code.
    fn entries(&self, binary: &Path, names: &[&str]) -> Vec<Range<u64>> {
        let image = Image::read(binary);
        let is_main_symbol = |symbol: &goblin::elf::Sym| symbol.st_bind() == goblin::elf::sym::STB_GLOBAL;
        let elf = image.elf();
        let named =
            |name: &&str| elf.syms.iter().find(|s| is_main_symbol(s) && elf.strtab.get_at(s.st_name) == Some(name));
        names.iter().map(|name| named(name).expect("the symbol exists").st_value).map(|at| at..at + 1).collect()
    }
}

#[test]
fn fast_paths_are_inlined_and_the_rest_is_called() {
    for toolchain in [PIE, CLANG_FIXED] {
        let result = optimized("passes/fast-paths", toolchain, &[]);
        let callees = ["accessor", "tail_call", "indirect_tail_call", "outer", "inner"];
        assert!(
            result.runs_without(result.entries(&result.program, &callees)),
            "a callee is still called with {toolchain}"
        );
        assert!(result.summary["calls_inlined"].as_u64().unwrap() >= 60_000);
    }
}

#[test]
fn inlining_can_be_turned_off() {
    let result = optimized("passes/fast-paths", PIE, &["--no-inline"]);
    assert!(!result.runs_without(result.entries(&result.program, &["accessor"])));
}

#[test]
fn a_skipped_callee_is_not_inlined() {
    let result = optimized("passes/fast-paths", PIE, &["--skip", "accessor"]);
    assert!(!result.runs_without(result.entries(&result.original, &["accessor"])));
}

#[test]
fn usual_targets_are_called_without_their_old_entries() {
    for toolchain in [FIXED, CLANG_FIXED, PIE] {
        let result = optimized("passes/promotion", toolchain, &[]);
        assert!(result.runs_without(result.entries(&result.original, &["first", "second"])), "with {toolchain}");
    }
}

#[test]
fn usual_cases_are_reached_without_the_jump_of_their_switch() {
    for toolchain in [FIXED, CLANG_FIXED, PIE, Toolchain { pie: true, ..CLANG_FIXED }] {
        let result = optimized("passes/switches", toolchain, &[]);
        let image = Image::read(&result.program);
        let code = image.new_code();
        let new = iced_x86::Decoder::with_ip(64, &image.bytes[image.offsets(&code)], code.start, 0).into_iter();
        let jumps = new.filter(|it| it.is_jmp_near_indirect() && !it.is_ip_rel_memory_operand());
        let jumps: Vec<_> = jumps.map(|jump| jump.ip()..jump.next_ip()).collect();
        assert!(!jumps.is_empty() && result.runs_without(jumps), "with {toolchain}");
    }
}

#[test]
fn slots_that_can_only_be_called_lead_straight_to_the_copies() {
    let called = ["apply3", "apply5", "apply7", "apply9", "apply11", "initialize"];
    for flags in ["-frtti", "-fno-rtti"] {
        let result = optimized_case(Case::named("passes/virtual-calls").with_flags(flags), PIE, &[]);
        assert!(result.runs_without(result.entries(&result.original, &called)), "with {flags}");
        assert!(!result.runs_without(result.entries(&result.original, &["callback"])));
    }
    let kept = optimized("passes/virtual-calls", PIE, &["--keep-addresses"]);
    for name in called {
        assert!(!kept.runs_without(kept.entries(&kept.original, &[name])), "the slot of {name} has changed");
    }
}

#[test]
fn virtual_tables_are_found_without_symbols() {
    let mut result = optimized("passes/virtual-calls", PIE, &[]);
    let stripped = result.dir.join("stripped");
    command!["strip", result.original, "-o", stripped].ok();
    result.program = result.dir.join("stripped.optimized");
    optimize(&stripped, &train(&stripped, &[]), &result.program);
    assert!(result.runs_without(result.entries(&result.original, &["apply3", "apply11"])));
}

#[test]
fn a_program_that_does_not_import_madvise_calls_it_only_on_request() {
    let result = optimized("passes/filtered", PIE, &[]);
    let forced = result.dir.join("forced");
    relayout!["optimize", result.original, "-o", forced, "--assume-hot", "--huge-pages"].ok();
    relayout!["verify", result.original, forced].ok();
    assert_eq!(command![forced, "full"].outcome().status.signal(), Some(libc::SIGSYS));
}

#[test]
fn calls_through_slots_can_still_be_interposed() {
    let result = optimized("passes/imports", PIE, &[]);
    let (source, library) = (result.dir.join("other.c"), result.dir.join("libother.so"));
    fs::write(&source, "unsigned long imported(unsigned long x) { return x + 3; }").unwrap();
    command!["gcc", "-shared", "-fPIC", source, "-o", &library].ok();
    let interposed = |program: &Path| command![program].env("LD_PRELOAD", &library).ok();
    assert_eq!(interposed(&result.program), interposed(&result.original));
    assert_ne!(interposed(&result.program), command![&result.program].ok());

    // Each stub starts with its jump through the slot, and lazy binding enters it behind that.
    let stubs = Image::read(&result.program).section(".plt").unwrap();
    let starts = (stubs.sh_addr..stubs.sh_addr + stubs.sh_size).step_by(16).skip(1);
    assert!(result.runs_without(starts.map(|start| start..start + 1)));
}

#[test]
fn large_programs_and_libraries_ask_for_huge_pages() {
    let dir = Scratch::new();
    let original = Case::named("passes/huge").build(Toolchain::DEFAULT, &dir.join("original"));
    assert_eq!(command![&original].ok(), "0 0\n");
    for (version, flags, expected) in [("advised", &[][..], "0 1\n"), ("plain", &["--no-huge-pages"], "0 0\n")] {
        for name in [OsStr::new("prog"), OsStr::new("liblarge.so")] {
            let (input, output) = (original.with_file_name(name), dir.folder(version).join(name));
            relayout!["optimize", input, "-o", output, "--assume-hot"].args(flags).ok();
        }
        assert_eq!(command![dir.folder(version).join("prog")].ok(), expected);
    }
    relayout!["optimize", dir.join("original"), "-o", dir.join("together"), "--assume-hot"].ok();
    assert_eq!(command![dir.join("together/prog")].ok(), "1 1\n");
}
