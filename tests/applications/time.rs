//! In which files a command spends its time.

use crate::common::*;
use crate::site::*;

const LONG: &str = "100000000";

#[test]
fn inspect_finds_the_time_in_libraries_plugins_and_children() {
    let it = Site::new();
    let found = it.relayout("inspect --json -- app/bin/app").arg(LONG).json();
    let share = |file| files(&found)[it.tree.join(file).to_str().unwrap()]["share_of_run"].as_f64().unwrap();
    let [app, core, helper, plugin] = BUSY.map(share);
    assert!(app < plugin.min(helper) && plugin.max(helper) < core && core < 1.0, "{found}");
    let text = it.relayout("inspect -- app/bin/app").arg(LONG).ok();
    assert!(text.lines().nth(2).unwrap().ends_with(BUSY[1]), "{text}");
    it.assert_fails(&mut it.relayout("inspect -- false"), "`false` fails");
}

#[test]
fn a_sampled_command_keeps_its_signals_and_job_control() {
    let it = Site::new();
    let script = r#"trap 'caught=1' USR1; kill -USR1 $$; test $caught = 1
        sh -c 'kill -STOP $$; touch woken' & sleep 0.1; test ! -e woken
        until [ -e woken ]; do kill -CONT $! || :; done; wait"#;
    it.relayout("inspect -- sh -ec").arg(script).ok();
}

#[test]
fn optimizing_a_launcher_says_first_where_the_time_is() {
    let it = Site::new();
    let outcome = it.relayout("optimize app/bin/app -o fast -- {}").arg(LONG).outcome();
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert!(lines[0].contains("time is elsewhere") && lines[0].contains(BUSY[1]), "{outcome}");
    let advice = format!("  relayout optimize --all -o overlay -- {}/bin/app {LONG}", it.tree.display());
    assert_eq!(lines[1], advice);
    it.sh("mkdir launcher; cp -a app/bin launcher; for name in lib libexec plugins share; do ln -s ../app/$name launcher; done");
    let outcome = it.relayout("optimize launcher -o new -- {}/bin/app").arg(LONG).outcome();
    assert!(outcome.stderr.contains("% is in launcher, and more in") && outcome.stderr.contains(BUSY[1]), "{outcome}");
    assert_eq!(it.relayout("optimize app/libexec/helper -o fast -- {}").arg(LONG).outcome().stderr, "");
}

#[test]
fn a_command_that_cannot_be_traced_is_optimized_all_the_same() {
    let it = Site::new();
    let script = r#"grep -q 'TracerPid:.0' /proc/self/status && "$0/bin/app" 100000"#;
    let summary = it.relayout("optimize app -o new --json -- sh -c").args([script, "{}"]).json();
    assert_eq!(with_status(&summary, "optimized", ""), BUSY);
    assert!(files(&summary)[BUSY[1]]["share_of_run"].as_f64() > Some(0.5), "{summary}");
}
