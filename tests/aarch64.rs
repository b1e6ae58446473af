//! Rewrites programs for AArch64, and runs them under `qemu-aarch64`.
//!
//! `HAZARDS=musttail,literals` and `TOOLCHAINS=gcc+bfd,clang` choose a part of each matrix.

#[macro_use]
mod common;

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use capstone::arch::arm64::ArchMode;
use capstone::prelude::{BuildsCapstone, Capstone};
use common::*;

const GNU: Toolchain = Toolchain { machine: Machine::AArch64, ..Toolchain::DEFAULT };
const LLVM: Toolchain = Toolchain { compiler: Compiler::Clang, linker: Linker::Lld, is_protected: true, ..GNU };

/// The mnemonic and operands of each word of the new code, by address.
fn new_instructions(binary: &Path) -> Vec<(u64, String, String)> {
    let (image, mut capstone) = (Image::read(binary), Capstone::new().arm64().mode(ArchMode::Arm).build().unwrap());
    capstone.set_skipdata(true).unwrap();
    let found = capstone.disasm_all(&image.bytes[image.offsets(&image.new_code())], image.new_code().start).unwrap();
    found.iter().map(|inst| (inst.address(), inst.mnemonic().unwrap().into(), inst.op_str().unwrap().into())).collect()
}

/// An emulator has no errata and never loses a reservation to a store, so these faults are looked for by reading.
/// Of the compilers, only GCC avoids erratum 835769 by default, and Debian's static C library does not.
fn assert_suits_real_processors(binary: &Path, toolchain: Toolchain) {
    let code = new_instructions(binary);
    let accesses_memory = |mnemonic: &str| mnemonic.starts_with("ld") || mnemonic.starts_with("st");
    for (index, (address, mnemonic, operands)) in code.iter().enumerate() {
        let later = &code[index + 1..];
        let fault = |what: &str| panic!("{what} at {address:#x} in {}", binary.display());
        if mnemonic == "adrp" && address % 4096 >= 4088 && accesses_memory(&later[0].1) {
            let register = operands.split(',').next().unwrap();
            let is_overwritten =
                later[0].1.starts_with("ld") && later[0].2[1..].starts_with(&format!("{},", &register[1..]));
            let uses_page = |inst: &(u64, String, String)| {
                accesses_memory(&inst.1) && [",", "]"].iter().any(|end| inst.2.contains(&format!("[{register}{end}")))
            };
            if !is_overwritten && later[1..3].iter().take_while(|inst| inst.1 != "b").any(uses_page) {
                fault("erratum 843419");
            }
        } else if toolchain.matches("gcc+dynamic")
            && accesses_memory(mnemonic)
            && later.first().is_some_and(|next| next.1 == "madd" && next.2.starts_with('x'))
        {
            fault("erratum 835769");
        } else if mnemonic == "ldaxr" {
            let is_end = |mnemonic: &str| mnemonic.ends_with("xr") || ["ret", "b", "clrex"].contains(&mnemonic);
            if later.iter().take_while(|inst| !is_end(&inst.1)).any(|inst| accesses_memory(&inst.1)) {
                fault("an access within an exclusive pair");
            }
        }
    }
}

#[test]
fn portable_hazards_behave_like_their_originals() {
    rewrite_all("hazards", &arm_builds(&[]), |_, _| {});
}

#[test]
fn hazards_of_aarch64_behave_like_their_originals() {
    rewrite_all("aarch64/cases", &arm_builds(&["arm+gcc+lld+nopie+protected"]), |trial, toolchain| {
        for version in ["counting", "usual-paths", "all-paths", "all-hot"] {
            assert_suits_real_processors(&trial.path(version, "prog"), toolchain);
        }
    });
}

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
    for (address, ..) in new_instructions(&optimized).into_iter().filter(|inst| inst.1 == "bti") {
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
        let profile = relayout::profile::read(&profile).unwrap();
        for name in ["gcc_byte", "gcc_half", "gcc_word", "clang_byte", "clang_half", "clang_word", "from_table"] {
            let function = profile.functions.iter().find(|function| function.identity.name == name).unwrap();
            let mut cases: Vec<_> =
                function.edges.iter().map(|edge| edge.count).filter(|count| count % 2000 != 0).collect();
            cases.sort_unstable();
            assert_eq!(cases, [666, 667, 667], "the cases of {name}");
        }
    }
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
        let (original, optimized, damaged) = (build(name, GNU, &dir), dir.join("optimized"), dir.join("damaged"));
        relayout!["optimize", original, "-o", optimized, "--assume-hot"].ok();
        let (image, code) = (Image::read(&optimized), new_instructions(&optimized));
        for &(mnemonic, operands, bits) in damages {
            let found = code.iter().rfind(|inst| inst.1 == mnemonic && inst.2.starts_with(operands));
            let address = found.unwrap_or_else(|| panic!("{name} has no {mnemonic} {operands}")).0;
            let mut bytes = image.bytes.clone();
            let word = &mut bytes[image.offsets(&(address..address + 4))];
            word.iter_mut().zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
            fs::write(&damaged, bytes).unwrap();
            let outcome = relayout!["verify", original, damaged].outcome();
            assert_eq!(outcome.status.code(), Some(1), "{mnemonic} {operands} in {name}: {outcome}");
        }
    }
}

#[test]
fn verify_rejects_a_veneer_that_takes_a_live_register() {
    let dir = Scratch::new();
    let (original, optimized) = (build("beyond-128-mib", GNU, &dir), dir.join("optimized"));
    let emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "{}"];
    relayout!["optimize", original, "-o", optimized, "--"].args(emulator).ok();
    let (mut image, code) = (Image::read(&optimized), new_instructions(&optimized));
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
