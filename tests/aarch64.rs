//! Rewrites programs for AArch64, and runs them under `qemu-aarch64`.
//! The hazards of both instruction sets are in `hazards.rs`.

#[macro_use]
mod common;

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use common::*;

const GNU: Toolchain = Toolchain { machine: Machine::AArch64, ..Toolchain::DEFAULT };
const LLVM: Toolchain = Toolchain { compiler: Compiler::Clang, linker: Linker::Lld, is_protected: true, ..GNU };

fn build(name: &str, toolchain: Toolchain, folder: &Path) -> std::path::PathBuf {
    Case::named(&format!("aarch64/cases/{name}")).build(toolchain, folder)
}

#[test]
fn the_emulator_enforces_landing_pads_in_new_code() {
    let dir = Scratch::new();
    let (original, optimized) = (build("jump-tables", LLVM, &dir), dir.join("optimized"));
    relayout!["optimize", original, "-o", optimized, "--assume-hot"].ok();
    LLVM.run(&optimized).ok();
    let mut image = Image::read(&optimized);
    for (address, ..) in new_arm_instructions(&optimized).into_iter().filter(|inst| inst.1 == "bti") {
        let offsets = image.offsets(&(address..address + 4));
        image.bytes[offsets].copy_from_slice(&0xd503_201f_u32.to_le_bytes());
    }
    write_executable(&optimized, &image.bytes);
    assert_eq!(LLVM.run(&optimized).outcome().status.signal(), Some(libc::SIGILL));
}

#[test]
fn a_cross_build_trains_under_an_emulator() {
    let dir = Scratch::new();
    let (original, optimized) = (build("jump-tables", GNU, &dir), dir.join("optimized"));
    let emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "{}"];
    let summary = relayout!["optimize", original, "-o", optimized, "--json"].arg("--").args(emulator).json();
    assert!(summary["executed_share_moved"].as_f64().unwrap() > 0.99, "{summary}");
    assert_eq!(GNU.run(&optimized).arg("full").ok(), GNU.run(&original).arg("full").ok());
    assert_new_code_runs(&optimized, |program| GNU.run(program));
    let loads = Image::read(&optimized).elf().program_headers.into_iter().filter(|segment| segment.p_type == 1);
    let pages: Vec<_> = loads.map(|load| (load.p_vaddr >> 16, (load.p_vaddr + load.p_memsz - 1) >> 16, load)).collect();
    assert!(pages.iter().all(|(.., load)| load.p_align >= 1 << 16 && (load.p_vaddr ^ load.p_offset) & 0xffff == 0));
    assert!(pages.is_sorted_by(|low, high| low.1 < high.0), "segments share a 64 KiB page: {pages:x?}");
}

#[test]
fn counts_are_exact_through_every_kind_of_switch() {
    for (is_protected, options) in [(false, &[][..]), (true, &["--atomic"])] {
        let dir = Scratch::new();
        let (original, counting) =
            (build("jump-tables", Toolchain { is_protected, ..GNU }, &dir), dir.join("counting"));
        let profile = dir.join("profile");
        relayout!["instrument", original, "-o", counting, "--profile", profile].args(options).ok();
        GNU.run(&counting).ok();
        assert_eq!(entries(&original, &profile, "step"), 2000);
        for name in ["gcc_byte", "gcc_half", "gcc_word", "clang_byte", "clang_half", "clang_word", "from_table"] {
            let mut cases = edge_counts(&profile, name);
            cases.retain(|count| count % 2000 != 0);
            cases.sort_unstable();
            assert_eq!(cases, [666, 667, 667], "the cases of {name}");
        }
    }
}

#[track_caller]
fn assert_rejects_change(original: &Path, image: &Image, address: u64, bits: u32) {
    let (mut bytes, damaged) = (image.bytes.clone(), with_suffix(&image.path, ".damaged"));
    let word = &mut bytes[image.offsets(&(address..address + 4))];
    word.iter_mut().zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
    fs::write(&damaged, bytes).unwrap();
    let outcome = relayout!["verify", original, damaged].outcome();
    assert_eq!(outcome.status.code(), Some(1), "{bits:#x} at {address:#x} in {}: {outcome}", image.path.display());
}

