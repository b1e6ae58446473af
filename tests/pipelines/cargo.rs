//! `cargo relayout train` and `cargo relayout build`.

use std::fs;
use std::path::Path;

use crate::common::*;
use crate::site::Site;

/// The test crate, with the two executables on PATH that `cargo install` would put there.
fn installed() -> Site {
    let site = Site::new().with_crate();
    let mut install = site.shell(r#"cp "$LAUNCHER" shims; ln -s "$RELAYOUT" shims; mkdir home"#);
    install.env("LAUNCHER", env!("CARGO_BIN_EXE_cargo-relayout")).ok();
    site
}

/// Cargo prefers the subcommands in its own folder, where another relayout may be installed.
fn run(site: &Site, script: &str) -> String {
    let prologue = r#"export CARGO_HOME=$PWD/home
        fails() { if "${@:2}" 2> said; then exit 1; fi; grep "$1" said >&2; }
        is_optimized() { readelf -SW "$1" | grep .map.relayout >&2; }"#;
    site.shell(&format!("{prologue}\n{script}")).ok()
}

const PRIMES: &str = "target/release/primes";

#[test]
fn training_once_serves_later_builds_and_a_new_profile_counts_at_once() {
    let site = installed();
    let script = r#"fails 'cargo relayout train' cargo relayout build
        cargo relayout train -- an argument >&2
        test -s primes.profile -a ! -e primes.precautions
        sed -i 's/prime % 10/prime % 12/' src/main.rs
        cargo run --release
        (cd src; cargo relayout build --release --require-match 0.8 2> ../said)
        grep 'optimized: .*primes: .* of the profile matched' said >&2
        cp target/release/primes first
        cargo relayout build; cmp first target/release/primes

        cp primes.profile before
        fails 'false' cargo relayout train -- sh -c '{}; false'
        cmp before primes.profile
        cargo relayout train --skip is_prime >&2
        cargo relayout build
        if cmp -s first target/release/primes; then exit 1; fi"#;
    let expected = run(&site, script);
    site.assert_optimized(PRIMES, &[PRIMES], &expected);
    site.assert_optimized("first", &["first"], &expected);
    assert_eq!(fs::read_to_string(site.0.join("primes.precautions")).unwrap(), "--skip is_prime\n");

    // The first profile has counts for the function, so only the precautions can leave it alone.
    let copies = |precautions: &str| {
        fs::write(site.0.join("primes.precautions"), precautions).unwrap();
        run(&site, "cp before primes.profile; cargo relayout build; nm target/release/primes")
            .matches("is_prime")
            .count()
    };
    assert!(copies("\u{feff}# why\r\n\r\n--no-inline\r\n--skip is_prime") < copies(""));
    run(&site, "echo --fast > primes.precautions; fails 'primes.precautions: line 1' cargo relayout build");
}

#[test]
fn each_program_has_a_profile_of_its_own_and_keeps_its_split_units() {
    let site = installed();
    let script = r#"mkdir src/bin; echo 'fn main() {}' > src/bin/tool.rs
        printf '[profile.dist]\ninherits = "release"\ndebug = 1\nsplit-debuginfo = "packed"\n' >> Cargo.toml
        fails 'primes, tool; choose one' cargo relayout train --profile dist
        cargo relayout train --profile dist --bin primes --no-check >&2
        target/dist/primes
        for _ in 1 2; do cargo relayout build --profile dist --debug-out symbols 2> said; done
        grep 'not optimized: .*tool.profile' said >&2
        test -z "$(find target -name '*.original*' -o -name '.relayout-*')"
        test ! target/dist/primes.dwp -ef target/dist/deps/primes-*.dwp
        test -s symbols/.build-id/*/*.debug

        cp primes.profile tool.profile
        fails 'tool.* is required' cargo relayout build --profile dist --bin tool --require-match 0.9
        if is_optimized target/dist/tool; then exit 1; fi
        echo 'fn main() {' > src/bin/tool.rs
        fails 'unclosed delimiter' cargo relayout build --profile dist --bin tool"#;
    let expected = run(&site, script);
    site.assert_optimized("target/dist/primes", &["target/dist/primes"], &expected);
}

#[test]
fn a_shared_library_is_trained_by_a_command_that_loads_it() {
    let site = installed();
    let script = r#"rm src/main.rs; printf '[lib]\ncrate-type = ["cdylib"]\n' >> Cargo.toml
        echo '#[unsafe(no_mangle)] pub extern "C" fn steps(mut n: u64) -> u32 {
            let mut count = 0;
            while n > 1 { (n, count) = (if n % 2 == 0 { n / 2 } else { 3 * n + 1 }, count + 1) }
            count
        }' > src/lib.rs
        echo 'import ctypes, sys; print(sum(map(ctypes.CDLL(sys.argv[1]).steps, range(3000))))' > load.py
        fails 'libprimes.so is a library' cargo relayout train -- an argument
        cargo relayout train -- python3 load.py {} >&2
        python3 load.py target/release/libprimes.so
        cargo relayout build"#;
    let (expected, library) = (run(&site, script), site.0.join("target/release/libprimes.so"));
    let load = |library: &Path| command!["python3", site.0.join("load.py"), library];
    assert_eq!(load(&library).ok(), expected);
    assert_new_code_runs(&library, load);
}
