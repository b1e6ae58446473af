//! The command line's manners: options, streams, exit statuses and output files.

#[macro_use]
mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use common::*;

const COMMANDS: [&str; 13] = [
    "optimize",
    "instrument",
    "record",
    "merge",
    "inspect",
    "verify",
    "compare",
    "link",
    "cargo",
    "locate",
    "shims",
    "completions",
    "man",
];

/// A folder, a program in it, and a profile of that.
fn trained() -> (Scratch, PathBuf, PathBuf) {
    let dir = Scratch::new();
    let program = Case::named("pipelines/app").build(Toolchain::DEFAULT, &dir);
    let profile = train(&program, &[]);
    (dir, program, profile)
}

#[test]
fn every_command_has_examples_completions_and_a_part_of_the_manual() {
    let dir = Scratch::new();
    fs::write(dir.join("relayout.1"), relayout!["man"].ok()).unwrap();
    let page = command!["man", "--warnings", "-l", dir.join("relayout.1")].outcome();
    assert_eq!(page.stderr, "");
    fs::write(dir.join("bash"), relayout!["completions", "bash"].ok()).unwrap();
    let complete =
        r#". "$0"; COMP_WORDS=(relayout ""); COMP_CWORD=1; _relayout relayout "" relayout; echo "${COMPREPLY[@]}""#;
    let offered = command!["bash", "-c", complete, dir.join("bash")].ok();
    for name in COMMANDS {
        assert!(relayout![name, "--help"].ok().contains("Examples:"), "{name}");
        assert!(page.stdout.contains(&format!("relayout {name} ")), "{name}");
        assert!(offered.split_whitespace().any(|word| word == name), "{name} is not in {offered}");
    }
}

#[test]
fn wrong_usage_has_status_2() {
    for line in [
        "",
        "optimise",
        "optimize in -o out",
        "optimize in -p profile",
        "optimize in -o out -p profile --skip (",
        "optimize in -o out -p profile --tune",
        "instrument in -o out",
        "merge -o out",
        "merge --weighted 0,in -o out",
        "link -- cc",
        "inspect in --threads 0",
    ] {
        let outcome = relayout![].args(line.split_whitespace()).outcome();
        assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (Some(2), ""), "{line}: {outcome}");
    }
}

#[test]
fn the_summary_goes_to_standard_output_unless_quiet() {
    let (dir, program, profile) = trained();
    let optimize = || relayout!["optimize", program, "-o", dir.join("out"), "-p", profile];
    let outcome = optimize().args(["--skip", "interpret"]).outcome();
    for words in ["functions moved", "executed code moved", "taken branches", "interpret: skipped on request"] {
        assert!(outcome.stdout.contains(words) && outcome.stderr.is_empty(), "{outcome}");
    }
    let quiet = optimize().arg("--quiet").outcome();
    assert!(quiet.status.success() && quiet.stdout.is_empty() && quiet.stderr.is_empty(), "{quiet}");
    assert!(relayout!["verify", program, dir.join("out"), "--json"].json()["functions"].as_u64() >= Some(3));
    assert_eq!(relayout!["verify", dir.join("libwork.so"), dir.join("out")].outcome().status.code(), Some(1));
}