/// Each change leaves a valid instruction, in a sequence that exists only on AArch64.
#[test]
fn verify_rejects_damaged_sequences() {
    type Damage = (&'static str, &'static str, u32);
    let cases: [(&str, &[Damage]); 3] = [
        (
            "jump-tables",
            &[("ldrsw", "x1, [x1", 1 << 10), ("ubfx", "w1", 1 << 16), ("add", "x1, x5, w1, sxtb", 1 << 15)],
        ),
        ("literals", &[("add", "x6, x6", 1 << 10), ("ldr", "q2", 1), ("ldp", "x16", 1 << 11), ("adrp", "x3", 1 << 5)]),
        ("beyond-128-mib", &[("add", "x16, x16", 1 << 12), ("br", "x16", 1 << 5)]),
    ];
    for (name, damages) in cases {
        let dir = Scratch::new();
        let (original, optimized) = (build(name, GNU, &dir), dir.join("optimized"));
        relayout!["optimize", original, "-o", optimized, "--assume-hot"].ok();
        let (image, code) = (Image::read(&optimized), new_arm_instructions(&optimized));
        for &(mnemonic, operands, bits) in damages {
            let found = code.iter().rfind(|inst| inst.1 == mnemonic && inst.2.starts_with(operands));
            let address = found.unwrap_or_else(|| panic!("{name} has no {mnemonic} {operands}")).0;
            assert_rejects_change(&original, &image, address, bits);
        }
    }
}

#[test]
fn verify_rejects_a_veneer_that_takes_a_live_register() {
    let dir = Scratch::new();
    let (original, optimized) = (build("beyond-128-mib", GNU, &dir), dir.join("optimized"));
    let emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "{}"];
    relayout!["optimize", original, "-o", optimized, "--"].args(emulator).ok();
    let (mut image, code) = (Image::read(&optimized), new_arm_instructions(&optimized));
    // The rare path reads `x16` and `x17`, and overwrites `x0` first of the others.
    let jump = code.iter().find(|inst| inst.1 == "br" && inst.2 == "x0").expect("a veneer takes x0").0;
    let offsets = image.offsets(&(jump - 8..jump + 4));
    for (word, x17) in image.bytes[offsets].as_chunks_mut().0.iter_mut().zip([17, 17 << 5 | 17, 17 << 5]) {
        *word = (u32::from_le_bytes(*word) | x17).to_le_bytes();
    }
    write_executable(&optimized, &image.bytes);
    assert_ne!(GNU.run(&optimized).arg("full").ok(), GNU.run(&original).arg("full").ok());
    assert_eq!(relayout!["verify", original, optimized].outcome().status.code(), Some(1));
}

/// Trains and optimizes a case, and requires the original's output.
fn optimized(case: Case, toolchain: Toolchain, dir: &Scratch) -> (std::path::PathBuf, serde_json::Value) {
    let (original, counting, profile) = (case.build(toolchain, dir), dir.join("counting"), dir.join("profile"));
    instrument(&original, &counting, &profile);
    toolchain.run(&counting).ok();
    let (output, summary) = (dir.join("optimized"), optimize(&original, &profile, &dir.join("optimized")));
    assert_is_verified(&summary);
    assert_eq!(toolchain.run(&output).arg("full").ok(), toolchain.run(&original).arg("full").ok());
    assert_new_code_runs(&output, |program| toolchain.run(program));
    (output, summary)
}

