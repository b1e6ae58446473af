//! Debug files that are kept apart from the binaries: `--debug-file` and `--debug-out`.

use crate::common::*;
use crate::site::Site;

/// `full` has DWARF, `prog` is the same without, and `vault/symbols` is its debug file. `stops` requires that gdb finds
/// the lines of a program's new code in the folder `out`.
fn run(linker_flags: &str, script: &str) -> Site {
    let prologue = r#"build() { cc -g -O2 -I "$SOURCES/../include" "$SOURCES"/app/*.c $LINKER_FLAGS "$@"; }
        build -o full; mkdir vault
        objcopy --only-keep-debug full vault/symbols; strip full -o prog
        relayout -q optimize full -o /dev/null --no-check --save-profile counts -- {}
        id_path() { readelf -n "$1" | sed -n 's|.*Build ID: \(..\)\(.*\)|.build-id/\1/\2.debug|p'; }
        stops() {
            gdb -nx -batch -iex 'set debuginfod enabled off' -iex "set debug-file-directory $PWD/out" \
                -ex 'break work' -ex run -ex 'info symbol $pc' -ex 'info breakpoints' "$1" > session
            grep '^Breakpoint 1.*work (value=.*libwork.c:' session; grep '^1\.2 .*libwork.c' session
        }
        fails() { if "${@:2}" 2> said; then exit 1; fi; grep "$1" said; }"#;
    let site = Site::new();
    site.shell(&format!("{prologue}\n{script}")).env("LINKER_FLAGS", linker_flags).ok();
    site
}

#[test]
fn debug_files_are_taken_from_anywhere_and_filed_by_build_id() {
    let script = r#"relayout optimize prog -o fast -p counts --debug-file vault/symbols --debug-out out --json > summary
        grep "out/$(id_path fast)" summary; test ! -e fast.debug
        stops fast; mv out first

        install -D vault/symbols "package/usr/lib/debug/$(id_path prog)"
        for folder in package package/usr/lib/debug; do
            relayout optimize prog -o fast -p counts --debug-file $folder --debug-out out
            diff -r first out; rm -r out
        done
        relayout optimize prog -o beside -p counts --debug-file full
        stops beside

        relayout optimize full -o whole -p counts --debug-out out
        strip whole; stops whole

        build -DNEXT_RELEASE -o next
        fails 'next is no debug file of this build' relayout optimize prog -o bad -p counts --debug-file next
        fails 'cannot read missing' relayout optimize prog -o bad -p counts --debug-file missing
        fails 'it is no folder' relayout optimize prog -o bad -p counts --debug-out counts
        test ! -e bad
        relayout optimize prog -o bare -p counts --debug-out out 2>&1 | grep 'found no debug information'"#;
    let site = run("-Wl,--build-id", script);
    site.assert_optimized("fast", &["fast"], &command![site.0.join("prog")].ok());
}

#[test]
fn without_a_build_id_the_debug_file_stays_beside_the_output() {
    let script = r#"relayout optimize prog -o fast -p counts --debug-file vault/symbols --debug-out out 2> said
        grep 'has no build id' said; test ! -e out
        stops fast
        build -O0 -o other
        fails 'no debug file of this build' relayout optimize prog -o bad -p counts --debug-file other"#;
    run("-Wl,--build-id=none", script);
}
