//! Tools that know only symbols name the new code as they named the old.

#[macro_use]
mod common;

use std::fs;
use std::path::Path;

use common::*;

#[test]
fn the_c_library_names_every_frame() {
    let mut builds: Vec<_> = [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold]
        .map(|linker| (Toolchain { linker, ..Toolchain::DEFAULT }, "-Wl,--hash-style=gnu"))
        .into();
    builds.push((Toolchain { pie: false, ..Toolchain::DEFAULT }, "-Wl,--hash-style=both"));
    let versioned =
        format!("-Wl,--hash-style=sysv,--version-script={}", testbin("debug/frames/versions.map").display());
    builds.push((Toolchain::DEFAULT, &versioned));
    for_each_in_parallel(
        &builds,
        |(toolchain, flags)| format!("{toolchain} {flags}"),
        |&(toolchain, flags)| {
            let dir = Scratch::new();
            let (original, optimized) =
                (Case::named("debug/frames").with_flags(flags).build(toolchain, &dir), dir.join("new"));
            optimize(&original, &train(&original, &[]), &optimized);
            assert_new_code_runs(&optimized, |copy| command![copy]);
            let expected = command![original, "rare"].ok();
            assert!(expected.matches("Square4area").count() == 2 && expected.ends_with("found 1\n"), "{expected}");
            assert_eq!(command![optimized, "rare"].ok(), expected);
            let complaints = |file: &Path| command!["eu-elflint", "--gnu-ld", file].outcome().stdout;
            assert!(
                complaints(&optimized).lines().count() <= complaints(&original).lines().count(),
                "{}",
                complaints(&optimized)
            );
            command!["strip", optimized].ok();
            assert_eq!(command![optimized, "rare"].ok(), expected);
        },
    );
}

#[test]
fn an_optimized_library_can_be_linked_against() {
    let dir = Scratch::new();
    let (library, optimized) = (dir.join("original.so"), dir.join("libframes.so"));
    let mut build = Toolchain::DEFAULT.command(true);
    build.args(["-fPIC", "-shared", "-Wl,-soname,libframes.so"]);
    build.arg(testbin("debug/frames/main.cpp")).arg("-o").arg(&library).ok();
    relayout!["optimize", library, "-o", optimized, "--assume-hot"].ok();
    for linker in [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold] {
        // The library brings `main` along.
        let mut link = Toolchain { linker, ..Toolchain::DEFAULT }.command(true);
        link.arg(&optimized).args(["-Wl,-rpath,$ORIGIN,--fatal-warnings", "-o"]).arg(dir.join("prog")).ok();
        let output = command![dir.join("prog")].ok();
        assert!(output.contains("Square4area") && output.ends_with("found 1\n"), "{output}");
    }
}

#[test]
fn perf_names_new_code_despite_a_large_bss() {
    let dir = Scratch::new();
    let (source, original, optimized) = (dir.join("main.c"), dir.join("original"), dir.join("optimized"));
    let text = "volatile char zeros[64 << 20];
        __attribute__((noinline)) void spin(int count) { while (count--) zeros[count & 63]++; }
        int main(int argc, char **argv) { spin(argc > 1 ? 100000000 : 1000); }";
    fs::write(&source, text).unwrap();
    Toolchain::DEFAULT.command(false).arg(source).arg("-o").arg(&original).ok();
    optimize(&original, &train(&original, &[]), &optimized);
    assert_old_code_is_idle(&original, &optimized, &["spin"], |copy| command![copy]);
    let recording = dir.join("perf.data");
    command!["perf", "record", "--no-buildid-cache", "-e", "cpu-clock:u", "-o", recording, optimized, "long"].ok();
    let report = command!["perf", "report", "-i", recording, "--stdio", "--quiet", "--sort", "symbol"].ok();
    let top = report.lines().next().unwrap();
    assert!(top.contains("spin"), "{report}");
}
