//! `optimize` with a command: training, the check by running, and the search for functions that must not move.

#[macro_use]
mod common;

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use common::*;
use serde_json::Value;

struct Job {
    dir: Scratch,
    original: PathBuf,
    output: PathBuf,
}

impl Job {
    fn new(case: &str) -> Job {
        let dir = Scratch::new();
        let original = Case::named(case).build(Toolchain::DEFAULT, &dir.join("bin"));
        Job { output: with_suffix(&original, ".fast"), original, dir }
    }

    fn optimize(&self, options: &[&str], words: &[&str]) -> Command {
        let mut command = relayout!["optimize", self.original, "-o", self.output, "--json"];
        command.args(options).arg("--").args(words).current_dir(&*self.dir).env("TMPDIR", self.dir.folder("tmp"));
        command
    }

    /// Trains with a shell script, in which `$0` is the binary.
    fn script(&self, options: &[&str], script: &str) -> Command {
        self.optimize(options, &["sh", "-c", script, "{}"])
    }

    fn assert_fails(&self, mut command: Command, words: &[&str]) {
        let outcome = command.outcome();
        assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (Some(1), ""), "{outcome}");
        assert!(words.iter().all(|word| outcome.stderr.contains(word)), "not all of {words:?} in: {outcome}");
        assert!(!self.output.exists());
        self.assert_tidy();
    }

    fn assert_tidy(&self) {
        assert_eq!(fs::read_dir(self.dir.join("tmp")).unwrap().count(), 0, "temporary files are left");
    }

    fn assert_works(&self, arguments: &[&str]) {
        assert_eq!(command![self.output].args(arguments).ok(), command![self.original].args(arguments).ok());
        assert_new_code_runs(&self.output, |binary| command![binary]);
        self.assert_tidy();
    }
}

fn culprits(summary: &Value) -> Vec<&str> {
    let mut names: Vec<_> = summary["culprits"].as_array().unwrap().iter().flat_map(|c| c["name"].as_str()).collect();
    names.sort_unstable();
    names
}

#[test]
fn one_command_trains_optimizes_and_checks() {
    let job = Job::new("pipelines/app");
    let summary = job.optimize(&["--save-profile", "saved"], &["{}", "2"]).json();
    assert_eq!((&summary["checked"], &summary["command_runs"]), (&true.into(), &3.into()), "{summary}");
    assert!(summary["executed_share_moved"].as_f64().unwrap() > 0.98, "{summary}");
    assert_eq!(entries(&job.original, &job.dir.join("saved"), "interpret"), 30_000);
    job.assert_works(&[]);
    assert_old_code_is_idle(&job.original, &job.output, &["interpret"], |binary| command![binary]);
}

#[test]
fn the_copy_has_the_originals_name_and_neighbours() {
    let mut job = Job::new("pipelines/app");
    fs::rename(job.dir.join("bin/libwork.so"), job.dir.folder("lib").join("libwork.so")).unwrap();
    command!["patchelf", "--set-rpath", "$ORIGIN/../lib", job.original].ok();
    fs::write(job.dir.folder("share").join("data"), "found").unwrap();
    symlink("prog", job.dir.join("bin/alias")).unwrap();
    job.original = job.dir.folder("links").join("tool");
    symlink("../bin/prog", &job.original).unwrap();
    let script = r#"test "${0##*/}" = tool && grep found "${0%/*}/../share/data" && "${0%/*}/alias""#;
    job.script(&[], script).ok();
    job.assert_works(&[]);
    assert!(job.dir.join("share/data").exists(), "cleaning up followed a link");
}

#[test]
fn a_library_is_trained_through_a_word_that_holds_it() {
    let mut job = Job::new("pipelines/app");
    let program = std::mem::replace(&mut job.original, job.dir.join("bin/libwork.so"));
    let expected = command![program].ok();
    job.output = job.original.clone();
    job.optimize(&[], &["env", "LD_PRELOAD={}", "bin/prog"]).ok();
    assert_eq!(command![program].ok(), expected);
    assert_new_code_runs(&job.output, |_| command![program]);
}

#[test]
fn training_works_under_an_emulator() {
    let job = Job::new("pipelines/app");
    job.optimize(&[], &["qemu-x86_64", "{}"]).ok();
    job.assert_works(&[]);
}

#[test]
fn the_command_may_copy_the_binary_clear_its_environment_and_change_user() {
    let job = Job::new("pipelines/sensitive");
    fs::set_permissions(&*job.dir, fs::Permissions::from_mode(0o755)).unwrap();
    // Only root can change user; for others, the modes show that it would work.
    let script = r#"umask 022; cp "$0" copy
        test "$(stat -c %a tmp/relayout-*)" = 711 || exit
        [ "$(id -u)" = 0 ] && as="setpriv --reuid=65534 --regid=65534 --clear-groups"
        env -i $as ./copy && env -i $as "$0""#;
    job.script(&["--save-profile", "saved"], script).ok();
    assert_eq!(entries(&job.original, &job.dir.join("saved"), "innocent5"), 2000);
    job.assert_works(&[]);
}

