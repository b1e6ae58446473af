//! Tools that watch a program from outside, or from within, see the optimized one as they saw the original.

#[macro_use]
mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use goblin::elf::program_header::{PF_X, PT_LOAD, PT_NOTE};

/// Returns the original and the result.
fn optimized(case: &str, flags: &str, toolchain: Toolchain, dir: &Path) -> (PathBuf, PathBuf) {
    let (original, output) = (Case::named(case).with_flags(flags).build(toolchain, dir), dir.join("optimized"));
    relayout!["optimize", original, "-o", output, "--", "{}"].current_dir(dir).ok();
    (original, output)
}

fn for_each_layout(check: impl Fn(Toolchain, &Path) + Sync) {
    let toolchains = ["bfd+pie", "bfd+nopie", "gold+pie", "lld+pie", "mold+nopie"].map(Toolchain::named);
    for_each_in_parallel(&toolchains, Toolchain::to_string, |&toolchain| check(toolchain, &Scratch::new()));
}

#[test]
fn abseil_names_trained_and_untrained_frames() {
    for_each_layout(|toolchain, dir| {
        let (original, output) = optimized("observers/abseil", "", toolchain, dir);
        assert_new_code_runs(&output, |copy| command![copy]);
        let expected = command![original, "full"].ok();
        assert!(toolchain != Toolchain::DEFAULT || expected.starts_with("report\ninner\nrun\n"), "{expected}");
        assert_eq!(command![output, "full"].ok(), expected);
    });
}

#[test]
fn pprof_names_the_hot_function() {
    for_each_layout(|toolchain, dir| {
        let (_, output) = optimized("observers/busy", "", toolchain, dir);
        assert_old_code_is_idle(&dir.join("prog"), &output, &["spin"], |copy| command![copy]);
        let samples = dir.join("samples");
        command![output, "long"].env("LD_PRELOAD", "libprofiler.so.0").env("CPUPROFILE", &samples).ok();
        let report = command!["google-pprof", "--text", output, samples].ok();
        assert!(report.lines().nth(1).is_some_and(|top| top.ends_with(" spin")), "{report}");
    });
}

#[test]
fn valgrind_shows_lines_in_new_code() {
    let dir = Scratch::new();
    let (original, output) = optimized("observers/busy", "-gdwarf-4", Toolchain::DEFAULT, &dir);
    assert_old_code_is_idle(&original, &output, &["leak"], |copy| command![copy]);
    let frames = |program: &Path| {
        let report = command!["valgrind", "-q", "--leak-check=full", program].outcome().stderr;
        report
            .lines()
            .filter_map(|line| Some(line.split_once(" by 0x")?.1.split_once(": ")?.1.to_owned()))
            .collect::<Vec<_>>()
    };
    assert_eq!(frames(&original), ["leak (main.c:7)", "main (main.c:21)"]);
    assert_eq!(frames(&output), frames(&original));
}

/// The kernel may be set to send cores elsewhere, so gdb writes this one. Like the kernel, it keeps only the first
/// page of what is mapped from a file.
#[test]
fn a_core_dump_holds_the_build_id() {
    for words in ["bfd+pie", "lld+pie", "gold+nopie", "bfd+nopie+static"] {
        let dir = Scratch::new();
        let (_, output) = optimized("observers/busy", "-Wl,--build-id", Toolchain::named(words), &dir);
        let image = Image::read(&output);
        let notes = image.elf().program_headers.into_iter().filter(|segment| segment.p_type == PT_NOTE);
        assert!(
            notes.map(|notes| notes.p_offset + notes.p_filesz).max().is_some_and(|end| end <= 4096),
            "with {words}"
        );
        let described = command!["readelf", "-n", output].ok();
        let id = described.split_once("Build ID: ").unwrap().1.lines().next().unwrap();
        command!["gdb", "-batch", "-ex", "run crash", "-ex", "gcore core", output].current_dir(&*dir).ok();
        fs::remove_file(&output).unwrap();
        let modules = command!["eu-unstrip", "-n", "--core", dir.join("core")].ok();
        assert!(modules.contains(id), "{id} is not in the core with {words}: {modules}");
    }
}

#[test]
fn gprof_counts_every_call() {
    for words in ["pie", "nopie", "nopie+static"] {
        let dir = Scratch::new();
        let (_, output) = optimized("observers/busy", "-pg", Toolchain::named(words), &dir);
        command![output].current_dir(&*dir).ok();
        let report = command!["gprof", "-b", "-p", output].current_dir(&*dir).ok();
        assert!(report.lines().any(|line| line.contains(" 100 ") && line.ends_with(" spin")), "with {words}: {report}");
    }
}

#[test]
fn checks_across_libraries_stop_only_the_wrong_call() {
    Trial::build(&Case::named("observers/cfi"), Toolchain::named("clang+lld")).run();
}

#[test]
fn new_segments_keep_the_alignment_and_the_distance_of_the_old() {
    for (size, words) in [(0x4000, "bfd"), (0x1_0000, "lld"), (0x20_0000, "gold+nopie"), (0x1000, "arm")] {
        let (dir, toolchain) = (Scratch::new(), Toolchain::named(words));
        let flags = format!("-Wl,-z,max-page-size={size}");
        let (original, output) =
            (Case::named("observers/busy").with_flags(&flags).build(toolchain, &dir), dir.join("new"));
        relayout!["optimize", original, "-o", output, "--assume-hot"].ok();
        assert_new_code_runs(&output, |copy| toolchain.run(copy));
        let loads: Vec<_> =
            Image::read(&output).elf().program_headers.into_iter().filter(|load| load.p_type == PT_LOAD).collect();
        assert!(
            loads.iter().all(|load| load.p_align == size && (load.p_vaddr - load.p_offset) % size == 0),
            "{loads:x?}"
        );
        let distances: Vec<_> =
            loads.iter().filter(|load| load.p_flags & PF_X != 0).map(|load| load.p_vaddr - load.p_offset).collect();
        assert_eq!(distances, [distances[0]; 2]);
    }
}

#[test]
fn a_finding_in_one_function_pins_it_and_the_job_goes_on() {
    let dir = Scratch::new();
    let original = Case::named("observers/counted-by-detour")
        .with_flags("-fno-omit-frame-pointer")
        .build(Toolchain::DEFAULT, &dir);
    let output = dir.join("optimized");
    let summary = optimize(&original, &train(&original, &[]), &output);
    assert!(summary["warnings"][0].as_str().unwrap().starts_with("counted stays, since its copy failed"), "{summary}");
    assert_eq!(summary["pinned_by_reason"]["its copy did not pass verification"], 1);
    assert_eq!(Image::read(&output).symbols("counted"), Image::read(&original).symbols("counted"));
    assert_eq!(command![output, "full"].ok(), command![original, "full"].ok());
    assert_old_code_is_idle(&original, &output, &["run"], |copy| command![copy]);
    relayout!["verify", original, output].ok();
}
