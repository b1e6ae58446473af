//! `relayout compare`: its figures against a trace of the real run, its verdicts, and its page in a browser.

#[macro_use]
mod common;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use common::*;
use serde_json::{Value, json};

/// Has a rare path in the middle of a loop, a jump table, a callee worth inlining and a lopsided indirect call.
const SOURCE: &str = r#"
#include <stdio.h>
#define KEEP __attribute__((noipa))
volatile long sink;
#ifdef EDITED
KEEP long arrived(long x) { return x * sink + 77; }
#define BELOW <=
#else
KEEP long departed(long x) { return (x ^ sink) / 13 - 4242; }
#define BELOW <
#endif
KEEP long bounded(long x, long limit) { if (x BELOW limit) sink = x; return limit; }
KEEP long twice(long x) { if (__builtin_expect(x % 64 == 0, 1)) sink += 3; return 2 * x; }
KEEP long thrice(long x) { return 3 * x + sink; }
KEEP long choose(long x) {
    switch (x % 7) {
    case 0: sink += 11; break;
    case 1: sink ^= x; break;
    case 2: return twice(x) + 1;
    case 3: sink -= 5 * x; break;
    case 4: sink *= 3; break;
    case 5: sink >>= 1; break;
    }
    return x;
}
long (*volatile steps[])(long) = {twice, thrice};
KEEP long work(long rounds) {
    long sum = 0;
    for (long i = 0; i < rounds; i++) {
        if (__builtin_expect(i % 100 == 99, 1)) { sink = sum; sink ^= i; }
        sum += twice(i) + choose(i) + steps[i % 20 == 0](i) + bounded(i, 5);
    }
    return sum % 1000;
}
KEEP long idle(long x) { return x % 12345 + sink; }
int main(int count, char **arguments) {
    long sum = 0;
    for (int left = count > 1 ? 1 : 500; left > 0; left--) sum += work(250);
    printf("%ld\n", sum);
}
"#;

/// Adds a tail call to [`SOURCE`], and a callee that takes a branch even when it is inlined.
const TAIL_CALL: &str = r#"
KEEP long onward(long x) { return choose(x + 1); }
KEEP void either(long x) { if (x % 3) sink = x; else sink ^= 9; }
__attribute__((constructor)) void prelude(void) { for (long i = 0; i < 30000; i++) either(onward(i)); }
"#;

fn compile(dir: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let (program, file) = (dir.join(name), dir.join("program.c"));
    fs::write(&file, source).unwrap();
    command!["gcc", "-O2", "-fno-toplevel-reorder", file, "-o", program].args(flags).ok();
    program
}

/// A program, its profile, and its optimized form.
fn optimized(dir: &Path, source: &str, flags: &[&str]) -> [PathBuf; 3] {
    let (before, after) = (compile(dir, "before", source, flags), dir.join("after"));
    let profile = train(&before, &[]);
    optimize(&before, &profile, &after);
    [before, profile, after]
}

fn bolted(before: &Path) -> PathBuf {
    let [counting, counts, after] = [".bolt-counting", ".fdata", ".bolt"].map(|suffix| with_suffix(before, suffix));
    let bolt = || command![format!("{LLVM_BIN}/llvm-bolt"), before];
    bolt().args(["-instrument", &format!("-instrumentation-file={}", counts.display()), "-o"]).arg(&counting).ok();
    command![counting].ok();
    let passes = ["-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions", "-split-all-cold"];
    bolt().args(passes).arg("-data").arg(counts).arg("-o").arg(&after).ok();
    after
}

fn stripped(binary: &Path) -> PathBuf {
    let copy = with_suffix(binary, ".stripped");
    command![format!("{LLVM_BIN}/llvm-strip"), binary, "-o", copy].ok();
    copy
}

fn with_status<'a>(report: &'a Value, status: &str) -> Vec<&'a str> {
    let changes = report["changes"].as_array().unwrap().iter();
    changes.filter(|change| change["status"] == status).map(|change| change["name"].as_str().unwrap()).collect()
}

fn tally(report: &Value, statuses: &[&str]) -> Vec<u64> {
    statuses.iter().map(|&status| report["functions"][status].as_u64().unwrap()).collect()
}

/// How many times more work a plain run of [`SOURCE`] does than one with an argument.
const REPEATS: f64 = 500.0;

