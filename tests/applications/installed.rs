//! `--all` and `run`. Files are only ever replaced inside a throw-away root.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::common::*;
use crate::site::*;

/// Long enough for the C library to count as unused.
const LONG: &str = "20000000";

#[test]
fn an_overlay_holds_what_the_command_spends_time_in() {
    let it = Site::new();
    it.sh("chmod 750 app/lib; cp -a app kept");
    // Each run shows that the files have their real paths, and that others still see the originals.
    let script = format!(r#"app/bin/app {LONG}; cmp kept/{0} "/proc/$0/root$PWD/app/{0}"; echo {{}}"#, BUSY[1]);
    let mut command = it.relayout("optimize --all -o overlay --json -- sh -ec");
    let summary = command.args([script, std::process::id().to_string()]).json();
    assert_eq!(with_status(&summary, "optimized", &it.tree), BUSY[1..]);
    assert_eq!(with_status(&summary, "unused", &it.tree).first(), Some(&BUSY[0]));
    assert_eq!(it.differing("app", "kept"), [""; 0]);
    let own = format!("overlay{}", it.tree.display());
    assert_eq!(it.differing(&own, "app"), BUSY[1..]);
    assert_eq!(it.sh(&format!("stat -c %a {own}/lib overlay/tmp")), it.sh("stat -c %a app/lib /tmp"));
    it.assert_tidy();

    assert_eq!(it.relayout("run overlay -- app/bin/app 777").ok(), it.sh("app/bin/app 777"));
    assert_eq!(it.relayout("run overlay -- sh -c").arg("exit 7").outcome().status.code(), Some(7));
    for file in &BUSY[1..] {
        assert_new_code_runs(&it.dir.join(&own).join(file), |_| it.relayout("run overlay -- app/bin/app 777"));
    }
    it.assert_fails(&mut it.relayout("run overlay -- ./missing"), "cannot run ./missing");
    it.assert_fails(&mut it.relayout("run app -- true"), "which is not installed");
    it.assert_fails(&mut it.relayout("optimize --all -o kept -- true"), "would be lost");
}

#[test]
fn plugins_that_come_and_go_between_two_samples_are_found() {
    let it = Site::new();
    let summary = it.relayout("optimize --all -o overlay --json -- app/bin/app 20000").json();
    assert!(with_status(&summary, "optimized", &it.tree).ends_with(&BUSY[1..]), "{summary}");
    assert!(with_status(&summary, "unused", &it.tree).contains(&"plugins/lazy.so"), "{summary}");
    let plugin = it.dir.join(format!("overlay{}/{}", it.tree.display(), BUSY[3]));
    assert_new_code_runs(&plugin, |_| it.relayout("run overlay -- app/bin/app 777"));
}

#[test]
fn an_overlay_needs_no_root() {
    let it = Site::new();
    it.sh(r#"cp "$RELAYOUT" relayout; chmod -R a+rwX ."#);
    let as_nobody = |words: &str| {
        let mut command = command!["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-ec"];
        command.arg(format!("trap 'rm -rf overlay' EXIT; {words}"));
        as_root(command).current_dir(&*it.dir).env_remove("TMPDIR").outcome()
    };
    let outcome = as_nobody(&format!(
        "./relayout optimize --all -o overlay -q -- app/bin/app {LONG}
        ./relayout run overlay -- sh -ec 'id -u; app/bin/app 777; cmp app/{0} overlay$PWD/app/{0}'",
        BUSY[1]
    ));
    assert!(outcome.status.success(), "{outcome}");
    assert_eq!(outcome.stdout, format!("65534\n{}", it.sh("app/bin/app 777")));
}

/// A root with the application in `/app`, a shell and the tool.
fn make_root(it: &Site) {
    it.sh(r#"mkdir -p root/bin root/tmp root/proc root/dev; cp -a app root; touch root/dev/null
        cp "$RELAYOUT" root/bin/relayout; cp /bin/sh root/bin
        ldd root/bin/relayout root/bin/sh | grep -o '[[:space:]]/[^ ]*' | sort -u | xargs cp --parents -t root"#);
}

/// Like a step of an image build, the script can neither mount nor make a namespace.
fn in_root(it: &Site, script: &str) -> Command {
    let enter = r#"mount --rbind /proc root/proc; mount --bind /dev/null root/dev/null
        exec setpriv --bounding-set=-sys_admin unshare --root=root /bin/sh -ec "$0""#;
    let mut command = command!["unshare", "--map-root-user", "--mount", "sh", "-ec", enter, script];
    command.current_dir(&*it.dir).env_remove("TMPDIR");
    command
}

/// `$0` of the command is the process of the job. `in_training` runs once the counting copies are in place.
fn replace(it: &Site, in_training: &str) -> Outcome {
    let script = format!(
        "if [ -e /app/lib/.relayout-original-libcore.so.1.0 ]; then {in_training}; else /app/bin/app {LONG}; fi"
    );
    in_root(it, &format!("exec relayout optimize --all --in-place -- sh -c '{script}' $$")).outcome()
}

#[track_caller]
fn assert_is_untouched(it: &Site) {
    assert_eq!(it.differing("root/app", "app"), [""; 0]);
    assert_eq!(it.sh("find root -name '*relayout-*'"), "");
}

#[test]
fn installed_files_come_back_after_a_failure_or_a_signal() {
    let it = Site::new();
    make_root(&it);
    it.assert_fails(&mut in_root(&it, "relayout optimize --all -o /overlay -- /app/bin/app 9"), "--in-place");
    assert!(replace(&it, "exit 3").stderr.contains("exit status: 3"));
    assert_is_untouched(&it);
    assert_eq!(replace(&it, "kill $0; while :; do :; done").status.signal(), Some(libc::SIGTERM));
    assert_is_untouched(&it);
}

#[test]
fn installed_files_are_replaced_even_after_a_killed_job() {
    let it = Site::new();
    make_root(&it);
    assert_eq!(replace(&it, "kill -9 $0").status.signal(), Some(libc::SIGKILL));
    it.sh("cmp -s app/lib/libcore.so.1.0 root/app/lib/libcore.so.1.0 && exit 1; ls -d root/tmp/relayout-??????
        cp app/plugins/idle.so root/upgrade; mv root/upgrade root/app/plugins/busy.so");
    // The job fails, but first undoes the last one. What has been installed since stays.
    assert!(!in_root(&it, "relayout optimize --all --in-place -- sh -c 'exit 1'").outcome().status.success());
    assert_eq!(it.differing("root/app", "app"), ["plugins/busy.so"]);
    it.sh("cp -p app/plugins/busy.so root/app/plugins");
    assert_is_untouched(&it);

    let outcome = in_root(&it, &format!("relayout optimize --all --in-place -- /app/bin/app {LONG}")).outcome();
    assert!(outcome.stdout.starts_with("Replaced the installed files, verified and checked"), "{outcome}");
    assert_eq!(it.differing("root/app", "app"), BUSY[1..]);
    assert_eq!(it.sh("find root -name '*relayout-*'"), "");
    assert_eq!(in_root(&it, "/app/bin/app 777").ok(), it.sh("app/bin/app 777"));
    assert_new_code_runs(&it.dir.join("root/app").join(BUSY[1]), |library| {
        let mut command = command![it.tree.join("bin/app"), "777"];
        command.env("LD_PRELOAD", library);
        command
    });
}

#[test]
fn where_mounts_are_allowed_nobody_else_sees_the_counting_copies() {
    let it = Site::new();
    make_root(&it);
    let enter = r#"mount --bind root root; mount --rbind /proc root/proc; mount --bind /dev/null root/dev/null
        exec unshare --root=root relayout optimize --all --in-place -- sh -ec "$0""#;
    let script = format!("test ! -e /app/lib/.relayout-original-libcore.so.1.0; /app/bin/app {LONG}");
    let mut command = command!["unshare", "--map-root-user", "--mount", "sh", "-ec", enter, script];
    command.current_dir(&*it.dir).env_remove("TMPDIR").ok();
    assert_eq!(it.differing("root/app", "app"), BUSY[1..]);
    assert_eq!(in_root(&it, "/app/bin/app 777").ok(), it.sh("app/bin/app 777"));
}