#[test]
fn a_terminal_gets_progress_in_colour_unless_asked_otherwise() {
    let (dir, program, _) = trained();
    let on_terminal = |prefix: &str, option: &str| {
        let line = format!(r#"{prefix} "$TOOL" optimize "$PROGRAM" -o out {option} -- sh -c '{{}}; sleep 0.3'"#);
        let mut script = command!["script", "-qec", line, "/dev/null"];
        script.env("TOOL", relayout_path()).env("PROGRAM", &program).env("TERM", "xterm").env_remove("NO_COLOR");
        script.current_dir(&*dir).ok()
    };
    let (plain, coloured) = (on_terminal("NO_COLOR=1", ""), on_terminal("", ""));
    assert!(coloured.contains("training") && coloured.contains("\x1b[32m"), "{coloured:?}");
    assert!(plain.contains("training") && !plain.contains("\x1b[32m"), "{plain:?}");
    assert_eq!(on_terminal("", "--quiet"), "");
}

#[test]
fn the_output_is_the_same_for_any_number_of_threads() {
    let (dir, program, profile) = trained();
    let with = |threads| {
        relayout!["--threads", threads, "optimize", program, "-o", dir.join("out"), "-p", profile].ok();
        fs::read(dir.join("out")).unwrap()
    };
    assert!(with("1") == with("7"));
}

#[test]
fn the_output_keeps_the_mode_and_may_be_the_input_behind_a_link() {
    let (dir, program, profile) = trained();
    let (expected, link, twin) = (command![program].ok(), dir.join("link"), dir.join("twin"));
    symlink("prog", &link).unwrap();
    fs::hard_link(&program, &twin).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o2710)).unwrap();
    optimize(&link, &profile, &link);
    assert!(link.is_symlink() && Image::read(&twin).section(NEW_CODE).is_none());
    assert_eq!(program.metadata().unwrap().mode() & 0o7777, 0o2710);
    assert_eq!(command![program].ok(), expected);
    assert_new_code_runs(&program, |binary| command![binary]);
}

#[test]
fn skip_matches_any_name_of_a_function() {
    let dir = Scratch::new();
    let source = r#"namespace app { int parse(int n) { return n * 3; } }
        extern "C" { int first(int n) { return n + 1; } int second(int) __attribute__((alias("first"))); }
        int main() {}"#;
    let (program, stripped) = (dir.join("prog"), dir.join("stripped"));
    fs::write(dir.join("main.cpp"), source).unwrap();
    Toolchain::DEFAULT.command(true).arg(dir.join("main.cpp")).arg("-o").arg(&program).ok();
    command!["strip", program, "-o", stripped].ok();
    let skipped = |binary: &PathBuf, patterns: &[&str]| {
        let options = patterns.iter().flat_map(|pattern| ["--skip", pattern]);
        let inspection = relayout!["inspect", binary, "--json"].args(options).json();
        let functions = inspection["functions"].as_array().unwrap().iter();
        functions
            .filter(|f| f["pinned"] == "skipped on request")
            .flat_map(|f| f["address"].as_u64())
            .collect::<Vec<_>>()
    };
    let [parse, first] = ["_ZN3app5parseEi", "first"].map(|name| Image::read(&program).symbols(name)[0].start);
    assert_eq!(skipped(&program, &["3app"]), [parse]);
    assert_eq!(skipped(&program, &["^app::parse", "^first$"]), [parse, first]);
    assert_eq!(skipped(&program, &["^second$"]), [first]);
    assert_eq!(skipped(&stripped, &[&format!("^{first:#x}$"), "x"]), [first]);
}

#[test]
fn merge_weighs_its_inputs_and_may_replace_one() {
    let (dir, program, profile) = trained();
    let sum = dir.join("sum");
    relayout!["merge", profile, "-o", sum].ok();
    relayout!["merge", sum, "--weighted", format!("3,{}", profile.display()), "-o", sum].ok();
    assert_eq!(entries(&program, &sum, "interpret"), 40_000);
    let fdata = relayout!["merge", sum, "--binary", program, "--format", "fdata", "-o", "/dev/stdout"].ok();
    assert!(fdata.lines().any(|line| line.ends_with("interpret 0 0 40000")), "{fdata}");
    let text = relayout!["inspect", program, "-p", sum].ok();
    assert!(text.contains("interpret: 40,000 entries") && text.contains("100.0%"), "{text}");
}

#[test]
fn the_library_does_a_whole_job() {
    let (dir, program, _) = trained();
    let mut job = relayout::Optimize::new(&program, dir.join("out"));
    // Through a copy, since a fork in another test's thread may hold the file that this one has just written.
    let script = r#"cp "$0" "$1" && "$1""#;
    job.command =
        Some(relayout::CommandTemplate::new(["sh", "-c", script, "{}", dir.join("copy").to_str().unwrap()]).unwrap());
    let summary = job.run(&relayout::Monitor::default()).unwrap();
    assert!(summary.checked && summary.functions_moved >= 3, "{summary:?}");
    assert_new_code_runs(&dir.join("copy"), |binary| command![binary]);
    assert!(fs::read(dir.join("copy")).unwrap() == fs::read(job.output).unwrap());
}