/// Steps through a short run of a position-dependent program. Returns how many jumps were taken in its own code, and how
/// many pages of that ran, stubs and start-up code aside.
fn trace(program: &Path) -> (f64, f64) {
    let bytes = fs::read(program).unwrap();
    let elf = goblin::elf::Elf::parse(&bytes).unwrap();
    let is_text = |name: usize| elf.shdr_strtab.get_at(name).unwrap().contains(".text");
    let text: Vec<_> =
        elf.section_headers.iter().filter(|own| is_text(own.sh_name)).map(|own| own.vm_range()).collect();
    let mut command = command![program, "once"];
    // SAFETY: only a system call between fork and exec.
    unsafe { command.pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0))) };
    let child = command.stdout(Stdio::null()).spawn().unwrap().id() as libc::pid_t;
    let memory = run_to(child, elf.entry);
    let (mut taken, mut pages, mut falls_to) = (0, BTreeSet::new(), None);
    // SAFETY: the pointers are to live values, and all zeros are valid registers.
    while let Some(at) = unsafe {
        let (mut status, mut registers) = (0, std::mem::zeroed::<libc::user_regs_struct>());
        libc::waitpid(child, &mut status, 0);
        libc::WIFSTOPPED(status).then(|| {
            libc::ptrace(libc::PTRACE_GETREGS, child, 0, &raw mut registers);
            registers.rip
        })
    } {
        taken += u32::from(falls_to.take().is_some_and(|next| next != at));
        if text.iter().any(|section| section.contains(&(at as usize))) {
            let mut code = [0; 4];
            memory.read_at(&mut code, at).unwrap();
            pages.insert(at / 4096);
            falls_to = match code[code.iter().take_while(|byte| matches!(byte, 0x3e | 0x40..=0x4f)).count()..] {
                [0x70..=0x7f, ..] => Some(at + 2),
                [0x0f, 0x80..=0x8f, ..] => Some(at + 6),
                [0xe9 | 0xeb, ..] => Some(0),
                [0xff, operand, ..] if operand >> 3 & 7 == 4 => Some(0),
                _ => None,
            };
        }
        // SAFETY: no pointers.
        unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, child, 0, 0) };
    }
    (taken.into(), pages.len() as f64)
}

/// Lets the dynamic loader run at full speed, and takes the first step from `entry`. Returns the child's memory.
fn run_to(child: libc::pid_t, entry: u64) -> fs::File {
    // SAFETY: the pointers are null or to live values, and all zeros are valid registers.
    unsafe {
        libc::waitpid(child, std::ptr::null_mut(), 0);
        let memory = fs::File::options().read(true).write(true).open(format!("/proc/{child}/mem")).unwrap();
        let (mut first, mut registers) = ([0], std::mem::zeroed::<libc::user_regs_struct>());
        memory.read_at(&mut first, entry).unwrap();
        memory.write_at(&[0xcc], entry).unwrap();
        libc::ptrace(libc::PTRACE_CONT, child, 0, 0);
        libc::waitpid(child, std::ptr::null_mut(), 0);
        memory.write_at(&first, entry).unwrap();
        libc::ptrace(libc::PTRACE_GETREGS, child, 0, &raw mut registers);
        registers.rip = entry;
        libc::ptrace(libc::PTRACE_SETREGS, child, 0, &raw const registers);
        libc::ptrace(libc::PTRACE_SINGLESTEP, child, 0, 0);
        memory
    }
}

#[test]
fn predictions_agree_with_a_trace_of_each_build() {
    let dir = Scratch::new();
    let [before, profile, ours] = optimized(&dir, SOURCE, &["-fno-pie", "-no-pie", "-Wl,--emit-relocs"]);
    let check = |side: &Value, program: &Path| {
        let (taken, pages) = trace(program);
        let predicted = |field: &str| side[field].as_f64().unwrap();
        let jumps = predicted("taken_branches") + predicted("jumps_between_functions");
        assert!((jumps / REPEATS / taken - 1.0).abs() < 0.03, "{taken} in {program:?}, but {side}");
        // The start-up code has no counts, and stays on an old page.
        assert!((pages - 2.0..=pages).contains(&predicted("hot_pages")), "{pages} in {program:?}, but {side}");
        assert_eq!(side["file_size"], program.metadata().unwrap().len());
    };
    for (number, after) in [ours, bolted(&before)].iter().enumerate() {
        let report = relayout!["compare", before, after, "-p", profile, "--json"].json();
        if number == 0 {
            check(&report["before"], &before);
        }
        check(&report["after"], after);
        assert_eq!(tally(&report, &["added", "removed", "changed"]), [0; 3], "{report}");
        assert!(with_status(&report, "moved").contains(&"work") && !with_status(&report, "moved").contains(&"idle"));
        let taken = |side: &Value| side["taken_branches"].as_u64().unwrap();
        assert!(taken(&report["winners"][0]["after"]) < taken(&report["winners"][0]["before"]), "{report}");

        let reversed = relayout!["compare", after, before, "-p", profile, "--json"].json();
        assert_eq!(taken(&reversed["before"]), taken(&report["after"]));
        assert_eq!(reversed["losers"][0]["name"], report["winners"][0]["name"]);
    }
}

