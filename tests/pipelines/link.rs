//! `relayout link` and `relayout-cc`, alone and in the recipes of docs/release-builds.md.

use crate::common::*;
use crate::site::Site;

/// A site with `app.profile`, which is of the last release of a program and its library, and with the objects of
/// the next. Also what the next release prints.
fn released() -> (Site, String) {
    let site = Site::new();
    Case::named("pipelines/app").build(Toolchain::DEFAULT, &site.0.join("old"));
    let script = r#"for b in prog libwork.so; do relayout -q instrument old/$b -o old/$b --profile counts; done
        old/prog > /dev/null
        relayout merge counts -o app.profile
        cc -O2 -fPIC -DNEXT_RELEASE -I "$SOURCES/../include" -c "$SOURCES"/app/*.c
        cc -o plain main.o libwork.o; ./plain"#;
    let expected = site.shell(script).ok();
    (site, expected)
}

#[test]
fn the_output_is_found_in_response_files_and_by_default() {
    let (site, expected) = released();
    let script = r#"printf '%s\r\n' main.o @inner > outer; echo "libwork.o -o 'two words'" > inner
        relayout link -p app.profile -- cc @outer
        relayout link -p app.profile -- cc main.o libwork.o
        RELAYOUT_PROFILE=app.profile RELAYOUT_CC='clang-22 -s' relayout-cc main.o libwork.o -ostripped"#;
    site.shell(script).ok();
    for program in ["two words", "a.out", "stripped"] {
        site.assert_optimized(program, &[program], &expected);
    }
}

#[test]
fn other_links_pass_through_in_silence() {
    let (site, _) = released();
    let script = r#"echo 'int main(int n, char **v) { while (--n) v[0][0] ^= v[n][0]; return 0; }' > probe.c
        passes() {
            cc "${@:2}" -o "$1"; mv "$1" expected
            test -z "$(set +x; relayout link -p app.profile -- cc "${@:2}" -o "$1" 2>&1)"
            cmp "$1" expected
        }
        passes probe probe.c
        passes probe.o -c probe.c
        passes probe.s -S probe.c
        passes all.o -r main.o libwork.o
        passes all.o -nostdlib -no-pie -Wl,-r main.o libwork.o
        passes conftest main.o libwork.o
        cp plain a.out; relayout link -p app.profile -- cc -print-search-dirs; cmp a.out plain
        relayout link -p app.profile --only '^other$' -- cc main.o libwork.o; cmp a.out plain
        relayout-cc main.o libwork.o; cmp a.out plain
        relayout link -p app.profile -- cc main.o libwork.o -o /dev/null"#;
    site.shell(script).ok();
}

#[test]
fn failures_are_passed_on() {
    let (site, _) = released();
    let undefined = site.shell("relayout link -p app.profile -- cc main.o").outcome();
    assert!(undefined.status.code() == Some(1) && undefined.stderr.contains("undefined reference"), "{undefined}");
    assert_eq!(site.shell("relayout link -p app.profile -- sh <(echo exit 42)").outcome().status.code(), Some(42));
    let missing = site.shell("relayout link -p missing -- cc main.o libwork.o").outcome();
    assert!(missing.status.code() == Some(1) && missing.stderr.contains("profile missing"), "{missing}");
    assert!(!site.0.join("a.out").exists(), "make would take the output for finished");
}

#[test]
fn make_recipe() {
    let (site, expected) = released();
    site.shell(
        r#"make -f "$SOURCES/app/Makefile" VPATH="$SOURCES/app" CC=relayout-cc RELAYOUT_PROFILE="$PWD/app.profile""#,
    )
    .ok();
    site.assert_optimized("prog", &["prog", "libwork.so"], &expected);
}

#[test]
fn cmake_recipe() {
    let (site, expected) = released();
    let script = r#"cmake -S "$SOURCES/app" -B build -DCMAKE_C_FLAGS='-O2 -DNEXT_RELEASE' \
            -DCMAKE_C_LINKER_LAUNCHER="$RELAYOUT;link;-p;$PWD/app.profile;--"
        cmake --build build"#;
    site.shell(script).ok();
    site.assert_optimized("build/prog", &["build/prog", "build/libwork.so"], &expected);
}

#[test]
fn cargo_recipe() {
    let site = Site::new().with_crate();
    let script = r#"cargo build --release
        relayout -q optimize target/release/primes -o /dev/null --save-profile app.profile -- {}
        sed -i 's/prime % 10/prime % 12/' src/main.rs
        cargo run --release
        mkdir .cargo
        cat > .cargo/config.toml <<EOF
[target.'cfg(target_os = "linux")']
linker = "relayout-cc"

[env]
RELAYOUT_PROFILE = { value = "app.profile", relative = true }
EOF
        cargo build --release"#;
    let expected = site.shell(script).ok();
    site.assert_optimized("target/release/primes", &["target/release/primes"], &expected);
    assert!(!site.shell("readelf -SW target/release/build/*/build-script-build").ok().contains(NEW_CODE));
}

/// Cargo packs the split units after the link, so the package must get those that describe the new code. In a second
/// build, the package of the first lies beside the output.
#[test]
fn a_package_that_cargo_packs_fits_the_binary() {
    let site = Site::new().with_crate();
    let script = r#"export CARGO_PROFILE_RELEASE_DEBUG=1 CARGO_PROFILE_RELEASE_SPLIT_DEBUGINFO=packed
        cargo build --release
        relayout -q optimize target/release/primes -o /dev/null --save-profile app.profile -- {}
        export RELAYOUT_PROFILE=$PWD/app.profile RUSTFLAGS=-Clinker=relayout-cc
        cargo build --release
        sed -i 's/prime % 10/prime % 12/' src/main.rs
        cargo build --release
        test -z "$(find target -name '*.original*')"
        mkdir shipped; cp target/release/primes{,.dwp} shipped; rm -r target"#;
    site.shell(script).ok();
    let shipped = site.0.join("shipped/primes");
    let addresses = Image::read(&shipped).new_code().step_by(16).map(|address| format!("{address:#x}"));
    let frames = command![format!("{LLVM_BIN}/llvm-addr2line"), "-ifCe", shipped].args(addresses).ok();
    // Only the package knows the functions that were inlined into the program's own.
    let is_inlined_into_main = |lines: &[&str; 4]| !lines[1].contains("main.rs") && lines[3].contains("main.rs");
    let frames = frames.lines().collect::<Vec<_>>();
    assert!(frames.array_windows().step_by(2).any(is_inlined_into_main), "{frames:?}");
}
