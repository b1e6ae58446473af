//! The commands that real projects send to BOLT's tools, sent to the shims.

use std::fs;

use crate::common::*;
use crate::site::Site;

const BOTH: &[&str] = &["prog", "libwork.so"];
const README_FLAGS: &str =
    "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold -split-eh -dyno-stats";

/// A site with `prog` and `libwork.so`, linked as BOLT needs them, and what `prog` prints.
fn built(toolchain: Toolchain) -> (Site, String) {
    let site = Site::new();
    let program = Case::named("pipelines/app").with_flags("-g -Wl,--emit-relocs").build(toolchain, &site.0);
    let expected = command![program].ok();
    (site, expected)
}

fn replay(script: &str, binaries: &[&str]) -> Site {
    let (site, expected) = built(Toolchain::DEFAULT);
    site.shell(script).ok();
    site.assert_optimized("prog", binaries, &expected);
    site
}

fn python_rules(common: &str, apply: &str) -> String {
    format!(
        r#"common=({common})
        for b in prog libwork.so; do
            cp $b $b.prebolt
            llvm-bolt $b -instrument -instrumentation-file-append-pid -instrumentation-file=$PWD/$b.bolt \
                -o $b.bolt_inst "${{common[@]}}"
            mv $b.bolt_inst $b
        done
        ./prog 3
        for b in prog libwork.so; do
            merge-fdata $b.*.fdata > $b.fdata
            llvm-bolt $b.prebolt -o $b.bolt -data=$b.fdata "${{common[@]}}" -reorder-blocks=ext-tsp \
                -reorder-functions=cdsort -split-functions -inline-all -split-eh -reorder-functions-use-hot-size \
                -peepholes=none -jump-tables=aggressive -inline-ap -indirect-call-promotion=all -dyno-stats \
                -frame-opt=hot {apply}
            mv $b.bolt $b
        done
        "#
    )
}

fn has_moved(site: &Site, original: &str, name: &str) -> bool {
    Image::read(&site.0.join(original)).symbols(name) != Image::read(&site.0.join("prog")).symbols(name)
}

#[test]
fn cpython() {
    let (site, expected) = built(Toolchain { pie: false, ..Toolchain::DEFAULT });
    site.shell(&python_rules("-update-debug-sections -skip-funcs=mai,stir/1", "-icf=1 -use-gnu-stack")).ok();
    site.assert_optimized("prog", BOTH, &expected);
    assert_eq!(entries(&site.0.join("prog.prebolt"), &site.0.join("prog.fdata"), "interpret"), 40_000);
    assert!(has_moved(&site, "prog.prebolt", "main") && !has_moved(&site, "prog.prebolt", "stir"));
}

#[test]
fn python_build_standalone() {
    let rules =
        python_rules("-update-debug-sections '-skip-funcs=stir/.*,inter.*'", "-icf=safe -split-strategy=cdsplit");
    let packaging = r#"mkdir bin lib; mv libwork.so lib; mv prog bin
        patchelf --force-rpath --set-rpath '$ORIGIN/../lib' bin/prog
        for b in bin/prog lib/libwork.so; do
            llvm-strip --strip-debug - < $b > stripped; cat stripped > $b
            readelf -lW $b | grep 'GNU_STACK.* RW  '
            ln -s $b .
        done"#;
    let (site, expected) = built(Toolchain::DEFAULT);
    site.shell(&(rules + packaging)).ok();
    site.assert_optimized("bin/prog", &["bin/prog", "lib/libwork.so"], &expected);
    assert!(!has_moved(&site, "prog.prebolt", "interpret") && !has_moved(&site, "prog.prebolt", "stir"));
}

#[test]
fn rustc() {
    replay(
        r#"mv libwork.so built.so; ln built.so libwork.so; cp built.so copy.so; mkdir profiles; touch temporary
        llvm-bolt -instrument built.so --instrumentation-file=$PWD/profiles/prof.fdata \
            --instrumentation-file-append-pid -o temporary
        cp temporary built.so; rm temporary
        test -z "$(ls -A profiles)"
        ./prog 2
        shims/merge-fdata profiles/prof.fdata* > LLVM-bolt.profdata
        cp copy.so built.so
        shims/llvm-bolt copy.so -data LLVM-bolt.profdata -o built.so -reorder-blocks=ext-tsp \
            -reorder-functions=cdsort -split-functions -split-strategy=cdsplit -split-all-cold -jump-tables=move \
            -icf=all -update-debug-sections -dyno-stats
        test built.so -ef libwork.so"#,
        &["libwork.so"],
    );
}

