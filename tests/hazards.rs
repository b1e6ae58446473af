//! Rewrites each hazard, built with every toolchain that suits it, and requires the original's output.
//!
//! A folder of `testbins/hazards` becomes the tests `x86::NAME` and `arm::NAME`, and one of `testbins/aarch64/cases`
//! becomes `arm::only::NAME`. `TOOLCHAINS=gcc+bfd+pie,clang+lld` chooses among the toolchains.

#[macro_use]
mod common;

use std::path::Path;
use std::process::ExitCode;

use common::*;
use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let more_for_arm = arm_builds(&["arm+gcc+lld+nopie+protected"]);
    let mut tests = tests_of("x86", "hazards", &x86_builds(), |_, _| {});
    tests.extend(tests_of("arm", "hazards", &arm_builds(&[]), |_, _| {}));
    tests.extend(tests_of("arm::only", "aarch64/cases", &more_for_arm, |trial, toolchain| {
        for version in ["counting", "usual-paths", "all-paths", "all-hot"] {
            assert_suits_real_processors(&trial.path(version, "prog"), toolchain);
        }
    }));
    assert!(!tests.is_empty(), "TOOLCHAINS chooses no toolchain");
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}

/// A test for each case in `testbins/GROUP` that suits any of the toolchains. `inspect` looks at the files of each build.
fn tests_of(
    prefix: &str,
    group: &str,
    toolchains: &[Toolchain],
    inspect: fn(&Trial, Toolchain),
) -> Vec<libtest_mimic::Trial> {
    let test = |case: Case| {
        let name = format!("{prefix}::{}", case.name.rsplit('/').next()?);
        let builds: Vec<_> = toolchains.iter().copied().filter(|&toolchain| case.suits(toolchain)).collect();
        (!builds.is_empty()).then_some(libtest_mimic::Trial::test(name, move || {
            for_each_in_parallel(&builds, Toolchain::to_string, |&toolchain| {
                let trial = Trial::build(&case, toolchain);
                trial.run();
                inspect(&trial, toolchain);
            });
            Ok(())
        }))
    };
    Case::all_in(group).into_iter().filter_map(test).collect()
}

/// An emulator has no errata and never loses a reservation to a store, so these faults are looked for by reading.
/// Of the compilers, only GCC avoids erratum 835769 by default, and Debian's static C library does not.
fn assert_suits_real_processors(binary: &Path, toolchain: Toolchain) {
    let code = new_arm_instructions(binary);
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
