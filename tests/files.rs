//! Nothing of the user's is lost or exposed.

#[macro_use]
mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use common::*;
use walkdir::WalkDir;

const NOBODY: &str = "65534";

fn program(dir: &Path, flags: &str) -> PathBuf {
    Case::named("observers/busy").with_flags(flags).build(Toolchain::DEFAULT, dir)
}

/// A program whose debug information is in `prog.debug`.
fn with_debug_file(dir: &Path) -> PathBuf {
    let program = program(dir, "-g");
    let split =
        "objcopy --only-keep-debug prog prog.debug && strip prog && objcopy --add-gnu-debuglink=prog.debug prog";
    command!["sh", "-c", split].current_dir(dir).ok();
    program
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    entries.map(|entry| entry.unwrap().path().strip_prefix(folder).unwrap().display().to_string()).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

#[test]
fn what_the_command_makes_beside_the_binary_ends_up_beside_the_original() {
    for ending in ["", "; exit 3", "; kill -INT $JOB; sleep 9"] {
        let (dir, temporary) = (Scratch::new(), Scratch::new());
        let program = program(&dir.folder("bin"), "");
        fs::write(dir.folder("bin/inbox").join("order"), "the only copy").unwrap();
        fs::write(dir.join("settings"), "old").unwrap();
        let script = format!(
            "{{}} && cd $(dirname {{}}) && mkdir -p done && mv inbox/order done; echo new >../next && mv ../next ../settings{ending}"
        );
        // Tests that a shell has started with `&` inherit an ignored SIGINT.
        let launch = r#"JOB=$$ exec env --default-signal=INT "$@""#;
        let mut job = command!["sh", "-c", launch, "sh", relayout_path(), "optimize", program];
        job.args(["-o", "/dev/null", "--", "sh", "-c", &script]);
        let outcome = job.env("TMPDIR", &*temporary).outcome();
        assert_eq!(outcome.status.success(), ending.is_empty(), "{outcome}");
        assert_eq!(outcome.stderr.contains("settings.1"), ending.is_empty(), "{outcome}");
        assert_eq!(
            names_in(&dir),
            ["bin", "bin/done", "bin/done/order", "bin/inbox", "bin/prog", "settings", "settings.1"]
        );
        let read = |name| fs::read_to_string(dir.join(name)).unwrap();
        assert_eq!(["bin/done/order", "settings", "settings.1"].map(read), ["the only copy", "old", "new\n"]);
        assert_eq!(names_in(&temporary), [""; 0]);
    }
}

#[test]
fn optimizing_in_place_keeps_the_old_debug_files() {
    let dir = Scratch::new();
    let (separate, packaged) =
        (with_debug_file(&dir.folder("separate")), program(&dir.folder("packaged"), "-gdwarf-4 -gsplit-dwarf"));
    command!["llvm-dwp-22", "-e", packaged, "-o", with_suffix(&packaged, ".dwp")].ok();
    for (program, kind) in [(separate, "debug"), (packaged, "dwp")] {
        let file = with_suffix(&program, &format!(".{kind}"));
        fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
        fs::write(with_suffix(&program, &format!(".original.{kind}")), "an earlier one").unwrap();
        let old = fs::read(&file).unwrap();
        let summary = relayout!["optimize", program, "-o", program, "--assume-hot", "--json"].json();
        let kept = with_suffix(&program, &format!(".original-2.{kind}"));
        assert!(summary["warnings"].to_string().contains(kept.to_str().unwrap()), "{summary}");
        assert!(fs::read(&kept).unwrap() == old && fs::read(&file).unwrap() != old);
        assert_eq!([mode(&file), mode(&kept)], [0o600; 2]);
    }
}

#[test]
fn a_debug_file_that_is_not_found_is_mentioned() {
    let dir = Scratch::new();
    let program = with_debug_file(&dir);
    fs::remove_file(dir.join("prog.debug")).unwrap();
    let summary = relayout!["optimize", program, "-o", dir.join("new"), "--assume-hot", "--json"].json();
    assert!(summary["warnings"].to_string().contains("prog.debug"), "{summary}");
}

#[test]
fn a_replaced_file_keeps_its_owner_and_its_access_list() {
    let dir = Scratch::new();
    let program = program(&dir, "");
    command!["setfacl", "--set", "u::rwx,u:12345:rx,g::-,o::-", program].ok();
    as_root(command!["chown", format!("{NOBODY}:{NOBODY}"), program]).ok();
    let rights = || command!["getfacl", "-n", program].ok();
    let before = rights();
    as_root(relayout!["optimize", program, "-o", program, "--assume-hot"]).ok();
    assert!(before.contains("owner: 65534") && before.contains("group::---"), "{before}");
    assert_eq!(rights(), before);
    assert!(as_root(command!["readelf", "-S", program]).ok().contains(NEW_CODE));
}

#[test]
fn no_input_is_written_over() {
    let dir = Scratch::new();
    let program = with_debug_file(&dir);
    let profile = train(&program, &[]);
    fs::copy(&program, dir.join("old")).unwrap();
    fs::hard_link(&profile, dir.folder("profiles").join("first")).unwrap();
    std::os::unix::fs::symlink(&profile, dir.join("link")).unwrap();
    let contents = || names_in(&dir).into_iter().map(|name| (fs::read(dir.join(&name)).ok(), name)).collect::<Vec<_>>();
    let before = contents();
    for line in [
        "optimize prog -p prog.profile -o prog.profile",
        "optimize prog -p prog.profile -o link",
        "optimize prog -p profiles -o profiles/first",
        "optimize prog -p prog.profile --profiled old -o old",
        "optimize prog -p prog.profile -o new --save-profile prog.profile",
        "optimize prog -p prog.profile -o prog.debug",
        "merge prog.profile --binary prog -o prog",
        "merge prog.profile --binary prog --profiled old -o old",
        "merge prog.profile --binary prog --format fdata -o prog.profile",
    ] {
        let outcome = relayout![].args(line.split(' ')).current_dir(&*dir).outcome();
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains("cannot write"), "{line}: {outcome}");
        assert!(contents() == before, "{line} changed a file");
    }
}