/// The passes round the counts of the code that they duplicate, so the figure after may be off by a few.
#[test]
fn the_taken_branches_are_those_that_optimize_reports() {
    for flags in [["-fPIE", "-pie"], ["-fno-pie", "-no-pie"]] {
        let dir = Scratch::new();
        let [before, profile, after] = optimized(&dir, &format!("{SOURCE}{TAIL_CALL}"), &flags);
        for options in [&[][..], &["--no-inline"]] {
            let summary = relayout!["optimize", before, "-o", after, "-p", profile, "--json"].args(options).json();
            let report = relayout!["compare", before, after, "-p", profile, "--json"].json();
            assert_eq!(summary["calls_inlined"] != 0, options.is_empty());
            assert_eq!(report["before"]["taken_branches"], summary["taken_branches_before"]);
            let found = report["after"]["taken_branches"].as_u64().unwrap();
            assert!(found.abs_diff(summary["taken_branches_after"].as_u64().unwrap()) < 10, "{found}, but {summary}");
            assert!(report["before"]["jumps_between_functions"].as_u64() >= Some(10_000), "{report}");
        }
    }
}

#[test]
fn stripping_or_a_missing_build_id_changes_no_figure() {
    for flags in [["-Wl,--build-id"], ["-Wl,--build-id=none"]] {
        let dir = Scratch::new();
        let [before, profile, after] = optimized(&dir, SOURCE, &flags);
        let figures = |before: &Path, after: &Path| {
            let report = relayout!["compare", before, after, "-p", profile, "--json"].json();
            let taken = ["before", "after"].map(|side| report[side]["taken_branches"].as_u64().unwrap());
            assert!(taken[1] < taken[0], "{report}");
            assert_eq!(tally(&report, &["added", "removed", "changed"]), [0; 3], "{report}");
            taken
        };
        let expected = figures(&before, &after);
        assert_eq!(figures(&stripped(&before), &stripped(&after)), expected);
        assert_eq!(figures(&before, &stripped(&after)), expected);
    }
}

#[test]
fn two_optimized_builds_are_compared_through_their_original() {
    let dir = Scratch::new();
    let [original, profile, ours] = optimized(&dir, SOURCE, &["-Wl,--emit-relocs"]);
    let bolt = bolted(&original);
    let report = relayout!["compare", bolt, ours, "-p", profile, "--profiled", original, "--json"].json();
    for (side, build) in [("before", &bolt), ("after", &ours)] {
        let alone = relayout!["compare", original, build, "-p", profile, "--json"].json();
        assert_eq!(report[side], alone["after"]);
    }
    let nameless = relayout!["compare", stripped(&original), stripped(&bolt), "-p", profile, "--json"].json();
    assert_eq!(nameless["after"]["taken_branches"], report["before"]["taken_branches"], "{nameless}");
    let other = dir.join("other");
    relayout!["optimize", original, "-o", other, "--assume-hot"].ok();
    for [first, second] in [[&bolt, &ours], [&ours, &other], [&other, &ours]] {
        let estimated = relayout!["compare", first, second, "-p", profile, "--json"].json();
        assert!(estimated["warnings"].to_string().contains("counts are estimates"), "{estimated}");
        let [before, after] =
            ["before", "after"].map(|side| estimated[side]["executed_instructions"].as_f64().unwrap());
        assert!((0.5..2.0).contains(&(after / before)), "{estimated}");
    }
    let without = relayout!["compare", bolt, ours, "--json"].json();
    assert_eq!(tally(&without, &["added", "removed"]), [0; 2], "{without}");
    // With only reordered forms to go by, a function that has had callees inlined counts as changed.
    assert!(with_status(&without, "moved").contains(&"thrice"), "{without}");
}

#[test]
fn another_commit_shows_what_was_edited_and_nothing_else() {
    for pie in [["-fPIE", "-pie"], ["-fno-pie", "-no-pie"]] {
        let dir = Scratch::new();
        let before = compile(&dir, "old", SOURCE, &pie);
        let [after, _, after_optimized] = optimized(&dir, SOURCE, &[pie[0], pie[1], "-DEDITED"]);
        let profile = train(&before, &[]);
        for after in [&after, &after_optimized] {
            let report = relayout!["compare", before, after, "-p", profile, "--json"].json();
            let found = ["added", "removed", "changed"].map(|status| with_status(&report, status));
            assert_eq!(found, [["arrived"], ["departed"], ["bounded"]]);
            assert!(report["profile_share_compared"].as_f64().unwrap() > 0.99, "{report}");
        }
        let report = relayout!["compare", before, after, "-p", profile, "--json"].json();
        assert_eq!(report["functions"]["moved"], 0);
        assert_eq!(report["before"]["calls"], report["after"]["calls"]);
        // Without names, a function in the place of another is that one, edited.
        let nameless = relayout!["compare", stripped(&before), stripped(&after), "--json"].json();
        assert_eq!(tally(&nameless, &["added", "removed", "changed", "moved"]), [0, 0, 2, 0], "{nameless}");
    }
}