#[test]
fn a_function_is_out_of_reach_only_if_the_new_code_is_far() {
    for (flags, is_far) in [("-DZEROS=100", false), ("-DZEROS=200", true)] {
        let (dir, case) = (Scratch::new(), Case::named("aarch64/no-free-register").with_flags(flags));
        let (original, output) = (case.build(GNU, &dir), dir.join("output"));
        let check = |summary: serde_json::Value| {
            assert_eq!(summary["pinned_by_reason"].to_string().contains("too far"), is_far, "{summary}");
            assert_eq!(GNU.run(&output).arg("full").ok(), GNU.run(&original).arg("full").ok());
            if !is_far {
                assert_new_code_runs(&output, |program| GNU.run(program));
            }
        };
        check(relayout!["optimize", original, "-o", output, "--assume-hot", "--json"].json());
        check(relayout!["instrument", original, "-o", output, "-p", dir.join("profile"), "--json"].json());
    }
}

#[test]
fn fast_paths_are_inlined() {
    for (toolchain, least) in [(GNU, 60_000), (LLVM, 40_000)] {
        let summary = optimized(Case::named("passes/fast-paths"), toolchain, &Scratch::new()).1;
        assert!(summary["calls_inlined"].as_u64().unwrap() >= least, "{toolchain}: {summary}");
    }
}

/// Each case has the instructions of its pass, and a change to any of them is found.
#[test]
fn guards_selections_and_bypassed_stubs_work_and_are_proven() {
    /// A mnemonic, its operands, and the bits to flip.
    type Change = (&'static str, &'static str, u32);
    let cases: [(&str, &[Change]); 2] = [
        ("passes/imports", &[("add", "x16, x16", 8 << 10), ("ldr", "x17, [x16]", 1 << 10), ("blr", "x17", 1 << 5)]),
        (
            "aarch64/cases/shared-calls",
            &[
                ("add", "x30, x30", 8 << 10),
                ("eor", ", x30", 1 << 5),
                ("blr", "x30", 1 << 6),
                ("mov", "x30, x", 1 << 16),
            ],
        ),
    ];
    for (name, damages) in cases {
        let dir = Scratch::new();
        let output = optimized(Case::named(name), GNU, &dir).0;
        let (image, code) = (Image::read(&output), new_arm_instructions(&output));
        for &(mnemonic, operands, bits) in damages {
            let found: Vec<_> = code.iter().filter(|inst| inst.1 == mnemonic && inst.2.contains(operands)).collect();
            assert!(!found.is_empty(), "{name} has no {mnemonic} {operands}");
            for &(address, ..) in found {
                assert_rejects_change(&dir.join("prog"), &image, address, bits);
            }
        }
    }
}

#[test]
fn link_and_the_shims_serve_a_cross_build() {
    let dir = Scratch::new();
    relayout!["shims", dir.join("shims")].ok();
    let script = r#"cc=aarch64-linux-gnu-gcc run="qemu-aarch64 -L /usr/aarch64-linux-gnu" PATH=$PWD/shims:$PATH
        RELAYOUT_CC=$cc relayout-cc -O2 -I "$1/include" -c "$1/reach/label-table/main.c"
        $cc main.o -Wl,--emit-relocs -o plain
        "$0" optimize plain -o /dev/null --save-profile app.profile -- $run {}
        "$0" link -p app.profile --require-match 0.9 -- $cc main.o -o linked
        RELAYOUT_CC=$cc RELAYOUT_PROFILE=app.profile relayout-cc main.o -static -o compiled
        llvm-bolt plain -instrument -instrumentation-file="$PWD/app" -instrumentation-file-append-pid -o counting
        $run counting
        merge-fdata app.*.fdata > app.fdata
        llvm-bolt plain -data app.fdata -reorder-blocks=ext-tsp -split-functions -o bolted"#;
    let mut build = command!["sh", "-euc", script, relayout_path(), testbin("")];
    build.current_dir(&*dir).env("XDG_CACHE_HOME", dir.join("cache")).ok();
    let expected = GNU.run(&dir.join("plain")).arg("full").ok();
    for output in ["linked", "compiled", "bolted"].map(|name| dir.join(name)) {
        assert_eq!(GNU.run(&output).arg("full").ok(), expected);
        assert_new_code_runs(&output, |program| GNU.run(program));
    }
}