#[test]
fn a_binary_that_is_instrumented_in_place_is_kept() {
    let dir = Scratch::new();
    let (program, profile) = (program(&dir, ""), dir.join("profile"));
    let original = fs::read(&program).unwrap();
    let summary = relayout!["instrument", program, "-o", program, "--profile", profile, "--json"].json();
    let kept = with_suffix(&program, ".original");
    assert!(summary["warnings"].to_string().contains(kept.to_str().unwrap()), "{summary}");
    assert!(fs::read(&kept).unwrap() == original);
    command![program].ok();
    assert_eq!(entries(&kept, &profile, "spin"), 100);
}

#[test]
fn a_profile_that_is_merged_into_goes_on_counting() {
    let dir = Scratch::new();
    let program = program(&dir, "");
    let (profile, other) = (train(&program, &[]), dir.join("other"));
    relayout!["merge", profile, "-o", other].ok();
    relayout!["merge", profile, "-o", profile].ok();
    assert_eq!(entries(&program, &profile, "spin"), 100);
    relayout!["merge", other, "--weighted", format!("3,{}", profile.display()), "-o", profile].ok();
    assert_eq!(entries(&program, &profile, "spin"), 400);
    command![with_suffix(&program, ".counting")].ok();
    assert_eq!(entries(&program, &profile, "spin"), 500);
    // Another binary adds its records behind the sum.
    relayout!["instrument", program, "-o", dir.join("atomic"), "--profile", profile, "--skip", "^leak$"].ok();
    command![dir.join("atomic")].ok();
    assert_eq!(entries(&program, &profile, "spin"), 600);
}

#[test]
fn each_user_counts_into_a_file_that_only_that_user_can_write() {
    let dir = Scratch::new();
    fs::set_permissions(&*dir, Permissions::from_mode(0o755)).unwrap();
    let program = program(&dir, "");
    let profile = train(&program, &[]);
    let as_user = |user| as_root(command!["setpriv", "--reuid", user, "--regid", user, "--clear-groups"]);
    for user in [NOBODY, "12345", NOBODY] {
        as_user(user).arg(with_suffix(&program, ".counting")).ok();
    }
    assert_eq!(entries(&program, &profile, "spin"), 400);
    // The profile starts with a record that names the folder.
    let record = String::from_utf8_lossy(&fs::read(&profile).unwrap()).into_owned();
    let folder = regex::Regex::new("/var/tmp/relayout-[0-9a-f]{32}").unwrap().find(&record).unwrap().as_str();
    let listed = as_root(command!["find", folder, "-type", "f", "-printf", "%U %m\n"]).ok();
    let mut found: Vec<_> = listed.lines().collect();
    found.sort_unstable();
    as_root(command!["rm", "-r", folder]).ok();
    assert_eq!(found, ["12345 644", "65534 644"]);
}