#[test]
fn a_function_that_changes_places_has_moved() {
    let dir = Scratch::new();
    let idle = SOURCE.lines().find(|line| line.contains(" idle(")).unwrap();
    let edited = SOURCE.replace(idle, "").replace("#ifdef", &format!("{idle}\n#ifdef"));
    let (before, after) = (compile(&dir, "before", SOURCE, &[]), compile(&dir, "after", &edited, &[]));
    let report = relayout!["compare", before, after, "--json"].json();
    assert_eq!((with_status(&report, "moved"), report["changes"].as_array().unwrap().len()), (vec!["idle"], 1));
    assert!(relayout!["compare", before, before].ok().contains("no function differs"));
}

#[test]
fn the_table_is_aligned_and_the_same_on_any_number_of_threads() {
    let dir = Scratch::new();
    let [before, profile, after] = optimized(&dir, SOURCE, &[]);
    let text = relayout!["compare", before, after, "-p", profile].ok();
    assert!(text.lines().next().unwrap().ends_with("fewer taken branches") && !text.contains('\x1b'), "{text}");
    let rows = text.split_once("\n\n").unwrap().1.lines().filter(|line| !line.is_empty());
    assert_eq!(rows.map(|line| line.chars().count()).collect::<BTreeSet<_>>().len(), 1, "{text}");
    assert_eq!(relayout!["compare", before, after, "-p", profile, "--threads", "1"].ok(), text);
}

/// Does `ROUNDS` of work in `BYTES` of memory, prints `WORD` and ends with `STATUS`.
fn runner(dir: &Path, name: &str, [rounds, bytes, word, status]: [u32; 4]) -> PathBuf {
    let source = format!(
        "#include <stdio.h>\n#include <stdlib.h>\nint main(int count, char **arguments) {{
            volatile char *memory = malloc({bytes} + 1);
            for (int at = 0; at < {bytes}; at += 4096) memory[at] = 1;
            for (long round = 0; round < {rounds}; round++) memory[0]++;
            printf(\"%s {word}\\n\", arguments[0]);
            return {status};
        }}"
    );
    compile(dir, name, &source, &[])
}

/// The work differs a hundredfold, so that no load on the machine can turn the verdict.
#[test]
fn timing_measures_speed_and_memory_and_sets_the_exit_status() {
    let dir = Scratch::new();
    let (slow, fast) = (runner(&dir, "slow", [100_000_000, 64 << 20, 1, 0]), runner(&dir, "a-fast-one", [0, 0, 1, 0]));
    let report = relayout!["compare", slow, fast, "--json", "--budget", "0", "--min-speedup", "1.5", "--", "{}"].json();
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(
        [1.5, number(&report["speedup_low"]), number(&report["speedup"]), number(&report["speedup_high"])].is_sorted()
    );
    assert_eq!((&report["verdict"], &report["same_output"]), (&json!("faster"), &json!(true)), "{report}");
    let memory = ["before", "after"].map(|side| number(&report[side]["peak_memory"]) / f64::from(1 << 20));
    assert!(memory[0] > 64.0 && memory[1] < 16.0, "{report}");
    assert!(number(&report["before"]["page_faults"]) > number(&report["after"]["page_faults"]));

    let refused = relayout!["compare", fast, slow, "--budget", "0", "--min-speedup", "0.9", "--", "{}"].outcome();
    assert!(refused.status.code() == Some(1) && refused.stdout.contains("% slower"), "{refused}");
}

#[test]
fn different_behaviour_is_the_verdict() {
    let dir = Scratch::new();
    let before = runner(&dir, "before", [0, 0, 1, 0]);
    for (settings, title) in [([0, 0, 2, 0], "the output differs"), ([0, 0, 1, 3], "the exit status differs")] {
        let after = runner(&dir, "after", settings);
        assert_eq!(relayout!["compare", before, after, "--json", "--", "{}"].json()["same_output"], false);
        let gated = relayout!["compare", before, after, "--min-speedup", "0.01", "--", "{}"].outcome();
        assert!(gated.status.code() == Some(1) && gated.stdout.contains(title), "{gated}");
    }
    let timed = r#"{}; echo "took $$ ms""#;
    let report = relayout!["compare", before, before, "--json", "--budget", "0", "--", "sh", "-c", timed].json();
    assert_eq!(report["same_output"], true, "timings are left out, as in the check by running");
    let varying = relayout!["compare", before, before, "--budget", "0", "--", "sh", "-c", "{}; echo $$"].ok();
    assert!(varying.contains("varies from run to run") && !varying.contains("output differs"), "{varying}");
}