#[test]
fn every_run_gets_the_same_input() {
    let job = Job::new("pipelines/app");
    fs::write(job.dir.join("input"), "1\n").unwrap();
    job.script(&[], r#"read count && "$0" "$count""#).stdin(File::open(job.dir.join("input")).unwrap()).ok();
    job.assert_works(&[]);
}

#[test]
fn a_command_that_cannot_train_is_an_error() {
    let job = Job::new("pipelines/app");
    job.assert_fails(job.script(&[], r#""$0"; echo no such $((1 + 1)) >&2; exit 7"#), &["status: 7", "no such 2"]);
    job.assert_fails(job.optimize(&[], &["echo", "{}"]), &["never ran"]);
    job.assert_fails(job.optimize(&[], &["bin/prog"]), &["never run", "{}"]);
    job.assert_fails(job.optimize(&[], &["./missing", "{}"]), &["cannot run", "./missing"]);
    job.assert_fails(job.script(&[], r#"cmp "$0" bin/prog && "$0""#), &["any rewrite"]);
}

#[test]
fn a_command_that_passes_only_once_can_go_unchecked() {
    let job = Job::new("pipelines/app");
    job.assert_fails(job.script(&[], r#"mkdir first && "$0""#), &["run again", "--no-check"]);
    let summary = job.script(&["--no-check"], r#"mkdir second && "$0""#).json();
    assert_eq!((&summary["checked"], &summary["command_runs"]), (&false.into(), &1.into()));
    job.assert_works(&[]);
}

#[test]
fn a_binary_with_nothing_to_move_says_why() {
    let job = Job::new("pipelines/app");
    let outcome = job.optimize(&["--skip", "."], &["{}"]).outcome();
    assert!(outcome.status.success() && outcome.stderr.contains("skipped on request"), "{outcome}");
    assert_eq!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["functions_moved"], 0);
    assert_eq!(command![job.output].ok(), command![job.original].ok());
}

#[test]
fn functions_that_break_the_command_are_found_and_left_alone() {
    let trials: [(&[&str], &[&str]); 7] = [
        (&["exit", "one"], &["touchy"]),
        (&["crash", "two"], &["fussy", "touchy"]),
        (&["print", "two"], &["fussy", "touchy"]),
        (&["print", "pair"], &["right_half"]),
        (&["hang", "one"], &["touchy"]),
        (&["babble", "one"], &["touchy"]),
        (&["exit", "none"], &[]),
    ];
    for_each_in_parallel(
        &trials,
        |trial| trial.0.join(" "),
        |&(arguments, expected)| {
            let job = Job::new("pipelines/sensitive");
            let summary = job.optimize(&[], &["{}"]).args(arguments).json();
            assert_eq!(culprits(&summary), expected);
            job.assert_works(arguments);
        },
    );
}

#[test]
fn a_command_checks_what_a_profile_made_and_names_the_option_that_does_the_same() {
    let job = Job::new("pipelines/sensitive");
    let profile = train(&job.original, &[]);
    let outcome = job.optimize(&["-p", profile.to_str().unwrap()], &["{}", "crash"]).outcome();
    assert!(outcome.stderr.contains("SIGSEGV") && outcome.stderr.contains("--skip '^touchy$'"), "{outcome}");
    job.assert_works(&["crash"]);
    let by_hand = job.dir.join("by-hand");
    relayout!["optimize", job.original, "-o", by_hand, "-p", profile, "--skip", "^touchy$"].ok();
    assert!(fs::read(by_hand).unwrap() == fs::read(&job.output).unwrap());
}

#[test]
fn addresses_stay_if_the_command_depends_on_them() {
    let job = Job::new("pipelines/sensitive");
    let summary = job.optimize(&[], &["{}", "exit", "address"]).json();
    assert_eq!((&summary["precautions"], culprits(&summary)), (&vec!["--keep-addresses"].into(), vec![]));
    job.assert_works(&["exit", "address"]);
}

#[test]
fn output_that_varies_by_itself_blames_nobody() {
    let scripts = [
        r#""$0"; date +%N"#,
        r#""$0"; sha256sum "$0""#,
        r#""$0"; echo "$0""#,
        // Steady with the original, like a coarse clock that only a faster build gets ahead of.
        r#""$0"; echo "took $(nm "$0" | grep -c innocent) s""#,
        // Changes once, like the date at midnight.
        r#""$0"; echo >> runs; [ "$(wc -l < runs)" -lt 3 ] || echo tomorrow"#,
        // Fails once.
        r#""$0"; echo >> runs; [ "$(wc -l < runs)" != 3 ]"#,
    ];
    for_each_in_parallel(&scripts, ToString::to_string, |script| {
        let job = Job::new("pipelines/sensitive");
        let summary = job.script(&[], script).json();
        assert!(culprits(&summary).is_empty() && summary["precautions"] == Value::Array(vec![]), "{summary}");
        job.assert_works(&[]);
    });
}

#[test]
fn a_wrong_result_is_noticed_beside_a_timing() {
    let job = Job::new("pipelines/sensitive");
    assert_eq!(culprits(&job.script(&[], r#""$0" print; echo "took $(date +%N) ns""#).json()), ["touchy"]);
}

#[test]
fn tuning_tries_variants_and_ends_with_a_checked_result() {
    let job = Job::new("pipelines/app");
    let summary = job.optimize(&["--tune", "4"], &["{}"]).json();
    let tuning = &summary["tuning"];
    assert!(tuning["variants_tried"].as_u64() > Some(0), "{summary}");
    assert_eq!(tuning["winner"].is_string(), tuning["speedup"].as_f64() > Some(1.0), "{summary}");
    job.assert_works(&[]);
}
