//! Profiles by source line.

use std::fs;

use crate::binary::*;
use crate::common::*;

/// Two clones of the left `step`, in which case 3, the inlined `mix`, is the hottest by far.
pub const BY_LINE: &str = "\
_ZL4stepjj.constprop.0:3000:600
 1: 600
 5: 600
 6: 60
 9: _ZL3mixj:1620
  1: 540
  2: 540
  3: 540
_ZL4stepjj.isra.0:2000:400
 1: 400
 5: 400
 6: 40
 9: _ZL3mixj:1080
  1: 360
  2: 360
  3: 360
";

#[test]
fn source_lines_of_clones_are_merged_and_follow_inline_stacks() {
    let dir = Scratch::new();
    for (folder, compiler) in [("a", GCC), ("b", CLANG), ("c", "g++ -O2 -gdwarf-4 -gz")] {
        let binary = Binary::sample(dir.join(folder), compiler, RELINKED);
        let matching = binary.matched(&binary.file(".lines", BY_LINE));
        assert_eq!(binary.steps(&matching), [1000, 0], "{compiler}");
        let step = binary.counts(&matching, &format!("left.cpp:{STEP}")).unwrap();
        let is_mix = |block: &Vec<iced_x86::Instruction>| block.iter().any(|inst| inst.immediate32() == 0x2c1b3c6d);
        assert_eq!(step.blocks[binary.code(step).iter().position(is_mix).unwrap()].count, 900, "{compiler}");
    }
}

const BY_CLANG: &str = "clang-22 -O2 -g -fdebug-info-for-profiling";

/// The two calls on the first line of `pick` differ only in their discriminators.
fn calls_of_hot(binary: &Binary, [hot, cold]: [u32; 2]) -> u64 {
    let lines = format!(
        "pick:400000:100000\n 0: 100000\n 1: 100000\n 1.{hot}: 99900\n 1.{cold}: 100\n 2: 100000\n 3: 100000\n"
    );
    binary.calls(&binary.matched(&binary.file(".lines", lines)), "pick", "hot")
}

#[test]
fn discriminators_are_read_as_the_profile_numbers_them() {
    let dir = Scratch::new();
    let binary = Binary::build(dir.join("a"), "lines", &format!("{BY_CLANG} main.c"), false);
    assert_eq!(calls_of_hot(&binary, [1, 2]), 99_900, "LLVM's own numbers");
    assert_eq!(calls_of_hot(&binary, [2, 4]), 99_900, "those of DWARF");
}

#[test]
fn split_units_are_read_wherever_they_lie() {
    let dir = Scratch::new();
    for version in [4, 5] {
        let compiler = format!("{BY_CLANG} -gdwarf-{version} -gsplit-dwarf -c main.c; clang-22 main.o");
        let built = dir.join(format!("built-{version}"));
        assert_eq!(calls_of_hot(&Binary::build(built.clone(), "lines", &compiler, false), [1, 2]), 99_900);

        let moved = dir.join(format!("moved-{version}"));
        fs::rename(built, &moved).unwrap();
        let binary = Binary::open(moved.join("prog"));
        assert_eq!(calls_of_hot(&binary, [1, 2]), 99_900);

        command![format!("{LLVM_BIN}/llvm-dwp"), "main.dwo", "-o", "prog.dwp"].current_dir(&moved).ok();
        fs::remove_file(moved.join("main.dwo")).unwrap();
        assert_eq!(calls_of_hot(&binary, [1, 2]), 99_900);
        let link = dir.join(format!("link-{version}"));
        std::os::unix::fs::symlink(moved.join("prog"), &link).unwrap();
        assert_eq!(calls_of_hot(&Binary::open(link), [1, 2]), 99_900);

        fs::remove_file(moved.join("prog.dwp")).unwrap();
        let error = binary.error("pick:9:3\n 1: 9\n");
        assert!(error.contains("cannot find") && error.contains("main.dwo"), "{error}");
    }
}

#[test]
fn a_function_with_none_of_its_lines_is_not_matched() {
    let dir = Scratch::new();
    let binary = Binary::build(dir.join("a"), "lines", &format!("{BY_CLANG} main.c"), false);
    let matching = binary.matched(&binary.file(".lines", "pick:300:10\n 900: 300\nhot:100:100\n 0: 100\n"));
    assert_eq!((matching.share_matched, &matching.report["hottest_unmatched"][0]["name"]), (0.25, &"pick".into()));
}