#[test]
fn both_builds_run_under_one_name_at_paths_of_one_length_and_find_their_libraries() {
    let dir = Scratch::new();
    let home = dir.folder("home");
    compile(&home, "libanswer.so", "int answer(void) { return 0; }", &["-shared", "-fPIC"]);
    let flags = ["-L", home.to_str().unwrap(), "-lanswer", "-Wl,-rpath,$ORIGIN"];
    let before = compile(&home, "tool", "int answer(void); int main(void) { return answer(); }", &flags);
    for name in ["tool", "tool.with-a-longer-name"] {
        let after = dir.folder("somewhere/else").join(name);
        write_executable(&after, &fs::read(&before).unwrap());
        let script = r#""$0" && echo "${#0} ${0##*/}""#;
        let report =
            relayout!["compare", before, after, "--json", "--budget", "0", "--", "sh", "-c", script, "{}"].json();
        assert_eq!((&report["same_output"], &report["after"]["exit_status"]), (&json!(true), &json!(0)), "{report}");
    }
}

#[test]
fn mistakes_are_named_and_lose_nothing() {
    let dir = Scratch::new();
    let (program, text, link) = (compile(&dir, "prog", SOURCE, &[]), dir.join("program.c"), dir.join("link"));
    symlink(&program, &link).unwrap();
    let original = fs::read(&program).unwrap();
    for (mut command, status, message) in [
        (relayout!["compare", program, text], 1, "program.c: not an ELF file"),
        (relayout!["compare", program, program, "-p", "missing", "--", "{}"], 1, "cannot read missing"),
        (relayout!["compare", program, program, "--html", link], 1, "would overwrite"),
        (relayout!["compare", program, program, "--", "no-such-tool", "{}"], 1, "cannot run no-such-tool"),
        (relayout!["compare", program, program, "--", "true"], 2, "{}"),
        (relayout!["compare", program, program, "--min-speedup", "1.1"], 2, "COMMAND"),
        (relayout!["compare", program, program, "--min-speedup", "nan", "--", "{}"], 2, "above 0"),
    ] {
        let outcome = command.outcome();
        assert!(outcome.status.code() == Some(status) && outcome.stderr.contains(message), "{command:?}: {outcome}");
    }
    assert_eq!(fs::read(&program).unwrap(), original);
}

#[test]
fn damaged_files_never_panic() {
    let dir = Scratch::new();
    let [before, profile, after] = optimized(&dir, SOURCE, &["-Wl,--build-id=none"]);
    let (bytes, damaged) = (fs::read(&after).unwrap(), dir.join("damaged"));
    let elf = goblin::elf::Elf::parse(&bytes).unwrap();
    let matters = |name| [".text", NEW_CODE, ".map.relayout", ".eh_frame", ".symtab", ".rodata"].contains(&name);
    let sections = elf.section_headers.iter().filter(|own| matters(elf.shdr_strtab.get_at(own.sh_name).unwrap()));
    let (places, mut random) =
        (sections.filter_map(|own| own.file_range()).collect::<Vec<_>>(), fastrand::Rng::with_seed(3));
    for round in 0..150 {
        let mut copy = bytes.clone();
        for _ in 0..3 {
            copy[random.usize(places[round % places.len()].clone())] = random.u8(..);
        }
        fs::write(&damaged, copy).unwrap();
        let outcome = relayout!["compare", before, damaged, "-p", profile, "--html", dir.join("page")].outcome();
        assert!(matches!(outcome.status.code(), Some(0 | 1)), "round {round}: {outcome}");
    }
}

