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
fn other_links_pass_through_and_say_why() {
    let (site, _) = released();
    let script = r#"echo 'int main(int n, char **v) { while (--n) v[0][0] ^= v[n][0]; return 0; }' > probe.c
        passes() {
            cc "${@:3}" -o "$2"; mv "$2" expected
            said=$(set +x; relayout link -p app.profile -- cc "${@:3}" -o "$2" 2>&1)
            [[ $said == $1 && $said != *$'\n'* ]]
            cmp "$2" expected
        }
        passes 'relayout: not optimized: probe: *profile*' probe probe.c
        passes '*linked no executable*' probe.o -c probe.c
        passes '*linked no executable*' probe.s -S probe.c
        passes '*linked no executable*' all.o -r main.o libwork.o
        passes '*linked no executable*' all.o -nostdlib -no-pie -Wl,-r main.o libwork.o
        passes '*cmTC_1 is a probe*' cmTC_1 main.o libwork.o
        passes '' conftest main.o libwork.o
        passes '' conftest.o -c probe.c
        test -z "$(set +x; RELAYOUT_PROFILE=app.profile relayout-cc -c probe.c 2>&1)"
        cp plain a.out; relayout link -p app.profile -- cc -print-search-dirs; cmp a.out plain
        relayout link -p app.profile --only '^other$' -- cc main.o libwork.o; cmp a.out plain
        relayout-cc main.o libwork.o; cmp a.out plain
        relayout link -p app.profile -- cc main.o libwork.o -o /dev/null"#;
    site.shell(script).ok();
}

#[test]
fn a_required_match_is_a_gate() {
    let (site, expected) = released();
    let script = r#"echo 'int main(int n, char **v) { while (--n) v[0][0] ^= v[n][0]; return 0; }' > other.c
        cc -O2 -s -shared -nostdlib -x c /dev/null -o empty.so
        fails() {
            if "${@:2}" -o out 2> said; then exit 1; fi
            grep "$1" said
            test ! -e out
        }
        fails 'a match is required.*out: ' relayout link -p app.profile --require-match 0.5 -- cc other.c
        fails 'match is required' relayout link -p app.profile --require-match 0.5 --only out -- cc -shared empty.so
        relayout -q link -p app.profile -- cc main.o libwork.o -o done
        fails 'match is required' relayout link -p app.profile --require-match 0.5 -- sh <(echo cp done out)
        export RELAYOUT_REQUIRE_MATCH=0.5
        fails 'no profile is given' relayout-cc main.o libwork.o
        export RELAYOUT_PROFILE=app.profile
        fails 'match is required' relayout-cc other.c
        fails 'match is required' relayout link -p app.profile -- cc other.c
        RELAYOUT_REQUIRE_MATCH=90 fails 'from 0 to 1' relayout-cc main.o libwork.o
        RELAYOUT_REQUIRE_MATCH= relayout-cc other.c
        RELAYOUT_ONLY='^prog$' relayout-cc other.c
        relayout-cc -c other.c
        relayout-cc other.c -o conftest
        relayout-cc main.o libwork.o -o prog 2> said
        set +x; cat said"#;
    let said = site.shell(script).ok();
    let line =
        regex::Regex::new(r"\nrelayout: optimized: prog: [\d.]+% of the profile matched, \d+ functions moved\n$");
    assert!(line.unwrap().is_match(&said), "{said}");
    site.assert_optimized("prog", &["prog"], &expected);
}

/// `many.c` has thousands of functions that all run. With `SMALL`, it has only the one that takes most of the time.
#[test]
fn a_large_profile_is_read_only_for_the_links_that_it_may_be_for() {
    let site = Site::new();
    let script = r#"{
            echo 'volatile int sink; void spin(void) { for (int i = 0; i < 100000; i++) if (i % 3) sink++; }'
            echo '#ifndef SMALL'
            for n in $(seq 300); do echo "void NAME(f$n)(void) { for (int i = 0; i < 9; i++) if (i & $n) sink += $n; }"; done
            echo 'void all(void) {'; for n in $(seq 300); do echo "NAME(f$n)();"; done; echo '}'
            echo '#endif'
            echo 'int main(void) { spin(); ALL; }'
        } > many.c 2> /dev/null
        echo 'int main(void) { return 0; }' > other.c
        cc many.c -D'NAME(x)=x' -D'ALL=all()' -o old
        relayout -q optimize old -o /dev/null --no-check --save-profile one -- {}
        mkdir profiles; for n in $(seq $((300000 / $(stat -c %s one)))); do cp one profiles/$n; done 2> /dev/null
        link() { relayout link -p profiles -- cc "${@:2}" 2> said; grep "$1" said; }
        link 'larger program' other.c
        stat -c %i cache/relayout/* > before
        link 'larger program' other.c
        stat -c %i cache/relayout/* | cmp - before
        link ': optimized' many.c -DSMALL -DALL= -o part
        link ': optimized' many.c -D'NAME(x)=x##_2' -Dspin=spin_2 -D'ALL=all()' -o renamed
        link ': optimized' many.c -D'NAME(x)=x' -D'ALL=all()' -s -o stripped
        echo damaged > cache/relayout/*
        link 'larger program' other.c
        XDG_CACHE_HOME=/dev/null link 'larger program' other.c

        # What is kept of one profile must not speak for the next.
        cc other.c -o other
        relayout -q optimize other -o /dev/null --no-check --save-profile profiles/1 -- {}
        link ': optimized' other.c"#;
    site.shell(script).ok();
    ["part", "renamed", "stripped"].into_iter().for_each(|program| site.assert_optimized(program, &[program], ""));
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
fn cargo_can_link_through_the_shim() {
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
