//! Trees that are folders.

use std::fs;

use crate::common::*;
use crate::site::*;

#[test]
fn what_runs_is_optimized_and_all_else_stays_as_it_is() {
    let it = Site::new();
    it.sh("cd app; ln libexec/helper libexec/twin; ln share/data share/twin; ln -s nowhere share/dangling
        mkfifo share/pipe; chmod 2750 libexec/helper; chmod 444 lib/libcore.so.1.0; chmod 500 share/empty
        find . -exec touch -h -d 2001-02-03 {} +; cp -a . ../kept");
    let littering = r#"echo more >>"$0/share/data"; touch "$0/share/cache"; "$0/bin/app" 100000"#;
    let summary = it.relayout("optimize app -o new --json -- sh -c").args([littering, "{}"]).json();
    assert_eq!(with_status(&summary, "optimized", ""), BUSY);
    assert_eq!(with_status(&summary, "unused", ""), ["plugins/idle.so", "plugins/lazy.so"]);
    assert_eq!((&summary["checked"], &summary["command_runs"]), (&true.into(), &3.into()));
    let core = files(&summary)["lib/libcore.so.1.0"];
    assert!(core["functions_moved"].as_u64() > Some(0) && core["profile_share_matched"] == 1.0, "{core}");

    assert_eq!([it.listing("app"), it.listing("new")], [it.listing("kept"), it.listing("kept")]);
    assert_eq!(it.differing("app", "kept"), [""; 0]);
    assert_eq!(it.differing("app", "new"), [BUSY[0], BUSY[1], BUSY[2], "libexec/twin", BUSY[3]]);
    it.assert_works("new");
    it.assert_tidy();
}

#[test]
fn one_profile_serves_the_tree_however_it_was_made() {
    let it = Site::new();
    it.relayout("optimize app -o trained --save-profile saved").args(TRAINING).ok();
    let counting = it.relayout("instrument app -o counting --profile counted --json").json();
    assert_eq!(files(&counting).len(), 6);
    it.sh("counting/bin/app 100000");
    for profile in ["saved", "counted"] {
        let summary =
            it.relayout(&format!("optimize app -o new -p {profile} --require-match 1 --json --threads 1")).json();
        assert_eq!(with_status(&summary, "optimized", ""), BUSY);
        assert_eq!(with_status(&summary, "unused", "").len(), 2);
        assert!(BUSY.iter().all(|file| files(&summary)[file]["profile_share_matched"] == 1.0), "{summary}");
        assert!(files(&summary)[BUSY[1]]["share_of_run"].as_f64() > Some(0.5), "{summary}");
        assert_eq!(it.differing("new", "trained"), [""; 0]);
    }
    it.assert_works("new");

    it.sh("rm app/lib/libcore.so.1.0");
    it.assert_fails(&mut it.relayout("optimize app -o gated -p saved --require-match 0.9"), "90% is required");
    let mut gated = it.relayout("optimize app/libexec/helper -o gated -p counted");
    gated.env("RELAYOUT_REQUIRE_MATCH", "1").ok();
}

#[test]
fn a_profile_of_the_last_version_serves_the_next() {
    let (old, it) = (Site::built_with(&["-O1"]), Site::new());
    old.relayout("optimize app -o new --save-profile saved").args(TRAINING).ok();
    let summary = it.relayout("optimize app -o new --json -p").arg(old.dir.join("saved")).json();
    assert_eq!(with_status(&summary, "optimized", ""), BUSY);
    it.assert_works("new");
}

#[test]
fn a_refused_file_does_not_stop_the_rest() {
    let it = Site::new();
    it.sh("cd app; echo signature >>plugins/busy.so; cksum <libexec/helper >share/sum");
    let script = r#"cksum <"$0/libexec/helper" | cmp - "$0/share/sum" && "$0/bin/app" 100000"#;
    let summary = it.relayout("optimize app -o new --json -- sh -c").args([script, "{}"]).json();
    assert_eq!(with_status(&summary, "refused", ""), BUSY[2..]);
    assert!(files(&summary)[BUSY[2]]["reason"].as_str().unwrap().contains("after any rewrite"), "{summary}");
    assert!(files(&summary)[BUSY[3]]["reason"].as_str().unwrap().starts_with("10 unexplained bytes"), "{summary}");
    assert_eq!(it.differing("app", "new"), BUSY[..2]);
    assert_eq!(it.sh("new/bin/app 777"), it.sh("app/bin/app 777"));
}

#[test]
fn the_search_for_a_culprit_goes_across_files() {
    let it = Site::new();
    let summary = it.relayout("optimize app -o new --json").args(TRAINING).arg("touchy").json();
    assert_eq!(files(&summary)[BUSY[1]]["culprits"][0]["name"], "touchy");
    assert_eq!(summary["culprits"].as_array().unwrap().len(), 1);
    assert_eq!(it.sh("new/bin/app 777 touchy"), it.sh("app/bin/app 777 touchy"));
    it.assert_works("new");
}

#[test]
fn output_that_varies_by_itself_costs_one_more_run() {
    let it = Site::new();
    let script = r#""$0/bin/app" 100000; echo >>runs; wc -l <runs"#;
    let summary = it.relayout("optimize app -o new --json -- sh -c").args([script, "{}"]).json();
    assert!(summary["command_runs"] == 4 && summary["warnings"].to_string().contains("output varies"), "{summary}");
    it.assert_works("new");
}

#[test]
fn files_that_never_load_are_neither_copied_nor_instrumented() {
    let it = Site::new();
    let idle = fs::read(it.tree.join("plugins/idle.so")).unwrap();
    (0..500).for_each(|number| fs::write(it.tree.join(format!("plugins/{number}.so")), &idle).unwrap());
    let script = r#"find "$TMPDIR" -type f -links 1 | wc -l >>counts; "$0/bin/app" 100000"#;
    let summary = it.relayout("optimize app -o new --json -- sh -c").args([script, "{}"]).json();
    assert_eq!((with_status(&summary, "optimized", ""), files(&summary).len()), (BUSY.into(), 506));
    let counts = it.sh("cat counts");
    assert!(counts.lines().all(|count| count.parse::<u32>().unwrap() < 25), "{counts}");
}

#[test]
fn links_and_copies_lead_to_the_files_under_test() {
    let it = Site::new();
    it.sh(r#"mv app/share/data outside; ln -s ../../outside app/share/data; ln -s "$PWD/app/bin/app" app/real
        ln -s /bin/app app/packaged"#);
    for script in ["$0/real 100000", "$0/packaged 100000", "rm -rf copy; cp -a $0 copy; copy/bin/app 100000"] {
        let summary = it.relayout("optimize app -o new --no-check --json -- sh -c").args([script, "{}"]).json();
        assert_eq!(with_status(&summary, "optimized", ""), BUSY, "{script}");
    }
}

#[test]
fn a_library_that_is_loaded_from_elsewhere_is_named() {
    let it = Site::new();
    it.sh("cp -a app other");
    let mut command = it.relayout("optimize app -o new");
    let outcome = command.args(TRAINING).env("LD_LIBRARY_PATH", it.dir.join("other/lib")).outcome();
    assert!(outcome.stderr.contains("and not the tree's lib/libcore.so.1.0"), "{outcome}");
    it.assert_fails(&mut it.relayout("optimize app -o none -- sh -c other/bin/app\t9 {}"), "never ran a binary of app");
}

#[test]
fn a_folder_stands_in_for_itself() {
    let it = Site::new();
    it.sh("cp -a app kept");
    let outcome =
        it.relayout("optimize app -o new").args(TRAINING).env("LD_LIBRARY_PATH", it.tree.join("lib")).outcome();
    assert!(outcome.stderr.contains("libcore.so.1.0 by that path, so the output is of use only"), "{outcome}");
    it.assert_works("new");

    // Without `{}` there is no mirror.
    let script = format!(r#"find "$TMPDIR" -name data >>found; app/bin/app {ROUNDS}"#);
    let outcome = it.relayout("optimize app -o named -- sh -ec").arg(script).outcome();
    assert!(outcome.status.success() && !outcome.stderr.contains("by that path"), "{outcome}");
    assert_eq!([it.differing("named", "new"), it.differing("app", "kept")].concat(), [""; 0]);
    assert_eq!(it.sh("cat found"), "");
}

#[test]
fn a_tree_stands_in_for_its_installed_files() {
    let it = Site::new();
    it.sh("cp -a app kept; mkdir -p root$PWD; cp -a app root$PWD; tar -C root -cf root.tar .");
    let (own, command) = (format!("new{}", it.tree.display()), ["--", "app/bin/app", ROUNDS]);
    let summary = it.relayout("optimize root -o new --json").args(command).json();
    assert_eq!(with_status(&summary, "optimized", it.tree.strip_prefix("/").unwrap()), BUSY);
    assert_eq!(it.differing("app", "kept"), [""; 0]);
    it.assert_works(&own);

    // Each build is seen at the installed path.
    let size = ["--", "wc", "-c", "app/libexec/helper"];
    let report = it.relayout(r"compare root.tar new --json --metric (\d+)").args(size).json();
    let sizes = ["app", &own].map(|root| it.dir.join(root).join(BUSY[2]).metadata().unwrap().len() as f64);
    assert_eq!(["before", "after"].map(|side| report[side]["metric"].as_f64().unwrap()), sizes);
    it.assert_fails(it.relayout("optimize kept -o none").args(command), "write {} where");
    it.assert_fails(it.relayout(&format!("compare kept {own}")).args(["--", "true"]), "write {} where");
}

#[test]
fn nothing_is_lost_to_a_failure_or_a_wrong_output() {
    let it = Site::new();
    it.sh("mkdir home; echo precious >home/notes; touch file");
    let wrong = [("home", "notes would be lost"), ("app/fast", "inside each other"), (".", "inside each other")];
    for (output, words) in [&wrong[..], &[("file", "no folder"), ("new.deb", "not a Debian package")]].concat() {
        it.assert_fails(it.relayout(&format!("optimize app -o {output}")).args(TRAINING), words);
    }
    it.assert_fails(&mut it.relayout("optimize app -o new -- {}/bin/missing"), "No such file");
    it.assert_fails(&mut it.relayout("optimize app -o new --save-profile saved -- false {}"), "with the original");
    it.assert_fails(&mut it.relayout("instrument app -o app --profile counts"), "need the original");
    assert_eq!(it.sh("ls; cat home/notes"), "app\nfile\nhome\ntmp\nprecious\n");
}

#[test]
fn a_folder_can_be_its_own_output() {
    let it = Site::new();
    it.sh("ln app/libexec/helper app/libexec/twin; cp -a app own");
    it.train("own", "own");
    let files_of = |root| it.listing(root).lines().filter(|line| !line.contains(" d ")).collect::<String>();
    assert_eq!(files_of("own"), files_of("app"));
    it.assert_works("own");
    it.assert_fails(it.relayout("optimize own -o own").args(TRAINING), "already rewritten");
}

#[test]
fn debug_files_follow_in_the_tree_or_go_to_their_folder() {
    let it = Site::built_with(&["-g"]);
    it.sh("cd app/libexec; objcopy --only-keep-debug helper helper.debug; strip helper
        objcopy --add-gnu-debuglink=helper.debug helper");
    it.train("app", "new");
    assert_eq!(it.listing("new"), it.listing("app"));
    let id = |file| it.sh(&format!("readelf -n {file} 2>&1 | grep -m1 'Build ID'"));
    assert_eq!(id("new/libexec/helper"), id("new/libexec/helper.debug"));
    it.relayout("verify app new").ok();

    it.relayout("optimize app -o apart --debug-out debug").args(TRAINING).ok();
    assert!(it.sh("readelf -n debug/.build-id/*/*.debug 2>&1").contains(&id("apart/libexec/helper")));
    assert_eq!(id("apart/libexec/helper.debug"), id("app/libexec/helper"));
}

#[test]
fn verify_accepts_only_proven_differences() {
    let it = Site::new();
    let summary = it.train("app", "new");
    assert_eq!(it.relayout("verify app new --json").json()["functions"], summary["functions_moved"]);
    let harms = [
        ("echo >>share/data", "share/data differs"),
        ("rm plugins/idle.so", "plugins/idle.so is missing"),
        ("touch extra", "extra is new"),
        ("chmod u+s bin/app", "bin/app has another"),
        ("ln -sf other lib/libcore.so.1", "lib/libcore.so.1 differs"),
        ("cp plugins/busy.so plugins/lazy.so", "plugins/lazy.so: "),
    ];
    for (harm, words) in harms {
        it.sh(&format!("rm -rf bad; cp -a new bad; cd bad; {harm}"));
        it.assert_fails(&mut it.relayout("verify app bad"), words);
    }
}

#[test]
fn a_tree_can_be_tuned() {
    let it = Site::new();
    let summary = it.relayout("optimize app -o new --tune 1 --json").args(TRAINING).json();
    assert!(summary["tuning"]["variants_tried"].as_u64() > Some(0), "{summary}");
    it.assert_works("new");
}