/// A tree whose program does its work in `libwork.so`, and hardly any in `libidle.so`. It finds both by `search_path`,
/// and prints the `SPEED` that they were built with.
fn application(dir: &Scratch, name: &str, speed: u32, search_path: &str) -> PathBuf {
    let (bin, lib) = (dir.folder(&format!("{name}/bin")), dir.folder(&format!("{name}/lib")));
    let work = "volatile long sink; long work(long rounds) {
        for (long i = 0; i < rounds; i++) if (__builtin_expect(i % 100 == 99, 1)) sink ^= i; else sink = 3;
        return SPEED; }";
    compile(&lib, "libwork.so", work, &["-shared", "-fPIC", &format!("-DSPEED={speed}")]);
    compile(
        &lib,
        "libidle.so",
        "long idle(void) { return SPEED; }",
        &["-shared", "-fPIC", &format!("-DSPEED={speed}")],
    );
    let main = r#"#include <stdio.h>
        #include <stdlib.h>
        long work(long), idle(void);
        int main(int count, char **words) { printf("speed %ld\n", (work(atol(words[1])) + idle()) / 2); }"#;
    compile(
        &bin,
        "app",
        main,
        &["-L", lib.to_str().unwrap(), "-lwork", "-lidle", &format!("-Wl,-rpath,{search_path}")],
    );
    dir.join(name)
}

/// Judges by what [`application`] prints, which tells whose libraries ran.
fn by_speed<'c>(tool: &'c mut Command, command: &[&str]) -> &'c mut Command {
    tool.args(["--json", "--metric", r"speed (\d+)", "--"]).args(command)
}

fn file<'r>(report: &'r Value, path: &str) -> &'r Value {
    let mut files = report["files"].as_array().unwrap().iter();
    files.find(|file| file["path"] == path).unwrap_or_else(|| panic!("no {path} in {report}"))
}

fn speedup(report: &Value) -> f64 {
    (report["speedup"].as_f64().unwrap() * 1e6).round() / 1e6
}

#[test]
fn trees_are_compared_file_by_file_and_each_runs_its_own_libraries() {
    let dir = Scratch::new();
    let [old, new] = [("old", 10), ("newer", 20)].map(|(name, speed)| application(&dir, name, speed, "$ORIGIN/../lib"));
    compile(&new, "extra", SOURCE, &[]);
    fs::write(old.join("broken"), &fs::read(new.join("extra")).unwrap()[..100]).unwrap();
    fs::copy(new.join("extra"), new.join("broken")).unwrap();
    let archive = dir.join("new.tar.gz");
    command!["tar", "-C", new, "-czf", archive, "."].ok();
    for after in [&new, &archive] {
        let report = by_speed(&mut relayout!["compare", old, after], &["{}/bin/app", "1"]).json();
        assert_eq!((speedup(&report), &report["same_output"]), (2.0, &json!(true)), "{report}");
        assert_eq!(with_status(file(&report, "lib/libwork.so"), "changed"), ["work"]);
        assert_eq!((&file(&report, "extra")["status"], tally(&report, &["changed"])), (&json!("added"), vec![2]));
        assert!(report["warnings"].as_array().unwrap().iter().any(|own| own.as_str().unwrap().starts_with("broken: ")));
    }
    let text = relayout!["compare", old, new].ok();
    assert!(text.contains("2 functions differ") && text.contains("lib/libidle.so: 1 function differs"), "{text}");
    assert!(!text.contains("bin/app"), "{text}");
    let mistake = relayout!["compare", old, new, "--html", new.join("extra")].outcome();
    assert!(mistake.stderr.contains("would overwrite"), "{mistake}");
}

#[test]
fn installed_libraries_are_never_timed_in_silence() {
    let dir = Scratch::new();
    let installed = dir.join("installed/lib").display().to_string();
    let [_, old, new] =
        [("installed", 5), ("old", 10), ("new", 20)].map(|(name, speed)| application(&dir, name, speed, &installed));
    let trees = || relayout!["compare", old, new];
    let refused = by_speed(&mut trees(), &["{}/bin/app", "1"]).outcome();
    let advice = format!("loads {installed}/libwork.so in place of lib/libwork.so");
    assert!(refused.status.code() == Some(1) && refused.stderr.contains(&advice), "{refused}");
    assert!(refused.stderr.contains("env LD_LIBRARY_PATH={}/lib"), "{refused}");
    let advised = by_speed(&mut trees(), &["env", "LD_LIBRARY_PATH={}/lib", "{}/bin/app", "1"]).json();
    assert_eq!((speedup(&advised), &advised["warnings"]), (2.0, &json!([])));

    // The first folder may be the one that both programs look into.
    let own = || relayout!["compare", dir.join("installed"), old];
    let refused = by_speed(&mut own(), &["{}/bin/app", "1"]).outcome();
    assert!(refused.status.code() == Some(1) && refused.stderr.contains("installed in place of {}"), "{refused}");
    let advised = by_speed(&mut own(), &[dir.join("installed/bin/app").to_str().unwrap(), "1"]).json();
    assert_eq!((speedup(&advised), &advised["warnings"]), (2.0, &json!([])));

    // The programs differ now, but their libraries still do not run.
    fs::File::options().append(true).open(new.join("bin/app")).unwrap().write_all(b"more").unwrap();
    assert!(by_speed(&mut trees(), &["{}/bin/app", "1"]).json()["warnings"].to_string().contains(&advice));
    let single = by_speed(&mut relayout!["compare", old.join("bin/app"), new.join("bin/app")], &["{}", "1"]).json();
    let neighbour = format!("both builds load {installed}/libwork.so, not {}/lib/libwork.so", new.display());
    assert!(single["warnings"].to_string().contains(&neighbour), "{single}");
    let mut libraries = relayout!["compare", old.join("lib/libwork.so"), new.join("lib/libwork.so")];
    let refused = by_speed(&mut libraries, &[old.join("bin/app").to_str().unwrap(), "1", "{}"]).outcome();
    assert!(refused.status.code() == Some(1) && refused.stderr.contains("LD_PRELOAD={}"), "{refused}");
}