#[test]
fn training_makes_no_file_that_every_user_can_write() {
    let (dir, temporary) = (Scratch::new(), Scratch::new());
    let program = program(&dir, "");
    fs::set_permissions(&program, Permissions::from_mode(0o777)).unwrap();
    let script = r#"{} && test -z "$(find "$TMPDIR" -type f -perm -o+w)""#;
    relayout!["optimize", program, "-o", dir.join("new"), "--", "sh", "-c", script].env("TMPDIR", &*temporary).ok();
}

#[test]
fn running_out_of_memory_is_an_error_that_leaves_nothing_behind() {
    let dir = Scratch::new();
    let (output, mut exhausted) = (dir.join("new"), 0);
    for megabytes in (20..).step_by(12).take(40) {
        let mut job = command!["prlimit", format!("--data={}", megabytes << 20), relayout_path(), "--threads", "2"];
        let outcome = job.args(["optimize", "/usr/bin/python3.11", "--assume-hot", "-o"]).arg(&output).outcome();
        if outcome.status.success() {
            break;
        }
        assert!(outcome.status.code() == Some(1) && outcome.stderr.starts_with("relayout: error: "), "{outcome}");
        assert_eq!(names_in(&dir), [""; 0]);
        exhausted += u32::from(outcome.stderr.contains("out of memory"));
    }
    assert!(exhausted > 0 && output.exists(), "{exhausted} runs were out of memory");
}

#[test]
fn the_next_job_clears_up_after_a_killed_one_and_removes_nothing_else() {
    let dir = Scratch::new();
    program(&dir.folder("bin"), "");
    let script = r#"export TMPDIR=$PWD/tmp; mkdir -p tmp/relayout-master/kept
        job() { input=$1; shift; sh -c 'JOB=$$ exec "$@"' sh "$RELAYOUT" optimize $input -o new-${input#*/} -- sh -ec "$@"; }
        job bin/prog 'echo precious >"$0.log"; kill -9 $JOB' {} || :
        job bin/prog 'kill -9 $JOB' {} || :
        job bin 'mkdir -p "$0/cache/locked"; chmod 500 "$0/cache"; kill -9 $JOB' {} || :
        ls -d .relayout-*/ >/dev/null
        # The inner jobs leave the folders of the outer one alone.
        job bin '"$RELAYOUT" compare -q bin bin >/dev/null; "$0/prog"' {} >/dev/null
        ls tmp | wc -l; ls tmp/relayout-master; find . -type d -name '.relayout-*'; find tmp -name prog.log | xargs cat"#;
    let outcome = command!["sh", "-ec", script].current_dir(&*dir).env("RELAYOUT", relayout_path()).outcome();
    assert_eq!(outcome.stdout, "2\nkept\nprecious\n", "{outcome}");
    assert!(outcome.stderr.contains("the command of a killed job made"), "{outcome}");
}

#[test]
fn what_the_command_leaves_mounted_in_a_tree_is_not_removed_with_it() {
    let dir = Scratch::new();
    program(&dir.folder("tree"), "");
    fs::write(dir.folder("home").join("letter"), "the only copy").unwrap();
    let mut job = command!["unshare", "--map-root-user", "--mount", relayout_path(), "optimize", "tree", "-o", "new"];
    job.args(["--", "sh", "-c", "mkdir {}/home && mount --bind home {}/home && exit 3"]);
    let outcome = job.current_dir(&*dir).env("TMPDIR", dir.folder("tmp")).outcome();
    assert!(outcome.stderr.contains("the command `sh"), "{outcome}");
    assert_eq!(names_in(&dir.join("home")), ["letter"]);
}