#[test]
fn clang_with_instrumentation() {
    let script = format!(
        r#"is_done() {{ llvm-readobj -WS $1 | grep '\.bolt\.org\.text'; }}
        mkdir profiles
        for b in prog libwork.so; do
            if is_done $b; then exit 1; fi
            llvm-bolt $b -o $b-bolt.inst -instrument --instrumentation-file-append-pid \
                --instrumentation-file=$PWD/profiles/prof.fdata
        done
        LD_PRELOAD=$PWD/libwork.so-bolt.inst ./prog-bolt.inst 1
        merge-fdata -o profiles/prof.fdata profiles/*.fdata
        for b in prog libwork.so; do
            mv $b $b-prebolt
            llvm-bolt $b-prebolt -o $b -data profiles/prof.fdata {README_FLAGS} -use-gnu-stack -update-debug-sections ''
            is_done $b
            if llvm-bolt $b -o again -data profiles/prof.fdata; then exit 1; fi
        done"#
    );
    replay(&script, BOTH);
}

#[test]
fn clang_with_samples() {
    let script = format!(
        r#"for run in 1 2; do
            perf record --event=cpu-clock:u --freq=5000 --output=$run.perf.data ./prog 20
            llvm-bolt libwork.so --aggregate-only --profile-format=yaml -ba -p $run.perf.data -o $run.perf.data.fdata
        done
        merge-fdata -o prof.fdata *.fdata
        test "$(head -n 1 prof.fdata)" = ---
        mv libwork.so prebolt
        llvm-bolt prebolt -o libwork.so -data prof.fdata {README_FLAGS} -ba
        perf2bolt prebolt -p 1.perf.data -o text.fdata -w text.yaml -ba
        grep work text.fdata; grep work text.yaml
        if perf2bolt libwork.so -p 1.perf.data -o wrong.fdata -ba; then exit 1; fi"#
    );
    replay(&script, &["libwork.so"]);
}

#[test]
fn clickhouse_with_a_profile_of_an_earlier_build() {
    let (site, _) = built(Toolchain::DEFAULT);
    let collection = r#"mkdir profiles
        llvm-bolt-21 prog -instrument -o prog.bolt-inst --instrumentation-file-append-pid \
            --instrumentation-file=$PWD/profiles/prof
        ./prog.bolt-inst 1000000 > log &
        until test -s log; do sleep 0.05; done; kill -KILL $!
        merge-fdata-21 profiles/prof* > stored.fdata"#;
    site.shell(collection).ok();
    let next = Case::named("pipelines/app").with_flags("-DNEXT_RELEASE").build(Toolchain::DEFAULT, &site.0);
    let expected = command![next].ok();
    let release = format!("llvm-bolt prog -o prog.bolt -data=stored.fdata {README_FLAGS} -use-gnu-stack");
    site.shell(&format!("{release}; cp prog next; mv prog.bolt prog")).ok();
    assert!(has_moved(&site, "next", "stir"));
    site.shell("objcopy --only-keep-debug prog prog.debug; strip prog; objcopy --add-gnu-debuglink=prog.debug prog")
        .ok();
    site.assert_optimized("prog", &["prog"], &expected);
}

#[test]
fn julia_twice() {
    replay(
        r#"f=libwork.so; mv $f $f.original
        for round in 1 2; do
            llvm-bolt $f.original -o $f --instrument --instrumentation-file-append-pid \
                --instrumentation-file=$PWD/profiles/$f-prof -no-huge-pages
            mkdir -p profiles
            ./prog
            merge-fdata profiles/$f-prof.*.fdata > profiles/$f-prof.merged.fdata
            llvm-bolt $f.original -data profiles/$f-prof.merged.fdata -o $f -reorder-blocks=ext-tsp \
                -reorder-functions=cdsort -split-functions -split-all-cold -jump-tables=move -no-huge-pages -icf=1 \
                -split-strategy=cdsplit -update-debug-sections -dyno-stats '-skip-funcs=.*apply_cl.*' --use-old-text
        done"#,
        &["libwork.so"],
    );
}

#[test]
fn one_profile_name_without_process_ids_replaces_what_was_there() {
    let site = replay(
        r#"echo '1 gone 0 1 gone 4 0 99' > prof.fdata; mv prog original
        llvm-bolt original -instrument -instrumentation-file prof.fdata -o counting
        ./counting
        printf 'main\r\n\r\ninterpret' > list
        llvm-bolt original -o prog -b prof.fdata -funcs-file=list"#,
        &["prog"],
    );
    assert_eq!(entries(&site.0.join("original"), &site.0.join("prof.fdata"), "interpret"), 10_000);
    assert!(has_moved(&site, "original", "interpret") && !has_moved(&site, "original", "stir"));
}

#[test]
fn profiles_from_bolt_itself_stay_text() {
    let script = format!(
        r#"{LLVM_BIN}/llvm-bolt prog -instrument -instrumentation-file=$PWD/real -instrumentation-file-append-pid -o inst
        ./inst; ./inst
        merge-fdata real.*.fdata > all.fdata
        diff <(sort all.fdata) <({LLVM_BIN}/merge-fdata real.*.fdata | sort)
        llvm-bolt prog -o prog -data=all.fdata"#
    );
    replay(&script, &["prog"]);
}

#[test]
fn a_missing_empty_or_foreign_profile_still_gives_a_program() {
    let (site, expected) = built(Toolchain::DEFAULT);
    fs::write(site.0.join("foreign"), "1 other 0 1 other 4 0 99\n").unwrap();
    for profile in ["", "-data=/dev/null", "-data=foreign"] {
        let script = format!("rm -f out; cp prog in; chmod -x in; llvm-bolt in -o out {profile} >&2; ./out");
        assert_eq!(site.shell(&script).ok(), expected);
    }
}

#[test]
fn cargo_pgo() {
    let site = Site::new().with_crate();
    let expected = site.shell("cargo run --release").ok();
    let script = "cargo pgo bolt build; target/*/release/primes-bolt-instrumented; cargo pgo bolt optimize
        cp target/*/release/primes-bolt-optimized primes";
    site.shell(script).ok();
    site.assert_optimized("primes", &["primes"], &expected);
}

#[test]
fn every_option_of_bolt_is_known_and_takes_the_same_words() {
    let site = Site::new();
    let option = regex::Regex::new(r"(?m)^  --?([\w+-]+)([= ]<|\s+- [Aa]lias for --?([\w-]+))?").unwrap();
    let mut options = std::collections::BTreeMap::new();
    let helps = ["llvm-bolt", "perf2bolt", "merge-fdata"]
        .map(|tool| command![format!("{LLVM_BIN}/{tool}"), "--help-hidden"].ok());
    for found in helps.iter().flat_map(|help| option.captures_iter(help)) {
        let alias = found.get(3).map(|alias| alias.as_str());
        // `-icf` is listed twice, first without a value.
        options.entry(found.get(1).unwrap().as_str()).or_insert((found.get(2).is_some(), alias));
    }
    assert!(options.len() > 300, "only {} options were found", options.len());
    for (name, &(has_value, alias)) in &options {
        let needs_value = alias.map_or(has_value, |alias| options[alias].0);
        let outcome = command![site.0.join("shims/llvm-bolt"), format!("-{name}")].outcome();
        assert!(!outcome.stderr.contains("unknown option"), "{outcome}");
        assert_eq!(outcome.stderr.contains("needs a value"), needs_value, "-{name}: {outcome}");
    }
}

#[test]
fn the_shims_answer_for_their_version_and_replace_no_real_tool() {
    let site = Site::new();
    let version = site.shell("ln -s shims/llvm-bolt x86_64-linux-gnu-llvm-bolt; ./*-llvm-bolt --version").ok();
    assert!(version.contains("LLVM version") && version.contains("BOLT revision"), "{version}");
    site.shell("relayout shims shims").ok();
    let refusal = site.shell("mkdir real; echo tool > real/perf2bolt; relayout shims real").outcome();
    assert!(refusal.status.code() == Some(1) && refusal.stderr.contains("perf2bolt exists"), "{refusal}");
    assert_eq!(site.shell("cat real/*").ok(), "tool\n");
}