#[test]
fn an_overlay_is_held_against_the_installed_files_which_stay_as_they_are() {
    let dir = Scratch::new();
    let [installed, new] =
        [("installed", 10), ("new", 30)].map(|(name, speed)| application(&dir, name, speed, "$ORIGIN/../lib"));
    let (library, program) = (installed.join("lib/libwork.so"), installed.join("bin/app"));
    let folder = dir.folder(&format!("overlay{}/lib", installed.display()));
    fs::copy(new.join("lib/libwork.so"), folder.join("libwork.so")).unwrap();
    let tool = || relayout!["compare", "--overlay", dir.join("overlay")];
    let report = by_speed(&mut tool(), &[program.to_str().unwrap(), "1"]).json();
    assert_eq!((speedup(&report), &report["warnings"]), (2.0, &json!([])), "{report}");
    assert_eq!(with_status(file(&report, library.to_str().unwrap()), "changed"), ["work"]);
    assert_eq!(command![program, "1"].ok(), "speed 10\n");
    assert!(by_speed(&mut tool(), &["echo", "speed 1"]).json()["warnings"].to_string().contains("runs no binary"));
}

#[test]
fn the_page_of_a_tree_shows_the_command_the_shares_and_each_binary() {
    let dir = Scratch::new();
    let (before, after) = (application(&dir, "before", 10, "$ORIGIN/../lib"), dir.join("after"));
    let (profile, page) = (dir.join("profile"), dir.join("page.html"));
    relayout!["optimize", before, "-o", after, "--save-profile", profile, "--", "{}/bin/app", "100000"].ok();
    for (tree, flag) in [(&before, "-O1"), (&after, "-Os")] {
        compile(tree, "<b>tool", SOURCE, &[flag]);
    }
    // Only the first run, which is sampled, has to be long.
    let script = r#"if mkdir "$1" 2>/dev/null; then "$0" 300000000; else "$0" 1; fi # <img>"#;
    let command = ["sh", "-c", script, "{}/bin/app", &dir.join("once").display().to_string()].map(String::from);
    let mut tool = relayout!["compare", before, after, "-p", profile, "--html", page];
    let report = by_speed(&mut tool, &command.each_ref().map(|word| &**word)).json();
    let library = &report["files"][0];
    assert!(library["path"] == "lib/libwork.so" && library["share_of_run"].as_f64() > Some(0.5), "{report}");
    assert!(library["after"]["taken_branches"].as_u64() <= library["before"]["taken_branches"].as_u64());
    assert!(report["before"]["executed_instructions"].as_u64() > Some(100_000), "{report}");

    let mut browser = Browser::open(&page, &dir);
    assert!(browser.texts(".command code")[0].contains("<img>") && browser.texts("img").is_empty());
    assert!(browser.texts("#files tbody td:last-child")[0].ends_with('%'));
    let shown = |browser: &mut Browser| browser.texts("h2.binary:not([hidden]), #functions tbody td:first-child");
    assert_eq!(shown(&mut browser)[..2], ["lib/libwork.so", "work"]);
    browser
        .evaluate("[...document.querySelectorAll('#files button')].find(own => own.textContent == '<b>tool').click()");
    browser.wait_for("functions.textContent.includes('thrice')");
    assert_eq!(shown(&mut browser)[0], "<b>tool");
    assert_eq!(browser.texts("#functions th").len(), 5);
}

/// Headless Chromium, driven through its debugging pipe.
struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
}

impl Browser {
    fn open(page: &Path, dir: &Path) -> Browser {
        let mut command = command!["sh", "-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"];
        command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        command.args(["--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"]);
        command.arg(format!("--user-data-dir={}", dir.join("browser").display()));
        // SAFETY: no arguments. Chromium refuses to start as root with its sandbox.
        command.args((unsafe { libc::geteuid() } == 0).then_some("--no-sandbox"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Browser { process, replies, session: Value::Null };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let attached = browser.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }));
        browser.session = attached["sessionId"].clone();
        browser.call("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        browser.wait_for("document.querySelector('body[data-ready]')");
        browser
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": parameters });
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        write!(self.process.stdin.as_ref().unwrap(), "{request}\0").unwrap();
        loop {
            let mut reply = Vec::new();
            self.replies.read_until(0, &mut reply).unwrap();
            let reply = reply.strip_suffix(&[0]).expect("chromium answers (scripts/test installs it)");
            let mut reply: Value = serde_json::from_slice(reply).unwrap();
            if reply["id"] == 1 {
                return reply["result"].take();
            }
        }
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        let mut result = self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }));
        assert!(result["exceptionDetails"].is_null(), "{expression}: {result}");
        result["result"]["value"].take()
    }

    fn wait_for(&mut self, condition: &str) {
        let holds = (0..1200).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            self.evaluate(&format!("Boolean({condition})")) == true
        });
        assert!(holds, "never true: {condition}");
    }

    fn texts(&mut self, selector: &str) -> Vec<String> {
        let texts = self.evaluate(&format!("[...document.querySelectorAll('{selector}')].map(own => own.textContent)"));
        serde_json::from_value(texts).unwrap()
    }

    fn click(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector('{selector}').click()"));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends when its pipe closes, which waiting does first.
        let _ = self.process.wait();
    }
}

#[test]
fn the_page_sorts_searches_and_disassembles_and_names_stay_text() {
    const HOSTILE: &str = "</script><img src=x onerror=document.title='broken'>\"&amp;\x1b[31m";
    const NAMES: &str = "#functions tbody td:first-child";
    let dir = Scratch::new();
    let (plain, before) = (compile(&dir, "plain", SOURCE, &[]), dir.join("<b>before"));
    let mut rename = command!["objcopy", "--redefine-sym", "choose=_ZN6parser6chooseIiEEll", "--redefine-sym"];
    // objcopy ends the old name at the first equals sign.
    rename.arg(format!("twice={HOSTILE}")).arg(plain).arg(&before).ok();
    let (profile, after, page) = (train(&before, &[]), dir.join("after"), dir.join("page.html"));
    relayout!["optimize", before, "-o", after, "-p", profile, "--no-inline"].ok();
    let text = relayout!["compare", before, after, "-p", profile, "--html", page, "--budget", "0", "--", "{}"].ok();
    assert!(text.contains("<img src=x") && !text.contains('\x1b'), "{text}");

    let mut browser = Browser::open(&page, &dir);
    assert!(text.lines().next().unwrap().ends_with(&browser.texts("h1")[0]));
    assert!(browser.texts(".builds code")[0].ends_with("<b>before"));
    assert!(browser.texts("#interval circle").len() > 8);
    let has_heat = "[...document.querySelectorAll('.map')].map(map => [...map.querySelectorAll('canvas')].some(own =>
        own.getContext('2d').getImageData(0, 0, own.width, own.height).data.some((red, at, all) =>
            at % 4 == 0 && red > all[at + 1] + 60)))";
    assert_eq!(browser.evaluate(has_heat), json!([true, true]));

    let names = browser.texts(NAMES);
    assert!(names[0] == "work" && names.contains(&HOSTILE.into()), "{names:?}");
    browser.click("#functions th");
    assert!(browser.texts(NAMES).is_sorted());
    browser.click("#functions th");
    assert!(browser.texts(NAMES).iter().rev().is_sorted());
    browser.click("#filters button:last-child");
    assert!(browser.texts(NAMES).contains(&"idle".into()) && !browser.texts(NAMES).contains(&"work".into()));
    browser.click("#filters button");

    for (query, name) in [("PARSER choose<", "long parser::choose<int>(long)"), ("onerror", HOSTILE)] {
        browser.evaluate(&format!("search.value = '{query}'; search.dispatchEvent(new Event('input'))"));
        assert_eq!(browser.texts(NAMES), [name]);
        browser.click(NAMES);
        browser.wait_for("detail.open");
        assert_eq!(browser.texts("#name"), [name]);
        let listings = browser.texts(".listing");
        assert!(listings.iter().all(|listing| listing.contains("ret")) && listings[0] != listings[1], "{listings:?}");
        browser.click(".listing:last-child .block");
        assert!(!browser.texts(".listing:not(:last-child) .chosen").is_empty());
        browser.click("#detail button");
    }
    assert_eq!(browser.texts("img").len(), 0);
    assert_eq!(browser.evaluate("performance.getEntriesByType('resource').length"), 0);
}
